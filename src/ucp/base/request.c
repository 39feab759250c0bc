#include "request.h"

#include <ucs/debug/log.h>

static ucp_worker_t *ucp_request_pool_worker(ucs_mpool_t *pool)
{
    return ucs_container_of(pool, ucp_worker_t, requests);
}

static void ucp_request_construct(ucs_mpool_t *pool, void *element)
{
    ucp_request_t *request = element;

    request->worker = ucp_request_pool_worker(pool);
    request->flags  = UCP_REQUEST_RELEASED;
    request->info   = (ucp_tag_recv_info_t){0};
    if (request->worker->context->request_init != NULL) {
        request->worker->context->request_init(request + 1);
    }
}

static void ucp_request_destruct(ucs_mpool_t *pool, void *element)
{
    const ucp_context_t *context = ucp_request_pool_worker(pool)->context;

    if (context->request_cleanup != NULL) {
        context->request_cleanup((ucp_request_t *)element + 1);
    }
}

void ucp_request_pool_init(ucp_worker_t *worker)
{
    ucs_mpool_init(
        &worker->requests,
        ucs_align_up(sizeof(ucp_request_t) + worker->context->request_size, UCS_CACHE_LINE));
    /* Clients read a request's status after they have freed it, and even free it twice. */
    worker->requests.scratch   = offsetof(ucp_request_t, info);
    worker->requests.construct = ucp_request_construct;
    worker->requests.destruct  = ucp_request_destruct;
}

ucp_request_t *ucp_request_get_internal(ucp_worker_t *worker)
{
    static const ucp_request_param_t none;
    ucp_request_t *request = ucp_request_get(worker, &none, UCP_STYLE_SEND);

    if (request != NULL) {
        request->flags      = UCP_REQUEST_RELEASED;
        request->send_flags = 0;
        ucp_data_init_bytes(&request->data, NULL, 0);
    }
    return request;
}

void ucp_request_complete(ucp_request_t *request, ucs_status_t status)
{
    if (ucs_unlikely(request->data.kind != UCP_DATA_CONTIG)) {
        status = ucp_data_finish(&request->data, status);
    }
    request->state = UCP_STATE_NONE;
    if (request->flags & UCP_REQUEST_IN_CALL) {
        request->flags |= UCP_REQUEST_FINISHED;
        request->result = status;
    } else {
        request->callback.send = request->worker->is_ending ? NULL : request->callback.send;
        ucp_request_publish(request, status);
    }
}

ucs_status_ptr_t ucp_request_return_deferred(ucp_request_t *request)
{
    request->flags &= ~(UCP_REQUEST_IN_CALL | UCP_REQUEST_FINISHED);
    ucs_list_add_tail(&request->worker->deferred, &request->link);
    ucp_worker_need_attention(request->worker);
    return request + 1;
}

