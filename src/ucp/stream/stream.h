/* Byte streams, one in each direction of a connection.
 *
 * A sender goes only as far as the receiver's notices allow. The receiver keeps that credit a
 * window ahead of what has arrived, until its worker holds too much that is unread. Sends that are
 * out of credit wait in a queue of their own, so that the connection's other messages pass them. */
#ifndef UCP_STREAM_STREAM_H_
#define UCP_STREAM_STREAM_H_

#include <ucp/core/conn.h>

void ucp_stream_init(ucp_conn_t *conn);
void ucp_stream_cleanup(ucp_conn_t *conn);

void ucp_stream_handle_data(uct_lane_t *lane, const void *data, size_t length);

/* Ends the posted receives. Data that has arrived can still be read. */
void ucp_stream_fail(ucp_conn_t *conn);

/* Cancels the posted receives and drops the data. */
void ucp_stream_close(ucp_conn_t *conn);

/* Lists the endpoint for ucp_stream_worker_poll if, and only if, it has data for its owner. */
void ucp_stream_update_ready(ucp_conn_t *conn);

#endif
