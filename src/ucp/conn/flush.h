/* Flushes and fences. A flush is a marker among a connection's issued operations. A fence only
 * counts: an operation that finds the count changed waits for those before it. */
#ifndef UCP_CONN_FLUSH_H_
#define UCP_CONN_FLUSH_H_

#include "conn.h"

/* Ends the markers that nothing is ahead of. */
void ucp_flush_progress(ucp_conn_t *conn);

/* For a notice that has just come: ends a flush at once, if nothing else waits for the peer. */
void ucp_flush_end_if_alone(ucp_conn_t *conn);

/* For a dead connection: what it lost is left for the worker's next flush. */
void ucp_flush_hand_over_loss(ucp_conn_t *conn);

UCS_INLINE void ucp_conn_set_dirty(ucp_conn_t *conn, bool is_dirty)
{
    __atomic_store_n(&conn->order.is_dirty, is_dirty, __ATOMIC_RELEASE);
}

/* Needs no lock: another thread can change it only for operations that are not the caller's. */
UCS_INLINE bool ucp_ep_is_dirty(const ucp_ep_t *ep)
{
    return __atomic_load_n(&__atomic_load_n(&ep->conn, __ATOMIC_ACQUIRE)->order.is_dirty,
                           __ATOMIC_ACQUIRE);
}

UCS_INLINE void ucp_conn_mark_dirty(ucp_conn_t *conn)
{
    if (!conn->order.is_dirty) {
        ucp_conn_set_dirty(conn, true);
        conn->order.clean_epoch  = conn->worker->fence_epoch;
        conn->order.fence_writes = conn->order.writes_sent;
        ucs_list_add_tail(&conn->worker->dirty, &conn->order.dirty_link);
    }
}

/* From here on, messages heed fences. */
UCS_INLINE void ucp_conn_note_overtakable(ucp_conn_t *conn)
{
    conn->order.may_be_overtaken = true;
    conn->inject_limit           = 0;
}

/* A message has gone that nothing will acknowledge, so the next flush must ask the lane. */
UCS_INLINE void ucp_conn_note_sent(ucp_conn_t *conn)
{
    if (ucp_conn_can_send(conn) && conn->carrier->flush != NULL) {
        ucp_rounds_note(&conn->order.sends);
        ucp_conn_mark_dirty(conn);
    }
}

/* Whether a message can go with no look at fences, and no ucp_conn_note_sent. */
bool ucp_conn_needs_no_record(ucp_conn_t *conn);

/* These say whether that round is confirmed. If not, the connection is attended when it may be. */
bool ucp_conn_settle_puts(ucp_conn_t *conn, uint32_t round);
bool ucp_conn_flush_sends(ucp_conn_t *conn, uint32_t round);

UCS_INLINE bool ucp_conn_has_open_writes(const ucp_conn_t *conn)
{
    return conn->order.writes_acked != conn->order.writes_sent ||
           conn->order.puts.done != conn->order.puts.begun;
}

UCS_INLINE bool ucp_conn_is_flushed(const ucp_conn_t *conn)
{
    return ucs_list_is_empty(&conn->order.issued) && !ucp_conn_has_open_writes(conn);
}

/* Clients, and callers that handle failure, flush a new endpoint to learn whether it connects. */
UCS_INLINE bool ucp_conn_wants_proof(const ucp_conn_t *conn)
{
    return (conn->ep->channel & UCP_CHANNEL_CLIENT_SERVER) || (conn->ep->flags & UCP_EP_WATCHED);
}

UCS_INLINE bool ucp_conn_is_confirmed(const ucp_conn_t *conn)
{
    return (conn->ep->flags & UCP_EP_REACHED) || !ucp_conn_wants_proof(conn);
}

/* Whether it has failed, and holds no buffer of the caller's. */
UCS_INLINE bool ucp_conn_has_ended(const ucp_conn_t *conn)
{
    return conn->state >= UCP_CONN_TORN_DOWN && ucs_list_is_empty(&conn->canceled);
}

/* Whether the peer has acknowledged its first `writes` writes. */
UCS_INLINE bool ucp_conn_has_acked(const ucp_conn_t *conn, uint32_t writes)
{
    return conn->order.writes_sent - writes >= conn->order.writes_sent - conn->order.writes_acked;
}

/* Whether an operation issued at `epoch` may start. `request` is NULL for one that is not among the
 * issued. Messages stay in order, so one need not wait for the writes before it. */
UCS_INLINE bool ucp_fence_allows(ucp_conn_t *conn, const ucp_request_t *request, uint64_t epoch,
                                 bool by_message)
{
    if (epoch > conn->order.clean_epoch) {
        if (conn->order.issued.next != (request != NULL ? &request->order : &conn->order.issued) ||
            !ucp_conn_settle_puts(conn, conn->order.puts.begun)) {
            return false;
        }
        conn->order.clean_epoch  = epoch;
        conn->order.fence_writes = conn->order.writes_sent;
    }
    return (by_message && !conn->order.writes_may_lag) ||
           ucp_conn_has_acked(conn, conn->order.fence_writes);
}

/* Takes a connection with nothing under way off the worker's list, and says whether it is off. */
bool ucp_conn_try_clean(ucp_conn_t *conn);

#endif
