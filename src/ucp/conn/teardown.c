/* The end of a connection, by force or by failure.
 *
 * A request whose buffer the peer or a lane may still touch, such as a rendezvous send whose RTS
 * went out, is parked on the canceled list, and completes only after every lane is destroyed. Any
 * other, such as one whose RTS is unsent, completes at once. */
#include "flush.h"

#include <stdlib.h>

/* How long the other lanes get to deliver their last messages; longer if the worker is busy. */
#define UCP_DRAIN_TIME     (20 * UCS_MSEC)
#define UCP_DRAIN_TIME_MAX UCS_SEC

void ucp_conn_fail(ucp_conn_t *conn, ucs_status_t status)
{
    if (conn->state < UCP_CONN_DRAINING) {
        conn->order.has_lost_work |=
            !ucp_conn_is_confirmed(conn) && !(conn->ep->flags & UCP_EP_CLOSED);
        conn->status   = status;
        conn->alarm_at = ucs_time_now() + UCP_DRAIN_TIME;
        ucp_conn_set_dirty(conn, true); /* keeps one-sided operations off their fast path */
        ucp_conn_step(conn, UCP_CONN_DRAINING);
    }
    ucp_conn_need_attention(conn);
}

/* A message may have been dropped, so none that follows it may be delivered. */
void ucp_conn_abort(ucp_conn_t *conn, ucs_status_t status)
{
    ucp_conn_fail(conn, status);
    if (conn->state == UCP_CONN_DRAINING) {
        ucp_conn_step(conn, UCP_CONN_ABORTED);
        for (unsigned i = 0; i < conn->num_places; i++) {
            if (ucp_conn_lane_at(conn, i) != NULL) {
                ucp_conn_retire_lane(conn, ucp_conn_lane_at(conn, i));
            }
        }
    }
}

void ucp_conn_reject_message(ucp_conn_t *conn, const char *what)
{
    if (conn->status == UCS_OK) {
        ucs_error("a peer sent a malformed %s, so its connection ends: check that every process "
                  "runs this Laneway release (wire version %d)",
                  what, UCP_WIRE_VERSION);
    }
    ucp_conn_abort(conn, UCS_ERR_IO_ERROR);
}

/* A receive that has all of its data has succeeded, whether or not the peer gets to hear of it. */
static void ucp_request_set_outcome(ucp_request_t *request, ucs_status_t status)
{
    if (request->state != UCP_STATE_ACKING) {
        request->result = status;
        request->conn->order.has_lost_work |= request->callback.send != NULL ||
                                              !(request->flags & UCP_REQUEST_RELEASED) ||
                                              !ucs_list_is_empty(&request->order);
    }
}

static void ucp_conn_sort_requests(ucp_conn_t *conn, ucs_list_t *queue, ucs_list_t *released)
{
    ucs_list_for_each(ucp_request_t, request, queue, link) {
        bool is_parked = (request->flags & UCP_REQUEST_EXPOSED) || request->comp.count > 0;
        ucp_request_set_outcome(request, conn->status);
        ucs_list_del(&request->link);
        ucs_list_add_tail(is_parked ? &conn->canceled : released, &request->link);
        request->after_drain = NULL;
        request->state       = UCP_STATE_CANCELED;
    }
}

static void ucp_request_finish_all(ucs_list_t *list)
{
    while (!ucs_list_is_empty(list)) {
        ucp_request_finish(ucs_list_first(list, ucp_request_t, link));
    }
}

void ucp_conn_teardown(ucp_conn_t *conn, ucs_status_t status)
{
    ucs_list_t released;

    if (conn->state >= UCP_CONN_TORN_DOWN) {
        return;
    }
    ucp_conn_abort(conn, status);
    ucp_conn_land_puts(conn);
    conn->order.has_lost_work |= ucp_conn_has_open_writes(conn);
    if (!ucp_ep_awaits_owner(conn->ep)) {
        conn->ep->flags |= UCP_EP_UNPAIRED;
    }
    ucs_list_init(&released);
    ucs_list_splice_tail(&conn->bulk, &conn->held); /* which becomes the canceled list */
    ucp_conn_sort_requests(conn, &conn->waiting, &released);
    ucp_conn_sort_requests(conn, &conn->bulk, &released);
    ucp_conn_sort_requests(conn, &conn->pending, &released);
    conn->lane = NULL;
    ucp_conn_step(conn, UCP_CONN_TORN_DOWN);

    /* Callbacks run from here on, and may do anything. The connection lasts until it is attended.
     */
    ucp_request_finish_all(&released);
    ucp_conn_raise(conn, UCP_EVENT_TORN_DOWN);
    ucp_flush_progress(conn);
}

/* With NULL, on every lane. */
static void ucp_conn_take_back(ucp_conn_t *conn, const uct_lane_t *lane)
{
    ucs_list_t *lists[] = {&conn->pending, &conn->bulk, &conn->waiting, &conn->canceled};

    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_for_each(ucp_request_t, request, lists[i], link) {
            ucp_request_take_back(request, lane);
        }
    }
}

