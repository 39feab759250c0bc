/* Reliable lanes over one queue pair that serves every peer: EFA's SRD, whose packets arrive in any
 * order, and UD, whose packets may also be lost or doubled.
 *
 * A worker may compute for any time after a send, and its peers must still get answers. So all that
 * happens on the wire is under the iface's lock and makes no upcall, and a thread stands in for an
 * absent worker. What the worker must hear of waits in three lists: lanes with news, finished
 * operations and arrived messages. The uct_ib_lane_t inside a lane is the worker's alone, but for
 * what never changes: its key, its number, and its peer's queue pair and domain. */
#ifndef UCT_IB_DGRAM_DGRAM_H_
#define UCT_IB_DGRAM_DGRAM_H_

#include <ucs/datastruct/hash.h>
#include <ucs/sys/lock.h>
#include <uct/ib/dgram/packets.h>
#include <uct/ib/iface.h>

BEGIN_C_DECLS

#define UCT_DGRAM_WINDOW        256
#define UCT_DGRAM_FIRST_WINDOW  16 /* of congestion */
#define UCT_DGRAM_SIGNAL_EVERY  64 /* inline messages on UD */
#define UCT_DGRAM_MAX_DOUBLINGS 5  /* of a timer's wait */
#define UCT_DGRAM_NOTES         128
#define UCT_DGRAM_GRH           40   /* before what UD receives */
#define UCT_DGRAM_RAIL_PLACES   2048 /* in the send queues of all rails */

/* Of a wr_id. */
enum {
    UCT_DGRAM_WR_NOTE = 4,
    UCT_DGRAM_WR_RAIL_WRITE =
        UCT_DGRAM_WR_NOTE | UCT_IB_WR_SILENT, /* of an operation, before its read */
    UCT_DGRAM_WR_TAGS = 7
};

/*   state   | the peer's number arrives | an error, a CLOSE or a GONE | the worker closes it
 *   --------+---------------------------+-----------------------------+---------------------
 *   OPENING | JOINED                    | FAILED                      | CLOSED
 *   JOINED  |                           | FAILED                      | CLOSED
 *   FAILED  |                           |                             | CLOSED
 *
 * A failed lane sends nothing, but still takes the messages that were on their way. */
typedef enum {
    UCT_DGRAM_OPENING,
    UCT_DGRAM_JOINED,
    UCT_DGRAM_FAILED,
    UCT_DGRAM_CLOSED
} uct_dgram_state_t;

/* Why a lane has failed. */
typedef enum {
    UCT_DGRAM_CAUSE_NONE, /* or the worker's own verdict */
    UCT_DGRAM_CAUSE_PEER_CLOSED,
    UCT_DGRAM_CAUSE_NO_MEMORY,
    UCT_DGRAM_CAUSE_POST, /* with an errno */
    UCT_DGRAM_CAUSE_EFA,  /* with the vendor's code */
    UCT_DGRAM_CAUSE_RAIL  /* with a completion's status */
} uct_dgram_cause_t;

/* A peer's port. An EFA has one address handle for each, whoever asks. */
typedef struct {
    ucs_hash_node_t node;
    uct_ib_locator_t port;
    struct ibv_ah *ah;
    unsigned references;
} uct_dgram_host_t;

typedef struct {
    uct_ib_domain_t super;
    uct_dgram_address_t address; /* without the queue pair */
    size_t max_rma;
    pthread_mutex_t hosts_lock;
    ucs_hash_t hosts;
    /* The thread that stands in for absent workers. */
    pthread_mutex_t lock;
    pthread_cond_t stop;
    pthread_t thread;
    bool is_running;
    bool is_stopping;
    ucs_list_t ifaces;
    ucs_list_t link; /* in the process's list */
} uct_dgram_domain_t;

typedef struct uct_dgram_rail uct_dgram_rail_t;

