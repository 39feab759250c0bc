/* Which of a peer's devices each of ours leads to, and keeping a lane's packets on its own. */
#include "tcp.h"

#include <ucs/host/sys.h>
#include <ucs/net/device.h>

#include <errno.h>
#include <string.h>

#define UCT_TCP_SLOWNESSES 16

ucs_sockaddr_t uct_tcp_peer_sockaddr(const uct_tcp_domain_t *domain, const uct_peer_t *peer)
{
    const uct_tcp_address_t *address = peer->address;
    ucs_sockaddr_t result            = domain->device.address; /* for its family and scope */
    size_t length;
    void *ip = (void *)ucs_sockaddr_ip(&result, &length);

    memcpy(ip, address->ip, length);
    result.v4.sin_port = address->port;
    return result;
}

static unsigned uct_tcp_common_bits(const ucs_sockaddr_t *a, const ucs_sockaddr_t *b)
{
    size_t length;
    const uint8_t *left  = ucs_sockaddr_ip(a, &length);
    const uint8_t *right = ucs_sockaddr_ip(b, &length);

    for (unsigned i = 0; i < length; i++) {
        if (left[i] != right[i]) {
            return i * 8 + __builtin_clz(left[i] ^ right[i]) - 24;
        }
    }
    return 128;
}

static bool uct_tcp_is_on_subnet(const uct_tcp_device_t *device, const ucs_sockaddr_t *address)
{
    return address->any.sa_family == device->address.any.sa_family &&
           uct_tcp_common_bits(&device->address, address) >= device->prefix_bits;
}

unsigned uct_tcp_reachable(const uct_iface_t *base, const uct_peer_t *peer, const char **why)
{
    const uct_tcp_domain_t *domain   = (const uct_tcp_domain_t *)base->domain;
    const uct_tcp_address_t *address = peer->address;

    if (peer->address_length != base->address_length) {
        *why = "its address is of the other IP family";
        return 0;
    }
    ucs_sockaddr_t remote = uct_tcp_peer_sockaddr(domain, peer);
    bool is_local =
        peer->host_id == ucs_host_id() && address->net_namespace == domain->net_namespace;
    if (address->version != UCT_TCP_VERSION) {
        *why = "it speaks another version of the TCP framing";
    } else if (!is_local && uct_tcp_is_ours(domain, &remote)) {
        *why = "its address means this host here";
    } else if (!is_local && ucs_sockaddr_is_loopback(&domain->device.address)) {
        *why = "loopback does not leave this host";
    } else if (uct_tcp_is_link_local(&remote) && !uct_tcp_is_link_local(&domain->device.address)) {
        *why = "its address is link-local";
    } else {
        return 1;
    }
    return 0;
}

uint8_t uct_tcp_slowness(const uct_tcp_device_t *device)
{
    return (uint8_t)(__builtin_clz(device->megabits) / 2);
}

/* Both ends must rank a pair alike, or they would dial on different ones. */
unsigned uct_tcp_distance(const uct_iface_t *base, const uct_peer_t *peer)
{
    const uct_tcp_domain_t *domain   = (const uct_tcp_domain_t *)base->domain;
    const uct_tcp_address_t *address = peer->address;
    ucs_sockaddr_t remote            = uct_tcp_peer_sockaddr(domain, peer);
    unsigned slowness                = (unsigned)ucs_min(
                       ucs_max(uct_tcp_slowness(&domain->device), address->slowness), UCT_TCP_SLOWNESSES - 1);
    /* Every link has the same link-local prefix, so a match there says little. */
    unsigned remoteness = !uct_tcp_is_on_subnet(&domain->device, &remote) ? 2
                          : ucs_sockaddr_is_loopback(&remote)             ? 0
                          : uct_tcp_is_link_local(&remote)                ? 3
                                                                          : 1;

    return (remoteness * UCT_TCP_SLOWNESSES + slowness) * UCT_DISTANCE_STEP + domain->family_rank;
}

