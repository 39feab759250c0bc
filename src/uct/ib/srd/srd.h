/* EFA's scalable reliable datagrams. One queue pair serves every peer, and delivers packets in any
 * order; lanes put them back in sequence, and are opened and closed by control packets. */
#ifndef UCT_IB_SRD_SRD_H_
#define UCT_IB_SRD_SRD_H_

#include <ucs/datastruct/hash.h>
#include <uct/ib/iface.h>

#include <infiniband/efadv.h>
#include <pthread.h>

#define UCT_SRD_VERSION 1

/* Of completions. */
enum {
    UCT_SRD_ERROR_BAD_KEY   = 7,
    UCT_SRD_ERROR_ABORT     = 8,
    UCT_SRD_ERROR_NO_QP     = 9,
    UCT_SRD_ERROR_RNR       = 10,
    UCT_SRD_ERROR_SILENT    = 13,
    UCT_SRD_ERROR_NO_AH     = 14,
    UCT_SRD_ERROR_NO_ANSWER = 15
};

/* A lane sends one control packet at a time, the lowest first, so they arrive in order. */
typedef enum {
    UCT_SRD_OPEN,
    UCT_SRD_ACCEPT, /* also says that the sender's address handle exists, which RDMA needs */
    UCT_SRD_RETRY,  /* an OPEN was passed over for the sender's own */
    UCT_SRD_PING,
    UCT_SRD_CLOSE
} uct_srd_control_kind_t;

typedef struct UCS_PACKED {
    uint8_t version;
    uint8_t caps; /* UCT_LANE_CAP_* */
    uint16_t qp_number;
    uint16_t max_message;
    uint16_t part;
    uint8_t gid[16];
} uct_srd_address_t;

/* Sent to lane number 0. It describes its sender. */
typedef struct UCS_PACKED {
    uct_srd_address_t address;
    uint64_t worker_id;
    uint64_t secret;
    uint64_t your_secret;
    uint64_t domain_id;
    uint64_t channel;
    uint32_t sequence; /* of the next message */
    uint16_t number;
    uint16_t your_number; /* 0 if unknown */
    uint8_t iface_index;
    uint8_t path;
    uint8_t kind;
} uct_srd_control_t;

/* The device has one address handle for each remote host. */
typedef struct {
    ucs_list_t link;
    uint8_t gid[16];
    struct ibv_ah *ah;
    unsigned references;
} uct_srd_host_t;

typedef struct {
    uct_ib_domain_t super;
    struct efadv_device_attr efa;
    __typeof__(efadv_create_qp_ex) *create_qp;
    uct_srd_address_t address; /* without the queue pair */
    pthread_mutex_t hosts_lock;
    ucs_list_t hosts;
} uct_srd_domain_t;

typedef struct {
    uct_ib_iface_t super;
    struct ibv_qp_ex *qp;
    uint32_t max_inline;
    unsigned num_early; /* receive slots that lanes hold */
    ucs_hash_t by_key;
} uct_srd_iface_t;

typedef struct {
    uct_ib_lane_t super;
    struct ibv_ah *ah;
    uint32_t qkey;
    uint32_t expected; /* the sequence bits of the next message */
    ucs_list_t early;  /* slots, in sequence */
    ucs_time_t pause;  /* after the peer had no buffer; 0 after a success */
    ucs_time_t resume_time;
    ucs_time_t end_time; /* after the peer has closed */
    uct_srd_host_t *host;
    uint64_t peer_secret;
    uint16_t peer_number; /* 0 until the two ends are joined */
    uint8_t controls_due; /* a bit for each kind */
    uint8_t shared_caps;
    bool has_said_close; /* or has no need to */
    ucs_hash_node_t node;
    uct_ib_op_t control; /* in use while it has a buffer */
} uct_srd_lane_t;

extern const uct_transport_t uct_srd_transport;

UCS_INLINE uct_srd_domain_t *uct_srd_iface_domain(const uct_srd_iface_t *iface)
{
    return (uct_srd_domain_t *)iface->super.super.domain;
}

UCS_INLINE uct_srd_iface_t *uct_srd_lane_iface(const uct_srd_lane_t *lane)
{
    return (uct_srd_iface_t *)lane->super.super.iface;
}

/* The device itself then refuses packets for an earlier owner of the queue pair's number. */
UCS_INLINE uint32_t uct_srd_qkey(uint64_t secret)
{
    return (uint32_t)(secret * UCS_HASH_MULTIPLIER >> 33);
}

/* device.c */
ucs_status_t uct_srd_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                  uct_domain_list_t *list);
ucs_status_t uct_srd_iface_create_qp(uct_srd_iface_t *iface, unsigned sends, unsigned receives);
uct_srd_host_t *uct_srd_host_get(uct_srd_domain_t *domain, const uint8_t *gid);
void uct_srd_host_put(uct_srd_domain_t *domain, uct_srd_host_t *host);
unsigned uct_srd_reachable(const uct_iface_t *iface, const uct_peer_t *peer, const char **why);

/* connect.c */
ucs_status_t uct_srd_lane_open(uct_iface_t *iface, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p);
void uct_srd_handle_control(uct_srd_iface_t *iface, const void *data, size_t length);
void uct_srd_control_done(uct_srd_lane_t *lane);
void uct_srd_lane_attend(uct_ib_lane_t *lane);
void uct_srd_lane_probe(uct_ib_lane_t *lane);
void uct_srd_lane_stop(uct_ib_lane_t *lane);
bool uct_srd_lane_release(uct_ib_lane_t *lane, bool is_forced);

/* srd.c */
void uct_srd_lane_post(uct_ib_lane_t *lane);
void uct_srd_lane_drop_early(uct_srd_lane_t *lane);

#endif
