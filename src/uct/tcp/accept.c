/* Accepting peers' sockets, and merging one with a lane that was dialed from both ends. */
#include "tcp.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>

#define UCT_TCP_ACCEPT_BATCH 16

static void uct_tcp_lane_answer(uct_tcp_lane_t *lane, uint8_t flags)
{
    uct_tcp_greeting_t answer = {UCT_TCP_MAGIC, UCT_TCP_VERSION, .flags = flags};

    lane->is_heard = lane->is_answered = true;
    if (!ucs_socket_send_all(lane->accepted->fd, &answer, UCT_TCP_ANSWER_SIZE)) {
        uct_tcp_lane_break_errno(lane, errno);
    }
    uct_tcp_lane_write_to(lane, lane->accepted);
}

void uct_tcp_lane_take_over(uct_tcp_lane_t *lane)
{
    uct_tcp_socket_close(lane->dialed);
    lane->dialed = NULL;
    if (lane->failure == UCS_ERR_UNREACHABLE) {
        lane->failure          = UCS_OK;
        lane->super.is_refused = false;
    }
    uct_tcp_lane_answer(lane, 0);
    /* The peer ends the connection on seeing this, and all that it has sent by then arrives. */
    if (lane->accepted->is_spare) {
        ucs_warn_once("no file descriptor is left, so peers are turned away: raise ulimit -n");
        lane->is_turned_away = true;
        shutdown(lane->accepted->fd, SHUT_WR);
    }
}

void uct_tcp_merge_on_abandoned_end(uct_tcp_lane_t *lane)
{
    if (uct_tcp_socket_unacknowledged(lane->dialed) > 1) { /* the end counts as a byte */
        uct_tcp_lane_break_errno(lane, ECONNRESET);
        lane->tx.written = 0; /* so that nothing counts as delivered */
    }
    uct_tcp_socket_close(lane->dialed);
    lane->dialed = NULL;
}

void uct_tcp_merge_progress(uct_tcp_lane_t *lane)
{
    if (lane->dialed == NULL || lane->accepted == NULL || lane->had_side ||
        lane->failure != UCS_OK) {
        return;
    }
    if (lane->out == lane->dialed) {
        if (!uct_tcp_dial_is_heard(lane)) {
            return;
        }
        shutdown(lane->dialed->fd, SHUT_WR);
        uct_tcp_lane_answer(lane, UCT_TCP_ANSWER_MOVED);
    }
    /* Closed any sooner, it would be given up after a while, if the peer computes. */
    if (uct_tcp_socket_unacknowledged(lane->dialed) <= 1) {
        uct_tcp_merge_on_abandoned_end(lane);
    }
}

/* A side socket that the peer did not move from belonged to a lane that it has closed. */
void uct_tcp_merge_on_answer(uct_tcp_lane_t *lane)
{
    if (lane->is_answered && !lane->peer_moved) {
        uct_tcp_lane_join(lane);
        if (lane->had_side && lane->accepted == NULL) {
            uct_tcp_lane_break(lane, UCS_ERR_CONNECTION_RESET);
        }
    }
    uct_tcp_lane_update_events(lane);
}

void uct_tcp_merge_on_side_end(uct_tcp_lane_t *lane)
{
    uct_tcp_socket_close(lane->accepted);
    lane->accepted = NULL;
    uct_tcp_merge_on_answer(lane);
    uct_tcp_dial_read_answer(lane);
}

/* The lane that was dialed from here and is not yet joined with the peer's. */
static uct_tcp_lane_t *uct_tcp_find_partner(uct_tcp_iface_t *iface, const uct_lane_key_t *key)
{
    ucs_hash_node_t *oldest = ucs_hash_find(&iface->unjoined, uct_lane_key_hash(key));

    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        uct_tcp_lane_t *lane = ucs_container_of(node, uct_tcp_lane_t, unjoined);
        if (uct_lane_key_equal(&lane->super.key, key)) {
            uct_tcp_dial_read_answer(lane);
            return lane->is_unjoined ? lane : uct_tcp_find_partner(iface, key);
        }
    }
    return NULL;
}

