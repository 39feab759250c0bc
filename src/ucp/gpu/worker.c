/* A worker's queues of copies, which it has only once it has met device memory. */
#include "gpu.h"

#include <ucs/host/sys.h>

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A stream that fails, or ends with its context, signals nothing. */
#define UCP_GPU_LONGEST_SLEEP UCS_SEC

typedef struct ucp_gpu {
    uct_poller_t poller; /* active while a job is awaited */
    ucs_list_t queues;
    int eventfd;
} ucp_gpu_t;

static bool ucp_gpu_is_idle(const ucp_gpu_t *gpu)
{
    ucs_list_for_each(ucs_gpu_queue_t, queue, &gpu->queues, link) {
        if (!ucs_gpu_queue_is_idle(queue)) {
            return false;
        }
    }
    return true;
}

static unsigned ucp_gpu_progress(uct_poller_t *poller)
{
    ucp_gpu_t *gpu = ucs_container_of(poller, ucp_gpu_t, poller);
    unsigned count = 0;

    ucs_list_for_each(ucs_gpu_queue_t, queue, &gpu->queues, link) {
        count += ucs_gpu_queue_progress(queue);
    }
    if (ucp_gpu_is_idle(gpu)) {
        uct_poller_deactivate(poller);
    }
    return count;
}

static ucs_status_t ucp_gpu_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    ucp_gpu_t *gpu = ucs_container_of(poller, ucp_gpu_t, poller);
    eventfd_t signals;

    eventfd_read(gpu->eventfd, &signals);
    ucs_list_for_each(ucs_gpu_queue_t, queue, &gpu->queues, link) {
        if (ucs_gpu_queue_arm(queue, gpu->eventfd) != UCS_OK) {
            return UCS_ERR_BUSY;
        }
    }
    if (!ucp_gpu_is_idle(gpu)) {
        *deadline = ucs_min(*deadline, ucs_time_now() + UCP_GPU_LONGEST_SLEEP);
    }
    return UCS_OK;
}

