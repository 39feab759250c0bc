#include "rcache.h"

#include "unmap_watch.h"

#include <ucs/host/sys.h>

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

struct ucs_rcache {
    ucs_rcache_params_t params;
    pthread_mutex_t lock;
    ucs_range_node_t *tree; /* the reusable regions */
    ucs_list_t busy;
    ucs_list_t idle; /* oldest first */
    size_t idle_regions;
    size_t idle_bytes;
    uint64_t log_position;
    size_t page_size;
    pid_t pid; /* a child must leave its parent's registrations alone */
    ucs_list_t link;
};

static pthread_mutex_t ucs_rcaches_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t ucs_rcaches           = {&ucs_rcaches, &ucs_rcaches};

static size_t ucs_region_length(const ucs_rcache_region_t *region)
{
    return region->node.range.end - region->node.range.start;
}

static void ucs_region_use(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    if (region->references++ == 0) {
        cache->idle_regions--;
        cache->idle_bytes -= ucs_region_length(region);
        ucs_list_del(&region->link);
        ucs_list_add_tail(&cache->busy, &region->link);
    }
}

static void ucs_region_unuse(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    if (--region->references > 0) {
        return;
    }
    ucs_list_del(&region->link);
    if (region->is_reusable) {
        cache->idle_regions++;
        cache->idle_bytes += ucs_region_length(region);
        ucs_list_add_tail(&cache->idle, &region->link);
        return;
    }
    if (region->is_registered) {
        cache->params.dereg(cache->params.arg, region);
    }
    free(region);
}

/* Ends reuse, and frees the region if it is idle. */
static void ucs_region_retire(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    if (region->is_reusable) {
        ucs_region_use(cache, region);
        region->is_reusable = false;
        ucs_range_tree_remove(&cache->tree, &region->node);
        ucs_region_unuse(cache, region);
    }
}

static void ucs_rcache_trim(ucs_rcache_t *cache, size_t max_regions)
{
    while (cache->idle_regions > max_regions || cache->idle_bytes > cache->params.max_bytes) {
        ucs_region_retire(cache, ucs_list_first(&cache->idle, ucs_rcache_region_t, link));
    }
}

static bool ucs_region_is_loose(const ucs_range_node_t *node, const void *arg)
{
    return !((const ucs_rcache_region_t *)node)->is_held;
}

static bool ucs_region_covers(const ucs_range_node_t *node, const ucs_rcache_region_t *wanted)
{
    return node->range.start <= wanted->node.range.start &&
           node->range.end >= wanted->node.range.end;
}

static bool ucs_region_holds(const ucs_range_node_t *node, const void *wanted)
{
    return ((const ucs_rcache_region_t *)node)->is_held && ucs_region_covers(node, wanted);
}

static bool ucs_region_serves(const ucs_range_node_t *node, const void *arg)
{
    const ucs_rcache_region_t *region = (const ucs_rcache_region_t *)node;
    const ucs_rcache_region_t *wanted = arg;

    return region->owner == wanted->owner && (wanted->access & ~region->access) == 0 &&
           ucs_region_covers(node, wanted);
}

static void ucs_rcache_invalidate(ucs_rcache_t *cache, ucs_address_range_t range,
                                  ucs_range_filter_t filter)
{
    for (ucs_range_node_t *node;
         (node = ucs_range_tree_find(cache->tree, range, filter, NULL)) != NULL;) {
        ucs_region_retire(cache, (ucs_rcache_region_t *)node);
    }
}

