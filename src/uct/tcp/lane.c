/* A lane's sockets, and its end. */
#include "tcp.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

uct_tcp_socket_t *uct_tcp_socket_wrap(uct_tcp_iface_t *iface, int fd)
{
    uct_tcp_socket_t *socket = calloc(1, sizeof(*socket));

    if (socket == NULL) {
        ucs_socket_close(fd);
        errno = ENOMEM;
        return NULL;
    }
    socket->fd    = fd;
    socket->iface = iface;
    socket->since = ucs_time_now();
    ucs_list_init(&socket->link);
    return socket;
}

/* It is freed later, since a batch of events may still name it. */
void uct_tcp_socket_close(uct_tcp_socket_t *socket)
{
    if (socket == NULL) {
        return;
    }
    uct_tcp_hub_t *hub = socket->iface->hub;
    ucs_epoll_change(hub->epoll_fd, socket->fd, &socket->events, 0, NULL);
    ucs_socket_close(socket->fd);
    socket->fd = -1;
    ucs_list_del(&socket->link);
    ucs_list_add_tail(&hub->closed_sockets, &socket->link);
    if (hub->is_starved) {
        hub->next_check = 0;
        uct_poller_schedule(&hub->poller, 0);
    }
}

void uct_tcp_socket_tune(const uct_tcp_config_t *config, int fd)
{
    ucs_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, config->nodelay);
    if (config->sndbuf != UCS_OPTION_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_SNDBUF, (int)ucs_min(config->sndbuf, INT32_MAX / 2));
    }
    if (config->rcvbuf != UCS_OPTION_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_RCVBUF, (int)ucs_min(config->rcvbuf, INT32_MAX / 2));
    }
}

/* Within a host no bytes are in flight. Pacing, as by BBR, only delays them, and a buffer that
 * outgrows the cache only slows the copies. Every user may choose Reno. */
void uct_tcp_socket_tune_local(const uct_tcp_config_t *config, int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    if (config->sndbuf == UCS_OPTION_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_SNDBUF, UCS_MIB);
    }
}

/* The count outlives a reset. */
size_t uct_tcp_socket_unacknowledged(const uct_tcp_socket_t *socket)
{
    int count = 0;

    return ioctl(socket->fd, SIOCOUTQ, &count) == 0 ? (size_t)count : 0;
}

uct_tcp_lane_t *uct_tcp_lane_create(uct_tcp_iface_t *iface, const uct_lane_key_t *key)
{
    uct_tcp_hub_t *hub = iface->hub;

    if (hub->rx_buffer == NULL) {
        hub->rx_buffer = malloc(UCT_TCP_RX_BUFFER);
    }
    uct_tcp_lane_t *lane = hub->rx_buffer == NULL ? NULL : calloc(1, sizeof(*lane));
    if (lane != NULL) {
        uct_lane_init(&lane->super, &iface->super, key);
        lane->super.max_message = UCT_TCP_MAX_MESSAGE;
        lane->hub               = hub;
        ucs_list_init(&lane->waiting_link);
        ucs_list_init(&lane->flush.link);
        ucs_list_init(&lane->rx.ack_link);
        ucs_list_add_tail(&hub->lanes, &lane->link);
        uct_worker_notice_pauses(hub->poller.worker, 1);
        uct_tcp_hub_stir(hub);
    }
    return lane;
}

void uct_tcp_lane_join(uct_tcp_lane_t *lane)
{
    if (lane->is_unjoined) {
        ucs_hash_remove(&uct_tcp_lane_iface(lane)->unjoined, &lane->unjoined);
        lane->is_unjoined = false;
    }
}

void uct_tcp_lane_write_to(uct_tcp_lane_t *lane, uct_tcp_socket_t *socket)
{
    lane->state           = socket != NULL ? UCT_TCP_LANE_OPEN : UCT_TCP_LANE_WAITING;
    lane->out             = socket;
    lane->tx.is_gathering = lane->tx.has_asked = lane->tx.is_shut = false;
    lane->silence.next_check = lane->silence.since = 0;
    lane->silence.tuning                           = 0;
    lane->silence.is_prolonged                     = false;
    uct_tcp_tx_set_blocked(lane, false);
    uct_tcp_lane_update_events(lane);
    uct_tcp_lane_wait(lane);
}

static bool uct_tcp_lane_reads(const uct_tcp_lane_t *lane, const uct_tcp_socket_t *socket)
{
    if (socket == lane->accepted) {
        return true;
    }
    if (lane->state != UCT_TCP_LANE_OPEN) {
        return false;
    }
    return socket != lane->out || lane->is_parting ||
           (lane->accepted == NULL && (!lane->is_answered || uct_tcp_lane_source(lane) == socket));
}

