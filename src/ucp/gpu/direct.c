#include "direct.h"

#include <ucs/host/sys.h>

#include <stdlib.h>
#include <unistd.h>

#define UCP_GPU_WORTH_A_WARNING UCS_MIB

/* What follows the keys of an offer with UCP_OFFER_EXPORTED. */
typedef struct {
    uint64_t address;
    ucs_gpu_export_t exported;
} UCP_WIRE ucp_wire_export_t;

_Static_assert(sizeof(ucp_wire_export_t) == UCP_WIRE_EXPORT_SIZE, "see ucp_wire_offer_t");

typedef struct {
    ucs_gpu_entry_t entry; /* its owner is the domain */
    uct_mem_t *mem;        /* NULL if it was denied */
} ucp_gpu_registration_t;

static ucs_time_t ucp_gpu_lifetime(const ucp_request_t *request)
{
    return request->worker->context->config.gpu_cache_time;
}

/* IPC. */

static bool ucp_gpu_may_map(const ucp_context_t *context, const ucs_gpu_export_t *exported)
{
    return context->gpu.has_ipc && exported->host_id == ucs_host_id();
}

static bool ucp_gpu_aim(ucp_request_t *request, const ucs_gpu_export_t *exported,
                        ucs_gpu_mapping_t *mapping, uint64_t address)
{
    ucp_gpu_data_t *gpu = ucp_gpu_data(&request->data);

    if (!ucs_range_contains(exported->base, exported->size, address, request->data.length)) {
        return false;
    }
    if (ucs_gpu_export_is_ours(exported)) {
        gpu->peer = ucs_gpu_export_is_current(exported) ? (char *)address : NULL;
    } else if (mapping != NULL) {
        ucs_gpu_cache_hold(&mapping->entry);
        gpu->mapping = &mapping->entry;
        gpu->peer    = (char *)mapping->address + (address - exported->base);
    } else if (request->data.length >= UCP_GPU_WORTH_A_WARNING) {
        ucs_warn_once("GPU memory of a peer on this host cannot be mapped, and takes a slower "
                      "path: %s. UCX_TLS=^cuda_ipc accepts that",
                      exported->sharing == UCS_GPU_SHARING_NONE
                          ? "it is from a pool, or was made without a POSIX handle type"
                          : "it was denied; UCX_LOG_LEVEL=diag says why");
    }
    return gpu->peer != NULL;
}

bool ucp_gpu_reach_offer(ucp_request_t *request, const ucp_wire_offer_t *offer)
{
    const ucp_wire_export_t *tail = (const void *)&offer->keys[offer->num_keys];

    if (request->data.kind != UCP_DATA_DEVICE ||
        !ucp_gpu_may_map(request->worker->context, &tail->exported)) {
        return false;
    }
    ucs_gpu_mapping_t *mapping = ucs_gpu_import(ucp_gpu_data(&request->data)->queue,
                                                &tail->exported, ucp_gpu_lifetime(request));
    bool is_reached            = ucp_gpu_aim(request, &tail->exported, mapping, tail->address);
    if (mapping != NULL) {
        ucs_gpu_cache_put(&mapping->entry, ucp_gpu_lifetime(request));
    }
    return is_reached;
}

ucp_gpu_window_t *ucp_gpu_window_open(const ucp_context_t *context, const void *exported)
{
    ucp_gpu_window_t *window =
        ucp_gpu_may_map(context, exported) ? calloc(1, sizeof(*window)) : NULL;

    if (window != NULL) {
        memcpy(&window->exported, exported, sizeof(window->exported));
        window->lifetime = context->config.gpu_cache_time;
    }
    return window;
}

static void ucp_gpu_window_move(ucp_gpu_window_t *window, const ucs_gpu_queue_t *queue)
{
    if (window->mapping != NULL) {
        ucs_gpu_cache_put(&window->mapping->entry, window->lifetime);
    }
    window->queue = queue;
    window->mapping =
        queue != NULL ? ucs_gpu_import(queue, &window->exported, window->lifetime) : NULL;
}

void ucp_gpu_window_close(ucp_gpu_window_t *window)
{
    ucp_gpu_window_move(window, NULL);
    free(window);
}