/* Whether this stream did arrive before, although no acknowledgment got back to its sender. */
static bool uct_tcp_is_repeat(const uct_tcp_hub_t *hub, const uct_tcp_greeting_t *greeting)
{
    bool is_known = false;

    if (!(greeting->flags & UCT_TCP_GREETS_AGAIN)) {
        return false;
    }
    for (size_t i = 0; i < UCT_TCP_ENDED_NONCES; i++) {
        is_known |= hub->ended_nonces[i] == greeting->nonce;
    }
    ucs_list_for_each(uct_tcp_lane_t, lane, &hub->lanes, link) {
        is_known |= lane->peer_nonce == greeting->nonce;
    }
    return is_known;
}

static void uct_tcp_lane_take_socket(uct_tcp_lane_t *lane, uct_tcp_socket_t *socket)
{
    ucs_list_del_init(&socket->link);
    socket->lane     = lane;
    lane->accepted   = socket;
    lane->peer_nonce = socket->greeting.nonce | 1;
    uct_tcp_lane_join(lane);
    if (lane->state != UCT_TCP_LANE_OPEN) {
        uct_tcp_lane_take_over(lane);
        return;
    }
    lane->had_side = lane->hub->poller.worker->id <= lane->super.key.worker_id;
    uct_tcp_merge_progress(lane);
    uct_tcp_lane_update_events(lane);
}

static uct_tcp_lane_t *uct_tcp_lane_create_for(const uct_tcp_socket_t *socket,
                                               const uct_lane_key_t *key)
{
    uct_tcp_lane_t *lane = uct_tcp_lane_create(socket->iface, key);
    socklen_t size       = sizeof(lane->peer);

    if (lane != NULL) {
        lane->peer = socket->iface->device.address;
        getpeername(socket->fd, &lane->peer.any, &size);
        lane->is_local = uct_tcp_is_ours(uct_tcp_iface_domain(socket->iface), &lane->peer);
    }
    return lane;
}

ucs_status_t uct_tcp_lane_adopt(uct_iface_t *base, int fd, const uct_lane_key_t *key,
                                uct_lane_t **lane_p)
{
    uct_tcp_socket_t *socket = calloc(1, sizeof(*socket));
    uct_tcp_lane_t *lane     = NULL;

    if (socket != NULL) {
        *socket = (uct_tcp_socket_t){.fd = fd, .iface = (uct_tcp_iface_t *)base};
        lane    = uct_tcp_lane_create_for(socket, key);
    }
    if (lane == NULL) {
        free(socket);
        return UCS_ERR_NO_MEMORY;
    }
    uct_tcp_socket_tune(&lane->hub->config, fd);
    ucs_list_init(&socket->link);
    socket->lane     = lane;
    lane->accepted   = socket;
    lane->peer_nonce = 1;
    lane->is_local   = false; /* a forwarded port on this host may lead anywhere */
    lane->is_heard = lane->is_answered = true;
    uct_tcp_lane_write_to(lane, socket);
    *lane_p = &lane->super;
    return UCS_OK;
}

