/* The life of a lane: connecting, accepting, merging, keepalive and the end. */
#include "tcp.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define UCT_TCP_IMPATIENT_CONNECT (1200 * UCS_MSEC) /* allows for one lost SYN */
#define UCT_TCP_GREETING_TIME     (10 * UCS_SEC)
#define UCT_TCP_KEEP_COUNT        5
#define UCT_TCP_KEEP_MARGIN \
    (2 * UCT_TCP_CHECK_PERIOD) /* a check that comes late is still in time */
#define UCT_TCP_ACCEPT_BATCH 16

static uct_tcp_socket_t *uct_tcp_socket_wrap(int fd)
{
    uct_tcp_socket_t *socket = calloc(1, sizeof(*socket));

    if (socket == NULL) {
        ucs_socket_close(fd);
        return NULL;
    }
    socket->fd    = fd;
    socket->since = ucs_time_now();
    ucs_list_init(&socket->link);
    return socket;
}

/* It is freed later, since a batch of events may still name it. */
void uct_tcp_socket_close(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    if (socket == NULL) {
        return;
    }
    ucs_epoll_change(iface->epoll_fd, socket->fd, &socket->events, 0, NULL);
    ucs_socket_close(socket->fd);
    socket->fd = -1;
    ucs_list_del(&socket->link);
    ucs_list_add_tail(&iface->closed_sockets, &socket->link);
}

void uct_tcp_socket_tune(const uct_tcp_domain_t *domain, int fd)
{
    const uct_tcp_config_t *config = &domain->config;

    ucs_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, config->nodelay);
    if (config->sndbuf != UCS_OPTION_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_SNDBUF, (int)ucs_min(config->sndbuf, INT32_MAX / 2));
    }
    if (config->rcvbuf != UCS_OPTION_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_RCVBUF, (int)ucs_min(config->rcvbuf, INT32_MAX / 2));
    }
}

static int uct_tcp_whole_seconds(ucs_time_t time, int preset)
{
    return time == UCS_OPTION_AUTO ? preset : (int)ucs_max(1, ucs_min(time / UCS_SEC, INT16_MAX));
}

