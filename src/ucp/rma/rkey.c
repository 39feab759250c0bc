#include "rkey.h"

#include "mem.h"

#include <ucp/conn/conn.h>
#include <ucp/gpu/direct.h>
#include <ucs/host/sys.h>

#include <stdlib.h>
#include <sys/mman.h>

/* Open MPI has 1024 bytes for the packed key of a dynamic window, and any number for others. */
#define UCP_RKEY_MAX_KEYS   32
#define UCP_RKEY_MAX_PIECES 2048

typedef struct {
    uint64_t context_id;
    uint64_t host_id; /* 0 unless the region can be attached */
    uint64_t token;
    uint64_t address;
    uint64_t length;
    uint64_t shared_key[2];
    uint16_t prot;
    uint8_t is_device;
    uint8_t is_exported; /* a ucs_gpu_export_t follows the keys */
    ucp_wire_key_t keys[];
} UCP_WIRE ucp_rkey_body_t;

static const ucp_seal_kind_t ucp_rkey_kind = {"LWrk", "remote key", sizeof(ucp_rkey_body_t),
                                              sizeof(ucp_rkey_body_t) +
                                                  UCP_RKEY_MAX_PIECES * sizeof(ucp_wire_key_t) +
                                                  sizeof(ucs_gpu_export_t)};

static const bool ucp_rkey_never;

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **rkey_buffer_p,
                           size_t *size_p)
{
    const uct_domain_list_t *domains = &memh->context->domains;
    unsigned most    = memh->num_pieces > 0 ? UCP_RKEY_MAX_PIECES : UCP_RKEY_MAX_KEYS;
    ucp_seal_t *seal = malloc(sizeof(*seal) + sizeof(ucp_rkey_body_t) +
                              most * sizeof(ucp_wire_key_t) + sizeof(ucs_gpu_export_t));
    unsigned count   = 0;

    if (seal == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucp_rkey_body_t *body = (ucp_rkey_body_t *)(seal + 1);
    *body                 = (ucp_rkey_body_t){
                        memh->context->id,           memh->allocator != NULL ? ucs_host_id() : 0,
                        memh->region.token,          memh->region.address,
                        memh->region.length,         {memh->shared_key.words[0], memh->shared_key.words[1]},
                        (uint16_t)memh->region.prot, memh->region.is_device};
    for (unsigned i = 0; i < ucp_mem_num_registrations(memh) && count < most; i++) {
        uct_domain_t *domain = domains->domains[i % domains->count];
        const uct_mem_t *mem = memh->registrations[i];
        if (mem != NULL) {
            /* A piece's number, from 1, is added to the id. */
            body->keys[count++] =
                (ucp_wire_key_t){domain->id + i / domains->count, mem->address, mem->key};
        }
        if ((mem != NULL || domain == memh->allocator) && domain->transport->mem_publish != NULL) {
            domain->transport->mem_publish(domain);
        }
    }
    size_t length = sizeof(*body) + count * sizeof(ucp_wire_key_t);
    if (memh->memory.type == UCS_MEMORY_TYPE_CUDA && memh->context->gpu.has_ipc) {
        ucs_gpu_export(&memh->memory, (void *)memh->region.address, memh->region.length,
                       (void *)((char *)body + length));
        body->is_exported = true;
        length += sizeof(ucs_gpu_export_t);
    }
    ucp_seal_write(seal, &ucp_rkey_kind, length);
    *rkey_buffer_p = seal;
    *size_p        = sizeof(*seal) + length;
    return UCS_OK;
}

ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *buffer_size_p)
{
    if (ucp_field(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags, 0) & UCP_MEMH_PACK_FLAG_EXPORT) {
        /* Callers try this to see whether it works. */
        ucs_diag("memory handles cannot be exported: pack a remote key, with no flag");
        return UCS_ERR_UNSUPPORTED;
    }
    return ucp_rkey_pack(memh->context, memh, buffer_p, buffer_size_p);
}

void ucp_rkey_buffer_release(void *rkey_buffer)
{
    free(rkey_buffer);
}

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params)
{
    free(buffer);
}

static bool ucp_ep_is_local(const ucp_ep_t *ep)
{
    const uct_iface_t *iface = ucp_ep_iface(ep);

    return iface != NULL && !iface->transport->is_network;
}

static void ucp_rkey_find_own(ucp_rkey_t *rkey, ucp_context_t *context)
{
    pthread_mutex_lock(&context->regions_lock);
    ucs_hash_node_t *node = ucs_hash_find(&context->regions, rkey->region.token);
    if (node != NULL) {
        rkey->own   = ucs_container_of(node, ucp_mem_t, node);
        rkey->local = (char *)rkey->region.address;
        ucs_list_add_tail(&rkey->own->own_keys, &rkey->own_link);
    }
    pthread_mutex_unlock(&context->regions_lock);
}

