/* The data path: posting and completions. */
#include "rc.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#define UCT_RC_SIGNAL_EVERY 64
#define UCT_RC_COMPLETIONS  16384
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

static struct ibv_send_wr uct_rc_op_describe(uct_ib_op_t *op)
{
    static const enum ibv_wr_opcode opcodes[] = {[UCT_IB_OP_INLINE] = IBV_WR_SEND_WITH_IMM,
                                                 [UCT_IB_OP_SEND]   = IBV_WR_SEND_WITH_IMM,
                                                 [UCT_IB_OP_GET]    = IBV_WR_RDMA_READ,
                                                 [UCT_IB_OP_PUT]    = IBV_WR_RDMA_WRITE,
                                                 [UCT_IB_OP_ADD]    = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                                 [UCT_IB_OP_COMPARE_SWAP] =
                                                     IBV_WR_ATOMIC_CMP_AND_SWP,
                                                 [UCT_IB_OP_PROBE] = IBV_WR_RDMA_WRITE};
    bool is_empty         = op->sge[0].length == 0; /* to some devices, that length is 2 GiB */
    struct ibv_send_wr wr = {
        .wr_id      = (uintptr_t)op,
        .sg_list    = &op->sge[is_empty],
        .num_sge    = !is_empty + (op->kind == UCT_IB_OP_SEND && op->region != NULL),
        .opcode     = opcodes[op->kind],
        .send_flags = IBV_SEND_SIGNALED | (op->kind == UCT_IB_OP_INLINE ? IBV_SEND_INLINE : 0)};

    if (op->kind <= UCT_IB_OP_SEND) {
        wr.imm_data = op->immediate;
    } else if (op->kind == UCT_IB_OP_ADD || op->kind == UCT_IB_OP_COMPARE_SWAP) {
        wr.wr.atomic.remote_addr = op->remote.address;
        wr.wr.atomic.rkey        = (uint32_t)op->remote.key;
        wr.wr.atomic.compare_add = op->operands[0];
        wr.wr.atomic.swap        = op->operands[1];
    } else {
        wr.wr.rdma.remote_addr = op->remote.address;
        wr.wr.rdma.rkey        = (uint32_t)op->remote.key;
    }
    return wr;
}

/* A write's completion leaves its bytes on their way to memory; a read of the last does not. */
static void uct_rc_follow_with_read(uct_rc_lane_t *lane, uct_ib_op_t *op, struct ibv_send_wr *wr)
{
    const uct_ib_buffer_t *sink = uct_rc_lane_iface(lane)->sink;

    op->sge[1]    = (struct ibv_sge){(uintptr_t)sink->data, 1, sink->lkey};
    wr[1]         = wr[0];
    wr[1].opcode  = IBV_WR_RDMA_READ;
    wr[1].sg_list = &op->sge[1];
    wr[1].wr.rdma.remote_addr += op->sge[0].length - 1;
    wr[0].wr_id      = uct_rc_silent_id(lane);
    wr[0].send_flags = 0;
    wr[0].next       = &wr[1];
    lane->super.room--;
    lane->unsignalled++;
    uct_rc_lane_iface(lane)->super.room--;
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
        wrs[count]      = uct_rc_op_describe(op);
        if (op->kind == UCT_IB_OP_PUT) {
            uct_rc_follow_with_read(lane, op, &wrs[count++]);
        }
        if (op->kind == UCT_IB_OP_INLINE && op->comp == NULL && op->link.next == &base->ops &&
            uct_rc_lane_may_be_silent(lane)) {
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
    uct_message_t message = {id, UCT_SEND_NOW, sizeof(header), &header, payload, length, NULL};

    return uct_ib_lane_has_room((uct_ib_lane_t *)lane) &&
           ((uct_ib_lane_t *)lane)->num_queued == 0 && uct_ib_send(lane, &message, NULL) == UCS_OK;
}

static bool uct_rc_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                          size_t length)
{
    uct_rc_lane_t *lane   = (uct_rc_lane_t *)base;
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);

    if (ucs_unlikely(lane->super.room <= 0 || lane->super.num_queued > 0 ||
                     !uct_rc_lane_may_be_silent(lane))) {
        return uct_rc_inject_by_send(base, id, header, payload, length);
    }
    iface->inject_header        = header;
    iface->inject_sge[1].addr   = (uintptr_t)payload;
    iface->inject_sge[1].length = (uint32_t)length;
    iface->inject_wr.num_sge    = 1 + (length > 0);
    iface->inject_wr.wr_id      = uct_rc_silent_id(lane);
    iface->inject_wr.imm_data   = lane->super.immediate | id;
    /* If the device refuses, these places come back as those of any unsignalled request do. */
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

