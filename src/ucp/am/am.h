/* Active messages. On the wire the user's header follows the data, so that the data starts where a
 * descriptor's does, aligned. */
#ifndef UCP_AM_AM_H_
#define UCP_AM_AM_H_

#include <ucp/core/conn.h>

#define UCP_AM_MAX_HEADER (8 * UCS_KIB)
#define UCP_AM_MAX_ID     UINT16_MAX

void ucp_am_handle_whole(uct_lane_t *lane, const void *data, size_t length);
void ucp_am_handle_first(uct_lane_t *lane, const void *data, size_t length);
void ucp_am_open_sink(ucp_conn_t *conn, const void *header, size_t length);

#endif
