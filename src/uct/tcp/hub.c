/* Polling a worker's sockets: in every call while they are busy, and on a timer while they are not,
 * so that an idle network costs shared memory no system call. */
#include "tcp.h"

#include <ucs/host/sys.h>
#include <ucs/net/fork.h>

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define UCT_TCP_EVENTS      64
#define UCT_TCP_HOT_STREAK  4  /* arrivals in a row that make a lane hot */
#define UCT_TCP_EPOLL_EVERY 32 /* calls, beside a hot lane */
#define UCT_TCP_IDLE_POLLS  4096
#define UCT_TCP_ACK_SPACING \
    (15 * UCS_USEC)                        /* each draws a packet, which should be worth its cost */
#define UCT_TCP_LONG_REST   (64 * UCS_KIB) /* more than one packet brings */
#define UCT_TCP_FIRST_TICK  (10 * UCS_USEC)
#define UCT_TCP_LANES_TICK  (50 * UCS_USEC) /* the most that a quiet peer's message is delayed */
#define UCT_TCP_LISTEN_TICK (500 * UCS_USEC)

/* After a pause, a new peer is noticed within so many idle calls; any other, in the first. */
#define UCT_TCP_LISTEN_CALLS 3

static void uct_tcp_free_closed_sockets(uct_tcp_hub_t *hub)
{
    ucs_list_for_each(uct_tcp_socket_t, socket, &hub->closed_sockets, link) {
        free(socket);
    }
    ucs_list_init(&hub->closed_sockets);
}

static bool uct_tcp_lane_read(uct_tcp_hub_t *hub, uct_tcp_lane_t *lane)
{
    if (!uct_tcp_recv(lane)) {
        return false;
    }
    if (hub->hot == lane) {
        hub->hot_streak += hub->hot_streak < UCT_TCP_HOT_STREAK;
    } else if (!uct_tcp_lane_is_stopped(lane)) {
        hub->hot        = lane;
        hub->hot_streak = 0;
    }
    if (lane->flush.comp != NULL) {
        uct_tcp_lane_wait(lane);
    }
    return true;
}

static void uct_tcp_lane_on_event(uct_tcp_lane_t *lane, uct_tcp_socket_t *socket, uint32_t events)
{
    if (socket == lane->dialed && socket != lane->out) {
        (lane->state == UCT_TCP_LANE_DIALING ? uct_tcp_dial_on_event
                                             : uct_tcp_merge_on_abandoned_end)(lane);
        return;
    }
    if (socket == lane->out && lane->tx.is_blocked && events != EPOLLIN) {
        uct_tcp_lane_wait(lane);
    }
    if (events == EPOLLOUT) {
        return;
    }
    if (lane->is_parting) {
        uct_tcp_parting_read(lane);
    } else {
        uct_tcp_dial_read_answer(lane);
        uct_tcp_lane_read(lane->hub, lane);
    }
}

static unsigned uct_tcp_poll_events(uct_tcp_hub_t *hub)
{
    struct epoll_event events[UCT_TCP_EVENTS];
    unsigned count = 0;

    /* A forked child shares the set, and the events are its parent's. */
    int ready = epoll_wait(hub->epoll_fd, events, UCT_TCP_EVENTS, 0);
    if (ready > 0 && hub->generation != ucs_fork_generation()) {
        return 0;
    }
    for (int i = 0; i < ready; i++) {
        uct_tcp_socket_t *socket = events[i].data.ptr;
        if (socket->fd < 0) {
            continue;
        }
        if (socket->lane != NULL) {
            uct_tcp_lane_on_event(socket->lane, socket, events[i].events);
            count++;
        } else if (socket == &socket->iface->listener) {
            count += uct_tcp_accept(socket->iface);
        } else {
            count += uct_tcp_read_greeting(socket);
        }
    }
    uct_tcp_free_closed_sockets(hub);
    return count;
}

/* A peer that has gone may have left its stream, or the start of it, in the listener's queue. */
static bool uct_tcp_lane_awaits_socket(uct_tcp_lane_t *lane)
{
    uct_tcp_iface_t *iface = uct_tcp_lane_iface(lane);

    uct_tcp_dial_read_answer(lane);
    return lane->is_unjoined &&
           (uct_tcp_accept(iface) > 0 || (lane->peer_moved && iface->starved_since != 0));
}

/* Delivers what did arrive before it reports the failure. */
static void uct_tcp_lane_wind_down(uct_tcp_lane_t *lane)
{
    if (uct_tcp_lane_awaits_socket(lane) || uct_tcp_recv(lane)) {
        uct_tcp_lane_wait(lane);
        return;
    }
    uct_tcp_flush_progress(lane);
    uct_tcp_lane_stop(lane);
    uct_tcp_tx_progress(lane);
    if (!lane->is_closing && !lane->is_reported) {
        lane->is_reported = true;
        lane->hub->poller.worker->upcalls->failed(&lane->super, lane->failure);
    }
}

