#include "eager.h"

/* Long pieces are copied faster if each starts at the same place in a cache line. */
static size_t ucp_eager_piece_length(size_t left, size_t room)
{
    return left <= room ? left : room < 4 * UCS_KIB ? room : ucs_align_down(room, 64);
}

ucs_status_t ucp_request_send_piece(ucp_request_t *request, uct_lane_t *lane, uint8_t id,
                                    const void *header, size_t header_length, size_t limit)
{
    ucp_data_t *data      = &request->data;
    bool is_flat          = ucp_data_is_flat(data);
    size_t length         = ucp_eager_piece_length(ucs_min(ucp_data_left(data), limit),
                                                   lane->max_message - header_length);
    uct_message_t message = {id,     request->send_flags, (uint8_t)header_length, header, data,
                             length, ucp_data_pack};

    if (is_flat) {
        message.payload = length > 0 ? data->buffer + data->offset : NULL;
        message.pack    = NULL;
    }
    ucs_status_t status = ucp_request_posted(
        request, lane->iface->transport->send(lane, &message, ucp_request_post(request)));
    if (status != UCS_OK) {
        return status;
    }
    data->offset += is_flat ? length : 0;
    request->flags |= UCP_REQUEST_STARTED;
    return data->status;
}

ucs_status_t ucp_eager_send_fragments(ucp_request_t *request, uint8_t id, const void *header,
                                      size_t header_length)
{
    uct_lane_t *lane    = request->conn->lane;
    ucs_status_t status = UCS_OK;

    if (!(request->flags & UCP_REQUEST_STARTED)) {
        status = ucp_request_send_piece(request, lane, id, header, header_length, SIZE_MAX);
    }
    while (status == UCS_OK && ucp_data_left(&request->data) > 0) {
        status = ucp_request_send_piece(request, lane, UCP_MSG_MORE, NULL, 0, SIZE_MAX);
    }
    return status;
}

static void ucp_eager_on_left(ucp_request_t *request)
{
    if (request->flags & UCP_REQUEST_UNACKED) {
        ucp_request_wait(request, UCP_STATE_WAIT_MATCH);
        ucp_request_unissue(request);
    } else {
        ucp_request_finish(request);
    }
}

ucs_status_t ucp_eager_sent(ucp_request_t *request)
{
    request->conn->counts[UCP_COUNT_EAGER]++;
    ucp_request_drain(request, UCP_STATE_LEAVING, ucp_eager_on_left);
    return UCS_OK;
}

ucs_status_ptr_t ucp_eager_send_now(ucp_ep_t *ep, uint8_t id, uint64_t header, const void *payload,
                                    size_t length, const ucp_request_param_t *param)
{
    ucs_status_t status = ucp_ep_open(ep);

    if (status == UCS_OK &&
        !ucp_conn_try_send(ep->conn, id, &header, sizeof(header), payload, length)) {
        status = UCS_ERR_NO_RESOURCE;
    }
    ucp_worker_rouse(ep->worker);
    return ucp_param_result(param, status);
}

void ucp_sink_open_request(ucp_conn_t *conn, ucp_request_t *request, size_t length)
{
    conn->sink = (ucp_sink_t){.left = length, .request = request};
    ucp_request_bind(request, conn);
    ucp_request_wait(request, UCP_STATE_FILLING);
}

void ucp_sink_open_desc(ucp_conn_t *conn, ucp_desc_t *desc, size_t length,
                        void (*on_whole)(ucp_conn_t *, ucp_desc_t *))
{
    conn->sink = (ucp_sink_t){.left = length, .desc = desc, .on_whole = on_whole};
    if (desc != NULL) {
        conn->sink.dest = desc->data;
        desc->flags |= UCP_DESC_PARTIAL;
    }
}

static void ucp_sink_close(ucp_conn_t *conn, ucs_status_t status)
{
    ucp_sink_t sink = conn->sink;

    conn->sink = (ucp_sink_t){0};
    if (sink.desc != NULL) {
        sink.desc->flags &= ~UCP_DESC_PARTIAL;
        sink.desc->status = status;
        sink.on_whole(conn, sink.desc);
    } else if (sink.request != NULL && status == UCS_OK) {
        ucp_request_finish(sink.request);
    }
}

static void ucp_sink_feed(ucp_conn_t *conn, const void *data, size_t length)
{
    ucp_sink_t *sink = &conn->sink;

    if (length > sink->left || sink->is_placing) {
        ucp_conn_reject_message(conn, "fragment");
        return;
    }
    if (sink->desc != NULL) {
        ucs_copy(sink->dest, data, length);
        sink->dest += length;
    } else if (sink->request != NULL && sink->request->result == UCS_OK) {
        ucp_data_unpack(&sink->request->data, data, length);
    }
    sink->left -= length;
    if (sink->left == 0) {
        ucp_sink_close(conn, UCS_OK);
    }
}

void ucp_sink_handle_first(ucp_conn_t *conn, const void *data, size_t length, size_t header_length,
                           ucp_sink_opener_t open)
{
    if (length < header_length || (ucp_sink_is_open(&conn->sink) && !conn->sink.has_seen_first)) {
        ucp_conn_reject_message(conn, "first fragment");
        return;
    }
    if (!conn->sink.has_seen_first) {
        open(conn, data, length - header_length);
    }
    conn->sink.has_seen_first = false;
    ucp_sink_feed(conn, (const char *)data + header_length, length - header_length);
}

/* A caller whose only receive has ended may be about to post the next. Reading on would store the
 * messages that follow, at one more copy each, for as long as the sender keeps ahead. */
void ucp_sink_handle_more(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_conn_t *conn       = lane->owner;
    const ucp_sink_t *sink = &conn->sink;
    bool is_awaited =
        sink->request != NULL || (sink->desc != NULL && (sink->desc->flags & UCP_DESC_CONSUMED));

    ucp_sink_feed(conn, data, length);
    lane->wants_pause =
        is_awaited && !ucp_sink_is_open(sink) && ucp_tag_none_posted(&conn->worker->tags);
}

void *ucp_sink_place(ucp_conn_t *conn, const void *header, size_t length, ucp_sink_opener_t open)
{
    ucp_sink_t *sink = &conn->sink;
    char *dest       = NULL;

    if (open != NULL) {
        if (ucp_sink_is_open(sink)) {
            return NULL;
        }
        open(conn, header, length);
        sink->has_seen_first = true;
    }
    if (length > sink->left || sink->is_placing) {
        return NULL;
    }
    if (sink->desc != NULL) {
        dest = sink->dest;
        sink->dest += length;
    } else if (sink->request != NULL && sink->request->result == UCS_OK &&
               ucp_data_is_flat(&sink->request->data)) {
        dest = sink->request->data.buffer + sink->request->data.offset;
        sink->request->data.offset += length;
    } else {
        return NULL;
    }
    sink->left -= length;
    sink->is_placing     = true;
    sink->has_seen_first = false;
    return dest;
}

void ucp_sink_placed(ucp_conn_t *conn)
{
    conn->sink.is_placing = false;
    if (conn->sink.left == 0) {
        ucp_sink_close(conn, UCS_OK);
    }
}

void ucp_sink_fail(ucp_conn_t *conn)
{
    ucp_sink_close(conn, conn->status);
}
