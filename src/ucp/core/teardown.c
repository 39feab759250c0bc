/* The end of a connection, by force or by failure.
 *
 * A request whose buffer the peer or a lane may still touch, such as a rendezvous send whose RTS
 * went out, is parked on the canceled list, and completes only after every lane is destroyed. Any
 * other, such as one whose RTS is unsent, completes at once. */
#include "conn.h"

#include <ucp/cm/cm.h>
#include <ucp/proto/eager.h>
#include <ucp/rma/flush.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/recv.h>

#include <stdlib.h>

/* How long the other lanes get to deliver their last messages; longer if the worker is busy. */
#define UCP_DRAIN_TIME     (20 * UCS_MSEC)
#define UCP_DRAIN_TIME_MAX UCS_SEC

void ucp_conn_fail(ucp_conn_t *conn, ucs_status_t status)
{
    if (conn->status == UCS_OK) {
        conn->status       = status;
        conn->inject_limit = 0;
        conn->teardown_at  = ucs_time_now() + UCP_DRAIN_TIME;
        conn->is_dirty     = true; /* keeps one-sided operations off their fast path */
    }
    ucp_conn_need_attention(conn);
}

static void ucp_conn_close_lanes(ucp_conn_t *conn)
{
    for (unsigned i = 0; i < UCP_MAX_LANES && !conn->lanes_closing; i++) {
        uct_lane_t *lane = conn->lanes[i].lane;
        if (lane != NULL) {
            lane->iface->transport->lane_close(lane);
        }
    }
    conn->lanes_closing = true;
}

/* A message may have been dropped, so none that follows it may be delivered. */
void ucp_conn_abort(ucp_conn_t *conn, ucs_status_t status)
{
    ucp_conn_fail(conn, status);
    ucp_conn_close_lanes(conn);
    conn->teardown_at = 0;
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
        request->conn->has_lost_work |= request->callback.send != NULL ||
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

    if (conn->is_torn_down) {
        return;
    }
    ucp_conn_fail(conn, status);
    conn->is_torn_down = true;
    conn->has_lost_work |= conn->writes_acked != conn->writes_sent;
    if (!ucp_ep_awaits_owner(conn->ep)) {
        conn->ep->flags |= UCP_EP_UNPAIRED;
    }
    ucs_list_init(&released);
    ucp_conn_sort_requests(conn, &conn->waiting, &released);
    ucp_conn_sort_requests(conn, &conn->bulk, &released);
    ucp_conn_sort_requests(conn, &conn->held, &released);
    ucp_conn_sort_requests(conn, &conn->pending, &released);
    ucp_conn_close_lanes(conn);
    conn->lane = NULL;
    ucp_cm_hang_up(conn);

    /* Callbacks run from here on, and may do anything. The connection lasts until it is attended.
     */
    ucp_request_finish_all(&released);
    ucp_stream_fail(conn);
}

void ucp_conn_on_lane_closed(uct_lane_t *lane)
{
    ucp_conn_t *conn = lane->owner;

    if (conn == NULL) {
        return;
    }
    if (!conn->is_torn_down) {
        ucp_conn_attend(conn, true);
    }
    ucs_list_for_each(ucp_request_t, request, &conn->canceled, link) {
        ucp_request_take_back(request, lane);
    }
    ucp_conn_lane(conn, lane)->lane = NULL;
    conn->num_lanes--;
    ucp_conn_need_attention(conn);
}

static void ucp_conn_report_failure(ucp_conn_t *conn, bool had_lost_work)
{
    ucp_ep_t *ep = conn->ep;

    if ((ep->flags & UCP_EP_OWNED) && ep->err_handler.cb != NULL) {
        ep->err_handler.cb(ep->err_handler.arg, ep, conn->status);
    } else if (conn->has_lost_work && !had_lost_work &&
               !((conn->notice_flags | conn->peer_flags) & UCP_NOTICE_WATCHED)) {
        ucs_error("a peer went away with operations unfinished (%s): see why it ended",
                  ucs_status_string(conn->status));
    }
}

/* Every lane is destroyed. */
static void ucp_conn_bury(ucp_conn_t *conn)
{
    ucp_ep_t *ep = conn->ep;

    ucp_request_finish_all(&conn->canceled);
    ucp_sink_fail(conn);
    ucp_flush_progress(conn);
    ucs_list_del_init(&conn->dirty_link);

    ucp_request_t *close_request = conn->close_request;
    conn->close_request          = NULL;
    if (close_request != NULL) {
        bool is_clean = conn->status == UCS_ERR_CANCELED || !conn->has_lost_work ||
                        close_request->state != UCP_STATE_FLUSHING;
        ucp_request_complete(close_request, is_clean ? UCS_OK : conn->status);
    }
    if ((ep->flags & UCP_EP_CLOSED) ||
        !((ep->flags & (UCP_EP_OWNED | UCP_EP_LENT)) || ucp_ep_awaits_owner(ep))) {
        if (conn->close_request == NULL) {
            ucp_ep_free(ep);
        }
    }
}

unsigned ucp_conn_attend(ucp_conn_t *conn, bool is_quiet)
{
    if (conn->status == UCS_OK) {
        if (ucs_unlikely(conn->urgent != NULL)) {
            ucp_tag_attend_urgent(conn);
        }
        ucp_conn_dispatch(conn);
        if (conn->is_observed && conn->status == UCS_OK) {
            ucp_flush_progress(conn);
            ucp_conn_progress_close(conn);
        }
        return 1;
    }
    if (!conn->is_torn_down) {
        if (conn->teardown_at != 0 && conn->num_lanes > 0 &&
            ucs_time_now() < conn->teardown_at + (is_quiet ? 0 : UCP_DRAIN_TIME_MAX)) {
            ucp_conn_need_attention(conn);
            return 0;
        }
        bool had_lost_work = conn->has_lost_work;
        ucp_conn_teardown(conn, conn->status);
        ucp_conn_report_failure(conn, had_lost_work);
    } else if (conn->num_lanes == 0) {
        ucp_conn_bury(conn);
    }
    return 1;
}

static void ucp_conn_visit_requests(ucp_conn_t *conn, ucp_request_func_t visit)
{
    ucs_list_t *lists[] = {&conn->pending, &conn->bulk, &conn->held, &conn->waiting,
                           &conn->canceled};

    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_for_each(ucp_request_t, request, lists[i], link) {
            visit(request);
        }
    }
}

static void ucp_request_recall_loans(ucp_request_t *request)
{
    ucp_request_take_back(request, NULL);
}

void ucp_conn_recall_loans(ucp_conn_t *conn)
{
    ucp_conn_visit_requests(conn, ucp_request_recall_loans);
}

static void ucp_request_abandon(ucp_request_t *request)
{
    free(request->scratch);
    request->status = ucp_data_finish(&request->data, UCS_ERR_CANCELED);
}

void ucp_conn_abandon(ucp_conn_t *conn)
{
    ucp_conn_visit_requests(conn, ucp_request_abandon);
    ucs_list_for_each(ucp_request_t, request, &conn->stream_receives, link) {
        ucp_data_finish(&request->data, UCS_ERR_CANCELED);
    }
}
