/* EFA's scalable reliable datagrams. One queue pair serves every peer, and delivers packets in any
 * order; lanes put them back in sequence, and are opened and closed by control packets. */
#ifndef UCT_IB_SRD_SRD_H_
#define UCT_IB_SRD_SRD_H_

#include <ucs/datastruct/hash.h>
#include <uct/ib/iface.h>

#include <infiniband/efadv.h>
#include <pthread.h>

#define UCT_SRD_VERSION   1
#define UCT_SRD_MIN_PAUSE (20 * UCS_USEC)
#define UCT_SRD_WR_RESENT UCT_IB_WR_SILENT /* in an operation's wr_id: none is silent here */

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

/* The thread that sends packets again for absent workers. It starts with the first lane. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t stop;
    pthread_t thread;
    bool is_running;
    bool is_stopping;
    ucs_list_t ifaces;
} uct_srd_stand_in_t;

/* Second tries have their own part of the send queue, so they share no count with first ones. */
typedef struct {
    ucs_list_t link;
    ucs_list_t lanes; /* those that are waiting */
    bool is_started;
    int depth; /* of the whole send queue */
    int room;
    /* What the thread has polled: the places of first tries, and completions for the worker. */
    int freed;
    unsigned num_found;
    unsigned max_found;
    struct ibv_wc *found;
} uct_srd_resend_t;

typedef struct {
    bool is_waiting; /* `refused` has entries; the worker may look without the lock */
    ucs_list_t link;
    ucs_list_t refused;
    ucs_time_t pause; /* 0 after a success */
    ucs_time_t resume_time;
} uct_srd_backoff_t;

typedef struct {
    uct_ib_domain_t super;
    struct efadv_device_attr efa;
    __typeof__(efadv_create_qp_ex) *create_qp;
    uct_srd_address_t address; /* without the queue pair */
    pthread_mutex_t hosts_lock;
    ucs_list_t hosts;
    uct_srd_stand_in_t stand_in;
} uct_srd_domain_t;

typedef struct {
    uct_ib_iface_t super;
    struct ibv_qp_ex *qp;
    uint32_t max_inline;
    unsigned num_early; /* receive slots that lanes hold */
    ucs_hash_t by_key;
    uct_srd_resend_t resend;
} uct_srd_iface_t;

typedef struct {
    uct_ib_lane_t super;
    struct ibv_ah *ah;
    uint32_t qkey;
    uint32_t expected; /* the sequence bits of the next message */
    ucs_list_t early;  /* slots, in sequence */
    uct_srd_backoff_t backoff;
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

UCS_INLINE void uct_srd_op_describe(struct ibv_qp_ex *qp, const uct_srd_lane_t *lane,
                                    uct_ib_op_t *op, uint8_t kind, unsigned mark)
{
    qp->wr_id    = (uintptr_t)op | mark;
    qp->wr_flags = IBV_SEND_SIGNALED;
    if (kind == UCT_IB_OP_GET) {
        ibv_wr_rdma_read(qp, (uint32_t)op->remote.key, op->remote.address);
    } else if (kind == UCT_IB_OP_PUT) {
        ibv_wr_rdma_write(qp, (uint32_t)op->remote.key, op->remote.address);
    } else {
        ibv_wr_send_imm(qp, op->immediate);
    }
    if (kind == UCT_IB_OP_INLINE) {
        ibv_wr_set_inline_data(qp, op->bytes, op->sge[0].length);
    } else if (kind == UCT_IB_OP_SEND && op->region != NULL) {
        bool has_header = op->sge[0].length > 0;
        ibv_wr_set_sge_list(qp, 1 + has_header, &op->sge[!has_header]);
    } else {
        ibv_wr_set_sge_list(qp, 1, op->sge);
    }
    ibv_wr_set_ud_addr(qp, lane->ah, lane->super.source_qp, lane->qkey);
}

UCS_INLINE uct_ib_op_t *uct_srd_completed_op(const struct ibv_wc *wc)
{
    return (uct_ib_op_t *)(wc->wr_id & ~(uint64_t)UCT_SRD_WR_RESENT);
}

/* device.c */
ucs_status_t uct_srd_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                  uct_domain_list_t *list);
void uct_srd_domain_close(uct_domain_t *domain);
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

/* resend.c */
void uct_srd_stand_in_init(uct_srd_stand_in_t *stand_in);
void uct_srd_stand_in_stop(uct_srd_stand_in_t *stand_in);
void uct_srd_resend_init(uct_srd_iface_t *iface, int depth, int room);
void uct_srd_resend_start(uct_srd_iface_t *iface);
void uct_srd_resend_stop(uct_srd_iface_t *iface);
/* For a failed or second try. True if it is to be sent again, and its lane needs attention. */
bool uct_srd_resend_take(uct_srd_iface_t *iface, const struct ibv_wc *wc);
/* Sends what is due, or cancels it if the lane is ending. */
void uct_srd_resend_attend(uct_srd_lane_t *lane);
/* Returns the number of completions in *found_p, which the caller frees. */
unsigned uct_srd_resend_collect(uct_srd_iface_t *iface, struct ibv_wc **found_p);

/* srd.c */
void uct_srd_lane_fail_post(uct_srd_lane_t *lane, int error);
void uct_srd_lane_post(uct_ib_lane_t *lane);
void uct_srd_lane_drop_early(uct_srd_lane_t *lane);

#endif