/* A key works on every queue pair, but the peer uses it on this one, which closing ends. */
static ucs_status_t uct_rc_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                                uct_mem_t **mem_p)
{
    return uct_ib_lend(lane, address, length, access, NULL, mem_p);
}

static UCS_COLD void uct_rc_lane_fail_completion(uct_rc_lane_t *lane, const struct ibv_wc *wc)
{
    bool is_silent = wc->status == IBV_WC_RETRY_EXC_ERR;
    char peer[INET6_ADDRSTRLEN];

    if (!lane->super.is_closing) {
        uct_ib_lane_fail(&lane->super,
                         !lane->super.is_connected ? UCS_ERR_UNREACHABLE
                         : is_silent               ? UCS_ERR_ENDPOINT_TIMEOUT
                                                   : UCS_ERR_CONNECTION_RESET,
                         "%s, from GID index %u to %s", uct_verbs.wc_status_str(wc->status),
                         uct_rc_iface_domain(uct_rc_lane_iface(lane))->gid_index,
                         inet_ntop(AF_INET6, lane->peer_gid.raw, peer, sizeof(peer)));
    }
}

/* An error, or a message for no lane. Little of such a completion is valid. */
static UCS_COLD void uct_rc_handle_odd_receive(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    if (iface->receives.srq != NULL) {
        uct_ib_receives_recycle(&iface->receives, (uct_ib_slot_t *)(wc->wr_id - UCT_IB_WR_RECEIVE));
    }
    if (wc->status == IBV_WC_WR_FLUSH_ERR) {
        return;
    }
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        if (lane->source_qp == wc->qp_num) {
            uct_rc_lane_fail_completion((uct_rc_lane_t *)lane, wc);
        }
    }
}

static UCS_NOINLINE void uct_rc_handle_sent(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    if (wc->wr_id & UCT_IB_WR_SILENT) {
        uct_ib_lane_t *lane = iface->by_number[wc->wr_id >> UCT_IB_WR_SHIFT];
        if (lane != NULL) {
            uct_rc_lane_fail_completion((uct_rc_lane_t *)lane, wc);
        }
        return;
    }
    uct_ib_op_t *op = (uct_ib_op_t *)wc->wr_id;
    iface->room += op->places;
    if (ucs_unlikely(wc->status != IBV_WC_SUCCESS)) {
        uct_rc_lane_fail_completion((uct_rc_lane_t *)op->lane, wc);
        uct_ib_op_fail(op);
        return;
    }
    if (ucs_unlikely(op->kind == UCT_IB_OP_PROBE)) {
        uct_ib_lane_connected(op->lane);
    }
    uct_ib_op_complete(op, UCS_OK);
}

UCS_INLINE void uct_rc_handle_one(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    uct_ib_slot_t *slot = (uct_ib_slot_t *)(wc->wr_id - UCT_IB_WR_RECEIVE);
    uct_ib_lane_t *lane;

    if (!(wc->wr_id & UCT_IB_WR_RECEIVE)) {
        uct_rc_handle_sent(iface, wc);
    } else if (ucs_unlikely(wc->status != IBV_WC_SUCCESS ||
                            (lane = uct_ib_iface_addressee(iface, wc->imm_data)) == NULL ||
                            lane->source_qp != wc->qp_num)) {
        uct_rc_handle_odd_receive(iface, wc);
    } else {
        /* Nothing posts receives during an upcall, so the slot can be spent before it. */
        uct_ib_receives_t *receives = ((uct_rc_lane_t *)lane)->receives;
        uct_ib_receives_spend(receives, slot);
        uct_ib_lane_deliver(iface, lane, slot, wc->imm_data, wc->byte_len);
        uct_ib_receives_refill(receives);
    }
}

