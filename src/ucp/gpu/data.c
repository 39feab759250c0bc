/* A caller's device buffer: finding that it is one, and staging its bytes. */
#include "gpu.h"

#include <stdlib.h>

static void ucp_gpu_fail(ucp_data_t *data, ucs_status_t status)
{
    data->status = data->status == UCS_OK ? status : data->status;
}

/* `ahead` more bytes of the same run follow. */
static void ucp_gpu_move_run(ucp_data_t *data, char *run, char *flat, size_t length, size_t ahead,
                             bool is_pack)
{
    ucp_gpu_data_t *gpu = ucp_gpu_data(data);

    if (gpu->memory.kind == NULL) {
        memcpy(is_pack ? flat : run, is_pack ? run : flat, length);
    } else if (is_pack) {
        ucp_gpu_fail(data, ucs_gpu_read(gpu->queue, &gpu->job, flat, run, length, ahead));
    } else {
        ucs_gpu_write(gpu->queue, &gpu->job, run, flat, length);
    }
}

static void ucp_gpu_open_entry(ucp_data_t *data)
{
    ucp_gpu_data_t *gpu    = ucp_gpu_data(data);
    ucs_gpu_queue_t *queue = gpu->queue;

    if (ucp_gpu_detect(gpu->worker, gpu->entry->buffer, &gpu->memory)) {
        ucp_gpu_fail(data, ucp_gpu_queue(gpu->worker, &gpu->memory, &gpu->queue));
    }
    if (gpu->queue != queue && queue != NULL) {
        ucp_gpu_fail(data, ucs_gpu_finish(queue, &gpu->job));
    }
}

bool ucp_gpu_has_company(ucp_data_t *data, uint64_t company)
{
    ucp_gpu_data_t *gpu = ucp_gpu_data(data);

    gpu->company = gpu->memory.kind != NULL && data->length <= UCS_GPU_SLOT_SIZE / 2 ? company : 0;
    return gpu->company != 0;
}

static void ucp_gpu_gather(ucp_request_t *first)
{
    const ucp_gpu_data_t *leader = ucp_gpu_data(&first->data);
    ucs_list_t *link             = &first->link;

    do {
        ucp_data_t *data = &ucs_container_of(link, ucp_request_t, link)->data;
        if (data->kind != UCP_DATA_DEVICE || ucp_gpu_data(data)->company != leader->company ||
            ucp_gpu_data(data)->queue != leader->queue ||
            !ucs_gpu_gather(leader->queue, &ucp_gpu_data(data)->job, data->buffer, data->length,
                            link == &first->link)) {
            return;
        }
        link = link->next;
    } while (link != &first->link && link != &first->conn->pending && link != &first->conn->bulk);
}

static void ucp_gpu_move(ucp_data_t *data, char *flat, size_t length, bool is_pack)
{
    ucp_gpu_data_t *gpu = ucp_gpu_data(data);

    if (data->kind == UCP_DATA_DEVICE) {
        if (gpu->company != 0 && data->offset == 0 && !ucs_gpu_is_gathered(gpu->queue, &gpu->job)) {
            ucp_gpu_gather(ucs_container_of(data, ucp_request_t, data));
        }
        ucp_gpu_move_run(data, data->buffer + data->offset, flat, length,
                         ucp_data_left(data) - length, is_pack);
        return;
    }
    for (size_t step; length > 0; flat += step, length -= step) {
        size_t left = gpu->entry->length - gpu->skip;
        step        = ucs_min(length, left);
        if (step > 0 && gpu->skip == 0) {
            ucp_gpu_open_entry(data);
        }
        if (step > 0 && data->status == UCS_OK) {
            ucp_gpu_move_run(data, (char *)gpu->entry->buffer + gpu->skip, flat, step, left - step,
                             is_pack);
        }
        gpu->skip = step == left ? 0 : gpu->skip + step;
        gpu->entry += step == left;
    }
}

static void ucp_gpu_finish(ucp_data_t *data)
{
    ucp_gpu_data_t *gpu = ucp_gpu_data(data);
    ucs_time_t lifetime = gpu->worker->context->config.gpu_cache_time;

    if (gpu->copier != NULL) {
        ucs_list_del(&gpu->job.link); /* the worker is ending */
    }
    if (gpu->queue != NULL) {
        ucp_gpu_fail(data, ucs_gpu_finish(gpu->queue, &gpu->job));
    }
    if (gpu->is_dma_target) {
        ucs_gpu_see_dma_writes(&gpu->memory);
    }
    if (gpu->mapping != NULL) {
        ucs_gpu_cache_put(gpu->mapping, lifetime);
    }
    for (unsigned i = 0; i < UCP_MAX_RAILS && gpu->registrations[i] != NULL; i++) {
        ucs_gpu_cache_put(gpu->registrations[i], lifetime);
    }
    free(gpu);
}

