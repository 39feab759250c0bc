/* A bounded cache of memory registrations that is never stale.
 *
 * A registration pins pages, not addresses. So a region is kept for reuse only while something
 * reports its unmapping: the application (ucm_vm_munmap), or else userfaultfd. Other memory is
 * registered for each use. Every call may come from any thread.
 *
 * A region's structure stays a region's until the cache is destroyed. So a caller may remember one
 * that it has put, and ask for it again with no lock. */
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
    bool is_watched;  /* by userfaultfd */
    unsigned asked;   /* `access`, before `reg` added to it */
    unsigned holders; /* a bit for each */
    unsigned given_up;
    ucs_list_t link;
    /* These two change with no lock. */
    bool is_recent;
    unsigned references; /* one is the cache's, while the region is reusable */
} ucs_rcache_region_t;

typedef struct {
    size_t region_size;
    /* Both run under the cache's lock. UCS_ERR_NO_MEMORY makes the cache evict and try again. */
    ucs_status_t (*reg)(void *arg, ucs_rcache_region_t *region);
    void (*dereg)(void *arg, ucs_rcache_region_t *region);
    void *arg;
    size_t max_regions; /* bounds on what is kept for reuse; 0 turns that off */
    size_t max_bytes;
    bool may_watch; /* with userfaultfd */
} ucs_rcache_params_t;

typedef enum {
    /* These two pass over memory whose reuse costs a system call. */
    UCS_RCACHE_FIND,     /* registers nothing */
    UCS_RCACHE_FOR_KEEP, /* registers only what can be reused */
    UCS_RCACHE_FOR_USE
} ucs_rcache_mode_t;

/* At least 1 byte. */
typedef struct {
    const void *address;
    size_t length;
    unsigned access;
    const void *owner;
    ucs_rcache_mode_t mode;
} ucs_rcache_query_t;

/* NULL without memory. */
ucs_rcache_t *ucs_rcache_create(const ucs_rcache_params_t *params);

/* Every region has been put or released. */
void ucs_rcache_destroy(ucs_rcache_t *cache);

/* Whether ordinary memory can be kept for reuse. */
bool ucs_rcache_can_reuse(const ucs_rcache_t *cache);

/* *region_p is NULL or an earlier answer, which is tried first, with no lock. It is left alone on
 * failure. UCS_ERR_NO_ELEM if the mode forbids a region. */
ucs_status_t ucs_rcache_get(ucs_rcache_t *cache, const ucs_rcache_query_t *query,
                            ucs_rcache_region_t **region_p);
/* Takes no lock, unless it deregisters. */
void ucs_rcache_put(ucs_rcache_t *cache, ucs_rcache_region_t *region);

/* A region whose memory stays mapped until its release. No `get` shares it, so the release ends its
 * keys at once. Different holders, each a bit, share the region of one range. */
ucs_status_t ucs_rcache_hold(ucs_rcache_t *cache, const ucs_rcache_query_t *query, unsigned holder,
                             ucs_rcache_region_t **region_p);
void ucs_rcache_release(ucs_rcache_t *cache, ucs_rcache_region_t *region, unsigned holder);

/* Deregisters an owner's idle regions, and if told to those in use, which must still be put. */
void ucs_rcache_revoke(ucs_rcache_t *cache, const void *owner, bool includes_used);

/* One user, who must still put the region, wants it deregistered; or, just before that put, no
 * longer. That happens in the first ucs_rcache_try_revoke at which every user wants it. */
void ucs_rcache_give_up(ucs_rcache_t *cache, ucs_rcache_region_t *region, bool wants_it);
bool ucs_rcache_try_revoke(ucs_rcache_t *cache, ucs_rcache_region_t *region);

/* Unpins what has been unmapped or exceeds the bounds. It costs little if there is nothing. */
void ucs_rcache_tidy(ucs_rcache_t *cache);

/* Deregisters the idle regions of every cache in the process, which share one limit on locked
 * memory. False if there were none. */
bool ucs_rcache_evict_all(void);

END_C_DECLS

#endif
