/* Closing an endpoint. The caller's request ends once our bytes have left, whatever the peer is
 * doing. The lanes stay for as long as either end may need them: until each has said in a notice
 * that it has closed and has nothing unfinished. */
#include "flush.h"

void ucp_conn_take_leave(ucp_conn_t *conn)
{
    if (!ucp_conn_can_send(conn)) {
        return;
    }
    /* Only a lane that can lose what it has taken makes the peer wonder. */
    if (conn->carrier->flush != NULL && !(conn->notice_flags & UCP_NOTICE_LEAVING)) {
        conn->notice_flags |= UCP_NOTICE_LEAVING;
        conn->notice_due = true;
    }
    if (conn->notice_due) {
        ucp_conn_send_notice(conn);
    }
}

/* Says that this end is closed, once it has nothing unfinished. Returns whether the lanes may go.
 */
static bool ucp_conn_sign_off(ucp_conn_t *conn)
{
    /* A server or client expects its error handler to tell it that the other has left. */
    bool ends_alone = (conn->ep->channel & UCP_CHANNEL_CLIENT_SERVER) ||
                      (conn->state == UCP_CONN_IDLE && conn->peer_serial == 0);

    /* Once the peer has heard this, it may use the channel again. Its new lane can be told from a
     * first one only by a connection that has heard the old end. */
    if (!ucs_list_is_empty(&conn->waiting) || !ucp_conn_is_flushed(conn) ||
        (conn->peer_serial == 0 && !ends_alone)) {
        return false;
    }
    if (!(conn->notice_flags & UCP_NOTICE_CLOSED)) {
        conn->notice_flags |= UCP_NOTICE_CLOSED | (ends_alone ? UCP_NOTICE_LEAVING : 0);
        conn->notice_due = true;
        ucp_conn_dispatch(conn);
        ucp_conn_note_sent(conn);
    }
    if (ends_alone) {
        return conn->state != UCP_CONN_CONNECTING || !(conn->ep->flags & UCP_EP_PROBE);
    }
    return (conn->peer_flags & UCP_NOTICE_CLOSED) && !conn->notice_due;
}

/* For a connection that works. Returns whether its endpoint is closed, and its bytes have left. */
static bool ucp_conn_wind_down(ucp_conn_t *conn)
{
    const ucp_ep_t *ep  = conn->ep;
    bool peer_is_closed = conn->peer_flags & UCP_NOTICE_CLOSED;
    bool is_sent = ucs_list_is_empty(&conn->order.issued) && ucs_list_is_empty(&conn->pending) &&
                   ucs_list_is_empty(&conn->bulk);

    conn->is_observed =
        !ucs_list_is_empty(&conn->order.issued) || peer_is_closed || (ep->flags & UCP_EP_CLOSED);
    if (!is_sent || (ep->flags & UCP_EP_OWNED) ||
        !((ep->flags & UCP_EP_CLOSED) || (peer_is_closed && !ucp_ep_awaits_owner(ep))) ||
        !ucp_conn_settle_puts(conn, conn->order.puts.begun)) {
        return false;
    }
    /* A lane's flush cannot tell that the peer has left it for another, with messages unread. */
    bool is_over = ucp_conn_sign_off(conn) && !(conn->order.is_keeping && ucp_conn_can_send(conn));
    if (conn->status != UCS_OK || (conn->close_request == NULL && !is_over) ||
        !ucp_conn_flush_sends(conn, conn->order.sends.begun)) {
        return false;
    }
    if (is_over && conn->failover != NULL) {
        ucp_conn_take_leave(conn); /* or the peer would look for another lane */
    }
    if (is_over) {
        ucp_conn_teardown(conn, UCS_ERR_NOT_CONNECTED);
    }
    return true;
}

/* The one place where the close of a connection completes. */
void ucp_conn_progress_close(ucp_conn_t *conn)
{
    bool has_left          = conn->status == UCS_OK && ucp_conn_wind_down(conn);
    ucp_request_t *request = conn->close_request;

    if (request != NULL &&
        (has_left || (ucp_conn_has_ended(conn) && ucs_list_is_empty(&conn->order.issued)))) {
        bool is_clean =
            has_left || request->state != UCP_STATE_FLUSHING || !conn->order.has_lost_work;
        conn->close_request = NULL;
        ucp_request_complete(request, is_clean ? UCS_OK : conn->status);
    }
}

static void ucp_conn_close(ucp_conn_t *conn, ucp_request_t *request, bool is_forced)
{
    conn->close_request = request;
    conn->is_observed   = true;
    ucp_conn_raise(conn, UCP_EVENT_CLOSED);
    if (is_forced) {
        ucp_conn_take_leave(conn);
        ucp_conn_teardown(conn, UCS_ERR_CANCELED);
    } else if (conn->status == UCS_OK) {
        request->state = UCP_STATE_FLUSHING;
    }
    ucp_conn_progress_close(conn);
    ucp_conn_need_attention(conn);
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    bool is_forced =
        (param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS) && (param->flags & UCP_EP_CLOSE_FLAG_FORCE);

    UCP_WORKER_GUARD(ep->worker);
    if (ep->worker->is_inert) {
        return ucp_param_result(param, UCS_OK);
    }
    if (ep->flags & UCP_EP_CLOSED) {
        ucs_error("this endpoint is already being closed");
        return ucp_param_result(param, UCS_ERR_NOT_CONNECTED);
    }
    if (is_forced && !(ep->flags & UCP_EP_WATCHED)) {
        ucs_error("a forced close needs UCP_ERR_HANDLING_MODE_PEER: set it in ucp_ep_create");
        return ucp_param_result(param, UCS_ERR_INVALID_PARAM);
    }
    ucp_request_t *request = ucp_request_get(ep->worker, param, UCP_STYLE_SEND);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucp_data_init_bytes(&request->data, NULL, 0);
    if (ucp_ep_disown(ep) != UCS_OK) {
        return ucp_request_refuse(request, UCS_ERR_NO_MEMORY);
    }
    if (ucp_ep_is_used(ep)) {
        ucp_conn_close(ep->conn, request, is_forced);
    } else {
        ucp_ep_free(ep);
        ucp_request_complete(request, UCS_OK);
    }
    return ucp_request_return(request, param->op_attr_mask);
}
