/* Sending tagged messages: whole, in fragments, or by rendezvous. */
#include <ucp/gpu/gpu.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/rndv.h>

static ucs_status_t ucp_tag_advance_rts(ucp_request_t *request)
{
    ucp_wire_offer_t offer;
    ucs_status_t status = ucp_rndv_offer(request, &offer);

    if (status == UCS_OK) {
        status = ucp_conn_send(request->conn, UCP_MSG_TAG_RTS, &request->tag.tag, sizeof(ucp_tag_t),
                               &offer, ucp_wire_offer_size(&offer));
    }
    if (status == UCS_OK) {
        ucp_rndv_offered(request);
    }
    return status;
}

static ucs_status_t ucp_tag_advance_first(ucp_request_t *request)
{
    /* Once it has started, the match may be acknowledged between two of its fragments. */
    if (request->tag.is_sync && !(request->flags & UCP_REQUEST_STARTED)) {
        if (ucp_request_name(request) != UCS_OK) {
            return UCS_ERR_NO_MEMORY;
        }
        request->flags |= UCP_REQUEST_UNACKED;
    }
    /* Any other send may have an id too, from an RTS that was refused. */
    ucp_wire_tag_first_t first = {request->tag.tag, request->data.length,
                                  request->data.kind == UCP_DATA_GENERIC,
                                  request->tag.is_sync ? request->id : 0};
    return ucp_eager_send_fragments(request, UCP_MSG_TAG_FIRST, &first, sizeof(first));
}

static ucp_operation_t ucp_tag_operation(const ucp_request_t *request)
{
    if (request->conn->peer_flags & UCP_NOTICE_THROTTLE) {
        return UCP_OPERATION_RENDEZVOUS;
    }
    return request->tag.is_blocking ? UCP_OPERATION_BLOCKING_SEND : UCP_OPERATION_SEND;
}

/* The protocol is chosen here and not in the call, since only now is there a lane. */
static ucs_status_t ucp_tag_advance(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    size_t length    = request->data.length;
    ucs_status_t status;

    if (!(request->flags & (UCP_REQUEST_STARTED | UCP_REQUEST_UNACKED)) &&
        ucp_protocol_choose(&conn->path, ucp_tag_operation(request), length,
                            ucp_data_layout(&request->data),
                            UCP_LAYOUT_FLAT) != UCP_PROTOCOL_EAGER) {
        return ucp_tag_advance_rts(request);
    }
    if (!(request->flags & UCP_REQUEST_STARTED) && !request->tag.is_sync &&
        ucp_eager_fits(request, length)) {
        status = ucp_request_send_piece(request, conn->lane, UCP_MSG_TAG, &request->tag.tag,
                                        sizeof(ucp_tag_t), length);
    } else {
        status = ucp_tag_advance_first(request);
    }
    return status == UCS_OK ? ucp_eager_sent(request) : status;
}

static UCS_NOINLINE ucs_status_ptr_t ucp_tag_send(ucp_ep_t *ep, const void *buffer, size_t count,
                                                  ucp_tag_t tag, const ucp_request_param_t *param,
                                                  ucp_request_style_t style, bool is_sync)
{
    size_t length = 0;

    UCP_GPU_RESOLVE(ep->worker, buffer, count, param);
    UCP_WORKER_GUARD(ep->worker);
    bool is_short = !is_sync && ucp_param_allows_shortcut(param, count, &length);
    if (is_short && !ucp_worker_is_plain(ep->worker) &&
        ucp_conn_inject(ep->conn, UCP_MSG_TAG, tag, buffer, length)) {
        return ucp_param_result(param, UCS_OK);
    }
    if (ucs_unlikely(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) {
        return ucp_eager_send_now(ep, UCP_MSG_TAG, tag, buffer, is_short ? length : SIZE_MAX,
                                  param);
    }
    ucp_request_t *request = ucp_request_prepare(ep->worker, buffer, count, param, style, true);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    request->tag.tag         = tag;
    request->tag.is_sync     = is_sync;
    request->tag.is_blocking = param->op_attr_mask & UCP_OP_ATTR_FLAG_FAST_CMPL;
    ucp_request_issue(request, ep, ucp_tag_advance);
    return ucp_request_return(request, param->op_attr_mask);
}

/* Keeping the arguments in memory across the inject costs less than saving registers for them. */
typedef struct {
    ucp_ep_t *ep;
    const void *buffer;
    size_t count;
    ucp_tag_t tag;
    const ucp_request_param_t *param;
} ucp_tag_send_call_t;

static UCS_NOINLINE ucs_status_ptr_t ucp_tag_send_call(const ucp_tag_send_call_t *call)
{
    return ucp_tag_send(call->ep, call->buffer, call->count, call->tag, call->param, UCP_STYLE_SEND,
                        false);
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    ucp_tag_send_call_t call = {ep, buffer, count, tag, param};
    size_t length;

    if (ucs_likely(ucp_worker_is_plain(ep->worker) &&
                   ucp_param_allows_shortcut(param, count, &length) &&
                   ucp_conn_inject(ep->conn, UCP_MSG_TAG, tag, buffer, length))) {
        return ucp_param_result(call.param, UCS_OK);
    }
    return ucp_tag_send_call(&call);
}

ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    size_t length;

    if (ucs_likely(ucp_worker_is_plain(ep->worker) &&
                   ucp_datatype_is_bytes(datatype, count, &length) &&
                   ucp_conn_inject(ep->conn, UCP_MSG_TAG, tag, buffer, length))) {
        return NULL;
    }
    ucp_param_init_old(&param, datatype, (ucp_callback_t){.send_nb = cb}, 0);
    return ucp_tag_send(ep, buffer, count, tag, &param, UCP_STYLE_SEND_NB, false);
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param)
{
    return ucp_tag_send(ep, buffer, count, tag, param, UCP_STYLE_SEND, true);
}

ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t datatype, ucp_tag_t tag,
                                      ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    ucp_param_init_old(&param, datatype, (ucp_callback_t){.send_nb = cb}, 0);
    return ucp_tag_send(ep, buffer, count, tag, &param, UCP_STYLE_SEND_NB, true);
}
