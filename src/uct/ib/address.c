/* Choosing a port's address, and the way from it to another port. */
#include "port.h"

#include <ucs/settings/values.h>
#include <ucs/sys/hashing.h>

#include <arpa/inet.h>
#include <endian.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UCT_IB_MAX_GIDS    1024
#define UCT_IB_MAX_READS   16
#define UCT_IB_MAX_PATHS   8
#define UCT_IB_PKEY_FULL   0x8000
#define UCT_IB_PKEY_NUMBER 0x7fff
#define UCT_IB_ROCE_CLASS  106 /* DSCP 26, and capable of ECN */
#define UCT_IB_ROUTE_TRIES 3
#define UCT_IB_IPV4_BITS   96 /* before an IPv4 address in a GID */
#define UCT_IB_NDR         400

static bool uct_ib_is_ipv4(const uint8_t *gid)
{
    static const uint8_t prefix[UCT_IB_IPV4_BITS / 8] = {[10] = 255, 255};

    return memcmp(gid, prefix, sizeof(prefix)) == 0;
}

static bool uct_ib_is_link(const uct_ib_locator_t *locator, unsigned link_layer)
{
    return locator->network >> 4 == link_layer;
}

static bool uct_ib_share_prefix(const uint8_t *a, const uint8_t *b, unsigned bits)
{
    return bits >= 128
               ? memcmp(a, b, 16) == 0
               : memcmp(a, b, bits / 8) == 0 && (a[bits / 8] ^ b[bits / 8]) >> (8 - bits % 8) == 0;
}

static void uct_ib_read_line(const char *path, char *text, size_t size)
{
    FILE *file = fopen(path, "re");

    if (file == NULL || fgets(text, (int)size, file) == NULL) {
        *text = '\0';
    }
    if (file != NULL) {
        fclose(file);
    }
    text[strcspn(text, "\n")] = '\0';
}

char *uct_ib_port_read(const uct_ib_port_t *port, char *text, size_t size, const char *format, ...)
{
    char path[2 * IBV_SYSFS_PATH_MAX];
    int used = snprintf(path, sizeof(path), "%s/", port->context->device->ibdev_path);
    va_list args;

    va_start(args, format);
    vsnprintf(path + used, sizeof(path) - (size_t)used, format, args);
    va_end(args);
    uct_ib_read_line(path, text, size);
    return text;
}

unsigned uct_ib_gid_rank(const uct_verbs_gid_t *entry)
{
    const uint8_t *gid = entry->gid.raw;

    if (entry->gid.global.interface_id == 0) {
        return 0;
    }
    if (entry->type != UCT_VERBS_GID_ROCE_V2) {
        return entry->type == UCT_VERBS_GID_IB ? 1 : uct_ib_is_ipv4(gid) ? 3 : 2;
    }
    if (uct_ib_is_ipv4(gid)) {
        return gid[12] == 169 && gid[13] == 254 ? 5 : 7;
    }
    return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80 ? 4 : 6;
}

/* Before rdma-core 32, only sysfs has the kinds. */
static size_t uct_ib_list_gids(const uct_ib_port_t *port, const struct ibv_port_attr *attr,
                               uct_verbs_gid_t *table)
{
    ssize_t count =
        uct_verbs.query_gid_table == NULL
            ? -1
            : uct_verbs.query_gid_table(port->context, table, UCT_IB_MAX_GIDS, 0, sizeof(*table));
    char text[32];

    if (count >= 0) {
        return (size_t)count;
    }
    for (count = 0; count < attr->gid_tbl_len && count <= UINT8_MAX; count++) {
        uct_verbs_gid_t *entry = &table[count];
        *entry                 = (uct_verbs_gid_t){.index = (uint32_t)count, .port = port->number};
        if (uct_verbs.query_gid(port->context, port->number, (int)count, &entry->gid) != 0) {
            memset(&entry->gid, 0, sizeof(entry->gid));
        } else if (attr->link_layer == IBV_LINK_LAYER_ETHERNET && uct_ib_gid_rank(entry) > 0) {
            uct_ib_port_read(port, text, sizeof(text), "ports/%u/gid_attrs/types/%zd", port->number,
                             count);
            entry->type =
                strstr(text, "v2") != NULL ? UCT_VERBS_GID_ROCE_V2 : UCT_VERBS_GID_ROCE_V1;
            entry->interface = if_nametoindex(uct_ib_port_read(
                port, text, sizeof(text), "ports/%u/gid_attrs/ndevs/%zd", port->number, count));
        }
    }
    return (size_t)count;
}

