/* One port of one device, as a context has it open: its protection domain, its registration cache
 * and its address. The context's RC and UD domains share it. */
#ifndef UCT_IB_PORT_H_
#define UCT_IB_PORT_H_

#include <ucs/net/fork.h>
#include <ucs/rcache/rcache.h>
#include <uct/api/uct.h>
#include <uct/ib/settings.h>
#include <uct/ib/verbs.h>

#include <net/if.h>
#include <pthread.h>

BEGIN_C_DECLS

#define UCT_IB_PEER_TEXT 56
#define UCT_IB_SINK      64 /* where in the beacon our own reads end */

/* What a peer must know of a port. */
typedef struct UCS_PACKED {
    uint8_t gid[16];
    uint16_t lid;
    uint16_t pkey;
    uint16_t gigabits;
    uint8_t network; /* the link layer and the kind of GID, which must be alike at both ends */
    uint8_t prefix_length; /* of the GID's subnet */
    uint8_t mtu;           /* enum ibv_mtu */
    uint8_t max_reads;     /* that it serves at once */
    uint8_t paths;
    uint8_t ordinal; /* among its host's ports */
    uint8_t is_far;  /* on another NUMA node than its process */
} uct_ib_locator_t;

/* Zeroed whole pages on the device's NUMA node, which the device may read and write locally. */
typedef struct {
    char *base;
    size_t length;
    struct ibv_mr *mr;
} uct_ib_pages_t;

typedef struct {
    char name[UCT_MAX_DEVICE_NAME]; /* "device:port" */
    uct_ib_config_t config;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr device_attr;
    struct ibv_port_attr port_attr; /* as at the start */
    uint8_t number;
    int numa_node; /* negative if unknown */
    double bandwidth;
    unsigned fork_generation;
    unsigned references;

    pthread_mutex_t lock; /* of the next three, which events change */
    uct_ib_locator_t locator;
    uint8_t gid_index;
    uint16_t pkey_index;
    uint8_t traffic_class;
    char interface[IF_NAMESIZE];

    /* Any thread may change these. */
    unsigned changes; /* of is_down and is_dead */
    bool is_down;
    bool is_dead;
    bool has_fresh_iova;
    unsigned max_inline; /* of RC queue pairs, as far as is known */
    uint64_t num_rc_qps;

    uint64_t max_rc_qps;
    ucs_rcache_t *rcache;
    uint64_t generation;    /* of device addresses */
    unsigned remote_access; /* the IBV_ACCESS_REMOTE_* rights that the device can grant */
    uct_ib_pages_t beacon;  /* peers read it behind their writes, and our own reads end in it */
} uct_ib_port_t;

/* A child process must not use its parent's device. It leaves what it has inherited as it is. */
UCS_INLINE bool uct_ib_port_is_inherited(const uct_ib_port_t *port)
{
    return port->fork_generation != ucs_fork_generation();
}

/* port.c */

/* Takes the device's asynchronous events, without blocking. The last receive of a queue pair sets
 * the bool that is its qp_context. */
void uct_ib_port_take_events(uct_ib_port_t *port);
/* Warns that `what` failed with errno, with the remedy, and returns UCS_ERR_NO_DEVICE. */
ucs_status_t uct_ib_leave_out(const uct_ib_port_t *port, const char *what);

/* A new RC queue pair in its first state. NULL leaves the cause in errno. */
struct ibv_qp *uct_ib_rc_create(uct_ib_port_t *port, struct ibv_qp_init_attr *attr);
void uct_ib_rc_destroy(uct_ib_port_t *port, struct ibv_qp *qp);
/* Whether the port's share of queue pairs is used up. */
bool uct_ib_rc_is_full(const uct_ib_port_t *port);

/* What one end of an RC connection tells the other, beside its port. */
typedef struct UCS_PACKED {
    uint64_t beacon;
    uint32_t beacon_key;
    uint32_t qp_number;
    uint32_t psn;
} uct_ib_rc_end_t;

/* With a new `psn` each time, a reused queue pair takes no old packet. */
uct_ib_rc_end_t uct_ib_rc_describe(const uct_ib_port_t *port, const struct ibv_qp *qp);
/* Returns an errno. */
int uct_ib_rc_connect(uct_ib_port_t *port, struct ibv_qp *qp, const uct_ib_rc_end_t *own,
                      const uct_ib_locator_t *peer, const uct_ib_rc_end_t *end, bool is_watched);
/* Flushes its work, and ends the peer's access. */
void uct_ib_rc_stop(struct ibv_qp *qp);

/* address.c */

/* Reads or renews the locator. Returns NULL, or why the port cannot be used; an empty text if the
 * settings leave it out on purpose. */
const char *uct_ib_port_locate(uct_ib_port_t *port);
uct_ib_locator_t uct_ib_port_locator(uct_ib_port_t *port);
/* How good a choice this address is; 0 for none. */
unsigned uct_ib_gid_rank(const uct_verbs_gid_t *entry);
/* NULL, or why packets cannot pass between two ports. */
const char *uct_ib_locator_mismatch(const uct_ib_port_t *port, const uct_ib_locator_t *own,
                                    const uct_ib_locator_t *peer);
/* The same at both ends. */
unsigned uct_ib_locator_distance(const uct_ib_locator_t *own, const uct_ib_locator_t *peer);
struct ibv_ah_attr uct_ib_port_route(uct_ib_port_t *port, const uct_ib_locator_t *peer);
/* NULL leaves the cause in errno. */
struct ibv_ah *uct_ib_port_create_ah(uct_ib_port_t *port, const uct_ib_locator_t *peer);
/* Whether to try a route again: RoCE looks its neighbour up on the way, which can time out. */
bool uct_ib_route_may_retry(const uct_ib_port_t *port, int error, unsigned *tries);
uint64_t uct_ib_locator_hash(const uct_ib_locator_t *locator);
/* Writes the peer's LID or GID in UCT_IB_PEER_TEXT bytes. */
const char *uct_ib_locator_text(const uct_ib_locator_t *peer, char *text);
/* The first line of a file in the device's sysfs folder, or an empty text. */
char *uct_ib_port_read(const uct_ib_port_t *port, char *text, size_t size, const char *format, ...)
    UCS_PRINTF(4, 5);

END_C_DECLS

#endif
