/* The data path: posting, completions, and putting messages back in sequence. */
#include "srd.h"

#include <ucs/sys/copy.h>

#include <stdlib.h>

#define UCT_SRD_WINDOW    256 /* a quarter of what a receiver can tell from a duplicate */
#define UCT_SRD_MAX_SENDS 4096

UCS_COLD void uct_srd_lane_fail_post(uct_srd_lane_t *lane, int error)
{
    uct_ib_lane_fail(&lane->super, UCS_ERR_CONNECTION_RESET, "the device refuses work: %s",
                     strerror(error));
    if (lane->control.buffer != NULL && lane->super.num_queued > 0) {
        ucs_list_for_each(uct_ib_op_t, op, &lane->super.queued, queue_link) {
            if (op == &lane->control) {
                ucs_list_del(&op->queue_link);
                lane->super.num_queued--;
                uct_srd_control_done(lane);
            }
        }
    }
}

void uct_srd_lane_post(uct_ib_lane_t *base)
{
    uct_srd_lane_t *lane   = (uct_srd_lane_t *)base;
    uct_srd_iface_t *iface = uct_srd_lane_iface(lane);
    unsigned count         = (unsigned)ucs_min(base->num_queued, (unsigned)iface->super.room);
    ucs_list_t *link       = base->queued.next;

    if (count > 0) {
        ibv_wr_start(iface->qp);
        for (unsigned i = 0; i < count; i++, link = link->next) {
            uct_ib_op_t *op = ucs_container_of(link, uct_ib_op_t, queue_link);
            uct_srd_op_describe(iface->qp, lane, op, op->kind, 0);
        }
        int error = ibv_wr_complete(iface->qp);
        if (ucs_unlikely(error != 0)) {
            uct_srd_lane_fail_post(lane, error);
            return;
        }
    }
    for (iface->super.room -= (int)count; count > 0; count--) {
        uct_ib_lane_dequeue(base);
    }
    if (ucs_unlikely(base->num_queued > 0)) {
        uct_ib_lane_sleep(base, ucs_time_now() + UCT_SRD_MIN_PAUSE);
    }
}

static bool uct_srd_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                           size_t length)
{
    uct_srd_lane_t *lane   = (uct_srd_lane_t *)base;
    uct_srd_iface_t *iface = uct_srd_lane_iface(lane);
    struct ibv_qp_ex *qp   = iface->qp;

    if (ucs_unlikely(!uct_ib_lane_has_room(&lane->super) || lane->super.num_queued > 0 ||
                     !uct_ib_iface_has_op(&iface->super))) {
        return false;
    }
    uct_ib_op_t *op   = uct_ib_op_start(&lane->super, UCT_IB_OP_INLINE);
    op->immediate     = lane->super.immediate | id;
    op->operands[0]   = header;
    op->sge[0].length = (uint32_t)(sizeof(header) + length);
    lane->super.immediate += UCT_IB_SEQUENCE_STEP;
    ucs_copy(op->bytes + sizeof(header), payload, length);
    ibv_wr_start(qp);
    uct_srd_op_describe(qp, lane, op, UCT_IB_OP_INLINE, 0);
    int error = ibv_wr_complete(qp);
    if (ucs_unlikely(error != 0)) {
        uct_ib_op_enqueue(op);
        uct_srd_lane_fail_post(lane, error);
    } else {
        iface->super.room--;
    }
    return true;
}

/* Old releases of rdma-core give many errors one status, so the vendor's code decides. */
static UCS_COLD void uct_srd_handle_error(uct_ib_op_t *op, const struct ibv_wc *wc)
{
    uct_srd_lane_t *lane = (uct_srd_lane_t *)op->lane;
    bool is_silent =
        wc->vendor_err == UCT_SRD_ERROR_SILENT || wc->vendor_err == UCT_SRD_ERROR_NO_ANSWER;
    bool is_gone = wc->vendor_err == UCT_SRD_ERROR_NO_QP || wc->vendor_err == UCT_SRD_ERROR_ABORT;
    ucs_status_t status = lane->peer_number == 0 ? UCS_ERR_UNREACHABLE
                          : is_silent            ? UCS_ERR_ENDPOINT_TIMEOUT
                                                 : UCS_ERR_CONNECTION_RESET;

    if (is_silent) {
        uct_ib_lane_fail(&lane->super, status,
                         "no answer (EFA error %u): the security group must allow all traffic to "
                         "and from itself",
                         wc->vendor_err);
    } else if (is_gone || wc->vendor_err == UCT_SRD_ERROR_BAD_KEY ||
               wc->vendor_err == UCT_SRD_ERROR_NO_AH) {
        uct_ib_lane_fail(&lane->super, status, "the peer has %s (EFA error %u)",
                         is_gone ? "exited" : "withdrawn its memory", wc->vendor_err);
    } else {
        uct_ib_lane_fail(&lane->super, status, "%s (EFA error %u)",
                         uct_verbs.wc_status_str(wc->status), wc->vendor_err);
    }
    if (is_silent || is_gone) {
        lane->has_said_close = true;
        lane->controls_due   = 0;
    }
    if (op->kind == UCT_IB_OP_CONTROL) {
        uct_srd_control_done(lane);
    } else {
        uct_ib_op_fail(op);
    }
}

