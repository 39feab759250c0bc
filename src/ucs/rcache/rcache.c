#include "rcache.h"

#include "unmap_watch.h"

#include <ucs/host/sys.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UCS_RCACHE_HELD_PIECE (16 * UCS_MIB) /* in which held memory is registered for `get` */
#define UCS_RCACHE_MAX_GROWTH 4              /* of a merged region, over what was asked for */

struct ucs_rcache {
    ucs_rcache_params_t params;
    pthread_mutex_t lock;
    ucs_range_node_t *tree; /* the reusable regions */
    ucs_range_node_t *held;
    ucs_list_t regions; /* all but the held, in the order of eviction */
    ucs_list_t spare;
    size_t num_regions;
    size_t kept_regions; /* in the tree */
    size_t kept_bytes;
    bool is_over; /* its bounds, because of regions in use */
    uint64_t log_position;
    size_t page_size;
    pid_t pid; /* a child must leave its parent's registrations alone */
    ucs_list_t link;
};

static pthread_mutex_t ucs_rcaches_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t ucs_rcaches           = {&ucs_rcaches, &ucs_rcaches};

static size_t ucs_range_length(ucs_address_range_t range)
{
    return range.end - range.start;
}

static void ucs_region_deregister(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    if (region->is_registered) {
        region->is_registered = false;
        cache->params.dereg(cache->params.arg, region);
    }
}

static void ucs_region_free(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    ucs_region_deregister(cache, region);
    ucs_list_del(&region->link);
    ucs_list_add_head(&cache->spare, &region->link);
    cache->num_regions--;
}

/* Ends reuse, and frees the region if it is idle. */
static void ucs_region_retire(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    if (!region->is_reusable) {
        return;
    }
    /* Pairs with ucs_region_recall: it sees this, or else its reference is seen after this. */
    __atomic_store_n(&region->is_reusable, false, __ATOMIC_SEQ_CST);
    ucs_range_tree_remove(&cache->tree, &region->node);
    cache->kept_regions--;
    cache->kept_bytes -= ucs_range_length(region->node.range);
    if (__atomic_sub_fetch(&region->references, 1, __ATOMIC_SEQ_CST) == 0) {
        ucs_region_free(cache, region);
    }
}

static bool ucs_region_is_idle(const ucs_rcache_region_t *region)
{
    return region->is_reusable && __atomic_load_n(&region->references, __ATOMIC_RELAXED) == 1;
}

/* A region that was used since its last turn gets another. */
static void ucs_rcache_trim(ucs_rcache_t *cache, size_t max_regions)
{
    bool is_over;

    for (size_t turns = 2 * cache->num_regions;
         (is_over = cache->kept_regions > max_regions ||
                    cache->kept_bytes > cache->params.max_bytes) &&
         turns > 0;
         turns--) {
        ucs_rcache_region_t *region = ucs_list_first(&cache->regions, ucs_rcache_region_t, link);
        ucs_list_del(&region->link);
        ucs_list_add_tail(&cache->regions, &region->link);
        if (!__atomic_exchange_n(&region->is_recent, false, __ATOMIC_RELAXED) &&
            ucs_region_is_idle(region)) {
            ucs_region_retire(cache, region);
        }
    }
    __atomic_store_n(&cache->is_over, is_over, __ATOMIC_RELAXED);
}

static bool ucs_region_covers(const ucs_range_node_t *node, const void *wanted)
{
    const ucs_address_range_t *range = &((const ucs_range_node_t *)wanted)->range;

    return node->range.start <= range->start && node->range.end >= range->end;
}

static bool ucs_region_serves(const ucs_range_node_t *node, const void *arg)
{
    const ucs_rcache_region_t *region = (const ucs_rcache_region_t *)node;
    const ucs_rcache_region_t *wanted = arg;

    return region->owner == wanted->owner && (wanted->access & ~region->access) == 0 &&
           region->is_watched <= wanted->is_watched && ucs_region_covers(node, wanted);
}

