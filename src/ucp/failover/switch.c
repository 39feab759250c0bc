/* Finding a connection another main lane, and going back to a better one. */
#include "failover.h"

#include <ucp/base/report.h>

#include <stdlib.h>

#define UCP_SWITCH_PAUSE        (100 * UCS_MSEC) /* between two rounds over the routes */
#define UCP_SWITCH_RETURN_TIME  UCS_SEC          /* between two looks for a better route */
#define UCP_SWITCH_WARN_AFTER   (10 * UCS_SEC)
#define UCP_SWITCH_WATCHED_TIME (20 * UCS_SEC)
#define UCP_SWITCH_UNANSWERED   8
#define UCP_SWITCH_MAX_PAUSES   60

static bool ucp_epoch_is_later(uint16_t epoch, uint16_t other)
{
    return (int16_t)(epoch - other) > 0;
}

/* It keeps the two ends' epochs apart, and their lanes from merging. */
static bool ucp_failover_side(const ucp_conn_t *conn)
{
    return conn->worker->uct.id > conn->ep->peer_id;
}

/* Never 0, which is the first lanes'. */
static uint16_t ucp_failover_next_epoch(const ucp_failover_t *failover)
{
    uint16_t epoch = (uint16_t)((failover->epoch | 1) + 1 + ucp_failover_side(failover->conn));

    return epoch == 0 ? 2 : epoch;
}

static bool ucp_lane_is_on_route(const uct_lane_t *lane, const ucp_route_t *route)
{
    return lane->iface == route->iface && lane->key.iface_index == route->peer.iface_index;
}

void ucp_failover_retire(ucp_failover_t *failover, uct_lane_t *lane)
{
    if (lane == failover->in.lane) {
        ucp_inbox_leave_lane(&failover->in);
    }
    if (lane == failover->candidate) {
        failover->candidate = NULL;
    }
    ucp_conn_retire_lane(failover->conn, lane);
}

static void ucp_failover_drop_candidate(ucp_failover_t *failover)
{
    if (failover->candidate != NULL) {
        ucp_failover_retire(failover, failover->candidate);
    }
}

/* From before failover began. Nobody can tell whether they outlast their lane. */
static bool ucp_conn_has_injected_puts(const ucp_conn_t *conn)
{
    return conn->order.puts.done != conn->order.puts.begun;
}

static void ucp_failover_tell_rails(const ucp_failover_t *failover)
{
    ucp_conn_t *conn = failover->conn;

    conn->rails.awaits_answer = failover->in.lane != conn->lane;
    conn->rails.keeps_old_lane =
        failover->epoch != 0 && failover->in.lane != NULL && failover->in.lane != conn->lane;
    ucp_conn_need_attention(conn);
}

/* The peer may still be sending on the old lane, until it has read our RESUME. */
static void ucp_failover_switch(ucp_failover_t *failover, uct_lane_t *lane, uint16_t epoch)
{
    ucp_conn_t *conn = failover->conn;
    uct_lane_t *old  = conn->lane;

    if (old != lane && ucp_conn_has_injected_puts(conn)) {
        ucp_conn_abort(conn, UCS_ERR_CONNECTION_RESET);
        return;
    }
    if (!ucp_failover_is_up(failover) && failover->cause != UCS_ERR_CONNECTION_RESET &&
        old->iface != lane->iface) {
        ucp_link_report_lost(conn, old, lane);
    }
    ucp_link_report_working(conn, lane);
    ucp_report_resource(uct_lane_resource(lane));
    if (failover->candidate != lane) {
        ucp_failover_drop_candidate(failover);
    }
    failover->candidate = NULL;
    failover->epoch     = epoch;
    failover->lost_at   = 0;
    failover->rank      = 0;
    ucp_lane_limit_patience(lane);
    ucp_outbox_rewind(&failover->out);
    ucp_conn_use_lane(conn, lane);
    if (old != lane) {
        failover->out.gap_lane = NULL;
    }
    if (old != lane && old != failover->in.lane && old != &failover->stand_in) {
        ucp_failover_retire(failover, old);
    }
    ucp_rails_renew(conn, (uint32_t)epoch << 16);
    ucp_failover_tell_rails(failover);

    /* What the old lane has confirmed, the peer may now leave unread. */
    conn->order.sends.asked = conn->order.sends.done;
    ucp_conn_note_sent(conn);
    conn->is_observed = true;
    ucp_conn_set_alarm(conn, ucs_time_now() + UCP_SWITCH_RETURN_TIME);
}