typedef struct {
    uct_ib_lane_t super;
    uct_dgram_host_t *host;
    uint32_t qkey;
    uint32_t peer_number;  /* 0 until the two ends are joined */
    uint32_t sequence;     /* of the next message to send */
    uint32_t acked;        /* UD: the peer has all before it */
    uint32_t expected;     /* of the next message to take */
    uint32_t told;         /* UD: `expected`, as the peer last heard it */
    uint32_t recovery;     /* UD: a loss before it is one that the window has paid for */
    uint16_t window;       /* UD: of congestion */
    uint16_t threshold;    /* from which it grows slowly */
    uint16_t num_posted;   /* signalled requests */
    uint16_t num_injected; /* SRD: posted puts that later messages must not overtake */
    uint16_t rail_round;
    uint16_t tries; /* of the timer, since the last success; SRD's OPEN has about one a second */
    uint8_t state;
    uint8_t due; /* control packets, a bit for each kind */
    uint8_t cause;
    uint8_t code;
    uint8_t caps;
    bool is_asking; /* it sends control packets until one is answered */
    bool is_paused; /* SRD: the peer had no buffer */
    bool is_held;   /* the peer wants no new messages */
    bool holds_peer;
    bool needs_repair; /* UD: the oldest message is to be sent again */
    bool has_repaired;
    bool is_peer_gone;
    bool has_said_close;
    bool is_reported;    /* the worker has adopted it */
    ucs_list_t outgoing; /* UD: the messages without an acknowledgement; SRD: those to be posted */
    ucs_list_t *next;    /* the first of them that is to be posted */
    ucs_list_t early;    /* slots, in sequence */
    ucs_list_t ready_link;
    ucs_list_t timed_link;
    ucs_list_t news_link;
    ucs_time_t deadline;   /* 0 until the timer has seen it */
    ucs_time_t asked_time; /* since when nothing was heard; 0 if nothing is awaited */
    uint64_t peer_secret;
    uct_dgram_rail_t *rail;
    ucs_hash_node_t node;
} uct_dgram_lane_t;

/* A control packet on its way out. */
typedef struct uct_dgram_note {
    struct uct_dgram_note *next;
    uct_dgram_lane_t *lane; /* or else, a reference: */
    uct_dgram_host_t *host;
    uct_dgram_control_t *control;
    uint8_t queue_places;
} uct_dgram_note_t;

typedef struct {
    uct_ib_iface_t super;
    bool is_locked;
    bool is_lossy; /* UD */
    bool has_news; /* any of the three lists may have entries, or a completion is needed */
    int queue_room;
    unsigned unsignalled;     /* UD */
    unsigned until_post;      /* slots that are still to be spent */
    struct ibv_qp_ex *qp_ex;  /* SRD */
    uct_ib_slot_t *last_slot; /* its message may still be in a handler */
    struct ibv_send_wr inject_wr;
    struct ibv_sge inject_sge;
    ucs_list_t news;
    ucs_list_t finished;
    ucs_list_t arrived;
    ucs_list_t delivered; /* slots that the worker is done with; only it looks */
    ucs_list_t ready;     /* lanes that wait for room in the send queue */
    ucs_list_t timed;
    ucs_time_t timer_time;
    unsigned num_kept; /* slots that are in lists */
    unsigned max_receives;
    unsigned num_copied; /* messages, for an absent worker */
    uct_dgram_note_t *free_notes;
    ucs_hash_t by_key;
    ucs_list_t rails; /* the longest idle first */
    int rail_room;
    ucs_time_t rail_time; /* the worker's: before it, no new rail is asked for */
    ucs_list_t link;      /* in the domain's `ifaces` */
    uct_ib_pages_t note_pages;
    uct_dgram_note_t notes[UCT_DGRAM_NOTES];
} uct_dgram_iface_t;

UCS_INLINE uct_dgram_iface_t *uct_dgram_lane_iface(const uct_dgram_lane_t *lane)
{
    return (uct_dgram_iface_t *)lane->super.super.iface;
}

UCS_INLINE uct_dgram_domain_t *uct_dgram_iface_domain(const uct_dgram_iface_t *iface)
{
    return (uct_dgram_domain_t *)iface->super.super.domain;
}

UCS_INLINE bool uct_dgram_try_lock(uct_dgram_iface_t *iface)
{
    return !__atomic_exchange_n(&iface->is_locked, true, __ATOMIC_ACQUIRE);
}

UCS_INLINE void uct_dgram_unlock(uct_dgram_iface_t *iface)
{
    __atomic_store_n(&iface->is_locked, false, __ATOMIC_RELEASE);
}

/* The device itself then refuses packets for an earlier owner of the queue pair's number. */
UCS_INLINE uint32_t uct_dgram_qkey(uint64_t secret)
{
    return (uint32_t)(secret * UCS_HASH_MULTIPLIER >> 33);
}

