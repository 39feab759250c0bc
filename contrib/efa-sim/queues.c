/* Completion queues, their channels, and queue pairs. */
#include "sim.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SIM_INIT_MASK (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)

typedef struct {
    struct ibv_comp_channel channel;
    uint32_t number;
} sim_channel_t;

static sim_cq_t *sim_cqs[SIM_MAX_QUEUES];

static uint32_t sim_round_up(uint32_t depth)
{
    return depth <= 1 ? 1 : 1U << (32 - __builtin_clz(depth - 1));
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    SIM_LOCK(context);
    sim_channel_t *own = calloc(1, sizeof(*own));

    if (own == NULL) {
        return NULL;
    }
    own->number  = ++sim_fabric->serial;
    own->channel = (struct ibv_comp_channel){context, sim_channel_open(own->number), 0};
    if (own->channel.fd < 0) {
        free(own);
        return NULL;
    }
    return &own->channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    if (channel->refcnt > 0) {
        return EBUSY;
    }
    close(channel->fd);
    free(channel);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context)
{
    uint32_t number;

    do {
        if (read(channel->fd, &number, sizeof(number)) != sizeof(number)) {
            return -1;
        }
    } while (sim_cqs[number] == NULL);
    sim_cqs[number]->events_taken++;
    *cq      = &sim_cqs[number]->cq;
    *context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    cq->comp_events_completed += count;
}

static int sim_req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    SIM_LOCK(cq->context);
    if (solicited_only && sim_is_efa(cq->context)) {
        return EOPNOTSUPP;
    }
    sim_fabric->cqs[cq->handle].is_armed = cq->channel != NULL && !solicited_only;
    return 0;
}

void sim_complete(uint32_t number, sim_completion_t completion)
{
    sim_shared_cq_t *cq = &sim_fabric->cqs[number];

    if (cq->tail - cq->head == cq->depth) {
        sim_abort("a completion queue overruns");
    }
    sim_fabric->completions[number][cq->tail % cq->depth] = completion;
    __atomic_store_n(&cq->tail, cq->tail + 1, __ATOMIC_RELEASE);
    if (cq->is_armed) {
        cq->is_armed = false;
        int fd       = sim_channel_open(cq->channel);
        if (write(fd, &number, sizeof(number)) != sizeof(number)) {
            sim_abort("cannot signal a completion channel");
        }
        close(fd);
    }
}

/* A send queue's place is freed only now. */
static int sim_cq_take(sim_cq_t *cq, sim_completion_t *taken)
{
    sim_shared_cq_t *shared = &sim_fabric->cqs[cq->cq.handle];

    if (__atomic_load_n(&shared->head, __ATOMIC_ACQUIRE) ==
        __atomic_load_n(&shared->tail, __ATOMIC_ACQUIRE)) {
        return ENOENT;
    }
    SIM_LOCK(cq->cq.context);
    if (shared->head == shared->tail) {
        return ENOENT; /* another thread was quicker */
    }
    *taken = sim_fabric->completions[cq->cq.handle][shared->head % shared->depth];
    __atomic_store_n(&shared->head, shared->head + 1, __ATOMIC_RELEASE);
    sim_qp_t *qp = sim_numbered_qps[taken->wc.qp_num];
    if (qp != NULL && sim_fabric->qps[taken->wc.qp_num].serial == taken->qp_serial) {
        qp->unpolled -= taken->places;
        return 0;
    }
    /* Of a queue pair that was destroyed. */
    return sim_is_efa(cq->cq.context) ? EINVAL : sim_cq_take(cq, taken);
}

/* Polling drives the device too, and an idle poller makes way for its peers. */
static int sim_cq_take_first(sim_cq_t *cq, sim_completion_t *taken)
{
    if (sim_engine_is_busy()) {
        SIM_LOCK(cq->cq.context);
        sim_engine_step();
    }
    int error = sim_cq_take(cq, taken);
    if (error == ENOENT && ++cq->idle_polls % 64 == 0 && sim_settings.yield) {
        sched_yield();
    }
    return error;
}

