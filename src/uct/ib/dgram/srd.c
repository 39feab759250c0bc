/* EFA's scalable reliable datagrams: the device, and the short ways of a small message. */
#include "dgram.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>
#include <ucs/sys/copy.h>

#include <errno.h>
#include <infiniband/efadv.h>
#include <stdlib.h>

#define UCT_SRD_CAPS_RNR_RETRY  2      /* in rdma-core's header from release 32 */
#define UCT_SRD_CAPS_RDMA_WRITE 8      /* from 46 */
#define UCT_SRD_FIRST_PART      0xefa0 /* it shares no RDMA with later parts */
#define UCT_SRD_MAX_SENDS       4096
#define UCT_SRD_NARROW_INLINE   32 /* with more, a work request takes two places */
#define UCT_SRD_TRIAL_TIME      (5 * UCS_SEC)

typedef struct {
    uct_dgram_domain_t super;
    struct efadv_device_attr efa;
    __typeof__(efadv_create_qp_ex) *create_qp;
    bool has_had_trial;
} uct_srd_domain_t;

extern const uct_transport_t uct_srd_transport;

static const char *uct_srd_domain_init(uct_ib_domain_t *base, uct_selection_t *selection,
                                       const ucs_config_t *config)
{
    uct_srd_domain_t *domain = (uct_srd_domain_t *)base;
    uct_ib_port_t *port      = base->port;
    __typeof__(efadv_query_device) *query =
        uct_verbs_provider_function("libefa.so.1", "efadv_query_device");

    domain->create_qp = uct_verbs_provider_function("libefa.so.1", "efadv_create_qp_ex");
    if (domain->create_qp == NULL || query(port->context, &domain->efa, sizeof(domain->efa)) != 0) {
        return "libefa cannot query it: update rdma-core";
    }
    bool can_read  = domain->efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ;
    bool can_write = domain->efa.device_caps & UCT_SRD_CAPS_RDMA_WRITE;
    port->remote_access =
        (can_write ? IBV_ACCESS_REMOTE_WRITE : 0) | (can_read ? IBV_ACCESS_REMOTE_READ : 0);
    base->super.limits_regions = true; /* to 2^20 pages, if they are writable */
    domain->super.max_rma      = domain->efa.max_rdma_size;
    domain->super.address      = (uct_dgram_address_t){
             .caps       = (can_read ? UCT_LANE_CAP_GET : 0) | (can_write ? UCT_LANE_CAP_PUT : 0),
             .max_packet = (uint16_t)ucs_min(port->port_attr.max_msg_sz, UCT_IB_BUFFER_SIZE),
             .family     = port->device_attr.vendor_part_id != UCT_SRD_FIRST_PART};
    uct_dgram_domain_init(&domain->super);
    return NULL;
}

static ucs_status_t uct_srd_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                         uct_domain_list_t *list)
{
    static const uct_ib_driver_t driver = {&uct_srd_transport, "srd", sizeof(uct_srd_domain_t),
                                           true, uct_srd_domain_init};

    return uct_ib_domains_open(&driver, selection, config, list);
}

/* Newer releases of libefa have the true size in the two bytes after the old one. */
static uint32_t uct_srd_inline_size(const struct efadv_device_attr *efa)
{
    uint16_t larger;

    memcpy(&larger, (const char *)efa + offsetof(struct efadv_device_attr, inline_buf_size) + 2,
           sizeof(larger));
    return (uint32_t)ucs_min(ucs_max(larger, efa->inline_buf_size), UCT_IB_MAX_INLINE);
}

