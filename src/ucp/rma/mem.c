#include "mem.h"

#include "rkey.h"

#include <ucp/dt/data.h>
#include <ucp/gpu/direct.h>
#include <ucs/debug/log.h>
#include <ucs/host/random.h>
#include <ucs/host/sys.h>

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define UCP_PROT_ALL \
    (UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_READ | \
     UCP_MEM_MAP_PROT_REMOTE_WRITE)

uct_domain_t *ucp_context_sharing_domain(const ucp_context_t *context)
{
    for (unsigned i = 0; i < context->domains.count; i++) {
        if (context->domains.domains[i]->transport->mem_alloc != NULL) {
            return context->domains.domains[i];
        }
    }
    return NULL;
}

/* Takes the place that the caller has named; or if that is only a hint and not free, another. */
static void *ucp_mem_reserve(void *hint, size_t size, bool is_fixed)
{
    void *address =
        mmap(hint, size, PROT_NONE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (is_fixed ? MAP_FIXED : 0), -1, 0);

    return address == MAP_FAILED ? NULL : address;
}

/* One more page tells peers whether the region has ended. It stays behind if the rest must move. */
static void *ucp_mem_share(ucp_mem_t *mem, uct_domain_t *domain, void *fixed, size_t size)
{
    char *pages = domain->transport->mem_alloc(domain, size + ucs_page_size(), &mem->shared_key);

    if (pages == NULL) {
        return NULL;
    }
    if (fixed != NULL &&
        mremap(pages, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, fixed) == MAP_FAILED) {
        domain->transport->mem_withdraw(domain, &mem->shared_key);
        munmap(pages, size + ucs_page_size());
        return NULL;
    }
    mem->has_ended = (bool *)(pages + size);
    mem->pid       = getpid();
    return fixed != NULL ? fixed : pages;
}

static ucs_status_t ucp_mem_allocate(ucp_mem_t *mem, void *wanted, bool is_fixed)
{
    uct_domain_t *domain = ucp_context_sharing_domain(mem->context);
    size_t size          = ucs_align_up(mem->region.length, ucs_page_size());
    void *fixed          = wanted == NULL ? NULL : ucp_mem_reserve(wanted, size, is_fixed);
    void *address        = domain == NULL || (is_fixed && fixed == NULL)
                               ? NULL
                               : ucp_mem_share(mem, domain, fixed, size);

    fixed = is_fixed ? wanted : fixed;
    if (address != NULL) {
        mem->allocator = domain;
    } else if ((address = mmap(fixed, size, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | (fixed != NULL ? MAP_FIXED : 0), -1,
                               0)) == MAP_FAILED) {
        ucs_status_t status = ucs_errno_status("allocating %zu bytes", size);
        if (fixed != NULL && !is_fixed) {
            munmap(fixed, size);
        }
        return status;
    }
    mem->allocated      = size;
    mem->region.address = (uintptr_t)address;
    return UCS_OK;
}

/* Where a registration fails, that domain's peers use messages. */
static void ucp_mem_register(ucp_mem_t *mem)
{
    const uct_domain_list_t *domains = &mem->context->domains;
    unsigned access = (mem->region.prot & UCP_MEM_MAP_PROT_REMOTE_READ ? UCT_ACCESS_READ : 0) |
                      (mem->region.prot & UCP_MEM_MAP_PROT_REMOTE_WRITE ? UCT_ACCESS_WRITE : 0);

    for (unsigned i = 0;
         i < ucp_mem_num_registrations(mem) && access != 0 && mem->region.length > 0; i++) {
        uct_domain_t *domain = domains->domains[i % domains->count];
        bool is_piece        = i >= domains->count;
        size_t offset        = is_piece ? (i / domains->count - 1) * UCP_MEM_PIECE_STEP : 0;
        size_t length =
            ucs_min(mem->region.length - offset, is_piece ? UCT_MAX_LIMITED_REGION : SIZE_MAX);
        void *address = (char *)mem->region.address + offset;
        if (is_piece != (domain->limits_regions && mem->num_pieces > 0)) {
            continue;
        }
        if (mem->region.is_device) {
            mem->registrations[i] =
                ucp_gpu_import_range(domain, &mem->memory, address, length, access);
        } else if (domain->transport->mem_reg != NULL &&
                   domain->transport->mem_reg(domain, address, length, access,
                                              &mem->registrations[i]) != UCS_OK) {
            mem->registrations[i] = NULL;
        }
    }
}

static ucs_status_t ucp_mem_allocate_on_device(ucp_mem_t *mem, ucs_memory_type_t type)
{
    void *address;
    ucs_status_t status = ucs_gpu_alloc(type, mem->region.length, &address);

    if (status == UCS_OK) {
        mem->allocated        = mem->region.length;
        mem->region.address   = (uintptr_t)address;
        mem->region.is_device = ucs_gpu_detect(address, &mem->memory);
    }
    return status;
}

