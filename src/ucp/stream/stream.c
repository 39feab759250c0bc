#include "stream.h"

#include <ucp/gpu/gpu.h>
#include <ucp/proto/eager.h>

#include <stdlib.h>

#define UCP_STREAM_PIECE    (64 * UCS_KIB)
#define UCP_STREAM_OVERHEAD 128 /* a stored piece takes this much, however short */

static size_t ucp_stream_cost(size_t length)
{
    return length + UCP_STREAM_OVERHEAD;
}

static uint64_t ucp_stream_window(const ucp_conn_t *conn)
{
    return ucp_stream_cost(ucs_min(conn->worker->context->config.max_unexpected, UCP_FIRST_CREDIT));
}

/* NULL without memory. */
static ucp_stream_t *ucp_stream_get(ucp_conn_t *conn)
{
    if (conn->stream == NULL && (conn->stream = calloc(1, sizeof(*conn->stream))) != NULL) {
        conn->stream->conn = conn;
        ucs_list_init(&conn->stream->data);
        ucs_list_init(&conn->stream->receives);
        ucs_list_init(&conn->stream->link);
    }
    return conn->stream;
}

/* An endpoint that has failed still has a stream, with what has arrived. */
static ucs_status_t ucp_stream_open(ucp_ep_t *ep)
{
    ucs_status_t status = ucp_ep_is_used(ep) ? UCS_OK : ucp_ep_open(ep);

    if (!ucp_ep_is_used(ep)) {
        return status;
    }
    return ucp_stream_get(ep->conn) != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

static bool ucp_stream_is_spent(const ucp_ep_t *ep)
{
    return !(ep->flags & UCP_EP_OWNED) && !ucp_ep_may_be_adopted(ep);
}

static bool ucp_stream_may_send(const ucp_conn_t *conn)
{
    return conn->stream->sent < conn->credit && ucs_list_is_empty(&conn->held);
}

static ucs_status_t ucp_stream_send_pieces(ucp_request_t *request)
{
    ucp_conn_t *conn      = request->conn;
    const uint64_t unused = 0;

    while (ucp_data_left(&request->data) > 0) {
        size_t offset = request->data.offset;
        ucs_status_t status =
            conn->stream->sent >= conn->credit
                ? UCS_ERR_NO_RESOURCE
                : ucp_request_send_piece(request, conn->lane, UCP_MSG_STREAM, &unused,
                                         sizeof(unused), UCP_STREAM_PIECE);
        if (status != UCS_OK) {
            return status;
        }
        conn->stream->sent += ucp_stream_cost(request->data.offset - offset);
    }
    return ucp_eager_sent(request);
}

static ucs_status_t ucp_stream_advance(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    ucs_status_t status =
        ucp_stream_may_send(conn) ? ucp_stream_send_pieces(request) : UCS_ERR_NO_RESOURCE;

    if (status != UCS_ERR_NO_RESOURCE || ucp_stream_may_send(conn)) {
        return status;
    }
    request->advance = ucp_stream_send_pieces;
    ucs_list_del(&request->link);
    ucs_list_add_tail(&conn->held, &request->link);
    ucp_conn_note_overtakable(conn);
    return UCS_OK;
}

static ucs_status_ptr_t ucp_stream_send_now(ucp_ep_t *ep, const void *buffer, size_t length,
                                            const ucp_request_param_t *param)
{
    if (ucp_ep_open(ep) == UCS_OK && !ucp_stream_may_send(ep->conn)) {
        return ucp_param_result(param, UCS_ERR_NO_RESOURCE);
    }
    ucs_status_ptr_t result = ucp_eager_send_now(ep, UCP_MSG_STREAM, 0, buffer, length, param);
    if (result == NULL) {
        ep->conn->stream->sent += ucp_stream_cost(length);
    }
    return result;
}

static ucs_status_ptr_t ucp_stream_send(ucp_ep_t *ep, const void *buffer, size_t count,
                                        const ucp_request_param_t *param, ucp_request_style_t style)
{
    size_t length;

    UCP_GPU_RESOLVE(ep->worker, buffer, count, param);
    UCP_WORKER_GUARD(ep->worker);
    ucs_status_t status = ucp_stream_open(ep);
    if (status != UCS_OK) {
        return ucp_param_result(param, status);
    }
    if (!ucp_param_allows_shortcut(param, count, &length)) {
        length = SIZE_MAX;
    }
    if (ucp_stream_may_send(ep->conn) &&
        ucp_conn_inject(ep->conn, UCP_MSG_STREAM, 0, buffer, length)) {
        ep->conn->stream->sent += ucp_stream_cost(length);
        return ucp_param_result(param, UCS_OK);
    }
    if (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return ucp_stream_send_now(ep, buffer, length, param);
    }
    ucp_request_t *request = ucp_request_prepare(ep->worker, buffer, count, param, style, true);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    ucp_request_issue(request, ep, ucp_stream_advance);
    return ucp_request_return(request, param->op_attr_mask);
}

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    return ucp_stream_send(ep, buffer, count, param, UCP_STYLE_SEND);
}

ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags)
{
    ucp_request_param_t param;

    ucp_param_init_old(&param, datatype, (ucp_callback_t){.send_nb = cb}, 0);
    return ucp_stream_send(ep, buffer, count, &param, UCP_STYLE_SEND_NB);
}