static ucs_status_t uct_srd_iface_create_qp(uct_dgram_iface_t *iface, unsigned sends,
                                            unsigned receives)
{
    uct_srd_domain_t *domain        = (uct_srd_domain_t *)uct_dgram_iface_domain(iface);
    uct_ib_port_t *port             = iface->super.port;
    unsigned caps                   = domain->super.address.caps;
    struct efadv_qp_init_attr efa   = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    struct ibv_qp_init_attr_ex attr = {
        .send_cq        = iface->super.cq,
        .recv_cq        = iface->super.cq,
        .cap            = {sends, receives, 2, 1, uct_srd_inline_size(&domain->efa)},
        .qp_type        = IBV_QPT_DRIVER,
        .sq_sig_all     = 1,
        .comp_mask      = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd             = port->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM |
                          (caps & UCT_LANE_CAP_GET ? IBV_QP_EX_WITH_RDMA_READ : 0) |
                          (caps & UCT_LANE_CAP_PUT ? IBV_QP_EX_WITH_RDMA_WRITE : 0)};

    iface->super.max_inline  = attr.cap.max_inline_data;
    iface->super.receives.qp = domain->create_qp(port->context, &attr, &efa, sizeof(efa));
    if (iface->super.receives.qp == NULL ||
        (errno = uct_dgram_qp_start(
             iface, domain->efa.device_caps & UCT_SRD_CAPS_RNR_RETRY ? IBV_QP_RNR_RETRY : 0)) !=
            0) {
        return uct_ib_leave_out(port, "making a queue pair (each worker needs one)");
    }
    iface->qp_ex = uct_verbs.qp_to_qp_ex(iface->super.receives.qp);
    return UCS_OK;
}

/* 1 if a read from this queue pair itself succeeds, 0 if it fails, and -1 if it never ends. */
static int uct_srd_read_own(uct_dgram_iface_t *iface, const struct ibv_mr *mr, uint64_t address,
                            struct ibv_ah *ah)
{
    struct ibv_qp_ex *qp = iface->qp_ex;
    struct ibv_sge sge   = {(uintptr_t)iface->note_pages.base, 1, iface->note_pages.mr->lkey};
    struct ibv_wc wc;

    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_read(qp, mr->rkey, address);
    ibv_wr_set_sge_list(qp, 1, &sge);
    ibv_wr_set_ud_addr(qp, ah, qp->qp_base.qp_num,
                       uct_dgram_qkey(iface->super.super.worker->secret));
    if (ibv_wr_complete(qp) != 0) {
        return 0;
    }
    for (ucs_time_t deadline = ucs_time_now() + UCT_SRD_TRIAL_TIME; ucs_time_now() < deadline;
         sched_yield()) {
        if (ibv_poll_cq(iface->super.cq, 1, &wc) > 0) {
            return wc.status == IBV_WC_SUCCESS;
        }
    }
    return -1;
}

/* Nothing says that the firmware takes an address with its high bits set, so a port's first iface
 * tries one. */
static ucs_status_t uct_srd_try_fresh_iova(uct_dgram_iface_t *iface)
{
    uct_srd_domain_t *domain = (uct_srd_domain_t *)uct_dgram_iface_domain(iface);
    uct_ib_port_t *port      = iface->super.port;
    char *page               = iface->note_pages.base;
    uint64_t address         = (uintptr_t)page + (0x7fffULL << UCT_IB_GENERATION_SHIFT);

    if (!port->config.srd_fresh_iova || !(port->remote_access & IBV_ACCESS_REMOTE_READ) ||
        __atomic_exchange_n(&domain->has_had_trial, true, __ATOMIC_RELAXED)) {
        return UCS_OK;
    }
    uct_dgram_host_t *self = uct_dgram_host_get(&domain->super, &iface->super.locator);
    struct ibv_mr *mr      = self == NULL ? NULL
                                          : uct_verbs.reg_mr_iova2(port->pd, page, ucs_page_size(),
                                                                   address, IBV_ACCESS_REMOTE_READ);
    int outcome            = mr == NULL ? 0 : uct_srd_read_own(iface, mr, address, self->ah);
    if (mr != NULL) {
        uct_verbs.dereg_mr(mr);
    }
    if (self != NULL) {
        uct_dgram_host_put(&domain->super, self);
    }
    __atomic_store_n(&port->has_fresh_iova, outcome == 1, __ATOMIC_RELAXED);
    if (outcome == 0) {
        ucs_info("%s takes only plain addresses, so UCX_SRD_FRESH_IOVA is off", port->name);
    }
    errno = ETIMEDOUT;
    return outcome >= 0 ? UCS_OK : uct_ib_leave_out(port, "a read from itself");
}

