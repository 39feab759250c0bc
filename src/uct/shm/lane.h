/* A lane: our slot in the peer's inbox, joined with the peer's slot in ours. */
#ifndef UCT_SHM_LANE_H_
#define UCT_SHM_LANE_H_

#include "iface.h"

typedef enum {
    UCT_SHM_COLD,    /* read when its bell rings */
    UCT_SHM_COOLING, /* polled until the sender has surely seen that it must ring */
    UCT_SHM_HOT
} uct_shm_heat_t;

#define UCT_SHM_KEPT_CELLS 16

typedef struct {
    uint8_t bank;
    uint8_t index;
    uint8_t is_writers; /* it is in the inbox of the end that writes it, or wrote it */
} uct_shm_cell_t;

typedef struct {
    uint64_t *line; /* set with the lane's rx.slot */
    uint64_t word;  /* the last that we wrote or read there */
} uct_shm_shuttle_t;

/* Of puts and gets: see transfer.h. */
typedef struct {
    struct uct_shm_transfer *first, *last;
    struct uct_shm_transfer *unfinished; /* the first such, or NULL */
    struct uct_shm_transfer *unplaced;   /* the first with bytes still to place, or NULL */
    uint32_t answered, asked;            /* serials of errands */
    size_t asked_bytes;
    ucs_time_t deadline;  /* for the next answer; 0 until progress has looked at the clock */
    ucs_time_t polled_at; /* 0 if nothing was left then */
    unsigned row;         /* short ones since the last progress call */
    bool is_overdue;
    bool is_away;    /* the peer has yet to pass the errands that were recalled */
    bool is_copying; /* other threads may be in the worker, and only add to the queue */
    bool is_stuck;   /* only the peer can take it further */
} uct_shm_queue_t;

struct uct_shm_lane {
    uct_lane_t super;

    struct {
        char *place;
        char *limit;          /* a record may end here: one more line is free */
        uct_shm_slot_t *slot; /* NULL while the peer's inbox is full, or if it is out of reach */
        uint32_t sequence;
        uint32_t index;
        size_t wrap_room;       /* known to be free at the ring's start, besides */
        uint32_t heard;         /* rx.sequence at the last send that no shuttle could hold */
        bool was_answer;        /* that one came after a new record of the peer's */
        unsigned streak;        /* cells taken since one was read */
        unsigned retries;       /* for a slot */
        const char *refused_at; /* the receiver's place at a refusal, until `writable` */
        char *reserve;          /* mapped while it is needed */
    } tx;

    struct {
        char *place;
        uint32_t sequence;
        uint32_t sequence_at_tick;
        uct_shm_slot_t *slot; /* NULL until the peer's end is known */
        uint32_t index;
        uint32_t errands_done;
        bool pauses, reads_on; /* in this batch, after a long message */
        uint64_t paused_at;    /* the cycle when a batch last ended there with more to read, or 0 */
        uct_shm_heat_t heat;
    } rx;

    uct_shm_shuttle_t shuttles[2];
    uct_shm_shuttle_t *held[2]; /* ours to write, the last that came first; then NULL */
    bool keeps;                 /* shuttles and cells that it has read */
    uint8_t num_kept;
    uct_shm_cell_t kept[UCT_SHM_KEPT_CELLS]; /* read, and ours to write: the latest last */

    bool stopped; /* closing or failed: nothing more is delivered */
    bool closing;
    bool is_in_cell; /* a handler is reading one, which our close would let the peer reclaim */
    bool has_lent;   /* since its last get */
    bool peer_dead;
    bool owes_answer;     /* to an errand */
    ucs_status_t failure; /* to report once the ring is empty */
    uint64_t serial;
    uint64_t answers;
    ucs_time_t proven_at; /* when the pid was last known to be the peer's */
    uct_shm_queue_t queue;

    uct_shm_address_t address; /* the peer's */
    uct_shm_inbox_t *peer;
    uct_shm_view_t *head_view, *slot_view, *reserve_view;

    ucs_list_t link;
    ucs_list_t waiting_link;
    ucs_hash_node_t unjoined; /* while rx.slot is NULL and it has not stopped */
};

UCS_INLINE uct_shm_iface_t *uct_shm_lane_iface(const uct_shm_lane_t *lane)
{
    return (uct_shm_iface_t *)lane->super.iface;
}

UCS_INLINE void uct_shm_lane_wait(uct_shm_lane_t *lane)
{
    if (ucs_list_is_empty(&lane->waiting_link)) {
        ucs_list_add_tail(&uct_shm_lane_iface(lane)->waiting, &lane->waiting_link);
    }
}

/* Whether the lane that reads our slot is the one whose slot we read. It is not if one end has
 * closed and opened again meanwhile. A lane that keeps nothing does not count either. */
UCS_INLINE bool uct_shm_lane_is_mutual(const uct_shm_lane_t *lane)
{
    return lane->keeps &&
           __atomic_load_n(&lane->tx.slot->reader, __ATOMIC_SEQ_CST) == lane->rx.slot->serial;
}

/* Nothing more is sent. What the peer has left is still delivered, and then the lane fails. */
UCS_INLINE void uct_shm_lane_break(uct_shm_lane_t *lane, ucs_status_t status)
{
    if (lane->failure == UCS_OK) {
        lane->failure = status;
    }
    lane->tx.limit = lane->tx.place;
    lane->held[0] = lane->held[1] = NULL;
    lane->keeps                   = false;
    uct_shm_lane_wait(lane);
}

/* Whether the peer is copying to or from memory that closing the lane would take back. */
UCS_INLINE bool uct_shm_lane_is_in_use(const uct_shm_lane_t *lane)
{
    return lane->tx.slot != NULL && !lane->peer_dead &&
           __atomic_load_n(&lane->tx.slot->receiver_gate, __ATOMIC_SEQ_CST) != 0;
}

ucs_status_t uct_shm_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p);
/* Tries again for a lane that has found the peer's inbox full. */
void uct_shm_lane_retry(uct_shm_lane_t *lane, bool may_give_up);
/* The lane that reads a slot which had no reader, or NULL. */
uct_shm_lane_t *uct_shm_lane_accept(uct_shm_iface_t *iface, unsigned index);
void uct_shm_lane_fail(uct_shm_lane_t *lane, ucs_status_t status);
void uct_shm_lane_reject(uct_shm_lane_t *lane) UCS_COLD; /* for a damaged record */
void uct_shm_lane_close(uct_lane_t *base);
void uct_shm_lane_hang_up(uct_shm_lane_t *lane); /* tells the peer of the close */
void uct_shm_lane_cool(uct_shm_lane_t *lane);
/* Its transfers have gone. With `owns_inbox` false, no shared memory is changed. */
void uct_shm_lane_free(uct_shm_lane_t *lane, bool owns_inbox);

/* Frees the slots of senders that died, and finds any that was killed before it rang. */
void uct_shm_slots_sweep(uct_shm_iface_t *iface);

#endif
