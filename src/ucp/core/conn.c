/* A connection's queues, and how requests move through them. */
#include "conn.h"

#include "info.h"
#include "route.h"

#include <ucp/cm/cm.h>
#include <ucp/rma/flush.h>
#include <ucp/stream/stream.h>

#include <stdlib.h>

const ucp_conn_t ucp_conn_unused;

ucp_conn_t *ucp_conn_create(ucp_ep_t *ep)
{
    ucp_conn_t *conn = calloc(1, sizeof(*conn));

    if (conn == NULL || (conn->id = ucs_idtable_insert(&ep->worker->conn_ids, conn)) == 0) {
        free(conn);
        return NULL;
    }
    conn->worker        = ep->worker;
    conn->ep            = ep;
    conn->serial        = 1 + ep->worker->conn_serial++ % UCP_CHANNEL_SERIAL_MAX;
    conn->notice_due    = true;
    conn->notice_flags  = ep->flags & UCP_EP_WATCHED ? UCP_NOTICE_WATCHED : 0;
    ucs_list_t *lists[] = {&conn->pending,  &conn->bulk,   &conn->held,       &conn->waiting,
                           &conn->canceled, &conn->issued, &conn->dirty_link, &conn->needy_link};
    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_init(lists[i]);
    }
    ucp_stream_init(conn);
    ep->conn = conn;
    return conn;
}

void ucp_conn_free(ucp_conn_t *conn)
{
    ucp_cm_forget(conn);
    ucs_idtable_retire(&conn->worker->conn_ids, conn->id);
    ucp_stream_cleanup(conn);
    ucs_list_del(&conn->dirty_link);
    ucs_list_del(&conn->needy_link);
    free(conn->tried);
    free(conn);
}

