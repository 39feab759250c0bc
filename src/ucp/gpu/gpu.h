/* Device memory in the protocols.
 *
 * To messages, a device buffer is data that is packed and unpacked, through pinned memory, so every
 * protocol serves it. Rendezvous and one-sided operations first try the ways in direct.h. */
#ifndef UCP_GPU_GPU_H_
#define UCP_GPU_GPU_H_

#include <ucp/conn/conn.h>
#include <ucs/gpu/share.h>

extern const ucp_feature_t ucp_gpu_feature;

/* What a ucp_data_t of a device kind points to. */
typedef struct {
    ucp_device_data_t super;
    ucp_worker_t *worker;
    ucs_gpu_memory_t memory; /* of the buffer, or of the iov entry under way */
    ucs_gpu_queue_t *queue;  /* NULL for host memory that meets no mapping */
    ucs_gpu_job_t job;
    const ucp_dt_iov_t *entry;
    size_t skip; /* in that entry */
    uint64_t
        company; /* not 0 if its bytes may be fetched with those of requests that have the same */
    ucp_request_t *copier; /* while its job is awaited */

    /* For direct.c. */
    char *peer; /* the other end's bytes, as the queue's context sees them */
    ucs_gpu_entry_t *mapping;
    ucs_gpu_entry_t *registrations[UCP_MAX_RAILS];
    bool is_dma_target;
} ucp_gpu_data_t;

UCS_INLINE ucp_gpu_data_t *ucp_gpu_data(const ucp_data_t *data)
{
    return ucs_container_of(data->device, ucp_gpu_data_t, super);
}

/* A call's parameters, once the memory behind its buffer is known. */
typedef struct {
    ucp_device_param_t super;
    ucp_worker_t *worker;
    ucs_gpu_memory_t memory;
} ucp_gpu_param_t;

/* Whether the process may hold device memory. A look may show that it does not. */
UCS_INLINE bool ucp_gpu_may_be_used(const ucp_worker_t *worker)
{
    return ucs_unlikely(ucs_gpu_is_stirred(&worker->gpu_watch));
}

/* Returns `param`, or a copy in `room` that says what the buffer really is. */
const ucp_request_param_t *ucp_gpu_resolve(ucp_gpu_param_t *room, ucp_worker_t *worker,
                                           const void *buffer, size_t count,
                                           const ucp_request_param_t *param);

/* Comes first in each call that takes a buffer, behind its fast path. Needs no lock. */
#define UCP_GPU_RESOLVE(worker, buffer, count, param) \
    ucp_gpu_param_t resolved; \
    if (ucp_gpu_may_be_used(worker)) { \
        (param) = ucp_gpu_resolve(&resolved, worker, buffer, count, param); \
    }

/* Whether this is device memory. */
bool ucp_gpu_detect(ucp_worker_t *worker, const void *address, ucs_gpu_memory_t *memory);

/* Turns contiguous data, or an iov, into data of a device kind. `memory` is NULL for an iov. */
ucs_status_t ucp_gpu_adopt(ucp_data_t *data, ucp_worker_t *worker, const ucs_gpu_memory_t *memory);

/* Between `address`, in host or device memory, and the host. Waits for the copy. */
ucs_status_t ucp_gpu_move_now(ucp_worker_t *worker, const ucs_gpu_memory_t *memory, void *address,
                              void *host, size_t length, bool is_load);

/* The worker's queue for this memory's context. Logs a failure. */
ucs_status_t ucp_gpu_queue(ucp_worker_t *worker, const ucs_gpu_memory_t *memory,
                           ucs_gpu_queue_t **queue_p);

/* Makes the end of the request's copies one of its posts. If they fail, so does its data; or where
 * it has a `peer`, the post ends with UCS_ERR_UNSUPPORTED, which asks for another way. */
void ucp_gpu_post(ucp_request_t *request);

/* Lets a request's short device data be fetched in one batch with that of its neighbours in a
 * queue, if they name the same `company`. False if it is not such data. */
bool ucp_gpu_has_company(ucp_data_t *data, uint64_t company);

/* Takes a peer's put for the device. It lands before the connection's next notice. */
ucs_status_t ucp_gpu_take_put(ucp_conn_t *conn, void *address, const void *bytes, size_t length);

#endif
