#include "flush.h"

#define UCP_OLD_FLUSHES_PER_WAIT 16

static void ucp_rounds_end(ucp_conn_t *conn, ucp_rounds_t *rounds, ucs_status_t status)
{
    if (status == UCS_ERR_INVALID_ADDR && rounds == &conn->order.puts) {
        conn->order.write_status = status;
    } else if (status != UCS_OK) {
        rounds->asked = rounds->done;
        if (status != UCS_ERR_NO_RESOURCE &&
            (conn->failover == NULL || rounds == &conn->order.puts)) {
            ucp_conn_fail(conn, status);
        }
    }
    rounds->done = rounds->asked;
}

static void ucp_rounds_on_answer(ucp_conn_t *conn, ucp_rounds_t *rounds)
{
    ucp_rounds_end(conn, rounds, rounds->comp.status);
    conn->is_observed = true;
    ucp_conn_need_attention(conn);
}

static void ucp_flush_on_puts(uct_completion_t *comp)
{
    ucp_conn_t *conn = ucs_container_of(comp, ucp_conn_t, order.puts.comp);

    ucp_rounds_on_answer(conn, &conn->order.puts);
}

static void ucp_flush_on_sends(uct_completion_t *comp)
{
    ucp_conn_t *conn = ucs_container_of(comp, ucp_conn_t, order.sends.comp);

    ucp_rounds_on_answer(conn, &conn->order.sends);
}

static bool ucp_rounds_are_past(const ucp_rounds_t *rounds, uint32_t round)
{
    return (uint16_t)(round - rounds->done - 1) >= (uint16_t)(rounds->begun - rounds->done);
}

static bool ucp_rounds_reach(ucp_conn_t *conn, ucp_rounds_t *rounds, uint32_t round)
{
    bool is_puts = rounds == &conn->order.puts;

    if (!ucp_rounds_are_past(rounds, round) && rounds->comp.count == 0 && ucp_conn_can_send(conn)) {
        rounds->asked = rounds->begun;
        rounds->comp =
            (uct_completion_t){is_puts ? ucp_flush_on_puts : ucp_flush_on_sends, 1, UCS_OK};
        conn->inject_limit  = 0;
        ucs_status_t status = (is_puts ? conn->lane->iface->transport->settle
                                       : conn->carrier->flush)(conn->lane, &rounds->comp);
        if (status != UCS_INPROGRESS) {
            rounds->comp.count = 0;
            ucp_rounds_end(conn, rounds, status);
        }
        ucp_worker_rouse(conn->worker);
    }
    conn->is_observed |= !ucp_rounds_are_past(rounds, round);
    return ucp_rounds_are_past(rounds, round);
}

bool ucp_conn_settle_puts(ucp_conn_t *conn, uint32_t round)
{
    return ucp_rounds_reach(conn, &conn->order.puts, round);
}

bool ucp_conn_flush_sends(ucp_conn_t *conn, uint32_t round)
{
    return ucp_rounds_reach(conn, &conn->order.sends, round);
}

bool ucp_conn_needs_no_record(ucp_conn_t *conn)
{
    ucp_order_t *order = &conn->order;

    order->may_be_overtaken &= !ucs_list_is_empty(&order->issued) ||
                               order->puts.done != order->puts.begun ||
                               (order->writes_may_lag && order->writes_acked != order->writes_sent);
    return !order->may_be_overtaken &&
           (order->sends.begun != order->sends.asked || conn->carrier->flush == NULL);
}

bool ucp_conn_try_clean(ucp_conn_t *conn)
{
    const ucp_order_t *order = &conn->order;

    if (conn->status == UCS_OK && order->write_status == UCS_OK && ucp_conn_is_flushed(conn) &&
        order->sends.done == order->sends.begun && ucp_conn_is_confirmed(conn)) {
        ucp_conn_set_dirty(conn, false);
        ucs_list_del_init(&conn->order.dirty_link);
    }
    return !order->is_dirty;
}

/* Messages that no flush has covered count too, unless one of the two ends meant to leave. */
static bool ucp_conn_has_loss(const ucp_conn_t *conn)
{
    return conn->order.has_lost_work ||
           (conn->order.sends.done != conn->order.sends.begun &&
            !(conn->peer_flags & UCP_NOTICE_LEAVING) && !(conn->ep->flags & UCP_EP_CLOSED) &&
            !(conn->notice_flags & UCP_NOTICE_CLOSED));
}

/* A peer that left with nothing unfinished is no error, unless the caller asked to hear of it. */
static ucs_status_t ucp_flush_result(ucp_conn_t *conn, bool is_for_worker)
{
    ucs_status_t status = conn->order.write_status;

    conn->order.write_status = UCS_OK;
    if (status != UCS_OK) {
        ucs_error("the peer refused a put or an atomic operation: its region has been unmapped, or "
                  "the key is another peer's");
    } else if (conn->status != UCS_OK && (ucp_conn_has_loss(conn) ||
                                          (!is_for_worker && (conn->ep->flags & UCP_EP_WATCHED)))) {
        status = conn->status;
    }
    if (is_for_worker && conn->status != UCS_OK) {
        ucs_list_del_init(&conn->order.dirty_link);
    }
    return status;
}

void ucp_flush_hand_over_loss(ucp_conn_t *conn)
{
    if (!ucs_list_is_empty(&conn->order.dirty_link)) {
        ucs_list_del_init(&conn->order.dirty_link);
        if (conn->order.write_status != UCS_OK) {
            conn->worker->loss = conn->order.write_status;
        } else if (conn->status != UCS_ERR_CANCELED && ucp_conn_has_loss(conn)) {
            conn->worker->loss = conn->status;
        }
    }
}

