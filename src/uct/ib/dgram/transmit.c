/* Sending packets until the peer has them.
 *
 * SRD's completion says that, and only a peer without buffers makes it send again. UD needs an
 * acknowledgement. It repairs a gap that the peer reports, and after a time-out goes back to the
 * oldest message; either shrinks the lane's window. */
#include "dgram.h"

#include <errno.h>
#include <string.h>

#define UCT_DGRAM_MIN_WINDOW  4
#define UCT_DGRAM_FIRST_WAIT  (8 * UCS_MSEC) /* for an answer; it doubles with each try */
#define UCT_DGRAM_CLOSE_TRIES 6
#define UCT_DGRAM_TIMER_SLICE 2048 /* lanes */

static uct_ib_op_t *uct_dgram_op_at(ucs_list_t *link)
{
    return ucs_container_of(link, uct_ib_op_t, queue_link);
}

/* The device may still read an operation's buffer, and it ends only when that is over. */
void uct_dgram_op_finish(uct_ib_op_t *op, ucs_status_t status)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface((uct_dgram_lane_t *)op->lane);

    op->outcome = (int8_t)status;
    if (op->queue_places == 0) {
        ucs_list_add_tail(&iface->finished, &op->queue_link);
        iface->has_news = true;
    }
}

static void uct_dgram_lane_finish_oldest(uct_dgram_lane_t *lane, ucs_status_t status)
{
    ucs_list_t *link = lane->outgoing.next;

    lane->next = lane->next == link ? link->next : lane->next;
    ucs_list_del(link);
    uct_dgram_op_finish(uct_dgram_op_at(link), status);
}

void uct_dgram_lane_cancel(uct_dgram_lane_t *lane)
{
    while (!ucs_list_is_empty(&lane->outgoing)) {
        uct_dgram_lane_finish_oldest(lane, UCS_ERR_CANCELED);
    }
    lane->needs_repair = false;
}

void uct_dgram_lane_start_timer(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    if (ucs_list_is_empty(&lane->timed_link)) {
        lane->deadline = 0;
        ucs_list_add_tail(&iface->timed, &lane->timed_link);
        iface->timer_time = ucs_min(
            iface->timer_time,
            __atomic_load_n(&iface->super.super.worker->now, __ATOMIC_RELAXED) + UCT_IB_QUICK_TICK);
    }
}

void uct_dgram_lane_submit(uct_dgram_lane_t *lane, uct_ib_op_t *op)
{
    bool is_lossy = uct_dgram_lane_iface(lane)->is_lossy;

    op->queue_places = 0;
    op->outcome      = UCS_INPROGRESS;
    if (lane->state != UCT_DGRAM_JOINED) {
        uct_dgram_op_finish(op, UCS_ERR_CANCELED);
    } else if (is_lossy && op->kind > UCT_IB_OP_SEND) {
        uct_dgram_rail_submit(lane, op);
    } else {
        op->sequence = lane->sequence;
        lane->sequence += op->kind <= UCT_IB_OP_SEND;
        ucs_list_add_tail(&lane->outgoing, &op->queue_link);
        lane->next = lane->next == &lane->outgoing ? &op->queue_link : lane->next;
        if (is_lossy) {
            uct_dgram_lane_start_timer(lane);
        }
    }
}

/* Returns the places that a signalled request frees: its own, and those of unsignalled ones. */
static uint8_t uct_dgram_take_places(uct_dgram_iface_t *iface)
{
    unsigned places = iface->unsignalled + 1;

    iface->unsignalled = 0;
    return (uint8_t)places;
}

int uct_dgram_note_post(uct_dgram_iface_t *iface, uct_dgram_lane_t *lane, uct_dgram_host_t *host,
                        uint32_t qp_number, const uct_dgram_control_t *control)
{
    uct_dgram_note_t *note = iface->free_notes;
    uint32_t qkey          = uct_dgram_qkey(control->your_secret);
    struct ibv_sge sge = {(uintptr_t)note->control, sizeof(*control), iface->note_pages.mr->lkey};
    struct ibv_send_wr wr = {.wr_id      = (uintptr_t)note | UCT_DGRAM_WR_NOTE,
                             .sg_list    = &sge,
                             .num_sge    = 1,
                             .opcode     = IBV_WR_SEND_WITH_IMM,
                             .send_flags = IBV_SEND_SIGNALED,
                             .wr.ud      = {host->ah, qp_number, qkey}};
    struct ibv_send_wr *refused;

    *note->control = *control;
    int error      = ibv_post_send(iface->super.receives.qp, &wr, &refused);
    if (error == 0) {
        iface->free_notes  = note->next;
        note->lane         = lane;
        note->host         = host;
        note->queue_places = uct_dgram_take_places(iface);
        iface->queue_room--;
    }
    return error;
}

