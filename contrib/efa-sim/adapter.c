/* Adapters with RC and UD queue pairs: their addresses, their objects and their events. */
#include "sim.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define SIM_LID_STEP 4096 /* by which EFA_SIM_LID moves every LID */
#define SIM_WQE_SIZE 64

/* A RoCE port's table. With EFA_SIM_FOREIGN_GID, the third is another container's. */
enum {
    SIM_GID_V1,
    SIM_GID_LINK_LOCAL,
    SIM_GID_FIRST_IPV4,
    SIM_GID_SECOND_IPV4,
    SIM_GIDS
};

void sim_adapter_describe(struct ibv_context *context, struct ibv_device_attr *attr)
{
    bool has_srq = sim_context(context)->profile.has_srq;

    attr->vendor_id      = has_srq ? 0x2c9 : 0x8086;
    attr->max_mr_size    = UINT64_MAX;
    attr->max_qp         = (int)sim_settings.max_qp;
    attr->max_sge        = SIM_MAX_SGE;
    attr->max_ah         = INT32_MAX;
    attr->max_pkeys      = 2;
    attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = 16;
    attr->atomic_cap                                 = !has_srq ? IBV_ATOMIC_NONE
                                                       : sim_settings.global_atomics ? IBV_ATOMIC_GLOB
                                                                                     : IBV_ATOMIC_HCA;
    attr->max_srq                                    = has_srq ? SIM_MAX_QUEUES : 0;
    attr->max_srq_wr                                 = has_srq ? SIM_MAX_DEPTH - 1 : 0;
    attr->max_srq_sge                                = has_srq;
}

void sim_adapter_describe_port(struct ibv_context *context, struct ibv_port_attr *attr)
{
    const sim_context_t *own = sim_context(context);
    bool is_roce             = own->profile.is_roce;

    attr->state        = sim_links[own->node] == SIM_LINK_DOWN ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    attr->link_layer   = is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    attr->lid          = is_roce ? 0 : (uint16_t)(own->node + 1 + sim_settings.lid * SIM_LID_STEP);
    attr->gid_tbl_len  = is_roce ? SIM_GIDS : 1;
    attr->pkey_tbl_len = 2;
    attr->max_msg_sz   = SIM_MAX_RDMA;
    attr->active_mtu   = own->profile.has_srq ? IBV_MTU_4096 : IBV_MTU_1024;
    attr->active_speed = is_roce ? 32 : 128;
}

