/* Remote keys. */
#ifndef UCP_RMA_RKEY_H_
#define UCP_RMA_RKEY_H_

#include <ucp/core/ep.h>

typedef struct ucp_rkey {
    char *local;       /* where this process sees the region, or NULL */
    uint64_t readable; /* its length if it can be read there, else 0 */
    uint64_t writable;
    uint64_t shared; /* its length if peers on this host run their atomics on it too, else 0 */
    ucp_region_t region;
    bool is_attached;
    uint8_t own_fetches; /* counts, under the worker's lock */
    unsigned num_keys;
    ucp_wire_key_t keys[];
} ucp_rkey_t;

#endif