/* So that the target need make no progress, a host buffer borrows the thread's context. */
static bool ucp_gpu_adopt_host(ucp_request_t *request)
{
    static const ucs_gpu_memory_t host;
    ucs_gpu_memory_t current;
    ucs_gpu_queue_t *queue;

    ucs_gpu_watch();
    if (request->data.kind != UCP_DATA_CONTIG || !ucs_gpu_current(&current) ||
        ucp_gpu_queue(request->worker, &current, &queue) != UCS_OK ||
        ucp_gpu_adopt(&request->data, request->worker, &host) != UCS_OK) {
        return false;
    }
    ucp_gpu_data(&request->data)->queue = queue;
    return true;
}

bool ucp_gpu_reach_window(ucp_request_t *request, ucp_gpu_window_t *window, uint64_t address)
{
    bool is_host = request->data.kind != UCP_DATA_DEVICE;

    if (is_host && !ucp_gpu_adopt_host(request)) {
        return false;
    }
    if (window->queue != ucp_gpu_data(&request->data)->queue) {
        ucp_gpu_window_move(window, ucp_gpu_data(&request->data)->queue);
    }
    bool is_reached = ucp_gpu_aim(request, &window->exported, window->mapping, address);
    if (is_host && !is_reached) {
        ucp_data_finish(&request->data, UCS_OK); /* it is plain bytes again */
    }
    return is_reached;
}

void ucp_gpu_copy(ucp_request_t *request, bool is_put)
{
    ucp_data_t *data    = &request->data;
    ucp_gpu_data_t *gpu = ucp_gpu_data(data);

    data->offset = data->length;
    if (gpu->memory.kind != NULL) {
        ucs_gpu_copy(gpu->queue, &gpu->job, is_put ? gpu->peer : data->buffer,
                     is_put ? data->buffer : gpu->peer, data->length);
    } else if (is_put) {
        ucs_gpu_write(gpu->queue, &gpu->job, gpu->peer, data->buffer, data->length);
    } else {
        ucs_status_t status =
            ucs_gpu_read(gpu->queue, &gpu->job, data->buffer, gpu->peer, data->length, 0);
        ucs_gpu_finish(gpu->queue, &gpu->job);
        request->comp.status = status == UCS_OK ? UCS_OK : UCS_ERR_UNSUPPORTED;
        gpu->peer            = NULL;
        return;
    }
    ucp_gpu_post(request);
}

/* GPUDirect. */

uct_mem_t *ucp_gpu_import_range(uct_domain_t *domain, const ucs_gpu_memory_t *memory, void *address,
                                size_t length, unsigned access)
{
    uct_mem_t *mem = NULL;
    size_t offset;
    int dmabuf = domain->transport->mem_import != NULL
                     ? ucs_gpu_dmabuf(memory, address, length, &offset)
                     : -1;

    if (dmabuf >= 0) {
        if (domain->transport->mem_import(domain, address, length, dmabuf, offset, access, &mem) !=
            UCS_OK) {
            mem = NULL;
        }
        close(dmabuf);
    }
    return mem;
}

static void ucp_gpu_deregister(ucs_gpu_entry_t *entry)
{
    ucp_gpu_registration_t *registration = ucs_container_of(entry, ucp_gpu_registration_t, entry);
    uct_domain_t *domain                 = (uct_domain_t *)entry->key.owner;

    if (registration->mem != NULL) {
        domain->transport->mem_dereg(domain, registration->mem);
    }
    free(registration);
}

/* The key has the driver's ids, so a registration of memory that has been replaced is not found. */
static ucs_gpu_entry_t *ucp_gpu_find_registration(const ucp_data_t *data, uct_domain_t *domain,
                                                  unsigned access)
{
    const ucs_gpu_memory_t *memory = &ucp_gpu_data(data)->memory;
    ucs_gpu_piece_t extent;

    if (memory->kind == NULL || !ucs_gpu_extent(memory, data->buffer, data->length, &extent) ||
        !ucs_range_contains(extent.base, extent.size, (uintptr_t)data->buffer, data->length)) {
        return NULL;
    }
    ucs_gpu_key_t key      = {domain, {extent.base, extent.size, extent.id, access}};
    ucs_gpu_entry_t *entry = ucs_gpu_cache_get(&key);
    if (entry != NULL) {
        return entry;
    }
    ucp_gpu_registration_t *registration = malloc(sizeof(*registration));
    if (registration == NULL) {
        return NULL;
    }
    registration->entry = (ucs_gpu_entry_t){.key = key, .destroy = ucp_gpu_deregister};
    registration->mem =
        ucp_gpu_import_range(domain, memory, (void *)extent.base, extent.size, access);
    ucs_gpu_cache_add(&registration->entry);
    return &registration->entry;
}

