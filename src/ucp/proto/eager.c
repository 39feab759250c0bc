#include "eager.h"

#include <stdlib.h>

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
        request, (lane == request->conn->lane ? request->conn->carrier : lane->iface->transport)
                     ->send(lane, &message, ucp_request_post(request)));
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
    ucp_conn_note_sent(request->conn);
    ucp_request_drain(request, UCP_STATE_LEAVING, ucp_eager_on_left);
    return UCS_OK;
}

ucs_status_ptr_t ucp_eager_send_now(ucp_ep_t *ep, uint8_t id, uint64_t header, const void *payload,
                                    size_t length, const ucp_request_param_t *param)
{
    ucs_status_t status = ucp_ep_open(ep);

    if (status == UCS_OK) {
        ucp_conn_t *conn = ep->conn;
        if ((!conn->order.may_be_overtaken ||
             ucp_fence_allows(conn, NULL, ep->worker->fence_epoch, true)) &&
            ucp_conn_try_send(conn, id, &header, sizeof(header), payload, length)) {
            ucp_conn_note_sent(conn);
        } else {
            status = UCS_ERR_NO_RESOURCE;
        }
    }
    ucp_worker_rouse(ep->worker);
    return ucp_param_result(param, status);
}

void ucp_sink_open_request(ucp_conn_t *conn, ucp_request_t *request, size_t length)
{
    *conn->sink = (ucp_sink_t){.conn = conn, .left = length, .request = request};
    ucp_request_bind(request, conn);
    ucp_request_wait(request, UCP_STATE_FILLING);
}

void ucp_sink_open_desc(ucp_conn_t *conn, ucp_desc_t *desc, size_t length,
                        void (*on_whole)(ucp_conn_t *, ucp_desc_t *))
{
    *conn->sink = (ucp_sink_t){.conn = conn, .left = length, .desc = desc, .on_whole = on_whole};
    if (desc != NULL) {
        conn->sink->dest = desc->data;
        desc->flags |= UCP_DESC_PARTIAL;
    }
}

static void ucp_sink_close(ucp_conn_t *conn, ucs_status_t status)
{
    ucp_sink_t sink = *conn->sink;

    free(conn->sink);
    conn->sink = NULL;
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
    ucp_sink_t *sink = conn->sink;

    if (sink == NULL || length > sink->left || sink->placing.count > 0) {
        ucp_conn_reject_message(conn, "fragment");
        return;
    }
    if (sink->desc != NULL) {
        ucs_copy(sink->dest, data, length);
        sink->dest += length;
    } else if (sink->request != NULL && sink->request->result == UCS_OK) {
        ucp_request_unpack(sink->request, data, length);
    }
    sink->left -= length;
    if (sink->left == 0) {
        ucp_sink_close(conn, UCS_OK);
    }
}

/* False without memory, and the connection ends. */
static bool ucp_sink_open(ucp_conn_t *conn, const void *header, size_t length,
                          ucp_sink_opener_t open)
{
    if ((conn->sink = malloc(sizeof(*conn->sink))) == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        return false;
    }
    open(conn, header, length);
    conn->sink->has_seen_first = true;
    return true;
}

void ucp_sink_handle_first(ucp_conn_t *conn, const void *data, size_t length, size_t header_length,
                           ucp_sink_opener_t open)
{
    if (length < header_length || (conn->sink != NULL && !conn->sink->has_seen_first)) {
        ucp_conn_reject_message(conn, "first fragment");
    } else if (conn->sink != NULL || ucp_sink_open(conn, data, length - header_length, open)) {
        conn->sink->has_seen_first = false;
        ucp_sink_feed(conn, (const char *)data + header_length, length - header_length);
    }
}

static void ucp_sink_handle_more(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_sink_feed(lane->owner, data, length);
}

static void ucp_sink_on_placed(uct_completion_t *comp)
{
    ucp_conn_t *conn = ucs_container_of(comp, ucp_sink_t, placing)->conn;

    if (comp->status != UCS_OK) {
        ucp_conn_abort(conn, UCS_ERR_CONNECTION_RESET);
    } else if (conn->sink->left == 0) {
        ucp_sink_close(conn, UCS_OK);
    }
}

void *ucp_sink_place(uct_lane_t *lane, const void *header, size_t length, ucp_sink_opener_t open)
{
    ucp_conn_t *conn = lane->owner;
    char *dest       = NULL;

    if (open != NULL && (conn->sink != NULL || !ucp_sink_open(conn, header, length, open))) {
        return NULL;
    }
    ucp_sink_t *sink = conn->sink;
    if (sink == NULL || length > sink->left || sink->placing.count > 0) {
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
    sink->placing        = (uct_completion_t){ucp_sink_on_placed, 1, UCS_OK};
    lane->landing        = &sink->placing;
    sink->has_seen_first = false;
    return dest;
}

static void *ucp_sink_place_more(uct_lane_t *lane, const void *header, size_t length)
{
    return ucp_sink_place(lane, NULL, length, NULL);
}

/* Teardown has ended the sink's request. */
static void ucp_sink_fail(ucp_conn_t *conn)
{
    if (conn->sink != NULL) {
        ucp_sink_close(conn, conn->status);
    }
}

const ucp_feature_t ucp_eager_feature = {
    .messages =
        (const ucp_message_kind_t[]){
            {UCP_MSG_MORE, ucp_sink_handle_more, .place = ucp_sink_place_more},
            {0},
        },
    .on = {[UCP_EVENT_DEAD] = ucp_sink_fail},
};
