/* The ifaces and lanes of both verbs transports. This part turns calls into operations, keeps them
 * until they complete, and leads a lane to its end; a transport connects lanes and posts.
 *
 * A message's 32-bit immediate is {sequence: 11, the receiver's lane number: 16, id: 5}. */
#ifndef UCT_IB_IFACE_H_
#define UCT_IB_IFACE_H_

#include <ucs/datastruct/mpool.h>
#include <uct/ib/memory.h>

BEGIN_C_DECLS

#define UCT_IB_BUFFER_SIZE    8960 /* holds the largest EFA packet */
#define UCT_IB_MAX_INLINE     128
#define UCT_IB_BATCH          16 /* work requests for one doorbell, completions for one poll */
#define UCT_IB_MIN_RECEIVES   16
#define UCT_IB_MAX_LANES      65536
#define UCT_IB_NUMBER_SHIFT   5
#define UCT_IB_SEQUENCE_SHIFT 21
#define UCT_IB_SEQUENCE_STEP  (1U << UCT_IB_SEQUENCE_SHIFT)
#define UCT_IB_IDLE_POLLS     2048 /* between two looks at what is outside the completion queue */
#define UCT_IB_SIGHTINGS      64

/* The low bits of a wr_id. Without either, it is an operation. */
enum {
    UCT_IB_WR_RECEIVE = 1, /* a slot */
    UCT_IB_WR_SILENT  = 2, /* an unsignalled request, with its lane's number above */
    UCT_IB_WR_SHIFT   = 2
};

typedef struct uct_ib_iface uct_ib_iface_t;
typedef struct uct_ib_lane uct_ib_lane_t;

/* A posted receive buffer. */
typedef struct {
    struct ibv_recv_wr wr;
    struct ibv_sge sge;
    /* While a message waits in it for an earlier one. */
    ucs_list_t link;
    uint32_t immediate;
    uint32_t length;
} uct_ib_slot_t;

typedef struct {
    struct ibv_recv_wr *spent; /* to be posted again */
    unsigned until_post;       /* slots that are still to be spent */
    unsigned batch;
    unsigned depth;
    struct ibv_srq *srq; /* or else */
    struct ibv_qp *qp;
    uct_ib_slot_t *slots;
    uct_ib_pages_t pages;
} uct_ib_receives_t;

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
    UCT_IB_OP_ADD,
    UCT_IB_OP_COMPARE_SWAP,
    UCT_IB_OP_PROBE,   /* RC: an empty write */
    UCT_IB_OP_CONTROL, /* SRD: a packet outside the lane's sequence */
    UCT_IB_OP_FLUSH    /* never posted: done when all before it is */
} uct_ib_op_kind_t;

typedef struct {
    ucs_list_t link;       /* in the lane's `ops` */
    ucs_list_t queue_link; /* in its `queued` */
    uct_ib_lane_t *lane;
    uct_completion_t *comp;
    uct_ib_buffer_t *buffer;
    uct_ib_region_t *region;
    uint8_t kind;
    bool is_done;
    uint16_t places; /* in the lane's window, with those of unsignalled requests before it */
    uint32_t immediate;
    struct ibv_sge sge[2]; /* the second only for a send with a region */
    uct_mem_t remote;
    void *result; /* where a get or an atomic operation with a buffer copies it to */
    union {
        char bytes[UCT_IB_MAX_INLINE];
        uint64_t operands[2];
    };
    /* SRD. Another thread may link it here before the poster has taken it out of `queued`. */
    ucs_list_t refused_link;
} uct_ib_op_t;

/* Transports extend this and the iface, as their first member. */
struct uct_ib_lane {
    uct_lane_t super;
    int room;           /* places left in the window; not positive unless connected and whole */
    uint32_t immediate; /* of the next message */
    uint32_t max_inline;
    uint32_t source_qp; /* what a completion of the peer's message shows */
    uint16_t number;
    ucs_status_t failure;
    ucs_status_t loss; /* why an operation did not succeed, if one did not */
    bool is_connected;
    bool is_blocked; /* `writable` is owed */
    bool is_deaf;    /* no more upcalls but `closed` */
    bool is_closing;
    bool is_closed; /* the caller has forgotten it */
    unsigned num_queued;
    ucs_list_t ops;    /* oldest first */
    ucs_list_t queued; /* not yet with the device */
    ucs_list_t link;
    ucs_list_t needy_link; /* in the iface's `needy` or `sleeping` */
};

