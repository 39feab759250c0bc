/* Registered memory: the user's, through the cache, and a transport's own. */
#ifndef UCT_IB_MEMORY_H_
#define UCT_IB_MEMORY_H_

#include <uct/ib/domain.h>

BEGIN_C_DECLS

#define UCT_IB_GENERATION_SHIFT 48

typedef struct {
    ucs_rcache_region_t super; /* `access` is IBV_ACCESS_* */
    struct ibv_mr *mr;
    uint64_t iova_offset; /* what peers add to an address; 0 without an owner */
} uct_ib_region_t;

/* What `lend`, `mem_reg` and `mem_import` hand out. */
typedef struct {
    uct_mem_t super;
    struct ibv_mr *mr;
    uct_ib_region_t *region; /* NULL for a dmabuf */
    /* A loan whose region other lanes may have too. */
    const uct_lane_t *lane;
    ucs_list_t link;
    bool is_called_in;
} uct_ib_mem_t;

ucs_rcache_t *uct_ib_rcache_create(uct_ib_port_t *port);

/* The query's `access` is 0 for a buffer that the device only reads. NULL means that the bytes must
 * be copied. *recent is the caller's last answer, or NULL. */
uct_ib_region_t *uct_ib_region_get(uct_ib_port_t *port, const ucs_rcache_query_t *query,
                                   ucs_rcache_region_t **recent);

UCS_INLINE void uct_ib_region_put(uct_ib_port_t *port, uct_ib_region_t *region)
{
    ucs_rcache_put(port->rcache, &region->super);
}

/* The IBV_ACCESS_* rights for UCT_ACCESS_* bits, as far as the device has them. */
unsigned uct_ib_rights(const uct_ib_port_t *port, unsigned access);

UCS_INLINE uct_ib_mem_t uct_ib_region_expose(uct_ib_region_t *region, const void *address)
{
    uct_ib_mem_t mem = {
        {(uintptr_t)address + region->iova_offset, region->mr->rkey}, region->mr, region};
    return mem;
}

/* A transport's mem_reg, mem_import and mem_dereg. */
ucs_status_t uct_ib_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                            uct_mem_t **mem_p);
ucs_status_t uct_ib_mem_import(uct_domain_t *domain, void *address, size_t length, int dmabuf,
                               size_t offset, unsigned access, uct_mem_t **mem_p);
void uct_ib_mem_dereg(uct_domain_t *domain, uct_mem_t *mem);

/* Evicts idle registrations if it must. Logs nothing, and leaves the cause in errno. */
bool uct_ib_pages_alloc(uct_ib_port_t *port, size_t length, unsigned remote_access,
                        uct_ib_pages_t *pages);

/* Does nothing to all-zero pages. */
void uct_ib_pages_free(uct_ib_pages_t *pages);

END_C_DECLS

#endif
