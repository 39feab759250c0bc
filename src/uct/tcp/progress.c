/* Polling sockets: in every call while they are busy, and on a timer while they are not, so that
 * an idle network costs shared memory no system call. */
#include "tcp.h"

#include <stdlib.h>
#include <sys/epoll.h>

#define UCT_TCP_EVENTS      16
#define UCT_TCP_HOT_STREAK  4  /* arrivals in a row that make a lane hot */
#define UCT_TCP_EPOLL_EVERY 32 /* calls, beside a hot lane */
#define UCT_TCP_IDLE_POLLS  4096
#define UCT_TCP_LONG_REST   (64 * UCS_KIB) /* more than one packet brings */
#define UCT_TCP_FIRST_TICK  (10 * UCS_USEC)
#define UCT_TCP_LANES_TICK  (50 * UCS_USEC) /* the most that a quiet peer's message is delayed */
#define UCT_TCP_LISTEN_TICK (500 * UCS_USEC)

void uct_tcp_free_closed_sockets(uct_tcp_iface_t *iface)
{
    ucs_list_for_each(uct_tcp_socket_t, socket, &iface->closed_sockets, link) {
        free(socket);
    }
    ucs_list_init(&iface->closed_sockets);
}

static bool uct_tcp_lane_read(uct_tcp_iface_t *iface, uct_tcp_lane_t *lane)
{
    if (!uct_tcp_recv(lane)) {
        return false;
    }
    if (iface->hot == lane) {
        iface->hot_streak += iface->hot_streak < UCT_TCP_HOT_STREAK;
    } else if (!lane->stopped) {
        iface->hot        = lane;
        iface->hot_streak = 0;
    }
    return true;
}

static unsigned uct_tcp_handle_event(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket,
                                     uint32_t events)
{
    if (socket == NULL) {
        return uct_tcp_accept(iface);
    }
    uct_tcp_lane_t *lane = socket->lane;
    if (socket->fd < 0) {
        return 0;
    }
    if (lane == NULL) {
        return uct_tcp_read_greeting(iface, socket);
    }
    if (socket == lane->main && !lane->connected) {
        uct_tcp_lane_on_connect(lane);
        return 1;
    }
    if (socket == lane->main && lane->tx.blocked && events != EPOLLIN) {
        uct_tcp_lane_wait(lane);
    }
    if (events != EPOLLOUT) {
        if (socket == lane->main && !lane->answered && lane->side == NULL) {
            uct_tcp_lane_read_answer(lane);
        }
        uct_tcp_lane_read(iface, lane);
    }
    return 1;
}

static unsigned uct_tcp_poll_events(uct_tcp_iface_t *iface)
{
    struct epoll_event events[UCT_TCP_EVENTS];
    int ready      = epoll_wait(iface->epoll_fd, events, UCT_TCP_EVENTS, 0);
    unsigned count = 0;

    for (int i = 0; i < ready; i++) {
        count += uct_tcp_handle_event(iface, events[i].data.ptr, events[i].events);
    }
    uct_tcp_free_closed_sockets(iface);
    return count;
}

/* Delivers what did arrive before it reports the failure. */
static void uct_tcp_lane_wind_down(uct_tcp_lane_t *lane)
{
    if (!lane->stopped && lane->connected && !lane->answered && lane->side == NULL) {
        uct_tcp_lane_read_answer(lane);
    }
    if (uct_tcp_recv(lane)) {
        uct_tcp_lane_wait(lane);
        return;
    }
    uct_tcp_lane_stop(lane);
    uct_tcp_tx_progress(lane);
    if (!lane->closing && !lane->reported) {
        lane->reported = true;
        lane->super.iface->worker->upcalls->failed(&lane->super, lane->failure);
    }
}

static unsigned uct_tcp_serve_waiting(uct_tcp_iface_t *iface)
{
    unsigned count = 0;
    ucs_list_t due;

    ucs_list_init(&due);
    ucs_list_splice_tail(&due, &iface->waiting);
    while (!ucs_list_is_empty(&due)) {
        uct_tcp_lane_t *lane = ucs_list_first(&due, uct_tcp_lane_t, waiting_link);
        ucs_list_del_init(&lane->waiting_link);
        if (lane->closing) {
            uct_tcp_tx_progress(lane);
            iface->super.worker->upcalls->closed(&lane->super);
            uct_tcp_lane_free(lane);
            count++;
        } else if (lane->failure != UCS_OK) {
            uct_tcp_lane_wind_down(lane);
            count++;
        } else {
            count += uct_tcp_tx_progress(lane);
            if (lane->tx.flush != NULL) {
                uct_poller_schedule(&iface->super.poller, 0);
                iface->has_flush = true;
            }
        }
    }
    return count;
}

