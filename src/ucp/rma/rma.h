/* What put, get and atomic operations have in common. */
#ifndef UCP_RMA_RMA_H_
#define UCP_RMA_RMA_H_

#include "access.h"
#include "rkey.h"

#include <ucp/conn/flush.h>

extern const ucp_feature_t ucp_rma_feature;

typedef enum {
    UCP_RMA_PUT,
    UCP_RMA_GET,
    UCP_RMA_POST, /* an atomic operation whose result nobody wants */
    UCP_RMA_FETCH
} ucp_rma_kind_t;

ucs_status_t ucp_rma_check(const ucp_rkey_t *rkey, ucp_rma_kind_t kind, uint64_t address,
                           size_t length);

/* `wire` has all but the token. The caller holds the lock. */
ucs_status_ptr_t ucp_rma_start(ucp_request_t *request, ucp_ep_t *ep, const ucp_rkey_t *rkey,
                               ucp_rma_kind_t kind, const ucp_wire_atomic_t *wire, uint32_t mask);

/* A put whose two sides are lists. */
ucs_status_ptr_t ucp_put_sgl(ucp_ep_t *ep, const ucp_dt_local_sgl_t *local, size_t count,
                             uint64_t address, const ucp_rkey_t *rkey,
                             const ucp_request_param_t *param);

/* Gives a fetch its result. */
UCS_INLINE void ucp_atomic_reply(ucp_data_t *data, const uint64_t *old)
{
    if (ucs_likely(data->kind == UCP_DATA_CONTIG)) {
        ucp_access_copy(data->buffer, old, ucs_min(data->length, sizeof(*old)));
    } else {
        ucp_data_unpack_other(data, old, data->length);
    }
}

/* Opens the fast path again after a library has been loaded that is no GPU driver. */
UCS_INLINE void ucp_rkey_renew_watch(const ucp_rkey_t *rkey, const ucp_worker_t *worker)
{
    if (rkey != NULL && ucs_unlikely(ucs_gpu_is_stirred(&rkey->gpu_watch))) {
        __atomic_store_n(&((ucp_rkey_t *)rkey)->gpu_watch,
                         __atomic_load_n(&worker->gpu_watch, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
    }
}

ucs_status_t ucp_rma_advance_by_message(ucp_request_t *request);
ucs_status_t ucp_atomic_advance_on_device(ucp_request_t *request);

/* Unasked, only an adapter whose atomics hold against those that others do by the CPU. */
UCS_INLINE bool ucp_atomic_is_for_device(const ucp_ep_t *ep, const ucp_rkey_t *rkey, size_t size)
{
    const ucp_context_t *context = ep->worker->context;
    const uct_lane_t *lane       = ep->conn->lane;

    return (context->has_device_atomics ||
            (lane != NULL && (lane->caps & UCT_LANE_CAP_COHERENT) && !rkey->region.is_device &&
             context->config.atomic_mode == UCP_ATOMIC_MODE_GUESS)) &&
           !ucp_ep_wants_failover(ep) && ep->conn->failover == NULL && size == 8 &&
           rkey->num_keys > 0 && (rkey->region.prot & UCP_MEM_MAP_PROT_REMOTE_READ);
}

/* Whether the bytes are in the first `extent` of the key's mapping, with nothing to wait for. */
UCS_INLINE bool ucp_rma_is_direct(const ucp_ep_t *ep, const ucp_rkey_t *rkey, uint64_t extent,
                                  uint64_t address, size_t length)
{
    return !ucs_gpu_is_stirred(&rkey->gpu_watch) && !ucp_ep_is_dirty(ep) &&
           !ucp_rkey_has_ended(rkey) && address - rkey->region.address < extent &&
           length <= extent - (address - rkey->region.address);
}

UCS_INLINE char *ucp_rma_local(const ucp_rkey_t *rkey, uint64_t address)
{
    return rkey->local + (address - rkey->region.address);
}

UCS_INLINE void ucp_rma_await_reply(ucp_request_t *request)
{
    request->flags |= UCP_REQUEST_UNACKED;
    ucp_request_wait(request, UCP_STATE_WAIT_REPLY);
}

/* Sends an operation as one message, if that overtakes nothing. */
UCS_INLINE bool ucp_rma_try_send(ucp_conn_t *conn, uint8_t id, const void *header,
                                 size_t header_length, const void *payload, size_t length)
{
    if (!ucp_conn_can_send(conn)) {
        return false;
    }
    ucp_conn_mark_dirty(conn);
    if (!ucp_fence_allows(conn, NULL, conn->worker->fence_epoch, true) ||
        !ucp_conn_try_send(conn, id, header, header_length, payload, length)) {
        return false;
    }
    conn->counts[UCP_COUNT_RMA_MESSAGE]++;
    ucp_worker_rouse(conn->worker);
    return true;
}

/* A short write needs no request. */
UCS_INLINE bool ucp_rma_try_write(ucp_ep_t *ep, uint8_t id, const void *header,
                                  size_t header_length, const void *payload, size_t length)
{
    if (!ucp_rma_try_send(ep->conn, id, header, header_length, payload, length)) {
        return false;
    }
    ep->conn->order.writes_sent++;
    return true;
}

/* A get or a fetch leaves first, and its request is filed while it travels. `question` is either
 * message; they start alike. */
UCS_INLINE bool ucp_rma_try_ask(ucp_request_t *request, ucp_conn_t *conn, uint8_t id,
                                void *question, size_t length)
{
    ucs_idtable_t *ids  = &request->worker->request_ids;
    uint64_t request_id = ucs_idtable_insert(ids, request);

    if (request_id == 0) {
        return false;
    }
    memcpy((char *)question + sizeof(ucp_wire_target_t), &request_id, sizeof(request_id));
    if (!ucp_rma_try_send(conn, id, question, length, NULL, 0)) {
        ucs_idtable_retire(ids, request_id);
        return false;
    }
    ucp_request_bind(request, conn);
    request->id = request_id;
    ucs_list_add_tail(&conn->order.issued, &request->order);
    ucp_conn_note_overtakable(conn);
    ucp_rma_await_reply(request);
    return true;
}

#endif