UCS_INLINE void uct_dgram_recycle(uct_dgram_iface_t *iface, uct_ib_slot_t *slot)
{
    uct_ib_receives_spend(&iface->super.receives, slot);
    if (ucs_unlikely(--iface->until_post == 0)) {
        iface->until_post = (unsigned)ucs_min(iface->super.receives.depth / 4, 64);
        uct_ib_receives_post(&iface->super.receives);
    }
}

/* domain.c. Any thread may call these. */
void uct_dgram_domain_init(uct_dgram_domain_t *domain);
void uct_dgram_domain_close(uct_domain_t *domain);
uct_dgram_host_t *uct_dgram_host_get(uct_dgram_domain_t *domain, const uct_ib_locator_t *port);
void uct_dgram_host_put(uct_dgram_domain_t *domain, uct_dgram_host_t *host);
void uct_dgram_stand_in_start(uct_dgram_iface_t *iface);
void uct_dgram_stand_in_stop(uct_dgram_iface_t *iface);

/* transmit.c, under the lock. */
void uct_dgram_lane_submit(uct_dgram_lane_t *lane, uct_ib_op_t *op);
void uct_dgram_lane_transmit(uct_dgram_lane_t *lane);
/* The lane will transmit at the end of the poll or of the timer. */
void uct_dgram_lane_wake(uct_dgram_lane_t *lane);
void uct_dgram_iface_transmit(uct_dgram_iface_t *iface);
/* Takes a free note, and sends `control`. Returns an errno. */
int uct_dgram_note_post(uct_dgram_iface_t *iface, uct_dgram_lane_t *lane, uct_dgram_host_t *host,
                        uint32_t qp_number, const uct_dgram_control_t *control);
void uct_dgram_lane_acknowledge(uct_dgram_lane_t *lane, uint32_t expected, bool has_gap);
void uct_dgram_handle_sent(uct_dgram_iface_t *iface, const struct ibv_wc *wc);
void uct_dgram_op_finish(uct_ib_op_t *op, ucs_status_t status);
void uct_dgram_lane_cancel(uct_dgram_lane_t *lane);
void uct_dgram_lane_start_timer(uct_dgram_lane_t *lane);
void uct_dgram_run_timers(uct_dgram_iface_t *iface, ucs_time_t now);

/* receive.c, under the lock. `is_absent`: the worker will not deliver soon. */
void uct_dgram_handle(uct_dgram_iface_t *iface, const struct ibv_wc *completions, int count,
                      bool is_absent);
void uct_dgram_lane_take_early(uct_dgram_lane_t *lane);
void uct_dgram_slots_free(uct_dgram_iface_t *iface, ucs_list_t *slots);
void uct_dgram_iface_add_receives(uct_dgram_iface_t *iface);

/* control.c, under the lock. */
uct_dgram_lane_t *uct_dgram_lane_open_locked(uct_dgram_iface_t *iface, const uct_lane_key_t *key,
                                             const uct_dgram_address_t *peer, uint64_t secret);
void uct_dgram_lane_say(uct_dgram_lane_t *lane, uct_dgram_kind_t kind);
/* Says it until the peer answers. */
void uct_dgram_lane_ask(uct_dgram_lane_t *lane);
uct_dgram_control_t uct_dgram_lane_compose(uct_dgram_lane_t *lane);
void uct_dgram_handle_control(uct_dgram_iface_t *iface, const void *data, size_t length);
void uct_dgram_lane_tell(uct_dgram_lane_t *lane);
void uct_dgram_lane_fail(uct_dgram_lane_t *lane, uct_dgram_cause_t cause, unsigned code);
/* Takes it out of every table. Its memory is the worker's. */
void uct_dgram_lane_forget(uct_dgram_lane_t *lane);

/* rail.c, under the lock. */
void uct_dgram_rail_submit(uct_dgram_lane_t *lane, uct_ib_op_t *op);
/* False if operations are left for want of room in the iface. */
bool uct_dgram_rail_transmit(uct_dgram_lane_t *lane);
void uct_dgram_rail_handle_sent(uct_ib_op_t *op, const struct ibv_wc *wc);
uct_dgram_rail_report_t uct_dgram_rail_describe(const uct_dgram_lane_t *lane);
/* True if the peer should hear of this end. */
bool uct_dgram_rail_hear(uct_dgram_lane_t *lane, const uct_dgram_rail_report_t *peer);
bool uct_dgram_rail_is_asking(const uct_dgram_lane_t *lane);
bool uct_dgram_rail_is_ready(const uct_dgram_lane_t *lane);
void uct_dgram_rail_stop(uct_dgram_lane_t *lane);
void uct_dgram_rail_destroy(uct_dgram_lane_t *lane);