void ucp_rkeys_revoke(ucp_mem_t *mem)
{
    ucs_list_for_each(ucp_rkey_t, rkey, &mem->own_keys, own_link) {
        rkey->local    = NULL;
        rkey->readable = rkey->writable = rkey->shared = 0;
        __atomic_store_n(&rkey->own, NULL, __ATOMIC_RELEASE);
    }
}

static void ucp_rkey_find_memory(ucp_rkey_t *rkey, const ucp_ep_t *ep, const ucp_rkey_body_t *body)
{
    ucp_context_t *context = ep->worker->context;
    uct_domain_t *domain   = ucp_context_sharing_domain(context);
    uct_shared_key_t key   = {{body->shared_key[0], body->shared_key[1]}};

    if (body->context_id == context->id && ep->peer_id == ep->worker->uct.id) {
        ucp_rkey_find_own(rkey, context);
    } else if (domain != NULL && body->host_id == ucs_host_id() && ucp_ep_is_local(ep)) {
        size_t size = ucs_align_up(body->length, ucs_page_size());
        rkey->local = rkey->attached =
            domain->transport->mem_attach(domain, &key, size + ucs_page_size());
        rkey->has_ended = rkey->local != NULL ? (bool *)(rkey->local + size) : rkey->has_ended;
    }
    if (rkey->local != NULL) {
        rkey->readable = body->prot & UCP_MEM_MAP_PROT_REMOTE_READ ? body->length : 0;
        rkey->writable = body->prot & UCP_MEM_MAP_PROT_REMOTE_WRITE ? body->length : 0;
        rkey->shared   = body->host_id != 0 ? rkey->readable & rkey->writable : 0;
    }
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p)
{
    const ucp_seal_t *seal = rkey_buffer;
    ucs_status_t status    = ucp_seal_check(seal, &ucp_rkey_kind);

    if (status != UCS_OK) {
        return status;
    }
    const ucp_rkey_body_t *body = (const ucp_rkey_body_t *)(seal + 1);
    size_t rest                 = seal->length - sizeof(*body);
    size_t tail =
        body->is_exported && rest >= sizeof(ucs_gpu_export_t) ? sizeof(ucs_gpu_export_t) : 0;
    unsigned count   = (unsigned)((rest - tail) / sizeof(ucp_wire_key_t));
    ucp_rkey_t *rkey = calloc(1, sizeof(*rkey) + count * sizeof(ucp_wire_key_t));
    if (rkey == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    rkey->region =
        (ucp_region_t){body->token, body->address, body->length, body->prot, body->is_device};
    rkey->has_ended = &ucp_rkey_never;
    rkey->ep        = ep;
    rkey->context   = ep->worker->context;
    rkey->num_keys  = count;
    memcpy(rkey->keys, body->keys, count * sizeof(ucp_wire_key_t));
    UCP_WORKER_GUARD(ep->worker);
    rkey->gpu_watch = __atomic_load_n(&ep->worker->gpu_watch, __ATOMIC_RELAXED);
    if (tail > 0) {
        rkey->window = ucp_gpu_window_open(rkey->context, &body->keys[count]);
    } else if (!body->is_device && !ep->worker->context->has_device_atomics) {
        ucp_rkey_find_memory(rkey, ep, body);
    }
    *rkey_p = rkey;
    return UCS_OK;
}

void ucp_rkey_destroy(ucp_rkey_h rkey)
{
    if (rkey != NULL && rkey->window != NULL) {
        ucp_gpu_window_close(rkey->window);
    }
    if (rkey != NULL && rkey->attached != NULL) {
        munmap(rkey->attached,
               ucs_align_up(rkey->region.length, ucs_page_size()) + ucs_page_size());
    }
    if (rkey != NULL && __atomic_load_n(&rkey->own, __ATOMIC_ACQUIRE) != NULL) {
        pthread_mutex_lock(&rkey->context->regions_lock);
        if (rkey->own != NULL) {
            ucs_list_del(&rkey->own_link);
        }
        pthread_mutex_unlock(&rkey->context->regions_lock);
    }
    free(rkey);
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote_addr, void **addr_p)
{
    if (ucp_rkey_mapping(rkey) == NULL) {
        return UCS_ERR_UNREACHABLE;
    }
    if (remote_addr - rkey->region.address >= rkey->region.length) {
        return UCS_ERR_INVALID_ADDR;
    }
    *addr_p = rkey->local + (remote_addr - rkey->region.address);
    return UCS_OK;
}

ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result)
{
    if (params == NULL || params->field_mask != 0 || result == NULL) {
        ucs_error(
            "ucp_rkey_compare needs a place for its result, and parameters with no field set");
        return UCS_ERR_INVALID_PARAM;
    }
    *result =
        (rkey1->region.token > rkey2->region.token) - (rkey1->region.token < rkey2->region.token);
    return UCS_OK;
}
