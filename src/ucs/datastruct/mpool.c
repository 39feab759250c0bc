#include "mpool.h"

#include <stdlib.h>

/* Chunks start small, since each new page costs a fault at start-up, and then double. */
#define UCS_MPOOL_FIRST_CHUNK (4 * UCS_KIB)
#define UCS_MPOOL_MAX_CHUNK   (64 * UCS_KIB)

typedef struct ucs_mpool_chunk {
    struct ucs_mpool_chunk *next;
    size_t count;
    char elements[] UCS_ALIGNED(UCS_CACHE_LINE);
} ucs_mpool_chunk_t;

void ucs_mpool_init(ucs_mpool_t *pool, size_t size)
{
    size_t stride = ucs_align_up(size, 16);
    *pool         = (ucs_mpool_t){.stride = stride, .scratch = stride};
}

bool ucs_mpool_grow(ucs_mpool_t *pool)
{
    size_t wanted = ucs_max(UCS_MPOOL_FIRST_CHUNK, pool->capacity * pool->stride);
    size_t count  = ucs_max(1, ucs_min(wanted, UCS_MPOOL_MAX_CHUNK) / pool->stride);
    size_t size   = ucs_align_up(sizeof(ucs_mpool_chunk_t) + count * pool->stride, UCS_CACHE_LINE);
    ucs_mpool_chunk_t *chunk = aligned_alloc(UCS_CACHE_LINE, size);

    if (chunk == NULL) {
        return false;
    }
    chunk->next  = pool->chunks;
    chunk->count = count;
    pool->chunks = chunk;
    pool->capacity += count;
    while (count-- > 0) {
        void *element = chunk->elements + count * pool->stride;
        if (pool->construct != NULL) {
            pool->construct(pool, element);
        }
        ucs_mpool_put(pool, element);
    }
    return true;
}

bool ucs_mpool_owns(const ucs_mpool_t *pool, const void *element)
{
    for (const ucs_mpool_chunk_t *chunk = pool->chunks; chunk != NULL; chunk = chunk->next) {
        if ((uintptr_t)element - (uintptr_t)chunk->elements < chunk->count * pool->stride) {
            return true;
        }
    }
    return false;
}

size_t ucs_mpool_in_use(const ucs_mpool_t *pool)
{
    size_t in_use = pool->capacity;

    for (void **element = pool->free_list; element != NULL; element = *element) {
        in_use--;
    }
    return in_use;
}

void ucs_mpool_cleanup(ucs_mpool_t *pool)
{
    while (pool->chunks != NULL) {
        ucs_mpool_chunk_t *chunk = pool->chunks;
        for (size_t i = 0; pool->destruct != NULL && i < chunk->count; i++) {
            pool->destruct(pool, chunk->elements + i * pool->stride);
        }
        pool->chunks = chunk->next;
        free(chunk);
    }
    pool->free_list = NULL;
    pool->capacity  = 0;
}