static bool ucs_rcache_catch_up(ucs_rcache_t *cache)
{
    uint64_t before = cache->log_position;

    for (ucs_address_range_t range; ucs_unmap_log_read(&cache->log_position, &range);) {
        /* An overrun of the log says nothing against memory that its owner keeps mapped. */
        ucs_rcache_invalidate(cache, range, range.end == UINTPTR_MAX ? ucs_region_is_loose : NULL);
    }
    return cache->log_position != before;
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

static ucs_status_t ucs_rcache_register(ucs_rcache_t *cache, ucs_rcache_region_t wanted,
                                        ucs_rcache_mode_t mode, ucs_rcache_region_t **region_p)
{
    ucs_address_range_t range = wanted.node.range;

    wanted.is_reusable = wanted.is_held = mode == UCS_RCACHE_HOLD;
    if (!wanted.is_held && cache->params.max_regions > 0) {
        wanted.is_reusable =
            ucs_unmap_log_is_external() ||
            ucs_range_tree_find(cache->tree, range, ucs_region_holds, &wanted) != NULL;
        if (!wanted.is_reusable && cache->params.may_watch) {
            wanted.is_reusable = wanted.is_watched =
                ucs_unmap_watch_add(range) && ucs_unmap_watch_is_private(range);
        }
    }
    if (mode == UCS_RCACHE_FOR_KEEP && !wanted.is_reusable) {
        return UCS_ERR_NO_ELEM;
    }
    ucs_rcache_region_t *region = calloc(1, cache->params.region_size);
    if (region == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *region             = wanted;
    ucs_status_t status = cache->params.reg(cache->params.arg, region);
    if (status != UCS_OK) {
        free(region);
        return status;
    }
    /* Only now is every page present, and so known for what it is. */
    if (region->is_watched && !ucs_unmap_watch_is_private(range)) {
        region->is_reusable = false;
    }
    if (region->is_reusable) {
        ucs_range_tree_insert(&cache->tree, &region->node);
    }
    region->is_registered = true;
    region->references    = 1;
    ucs_list_add_tail(&cache->busy, &region->link);
    *region_p = region;
    return UCS_OK;
}

ucs_status_t ucs_rcache_get(ucs_rcache_t *cache, const void *address, size_t length,
                            unsigned access, const void *owner, ucs_rcache_mode_t mode,
                            ucs_rcache_region_t **region_p)
{
    ucs_rcache_region_t wanted = {
        .node.range = {ucs_align_down((uintptr_t)address, cache->page_size),
                       ucs_align_up((uintptr_t)address + length, cache->page_size)},
        .access     = access,
        .owner      = owner};
    ucs_status_t status;

    do {
        pthread_mutex_lock(&cache->lock);
        ucs_rcache_region_t *region = ucs_rcache_find(cache, &wanted);
        if (region != NULL && mode != UCS_RCACHE_HOLD) {
            ucs_region_use(cache, region);
            *region_p = region;
            status    = UCS_OK;
        } else {
            status = mode == UCS_RCACHE_FIND ? UCS_ERR_NO_ELEM
                                             : ucs_rcache_register(cache, wanted, mode, region_p);
        }
        pthread_mutex_unlock(&cache->lock);
    } while (status == UCS_ERR_NO_MEMORY && mode != UCS_RCACHE_FOR_KEEP && ucs_rcache_evict_all());
    return status;
}

void ucs_rcache_put(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    pthread_mutex_lock(&cache->lock);
    ucs_region_unuse(cache, region);
    ucs_rcache_trim(cache, cache->params.max_regions);
    pthread_mutex_unlock(&cache->lock);
}

void ucs_rcache_release(ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    pthread_mutex_lock(&cache->lock);
    ucs_region_retire(cache, region);
    ucs_rcache_invalidate(cache, region->node.range, ucs_region_is_loose);
    ucs_region_unuse(cache, region);
    pthread_mutex_unlock(&cache->lock);
}

void ucs_rcache_revoke(ucs_rcache_t *cache, const void *owner)
{
    pthread_mutex_lock(&cache->lock);
    ucs_list_for_each(ucs_rcache_region_t, region, &cache->idle, link) {
        if (region->owner == owner) {
            ucs_region_retire(cache, region);
        }
    }
    ucs_list_for_each(ucs_rcache_region_t, region, &cache->busy, link) {
        if (region->owner == owner && region->is_registered) {
            region->is_registered = false;
            cache->params.dereg(cache->params.arg, region);
            ucs_region_retire(cache, region);
        }
    }
    pthread_mutex_unlock(&cache->lock);
}

bool ucs_rcache_evict_all(void)
{
    pid_t pid    = getpid();
    bool had_any = false;

    pthread_mutex_lock(&ucs_rcaches_lock);
    ucs_list_for_each(ucs_rcache_t, cache, &ucs_rcaches, link) {
        if (cache->pid == pid) {
            pthread_mutex_lock(&cache->lock);
            had_any |= cache->idle_regions > 0;
            ucs_rcache_trim(cache, 0);
            pthread_mutex_unlock(&cache->lock);
        }
    }
    pthread_mutex_unlock(&ucs_rcaches_lock);
    return had_any;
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
    ucs_list_init(&cache->busy);
    ucs_list_init(&cache->idle);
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
    ucs_unmap_watch_detach();
    ucs_unmap_log_detach();
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}
