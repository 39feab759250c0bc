/* Posting: the checks that the provider makes before the device sees a work request. */
#include "sim.h"

#include <errno.h>
#include <string.h>

static sim_request_t *sim_current(struct ibv_qp_ex *ex)
{
    sim_qp_t *qp = (sim_qp_t *)ex;

    if (qp->batch_size == 0) {
        sim_abort("a work request is described before its opcode");
    }
    return &qp->batch[qp->batch_size - 1];
}

static void sim_reject_if(struct ibv_qp_ex *ex, bool is_wrong, int error)
{
    if (is_wrong && ((sim_qp_t *)ex)->batch_error == 0) {
        ((sim_qp_t *)ex)->batch_error = error;
    }
}

static void sim_wr_start(struct ibv_qp_ex *ex)
{
    sim_qp_t *qp = (sim_qp_t *)ex;

    if (pthread_mutex_lock(&qp->batch_lock) == EDEADLK) {
        sim_abort("a thread opens two batches on one queue pair, which would block");
    }
    qp->batch_size  = 0;
    qp->batch_error = 0;
}

static sim_request_t *sim_wr_add(struct ibv_qp_ex *ex, sim_opcode_t opcode)
{
    sim_qp_t *qp = (sim_qp_t *)ex;

    sim_reject_if(ex,
                  ex->qp_base.state != IBV_QPS_RTS ||
                      !(qp->signals_all || (ex->wr_flags & IBV_SEND_SIGNALED)) ||
                      (ex->wr_flags & ~(unsigned)(IBV_SEND_SIGNALED | IBV_SEND_INLINE)),
                  EINVAL);
    sim_reject_if(ex, qp->unpolled + qp->batch_size >= qp->cap.max_send_wr, ENOMEM);
    qp->batch_size += qp->batch_size <= qp->cap.max_send_wr;
    *sim_current(ex) = (sim_request_t){.wr_id = ex->wr_id, .opcode = opcode, .route = SIM_NO_AH};
    return sim_current(ex);
}

static void sim_wr_send(struct ibv_qp_ex *ex)
{
    sim_wr_add(ex, SIM_SEND);
}

static void sim_wr_send_imm(struct ibv_qp_ex *ex, __be32 immediate)
{
    sim_wr_add(ex, SIM_SEND)->has_immediate = true;
    sim_current(ex)->immediate              = immediate;
}

static void sim_wr_read(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
    sim_wr_add(ex, SIM_READ)->rkey  = rkey;
    sim_current(ex)->remote_address = address;
}

static void sim_wr_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
    sim_wr_read(ex, rkey, address);
    sim_current(ex)->opcode = SIM_WRITE;
}

static void sim_wr_write_imm(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
                             __be32 immediate)
{
    sim_wr_write(ex, rkey, address);
    sim_current(ex)->has_immediate = true;
    sim_current(ex)->immediate     = immediate;
}

static void sim_wr_set_address(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qp, uint32_t qkey)
{
    sim_current(ex)->route     = ah->handle;
    sim_current(ex)->qp_number = (uint16_t)qp;
    sim_current(ex)->qkey      = qkey;
}

static void sim_wr_set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *list)
{
    sim_request_t *request = sim_current(ex);
    bool fits =
        request->opcode == SIM_SEND ? count <= ((sim_qp_t *)ex)->cap.max_send_sge : count == 1;

    sim_reject_if(ex, !fits, EINVAL);
    request->has_data = true;
    for (; fits && (size_t)request->num_sge < count; request->num_sge++) {
        request->sge[request->num_sge] = list[request->num_sge];
    }
}

static void sim_wr_set_sge(struct ibv_qp_ex *ex, uint32_t lkey, uint64_t address, uint32_t length)
{
    sim_wr_set_sge_list(ex, 1, &(struct ibv_sge){address, length, lkey});
}

static void sim_wr_set_inline_list(struct ibv_qp_ex *ex, size_t count,
                                   const struct ibv_data_buf *list)
{
    sim_request_t *request = sim_current(ex);
    uint32_t *used         = &request->sge[0].length;

    sim_reject_if(ex, request->opcode != SIM_SEND, EINVAL);
    request->has_data = request->is_inline = true;
    request->num_sge                       = 1;
    for (size_t i = 0; i < count; i++) {
        bool fits = list[i].length <= ((sim_qp_t *)ex)->cap.max_inline_data - *used;
        sim_reject_if(ex, !fits, EINVAL);
        if (fits && list[i].length > 0) {
            memcpy(request->bytes + *used, list[i].addr, list[i].length);
            *used += (uint32_t)list[i].length;
        }
    }
}

static void sim_wr_set_inline(struct ibv_qp_ex *ex, void *address, size_t length)
{
    sim_wr_set_inline_list(ex, 1, &(struct ibv_data_buf){address, length});
}

static void sim_wr_abort(struct ibv_qp_ex *ex)
{
    pthread_mutex_unlock(&((sim_qp_t *)ex)->batch_lock);
}

