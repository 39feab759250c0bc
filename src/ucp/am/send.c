/* Sending active messages. */
#include "am.h"

#include <ucp/gpu/gpu.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/rndv.h>

#include <stdlib.h>

#define UCP_AM_MAX_JOINED 256 /* data and header that are put together on the stack */

/* Keeps what is left of the header, behind `prefix`: the caller's may go when the call returns. */
static ucs_status_t ucp_am_keep_header(ucp_request_t *request, const void *prefix, size_t length)
{
    char *copy = malloc(length + request->am.header_left);

    if (copy == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucs_copy(copy, prefix, length);
    ucs_copy(copy + length, request->am.header, request->am.header_left);
    free(request->scratch);
    request->am.header = request->scratch = copy;
    request->am.header_left += length;
    return UCS_OK;
}

static ucs_status_t ucp_am_send_header(ucp_request_t *request)
{
    while (request->am.header_left > 0) {
        size_t length = ucs_min(request->am.header_left,
                                ucs_min(request->conn->lane->max_message, UCP_MAX_COPIED));
        ucs_status_t status =
            ucp_conn_send(request->conn, UCP_MSG_MORE, NULL, 0, request->am.header, length);
        if (status != UCS_OK) {
            return status;
        }
        request->am.header += length;
        request->am.header_left -= length;
    }
    return UCS_OK;
}

/* An RTS whose header is too long for one message. */
static ucs_status_t ucp_am_advance_long_rts(ucp_request_t *request)
{
    ucp_wire_am_first_t first = {request->am.wire, request->am.header_left};
    ucs_status_t status       = UCS_OK;

    if (!(request->flags & UCP_REQUEST_STARTED)) {
        status = ucp_conn_send(request->conn, UCP_MSG_AM_FIRST, &first, sizeof(first), NULL, 0);
    }
    if (status == UCS_OK) {
        request->flags |= UCP_REQUEST_STARTED;
        status = ucp_am_send_header(request);
    }
    if (status == UCS_OK) {
        ucp_rndv_offered(request);
    }
    return status;
}

static ucs_status_t ucp_am_advance_rts(ucp_request_t *request)
{
    char body[sizeof(ucp_wire_offer_t) + UCP_AM_MAX_JOINED];
    ucs_status_t status = ucp_rndv_offer(request, (void *)body);
    size_t length       = ucp_wire_offer_size((void *)body);

    if (status != UCS_OK) {
        return status;
    }
    request->am.wire.flags |= UCP_WIRE_AM_RNDV;
    if (length + request->am.header_left >
        ucs_min(sizeof(body), request->conn->lane->max_message - sizeof(ucp_wire_am_t))) {
        request->advance = ucp_am_advance_long_rts;
        status           = ucp_am_keep_header(request, body, length);
        return status == UCS_OK ? ucp_am_advance_long_rts(request) : status;
    }
    ucs_copy(body + length, request->am.header, request->am.header_left);
    status = ucp_conn_send(request->conn, UCP_MSG_AM, &request->am.wire, sizeof(ucp_wire_am_t),
                           body, length + request->am.header_left);
    if (status == UCS_OK) {
        ucp_rndv_offered(request);
    }
    return status;
}

static size_t ucp_am_pack_whole(void *dest, size_t length, void *arg)
{
    ucp_request_t *request = arg;
    size_t packed          = ucp_data_pack(dest, request->data.length, &request->data);

    ucs_copy((char *)dest + packed, request->am.header, request->am.header_left);
    return length;
}

static ucp_operation_t ucp_am_operation(const ucp_request_t *request)
{
    if ((request->am.flags & UCP_AM_SEND_FLAG_RNDV) ||
        (request->am.wire.flags & UCP_WIRE_AM_RNDV)) {
        return UCP_OPERATION_RENDEZVOUS;
    }
    return request->am.flags & UCP_AM_SEND_FLAG_EAGER ? UCP_OPERATION_EAGER_SEND
                                                      : UCP_OPERATION_SEND;
}

/* One that is to be fetched never comes here. */
static ucs_status_t ucp_am_advance(ucp_request_t *request)
{
    uct_lane_t *lane          = request->conn->lane;
    ucp_wire_am_first_t first = {request->am.wire, request->data.length + request->am.header_left};
    bool is_new               = !(request->flags & UCP_REQUEST_STARTED);
    ucs_status_t status;

    if (is_new && ucp_protocol_choose(&request->conn->path, ucp_am_operation(request),
                                      request->data.length, ucp_data_layout(&request->data),
                                      UCP_LAYOUT_PACKED) != UCP_PROTOCOL_EAGER) {
        return ucp_am_advance_rts(request);
    }
    if (!is_new || !ucp_eager_fits(request, first.length)) {
        status = ucp_eager_send_fragments(request, UCP_MSG_AM_FIRST, &first, sizeof(first));
        status = status == UCS_OK ? ucp_am_send_header(request) : status;
    } else if (request->am.header_left == 0) {
        status = ucp_request_send_piece(request, lane, UCP_MSG_AM, &first.am, sizeof(first.am),
                                        SIZE_MAX);
    } else {
        uct_message_t message = {UCP_MSG_AM, request->send_flags, sizeof(first.am), &first.am,
                                 request,    first.length,        ucp_am_pack_whole};
        status                = ucp_request_posted(
                           request, request->conn->carrier->send(lane, &message, ucp_request_post(request)));
    }
    return status == UCS_OK ? ucp_eager_sent(request) : status;
}

/* An eager message that is longer than the lane's buffers needs both ends to take turns. So the
 * peer fetches it, if it can, in one copy. */
static bool ucp_am_should_be_fetched(const ucp_request_t *request, ucp_ep_t *ep, size_t count)
{
    const ucp_dt_iov_t *iov = (const ucp_dt_iov_t *)request->data.buffer;
    bool is_flat            = request->data.kind == UCP_DATA_IOV
                                  ? count == 2 && iov->length <= UCP_AM_MAX_HEADER
                                  : ucp_data_is_flat(&request->data);

    return request->data.length >= UCP_FETCH_THRESHOLD && ucp_ep_open(ep) == UCS_OK &&
           ucp_conn_can_send(ep->conn) &&
           ucp_protocol_choose(
               &ep->conn->path, ucp_am_operation(request), request->data.length,
               is_flat && request->am.header_left == 0 ? UCP_LAYOUT_FLAT : UCP_LAYOUT_PACKED,
               ep->conn->lane->caps & UCT_LANE_CAP_GET ? UCP_LAYOUT_FLAT : UCP_LAYOUT_PACKED) ==
               UCP_PROTOCOL_FETCHED;
}

/* Keeps later messages behind a fetched one, whose request id is in `peer_id`. */
static ucs_status_t ucp_am_advance_gate(ucp_request_t *gate)
{
    if (ucp_conn_find_request(gate->conn, gate->peer_id) != NULL) {
        gate->conn->is_observed = true;
        return UCS_ERR_NO_RESOURCE;
    }
    ucp_request_finish(gate);
    return UCS_OK;
}

static void ucp_am_issue_fetched(ucp_request_t *request, ucp_ep_t *ep)
{
    /* The old API has no header, so its callers put theirs in front with an iov. */
    if (request->data.kind == UCP_DATA_IOV) {
        const ucp_dt_iov_t *iov        = (const ucp_dt_iov_t *)request->data.buffer;
        request->am.header             = iov[0].buffer;
        request->am.header_left        = iov[0].length;
        request->am.wire.header_length = (uint32_t)iov[0].length;
        ucp_data_init_bytes(&request->data, iov[1].buffer, iov[1].length);
    }
    request->am.wire.flags |= UCP_WIRE_AM_FETCH;
    ucp_request_issue(request, ep, ucp_am_advance_rts);
    if (ep->conn->status != UCS_OK) {
        return;
    }
    ucp_request_t *gate =
        ucp_request_name(request) == UCS_OK ? ucp_request_get_internal(ep->worker) : NULL;
    if (gate == NULL) {
        ucp_conn_abort(ep->conn, UCS_ERR_NO_MEMORY);
        return;
    }
    gate->peer_id = request->id;
    ucp_request_issue(gate, ep, ucp_am_advance_gate);
}

UCS_INLINE ucp_wire_am_t ucp_am_wire(unsigned id, size_t header_length, uint32_t flags)
{
    return (ucp_wire_am_t){(uint16_t)id, flags & UCP_AM_SEND_FLAG_REPLY ? UCP_WIRE_AM_REPLY : 0,
                           (uint32_t)header_length};
}

static UCS_NOINLINE ucs_status_ptr_t ucp_am_send(ucp_ep_t *ep, unsigned id, const void *header,
                                                 size_t header_length, const void *buffer,
                                                 size_t count, const ucp_request_param_t *param,
                                                 ucp_request_style_t style)
{
    uint32_t flags     = ucp_param_flags(param);
    ucp_wire_am_t wire = ucp_am_wire(id, header_length, flags);
    char joined[UCP_AM_MAX_JOINED];
    size_t length;

    if (id > UCP_AM_MAX_ID || header_length > UCP_AM_MAX_HEADER ||
        ((flags & UCP_AM_SEND_FLAG_EAGER) && (flags & UCP_AM_SEND_FLAG_RNDV))) {
        ucs_error("an active message takes an id up to %d (not %u), a header up to %zu bytes (not "
                  "%zu), and not both of the EAGER and RNDV flags",
                  UCP_AM_MAX_ID, id, UCP_AM_MAX_HEADER, header_length);
        return ucp_param_result(param, UCS_ERR_INVALID_PARAM);
    }
    UCP_GPU_RESOLVE(ep->worker, buffer, count, param);
    UCP_WORKER_GUARD(ep->worker);
    const void *body = buffer;
    if (!ucp_param_allows_shortcut(param, count, &length) || (flags & UCP_AM_SEND_FLAG_RNDV) ||
        (header_length > 0 &&
         (length > sizeof(joined) || length + header_length > sizeof(joined)))) {
        length = SIZE_MAX;
    } else if (header_length > 0) {
        ucs_copy(joined, buffer, length);
        ucs_copy(joined + length, header, header_length);
        body = joined;
        length += header_length;
    }
    if (ucp_conn_inject(ep->conn, UCP_MSG_AM, ucp_wire_word(&wire), body, length)) {
        return ucp_param_result(param, UCS_OK);
    }
    if (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return ucp_eager_send_now(ep, UCP_MSG_AM, ucp_wire_word(&wire), body, length, param);
    }
    ucp_request_t *request = ucp_request_prepare(ep->worker, buffer, count, param, style, true);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    request->am.wire        = wire;
    request->am.header      = header;
    request->am.header_left = header_length;
    request->am.flags       = flags;
    if (ucp_am_should_be_fetched(request, ep, count)) {
        ucp_am_issue_fetched(request, ep);
    } else {
        ucp_request_issue(request, ep, ucp_am_advance);
    }
    if (request->state == UCP_STATE_QUEUED && request->am.header_left > 0 &&
        ucp_am_keep_header(request, NULL, 0) != UCS_OK) {
        ucp_conn_abort(ep->conn, UCS_ERR_NO_MEMORY);
    }
    return ucp_request_return(request, param->op_attr_mask);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    ucp_wire_am_t wire = ucp_am_wire(id, 0, ucp_param_flags(param));
    size_t length;

    if (ucs_likely(header_length == 0 && id <= UCP_AM_MAX_ID && ucp_worker_is_plain(ep->worker) &&
                   !(ucp_param_flags(param) & UCP_AM_SEND_FLAG_RNDV) &&
                   ucp_param_allows_shortcut(param, count, &length) &&
                   ucp_conn_inject(ep->conn, UCP_MSG_AM, ucp_wire_word(&wire), buffer, length))) {
        return ucp_param_result(param, UCS_OK);
    }
    return ucp_am_send(ep, id, header, header_length, buffer, count, param, UCP_STYLE_SEND);
}

ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags)
{
    ucp_request_param_t param;

    ucp_param_init_old(&param, datatype, (ucp_callback_t){.send_nb = cb}, UCP_OP_ATTR_FIELD_FLAGS);
    param.flags = (flags & UCP_AM_SEND_FLAG_REPLY) | UCP_AM_SEND_FLAG_EAGER;
    return ucp_am_send(ep, id, NULL, 0, buffer, count, &param, UCP_STYLE_SEND_NB);
}
