/* An RC queue pair beside a UD lane, for its gets and puts. It is made for the first of them, and
 * every control packet reports its state, so the thread can do this for an absent worker.
 *
 * With the port's queue pairs used up, an operation is refused, and the longest idle rail leaves
 * for the next one's sake. It goes only once both ends have nothing under way on it. */
#include "dgram.h"

#include <stdlib.h>

#define UCT_DGRAM_RAIL_DEPTH 128
#define UCT_DGRAM_RAIL_IDLE  UCS_SEC

struct uct_dgram_rail {
    uct_dgram_lane_t *lane;
    struct ibv_qp *qp;
    uct_dgram_rail_state_t state;
    bool is_stopped;
    bool is_draining; /* the peer wants to leave */
    int places;       /* that are taken in its send queue */
    ucs_list_t waiting;
    ucs_list_t link;
    ucs_time_t use_time;
    uct_ib_rc_end_t own_end;
    uct_ib_rc_end_t peer_end;
};

static void uct_dgram_rail_finish(ucs_list_t *ops, ucs_status_t status)
{
    ucs_list_for_each(uct_ib_op_t, op, ops, queue_link) {
        uct_dgram_op_finish(op, status);
    }
    ucs_list_init(ops);
}

static void uct_dgram_rail_touch(uct_dgram_rail_t *rail)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(rail->lane);

    rail->use_time = __atomic_load_n(&iface->super.super.worker->now, __ATOMIC_RELAXED);
    ucs_list_del(&rail->link);
    ucs_list_add_tail(&iface->rails, &rail->link);
}

static void uct_dgram_rail_speak(uct_dgram_lane_t *lane)
{
    uct_dgram_lane_say(lane, UCT_DGRAM_PING);
    uct_dgram_lane_start_timer(lane);
}

static void uct_dgram_rails_make_way(uct_dgram_iface_t *iface)
{
    if (ucs_list_is_empty(&iface->rails)) {
        return;
    }
    uct_dgram_rail_t *oldest = ucs_list_first(&iface->rails, uct_dgram_rail_t, link);
    if (oldest->use_time + UCT_DGRAM_RAIL_IDLE < ucs_time_now()) {
        uct_dgram_rail_touch(oldest);
        if (oldest->state == UCT_DGRAM_RAIL_READY && oldest->places == 0) {
            oldest->state = UCT_DGRAM_RAIL_LEAVING;
            uct_dgram_rail_speak(oldest->lane);
        }
    }
}

static bool uct_dgram_rail_create(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface     = uct_dgram_lane_iface(lane);
    uct_ib_port_t *port          = iface->super.port;
    struct ibv_qp_init_attr attr = {.send_cq = iface->super.cq,
                                    .recv_cq = iface->super.cq,
                                    .cap     = {UCT_DGRAM_RAIL_DEPTH, 1, 1, 1}};
    uct_dgram_rail_t *rail =
        lane->caps == 0 || uct_ib_rc_is_full(port) ? NULL : calloc(1, sizeof(*rail));

    if (rail == NULL || (rail->qp = uct_ib_rc_create(port, &attr)) == NULL) {
        free(rail);
        uct_dgram_rails_make_way(iface);
        return false;
    }
    rail->lane    = lane;
    rail->state   = UCT_DGRAM_RAIL_OFFERED;
    rail->own_end = uct_ib_rc_describe(port, rail->qp);
    lane->rail    = rail;
    ucs_list_init(&rail->waiting);
    ucs_list_init(&rail->link);
    uct_dgram_rail_touch(rail);
    return true;
}

/* Nothing is under way on it, or else no completion will be polled. */
void uct_dgram_rail_destroy(uct_dgram_lane_t *lane)
{
    uct_dgram_rail_t *rail = lane->rail;

    if (rail != NULL) {
        uct_dgram_rail_finish(&rail->waiting, UCS_ERR_UNSUPPORTED);
        uct_ib_rc_destroy(uct_dgram_lane_iface(lane)->super.port, rail->qp);
        ucs_list_del(&rail->link);
        free(rail);
        lane->rail = NULL;
    }
}

void uct_dgram_rail_stop(uct_dgram_lane_t *lane)
{
    if (lane->rail != NULL && !lane->rail->is_stopped) {
        lane->rail->is_stopped = true;
        uct_ib_rc_stop(lane->rail->qp);
        uct_dgram_rail_finish(&lane->rail->waiting, UCS_ERR_CANCELED);
    }
}

void uct_dgram_rail_submit(uct_dgram_lane_t *lane, uct_ib_op_t *op)
{
    if (lane->rail == NULL) {
        if (!uct_dgram_rail_create(lane)) {
            uct_dgram_op_finish(op, UCS_ERR_UNSUPPORTED);
            return;
        }
        lane->rail_round++;
        uct_dgram_rail_speak(lane);
    }
    uct_dgram_rail_touch(lane->rail);
    ucs_list_add_tail(&lane->rail->waiting, &op->queue_link);
}