void ucp_failover_progress(ucp_conn_t *conn)
{
    ucp_failover_t *failover = conn->failover;
    uct_lane_t *lane         = failover->candidate;
    uint16_t epoch           = ucp_failover_next_epoch(failover);

    if (conn->lane == NULL) {
        return;
    }
    if (lane != NULL && ucp_outbox_send_resume(failover, lane, epoch) == UCS_OK) {
        ucp_failover_switch(failover, lane, epoch);
        failover->out.is_resumed = conn->status == UCS_OK;
    }
    ucp_inbox_acknowledge(failover);
    ucp_outbox_push(failover);
    /* Its lanes wait for that acknowledgement, and our caller should not wait for its progress. */
    if ((conn->peer_flags & UCP_NOTICE_LEAVING) &&
        (conn->ep->channel & UCP_CHANNEL_CLIENT_SERVER) && !(conn->ep->flags & UCP_EP_CLOSED)) {
        ucp_conn_fail(conn, UCS_ERR_CONNECTION_RESET);
    }
}

static void ucp_failover_give_up(ucp_failover_t *failover, ucs_status_t status)
{
    ucp_conn_t *conn = failover->conn;

    if (status != UCS_ERR_CONNECTION_RESET) {
        ucs_log(ucp_conn_is_watched(conn) ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
                "lost a peer over %s/%s, and no other link reaches it: %s",
                uct_lane_resource(conn->lane)->transport, uct_lane_resource(conn->lane)->device,
                uct_lane_trouble(conn->lane, "it went silent"));
    }
    ucp_failover_drop_candidate(failover);
    (failover->in.lane != NULL ? ucp_conn_fail : ucp_conn_abort)(conn, status);
}

static void ucp_failover_end_round(ucp_failover_t *failover)
{
    ucp_conn_t *conn  = failover->conn;
    ucs_time_t now    = ucs_time_now();
    ucs_time_t outage = ucp_worker_outage(conn->worker);
    ucs_time_t limit  = outage == 0                 ? UCP_SWITCH_WATCHED_TIME
                        : ucp_conn_is_watched(conn) ? ucs_min(outage, UCP_SWITCH_WATCHED_TIME)
                                                    : outage;

    failover->rank = 0;
    if (failover->was_refused) {
        ucp_failover_give_up(failover, UCS_ERR_CONNECTION_RESET);
        return;
    }
    if (failover->round_began - failover->lost_at >= limit) {
        ucp_failover_give_up(failover, failover->cause);
        return;
    }
    if (now - failover->lost_at >= UCP_SWITCH_WARN_AFTER && !ucp_conn_is_watched(conn)) {
        ucs_warn_once("no link reaches a peer that was on %s/%s: waiting for one, up to "
                      "UCX_LANEWAY_TCP_OUTAGE",
                      uct_lane_resource(conn->lane)->transport,
                      uct_lane_resource(conn->lane)->device);
    }
    ucp_conn_set_alarm(conn, now + UCP_SWITCH_PAUSE);
}

/* A device that has just gone silent is not worth the wait, on any transport. */
static bool ucp_failover_should_skip(const ucp_failover_t *failover, const ucp_route_t *route)
{
    const uct_lane_t *lost = failover->conn->lane;

    return !route->iface->transport->is_network || route->path != 0 ||
           (!ucp_failover_is_up(failover) && failover->round_began == failover->lost_at &&
            failover->cause != UCS_ERR_CONNECTION_RESET &&
            strcmp(route->iface->domain->resources->device, uct_lane_resource(lost)->device) == 0);
}

