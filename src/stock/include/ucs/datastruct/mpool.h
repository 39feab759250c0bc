/* A pool of equal objects, in chunks from the caller's allocator. It takes no lock. */

#ifndef UCS_MPOOL_H_
#define UCS_MPOOL_H_

#include <ucs/type/status.h>

UCS_API_BEGIN

typedef struct ucs_mpool ucs_mpool_t;
struct ucs_string_buffer_t;

typedef struct ucs_mpool_ops {
    /* May raise the size. */
    ucs_status_t (*chunk_alloc)(ucs_mpool_t *pool, size_t *size_p, void **chunk_p);
    void (*chunk_release)(ucs_mpool_t *pool, void *chunk);
    /* Optional: once for each object, when its chunk is made and before it is released. */
    void (*obj_init)(ucs_mpool_t *pool, void *object, void *chunk);
    void (*obj_cleanup)(ucs_mpool_t *pool, void *object);
    void (*obj_str)(ucs_mpool_t *pool, void *object, struct ucs_string_buffer_t *text); /* unused */
} ucs_mpool_ops_t;

typedef struct ucs_mpool_params {
    size_t priv_size; /* of the area that ucs_mpool_priv gives */
    size_t elem_size;
    size_t align_offset; /* the place in an object that is aligned */
    size_t alignment;
    int malloc_safe; /* no effect: get and put allocate only through `ops` */
    unsigned elems_per_chunk;
    size_t max_chunk_size;
    unsigned max_elems; /* UINT_MAX for no limit */
    double grow_factor; /* from one chunk to the next */
    const ucs_mpool_ops_t *ops;
    const char *name;
} ucs_mpool_params_t;

/* Lies just below each object. */
typedef union ucs_mpool_elem {
    union ucs_mpool_elem *next; /* while free */
    ucs_mpool_t *mpool;         /* while in use */
} ucs_mpool_elem_t;

typedef struct ucs_mpool_chunk {
    struct ucs_mpool_chunk *next;
    void *elems;
    unsigned num_elems;
} ucs_mpool_chunk_t;

/* Callers read `ops` from this, so it is laid out as UCX's. */
typedef struct ucs_mpool_data {
    size_t elem_size; /* with its ucs_mpool_elem_t */
    size_t alignment;
    size_t align_offset;
    double grow_factor;
    size_t max_chunk_size;
    unsigned elems_per_chunk;
    unsigned quota; /* objects that may still be made */
    void *unused[2];
    ucs_mpool_chunk_t *chunks;
    const ucs_mpool_ops_t *ops;
    char *name;
} ucs_mpool_data_t;

struct ucs_mpool {
    ucs_mpool_elem_t *freelist;
    ucs_mpool_data_t *data;
};

/* Sets the defaults. The caller still has to give elem_size and ops. */
void ucs_mpool_params_reset(ucs_mpool_params_t *params);
ucs_status_t ucs_mpool_init(const ucs_mpool_params_t *params, ucs_mpool_t *pool);

/* Releases every chunk. With `leak_check`, warns of objects that are still in use. */
void ucs_mpool_cleanup(ucs_mpool_t *pool, int leak_check);

void *ucs_mpool_priv(ucs_mpool_t *pool);

/* NULL past max_elems, or without memory. */
void *ucs_mpool_get(ucs_mpool_t *pool);
void ucs_mpool_put(void *object);

/* Allocators for `ops`. Both pairs use the heap. */
ucs_status_t ucs_mpool_chunk_malloc(ucs_mpool_t *pool, size_t *size_p, void **chunk_p);
void ucs_mpool_chunk_free(ucs_mpool_t *pool, void *chunk);
ucs_status_t ucs_mpool_hugetlb_malloc(ucs_mpool_t *pool, size_t *size_p, void **chunk_p);
void ucs_mpool_hugetlb_free(ucs_mpool_t *pool, void *chunk);

UCS_API_END

#endif