/* A slot without a work request is a copy. */
static void uct_srd_early_free(uct_srd_iface_t *iface, uct_ib_slot_t *slot)
{
    if (slot->wr.sg_list == NULL) {
        free(slot);
    } else {
        iface->num_early--;
        uct_ib_receives_recycle(&iface->super.receives, slot);
    }
}

void uct_srd_lane_drop_early(uct_srd_lane_t *lane)
{
    ucs_list_for_each(uct_ib_slot_t, slot, &lane->early, link) {
        uct_srd_early_free(uct_srd_lane_iface(lane), slot);
    }
}

UCS_INLINE int32_t uct_srd_lead(const uct_srd_lane_t *lane, uint32_t immediate)
{
    return (int32_t)(immediate - lane->expected) >> UCT_IB_SEQUENCE_SHIFT;
}

/* Keeps a message that came before its turn. True if that took the slot: at most half are taken,
 * or the message that is awaited might find none. */
static bool uct_srd_keep_early(uct_srd_lane_t *lane, uct_ib_slot_t *slot, const struct ibv_wc *wc)
{
    uct_srd_iface_t *iface = uct_srd_lane_iface(lane);
    int32_t lead           = uct_srd_lead(lane, wc->imm_data);
    int32_t other          = 0;
    ucs_list_t *before     = lane->early.prev;
    uct_ib_slot_t *kept    = slot;

    while (before != &lane->early &&
           (other = uct_srd_lead(lane, ucs_container_of(before, uct_ib_slot_t, link)->immediate)) >
               lead) {
        before = before->prev;
    }
    if (lead < 0 || lead == other || lane->super.is_deaf) {
        return false;
    }
    if (iface->num_early < iface->super.receives.depth / 2) {
        iface->num_early++;
    } else if ((kept = malloc(sizeof(*kept) + wc->byte_len)) != NULL) {
        *kept = (uct_ib_slot_t){.sge.addr = (uintptr_t)(kept + 1)};
        memcpy(kept + 1, (const void *)slot->sge.addr, wc->byte_len);
    } else {
        uct_ib_lane_fail(&lane->super, UCS_ERR_CONNECTION_RESET, "out of memory");
        return false;
    }
    kept->immediate = wc->imm_data;
    kept->length    = wc->byte_len;
    ucs_list_add_head(before, &kept->link);
    return kept == slot;
}

static UCS_NOINLINE void uct_srd_deliver_early(uct_srd_lane_t *lane)
{
    ucs_list_for_each(uct_ib_slot_t, slot, &lane->early, link) {
        if (uct_srd_lead(lane, slot->immediate) != 0) {
            return;
        }
        ucs_list_del(&slot->link);
        lane->expected += UCT_IB_SEQUENCE_STEP;
        uct_ib_lane_deliver(uct_ib_lane_iface(&lane->super), &lane->super, slot, slot->immediate,
                            slot->length);
        uct_srd_early_free(uct_srd_lane_iface(lane), slot);
    }
}

/* Anything but the next message of a lane. */
static UCS_NOINLINE void uct_srd_handle_odd_receive(uct_srd_iface_t *iface, const struct ibv_wc *wc)
{
    uct_ib_slot_t *slot = (uct_ib_slot_t *)(wc->wr_id - UCT_IB_WR_RECEIVE);

    /* Else it is no packet of ours, or its sender has the error too. */
    if (wc->status == IBV_WC_SUCCESS && (wc->wc_flags & IBV_WC_WITH_IMM)) {
        uct_ib_lane_t *lane = uct_ib_iface_addressee(&iface->super, wc->imm_data);
        if (wc->imm_data == 0) {
            uct_srd_handle_control(iface, (const void *)slot->sge.addr, wc->byte_len);
        } else if (lane != NULL && lane->source_qp == wc->src_qp &&
                   uct_srd_keep_early((uct_srd_lane_t *)lane, slot, wc)) {
            return;
        }
    }
    uct_ib_receives_recycle(&iface->super.receives, slot);
}

