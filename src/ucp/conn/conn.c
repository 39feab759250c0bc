/* A connection's life, and its notices. */
#include "flush.h"

#include <ucs/gpu/queue.h>

#include <stdlib.h>

/* Alarms ring together, since each tick looks at them all. */
#define UCP_ALARM_GRAIN UCS_BIT(25)

const ucp_conn_t ucp_conn_unused;

static const struct {
    const char *name;
    unsigned next; /* a bit for each state that may follow */
} ucp_conn_steps[] = {
    [UCP_CONN_IDLE]       = {"idle", UCS_BIT(UCP_CONN_CONNECTING) | UCS_BIT(UCP_CONN_DRAINING)},
    [UCP_CONN_CONNECTING] = {"connecting", UCS_BIT(UCP_CONN_IDLE) | UCS_BIT(UCP_CONN_OPEN) |
                                               UCS_BIT(UCP_CONN_DRAINING)},
    [UCP_CONN_OPEN]       = {"connected", UCS_BIT(UCP_CONN_DRAINING)},
    [UCP_CONN_DRAINING]   = {"draining", UCS_BIT(UCP_CONN_ABORTED)},
    [UCP_CONN_ABORTED]    = {"aborted", UCS_BIT(UCP_CONN_TORN_DOWN)},
    [UCP_CONN_TORN_DOWN]  = {"torn down", UCS_BIT(UCP_CONN_DEAD)},
    [UCP_CONN_DEAD]       = {"dead", 0},
};

void ucp_conn_step(ucp_conn_t *conn, ucp_conn_state_t next)
{
    ucs_assert(ucp_conn_steps[conn->state].next & UCS_BIT(next));
    ucs_assert((next >= UCP_CONN_DRAINING) == (conn->status != UCS_OK));
    ucs_assert(next == UCP_CONN_DRAINING || next == UCP_CONN_ABORTED ||
               (conn->lane != NULL) == (next == UCP_CONN_CONNECTING || next == UCP_CONN_OPEN));
    ucs_assert(next < UCP_CONN_TORN_DOWN ||
               (ucs_list_is_empty(&conn->pending) && ucs_list_is_empty(&conn->bulk) &&
                ucs_list_is_empty(&conn->waiting)));
    ucs_assert(next != UCP_CONN_DEAD ||
               (conn->num_lanes == 0 && ucs_list_is_empty(&conn->canceled)));
    conn->state = (uint8_t)next;
    ucp_conn_refresh(conn);
}

const char *ucp_conn_state_name(const ucp_conn_t *conn)
{
    return ucp_conn_steps[conn->state].name;
}

void ucp_conn_raise(ucp_conn_t *conn, ucp_conn_event_t event)
{
    ucp_features_call(conn->worker, on[event], conn);
}

ucp_conn_t *ucp_conn_create(ucp_ep_t *ep)
{
    ucp_conn_t *conn = calloc(1, sizeof(*conn));

    if (conn == NULL || (conn->id = ucs_idtable_insert(&ep->worker->conn_ids, conn)) == 0) {
        free(conn);
        return NULL;
    }
    conn->worker       = ep->worker;
    conn->ep           = ep;
    conn->serial       = 1 + ep->worker->conn_serial++ % UCP_CHANNEL_SERIAL_MAX;
    conn->num_places   = 1;
    conn->notice_due   = true;
    conn->notice_flags = ep->flags & UCP_EP_WATCHED ? UCP_NOTICE_WATCHED : 0;
    conn->credit       = UCP_FIRST_CREDIT;
    conn->granted =
        ucs_max(ucs_min(ep->worker->context->config.max_unexpected, UCP_FIRST_CREDIT), 1);
    ucs_list_t *lists[] = {&conn->pending,          &conn->bulk,       &conn->held,
                           &conn->waiting,          &conn->needy_link, &conn->order.issued,
                           &conn->order.dirty_link, &conn->alarm_link};
    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_init(lists[i]);
    }
    /* Direct one-sided operations look at it with no lock. */
    __atomic_store_n(&ep->conn, conn, __ATOMIC_RELEASE);
    return conn;
}

