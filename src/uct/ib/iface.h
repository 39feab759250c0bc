/* The ifaces and lanes of the verbs transports. This part turns calls into operations, keeps them
 * until they complete, and leads a lane to its end; a transport connects lanes and posts.
 *
 * A message's 32-bit immediate is {the receiver's lane number: 26, a transport's flag: 1, id: 5}.
 */
#ifndef UCT_IB_IFACE_H_
#define UCT_IB_IFACE_H_

#include <ucs/datastruct/mpool.h>
#include <uct/ib/receives.h>

BEGIN_C_DECLS

#define UCT_IB_BUFFER_SIZE    8960 /* holds the largest EFA packet */
#define UCT_IB_MAX_INLINE     128
#define UCT_IB_BATCH          16 /* work requests for one doorbell, completions for one poll */
#define UCT_IB_MAX_LANES      (1U << 24)
#define UCT_IB_IMMEDIATE_FLAG 32U
#define UCT_IB_NUMBER_SHIFT   6
#define UCT_IB_SIGHTINGS      64
#define UCT_IB_QUICK_TICK     UCS_MSEC

/* The low bits of a wr_id, beside UCT_IB_WR_RECEIVE. With none, it is an operation. */
enum {
    UCT_IB_WR_SILENT = 2, /* a request without an operation; the transport has a number above */
    UCT_IB_WR_SHIFT  = 3
};

typedef struct uct_ib_iface uct_ib_iface_t;
typedef struct uct_ib_lane uct_ib_lane_t;

/* A registered buffer for outgoing or fetched bytes. */
typedef struct uct_ib_buffer {
    struct uct_ib_buffer *next;
    char *data;
    uint32_t lkey;
} uct_ib_buffer_t;

/* A buffer of the user's that was lately sent or fetched. */
typedef struct {
    const void *address;
    uint8_t count; /* goes round, so a registration that was lost is made again */
} uct_ib_sighting_t;

typedef enum {
    UCT_IB_OP_INLINE, /* a message in `bytes` */
    UCT_IB_OP_SEND,
    UCT_IB_OP_GET,
    UCT_IB_OP_PUT,
    UCT_IB_OP_INJECTED_PUT, /* from a buffer, or else from `bytes` */
    UCT_IB_OP_ADD,
    UCT_IB_OP_COMPARE_SWAP,
    UCT_IB_OP_PROBE, /* RC: an empty write */
    UCT_IB_OP_FLUSH  /* never posted: done when all before it is */
} uct_ib_op_kind_t;

typedef struct {
    ucs_list_t link;       /* in the lane's `ops` */
    ucs_list_t queue_link; /* in its `queued`, and then the transport's */
    uct_ib_lane_t *lane;
    uct_completion_t *comp;
    uct_ib_buffer_t *buffer;
    uct_ib_region_t *region;
    uint8_t kind;
    bool is_done;
    uint16_t places; /* in the lane's window, with those of unsignalled requests before it */
    uint32_t immediate;
    /* The datagram layer's. */
    uint32_t sequence;
    uint8_t queue_places;  /* while the device has it; else 0 */
    int8_t outcome;        /* a status */
    struct ibv_sge sge[2]; /* the second only for a send with a region */
    uct_mem_t remote;
    void *result; /* where a get or an atomic operation with a buffer copies it to */
    union {
        char bytes[UCT_IB_MAX_INLINE];
        uint64_t operands[2];
    };
} uct_ib_op_t;

/* Transports extend this and the iface, as their first member. */
struct uct_ib_lane {
    uct_lane_t super;
    int room;           /* places left in the window; not positive unless connected and whole */
    int credits;        /* messages that the peer has room for */
    uint32_t immediate; /* of its messages */
    uint32_t source_qp; /* what a completion of the peer's message shows */
    uint32_t number;
    uint16_t num_queued;
    ucs_status_t failure;
    ucs_status_t loss; /* why an operation did not succeed, if one did not */
    bool is_connected;
    bool is_blocked;    /* `writable` is owed */
    bool wants_credits; /* it is owed once there are some */
    bool is_deaf;       /* no more upcalls but `closed` */
    bool is_closing;
    bool is_closed; /* the caller has forgotten it */
    bool has_warned;
    bool has_lent;     /* regions that its end must deregister */
    ucs_list_t ops;    /* oldest first */
    ucs_list_t queued; /* not yet with the transport */
    ucs_list_t link;
    ucs_list_t needy_link; /* in the iface's `needy` or `sleeping` */
    ucs_time_t probe_time;
};