UCS_INLINE void uct_srd_handle_receive(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    uct_srd_lane_t *lane = wc->status == IBV_WC_SUCCESS && (wc->wc_flags & IBV_WC_WITH_IMM)
                               ? (uct_srd_lane_t *)uct_ib_iface_addressee(iface, wc->imm_data)
                               : NULL;

    if (ucs_unlikely(lane == NULL || lane->super.source_qp != wc->src_qp ||
                     uct_srd_lead(lane, wc->imm_data) != 0)) {
        uct_srd_handle_odd_receive((uct_srd_iface_t *)iface, wc);
        return;
    }
    lane->expected += UCT_IB_SEQUENCE_STEP;
    uct_ib_lane_deliver(iface, &lane->super, (uct_ib_slot_t *)(wc->wr_id - UCT_IB_WR_RECEIVE),
                        wc->imm_data, wc->byte_len);
    uct_ib_receives_recycle(&iface->receives, (uct_ib_slot_t *)(wc->wr_id - UCT_IB_WR_RECEIVE));
    if (ucs_unlikely(!ucs_list_is_empty(&lane->early))) {
        uct_srd_deliver_early(lane);
    }
}

/* The operation's last try has ended. */
static UCS_NOINLINE void uct_srd_op_finish(const struct ibv_wc *wc)
{
    uct_ib_op_t *op = uct_srd_completed_op(wc);

    if (ucs_unlikely(wc->status != IBV_WC_SUCCESS)) {
        uct_srd_handle_error(op, wc);
    } else if (op->kind == UCT_IB_OP_CONTROL) {
        uct_srd_control_done((uct_srd_lane_t *)op->lane);
    } else {
        uct_ib_op_complete(op, UCS_OK);
    }
}

/* An error, or the end of a second try. */
static UCS_COLD void uct_srd_handle_odd_sent(uct_srd_iface_t *iface, const struct ibv_wc *wc)
{
    uct_ib_lane_t *lane = uct_srd_completed_op(wc)->lane;

    iface->super.room += !(wc->wr_id & UCT_SRD_WR_RESENT);
    if (uct_srd_resend_take(iface, wc)) {
        uct_ib_lane_need_attention(lane);
    } else {
        uct_srd_op_finish(wc);
    }
}

UCS_INLINE void uct_srd_handle_one(uct_ib_iface_t *iface, const struct ibv_wc *wc)
{
    if (wc->wr_id & UCT_IB_WR_RECEIVE) {
        uct_srd_handle_receive(iface, wc);
    } else if (ucs_unlikely(wc->status != IBV_WC_SUCCESS || (wc->wr_id & UCT_SRD_WR_RESENT))) {
        uct_srd_handle_odd_sent((uct_srd_iface_t *)iface, wc);
    } else {
        iface->room++;
        if (ucs_unlikely(!uct_ib_op_try_retire(iface, (uct_ib_op_t *)wc->wr_id))) {
            uct_srd_op_finish(wc);
        }
    }
}

static unsigned uct_srd_handle(uct_ib_iface_t *iface, unsigned count)
{
    for (const struct ibv_wc *wc = iface->completions; wc < iface->completions + count; wc++) {
        uct_srd_handle_one(iface, wc);
    }
    return count;
}

static unsigned uct_srd_progress(uct_poller_t *poller)
{
    return uct_ib_iface_progress((uct_ib_iface_t *)poller, uct_srd_handle_one);
}

static unsigned uct_srd_collect(uct_ib_iface_t *iface)
{
    struct ibv_wc *found;
    unsigned count = uct_srd_resend_collect((uct_srd_iface_t *)iface, &found);

    for (unsigned i = 0; i < count; i++) {
        if (found[i].wr_id & UCT_IB_WR_RECEIVE) {
            uct_srd_handle_receive(iface, &found[i]);
        } else {
            uct_srd_op_finish(&found[i]);
        }
    }
    free(found);
    return count;
}