static bool uct_srd_lane_may_post(const uct_dgram_lane_t *lane, ucs_list_t *link, unsigned injected)
{
    return link != &lane->outgoing &&
           (injected == 0 || uct_dgram_op_at(link)->kind > UCT_IB_OP_SEND);
}

/* A batch is posted as a whole, or not at all. */
static int uct_srd_lane_post(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    struct ibv_qp_ex *qp     = iface->qp_ex;
    unsigned injected        = lane->num_injected;
    int count                = 0;

    ibv_wr_start(qp);
    for (ucs_list_t *link = lane->next;
         uct_srd_lane_may_post(lane, link, injected) && count < iface->queue_room;
         link = link->next, count++) {
        uct_ib_op_t *op = uct_dgram_op_at(link);
        qp->wr_id       = (uintptr_t)op;
        qp->wr_flags    = IBV_SEND_SIGNALED;
        injected += op->kind == UCT_IB_OP_INJECTED_PUT;
        if (op->kind <= UCT_IB_OP_SEND) {
            memcpy((void *)op->sge[0].addr, &op->sequence, UCT_DGRAM_SRD_HEADER);
            ibv_wr_send_imm(qp, op->immediate);
        } else if (op->kind == UCT_IB_OP_GET) {
            ibv_wr_rdma_read(qp, (uint32_t)op->remote.key, op->remote.address);
        } else {
            ibv_wr_rdma_write(qp, (uint32_t)op->remote.key, op->remote.address);
        }
        if (op->kind == UCT_IB_OP_INLINE) {
            ibv_wr_set_inline_data(qp, op->bytes, op->sge[0].length);
        } else {
            ibv_wr_set_sge_list(qp, 1 + (op->kind == UCT_IB_OP_SEND && op->region != NULL),
                                op->sge);
        }
        ibv_wr_set_ud_addr(qp, lane->host->ah, lane->super.source_qp, lane->qkey);
    }
    int error          = ibv_wr_complete(qp);
    lane->num_injected = error == 0 ? (uint16_t)injected : lane->num_injected;
    for (; error == 0 && count > 0; count--) {
        ucs_list_del_first(&lane->outgoing);
        lane->next = lane->outgoing.next;
        lane->num_posted++;
        iface->queue_room--;
    }
    return error;
}

static bool uct_ud_lane_may_post(const uct_dgram_lane_t *lane)
{
    return lane->needs_repair ||
           (lane->next != &lane->outgoing &&
            uct_dgram_op_at(lane->next)->sequence - lane->acked < lane->window);
}

/* An inline message needs no completion of its own. */
static void uct_ud_op_describe(uct_ib_op_t *op, bool is_repair, struct ibv_send_wr *wr)
{
    uct_dgram_lane_t *lane    = (uct_dgram_lane_t *)op->lane;
    uct_dgram_iface_t *iface  = uct_dgram_lane_iface(lane);
    uct_dgram_header_t header = {op->sequence, lane->expected};
    uint32_t flying           = op->sequence - lane->acked + 1;
    bool asks = is_repair || flying == lane->window || flying == lane->window / 2U ||
                (op->region != NULL && lane->next == &lane->outgoing);

    memcpy((void *)op->sge[0].addr, &header, sizeof(header));
    lane->told = lane->expected;
    *wr        = uct_ib_op_describe(op);
    wr->imm_data |= asks ? UCT_IB_IMMEDIATE_FLAG : 0;
    wr->wr.ud.ah          = lane->host->ah;
    wr->wr.ud.remote_qpn  = lane->super.source_qp;
    wr->wr.ud.remote_qkey = lane->qkey;
    wr->next              = wr + 1;
    iface->queue_room--;
    if (op->kind != UCT_IB_OP_INLINE) {
        op->queue_places = uct_dgram_take_places(iface);
        lane->num_posted++;
    } else if (iface->unsignalled >= UCT_DGRAM_SIGNAL_EVERY - 1) {
        wr->wr_id = (uint64_t)uct_dgram_take_places(iface) << UCT_IB_WR_SHIFT | UCT_IB_WR_SILENT;
    } else {
        wr->wr_id      = UCT_IB_WR_SILENT;
        wr->send_flags = IBV_SEND_INLINE;
        iface->unsignalled++;
    }
}

