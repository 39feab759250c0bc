#include "memory.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>

#define UCT_IB_IDLE_REGIONS     4096
#define UCT_IB_GENERATIONS      0x7fff
#define UCT_IB_GENERATION_SHIFT 48

static ucs_status_t uct_ib_region_reg(void *arg, ucs_rcache_region_t *base)
{
    uct_ib_domain_t *domain = arg;
    uct_ib_region_t *region = (uct_ib_region_t *)base;
    uintptr_t start         = base->node.range.start;
    size_t length           = base->node.range.end - start;
    unsigned access         = base->access;

    if (domain->config.relaxed_ordering == UCS_YES || domain->config.relaxed_ordering == UCS_TRY) {
        access |= IBV_ACCESS_RELAXED_ORDERING;
    }
    if (base->owner != NULL && domain->config.srd_fresh_iova) {
        region->iova_offset = (domain->generation++ % UCT_IB_GENERATIONS + 1)
                              << UCT_IB_GENERATION_SHIFT;
    }
    /* Pages that are pinned for reading only are replaced, with no event, by the next write. */
    region->mr =
        uct_verbs.reg_mr_iova2(domain->pd, (void *)start, length, start + region->iova_offset,
                               access | IBV_ACCESS_LOCAL_WRITE);
    if (region->mr != NULL) {
        base->access |= IBV_ACCESS_LOCAL_WRITE;
    } else if (errno == EFAULT && !(access & IBV_ACCESS_LOCAL_WRITE)) {
        base->is_reusable = false;
        region->mr        = uct_verbs.reg_mr_iova2(domain->pd, (void *)start, length,
                                                   start + region->iova_offset, access);
    }
    return region->mr != NULL ? UCS_OK : errno == ENOMEM ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR;
}

static void uct_ib_region_dereg(void *arg, ucs_rcache_region_t *region)
{
    uct_verbs.dereg_mr(((uct_ib_region_t *)region)->mr);
}

ucs_rcache_t *uct_ib_rcache_create(uct_ib_domain_t *domain)
{
    const uct_ib_config_t *config = &domain->config;
    ucs_rcache_params_t params    = {
           .region_size = sizeof(uct_ib_region_t),
           .reg         = uct_ib_region_reg,
           .dereg       = uct_ib_region_dereg,
           .arg         = domain,
           .max_regions = config->rcache_max_regions,
           .max_bytes   = config->rcache_max_size,
           .may_watch   = config->mem_events && strcasecmp(config->mmap_hook_mode, "none") != 0,
    };

    if (config->rcache == UCS_NO || strcasecmp(config->reg_methods, "direct") == 0) {
        params.max_regions = 0;
    } else if (params.max_regions == UCS_OPTION_AUTO) {
        params.max_regions = UCT_IB_IDLE_REGIONS;
    }
    if (params.max_bytes == UCS_OPTION_AUTO) {
        params.max_bytes = ucs_memory_share(0) / 4;
    }
    return ucs_rcache_create(&params);
}

uct_ib_region_t *uct_ib_region_get(uct_ib_domain_t *domain, const void *address, size_t length,
                                   unsigned access, const void *owner, ucs_rcache_mode_t mode)
{
    ucs_rcache_region_t *region = NULL;

    if (ucs_rcache_get(domain->rcache, address, length, access, owner, mode, &region) ==
            UCS_ERR_NO_MEMORY &&
        mode != UCS_RCACHE_FOR_KEEP) {
        ucs_warn_once("%s cannot lock %zu more bytes, so large messages are copied, which is "
                      "slower: raise ulimit -l",
                      domain->resource.device, length);
    }
    return (uct_ib_region_t *)region;
}

bool uct_ib_mem_expose(uct_ib_domain_t *domain, void *address, size_t length, unsigned access,
                       const void *owner, ucs_rcache_mode_t mode, uct_ib_mem_t *mem)
{
    unsigned rights =
        (access & UCT_ACCESS_READ ? IBV_ACCESS_REMOTE_READ : 0) |
        (access & UCT_ACCESS_WRITE ? domain->write_access : 0) |
        (access == (UCT_ACCESS_READ | UCT_ACCESS_WRITE) ? IBV_ACCESS_REMOTE_ATOMIC : 0);

    rights &= domain->remote_access;
    if (rights == 0) {
        return false;
    }
    rights |= rights == IBV_ACCESS_REMOTE_READ ? 0 : IBV_ACCESS_LOCAL_WRITE;
    mem->region = uct_ib_region_get(domain, address, length, rights, owner, mode);
    if (mem->region != NULL) {
        mem->super =
            (uct_mem_t){(uintptr_t)address + mem->region->iova_offset, mem->region->mr->rkey};
    }
    return mem->region != NULL;
}

ucs_status_t uct_ib_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                            uct_mem_t **mem_p)
{
    uct_ib_mem_t *mem = malloc(sizeof(*mem));

    if (mem == NULL || !uct_ib_mem_expose((uct_ib_domain_t *)domain, address, length, access, NULL,
                                          UCS_RCACHE_HOLD, mem)) {
        free(mem);
        return UCS_ERR_UNSUPPORTED;
    }
    *mem_p = &mem->super;
    return UCS_OK;
}

void uct_ib_mem_dereg(uct_domain_t *domain, uct_mem_t *mem)
{
    ucs_rcache_release(((uct_ib_domain_t *)domain)->rcache, &((uct_ib_mem_t *)mem)->region->super);
    free(mem);
}

bool uct_ib_pages_alloc(uct_ib_domain_t *domain, size_t length, uct_ib_pages_t *pages)
{
    char *base = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr;
    int error;

    if (base == MAP_FAILED) {
        return false;
    }
    ucs_numa_prefer(base, length, domain->numa_node);
    do {
        mr    = uct_verbs.reg_mr_iova2(domain->pd, base, length, (uintptr_t)base,
                                       IBV_ACCESS_LOCAL_WRITE);
        error = errno;
    } while (mr == NULL && error == ENOMEM && ucs_rcache_evict_all());
    if (mr == NULL) {
        munmap(base, length);
        errno = error;
        return false;
    }
    *pages = (uct_ib_pages_t){base, length, mr};
    return true;
}

void uct_ib_pages_free(uct_ib_pages_t *pages)
{
    if (pages->mr != NULL) {
        uct_verbs.dereg_mr(pages->mr);
        munmap(pages->base, pages->length);
    }
}
