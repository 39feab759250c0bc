/* Byte streams, one in each direction of a connection.
 *
 * A sender goes only as far as the receiver's notices allow. The receiver keeps that credit a
 * window ahead of what has arrived, until its worker holds too much that is unread. Sends that are
 * out of credit wait in a queue of their own, so that the connection's other messages pass them. */
#ifndef UCP_STREAM_STREAM_H_
#define UCP_STREAM_STREAM_H_

#include <ucp/conn/conn.h>

/* What a connection has of them, from the first use. */
typedef struct ucp_stream {
    ucp_conn_t *conn;
    ucs_list_t data;
    ucs_list_t receives;
    ucs_list_t link; /* among the worker's with data */
    uint64_t sent;   /* these count from the start, as ucp_stream_cost does */
    uint64_t arrived;
} ucp_stream_t;

extern const ucp_feature_t ucp_stream_feature;

#endif