/* Tries the next route: any, if the main lane is lost, and else one that is better. */
static void ucp_failover_try_next(ucp_failover_t *failover)
{
    ucp_conn_t *conn  = failover->conn;
    ucp_route_t route = {.rank = failover->rank};
    bool is_up        = ucp_failover_is_up(failover);
    bool has_better   = failover->rank != 0;

    while (conn->ep->address != NULL && ucp_route_next(conn->worker, conn->ep->address, &route) &&
           !(is_up && ucp_lane_is_on_route(conn->lane, &route))) {
        /* The two ends may rank routes differently, so only one of them goes back. */
        if (ucp_failover_should_skip(failover, &route) || (is_up && !ucp_failover_side(conn))) {
            continue;
        }
        has_better          = true;
        failover->rank      = route.rank;
        failover->candidate = ucp_conn_open_lane(
            conn, &route,
            ucp_conn_channel(conn, UCP_CHANNEL_SUCCESSOR >> UCP_CHANNEL_RAIL_SHIFT) |
                (uint64_t)ucp_failover_side(conn) << UCP_CHANNEL_ERA_SHIFT);
        if (failover->candidate != NULL) {
            ucp_lane_limit_patience(failover->candidate);
            ucp_conn_need_attention(conn);
            return;
        }
    }
    if (!is_up) {
        ucp_failover_end_round(failover);
    } else if (has_better) {
        /* A route that has never served may be one that cannot. */
        failover->looks += failover->epoch == 0 && failover->looks < UCP_SWITCH_MAX_PAUSES;
        failover->rank = 0;
        ucp_conn_set_alarm(conn, ucs_time_now() + UCP_SWITCH_RETURN_TIME *
                                                      (failover->epoch == 0 ? failover->looks : 1));
    }
}

void ucp_failover_on_alarm(ucp_conn_t *conn)
{
    ucp_failover_t *failover = conn->failover;

    if (failover != NULL && conn->lane != NULL && failover->candidate == NULL &&
        (!ucp_failover_is_up(failover) ||
         (conn->lane->key.path != UCP_PATH_FORWARDED && !(conn->ep->flags & UCP_EP_CLOSED)))) {
        failover->round_began = ucs_time_now();
        ucp_failover_try_next(failover);
    }
}

static void ucp_failover_lose_main(ucp_failover_t *failover, ucs_status_t status)
{
    ucp_conn_t *conn = failover->conn;
    bool was_closed  = status != UCS_ERR_ENDPOINT_TIMEOUT && status != UCS_ERR_UNREACHABLE;

    failover->unanswered =
        failover->in.epoch != failover->epoch ? failover->unanswered + was_closed : 0;
    free(failover->stand_in.trouble);
    failover->stand_in     = *conn->lane;
    conn->lane->trouble    = NULL;
    failover->out.gap_lane = NULL;
    ucp_failover_retire(failover, conn->lane);
    conn->lane = &failover->stand_in;
    ucp_outbox_rewind(&failover->out);
    failover->cause   = status == UCS_ERR_UNREACHABLE ? UCS_ERR_ENDPOINT_TIMEOUT : status;
    failover->lost_at = failover->round_began = ucs_time_now();
    failover->was_refused                     = false;
    failover->rank                            = 0;
    if ((conn->peer_flags & UCP_NOTICE_LEAVING) || ucp_conn_has_injected_puts(conn) ||
        failover->unanswered >= UCP_SWITCH_UNANSWERED) {
        ucp_failover_give_up(failover, UCS_ERR_CONNECTION_RESET);
    } else if (failover->candidate == NULL) {
        ucp_failover_try_next(failover);
    }
}