static int sim_poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wc)
{
    sim_completion_t taken;
    int count = 0;
    int error = 0;

    while (count < most &&
           (error = (count == 0 ? sim_cq_take_first : sim_cq_take)((sim_cq_t *)cq, &taken)) == 0) {
        wc[count++] = taken.wc;
    }
    return count == 0 && error == EINVAL ? -EINVAL : count;
}

static int sim_cq_show(struct ibv_cq_ex *cq, int error)
{
    cq->status = ((sim_cq_t *)cq)->current.wc.status;
    cq->wr_id  = error == 0 ? ((sim_cq_t *)cq)->current.wc.wr_id : 0;
    return error;
}

static int sim_start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
    sim_cq_t *cq = (sim_cq_t *)ex;

    if ((cq->is_lock_free ? pthread_mutex_trylock : pthread_mutex_lock)(&cq->poll_lock) != 0) {
        sim_abort("two polls are open on one completion queue");
    }
    int error = sim_cq_show(ex, sim_cq_take_first(cq, &cq->current));
    if (error != 0) {
        pthread_mutex_unlock(&cq->poll_lock);
    }
    return error;
}

static int sim_next_poll(struct ibv_cq_ex *cq)
{
    return sim_cq_show(cq, sim_cq_take((sim_cq_t *)cq, &((sim_cq_t *)cq)->current));
}

static void sim_end_poll(struct ibv_cq_ex *cq)
{
    pthread_mutex_unlock(&((sim_cq_t *)cq)->poll_lock);
}

#define SIM_READER(type, field) \
    static type sim_read_##field(struct ibv_cq_ex *cq) \
    { \
        return ((sim_cq_t *)cq)->current.wc.field; \
    }

SIM_READER(enum ibv_wc_opcode, opcode)
SIM_READER(uint32_t, vendor_err)
SIM_READER(unsigned, wc_flags)
SIM_READER(uint32_t, byte_len)
SIM_READER(__be32, imm_data)
SIM_READER(uint32_t, qp_num)
SIM_READER(uint32_t, src_qp)
SIM_READER(uint32_t, slid)
SIM_READER(uint8_t, sl)
SIM_READER(uint8_t, dlid_path_bits)

static int sim_read_sgid(struct efadv_cq *efa, union ibv_gid *gid)
{
    const sim_cq_t *cq = (const sim_cq_t *)((char *)efa - offsetof(sim_cq_t, efa));

    *gid = sim_gid(cq->current.source_node);
    return cq->current.wc.slid == SIM_NO_AH ? 0 : -ENOENT;
}

static struct ibv_cq_ex *sim_create_cq_ex(struct ibv_context *context,
                                          struct ibv_cq_init_attr_ex *attr)
{
    SIM_LOCK(context);
    uint64_t wanted = attr->wc_flags;

