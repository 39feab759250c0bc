/* Receiving tagged messages. */
#ifndef UCP_TAG_RECV_H_
#define UCP_TAG_RECV_H_

#include <ucp/core/conn.h>

void ucp_tag_handle_whole(uct_lane_t *lane, const void *data, size_t length);
char *ucp_tag_handle_burst(uct_lane_t *lane, const uct_burst_t *burst);
void ucp_tag_handle_first(uct_lane_t *lane, const void *data, size_t length);
void ucp_tag_handle_rts(uct_lane_t *lane, const void *data, size_t length);

/* Points the connection's sink at a receive or a descriptor. `length` is the first fragment's. */
void ucp_tag_open_sink(ucp_conn_t *conn, const void *header, size_t length);

/* Ends the receive that matched a descriptor while it was partial, if one did. */
void ucp_tag_on_whole(ucp_conn_t *conn, ucp_desc_t *desc);

/* urgent.c */
void ucp_tag_note_urgent(ucp_conn_t *conn, ucp_desc_t *desc);
void ucp_tag_attend_urgent(ucp_conn_t *conn);

#endif
