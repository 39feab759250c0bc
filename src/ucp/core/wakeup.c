/* Sleeping until a worker has work. */
#include "core.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

ucs_status_t ucp_worker_wakeup_init(ucp_worker_t *worker, const ucp_worker_params_t *params)
{
    unsigned events          = ucp_field(params, UCP_WORKER_PARAM_FIELD_EVENTS, events, 0);
    struct epoll_event event = {
        .events   = EPOLLIN | (events & UCP_WAKEUP_EDGE ? EPOLLET : 0),
        .data.ptr = ucp_field(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data, NULL),
    };

    if (!worker->uct.wakeup) {
        return UCS_OK;
    }
    while ((worker->signal_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0) {
        if (!ucs_fd_limit_raise()) {
            return ucs_errno_status("creating a worker's signal descriptor");
        }
    }
    if ((params->field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD) &&
        epoll_ctl(params->event_fd, EPOLL_CTL_ADD, worker->uct.event_fd, &event) != 0) {
        return ucs_errno_status("adding the worker to the caller's epoll set %d", params->event_fd);
    }
    return uct_worker_watch_fd(&worker->uct, worker->signal_fd);
}

void ucp_worker_wakeup_cleanup(ucp_worker_t *worker)
{
    if (worker->signal_fd >= 0) {
        close(worker->signal_fd);
    }
}

ucs_status_t ucp_worker_signal(ucp_worker_h worker)
{
    ucs_status_t status = ucp_context_require(worker->context, UCP_FEATURE_WAKEUP, __func__);

    if (status == UCS_OK && eventfd_write(worker->signal_fd, 1) != 0 && errno != EAGAIN) {
        status = ucs_errno_status("signalling a worker");
    }
    return status;
}

ucs_status_t ucp_worker_arm(ucp_worker_h worker)
{
    ucs_status_t status = ucp_context_require(worker->context, UCP_FEATURE_WAKEUP, __func__);
    eventfd_t signals;

    if (status != UCS_OK) {
        return status;
    }
    UCP_WORKER_GUARD(worker);
    if (worker->is_stepped_out || worker->is_inert ||
        eventfd_read(worker->signal_fd, &signals) == 0 || !ucs_list_is_empty(&worker->needy) ||
        !ucs_list_is_empty(&worker->deferred)) {
        return UCS_ERR_BUSY;
    }
    status        = uct_worker_arm(&worker->uct);
    worker->armed = status == UCS_OK;
    worker->attention |= worker->armed; /* so that the next progress call disarms */
    return status;
}

ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd)
{
    ucs_status_t status = ucp_context_require(worker->context, UCP_FEATURE_WAKEUP, __func__);

    if (status == UCS_OK) {
        *fd = worker->uct.event_fd;
    }
    return status;
}

ucs_status_t ucp_worker_wait(ucp_worker_h worker)
{
    struct pollfd events = {.fd = worker->uct.event_fd, .events = POLLIN};
    ucs_status_t status  = ucp_worker_arm(worker);

    if (status != UCS_OK) {
        return status == UCS_ERR_BUSY ? UCS_OK : status;
    }
    while (poll(&events, 1, -1) < 0) {
        if (errno != EINTR) {
            return ucs_errno_status("waiting for a worker's events");
        }
    }
    return UCS_OK;
}

void ucp_worker_wait_mem(ucp_worker_h worker, void *address)
{
    ucs_cpu_relax();
}
