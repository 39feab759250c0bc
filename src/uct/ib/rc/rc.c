/* The data path: posting and completions. */
#include "rc.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define UCT_RC_SIGNAL_EVERY 64
#define UCT_RC_ROOM_PAUSE   (20 * UCS_USEC)

UCS_INLINE bool uct_rc_lane_may_be_silent(const uct_rc_lane_t *lane)
{
    const uct_rc_iface_t *iface = uct_rc_lane_iface(lane);

    return lane->unsignalled < UCT_RC_SIGNAL_EVERY - 1 && iface->super.room > iface->reserve;
}

UCS_INLINE uint64_t uct_rc_silent_id(const uct_rc_lane_t *lane)
{
    return (uint64_t)lane->super.number << UCT_IB_WR_SHIFT | UCT_IB_WR_SILENT;
}

/* What the device did not take goes back to the queue, to be cancelled. */
static UCS_COLD void uct_rc_lane_fail_post(uct_rc_lane_t *lane, struct ibv_send_wr *wr, int error)
{
    uct_ib_lane_fail(&lane->super, UCS_ERR_CONNECTION_RESET, "the device refuses work: %s",
                     strerror(error));
    for (; wr != NULL; wr = wr->next) {
        if (!(wr->wr_id & UCT_IB_WR_SILENT)) {
            uct_ib_op_t *op = (uct_ib_op_t *)wr->wr_id;
            uct_rc_lane_iface(lane)->super.room += op->places;
            uct_ib_op_enqueue(op);
        }
    }
}

void uct_rc_lane_post(uct_ib_lane_t *base)
{
    uct_rc_lane_t *lane   = (uct_rc_lane_t *)base;
    uct_ib_iface_t *iface = uct_ib_lane_iface(base);
    struct ibv_send_wr wrs[UCT_IB_BATCH + 1];
    uct_ib_op_t *silent = NULL; /* needs no record once it is posted; only ever the newest */
    unsigned count      = 0;

    for (; base->num_queued > 0 && count < UCT_IB_BATCH && iface->room > 0; count++) {
        uct_ib_op_t *op = uct_ib_lane_dequeue(base);
        wrs[count]      = uct_ib_op_describe(op);
        if (op->kind == UCT_IB_OP_PUT) {
            uct_ib_op_follow_with_read(op, &lane->peer_end, &wrs[count++], uct_rc_silent_id(lane));
            base->room--;
            lane->unsignalled++;
            iface->room--;
        }
        if ((wrs[count].send_flags & IBV_SEND_INLINE) && op->comp == NULL &&
            op->link.next == &base->ops && uct_rc_lane_may_be_silent(lane)) {
            wrs[count].wr_id      = uct_rc_silent_id(lane);
            wrs[count].send_flags = IBV_SEND_INLINE;
            silent                = op;
            lane->unsignalled++;
        } else {
            op->places += lane->unsignalled;
            lane->unsignalled = 0;
        }
        wrs[count].next = &wrs[count + 1];
        iface->room--;
    }
    if (count > 0) {
        struct ibv_send_wr *refused;
        wrs[count - 1].next = NULL;
        int error           = ibv_post_send(lane->qp, wrs, &refused);
        if (ucs_unlikely(error != 0)) {
            uct_rc_lane_fail_post(lane, refused, error);
        }
    }
    if (silent != NULL) {
        ucs_list_del(&silent->link);
        ucs_mpool_put(&iface->op_pool, silent);
    }
    if (ucs_unlikely(base->num_queued > 0)) {
        uct_ib_lane_sleep(base, ucs_time_now() + UCT_RC_ROOM_PAUSE);
    }
}

static UCS_NOINLINE void uct_rc_lane_give_credits(uct_rc_lane_t *lane)
{
    uct_ib_lane_t *base = &lane->super;

    if (base->is_closing || base->failure != UCS_OK) {
        return;
    }
    if (!uct_ib_iface_has_op(uct_ib_lane_iface(base))) {
        uct_ib_lane_fail(base, UCS_ERR_CONNECTION_RESET, "out of memory");
        return;
    }
    uct_ib_op_t *op   = uct_ib_op_start(base, UCT_IB_OP_INLINE);
    op->sge[0].length = 0;
    op->immediate =
        base->immediate | UCT_IB_IMMEDIATE_FLAG | uct_rc_lane_renew(lane) / UCT_RC_CREDIT_UNIT;
    uct_ib_op_enqueue(op);
    uct_rc_lane_post(base);
}

