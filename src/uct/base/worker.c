#include <uct/api/worker.h>

#include <ucs/debug/log.h>
#include <ucs/host/random.h>
#include <ucs/host/sys.h>
#include <ucs/net/socket.h>

#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* The clock costs as much as several idle polls, so a spinning caller reads it only every few
 * calls. A caller that progresses rarely reads it every time, or its timers would starve;
 * but a few times in a row, a call that has events for it returns without the timers' delay. */
#define UCT_CLOCK_MAX_STRIDE 64
#define UCT_CLOCK_PERIOD     (20 * UCS_USEC)
#define UCT_CLOCK_GRACE      7
#define UCT_CLOCK_LONG_GAP   (100 * UCS_MSEC) /* after which there is no grace */

static unsigned uct_worker_poll_crowd(uct_poller_t *crowd)
{
    uct_worker_t *worker = crowd->worker;
    unsigned count       = 0;

    for (uint64_t left = worker->active; left != 0; left = (left & (left - 1)) & worker->active) {
        uct_poller_t *poller = worker->pollers[__builtin_ctzll(left)];
        count += poller->ops.progress(poller);
    }
    return count;
}

ucs_status_t uct_worker_init(uct_worker_t *worker, const uct_upcalls_t *upcalls, bool wakeup)
{
    *worker = (uct_worker_t){
        .polled          = &worker->crowd,
        .crowd           = {.ops.progress = uct_worker_poll_crowd, .worker = worker},
        .clock_countdown = 1,
        .clock_stride    = 1,
        .now             = ucs_time_now(),
        .next_tick       = UCS_TIME_NEVER,
        .upcalls         = upcalls,
        .id              = ucs_random(),
        .secret          = ucs_random(),
        .wakeup          = wakeup,
        .event_fd        = -1,
        .timer_fd        = -1,
    };
    if (wakeup && (worker->event_fd = ucs_epoll_open()) < 0) {
        return ucs_errno_status("creating a worker's event set");
    }
    return UCS_OK;
}

void uct_worker_cleanup(uct_worker_t *worker)
{
    if (worker->timer_fd >= 0) {
        close(worker->timer_fd);
    }
    if (worker->event_fd >= 0) {
        close(worker->event_fd);
    }
}

void uct_poller_add(uct_worker_t *worker, uct_poller_t *poller, const uct_poller_ops_t *ops)
{
    unsigned index = 0;

    while (worker->pollers[index] != NULL) {
        index++;
        ucs_assert(index < UCT_MAX_POLLERS);
    }
    *poller = (uct_poller_t){
        .ops = *ops, .worker = worker, .bit = UCS_BIT(index), .next_tick = UCS_TIME_NEVER};
    worker->pollers[index] = poller;
    worker->present |= poller->bit;
}

void uct_poller_remove(uct_poller_t *poller)
{
    poller->worker->present &= ~poller->bit;
    uct_poller_deactivate(poller);
    poller->worker->pollers[__builtin_ctzll(poller->bit)] = NULL;
}

static UCS_NOINLINE unsigned uct_worker_run_due(uct_worker_t *worker, unsigned count,
                                                ucs_time_t now)
{
    worker->next_tick = UCS_TIME_NEVER;
    for (uint64_t left = worker->present; left != 0; left = (left & (left - 1)) & worker->present) {
        uct_poller_t *poller = worker->pollers[__builtin_ctzll(left)];
        if (poller->next_tick <= now) {
            poller->next_tick = UCS_TIME_NEVER;
            count += poller->ops.tick(poller, now);
        } else {
            worker->next_tick = ucs_min(worker->next_tick, poller->next_tick);
        }
    }
    return count;
}

unsigned uct_worker_run_ticks(uct_worker_t *worker, unsigned count)
{
    ucs_time_t now = ucs_time_now();

    worker->is_spinning =
        now - worker->now < UCT_CLOCK_PERIOD && worker->clock_stride == UCT_CLOCK_MAX_STRIDE;
    if (now - worker->now > 4 * UCT_CLOCK_PERIOD) {
        worker->clock_countdown = worker->clock_stride = 1;
        worker->clock_grace = now - worker->now < UCT_CLOCK_LONG_GAP ? UCT_CLOCK_GRACE : 0;
    } else {
        worker->clock_stride <<=
            now - worker->now < UCT_CLOCK_PERIOD && worker->clock_stride < UCT_CLOCK_MAX_STRIDE;
        worker->clock_countdown = worker->clock_stride;
    }
    __atomic_store_n(&worker->now, now, __ATOMIC_RELAXED); /* other threads may look */
    return now < worker->next_tick ? count : uct_worker_run_due(worker, count, now);
}

ucs_status_t uct_worker_watch_fd(uct_worker_t *worker, int fd)
{
    struct epoll_event event = {.events = EPOLLIN};

    if (worker->wakeup && epoll_ctl(worker->event_fd, EPOLL_CTL_ADD, fd, &event) != 0) {
        return ucs_errno_status("adding a descriptor to a worker's event set");
    }
    return UCS_OK;
}

void uct_worker_unwatch_fd(uct_worker_t *worker, int fd)
{
    if (worker->wakeup) {
        epoll_ctl(worker->event_fd, EPOLL_CTL_DEL, fd, NULL);
    }
}

/* Setting the timer also clears its last expiry. */
static ucs_status_t uct_worker_set_timer(uct_worker_t *worker, ucs_time_t deadline)
{
    struct itimerspec timer = {0};

    if (deadline == UCS_TIME_NEVER && worker->timer_fd < 0) {
        return UCS_OK;
    }
    if (worker->timer_fd < 0) {
        while ((worker->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) < 0) {
            if (!ucs_fd_limit_raise()) {
                return ucs_errno_status("creating a worker's timer");
            }
        }
        ucs_status_t status = uct_worker_watch_fd(worker, worker->timer_fd);
        if (status != UCS_OK) {
            close(worker->timer_fd);
            worker->timer_fd = -1;
            return status;
        }
    }
    if (deadline != UCS_TIME_NEVER) {
        ucs_time_t now         = ucs_time_now();
        ucs_time_t wait        = deadline > now ? deadline - now : 1;
        timer.it_value.tv_sec  = (time_t)(wait / UCS_SEC);
        timer.it_value.tv_nsec = (long)(wait % UCS_SEC);
    }
    if (timerfd_settime(worker->timer_fd, 0, &timer, NULL) != 0) {
        return ucs_errno_status("setting a worker's timer");
    }
    return UCS_OK;
}

ucs_status_t uct_worker_arm(uct_worker_t *worker)
{
    ucs_time_t deadline = UCS_TIME_NEVER;

    worker->clock_countdown = 1; /* whatever the outcome, the next call must run due ticks */
    worker->clock_grace     = 0;
    for (unsigned i = 0; i < UCT_MAX_POLLERS; i++) {
        uct_poller_t *poller = worker->pollers[i];
        ucs_status_t status  = poller == NULL ? UCS_OK : poller->ops.arm(poller, &deadline);
        if (status != UCS_OK) {
            return status;
        }
    }
    return uct_worker_set_timer(worker, deadline);
}