/* A read that finds nothing still takes the socket's lock, which holds up a long frame's packets.
 */
static bool uct_tcp_may_skip_epoll(const uct_tcp_iface_t *iface)
{
    return iface->hot != NULL && iface->hot_streak == UCT_TCP_HOT_STREAK &&
           iface->hot->rx.left < UCT_TCP_LONG_REST && iface->num_blocked == 0 &&
           iface->round % UCT_TCP_EPOLL_EVERY != 0;
}

unsigned uct_tcp_progress(uct_poller_t *poller)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)poller;
    unsigned count         = 0;

    iface->round++;
    if (!ucs_list_is_empty(&iface->waiting)) {
        count += uct_tcp_serve_waiting(iface);
    }
    if (uct_tcp_may_skip_epoll(iface)) {
        count += uct_tcp_lane_read(iface, iface->hot);
    } else {
        count += uct_tcp_poll_events(iface);
    }
    /* What the handlers sent must not wait for a call that may be long in coming. */
    if (!ucs_list_is_empty(&iface->waiting)) {
        count += uct_tcp_serve_waiting(iface);
    }
    if (count > 0) {
        iface->idle_polls = 0;
    } else if (++iface->idle_polls > UCT_TCP_IDLE_POLLS && ucs_list_is_empty(&iface->waiting) &&
               (uct_poller_has_company(poller) || ucs_list_is_empty(&iface->lanes))) {
        uct_poller_deactivate(poller);
    }
    return count;
}

unsigned uct_tcp_tick(uct_poller_t *poller, ucs_time_t now)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)poller;
    unsigned count         = uct_tcp_poll_events(iface);
    bool is_check_due      = now >= iface->next_check;

    if (is_check_due || iface->has_flush) {
        iface->has_flush = false;
        ucs_list_for_each(uct_tcp_lane_t, lane, &iface->lanes, link) {
            if (lane->tx.flush != NULL) {
                uct_tcp_lane_wait(lane);
            }
            if (is_check_due) {
                uct_tcp_lane_check(lane, now);
            }
        }
    }
    if (is_check_due) {
        iface->next_check = now + UCT_TCP_CHECK_PERIOD;
        uct_tcp_drop_strangers(iface, now);
    }
    if (count > 0) {
        uct_tcp_iface_stir(iface);
    }
    count += uct_tcp_serve_waiting(iface);

    /* Peers tend to connect soon after start-up, so the period grows from a short one. */
    bool is_quiet = !(poller->worker->active & poller->bit) && !ucs_list_is_empty(&iface->lanes);
    iface->tick_period = ucs_min(iface->tick_period + iface->tick_period / 16 + 1,
                                 is_quiet ? UCT_TCP_LANES_TICK : UCT_TCP_LISTEN_TICK);
    iface->tick_period = ucs_max(iface->tick_period, UCT_TCP_FIRST_TICK);
    uct_poller_schedule(poller, now + iface->tick_period);
    return count;
}

ucs_status_t uct_tcp_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)poller;
    struct epoll_event event;

    uct_poller_schedule(poller, 0); /* the next progress call asks epoll */
    if (!ucs_list_is_empty(&iface->waiting) || epoll_wait(iface->epoll_fd, &event, 1, 0) > 0) {
        return UCS_ERR_BUSY;
    }
    if (!ucs_list_is_empty(&iface->strangers)) {
        *deadline = ucs_min(*deadline, iface->next_check + UCS_SEC);
    }
    ucs_list_for_each(uct_tcp_lane_t, lane, &iface->lanes, link) {
        if (lane->tx.flush != NULL) {
            *deadline = ucs_min(*deadline, ucs_time_now() + UCS_MSEC);
        } else if (!lane->stopped && !ucs_sockaddr_is_loopback(&lane->peer) &&
                   (lane->super.watched || !lane->has_keepalive)) {
            *deadline = ucs_min(*deadline, iface->next_check);
        }
    }
    return UCS_OK;
}
