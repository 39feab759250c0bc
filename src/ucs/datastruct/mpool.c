#include "mpool.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Chunks start small, since each new page costs a fault at start-up, and then double. */
#define UCS_MPOOL_FIRST_CHUNK (4 * UCS_KIB)
#define UCS_MPOOL_MAX_CHUNK   (64 * UCS_KIB)
#define UCS_MPOOL_RESERVE     (128 * UCS_KIB)

/* Fruitless trims visit about this many free elements for each call, on average. */
#define UCS_MPOOL_TRIM_BUDGET  4096
#define UCS_MPOOL_LONGEST_REST 30

typedef struct ucs_mpool_chunk {
    struct ucs_mpool_chunk *next;
    size_t count;
    size_t num_free; /* these two have a meaning only during a trim */
    void **free_list;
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

static void ucs_mpool_destruct(ucs_mpool_t *pool, ucs_mpool_chunk_t *chunk)
{
    for (size_t i = 0; pool->destruct != NULL && i < chunk->count; i++) {
        pool->destruct(pool, chunk->elements + i * pool->stride);
    }
    pool->capacity -= chunk->count;
}

/* malloc keeps the pages of a block in the middle of its heap, so they are dropped first. */
static void ucs_mpool_give_back(ucs_mpool_t *pool, ucs_mpool_chunk_t *chunk)
{
    size_t page   = (size_t)getpagesize();
    uintptr_t low = ucs_align_up((uintptr_t)chunk, page);
    uintptr_t top = ucs_align_down((uintptr_t)chunk->elements + chunk->count * pool->stride, page);

    ucs_mpool_destruct(pool, chunk);
    if (low < top) {
        madvise((void *)low, top - low, MADV_DONTNEED);
    }
    free(chunk);
}

static int ucs_mpool_compare_addresses(const void *a, const void *b)
{
    uintptr_t left  = (uintptr_t)(*(ucs_mpool_chunk_t *const *)a);
    uintptr_t right = (uintptr_t)(*(ucs_mpool_chunk_t *const *)b);

    return (left > right) - (left < right);
}

/* Moves each free element to the list of its own chunk. Returns their number. */
static size_t ucs_mpool_sort_out(ucs_mpool_t *pool, ucs_mpool_chunk_t **sorted, size_t num_chunks)
{
    size_t num_free = 0;

    for (; pool->free_list != NULL; num_free++) {
        void **element = pool->free_list;
        size_t low     = 0;

        for (size_t high = num_chunks; high - low > 1;) {
            size_t middle                                                    = (low + high) / 2;
            *((uintptr_t)sorted[middle] < (uintptr_t)element ? &low : &high) = middle;
        }
        pool->free_list        = *element;
        *element               = sorted[low]->free_list;
        sorted[low]->free_list = element;
        sorted[low]->num_free++;
    }
    return num_free;
}

void ucs_mpool_trim(ucs_mpool_t *pool)
{
    size_t reserve    = ucs_max(1, UCS_MPOOL_RESERVE / pool->stride);
    size_t capacity   = pool->capacity;
    size_t num_chunks = 0;
    ucs_mpool_chunk_t **sorted;

    if (capacity <= 2 * reserve) {
        return;
    }
    if (pool->trims_to_skip > 0) {
        pool->trims_to_skip--;
        return;
    }
    for (ucs_mpool_chunk_t *chunk = pool->chunks; chunk != NULL; chunk = chunk->next) {
        num_chunks++;
    }
    if (num_chunks == 0 || (sorted = calloc(num_chunks, sizeof(ucs_mpool_chunk_t *))) == NULL) {
        return;
    }
    for (size_t i = 0; i < num_chunks; i++) {
        sorted[i]            = pool->chunks;
        pool->chunks         = sorted[i]->next;
        sorted[i]->num_free  = 0;
        sorted[i]->free_list = NULL;
    }
    qsort(sorted, num_chunks, sizeof(ucs_mpool_chunk_t *), ucs_mpool_compare_addresses);

    /* The lowest chunks end up first in the free list, so what lives long gathers in them. */
    size_t num_free = ucs_mpool_sort_out(pool, sorted, num_chunks);
    while (num_chunks-- > 0) {
        ucs_mpool_chunk_t *chunk = sorted[num_chunks];

        if (chunk->num_free == chunk->count && num_free - chunk->count >= reserve) {
            num_free -= chunk->count;
            ucs_mpool_give_back(pool, chunk);
            continue;
        }
        while (chunk->free_list != NULL) {
            void **element   = chunk->free_list;
            chunk->free_list = *element;
            *element         = pool->free_list;
            pool->free_list  = element;
        }
        chunk->next  = pool->chunks;
        pool->chunks = chunk;
    }
    free(sorted);
    if (pool->capacity == capacity) {
        pool->trims_to_skip = ucs_min(num_free / UCS_MPOOL_TRIM_BUDGET, UCS_MPOOL_LONGEST_REST);
    }
}

void ucs_mpool_cleanup(ucs_mpool_t *pool)
{
    while (pool->chunks != NULL) {
        ucs_mpool_chunk_t *chunk = pool->chunks;

        pool->chunks = chunk->next;
        ucs_mpool_destruct(pool, chunk);
        free(chunk);
    }
    pool->free_list = NULL;
}