/* worker.c: the worker's side. */
void uct_dgram_lock(uct_dgram_iface_t *iface);
/* Unlocks, and then schedules what the worker has been left to do. */
void uct_dgram_leave(uct_dgram_iface_t *iface);
/* The iface is zeroed, but for `is_lossy` and the size of its buffers. The caller then makes its
 * queue pair, and calls the second function, which closes the iface unless all is well. */
ucs_status_t uct_dgram_iface_start(uct_dgram_iface_t *iface, uct_domain_t *domain,
                                   uct_worker_t *worker, uint8_t index, unsigned sends,
                                   unsigned receives);
ucs_status_t uct_dgram_iface_finish(uct_dgram_iface_t *iface, ucs_status_t status,
                                    uct_iface_t **iface_p);
/* Takes a new queue pair to its last state. Returns an errno. */
int uct_dgram_qp_start(uct_dgram_iface_t *iface, int rnr_mask);
/* With the lock, and `count` of the iface's completions: unlocks, and makes the upcalls. */
unsigned uct_dgram_report(uct_dgram_iface_t *iface, int count);
unsigned uct_dgram_reachable(const uct_iface_t *iface, const uct_peer_t *peer, const char **why);
unsigned uct_dgram_distance(const uct_iface_t *iface, const uct_peer_t *peer);
ucs_status_t uct_dgram_lane_open(uct_iface_t *iface, const uct_peer_t *peer, uint64_t channel,
                                 uint8_t path, uct_lane_t **lane_p);
ucs_status_t uct_dgram_arm(uct_poller_t *poller, ucs_time_t *deadline);
/* The long way of an inject. */
bool uct_dgram_inject(uct_lane_t *lane, uint8_t id, uint64_t header, const void *payload,
                      size_t length);

/* In front of uct_dgram_report, with the lock: the lane whose next message this is, if delivering
 * it is all that there is to do. */
UCS_INLINE uct_dgram_lane_t *uct_dgram_plain_receive(uct_dgram_iface_t *iface,
                                                     const struct ibv_wc *wc, bool is_lossy)
{
    const uct_dgram_header_t *header =
        (const uct_dgram_header_t *)(uct_ib_completed_slot(wc)->sge.addr +
                                     (is_lossy ? UCT_DGRAM_GRH : 0));
    uct_dgram_lane_t *lane;

    if (ucs_unlikely(wc->status != IBV_WC_SUCCESS || !(wc->wc_flags & IBV_WC_WITH_IMM) ||
                     wc->byte_len <
                         (is_lossy ? UCT_DGRAM_GRH + UCT_DGRAM_UD_HEADER : UCT_DGRAM_SRD_HEADER) ||
                     (lane = (uct_dgram_lane_t *)uct_ib_iface_find(
                          &iface->super, wc->imm_data >> UCT_IB_NUMBER_SHIFT)) == NULL ||
                     lane->super.source_qp != wc->src_qp || header->sequence != lane->expected ||
                     lane->state != UCT_DGRAM_JOINED || !ucs_list_is_empty(&lane->early))) {
        return NULL;
    }
    if (is_lossy && ((wc->imm_data & UCT_IB_IMMEDIATE_FLAG) || header->expected != lane->acked ||
                     ucs_list_is_empty(&lane->timed_link))) {
        return NULL;
    }
    return lane;
}

/* Unlocks. The slot is posted again only after the next one, since the thread may post meanwhile.
 */
UCS_INLINE void uct_dgram_deliver_plain(uct_dgram_iface_t *iface, uct_dgram_lane_t *lane,
                                        const struct ibv_wc *wc, size_t lead)
{
    uct_ib_slot_t *slot = uct_ib_completed_slot(wc);
    uct_ib_slot_t *last = iface->last_slot;

    lane->expected++;
    iface->last_slot = slot;
    uct_dgram_recycle(iface, last);
    uct_dgram_unlock(iface);
    if (ucs_likely(!lane->super.is_deaf)) {
        iface->super.super.worker->handlers[wc->imm_data % UCT_MESSAGE_IDS](
            &lane->super.super, (const char *)slot->sge.addr + lead, wc->byte_len - lead);
    }
}

END_C_DECLS

#endif
