/* Kernels read a memory list through inline code in UCX's headers, in a layout that is private. */
#include "gpu.h"

#include <ucp/api/device/ucp_host.h>

static ucs_status_t ucp_device_refuse_list(void)
{
    ucs_error("GPU kernels cannot start transfers on Laneway: use ucp_put_nbx from the host");
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t ucp_device_local_mem_list_create(const ucp_device_mem_list_params_t *params,
                                              ucp_device_local_mem_list_h *mem_list_h)
{
    return ucp_device_refuse_list();
}

ucs_status_t ucp_device_remote_mem_list_create(const ucp_device_mem_list_params_t *params,
                                               ucp_device_remote_mem_list_h *mem_list_h)
{
    return ucp_device_refuse_list();
}

uint32_t ucp_device_get_mem_list_length(const void *mem_list_h)
{
    return 0;
}

void ucp_device_mem_list_release(void *mem_list_h)
{
}

static ucs_status_t ucp_device_counter_move(ucp_worker_t *worker, void *counter, uint64_t *value,
                                            bool is_load)
{
    ucs_gpu_memory_t memory;

    UCP_WORKER_GUARD(worker);
    ucp_gpu_detect(worker, counter, &memory);
    return ucp_gpu_move_now(worker, &memory, counter, value, sizeof(*value), is_load);
}

ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                     void *counter_ptr)
{
    return ucp_device_counter_move(worker, counter_ptr, &(uint64_t){0}, false);
}

uint64_t ucp_device_counter_read(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                 void *counter_ptr)
{
    uint64_t value = 0;

    ucp_device_counter_move(worker, counter_ptr, &value, true);
    return value;
}
