#include "rndv.h"

#include "eager.h"
#include "zcopy.h"

#include <ucp/gpu/direct.h>

#define UCP_DATA_STRIPE (256 * UCS_KIB)

static const ucp_core_config_t *ucp_rndv_config(const ucp_request_t *request)
{
    return &request->worker->context->config;
}

/* `has_keys`: the peer's buffer can be reached, as far as this end knows. */
static ucp_protocol_t ucp_rndv_protocol(const ucp_request_t *request, bool has_keys)
{
    return ucp_protocol_choose(&request->conn->path, UCP_OPERATION_RENDEZVOUS, request->data.length,
                               ucp_data_layout(&request->data),
                               has_keys ? UCP_LAYOUT_FLAT : UCP_LAYOUT_PACKED);
}

static ucs_status_t ucp_rndv_begin_offer(ucp_request_t *request, ucp_wire_offer_t *offer)
{
    ucs_status_t status = ucp_request_name(request);

    offer->id       = request->id;
    offer->length   = request->data.length;
    offer->era      = request->conn->rails.era;
    offer->flags    = request->offer_flags;
    offer->num_keys = 0;
    return status;
}

static void ucp_rndv_take_offer(ucp_request_t *request, const ucp_wire_offer_t *offer)
{
    request->peer_id  = offer->id;
    request->era      = offer->era;
    request->num_keys = offer->num_keys;
    request->offer_flags =
        offer->flags &
        (UCP_OFFER_CONFIRM | (ucp_data_is_flat(&request->data) ? UCP_OFFER_STRIPED : 0));
    memcpy(request->keys, offer->keys, offer->num_keys * sizeof(ucp_wire_key_t));
}

static ucs_status_t ucp_rndv_advance_zcopy(ucp_request_t *request, bool is_put,
                                           ucp_request_func_t then)
{
    ucp_zcopy_t zcopy = {request->keys, request->num_keys, ucp_rndv_config(request)->max_rndv_rails,
                         is_put, NULL};
    ucs_status_t status = ucp_zcopy_advance(request, &zcopy);

    if (status == UCS_OK) {
        ucp_request_drain(request, request->state, then);
    }
    return status;
}

/* A truncated message has still been sent. */
static ucs_status_t ucp_rndv_advance_done(ucp_request_t *request)
{
    return ucp_request_send_done(request, UCS_OK);
}

/* An RTR, a DONE and DATA each start with the id of the request that they are for. */
static ucp_request_t *ucp_rndv_addressee(const ucp_conn_t *conn, const void *data, size_t length)
{
    return length < sizeof(uint64_t) ? NULL : ucp_conn_find_request(conn, ucp_wire_word(data));
}

/* A retired id is no fault: the message was on its way when an earlier connection ended. */
static UCS_COLD void ucp_rndv_refuse(ucp_conn_t *conn, const void *data, size_t length,
                                     const char *what)
{
    if (length < sizeof(uint64_t) || ucp_rndv_addressee(conn, data, length) != NULL) {
        ucp_conn_reject_message(conn, what);
    }
}

/* The sender. */

ucs_status_t ucp_rndv_offer(ucp_request_t *request, ucp_wire_offer_t *offer)
{
    ucp_conn_t *conn = request->conn;

    if (!conn->rails.are_open) {
        ucp_rails_open(conn);
    }
    if (request->data.kind == UCP_DATA_GENERIC) {
        request->offer_flags = UCP_OFFER_PACKED;
    } else if (conn->num_lanes > 1 && request->data.length > UCP_DATA_STRIPE &&
               ucp_data_is_flat(&request->data) && ucp_rndv_config(request)->max_rndv_rails > 1) {
        request->offer_flags = UCP_OFFER_STRIPED;
    }
    ucs_status_t status = ucp_rndv_begin_offer(request, offer);
    if (ucp_rndv_protocol(request, true) != UCP_PROTOCOL_RNDV_MESSAGES) {
        ucp_zcopy_lend(request, offer, UCT_ACCESS_READ);
    } else if (request->data.kind == UCP_DATA_DEVICE) {
        ucp_gpu_lend(request, offer);
    }
    return status;
}

void ucp_rndv_offered(ucp_request_t *request)
{
    request->conn->counts[UCP_COUNT_RNDV]++;
    request->flags |= UCP_REQUEST_EXPOSED | UCP_REQUEST_UNACKED;
    ucp_request_wait(request, UCP_STATE_RTS_SENT);
    ucp_conn_note_sent(request->conn);
    ucp_request_unissue(request); /* a flush must not wait for the peer to post a receive */
}

