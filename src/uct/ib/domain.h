/* What the verbs transports share: a domain is one port of one device, with its own device context,
 * protection domain and registration cache. */
#ifndef UCT_IB_DOMAIN_H_
#define UCT_IB_DOMAIN_H_

#include <ucs/rcache/rcache.h>
#include <uct/api/uct.h>
#include <uct/ib/verbs.h>

BEGIN_C_DECLS

/* They apply to every verbs transport. RC's table lists them for the user. */
#define UCT_IB_OPTIONS(X) \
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
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr device_attr;
    struct ibv_port_attr port_attr;
    uint8_t port;
    int numa_node; /* negative if unknown */
    ucs_rcache_t *rcache;
    unsigned optional_access; /* added to every registration of user memory */

    /* Set by the transport's `init`. */
    unsigned remote_access; /* the IBV_ACCESS_REMOTE_* rights that the device can grant */
    bool fresh_iova;        /* give each owned region a device address that was never used */
} uct_ib_domain_t;

typedef struct {
    const uct_transport_t *transport;
    const char *name;   /* of its resources, such as "rc_verbs" */
    size_t domain_size; /* allocated zeroed */
    size_t min_locked;  /* bytes that one iface must be able to register */
    /* Whether the device is this transport's kind. Silent. */
    bool (*drives)(struct ibv_context *context, const struct ibv_device_attr *attr);
    /* The common part is ready. UCS_ERR_NO_DEVICE skips the port, after the callee has said why;
     * any other error fails the whole call. On failure the callee undoes its own part only. */
    ucs_status_t (*init)(uct_ib_domain_t *domain, const ucs_config_t *config);
} uct_ib_driver_t;

/* A transport's domains_open: appends each selected, active port, nearest to this thread first. A
 * device that cannot be used is skipped with one warning. */
ucs_status_t uct_ib_domains_open(const uct_ib_driver_t *driver, uct_selection_t *selection,
                                 const ucs_config_t *config, uct_domain_list_t *list);

/* A transport's domain_close, or the end of it. Frees the domain. */
void uct_ib_domain_close(uct_domain_t *domain);

/* Bytes per second, from the port's width and speed. */
double uct_ib_domain_bandwidth(const uct_ib_domain_t *domain);

/* Logs "<device>: <what> failed: <reason>" as an error, with the remedy, and maps `error`. */
ucs_status_t uct_ib_error(const uct_ib_domain_t *domain, const char *what, int error);

END_C_DECLS

#endif