typedef struct {
    int window;
    bool hears_no_death; /* of a peer to which nothing is sent */
    /* Posts what it can of the lane's queue, and arranges attention for the rest. */
    void (*post)(uct_ib_lane_t *lane);
    /* The lane needs attention: the transport's part, which comes first. */
    void (*attend)(uct_ib_lane_t *lane);
    /* Returns for how long the peer has owed an answer, as far as these calls have seen. If told
     * to, it asks for one. It may fail the lane. */
    ucs_time_t (*check)(uct_ib_lane_t *lane, ucs_time_t now, bool should_probe);
    const uct_ib_locator_t *(*peer)(const uct_ib_lane_t *lane);
    /* Ends the peer's access. */
    void (*stop)(uct_ib_lane_t *lane);
    /* Once every operation is complete. Frees the transport's part; or arranges attention and
     * returns false. */
    bool (*release)(uct_ib_lane_t *lane);
    /* Destroys every queue pair. No completion follows, and each release then succeeds. */
    void (*abandon)(uct_ib_iface_t *iface);
    /* Frees the transport's part of an abandoned iface without lanes. */
    void (*shut)(uct_ib_iface_t *iface);
    /* Handles a batch of completions, and returns the number of events. */
    unsigned (*poll)(uct_ib_iface_t *iface);
    /* Whether a poll would find something. It makes no upcall. */
    bool (*peek)(uct_ib_iface_t *iface);
    /* Returns the number of events, and lowers *next to when it wants to run again. */
    unsigned (*tick)(uct_ib_iface_t *iface, ucs_time_t now, ucs_time_t *next);
} uct_ib_lane_ops_t;

struct uct_ib_iface {
    uct_iface_t super;
    struct ibv_cq *cq;
    int room;            /* work requests that the device can still take */
    bool has_backlog;    /* progress must do more than poll */
    uint8_t headroom;    /* the transport's bytes before a message */
    uint8_t credit_cost; /* of a message: 1 or 0 */
    bool is_closing;
    uint32_t max_inline; /* headroom included */
    uint32_t max_inline_put;
    uint32_t number_mask;
    uct_ib_lane_t **by_number;
    ucs_list_t needy;
    ucs_mpool_t op_pool;
    uct_ib_buffer_t *buffers;
    uct_ib_receives_t receives;
    uct_ib_port_t *port;
    uct_ib_locator_t locator; /* as its address has it */
    uct_ib_lane_ops_t ops;
    struct uct_ib_chunk *chunks;
    struct ibv_comp_channel *channel; /* NULL where a sleep has to poll */
    ucs_mpool_t loans;
    ucs_list_t shared_loans;
    ucs_list_t lanes;
    ucs_list_t sleeping;
    ucs_time_t wake_time; /* of the first sleeping lane */
    ucs_time_t check_time;
    ucs_time_t patient_until; /* a lane with patience was seen lately */
    ucs_time_t trim_time;
    unsigned num_lanes;
    unsigned num_numbered;
    unsigned num_connecting;
    unsigned changes; /* of the port, as last seen */
    uint32_t last_number;
    bool has_failed; /* a queue of its own is broken */
    bool is_abandoned;
    ucs_rcache_region_t *recent[3]; /* for reading, for writing and for loans */
    const char *copied_end;         /* of the last piece of the user's that had no region */
    struct ibv_wc completions[UCT_IB_BATCH];
    uct_ib_sighting_t sightings[UCT_IB_SIGHTINGS];
};

UCS_INLINE uct_ib_iface_t *uct_ib_lane_iface(const uct_ib_lane_t *lane)
{
    return (uct_ib_iface_t *)lane->super.iface;
}

UCS_INLINE uct_ib_lane_t *uct_ib_iface_find(const uct_ib_iface_t *iface, uint32_t number)
{
    uct_ib_lane_t *lane = iface->by_number[number & iface->number_mask];

    return ucs_likely(lane != NULL && lane->number == number) ? lane : NULL;
}

/* iface.c. After a failed start, too, the iface must be closed. */
ucs_status_t uct_ib_iface_start(uct_ib_iface_t *iface, uct_domain_t *domain, uct_worker_t *worker,
                                uint8_t index, const uct_ib_lane_ops_t *ops, int completions);
void uct_ib_iface_close(uct_iface_t *iface);
unsigned uct_ib_iface_progress_all(uct_poller_t *poller);
/* Handles the completions that are there now. */
void uct_ib_iface_drain(uct_ib_iface_t *iface);
unsigned uct_ib_iface_tick(uct_poller_t *poller, ucs_time_t now);
ucs_status_t uct_ib_iface_arm(uct_poller_t *poller, ucs_time_t *deadline);
bool uct_ib_iface_add_buffers(uct_ib_iface_t *iface);
/* From any thread: a queue is broken, and every lane will fail. */
void uct_ib_iface_fail(uct_ib_iface_t *iface, const char *what, int error);

/* lane.c. The first two touch only the table of numbers, so a transport may call them under a lock
 * of its own. The third hands the lane to the worker. */
uct_ib_lane_t *uct_ib_lane_alloc(uct_ib_iface_t *iface, const uct_lane_key_t *key, size_t size);
void uct_ib_lane_drop_number(uct_ib_lane_t *lane);
void uct_ib_lane_adopt(uct_ib_lane_t *lane);
void uct_ib_lane_connected(uct_ib_lane_t *lane);
void uct_ib_lane_set_credits(uct_ib_lane_t *lane, int credits);
/* The first failure counts. `format` may be NULL. */
void uct_ib_lane_fail(uct_ib_lane_t *lane, ucs_status_t status, const char *format, ...)
    UCS_PRINTF(3, 4);
