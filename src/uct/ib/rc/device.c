/* A port's address and routing settings, and queue pairs made with them. */
#include "rc.h"

#include <endian.h>
#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UCT_RC_MAX_GIDS    1024
#define UCT_RC_MAX_READS   16
#define UCT_RC_PKEY_MASK   0x7fff
#define UCT_RC_RNR_TIMER   12 /* 0.64 ms */
#define UCT_RC_RNR_FOREVER 7

unsigned uct_rc_gid_rank(const struct ibv_gid_entry *entry)
{
    const struct in6_addr *ip = (const struct in6_addr *)entry->gid.raw;

    if (entry->gid.global.interface_id == 0) {
        return 0;
    }
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2) {
        return entry->gid_type == IBV_GID_TYPE_IB ? 1 : IN6_IS_ADDR_V4MAPPED(ip) ? 3 : 2;
    }
    if (IN6_IS_ADDR_V4MAPPED(ip)) {
        return ip->s6_addr[12] == 169 && ip->s6_addr[13] == 254 ? 5 : 7;
    }
    return IN6_IS_ADDR_LINKLOCAL(ip) ? 4 : 6;
}

static bool uct_rc_choose_gid(uct_rc_domain_t *domain, char *interface)
{
    const uct_ib_domain_t *base = &domain->super;
    uint64_t wanted             = base->config.gid_index;
    struct ibv_gid_entry best   = {.gid_index = wanted == UCS_OPTION_AUTO ? 0 : (uint32_t)wanted};
    struct ibv_gid_entry *table = calloc(UCT_RC_MAX_GIDS, sizeof(*table));
    ssize_t count =
        table == NULL || uct_verbs.query_gid_table == NULL
            ? 0
            : uct_verbs.query_gid_table(base->context, table, UCT_RC_MAX_GIDS, 0, sizeof(*table));

    for (ssize_t i = 0; i < count; i++) {
        if (table[i].port_num == base->port &&
            (wanted == UCS_OPTION_AUTO ? uct_rc_gid_rank(&table[i]) > uct_rc_gid_rank(&best)
                                       : table[i].gid_index == wanted)) {
            best = table[i];
        }
    }
    free(table);
    if (best.gid_index > UINT8_MAX ||
        uct_verbs.query_gid(base->context, base->port, (int)best.gid_index, &best.gid) != 0) {
        return false;
    }
    if (best.ndev_ifindex != 0) {
        if_indextoname(best.ndev_ifindex, interface);
    }
    domain->gid       = best.gid;
    domain->gid_index = (uint8_t)best.gid_index;
    domain->network   = (uint8_t)(base->port_attr.link_layer << 4 | best.gid_type << 1 |
                                IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)best.gid.raw));
    return uct_rc_gid_rank(&best) > 0;
}

static bool uct_rc_choose_pkey(uct_rc_domain_t *domain)
{
    const uct_ib_domain_t *base = &domain->super;
    bool is_auto                = strcasecmp(base->config.pkey, "auto") == 0;
    unsigned long wanted        = strtoul(base->config.pkey, NULL, 16) & UCT_RC_PKEY_MASK;
    __be16 pkey;

    for (; domain->pkey_index < base->port_attr.pkey_tbl_len; domain->pkey_index++) {
        if (uct_verbs.query_pkey(base->context, base->port, domain->pkey_index, &pkey) == 0 &&
            (be16toh(pkey) & UCT_RC_PKEY_MASK) != 0 &&
            (is_auto || (be16toh(pkey) & UCT_RC_PKEY_MASK) == wanted)) {
            return true;
        }
    }
    domain->pkey_index = 0;
    return is_auto;
}

static bool uct_rc_open_setup_domains(uct_rc_domain_t *domain, const char *interfaces)
{
    return ucs_config_set(domain->setup_config, "NET_DEVICES", interfaces) == UCS_OK &&
           uct_domains_open(domain->setup_config, &domain->setup_domains) == UCS_OK;
}