static void ucs_rcache_invalidate(ucs_rcache_t *cache, ucs_address_range_t range)
{
    for (ucs_range_node_t *node; (node = ucs_range_tree_find(cache->tree, range, NULL, NULL));) {
        ucs_region_retire(cache, (ucs_rcache_region_t *)node);
    }
}

static bool ucs_rcache_is_behind(const ucs_rcache_t *cache)
{
    /* Pairs with the release in ucs_rcache_catch_up. */
    return __atomic_load_n(&cache->log_position, __ATOMIC_ACQUIRE) != ucs_unmap_log_head();
}

static bool ucs_rcache_catch_up(ucs_rcache_t *cache)
{
    uint64_t position = cache->log_position;
    bool has_moved    = false;

    for (ucs_address_range_t range; ucs_unmap_log_read(&position, &range); has_moved = true) {
        ucs_rcache_invalidate(cache, range);
    }
    __atomic_store_n(&cache->log_position, position, __ATOMIC_RELEASE);
    return has_moved;
}

static ucs_rcache_region_t *ucs_rcache_find(ucs_rcache_t *cache, const ucs_rcache_region_t *wanted)
{
    ucs_rcache_region_t *region;

    do {
        region = (ucs_rcache_region_t *)ucs_range_tree_find(cache->tree, wanted->node.range,
                                                            ucs_region_serves, wanted);
        if (region != NULL && region->is_watched && !ucs_unmap_watch_is_settled()) {
            region = NULL;
        }
    } while (ucs_rcache_catch_up(cache));
    return region;
}

static ucs_status_t ucs_region_create(ucs_rcache_t *cache, const ucs_rcache_region_t *wanted,
                                      ucs_rcache_region_t **region_p)
{
    ucs_rcache_region_t *region;

    if (ucs_list_is_empty(&cache->spare)) {
        if ((region = calloc(1, cache->params.region_size)) == NULL) {
            return UCS_ERR_NO_MEMORY;
        }
        ucs_list_add_head(&cache->spare, &region->link);
    }
    region = ucs_list_first(&cache->spare, ucs_rcache_region_t, link);
    memcpy(region, wanted, offsetof(ucs_rcache_region_t, link));
    ucs_status_t status = cache->params.reg(cache->params.arg, region);
    if (status == UCS_OK) {
        region->is_registered = true;
        ucs_list_del_init(&region->link);
        *region_p = region;
    }
    return status;
}

/* Regions that share only a page or so stay apart, or each row of an array would register all the
 * rows before it again. */
static bool ucs_region_is_like(const ucs_range_node_t *node, const void *arg)
{
    const ucs_rcache_region_t *region = (const ucs_rcache_region_t *)node;
    const ucs_rcache_region_t *wanted = arg;
    ucs_address_range_t range         = wanted->node.range;
    size_t shared = ucs_min(range.end, node->range.end) - ucs_max(range.start, node->range.start);

    return region->owner == wanted->owner && region->asked == wanted->asked &&
           region->is_watched == wanted->is_watched &&
           2 * shared >= ucs_min(ucs_range_length(range), ucs_range_length(node->range));
}

/* Retires the regions that a new one largely overlaps, and returns a range for them all. */
static ucs_address_range_t ucs_rcache_merge(ucs_rcache_t *cache, const ucs_rcache_region_t *wanted)
{
    ucs_address_range_t asked = wanted->node.range;
    ucs_address_range_t range = asked;

    for (ucs_range_node_t *node;
         (node = ucs_range_tree_find(cache->tree, asked, ucs_region_is_like, wanted)) != NULL;) {
        ucs_address_range_t both = {ucs_min(range.start, node->range.start),
                                    ucs_max(range.end, node->range.end)};
        if (ucs_range_length(both) / UCS_RCACHE_MAX_GROWTH <= ucs_range_length(asked)) {
            range = both;
        }
        ucs_region_retire(cache, (ucs_rcache_region_t *)node);
    }
    return range;
}