/* Returns the seconds of silence after which a watched peer has failed, or 0 for never. */
static int uct_tcp_lane_keep_alive(uct_tcp_lane_t *lane)
{
    const uct_tcp_config_t *config = &uct_tcp_iface_domain(uct_tcp_lane_iface(lane))->config;
    int idle                       = uct_tcp_whole_seconds(config->keep_idle, 10);
    int interval                   = uct_tcp_whole_seconds(config->keep_interval, 2);
    bool has_count                 = config->keep_count != UCS_OPTION_AUTO;
    int count = has_count ? (int)ucs_max(1, ucs_min(config->keep_count, 127)) : UCT_TCP_KEEP_COUNT;

    if (config->keep_idle == UCS_OPTION_INF || ucs_sockaddr_is_loopback(&lane->peer)) {
        return 0;
    }
    if (!lane->has_keepalive) {
        ucs_socket_set(lane->main->fd, IPPROTO_TCP, TCP_KEEPIDLE, idle);
        ucs_socket_set(lane->main->fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
        ucs_socket_set(lane->main->fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        if (has_count || lane->super.watched) {
            ucs_socket_set(lane->main->fd, IPPROTO_TCP, TCP_KEEPCNT, count);
        }
        lane->has_keepalive = true;
    }
    return idle + interval * count;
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
    bool is_silent = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;

    if (lane->failure == UCS_OK) {
        snprintf(lane->super.trouble, sizeof(lane->super.trouble), "%s: %s%s",
                 ucs_sockaddr_text(&lane->peer, text), strerror(error),
                 error == EMFILE ? " (raise ulimit -n)" : "");
    }
    uct_tcp_lane_break(lane, !lane->connected && !lane->had_side ? UCS_ERR_UNREACHABLE
                             : is_silent                         ? UCS_ERR_ENDPOINT_TIMEOUT
                                                                 : UCS_ERR_CONNECTION_RESET);
}

void uct_tcp_lane_update_events(uct_tcp_lane_t *lane)
{
    int epoll_fd           = uct_tcp_lane_iface(lane)->epoll_fd;
    uct_tcp_socket_t *main = lane->main;
    bool reads             = lane->connected && lane->side == NULL &&
                 (!lane->answered || uct_tcp_lane_source(lane) == main);
    bool writes = (!lane->connected || lane->tx.blocked) && lane->failure == UCS_OK;

    if ((main != NULL &&
         !ucs_epoll_change(epoll_fd, main->fd, &main->events,
                           (reads ? EPOLLIN : 0) | (writes ? EPOLLOUT : 0), main)) ||
        (lane->side != NULL &&
         !ucs_epoll_change(epoll_fd, lane->side->fd, &lane->side->events, EPOLLIN, lane->side))) {
        uct_tcp_lane_break_errno(lane, errno);
    }
}

static void uct_tcp_lane_join(uct_tcp_lane_t *lane)
{
    if (lane->is_unjoined) {
        ucs_hash_remove(&uct_tcp_lane_iface(lane)->unjoined, &lane->unjoined);
        lane->is_unjoined = false;
    }
}

static uct_tcp_lane_t *uct_tcp_lane_create(uct_tcp_iface_t *iface, const uct_lane_key_t *key)
{
    if (iface->rx_buffer == NULL) {
        iface->rx_buffer = malloc(UCT_TCP_RX_BUFFER);
    }
    uct_tcp_lane_t *lane = iface->rx_buffer == NULL ? NULL : calloc(1, sizeof(*lane));
    if (lane != NULL) {
        uct_lane_init(&lane->super, &iface->super, key);
        lane->super.max_message = UCT_TCP_MAX_MESSAGE;
        ucs_list_init(&lane->waiting_link);
        ucs_list_add_tail(&iface->lanes, &lane->link);
        uct_tcp_iface_stir(iface);
    }
    return lane;
}

/* On loopback the connection is there by now, which saves waiting for an event. */
static void uct_tcp_lane_greet(uct_tcp_lane_t *lane)
{
    const uct_iface_t *iface    = lane->super.iface;
    uct_tcp_greeting_t greeting = {
        .magic       = UCT_TCP_MAGIC,
        .version     = UCT_TCP_VERSION,
        .iface_index = iface->index,
        .path        = lane->super.key.path,
        .worker_id   = iface->worker->id,
        .secret      = lane->secret,
        .channel     = lane->super.key.channel,
    };

    if (ucs_socket_send_all(lane->main->fd, &greeting, sizeof(greeting))) {
        lane->connected = true;
        uct_tcp_lane_wait(lane);
    } else if (!ucs_socket_would_block()) {
        uct_tcp_lane_break_errno(lane, errno);
    }
    uct_tcp_lane_update_events(lane);
}

/* Within a host no bytes are in flight. Pacing, as by BBR, only delays them, and a buffer that
 * outgrows the cache only slows the copies. Every user may choose Reno. */
static void uct_tcp_socket_tune_for_peer(const uct_tcp_domain_t *domain, int fd,
                                         const ucs_sockaddr_t *peer)
{
    if (!ucs_sockaddr_is_loopback(peer)) {
        return;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    if (domain->config.sndbuf == UCS_OPTION_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_SNDBUF, UCS_MIB);
    }
}

static void uct_tcp_lane_connect(uct_tcp_lane_t *lane)
{
    int fd = ucs_socket_open(lane->peer.any.sa_family, SOCK_STREAM);

    lane->main = fd < 0 ? NULL : uct_tcp_socket_wrap(fd);
    if (lane->main == NULL) {
        uct_tcp_lane_break_errno(lane, errno);
        return;
    }
    lane->main->lane = lane;
    uct_tcp_socket_tune(uct_tcp_iface_domain(uct_tcp_lane_iface(lane)), fd);
    uct_tcp_socket_tune_for_peer(uct_tcp_iface_domain(uct_tcp_lane_iface(lane)), fd, &lane->peer);
    if (connect(fd, &lane->peer.any, ucs_sockaddr_size(&lane->peer)) != 0 && errno != EINPROGRESS &&
        errno != EINTR) {
        uct_tcp_lane_break_errno(lane, errno);
    } else {
        uct_tcp_lane_greet(lane);
    }
}

ucs_status_t uct_tcp_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)base;
    uct_lane_key_t key     = uct_lane_key(peer, channel, path);
    uct_tcp_lane_t *lane   = uct_tcp_lane_create(iface, &key);

    if (lane == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    lane->peer        = uct_tcp_peer_sockaddr(uct_tcp_iface_domain(iface), peer);
    lane->secret      = peer->secret;
    lane->is_unjoined = true;
    ucs_hash_insert(&iface->unjoined, &lane->unjoined, uct_lane_key_hash(&key));
    uct_tcp_lane_connect(lane);
    *lane_p = &lane->super;
    return UCS_OK;
}

void uct_tcp_lane_on_connect(uct_tcp_lane_t *lane)
{
    int error = ucs_socket_error(lane->main->fd);

    if (error != 0) {
        uct_tcp_lane_break_errno(lane, error);
        uct_tcp_lane_update_events(lane);
    } else if (ucs_time_now() - lane->main->since > UCT_TCP_GREETING_TIME / 2) {
        /* The caller was busy for so long that the peer may have taken us for a stranger. */
        uct_tcp_socket_close(uct_tcp_lane_iface(lane), lane->main);
        uct_tcp_lane_connect(lane);
    } else {
        uct_tcp_lane_greet(lane);
    }
}

/* A side socket that the peer did not move from belonged to a lane that it has closed. */
static void uct_tcp_lane_settle_source(uct_tcp_lane_t *lane)
{
    if (lane->answered && !lane->moved) {
        uct_tcp_lane_join(lane);
        if (lane->had_side && lane->side == NULL) {
            uct_tcp_lane_break(lane, UCS_ERR_CONNECTION_RESET);
        }
    }
    uct_tcp_lane_update_events(lane);
}

void uct_tcp_lane_read_answer(uct_tcp_lane_t *lane)
{
    uct_tcp_socket_t *main = lane->main;

    errno = ECONNRESET;
    ucs_status_t status =
        ucs_socket_fill(main->fd, &main->greeting, UCT_TCP_ANSWER_SIZE, &main->greeting_length);
    if (status == UCS_INPROGRESS) {
        return;
    }
    if (status != UCS_OK || main->greeting.magic != UCT_TCP_MAGIC) {
        uct_tcp_lane_break_errno(lane, status == UCS_OK ? EPROTO : errno);
        return;
    }
    lane->answered = true;
    lane->moved    = main->greeting.moved != 0;
    uct_tcp_lane_settle_source(lane);
}

void uct_tcp_lane_on_side_end(uct_tcp_lane_t *lane)
{
    uct_tcp_socket_close(uct_tcp_lane_iface(lane), lane->side);
    lane->side = NULL;
    uct_tcp_lane_settle_source(lane);
}

static uct_tcp_lane_t *uct_tcp_lane_find(uct_tcp_iface_t *iface, const uct_lane_key_t *key)
{
    ucs_hash_node_t *oldest = ucs_hash_find(&iface->unjoined, uct_lane_key_hash(key));

    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        uct_tcp_lane_t *lane = ucs_container_of(node, uct_tcp_lane_t, unjoined);
        if (uct_lane_key_equal(&lane->super.key, key)) {
            return lane;
        }
    }
    return NULL;
}