    if ((wanted & ~(uint64_t)IBV_WC_STANDARD_FLAGS) ||
        (attr->channel != NULL && !sim_context(context)->profile.has_events)) {
        return sim_refuse(EOPNOTSUPP);
    }
    if (attr->cqe < 1 || attr->cqe > SIM_MAX_DEPTH) {
        return sim_refuse(EINVAL);
    }
    uint32_t home = sim_context(context)->node;
    sim_cq_t *cq  = sim_is_due(&sim_settings.fail_create) ||
                           sim_census(sim_fabric->cqs, sizeof(sim_shared_cq_t), SIM_MAX_QUEUES,
                                       home, SIM_EFA_QUEUES) >= SIM_EFA_QUEUES
                        ? NULL
                        : calloc(1, sizeof(*cq));
    int number =
        cq == NULL ? -1 : sim_claim(sim_fabric->cqs, sizeof(sim_shared_cq_t), 0, SIM_MAX_QUEUES);
    if (number < 0) {
        free(cq);
        return sim_refuse(ENOMEM);
    }
    cq->ex = (struct ibv_cq_ex){
        .context         = context,
        .channel         = attr->channel,
        .cq_context      = attr->cq_context,
        .handle          = (uint32_t)number,
        .cqe             = (int)sim_round_up(attr->cqe),
        .start_poll      = sim_start_poll,
        .next_poll       = sim_next_poll,
        .end_poll        = sim_end_poll,
        .read_opcode     = sim_read_opcode,
        .read_vendor_err = sim_read_vendor_err,
        .read_wc_flags   = sim_read_wc_flags,
        .read_byte_len   = wanted & IBV_WC_EX_WITH_BYTE_LEN ? sim_read_byte_len : NULL,
        .read_imm_data   = wanted & IBV_WC_EX_WITH_IMM ? sim_read_imm_data : NULL,
        .read_qp_num     = wanted & IBV_WC_EX_WITH_QP_NUM ? sim_read_qp_num : NULL,
        .read_src_qp     = wanted & IBV_WC_EX_WITH_SRC_QP ? sim_read_src_qp : NULL,
        .read_slid       = wanted & IBV_WC_EX_WITH_SLID ? sim_read_slid : NULL,
        .read_sl         = wanted & IBV_WC_EX_WITH_SL ? sim_read_sl : NULL,
        .read_dlid_path_bits =
            wanted & IBV_WC_EX_WITH_DLID_PATH_BITS ? sim_read_dlid_path_bits : NULL};
    cq->poll_lock    = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    cq->is_lock_free = (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) &&
                       (attr->flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
    sim_fabric->cqs[number].home  = home;
    sim_fabric->cqs[number].depth = (uint32_t)cq->ex.cqe;
    if (attr->channel != NULL) {
        attr->channel->refcnt++;
        sim_fabric->cqs[number].channel = ((sim_channel_t *)attr->channel)->number;
    }
    sim_cqs[number] = cq;
    return &cq->ex;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = (uint32_t)depth, .cq_context = cq_context, .channel = channel};

    return (struct ibv_cq *)sim_create_cq_ex(context, &attr);
}

struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
                                  struct efadv_cq_init_attr *efa, uint32_t size)
{
    uint64_t allowed =
        sim_context(context)->profile.caps & SIM_CAPS_SGID ? EFADV_WC_EX_WITH_SGID : 0;
    sim_cq_t *cq =
        efa->wc_flags & ~allowed ? sim_refuse(EOPNOTSUPP) : (void *)sim_create_cq_ex(context, attr);

    if (cq != NULL && efa->wc_flags != 0) {
        cq->efa.wc_read_sgid = sim_read_sgid;
    }
    return (struct ibv_cq_ex *)cq;
}

struct efadv_cq *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *cq)
{
    return &((sim_cq_t *)cq)->efa;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    SIM_LOCK(cq->context);
    if (((sim_cq_t *)cq)->users > 0) {
        return EBUSY;
    }
    if (((sim_cq_t *)cq)->events_taken != cq->comp_events_completed) {
        sim_abort("a completion queue is destroyed with events unacknowledged, which would block");
    }
    if (cq->channel != NULL) {
        cq->channel->refcnt--;
    }
    sim_fabric->cqs[cq->handle].pid = 0;
    sim_cqs[cq->handle]             = NULL;
    sim_counters.objects--;
    free(cq);
    return 0;
}

static int sim_check_qp(struct ibv_context *context, const struct ibv_qp_init_attr_ex *attr,
                        uint64_t operations)
{
    struct efadv_device_attr limits;
    const struct ibv_qp_cap *cap = &attr->cap;

    efadv_query_device(context, &limits, sizeof(limits));
    uint64_t allowed = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM |
                       (limits.device_caps & SIM_CAPS_READ ? IBV_QP_EX_WITH_RDMA_READ : 0) |
                       (limits.device_caps & SIM_CAPS_WRITE
                            ? IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
                            : 0);
    if (attr->qp_type != IBV_QPT_DRIVER || (operations & ~allowed) ||
        (attr->comp_mask & ~(uint32_t)(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))) {
        return EOPNOTSUPP;
    }
    if (cap->max_inline_data > 32 && cap->max_send_wr > SIM_MAX_SENDS / 2) {
        return EINVAL; /* its work requests are twice as large */
    }
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || attr->send_cq == NULL ||
        attr->recv_cq == NULL || attr->srq != NULL || cap->max_send_wr > limits.max_sq_wr ||
        cap->max_send_sge > limits.max_sq_sge || cap->max_recv_sge > limits.max_rq_sge ||
        cap->max_recv_sge < 1 || cap->max_recv_wr > limits.max_rq_wr / cap->max_recv_sge ||
        cap->max_inline_data > sim_context(context)->profile.inline_size) {
        return EINVAL;
    }
    return sim_is_due(&sim_settings.fail_create) ||
                   sim_census(sim_fabric->qps, sizeof(sim_shared_qp_t), SIM_MAX_QUEUES,
                              sim_context(context)->node, SIM_EFA_QUEUES) >= SIM_EFA_QUEUES
               ? ENOMEM
               : 0;
}