bool uct_dgram_rail_is_ready(const uct_dgram_lane_t *lane)
{
    return lane->rail != NULL && lane->rail->state == UCT_DGRAM_RAIL_READY;
}

bool uct_dgram_rail_is_asking(const uct_dgram_lane_t *lane)
{
    return lane->rail != NULL && lane->rail->state != UCT_DGRAM_RAIL_READY;
}

/* Every write has its read, so a rail owes nothing once its operations are complete. */
bool uct_dgram_rail_transmit(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    uct_dgram_rail_t *rail   = lane->rail;

    while (rail->state == UCT_DGRAM_RAIL_READY && !rail->is_draining &&
           !ucs_list_is_empty(&rail->waiting) && rail->places + 2 <= UCT_DGRAM_RAIL_DEPTH) {
        if (iface->rail_room < 2) {
            return false;
        }
        uct_ib_op_t *op           = ucs_list_first(&rail->waiting, uct_ib_op_t, queue_link);
        struct ibv_send_wr wrs[2] = {uct_ib_op_describe(op)};
        struct ibv_send_wr *refused;
        if (op->kind != UCT_IB_OP_GET) {
            uct_ib_op_follow_with_read(op, &rail->peer_end, wrs,
                                       (uintptr_t)op | UCT_DGRAM_WR_RAIL_WRITE);
        }
        int error = ibv_post_send(rail->qp, wrs, &refused);
        if (error != 0) {
            uct_ib_iface_fail(&iface->super, "posting to an RC queue pair", error);
            break;
        }
        ucs_list_del(&op->queue_link);
        rail->places += 2;
        iface->rail_room -= 2;
        lane->num_posted++;
    }
    return true;
}

void uct_dgram_rail_handle_sent(uct_ib_op_t *op, const struct ibv_wc *wc)
{
    uct_dgram_lane_t *lane = (uct_dgram_lane_t *)op->lane;

    if (wc->status != IBV_WC_SUCCESS && lane->state == UCT_DGRAM_JOINED) {
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_RAIL, wc->status);
    }
    if (wc->wr_id & UCT_DGRAM_WR_TAGS) {
        return;
    }
    lane->rail->places -= 2;
    uct_dgram_lane_iface(lane)->rail_room += 2;
    lane->num_posted--;
    uct_dgram_op_finish(op, wc->status == IBV_WC_SUCCESS ? UCS_OK : UCS_ERR_CANCELED);
    if (!ucs_list_is_empty(&lane->rail->waiting)) {
        uct_dgram_lane_wake(lane);
    }
}

uct_dgram_rail_report_t uct_dgram_rail_describe(const uct_dgram_lane_t *lane)
{
    const uct_dgram_rail_t *rail = lane->rail;

    return rail == NULL ? (uct_dgram_rail_report_t){lane->rail_round, UCT_DGRAM_RAIL_NONE}
                        : (uct_dgram_rail_report_t){lane->rail_round, rail->state, rail->own_end};
}

static void uct_dgram_rail_connect(uct_dgram_lane_t *lane, const uct_dgram_rail_report_t *peer)
{
    uct_dgram_rail_t *rail = lane->rail;

    rail->peer_end = peer->end;
    rail->state    = UCT_DGRAM_RAIL_CONNECTED;
    if (uct_ib_rc_connect(uct_dgram_lane_iface(lane)->super.port, rail->qp, &rail->own_end,
                          &lane->host->port, &rail->peer_end, false) != 0) {
        uct_dgram_rail_destroy(lane);
    }
    uct_dgram_lane_start_timer(lane);
}

bool uct_dgram_rail_hear(uct_dgram_lane_t *lane, const uct_dgram_rail_report_t *peer)
{
    int16_t lead = (int16_t)(peer->round - lane->rail_round);
    bool is_over =
        lead > 0 || peer->state == UCT_DGRAM_RAIL_NONE || peer->state >= UCT_DGRAM_RAIL_LEAVING;

    if (lead < 0) {
        return false;
    }
    if (is_over && lane->rail != NULL && lane->rail->places > 0) {
        lane->rail->is_draining = true; /* the peer asks again */
        return false;
    }
    if (is_over) {
        uct_dgram_rail_destroy(lane);
        lane->rail_round = peer->round;
    }
    if (lead > 0 && peer->state == UCT_DGRAM_RAIL_OFFERED) {
        uct_dgram_rail_create(lane);
    }
    uct_dgram_rail_t *rail = lane->rail;
    if (rail == NULL) {
        return peer->state != UCT_DGRAM_RAIL_NONE;
    }
    uct_dgram_rail_state_t before = rail->state;
    if (before == UCT_DGRAM_RAIL_OFFERED) {
        uct_dgram_rail_connect(lane, peer);
    }
    if (lane->rail != NULL && rail->state == UCT_DGRAM_RAIL_CONNECTED &&
        peer->state != UCT_DGRAM_RAIL_OFFERED) {
        rail->state = UCT_DGRAM_RAIL_READY;
        uct_dgram_lane_wake(lane);
    }
    return lane->rail == NULL || rail->state != before;
}