void uct_tcp_lane_update_events(uct_tcp_lane_t *lane)
{
    uct_tcp_socket_t *sockets[] = {lane->dialed, lane->accepted};

    for (size_t i = 0; i < ucs_array_size(sockets); i++) {
        uct_tcp_socket_t *socket = sockets[i];
        if (socket == NULL) {
            continue;
        }
        bool writes = lane->failure == UCS_OK && (lane->state == UCT_TCP_LANE_DIALING
                                                      ? socket == lane->dialed
                                                      : socket == lane->out && lane->tx.is_blocked);
        uint32_t events =
            (uct_tcp_lane_reads(lane, socket) ? EPOLLIN : 0) | (writes ? EPOLLOUT : 0);
        if (!ucs_epoll_change(lane->hub->epoll_fd, socket->fd, &socket->events, events, socket)) {
            uct_tcp_lane_break_errno(lane, errno);
        }
    }
}

void uct_tcp_lane_break(uct_tcp_lane_t *lane, ucs_status_t status)
{
    if (lane->failure == UCS_OK) {
        lane->failure = status;
    }
    uct_tcp_lane_wait(lane);
}

void uct_tcp_lane_break_errno(uct_tcp_lane_t *lane, int error)
{
    char text[UCS_SOCKADDR_TEXT];
    bool was_reached = lane->dial.has_greeted || lane->peer_nonce != 0;
    bool is_silent   = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH ||
                     error == EHOSTDOWN || error == ENETDOWN;

    if (lane->failure == UCS_OK) {
        lane->super.is_refused =
            error == ECONNREFUSED || (lane->is_heard && !lane->is_answered && !lane->had_side &&
                                      (error == ECONNRESET || error == EPIPE));
        uct_lane_set_trouble(&lane->super, "%s: %s%s", ucs_sockaddr_text(&lane->peer, text),
                             error == EXDEV    ? "the route there is another device's"
                             : error == ECHILD ? "a forked child must make a worker of its own"
                                               : strerror(error),
                             error == EMFILE ? " (raise ulimit -n)" : "");
    }
    uct_tcp_lane_break(lane, !was_reached ? UCS_ERR_UNREACHABLE
                             : is_silent  ? UCS_ERR_ENDPOINT_TIMEOUT
                                          : UCS_ERR_CONNECTION_RESET);
}

void uct_tcp_lane_on_error(uct_tcp_lane_t *lane, int error)
{
    if (lane->failure != UCS_OK || uct_tcp_dial_is_heard(lane)) {
        uct_tcp_lane_break_errno(lane, error);
    } else {
        uct_tcp_dial_lose_socket(lane, error);
    }
}

/* The kernel would go on with a silent socket's bytes for minutes, and might yet deliver them. */
static void uct_tcp_lane_abort_if_silent(const uct_tcp_lane_t *lane)
{
    static const struct linger at_once = {.l_onoff = 1};

    if (lane->out != NULL &&
        (lane->failure == UCS_ERR_ENDPOINT_TIMEOUT || lane->silence.is_prolonged)) {
        setsockopt(lane->out->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
    }
}

void uct_tcp_lane_stop(uct_tcp_lane_t *lane)
{
    uct_tcp_hub_t *hub = lane->hub;

    if (uct_tcp_lane_is_stopped(lane)) {
        return;
    }
    /* A peer that has ended its socket will not greet again. */
    if (lane->peer_nonce != 0 && lane->failure != UCS_ERR_CONNECTION_RESET) {
        hub->ended_nonces[hub->num_ended++ % UCT_TCP_ENDED_NONCES] = lane->peer_nonce;
    }
    uct_tcp_lane_join(lane);
    uct_tcp_lane_abort_if_silent(lane);
    uct_tcp_socket_close(lane->dialed);
    uct_tcp_socket_close(lane->accepted);
    lane->dialed = lane->accepted = lane->out = NULL;
    lane->state                               = UCT_TCP_LANE_STOPPED;
    uct_tcp_tx_set_blocked(lane, false);
    if (hub->hot == lane) {
        hub->hot = NULL;
    }
}

void uct_tcp_lane_close(uct_lane_t *base)
{
    uct_tcp_lane_t *lane = (uct_tcp_lane_t *)base;

    lane->is_closing = true;
    uct_tcp_lane_break(lane, UCS_ERR_CANCELED);
    uct_tcp_lane_stop(lane);
}

void uct_tcp_lane_free(uct_tcp_lane_t *lane)
{
    uct_tcp_lane_stop(lane);
    uct_tcp_tx_drop_backlog(lane);
    ucs_list_del(&lane->flush.link);
    ucs_list_del(&lane->rx.ack_link);
    ucs_list_del(&lane->waiting_link);
    ucs_list_del(&lane->link);
    free(lane->tx.kept);
    free(lane->rx.whole);
    uct_lane_free(&lane->super);
}
