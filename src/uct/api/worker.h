/* The progress engine: it polls what is busy, runs timers, and lets a thread sleep. */
#ifndef UCT_API_WORKER_H_
#define UCT_API_WORKER_H_

#include <ucs/sys/landing.h>
#include <ucs/time/clock.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

#define UCT_MAX_POLLERS 64
#define UCT_MESSAGE_IDS 32
/* An idle call brings the next glance at the time this much nearer than a busy one, whose caller
 * should get on with its events. */
#define UCT_IDLE_CALL_WEIGHT 4
#define UCT_GLANCE_CALLS     4 /* idle ones, unless a poller asks for fewer */

typedef struct uct_worker uct_worker_t;
typedef struct uct_poller uct_poller_t;
typedef struct uct_iface uct_iface_t;
typedef struct uct_lane uct_lane_t;
typedef struct uct_upcalls uct_upcalls_t;

/* `data` is unaligned and lent for the call only. The handler always consumes the message. */
typedef void (*uct_handler_t)(uct_lane_t *lane, const void *data, size_t length);

/* Both `progress` and `tick` return the number of events that they handled: 0 when idle. */
typedef struct {
    /* Runs in every progress call while the poller is active. */
    unsigned (*progress)(uct_poller_t *poller);
    /* Runs once, in a progress call soon after the time given to uct_poller_schedule. */
    unsigned (*tick)(uct_poller_t *poller, ucs_time_t now);
    /* Prepares to sleep, only if worker->wakeup. UCS_ERR_BUSY if there is work now, which the next
     * progress call must find. After UCS_OK, new work makes a watched descriptor readable, and the
     * next progress call must find that too. It clears old events from its descriptors, makes no
     * upcall, and lowers *deadline if it needs a tick by then even during the sleep. */
    ucs_status_t (*arm)(uct_poller_t *poller, ucs_time_t *deadline);
} uct_poller_ops_t;

/* A source of events. It starts inactive, with no tick scheduled. */
struct uct_poller {
    uct_poller_ops_t ops;
    uct_worker_t *worker;
    uint64_t bit;
    ucs_time_t next_tick;
};

struct uct_worker {
    uct_poller_t *polled;  /* the only active poller, or else `crowd` */
    uint64_t active;       /* a bit per poller */
    int clock_countdown;   /* below 0 at the next glance at the cycle counter */
    int glance_period;     /* what that starts from */
    int glances_left;      /* until the next look at the clock */
    unsigned pace;         /* glances between two looks; 0 while the caller is slow */
    uint64_t cycles;       /* at the last glance */
    uint64_t pause_cycles; /* a longer gap between two glances calls for a look */
    ucs_time_t now;        /* at the last look */
    ucs_time_t next_tick;
    uint64_t present;   /* a bit per poller, active or not */
    uct_poller_t crowd; /* polls every active one */
    uct_poller_t *pollers[UCT_MAX_POLLERS];

    uct_handler_t handlers[UCT_MESSAGE_IDS];
    const uct_upcalls_t *upcalls;
    uint64_t id;
    uint64_t secret;
    size_t expected_peers; /* the owner's estimate, set before any iface opens; 0 if it has none */
    bool wakeup;           /* the owner may sleep */
    bool in_progress;      /* upcalls are running */
    int event_fd;          /* an epoll set, if `wakeup` */
    int timer_fd;          /* in that set, once a sleep has had a deadline */
    int driver;            /* the thread that last looked at the clock */
    unsigned generation;   /* see ucs_fork_generation */
    ucs_landing_t landing;
};

/* The caller then fills every one of worker->handlers. */
ucs_status_t uct_worker_init(uct_worker_t *worker, const uct_upcalls_t *upcalls, bool wakeup);
void uct_worker_cleanup(uct_worker_t *worker);

/* UCS_OK if it is safe to sleep on event_fd, UCS_ERR_BUSY if progress has work. */
ucs_status_t uct_worker_arm(uct_worker_t *worker);

/* A readable `fd` ends a sleep. Both do nothing unless worker->wakeup. */
ucs_status_t uct_worker_watch_fd(uct_worker_t *worker, int fd);
void uct_worker_unwatch_fd(uct_worker_t *worker, int fd);

/* There is room for every domain's iface and a few more. */
void uct_poller_add(uct_worker_t *worker, uct_poller_t *poller, const uct_poller_ops_t *ops);
void uct_poller_remove(uct_poller_t *poller);

UCS_INLINE void uct_worker_set_active(uct_worker_t *worker, uint64_t active)
{
    worker->active = active;
    worker->polled = active != 0 && (active & (active - 1)) == 0
                         ? worker->pollers[__builtin_ctzll(active)]
                         : &worker->crowd;
}

UCS_INLINE void uct_poller_activate(uct_poller_t *poller)
{
    if (!(poller->worker->active & poller->bit)) {
        uct_worker_set_active(poller->worker, poller->worker->active | poller->bit);
    }
}

UCS_INLINE void uct_poller_deactivate(uct_poller_t *poller)
{
    uct_worker_set_active(poller->worker, poller->worker->active & ~poller->bit);
}

/* Whether a system call in this poller's `progress` would slow another one down. */
UCS_INLINE bool uct_poller_has_company(const uct_poller_t *poller)
{
    return (poller->worker->active & ~poller->bit) != 0;
}

/* Asks for a tick at `when`, unless an earlier one is due. */
UCS_INLINE void uct_poller_schedule(uct_poller_t *poller, ucs_time_t when)
{
    poller->next_tick         = ucs_min(poller->next_tick, when);
    poller->worker->next_tick = ucs_min(poller->worker->next_tick, when);
    if (when == 0) {
        poller->worker->glances_left = 0;
    }
}

/* When a caller that was spinning comes back from a pause, due ticks run within so many idle calls.
 * Without this it may take a hundred, but then only ucs_time_now decides, as a simulation needs. */
void uct_worker_notice_pauses(uct_worker_t *worker, int idle_calls);

/* Whether such a pause lies between *cycles and now, which it stores there. Unlike the clock, it
 * does not wait for earlier copies to end. */
bool uct_worker_was_away(const uct_worker_t *worker, uint64_t *cycles);

/* Runs due ticks if it is time to look. Returns `count` and the events that they handled. */
unsigned uct_worker_glance(uct_worker_t *worker, unsigned count);

/* Must not be called from an upcall. */
UCS_INLINE unsigned uct_worker_progress(uct_worker_t *worker)
{
    worker->in_progress = true;
    unsigned count      = worker->polled->ops.progress(worker->polled);
    if (count == 0) {
        if (ucs_unlikely((worker->clock_countdown -= UCT_IDLE_CALL_WEIGHT) < 0)) {
            count = uct_worker_glance(worker, 0);
        }
    } else if (ucs_unlikely(--worker->clock_countdown < 0)) {
        count = uct_worker_glance(worker, count);
    }
    worker->in_progress = false;
    return count;
}

END_C_DECLS

#endif