static unsigned uct_rc_handle(uct_ib_iface_t *iface, unsigned count)
{
    for (const struct ibv_wc *wc = iface->completions; wc < iface->completions + count; wc++) {
        uct_rc_handle_one(iface, wc);
    }
    return count;
}

static unsigned uct_rc_progress(uct_poller_t *poller)
{
    return uct_ib_iface_progress((uct_ib_iface_t *)poller, uct_rc_handle_one);
}

static ucs_status_t uct_rc_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    ucs_status_t status = uct_ib_iface_arm(poller, deadline);

    return status != UCS_OK ? status : uct_rc_setup_arm((uct_rc_iface_t *)poller);
}

static ucs_status_t uct_rc_iface_create_srq(uct_ib_iface_t *iface)
{
    uct_ib_domain_t *domain = uct_ib_iface_domain(iface);
    uint64_t depth =
        ucs_min(ucs_max(domain->config.rx_queue_length, UCT_IB_MIN_RECEIVES),
                ucs_min((unsigned)domain->device_attr.max_srq_wr, (unsigned)iface->room / 2));

    if (!uct_ib_receives_alloc(&iface->receives, domain, (unsigned)depth)) {
        return uct_ib_leave_out(domain, "locking receive buffers");
    }
    struct ibv_srq_init_attr attr = {.attr = {.max_wr = iface->receives.depth, .max_sge = 1}};
    if ((iface->receives.srq = uct_verbs.create_srq(domain->pd, &attr)) == NULL) {
        return uct_ib_leave_out(domain, "making a shared receive queue (see UCX_RC_SRQ)");
    }
    iface->room -= (int)iface->receives.depth;
    uct_ib_receives_post(&iface->receives);
    return UCS_OK;
}

static ucs_status_t uct_rc_iface_open(uct_domain_t *base, uct_worker_t *worker, uint8_t index,
                                      uct_iface_t **iface_p)
{
    static const uct_ib_lane_ops_t ops = {.lane_size   = sizeof(uct_rc_lane_t),
                                          .window      = UCT_RC_WINDOW,
                                          .post        = uct_rc_lane_post,
                                          .attend      = uct_rc_lane_attend,
                                          .probe       = uct_rc_lane_probe,
                                          .stop        = uct_rc_lane_stop,
                                          .release     = uct_rc_lane_release,
                                          .shut        = uct_rc_iface_shut,
                                          .handle      = uct_rc_handle,
                                          .poll_others = uct_rc_setup_progress};
    const uct_ib_domain_t *domain      = (uct_ib_domain_t *)base;
    int completions = (int)ucs_min(UCT_RC_COMPLETIONS, (unsigned)domain->device_attr.max_cqe) - 1;
    uct_rc_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucs_status_t status = uct_ib_iface_start(&iface->super, base, worker, index, &ops, completions);
    iface->super.room   = completions - 1; /* a put may take one more than there is */
    if (status == UCS_OK && domain->config.rc_srq && domain->device_attr.max_srq > 0) {
        status = uct_rc_iface_create_srq(&iface->super);
    }
    if (status != UCS_OK || (status = uct_rc_setup_open(iface)) != UCS_OK) {
        uct_ib_iface_close(&iface->super.super);
        return status;
    }
    iface->reserve       = iface->super.room / 4;
    iface->max_inline    = UCT_IB_MAX_INLINE;
    iface->sink          = iface->super.buffers;
    iface->super.buffers = iface->sink->next;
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
    .lend         = uct_rc_lend,
    .take_back    = uct_ib_take_back,
    .mem_reg      = uct_ib_mem_reg,
    .mem_dereg    = uct_ib_mem_dereg,
};