static void uct_ud_lane_post(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    struct ibv_send_wr wrs[UCT_IB_BATCH];
    struct ibv_send_wr *refused;
    unsigned count = 0;

    while (count < UCT_IB_BATCH && iface->queue_room > 0 && uct_ud_lane_may_post(lane)) {
        bool is_repair     = lane->needs_repair;
        uct_ib_op_t *op    = uct_dgram_op_at(is_repair ? lane->outgoing.next : lane->next);
        lane->next         = lane->next == &op->queue_link ? lane->next->next : lane->next;
        lane->needs_repair = false;
        if (op->queue_places == 0) {
            uct_ud_op_describe(op, is_repair, &wrs[count++]);
        }
    }
    if (count > 0) {
        wrs[count - 1].next = NULL;
        int error           = ibv_post_send(iface->super.receives.qp, wrs, &refused);
        if (error != 0) {
            uct_ib_iface_fail(&iface->super, "posting a datagram", error);
        }
    }
}

void uct_dgram_lane_wake(uct_dgram_lane_t *lane)
{
    if (ucs_list_is_empty(&lane->ready_link)) {
        ucs_list_add_tail(&uct_dgram_lane_iface(lane)->ready, &lane->ready_link);
    }
}

static bool uct_dgram_lane_may_post(const uct_dgram_lane_t *lane)
{
    return uct_dgram_lane_iface(lane)->is_lossy
               ? uct_ud_lane_may_post(lane)
               : uct_srd_lane_may_post(lane, lane->next, lane->num_injected);
}

void uct_dgram_lane_transmit(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    int error                = 0;

    if (lane->is_paused) {
        return;
    }
    while (error == 0 && iface->queue_room > 0 && uct_dgram_lane_may_post(lane)) {
        iface->is_lossy ? uct_ud_lane_post(lane) : (void)(error = uct_srd_lane_post(lane));
    }
    if (error == 0 && lane->due != 0 && iface->queue_room > 0 && iface->free_notes != NULL) {
        uct_dgram_control_t control = uct_dgram_lane_compose(lane);
        error = uct_dgram_note_post(iface, lane, lane->host, lane->super.source_qp, &control);
        lane->num_posted += error == 0;
    }
    if (error != 0) {
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_POST, (unsigned)error);
    } else if ((lane->rail != NULL && !uct_dgram_rail_transmit(lane)) || lane->due != 0 ||
               uct_dgram_lane_may_post(lane)) {
        uct_dgram_lane_wake(lane);
    }
}

/* A lane that cannot go on ends the round, so that this costs no more than there is room. */
void uct_dgram_iface_transmit(uct_dgram_iface_t *iface)
{
    while (!ucs_list_is_empty(&iface->ready) && iface->queue_room > 0) {
        uct_dgram_lane_t *lane = ucs_list_first(&iface->ready, uct_dgram_lane_t, ready_link);
        ucs_list_del_init(&lane->ready_link);
        uct_dgram_lane_transmit(lane);
        if (!ucs_list_is_empty(&lane->ready_link)) {
            break;
        }
    }
}

static void uct_ud_lane_slow_down(uct_dgram_lane_t *lane)
{
    if ((int32_t)(lane->acked - lane->recovery) >= 0) {
        lane->recovery =
            lane->next != &lane->outgoing ? uct_dgram_op_at(lane->next)->sequence : lane->sequence;
        lane->window = lane->threshold = (uint16_t)ucs_max(lane->window / 2, UCT_DGRAM_MIN_WINDOW);
    }
}

void uct_dgram_lane_acknowledge(uct_dgram_lane_t *lane, uint32_t expected, bool has_gap)
{
    uint32_t count = expected - lane->acked;

    if (count > lane->sequence - lane->acked || lane->state != UCT_DGRAM_JOINED) {
        return;
    }
    if (count > 0) {
        lane->acked    = expected;
        lane->deadline = lane->asked_time = 0;
        lane->tries                       = 0;
        lane->needs_repair = lane->has_repaired = false;
        lane->window                            = (uint16_t)ucs_min(
                                       lane->window + (lane->window < lane->threshold ? count : 1), UCT_DGRAM_WINDOW);
        if ((int32_t)(expected - lane->recovery) > 0) {
            lane->recovery = expected;
        }
    }
    for (; count > 0; count--) {
        uct_dgram_lane_finish_oldest(lane, UCS_OK);
    }
    if (has_gap && !lane->has_repaired && !ucs_list_is_empty(&lane->outgoing)) {
        lane->needs_repair = lane->has_repaired = true;
        uct_ud_lane_slow_down(lane);
    }
    if (uct_ud_lane_may_post(lane)) {
        uct_dgram_lane_wake(lane);
    }
}

