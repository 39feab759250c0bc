/* Registered memory: the user's, through the cache, and a transport's own buffers. */
#ifndef UCT_IB_MEMORY_H_
#define UCT_IB_MEMORY_H_

#include <uct/ib/domain.h>

BEGIN_C_DECLS

typedef struct {
    ucs_rcache_region_t super; /* `access` is IBV_ACCESS_* */
    struct ibv_mr *mr;
    uint64_t iova_offset;
} uct_ib_region_t;

/* What the device and peers call a byte of the region, with either key. */
UCS_INLINE uint64_t uct_ib_region_address(const uct_ib_region_t *region, const void *address)
{
    return (uintptr_t)address + region->iova_offset;
}

/* `access` is 0 for a buffer that the device only reads. Regions with an `owner`, such as a lane,
 * have keys of their own, which ucs_rcache_purge(domain->rcache, owner) revokes once they are put.
 *
 * NULL means that the bytes must be copied. When locked memory has run out, idle registrations
 * were evicted first, and one warning is printed. */
uct_ib_region_t *uct_ib_region_get(uct_ib_domain_t *domain, const void *address, size_t length,
                                   unsigned access, const void *owner);

UCS_INLINE void uct_ib_region_put(uct_ib_domain_t *domain, uct_ib_region_t *region)
{
    ucs_rcache_put(domain->rcache, &region->super);
}

/* What `lend` and `mem_reg` hand out. */
typedef struct {
    uct_mem_t super;
    uct_ib_region_t *region;
} uct_ib_mem_t;

/* The core of a transport's `lend`; `access` is UCT_ACCESS_*. UCS_ERR_UNSUPPORTED if the device
 * lacks a right or the buffer cannot be registered. Undone by uct_ib_region_put(mem->region). */
ucs_status_t uct_ib_mem_lend(uct_ib_domain_t *domain, void *address, size_t length, unsigned access,
                             const void *owner, uct_ib_mem_t *mem);

/* A transport's mem_reg and mem_dereg. They grant those of the rights that the device has. */
ucs_status_t uct_ib_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                            uct_mem_t **mem_p);
void uct_ib_mem_dereg(uct_domain_t *domain, uct_mem_t *mem);

/* Zeroed whole pages on the device's NUMA node, which the device may read and write locally. */
typedef struct {
    void *base;
    size_t length;
    struct ibv_mr *mr;
} uct_ib_buffer_t;

/* Evicts idle registrations if it must. Logs nothing, and leaves the cause in errno: a pool that
 * cannot grow carries on, and a first allocation calls uct_ib_error. */
bool uct_ib_buffer_alloc(uct_ib_domain_t *domain, size_t length, uct_ib_buffer_t *buffer);

/* Does nothing to an all-zero buffer. */
void uct_ib_buffer_free(uct_ib_buffer_t *buffer);

/* For domain.c. */
ucs_status_t uct_ib_rcache_create(uct_ib_domain_t *domain, const uct_ib_config_t *config);

END_C_DECLS

#endif
