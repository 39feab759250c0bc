/* An adapter's work requests. A queue pair carries them out in order, as soon as they are posted
 * unless the peer is silent. Datagrams may then be lost, doubled or overtaken. */
#include "sim.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define SIM_GRH_SIZE  40
#define SIM_MAX_MTU   4096
#define SIM_MAX_DELAY 8 /* passes of the engine */
#define SIM_WAITING   (-1)

typedef struct sim_datagram {
    struct sim_datagram *next;
    unsigned delay;
    uint32_t source_qp;
    uint32_t source_node;
    uint32_t node;
    uint16_t pkey;
    sim_request_t request;
    size_t length;
    char bytes[SIM_MAX_MTU];
} sim_datagram_t;

static sim_datagram_t *sim_late;

/* Two limited members cannot talk. */
static bool sim_shares_partition(uint16_t a, uint16_t b)
{
    return ((a ^ b) & 0x7fff) == 0 && ((a | b) & 0x8000);
}

/* The target has a receive. Returns the sender's status. */
static int sim_receive(uint32_t number, const sim_request_t *request, const struct iovec *pieces,
                       size_t length, uint32_t source_qp)
{
    const sim_shared_qp_t *target = &sim_fabric->qps[number];
    sim_shared_qp_t *queue        = &sim_fabric->qps[target->receiver];
    const sim_receive_t *receive  = sim_receive_at(target->receiver, queue->head);
    size_t lead                   = target->type == IBV_QPT_UD ? SIM_GRH_SIZE : 0;
    const struct ibv_sge *sge     = receive->sge;
    char *room =
        sim_translate(sge->lkey, target->pd, sge->addr, sge->length, IBV_ACCESS_LOCAL_WRITE);
    int error = room == NULL ? SIM_BAD_LKEY : sge->length < lead + length ? SIM_BAD_LENGTH : SIM_OK;

    if (error == SIM_OK && length > 0 &&
        process_vm_writev(target->pid, pieces, (unsigned long)request->num_sge,
                          &(struct iovec){room + lead, length}, 1, 0) != (ssize_t)length) {
        sim_blame(target);
        return SIM_WAITING;
    }
    sim_completion_t completion = sim_completion(number, receive->wr_id, IBV_WC_RECV, error);
    completion.wc.byte_len      = (uint32_t)(lead + length);
    completion.wc.src_qp        = lead > 0 ? source_qp : completion.wc.src_qp;
    if (request->has_immediate) {
        completion.wc.wc_flags = IBV_WC_WITH_IMM;
        completion.wc.imm_data = request->immediate;
    }
    queue->head++;
    sim_complete(target->cq, completion);
    return error == SIM_OK ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR;
}

static void sim_datagram_deliver(const sim_datagram_t *datagram)
{
    const sim_request_t *request  = &datagram->request;
    const sim_shared_qp_t *target = &sim_fabric->qps[request->qp_number % SIM_MAX_QUEUES];
    const sim_shared_qp_t *queue  = &sim_fabric->qps[target->receiver];

    if (request->qp_number < SIM_MAX_QUEUES && target->type == IBV_QPT_UD && target->can_receive &&
        target->node == datagram->node && target->qkey == request->qkey &&
        sim_shares_partition(target->pkey, datagram->pkey) && queue->head != queue->tail &&
        sim_is_joined(datagram->source_node, datagram->node) &&
        sim_receive(request->qp_number, request,
                    &(struct iovec){(void *)datagram->bytes, datagram->length}, datagram->length,
                    datagram->source_qp) == IBV_WC_SUCCESS) {
        sim_counters.ud_bytes += (long)datagram->length;
    } else {
        sim_counters.dropped++;
    }
}

static bool sim_happens(long percentage, long *counter)
{
    bool happens = percentage > 0 && sim_random(100) < percentage;

    *counter += happens;
    return happens;
}