typedef struct {
    size_t lane_size;
    int window;
    /* Posts what it can of the lane's queue, and arranges attention for the rest. */
    void (*post)(uct_ib_lane_t *lane);
    /* The lane needs attention: the transport's part, which comes first. */
    void (*attend)(uct_ib_lane_t *lane);
    /* Makes the device find out whether the peer is there. */
    void (*probe)(uct_ib_lane_t *lane);
    /* Ends the peer's access. */
    void (*stop)(uct_ib_lane_t *lane);
    /* Once every operation is complete. Frees the transport's part; or, unless forced, arranges
     * attention and returns false. */
    bool (*release)(uct_ib_lane_t *lane, bool is_forced);
    /* Every lane is stopped: destroys the iface's queues, and releases and frees the lanes. */
    void (*shut)(uct_ib_iface_t *iface);
    /* Handles the first `count` of the iface's completions, at least 1, and returns `count`. */
    unsigned (*handle)(uct_ib_iface_t *iface, unsigned count);
    /* Optional: handles events from outside the completion queue, and returns their number. */
    unsigned (*poll_others)(uct_ib_iface_t *iface);
    /* After uct_ib_iface_announce: handles what another thread has polled, and counts it. */
    unsigned (*collect)(uct_ib_iface_t *iface);
} uct_ib_lane_ops_t;

struct uct_ib_iface {
    uct_iface_t super;
    struct ibv_cq *cq;
    int room; /* work requests that the device can still take */
    unsigned idle_polls;
    bool has_backlog;  /* either of the next two, or `needy` may have entries */
    bool has_peeked;   /* `completions` holds one that is still to be handled */
    bool is_announced; /* there is something to collect */
    ucs_list_t needy;
    uct_ib_lane_t **by_number;
    ucs_mpool_t op_pool;
    uct_ib_buffer_t *buffers;
    uct_ib_receives_t receives;
    uct_ib_lane_ops_t ops;
    struct uct_ib_chunk *chunks;
    struct ibv_comp_channel *channel; /* NULL where a sleep has to poll */
    ucs_mpool_t loans;
    ucs_list_t lanes;
    ucs_list_t sleeping;
    ucs_time_t wake_time; /* of the first sleeping lane */
    ucs_time_t probe_time;
    unsigned num_lanes;
    unsigned num_connecting;
    unsigned alarms; /* of the domain, as last seen */
    uint16_t last_number;
    bool is_closing;
    struct ibv_wc completions[UCT_IB_BATCH];
    uct_ib_sighting_t sightings[UCT_IB_SIGHTINGS];
};

UCS_INLINE uct_ib_domain_t *uct_ib_iface_domain(const uct_ib_iface_t *iface)
{
    return (uct_ib_domain_t *)iface->super.domain;
}

UCS_INLINE uct_ib_iface_t *uct_ib_lane_iface(const uct_ib_lane_t *lane)
{
    return (uct_ib_iface_t *)lane->super.iface;
}

UCS_INLINE uct_ib_lane_t *uct_ib_iface_addressee(const uct_ib_iface_t *iface, uint32_t immediate)
{
    return iface->by_number[(uint16_t)(immediate >> UCT_IB_NUMBER_SHIFT)];
}

/* iface.c. After a failed start, too, the iface must be closed. */
ucs_status_t uct_ib_iface_start(uct_ib_iface_t *iface, uct_domain_t *domain, uct_worker_t *worker,
                                uint8_t index, const uct_ib_lane_ops_t *ops, int completions);
void uct_ib_iface_close(uct_iface_t *iface);
unsigned uct_ib_iface_progress_all(uct_ib_iface_t *iface);
unsigned uct_ib_iface_poll_others(uct_ib_iface_t *iface);
/* From any thread: the worker's next progress must call `collect`. */
void uct_ib_iface_announce(uct_ib_iface_t *iface);
/* Handles the completions that are there now. */
void uct_ib_iface_drain(uct_ib_iface_t *iface);
unsigned uct_ib_iface_tick(uct_poller_t *poller, ucs_time_t now);
ucs_status_t uct_ib_iface_arm(uct_poller_t *poller, ucs_time_t *deadline);
bool uct_ib_iface_add_buffers(uct_ib_iface_t *iface);

/* Up to `depth` buffers, as locked memory allows, all spent. False leaves the cause in errno. */
bool uct_ib_receives_alloc(uct_ib_receives_t *receives, uct_ib_domain_t *domain, unsigned depth);
void uct_ib_receives_post(uct_ib_receives_t *receives);
void uct_ib_receives_free(uct_ib_receives_t *receives);

/* lane.c */
uct_ib_lane_t *uct_ib_lane_create(uct_ib_iface_t *iface, const uct_lane_key_t *key);
void uct_ib_lane_connected(uct_ib_lane_t *lane);
/* The first failure counts. `format` may be NULL. */
void uct_ib_lane_fail(uct_ib_lane_t *lane, ucs_status_t status, const char *format, ...)
    UCS_PRINTF(3, 4);