/* Offers the next piece to each lane in turn, so that a faster one takes more. */
static ucs_status_t ucp_rndv_send_stripe(ucp_request_t *request, const ucp_wire_data_t *header)
{
    ucp_conn_t *conn    = request->conn;
    ucs_status_t status = UCS_ERR_NO_RESOURCE;

    for (unsigned i = 0; i < conn->num_places && status == UCS_ERR_NO_RESOURCE; i++) {
        uct_lane_t *lane = ucp_conn_live_lane(conn, request->next_lane++ % conn->num_places);
        if (lane == NULL || (lane != conn->lane && !ucp_lane_is_rail(lane))) {
            continue;
        }
        status = ucp_request_send_piece(request, lane, UCP_MSG_DATA, header, sizeof(*header),
                                        UCP_DATA_STRIPE);
        if (status == UCS_OK) {
            ucp_link_report_working(conn, lane);
        } else if (status != UCS_ERR_NO_RESOURCE && lane != conn->lane) {
            ucp_rails_on_failed(conn, lane, status);
            status = UCS_ERR_NO_RESOURCE;
        }
    }
    return status;
}

ucs_status_t ucp_rndv_advance_data(ucp_request_t *request)
{
    bool is_striped = request->offer_flags & UCP_OFFER_STRIPED;

    while (ucp_data_left(&request->data) > 0) {
        ucp_wire_data_t header = {request->peer_id, request->data.offset};
        ucs_status_t status =
            is_striped ? ucp_rndv_send_stripe(request, &header)
                       : ucp_request_send_piece(request, request->conn->lane, UCP_MSG_DATA, &header,
                                                sizeof(header), SIZE_MAX);
        if (status != UCS_OK) {
            return status;
        }
    }
    if (is_striped) {
        request->flags |= UCP_REQUEST_UNACKED;
        ucp_request_wait(request, UCP_STATE_WAIT_ATS);
    } else {
        if (request->flags & UCP_REQUEST_EXPOSED) {
            ucp_conn_note_sent(request->conn);
        }
        ucp_request_drain(request, UCP_STATE_LEAVING, ucp_request_finish);
    }
    return UCS_OK;
}

static void ucp_rndv_on_put(ucp_request_t *request)
{
    if (ucp_zcopy_was_refused(request)) {
        ucp_request_continue(request, UCP_STATE_SENDING_DATA, ucp_rndv_advance_data);
    } else {
        ucp_request_continue(request, UCP_STATE_PUTTING, ucp_rndv_advance_done);
    }
}

static ucs_status_t ucp_rndv_advance_put(ucp_request_t *request)
{
    return ucp_rndv_advance_zcopy(request, true, ucp_rndv_on_put);
}

/* Either end starts a striped transfer again on the main lane, once its posts have drained. */
static void ucp_rndv_rewind(ucp_request_t *request)
{
    request->flags &= ~UCP_REQUEST_REPEATABLE;
    request->comp.status = UCS_OK;
    request->data.offset = 0;
    request->offer_flags = 0;
}

static void ucp_rndv_send_again(ucp_request_t *request)
{
    ucp_rndv_rewind(request);
    ucp_request_continue(request, UCP_STATE_SENDING_DATA, ucp_rndv_advance_data);
}

static void ucp_rndv_handle_rtr(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_offer_t *offer = (const void *)((const char *)data + sizeof(uint64_t));
    ucp_conn_t *conn              = lane->owner;
    ucp_request_t *request        = ucp_rndv_addressee(conn, data, length);
    bool is_again =
        request != NULL && (request->offer_flags & UCP_OFFER_STRIPED) &&
        (request->state == UCP_STATE_SENDING_DATA || request->state == UCP_STATE_WAIT_ATS);

    if (request == NULL || !ucp_wire_offer_is_valid(offer, length - sizeof(uint64_t)) ||
        (request->state != UCP_STATE_RTS_SENT && !is_again) ||
        offer->length != request->data.length) {
        ucp_rndv_refuse(conn, data, length, "RTR");
        return;
    }
    request->flags &= ~UCP_REQUEST_UNACKED;
    request->send_flags = UCP_SEND_MAY_WAIT;
    if (is_again) {
        request->peer_id = offer->id;
        ucp_request_drain(request, UCP_STATE_LEAVING, ucp_rndv_send_again);
        return;
    }
    ucp_rndv_take_offer(request, offer);
    if (offer->flags & UCP_OFFER_TAKEN) {
        ucp_conn_note_sent(conn);
        ucp_request_continue(request, UCP_STATE_PUTTING, ucp_rndv_advance_done);
        return;
    }
    if (ucp_rndv_protocol(request, request->num_keys > 0) != UCP_PROTOCOL_RNDV_MESSAGES) {
        ucp_request_continue(request, UCP_STATE_PUTTING, ucp_rndv_advance_put);
        return;
    }
    if (request->offer_flags & UCP_OFFER_STRIPED) {
        request->flags |= UCP_REQUEST_REPEATABLE;
        request->era = conn->rails.era;
    }
    ucp_request_continue(request, UCP_STATE_SENDING_DATA, ucp_rndv_advance_data);
}

