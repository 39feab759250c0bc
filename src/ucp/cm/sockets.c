/* The sockets of a worker's listeners and handshakes. They are polled on a timer, since a system
 * call in every progress call would slow the lanes down. */
#include "handshake.h"

#include <ucs/host/sys.h>

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define UCP_CM_POLL_PERIOD UCS_MSEC
#define UCP_CM_MAX_EVENTS  64

UCS_OPTIONS_DEFINE(ucp_cm, UCP_CM_OPTIONS);

static ucp_cm_socket_t *ucp_cm_next_due(const ucp_cm_t *cm)
{
    ucp_cm_socket_t *next = NULL;

    for (unsigned i = UCP_CM_FOREVER + 1; i < UCP_CM_TIMEOUTS; i++) {
        ucp_cm_socket_t *first = ucs_list_first(&cm->sockets[i], ucp_cm_socket_t, link);
        if (!ucs_list_is_empty(&cm->sockets[i]) &&
            (next == NULL || first->deadline < next->deadline)) {
            next = first;
        }
    }
    return next;
}

static void ucp_cm_socket_set_timeout(ucp_cm_socket_t *socket, ucp_cm_timeout_t timeout)
{
    static const ucs_time_t times[UCP_CM_TIMEOUTS] = {
        [UCP_CM_GRACE_PERIOD]    = 10 * UCS_MSEC,
        [UCP_CM_CONNECT_TIMEOUT] = UCP_CM_DIAL_TIME,
        [UCP_CM_HELLO_TIMEOUT]   = 60 * UCS_SEC,
    };

    socket->deadline = ucs_time_now() + times[timeout];
    ucs_list_del(&socket->link);
    ucs_list_add_tail(&socket->cm->sockets[timeout], &socket->link);
}

/* Events come one at a time, since a callback may destroy any other socket. */
static unsigned ucp_cm_tick(uct_poller_t *poller, ucs_time_t now)
{
    ucp_cm_t *cm   = ucs_container_of(poller, ucp_cm_t, poller);
    unsigned count = 0;
    struct epoll_event event;
    ucp_cm_socket_t *socket;

    if (ucp_worker_of(poller->worker)->is_ending) {
        return 0;
    }
    for (; count < UCP_CM_MAX_EVENTS && epoll_wait(cm->epoll_fd, &event, 1, 0) == 1; count++) {
        socket = event.data.ptr;
        socket->on_event(socket, false);
    }
    while (count < UCP_CM_MAX_EVENTS && (socket = ucp_cm_next_due(cm)) != NULL &&
           socket->deadline <= now) {
        ucp_cm_socket_set_timeout(socket, UCP_CM_FOREVER);
        socket->on_event(socket, true);
        count++;
    }
    if (!ucs_list_is_empty(&cm->sockets[UCP_CM_FOREVER]) || ucp_cm_next_due(cm) != NULL) {
        uct_poller_schedule(poller, now + (count > 0 ? 0 : UCP_CM_POLL_PERIOD));
    }
    return count;
}

static unsigned ucp_cm_progress(uct_poller_t *poller)
{
    uct_poller_deactivate(poller);
    return ucp_cm_tick(poller, ucs_time_now());
}

static ucs_status_t ucp_cm_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    ucp_cm_t *cm                = ucs_container_of(poller, ucp_cm_t, poller);
    const ucp_cm_socket_t *next = ucp_cm_next_due(cm);
    struct epoll_event event;

    if (next != NULL) {
        *deadline = ucs_min(*deadline, next->deadline);
    }
    uct_poller_activate(poller);
    return epoll_wait(cm->epoll_fd, &event, 1, 0) == 1 ? UCS_ERR_BUSY : UCS_OK;
}

static ucp_cm_t *ucp_cm_get(ucp_worker_t *worker)
{
    static const uct_poller_ops_t ops = {ucp_cm_progress, ucp_cm_tick, ucp_cm_arm};
    ucp_cm_t *cm                      = worker->cm;

    if (cm != NULL || (cm = calloc(1, sizeof(*cm))) == NULL) {
        return cm;
    }
    cm->epoll_fd = ucs_epoll_open();
    if (cm->epoll_fd < 0) {
        ucs_errno_status("making an epoll set");
    } else if (uct_worker_watch_fd(&worker->uct, cm->epoll_fd) != UCS_OK) {
        close(cm->epoll_fd);
    } else {
        cm->worker = worker;
        for (unsigned i = 0; i < UCP_CM_TIMEOUTS; i++) {
            ucs_list_init(&cm->sockets[i]);
        }
        ucs_list_init(&cm->lent);
        ucs_list_init(&cm->closed);
        uct_poller_add(&worker->uct, &cm->poller, &ops);
        worker->cm = cm;
        return cm;
    }
    free(cm);
    return NULL;
}

