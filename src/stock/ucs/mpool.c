#include "report.h"

#include <stock/include/ucs/datastruct/mpool.h>

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define STOCK_MAX_OBJECT ((size_t)1 << 31) /* keeps the size of a chunk from overflowing */

void ucs_mpool_params_reset(ucs_mpool_params_t *params)
{
    *params = (ucs_mpool_params_t){.alignment       = UCS_CACHE_LINE,
                                   .elems_per_chunk = 128,
                                   .max_chunk_size  = 128 * UCS_MIB,
                                   .max_elems       = UINT_MAX,
                                   .grow_factor     = 1,
                                   .name            = ""};
}

static const char *stock_mpool_fault(const ucs_mpool_params_t *params)
{
    if (params->elem_size == 0 || params->elem_size > STOCK_MAX_OBJECT ||
        params->align_offset > params->elem_size) {
        return "elem_size must be from 1 byte to 2 GiB, and hold align_offset";
    }
    if (__builtin_popcountl(params->alignment) != 1 || params->alignment > STOCK_MAX_OBJECT / 2) {
        return "alignment must be a power of two, up to 1 GiB";
    }
    if (params->elems_per_chunk == 0 || params->max_elems < params->elems_per_chunk ||
        !(params->grow_factor >= 1)) {
        return "elems_per_chunk must be from 1 to max_elems, and grow_factor at least 1";
    }
    if (params->ops == NULL || !params->ops->chunk_alloc || !params->ops->chunk_release) {
        return "ops must have chunk_alloc and chunk_release";
    }
    return NULL;
}

ucs_status_t ucs_mpool_init(const ucs_mpool_params_t *params, ucs_mpool_t *pool)
{
    const char *name  = params->name != NULL ? params->name : "";
    const char *fault = stock_mpool_fault(params);

    if (fault != NULL) {
        stock_error("cannot make memory pool '%s': %s", name, fault);
        return UCS_ERR_INVALID_PARAM;
    }
    ucs_mpool_data_t *data = malloc(sizeof(*data) + params->priv_size + strlen(name) + 1);
    if (data == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *data = (ucs_mpool_data_t){.elem_size       = sizeof(ucs_mpool_elem_t) + params->elem_size,
                               .alignment       = ucs_max(params->alignment, sizeof(void *)),
                               .align_offset    = sizeof(ucs_mpool_elem_t) + params->align_offset,
                               .grow_factor     = params->grow_factor,
                               .max_chunk_size  = params->max_chunk_size,
                               .elems_per_chunk = params->elems_per_chunk,
                               .quota           = params->max_elems,
                               .ops             = params->ops,
                               .name            = (char *)(data + 1) + params->priv_size};
    stpcpy(data->name, name);
    *pool = (ucs_mpool_t){.data = data};
    return UCS_OK;
}

void *ucs_mpool_priv(ucs_mpool_t *pool)
{
    return pool->data + 1;
}

static void stock_mpool_push(ucs_mpool_t *pool, ucs_mpool_elem_t *elem)
{
    elem->next     = pool->freelist;
    pool->freelist = elem;
}

static bool stock_mpool_grow(ucs_mpool_t *pool)
{
    ucs_mpool_data_t *data = pool->data;
    size_t stride          = ucs_align_up(data->elem_size, data->alignment);
    size_t header          = sizeof(ucs_mpool_chunk_t) + data->alignment;
    size_t room            = data->max_chunk_size - ucs_min(header, data->max_chunk_size);
    size_t count = ucs_min(ucs_min(data->elems_per_chunk, data->quota), ucs_max(1, room / stride));
    size_t size  = header + count * stride;
    void *memory;

    if (count == 0) {
        return false;
    }
    ucs_status_t status = data->ops->chunk_alloc(pool, &size, &memory);
    if (status != UCS_OK) {
        stock_error("memory pool '%s' cannot grow by %zu bytes: %s", data->name, size,
                    ucs_status_string(status));
        return false;
    }
    ucs_mpool_chunk_t *chunk = memory;
    uintptr_t aligned = ucs_align_up((uintptr_t)(chunk + 1) + data->align_offset, data->alignment);

    chunk->next      = data->chunks;
    chunk->elems     = (void *)(aligned - data->align_offset);
    chunk->num_elems = (unsigned)ucs_min((size - header) / stride, data->quota);
    data->chunks     = chunk;
    data->quota -= data->quota == UINT_MAX ? 0 : chunk->num_elems;
    double next           = chunk->num_elems * data->grow_factor;
    data->elems_per_chunk = next < UINT_MAX ? (unsigned)next : UINT_MAX;

    for (size_t i = chunk->num_elems; i-- > 0;) {
        ucs_mpool_elem_t *elem = UCS_PTR_BYTE_OFFSET(chunk->elems, i * stride);

        if (data->ops->obj_init != NULL) {
            data->ops->obj_init(pool, elem + 1, chunk);
        }
        stock_mpool_push(pool, elem);
    }
    return true;
}

void *ucs_mpool_get(ucs_mpool_t *pool)
{
    if (ucs_unlikely(pool->freelist == NULL) && !stock_mpool_grow(pool)) {
        return NULL;
    }
    ucs_mpool_elem_t *elem = pool->freelist;

    pool->freelist = elem->next;
    elem->mpool    = pool;
    return elem + 1;
}

void ucs_mpool_put(void *object)
{
    ucs_mpool_elem_t *elem = (ucs_mpool_elem_t *)object - 1;

    stock_mpool_push(elem->mpool, elem);
}

void ucs_mpool_cleanup(ucs_mpool_t *pool, int leak_check)
{
    ucs_mpool_data_t *data = pool->data;
    size_t num_free        = 0;
    size_t num_made        = 0;

    for (; pool->freelist != NULL; num_free++) {
        ucs_mpool_elem_t *elem = pool->freelist;

        pool->freelist = elem->next;
        if (data->ops->obj_cleanup != NULL) {
            data->ops->obj_cleanup(pool, elem + 1);
        }
    }
    while (data->chunks != NULL) {
        ucs_mpool_chunk_t *chunk = data->chunks;

        num_made += chunk->num_elems;
        data->chunks = chunk->next;
        data->ops->chunk_release(pool, chunk);
    }
    if (leak_check && num_free < num_made) {
        stock_warn("%zu objects were not returned to memory pool '%s'", num_made - num_free,
                   data->name);
    }
    free(data);
}

ucs_status_t ucs_mpool_chunk_malloc(ucs_mpool_t *pool, size_t *size_p, void **chunk_p)
{
    *chunk_p = malloc(*size_p);
    return *chunk_p != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void ucs_mpool_chunk_free(ucs_mpool_t *pool, void *chunk)
{
    free(chunk);
}

ucs_status_t ucs_mpool_hugetlb_malloc(ucs_mpool_t *pool, size_t *size_p, void **chunk_p)
{
    return ucs_mpool_chunk_malloc(pool, size_p, chunk_p);
}

void ucs_mpool_hugetlb_free(ucs_mpool_t *pool, void *chunk)
{
    ucs_mpool_chunk_free(pool, chunk);
}