/* An error undoes the whole batch. */
static int sim_wr_complete(struct ibv_qp_ex *ex)
{
    SIM_LOCK(ex->qp_base.context);
    sim_qp_t *qp = (sim_qp_t *)ex;
    int error    = qp->batch_error;

    for (unsigned i = 0; error == 0 && i < qp->batch_size; i++) {
        if (!qp->batch[i].has_data || qp->batch[i].route == SIM_NO_AH) {
            sim_abort("a work request lacks its data or its address");
        }
        sim_engine_submit(qp, &qp->batch[i]);
    }
    if (error == 0 && qp->batch_size > 0) {
        sim_engine_ring();
    }
    sim_wr_abort(ex);
    return error;
}

/* Unlike in a batch, the requests before a bad one are posted. */
int sim_post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct ibv_qp_ex *ex = (struct ibv_qp_ex *)base;
    sim_qp_t *qp         = (sim_qp_t *)base;
    int error            = 0;

    if (!sim_is_efa(base->context)) {
        return sim_adapter_post_send(base, wr, bad);
    }
    for (sim_wr_start(ex); wr != NULL && error == 0; wr = wr->next) {
        struct ibv_data_buf pieces[2];
        ex->wr_id    = wr->wr_id;
        ex->wr_flags = wr->send_flags;
        sim_wr_send_imm(ex, wr->imm_data);
        sim_current(ex)->has_immediate = wr->opcode == IBV_WR_SEND_WITH_IMM;
        sim_reject_if(ex,
                      (wr->opcode != IBV_WR_SEND && wr->opcode != IBV_WR_SEND_WITH_IMM) ||
                          (unsigned)wr->num_sge > 2,
                      EINVAL);
        if (qp->batch_error == 0 && (wr->send_flags & IBV_SEND_INLINE)) {
            for (int i = 0; i < wr->num_sge; i++) {
                pieces[i] =
                    (struct ibv_data_buf){(void *)wr->sg_list[i].addr, wr->sg_list[i].length};
            }
            sim_wr_set_inline_list(ex, (size_t)wr->num_sge, pieces);
        } else if (qp->batch_error == 0) {
            sim_wr_set_sge_list(ex, (size_t)wr->num_sge, wr->sg_list);
        }
        if ((error = qp->batch_error) == 0) {
            sim_wr_set_address(ex, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
        } else {
            *bad            = wr;
            qp->batch_error = 0;
            qp->batch_size--;
        }
    }
    sim_wr_complete(ex);
    return error;
}

static int sim_post_receives(uint32_t number, unsigned max_sge, struct ibv_recv_wr *wr,
                             struct ibv_recv_wr **bad)
{
    sim_shared_qp_t *shared = &sim_fabric->qps[number];

    for (; wr != NULL; wr = wr->next) {
        *bad = wr;
        if ((unsigned)wr->num_sge > max_sge) {
            return EINVAL;
        }
        if (shared->tail - shared->head == shared->depth) {
            return ENOMEM;
        }
        sim_receive_t *receive = sim_receive_at(number, shared->tail);
        *receive               = (sim_receive_t){.wr_id = wr->wr_id, .num_sge = wr->num_sge};
        for (int i = 0; i < wr->num_sge; i++) {
            receive->sge[i] = wr->sg_list[i];
            if (receive->sge[i].length > UINT16_MAX) {
                receive->sge[i].length = UINT16_MAX;
            }
        }
        shared->tail++;
    }
    *bad = NULL;
    return 0;
}

int sim_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    SIM_LOCK(qp->context);
    if (qp->state == IBV_QPS_RESET || qp->state == IBV_QPS_ERR || qp->srq != NULL) {
        *bad = wr;
        return EINVAL;
    }
    return sim_post_receives(qp->qp_num, ((sim_qp_t *)qp)->cap.max_recv_sge, wr, bad);
}

int sim_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    SIM_LOCK(srq->context);
    return sim_post_receives(srq->handle, 1, wr, bad);
}

void sim_post_install(sim_qp_t *qp, uint64_t operations)
{
    struct ibv_qp_ex *ex = &qp->ex;

    qp->batch_lock    = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    ex->wr_send       = operations & IBV_QP_EX_WITH_SEND ? sim_wr_send : NULL;
    ex->wr_send_imm   = operations & IBV_QP_EX_WITH_SEND_WITH_IMM ? sim_wr_send_imm : NULL;
    ex->wr_rdma_read  = operations & IBV_QP_EX_WITH_RDMA_READ ? sim_wr_read : NULL;
    ex->wr_rdma_write = operations & IBV_QP_EX_WITH_RDMA_WRITE ? sim_wr_write : NULL;
    ex->wr_rdma_write_imm =
        operations & IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM ? sim_wr_write_imm : NULL;
    ex->wr_set_ud_addr          = sim_wr_set_address;
    ex->wr_set_inline_data      = sim_wr_set_inline;
    ex->wr_set_inline_data_list = sim_wr_set_inline_list;
    ex->wr_set_sge              = sim_wr_set_sge;
    ex->wr_set_sge_list         = sim_wr_set_sge_list;
    ex->wr_start                = sim_wr_start;
    ex->wr_complete             = sim_wr_complete;
    ex->wr_abort                = sim_wr_abort;
}