bool uct_rc_lane_post_probe(uct_ib_lane_t *lane)
{
    if (!uct_ib_iface_has_op(uct_ib_lane_iface(lane))) {
        return false;
    }
    uct_ib_op_t *op   = uct_ib_op_start(lane, UCT_IB_OP_PROBE);
    op->sge[0].length = 0;
    op->remote        = (uct_mem_t){0, 0};
    uct_ib_op_enqueue(op);
    uct_rc_lane_post(lane);
    return true;
}

static UCS_NOINLINE bool uct_rc_inject_by_send(uct_lane_t *lane, uint8_t id, uint64_t header,
                                               const void *payload, size_t length)
{
    uct_message_t message = {id, 0, sizeof(header), &header, payload, length, NULL};

    return uct_ib_lane_has_room((uct_ib_lane_t *)lane) && ((uct_ib_lane_t *)lane)->credits > 0 &&
           ((uct_ib_lane_t *)lane)->num_queued == 0 && uct_ib_send(lane, &message, NULL) == UCS_OK;
}

static bool uct_rc_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                          size_t length)
{
    uct_rc_lane_t *lane   = (uct_rc_lane_t *)base;
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);

    if (ucs_unlikely(lane->super.room <= 0 || lane->super.credits <= 0 ||
                     lane->super.num_queued > 0 || !uct_rc_lane_may_be_silent(lane))) {
        return uct_rc_inject_by_send(base, id, header, payload, length);
    }
    iface->inject_header        = header;
    iface->inject_sge[1].addr   = (uintptr_t)payload;
    iface->inject_sge[1].length = (uint32_t)length;
    iface->inject_wr.num_sge    = 1 + (length > 0);
    iface->inject_wr.wr_id      = uct_rc_silent_id(lane);
    iface->inject_wr.imm_data   = lane->super.immediate | id;
    /* If the device refuses, the send that follows fails the lane. */
    lane->super.credits--;
    lane->unsignalled++;
    lane->super.room--;
    iface->super.room--;
    return ibv_post_send(lane->qp, &iface->inject_wr, &iface->inject_refused) == 0;
}

/* Unsignalled sends need a signalled request behind them. */
static ucs_status_t uct_rc_flush(uct_lane_t *base, uct_completion_t *comp)
{
    uct_rc_lane_t *lane = (uct_rc_lane_t *)base;

    if (lane->unsignalled > 0 && lane->super.failure != UCS_OK) {
        return lane->super.is_deaf ? lane->super.failure : UCS_ERR_NO_RESOURCE;
    }
    if (lane->unsignalled > 0 && lane->super.num_queued == 0 &&
        !uct_rc_lane_post_probe(&lane->super)) {
        return UCS_ERR_NO_MEMORY;
    }
    return uct_ib_flush(base, comp);
}

static bool uct_rc_put_inject(uct_lane_t *lane, const void *payload, size_t length,
                              uct_mem_t remote)
{
    ((uct_rc_lane_t *)lane)->is_unsettled = true;
    return uct_ib_put_inject(lane, payload, length, remote);
}

/* A read completes after the writes before it are in memory. */
static ucs_status_t uct_rc_settle(uct_lane_t *base, uct_completion_t *comp)
{
    uct_rc_lane_t *lane = (uct_rc_lane_t *)base;

    if (!lane->is_unsettled || !lane->super.is_connected) {
        return uct_rc_flush(base, comp);
    }
    uct_ib_pages_t *beacon = &uct_ib_lane_iface(&lane->super)->port->beacon;
    uct_ib_mem_t sink      = {.mr = beacon->mr};
    uct_rma_t read         = {beacon->base + UCT_IB_SINK,
                              1,
                              {lane->peer_end.beacon, lane->peer_end.beacon_key},
                              &sink.super};
    ucs_status_t status    = uct_ib_get(base, &read, comp);
    lane->is_unsettled     = status != UCS_INPROGRESS;
    return status;
}

/* A key works on every queue pair, but the peer uses it on this one, which closing ends. */
static ucs_status_t uct_rc_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                                uct_mem_t **mem_p)
{
    return uct_ib_lend(lane, address, length, access, NULL, mem_p);
}

