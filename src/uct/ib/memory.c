#include "memory.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define UCT_IB_KEPT_REGIONS 4096
#define UCT_IB_GENERATIONS  0x7fff

/* AMD's CPUs take ordered writes from a device at a fraction of their speed. */
static unsigned uct_ib_ordering(const uct_ib_port_t *port)
{
    bool is_relaxed = port->config.relaxed_ordering != UCS_NO;

    if (port->config.relaxed_ordering == UCS_AUTO) {
#ifdef __x86_64__
        is_relaxed = __builtin_cpu_is("amd");
#else
        is_relaxed = false;
#endif
    }
    return is_relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0;
}

static ucs_status_t uct_ib_region_reg(void *arg, ucs_rcache_region_t *base)
{
    uct_ib_port_t *port     = arg;
    uct_ib_region_t *region = (uct_ib_region_t *)base;
    uintptr_t start         = base->node.range.start;
    size_t length           = base->node.range.end - start;
    unsigned access         = base->access | uct_ib_ordering(port);

    region->iova_offset =
        base->owner != NULL && __atomic_load_n(&port->has_fresh_iova, __ATOMIC_RELAXED)
            ? (port->generation++ % UCT_IB_GENERATIONS + 1) << UCT_IB_GENERATION_SHIFT
            : 0;
    /* Pages that are pinned for reading only are replaced, with no event, by the next write. */
    region->mr =
        uct_verbs.reg_mr_iova2(port->pd, (void *)start, length, start + region->iova_offset,
                               access | IBV_ACCESS_LOCAL_WRITE);
    if (region->mr != NULL) {
        base->access |= IBV_ACCESS_LOCAL_WRITE;
    } else if (errno == EFAULT && !(access & IBV_ACCESS_LOCAL_WRITE)) {
        base->is_reusable = false;
        region->mr        = uct_verbs.reg_mr_iova2(port->pd, (void *)start, length,
                                                   start + region->iova_offset, access);
    }
    if (region->mr != NULL || errno == ENOMEM) {
        return region->mr != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
    }
    /* Memory that cannot be pinned, such as a file's, is nothing unusual. */
    if (errno == EFAULT) {
        ucs_log_once(UCS_LOG_LEVEL_DIAG, "%s cannot pin the memory at %p", port->name,
                     (void *)start);
    } else {
        ucs_warn_once("%s cannot register %zu bytes (%s), so they are copied, which is slower",
                      port->name, length, strerror(errno));
    }
    return UCS_ERR_IO_ERROR;
}

static void uct_ib_region_dereg(void *arg, ucs_rcache_region_t *region)
{
    uct_verbs.dereg_mr(((uct_ib_region_t *)region)->mr);
}

/* No rank can evict another's regions, so each keeps to its share of the device. */
ucs_rcache_t *uct_ib_rcache_create(uct_ib_port_t *port)
{
    const uct_ib_config_t *config = &port->config;
    unsigned shares               = 2 * uct_ib_local_ranks();
    ucs_rcache_params_t params    = {
           .region_size = sizeof(uct_ib_region_t),
           .reg         = uct_ib_region_reg,
           .dereg       = uct_ib_region_dereg,
           .arg         = port,
           .max_regions = config->rcache_max_regions,
           .max_bytes   = config->rcache_max_size,
           .may_watch   = config->mem_events && strcasecmp(config->mmap_hook_mode, "none") != 0,
    };

    if (config->rcache == UCS_NO || strcasecmp(config->reg_methods, "direct") == 0) {
        params.max_regions = 0;
    } else if (params.max_regions == UCS_OPTION_AUTO) {
        params.max_regions =
            ucs_min(UCT_IB_KEPT_REGIONS, (unsigned)port->device_attr.max_mr / shares);
    }
    if (params.max_bytes == UCS_OPTION_AUTO) {
        params.max_bytes =
            ucs_min(ucs_memory_share(0) / 4, (port->device_attr.max_mr_size - 1) / shares);
    }
    return ucs_rcache_create(&params);
}

static void uct_ib_warn_of_limit(const uct_ib_port_t *port, size_t length)
{
    ucs_warn_once("%s cannot lock %zu more bytes, so large messages are copied, which is slower: "
                  "raise ulimit -l",
                  port->name, length);
}

