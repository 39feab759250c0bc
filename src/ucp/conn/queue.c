/* A connection's queues, and how requests move through them. */
#include "flush.h"

#include <stdlib.h>

/* Nothing that was issued after a fence starts before all that came before it is ahead. */
UCS_INLINE ucs_status_t ucp_request_advance(ucp_request_t *request, const ucs_list_t *queue)
{
    ucp_conn_t *conn = request->conn;

    if (ucs_unlikely(conn->order.may_be_overtaken) && queue == &conn->pending &&
        !ucp_fence_allows(conn, request, request->epoch, true)) {
        conn->is_observed = true;
        return UCS_ERR_NO_RESOURCE;
    }
    return request->advance(request);
}

static void ucp_conn_run_queue(ucp_conn_t *conn, ucs_list_t *queue)
{
    while (!ucs_list_is_empty(queue) && conn->status == UCS_OK) {
        ucs_status_t status =
            ucp_request_advance(ucs_list_first(queue, ucp_request_t, link), queue);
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
    if (ucp_conn_can_send(conn) &&
        !(ucs_list_is_empty(&conn->pending) && ucs_list_is_empty(&conn->bulk) &&
          ucs_list_is_empty(&conn->held)) &&
        !conn->worker->is_ending) {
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
void ucp_request_on_drained(ucp_request_t *request)
{
    ucp_request_func_t func = request->after_drain;
    ucs_status_t status     = request->comp.status;

    if (ucs_unlikely(status != UCS_OK) && status != UCS_ERR_UNSUPPORTED) {
        if (!(request->flags & UCP_REQUEST_REPEATABLE)) {
            ucp_conn_fail(request->conn, status);
            return;
        }
        if (!ucp_rails_may_repeat(request)) {
            return;
        }
    }
    if (func != NULL) {
        request->after_drain = NULL;
        func(request);
    }
}

static void ucp_request_on_completion(uct_completion_t *comp)
{
    ucp_request_on_drained(ucs_container_of(comp, ucp_request_t, comp));
}

void ucp_request_bind(ucp_request_t *request, ucp_conn_t *conn)
{
    ucs_list_init(&request->link);
    ucs_list_init(&request->order);
    request->conn        = conn;
    request->after_drain = NULL;
    request->comp        = (uct_completion_t){ucp_request_on_completion, 0, UCS_OK};
    request->id          = 0;
    request->scratch     = NULL;
    request->num_lent = request->next_lane = request->offer_flags = request->num_keys = 0;
}

static void ucp_request_run(ucp_request_t *request, ucs_list_t *queue, bool may_start)
{
    ucp_conn_t *conn    = request->conn;
    ucs_status_t status = UCS_ERR_NO_RESOURCE;

    if (may_start && ucp_conn_can_send(conn)) {
        status = ucp_request_advance(request, queue);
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
    request->epoch   = conn->worker->fence_epoch;
    ucp_conn_mark_dirty(conn);
    ucs_list_add_tail(&conn->order.issued, &request->order);
    ucp_request_run(request, &conn->pending, ucs_list_is_empty(&conn->pending));
    if (!ucs_list_is_empty(&conn->pending)) {
        conn->inject_limit = 0;
    } else if (conn->inject_limit <= ucs_min(conn->lane != NULL ? conn->lane->max_inject : 0,
                                             conn->path.rndv_threshold - 1)) {
        ucp_conn_refresh(conn); /* the limit may have risen */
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
        ucp_request_on_drained(request);
    }
}

void ucp_conn_revisit(ucp_conn_t *conn, bool (*is_wanted)(const ucp_request_t *),
                      ucp_request_func_t func)
{
    ucs_list_t *waiting = &conn->waiting;

    /* They gather in front, and each goes to the back for its turn: always in a list of the
     * connection's, since a callback may tear that down. */
    size_t count = 0;
    ucs_list_for_each(ucp_request_t, request, waiting, link) {
        if (is_wanted(request)) {
            ucs_list_del(&request->link);
            ucs_list_add_head(waiting, &request->link);
            count++;
        }
    }
    for (; count > 0 && conn->status == UCS_OK && !ucs_list_is_empty(waiting); count--) {
        ucp_request_t *request = ucs_list_first(waiting, ucp_request_t, link);
        ucp_request_wait(request, request->state);
        if (is_wanted(request)) {
            func(request);
        }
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
        uct_lane_t *lender = ucp_conn_lane_at(request->conn, request->lent_lanes[i]);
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
