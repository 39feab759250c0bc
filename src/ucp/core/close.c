/* Closing an endpoint. The caller's request ends once our bytes have left, whatever the peer is
 * doing. The lanes stay for as long as either end may need them: until each has said in a notice
 * that it has closed and has nothing unfinished. */
#include "conn.h"

#include <ucp/stream/stream.h>

static void ucp_conn_on_lanes_flushed(uct_completion_t *comp)
{
    ucp_conn_t *conn = ucs_container_of(comp, ucp_conn_t, lane_flush);

    conn->lanes_flushed = true;
    ucp_conn_need_attention(conn);
}

/* False until what was sent would survive our exit. A lane's error counts as done: it fails. */
static bool ucp_conn_flush_lanes(ucp_conn_t *conn)
{
    uct_completion_t *comp = &conn->lane_flush;
    bool is_refused        = false;

    if (!conn->is_greeted) {
        return true;
    }
    if (comp->count > 0) {
        return false;
    }
    if (conn->lanes_flushed) {
        conn->lanes_flushed = false;
        return true;
    }
    *comp = (uct_completion_t){ucp_conn_on_lanes_flushed, 0, UCS_OK};
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        uct_lane_t *lane = ucp_conn_live_lane(conn, i);
        if (lane != NULL && lane->iface->transport->flush != NULL) {
            comp->count++;
            ucs_status_t status = lane->iface->transport->flush(lane, comp);
            comp->count -= status != UCS_INPROGRESS;
            is_refused |= status == UCS_ERR_NO_RESOURCE;
        }
    }
    return comp->count == 0 && !is_refused;
}

void ucp_conn_progress_close(ucp_conn_t *conn)
{
    const ucp_ep_t *ep  = conn->ep;
    bool peer_is_closed = conn->peer_flags & UCP_NOTICE_CLOSED;
    bool is_sent        = ucs_list_is_empty(&conn->issued) && ucs_list_is_empty(&conn->pending) &&
                   ucs_list_is_empty(&conn->bulk);
    bool is_idle = is_sent && ucs_list_is_empty(&conn->waiting) && ucp_conn_is_flushed(conn);
    /* A server or client expects its error handler to tell it that the other has left. */
    bool ends_alone = (ep->channel & UCP_CHANNEL_CLIENT_SERVER) || conn->num_lanes == 0;

    conn->is_observed =
        !ucs_list_is_empty(&conn->issued) || peer_is_closed || (ep->flags & UCP_EP_CLOSED);
    if (conn->status != UCS_OK || !is_sent || (ep->flags & UCP_EP_OWNED) ||
        !((ep->flags & UCP_EP_CLOSED) || (peer_is_closed && !ucp_ep_awaits_owner(ep)))) {
        return;
    }
    if (is_idle && !ends_alone && !(conn->notice_flags & UCP_NOTICE_CLOSED)) {
        conn->notice_flags |= UCP_NOTICE_CLOSED;
        conn->notice_due = true;
        ucp_conn_dispatch(conn);
    }
    bool is_over = is_idle && (ends_alone || (peer_is_closed && !conn->notice_due));
    if (conn->status != UCS_OK || (conn->close_request == NULL && !is_over) ||
        !ucp_conn_flush_lanes(conn)) {
        return;
    }
    ucp_request_t *request = conn->close_request;
    conn->close_request    = NULL;
    if (is_over) {
        ucp_conn_teardown(conn, UCS_ERR_NOT_CONNECTED);
    }
    if (request != NULL) {
        ucp_request_complete(request, UCS_OK);
    }
}

static void ucp_conn_close(ucp_conn_t *conn, ucp_request_t *request, bool is_forced)
{
    conn->close_request = request;
    conn->is_observed   = true;
    ucp_stream_close(conn);
    if (is_forced) {
        ucp_conn_teardown(conn, UCS_ERR_CANCELED);
    } else if (conn->status == UCS_OK) {
        request->state = UCP_STATE_FLUSHING;
        ucp_conn_progress_close(conn);
    }
    if (conn->is_torn_down && conn->close_request != NULL && conn->num_lanes == 0 &&
        ucs_list_is_empty(&conn->canceled) && ucs_list_is_empty(&conn->issued)) {
        conn->close_request = NULL;
        ucp_request_complete(request, UCS_OK);
    }
    ucp_conn_need_attention(conn);
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    bool is_forced =
        (param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS) && (param->flags & UCP_EP_CLOSE_FLAG_FORCE);

    UCP_WORKER_GUARD(ep->worker);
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