void uct_ib_lane_need_attention(uct_ib_lane_t *lane);
void uct_ib_lane_sleep(uct_ib_lane_t *lane, ucs_time_t until);
void uct_ib_lane_attend(uct_ib_lane_t *lane);
void uct_ib_lane_cancel_queued(uct_ib_lane_t *lane);
void uct_ib_lane_close(uct_lane_t *lane);
/* With no completion: the device has let go of the lane's operations. */
void uct_ib_lane_free(uct_ib_lane_t *lane);
void uct_ib_op_release(uct_ib_op_t *op);
void uct_ib_op_complete(uct_ib_op_t *op, ucs_status_t status);
/* The lane has failed or is closing. */
void uct_ib_op_fail(uct_ib_op_t *op);

/* send.c */
ucs_status_t uct_ib_send(uct_lane_t *lane, const uct_message_t *message, uct_completion_t *comp);
ucs_status_t uct_ib_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
ucs_status_t uct_ib_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
ucs_status_t uct_ib_atomic(uct_lane_t *lane, const uct_atomic_t *atomic, uct_completion_t *comp);
ucs_status_t uct_ib_flush(uct_lane_t *lane, uct_completion_t *comp);
ucs_status_t uct_ib_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                         const void *owner, uct_mem_t **mem_p);
void uct_ib_take_back(uct_lane_t *lane, uct_mem_t *mem);

/* A transport's progress. A lone completion, which is what a waiting caller gets, needs no loop.
 * What a completion leaves to be attended to waits for the next call. */
UCS_INLINE unsigned uct_ib_iface_progress(uct_ib_iface_t *iface,
                                          void (*handle_one)(uct_ib_iface_t *,
                                                             const struct ibv_wc *))
{
    if (ucs_unlikely(__atomic_load_n(&iface->has_backlog, __ATOMIC_RELAXED))) {
        return uct_ib_iface_progress_all(iface);
    }
    int count = ibv_poll_cq(iface->cq, UCT_IB_BATCH, iface->completions);
    if (count == 1) {
        handle_one(iface, iface->completions);
        return 1;
    }
    if (count > 1) {
        return iface->ops.handle(iface, (unsigned)count);
    }
    return ucs_likely(--iface->idle_polls > 0) ? 0 : uct_ib_iface_poll_others(iface);
}

UCS_INLINE void uct_ib_iface_note_backlog(uct_ib_iface_t *iface)
{
    __atomic_store_n(&iface->has_backlog, true, __ATOMIC_RELAXED);
}

UCS_INLINE void uct_ib_receives_spend(uct_ib_receives_t *receives, uct_ib_slot_t *slot)
{
    slot->wr.next   = receives->spent;
    receives->spent = &slot->wr;
}

/* Follows each uct_ib_receives_spend. */
UCS_INLINE void uct_ib_receives_refill(uct_ib_receives_t *receives)
{
    if (ucs_unlikely(--receives->until_post == 0)) {
        uct_ib_receives_post(receives);
    }
}

UCS_INLINE void uct_ib_receives_recycle(uct_ib_receives_t *receives, uct_ib_slot_t *slot)
{
    uct_ib_receives_spend(receives, slot);
    uct_ib_receives_refill(receives);
}

UCS_INLINE void uct_ib_lane_deliver(const uct_ib_iface_t *iface, uct_ib_lane_t *lane,
                                    const uct_ib_slot_t *slot, uint32_t immediate, uint32_t length)
{
    if (ucs_likely(!lane->is_deaf)) {
        iface->super.worker->handlers[immediate % UCT_MESSAGE_IDS](
            &lane->super, (const void *)slot->sge.addr, length);
    }
}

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

UCS_INLINE bool uct_ib_iface_has_buffer(uct_ib_iface_t *iface)
{
    return ucs_likely(iface->buffers != NULL) || uct_ib_iface_add_buffers(iface);
}

/* There is a buffer. It becomes the operation's first piece. */
UCS_INLINE char *uct_ib_op_take_buffer(uct_ib_op_t *op, size_t length)
{
    uct_ib_iface_t *iface   = uct_ib_lane_iface(op->lane);
    uct_ib_buffer_t *buffer = iface->buffers;

    iface->buffers    = buffer->next;
    op->buffer        = buffer;
    op->sge[0].addr   = (uintptr_t)buffer->data;
    op->sge[0].length = (uint32_t)length;
    op->sge[0].lkey   = buffer->lkey;
    return buffer->data;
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