/* Lists the endpoint for ucp_stream_worker_poll if, and only if, it has data for its owner. */
static void ucp_stream_update_ready(ucp_conn_t *conn)
{
    ucp_stream_t *stream = conn->stream;
    ucp_ep_t *ep         = conn->ep;

    if (stream == NULL) {
        return;
    }
    ep->flags =
        (ep->flags & ~UCP_EP_UNREAD) | (ucs_list_is_empty(&stream->data) ? 0 : UCP_EP_UNREAD);
    if (~ep->flags & (UCP_EP_UNREAD | UCP_EP_OWNED)) {
        ucs_list_del_init(&stream->link);
    } else if (ucs_list_is_empty(&stream->link)) {
        ucs_list_add_tail(&conn->worker->ready_streams, &stream->link);
    }
}

/* A stream that has been read to its end always goes on, whatever the others hold. */
static void ucp_stream_grant(ucp_conn_t *conn)
{
    uint64_t window = ucp_stream_window(conn);

    if (conn->stream->arrived + window / 2 >= conn->granted && conn->status == UCS_OK &&
        (ucs_list_is_empty(&conn->stream->data) ||
         ucp_desc_limit_allows(conn->worker, conn->worker->unread_bytes))) {
        conn->granted    = conn->stream->arrived + window;
        conn->notice_due = true;
        ucp_conn_need_attention(conn);
    }
}

static void ucp_stream_discard(ucp_conn_t *conn, ucp_desc_t *desc)
{
    conn->worker->unread_bytes -= ucp_stream_cost(desc->length);
    ucp_desc_put(conn->worker, desc);
}

static void ucp_stream_drop_data(ucp_conn_t *conn)
{
    ucs_list_for_each(ucp_desc_t, desc, &conn->stream->data, link) {
        ucp_stream_discard(conn, desc);
    }
    ucp_stream_update_ready(conn);
}

/* Returns how many bytes the receive took. It leaves part of an element if it has whole ones. */
static size_t ucp_stream_fill(ucp_request_t *request, const void *data, size_t length)
{
    size_t offset = request->data.offset;
    size_t end    = offset + ucs_min(length, ucp_data_left(&request->data));
    size_t whole  = end - end % request->stream.element;

    end = !request->stream.wait_all && whole > offset ? whole : end;
    ucp_data_unpack(&request->data, data, end - offset);
    request->info.length = end;
    return end - offset;
}

static bool ucp_stream_is_satisfied(const ucp_request_t *request)
{
    return ucp_data_left(&request->data) == 0 ||
           (!request->stream.wait_all && request->data.offset > 0 &&
            request->data.offset % request->stream.element == 0);
}

