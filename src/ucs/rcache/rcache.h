/* A bounded cache of memory registrations that is never stale.
 *
 * A registration pins pages, not addresses. So a region is kept for reuse only while something
 * reports its unmapping: the application (ucm_vm_munmap), or else userfaultfd. Other memory is
 * registered for each use. Every call may come from any thread. */
#ifndef UCS_RCACHE_RCACHE_H_
#define UCS_RCACHE_RCACHE_H_

#include <ucs/datastruct/list.h>
#include <ucs/rcache/range_tree.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

typedef struct ucs_rcache ucs_rcache_t;

/* The user extends this, as its first member. */
typedef struct {
    ucs_range_node_t node; /* its range is whole pages */
    unsigned access;       /* the user's bits; a region serves any subset of them */
    const void *owner;     /* it serves this owner only; NULL is an owner like the others */
    bool is_reusable;      /* `reg` may clear it */

    /* The cache's own. */
    bool is_registered;
    bool is_watched; /* by userfaultfd */
    bool is_held;
    unsigned references;
    ucs_list_t link;
} ucs_rcache_region_t;

typedef struct {
    size_t region_size;
    /* Both run under the cache's lock. UCS_ERR_NO_MEMORY makes the cache evict and try again. */
    ucs_status_t (*reg)(void *arg, ucs_rcache_region_t *region);
    void (*dereg)(void *arg, ucs_rcache_region_t *region);
    void *arg;
    size_t max_regions; /* bounds on what is kept while idle; 0 turns reuse off */
    size_t max_bytes;
    bool may_watch; /* with userfaultfd */
} ucs_rcache_params_t;

typedef enum {
    UCS_RCACHE_FIND,     /* registers nothing */
    UCS_RCACHE_FOR_KEEP, /* registers only what can be reused */
    UCS_RCACHE_FOR_USE,
    UCS_RCACHE_HOLD /* a new region, whose memory stays mapped until ucs_rcache_release */
} ucs_rcache_mode_t;

/* NULL without memory. */
ucs_rcache_t *ucs_rcache_create(const ucs_rcache_params_t *params);

/* Every region has been put. */
void ucs_rcache_destroy(ucs_rcache_t *cache);

/* A region that covers `length` bytes, at least 1. UCS_ERR_NO_ELEM if `mode` forbids one. */
ucs_status_t ucs_rcache_get(ucs_rcache_t *cache, const void *address, size_t length,
                            unsigned access, const void *owner, ucs_rcache_mode_t mode,
                            ucs_rcache_region_t **region_p);
void ucs_rcache_put(ucs_rcache_t *cache, ucs_rcache_region_t *region);

/* The put of a held region. */
void ucs_rcache_release(ucs_rcache_t *cache, ucs_rcache_region_t *region);

/* Deregisters an owner's regions now. Those in use must still be put. */
void ucs_rcache_revoke(ucs_rcache_t *cache, const void *owner);

/* Deregisters the idle regions of every cache in the process, which share one limit on locked
 * memory. False if there were none. */
bool ucs_rcache_evict_all(void);

END_C_DECLS

#endif
