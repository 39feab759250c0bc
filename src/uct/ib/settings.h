/* The settings of the verbs transports. RC's table lists them all for the user. */
#ifndef UCT_IB_SETTINGS_H_
#define UCT_IB_SETTINGS_H_

#include <ucs/settings/options.h>

BEGIN_C_DECLS

/* Stock UCX takes these under each transport's name too. */
#define UCT_IB_ROUTING(name) \
    "IB_" name " RC_VERBS_" name " RC_MLX5_" name " RC_" name " UD_VERBS_" name " UD_MLX5_" name \
    " UD_" name " DC_MLX5_" name " DC_" name

#define UCT_IB_OPTIONS(X) \
    X(uint, gid_index, UCT_IB_ROUTING("GID_INDEX"), "auto", \
      "The port's address to use. auto prefers RoCE v2 over IPv4, then IPv6, link-local last.") \
    X(uint, sl, UCT_IB_ROUTING("SL"), "auto", "Service level of RC and UD packets. auto is 0.") \
    X(uint, traffic_class, UCT_IB_ROUTING("TRAFFIC_CLASS"), "auto", \
      "Traffic class of RC and UD packets. On RoCE v2, auto is the port's own, or else 106.") \
    X(uint, hop_limit, UCT_IB_ROUTING("HOP_LIMIT"), "255", \
      "Most routers that a packet may cross.") \
    X(string, pkey, UCT_IB_ROUTING("PKEY"), "auto", \
      "InfiniBand partition, such as 0x7fff. auto is the first with full membership.") \
    X(flag, is_global, UCT_IB_ROUTING("IS_GLOBAL"), "n", \
      "Use routing headers inside an InfiniBand subnet too.") \
    X(choice, path_mtu, UCT_IB_ROUTING("PATH_MTU"), "default 256 512 1024 2048 4096", \
      "Largest packet, where a switch on the way takes less than the port.") \
    X(uint, num_paths, UCT_IB_ROUTING("NUM_PATHS"), "auto", \
      "RC queue pairs to one peer on one port. auto is one for each member of a bond, and two " \
      "from 400 Gb/s on.") \
    X(string, subnet_prefix, UCT_IB_ROUTING("SUBNET_PREFIX"), "", \
      "Use only the InfiniBand ports of this subnet, such as fe80:0:0:0.") \
    X(string, roce_subnets, UCT_IB_ROUTING("ROCE_SUBNETS"), "", \
      "Use only RoCE addresses in these subnets, such as 10.1.0.0/16, or after a ^ in none of " \
      "them.") \
    X(choice, roce_reach, UCT_IB_ROUTING("ROCE_REACHABILITY_MODE"), "route local_subnet all", \
      "local_subnet tries only RoCE peers in the port's own subnet. The others try those first.") \
    X(flag, roce_local_subnet, UCT_IB_ROUTING("ROCE_LOCAL_SUBNET"), "n", \
      "y is the same as IB_ROCE_REACHABILITY_MODE=local_subnet.") \
    X(uint, roce_prefix_length, UCT_IB_ROUTING("ROCE_SUBNET_PREFIX_LEN"), "auto", \
      "Bits of that subnet's prefix. auto is the IP interface's.") \
    X(uint, rx_queue_length, "IB_RX_QUEUE_LEN", "4096", \
      "Most receive buffers of a worker on one device. It starts with 64 and adds more for its " \
      "peers; each RC peer has 10 even past this.") \
    X(time, keepalive, "IB_KEEPALIVE_INTERVAL KEEPALIVE_INTERVAL", "1s", \
      "Time between probes of an RDMA peer, where either end handles peer failure.") \
    X(time, rc_timeout, "RC_VERBS_TIMEOUT RC_MLX5_TIMEOUT RC_TIMEOUT", "auto", \
      "Time that an RC adapter waits for an acknowledgement. auto is 1s where either end handles " \
      "peer failure, and else 2s.") \
    X(uint, rc_retries, "RC_VERBS_RETRY_COUNT RC_MLX5_RETRY_COUNT RC_RETRY_COUNT", "6", \
      "Times that an RC adapter sends again before it gives a peer up, up to 7. To Soft-RoCE, " \
      "7 is for ever.") \
    X(uint, rc_max_peers, "RC_MAX_PEERS", "auto", \
      "Most RC queue pairs of a context on one port, if UD is selected too. A larger job sends " \
      "over UD, and keeps them for RDMA with its busiest peers. auto is 512, or this process's " \
      "share of half the adapter's.") \
    X(flag, rc_srq, "RC_SRQ", "y", "Share one receive queue among RC peers, if the device can.") \
    X(string, rc_setup_device, "RC_SETUP_DEVICE", "auto", \
      "IP interface over which RC peers exchange queue-pair numbers. auto is the port's own, or " \
      "else the one that TCP prefers.") \
    X(time, ud_timeout, "UD_VERBS_TIMEOUT UD_MLX5_TIMEOUT UD_TIMEOUT", "30s", \
      "Silence after which a UD peer counts as dead, where either end handles peer failure. " \
      "Other peers have 15 minutes. A worker that ends waits as long for its last sends.") \
    X(uint, srd_max_devices, "SRD_MAX_DEVICES", "auto", \
      "Most EFA devices that a process opens. auto is all for a process that is alone, and else " \
      "its share of them: at least two, while the devices have the queue pairs.") \
    X(uint, srd_rnr_retries, "SRD_RNR_RETRY_COUNT", "3", \
      "Times that an EFA device sends a packet again to a peer without buffers; Laneway does " \
      "the rest. 7 is for ever, and lets a stalled peer hold up the closing of its endpoint.") \
    X(flag, srd_fresh_iova, "SRD_FRESH_IOVA", "y", \
      "Give each lent buffer a new device address, so that a reused key revives no old access. " \
      "A device that fails a trial of this does without.") \
    X(ternary, fork_init, "IB_FORK_INIT", "try", \
      "Keep registered pages out of child processes, on kernels that need it.") \
    X(ternary, relaxed_ordering, "IB_PCI_RELAXED_ORDERING", "auto", \
      "Let the adapter reorder its writes to user buffers on the PCI bus. auto does on AMD's " \
      "CPUs.") \
    X(ternary, rcache, "RCACHE_ENABLE", "try", "Keep memory registrations for reuse.") \
    X(string, reg_methods, "IB_REG_METHODS", "rcache,direct", \
      "direct alone turns the registration cache off.") \
    X(uint, rcache_max_regions, "RCACHE_MAX_REGIONS IB_RCACHE_MAX_REGIONS", "auto", \
      "Most registrations that are kept for each device. auto is 4096, or this process's share " \
      "of " \
      "half the device's.") \
    X(size, rcache_max_size, "RCACHE_MAX_SIZE IB_RCACHE_MAX_SIZE", "auto", \
      "Most bytes in them. auto is this process's share of a quarter of the host's memory, or of " \
      "half of what the device can register.") \
    X(flag, mem_events, "MEM_EVENTS", "y", \
      "Learn of unmapped memory through userfaultfd where the application does not report it. " \
      "Without either, registrations are not reused.") \
    X(string, mmap_hook_mode, "MEM_MMAP_HOOK_MODE", "auto", "none is the same as MEM_EVENTS=n.")

UCS_OPTIONS_DECLARE(uct_ib, UCT_IB_OPTIONS);

enum {
    UCT_IB_REACH_LOCAL_SUBNET = 1
};

/* A transport's own name for a setting wins over IB_, and a routing setting that is not followed
 * draws a warning. */
ucs_status_t uct_ib_config_read(const ucs_config_t *config, uct_ib_config_t *settings);

/* What the launcher says of this host: 1 and 0 without one. */
unsigned uct_ib_local_ranks(void);
unsigned uct_ib_local_rank(void);

END_C_DECLS

#endif