/* Whatever follows the type is reserved here, however new the caller's header is. */
static bool sim_is_plain_srd(const struct efadv_qp_init_attr *efa, uint32_t size)
{
    size_t known =
        offsetof(struct efadv_qp_init_attr, driver_qp_type) + sizeof(efa->driver_qp_type);

    for (size_t i = known; i < size; i++) {
        if (((const char *)efa)[i] != 0) {
            return false;
        }
    }
    return size >= known && efa->comp_mask == 0 && efa->driver_qp_type == EFADV_QP_DRIVER_TYPE_SRD;
}

sim_qp_t *sim_qp_create(struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_context *context = attr->pd->context;
    bool is_rc                  = attr->qp_type == IBV_QPT_RC;
    uint32_t sends = attr->cap.max_send_wr = sim_round_up(attr->cap.max_send_wr);
    attr->cap.max_recv_wr                  = sim_round_up(attr->cap.max_recv_wr);
    sim_qp_t *qp = calloc(1, sizeof(*qp) + (2 * (size_t)sends + 1) * sizeof(sim_request_t));
    int number   = qp == NULL ? -1
                              : sim_claim(sim_fabric->qps, sizeof(sim_shared_qp_t),
                                        is_rc                         ? SIM_MAX_QUEUES
                                          : attr->qp_type == IBV_QPT_UD ? 2
                                                                        : 0,
                                        is_rc ? SIM_MAX_QPS : SIM_MAX_QUEUES);
    if (number < 0) {
        free(qp);
        return sim_refuse(ENOMEM);
    }
    qp->ex.qp_base = (struct ibv_qp){.context    = context,
                                     .qp_context = attr->qp_context,
                                     .pd         = attr->pd,
                                     .send_cq    = attr->send_cq,
                                     .recv_cq    = attr->recv_cq,
                                     .qp_num     = (uint32_t)number,
                                     .state      = IBV_QPS_RESET,
                                     .srq        = attr->srq,
                                     .qp_type    = attr->qp_type};
    sim_fabric->qps[number] =
        (sim_shared_qp_t){.pid      = sim_pid,
                          .serial   = ++sim_fabric->serial,
                          .pd       = attr->pd->handle,
                          .node     = sim_context(context)->node,
                          .cq       = attr->recv_cq->handle,
                          .depth    = attr->cap.max_recv_wr,
                          .type     = (uint8_t)attr->qp_type,
                          .receiver = attr->srq != NULL ? attr->srq->handle : (uint32_t)number,
                          .landmark = &sim_pid};
    qp->cap                  = attr->cap;
    qp->signals_all          = attr->sq_sig_all;
    qp->rnr_retry            = sim_context(context)->profile.caps & SIM_CAPS_RNR ? 7 : 0;
    qp->pending              = (sim_request_t *)(qp + 1);
    qp->batch                = qp->pending + sends;
    qp->next                 = sim_qps;
    sim_qps                  = qp;
    sim_numbered_qps[number] = qp;
    ((sim_pd_t *)attr->pd)->users++;
    ((sim_cq_t *)attr->send_cq)->users++;
    ((sim_cq_t *)attr->recv_cq)->users++;
    return qp;
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                  struct efadv_qp_init_attr *efa, uint32_t size)
{
    SIM_LOCK(context);
    uint64_t operations =
        attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? attr->send_ops_flags : 0;
    int error = !sim_is_plain_srd(efa, size) ? EINVAL : sim_check_qp(context, attr, operations);

    if (error != 0) {
        return sim_refuse(error);
    }
    sim_qp_t *qp = sim_qp_create(attr);
    if (qp != NULL) {
        sim_post_install(qp, operations);
    }
    return (struct ibv_qp *)qp;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    return sim_is_efa(qp->context) ? (struct ibv_qp_ex *)qp : NULL;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    SIM_LOCK(qp->context);
    bool has_retry = sim_context(qp->context)->profile.caps & SIM_CAPS_RNR;
    int required   = IBV_QP_STATE;
    int optional   = IBV_QP_CUR_STATE | IBV_QP_QKEY;

    if (!sim_is_efa(qp->context)) {
        return sim_adapter_modify_qp((sim_qp_t *)qp, attr, mask);
    }
    if (mask &
        ~(SIM_INIT_MASK | IBV_QP_CUR_STATE | IBV_QP_SQ_PSN | (has_retry ? IBV_QP_RNR_RETRY : 0))) {
        return EOPNOTSUPP;
    }
    if (qp->state == IBV_QPS_RESET && attr->qp_state == IBV_QPS_INIT) {
        required = attr->port_num == 1 && attr->pkey_index == 0 ? SIM_INIT_MASK : -1;
    } else if (qp->state == IBV_QPS_RTR && attr->qp_state == IBV_QPS_RTS) {
        required |= IBV_QP_SQ_PSN;
        optional |= IBV_QP_RNR_RETRY;
    } else if (attr->qp_state != IBV_QPS_ERR &&
               (qp->state != IBV_QPS_INIT || attr->qp_state != IBV_QPS_RTR)) {
        return EINVAL;
    }
    if ((mask & ~optional) != (required & ~optional) || (mask & required) != required) {
        return EINVAL;
    }
    if ((mask & IBV_QP_QKEY) && attr->qkey >= 0x80000000) {
        return EPERM;
    }
    if (mask & IBV_QP_QKEY) {
        sim_fabric->qps[qp->qp_num].qkey = attr->qkey;
    }
    if (mask & IBV_QP_RNR_RETRY) {
        ((sim_qp_t *)qp)->rnr_retry = attr->rnr_retry;
    }
    qp->state                               = attr->qp_state;
    sim_fabric->qps[qp->qp_num].can_receive = qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    *attr = (struct ibv_qp_attr){.qp_state  = qp->state,
                                 .qkey      = sim_fabric->qps[qp->qp_num].qkey,
                                 .cap       = ((sim_qp_t *)qp)->cap,
                                 .port_num  = 1,
                                 .rnr_retry = ((sim_qp_t *)qp)->rnr_retry};
    *init = (struct ibv_qp_init_attr){
        .send_cq = qp->send_cq, .recv_cq = qp->recv_cq, .cap = attr->cap, .qp_type = qp->qp_type};
    return 0;
}