/* 1 if the GID is wanted, 0 if not, and -1 if the list is malformed. */
static int uct_ib_subnets_allow(const char *list, const uint8_t *gid)
{
    bool is_denial = *(list += strspn(list, " \t")) == '^';
    bool is_listed = *list == '\0' || strcasecmp(list, "all") == 0;
    char item[INET6_ADDRSTRLEN + 8];

    for (list += is_denial; !is_listed && ucs_list_next_item(&list, ',', item, sizeof(item));) {
        uint8_t subnet[16] = {[10] = 255, 255};
        char *slash        = strchr(item, '/');
        char *end          = NULL;
        if (slash == NULL) {
            return -1;
        }
        *slash             = '\0';
        unsigned long bits = strtoul(slash + 1, &end, 10);
        if (inet_pton(AF_INET, item, subnet + UCT_IB_IPV4_BITS / 8) == 1) {
            bits += UCT_IB_IPV4_BITS;
        } else if (inet_pton(AF_INET6, item, subnet) != 1) {
            return -1;
        }
        if (end == slash + 1 || *end != '\0' || bits > 128) {
            return -1;
        }
        is_listed = uct_ib_share_prefix(subnet, gid, (unsigned)bits);
    }
    return is_listed != is_denial;
}

/* A container sees the other containers' addresses too, but cannot send from them. */
static bool uct_ib_gid_is_ours(const uct_ib_port_t *port, const uct_verbs_gid_t *entry)
{
    struct ibv_ah_attr attr = {
        .grh       = {.dgid = entry->gid, .sgid_index = (uint8_t)entry->index, .hop_limit = 1},
        .is_global = 1,
        .port_num  = port->number};
    struct ibv_ah *ah = uct_verbs.create_ah(port->pd, &attr);

    if (ah != NULL) {
        uct_verbs.destroy_ah(ah);
    }
    return ah != NULL || errno == ETIMEDOUT || errno == ENOMEM;
}

static const char *uct_ib_choose_gid(const uct_ib_port_t *port, const struct ibv_port_attr *attr,
                                     uct_verbs_gid_t *best)
{
    uint64_t wanted        = port->config.gid_index;
    bool is_roce           = attr->link_layer == IBV_LINK_LAYER_ETHERNET;
    uct_verbs_gid_t *table = calloc(UCT_IB_MAX_GIDS, sizeof(*table));
    size_t count           = table == NULL ? 0 : uct_ib_list_gids(port, attr, table);
    const char *why        = "it has no such address: see UCX_IB_GID_INDEX";
    unsigned best_rank     = 0;

    for (const uct_verbs_gid_t *entry = table; entry != NULL && entry < table + count; entry++) {
        unsigned rank = uct_ib_gid_rank(entry);
        if (entry->port != port->number || entry->index > UINT8_MAX || rank <= best_rank ||
            (wanted != UCS_OPTION_AUTO && entry->index != wanted)) {
            continue;
        }
        int is_allowed =
            is_roce ? uct_ib_subnets_allow(port->config.roce_subnets, entry->gid.raw) : 1;
        if (is_allowed != 1) {
            why = is_allowed == 0 ? "" : "UCX_IB_ROCE_SUBNETS takes subnets such as 10.1.0.0/16";
        } else if (!is_roce || wanted != UCS_OPTION_AUTO || uct_ib_gid_is_ours(port, entry)) {
            *best     = *entry;
            best_rank = rank;
        }
    }
    free(table);
    return best_rank > 0 ? NULL : why;
}

/* Two limited members cannot talk. Returns the key, or 0. */
static uint16_t uct_ib_choose_pkey(const uct_ib_port_t *port, const struct ibv_port_attr *attr,
                                   uint16_t *index_p)
{
    bool is_auto         = strcasecmp(port->config.pkey, "auto") == 0;
    unsigned long wanted = strtoul(port->config.pkey, NULL, 16) & UCT_IB_PKEY_NUMBER;
    uint16_t best        = 0;
    __be16 pkey;

    for (uint16_t index = 0; index < attr->pkey_tbl_len && !(best & UCT_IB_PKEY_FULL); index++) {
        if (uct_verbs.query_pkey(port->context, port->number, index, &pkey) == 0 &&
            (be16toh(pkey) & UCT_IB_PKEY_NUMBER) != 0 &&
            (is_auto || (be16toh(pkey) & UCT_IB_PKEY_NUMBER) == wanted) &&
            (best == 0 || (be16toh(pkey) & UCT_IB_PKEY_FULL))) {
            best     = be16toh(pkey);
            *index_p = index;
        }
    }
    return best == 0 && is_auto ? UINT16_MAX : best;
}