/* Its peer has not answered for too long. */
void uct_ib_lane_time_out(uct_ib_lane_t *lane, ucs_time_t silence);
/* Its RC queue pair has had an error. */
void uct_ib_lane_fail_rc(uct_ib_lane_t *lane, enum ibv_wc_status error);
void uct_ib_lane_need_attention(uct_ib_lane_t *lane);
void uct_ib_lane_sleep(uct_ib_lane_t *lane, ucs_time_t until);
void uct_ib_lane_attend(uct_ib_lane_t *lane);
/* Probes the peer and judges its silence. */
void uct_ib_lane_check(uct_ib_lane_t *lane, ucs_time_t now);
void uct_ib_lane_close(uct_lane_t *lane);
/* With no completion: the device has let go of the lane's operations. */
void uct_ib_lane_free(uct_ib_lane_t *lane);
void uct_ib_op_complete(uct_ib_op_t *op, ucs_status_t status);
/* The lane has failed or is closing. */
void uct_ib_op_fail(uct_ib_op_t *op);

/* send.c */
ucs_status_t uct_ib_send(uct_lane_t *lane, const uct_message_t *message, uct_completion_t *comp);
ucs_status_t uct_ib_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
ucs_status_t uct_ib_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
bool uct_ib_put_inject(uct_lane_t *lane, const void *payload, size_t length, uct_mem_t remote);
ucs_status_t uct_ib_atomic(uct_lane_t *lane, const uct_atomic_t *atomic, uct_completion_t *comp);
ucs_status_t uct_ib_flush(uct_lane_t *lane, uct_completion_t *comp);
/* The owner of the region is NULL where closing the lane ends the peer's access anyway. Else it is
 * the lane, or the port for one that other lanes may share. */
ucs_status_t uct_ib_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                         const void *owner, uct_mem_t **mem_p);
void uct_ib_take_back(uct_lane_t *lane, uct_mem_t *mem);
/* Ends access to what was lent with an owner. */
void uct_ib_lane_call_in_loans(uct_ib_lane_t *lane);
/* False while a region that it has called in still serves another lane. */
bool uct_ib_lane_loans_are_in(uct_ib_lane_t *lane);
/* The work request of an operation on an RC queue pair. */
struct ibv_send_wr uct_ib_op_describe(uct_ib_op_t *op);
/* A write's completion leaves its bytes on their way to memory, and a read behind it does not.
 * This makes wr[1] that read, and the operation's own request. */
void uct_ib_op_follow_with_read(uct_ib_op_t *op, const uct_ib_rc_end_t *peer,
                                struct ibv_send_wr *wr, uint64_t write_id);

UCS_INLINE bool uct_ib_lane_has_room(const uct_ib_lane_t *lane)
{
    return lane->room > 0 && uct_ib_lane_iface(lane)->room > 0;
}

/* The pool is not empty. */
UCS_INLINE uct_ib_op_t *uct_ib_op_start(uct_ib_lane_t *lane, uct_ib_op_kind_t kind)
{
    uct_ib_op_t *op = (uct_ib_op_t *)ucs_mpool_take(&uct_ib_lane_iface(lane)->op_pool);

    op->lane    = lane;
    op->comp    = NULL;
    op->buffer  = NULL;
    op->region  = NULL;
    op->kind    = kind;
    op->is_done = false;
    op->places  = 1;
    lane->room--;
    ucs_list_add_tail(&lane->ops, &op->link);
    return op;
}

UCS_INLINE bool uct_ib_iface_has_op(uct_ib_iface_t *iface)
{
    return ucs_likely(!ucs_mpool_is_empty(&iface->op_pool)) || ucs_mpool_grow(&iface->op_pool);
}

UCS_INLINE void uct_ib_op_enqueue(uct_ib_op_t *op)
{
    ucs_list_add_tail(&op->lane->queued, &op->queue_link);
    op->lane->num_queued++;
}

UCS_INLINE uct_ib_op_t *uct_ib_lane_dequeue(uct_ib_lane_t *lane)
{
    uct_ib_op_t *op = ucs_list_first(&lane->queued, uct_ib_op_t, queue_link);

    ucs_list_del(&op->queue_link);
    lane->num_queued--;
    return op;
}

/* With no call, for the usual case: the lane's oldest operation, a message that nobody waits for,
 * and no flush behind it. False means that uct_ib_op_complete is needed. */
UCS_INLINE bool uct_ib_op_try_retire(uct_ib_iface_t *iface, uct_ib_op_t *op)
{
    uct_ib_lane_t *lane = op->lane;
    ucs_list_t *next    = op->link.next;

    if (op->kind != UCT_IB_OP_INLINE || op->comp != NULL || lane->ops.next != &op->link ||
        lane->room <= 0 || lane->is_blocked ||
        (next != &lane->ops && ucs_container_of(next, uct_ib_op_t, link)->is_done)) {
        return false;
    }
    lane->room += op->places;
    ucs_list_del(&op->link);
    ucs_mpool_put(&iface->op_pool, op);
    return true;
}

END_C_DECLS

#endif