static void ucp_rndv_handle_done(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_done_t *done = data;
    ucp_conn_t *conn            = lane->owner;
    ucp_request_t *request = length == sizeof(*done) ? ucp_conn_find_request(conn, done->id) : NULL;

    if (request == NULL || !(request->flags & UCP_REQUEST_UNACKED) || done->status > UCS_OK ||
        done->status <= UCS_ERR_LAST ||
        (request->state == UCP_STATE_WAIT_REPLY && done->status == UCS_OK)) {
        ucp_rndv_refuse(conn, data, length, "acknowledgement");
        return;
    }
    request->flags &= ~UCP_REQUEST_UNACKED;
    request->result = done->status;
    /* A synchronous send may be matched while its fragments are still leaving. */
    if (request->state != UCP_STATE_QUEUED) {
        ucp_request_drain(request, UCP_STATE_LEAVING, ucp_request_finish);
    }
}

/* The receiver. */

static void ucp_rndv_acknowledge(ucp_request_t *request)
{
    ucp_request_continue(request, UCP_STATE_ACKING, ucp_rndv_advance_done);
}

static ucs_status_t ucp_rndv_advance_rtr(ucp_request_t *request)
{
    ucp_wire_offer_t offer;
    ucs_status_t status = ucp_rndv_begin_offer(request, &offer);

    if (status != UCS_OK) {
        return status;
    }
    if (ucp_rndv_protocol(request, request->num_keys > 0) == UCP_PROTOCOL_RNDV_WRITE) {
        ucp_zcopy_lend(request, &offer, UCT_ACCESS_WRITE);
        offer.flags = request->offer_flags = 0;
    }
    status = ucp_conn_send(request->conn, UCP_MSG_RTR, &request->peer_id, sizeof(uint64_t), &offer,
                           ucp_wire_offer_size(&offer));
    if (status == UCS_OK) {
        request->flags |=
            UCP_REQUEST_EXPOSED |
            (offer.num_keys > 0 || (offer.flags & UCP_OFFER_TAKEN) ? UCP_REQUEST_UNACKED : 0) |
            (offer.flags & UCP_OFFER_STRIPED ? UCP_REQUEST_REPEATABLE : 0);
        request->era = request->conn->rails.repeated_era;
        ucp_request_wait(request, UCP_STATE_RTR_SENT);
    }
    return status;
}

static void ucp_rndv_on_got(ucp_request_t *request)
{
    if (ucp_zcopy_was_refused(request)) {
        ucp_request_continue(request, UCP_STATE_RTR_QUEUED, ucp_rndv_advance_rtr);
    } else if (ucs_unlikely(request->offer_flags & UCP_OFFER_CONFIRM)) {
        request->offer_flags = UCP_OFFER_TAKEN;
        request->num_keys    = 0;
        ucp_request_continue(request, UCP_STATE_RTR_QUEUED, ucp_rndv_advance_rtr);
    } else {
        ucp_rndv_acknowledge(request);
    }
}

static ucs_status_t ucp_rndv_advance_get(ucp_request_t *request)
{
    return ucp_rndv_advance_zcopy(request, false, ucp_rndv_on_got);
}

void ucp_rndv_receive(ucp_request_t *request, ucp_conn_t *conn, const ucp_wire_offer_t *offer)
{
    if (conn == NULL || conn->status != UCS_OK) {
        ucp_request_complete(request, conn == NULL ? UCS_ERR_CONNECTION_RESET : conn->status);
        return;
    }
    if (!(offer->flags & UCP_OFFER_PACKED) && request->data.length > 0) {
        ucp_data_stage(&request->data);
    }
    ucp_request_bind(request, conn);
    ucp_rndv_take_offer(request, offer);
    if (conn->rails.awaits_answer) {
        request->num_keys = 0; /* the lane may reach a later connection, which guards no buffer */
    }
    if (request->data.length == 0) {
        ucp_rndv_acknowledge(request);
    } else if ((offer->flags & UCP_OFFER_EXPORTED) && ucp_gpu_reach_offer(request, offer)) {
        ucp_gpu_copy(request, false);
        ucp_request_drain(request, UCP_STATE_GETTING, ucp_rndv_on_got);
    } else if (ucp_rndv_protocol(request, request->num_keys > 0) == UCP_PROTOCOL_RNDV_READ ||
               (request->data.kind == UCP_DATA_DEVICE && request->num_keys > 0 &&
                conn->path.rendezvous != UCP_PROTOCOL_RNDV_MESSAGES)) {
        ucp_request_continue(request, UCP_STATE_GETTING, ucp_rndv_advance_get);
    } else {
        ucp_request_continue(request, UCP_STATE_RTR_QUEUED, ucp_rndv_advance_rtr);
    }
}

