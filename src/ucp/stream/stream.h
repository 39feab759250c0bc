/* Byte streams, one in each direction of a connection. */
#ifndef UCP_STREAM_STREAM_H_
#define UCP_STREAM_STREAM_H_

#include <ucp/core/conn.h>

void ucp_stream_handle_data(uct_lane_t *lane, const void *data, size_t length);

/* Ends the posted receives. Data that has arrived can still be read. */
void ucp_stream_fail(ucp_conn_t *conn);

/* Cancels the posted receives and drops the data. */
void ucp_stream_close(ucp_conn_t *conn);

/* Lists the endpoint for ucp_stream_worker_poll if, and only if, it has data for its owner. */
void ucp_stream_update_ready(ucp_conn_t *conn);

#endif