void ucp_lane_on_closed(uct_lane_t *lane)
{
    ucp_conn_t *conn = lane->owner;

    if (conn == NULL) {
        return;
    }
    if (conn->state == UCP_CONN_ABORTED) {
        ucp_conn_attend(conn, true);
    } else if (conn->status == UCS_OK && lane->landing != NULL) {
        uct_completion_done(lane->landing, UCS_ERR_CANCELED);
    }
    ucp_conn_take_back(conn, lane);
    ucp_conn_remove_lane(conn, lane);
    ucp_conn_need_attention(conn);
}

/* A stream counts for its receives, and for its sends that are out of credit. */
bool ucp_lane_is_awaited(const uct_lane_t *lane)
{
    const ucp_conn_t *conn = lane->owner;

    return conn != NULL && conn->lane == lane &&
           (!ucs_list_is_empty(&conn->waiting) || !ucs_list_is_empty(&conn->pending) ||
            !ucp_conn_is_flushed(conn) || conn->sink != NULL || conn->stream != NULL);
}

static void ucp_conn_report_failure(ucp_conn_t *conn, bool had_lost_work)
{
    ucp_ep_t *ep = conn->ep;

    if (conn->worker->is_ending) {
        return;
    }
    if ((ep->flags & UCP_EP_OWNED) && ep->on_error != NULL) {
        ep->on_error(ep->user_data, ep, conn->status);
    } else if (conn->order.has_lost_work && !had_lost_work && !ucp_conn_is_watched(conn)) {
        ucs_error("a peer went away with operations unfinished (%s): see why it ended",
                  ucs_status_string(conn->status));
    }
}

/* Every lane is destroyed. */
static void ucp_conn_bury(ucp_conn_t *conn)
{
    ucp_ep_t *ep = conn->ep;

    if (conn->state == UCP_CONN_TORN_DOWN) {
        ucp_request_finish_all(&conn->canceled);
        ucp_conn_step(conn, UCP_CONN_DEAD);
        ucp_conn_raise(conn, UCP_EVENT_DEAD);
    }
    ucp_flush_progress(conn);
    ucp_flush_hand_over_loss(conn);
    ucp_conn_progress_close(conn);
    if (ep->flags & UCP_EP_CLOSED) {
        if (conn->close_request == NULL) {
            ucp_ep_free(ep);
        }
    } else if (!(ep->flags & UCP_EP_OWNED) && !ucp_ep_awaits_owner(ep)) {
        (ep->flags & UCP_EP_LENT ? ucp_ep_depart : ucp_ep_free)(ep);
    }
}

unsigned ucp_conn_attend(ucp_conn_t *conn, bool is_quiet)
{
    if (conn->status == UCS_OK) {
        if (ucs_unlikely(conn->failover != NULL)) {
            ucp_conn_raise(conn, UCP_EVENT_ATTENDED);
        }
        if (ucs_unlikely(conn->rails.repeated_era != conn->rails.era ||
                         conn->rails.peer_era != conn->rails.era)) {
            ucp_rails_progress(conn);
        }
        ucp_conn_dispatch(conn);
        if (conn->is_observed && conn->status == UCS_OK) {
            ucp_flush_progress(conn);
            ucp_conn_progress_close(conn);
        }
        return 1;
    }
    if (conn->state == UCP_CONN_DRAINING && conn->num_lanes > 0 &&
        ucs_time_now() < conn->alarm_at + (is_quiet ? 0 : UCP_DRAIN_TIME_MAX)) {
        ucp_conn_need_attention(conn);
        return 0;
    }
    if (conn->state < UCP_CONN_TORN_DOWN) {
        bool had_lost_work = conn->order.has_lost_work;
        ucp_conn_teardown(conn, conn->status);
        ucp_conn_report_failure(conn, had_lost_work);
    } else if (conn->num_lanes == 0 && conn->num_copies == 0) {
        ucp_conn_bury(conn);
    }
    return 1;
}

/* The peer may be waiting to hear that its writes have landed. */
void ucp_conn_part(ucp_conn_t *conn)
{
    if (!conn->worker->is_inert) {
        /* An outage is waited out for the caller's messages, but not for a farewell. */
        if (ucp_conn_can_send(conn) && ucp_conn_flush_sends(conn, conn->order.sends.begun) &&
            !ucp_conn_has_open_writes(conn)) {
            conn->lane->patience = UCP_LINK_PATIENCE;
        }
        ucp_conn_take_leave(conn);
    }
    ucp_conn_take_back(conn, NULL);
}

void ucp_conn_abandon(ucp_conn_t *conn)
{
    ucs_list_t *lists[] = {&conn->pending, &conn->bulk, &conn->waiting, &conn->canceled};

    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_for_each(ucp_request_t, request, lists[i], link) {
            free(request->scratch);
            request->status = ucp_data_finish(&request->data, UCS_ERR_CANCELED);
        }
    }
}
