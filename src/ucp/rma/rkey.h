/* Remote keys. */
#ifndef UCP_RMA_RKEY_H_
#define UCP_RMA_RKEY_H_

#include <ucp/conn/ep.h>

typedef struct ucp_rkey {
    char *local;       /* where this process sees the region, or NULL */
    uint64_t readable; /* its length if it can be read there, else 0 */
    uint64_t writable;
    uint64_t shared; /* its length if peers on this host run their atomics on it too, else 0 */
    ucs_gpu_watch_t gpu_watch; /* a copy of the worker's */
    const bool *has_ended;     /* the peer has unmapped what is attached */
    ucp_region_t region;
    struct ucp_gpu_window *window; /* NULL unless it is device memory that may be mapped */
    const ucp_ep_t *ep;            /* that it was unpacked for; only to compare */
    ucp_context_t *context;
    ucp_mem_t *own; /* the region, while `local` is this context's own memory */
    ucs_list_t own_link;
    char *attached;      /* a peer's allocation, or NULL */
    uint8_t own_fetches; /* counts, under the worker's lock */
    unsigned num_keys;
    ucp_wire_key_t keys[];
} ucp_rkey_t;

UCS_INLINE bool ucp_rkey_has_ended(const ucp_rkey_t *rkey)
{
    return __atomic_load_n(rkey->has_ended, __ATOMIC_RELAXED);
}

/* Where this process sees the region. With NULL, operations go to the target. */
UCS_INLINE char *ucp_rkey_mapping(const ucp_rkey_t *rkey)
{
    return ucp_rkey_has_ended(rkey) ? NULL : rkey->local;
}

/* Keys that point straight at the region reach it no more. The caller holds regions_lock. */
void ucp_rkeys_revoke(ucp_mem_t *mem);

#endif
