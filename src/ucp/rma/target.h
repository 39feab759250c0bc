/* The target's side of one-sided operations that come as messages. */
#ifndef UCP_RMA_TARGET_H_
#define UCP_RMA_TARGET_H_

#include <uct/api/uct.h>

void ucp_target_handle_put(uct_lane_t *lane, const void *data, size_t length);
void ucp_target_handle_get(uct_lane_t *lane, const void *data, size_t length);
void ucp_target_handle_atomic(uct_lane_t *lane, const void *data, size_t length);

#endif