static uint8_t uct_ib_prefix_length(const uct_ib_port_t *port, const uint8_t *gid)
{
    unsigned lead = uct_ib_is_ipv4(gid) ? UCT_IB_IPV4_BITS : 0;
    unsigned bits = lead > 0 ? 24 : 64;
    struct ifaddrs *all;

    if (port->config.roce_prefix_length != UCS_OPTION_AUTO) {
        return (uint8_t)(lead + ucs_min(port->config.roce_prefix_length, 128 - lead));
    }
    if (getifaddrs(&all) != 0) {
        return (uint8_t)(lead + bits);
    }
    size_t size   = 16 - lead / 8;
    size_t offset = lead > 0 ? offsetof(struct sockaddr_in, sin_addr)
                             : offsetof(struct sockaddr_in6, sin6_addr);
    for (const struct ifaddrs *one = all; one != NULL; one = one->ifa_next) {
        if (one->ifa_addr != NULL && one->ifa_netmask != NULL &&
            one->ifa_addr->sa_family == (lead > 0 ? AF_INET : AF_INET6) &&
            memcmp((const char *)one->ifa_addr + offset, gid + lead / 8, size) == 0) {
            bits = 0;
            for (size_t i = 0; i < size; i++) {
                bits +=
                    (unsigned)__builtin_popcount(((const uint8_t *)one->ifa_netmask)[offset + i]);
            }
        }
    }
    freeifaddrs(all);
    return (uint8_t)(lead + bits);
}

/* A queue pair stays on one member of a bond. */
static unsigned uct_ib_bond_members(const uct_ib_port_t *port)
{
    char path[2 * IBV_SYSFS_PATH_MAX];
    char text[32];

    snprintf(path, sizeof(path), "%s/class/net/%s/bonding/ad_num_ports", uct_verbs_sysfs(),
             port->interface);
    uct_ib_read_line(path, text, sizeof(text));
    return (unsigned)ucs_max(ucs_min(strtoul(text, NULL, 10), UCT_IB_MAX_PATHS), 1);
}

static double uct_ib_gigabits(const struct ibv_port_attr *attr)
{
    static const double lanes[]    = {1, 4, 8, 12, 2};
    static const double gigabits[] = {2, 4, 8, 10, 13.6, 25, 50, 100};

    return lanes[__builtin_ctz(attr->active_width | 16)] *
           gigabits[__builtin_ctz(attr->active_speed | 128)];
}

/* Sites set a RoCE port's class where the driver shows it as "Global tclass=N". */
static uint8_t uct_ib_traffic_class(const uct_ib_port_t *port, const uct_verbs_gid_t *gid)
{
    char text[64];

    if (port->config.traffic_class != UCS_OPTION_AUTO) {
        return (uint8_t)ucs_min(port->config.traffic_class, UINT8_MAX);
    }
    if (gid->type != UCT_VERBS_GID_ROCE_V2) {
        return 0;
    }
    const char *value =
        strstr(uct_ib_port_read(port, text, sizeof(text), "tc/%u/traffic_class", port->number),
               "Global tclass=");
    return value != NULL ? (uint8_t)strtoul(strchr(value, '=') + 1, NULL, 10) : UCT_IB_ROCE_CLASS;
}

/* What a port's first address decides for good. */
static void uct_ib_port_measure(uct_ib_port_t *port, const uct_verbs_gid_t *gid)
{
    if (gid->interface == 0 || if_indextoname(gid->interface, port->interface) == NULL) {
        uct_ib_port_read(port, port->interface, sizeof(port->interface),
                         "ports/%u/gid_attrs/ndevs/%u", port->number, gid->index);
    }
    double gigabits = uct_ib_gigabits(&port->port_attr);
    unsigned bonded = uct_ib_bond_members(port);
    uint64_t paths  = port->config.num_paths != UCS_OPTION_AUTO ? port->config.num_paths
                      : bonded == 1 && gigabits >= UCT_IB_NDR   ? 2
                                                                : bonded;

    port->bandwidth        = gigabits * 1e9 / 8;
    port->traffic_class    = uct_ib_traffic_class(port, gid);
    port->locator.gigabits = (uint16_t)(gigabits * bonded);
    port->locator.paths    = (uint8_t)ucs_max(ucs_min(paths, UCT_IB_MAX_PATHS), 1);
    port->locator.max_reads =
        (uint8_t)ucs_min((unsigned)port->device_attr.max_qp_rd_atom, UCT_IB_MAX_READS);
}