/* Only this one error proves that a packet was not delivered, so only this one is retried. */
static bool uct_srd_lane_take_refusal(uct_dgram_lane_t *lane, const struct ibv_wc *wc)
{
    if (wc->vendor_err != UCT_SRD_ERROR_RNR) {
        lane->is_peer_gone |=
            wc->vendor_err == UCT_SRD_ERROR_SILENT || wc->vendor_err == UCT_SRD_ERROR_NO_ANSWER ||
            wc->vendor_err == UCT_SRD_ERROR_NO_QP || wc->vendor_err == UCT_SRD_ERROR_ABORT;
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_EFA, wc->vendor_err);
        return false;
    }
    lane->asked_time = 0;
    lane->deadline   = lane->is_paused ? lane->deadline : 0;
    lane->is_paused  = true;
    uct_dgram_lane_start_timer(lane);
    return true;
}

static void uct_dgram_handle_note(uct_dgram_iface_t *iface, const struct ibv_wc *wc)
{
    uct_dgram_note_t *note = (uct_dgram_note_t *)(wc->wr_id - UCT_DGRAM_WR_NOTE);
    uct_dgram_lane_t *lane = note->lane;

    iface->queue_room += note->queue_places;
    note->next         = iface->free_notes;
    note->queue_places = 0;
    iface->free_notes  = note;
    if (lane == NULL) {
        uct_dgram_host_put(uct_dgram_iface_domain(iface), note->host);
        return;
    }
    lane->num_posted--;
    if (!iface->is_lossy && wc->status == IBV_WC_SUCCESS) {
        lane->asked_time = 0;
    } else if (!iface->is_lossy && uct_srd_lane_take_refusal(lane, wc) &&
               (lane->state <= UCT_DGRAM_JOINED || note->control->kind == UCT_DGRAM_CLOSE)) {
        lane->due |= UCS_BIT(note->control->kind);
    }
    if (lane->state == UCT_DGRAM_CLOSED) {
        uct_dgram_lane_tell(lane);
    }
}

/* An error stops the send queue until it is started again. What it flushes counts as lost. */
static UCS_COLD void uct_ud_iface_recover(uct_dgram_iface_t *iface)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTS};
    int error               = uct_verbs.modify_qp(iface->super.receives.qp, &attr, IBV_QP_STATE);

    if (error != 0) {
        uct_ib_iface_fail(&iface->super, "starting the datagram queue after an error", error);
    }
}

void uct_dgram_handle_sent(uct_dgram_iface_t *iface, const struct ibv_wc *wc)
{
    unsigned tags   = wc->wr_id & UCT_DGRAM_WR_TAGS;
    uct_ib_op_t *op = (uct_ib_op_t *)(wc->wr_id - tags);

    if (tags == UCT_DGRAM_WR_RAIL_WRITE ||
        (tags == 0 && iface->is_lossy && op->kind > UCT_IB_OP_SEND)) {
        uct_dgram_rail_handle_sent(op, wc);
        return;
    }
    if (ucs_unlikely(iface->is_lossy && wc->status != IBV_WC_SUCCESS &&
                     wc->status != IBV_WC_WR_FLUSH_ERR)) {
        uct_ud_iface_recover(iface);
    }
    if (tags == UCT_DGRAM_WR_NOTE) {
        uct_dgram_handle_note(iface, wc);
        return;
    }
    if (tags == UCT_IB_WR_SILENT) {
        iface->queue_room += (int)(wc->wr_id >> UCT_IB_WR_SHIFT);
        return;
    }
    uct_dgram_lane_t *lane = (uct_dgram_lane_t *)op->lane;
    iface->queue_room += iface->is_lossy ? op->queue_places : 1;
    op->queue_places = 0;
    lane->num_posted--;
    if (op->kind == UCT_IB_OP_INJECTED_PUT && --lane->num_injected == 0) {
        uct_dgram_lane_wake(lane);
    }
    if (iface->is_lossy) {
        if (op->outcome != UCS_INPROGRESS) {
            uct_dgram_op_finish(op, (ucs_status_t)op->outcome);
        }
    } else if (wc->status == IBV_WC_SUCCESS) {
        lane->asked_time = 0;
        lane->tries      = 0;
        uct_dgram_op_finish(op, UCS_OK);
    } else if (uct_srd_lane_take_refusal(lane, wc) && lane->state == UCT_DGRAM_JOINED) {
        ucs_list_t *later = lane->outgoing.next;
        while (later != &lane->outgoing &&
               (int32_t)(uct_dgram_op_at(later)->sequence - op->sequence) < 0) {
            later = later->next;
        }
        ucs_list_add_tail(later, &op->queue_link);
        lane->next = lane->outgoing.next;
    } else {
        uct_dgram_op_finish(op, UCS_ERR_CANCELED);
    }
}