/* Credits, an error, or a message for no lane. Little of an error's completion is valid. */
static UCS_NOINLINE void uct_rc_handle_odd_receive(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    uct_ib_lane_t *lane         = wc->status == IBV_WC_SUCCESS
                                      ? uct_ib_iface_find(iface, wc->imm_data >> UCT_IB_NUMBER_SHIFT)
                                      : NULL;
    uct_ib_receives_t *receives = &iface->receives;

    if (lane != NULL && lane->source_qp == wc->qp_num) {
        receives = ((uct_rc_lane_t *)lane)->receives;
        uct_ib_lane_set_credits(
            lane, lane->credits + (int)(wc->imm_data % UCT_MESSAGE_IDS * UCT_RC_CREDIT_UNIT));
    } else if (wc->status != IBV_WC_WR_FLUSH_ERR) {
        ucs_list_for_each(uct_ib_lane_t, other, &iface->lanes, link) {
            if (other->source_qp == wc->qp_num) {
                uct_ib_lane_fail_rc(other, wc->status != IBV_WC_SUCCESS ? wc->status
                                                                        : IBV_WC_BAD_RESP_ERR);
            }
        }
    }
    if (receives->srq != NULL || receives->qp != NULL) {
        uct_ib_receives_spend(receives, uct_ib_completed_slot(wc));
        uct_ib_receives_post(receives);
    }
}

static UCS_NOINLINE void uct_rc_handle_sent(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    if (wc->wr_id & UCT_IB_WR_SILENT) {
        uct_ib_lane_t *lane = uct_ib_iface_find(iface, (uint32_t)(wc->wr_id >> UCT_IB_WR_SHIFT));
        if (lane != NULL) {
            uct_ib_lane_fail_rc(lane, wc->status);
        }
        return;
    }
    uct_ib_op_t *op = (uct_ib_op_t *)wc->wr_id;
    iface->room += op->places;
    if (ucs_unlikely(wc->status != IBV_WC_SUCCESS)) {
        uct_ib_lane_fail_rc(op->lane, wc->status);
        uct_ib_op_fail(op);
        return;
    }
    ((uct_rc_lane_t *)op->lane)->asked_time = 0;
    if (ucs_unlikely(!op->lane->is_connected)) {
        uct_ib_lane_connected(op->lane);
        uct_rc_lane_reveal((uct_rc_lane_t *)op->lane);
    }
    uct_ib_op_complete(op, UCS_OK);
}

UCS_INLINE void uct_rc_handle_one(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    uct_ib_slot_t *slot = uct_ib_completed_slot(wc);
    uct_rc_lane_t *lane;

    if (!(wc->wr_id & UCT_IB_WR_RECEIVE)) {
        uct_rc_handle_sent(iface, wc);
    } else if (ucs_unlikely(wc->status != IBV_WC_SUCCESS ||
                            (wc->imm_data & UCT_IB_IMMEDIATE_FLAG) ||
                            (lane = (uct_rc_lane_t *)uct_ib_iface_find(
                                 iface, wc->imm_data >> UCT_IB_NUMBER_SHIFT)) == NULL ||
                            lane->super.source_qp != wc->qp_num)) {
        uct_rc_handle_odd_receive(iface, wc);
    } else {
        if (ucs_likely(!lane->super.is_deaf) || (uct_rc_lane_reveal(lane), !lane->super.is_deaf)) {
            iface->super.worker->handlers[wc->imm_data % UCT_MESSAGE_IDS](
                &lane->super.super, (const void *)slot->sge.addr, wc->byte_len);
        }
        uct_ib_receives_spend(lane->receives, slot);
        if (ucs_unlikely(--lane->until_credit == 0)) {
            uct_rc_lane_give_credits(lane);
        }
    }
}

static UCS_NOINLINE unsigned uct_rc_handle(uct_ib_iface_t *iface, int count)
{
    if (ucs_unlikely(count < 0)) {
        uct_ib_iface_fail(iface, "polling", EIO);
        return 0;
    }
    for (const struct ibv_wc *wc = iface->completions; wc < iface->completions + count; wc++) {
        uct_rc_handle_one(iface, wc);
    }
    return (unsigned)count;
}

static unsigned uct_rc_poll(uct_ib_iface_t *base)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;
    int count = iface->has_peeked ? 1 : ibv_poll_cq(base->cq, UCT_IB_BATCH, base->completions);

    iface->has_peeked = false;
    return uct_rc_handle(base, count);
}

/* A completion cannot be looked at and left, so it is set aside for the next poll. */
static bool uct_rc_peek(uct_ib_iface_t *base)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;

    iface->has_peeked = iface->has_peeked || ibv_poll_cq(base->cq, 1, base->completions) > 0;
    return iface->has_peeked;
}

/* A lone completion, which is what a waiting caller gets, needs no loop. */
static unsigned uct_rc_progress(uct_poller_t *poller)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)poller;

    if (ucs_unlikely(iface->has_backlog)) {
        return uct_ib_iface_progress_all(poller);
    }
    int count = ibv_poll_cq(iface->cq, UCT_IB_BATCH, iface->completions);
    if (count == 1) {
        uct_rc_handle_one(iface, iface->completions);
        return 1;
    }
    if (count != 0) {
        return uct_rc_handle(iface, count);
    }
    return ucs_likely(--((uct_rc_iface_t *)iface)->idle_polls > 0)
               ? 0
               : uct_rc_setup_progress((uct_rc_iface_t *)iface);
}

