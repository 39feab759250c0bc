/* What the verbs transports share: a domain is one port of one device, with its own device context,
 * protection domain and registration cache. */
#ifndef UCT_IB_DOMAIN_H_
#define UCT_IB_DOMAIN_H_

#include <ucs/rcache/rcache.h>
#include <uct/api/uct.h>
#include <uct/ib/verbs.h>

BEGIN_C_DECLS

/* Of both transports. RC's table lists them for the user. */
#define UCT_IB_OPTIONS(X) \
    X(uint, gid_index, "IB_GID_INDEX", "auto", \
      "The port's address to use. auto prefers RoCE v2 over IPv4, then IPv6, link-local last.") \
    X(uint, sl, "IB_SL", "auto", "Service level of RC packets. auto is 0.") \
    X(uint, traffic_class, "IB_TRAFFIC_CLASS", "auto", "Traffic class of RC packets. auto is 0.") \
    X(uint, hop_limit, "IB_HOP_LIMIT", "255", "Most routers that an RC packet may cross.") \
    X(string, pkey, "IB_PKEY", "auto", "InfiniBand partition, such as 0x7fff. auto is the first.") \
    X(flag, is_global, "IB_IS_GLOBAL", "n", \
      "Use routing headers inside an InfiniBand subnet too.") \
    X(uint, rx_queue_length, "IB_RX_QUEUE_LEN", "512", \
      "Receive buffers of each worker on each device. Fewer are used if locked memory is short.") \
    X(time, keepalive, "IB_KEEPALIVE_INTERVAL KEEPALIVE_INTERVAL", "1s", \
      "Time between probes of an RDMA peer, where either end handles peer failure.") \
    X(time, rc_timeout, "RC_VERBS_TIMEOUT RC_TIMEOUT", "1s", \
      "Time that an RC adapter waits for an acknowledgement.") \
    X(uint, rc_retries, "RC_VERBS_RETRY_COUNT RC_RETRY_COUNT", "6", \
      "Times that an RC adapter sends again before it gives a peer up, up to 7.") \
    X(flag, rc_srq, "RC_SRQ", "y", "Share one receive queue among RC peers, if the device can.") \
    X(string, rc_setup_device, "RC_SETUP_DEVICE", "auto", \
      "IP interface over which RC peers exchange queue-pair numbers. auto is the port's own, or " \
      "else the one that TCP prefers.") \
    X(uint, srd_rnr_retries, "SRD_RNR_RETRY_COUNT", "3", \
      "Times that an EFA device sends a packet again to a peer without buffers; Laneway does " \
      "the rest. 7 is for ever, and lets a stalled peer hold up the closing of its endpoint.") \
    X(flag, srd_fresh_iova, "SRD_FRESH_IOVA", "y", \
      "Give each lent buffer a new device address, so that a reused key revives no old access.") \
    X(ternary, fork_init, "IB_FORK_INIT", "try", \
      "Keep registered pages out of child processes, on kernels that need it.") \
    X(ternary, relaxed_ordering, "IB_PCI_RELAXED_ORDERING", "auto", \
      "Let the adapter reorder its writes to user buffers on the PCI bus. Only y and try do.") \
    X(ternary, rcache, "RCACHE_ENABLE", "try", "Keep memory registrations for reuse.") \
    X(string, reg_methods, "IB_REG_METHODS", "rcache,direct", \
      "direct alone turns the registration cache off.") \
    X(uint, rcache_max_regions, "RCACHE_MAX_REGIONS", "auto", \
      "Most idle registrations that are kept for each device. auto is 4096.") \
    X(size, rcache_max_size, "RCACHE_MAX_SIZE", "auto", \
      "Most bytes in the idle registrations of each device. auto is a quarter of the memory " \
      "available to the process.") \
    X(flag, mem_events, "MEM_EVENTS", "y", \
      "Learn of unmapped memory through userfaultfd where the application does not report it. " \
      "Without either, registrations are not reused.") \
    X(string, mmap_hook_mode, "MEM_MMAP_HOOK_MODE", "auto", "none is the same as MEM_EVENTS=n.")

UCS_OPTIONS_DECLARE(uct_ib, UCT_IB_OPTIONS);

/* Transports extend this, as their first member. */
typedef struct {
    uct_domain_t super;
    uct_resource_t resource; /* its device is "name:port" */
    uct_ib_config_t config;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr device_attr;
    struct ibv_port_attr port_attr;
    uint8_t port;
    int numa_node; /* negative if unknown */
    ucs_rcache_t *rcache;
    uint64_t generation; /* of device addresses */
    unsigned alarms;     /* times that the port or the device has failed */

    /* Set by the transport's `init`. */
    unsigned remote_access; /* the IBV_ACCESS_REMOTE_* rights that the device can grant */
    unsigned write_access;  /* those that a peer's put needs */
} uct_ib_domain_t;

typedef struct {
    const uct_transport_t *transport;
    const char *name;   /* of its resources, such as "rc_verbs" */
    size_t domain_size; /* allocated zeroed */
    bool drives_efa;
    /* The common part is ready. Returns NULL, or why the port is left out. */
    const char *(*init)(uct_ib_domain_t *domain, const ucs_config_t *config);
} uct_ib_driver_t;

/* A transport's domains_open: appends each selected, active port, nearest to this thread first. A
 * device that cannot be used is skipped with one warning. */
ucs_status_t uct_ib_domains_open(const uct_ib_driver_t *driver, uct_selection_t *selection,
                                 const ucs_config_t *config, uct_domain_list_t *list);

/* The end of a transport's domain_close. Frees the domain. */
void uct_ib_domain_close(uct_domain_t *domain);

/* Bytes per second, from the port's width and speed. */
double uct_ib_domain_bandwidth(const uct_ib_domain_t *domain);

/* Takes the device's asynchronous events, without blocking. The last receive of a queue pair sets
 * the bool that is its qp_context. */
void uct_ib_domain_take_events(uct_ib_domain_t *domain);

/* Warns that `what` failed with errno, with the remedy, and returns UCS_ERR_NO_DEVICE. */
ucs_status_t uct_ib_leave_out(const uct_ib_domain_t *domain, const char *what);

END_C_DECLS

#endif
