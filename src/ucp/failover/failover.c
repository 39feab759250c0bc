/* Turning failover on for a connection, and bringing each new lane to the right one. */
#include "failover.h"

#include <ucs/host/random.h>

#include <stdlib.h>

#define UCP_ENDED_STREAMS 1024

/* A peer that has never heard from us cannot know that we had its messages. If it comes back after
 * our end is gone, they must not be delivered again. */
typedef struct ucp_ended_streams {
    uint64_t tokens[UCP_ENDED_STREAMS];
    unsigned next;
} ucp_ended_streams_t;

bool ucp_failover_has_met(const ucp_conn_t *conn, uint64_t token)
{
    const ucp_ep_t *ep = NULL;

    while ((ep = ucp_ep_next(conn->worker, conn->ep->peer_id, conn->ep->channel, ep)) != NULL) {
        if (ep->conn->failover != NULL && ep->conn->failover->in.peer_token == token) {
            return true;
        }
    }
    for (unsigned i = 0; i < UCP_ENDED_STREAMS; i++) {
        if (conn->worker->ended_streams->tokens[i] == token) {
            return true;
        }
    }
    return false;
}

bool ucp_failover_start(ucp_conn_t *conn, bool was_held)
{
    ucp_worker_t *worker     = conn->worker;
    ucp_failover_t *failover = calloc(1, sizeof(*failover));

    if (worker->ended_streams == NULL) {
        worker->ended_streams = calloc(1, sizeof(*worker->ended_streams));
    }
    if (failover == NULL || worker->ended_streams == NULL) {
        free(failover);
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        return false;
    }
    failover->conn  = conn;
    failover->token = ucs_random() | 1;
    /* Any other has sent only notices, and the next says it all again. */
    failover->out.has_gap  = ucp_conn_can_send(conn) && (was_held || conn->peer_serial != 0);
    failover->out.gap_lane = conn->lane;
    ucs_list_init(&failover->out.kept);
    ucs_list_init(&failover->out.released);
    ucp_outbox_rewind(&failover->out);
    conn->failover            = failover;
    conn->carrier             = &ucp_outbox_carrier;
    conn->notice_due          = true;
    conn->rails.awaits_answer = true;
    ucp_conn_configure(conn);
    ucp_conn_need_attention(conn);

    ucs_status_t status = ucp_outbox_add_address(failover);
    if (status != UCS_OK) {
        ucp_conn_abort(conn, status);
    }
    return status == UCS_OK;
}

/* Shared memory has no link to lose. */
static void ucp_failover_consider(ucp_conn_t *conn)
{
    if (conn->failover == NULL && conn->status == UCS_OK && conn->lane != NULL &&
        (ucp_ep_wants_failover(conn->ep) ||
         (conn->lane->key.channel & (UCP_CHANNEL_FAILOVER | UCP_CHANNEL_SUCCESSOR))) &&
        conn->ep->peer_id != conn->worker->uct.id && conn->lane->iface->transport->is_network) {
        ucp_failover_start(conn, false);
    }
}

static void ucp_failover_free(ucp_conn_t *conn)
{
    ucp_failover_t *failover   = conn->failover;
    ucp_ended_streams_t *ended = conn->worker->ended_streams;

    if (failover == NULL) {
        return;
    }
    if (failover->in.peer_token != 0) {
        ended->tokens[ended->next++ % UCP_ENDED_STREAMS] = failover->in.peer_token;
    }
    ucp_outbox_cleanup(&failover->out);
    free(failover->stand_in.trouble);
    free(failover->in.parts);
    free(failover);
}

static void ucp_failover_handle(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_conn_t *conn         = lane->owner;
    ucp_failover_t *failover = conn->failover;
    uint8_t kind             = length > 0 ? *(const uint8_t *)data : UINT8_MAX;
    bool is_inbound          = failover != NULL && lane == failover->in.lane;

    if (kind == UCP_FAILOVER_RESUME && length == sizeof(ucp_wire_resume_t) &&
        !ucp_lane_is_rail(lane)) {
        ucp_failover_handle_resume(lane, data);
    } else if (kind == UCP_FAILOVER_ACK && length == sizeof(ucp_wire_ack_t) && is_inbound) {
        ucp_outbox_handle_ack(failover, ((const ucp_wire_ack_t *)data)->received);
    } else if (kind == UCP_FAILOVER_PART && length >= sizeof(ucp_wire_part_t) && is_inbound) {
        ucp_inbox_handle_part(failover, data, length - sizeof(ucp_wire_part_t));
    } else {
        ucp_conn_reject_message(conn, "failover message");
    }
}

void ucp_failover_on_accepted(uct_lane_t *lane)
{
    ucp_worker_t *worker = ucp_worker_of(lane->iface->worker);
    uint64_t rail        = lane->key.channel & UCP_CHANNEL_RAIL_MASK;
    ucp_conn_t *conn     = NULL;

    if (rail == UCP_CHANNEL_SUCCESSOR) {
        conn = ucp_conn_find(worker, &lane->key);
    } else if (rail == 0 && worker->ended_streams != NULL) {
        /* The peer's first lane may come after a later one. */
        const ucp_ep_t *ep =
            ucp_ep_find(worker, lane->key.worker_id, ucp_channel_base(lane->key.channel));
        if (ep != NULL && ep->conn->failover != NULL && ep->conn->status == UCS_OK &&
            !(ep->conn->notice_flags & UCP_NOTICE_CLOSED)) {
            conn = ep->conn;
        }
    }
    if (conn != NULL) {
        ucp_lane_limit_patience(lane);
        ucp_conn_accept_lane(conn, lane);
    } else if (rail != UCP_CHANNEL_SUCCESSOR) {
        ucp_lane_on_accepted(lane);
    } else if (!ucp_channel_names_us(worker, &lane->key)) {
        ucp_lane_accept_main(lane, ucp_conn_has_other_peer);
    } else {
        ucp_lane_discard(lane);
    }
}

static void ucp_failover_cleanup(ucp_worker_t *worker)
{
    free(worker->ended_streams);
}

const ucp_feature_t ucp_failover_feature = {
    .messages       = (const ucp_message_kind_t[]){{UCP_MSG_FAILOVER, ucp_failover_handle}, {0}},
    .worker_init    = ucp_inbox_add_handlers,
    .worker_cleanup = ucp_failover_cleanup,
    .on             = {[UCP_EVENT_OWNED]    = ucp_failover_consider,
                       [UCP_EVENT_ROUTED]   = ucp_failover_consider,
                       [UCP_EVENT_ALARM]    = ucp_failover_on_alarm,
                       [UCP_EVENT_ATTENDED] = ucp_failover_progress,
                       [UCP_EVENT_FREED]    = ucp_failover_free},
};