/* On RoCE each device of a host is in a subnet of its own: 10.device.host/16. */
int sim_adapter_gid(struct ibv_context *context, int index, struct ibv_gid_entry *entry)
{
    const sim_context_t *own = sim_context(context);
    uint32_t host            = own->node / SIM_MAX_DEVICES;

    *entry = (struct ibv_gid_entry){
        .gid = sim_gid(own->node), .gid_index = (uint32_t)index, .port_num = 1};
    if (index < 0 || index >= (own->profile.is_roce ? SIM_GIDS : 1)) {
        return EINVAL;
    }
    entry->gid_type = !own->profile.is_roce ? IBV_GID_TYPE_IB
                      : index == SIM_GID_V1 ? IBV_GID_TYPE_ROCE_V1
                                            : IBV_GID_TYPE_ROCE_V2;
    if (index >= SIM_GID_FIRST_IPV4) {
        entry->gid = (union ibv_gid){{[10] = 255,
                                      255,
                                      index == SIM_GID_FIRST_IPV4 ? 10 : 100,
                                      own->node % SIM_MAX_DEVICES,
                                      (uint8_t)(host >> 8),
                                      (uint8_t)host}};
    }
    return 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    return sim_is_efa(context) ? (errno = EOPNOTSUPP) : sim_adapter_gid(context, (int)index, entry);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t most,
                             uint32_t flags, size_t size)
{
    struct ibv_gid_entry entry;
    ssize_t count = 0;

    if (sim_is_efa(context)) {
        return -(errno = EOPNOTSUPP);
    }
    for (; sim_adapter_gid(context, (int)count, &entry) == 0; count++) {
        if ((size_t)count == most) {
            return -EINVAL;
        }
        table[count] = entry;
    }
    return count;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* A tenant is a limited member of the default partition, and a full one of its own. */
uint16_t sim_adapter_pkey(int index)
{
    return sim_settings.tenant == 0
               ? (index == 0 ? 0xffff : 0)
               : (index == 0 ? 0x7fff : (uint16_t)(0x8000 | sim_settings.tenant));
}

int sim_adapter_route(struct ibv_context *context, const struct ibv_ah_attr *attr, uint32_t *node)
{
    const uint8_t *gid = attr->grh.dgid.raw;

    if (attr->port_num != 1 || attr->sl > 15) {
        return EINVAL;
    }
    sim_counters.service_level = attr->sl;
    if (!sim_context(context)->profile.is_roce) {
        *node = attr->dlid - 1U - (uint32_t)sim_settings.lid * SIM_LID_STEP;
        return attr->dlid == 0 ? EINVAL : 0;
    }
    if (!attr->is_global || attr->grh.sgid_index >= SIM_GIDS || attr->grh.hop_limit == 0) {
        return EINVAL;
    }
    if (sim_settings.foreign_gid && attr->grh.sgid_index == SIM_GID_FIRST_IPV4) {
        return ENODEV;
    }
    if (sim_is_due(&sim_settings.slow_routes) || sim_settings.slow_routes > 0) {
        return ETIMEDOUT; /* the neighbour's hardware address is not known yet */
    }
    sim_counters.traffic_class = attr->grh.traffic_class;
    *node = gid[0] == 0 ? (uint32_t)(gid[14] << 8 | gid[15]) * SIM_MAX_DEVICES + gid[13]
                        : (uint32_t)be64toh(attr->grh.dgid.global.interface_id);
    return (gid[0] == 0) == (attr->grh.sgid_index >= SIM_GID_FIRST_IPV4) ? 0 : EINVAL;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    SIM_LOCK(pd->context);
    if (!sim_context(pd->context)->profile.has_srq) {
        return sim_refuse(EOPNOTSUPP);
    }
    if (attr->attr.max_wr == 0 || attr->attr.max_wr >= SIM_MAX_DEPTH || attr->attr.max_sge != 1) {
        return sim_refuse(EINVAL);
    }
    struct ibv_srq *srq = sim_is_due(&sim_settings.fail_create) ? NULL : calloc(1, sizeof(*srq));
    int number =
        srq == NULL ? -1 : sim_claim(sim_fabric->qps, sizeof(sim_shared_qp_t), 2, SIM_MAX_QUEUES);
    if (number < 0) {
        free(srq);
        return sim_refuse(ENOMEM);
    }
    sim_fabric->qps[number].depth = attr->attr.max_wr;
    srq->context                  = pd->context;
    srq->pd                       = pd;
    srq->handle                   = (uint32_t)number;
    ((sim_pd_t *)pd)->users++;
    return srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    SIM_LOCK(srq->context);
    for (const sim_qp_t *qp = sim_qps; qp != NULL; qp = qp->next) {
        if (qp->ex.qp_base.srq == srq) {
            return EBUSY;
        }
    }
    sim_fabric->qps[srq->handle] = (sim_shared_qp_t){0};
    sim_counters.objects--;
    ((sim_pd_t *)srq->pd)->users--;
    free(srq);
    return 0;
}

/* The send queue's ring is pinned. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    SIM_LOCK(pd->context);
    const sim_context_t *own       = sim_context(pd->context);
    bool is_rc                     = attr->qp_type == IBV_QPT_RC;
    struct ibv_qp_init_attr_ex all = {.pd = pd};
    long ring =
        (long)attr->cap.max_send_wr * (attr->cap.max_inline_data / SIM_WQE_SIZE + 2) * SIM_WQE_SIZE;

    if (sim_is_efa(pd->context) || (!is_rc && attr->qp_type != IBV_QPT_UD)) {
        return sim_refuse(EOPNOTSUPP);
    }
    if (attr->send_cq == NULL || attr->recv_cq == NULL || attr->cap.max_send_wr > SIM_MAX_SENDS ||
        attr->cap.max_send_sge > SIM_MAX_SGE ||
        attr->cap.max_inline_data > own->profile.inline_size ||
        (attr->srq == NULL && (attr->cap.max_recv_sge > 2 ||
                               attr->cap.max_recv_wr > (is_rc ? SIM_RC_DEPTH : SIM_MAX_SENDS)))) {
        return sim_refuse(EINVAL);
    }
    if (sim_is_due(&sim_settings.fail_create) ||
        (sim_settings.max_qp < SIM_MAX_QPS &&
         sim_census(sim_fabric->qps, sizeof(sim_shared_qp_t), SIM_MAX_QPS, own->node,
                    (int)sim_settings.max_qp) >= sim_settings.max_qp) ||
        !sim_lock_bytes(ring)) {
        return sim_refuse(ENOMEM);
    }
    memcpy(&all, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    all.cap.max_recv_wr = attr->srq != NULL ? 0 : all.cap.max_recv_wr;
    sim_qp_t *qp        = sim_qp_create(&all);
    if (qp == NULL) {
        sim_lock_bytes(-ring);
        return sim_refuse(ENOMEM);
    }
    attr->cap        = all.cap;
    qp->locked_bytes = ring;
    sim_counters.rc_qps += is_rc;
    sim_counters.rc_qps_made += is_rc;
    return &qp->ex.qp_base;
}

/* Its sends are flushed by the engine. */
void sim_adapter_break_qp(sim_qp_t *qp)
{
    struct ibv_qp *base     = &qp->ex.qp_base;
    sim_shared_qp_t *shared = &sim_fabric->qps[base->qp_num];

    qp->owes_last_receive |= base->srq != NULL && base->state != IBV_QPS_ERR;
    base->state         = IBV_QPS_ERR;
    shared->can_receive = false;
    for (; shared->head != shared->tail; shared->head++) {
        sim_complete(shared->cq,
                     sim_completion(base->qp_num, sim_receive_at(base->qp_num, shared->head)->wr_id,
                                    IBV_WC_RECV, SIM_FLUSHED));
    }
}

/* The attributes that the step to a state needs, or 0 if there is no such step. */
static int sim_adapter_step(const struct ibv_qp *qp, enum ibv_qp_state state)
{
    bool is_rc = qp->qp_type == IBV_QPT_RC;

    if (state == IBV_QPS_INIT && qp->state == IBV_QPS_RESET) {
        return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
               (is_rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    }
    if (state == IBV_QPS_RTR && qp->state == IBV_QPS_INIT) {
        return IBV_QP_STATE |
               (is_rc ? IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
                      : 0);
    }
    if (state == IBV_QPS_RTS && qp->state == IBV_QPS_RTR) {
        return IBV_QP_STATE | IBV_QP_SQ_PSN |
               (is_rc
                    ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC
                    : 0);
    }
    return state == IBV_QPS_ERR || (state == IBV_QPS_RTS && qp->state == IBV_QPS_SQE) ? IBV_QP_STATE
                                                                                      : 0;
}

int sim_adapter_modify_qp(sim_qp_t *qp, const struct ibv_qp_attr *attr, int mask)
{
    struct ibv_qp *base     = &qp->ex.qp_base;
    sim_shared_qp_t *shared = &sim_fabric->qps[base->qp_num];
    int needed              = sim_adapter_step(base, attr->qp_state);

    if (needed == 0 || mask != needed ||
        ((mask & IBV_QP_PORT) && (attr->port_num != 1 || attr->pkey_index > 1)) ||
        ((mask & IBV_QP_PATH_MTU) &&
         (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_4096 ||
          attr->max_dest_rd_atomic > 16)) ||
        ((mask & IBV_QP_TIMEOUT) &&
         (attr->timeout > 31 || attr->retry_cnt > 7 || attr->max_rd_atomic > 16))) {
        return EINVAL;
    }
    if (attr->qp_state == IBV_QPS_ERR) {
        sim_adapter_break_qp(qp);
        return 0;
    }
    if (mask & IBV_QP_AV) {
        int error = sim_adapter_route(base->context, &attr->ah_attr, &shared->peer_node);
        if (error != 0) {
            return error;
        }
        shared->peer          = attr->dest_qp_num;
        shared->psn           = attr->rq_psn;
        sim_counters.path_mtu = 128L << attr->path_mtu;
    }
    if (mask & IBV_QP_PORT) {
        shared->pkey   = sim_adapter_pkey(attr->pkey_index);
        shared->qkey   = mask & IBV_QP_QKEY ? attr->qkey : 0;
        shared->access = mask & IBV_QP_ACCESS_FLAGS ? attr->qp_access_flags : 0;
    }
    if (mask & IBV_QP_TIMEOUT) {
        qp->psn         = attr->sq_psn;
        qp->rnr_retry   = attr->rnr_retry;
        qp->patience_ms = attr->timeout == 0
                              ? 0
                              : (4096ULL << attr->timeout) * (attr->retry_cnt + 1U) / 1000000 + 1;
    }
    base->state         = attr->qp_state;
    shared->can_receive = base->state != IBV_QPS_INIT;
    return 0;
}

int sim_adapter_event(struct ibv_context *context, struct ibv_async_event *event)
{
    SIM_LOCK(context);
    sim_context_t *own = sim_context(context);
    uint8_t link = sim_links[own->node] == SIM_LINK_SILENT ? SIM_LINK_UP : sim_links[own->node];

    *event = (struct ibv_async_event){.element.port_num = 1, .event_type = IBV_EVENT_LID_CHANGE};
    if (link != own->link) {
        own->link         = link;
        event->event_type = link == SIM_LINK_UP     ? IBV_EVENT_PORT_ACTIVE
                            : link == SIM_LINK_DOWN ? IBV_EVENT_PORT_ERR
                                                    : IBV_EVENT_DEVICE_FATAL;
        return 0;
    }
    if (own->lid != sim_settings.lid) {
        own->lid = sim_settings.lid;
        return 0;
    }
    for (sim_qp_t *qp = sim_qps; qp != NULL; qp = qp->next) {
        if (qp->owes_last_receive && qp->ex.qp_base.context == context) {
            qp->owes_last_receive = false;
            *event =
                (struct ibv_async_event){{.qp = &qp->ex.qp_base}, IBV_EVENT_QP_LAST_WQE_REACHED};
            return 0;
        }
    }
    return EAGAIN;
}

const char *ibv_event_type_str(enum ibv_event_type type)
{
    return type == IBV_EVENT_PORT_ERR       ? "port error"
           : type == IBV_EVENT_DEVICE_FATAL ? "local catastrophic error"
                                            : "an event";
}