/* The request that is waiting for just these bytes, or NULL. */
static ucp_request_t *ucp_rndv_find_taker(const ucp_conn_t *conn, const ucp_wire_data_t *header,
                                          size_t length)
{
    ucp_request_t *request = ucp_conn_find_request(conn, header->id);

    if (request == NULL || length > ucp_data_left(&request->data) ||
        (request->state != UCP_STATE_RTR_SENT && request->state != UCP_STATE_WAIT_REPLY)) {
        return NULL;
    }
    return (request->offer_flags & UCP_OFFER_STRIPED
                ? ucs_range_contains(0, request->data.length, header->offset, length)
                : header->offset == request->data.offset)
               ? request
               : NULL;
}

static void ucp_rndv_end_if_full(ucp_request_t *request)
{
    if (ucp_data_left(&request->data) > 0) {
        return;
    }
    request->flags &= ~UCP_REQUEST_UNACKED;
    if (ucs_unlikely(request->data.kind >= UCP_DATA_DEVICE)) {
        ucp_gpu_post(request);
    }
    if (request->offer_flags & UCP_OFFER_STRIPED) {
        ucp_request_drain(request, request->state, ucp_rndv_acknowledge);
    } else if (request->comp.count == 0 && request->comp.status == UCS_OK) {
        ucp_request_finish(request);
    } else {
        ucp_request_drain(request, request->state, ucp_request_finish);
    }
}

static void ucp_rndv_handle_data(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_data_t *header = data;
    ucp_request_t *request        = NULL;

    if (length >= sizeof(*header)) {
        request = ucp_rndv_find_taker(lane->owner, header, length - sizeof(*header));
    }
    if (request == NULL) {
        ucp_rndv_refuse(lane->owner, data, length, "piece of data");
        return;
    }
    length -= sizeof(*header);
    if (ucp_data_is_flat(&request->data)) {
        ucs_land(&request->worker->uct.landing, request->data.buffer + header->offset, header + 1,
                 length);
        request->data.offset += length;
    } else {
        ucp_data_unpack(&request->data, header + 1, length);
    }
    ucp_rndv_end_if_full(request);
}

static void *ucp_rndv_place(uct_lane_t *lane, const void *wire, size_t length)
{
    const ucp_wire_data_t *header = wire;
    ucp_request_t *request        = ucp_rndv_find_taker(lane->owner, header, length);

    if (request == NULL || !ucp_data_is_flat(&request->data)) {
        return NULL;
    }
    request->data.offset += length;
    lane->landing = ucp_request_post(request);
    ucp_rndv_end_if_full(request);
    return request->data.buffer + header->offset;
}

static bool ucp_rndv_awaits_stripes(const ucp_request_t *request)
{
    return request->state == UCP_STATE_RTR_SENT && (request->offer_flags & UCP_OFFER_STRIPED);
}

static void ucp_rndv_ask_again(ucp_request_t *request)
{
    ucp_rndv_rewind(request);
    request->num_keys = 0;
    ucp_request_continue(request, UCP_STATE_RTR_QUEUED, ucp_rndv_advance_rtr);
}

/* Stripes that are still on their way find no taker, once the request has another id. */
static void ucp_rndv_start_over(ucp_request_t *request)
{
    ucs_idtable_retire(&request->worker->request_ids, request->id);
    request->id = 0;
    ucp_request_drain(request, UCP_STATE_RTR_QUEUED, ucp_rndv_ask_again);
}

static void ucp_rndv_on_renewed(ucp_conn_t *conn)
{
    ucp_conn_revisit(conn, ucp_rndv_awaits_stripes, ucp_rndv_start_over);
}

const ucp_feature_t ucp_rndv_feature = {
    .messages =
        (const ucp_message_kind_t[]){
            {UCP_MSG_RTR, ucp_rndv_handle_rtr},
            {UCP_MSG_DONE, ucp_rndv_handle_done},
            {UCP_MSG_DATA, ucp_rndv_handle_data, .place = ucp_rndv_place, sizeof(ucp_wire_data_t)},
            {0},
        },
    .on = {[UCP_EVENT_RENEWED] = ucp_rndv_on_renewed},
};
