/* Sends what no public call would, past the protocols. In C, as the library's inner headers are. */
#ifndef TEST_UCP_RAW_H
#define TEST_UCP_RAW_H

#include <ucp/api/ucp.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The endpoint has its lane. */
ucs_status_t raw_send(ucp_ep_h ep, uint8_t id, const void *data, size_t length);

// Moves a client's dial into the past.
void raw_age_handshake(ucp_ep_h client, uint64_t nanoseconds);

size_t raw_kept_for_replay(ucp_ep_h ep);

#ifdef __cplusplus
}
#endif

#endif