static ucs_status_t uct_srd_iface_open(uct_domain_t *base, uct_worker_t *worker, uint8_t index,
                                       uct_iface_t **iface_p)
{
    uct_srd_domain_t *domain  = (uct_srd_domain_t *)base;
    const uct_ib_port_t *port = domain->super.super.port;
    unsigned limit            = (unsigned)port->device_attr.max_cqe / 2;
    unsigned places           = uct_srd_inline_size(&domain->efa) > UCT_SRD_NARROW_INLINE ? 2 : 1;
    unsigned sends            = (unsigned)ucs_min(
                   ucs_min(domain->efa.max_sq_wr / places, (unsigned)port->device_attr.max_qp_wr),
                   ucs_min(UCT_SRD_MAX_SENDS, limit));
    unsigned receives =
        (unsigned)ucs_min(ucs_max(port->config.rx_queue_length, UCT_IB_MIN_RECEIVES),
                          ucs_min(domain->efa.max_rq_wr, limit));
    uct_dgram_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    iface->super.receives.size = UCT_IB_BUFFER_SIZE;
    ucs_status_t status        = uct_dgram_iface_start(iface, base, worker, index, sends, receives);
    status = status != UCS_OK ? status : uct_srd_iface_create_qp(iface, sends, receives);
    status = status != UCS_OK ? status : uct_srd_try_fresh_iova(iface);
    iface->super.super.latency = 8e-6;
    return uct_dgram_iface_finish(iface, status, iface_p);
}

static bool uct_srd_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                           size_t length)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    struct ibv_qp_ex *qp     = iface->qp_ex;

    if (ucs_unlikely(lane->super.room <= 0 || lane->super.credits <= 0 ||
                     lane->super.num_queued > 0 || ucs_mpool_is_empty(&iface->super.op_pool) ||
                     !uct_dgram_try_lock(iface))) {
        return uct_dgram_inject(base, id, header, payload, length);
    }
    if (ucs_unlikely(iface->queue_room <= 0 || lane->next != &lane->outgoing ||
                     lane->num_injected > 0 || lane->state != UCT_DGRAM_JOINED)) {
        uct_dgram_unlock(iface);
        return uct_dgram_inject(base, id, header, payload, length);
    }
    uct_ib_op_t *op   = uct_ib_op_start(&lane->super, UCT_IB_OP_INLINE);
    op->immediate     = lane->super.immediate | id;
    op->sequence      = lane->sequence++;
    op->sge[0].addr   = (uintptr_t)op->bytes;
    op->sge[0].length = (uint32_t)(UCT_DGRAM_SRD_HEADER + sizeof(header) + length);
    memcpy(op->bytes, &op->sequence, UCT_DGRAM_SRD_HEADER);
    memcpy(op->bytes + UCT_DGRAM_SRD_HEADER, &header, sizeof(header));
    ucs_copy(op->bytes + UCT_DGRAM_SRD_HEADER + sizeof(header), payload, length);
    ibv_wr_start(qp);
    qp->wr_id    = (uintptr_t)op;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send_imm(qp, op->immediate);
    ibv_wr_set_inline_data(qp, op->bytes, op->sge[0].length);
    ibv_wr_set_ud_addr(qp, lane->host->ah, lane->super.source_qp, lane->qkey);
    int error = ibv_wr_complete(qp);
    if (ucs_unlikely(error != 0)) {
        op->queue_places = 0;
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_POST, (unsigned)error);
        uct_dgram_op_finish(op, UCS_ERR_CANCELED);
    } else {
        iface->queue_room--;
        lane->num_posted++;
    }
    uct_dgram_unlock(iface);
    return true;
}