static ucs_status_t ucs_rcache_register(ucs_rcache_t *cache, ucs_rcache_region_t wanted,
                                        ucs_rcache_region_t **region_p)
{
    ucs_address_range_t asked = wanted.node.range;
    bool is_for_use           = wanted.is_watched;
    bool may_keep =
        cache->params.max_regions > 0 && ucs_range_length(asked) <= cache->params.max_bytes;
    const ucs_range_node_t *held =
        may_keep ? ucs_range_tree_find(cache->held, asked, ucs_region_covers, &wanted) : NULL;

    wanted.is_watched  = false;
    wanted.is_reusable = held != NULL || (may_keep && ucs_unmap_log_is_external());
    if (held != NULL && wanted.owner == NULL) {
        wanted.node.range = (ucs_address_range_t){
            ucs_max(ucs_align_down(asked.start, UCS_RCACHE_HELD_PIECE), held->range.start),
            ucs_min(ucs_align_up(asked.end, UCS_RCACHE_HELD_PIECE), held->range.end)};
    } else if (wanted.is_reusable && held == NULL) {
        wanted.node.range = ucs_rcache_merge(cache, &wanted);
    } else if (held == NULL && is_for_use && may_keep && cache->params.may_watch) {
        wanted.is_watched = true;
        wanted.node.range = ucs_rcache_merge(cache, &wanted);
        if (!(wanted.is_reusable = ucs_unmap_watch_add(wanted.node.range))) {
            wanted.node.range = asked;
        }
    }
    if (!wanted.is_reusable && !is_for_use) {
        return UCS_ERR_NO_ELEM;
    }
    ucs_status_t status = ucs_region_create(cache, &wanted, region_p);
    if (status != UCS_OK && ucs_range_length(wanted.node.range) > ucs_range_length(asked)) {
        wanted.node.range = asked;
        status            = ucs_region_create(cache, &wanted, region_p);
    }
    if (status != UCS_OK) {
        return status;
    }
    ucs_rcache_region_t *region = *region_p;
    ucs_list_add_tail(&cache->regions, &region->link);
    cache->num_regions++;
    /* Pairs with the exchange in ucs_region_recall. */
    __atomic_store_n(&region->references, 1 + region->is_reusable, __ATOMIC_RELEASE);
    if (region->is_reusable) {
        ucs_range_tree_insert(&cache->tree, &region->node);
        cache->kept_regions++;
        cache->kept_bytes += ucs_range_length(region->node.range);
        ucs_rcache_trim(cache, cache->params.max_regions);
    }
    return UCS_OK;
}

