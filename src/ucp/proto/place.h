/* Tells a transport that reads from a stream where a large payload belongs, which saves a copy. */
#ifndef UCP_PROTO_PLACE_H_
#define UCP_PROTO_PLACE_H_

#include <uct/api/uct.h>

void *ucp_on_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                   size_t length);
void ucp_on_placed(uct_lane_t *lane);

#endif