static int sim_datagram_send(const sim_qp_t *qp, const sim_request_t *request,
                             const struct iovec *pieces, size_t length)
{
    const sim_shared_qp_t *own = &sim_fabric->qps[qp->ex.qp_base.qp_num];
    sim_datagram_t datagram;
    sim_datagram_t *late;

    if (length > (sim_context(qp->ex.qp_base.context)->profile.has_srq ? SIM_MAX_MTU : 1024)) {
        return IBV_WC_LOC_LEN_ERR;
    }
    if (request->is_executed) {
        sim_abort("an address handle is destroyed under a posted send");
    }
    datagram.source_qp       = qp->ex.qp_base.qp_num;
    datagram.source_node     = own->node;
    datagram.node            = sim_fabric->routes[request->route].node;
    datagram.pkey            = own->pkey;
    datagram.request         = *request;
    datagram.request.num_sge = 1;
    datagram.length          = 0;
    for (int i = 0; i < request->num_sge; datagram.length += pieces[i++].iov_len) {
        memcpy(datagram.bytes + datagram.length, pieces[i].iov_base, pieces[i].iov_len);
    }
    if (sim_happens(sim_settings.loss, &sim_counters.lost)) {
        return IBV_WC_SUCCESS;
    }
    for (int copies = 1 + sim_happens(sim_settings.twice, &sim_counters.doubled); copies > 0;
         copies--) {
        if (sim_happens(sim_settings.delay, &sim_counters.reordered) &&
            (late = malloc(sizeof(*late))) != NULL) {
            *late       = datagram;
            late->delay = 2 + sim_random(SIM_MAX_DELAY);
            late->next  = sim_late;
            sim_late    = late;
        } else {
            sim_datagram_deliver(&datagram);
        }
    }
    return IBV_WC_SUCCESS;
}

long sim_adapter_deliver_late(void)
{
    long left = 0;

    for (sim_datagram_t **link = &sim_late, *datagram; (datagram = *link) != NULL;) {
        if (--datagram->delay > 0) {
            link = &datagram->next;
            left++;
            continue;
        }
        *link = datagram->next;
        sim_datagram_deliver(datagram);
        free(datagram);
    }
    return left;
}

void sim_adapter_forget(void)
{
    sim_late = NULL;
}

static int sim_access(sim_shared_qp_t *target, const sim_request_t *request,
                      const struct iovec *pieces, size_t length)
{
    bool is_write  = request->opcode == SIM_WRITE;
    bool is_atomic = request->opcode & (SIM_ADD | SIM_SWAP);
    unsigned right = is_atomic  ? IBV_ACCESS_REMOTE_ATOMIC
                     : is_write ? IBV_ACCESS_REMOTE_WRITE
                                : IBV_ACCESS_REMOTE_READ;

    if (length == 0) {
        return sim_is_alive(target) ? IBV_WC_SUCCESS : SIM_WAITING;
    }
    struct iovec remote = {
        sim_translate(request->rkey, target->pd, request->remote_address, length, right), length};
    if (remote.iov_base == NULL || !(target->access & right) ||
        (is_atomic && (length != sizeof(uint64_t) || request->remote_address % length != 0))) {
        target->can_receive = false;
        return IBV_WC_REM_ACCESS_ERR;
    }
    if ((is_write ? process_vm_writev : process_vm_readv)(target->pid, pieces,
                                                          (unsigned long)request->num_sge, &remote,
                                                          1, 0) != (ssize_t)length) {
        sim_blame(target);
        return SIM_WAITING;
    }
    if (is_atomic) {
        uint64_t value;
        memcpy(&value, pieces[0].iov_base, sizeof(value));
        value = request->opcode == SIM_ADD      ? value + request->operands[0]
                : value == request->operands[0] ? request->operands[1]
                                                : value;
        process_vm_writev(target->pid, &(struct iovec){&value, length}, 1, &remote, 1, 0);
    }
    return IBV_WC_SUCCESS;
}