unsigned uct_tcp_read_greeting(uct_tcp_socket_t *socket)
{
    uct_tcp_hub_t *hub                 = socket->iface->hub;
    const uct_worker_t *worker         = hub->poller.worker;
    const uct_tcp_greeting_t *greeting = &socket->greeting;
    ucs_status_t status =
        ucs_socket_fill(socket->fd, &socket->greeting, sizeof(*greeting), &socket->greeting_length);
    bool is_foreign = socket->greeting_length >= UCT_TCP_ANSWER_SIZE &&
                      (greeting->magic != UCT_TCP_MAGIC || greeting->version != UCT_TCP_VERSION);

    if (status == UCS_INPROGRESS && !is_foreign &&
        ucs_epoll_change(hub->epoll_fd, socket->fd, &socket->events, EPOLLIN, socket)) {
        return 0;
    }
    if (status != UCS_OK || is_foreign || greeting->secret != worker->secret ||
        uct_tcp_is_repeat(hub, greeting)) {
        ucs_debug("dropped a TCP connection that did not greet this worker");
        uct_tcp_socket_close(socket);
        return 0;
    }
    uct_lane_key_t key   = {greeting->worker_id, greeting->channel, greeting->iface_index,
                            greeting->path};
    uct_tcp_lane_t *lane = uct_tcp_find_partner(socket->iface, &key);
    bool is_new          = lane == NULL;
    if (is_new && (lane = uct_tcp_lane_create_for(socket, &key)) == NULL) {
        uct_tcp_socket_close(socket);
        return 0;
    }
    uct_tcp_lane_take_socket(lane, socket);
    if (is_new) {
        worker->upcalls->accepted(&lane->super);
    }
    uct_tcp_recv(lane);
    return 1;
}

/* Without a descriptor, peers stay in the listener's queue, and the hub's checks try again. */
static int uct_tcp_accept_one(uct_tcp_iface_t *iface, ucs_sockaddr_t *peer, bool *is_spare)
{
    uct_tcp_socket_t *listener = &iface->listener;
    int fd                     = ucs_socket_take(listener->fd, peer, false);
    bool is_starved            = fd < 0 && ucs_socket_is_shortage(errno);
    struct pollfd request      = {.fd = listener->fd, .events = POLLIN};

    /* The kernel looks for a descriptor before it looks for a peer. */
    is_starved = is_starved && poll(&request, 1, 0) > 0;
    *is_spare  = false;
    if (is_starved) {
        ucs_time_t now       = ucs_time_now();
        iface->starved_since = iface->starved_since != 0 ? iface->starved_since : now;
        *is_spare = !uct_tcp_hub_awaits_descriptor(iface->hub, iface->starved_since, now);
        fd        = *is_spare ? ucs_socket_take(listener->fd, peer, true) : -1;
    } else {
        iface->starved_since = 0;
    }
    ucs_epoll_change(iface->hub->epoll_fd, listener->fd, &listener->events,
                     is_starved ? 0 : EPOLLIN, listener);
    return fd;
}

unsigned uct_tcp_accept(uct_tcp_iface_t *iface)
{
    unsigned count = 0;
    ucs_sockaddr_t peer;
    bool is_spare;
    int fd;

    while (count < UCT_TCP_ACCEPT_BATCH && iface->listener.fd >= 0 &&
           (fd = uct_tcp_accept_one(iface, &peer, &is_spare)) >= 0) {
        if (uct_tcp_is_ours(uct_tcp_iface_domain(iface), &peer)) {
            uct_tcp_socket_tune_local(&iface->hub->config, fd);
        }
        uct_tcp_socket_t *socket = uct_tcp_socket_wrap(iface, fd);
        if (socket != NULL) {
            socket->is_spare = is_spare;
            ucs_list_add_tail(&iface->hub->strangers, &socket->link);
            uct_tcp_read_greeting(socket);
        }
        count++;
    }
    return count;
}

/* A peer of ours that was only slow to greet is unheard, so it dials again. */
void uct_tcp_drop_strangers(uct_tcp_hub_t *hub, ucs_time_t now)
{
    while (!ucs_list_is_empty(&hub->strangers)) {
        uct_tcp_socket_t *socket = ucs_list_first(&hub->strangers, uct_tcp_socket_t, link);
        if (now <= socket->since + UCT_TCP_GREETING_TIME) {
            break;
        }
        if (uct_tcp_read_greeting(socket) == 0 && socket->fd >= 0) {
            uct_tcp_socket_close(socket);
        }
    }
}