static const char *uct_ib_check_subnet(const char *wanted, const uint8_t *gid)
{
    char text[INET6_ADDRSTRLEN];
    uint8_t prefix[16];

    snprintf(text, sizeof(text), "%s::", wanted);
    return *wanted == '\0' ? NULL
           : inet_pton(AF_INET6, text, prefix) != 1
               ? "UCX_IB_SUBNET_PREFIX takes one such as fe80:0:0:0"
           : uct_ib_share_prefix(prefix, gid, 64) ? NULL
                                                  : "";
}

const char *uct_ib_port_locate(uct_ib_port_t *port)
{
    struct ibv_port_attr attr = {0};
    uct_verbs_gid_t gid       = {0};
    uint16_t pkey_index       = 0;

    if (uct_verbs.query_port(port->context, port->number, (struct _compat_ibv_port_attr *)&attr) !=
        0) {
        return "it cannot be queried";
    }
    bool is_ib      = attr.link_layer == IBV_LINK_LAYER_INFINIBAND;
    bool is_roce    = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    uint16_t pkey   = is_ib ? uct_ib_choose_pkey(port, &attr, &pkey_index) : UINT16_MAX;
    const char *why = pkey == 0          ? "it is not in the partition that UCX_IB_PKEY names"
                      : is_ib || is_roce ? uct_ib_choose_gid(port, &attr, &gid)
                      : uct_verbs.query_gid(port->context, port->number, 0, &gid.gid) != 0
                          ? "it has no address"
                          : NULL;
    if (why != NULL ||
        (is_ib && (why = uct_ib_check_subnet(port->config.subnet_prefix, gid.gid.raw)) != NULL)) {
        return why;
    }
    uint8_t prefix_length = is_roce ? uct_ib_prefix_length(port, gid.gid.raw) : 64;
    pthread_mutex_lock(&port->lock);
    if (port->locator.paths == 0) {
        uct_ib_port_measure(port, &gid);
    }
    port->gid_index             = (uint8_t)gid.index;
    port->pkey_index            = pkey_index;
    port->locator.lid           = attr.lid;
    port->locator.pkey          = pkey;
    port->locator.prefix_length = prefix_length;
    port->locator.network =
        (uint8_t)(attr.link_layer << 4 | gid.type << 1 | uct_ib_is_ipv4(gid.gid.raw));
    port->locator.mtu = (uint8_t)ucs_min(
        attr.active_mtu, port->config.path_mtu != 0 ? port->config.path_mtu : IBV_MTU_4096);
    memcpy(port->locator.gid, gid.gid.raw, sizeof(gid.gid.raw));
    pthread_mutex_unlock(&port->lock);
    return NULL;
}

uct_ib_locator_t uct_ib_port_locator(uct_ib_port_t *port)
{
    pthread_mutex_lock(&port->lock);
    uct_ib_locator_t locator = port->locator;
    pthread_mutex_unlock(&port->lock);
    return locator;
}

static bool uct_ib_share_subnet(const uct_ib_locator_t *a, const uct_ib_locator_t *b)
{
    return uct_ib_share_prefix(a->gid, b->gid,
                               (unsigned)ucs_max(a->prefix_length, b->prefix_length));
}

