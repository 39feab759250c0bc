#include <uct/api/worker.h>

#include <ucs/debug/log.h>
#include <ucs/host/random.h>
#include <ucs/host/sys.h>
#include <ucs/net/fork.h>
#include <ucs/net/socket.h>

#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* The clock costs as much as several idle polls, so a spinning caller looks at it only every few
 * microseconds. In between it glances at the CPU's cycle counter, which tells cheaply that it has
 * been away. A caller that progresses rarely looks in every call. */
#define UCT_CLOCK_PERIOD   (20 * UCS_USEC)
#define UCT_CLOCK_PAUSE    (4 * UCT_CLOCK_PERIOD)
#define UCT_CLOCK_MAX_PACE 31

#if defined(__x86_64__)
static uint64_t uct_cycles(void)
{
    return __builtin_ia32_rdtsc();
}

/* The counter's rate is not published. Being out by a factor of two does no harm. */
static uint64_t uct_cycles_per_second(void)
{
    return 2500000000;
}
#elif defined(__aarch64__)
static uint64_t uct_cycles(void)
{
    uint64_t cycles;

    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(cycles));
    return cycles;
}

static uint64_t uct_cycles_per_second(void)
{
    uint64_t rate;

    __asm__ volatile("mrs %0, cntfrq_el0" : "=r"(rate));
    return rate;
}
#else
static uint64_t uct_cycles(void)
{
    return ucs_time_now();
}

static uint64_t uct_cycles_per_second(void)
{
    return UCS_SEC;
}
#endif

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
        .polled        = &worker->crowd,
        .crowd         = {.ops.progress = uct_worker_poll_crowd, .worker = worker},
        .glance_period = UCT_GLANCE_CALLS * UCT_IDLE_CALL_WEIGHT - 1,
        .pause_cycles  = UINT64_MAX,
        .now           = ucs_time_now(),
        .next_tick     = UCS_TIME_NEVER,
        .upcalls       = upcalls,
        .id            = ucs_random(),
        .secret        = ucs_random(),
        .wakeup        = wakeup,
        .event_fd      = -1,
        .timer_fd      = -1,
        .driver        = ucs_thread_id(),
        .generation    = ucs_fork_generation(),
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

void uct_worker_notice_pauses(uct_worker_t *worker, int idle_calls)
{
    int period = idle_calls * UCT_IDLE_CALL_WEIGHT - 1;

    worker->glance_period = period < worker->glance_period ? period : worker->glance_period;
    worker->pause_cycles  = uct_cycles_per_second() / (UCS_SEC / UCT_CLOCK_PAUSE);
}

static UCS_NOINLINE unsigned uct_worker_look(uct_worker_t *worker, unsigned count)
{
    ucs_time_t now = ucs_time_now();
    ucs_time_t gap = now - worker->now;

    if (gap > UCT_CLOCK_PAUSE) {
        worker->pace = 0;
    } else if (gap < UCT_CLOCK_PERIOD) {
        worker->pace = (2 * worker->pace + 1) & UCT_CLOCK_MAX_PACE;
    }
    worker->glances_left    = (int)worker->pace;
    worker->clock_countdown = worker->pace == 0 ? 0 : worker->glance_period;
    __atomic_store_n(&worker->now, now, __ATOMIC_RELAXED); /* other threads may look */
    __atomic_store_n(&worker->driver, ucs_thread_id(), __ATOMIC_RELAXED);
    return now < worker->next_tick ? count : uct_worker_run_due(worker, count, now);
}

bool uct_worker_was_away(const uct_worker_t *worker, uint64_t *cycles)
{
    uint64_t before = *cycles;

    *cycles = uct_cycles();
    return *cycles - before > worker->pause_cycles;
}

unsigned uct_worker_glance(uct_worker_t *worker, unsigned count)
{
    if (uct_worker_was_away(worker, &worker->cycles) || --worker->glances_left < 0) {
        return uct_worker_look(worker, count);
    }
    worker->clock_countdown = worker->glance_period;
    return count;
}

ucs_status_t uct_worker_watch_fd(uct_worker_t *worker, int fd)
{
    struct epoll_event event = {.events = EPOLLIN};

    if (worker->wakeup && epoll_ctl(worker->event_fd, EPOLL_CTL_ADD, fd, &event) != 0) {
        return ucs_errno_status("adding a descriptor to a worker's event set");
    }
    return UCS_OK;
}

/* A forked child shares the set with its parent. */
void uct_worker_unwatch_fd(uct_worker_t *worker, int fd)
{
    if (worker->wakeup && worker->generation == ucs_fork_generation()) {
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

    worker->clock_countdown = 0; /* whatever the outcome, the next call must run due ticks */
    worker->glances_left    = 0;
    for (uint64_t left = worker->present; left != 0; left &= left - 1) {
        uct_poller_t *poller = worker->pollers[__builtin_ctzll(left)];
        ucs_status_t status  = poller->ops.arm(poller, &deadline);
        if (status != UCS_OK) {
            return status;
        }
    }
    return uct_worker_set_timer(worker, deadline);
}