/* Before Linux 5.7 this needs a privilege, without which the routing table decides. */
static void uct_tcp_bind_to_device(int fd, const uct_tcp_device_t *device)
{
    setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device->name,
               (socklen_t)strcspn(device->name, ":"));
}

static bool uct_tcp_hub_has_device(const uct_tcp_hub_t *hub, unsigned index, int family)
{
    ucs_list_for_each(uct_tcp_iface_t, iface, &hub->ifaces, link) {
        if (iface->device.index == index && iface->device.address.any.sa_family == family) {
            return true;
        }
    }
    return false;
}

/* The kernel routes by destination, so two devices on one subnet would be one path. Binding is only
 * for where it would go wrong: a bound socket misses an answer that arrives on another device, as
 * one does where both answer ARP. So every other try of a lane that has no rival is unbound. */
int uct_tcp_open_on_device(const uct_tcp_lane_t *lane)
{
    const uct_tcp_device_t *device = &uct_tcp_lane_iface(lane)->device;
    const ucs_sockaddr_t *source   = &device->address;
    int family                     = source->any.sa_family;
    unsigned usual                 = lane->is_local ? 0 : ucs_device_route(&lane->peer, NULL);
    bool is_astray                 = !lane->is_local && usual != device->index;
    bool has_rule      = is_astray && ucs_device_route(&lane->peer, source) == device->index;
    bool is_neighbour  = uct_tcp_is_on_subnet(device, &lane->peer);
    bool has_rival     = usual != 0 && uct_tcp_hub_has_device(lane->hub, usual, family);
    bool needs_binding = is_astray && !has_rule && is_neighbour &&
                         (has_rival || lane->super.patience != 0 || lane->dial.tries % 2 == 1);

    if (is_astray && !has_rule && !is_neighbour && has_rival) {
        errno = EXDEV;
        return -1;
    }
    int fd = ucs_socket_open(family, SOCK_STREAM);
    if (fd >= 0 && needs_binding) {
        uct_tcp_bind_to_device(fd, device);
    }
    if (fd >= 0 && (has_rule || needs_binding)) {
        ucs_socket_set(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
        if (bind(fd, &source->any, ucs_sockaddr_size(source)) != 0) {
            ucs_socket_close(fd);
            return -1;
        }
    }
    return fd;
}

static void uct_tcp_listener_bind_if_astray(const uct_tcp_iface_t *iface)
{
    const uct_tcp_device_t *device = &iface->device;
    ucs_sockaddr_t neighbour       = device->address;
    size_t length;
    uint8_t *ip = (uint8_t *)ucs_sockaddr_ip(&neighbour, &length);

    /* Any address on the subnet that is not this host's. */
    for (unsigned i = 0; i < 8 && uct_tcp_is_ours(uct_tcp_iface_domain(iface), &neighbour); i++) {
        ip[length - 1] += ip[length - 1] < UINT8_MAX - 1 ? 1 : -8;
    }
    if (ucs_device_route(&neighbour, &device->address) != device->index) {
        uct_tcp_bind_to_device(iface->listener.fd, device);
    }
}

/* A listener's answers, too, would leave through the first device on a subnet. */
void uct_tcp_listener_keep_to_device(const uct_tcp_iface_t *iface)
{
    const uct_tcp_device_t *device = &iface->device;

    ucs_list_for_each(uct_tcp_iface_t, other, &iface->hub->ifaces, link) {
        if (other->device.index != device->index && other->device.index != 0 &&
            device->index != 0 && other->listener.fd >= 0 &&
            !uct_tcp_is_link_local(&device->address) &&
            uct_tcp_is_on_subnet(device, &other->device.address)) {
            uct_tcp_listener_bind_if_astray(other);
            uct_tcp_listener_bind_if_astray(iface);
            return;
        }
    }
}
