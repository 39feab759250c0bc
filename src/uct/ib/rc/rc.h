/* Reliable connected queue pairs, on InfiniBand and RoCE: one for each lane.
 *
 * The two ends exchange their numbers over a TCP lane, in a worker of the iface's own. That lane
 * stays open, so each end hears at once when the other closes or dies.
 *
 * A message needs a credit, which stands for a buffer that the peer has posted. So a peer that
 * computes never stops a queue pair, and what has been sent arrives with no help from it. */
#ifndef UCT_IB_RC_RC_H_
#define UCT_IB_RC_RC_H_

#include <uct/ib/iface.h>

BEGIN_C_DECLS

#define UCT_RC_VERSION     2
#define UCT_RC_WINDOW      128
#define UCT_RC_MIN_CREDITS 8
#define UCT_RC_CREDIT_UNIT 4    /* an empty message with the immediate's flag has these as its id */
#define UCT_RC_CREDIT_ROOM 2    /* buffers for such messages: each brings half of the credits */
#define UCT_RC_IDLE_POLLS  2048 /* between two looks at the set-up worker */

/* The TCP iface's address follows. */
typedef struct UCS_PACKED {
    uint8_t version;
    uct_ib_locator_t port;
} uct_rc_address_t;

typedef struct {
    uct_ib_domain_t super;
    ucs_config_t *setup_config;
    uct_domain_list_t setup_domains; /* the first is used */
    bool is_needed;                  /* for the adapter's atomics, however large the job */
} uct_rc_domain_t;

/* A peer's port that did not answer, though its process did. */
typedef struct {
    uint64_t port;
    ucs_time_t until;
} uct_rc_dead_end_t;

typedef struct {
    uct_ib_iface_t super;
    int reserve; /* with less room than this every request is signalled, so room comes back */
    unsigned idle_polls;
    bool has_peeked; /* `completions` holds one that is still to be handled */
    struct ibv_send_wr inject_wr;
    struct ibv_send_wr *inject_refused;
    struct ibv_sge inject_sge[2];
    uint64_t inject_header;
    unsigned promised; /* buffers of the shared queue */
    unsigned max_receives;
    uct_rc_dead_end_t *dead_ends;
    ucs_list_t unproven;
    uct_worker_t setup_worker;
    uct_iface_t *setup;
    bool is_setup_armed; /* it has no work until its descriptor is readable */
} uct_rc_iface_t;

typedef struct {
    uct_ib_lane_t super;
    struct ibv_qp *qp;
    unsigned unsignalled;  /* requests since the last signalled one */
    unsigned until_credit; /* messages that are still to come before the peer gets more credits */
    unsigned allowance;    /* the peer's credits, when it has them all */
    uct_ib_receives_t *receives;
    uct_lane_t *setup;
    uint8_t said; /* steps of the handshake */
    uint8_t heard;
    bool is_unsettled; /* no read has followed its last write */
    bool has_last_receive;
    ucs_time_t asked_time; /* since when nothing has completed; 0 if nothing is awaited */
    ucs_time_t stop_time;
    uct_ib_rc_end_t own_end;
    uct_ib_rc_end_t peer_end;
    uct_ib_locator_t peer;
    uct_ib_receives_t own_receives;
    ucs_list_t unproven_link; /* the peer has opened it, and the caller has not heard of it yet */
} uct_rc_lane_t;

extern const uct_transport_t uct_rc_transport;

UCS_INLINE uct_rc_iface_t *uct_rc_lane_iface(const uct_rc_lane_t *lane)
{
    return (uct_rc_iface_t *)lane->super.super.iface;
}

/* device.c */
ucs_status_t uct_rc_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                 uct_domain_list_t *list);
void uct_rc_domain_close(uct_domain_t *domain);
/* Returns the completions that the iface needs, with its receives. */
int uct_rc_iface_plan(uct_rc_iface_t *iface, const uct_ib_port_t *port, size_t peers);
ucs_status_t uct_rc_iface_create_srq(uct_rc_iface_t *iface);
/* Makes the queue pair, and the buffers for the peer's first credits. Returns an errno. */
int uct_rc_lane_equip(uct_rc_lane_t *lane);
void uct_rc_lane_unequip(uct_rc_lane_t *lane);
/* Half of the peer's credits are used up. Posts their buffers, and returns what it gets now. */
unsigned uct_rc_lane_renew(uct_rc_lane_t *lane);

/* connect.c */
ucs_status_t uct_rc_setup_open(uct_rc_iface_t *iface);
unsigned uct_rc_setup_progress(uct_rc_iface_t *iface);
ucs_status_t uct_rc_setup_arm(uct_rc_iface_t *iface);
void uct_rc_iface_abandon(uct_ib_iface_t *iface);
void uct_rc_iface_shut(uct_ib_iface_t *iface);
unsigned uct_rc_reachable(const uct_iface_t *iface, const uct_peer_t *peer, const char **why);
unsigned uct_rc_distance(const uct_iface_t *iface, const uct_peer_t *peer);
ucs_status_t uct_rc_lane_open(uct_iface_t *iface, const uct_peer_t *peer, uint64_t channel,
                              uint8_t path, uct_lane_t **lane_p);
/* The path works, so the caller hears of a lane that the peer has opened. */
void uct_rc_lane_reveal(uct_rc_lane_t *lane);
void uct_rc_lane_attend(uct_ib_lane_t *lane);
ucs_time_t uct_rc_lane_check(uct_ib_lane_t *lane, ucs_time_t now, bool should_probe);
void uct_rc_lane_stop(uct_ib_lane_t *lane);
bool uct_rc_lane_release(uct_ib_lane_t *lane);

/* rc.c */
void uct_rc_lane_post(uct_ib_lane_t *lane);
/* Posts an empty write. False without memory. */
bool uct_rc_lane_post_probe(uct_ib_lane_t *lane);

END_C_DECLS

#endif