const char *uct_ib_locator_mismatch(const uct_ib_port_t *port, const uct_ib_locator_t *own,
                                    const uct_ib_locator_t *peer)
{
    const uct_ib_config_t *config = &port->config;

    if (peer->mtu < IBV_MTU_256 || peer->mtu > IBV_MTU_4096 || peer->paths == 0) {
        return "its address is malformed";
    }
    if (own->network != peer->network) {
        return "its link layer or kind of GID differs: see UCX_IB_GID_INDEX";
    }
    if (((own->pkey ^ peer->pkey) & UCT_IB_PKEY_NUMBER) != 0 ||
        !((own->pkey | peer->pkey) & UCT_IB_PKEY_FULL)) {
        return "it is in another partition, or both are limited members: see UCX_IB_PKEY";
    }
    if (uct_ib_share_subnet(own, peer)) {
        return NULL;
    }
    if (uct_ib_is_link(own, IBV_LINK_LAYER_INFINIBAND) && !config->is_global) {
        return "it is in another InfiniBand subnet";
    }
    return uct_ib_is_link(own, IBV_LINK_LAYER_ETHERNET) &&
                   (config->roce_local_subnet || config->roce_reach == UCT_IB_REACH_LOCAL_SUBNET)
               ? "it is in another IP subnet: see UCX_IB_ROCE_REACHABILITY_MODE"
               : NULL;
}

/* Speed comes first, in powers of two. Like ports come before near ones, since some fabrics join
 * no others; an EFA reaches every other. */
unsigned uct_ib_locator_distance(const uct_ib_locator_t *own, const uct_ib_locator_t *peer)
{
    unsigned slowness =
        (unsigned)__builtin_clz((unsigned)ucs_min(own->gigabits, peer->gigabits) | 1);
    unsigned unlike = uct_ib_is_link(own, IBV_LINK_LAYER_UNSPECIFIED)
                          ? 0
                          : 2U * !uct_ib_share_subnet(own, peer) + (own->ordinal != peer->ordinal);

    return (slowness << 4 | unlike << 2 | (unsigned)((own->is_far != 0) + (peer->is_far != 0))) *
           UCT_DISTANCE_STEP;
}

static uint8_t uct_ib_setting(uint64_t value, uint8_t most)
{
    return value == UCS_OPTION_AUTO ? 0 : (uint8_t)ucs_min(value, most);
}

struct ibv_ah_attr uct_ib_port_route(uct_ib_port_t *port, const uct_ib_locator_t *peer)
{
    struct ibv_ah_attr attr = {.is_global = 1, .port_num = port->number};

    memcpy(attr.grh.dgid.raw, peer->gid, sizeof(peer->gid));
    if (port->port_attr.link_layer == IBV_LINK_LAYER_UNSPECIFIED) {
        return attr;
    }
    pthread_mutex_lock(&port->lock);
    attr.grh.sgid_index    = port->gid_index;
    attr.grh.hop_limit     = (uint8_t)ucs_min(port->config.hop_limit, UINT8_MAX);
    attr.grh.traffic_class = port->traffic_class;
    attr.dlid              = peer->lid;
    attr.sl                = uct_ib_setting(port->config.sl, 15);
    attr.is_global         = port->config.is_global ||
                     port->port_attr.link_layer == IBV_LINK_LAYER_ETHERNET ||
                     (port->port_attr.flags & IBV_QPF_GRH_REQUIRED);
    pthread_mutex_unlock(&port->lock);
    return attr;
}

bool uct_ib_route_may_retry(const uct_ib_port_t *port, int error, unsigned *tries)
{
    return error == ETIMEDOUT && ++*tries < UCT_IB_ROUTE_TRIES &&
           !__atomic_load_n(&port->is_down, __ATOMIC_RELAXED);
}

struct ibv_ah *uct_ib_port_create_ah(uct_ib_port_t *port, const uct_ib_locator_t *peer)
{
    struct ibv_ah_attr attr = uct_ib_port_route(port, peer);
    unsigned tries          = 0;
    struct ibv_ah *ah;

    while ((ah = uct_verbs.create_ah(port->pd, &attr)) == NULL &&
           uct_ib_route_may_retry(port, errno, &tries)) {
    }
    return ah;
}

uint64_t uct_ib_locator_hash(const uct_ib_locator_t *locator)
{
    uint64_t hash = locator->lid;

    for (size_t i = 0; i < sizeof(locator->gid); i++) {
        hash = (hash ^ hash >> 32 ^ locator->gid[i]) * UCS_HASH_MULTIPLIER;
    }
    return hash;
}

const char *uct_ib_locator_text(const uct_ib_locator_t *peer, char *text)
{
    if (uct_ib_is_link(peer, IBV_LINK_LAYER_INFINIBAND)) {
        snprintf(text, UCT_IB_PEER_TEXT, "LID %u", peer->lid);
        return text;
    }
    return inet_ntop(AF_INET6, peer->gid, text, UCT_IB_PEER_TEXT);
}
