/* Moving device memory with no staging: one copy between mapped buffers on a host (IPC), or an
 * adapter's own reads and writes (GPUDirect). Either may be denied, and messages then serve. */
#ifndef UCP_GPU_DIRECT_H_
#define UCP_GPU_DIRECT_H_

#include "gpu.h"

/* What a remote key knows of a device region that this host may be able to map. */
typedef struct ucp_gpu_window {
    ucs_gpu_export_t exported;
    const ucs_gpu_queue_t *queue; /* that `mapping` is for; only to compare */
    ucs_gpu_mapping_t *mapping;   /* NULL if that was denied */
    ucs_time_t lifetime;
} ucp_gpu_window_t;

/* NULL if the exporter is on another host, or IPC is not selected. */
ucp_gpu_window_t *ucp_gpu_window_open(const ucp_context_t *context, const void *exported);
void ucp_gpu_window_close(ucp_gpu_window_t *window);

/* Both say whether ucp_gpu_copy can move the request's bytes, to or from the peer's. */
bool ucp_gpu_reach_window(ucp_request_t *request, ucp_gpu_window_t *window, uint64_t address);
bool ucp_gpu_reach_offer(ucp_request_t *request, const ucp_wire_offer_t *offer);

UCS_INLINE bool ucp_gpu_has_reached(const ucp_data_t *data)
{
    return data->kind == UCP_DATA_DEVICE && ucp_gpu_data(data)->peer != NULL;
}

/* Posts the copy, as ucp_zcopy_advance would: drain the request, then ask ucp_zcopy_was_refused. */
void ucp_gpu_copy(ucp_request_t *request, bool is_put);

/* Adds to a sender's offer what lets the peer fetch a device buffer by itself. */
void ucp_gpu_lend(ucp_request_t *request, ucp_wire_offer_t *offer);

/* Whether the lane can reach the request's device buffer. Sets *local, unless the caller's handle
 * has done so, to a registration that lasts as long as the request. */
bool ucp_gpu_register(ucp_request_t *request, const uct_lane_t *lane, bool is_put,
                      const uct_mem_t **local);

/* Registers a device range with a domain; NULL if that is denied. */
uct_mem_t *ucp_gpu_import_range(uct_domain_t *domain, const ucs_gpu_memory_t *memory, void *address,
                                size_t length, unsigned access);

/* For UCX_PROTO_INFO. */
void ucp_gpu_print_path(FILE *stream, const ucp_ep_t *ep, const uct_iface_t *iface);

#endif
