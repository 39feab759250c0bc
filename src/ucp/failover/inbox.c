/* The receiving side: each counted message is delivered once, in order. */
#include "failover.h"

#include <stdlib.h>

/* Towards an acknowledgement, since its sender keeps more than its bytes. */
#define UCP_INBOX_MESSAGE_COST 256

/* A peer that has closed keeps its lanes until it has heard that all has arrived. */
static bool ucp_inbox_owes_ack(const ucp_failover_t *failover)
{
    return failover->in.unacked_cost >=
           (failover->conn->peer_flags & UCP_NOTICE_CLOSED ? 1 : UCP_FAILOVER_ACK_COST);
}

static void ucp_inbox_count(ucp_failover_t *failover, size_t length)
{
    ucp_inbox_t *in = &failover->in;

    /* The first is acknowledged at once: it shows that nothing before it was lost. */
    in->unacked_cost += length >= UCP_FAILOVER_LONG_MESSAGE || in->received == 0
                            ? UCP_FAILOVER_ACK_COST
                            : length + UCP_INBOX_MESSAGE_COST;
    in->received++;
    if (ucp_inbox_owes_ack(failover)) {
        ucp_conn_need_attention(failover->conn);
    }
}

void ucp_inbox_acknowledge(ucp_failover_t *failover)
{
    ucp_wire_ack_t ack = {UCP_FAILOVER_ACK, failover->in.received};

    if (ucp_inbox_owes_ack(failover) && failover->conn->status == UCS_OK &&
        failover->out.is_resumed &&
        ucp_outbox_send_plain(failover->conn->lane, &ack, sizeof(ack)) == UCS_OK) {
        failover->in.unacked_cost = 0;
    }
}

static void ucp_inbox_take_address(ucp_conn_t *conn, const void *data, size_t length)
{
    const ucp_seal_t *seal = data;
    const ucp_address_body_t *body;

    if (length < sizeof(*seal) || seal->length != length - sizeof(*seal) ||
        ucp_address_open(data, &body, &length) != UCS_OK || body->worker_id != conn->ep->peer_id) {
        ucp_conn_reject_message(conn, "address");
    } else if (conn->ep->address == NULL && ucp_ep_set_address(conn->ep, body, length) != UCS_OK) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
    }
}

static void ucp_inbox_on_placed(uct_completion_t *comp)
{
    ucp_failover_t *failover  = ucs_container_of(comp, ucp_failover_t, in.placing);
    uct_completion_t *landing = failover->in.landing;

    failover->in.landing = NULL;
    ucp_inbox_count(failover, failover->in.place_length);
    uct_completion_done(landing, UCS_OK);
}

static void ucp_inbox_deliver(uct_lane_t *lane, uint8_t id, const void *data, size_t length)
{
    ucp_conn_t *conn         = lane->owner;
    ucp_failover_t *failover = conn->failover;

    if (ucs_unlikely(failover == NULL || lane != failover->in.lane)) {
        ucp_conn_reject_message(conn, "counted message");
        return;
    }
    ucp_inbox_t *in = &failover->in;
    if (ucs_unlikely(in->duplicates > 0)) {
        in->duplicates--;
    } else if (ucs_unlikely(in->landing != NULL) && length < in->place_length) {
        ucp_conn_reject_message(conn, "repeated message");
    } else if (ucs_unlikely(in->landing != NULL)) {
        memcpy(in->place, (const char *)data + (length - in->place_length), in->place_length);
        ucp_inbox_on_placed(&in->placing);
    } else {
        ucp_inbox_count(failover, length);
        if (id == UCP_MSG_FAILOVER) {
            ucp_inbox_take_address(conn, data, length);
        } else {
            conn->worker->uct.handlers[id](lane, data, length);
        }
    }
}

void *ucp_failover_on_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                            size_t length)
{
    if (id < UCP_MSG_COUNTED) {
        return ucp_lane_on_place(lane, id, header, header_length, length);
    }
    ucp_failover_t *failover = ((ucp_conn_t *)lane->owner)->failover;
    if (failover == NULL || lane != failover->in.lane || failover->in.duplicates > 0 ||
        failover->in.landing != NULL) {
        return NULL;
    }
    ucp_inbox_t *in = &failover->in;
    in->place       = ucp_lane_on_place(lane, id - UCP_MSG_COUNTED, header, header_length, length);
    if (in->place != NULL) {
        in->place_length = length;
        in->landing      = lane->landing;
        in->placing      = (uct_completion_t){ucp_inbox_on_placed, 1, UCS_OK};
        lane->landing    = &in->placing;
    }
    return in->place;
}

void ucp_inbox_handle_part(ucp_failover_t *failover, const ucp_wire_part_t *part, size_t length)
{
    ucp_inbox_t *in  = &failover->in;
    ucp_conn_t *conn = failover->conn;
    size_t whole     = part->length;

    if (part->id >= UCP_MSG_COUNT || whole > UCP_FAILOVER_MAX_MESSAGE ||
        (in->parts != NULL && whole != in->parts_room) || length > whole - in->parts_length) {
        ucp_conn_reject_message(conn, "part of a message");
        return;
    }
    if (in->parts == NULL && (in->parts = malloc(ucs_max(whole, 1))) == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        return;
    }
    memcpy(in->parts + in->parts_length, part + 1, length);
    in->parts_room = whole;
    in->parts_length += length;
    if (in->parts_length == whole) {
        char *parts      = in->parts;
        in->parts        = NULL;
        in->parts_length = 0;
        ucp_inbox_deliver(in->lane, part->id, parts, whole);
        free(parts);
    }
}

void ucp_inbox_leave_lane(ucp_inbox_t *in)
{
    in->lane->landing = NULL;
    in->lane          = NULL;
    free(in->parts);
    in->parts        = NULL;
    in->parts_length = 0;
}

/* A handler is not told its id. */
#define UCP_INBOX_IDS(X) \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14)
#define UCP_INBOX_HANDLER(id) \
    static void ucp_inbox_handle_##id(uct_lane_t *lane, const void *data, size_t length) \
    { \
        ucp_inbox_deliver(lane, id, data, length); \
    }
#define UCP_INBOX_ADD_HANDLER(id) \
    worker->uct.handlers[UCP_MSG_COUNTED + (id)] = ucp_inbox_handle_##id;

UCP_INBOX_IDS(UCP_INBOX_HANDLER)

void ucp_inbox_add_handlers(ucp_worker_t *worker)
{
    UCP_INBOX_IDS(UCP_INBOX_ADD_HANDLER)
}
