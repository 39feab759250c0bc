#include "desc.h"

#include "worker.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <malloc.h>
#include <stdlib.h>

#define UCP_DESC_MAX_SPARE (64 * UCS_KIB) /* beyond it, the copy dwarfs the allocation */

#define UCP_DESC_GUESSED_LIMIT (4 * UCS_MIB)

/* Larger ones come from malloc, which fits them closely and takes them back. */
static const size_t ucp_desc_pool_sizes[UCP_DESC_POOLS] = {UCP_DESC_SHORT, 320};

void ucp_desc_pools_init(ucp_worker_t *worker)
{
    for (unsigned i = 0; i < UCP_DESC_POOLS; i++) {
        ucs_mpool_init(&worker->desc_pools[i], sizeof(ucp_desc_t) + ucp_desc_pool_sizes[i]);
    }
    ucs_list_init(&worker->held_descs);
    worker->has_guessed_limit = worker->context->config.max_unexpected == UCS_OPTION_AUTO;
    worker->unexpected_limit =
        worker->has_guessed_limit ? UCP_DESC_GUESSED_LIMIT : worker->context->config.max_unexpected;
}

bool ucp_desc_limit_allows(ucp_worker_t *worker, size_t bytes)
{
    if (ucs_unlikely(bytes > worker->unexpected_limit) && worker->has_guessed_limit) {
        worker->has_guessed_limit = false;
        worker->unexpected_limit  = ucs_memory_share(worker->context->local_processes) / 4;
    }
    return bytes <= worker->unexpected_limit;
}

void ucp_desc_pools_cleanup(ucp_worker_t *worker)
{
    ucp_desc_put_all(worker, &worker->held_descs);
    for (unsigned i = 0; i < UCP_DESC_POOLS; i++) {
        ucs_mpool_cleanup(&worker->desc_pools[i]);
    }
    free(worker->spare_block);
}

/* malloc's own cache stops at 1 KiB, and one message often follows another of its size. */
static void *ucp_desc_alloc_block(ucp_worker_t *worker, size_t size)
{
    void *block = worker->spare_block;

    if (block == NULL || worker->spare_size < size || worker->spare_size > size + size / 8) {
        return malloc(size);
    }
    worker->spare_block = NULL;
    ucs_memcheck_allow(block, worker->spare_size);
    return block;
}

static void ucp_desc_free_block(ucp_worker_t *worker, void *block)
{
    size_t size = malloc_usable_size(block);

    if (size > UCP_DESC_MAX_SPARE) {
        free(block);
        return;
    }
    free(worker->spare_block);
    worker->spare_block = block;
    worker->spare_size  = size;
    ucs_memcheck_forbid(block, size);
}

ucp_desc_t *ucp_desc_get(ucp_worker_t *worker, size_t size, size_t alignment)
{
    unsigned pool = alignment > UCS_CACHE_LINE ? UCP_DESC_POOLS : 0;
    size_t slack  = alignment > 16 ? alignment : 0;
    char *block   = NULL;

    while (pool < UCP_DESC_POOLS && size > ucp_desc_pool_sizes[pool]) {
        pool++;
    }
    if (pool < UCP_DESC_POOLS) {
        block = ucs_mpool_get(&worker->desc_pools[pool]);
    } else if (size < PTRDIFF_MAX / 2) {
        block = ucp_desc_alloc_block(worker, sizeof(ucp_desc_t) + size + slack);
    }
    if (block == NULL) {
        ucs_error("no memory to hold a message of %zu bytes: receive sooner, or lower "
                  "UCX_MAX_UNEXPECTED or UCX_RNDV_THRESH",
                  size);
        return NULL;
    }
    ucp_desc_t *desc =
        ucp_desc_of((void *)ucs_align_up((uintptr_t)block + sizeof(ucp_desc_t), alignment));
    *desc = (ucp_desc_t){
        .length = size, .padding = (uint32_t)((char *)desc - block), .pool = (uint8_t)pool};
    ucs_list_init(&desc->link);
    return desc;
}

void ucp_desc_put(ucp_worker_t *worker, ucp_desc_t *desc)
{
    ucs_list_del(&desc->link);
    if (desc->pool < UCP_DESC_POOLS) {
        ucs_mpool_put(&worker->desc_pools[desc->pool], desc);
    } else {
        ucp_desc_free_block(worker, (char *)desc - desc->padding);
    }
}

void ucp_desc_put_all(ucp_worker_t *worker, ucs_list_t *list)
{
    ucs_list_for_each(ucp_desc_t, desc, list, link) {
        ucp_desc_put(worker, desc);
    }
}

void ucp_desc_hold(ucp_worker_t *worker, ucp_desc_t *desc)
{
    ucs_list_del(&desc->link);
    ucs_list_add_tail(&worker->held_descs, &desc->link);
}