uct_ib_region_t *uct_ib_region_get(uct_ib_port_t *port, const ucs_rcache_query_t *query,
                                   ucs_rcache_region_t **recent)
{
    ucs_status_t status = ucs_rcache_get(port->rcache, query, recent);

    if (status == UCS_ERR_NO_MEMORY && query->mode == UCS_RCACHE_FOR_USE) {
        uct_ib_warn_of_limit(port, query->length);
    }
    return status == UCS_OK ? (uct_ib_region_t *)*recent : NULL;
}

unsigned uct_ib_rights(const uct_ib_port_t *port, unsigned access)
{
    unsigned rights =
        port->remote_access &
        ((access & UCT_ACCESS_READ ? IBV_ACCESS_REMOTE_READ : 0) |
         (access & UCT_ACCESS_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0) |
         (access == (UCT_ACCESS_READ | UCT_ACCESS_WRITE) ? IBV_ACCESS_REMOTE_ATOMIC : 0));

    return rights & ~(unsigned)IBV_ACCESS_REMOTE_READ ? rights | IBV_ACCESS_LOCAL_WRITE : rights;
}

ucs_status_t uct_ib_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                            uct_mem_t **mem_p)
{
    uct_ib_port_t *port      = ((uct_ib_domain_t *)domain)->port;
    ucs_rcache_query_t query = {address, length, uct_ib_rights(port, access)};
    ucs_rcache_region_t *region;

    if ((query.access == 0 && access != 0) || uct_ib_port_is_inherited(port)) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_mem_t *mem = malloc(sizeof(*mem));
    ucs_status_t status =
        mem == NULL
            ? UCS_ERR_IO_ERROR
            : ucs_rcache_hold(port->rcache, &query, UCS_BIT(domain->transport->wire_id), &region);
    if (status != UCS_OK) {
        if (status == UCS_ERR_NO_MEMORY) {
            uct_ib_warn_of_limit(port, length);
        }
        free(mem);
        return UCS_ERR_UNSUPPORTED;
    }
    *mem   = uct_ib_region_expose((uct_ib_region_t *)region, address);
    *mem_p = &mem->super;
    return UCS_OK;
}

ucs_status_t uct_ib_mem_import(uct_domain_t *domain, void *address, size_t length, int dmabuf,
                               size_t offset, unsigned access, uct_mem_t **mem_p)
{
    uct_ib_port_t *port = ((uct_ib_domain_t *)domain)->port;
    unsigned rights     = uct_ib_rights(port, access);
    struct ibv_mr *mr   = NULL;

    if (uct_verbs.reg_dmabuf_mr == NULL || (rights == 0 && access != 0) ||
        uct_ib_port_is_inherited(port)) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_mem_t *mem = malloc(sizeof(*mem));
    rights |= IBV_ACCESS_LOCAL_WRITE | uct_ib_ordering(port);
    while (mem != NULL &&
           (mr = uct_verbs.reg_dmabuf_mr(port->pd, offset, length, (uintptr_t)address, dmabuf,
                                         (int)rights)) == NULL &&
           errno == ENOMEM && ucs_rcache_evict_all()) {
    }
    if (mr == NULL) {
        ucs_diag("%s cannot register a dmabuf of %zu bytes: %s", port->name, length,
                 strerror(errno));
        free(mem);
        return UCS_ERR_UNSUPPORTED;
    }
    *mem   = (uct_ib_mem_t){{(uintptr_t)address, mr->rkey}, mr};
    *mem_p = &mem->super;
    return UCS_OK;
}

void uct_ib_mem_dereg(uct_domain_t *domain, uct_mem_t *base)
{
    uct_ib_port_t *port = ((uct_ib_domain_t *)domain)->port;
    uct_ib_mem_t *mem   = (uct_ib_mem_t *)base;

    if (!uct_ib_port_is_inherited(port) && mem->region != NULL) {
        ucs_rcache_release(port->rcache, &mem->region->super, UCS_BIT(domain->transport->wire_id));
    } else if (!uct_ib_port_is_inherited(port)) {
        uct_verbs.dereg_mr(mem->mr);
    }
    free(mem);
}

bool uct_ib_pages_alloc(uct_ib_port_t *port, size_t length, unsigned remote_access,
                        uct_ib_pages_t *pages)
{
    char *base = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr;
    int error;

    if (base == MAP_FAILED) {
        return false;
    }
    ucs_numa_prefer(base, length, port->numa_node);
    do {
        mr    = uct_verbs.reg_mr_iova2(port->pd, base, length, (uintptr_t)base,
                                       IBV_ACCESS_LOCAL_WRITE | remote_access);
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