/* Whether a flush that has only these to wait for is over. */
static bool ucp_flush_is_over(ucp_conn_t *conn, uint32_t writes, uint32_t puts, uint32_t sends)
{
    if (conn->status != UCS_OK) {
        return ucp_conn_has_ended(conn);
    }
    return ucp_conn_settle_puts(conn, puts) && ucp_conn_has_acked(conn, writes) &&
           ucp_conn_is_confirmed(conn) && ucp_conn_flush_sends(conn, sends);
}

void ucp_flush_progress(ucp_conn_t *conn)
{
    const ucp_order_t *order = &conn->order;

    while (!ucs_list_is_empty(&order->issued)) {
        ucp_request_t *marker = ucs_list_first(&order->issued, ucp_request_t, order);
        if (marker->state != UCP_STATE_FLUSHING) {
            return;
        }
        if (!marker->flush.has_target) {
            marker->flush.has_target = true;
            marker->flush.writes     = order->writes_sent;
            marker->flush.puts       = order->puts.begun;
            marker->flush.sends      = order->sends.begun;
        }
        if (!ucp_flush_is_over(conn, marker->flush.writes, marker->flush.puts,
                               marker->flush.sends)) {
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
    ucp_request_t *marker = ucs_list_first(&conn->order.issued, ucp_request_t, order);

    if (conn->worker->attention || conn->status != UCS_OK ||
        ucs_list_is_empty(&conn->order.issued) || conn->order.issued.prev != &marker->order ||
        marker->state != UCP_STATE_FLUSHING ||
        conn->order.writes_acked != conn->order.writes_sent || !ucp_conn_is_confirmed(conn) ||
        (conn->ep->flags & UCP_EP_CLOSED) || (conn->peer_flags & UCP_NOTICE_CLOSED)) {
        return;
    }
    conn->is_observed = false;
    ucp_flush_progress(conn);
}

static bool ucp_flush_must_wait(ucp_conn_t *conn)
{
    const ucp_order_t *order = &conn->order;

    return !ucs_list_is_empty(&order->issued) ||
           !ucp_flush_is_over(conn, order->writes_sent, order->puts.begun, order->sends.begun);
}

static void ucp_flush_add_marker(ucp_conn_t *conn, ucp_request_t *marker, bool is_for_worker)
{
    ucp_request_bind(marker, conn);
    marker->state               = UCP_STATE_FLUSHING;
    marker->flush.has_target    = false;
    marker->flush.is_for_worker = is_for_worker;
    ucs_list_add_tail(&conn->order.issued, &marker->order);
    conn->is_observed = true;
    ucp_conn_need_attention(conn);
}

/* Open MPI's windows flush by the old calls, and make progress only to wait for a request. Without
 * one now and then, a rank that polls its window would never serve the peer that it waits for. */
static uint32_t ucp_flush_flags(ucp_worker_t *worker, const ucp_request_param_t *param,
                                ucp_request_style_t style)
{
    bool should_wait = style == UCP_STYLE_SEND_NB && !worker->is_inert &&
                       !ucp_worker_is_in_callback(worker) &&
                       ++worker->old_flushes % UCP_OLD_FLUSHES_PER_WAIT == 0;

    return param->op_attr_mask | (should_wait ? UCP_OP_ATTR_FLAG_NO_IMM_CMPL : 0);
}

static UCS_NOINLINE ucs_status_ptr_t ucp_ep_flush_slow(ucp_ep_t *ep,
                                                       const ucp_request_param_t *param,
                                                       ucp_request_style_t style)
{
    UCP_WORKER_GUARD(ep->worker);
    ucp_conn_t *conn = ep->conn;
    uint32_t flags   = ucp_flush_flags(ep->worker, param, style);
    if (conn->order.is_dirty && !(flags & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) &&
        ucp_conn_try_clean(conn)) {
        return ucp_param_result(param, UCS_OK);
    }
    ucp_request_t *request = ucp_request_get(ep->worker, param, style);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucp_data_init_bytes(&request->data, NULL, 0);
    if (!conn->order.is_dirty || ep->worker->is_inert) {
        ucp_request_complete(request, UCS_OK);
    } else if (ucp_flush_must_wait(conn)) {
        ucp_flush_add_marker(conn, request, false);
    } else {
        ucp_request_complete(request, ucp_flush_result(conn, false));
        ucp_conn_try_clean(conn);
    }
    return ucp_request_return(request, flags);
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    ucs_full_fence();
    if (!ucp_ep_is_dirty(ep) && !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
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
    child->callback.send = ucp_request_on_child;
    child->user_data     = parent;
    parent->children++;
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
    request->state    = UCP_STATE_FLUSHING;
    request->children = 1;
    request->result   = worker->loss;
    worker->loss      = UCS_OK;
    ucs_list_for_each(ucp_conn_t, conn, &worker->dirty, order.dirty_link) {
        if (worker->is_inert) {
            break;
        }
        ucs_status_t status = ucp_flush_add_child(conn, request);
        request->result     = request->result == UCS_OK ? status : request->result;
    }
    ucp_request_on_child(NULL, UCS_OK, request);
    return ucp_request_return(request, ucp_flush_flags(worker, param, style));
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param)
{
    ucs_full_fence();
    if (!worker->is_locking && ucs_list_is_empty(&worker->dirty) && worker->loss == UCS_OK &&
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