static unsigned uct_tcp_lane_serve(uct_tcp_lane_t *lane)
{
    if (lane->state == UCT_TCP_LANE_WAITING && lane->failure == UCS_OK) {
        uct_tcp_dial_check(lane, ucs_time_now());
    }
    if (lane->is_parting) {
        uct_tcp_parting_progress(lane);
        return 0;
    }
    if (lane->is_closing) {
        uct_tcp_tx_progress(lane);
        lane->hub->poller.worker->upcalls->closed(&lane->super);
        uct_tcp_lane_free(lane);
        return 1;
    }
    if (lane->failure != UCS_OK) {
        uct_tcp_lane_wind_down(lane);
        return 1;
    }
    return uct_tcp_tx_progress(lane);
}

static unsigned uct_tcp_serve_waiting(uct_tcp_hub_t *hub)
{
    unsigned count = 0;
    ucs_list_t due;

    ucs_list_init(&due);
    ucs_list_splice_tail(&due, &hub->waiting);
    while (!ucs_list_is_empty(&due)) {
        uct_tcp_lane_t *lane = ucs_list_first(&due, uct_tcp_lane_t, waiting_link);
        ucs_list_del_init(&lane->waiting_link);
        count += uct_tcp_lane_serve(lane);
    }
    return count;
}

/* A read that finds nothing still takes the socket's lock, which holds up a long frame's packets.
 */
static bool uct_tcp_may_skip_epoll(const uct_tcp_hub_t *hub)
{
    return hub->hot != NULL && hub->hot_streak == UCT_TCP_HOT_STREAK &&
           hub->hot->rx.left < UCT_TCP_LONG_REST && hub->num_blocked == 0 &&
           hub->round % UCT_TCP_EPOLL_EVERY != 0;
}

static unsigned uct_tcp_progress(uct_poller_t *poller)
{
    uct_tcp_hub_t *hub = (uct_tcp_hub_t *)poller;
    unsigned count     = 0;

    hub->round++;
    if (hub->more_at != 0) {
        uct_tcp_tx_note_return(hub);
    }
    if (!ucs_list_is_empty(&hub->waiting)) {
        count += uct_tcp_serve_waiting(hub);
    }
    if (!ucs_list_is_empty(&hub->owing_acks) && ucs_time_now() >= hub->acks_due) {
        uct_tcp_send_acks(hub);
        hub->acks_due = ucs_time_now() + UCT_TCP_ACK_SPACING;
    }
    if (uct_tcp_may_skip_epoll(hub)) {
        count += uct_tcp_lane_read(hub, hub->hot);
    } else {
        count += uct_tcp_poll_events(hub);
    }
    /* What the handlers sent must not wait for a call that may be long in coming. */
    if (!ucs_list_is_empty(&hub->waiting)) {
        count += uct_tcp_serve_waiting(hub);
    }
    if (count > 0) {
        hub->idle_polls = 0;
    } else if (++hub->idle_polls > UCT_TCP_IDLE_POLLS && ucs_list_is_empty(&hub->waiting) &&
               (uct_poller_has_company(poller) || ucs_list_is_empty(&hub->lanes))) {
        uct_poller_deactivate(poller);
    }
    return count;
}

/* Once one wait has been in vain, those that follow it are not made to wait as well. */
bool uct_tcp_hub_awaits_descriptor(uct_tcp_hub_t *hub, ucs_time_t since, ucs_time_t now)
{
    ucs_time_t wait = hub->config.descriptor_wait;

    hub->is_starved = true;
    if (now < uct_tcp_time_after(since, wait) && now >= hub->no_descriptor_wait_until) {
        return true;
    }
    hub->no_descriptor_wait_until = uct_tcp_time_after(now, wait);
    return false;
}

/* What no event tells of. */
static unsigned uct_tcp_hub_check(uct_tcp_hub_t *hub, ucs_time_t now)
{
    unsigned count = 0;

    hub->next_check = now + UCT_TCP_CHECK_PERIOD;
    hub->is_starved = false;
    ucs_list_for_each(uct_tcp_iface_t, iface, &hub->ifaces, link) {
        ucs_hash_trim(&iface->unjoined);
        count += iface->starved_since != 0 ? uct_tcp_accept(iface) : 0;
    }
    ucs_list_for_each(uct_tcp_lane_t, lane, &hub->lanes, link) {
        uct_tcp_merge_progress(lane);
        uct_tcp_silence_check(lane, now);
        if (lane->is_parting) {
            uct_tcp_lane_wait(lane);
        }
    }
    uct_tcp_drop_strangers(hub, now);
    if (ucs_list_is_empty(&hub->lanes)) {
        free(hub->rx_buffer);
        free(hub->spare_backlog);
        hub->rx_buffer     = NULL;
        hub->spare_backlog = NULL;
    }
    if (hub->afterlife == NULL) {
        uct_tcp_parted_progress();
    }
    return count;
}

