/* Flushes and fences. A flush is a marker among a connection's issued operations. A fence only
 * counts: an operation that finds the count changed waits for those before it. */
#ifndef UCP_RMA_FLUSH_H_
#define UCP_RMA_FLUSH_H_

#include <ucp/core/conn.h>

/* Ends the markers that nothing is ahead of. */
void ucp_flush_progress(ucp_conn_t *conn);

/* For a notice that has just come: ends a flush at once, if nothing else waits for the peer. */
void ucp_flush_end_if_alone(ucp_conn_t *conn);

/* Whether the peer has acknowledged its first `writes` writes. */
UCS_INLINE bool ucp_conn_has_acked(const ucp_conn_t *conn, uint32_t writes)
{
    return conn->writes_sent - writes >= conn->writes_sent - conn->writes_acked;
}

/* Whether an operation issued at `epoch` may start. `request` is NULL for one that is not among the
 * issued. Messages stay in order, so one need not wait for the writes before it. */
UCS_INLINE bool ucp_fence_allows(ucp_conn_t *conn, const ucp_request_t *request, uint64_t epoch,
                                 bool by_message)
{
    if (epoch > conn->clean_epoch) {
        if (conn->issued.next != (request != NULL ? &request->order : &conn->issued)) {
            return false;
        }
        conn->clean_epoch  = epoch;
        conn->fence_writes = conn->writes_sent;
    }
    return by_message || ucp_conn_has_acked(conn, conn->fence_writes);
}

/* Takes a connection with nothing under way off the worker's list. */
void ucp_conn_try_clean(ucp_conn_t *conn);

#endif
