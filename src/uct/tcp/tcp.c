/* The transport's iface: a listener on one device. */
#include "tcp.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define UCT_TCP_CPU_MEGABITS 16000 /* what one thread can feed a socket with */

static ucs_status_t uct_tcp_iface_listen(uct_tcp_iface_t *iface)
{
    const uct_tcp_domain_t *domain = uct_tcp_iface_domain(iface);
    uct_tcp_socket_t *listener     = &iface->listener;
    ucs_option_range_t ports       = domain->config.ports;
    ucs_sockaddr_t address         = iface->device.address;
    uct_tcp_address_t packed       = {.version       = UCT_TCP_VERSION,
                                      .slowness      = uct_tcp_slowness(&iface->device),
                                      .net_namespace = domain->net_namespace};
    char text[UCS_SOCKADDR_TEXT];
    size_t length;

    errno = EADDRINUSE;
    for (unsigned port = ports.first;
         listener->fd < 0 && errno == EADDRINUSE && port <= ucs_min(ports.last, UINT16_MAX);
         port++) {
        address.v4.sin_port = htons((uint16_t)port);
        listener->fd        = ucs_socket_listen(&address, port != 0);
    }
    if (listener->fd < 0 && errno == EADDRNOTAVAIL) {
        ucs_diag("%s is left out: its address is not ready", ucs_sockaddr_text(&address, text));
        return UCS_ERR_NO_DEVICE;
    }
    if (listener->fd < 0) {
        return ucs_errno_status("listening on %s (see UCX_TCP_PORT_RANGE and UCX_NET_DEVICES)",
                                ucs_sockaddr_text(&address, text));
    }
    uct_tcp_socket_tune(&domain->config, listener->fd); /* accepted sockets inherit this */
    uct_tcp_listener_keep_to_device(iface);
    const uint8_t *ip = ucs_sockaddr_ip(&address, &length);
    memcpy(packed.ip, ip, length);
    packed.port                 = address.v4.sin_port;
    iface->super.address_length = (uint8_t)(offsetof(uct_tcp_address_t, ip) + length);
    memcpy(iface->super.address, &packed, iface->super.address_length);
    if (!ucs_epoll_change(iface->hub->epoll_fd, listener->fd, &listener->events, EPOLLIN,
                          listener)) {
        return ucs_errno_status("adding a TCP listener to an event set");
    }
    return UCS_OK;
}

static void uct_tcp_iface_close(uct_iface_t *base)
{
    uct_tcp_iface_t *iface     = (uct_tcp_iface_t *)base;
    uct_tcp_socket_t *listener = &iface->listener;

    if (listener->fd >= 0) {
        ucs_epoll_change(iface->hub->epoll_fd, listener->fd, &listener->events, 0, NULL);
        ucs_socket_close(listener->fd);
        listener->fd = -1;
    }
    iface->starved_since = 0;
    ucs_list_for_each(uct_tcp_socket_t, socket, &iface->hub->strangers, link) {
        if (socket->iface == iface) {
            uct_tcp_socket_close(socket);
        }
    }
    uct_tcp_iface_part(iface);
}

static ucs_status_t uct_tcp_iface_open(uct_domain_t *base, uct_worker_t *worker, uint8_t index,
                                       uct_iface_t **iface_p)
{
    const uct_tcp_domain_t *domain = (const uct_tcp_domain_t *)base;
    uct_tcp_iface_t *iface         = calloc(1, sizeof(*iface));
    ucs_status_t status =
        iface == NULL ? UCS_ERR_NO_MEMORY : uct_tcp_hub_get(worker, &domain->config, &iface->hub);

    if (status != UCS_OK) {
        free(iface);
        return status;
    }
    uct_iface_init(&iface->super, base, worker, index);
    /* Below this, copying an unexpected message costs less than the extra round trip. */
    iface->super.rndv_threshold = 256 * UCS_KIB;
    iface->super.rma_threshold  = SIZE_MAX;
    iface->super.latency        = 10e-6;
    iface->super.bandwidth      = ucs_min(domain->device.megabits, UCT_TCP_CPU_MEGABITS) * 1e6 / 8;
    iface->super.outage         = iface->hub->config.outage;
    iface->device               = domain->device;
    iface->listener             = (uct_tcp_socket_t){.fd = -1, .iface = iface};
    ucs_hash_init(&iface->unjoined);
    ucs_list_add_tail(&iface->hub->ifaces, &iface->link);
    iface->hub->num_open_ifaces++;

    status = uct_tcp_iface_listen(iface);
    if (status != UCS_OK) {
        uct_tcp_iface_close(&iface->super);
        return status;
    }
    *iface_p = &iface->super;
    return UCS_OK;
}

/* The hub polls for every iface. */
static unsigned uct_tcp_iface_progress(uct_poller_t *poller)
{
    return 0;
}

static ucs_status_t uct_tcp_iface_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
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
    .poller       = {.progress = uct_tcp_iface_progress, .arm = uct_tcp_iface_arm},
    .lane_open    = uct_tcp_lane_open,
    .lane_close   = uct_tcp_lane_close,
    .lane_adopt   = uct_tcp_lane_adopt,
    .send         = uct_tcp_send,
    .flush        = uct_tcp_flush,
};