ucs_status_ptr_t ucp_request_return_finished(ucp_request_t *request, uint32_t op_attr_mask)
{
    ucs_status_t status = request->result;

    request->flags &= ~(UCP_REQUEST_IN_CALL | UCP_REQUEST_FINISHED);
    if (!(op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
        request->status = status;
        if (!(request->flags & UCP_REQUEST_EXTERNAL)) {
            ucp_request_put(request);
        }
        return UCS_STATUS_PTR(status);
    }
    if (request->style < UCP_STYLE_TAG_RECV) {
        return ucp_request_return_deferred(request);
    }
    ucp_request_publish(request, status);
    return request + 1;
}

ucs_status_ptr_t ucp_request_refuse(ucp_request_t *request, ucs_status_t status)
{
    ucp_request_complete(request, status);
    return ucp_request_return_finished(request, 0);
}

void ucp_request_on_child(void *child, ucs_status_t status, void *parent)
{
    ucp_request_t *request = parent;

    request->result = request->result == UCS_OK ? status : request->result;
    if (--request->children == 0) {
        ucp_request_complete(request, request->result);
    }
}

unsigned ucp_request_run_deferred(ucp_worker_t *worker)
{
    unsigned count = 0;
    ucs_list_t due;

    ucs_list_init(&due);
    ucs_list_splice_tail(&due, &worker->deferred);
    for (; !ucs_list_is_empty(&due); count++) {
        ucp_request_t *request = ucs_list_first(&due, ucp_request_t, link);
        ucs_list_del(&request->link);
        ucp_request_publish(request, request->result);
    }
    return count;
}

ucs_status_t ucp_request_check_status(void *request)
{
    return __atomic_load_n(&ucp_request_of(request)->status, __ATOMIC_ACQUIRE);
}

static UCS_NOINLINE void ucp_request_let_go_any(ucp_request_t *request, bool keeps_callback)
{
    UCP_WORKER_GUARD(request->worker);
    if (ucs_unlikely(request->flags & UCP_REQUEST_EXTERNAL) &&
        ucs_mpool_owns(&request->worker->requests, request)) {
        request->flags &= ~UCP_REQUEST_EXTERNAL; /* from ucp_request_alloc */
    }
    if (ucs_unlikely(request->flags & (UCP_REQUEST_RELEASED | UCP_REQUEST_EXTERNAL))) {
        if (!keeps_callback) {
            request->callback.send = NULL;
        }
    } else if (ucs_likely(request->status != UCS_INPROGRESS)) {
        ucp_request_put(request);
    } else {
        request->flags |= UCP_REQUEST_RELEASED;
        request->callback.send = keeps_callback ? request->callback.send : NULL;
    }
}

UCS_INLINE void ucp_request_let_go(ucp_request_t *request, bool keeps_callback)
{
    if (ucs_likely(!request->worker->is_locking &&
                   !(request->flags & (UCP_REQUEST_RELEASED | UCP_REQUEST_EXTERNAL)) &&
                   request->status != UCS_INPROGRESS)) {
        ucp_request_put(request);
    } else {
        ucp_request_let_go_any(request, keeps_callback);
    }
}

void ucp_request_free(void *handle)
{
    ucp_request_let_go(ucp_request_of(handle), false);
}

void ucp_request_release(void *handle)
{
    ucp_request_let_go(ucp_request_of(handle), true);
}

const char *ucp_request_state_name(const ucp_request_t *request)
{
    static const char *const names[] = {
        [UCP_STATE_NONE]          = "finished",
        [UCP_STATE_POSTED]        = "receive posted",
        [UCP_STATE_STREAM_POSTED] = "stream receive posted",
        [UCP_STATE_QUEUED]        = "queued",
        [UCP_STATE_LEAVING]       = "leaving",
        [UCP_STATE_WAIT_MATCH]    = "sent, waiting for a match",
        [UCP_STATE_FILLING]       = "receiving fragments",
        [UCP_STATE_RTS_SENT]      = "rendezvous, RTS sent",
        [UCP_STATE_SENDING_DATA]  = "sending data",
        [UCP_STATE_PUTTING]       = "writing to the peer",
        [UCP_STATE_WAIT_ATS]      = "rendezvous, waiting for the ATS",
        [UCP_STATE_GETTING]       = "reading from the peer",
        [UCP_STATE_RTR_QUEUED]    = "rendezvous, RTR queued",
        [UCP_STATE_RTR_SENT]      = "rendezvous, RTR sent",
        [UCP_STATE_ACKING]        = "acknowledging",
        [UCP_STATE_WAIT_REPLY]    = "waiting for a reply",
        [UCP_STATE_FLUSHING]      = "flushing",
        [UCP_STATE_CANCELED]      = "canceled, waiting for the lanes to close",
    };

    return names[request->state];
}

/* It takes no lock: UCXX calls it while holding one of its own, which a callback may be waiting
 * for. */
ucs_status_t ucp_request_query(void *handle, ucp_request_attr_t *attr)
{
    const ucp_request_t *request = ucp_request_of(handle);
    ucs_status_t status          = ucp_request_check_status(handle);

    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
        if (!(attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE)) {
            ucs_error("a request's description needs UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE too");
            return UCS_ERR_INVALID_PARAM;
        }
        if (status == UCS_INPROGRESS) {
            snprintf(attr->debug_string, attr->debug_string_size, "%s, length %zu in host memory%s",
                     ucp_request_state_name(request), request->data.length,
                     /* UCXX's tests look for these words. */
                     request->state == UCP_STATE_STREAM_POSTED ? ", no debug info" : "");
        } else {
            snprintf(attr->debug_string, attr->debug_string_size, "finished: %s",
                     ucs_status_string(status));
        }
    }
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_STATUS) {
        attr->status = status;
    }
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_MEM_TYPE) {
        attr->mem_type =
            status == UCS_INPROGRESS ? ucp_data_memory_type(&request->data) : UCS_MEMORY_TYPE_HOST;
    }
    return UCS_OK;
}