static int sim_connected_send(const sim_qp_t *qp, sim_request_t *request,
                              const struct iovec *pieces, size_t length)
{
    const sim_shared_qp_t *own   = &sim_fabric->qps[qp->ex.qp_base.qp_num];
    sim_shared_qp_t *target      = &sim_fabric->qps[own->peer % SIM_MAX_QPS];
    const sim_shared_qp_t *queue = &sim_fabric->qps[target->receiver];
    int status                   = SIM_WAITING;

    if (sim_is_joined(own->node, own->peer_node) && target->can_receive &&
        target->node == own->peer_node && target->peer == qp->ex.qp_base.qp_num &&
        target->peer_node == own->node && target->psn == qp->psn &&
        sim_shares_partition(own->pkey, target->pkey)) {
        if (request->opcode != SIM_SEND) {
            status = sim_access(target, request, pieces, length);
        } else if (queue->head != queue->tail) {
            status = sim_receive(own->peer, request, pieces, length, 0);
        } else if (sim_is_alive(target)) {
            sim_counters.rnr_waits += request->rnr_tries == 0;
            request->rnr_tries    = 1;
            request->silent_since = 0;
            return qp->rnr_retry == 7 ? SIM_WAITING : IBV_WC_RNR_RETRY_EXC_ERR;
        }
    }
    sim_counters.rc_bytes += status == IBV_WC_SUCCESS ? (long)length : 0;
    return status == SIM_WAITING && sim_has_waited(request, qp->patience_ms) ? IBV_WC_RETRY_EXC_ERR
                                                                             : status;
}

static int sim_adapter_execute(sim_qp_t *qp, sim_request_t *request)
{
    uint32_t node                    = sim_context(qp->ex.qp_base.context)->node;
    struct iovec pieces[SIM_MAX_SGE] = {{0}};
    size_t length;

    if (qp->ex.qp_base.state != IBV_QPS_RTS) {
        return IBV_WC_WR_FLUSH_ERR;
    }
    if (sim_links[node] == SIM_LINK_FATAL || sim_is_held(qp, request)) {
        return SIM_WAITING;
    }
    if (request->error != SIM_OK && !request->is_executed) {
        return IBV_WC_LOC_QP_OP_ERR;
    }
    if (!sim_locate(qp, request, pieces, &length)) {
        return IBV_WC_LOC_PROT_ERR;
    }
    if (request->checksum != 0 && request->checksum != sim_checksum(qp, request)) {
        sim_abort("a send's buffer has changed before its delivery");
    }
    int status =
        (qp->ex.qp_base.qp_type == IBV_QPT_UD ? sim_datagram_send(qp, request, pieces, length)
                                              : sim_connected_send(qp, request, pieces, length));
    if (status == IBV_WC_SUCCESS) {
        *(request->opcode == SIM_SEND    ? &sim_counters.sent_bytes
          : request->opcode == SIM_WRITE ? &sim_counters.written_bytes
                                         : &sim_counters.read_bytes) += (long)length;
        sim_counters.device_bytes[node % SIM_MAX_DEVICES] += (long)length;
    }
    return status;
}

/* An error completes an unsignalled request too. It stops only the send queue of a UD pair. */
long sim_adapter_advance(sim_qp_t *qp)
{
    struct ibv_qp *base = &qp->ex.qp_base;
    unsigned done       = 0;

    for (int status; done < qp->num_pending &&
                     (status = sim_adapter_execute(qp, &qp->pending[done])) != SIM_WAITING;
         done++) {
        const sim_request_t *request = &qp->pending[done];
        if (status == IBV_WC_SUCCESS && !request->is_signalled) {
            qp->unsignalled++;
            continue;
        }
        sim_completion_t completion =
            sim_completion(base->qp_num, request->wr_id,
                           request->opcode == SIM_SEND    ? IBV_WC_SEND
                           : request->opcode == SIM_WRITE ? IBV_WC_RDMA_WRITE
                                                          : IBV_WC_RDMA_READ,
                           SIM_OK);
        completion.wc.status = (enum ibv_wc_status)status;
        completion.places += qp->unsignalled;
        qp->unsignalled = 0;
        sim_complete(base->send_cq->handle, completion);
        if (status != IBV_WC_SUCCESS && base->state == IBV_QPS_RTS) {
            sim_counters.other_errors++;
            base->qp_type == IBV_QPT_UD ? (void)(base->state = IBV_QPS_SQE)
                                        : sim_adapter_break_qp(qp);
        }
    }
    qp->num_pending -= done;
    memmove(qp->pending, qp->pending + done,
            done > 0 ? qp->num_pending * sizeof(sim_request_t) : 0);
    return qp->num_pending;
}