static void uct_tcp_lane_take_socket(uct_tcp_lane_t *lane, uct_tcp_socket_t *socket)
{
    uct_tcp_greeting_t answer = {UCT_TCP_MAGIC, UCT_TCP_VERSION, .moved = lane->connected};
    socklen_t size            = sizeof(lane->peer);

    uct_tcp_socket_close(uct_tcp_lane_iface(lane), lane->main);
    getpeername(socket->fd, &lane->peer.any, &size);
    if (lane->failure == UCS_ERR_UNREACHABLE) {
        lane->failure = UCS_OK;
    }
    lane->main      = socket;
    lane->connected = lane->answered = true;
    lane->has_keepalive              = false;
    if (!ucs_socket_send_all(socket->fd, &answer, UCT_TCP_ANSWER_SIZE)) {
        uct_tcp_lane_break_errno(lane, errno);
    }
    uct_tcp_lane_wait(lane);
}

unsigned uct_tcp_read_greeting(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    const uct_worker_t *worker         = iface->super.worker;
    const uct_tcp_greeting_t *greeting = &socket->greeting;
    ucs_status_t status =
        ucs_socket_fill(socket->fd, &socket->greeting, sizeof(*greeting), &socket->greeting_length);

    if (status == UCS_INPROGRESS &&
        ucs_epoll_change(iface->epoll_fd, socket->fd, &socket->events, EPOLLIN, socket)) {
        return 0;
    }
    if (status != UCS_OK || greeting->magic != UCT_TCP_MAGIC ||
        greeting->version != UCT_TCP_VERSION || greeting->secret != worker->secret) {
        ucs_debug("dropped a TCP connection that did not greet this worker");
        uct_tcp_socket_close(iface, socket);
        return 0;
    }
    uct_lane_key_t key   = {greeting->worker_id, greeting->channel, greeting->iface_index,
                            greeting->path};
    uct_tcp_lane_t *lane = uct_tcp_lane_find(iface, &key);
    bool is_new          = lane == NULL;
    if (is_new && (lane = uct_tcp_lane_create(iface, &key)) == NULL) {
        uct_tcp_socket_close(iface, socket);
        return 0;
    }
    ucs_list_del_init(&socket->link);
    socket->lane = lane;
    uct_tcp_lane_join(lane);
    if (is_new || worker->id > key.worker_id) {
        uct_tcp_lane_take_socket(lane, socket);
    } else {
        lane->side     = socket;
        lane->had_side = true;
    }
    uct_tcp_lane_update_events(lane);
    if (is_new) {
        worker->upcalls->accepted(&lane->super);
    }
    return 1;
}