/* A mapping outlives many operations, so it is worth a look whatever the hint says. */
static ucs_status_t ucp_mem_locate(ucp_mem_t *mem, unsigned flags, ucs_memory_type_t type)
{
    void *address = (void *)mem->region.address;
    ucs_gpu_memory_t memory;

    if (flags & UCP_MEM_MAP_ALLOCATE) {
        return ucp_memory_type_is_host(type)
                   ? ucp_mem_allocate(mem, address, flags & UCP_MEM_MAP_FIXED)
                   : ucp_mem_allocate_on_device(mem, type);
    }
    if (mem->context->gpu.types != 0 && *ucs_gpu_watch() != NULL &&
        ucs_gpu_detect(address, &memory)) {
        mem->memory           = memory;
        mem->region.is_device = true;
    }
    return UCS_OK;
}

static ucs_status_t ucp_mem_check_params(const ucp_context_t *context,
                                         const ucp_mem_map_params_t *params, unsigned flags,
                                         const void *address, ucs_memory_type_t type)
{
    if ((params->field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER) ||
        (!ucp_memory_type_is_host(type) &&
         (!ucp_context_serves(context, type) || (flags & UCP_MEM_MAP_FIXED)))) {
        ucs_error(
            "only host memory can be mapped, and CUDA's if its driver is installed and "
            "UCX_TLS allows: no other device memory, none at a fixed place, no exported handle");
        return UCS_ERR_UNSUPPORTED;
    }
    if (!(params->field_mask & UCP_MEM_MAP_PARAM_FIELD_LENGTH) || params->length > PTRDIFF_MAX) {
        ucs_error("ucp_mem_map needs a length, below 2^63");
    } else if ((flags & UCP_MEM_MAP_FIXED) && (!(flags & UCP_MEM_MAP_ALLOCATE) || address == NULL ||
                                               (uintptr_t)address % ucs_page_size() != 0)) {
        ucs_error("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and a page-aligned address");
    } else if (address == NULL && params->length > 0 && !(flags & UCP_MEM_MAP_ALLOCATE)) {
        ucs_error("ucp_mem_map needs an address or UCP_MEM_MAP_ALLOCATE");
    } else {
        return UCS_OK;
    }
    return UCS_ERR_INVALID_PARAM;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p)
{
    unsigned flags = ucp_field(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags, 0);
    void *address  = ucp_field(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address, NULL);
    ucs_memory_type_t type =
        ucp_field(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type, UCS_MEMORY_TYPE_HOST);
    ucs_status_t status = ucp_mem_check_params(context, params, flags, address, type);

    if (status != UCS_OK) {
        return status;
    }
    size_t pieces =
        params->length <= UCT_MAX_LIMITED_REGION
            ? 0
            : ucs_min((params->length - 1) / UCP_MEM_PIECE_STEP + 1, UCP_MEM_MAX_PIECES);
    ucp_mem_t *mem =
        calloc(1, sizeof(*mem) + context->domains.count * (1 + pieces) * sizeof(uct_mem_t *));
    if (mem == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    mem->context    = context;
    mem->num_pieces = (unsigned)pieces;
    ucs_list_init(&mem->own_keys);
    mem->region =
        (ucp_region_t){ucs_random(), (uintptr_t)address, params->length,
                       ucp_field(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot, UCP_PROT_ALL)};
    if (params->length > 0 && (status = ucp_mem_locate(mem, flags, type)) != UCS_OK) {
        free(mem);
        return status;
    }
    mem->num_pieces = mem->region.is_device ? 0 : mem->num_pieces; /* its pages are large */
    ucp_mem_register(mem);
    pthread_mutex_lock(&context->regions_lock);
    ucs_hash_insert(&context->regions, &mem->node, mem->region.token);
    pthread_mutex_unlock(&context->regions_lock);
    *memh_p = mem;
    return UCS_OK;
}

static void ucp_mem_release(ucp_mem_t *mem, bool frees_memory)
{
    for (unsigned i = 0; i < ucp_mem_num_registrations(mem); i++) {
        uct_domain_t *domain = mem->context->domains.domains[i % mem->context->domains.count];
        if (mem->registrations[i] != NULL) {
            domain->transport->mem_dereg(domain, mem->registrations[i]);
        }
    }
    if (mem->allocator != NULL) {
        if (mem->pid == getpid()) {
            __atomic_store_n(mem->has_ended, true, __ATOMIC_SEQ_CST);
        }
        munmap(mem->has_ended, ucs_page_size());
        mem->allocator->transport->mem_withdraw(mem->allocator, &mem->shared_key);
    }
    if (mem->allocated > 0 && frees_memory && mem->region.is_device) {
        ucs_gpu_free((void *)mem->region.address);
    } else if (mem->allocated > 0 && frees_memory) {
        munmap((void *)mem->region.address, mem->allocated);
    }
    free(mem);
}

/* Another thread may be in the middle of a peer's put. */
static void ucp_mem_wait_for_worker(ucp_worker_t *worker, void *arg)
{
    const ucp_mem_t *mem = arg;
    unsigned spins       = 0;

    while (__atomic_load_n(&worker->touched_token, __ATOMIC_SEQ_CST) == mem->region.token) {
        ucs_spin_wait(&spins);
    }
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh)
{
    if (memh == NULL || memh->context != context) {
        ucs_error("this memory handle does not come from ucp_mem_map on this context");
        return UCS_ERR_INVALID_PARAM;
    }
    pthread_mutex_lock(&context->regions_lock);
    ucs_hash_remove(&context->regions, &memh->node);
    ucp_rkeys_revoke(memh);
    __atomic_add_fetch(&context->unmaps, 1, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&context->regions_lock);
    ucp_workers_visit(ucp_mem_wait_for_worker, memh);
    if (memh->region.is_device) {
        ucs_gpu_settle_all(); /* a put that a worker has taken may not have landed */
    }
    ucp_mem_release(memh, true);
    return UCS_OK;
}

/* The caller may still be using memory that it never unmapped. */
static void ucp_mem_abandon(ucs_hash_node_t *node, void *arg)
{
    ucp_mem_t *mem = ucs_container_of(node, ucp_mem_t, node);

    ucp_rkeys_revoke(mem);
    ucp_mem_release(mem, false);
}

void ucp_mem_release_all(ucp_context_t *context)
{
    if (context->regions.num_keys > 0) {
        ucs_diag("%zu memory regions were never unmapped", context->regions.num_keys);
    }
    ucs_hash_drain(&context->regions, ucp_mem_abandon, NULL);
    ucs_hash_cleanup(&context->regions);
}

ucs_status_t ucp_region_enter(ucp_worker_t *worker, uint64_t token, uint64_t address,
                              uint64_t length, unsigned prot)
{
    ucp_context_t *context = worker->context;
    ucp_region_t *region   = &worker->last_region;

    /* Either the unmap sees this, or this sees the unmap. */
    __atomic_store_n(&worker->touched_token, token, __ATOMIC_SEQ_CST);
    if (ucs_unlikely(region->token != token ||
                     worker->last_region_unmaps !=
                         __atomic_load_n(&context->unmaps, __ATOMIC_SEQ_CST))) {
        pthread_mutex_lock(&context->regions_lock);
        ucs_hash_node_t *node = ucs_hash_find(&context->regions, token);
        *region =
            node == NULL ? (ucp_region_t){0} : ucs_container_of(node, ucp_mem_t, node)->region;
        worker->last_region_unmaps = context->unmaps;
        pthread_mutex_unlock(&context->regions_lock);
    }
    if (ucs_likely((region->prot & prot) == prot &&
                   ucs_range_contains(region->address, region->length, address, length))) {
        return UCS_OK;
    }
    ucp_region_leave(worker);
    ucs_diag("refused a peer %" PRIu64 " bytes at 0x%" PRIx64 ": %s", length, address,
             region->token == 0 ? "the region has been unmapped" : "its key does not cover that");
    return UCS_ERR_INVALID_ADDR;
}

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr)
{
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_ADDRESS) {
        attr->address = (void *)memh->region.address;
    }
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_LENGTH) {
        attr->length = memh->region.length;
    }
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_MEM_TYPE) {
        attr->mem_type = (ucs_memory_type_t)memh->memory.type;
    }
    return UCS_OK;
}

ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params)
{
    const uint64_t needed = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                            UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;

    if ((~params->field_mask & needed) || params->advice > UCP_MADV_WILLNEED ||
        !ucs_range_contains(memh->region.address, memh->region.length, (uintptr_t)params->address,
                            params->length)) {
        ucs_error(
            "ucp_mem_advise needs a known advice, and an address and a length inside the region");
        return UCS_ERR_INVALID_PARAM;
    }
    uintptr_t start = ucs_align_down((uintptr_t)params->address, ucs_page_size());
    if (!memh->region.is_device &&
        madvise((void *)start, (uintptr_t)params->address + params->length - start,
                params->advice == UCP_MADV_WILLNEED ? MADV_WILLNEED : MADV_NORMAL) != 0) {
        ucs_debug("the kernel declined the advice: %m");
    }
    return UCS_OK;
}
