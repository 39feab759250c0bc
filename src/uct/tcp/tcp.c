/* The transport's iface. */
#include "tcp.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define UCT_TCP_LINGER (2 * UCS_SEC)

static ucs_status_t uct_tcp_iface_listen(uct_tcp_iface_t *iface)
{
    const uct_tcp_domain_t *domain = uct_tcp_iface_domain(iface);
    ucs_option_range_t ports       = domain->config.ports;
    ucs_sockaddr_t address         = domain->address;
    uct_tcp_address_t packed = {.version = UCT_TCP_VERSION, .net_namespace = domain->net_namespace};
    char text[UCS_SOCKADDR_TEXT];
    size_t length;

    errno = EADDRINUSE;
    for (unsigned port = ports.first;
         iface->listen_fd < 0 && errno == EADDRINUSE && port <= ucs_min(ports.last, UINT16_MAX);
         port++) {
        address.v4.sin_port = htons((uint16_t)port);
        iface->listen_fd    = ucs_socket_listen(&address, port != 0);
    }
    if (iface->listen_fd < 0 && errno == EADDRNOTAVAIL) {
        ucs_diag("%s is left out: its address is not ready", ucs_sockaddr_text(&address, text));
        return UCS_ERR_NO_DEVICE;
    }
    if (iface->listen_fd < 0) {
        return ucs_errno_status("listening on %s (see UCX_TCP_PORT_RANGE and UCX_NET_DEVICES)",
                                ucs_sockaddr_text(&address, text));
    }
    uct_tcp_socket_tune(domain, iface->listen_fd); /* accepted sockets inherit this */
    const uint8_t *ip = ucs_sockaddr_ip(&address, &length);
    memcpy(packed.ip, ip, length);
    packed.port                 = address.v4.sin_port;
    iface->super.address_length = (uint8_t)(offsetof(uct_tcp_address_t, ip) + length);
    memcpy(iface->super.address, &packed, iface->super.address_length);

    iface->epoll_fd = ucs_epoll_open();
    if (iface->epoll_fd < 0 || !ucs_epoll_change(iface->epoll_fd, iface->listen_fd,
                                                 &iface->listen_events, EPOLLIN, NULL)) {
        return ucs_errno_status("creating an event set for TCP");
    }
    return uct_worker_watch_fd(iface->super.worker, iface->epoll_fd);
}

/* Closing a socket resets it if the peer sends more, and that would discard what we queued. */
static void uct_tcp_lane_linger(uct_tcp_lane_t *lane, ucs_time_t deadline)
{
    char unread[16 * UCS_KIB];

    while (lane->failure == UCS_OK && lane->connected && ucs_time_now() < deadline) {
        /* Buffers that were lent to us may be gone, so only a backlog of copies is written. */
        if (lane->tx.backlog != NULL &&
            lane->tx.backlog->num_sends > lane->tx.backlog->sends_written) {
            return;
        }
        uct_tcp_tx_write(lane);
        while (recv(lane->main->fd, unread, sizeof(unread), MSG_TRUNC) > 0 &&
               ucs_time_now() < deadline) {
        }
        if (uct_tcp_tx_is_delivered(lane)) {
            return;
        }
        usleep(200);
    }
}

static void uct_tcp_iface_close(uct_iface_t *base)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)base;
    ucs_time_t deadline    = ucs_time_now() + UCT_TCP_LINGER;

    if (iface->listen_fd >= 0) {
        ucs_socket_close(iface->listen_fd);
    }
    uct_tcp_drop_strangers(iface, UCS_TIME_NEVER);
    ucs_list_for_each(uct_tcp_lane_t, lane, &iface->lanes, link) {
        uct_tcp_lane_linger(lane, deadline);
        uct_tcp_lane_stop(lane);
        uct_tcp_lane_free(lane);
    }
    uct_tcp_free_closed_sockets(iface);
    if (iface->epoll_fd >= 0) {
        uct_worker_unwatch_fd(base->worker, iface->epoll_fd);
        close(iface->epoll_fd);
    }
    ucs_hash_cleanup(&iface->unjoined);
    ucs_mpool_cleanup(&iface->backlogs);
    free(iface->rx_buffer);
    free(iface);
}

static ucs_status_t uct_tcp_iface_open(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                                       uct_iface_t **iface_p)
{
    uct_tcp_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_iface_init(&iface->super, domain, worker, index);
    iface->listen_fd = iface->epoll_fd = -1;
    /* Below this, copying an unexpected message costs less than the extra round trip. */
    iface->super.rndv_threshold = 256 * UCS_KIB;
    iface->super.rma_threshold  = SIZE_MAX;
    iface->super.latency        = 10e-6;
    iface->super.bandwidth      = 2e9;
    ucs_list_init(&iface->waiting);
    ucs_list_init(&iface->lanes);
    ucs_list_init(&iface->strangers);
    ucs_list_init(&iface->closed_sockets);
    ucs_hash_init(&iface->unjoined);
    ucs_mpool_init(&iface->backlogs, sizeof(uct_tcp_backlog_t));

    ucs_status_t status = uct_tcp_iface_listen(iface);
    if (status != UCS_OK) {
        uct_tcp_iface_close(&iface->super);
        return status;
    }
    uct_poller_schedule(&iface->super.poller, 0);
    *iface_p = &iface->super;
    return UCS_OK;
}

const uct_transport_t uct_tcp_transport = {
    .name         = "tcp",
    .wire_id      = UCT_WIRE_ID_TCP,
    .is_network   = true,
    .options      = uct_tcp_options,
    .domains_open = uct_tcp_domains_open,
    .domain_close = uct_tcp_domain_close,
    .iface_open   = uct_tcp_iface_open,
    .iface_close  = uct_tcp_iface_close,
    .reachable    = uct_tcp_reachable,
    .distance     = uct_tcp_distance,
    .poller       = {.progress = uct_tcp_progress, .tick = uct_tcp_tick, .arm = uct_tcp_arm},
    .lane_open    = uct_tcp_lane_open,
    .lane_close   = uct_tcp_lane_close,
    .send         = uct_tcp_send,
    .flush        = uct_tcp_flush,
};