static ucs_time_t uct_dgram_lane_wait(const uct_dgram_lane_t *lane)
{
    unsigned doublings = (unsigned)ucs_min(lane->tries, UCT_DGRAM_MAX_DOUBLINGS);

    /* SRD loses nothing, so it asks again only in case the peer had to drop the question. */
    return lane->is_paused                        ? UCT_IB_QUICK_TICK / 4 << doublings
           : uct_dgram_lane_iface(lane)->is_lossy ? UCT_DGRAM_FIRST_WAIT << doublings
                                                  : 4 * UCT_DGRAM_FIRST_WAIT << doublings;
}

static void uct_dgram_lane_expire(uct_dgram_lane_t *lane)
{
    bool is_lossy = uct_dgram_lane_iface(lane)->is_lossy;

    lane->tries += lane->tries < UINT16_MAX;
    if (lane->is_paused) {
        lane->is_paused = false;
    } else if (lane->state == UCT_DGRAM_CLOSED) {
        lane->is_asking = lane->tries < UCT_DGRAM_CLOSE_TRIES;
        lane->is_asking ? uct_dgram_lane_say(lane, UCT_DGRAM_CLOSE) : uct_dgram_lane_tell(lane);
    } else if (lane->is_peer_gone) {
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_PEER_CLOSED, 0);
    } else if (is_lossy || lane->num_posted == 0) {
        uct_dgram_lane_say(lane,
                           lane->state == UCT_DGRAM_OPENING ? UCT_DGRAM_OPEN : UCT_DGRAM_PING);
    }
    /* The first time-out is most often a peer that computes, or a lost acknowledgement. */
    if (is_lossy && !ucs_list_is_empty(&lane->outgoing)) {
        lane->needs_repair = true;
        if (lane->tries > 1) {
            uct_ud_lane_slow_down(lane);
            lane->window = UCT_DGRAM_MIN_WINDOW;
            lane->next   = lane->outgoing.next;
        }
    }
    uct_dgram_lane_wake(lane);
}

/* False if the lane needs no timer. */
static bool uct_dgram_lane_run_timer(uct_dgram_lane_t *lane, ucs_time_t now)
{
    bool is_lossy  = uct_dgram_lane_iface(lane)->is_lossy;
    bool is_joined = lane->state == UCT_DGRAM_JOINED;
    bool owes      = is_lossy && is_joined && lane->told != lane->expected;

    if (owes) {
        uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
    }
    if (!lane->is_asking && !lane->is_paused &&
        !(is_joined && (lane->is_held || lane->is_peer_gone || uct_dgram_rail_is_asking(lane) ||
                        (is_lossy && !ucs_list_is_empty(&lane->outgoing))))) {
        lane->tries    = is_lossy ? 0 : lane->tries;
        lane->deadline = 0;
        return owes;
    }
    if (lane->deadline != 0 && now >= lane->deadline) {
        uct_dgram_lane_expire(lane);
        lane->deadline = 0;
    }
    lane->deadline = lane->deadline != 0 ? lane->deadline : now + uct_dgram_lane_wait(lane);
    return true;
}

void uct_dgram_run_timers(uct_dgram_iface_t *iface, ucs_time_t now)
{
    bool is_urgent = false;
    ucs_list_t seen;

    if (now < iface->timer_time) {
        return;
    }
    ucs_list_init(&seen);
    for (unsigned left = UCT_DGRAM_TIMER_SLICE; left > 0 && !ucs_list_is_empty(&iface->timed);
         left--) {
        uct_dgram_lane_t *lane = ucs_list_first(&iface->timed, uct_dgram_lane_t, timed_link);
        bool is_timed          = uct_dgram_lane_run_timer(lane, now);
        ucs_list_del_init(&lane->timed_link);
        if (is_timed) {
            ucs_list_add_tail(&seen, &lane->timed_link);
            is_urgent |= lane->tries < UCT_DGRAM_MAX_DOUBLINGS;
        }
    }
    is_urgent |= !ucs_list_is_empty(&iface->timed);
    ucs_list_splice_tail(&iface->timed, &seen);
    iface->timer_time = ucs_list_is_empty(&iface->timed) ? UCS_TIME_NEVER
                        : is_urgent                      ? now + UCT_IB_QUICK_TICK
                                                         : now + UCT_DGRAM_FIRST_WAIT;
    uct_dgram_iface_transmit(iface);
}