/* Without RDMA the buffer goes in packets, which need no copy if it is in the cache as a whole. */
static ucs_status_t uct_srd_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                                 uct_mem_t **mem_p)
{
    uct_ib_domain_t *domain = (uct_ib_domain_t *)lane->iface->domain;
    unsigned useful         = (access & UCT_ACCESS_WRITE ? UCT_LANE_CAP_PUT : 0) |
                      (access & UCT_ACCESS_READ ? UCT_LANE_CAP_GET : 0);

    if (((uct_srd_lane_t *)lane)->shared_caps & useful) {
        return uct_ib_lend(lane, address, length, access, lane, mem_p);
    }
    uct_ib_region_t *region =
        access == UCT_ACCESS_READ
            ? uct_ib_region_get(domain, address, length, 0, NULL, UCS_RCACHE_FOR_KEEP)
            : NULL;
    if (region != NULL) {
        uct_ib_region_put(domain, region);
    }
    return UCS_ERR_UNSUPPORTED;
}

static void uct_srd_iface_shut(uct_ib_iface_t *iface)
{
    uct_srd_resend_stop((uct_srd_iface_t *)iface);
    if (iface->receives.qp != NULL) {
        uct_verbs.destroy_qp(iface->receives.qp);
    }
    iface->receives.until_post = UINT32_MAX; /* nothing is posted again */
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        uct_srd_lane_release(lane, true);
        uct_ib_lane_free(lane);
    }
    ucs_hash_cleanup(&((uct_srd_iface_t *)iface)->by_key);
}

static ucs_status_t uct_srd_iface_open(uct_domain_t *base, uct_worker_t *worker, uint8_t index,
                                       uct_iface_t **iface_p)
{
    static const uct_ib_lane_ops_t ops = {.lane_size = sizeof(uct_srd_lane_t),
                                          .window    = UCT_SRD_WINDOW,
                                          .post      = uct_srd_lane_post,
                                          .attend    = uct_srd_lane_attend,
                                          .probe     = uct_srd_lane_probe,
                                          .stop      = uct_srd_lane_stop,
                                          .release   = uct_srd_lane_release,
                                          .shut      = uct_srd_iface_shut,
                                          .handle    = uct_srd_handle,
                                          .collect   = uct_srd_collect};
    uct_srd_domain_t *domain           = (uct_srd_domain_t *)base;
    unsigned limit                     = (unsigned)domain->super.device_attr.max_cqe / 2;
    /* With more than 32 bytes inline, a work request takes two places. */
    unsigned places = domain->efa.inline_buf_size > 32 ? 2 : 1;
    unsigned sends =
        (unsigned)ucs_min(ucs_min(domain->efa.max_sq_wr / places, UCT_SRD_MAX_SENDS), limit);
    unsigned receives =
        (unsigned)ucs_min(ucs_max(domain->super.config.rx_queue_length, UCT_IB_MIN_RECEIVES),
                          ucs_min(domain->efa.max_rq_wr, limit));
    uct_srd_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucs_hash_init(&iface->by_key);
    ucs_status_t status =
        uct_ib_iface_start(&iface->super, base, worker, index, &ops, (int)(sends + receives));
    if (status == UCS_OK) {
        status = uct_ib_receives_alloc(&iface->super.receives, &domain->super, receives)
                     ? uct_srd_iface_create_qp(iface, sends, receives)
                     : uct_ib_leave_out(&domain->super, "locking receive buffers");
    }
    if (status != UCS_OK) {
        uct_ib_iface_close(&iface->super.super);
        return status;
    }
    uct_ib_receives_post(&iface->super.receives);
    uct_srd_resend_init(iface, (int)sends, (int)ucs_min(ucs_max(sends / 4, 1), UCT_SRD_WINDOW));
    iface->super.room          = (int)sends - iface->resend.room;
    iface->super.super.latency = 8e-6;
    *iface_p                   = &iface->super.super;
    return UCS_OK;
}

const uct_transport_t uct_srd_transport = {
    .name         = "srd",
    .wire_id      = UCT_WIRE_ID_SRD,
    .is_network   = true,
    .domains_open = uct_srd_domains_open,
    .domain_close = uct_srd_domain_close,
    .iface_open   = uct_srd_iface_open,
    .iface_close  = uct_ib_iface_close,
    .reachable    = uct_srd_reachable,
    .poller       = {uct_srd_progress, uct_ib_iface_tick, uct_ib_iface_arm},
    .lane_open    = uct_srd_lane_open,
    .lane_close   = uct_ib_lane_close,
    .send         = uct_ib_send,
    .inject       = uct_srd_inject,
    .flush        = uct_ib_flush,
    .get          = uct_ib_get,
    .put          = uct_ib_put,
    .lend         = uct_srd_lend,
    .take_back    = uct_ib_take_back,
    .mem_reg      = uct_ib_mem_reg,
    .mem_dereg    = uct_ib_mem_dereg,
};