/* Its completions stay in their queue. */
int ibv_destroy_qp(struct ibv_qp *qp)
{
    SIM_LOCK(qp->context);
    sim_qp_t **link = &sim_qps;

    sim_engine_bury((sim_qp_t *)qp);
    while (*link != (sim_qp_t *)qp) {
        link = &(*link)->next;
    }
    *link                        = (*link)->next;
    sim_fabric->qps[qp->qp_num]  = (sim_shared_qp_t){0};
    sim_numbered_qps[qp->qp_num] = NULL;
    sim_counters.rc_qps -= qp->qp_type == IBV_QPT_RC;
    sim_lock_bytes(-((sim_qp_t *)qp)->locked_bytes);
    ((sim_pd_t *)qp->pd)->users--;
    ((sim_cq_t *)qp->send_cq)->users--;
    ((sim_cq_t *)qp->recv_cq)->users--;
    sim_counters.objects--;
    free(qp);
    return 0;
}

void sim_queues_install(struct verbs_context *verbs)
{
    verbs->create_cq_ex              = sim_create_cq_ex;
    verbs->context.ops.poll_cq       = sim_poll_cq;
    verbs->context.ops.req_notify_cq = sim_req_notify_cq;
    verbs->context.ops.post_send     = sim_post_send;
    verbs->context.ops.post_recv     = sim_post_recv;
    verbs->context.ops.post_srq_recv = sim_post_srq_recv;
}