static const ucp_gpu_registration_t *ucp_gpu_registration(ucp_request_t *request,
                                                          const uct_lane_t *lane, unsigned access)
{
    ucs_gpu_entry_t **held = ucp_gpu_data(&request->data)->registrations;
    uct_domain_t *domain   = lane->iface->domain;
    unsigned i             = 0;

    while (i < UCP_MAX_RAILS && held[i] != NULL && held[i]->key.owner != domain) {
        i++;
    }
    if (i == UCP_MAX_RAILS || domain->transport->mem_import == NULL) {
        return NULL;
    }
    if (held[i] == NULL) {
        held[i] = ucp_gpu_find_registration(&request->data, domain, access);
    }
    return (const ucp_gpu_registration_t *)held[i];
}

bool ucp_gpu_register(ucp_request_t *request, const uct_lane_t *lane, bool is_put,
                      const uct_mem_t **local)
{
    if (*local == NULL) {
        const ucp_gpu_registration_t *found = ucp_gpu_registration(request, lane, 0);
        *local                              = found != NULL ? found->mem : NULL;
    }
    ucp_gpu_data(&request->data)->is_dma_target |= *local != NULL && !is_put;
    return *local != NULL;
}

static void ucp_gpu_lend_keys(ucp_request_t *request, ucp_wire_offer_t *offer)
{
    for (unsigned i = 0; i < request->conn->num_places && offer->num_keys < UCP_MAX_RAILS; i++) {
        const uct_lane_t *lane = ucp_conn_live_lane(request->conn, i);
        if (lane == NULL || !(lane->caps & UCT_LANE_CAP_GET) ||
            ucp_wire_offer_has_domain(offer, lane->iface->domain->id)) {
            continue;
        }
        const ucp_gpu_registration_t *found = ucp_gpu_registration(request, lane, UCT_ACCESS_READ);
        if (found != NULL && found->mem != NULL) {
            uint64_t skip = (uintptr_t)request->data.buffer - found->entry.key.words[0];
            offer->keys[offer->num_keys++] = (ucp_wire_key_t){
                lane->iface->domain->id, found->mem->address + skip, found->mem->key};
        }
    }
}

/* A peer that connected to us has given no address. */
static bool ucp_gpu_may_be_near(const ucp_ep_t *ep)
{
    return ep->address == NULL || ep->address->host_id == ucs_host_id();
}

void ucp_gpu_lend(ucp_request_t *request, ucp_wire_offer_t *offer)
{
    const ucs_gpu_memory_t *memory = &ucp_gpu_data(&request->data)->memory;
    const ucp_conn_t *conn         = request->conn;

    if (conn->path.rendezvous == UCP_PROTOCOL_RNDV_MESSAGES ||
        memory->type == UCS_MEMORY_TYPE_CUDA_MANAGED) {
        return;
    }
    offer->flags |= UCP_OFFER_CONFIRM;
    ucp_gpu_lend_keys(request, offer);
    if (conn->worker->context->gpu.has_ipc && ucp_gpu_may_be_near(conn->ep) &&
        conn->lane->max_message >= sizeof(ucp_tag_t) + sizeof(*offer)) {
        ucp_wire_export_t *tail = (void *)((ucp_wire_key_t *)offer->keys + offer->num_keys);
        tail->address           = (uintptr_t)request->data.buffer;
        ucs_gpu_export(memory, request->data.buffer, request->data.length, &tail->exported);
        offer->flags |= UCP_OFFER_EXPORTED;
    }
}

void ucp_gpu_print_path(FILE *stream, const ucp_ep_t *ep, const uct_iface_t *iface)
{
    const ucs_gpu_selection_t *gpu = &ep->worker->context->gpu;
    bool has_rdma                  = iface->transport->mem_import != NULL;
    const char *no_ipc             = !gpu->has_ipc              ? "UCX_TLS leaves out cuda_ipc"
                                     : !ucp_gpu_may_be_near(ep) ? "the peer is on another host"
                                                                : NULL;

    if (gpu->types == 0) {
        return;
    }
    fprintf(stream, "#   cuda memory: %s%sstaged through pinned memory",
            no_ipc == NULL ? "IPC for rendezvous, put and get; else " : "",
            has_rdma ? "GPUDirect for rendezvous, put and get; else " : "");
    if (no_ipc != NULL) {
        fprintf(stream, "; no IPC, since %s", no_ipc);
    }
    fprintf(stream, "%s\n", has_rdma ? "" : "; no GPUDirect on this transport");
}