ucs_status_t ucp_gpu_adopt(ucp_data_t *data, ucp_worker_t *worker, const ucs_gpu_memory_t *memory)
{
    ucs_gpu_queue_t *queue = NULL;
    ucs_status_t status =
        memory != NULL && memory->kind != NULL ? ucp_gpu_queue(worker, memory, &queue) : UCS_OK;
    ucp_gpu_data_t *gpu = status == UCS_OK ? malloc(sizeof(*gpu)) : NULL;

    if (gpu == NULL) {
        return status == UCS_OK ? UCS_ERR_NO_MEMORY : status;
    }
    *gpu = (ucp_gpu_data_t){{ucp_gpu_move, ucp_gpu_finish},
                            worker,
                            .queue = queue,
                            .entry = (const ucp_dt_iov_t *)data->buffer};
    if (memory != NULL) {
        gpu->memory = *memory;
    }
    data->device_type = gpu->memory.type;
    data->kind        = memory != NULL ? UCP_DATA_DEVICE : UCP_DATA_DEVICE_IOV;
    data->device      = &gpu->super;
    return UCS_OK;
}

/* A receive may name more room than it has, as long as its message fits. */
static ucs_status_t ucp_gpu_adopt_buffer(ucp_data_t *data, const ucp_device_param_t *param,
                                         bool is_send)
{
    const ucp_gpu_param_t *resolved = ucs_container_of(param, const ucp_gpu_param_t, super);
    const ucs_gpu_memory_t *memory  = &resolved->memory;

    if (data->kind == UCP_DATA_IOV) {
        ucs_status_t status = ucp_gpu_adopt(data, resolved->worker, NULL);
        if (status == UCS_OK) {
            data->device_type = memory->type;
        }
        return status;
    }
    if (is_send && memory->sharing == UCS_GPU_SHARING_HANDLE &&
        !ucs_range_contains(memory->base, memory->size, (uintptr_t)data->buffer, data->length)) {
        ucs_error("%zu bytes at %p run past the end of their GPU allocation", data->length,
                  (void *)data->buffer);
        return UCS_ERR_INVALID_PARAM;
    }
    return ucp_gpu_adopt(data, resolved->worker, memory);
}

static bool ucp_gpu_find(ucp_worker_t *worker, const void *buffer, size_t count,
                         const ucp_request_param_t *param, ucs_gpu_memory_t *memory)
{
    const ucp_mem_t *memh   = param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH ? param->memh : NULL;
    const ucp_dt_iov_t *iov = buffer;
    size_t length;

    if (ucp_datatype_is_bytes(ucp_param_datatype(param), count, &length)) {
        if (memh != NULL && ucs_range_contains(memh->region.address, memh->region.length,
                                               (uintptr_t)buffer, length)) {
            *memory = memh->memory;
            return memory->kind != NULL && length > 0;
        }
        return length > 0 && ucp_gpu_detect(worker, buffer, memory);
    }
    for (size_t i = 0; ucp_param_datatype(param) == ucp_dt_make_iov() && i < count; i++) {
        if (iov[i].length > 0 && ucp_gpu_detect(worker, iov[i].buffer, memory)) {
            return true;
        }
    }
    return false;
}

const ucp_request_param_t *ucp_gpu_resolve(ucp_gpu_param_t *room, ucp_worker_t *worker,
                                           const void *buffer, size_t count,
                                           const ucp_request_param_t *param)
{
    uint32_t mask = param->op_attr_mask;
    ucs_memory_type_t hint =
        mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE ? param->memory_type : UCS_MEMORY_TYPE_UNKNOWN;
    bool says_device = !ucp_memory_type_is_host(hint);

    if (hint == UCS_MEMORY_TYPE_HOST ||
        (says_device && !ucp_context_serves(worker->context, hint))) {
        return param;
    }
    bool is_device = ucp_gpu_find(worker, buffer, count, param, &room->memory);
    if (!is_device && !says_device) {
        return param;
    }
    /* An older binary's block ends with the last field that it knows. */
    ucp_request_param_t *copy = &room->super.param;
    memcpy(copy, param,
           mask & UCP_REMOTE_LAYOUT_FIELDS ? sizeof(*copy)
           : mask & UCP_OP_ATTR_FIELD_MEMH ? offsetof(ucp_request_param_t, remote_datatype)
                                           : offsetof(ucp_request_param_t, memh));
    copy->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    copy->memory_type = is_device ? UCP_MEMORY_TYPE_RESOLVED : UCS_MEMORY_TYPE_HOST;
    room->super.adopt = ucp_gpu_adopt_buffer;
    room->worker      = worker;
    return copy;
}