void ucp_conn_free(ucp_conn_t *conn)
{
    ucp_conn_raise(conn, UCP_EVENT_FREED);
    ucs_idtable_retire(&conn->worker->conn_ids, conn->id);
    ucs_list_del(&conn->order.dirty_link);
    ucs_list_del(&conn->needy_link);
    ucs_list_del(&conn->alarm_link);
    if (conn->rails.lost != 0) {
        conn->worker->lost_links[conn->rails.lost - 1]--;
    }
    if (conn->num_places > 1) {
        free((void *)conn->places);
    }
    ucp_conn_end_dialing(conn);
    free(conn->sink);
    free(conn);
}

void ucp_worker_visit_conns(ucp_worker_t *worker, void (*visit)(ucp_conn_t *))
{
    for (uint32_t i = 0; i < worker->conn_ids.capacity; i++) {
        if (worker->conn_ids.slots[i].object != NULL) {
            visit(worker->conn_ids.slots[i].object);
        }
    }
}

ucs_status_t ucp_ep_open_slow(ucp_ep_t *ep)
{
    if (ep->flags & UCP_EP_DEPARTED) {
        return UCS_ERR_CONNECTION_RESET;
    }
    ucp_conn_t *conn = ucp_ep_is_used(ep) ? ep->conn : ucp_conn_create(ep);
    if (conn == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (conn->state == UCP_CONN_IDLE && ep->address != NULL &&
        ucs_list_is_empty(&conn->alarm_link)) {
        ucp_conn_connect(conn);
        ucp_worker_rouse(ep->worker);
    } else if (conn->status != UCS_OK && !conn->order.has_lost_work && ep->on_error == NULL &&
               (ep->flags & (UCP_EP_WATCHED | UCP_EP_OWNED)) == UCP_EP_OWNED) {
        ucs_error("cannot send to a peer that has exited or cannot be reached (%s)",
                  ucs_status_string(conn->status));
        conn->order.has_lost_work = true;
    }
    return conn->status;
}

void ucp_conn_refresh(ucp_conn_t *conn)
{
    conn->inject_limit = 0;
    if (ucp_conn_can_send(conn) && ucs_list_is_empty(&conn->pending) &&
        conn->lane->max_inject > 0 && !(conn->peer_flags & UCP_NOTICE_THROTTLE) &&
        ucp_conn_needs_no_record(conn)) {
        conn->inject_limit =
            (uint32_t)ucs_min(conn->lane->max_inject + 1, conn->path.rndv_threshold);
    }
}

void ucp_conn_configure(ucp_conn_t *conn)
{
    for (unsigned i = 0; i < conn->num_places; i++) {
        if (ucp_conn_lane_at(conn, i) != NULL) {
            ucp_conn_lane_at(conn, i)->watched =
                ucp_conn_is_watched(conn) || conn->failover != NULL;
        }
    }
    if (conn->lane != NULL) {
        conn->path = ucp_path_describe(&conn->worker->context->config, conn->lane->iface,
                                       conn->lane, conn->ep->address);
        /* What a lost lane had copied could not be sent again. */
        conn->path.max_put_inject = conn->failover != NULL ? 0 : conn->path.max_put_inject;
    }
    ucp_conn_refresh(conn);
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

void ucp_conn_land_puts(ucp_conn_t *conn)
{
    ucp_order_t *order = &conn->order;

    if (ucs_unlikely(order->landing != NULL)) {
        if (ucs_gpu_queue_settle(order->landing, order->landing_since) != UCS_OK) {
            order->refused_write = UCS_ERR_IO_ERROR;
        }
        order->landing = NULL;
    }
}

ucs_status_t ucp_conn_send_notice(ucp_conn_t *conn)
{
    ucp_conn_land_puts(conn);
    ucp_wire_notice_t notice = {UCP_WIRE_VERSION,
                                conn->notice_flags,
                                conn->order.refused_write,
                                conn->order.writes_done,
                                conn->serial,
                                conn->rails.told_era,
                                conn->granted};
    ucs_status_t status = ucp_conn_send(conn, UCP_MSG_NOTICE, &notice, sizeof(notice), NULL, 0);

    if (status == UCS_OK) {
        conn->notice_due          = false;
        conn->order.refused_write = UCS_OK;
        if (conn->state == UCP_CONN_CONNECTING) {
            conn->ep->flags |= UCP_EP_REACHED;
            ucp_conn_step(conn, UCP_CONN_OPEN);
            if (ucp_conn_wants_proof(conn)) {
                ucp_conn_note_sent(conn);
            }
            ucp_conn_configure(conn);
            ucp_conn_warn_of_fallback(conn);
            ucp_conn_raise(conn, UCP_EVENT_OPENED);
            if (conn->dialing != NULL && conn->dialing->tried == NULL) {
                ucp_conn_end_dialing(conn);
            }
        }
    } else if (status != UCS_ERR_NO_RESOURCE) {
        ucp_conn_fail(conn, status);
    }
    return status;
}

static void ucp_conn_handle_notice(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_notice_t *notice = data;
    ucp_conn_t *conn                = lane->owner;

    if (length != sizeof(*notice) || notice->version != UCP_WIRE_VERSION ||
        notice->write_status > UCS_OK || notice->write_status <= UCS_ERR_LAST) {
        ucp_conn_reject_message(conn, "notice");
        return;
    }
    if ((conn->peer_serial != 0 && conn->peer_serial != notice->serial) ||
        notice->writes_done - conn->order.writes_acked >
            conn->order.writes_sent - conn->order.writes_acked) {
        /* The peer is counting for another connection on this channel, so one of them has ended. */
        ucp_conn_abort(conn, UCS_ERR_CONNECTION_RESET);
        return;
    }
    conn->order.writes_acked = notice->writes_done;
    conn->peer_serial        = notice->serial;
    conn->credit             = notice->stream_credit;
    if (ucs_unlikely(notice->era != conn->rails.peer_era)) {
        conn->rails.peer_era = notice->era;
        ucp_conn_need_attention(conn);
    }
    if (ucs_unlikely(notice->write_status != UCS_OK)) {
        conn->order.write_status = notice->write_status;
    }
    if (ucs_unlikely(notice->flags != conn->peer_flags)) {
        conn->peer_flags = notice->flags;
        conn->is_observed |= (notice->flags & UCP_NOTICE_CLOSED) != 0;
        ucp_conn_configure(conn);
    }
    ucp_flush_end_if_alone(conn);
    if (conn->is_observed || !ucs_list_is_empty(&conn->held)) {
        ucp_conn_need_attention(conn);
    }
}

void ucp_conn_set_alarm(ucp_conn_t *conn, ucs_time_t when)
{
    conn->alarm_at = ucs_align_up(when, UCP_ALARM_GRAIN);
    ucs_list_del(&conn->alarm_link);
    ucs_list_add_tail(&conn->worker->alarms, &conn->alarm_link);
    uct_poller_schedule(&conn->worker->alarm_clock, conn->alarm_at);
    ucp_worker_rouse(conn->worker);
}

static unsigned ucp_alarm_tick(uct_poller_t *poller, ucs_time_t now)
{
    ucp_worker_t *worker = ucs_container_of(poller, ucp_worker_t, alarm_clock);
    unsigned count       = 0;
    ucs_list_t alarms;

    ucs_list_init(&alarms);
    ucs_list_splice_tail(&alarms, &worker->alarms);
    while (!ucs_list_is_empty(&alarms)) {
        ucp_conn_t *conn = ucs_list_first(&alarms, ucp_conn_t, alarm_link);
        ucs_list_del_init(&conn->alarm_link);
        if (conn->status == UCS_OK && conn->alarm_at > now) {
            ucp_conn_set_alarm(conn, conn->alarm_at);
        } else if (conn->status == UCS_OK) {
            ucp_conn_raise(conn, UCP_EVENT_ALARM);
            count++;
        }
    }
    return count;
}

static ucs_status_t ucp_alarm_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    *deadline = ucs_min(*deadline, poller->next_tick);
    return UCS_OK;
}

static void ucp_alarm_init(ucp_worker_t *worker)
{
    static const uct_poller_ops_t ops = {NULL, ucp_alarm_tick, ucp_alarm_arm};

    ucs_list_init(&worker->alarms);
    uct_poller_add(&worker->uct, &worker->alarm_clock, &ops);
}

static void ucp_conn_dial_again(ucp_conn_t *conn)
{
    if (conn->state == UCP_CONN_IDLE && conn->ep->address != NULL) {
        ucp_conn_connect(conn);
    }
}

const ucp_feature_t ucp_conn_feature = {
    .worker_init = ucp_alarm_init,
    .on          = {[UCP_EVENT_ALARM] = ucp_conn_dial_again},
    .messages    = (const ucp_message_kind_t[]){{UCP_MSG_NOTICE, ucp_conn_handle_notice}, {0}},
};