unsigned uct_tcp_accept(uct_tcp_iface_t *iface)
{
    unsigned count = 0;
    ucs_sockaddr_t peer;

    for (unsigned i = 0; i < UCT_TCP_ACCEPT_BATCH; i++) {
        int fd = ucs_socket_accept(iface->listen_fd, &peer);
        if (fd < 0) {
            break;
        }
        uct_tcp_socket_tune_for_peer(uct_tcp_iface_domain(iface), fd, &peer);
        uct_tcp_socket_t *socket = uct_tcp_socket_wrap(fd);
        if (socket != NULL) {
            ucs_list_add_tail(&iface->strangers, &socket->link);
            count += uct_tcp_read_greeting(iface, socket);
        }
    }
    return count;
}

void uct_tcp_drop_strangers(uct_tcp_iface_t *iface, ucs_time_t now)
{
    ucs_list_for_each(uct_tcp_socket_t, socket, &iface->strangers, link) {
        if (now <= socket->since + UCT_TCP_GREETING_TIME) {
            break;
        }
        if (now == UCS_TIME_NEVER ||
            (uct_tcp_read_greeting(iface, socket) == 0 && socket->fd >= 0)) {
            uct_tcp_socket_close(iface, socket);
        }
    }
}

void uct_tcp_lane_check(uct_tcp_lane_t *lane, ucs_time_t now)
{
    struct tcp_info info;
    socklen_t size = sizeof(info);

    if (lane->failure != UCS_OK) {
        return;
    }
    if (!lane->connected) {
        if (lane->super.impatient && now > lane->main->since + UCT_TCP_IMPATIENT_CONNECT &&
            getsockopt(lane->main->fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
            info.tcpi_state == TCP_SYN_SENT) {
            uct_tcp_lane_break_errno(lane, ETIMEDOUT);
        }
        return;
    }
    /* The kernel's keepalive runs late, and rests while data is unacknowledged. TCP_USER_TIMEOUT
     * would also end a peer that merely computes with a full buffer. */
    int limit = uct_tcp_lane_keep_alive(lane);
    if (lane->super.watched && limit > 0 &&
        getsockopt(lane->main->fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
        (info.tcpi_retransmits > 1 || info.tcpi_probes > 1) &&
        ucs_min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv) * UCS_MSEC +
                UCT_TCP_KEEP_MARGIN >=
            limit * UCS_SEC) {
        uct_tcp_lane_break_errno(lane, ETIMEDOUT);
    }
}

void uct_tcp_lane_stop(uct_tcp_lane_t *lane)
{
    uct_tcp_iface_t *iface = uct_tcp_lane_iface(lane);

    uct_tcp_lane_join(lane);
    uct_tcp_socket_close(iface, lane->main);
    uct_tcp_socket_close(iface, lane->side);
    lane->main = lane->side = NULL;
    lane->stopped           = true;
    uct_tcp_tx_set_blocked(lane, false);
    if (iface->hot == lane) {
        iface->hot = NULL;
    }
}

void uct_tcp_lane_close(uct_lane_t *base)
{
    uct_tcp_lane_t *lane = (uct_tcp_lane_t *)base;

    lane->closing = true;
    uct_tcp_lane_break(lane, UCS_ERR_CANCELED);
    uct_tcp_lane_stop(lane);
}

void uct_tcp_lane_free(uct_tcp_lane_t *lane)
{
    ucs_list_del(&lane->waiting_link);
    ucs_list_del(&lane->link);
    free(lane->rx.whole);
    free(lane);
}