void ucp_failover_on_failed(uct_lane_t *lane, ucs_status_t status)
{
    ucp_conn_t *conn         = lane->owner;
    ucp_failover_t *failover = conn->failover;

    if (failover == NULL || conn->status != UCS_OK || ucp_lane_is_rail(lane)) {
        ucp_lane_on_failed(lane, status);
    } else if (lane == conn->lane && status == UCS_ERR_UNREACHABLE && failover->epoch == 0 &&
               !failover->out.is_resumed && conn->state == UCP_CONN_CONNECTING &&
               conn->ep->address != NULL) {
        /* The connection is still choosing its first lane, and must not take ours for one. */
        ucp_failover_drop_candidate(failover);
        failover->rank = 0;
        ucp_lane_on_failed(lane, status);
    } else if (lane == conn->lane) {
        ucp_failover_lose_main(failover, status);
    } else if (lane == failover->candidate) {
        /* Only a route that has led to the peer before can be trusted to say that it is gone. */
        bool is_gone = lane->is_refused && lane->iface == conn->lane->iface &&
                       lane->key.iface_index == conn->lane->key.iface_index;
        failover->was_refused |= lane->is_refused;
        failover->unanswered += status == UCS_ERR_CONNECTION_RESET && !ucp_failover_is_up(failover);
        ucp_failover_retire(failover, lane);
        if ((is_gone || failover->unanswered >= UCP_SWITCH_UNANSWERED) &&
            !ucp_failover_is_up(failover)) {
            ucp_failover_give_up(failover, UCS_ERR_CONNECTION_RESET);
        } else {
            ucp_failover_try_next(failover);
        }
    } else {
        ucp_failover_retire(failover, lane);
        ucp_failover_tell_rails(failover);
    }
}

void ucp_failover_on_writable(uct_lane_t *lane)
{
    ucp_conn_t *conn = lane->owner;

    if (conn->failover != NULL && conn->status == UCS_OK) {
        ucp_failover_progress(conn);
    }
    ucp_lane_on_writable(lane);
}

/* Whether the RESUME can be followed. If not, the lane or the connection is ended. */
static bool ucp_failover_admit(uct_lane_t *lane, const ucp_wire_resume_t *resume)
{
    ucp_conn_t *conn = lane->owner;

    if (conn->status != UCS_OK) {
        ucp_conn_abort(conn, conn->status); /* the peer is there, and has not heard of our end */
        return false;
    }
    if (conn->failover == NULL &&
        !ucp_failover_start(conn, conn->ep->flags & (UCP_EP_OWNED | UCP_EP_CLOSED))) {
        return false;
    }
    ucp_inbox_t *in = &conn->failover->in;
    if (in->peer_token == 0 && (resume->has_gap || resume->first != 0 ||
                                (conn->peer_serial != 0 && conn->peer_serial != resume->serial) ||
                                ucp_failover_has_met(conn, resume->token))) {
        ucp_conn_abort(conn, UCS_ERR_CONNECTION_RESET);
        return false;
    }
    /* A main lane is read for as long as it stays the main one. */
    uint16_t least =
        in->lane == conn->lane && lane != conn->lane ? conn->failover->epoch : in->epoch;
    if (in->peer_token != 0 &&
        (in->peer_token != resume->token || !ucp_epoch_is_later(resume->epoch, least))) {
        ucp_failover_on_failed(lane, UCS_ERR_CONNECTION_RESET);
        return false;
    }
    if (resume->first > in->received || resume->token == 0) {
        ucp_conn_reject_message(conn, "resumption");
        return false;
    }
    return true;
}

void ucp_failover_handle_resume(uct_lane_t *lane, const ucp_wire_resume_t *resume)
{
    ucp_conn_t *conn = lane->owner;

    if (!ucp_failover_admit(lane, resume)) {
        return;
    }
    ucp_failover_t *failover = conn->failover;
    ucp_inbox_t *in          = &failover->in;
    uct_lane_t *old          = in->lane;
    if (old != NULL) {
        ucp_inbox_leave_lane(in);
    }
    if (in->peer_token == 0 && ucs_list_is_empty(&conn->alarm_link)) {
        /* The best link may have been out when the connection began. */
        ucp_conn_set_alarm(conn, ucs_time_now() + UCP_SWITCH_RETURN_TIME);
    }
    in->lane          = lane;
    in->epoch         = resume->epoch;
    in->peer_token    = resume->token;
    in->duplicates    = in->received - resume->first;
    in->unacked_cost  = in->received > 0 ? UCP_FAILOVER_ACK_COST : 0;
    conn->peer_serial = resume->serial;
    ucp_lane_limit_patience(lane);
    if (ucp_epoch_is_later(resume->epoch, failover->epoch)) {
        ucp_failover_switch(failover, lane, resume->epoch);
    }
    if (old != NULL && old != lane && old != conn->lane) {
        ucp_failover_retire(failover, old);
    }
    ucp_failover_tell_rails(failover);
}
