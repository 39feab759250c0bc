/* Reliable connected queue pairs, on InfiniBand and RoCE: one for each lane.
 *
 * The two ends exchange their numbers over a TCP lane, in a worker of the iface's own. That lane
 * stays open, so each end hears at once when the other closes or dies. */
#ifndef UCT_IB_RC_RC_H_
#define UCT_IB_RC_RC_H_

#include <uct/ib/iface.h>

BEGIN_C_DECLS

#define UCT_RC_VERSION       1
#define UCT_RC_WINDOW        128
#define UCT_RC_LANE_RECEIVES 32 /* without a shared queue */

/* The TCP iface's address follows. */
typedef struct UCS_PACKED {
    uint8_t version;
    uint8_t network; /* the link layer and the kind of GID, which must be alike at both ends */
} uct_rc_address_t;

typedef struct {
    uct_ib_domain_t super;
    union ibv_gid gid;
    uint8_t gid_index;
    uint8_t network;
    uint16_t pkey_index;
    ucs_config_t *setup_config;
    uct_domain_list_t setup_domains; /* the first is used */
} uct_rc_domain_t;

typedef struct {
    uct_ib_iface_t super;
    int reserve; /* with less room than this every request is signalled, so room comes back */
    uint32_t max_inline;
    struct ibv_send_wr inject_wr;
    struct ibv_send_wr *inject_refused;
    struct ibv_sge inject_sge[2];
    uint64_t inject_header;
    uct_ib_buffer_t *sink; /* takes the byte that is read after a put */
    uct_worker_t setup_worker;
    uct_iface_t *setup;
    bool is_setup_armed; /* it has no work until its descriptor is readable */
} uct_rc_iface_t;

typedef struct {
    uct_ib_lane_t super;
    struct ibv_qp *qp;
    unsigned unsignalled; /* requests since the last signalled one */
    uct_ib_receives_t *receives;
    uct_lane_t *setup;
    uint8_t said; /* steps of the handshake */
    uint8_t heard;
    bool has_last_receive;
    ucs_time_t stop_time;
    union ibv_gid peer_gid;
    uct_ib_receives_t own_receives;
} uct_rc_lane_t;

/* What one end tells the other. */
typedef struct UCS_PACKED {
    uint64_t domain_id;
    uint8_t gid[16];
    uint32_t qp_number;
    uint16_t lid;
    uint16_t lane_number;
    uint8_t mtu;
    uint8_t max_reads; /* that it serves at once */
    uint8_t has_atomics;
} uct_rc_hello_t;

extern const uct_transport_t uct_rc_transport;

UCS_INLINE uct_rc_domain_t *uct_rc_iface_domain(const uct_rc_iface_t *iface)
{
    return (uct_rc_domain_t *)iface->super.super.domain;
}

UCS_INLINE uct_rc_iface_t *uct_rc_lane_iface(const uct_rc_lane_t *lane)
{
    return (uct_rc_iface_t *)lane->super.super.iface;
}

/* device.c. The queue-pair calls return an errno. */
ucs_status_t uct_rc_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                 uct_domain_list_t *list);
void uct_rc_domain_close(uct_domain_t *domain);
/* How good a choice this address is; 0 for none. */
unsigned uct_rc_gid_rank(const struct ibv_gid_entry *entry);
int uct_rc_qp_create(uct_rc_lane_t *lane);
uct_rc_hello_t uct_rc_qp_describe(const uct_rc_lane_t *lane);
int uct_rc_qp_connect(uct_rc_lane_t *lane, const uct_rc_hello_t *peer);

/* connect.c */
ucs_status_t uct_rc_setup_open(uct_rc_iface_t *iface);
void uct_rc_iface_shut(uct_ib_iface_t *iface);
unsigned uct_rc_setup_progress(uct_ib_iface_t *iface);
ucs_status_t uct_rc_setup_arm(uct_rc_iface_t *iface);
unsigned uct_rc_reachable(const uct_iface_t *iface, const uct_peer_t *peer, const char **why);
unsigned uct_rc_distance(const uct_iface_t *iface, const uct_peer_t *peer);
ucs_status_t uct_rc_lane_open(uct_iface_t *iface, const uct_peer_t *peer, uint64_t channel,
                              uint8_t path, uct_lane_t **lane_p);
void uct_rc_lane_attend(uct_ib_lane_t *lane);
void uct_rc_lane_probe(uct_ib_lane_t *lane);
void uct_rc_lane_stop(uct_ib_lane_t *lane);
bool uct_rc_lane_release(uct_ib_lane_t *lane, bool is_forced);

/* rc.c */
void uct_rc_lane_post(uct_ib_lane_t *lane);
/* Posts an empty write. False without memory. */
bool uct_rc_lane_post_probe(uct_ib_lane_t *lane);

END_C_DECLS

#endif
