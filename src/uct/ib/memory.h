/* Registered memory: the user's, through the cache, and a transport's own. */
#ifndef UCT_IB_MEMORY_H_
#define UCT_IB_MEMORY_H_

#include <uct/ib/domain.h>

BEGIN_C_DECLS

typedef struct {
    ucs_rcache_region_t super; /* `access` is IBV_ACCESS_* */
    struct ibv_mr *mr;
    uint64_t iova_offset; /* what peers add to an address; 0 without an owner */
} uct_ib_region_t;

/* What `lend` and `mem_reg` hand out. */
typedef struct {
    uct_mem_t super;
    uct_ib_region_t *region;
} uct_ib_mem_t;

/* Zeroed whole pages on the device's NUMA node, which the device may read and write locally. */
typedef struct {
    char *base;
    size_t length;
    struct ibv_mr *mr;
} uct_ib_pages_t;

ucs_rcache_t *uct_ib_rcache_create(uct_ib_domain_t *domain);

/* `access` is 0 for a buffer that the device only reads. NULL means that the bytes must be copied.
 * When locked memory has run out, idle registrations were evicted first, with one warning. */
uct_ib_region_t *uct_ib_region_get(uct_ib_domain_t *domain, const void *address, size_t length,
                                   unsigned access, const void *owner, ucs_rcache_mode_t mode);

UCS_INLINE void uct_ib_region_put(uct_ib_domain_t *domain, uct_ib_region_t *region)
{
    ucs_rcache_put(domain->rcache, &region->super);
}

/* `access` is UCT_ACCESS_*. False if the device has none of those rights, or cannot register. */
bool uct_ib_mem_expose(uct_ib_domain_t *domain, void *address, size_t length, unsigned access,
                       const void *owner, ucs_rcache_mode_t mode, uct_ib_mem_t *mem);

/* A transport's mem_reg and mem_dereg. */
ucs_status_t uct_ib_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                            uct_mem_t **mem_p);
void uct_ib_mem_dereg(uct_domain_t *domain, uct_mem_t *mem);

/* Evicts idle registrations if it must. Logs nothing, and leaves the cause in errno. */
bool uct_ib_pages_alloc(uct_ib_domain_t *domain, size_t length, uct_ib_pages_t *pages);

/* Does nothing to all-zero pages. */
void uct_ib_pages_free(uct_ib_pages_t *pages);

END_C_DECLS

#endif