static void ucp_stream_handle_data(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_conn_t *conn = lane->owner;
    const char *next = (const char *)data + sizeof(uint64_t);

    if (__builtin_sub_overflow(length, sizeof(uint64_t), &length)) {
        ucp_conn_reject_message(conn, "piece of a stream");
        return;
    }
    if (ucp_stream_get(conn) == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        return;
    }
    conn->stream->arrived += ucp_stream_cost(length);
    while (length > 0 && !ucs_list_is_empty(&conn->stream->receives)) {
        ucp_request_t *request = ucs_list_first(&conn->stream->receives, ucp_request_t, link);
        size_t taken           = ucp_stream_fill(request, next, length);
        next += taken;
        length -= taken;
        if (ucp_stream_is_satisfied(request)) {
            ucs_list_del(&request->link);
            ucp_request_complete(request, UCS_OK);
        }
    }
    ucp_desc_t *desc =
        length == 0 || ucp_stream_is_spent(conn->ep) ? NULL : ucp_conn_get_desc(conn, length, 1);
    if (desc != NULL) {
        ucs_copy(desc->data, next, length);
        ucs_list_add_tail(&conn->stream->data, &desc->link);
        conn->worker->unread_bytes += ucp_stream_cost(length);
        ucp_stream_update_ready(conn);
    }
    ucp_stream_grant(conn);
}

static void ucp_stream_end_receives(ucp_conn_t *conn, ucs_status_t status)
{
    while (conn->stream != NULL && !ucs_list_is_empty(&conn->stream->receives)) {
        ucp_request_t *request = ucs_list_first(&conn->stream->receives, ucp_request_t, link);
        ucs_list_del(&request->link);
        ucp_request_complete(request, status);
    }
}

/* Data that has arrived can still be read. */
static void ucp_stream_fail(ucp_conn_t *conn)
{
    ucp_stream_end_receives(conn, conn->status);
}

static void ucp_stream_close(ucp_conn_t *conn)
{
    if (conn->stream != NULL) {
        ucp_stream_drop_data(conn);
        ucp_stream_grant(conn);
        ucp_stream_end_receives(conn, UCS_ERR_CANCELED);
    }
}

/* Receives are left only if the worker is being destroyed. */
static void ucp_stream_free(ucp_conn_t *conn)
{
    if (conn->stream != NULL) {
        ucs_list_for_each(ucp_request_t, request, &conn->stream->receives, link) {
            ucp_data_finish(&request->data, UCS_ERR_CANCELED);
        }
        ucp_stream_drop_data(conn);
        free(conn->stream);
    }
}

static void ucp_stream_worker_init(ucp_worker_t *worker)
{
    ucs_list_init(&worker->ready_streams);
}

const ucp_feature_t ucp_stream_feature = {
    .messages    = (const ucp_message_kind_t[]){{UCP_MSG_STREAM, ucp_stream_handle_data}, {0}},
    .worker_init = ucp_stream_worker_init,
    .on          = {[UCP_EVENT_OWNED]     = ucp_stream_update_ready,
                    [UCP_EVENT_CLOSED]    = ucp_stream_close,
                    [UCP_EVENT_TORN_DOWN] = ucp_stream_fail,
                    [UCP_EVENT_FREED]     = ucp_stream_free},
};

static void ucp_stream_read_stored(ucp_conn_t *conn, ucp_request_t *request)
{
    ucs_list_for_each(ucp_desc_t, desc, &conn->stream->data, link) {
        do {
            desc->stream_offset += ucp_stream_fill(request, desc->data + desc->stream_offset,
                                                   desc->length - desc->stream_offset);
        } while (desc->stream_offset < desc->length && !ucp_stream_is_satisfied(request));
        if (desc->stream_offset < desc->length) {
            break;
        }
        ucp_stream_discard(conn, desc);
    }
    ucp_stream_update_ready(conn);
    ucp_stream_grant(conn);
}

static size_t ucp_stream_stored(const ucp_conn_t *conn, size_t enough)
{
    size_t length = 0;

    ucs_list_for_each(ucp_desc_t, desc, &conn->stream->data, link) {
        length += desc->length - desc->stream_offset;
        if (length >= enough) {
            break;
        }
    }
    return length;
}