/* The structure may be spare, or another range's by now. With a reference, it stays what it is. */
static bool ucs_region_recall(ucs_rcache_t *cache, ucs_rcache_region_t *region,
                              const ucs_rcache_region_t *wanted)
{
    unsigned references = __atomic_load_n(&region->references, __ATOMIC_RELAXED);

    do {
        if (references == 0) {
            return false;
        }
    } while (!__atomic_compare_exchange_n(&region->references, &references, references + 1, true,
                                          __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    if (ucs_region_serves(&region->node, wanted) &&
        (!region->is_watched || ucs_unmap_watch_is_settled()) && !ucs_rcache_is_behind(cache) &&
        __atomic_load_n(&region->is_reusable, __ATOMIC_SEQ_CST)) {
        __atomic_store_n(&region->is_recent, true, __ATOMIC_RELAXED);
        return true;
    }
    ucs_rcache_put(cache, region);
    return false;
}

/* `is_watched` says whether it may be. */
static ucs_rcache_region_t ucs_region_wanted(const ucs_rcache_t *cache,
                                             const ucs_rcache_query_t *query)
{
    uintptr_t start = (uintptr_t)query->address;

    return (ucs_rcache_region_t){
        .node.range = {ucs_align_down(start, cache->page_size),
                       ucs_align_up(start + query->length, cache->page_size)},
        .access     = query->access,
        .asked      = query->access,
        .owner      = query->owner,
        .is_watched = query->mode == UCS_RCACHE_FOR_USE};
}

ucs_status_t ucs_rcache_get(ucs_rcache_t *cache, const ucs_rcache_query_t *query,
                            ucs_rcache_region_t **region_p)
{
    ucs_rcache_region_t wanted = ucs_region_wanted(cache, query);
    ucs_status_t status;

    if (*region_p != NULL && ucs_region_recall(cache, *region_p, &wanted)) {
        return UCS_OK;
    }
    do {
        pthread_mutex_lock(&cache->lock);
        ucs_rcache_region_t *region = ucs_rcache_find(cache, &wanted);
        if (region != NULL) {
            __atomic_add_fetch(&region->references, 1, __ATOMIC_RELAXED);
            __atomic_store_n(&region->is_recent, true, __ATOMIC_RELAXED);
            *region_p = region;
            status    = UCS_OK;
        } else {
            status = query->mode == UCS_RCACHE_FIND ? UCS_ERR_NO_ELEM
                                                    : ucs_rcache_register(cache, wanted, region_p);
        }
        pthread_mutex_unlock(&cache->lock);
    } while (status == UCS_ERR_NO_MEMORY && query->mode == UCS_RCACHE_FOR_USE &&
             ucs_rcache_evict_all());
    return status;
}

void ucs_rcache_put(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    if (__atomic_sub_fetch(&region->references, 1, __ATOMIC_ACQ_REL) == 0) {
        pthread_mutex_lock(&cache->lock);
        ucs_region_free(cache, region);
        pthread_mutex_unlock(&cache->lock);
    }
}

static bool ucs_region_takes_holder(const ucs_range_node_t *node, const void *arg)
{
    const ucs_rcache_region_t *region = (const ucs_rcache_region_t *)node;
    const ucs_rcache_region_t *wanted = arg;

    return node->range.start == wanted->node.range.start &&
           node->range.end == wanted->node.range.end && region->asked == wanted->asked &&
           !(region->holders & wanted->holders);
}

ucs_status_t ucs_rcache_hold(ucs_rcache_t *cache, const ucs_rcache_query_t *query, unsigned holder,
                             ucs_rcache_region_t **region_p)
{
    ucs_rcache_region_t wanted = ucs_region_wanted(cache, query);
    ucs_status_t status        = UCS_OK;

    wanted.holders = holder;
    do {
        pthread_mutex_lock(&cache->lock);
        *region_p = (ucs_rcache_region_t *)ucs_range_tree_find(cache->held, wanted.node.range,
                                                               ucs_region_takes_holder, &wanted);
        if (*region_p != NULL) {
            (*region_p)->holders |= holder;
            status = UCS_OK;
        } else if ((status = ucs_region_create(cache, &wanted, region_p)) == UCS_OK) {
            ucs_range_tree_insert(&cache->held, &(*region_p)->node);
        }
        pthread_mutex_unlock(&cache->lock);
    } while (status == UCS_ERR_NO_MEMORY && ucs_rcache_evict_all());
    return status;
}

void ucs_rcache_release(ucs_rcache_t *cache, ucs_rcache_region_t *region, unsigned holder)
{
    pthread_mutex_lock(&cache->lock);
    if ((region->holders &= ~holder) == 0) {
        ucs_range_tree_remove(&cache->held, &region->node);
        ucs_rcache_invalidate(cache, region->node.range);
        ucs_region_deregister(cache, region);
        ucs_list_add_head(&cache->spare, &region->link);
    }
    pthread_mutex_unlock(&cache->lock);
}

void ucs_rcache_revoke(ucs_rcache_t *cache, const void *owner, bool includes_used)
{
    pthread_mutex_lock(&cache->lock);
    ucs_list_for_each(ucs_rcache_region_t, region, &cache->regions, link) {
        if (region->owner != owner) {
            continue;
        }
        if (includes_used) {
            ucs_region_deregister(cache, region);
        }
        if (includes_used || ucs_region_is_idle(region)) {
            ucs_region_retire(cache, region);
        }
    }
    pthread_mutex_unlock(&cache->lock);
}

void ucs_rcache_give_up(ucs_rcache_t *cache, ucs_rcache_region_t *region, bool wants_it)
{
    pthread_mutex_lock(&cache->lock);
    ucs_region_retire(cache, region);
    region->given_up = wants_it ? region->given_up + 1 : region->given_up - 1;
    pthread_mutex_unlock(&cache->lock);
}

bool ucs_rcache_try_revoke(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    pthread_mutex_lock(&cache->lock);
    if (__atomic_load_n(&region->references, __ATOMIC_SEQ_CST) <= region->given_up) {
        ucs_region_deregister(cache, region);
    }
    bool is_revoked = !region->is_registered;
    pthread_mutex_unlock(&cache->lock);
    return is_revoked;
}

void ucs_rcache_tidy(ucs_rcache_t *cache)
{
    if (ucs_rcache_is_behind(cache) || __atomic_load_n(&cache->is_over, __ATOMIC_RELAXED)) {
        pthread_mutex_lock(&cache->lock);
        ucs_rcache_catch_up(cache);
        ucs_rcache_trim(cache, cache->params.max_regions);
        pthread_mutex_unlock(&cache->lock);
    }
}

bool ucs_rcache_evict_all(void)
{
    pid_t pid    = getpid();
    bool had_any = false;

    pthread_mutex_lock(&ucs_rcaches_lock);
    ucs_list_for_each(ucs_rcache_t, cache, &ucs_rcaches, link) {
        if (cache->pid == pid) {
            pthread_mutex_lock(&cache->lock);
            size_t before = cache->kept_regions;
            ucs_rcache_trim(cache, 0);
            had_any |= cache->kept_regions < before;
            pthread_mutex_unlock(&cache->lock);
        }
    }
    pthread_mutex_unlock(&ucs_rcaches_lock);
    return had_any;
}

bool ucs_rcache_can_reuse(const ucs_rcache_t *cache)
{
    return cache->params.max_regions > 0 &&
           (ucs_unmap_log_is_external() ||
            (cache->params.may_watch && ucs_unmap_watch_is_possible()));
}

ucs_rcache_t *ucs_rcache_create(const ucs_rcache_params_t *params)
{
    ucs_rcache_t *cache = calloc(1, sizeof(*cache));

    if (cache == NULL) {
        return NULL;
    }
    cache->params       = *params;
    cache->page_size    = ucs_page_size();
    cache->pid          = getpid();
    cache->log_position = ucs_unmap_log_attach();
    ucs_unmap_watch_attach();
    pthread_mutex_init(&cache->lock, NULL);
    ucs_list_init(&cache->regions);
    ucs_list_init(&cache->spare);
    pthread_mutex_lock(&ucs_rcaches_lock);
    ucs_list_add_tail(&ucs_rcaches, &cache->link);
    pthread_mutex_unlock(&ucs_rcaches_lock);
    return cache;
}

void ucs_rcache_destroy(ucs_rcache_t *cache)
{
    pthread_mutex_lock(&ucs_rcaches_lock);
    ucs_list_del(&cache->link);
    pthread_mutex_unlock(&ucs_rcaches_lock);
    ucs_rcache_trim(cache, 0);
    ucs_list_for_each(ucs_rcache_region_t, region, &cache->spare, link) {
        free(region);
    }
    ucs_unmap_watch_detach();
    ucs_unmap_log_detach();
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}