void *ucp_cm_socket_create(ucp_worker_t *worker, size_t size, int fd)
{
    ucp_cm_t *cm            = ucp_cm_get(worker);
    ucp_cm_socket_t *socket = cm == NULL ? NULL : calloc(1, size);

    if (socket == NULL) {
        ucs_socket_close(fd);
        return NULL;
    }
    socket->cm = cm;
    socket->fd = fd;
    ucs_list_add_tail(&cm->sockets[UCP_CM_FOREVER], &socket->link);
    return socket;
}

bool ucp_cm_socket_lend(ucp_cm_socket_t *socket, size_t limit)
{
    ucp_cm_t *cm = socket->cm;

    ucs_epoll_change(cm->epoll_fd, socket->fd, &socket->events, 0, socket);
    ucs_lock(&cm->lent_lock);
    bool has_room = cm->num_lent < limit;
    if (has_room) {
        cm->num_lent++;
        ucs_list_del(&socket->link);
        ucs_list_add_tail(&cm->lent, &socket->link);
    }
    ucs_unlock(&cm->lent_lock);
    return has_room;
}

bool ucp_cm_socket_take(ucp_cm_socket_t *socket, ucp_worker_t *worker)
{
    ucp_cm_t *lender = socket->cm;

    ucs_lock(&lender->lent_lock);
    lender->num_lent--;
    ucs_list_del(&socket->link);
    ucs_unlock(&lender->lent_lock);
    socket->cm = worker != NULL ? ucp_cm_get(worker) : NULL;
    if (socket->cm == NULL) {
        ucs_socket_close(socket->fd);
        free(socket);
        return false;
    }
    ucs_list_add_tail(&socket->cm->sockets[UCP_CM_FOREVER], &socket->link);
    return true;
}

bool ucp_cm_socket_await(ucp_cm_socket_t *socket, uint32_t events, ucp_cm_timeout_t timeout,
                         void (*on_event)(ucp_cm_socket_t *, bool))
{
    socket->on_event = on_event;
    ucp_cm_socket_set_timeout(socket, timeout);
    uct_poller_activate(&socket->cm->poller);
    ucp_worker_rouse(socket->cm->worker);
    return ucs_epoll_change(socket->cm->epoll_fd, socket->fd, &socket->events, events, socket);
}

static int ucp_cm_socket_detach(ucp_cm_socket_t *socket)
{
    int fd = socket->fd;

    if (!socket->cm->worker->is_inert) { /* the set is the parent's, too */
        ucs_epoll_change(socket->cm->epoll_fd, fd, &socket->events, 0, socket);
    }
    socket->fd = -1;
    ucs_list_del(&socket->link);
    ucs_list_add_tail(&socket->cm->closed, &socket->link);
    return fd;
}

void ucp_cm_socket_close(ucp_cm_socket_t *socket)
{
    if (socket->fd >= 0) {
        ucs_socket_close(ucp_cm_socket_detach(socket));
    }
}

void ucp_cm_socket_destroy(ucp_cm_socket_t *socket)
{
    ucp_cm_socket_close(socket);
    ucs_list_del(&socket->link);
    free(socket);
}

static void ucp_cm_destroy(ucp_worker_t *worker)
{
    ucp_cm_t *cm = worker->cm;

    if (cm == NULL) {
        return;
    }
    ucs_list_splice_tail(&cm->sockets[UCP_CM_FOREVER], &cm->lent);
    for (unsigned i = 0; i < UCP_CM_TIMEOUTS; i++) {
        ucs_list_for_each(ucp_cm_socket_t, socket, &cm->sockets[i], link) {
            ucp_cm_socket_close(socket);
        }
    }
    ucs_list_for_each(ucp_cm_socket_t, socket, &cm->closed, link) {
        free(socket);
    }
    uct_poller_remove(&cm->poller);
    close(cm->epoll_fd);
    free(cm);
}