static unsigned uct_tcp_tick(uct_poller_t *poller, ucs_time_t now)
{
    uct_tcp_hub_t *hub = (uct_tcp_hub_t *)poller;
    unsigned count     = 0;

    /* The caller may be a rare one, and should get the rest of a burst in this call too. */
    for (int pass = 0; pass == 0 || (pass == 1 && !ucs_list_is_empty(&hub->owing_acks)); pass++) {
        uct_tcp_send_acks(hub);
        count += uct_tcp_poll_events(hub);
    }
    if (now >= hub->next_check) {
        count += uct_tcp_hub_check(hub, now);
    }
    if (count > 0) {
        uct_tcp_hub_stir(hub);
    }
    uct_tcp_flush_poll(hub, now);
    count += uct_tcp_serve_waiting(hub);

    /* Peers tend to connect soon after start-up, so the period grows from a short one. */
    bool is_quiet    = !(poller->worker->active & poller->bit) && !ucs_list_is_empty(&hub->lanes);
    hub->tick_period = ucs_min(hub->tick_period + hub->tick_period / 16 + 1,
                               is_quiet ? UCT_TCP_LANES_TICK : UCT_TCP_LISTEN_TICK);
    hub->tick_period = ucs_max(hub->tick_period, UCT_TCP_FIRST_TICK);
    uct_poller_schedule(poller, now + hub->tick_period);
    return count;
}

static ucs_status_t uct_tcp_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    uct_tcp_hub_t *hub = (uct_tcp_hub_t *)poller;
    ucs_time_t check   = UCS_TIME_NEVER;
    struct epoll_event event;

    uct_poller_schedule(poller, 0); /* the next progress call asks epoll */
    uct_tcp_send_acks(hub);
    if (!ucs_list_is_empty(&hub->waiting) || epoll_wait(hub->epoll_fd, &event, 1, 0) > 0) {
        return UCS_ERR_BUSY;
    }
    if (hub->is_starved || (hub->afterlife == NULL && uct_tcp_parted_progress())) {
        check = 0;
    } else if (!ucs_list_is_empty(&hub->strangers)) {
        check = hub->next_check + UCS_SEC;
    }
    ucs_list_for_each(uct_tcp_lane_t, lane, &hub->lanes, link) {
        check = ucs_min(check, uct_tcp_silence_next_check(lane));
    }
    *deadline = ucs_min(*deadline, ucs_max(check, hub->next_check));
    if (!ucs_list_is_empty(&hub->flushing)) {
        *deadline = ucs_min(*deadline, hub->next_flush_poll);
    }
    return UCS_OK;
}

void uct_tcp_hub_attach(uct_tcp_hub_t *hub, uct_worker_t *worker)
{
    static const uct_poller_ops_t ops = {uct_tcp_progress, uct_tcp_tick, uct_tcp_arm};

    uct_poller_add(worker, &hub->poller, &ops);
    uct_poller_schedule(&hub->poller, 0);
    uct_worker_notice_pauses(worker, UCT_TCP_LISTEN_CALLS);
}

void uct_tcp_hub_detach(uct_tcp_hub_t *hub)
{
    uct_worker_unwatch_fd(hub->poller.worker, hub->epoll_fd);
    uct_poller_remove(&hub->poller);
}

ucs_status_t uct_tcp_hub_get(uct_worker_t *worker, const uct_tcp_config_t *config,
                             uct_tcp_hub_t **hub_p)
{
    for (unsigned i = 0; i < UCT_MAX_POLLERS; i++) {
        if (worker->pollers[i] != NULL && worker->pollers[i]->ops.progress == uct_tcp_progress) {
            *hub_p = (uct_tcp_hub_t *)worker->pollers[i];
            return UCS_OK;
        }
    }
    uct_tcp_hub_t *hub = calloc(1, sizeof(*hub));
    if (hub == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    hub->config     = *config;
    hub->generation = ucs_fork_generation();
    ucs_list_init(&hub->waiting);
    ucs_list_init(&hub->owing_acks);
    ucs_list_init(&hub->flushing);
    ucs_list_init(&hub->lanes);
    ucs_list_init(&hub->strangers);
    ucs_list_init(&hub->closed_sockets);
    ucs_list_init(&hub->ifaces);
    hub->epoll_fd       = ucs_epoll_open();
    ucs_status_t status = hub->epoll_fd < 0 ? ucs_errno_status("creating an event set for TCP")
                                            : uct_worker_watch_fd(worker, hub->epoll_fd);
    if (status != UCS_OK) {
        uct_tcp_hub_free(hub);
        return status;
    }
    uct_tcp_hub_attach(hub, worker);
    uct_tcp_parting_note_hub();
    *hub_p = hub;
    return UCS_OK;
}

/* It has no lanes left. */
void uct_tcp_hub_free(uct_tcp_hub_t *hub)
{
    uct_tcp_free_closed_sockets(hub);
    ucs_list_for_each(uct_tcp_iface_t, iface, &hub->ifaces, link) {
        ucs_hash_cleanup(&iface->unjoined);
        free(iface);
    }
    if (hub->epoll_fd >= 0) {
        close(hub->epoll_fd);
    }
    free(hub->afterlife);
    free(hub->spare_backlog);
    free(hub->rx_buffer);
    free(hub);
}
