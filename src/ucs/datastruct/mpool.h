/* A pool of equal elements, grown in chunks, which ucs_mpool_trim gives back.
 *
 * A free element's first pointer links the free list. Its first `scratch` bytes are forbidden to
 * memory checkers; the rest keeps its contents from one use to the next. */
#ifndef UCS_DATASTRUCT_MPOOL_H_
#define UCS_DATASTRUCT_MPOOL_H_

#include <ucs/sys/memcheck.h>

BEGIN_C_DECLS

typedef struct ucs_mpool ucs_mpool_t;

/* Runs once per element: when it is made, and when its chunk is freed. */
typedef void (*ucs_mpool_hook_t)(ucs_mpool_t *pool, void *element);

struct ucs_mpool {
    void **free_list;
    struct ucs_mpool_chunk *chunks;
    size_t stride;
    size_t scratch;
    size_t capacity; /* elements in all chunks */
    ucs_mpool_hook_t construct;
    ucs_mpool_hook_t destruct;
    unsigned trims_to_skip;
};

/* Elements are aligned to 16 bytes, or to a cache line if `size` is a multiple of one. All of an
 * element is scratch and there are no hooks, unless the caller sets those fields afterwards. */
void ucs_mpool_init(ucs_mpool_t *pool, size_t size);

/* Frees every element, in use or not. */
void ucs_mpool_cleanup(ucs_mpool_t *pool);

/* Frees the chunks with no element in use, but for a small reserve. Meant for a timer of about a
 * second: a small pool returns at once, and a large one that had nothing to give rests for some
 * calls. Nobody may hold a pointer to a free element. */
void ucs_mpool_trim(ucs_mpool_t *pool);

/* Walks the free list: for diagnostics and tests. */
size_t ucs_mpool_in_use(const ucs_mpool_t *pool);

bool ucs_mpool_owns(const ucs_mpool_t *pool, const void *element);

bool ucs_mpool_grow(ucs_mpool_t *pool);

UCS_INLINE bool ucs_mpool_is_empty(const ucs_mpool_t *pool)
{
    return pool->free_list == NULL;
}

/* The pool is not empty. */
UCS_INLINE void *ucs_mpool_take(ucs_mpool_t *pool)
{
    void **element = pool->free_list;

    pool->free_list = (void **)*element;
    ucs_memcheck_allow(element, pool->scratch);
    return element;
}

/* NULL without memory. */
UCS_INLINE void *ucs_mpool_get(ucs_mpool_t *pool)
{
    return ucs_unlikely(ucs_mpool_is_empty(pool)) && !ucs_mpool_grow(pool) ? NULL
                                                                           : ucs_mpool_take(pool);
}

UCS_INLINE void ucs_mpool_put(ucs_mpool_t *pool, void *element)
{
    *(void **)element = pool->free_list;
    pool->free_list   = (void **)element;
    ucs_memcheck_forbid((void **)element + 1, pool->scratch - sizeof(void *));
}

END_C_DECLS

#endif