ucs_status_t ucp_ep_open_slow(ucp_ep_t *ep)
{
    ucp_conn_t *conn = ucp_ep_is_used(ep) ? ep->conn : ucp_conn_create(ep);

    if (conn == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (conn->status == UCS_OK && conn->lane == NULL && ep->address != NULL) {
        ucp_conn_connect(conn);
        ucp_worker_rouse(ep->worker);
    } else if (conn->status != UCS_OK && !conn->has_lost_work && ep->err_handler.cb == NULL &&
               (ep->flags & (UCP_EP_WATCHED | UCP_EP_OWNED)) == UCP_EP_OWNED) {
        ucs_error("cannot send to a peer that has exited or cannot be reached (%s)",
                  ucs_status_string(conn->status));
        conn->has_lost_work = true;
    }
    return conn->status;
}

void ucp_conn_refresh(ucp_conn_t *conn)
{
    conn->inject_limit = 0;
    if (!ucp_conn_can_send(conn)) {
        return;
    }
    conn->rndv_threshold =
        ucp_rndv_threshold(conn->worker, conn->lane->iface, conn->ep->address, 0);
    if (ucs_list_is_empty(&conn->pending) && conn->lane->max_inject > 0 &&
        !(conn->peer_flags & UCP_NOTICE_THROTTLE)) {
        conn->inject_limit = ucs_min(conn->lane->max_inject + 1, conn->rndv_threshold);
    }
}

void ucp_conn_need_attention(ucp_conn_t *conn)
{
    if (ucs_list_is_empty(&conn->needy_link)) {
        ucs_list_add_tail(&conn->worker->needy, &conn->needy_link);
        ucp_worker_need_attention(conn->worker);
    }
}

void ucp_conn_notify(ucp_conn_t *conn, uint8_t set_flags, uint8_t clear_flags)
{
    uint8_t flags = (conn->notice_flags | set_flags) & ~clear_flags;

    if (flags != conn->notice_flags) {
        conn->notice_flags = flags;
        conn->notice_due   = true;
        ucp_conn_need_attention(conn);
    }
}

ucs_status_t ucp_conn_send_notice(ucp_conn_t *conn)
{
    ucp_wire_notice_t notice = {UCP_WIRE_VERSION,  conn->notice_flags, conn->refused_write,
                                conn->writes_done, conn->serial,       conn->stream_granted};
    ucs_status_t status = ucp_conn_send(conn, UCP_MSG_NOTICE, &notice, sizeof(notice), NULL, 0);

    if (status == UCS_OK) {
        conn->notice_due    = false;
        conn->refused_write = UCS_OK;
        if (!conn->is_greeted) {
            conn->is_greeted = true;
            ucp_conn_refresh(conn);
            ucp_info_connected(conn);
        }
    } else if (status != UCS_ERR_NO_RESOURCE) {
        ucp_conn_fail(conn, status);
    }
    return status;
}

void ucp_conn_handle_notice(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_notice_t *notice = data;
    ucp_conn_t *conn                = lane->owner;

    if (length != sizeof(*notice) || notice->version != UCP_WIRE_VERSION ||
        notice->write_status > UCS_OK || notice->write_status <= UCS_ERR_LAST) {
        ucp_conn_reject_message(conn, "notice");
        return;
    }
    if (notice->writes_done - conn->writes_acked > conn->writes_sent - conn->writes_acked) {
        /* The peer is counting for another connection on this channel, so one of them has ended. */
        ucp_conn_abort(conn, UCS_ERR_CONNECTION_RESET);
        return;
    }
    conn->writes_acked  = notice->writes_done;
    conn->peer_serial   = notice->serial;
    conn->stream_credit = notice->stream_credit;
    if (ucs_unlikely(notice->write_status != UCS_OK)) {
        conn->write_status = notice->write_status;
    }
    if (ucs_unlikely(notice->flags != conn->peer_flags)) {
        conn->peer_flags = notice->flags;
        conn->is_observed |= (notice->flags & UCP_NOTICE_CLOSED) != 0;
        ucp_conn_watch(conn);
        ucp_conn_refresh(conn);
    }
    ucp_flush_end_if_alone(conn);
    if (conn->is_observed || !ucs_list_is_empty(&conn->held)) {
        ucp_conn_need_attention(conn);
    }
}

static void ucp_conn_run_queue(ucp_conn_t *conn, ucs_list_t *queue)
{
    while (!ucs_list_is_empty(queue) && conn->status == UCS_OK) {
        ucp_request_t *request = ucs_list_first(queue, ucp_request_t, link);
        ucs_status_t status    = request->advance(request);
        if (status != UCS_OK) {
            if (status != UCS_ERR_NO_RESOURCE) {
                ucp_conn_fail(conn, status);
            }
            return;
        }
    }
}

void ucp_conn_dispatch(ucp_conn_t *conn)
{
    if (conn->lane == NULL || conn->status != UCS_OK) {
        return;
    }
    if (conn->notice_due) {
        ucp_conn_send_notice(conn);
    }
    if (conn->is_greeted && !(ucs_list_is_empty(&conn->pending) && ucs_list_is_empty(&conn->bulk) &&
                              ucs_list_is_empty(&conn->held))) {
        /* They take turns, or a steady flow in one would starve the others. */
        ucs_list_t *queues[] = {&conn->pending, &conn->bulk, &conn->held};
        conn->first_queue    = (conn->first_queue + 1) % ucs_array_size(queues);
        for (size_t i = 0; i < ucs_array_size(queues); i++) {
            ucp_conn_run_queue(conn, queues[(conn->first_queue + i) % ucs_array_size(queues)]);
        }
        ucp_conn_refresh(conn);
    }
}

ucs_status_t ucp_request_send_done(ucp_request_t *request, ucs_status_t outcome)
{
    ucp_wire_done_t done = {request->peer_id, outcome};
    ucs_status_t status  = ucp_conn_send(request->conn, UCP_MSG_DONE, &done, sizeof(done), NULL, 0);

    if (status == UCS_OK) {
        ucp_request_finish(request);
    }
    return status;
}

static ucs_status_t ucp_done_advance(ucp_request_t *request)
{
    return ucp_request_send_done(request, request->result);
}

void ucp_conn_send_done(ucp_conn_t *conn, uint64_t id, ucs_status_t status)
{
    if (conn == NULL || conn->status != UCS_OK) {
        return;
    }
    ucp_request_t *request = ucp_request_get_internal(conn->worker);
    if (request == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        return;
    }
    ucp_request_bind(request, conn);
    request->peer_id = id;
    request->result  = status;
    ucp_request_continue(request, UCP_STATE_ACKING, ucp_done_advance);
}

/* UCS_ERR_UNSUPPORTED only asks for another way; whoever drains the request sees to that. */
static void ucp_request_on_drained(uct_completion_t *comp)
{
    ucp_request_t *request  = ucs_container_of(comp, ucp_request_t, comp);
    ucp_request_func_t func = request->after_drain;

    if (comp->status != UCS_OK && comp->status != UCS_ERR_UNSUPPORTED) {
        ucp_conn_fail(request->conn, comp->status);
    } else if (func != NULL) {
        request->after_drain = NULL;
        func(request);
    }
}

void ucp_request_bind(ucp_request_t *request, ucp_conn_t *conn)
{
    ucs_list_init(&request->link);
    ucs_list_init(&request->order);
    request->conn        = conn;
    request->after_drain = NULL;
    request->comp        = (uct_completion_t){ucp_request_on_drained, 0, UCS_OK};
    request->id          = 0;
    request->scratch     = NULL;
    request->num_lent = request->next_lane = request->offer_flags = request->num_keys = 0;
}

static void ucp_request_run(ucp_request_t *request, ucs_list_t *queue, bool may_start)
{
    ucp_conn_t *conn    = request->conn;
    ucs_status_t status = UCS_ERR_NO_RESOURCE;

    if (may_start && ucp_conn_can_send(conn)) {
        status = request->advance(request);
    }
    if (status != UCS_OK) {
        ucs_list_add_tail(queue, &request->link);
        if (status != UCS_ERR_NO_RESOURCE) {
            ucp_conn_fail(conn, status);
        }
    }
}

void ucp_request_issue(ucp_request_t *request, ucp_ep_t *ep, ucp_advance_func_t advance)
{
    ucs_status_t status = ucp_ep_open(ep);

    if (ucs_unlikely(status != UCS_OK)) {
        ucp_request_complete(request, status);
        return;
    }
    ucp_conn_t *conn = ep->conn;
    ucp_request_bind(request, conn);
    request->advance = advance;
    request->state   = UCP_STATE_QUEUED;
    ucp_conn_mark_dirty(conn);
    ucs_list_add_tail(&conn->issued, &request->order);
    ucp_request_run(request, &conn->pending, ucs_list_is_empty(&conn->pending));
    if (!ucs_list_is_empty(&conn->pending)) {
        conn->inject_limit = 0;
    } else if (conn->inject != NULL && conn->inject_limit <= conn->lane->max_inject &&
               conn->inject_limit < conn->rndv_threshold) {
        ucp_conn_refresh(conn); /* the lane has raised its limit */
    }
    ucp_worker_rouse(conn->worker);
}

void ucp_request_continue(ucp_request_t *request, ucp_request_state_t state,
                          ucp_advance_func_t advance)
{
    ucp_conn_t *conn = request->conn;

    ucs_list_del_init(&request->link);
    request->state   = state;
    request->advance = advance;
    /* Streams of data finish one by one; a short step need not wait behind them. */
    ucp_request_run(request, &conn->bulk,
                    state != UCP_STATE_SENDING_DATA || ucs_list_is_empty(&conn->bulk));
    ucp_worker_rouse(conn->worker);
}

void ucp_request_wait(ucp_request_t *request, ucp_request_state_t state)
{
    ucs_list_del(&request->link);
    ucs_list_add_tail(&request->conn->waiting, &request->link);
    request->state = state;
}

void ucp_request_drain(ucp_request_t *request, ucp_request_state_t state, ucp_request_func_t func)
{
    ucp_request_wait(request, state);
    request->after_drain = func;
    if (request->comp.count == 0) {
        ucp_request_on_drained(&request->comp);
    }
}

ucs_status_t ucp_request_name(ucp_request_t *request)
{
    if (request->id == 0) {
        request->id = ucs_idtable_insert(&request->worker->request_ids, request);
    }
    return request->id == 0 ? UCS_ERR_NO_MEMORY : UCS_OK;
}

void ucp_request_unissue(ucp_request_t *request)
{
    ucs_list_del_init(&request->order);
    if (ucs_unlikely(request->conn->is_observed)) {
        ucp_conn_need_attention(request->conn);
    }
}

/* Inlined into the loop below, GCC 12 mistakes `lent[i]` for a null access and drops every call. */
static UCS_NOINLINE void ucp_request_end_loan(ucp_request_t *request, unsigned i,
                                              uct_lane_t *lender)
{
    lender->iface->transport->take_back(lender, request->lent[i]);
    request->num_lent--;
    request->lent[i]       = request->lent[request->num_lent];
    request->lent_lanes[i] = request->lent_lanes[request->num_lent];
}

void ucp_request_take_back(ucp_request_t *request, const uct_lane_t *lane)
{
    for (unsigned i = request->num_lent; i-- > 0;) {
        uct_lane_t *lender = request->conn->lanes[request->lent_lanes[i]].lane;
        if (lane == NULL || lane == lender) {
            ucp_request_end_loan(request, i, lender);
        }
    }
}

void ucp_request_finish(ucp_request_t *request)
{
    ucs_list_del(&request->link);
    ucp_request_unissue(request);
    if (request->id != 0) {
        ucs_idtable_retire(&request->worker->request_ids, request->id);
    }
    if (ucs_unlikely(request->num_lent > 0)) {
        ucp_request_take_back(request, NULL);
    }
    if (ucs_unlikely(request->scratch != NULL)) {
        free(request->scratch);
    }
    ucp_request_complete(request, request->result);
}
