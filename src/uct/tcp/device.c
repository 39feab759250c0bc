/* IP devices, and which of a peer's each one leads to. */
#include "tcp.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

UCS_OPTIONS_DEFINE(uct_tcp, UCT_TCP_OPTIONS);

static bool uct_tcp_is_ip(const struct ifaddrs *entry)
{
    return entry->ifa_addr != NULL &&
           (entry->ifa_addr->sa_family == AF_INET || entry->ifa_addr->sa_family == AF_INET6);
}

static bool uct_tcp_is_link_local(const ucs_sockaddr_t *address)
{
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

static ucs_sockaddr_t uct_tcp_sockaddr(const struct sockaddr *address)
{
    ucs_sockaddr_t copy = {.v6 = {.sin6_family = address->sa_family}};

    memcpy(&copy, address, ucs_sockaddr_size(&copy));
    return copy;
}

/* The family's place in a list such as "inet,inet6", or -1. */
static int uct_tcp_family_rank(const char *families, int family)
{
    const char *name = family == AF_INET ? "inet" : "inet6";

    for (int rank = 0; *families != '\0'; rank++) {
        families += strspn(families, ", ");
        size_t length = strcspn(families, ", ");
        if (length == strlen(name) && strncasecmp(families, name, length) == 0) {
            return rank;
        }
        families += length;
    }
    return -1;
}

static bool uct_tcp_is_usable(const struct ifaddrs *entry, const uct_tcp_config_t *config)
{
    return uct_tcp_is_ip(entry) && (entry->ifa_flags & IFF_UP) &&
           (entry->ifa_flags & IFF_RUNNING) &&
           uct_tcp_family_rank(config->families, entry->ifa_addr->sa_family) >= 0;
}

/* A device is used with its first address of each family. Loopback needs only one family, and a
 * link-local address serves only where there is no other. */
static bool uct_tcp_is_outranked(const struct ifaddrs *entry, const struct ifaddrs *all,
                                 const uct_tcp_config_t *config)
{
    ucs_sockaddr_t ours = uct_tcp_sockaddr(entry->ifa_addr);
    bool is_earlier     = true;

    for (const struct ifaddrs *other = all; other != NULL; other = other->ifa_next) {
        is_earlier &= other != entry;
        if (!uct_tcp_is_usable(other, config) || strcmp(other->ifa_name, entry->ifa_name) != 0) {
            continue;
        }
        ucs_sockaddr_t theirs = uct_tcp_sockaddr(other->ifa_addr);
        int lead              = uct_tcp_family_rank(config->families, ours.any.sa_family) -
                   uct_tcp_family_rank(config->families, theirs.any.sa_family);
        if (uct_tcp_is_link_local(&ours) != uct_tcp_is_link_local(&theirs)
                ? uct_tcp_is_link_local(&ours)
                : (lead == 0 ? is_earlier : lead > 0 && (entry->ifa_flags & IFF_LOOPBACK))) {
            return true;
        }
    }
    return false;
}

static ucs_status_t uct_tcp_domain_open(const struct ifaddrs *entry, const struct ifaddrs *all,
                                        const uct_tcp_config_t *config, uct_domain_list_t *list)
{
    size_t count = 0;
    size_t length;

    for (const struct ifaddrs *other = all; other != NULL; other = other->ifa_next) {
        count += uct_tcp_is_ip(other);
    }
    uct_tcp_domain_t *domain = calloc(1, sizeof(*domain) + count * sizeof(ucs_sockaddr_t));
    if (domain == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_domain_init(&domain->super, &uct_tcp_transport);
    domain->super.resources     = &domain->resource;
    domain->super.num_resources = 1;
    domain->resource.transport  = "tcp";
    snprintf(domain->resource.device, sizeof(domain->resource.device), "%s", entry->ifa_name);
    domain->config         = *config;
    domain->address        = uct_tcp_sockaddr(entry->ifa_addr);
    domain->family_rank    = uct_tcp_family_rank(config->families, entry->ifa_addr->sa_family);
    domain->net_namespace  = ucs_namespace_id(UCS_NAMESPACE_NET);
    domain->host_addresses = (ucs_sockaddr_t *)(domain + 1);
    for (const struct ifaddrs *other = all; other != NULL; other = other->ifa_next) {
        if (uct_tcp_is_ip(other)) {
            domain->host_addresses[domain->num_host_addresses++] =
                uct_tcp_sockaddr(other->ifa_addr);
        }
    }
    if (entry->ifa_netmask != NULL) {
        ucs_sockaddr_t mask = uct_tcp_sockaddr(entry->ifa_netmask);
        for (const uint8_t *bytes = ucs_sockaddr_ip(&mask, &length); length-- > 0;) {
            domain->prefix_bits += __builtin_popcount(bytes[length]);
        }
    }
    return uct_domain_append(list, &domain->super);
}

ucs_status_t uct_tcp_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                  uct_domain_list_t *list)
{
    uct_tcp_config_t options;
    struct ifaddrs *all;
    ucs_status_t status = ucs_config_fill(config, uct_tcp_options, &options);

    if (status != UCS_OK || !uct_selection_has_transport(selection, "tcp")) {
        return status;
    }
    if (getifaddrs(&all) != 0) {
        ucs_warn("TCP is left out, since the network devices cannot be listed: %s",
                 strerror(errno));
        return UCS_OK;
    }
    for (struct ifaddrs *entry = all; entry != NULL && status == UCS_OK; entry = entry->ifa_next) {
        if (uct_tcp_is_usable(entry, &options) && !uct_tcp_is_outranked(entry, all, &options) &&
            uct_selection_has_device(selection, UCT_DEVICE_NET, entry->ifa_name)) {
            status = uct_tcp_domain_open(entry, all, &options, list);
        }
    }
    freeifaddrs(all);
    return status;
}

void uct_tcp_domain_close(uct_domain_t *domain)
{
    free(domain);
}

ucs_sockaddr_t uct_tcp_peer_sockaddr(const uct_tcp_domain_t *domain, const uct_peer_t *peer)
{
    const uct_tcp_address_t *address = peer->address;
    ucs_sockaddr_t result            = domain->address; /* for its family and scope */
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

static bool uct_tcp_is_ours(const uct_tcp_domain_t *domain, const ucs_sockaddr_t *address)
{
    for (unsigned i = 0; i < domain->num_host_addresses; i++) {
        if (domain->host_addresses[i].any.sa_family == address->any.sa_family &&
            uct_tcp_common_bits(&domain->host_addresses[i], address) == 128) {
            return true;
        }
    }
    return ucs_sockaddr_is_loopback(address);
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
    } else if (!is_local && ucs_sockaddr_is_loopback(&domain->address)) {
        *why = "loopback does not leave this host";
    } else if (uct_tcp_is_link_local(&remote) && !uct_tcp_is_link_local(&domain->address)) {
        *why = "its address is link-local";
    } else {
        return 1;
    }
    return 0;
}

unsigned uct_tcp_distance(const uct_iface_t *base, const uct_peer_t *peer)
{
    const uct_tcp_domain_t *domain = (const uct_tcp_domain_t *)base->domain;
    ucs_sockaddr_t remote          = uct_tcp_peer_sockaddr(domain, peer);

    if (uct_tcp_common_bits(&domain->address, &remote) < domain->prefix_bits) {
        return 8 + domain->family_rank;
    }
    if (ucs_sockaddr_is_loopback(&remote)) {
        return 0;
    }
    /* Every link has the same link-local prefix, so a match there says little. */
    return uct_tcp_is_link_local(&remote) ? 16 : 1 + domain->family_rank;
}