static unsigned uct_rc_tick(uct_ib_iface_t *iface, ucs_time_t now, ucs_time_t *next)
{
    unsigned count = uct_rc_setup_progress((uct_rc_iface_t *)iface);

    if (iface->num_connecting > 0 || count > 0) {
        *next = now + UCT_IB_QUICK_TICK;
    }
    return count;
}

static ucs_status_t uct_rc_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    ucs_status_t status = uct_ib_iface_arm(poller, deadline);

    return status != UCS_OK ? status : uct_rc_setup_arm((uct_rc_iface_t *)poller);
}

static const uct_ib_locator_t *uct_rc_lane_peer(const uct_ib_lane_t *lane)
{
    return &((const uct_rc_lane_t *)lane)->peer;
}

static ucs_status_t uct_rc_iface_open(uct_domain_t *base, uct_worker_t *worker, uint8_t index,
                                      uct_iface_t **iface_p)
{
    static const uct_ib_lane_ops_t ops = {.window  = UCT_RC_WINDOW,
                                          .post    = uct_rc_lane_post,
                                          .attend  = uct_rc_lane_attend,
                                          .check   = uct_rc_lane_check,
                                          .peer    = uct_rc_lane_peer,
                                          .stop    = uct_rc_lane_stop,
                                          .release = uct_rc_lane_release,
                                          .abandon = uct_rc_iface_abandon,
                                          .shut    = uct_rc_iface_shut,
                                          .poll    = uct_rc_poll,
                                          .peek    = uct_rc_peek,
                                          .tick    = uct_rc_tick};
    const uct_rc_domain_t *domain      = (uct_rc_domain_t *)base;
    const uct_ib_port_t *port          = domain->super.port;

    if (domain->super.has_twin && !domain->is_needed && worker->expected_peers > port->max_rc_qps) {
        return UCS_ERR_NO_DEVICE; /* a job of that size takes UD */
    }
    uct_rc_iface_t *iface = calloc(1, sizeof(*iface));
    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucs_list_init(&iface->unproven);
    iface->super.receives.size = UCT_IB_BUFFER_SIZE;
    iface->super.credit_cost   = 1;
    ucs_status_t status =
        uct_ib_iface_start(&iface->super, base, worker, index, &ops,
                           uct_rc_iface_plan(iface, port, worker->expected_peers));
    if (status != UCS_OK || (status = uct_rc_iface_create_srq(iface)) != UCS_OK ||
        (status = uct_rc_setup_open(iface)) != UCS_OK) {
        uct_ib_iface_close(&iface->super.super);
        return status;
    }
    iface->reserve       = iface->super.room / 4;
    iface->idle_polls    = UCT_RC_IDLE_POLLS;
    iface->inject_sge[0] = (struct ibv_sge){(uintptr_t)&iface->inject_header, sizeof(uint64_t), 0};
    iface->inject_wr     = (struct ibv_send_wr){.sg_list    = iface->inject_sge,
                                                .opcode     = IBV_WR_SEND_WITH_IMM,
                                                .send_flags = IBV_SEND_INLINE};
    iface->super.super.latency = 1e-6;
    *iface_p                   = &iface->super.super;
    return UCS_OK;
}

const uct_transport_t uct_rc_transport = {
    .name         = "rc",
    .wire_id      = UCT_WIRE_ID_RC,
    .is_network   = true,
    .options      = uct_ib_options,
    .domains_open = uct_rc_domains_open,
    .domain_close = uct_rc_domain_close,
    .iface_open   = uct_rc_iface_open,
    .iface_close  = uct_ib_iface_close,
    .reachable    = uct_rc_reachable,
    .distance     = uct_rc_distance,
    .poller       = {uct_rc_progress, uct_ib_iface_tick, uct_rc_arm},
    .lane_open    = uct_rc_lane_open,
    .lane_close   = uct_ib_lane_close,
    .send         = uct_ib_send,
    .inject       = uct_rc_inject,
    .flush        = uct_rc_flush,
    .get          = uct_ib_get,
    .put          = uct_ib_put,
    .atomic       = uct_ib_atomic,
    .put_inject   = uct_rc_put_inject,
    .settle       = uct_rc_settle,
    .lend         = uct_rc_lend,
    .take_back    = uct_ib_take_back,
    .mem_reg      = uct_ib_mem_reg,
    .mem_import   = uct_ib_mem_import,
    .mem_dereg    = uct_ib_mem_dereg,
};