/* Returns an errno. */
static int sim_adapter_describe_request(const sim_qp_t *qp, const struct ibv_send_wr *wr,
                                        sim_request_t *request)
{
    bool is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
    bool is_atomic =
        wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
    bool is_ud     = qp->ex.qp_base.qp_type == IBV_QPT_UD;
    bool is_inline = wr->send_flags & IBV_SEND_INLINE;

    if (qp->ex.qp_base.state < IBV_QPS_RTS || (unsigned)wr->num_sge > qp->cap.max_send_sge ||
        (!is_send && (is_ud || (!is_atomic && wr->opcode != IBV_WR_RDMA_WRITE &&
                                wr->opcode != IBV_WR_RDMA_READ))) ||
        (is_inline && !is_send && wr->opcode != IBV_WR_RDMA_WRITE)) {
        return EINVAL;
    }
    *request = (sim_request_t){
        .wr_id         = wr->wr_id,
        .opcode        = is_send                                     ? SIM_SEND
                         : wr->opcode == IBV_WR_RDMA_WRITE           ? SIM_WRITE
                         : wr->opcode == IBV_WR_RDMA_READ            ? SIM_READ
                         : wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? SIM_ADD
                                                                     : SIM_SWAP,
        .has_immediate = wr->opcode == IBV_WR_SEND_WITH_IMM,
        .is_signalled  = qp->signals_all || (wr->send_flags & IBV_SEND_SIGNALED),
        .is_inline     = is_inline,
        .immediate     = wr->imm_data,
        .route         = is_ud ? wr->wr.ud.ah->handle : SIM_NO_AH,
        .qp_number     = is_ud ? wr->wr.ud.remote_qpn : sim_fabric->qps[qp->ex.qp_base.qp_num].peer,
        .qkey          = wr->wr.ud.remote_qkey,
        .rkey          = is_atomic ? wr->wr.atomic.rkey : wr->wr.rdma.rkey,
        .remote_address = wr->wr.rdma.remote_addr,
        .operands       = {wr->wr.atomic.compare_add, wr->wr.atomic.swap},
        .num_sge        = is_inline ? 1 : wr->num_sge};
    for (int i = 0; i < wr->num_sge; i++) {
        const struct ibv_sge *sge = &wr->sg_list[i];
        if (!is_inline && sge->length == 0) {
            sim_abort("a piece has length 0, which some adapters take for 2 GiB");
        } else if (!is_inline) {
            request->sge[i] = *sge;
        } else if (sge->length > qp->cap.max_inline_data - request->sge[0].length) {
            return ENOMEM;
        } else if (sge->length > 0) {
            memcpy(request->bytes + request->sge[0].length, (const void *)sge->addr, sge->length);
            request->sge[0].length += sge->length;
        }
    }
    return qp->unpolled < qp->cap.max_send_wr ? 0 : ENOMEM;
}

int sim_adapter_post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    SIM_LOCK(base->context);
    sim_qp_t *qp = (sim_qp_t *)base;
    int error    = 0;

    for (sim_request_t request; wr != NULL && error == 0; wr = wr->next) {
        if ((error = sim_adapter_describe_request(qp, wr, &request)) == 0) {
            sim_engine_submit(qp, &request);
        } else {
            *bad = wr;
        }
    }
    if (sim_settings.manual || sim_adapter_advance(qp) > 0 || sim_late != NULL) {
        sim_engine_ring();
    } else {
        sim_counters.doorbells++;
    }
    return error;
}