ucs_status_t ucp_cm_read_sockaddr(const ucs_sock_addr_t *given, ucs_sockaddr_t *address)
{
    *address = (ucs_sockaddr_t){
        .v6 = {.sin6_family = given->addr != NULL ? given->addr->sa_family : AF_UNSPEC}};
    if (given->addr == NULL ||
        (address->any.sa_family != AF_INET && address->any.sa_family != AF_INET6) ||
        given->addrlen < ucs_sockaddr_size(address)) {
        ucs_error("a socket address must be IPv4 or IPv6, with its full length in addrlen");
        return UCS_ERR_INVALID_PARAM;
    }
    memcpy(address, given->addr, ucs_sockaddr_size(address));
    return UCS_OK;
}

void ucp_cm_write_sockaddr(const ucs_sockaddr_t *address, struct sockaddr_storage *storage)
{
    memset(storage, 0, sizeof(*storage));
    memcpy(storage, address, ucs_sockaddr_size(address));
}

ucs_status_t ucp_handshake_attach(ucp_handshake_t *handshake, ucp_worker_t *worker, ucp_ep_t **ep_p)
{
    socklen_t length = sizeof(handshake->local);
    ucp_ep_t *ep     = ucp_ep_new(worker, 0, handshake->hello.channel);

    if (ep == NULL || ucp_conn_create(ep) == NULL) {
        if (ep != NULL) {
            ucp_ep_free(ep);
        }
        ucp_cm_socket_destroy(&handshake->socket);
        return UCS_ERR_NO_MEMORY;
    }
    getsockname(handshake->socket.fd, &handshake->local.any, &length);
    handshake->conn     = ep->conn;
    ep->conn->handshake = handshake;
    ucp_conn_mark_dirty(ep->conn);
    *ep_p = ep;
    return UCS_OK;
}

uct_iface_t *ucp_cm_socket_iface(const ucp_worker_t *worker)
{
    for (unsigned i = 0; i < worker->num_ifaces; i++) {
        if (worker->ifaces[i]->transport->lane_adopt != NULL) {
            return worker->ifaces[i];
        }
    }
    return NULL;
}

void ucp_handshake_become_lane(ucp_handshake_t *handshake, uint64_t peer_id)
{
    ucp_cm_socket_t *socket = &handshake->socket;
    ucp_conn_t *conn        = handshake->conn;
    uct_iface_t *iface      = ucp_cm_socket_iface(conn->worker);
    uct_lane_key_t key      = {peer_id, conn->ep->channel, 0, UCP_PATH_FORWARDED};
    uct_lane_t *lane;
    int fd = ucp_cm_socket_detach(socket);

    if (iface == NULL || iface->transport->lane_adopt(iface, fd, &key, &lane) != UCS_OK) {
        ucs_socket_close(fd);
        ucp_conn_abort(conn, UCS_ERR_UNREACHABLE);
        return;
    }
    ucp_conn_accept_lane(conn, lane);
}

static void ucp_cm_hang_up(ucp_conn_t *conn)
{
    if (conn->handshake != NULL) {
        ucp_cm_socket_close(&conn->handshake->socket);
    }
}

static void ucp_cm_forget(ucp_conn_t *conn)
{
    if (conn->handshake != NULL) {
        free(conn->handshake->address);
        ucp_cm_socket_destroy(&conn->handshake->socket);
    }
}

ucs_status_t ucp_cm_query(const ucp_conn_t *conn, bool is_local, struct sockaddr_storage *address)
{
    if (conn->handshake == NULL) {
        return UCS_ERR_NOT_CONNECTED;
    }
    ucp_cm_write_sockaddr(is_local ? &conn->handshake->local : &conn->handshake->remote, address);
    return UCS_OK;
}

const ucp_feature_t ucp_cm_feature = {
    .worker_cleanup = ucp_cm_destroy,
    .on             = {[UCP_EVENT_JOINED]    = ucp_cm_hang_up,
                       [UCP_EVENT_NO_ROUTE]  = ucp_client_on_no_route,
                       [UCP_EVENT_TORN_DOWN] = ucp_cm_hang_up,
                       [UCP_EVENT_FREED]     = ucp_cm_forget},
};
