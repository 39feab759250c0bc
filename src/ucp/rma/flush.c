#include "flush.h"

/* Clients flush a new client's endpoint to learn whether the server has accepted it. */
static bool ucp_conn_is_settled(const ucp_conn_t *conn)
{
    return conn->is_greeted || !(conn->ep->channel & UCP_CHANNEL_CLIENT_SERVER);
}

void ucp_conn_try_clean(ucp_conn_t *conn)
{
    if (conn->status == UCS_OK && conn->write_status == UCS_OK && ucp_conn_is_flushed(conn) &&
        ucp_conn_is_settled(conn)) {
        conn->is_dirty = false;
        ucs_list_del_init(&conn->dirty_link);
    }
}

static bool ucp_conn_is_dead(const ucp_conn_t *conn)
{
    return conn->is_torn_down && conn->num_lanes == 0 && ucs_list_is_empty(&conn->canceled);
}

/* A peer that left with nothing unfinished is no error, unless the caller asked to hear of it. */
static ucs_status_t ucp_flush_result(ucp_conn_t *conn, bool is_for_worker)
{
    ucs_status_t status = conn->write_status;

    conn->write_status = UCS_OK;
    if (status != UCS_OK) {
        ucs_error("the peer refused a put or an atomic operation: its region has been unmapped, or "
                  "the key is another peer's");
    } else if (conn->has_lost_work || !ucp_conn_is_settled(conn) ||
               (!is_for_worker && (conn->ep->flags & UCP_EP_WATCHED))) {
        status = conn->status;
    }
    return status;
}

void ucp_flush_progress(ucp_conn_t *conn)
{
    while (!ucs_list_is_empty(&conn->issued)) {
        ucp_request_t *marker = ucs_list_first(&conn->issued, ucp_request_t, order);
        if (marker->state != UCP_STATE_FLUSHING) {
            return;
        }
        if (!marker->flush.has_target) {
            marker->flush.has_target = true;
            marker->flush.writes     = conn->writes_sent;
        }
        if (conn->status == UCS_OK
                ? !ucp_conn_has_acked(conn, marker->flush.writes) || !ucp_conn_is_settled(conn)
                : !ucp_conn_is_dead(conn)) {
            return;
        }
        marker->result = ucp_flush_result(conn, marker->flush.is_for_worker);
        ucp_request_finish(marker);
    }
    ucp_conn_try_clean(conn);
}

/* A worker that needs attention may hold callbacks that have to come before the flush's. */
void ucp_flush_end_if_alone(ucp_conn_t *conn)
{
    ucp_request_t *marker = ucs_list_first(&conn->issued, ucp_request_t, order);

    if (conn->worker->attention || conn->status != UCS_OK || ucs_list_is_empty(&conn->issued) ||
        conn->issued.prev != &marker->order || marker->state != UCP_STATE_FLUSHING ||
        conn->writes_acked != conn->writes_sent || !ucp_conn_is_settled(conn) ||
        (conn->ep->flags & UCP_EP_CLOSED) || (conn->peer_flags & UCP_NOTICE_CLOSED)) {
        return;
    }
    conn->is_observed = false;
    ucp_flush_progress(conn);
}

static bool ucp_flush_must_wait(ucp_conn_t *conn)
{
    return conn->status == UCS_OK ? !ucp_conn_is_flushed(conn) || !ucp_conn_is_settled(conn)
                                  : !ucp_conn_is_dead(conn) || !ucs_list_is_empty(&conn->issued);
}

static void ucp_flush_add_marker(ucp_conn_t *conn, ucp_request_t *marker, bool is_for_worker)
{
    ucp_request_bind(marker, conn);
    marker->state               = UCP_STATE_FLUSHING;
    marker->flush.has_target    = false;
    marker->flush.is_for_worker = is_for_worker;
    ucs_list_add_tail(&conn->issued, &marker->order);
    conn->is_observed = true;
    ucp_conn_need_attention(conn);
}

static UCS_NOINLINE ucs_status_ptr_t ucp_ep_flush_slow(ucp_ep_t *ep,
                                                       const ucp_request_param_t *param,
                                                       ucp_request_style_t style)
{
    UCP_WORKER_GUARD(ep->worker);
    ucp_conn_t *conn       = ep->conn;
    ucp_request_t *request = ucp_request_get(ep->worker, param, style);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucp_data_init_bytes(&request->data, NULL, 0);
    if (!conn->is_dirty) {
        ucp_request_complete(request, UCS_OK);
    } else if (ucp_flush_must_wait(conn)) {
        ucp_flush_add_marker(conn, request, false);
    } else {
        ucp_request_complete(request, ucp_flush_result(conn, false));
        ucp_conn_try_clean(conn);
    }
    return ucp_request_return(request, param->op_attr_mask);
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    ucs_full_fence();
    if (!ep->worker->is_locking && !ep->conn->is_dirty &&
        !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
        return ucp_param_result(param, UCS_OK);
    }
    return ucp_ep_flush_slow(ep, param, UCP_STYLE_SEND);
}

ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    ucs_full_fence();
    ucp_param_init_old(&param, 0, (ucp_callback_t){.send_nb = cb}, 0);
    return ucp_ep_flush_slow(ep, &param, UCP_STYLE_SEND_NB);
}

static void ucp_flush_on_child(void *child, ucs_status_t status, void *user_data)
{
    ucp_request_t *parent = user_data;

    parent->result = parent->result == UCS_OK ? status : parent->result;
    if (--parent->flush.children == 0) {
        ucp_request_complete(parent, parent->result);
    }
}

static ucs_status_t ucp_flush_add_child(ucp_conn_t *conn, ucp_request_t *parent)
{
    if (!ucp_flush_must_wait(conn)) {
        ucs_status_t status = ucp_flush_result(conn, true);
        ucp_conn_try_clean(conn);
        return status;
    }
    ucp_request_t *child = ucp_request_get_internal(conn->worker);
    if (child == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    child->callback.send = ucp_flush_on_child;
    child->user_data     = parent;
    parent->flush.children++;
    ucp_flush_add_marker(conn, child, true);
    return UCS_OK;
}

static UCS_NOINLINE ucs_status_ptr_t ucp_worker_flush_slow(ucp_worker_t *worker,
                                                           const ucp_request_param_t *param,
                                                           ucp_request_style_t style)
{
    UCP_WORKER_GUARD(worker);
    ucp_request_t *request = ucp_request_get(worker, param, style);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucp_data_init_bytes(&request->data, NULL, 0);
    request->state          = UCP_STATE_FLUSHING;
    request->flush.children = 1;
    ucs_list_for_each(ucp_conn_t, conn, &worker->dirty, dirty_link) {
        ucs_status_t status = ucp_flush_add_child(conn, request);
        request->result     = request->result == UCS_OK ? status : request->result;
    }
    ucp_flush_on_child(NULL, UCS_OK, request);
    return ucp_request_return(request, param->op_attr_mask);
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param)
{
    ucs_full_fence();
    if (!worker->is_locking && ucs_list_is_empty(&worker->dirty) &&
        !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
        return ucp_param_result(param, UCS_OK);
    }
    return ucp_worker_flush_slow(worker, param, UCP_STYLE_SEND);
}

ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    ucs_full_fence();
    ucp_param_init_old(&param, 0, (ucp_callback_t){.send_nb = cb}, 0);
    return ucp_worker_flush_slow(worker, &param, UCP_STYLE_SEND_NB);
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker)
{
    UCP_WORKER_GUARD(worker);
    worker->fence_epoch++;
    ucs_data_fence();
    return UCS_OK;
}