static const char *uct_rc_domain_init(uct_ib_domain_t *base, const ucs_config_t *config)
{
    uct_rc_domain_t *domain     = (uct_rc_domain_t *)base;
    const char *named           = base->config.rc_setup_device;
    char interface[IF_NAMESIZE] = "all";

    if (!uct_rc_choose_gid(domain, interface)) {
        return "it has no such address: see UCX_IB_GID_INDEX";
    }
    if (!uct_rc_choose_pkey(domain)) {
        return "it is not in the partition that UCX_IB_PKEY names";
    }
    base->write_access = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    base->remote_access =
        base->write_access |
        (base->device_attr.atomic_cap != IBV_ATOMIC_NONE ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    if ((domain->setup_config = ucs_config_copy(config)) == NULL) {
        return "out of memory";
    }
    if (ucs_config_set(domain->setup_config, "TLS", "tcp") == UCS_OK &&
        ucs_config_set(domain->setup_config, "WARN_INVALID_CONFIG", "n") == UCS_OK &&
        (strcasecmp(named, "auto") != 0 ? uct_rc_open_setup_domains(domain, named)
                                        : uct_rc_open_setup_domains(domain, interface) ||
                                              uct_rc_open_setup_domains(domain, "all"))) {
        return NULL;
    }
    ucs_config_destroy(domain->setup_config);
    return "there is no IP interface to set its connections up over: see UCX_RC_SETUP_DEVICE";
}

ucs_status_t uct_rc_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                 uct_domain_list_t *list)
{
    static const uct_ib_driver_t driver = {&uct_rc_transport, "rc_verbs", sizeof(uct_rc_domain_t),
                                           false, uct_rc_domain_init};

    return uct_ib_domains_open(&driver, selection, config, list);
}

void uct_rc_domain_close(uct_domain_t *base)
{
    uct_rc_domain_t *domain = (uct_rc_domain_t *)base;

    uct_domains_close(&domain->setup_domains);
    ucs_config_destroy(domain->setup_config);
    uct_ib_domain_close(base);
}

