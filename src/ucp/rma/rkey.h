/* Remote keys. */
#ifndef UCP_RMA_RKEY_H_
#define UCP_RMA_RKEY_H_

#include <ucp/core/ep.h>

typedef struct ucp_rkey {
    char *local;       /* where this process sees the region, or NULL */
    uint64_t readable; /* its length if it can be read there, else 0 */
    uint64_t writable;
    ucp_region_t region;
    bool is_attached;
    unsigned num_keys;
    ucp_wire_key_t keys[];
} ucp_rkey_t;

#endif