static unsigned uct_srd_progress(uct_poller_t *poller)
{
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)poller;
    const struct ibv_wc *wc  = iface->super.completions;
    uct_dgram_lane_t *lane;

    if (ucs_unlikely(iface->super.has_backlog || !uct_dgram_try_lock(iface))) {
        return uct_ib_iface_progress_all(poller);
    }
    int count = ibv_poll_cq(iface->super.cq, UCT_IB_BATCH, iface->super.completions);
    if (ucs_unlikely(iface->has_news || (unsigned)count > 1)) {
        return uct_dgram_report(iface, count);
    }
    if (count == 0) {
        uct_dgram_unlock(iface);
        return 0;
    }
    if ((wc->wr_id & UCT_IB_WR_RECEIVE) &&
        (lane = uct_dgram_plain_receive(iface, wc, false)) != NULL) {
        uct_dgram_deliver_plain(iface, lane, wc, UCT_DGRAM_SRD_HEADER);
        return 1;
    }
    if ((wc->wr_id & UCT_DGRAM_WR_TAGS) || wc->status != IBV_WC_SUCCESS || iface->queue_room == 0 ||
        ((uct_ib_op_t *)wc->wr_id)->kind == UCT_IB_OP_INJECTED_PUT) {
        return uct_dgram_report(iface, count);
    }
    uct_ib_op_t *op  = (uct_ib_op_t *)wc->wr_id;
    lane             = (uct_dgram_lane_t *)op->lane;
    lane->asked_time = 0;
    lane->tries      = 0;
    lane->num_posted--;
    iface->queue_room++;
    uct_dgram_unlock(iface);
    if (ucs_unlikely(!uct_ib_op_try_retire(&iface->super, op))) {
        uct_ib_op_complete(op, UCS_OK);
    }
    return 1;
}

/* The queue pair lives on, so only deregistration ends a peer's access. A lane that must be able to
 * do that at once gets a region of its own, as does one that lends for writing.
 *
 * Without RDMA the buffer goes in packets, which need no copy if it is in the cache as a whole. */
static ucs_status_t uct_srd_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                                 uct_mem_t **mem_p)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)lane->iface;
    unsigned useful       = (access & UCT_ACCESS_WRITE ? UCT_LANE_CAP_PUT : 0) |
                      (access & UCT_ACCESS_READ ? UCT_LANE_CAP_GET : 0);
    bool may_share = access == UCT_ACCESS_READ && !lane->watched;

    if (((uct_dgram_lane_t *)lane)->caps & useful) {
        return uct_ib_lend(lane, address, length, access, may_share ? (void *)iface->port : lane,
                           mem_p);
    }
    ucs_rcache_query_t query = {address, length, 0, NULL, UCS_RCACHE_FOR_KEEP};
    uct_ib_region_t *region =
        access == UCT_ACCESS_READ ? uct_ib_region_get(iface->port, &query, iface->recent) : NULL;
    if (region != NULL) {
        uct_ib_region_put(iface->port, region);
    }
    return UCS_ERR_UNSUPPORTED;
}

const uct_transport_t uct_srd_transport = {
    .name         = "srd",
    .wire_id      = UCT_WIRE_ID_SRD,
    .is_network   = true,
    .domains_open = uct_srd_domains_open,
    .domain_close = uct_dgram_domain_close,
    .iface_open   = uct_srd_iface_open,
    .iface_close  = uct_ib_iface_close,
    .reachable    = uct_dgram_reachable,
    .distance     = uct_dgram_distance,
    .poller       = {uct_srd_progress, uct_ib_iface_tick, uct_dgram_arm},
    .lane_open    = uct_dgram_lane_open,
    .lane_close   = uct_ib_lane_close,
    .send         = uct_ib_send,
    .inject       = uct_srd_inject,
    .flush        = uct_ib_flush,
    .get          = uct_ib_get,
    .put          = uct_ib_put,
    .put_inject   = uct_ib_put_inject,
    .settle       = uct_ib_flush,
    .lend         = uct_srd_lend,
    .take_back    = uct_ib_take_back,
    .mem_reg      = uct_ib_mem_reg,
    .mem_import   = uct_ib_mem_import,
    .mem_dereg    = uct_ib_mem_dereg,
};
