/* Mappings of peers' memory and registrations of our own, kept for their next use.
 *
 * Each keeps device memory from being freed, and nothing tells us of a free or of a peer's death.
 * So an entry goes once nobody has used it for a while. A thread of our own sees to that: it works
 * while the application makes no progress, and may wait for kernels, which progress must not. */
#ifndef UCS_GPU_CACHE_H_
#define UCS_GPU_CACHE_H_

#include "gpu.h"

#include <ucs/datastruct/hash.h>
#include <ucs/time/clock.h>

BEGIN_C_DECLS

#define UCS_GPU_MAX_UNUSED 256 /* entries; beyond that the oldest go at once */

typedef struct {
    const void *owner; /* a driver's context, or a domain */
    uint64_t words[4];
} ucs_gpu_key_t;

typedef struct ucs_gpu_entry {
    ucs_hash_node_t node;
    ucs_list_t link; /* among the unused, the oldest first */
    ucs_gpu_key_t key;
    unsigned users;
    ucs_time_t expiry;
    void (*destroy)(struct ucs_gpu_entry *entry); /* frees it, too */
} ucs_gpu_entry_t;

/* NULL, or an entry that is held until ucs_gpu_cache_put. */
ucs_gpu_entry_t *ucs_gpu_cache_get(const ucs_gpu_key_t *key);

/* The entry has its key and `destroy`, and is held. */
void ucs_gpu_cache_add(ucs_gpu_entry_t *entry);
void ucs_gpu_cache_hold(ucs_gpu_entry_t *entry);

/* An entry that this leaves unused lasts for `lifetime`. */
void ucs_gpu_cache_put(ucs_gpu_entry_t *entry, ucs_time_t lifetime);

/* The entry will not be found again. */
void ucs_gpu_cache_forget(ucs_gpu_entry_t *entry);

/* Returns once every unused entry is destroyed. */
void ucs_gpu_cache_purge(void);

END_C_DECLS

#endif