static ucs_status_ptr_t ucp_stream_receive(ucp_ep_t *ep, void *buffer, size_t count, size_t *length,
                                           const ucp_request_param_t *param,
                                           ucp_request_style_t style)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);

    UCP_GPU_RESOLVE(ep->worker, buffer, count, param);
    UCP_WORKER_GUARD(ep->worker);
    ucs_status_t status = ucp_stream_open(ep);
    if (status != UCS_OK || ucp_stream_is_spent(ep)) {
        return ucp_param_result(param, status != UCS_OK ? status : UCS_ERR_NOT_CONNECTED);
    }
    ucp_conn_t *conn       = ep->conn;
    ucp_request_t *request = ucp_request_prepare(ep->worker, buffer, count, param, style, false);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    request->info.length     = 0;
    request->stream.wait_all = (ucp_param_flags(param) & UCP_STREAM_RECV_FLAG_WAITALL) ||
                               request->data.kind == UCP_DATA_GENERIC;
    request->stream.element =
        request->data.kind == UCP_DATA_CONTIG || request->data.kind == UCP_DATA_DEVICE
            ? ucs_max(datatype >> UCP_DATATYPE_SHIFT, 1)
            : 1;
    /* A receive that must fail takes nothing: the data is still there for a shorter one. */
    size_t needed = request->stream.wait_all
                        ? request->data.length
                        : ucs_min(request->stream.element, request->data.length);
    if ((conn->state >= UCP_CONN_TORN_DOWN ||
         (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) &&
        ucp_stream_stored(conn, needed) < needed) {
        return ucp_request_refuse(request, conn->state >= UCP_CONN_TORN_DOWN ? conn->status
                                                                             : UCS_ERR_NO_RESOURCE);
    }
    ucp_data_stage(&request->data);
    ucp_stream_read_stored(conn, request);
    if (ucp_stream_is_satisfied(request) || conn->state >= UCP_CONN_TORN_DOWN) {
        *length = request->info.length;
        ucp_request_complete(request, UCS_OK);
    } else {
        request->state = UCP_STATE_STREAM_POSTED;
        ucs_list_add_tail(&conn->stream->receives, &request->link);
    }
    return ucp_request_return(request, param->op_attr_mask);
}

ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param)
{
    return ucp_stream_receive(ep, buffer, count, length, param, UCP_STYLE_STREAM_RECV);
}

ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_stream_recv_callback_t cb,
                                    size_t *length, unsigned flags)
{
    ucp_request_param_t param;

    ucp_param_init_old(&param, datatype, (ucp_callback_t){.stream_recv_nb = cb},
                       UCP_OP_ATTR_FIELD_FLAGS);
    param.flags = flags;
    return ucp_stream_receive(ep, buffer, count, length, &param, UCP_STYLE_STREAM_RECV_NB);
}

ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p)
{
    ucs_status_t status = ucp_request_check_status(request);

    if (status != UCS_INPROGRESS) {
        *length_p = ucp_request_of(request)->info.length;
    }
    return status;
}

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length)
{
    UCP_WORKER_GUARD(ep->worker);
    ucp_conn_t *conn = ep->conn;
    if (!(ep->flags & UCP_EP_UNREAD)) {
        return UCS_STATUS_PTR(conn->state >= UCP_CONN_TORN_DOWN ? conn->status : UCS_OK);
    }
    ucp_desc_t *desc = ucs_list_first(&conn->stream->data, ucp_desc_t, link);
    *length          = desc->length - desc->stream_offset;
    if (desc->stream_offset > 0) {
        memmove(desc->data, desc->data + desc->stream_offset, *length);
    }
    ep->worker->unread_bytes -= ucp_stream_cost(desc->length);
    ucp_desc_hold(ep->worker, desc);
    ucp_stream_update_ready(conn);
    ucp_stream_grant(conn);
    return desc->data;
}

void ucp_stream_data_release(ucp_ep_h ep, void *data)
{
    UCP_WORKER_GUARD(ep->worker);
    ucp_desc_put(ep->worker, ucp_desc_of(data));
}

ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags)
{
    size_t count = 0;

    UCP_WORKER_GUARD(worker);
    for (; count < max_eps && !ucs_list_is_empty(&worker->ready_streams); count++) {
        const ucp_conn_t *conn = ucs_list_first(&worker->ready_streams, ucp_stream_t, link)->conn;
        ucs_list_del_init(&conn->stream->link);
        poll_eps[count] = (ucp_stream_poll_ep_t){.ep = conn->ep, .user_data = conn->ep->user_data};
    }
    return (ssize_t)count;
}