/* No query tells how much a device can send inline, so the first queue pair finds out. */
int uct_rc_qp_create(uct_rc_lane_t *lane)
{
    uct_rc_iface_t *iface   = uct_rc_lane_iface(lane);
    uct_rc_domain_t *domain = uct_rc_iface_domain(iface);
    struct ibv_srq *srq     = iface->super.receives.srq;

    for (uint32_t size = iface->max_inline; lane->qp == NULL; size = size > 32 ? size / 2 : 0) {
        /* A put takes two places, and a probe one that the window may not have. */
        struct ibv_qp_init_attr attr = {.qp_context = &lane->has_last_receive,
                                        .send_cq    = iface->super.cq,
                                        .recv_cq    = iface->super.cq,
                                        .srq        = srq,
                                        .cap        = {2 * UCT_RC_WINDOW,
                                                srq != NULL ? 0 : UCT_RC_LANE_RECEIVES, 2,
                                                       srq == NULL, size},
                                        .qp_type    = IBV_QPT_RC};
        if ((lane->qp = uct_verbs.create_qp(domain->super.pd, &attr)) != NULL) {
            iface->max_inline = lane->super.max_inline = size;
        } else if (size == 0) {
            return errno;
        }
    }
    struct ibv_qp_attr attr = {.qp_state        = IBV_QPS_INIT,
                               .qp_access_flags = domain->super.remote_access,
                               .pkey_index      = domain->pkey_index,
                               .port_num        = domain->super.port};
    lane->super.source_qp   = lane->qp->qp_num;
    return uct_verbs.modify_qp(
        lane->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

uct_rc_hello_t uct_rc_qp_describe(const uct_rc_lane_t *lane)
{
    const uct_rc_domain_t *domain = uct_rc_iface_domain(uct_rc_lane_iface(lane));
    uct_rc_hello_t hello          = {
                 .domain_id   = domain->super.super.id,
                 .qp_number   = lane->qp->qp_num,
                 .lid         = domain->super.port_attr.lid,
                 .lane_number = lane->super.number,
                 .mtu         = (uint8_t)domain->super.port_attr.active_mtu,
                 .max_reads =
                     (uint8_t)ucs_min((unsigned)domain->super.device_attr.max_qp_rd_atom, UCT_RC_MAX_READS),
                 .has_atomics = (domain->super.remote_access & IBV_ACCESS_REMOTE_ATOMIC) != 0};

    memcpy(hello.gid, domain->gid.raw, sizeof(hello.gid));
    return hello;
}

static uint8_t uct_rc_setting(uint64_t value, uint8_t most)
{
    return value == UCS_OPTION_AUTO ? 0 : (uint8_t)ucs_min(value, most);
}

/* The device waits 4096 ns times a power of two; 0 is for ever. */
static uint8_t uct_rc_timeout(ucs_time_t time)
{
    time = time == UCS_OPTION_AUTO ? UCS_SEC : time;
    return time == UCS_OPTION_INF ? 0 : (uint8_t)ucs_min(64 - __builtin_clzll(time / 4096 | 1), 31);
}

/* Packet numbers start from the lane's number, so a reused queue pair takes no old packet. */
static uint32_t uct_rc_first_psn(uint16_t lane_number, uint64_t domain_id)
{
    return (uint32_t)(domain_id + (uint64_t)lane_number * 40503) & 0xffffff;
}

int uct_rc_qp_connect(uct_rc_lane_t *lane, const uct_rc_hello_t *peer)
{
    const uct_rc_domain_t *domain = uct_rc_iface_domain(uct_rc_lane_iface(lane));
    const uct_ib_config_t *config = &domain->super.config;
    uct_rc_hello_t own            = uct_rc_qp_describe(lane);

    memcpy(lane->peer_gid.raw, peer->gid, sizeof(peer->gid));
    struct ibv_qp_attr attr = {
        .qp_state           = IBV_QPS_RTR,
        .path_mtu           = (enum ibv_mtu)ucs_min(own.mtu, peer->mtu),
        .rq_psn             = uct_rc_first_psn(peer->lane_number, peer->domain_id),
        .sq_psn             = uct_rc_first_psn(own.lane_number, own.domain_id),
        .dest_qp_num        = peer->qp_number,
        .ah_attr            = {.grh  = {.dgid          = lane->peer_gid,
                                        .sgid_index    = domain->gid_index,
                                        .hop_limit     = uct_rc_setting(config->hop_limit, UINT8_MAX),
                                        .traffic_class = uct_rc_setting(config->traffic_class, UINT8_MAX)},
                               .dlid = peer->lid,
                               .sl   = uct_rc_setting(config->sl, 15),
                               .is_global =
                                   config->is_global ||
                                   domain->super.port_attr.link_layer == IBV_LINK_LAYER_ETHERNET ||
                                   (domain->super.port_attr.flags & IBV_QPF_GRH_REQUIRED) ||
                                   lane->peer_gid.global.subnet_prefix != domain->gid.global.subnet_prefix,
                               .port_num = domain->super.port},
        .max_rd_atomic      = (uint8_t)ucs_min(peer->max_reads,
                                               (unsigned)domain->super.device_attr.max_qp_init_rd_atom),
        .max_dest_rd_atomic = own.max_reads,
        .min_rnr_timer      = UCT_RC_RNR_TIMER,
        .timeout            = uct_rc_timeout(config->rc_timeout),
        .retry_cnt          = (uint8_t)ucs_min(config->rc_retries, 7),
        .rnr_retry          = UCT_RC_RNR_FOREVER};
    int error =
        uct_verbs.modify_qp(lane->qp, &attr,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

    attr.qp_state = IBV_QPS_RTS;
    return error != 0 ? error
                      : uct_verbs.modify_qp(lane->qp, &attr,
                                            IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                                IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                                IBV_QP_MAX_QP_RD_ATOMIC);
}