static ucs_status_t ucp_gpu_open_eventfd(ucp_worker_t *worker, int *fd)
{
    while ((*fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0) {
        if (!ucs_fd_limit_raise()) {
            return ucs_errno_status("creating a descriptor for GPU events");
        }
    }
    ucs_status_t status = uct_worker_watch_fd(&worker->uct, *fd);
    if (status != UCS_OK) {
        close(*fd);
    }
    return status;
}

static ucs_status_t ucp_gpu_start(ucp_worker_t *worker)
{
    static const uct_poller_ops_t ops = {.progress = ucp_gpu_progress, .arm = ucp_gpu_arm};
    ucp_gpu_t *gpu                    = malloc(sizeof(*gpu));

    if (gpu == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    gpu->eventfd        = -1;
    ucs_status_t status = worker->uct.wakeup ? ucp_gpu_open_eventfd(worker, &gpu->eventfd) : UCS_OK;
    if (status != UCS_OK) {
        free(gpu);
        return status;
    }
    ucs_list_init(&gpu->queues);
    uct_poller_add(&worker->uct, &gpu->poller, &ops);
    worker->gpu = gpu;
    return UCS_OK;
}

ucs_status_t ucp_gpu_queue(ucp_worker_t *worker, const ucs_gpu_memory_t *memory,
                           ucs_gpu_queue_t **queue_p)
{
    ucs_status_t status = worker->gpu != NULL ? UCS_OK : ucp_gpu_start(worker);

    return status == UCS_OK ? ucs_gpu_queue_get(&worker->gpu->queues, memory, queue_p) : status;
}

static void ucp_gpu_on_copied(ucs_gpu_job_t *job, ucs_status_t status)
{
    ucp_gpu_data_t *gpu    = ucs_container_of(job, ucp_gpu_data_t, job);
    ucp_request_t *request = gpu->copier;
    bool has_other_way     = status != UCS_OK && gpu->peer != NULL;

    gpu->copier = NULL;
    gpu->peer   = NULL;
    if (status != UCS_OK && !has_other_way) {
        request->data.status = status;
    }
    if (--request->conn->num_copies == 0 && request->conn->status != UCS_OK) {
        ucp_conn_need_attention(request->conn);
    }
    uct_completion_done(&request->comp, has_other_way ? UCS_ERR_UNSUPPORTED : UCS_OK);
}

void ucp_gpu_post(ucp_request_t *request)
{
    ucp_gpu_data_t *gpu = ucp_gpu_data(&request->data);

    if (gpu->job.first == 0 || gpu->copier != NULL) {
        return;
    }
    ucp_request_post(request);
    request->conn->num_copies++;
    gpu->copier     = request;
    gpu->job.on_end = ucp_gpu_on_copied;
    ucs_gpu_await(&gpu->job);
    uct_poller_activate(&request->worker->gpu->poller);
    ucp_worker_rouse(request->worker);
}

/* Other threads read both pointers with no lock. */
static ucs_gpu_watch_t ucp_gpu_renew_watch(ucp_worker_t *worker)
{
    ucs_gpu_watch_t watch = worker->context->gpu.types != 0 ? ucs_gpu_watch() : &ucs_gpu_never;

    if (watch != __atomic_load_n(&worker->gpu_watch, __ATOMIC_RELAXED)) {
        __atomic_store_n(&worker->gpu_watch, watch, __ATOMIC_RELAXED);
        __atomic_store_n(&worker->gate, worker->is_locking ? &ucs_gpu_always : watch,
                         __ATOMIC_RELAXED);
    }
    return watch;
}

bool ucp_gpu_detect(ucp_worker_t *worker, const void *address, ucs_gpu_memory_t *memory)
{
    *memory = (ucs_gpu_memory_t){0};
    return ucp_gpu_may_be_used(worker) && *ucp_gpu_renew_watch(worker) != NULL &&
           ucs_gpu_detect(address, memory);
}

ucs_status_t ucp_gpu_move_now(ucp_worker_t *worker, const ucs_gpu_memory_t *memory, void *address,
                              void *host, size_t length, bool is_load)
{
    ucs_gpu_job_t job = {0};
    ucs_gpu_queue_t *queue;

    if (memory->kind == NULL) {
        memcpy(is_load ? host : address, is_load ? address : host, length);
        return UCS_OK;
    }
    ucs_status_t status = ucp_gpu_queue(worker, memory, &queue);
    if (status != UCS_OK) {
        return status;
    }
    if (is_load) {
        status = ucs_gpu_read(queue, &job, host, address, length, 0);
    } else {
        ucs_gpu_write(queue, &job, address, host, length);
    }
    return ucs_gpu_finish(queue, &job) == UCS_OK ? status : UCS_ERR_IO_ERROR;
}

ucs_status_t ucp_gpu_take_put(ucp_conn_t *conn, void *address, const void *bytes, size_t length)
{
    ucs_gpu_job_t job = {0};
    ucs_gpu_memory_t memory;
    ucs_gpu_queue_t *queue;
    ucs_status_t status = ucp_gpu_detect(conn->worker, address, &memory)
                              ? ucp_gpu_queue(conn->worker, &memory, &queue)
                              : UCS_ERR_INVALID_ADDR;

    if (status != UCS_OK || length == 0) {
        return status;
    }
    if (conn->order.landing != queue) {
        ucp_conn_land_puts(conn);
    }
    ucs_gpu_write(queue, &job, address, bytes, length);
    if (conn->order.landing == NULL) {
        conn->order.landing       = queue;
        conn->order.landing_since = job.first;
    }
    return UCS_OK;
}

static void ucp_gpu_worker_init(ucp_worker_t *worker)
{
    ucp_gpu_renew_watch(worker);
}

static void ucp_gpu_worker_cleanup(ucp_worker_t *worker)
{
    ucp_gpu_t *gpu = worker->gpu;

    if (gpu == NULL) {
        return;
    }
    ucs_list_for_each(ucs_gpu_queue_t, queue, &gpu->queues, link) {
        ucs_gpu_queue_close(queue);
    }
    uct_poller_remove(&gpu->poller);
    if (gpu->eventfd >= 0) {
        close(gpu->eventfd);
    }
    free(gpu);
}

const ucp_feature_t ucp_gpu_feature = {.worker_init    = ucp_gpu_worker_init,
                                       .worker_cleanup = ucp_gpu_worker_cleanup};
