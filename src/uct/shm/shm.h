/* The shared-memory transport: messages through the peer's inbox, bulk data by cross-memory copy.
 */
#ifndef UCT_SHM_SHM_H_
#define UCT_SHM_SHM_H_

#include "inbox.h"

#include <ucs/sys/lock.h>
#include <uct/api/burst.h>
#include <uct/api/uct.h>

#include <pthread.h>

#define UCT_SHM_MAX_HOT       32 /* rings that are polled directly */
#define UCT_SHM_ALWAYS_HOT    2  /* this many idle rings cost too little to be worth a bell */
#define UCT_SHM_COOL_PERIOD   UCS_MSEC
#define UCT_SHM_KNOWN_REGIONS 512

/* Below this, a message is one record, and a system call for it never pays. */
#define UCT_SHM_MIN_GET (9 * UCS_KIB)

/* Half of the smallest shared copy must take much longer than a system call. */
#define UCT_SHM_MIN_JOB (32 * UCS_KIB)

/* About as long as a chunk takes; a helper slower than that has lost its core. */
#define UCT_SHM_HELPER_PATIENCE (100 * UCS_USEC)

/* A shorter message comes sooner with its word, in the ring, than by a second trip to a block. */
#define UCT_SHM_MIN_BLOCK 512

/* By this size memcpy is a string copy, which is fastest between equal places in two lines. */
#define UCT_SHM_LONG_MESSAGE (3 * UCS_KIB)

#define UCT_SHM_LONG_EXTRA (sizeof(uct_shm_long_t) + UCT_SHM_LINE - 1)
#define UCT_SHM_SHORT_BODY (UCT_SHM_LINE - sizeof(uint64_t)) /* of a record of one line */

/* Record ids beyond those of messages. */
enum {
    UCT_SHM_RECORD_JUMP = UCT_MESSAGE_IDS, /* go on at the line that the length field gives */
    UCT_SHM_RECORD_HELP,                   /* the slot has a job */
    UCT_SHM_RECORD_LONG,                   /* uct_shm_long_t, unused bytes, a message */
    UCT_SHM_RECORD_BLOCK                   /* uct_shm_block_t */
};

typedef struct {
    uint8_t id;
    uint8_t start; /* of the message, counted from here */
} uct_shm_long_t;

/* Names a block that holds the body of a long record. */
typedef struct {
    uint32_t index;
    uint32_t length;
} uct_shm_block_t;

typedef struct {
    uct_domain_t super;
    uct_resource_t resources[2];
    uct_shm_kind_t kind; /* of its inboxes */
    bool is_last;        /* no other kind follows it */
    bool allows_cma;
    uint32_t ipc_namespace;
    uint32_t pid_namespace;
    pthread_mutex_t ifaces_lock;
    ucs_list_t ifaces; /* those with an inbox */
    uint64_t regions_ended;
} uct_shm_domain_t;

/* What a region's key points at, in its owner's private memory. */
typedef struct {
    uint64_t seal; /* the domain's id ^ the key */
    uint64_t address;
    uint64_t length;
    uint64_t access;
} uct_shm_region_t;

typedef struct {
    uct_shm_region_t region;
    uint64_t regions_ended; /* the owner's count before the region was read */
} uct_shm_known_region_t;

typedef enum {
    UCT_SHM_COLD,    /* read when its bell rings */
    UCT_SHM_COOLING, /* polled until the sender has surely seen that it must ring */
    UCT_SHM_HOT
} uct_shm_heat_t;

typedef struct {
    size_t copied_bytes; /* of the messages that we helped the peer to read */
    ucs_time_t copy_time;
    uint8_t records; /* long ones; only a few are timed */
    uint8_t doubts;
} uct_shm_trial_t;

typedef struct {
    ucs_time_t round_start;
    ucs_time_t ring_span; /* of a round through the ring; 0 unless the receiver copies */
    unsigned idle_polls;  /* the iface's, at the round's start */
    uint16_t rounds_left;
    uint16_t rest;
    uint8_t sends;
    uint8_t doubts;
} uct_shm_offload_t;

typedef struct {
    uint64_t *line; /* set with the lane's rx.slot */
    uint64_t word;  /* the last that we wrote or read there */
} uct_shm_shuttle_t;

typedef struct uct_shm_backlog uct_shm_backlog_t;

typedef struct {
    uct_lane_t super;

    struct {
        char *place;
        char *limit;          /* a record may end here: one more line is free */
        uct_shm_slot_t *slot; /* NULL if the peer's inbox could not be opened */
        uint32_t sequence;
        uint32_t wanted; /* the size of a refused record, until `writable` */
        char *start;
        char *end;
        uint64_t carried; /* bytes, up to the last lap */
        bool cramped;     /* a large ring would have helped */
        uint64_t idle_at; /* the position when the worker was last idle */
        size_t cold;      /* bytes from `place` on that are still to be warmed */
        ucs_list_t warm_link;
    } tx;

    struct {
        char *place;
        uint32_t sequence;
        uint32_t sequence_at_tick;
        uct_shm_slot_t *slot; /* NULL until the peer's end is known */
        char *end;
        char *released;     /* the lines from here to `place` have been read, and are still ours */
        const char *answer; /* tx.place at the last release */
        uct_shm_heat_t heat;
        uct_burst_t burst;
    } rx;

    uct_shm_shuttle_t shuttles[2];
    uct_shm_shuttle_t *held[2];  /* ours to write, the last that came first; then NULL */
    uct_shm_shuttle_t *crossing; /* the other than the last that left */

    struct {
        char *start;   /* NULL while the lane has none */
        uint32_t held; /* a bit for each that is ours to write */
    } blocks;

    bool stopped; /* closing or failed: nothing more is delivered */
    bool closing;
    bool peer_sleeps;
    bool peer_dead;
    ucs_status_t failure; /* to report once the ring is empty */
    uct_shm_mapping_t *peer;
    uint64_t serial;

    struct {
        ucs_time_t proven_at; /* when the pid was last the peer's and readable; 0 for never */
        bool has_waited;
        bool was_helped;        /* with the last job */
        bool must_redo;         /* the relay broke off at our end */
        uint8_t unhelped;       /* jobs in a row */
        uint8_t alone;          /* copies to make before asking again */
        bool no_helper;         /* the peer may not reach us */
        uct_completion_t *comp; /* while the helper holds the last chunks of a job */
        uct_rma_t rma;
        bool is_put;
        uint8_t parts; /* of a job for several gets, whose `rma` is only their total length */
        size_t done;   /* from the front */
        uint32_t helper_chunks;
        ucs_status_t status;
        unsigned backlogged;
        uct_shm_backlog_t *backlog; /* made by the first run of gets */
    } cma;
    uct_shm_trial_t trial;
    uct_shm_offload_t offload;

    struct {
        uint32_t cost[2]; /* ns for a MiB of a recent transfer: without it, and with */
        uint8_t turn;
    } relay;

    ucs_list_t link;
    ucs_list_t waiting_link;
    ucs_hash_node_t unjoined; /* while rx.slot is NULL and it has not stopped */
} uct_shm_lane_t;

typedef struct {
    uct_iface_t super;
    uct_shm_inbox_t *inbox;
    ucs_list_t waiting;    /* lanes that need a look in every progress call */
    ucs_list_t warming;    /* lanes whose next lines are to be taken back when there is time */
    uct_shm_lane_t *asked; /* by shuttle, since the last poll */
    unsigned idle_polls;
    unsigned num_hot;
    uct_shm_lane_t *hot[UCT_SHM_MAX_HOT];

    uct_shm_mapping_t *mapping;
    uct_shm_address_t address;
    void *life; /* a page that only this process maps; NULL unless System V */
    /* The worker has the other kind too. This one serves peers in another IPC namespace, and is
     * polled by a timer until there is one. */
    bool is_standby;
    int wake_fd;
    uint64_t last_serial;
    ucs_time_t next_check;
    ucs_time_t next_full_check;
    ucs_list_t lanes;
    ucs_hash_t unjoined;
    uct_shm_lane_t **readers; /* by slot */
    unsigned num_readers;
    unsigned num_abandoned; /* slots that we closed and their senders have not */
    ucs_list_t domain_link;
    uint32_t relay;                        /* its large ring's index + 1, once claimed */
    const uct_shm_lane_t *relay_user;      /* until its job is over */
    uct_shm_known_region_t *known_regions; /* made by the first copy with a key */
} uct_shm_iface_t;

UCS_INLINE uct_shm_iface_t *uct_shm_lane_iface(const uct_shm_lane_t *lane)
{
    return (uct_shm_iface_t *)lane->super.iface;
}

UCS_INLINE uct_shm_domain_t *uct_shm_iface_domain(const uct_shm_iface_t *iface)
{
    return (uct_shm_domain_t *)iface->super.domain;
}

UCS_INLINE void uct_shm_lane_wait(uct_shm_lane_t *lane)
{
    if (ucs_list_is_empty(&lane->waiting_link)) {
        ucs_list_add_tail(&uct_shm_lane_iface(lane)->waiting, &lane->waiting_link);
    }
}

/* Whether the lane that reads our slot is the one whose slot we read. It is not if one end has
 * closed and opened again meanwhile. */
UCS_INLINE bool uct_shm_lane_is_mutual(const uct_shm_lane_t *lane)
{
    return lane->rx.slot != NULL &&
           __atomic_load_n(&lane->tx.slot->reader, __ATOMIC_SEQ_CST) == lane->rx.slot->serial;
}

/* A record is a word, {sequence:32, length:24, id:8}, and then `length` bytes. */
UCS_INLINE size_t uct_shm_record_size(size_t length)
{
    return ucs_align_up(sizeof(uint64_t) + length, UCT_SHM_LINE);
}

UCS_INLINE uint64_t uct_shm_record_peek(const uct_shm_lane_t *lane)
{
    return __atomic_load_n((uint64_t *)lane->rx.place, __ATOMIC_ACQUIRE);
}

UCS_INLINE bool uct_shm_ring_has_record(const uct_shm_lane_t *lane)
{
    return uct_shm_record_peek(lane) >> 32 == lane->rx.sequence;
}

UCS_INLINE bool uct_shm_shuttle_has_record(const uct_shm_shuttle_t *shuttle)
{
    return __atomic_load_n(shuttle->line, __ATOMIC_ACQUIRE) != shuttle->word;
}

UCS_INLINE bool uct_shm_shuttles_have_record(const uct_shm_lane_t *lane)
{
    return uct_shm_shuttle_has_record(&lane->shuttles[0]) ||
           uct_shm_shuttle_has_record(&lane->shuttles[1]);
}

UCS_INLINE bool uct_shm_lane_has_record(const uct_shm_lane_t *lane)
{
    return uct_shm_ring_has_record(lane) || uct_shm_shuttles_have_record(lane);
}

/* Takes lines whose contents are spent out of every other core's cache, the last first. It stores
 * to each, since AMD's CPUs ignore a prefetch of a line that they share, and spares records' words.
 */
UCS_INLINE void uct_shm_take_lines(char *start, size_t length)
{
    for (; length >= UCT_SHM_LINE; length -= UCT_SHM_LINE) {
        *(volatile char *)(start + length - 1) = 0;
    }
}

/* One step of a wait for the other end of a job; `limit` starts at 0. False once it is overdue. */
UCS_INLINE bool uct_shm_is_patient(ucs_time_t *limit)
{
    ucs_time_t now = ucs_time_now();

    if (*limit == 0) {
        *limit = now + UCT_SHM_HELPER_PATIENCE;
    }
    ucs_cpu_relax();
    return now <= *limit;
}

/* ring.c */
void uct_shm_tx_init(uct_shm_lane_t *lane, uct_shm_slot_t *slot);
bool uct_shm_tx_has_room(const uct_shm_lane_t *lane);
bool uct_shm_tx_is_drained(const uct_shm_lane_t *lane);
bool uct_shm_tx_enlarge(uct_shm_lane_t *lane);    /* false if no large ring is free */
unsigned uct_shm_tx_warm(uct_shm_iface_t *iface); /* returns 0: it is no event */

/* send.c */
bool uct_shm_tx_ask_help(uct_shm_lane_t *lane);
bool uct_shm_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                    size_t length);
ucs_status_t uct_shm_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp);

/* block.c */
/* For a lane that starts to write, or to read, the large ring with this index. */
void uct_shm_blocks_make(uct_shm_lane_t *lane, unsigned ring);
void uct_shm_blocks_find(uct_shm_lane_t *lane, unsigned ring);
void uct_shm_block_handle(uct_lane_t *base, const void *data, size_t length);

/* recv.c */
unsigned uct_shm_rx_drain(uct_shm_lane_t *lane);
/* Delivers the body of a long record. False if it is damaged. */
bool uct_shm_rx_long(uct_shm_lane_t *lane, const char *body, size_t length);
void uct_shm_rx_reject(uct_shm_lane_t *lane) UCS_COLD;

UCS_INLINE bool uct_shm_record_is_message(uint8_t id)
{
    return id < UCT_MESSAGE_IDS || id == UCT_SHM_RECORD_BLOCK;
}

UCS_INLINE uct_handler_t uct_shm_record_handler(const uct_shm_lane_t *lane, uint8_t id)
{
    return id < UCT_MESSAGE_IDS ? lane->super.iface->worker->handlers[id] : uct_shm_block_handle;
}

/* progress.c */
unsigned uct_shm_progress(uct_poller_t *poller);
unsigned uct_shm_answer_bells(uct_shm_iface_t *iface);
void uct_shm_lane_set_heat(uct_shm_lane_t *lane, uct_shm_heat_t heat);
void uct_shm_lane_cool(uct_shm_lane_t *lane);

/* timer.c */
unsigned uct_shm_tick(uct_poller_t *poller, ucs_time_t now);
ucs_status_t uct_shm_arm(uct_poller_t *poller, ucs_time_t *deadline);

/* trial.c */
void uct_shm_trial_reset(uct_shm_lane_t *lane);
void uct_shm_trial_note_help(uct_shm_lane_t *lane, size_t length, ucs_time_t spent);
void uct_shm_trial_note_record(uct_shm_lane_t *lane, size_t length, ucs_time_t spent);

UCS_INLINE bool uct_shm_trial_times_record(uct_shm_lane_t *lane, size_t length)
{
    return lane->super.eager_limit != 0 && length >= UCT_SHM_LONG_MESSAGE &&
           ++lane->trial.records % 7 == 0;
}

/* offload.c */
bool uct_shm_prefers_get(uct_lane_t *base, size_t length, bool is_blocking);

/* relay.c */
/* Whether this transfer is to take the relay, which the lane then holds until it lets go. */
bool uct_shm_relay_choose(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma);
void uct_shm_relay_let_go(const uct_shm_lane_t *lane);
void uct_shm_relay_note_cost(uct_shm_lane_t *lane, bool is_relayed, size_t length,
                             ucs_time_t spent);
/* Each end's part. False if it broke off, and then the other end's does too, or is in vain. */
bool uct_shm_relay_lead(const uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma);
bool uct_shm_relay_help(const uct_shm_lane_t *lane, const uct_shm_job_t *job);

/* wake.c */
ucs_status_t uct_shm_wake_listen(uct_shm_iface_t *iface);
void uct_shm_wake_clear(uct_shm_iface_t *iface);
void uct_shm_wake_peer(uct_shm_lane_t *lane);

/* lane.c */
ucs_status_t uct_shm_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p);
void uct_shm_lane_close(uct_lane_t *base);
/* The lane that reads a slot which had no reader, or NULL. */
uct_shm_lane_t *uct_shm_lane_accept(uct_shm_iface_t *iface, unsigned index);
void uct_shm_lane_break(uct_shm_lane_t *lane, ucs_status_t status);
void uct_shm_lane_stop(uct_shm_lane_t *lane);
void uct_shm_lane_fail(uct_shm_lane_t *lane, ucs_status_t status); /* both, and says so */
bool uct_shm_lane_is_in_use(const uct_shm_lane_t *lane);
void uct_shm_lane_free(uct_shm_lane_t *lane);
void uct_shm_sweep_abandoned(uct_shm_iface_t *iface);

/* region.c */
ucs_status_t uct_shm_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                             uct_mem_t **mem_p);
void uct_shm_mem_dereg(uct_domain_t *base, uct_mem_t *mem);
/* Between these two, the iface's inbox shows when a region of its domain ends. */
void uct_shm_regions_publish(uct_shm_iface_t *iface);
void uct_shm_regions_withdraw(uct_shm_iface_t *iface);
/* Whether the peer still has a region under this key that allows the copy. */
bool uct_shm_region_allows(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma);

/* cma.c */
ucs_status_t uct_shm_get(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp);
ucs_status_t uct_shm_put(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp);
/* Whether the peer's memory can be reached. If not, the lane loses its capabilities. */
bool uct_shm_cma_prove(uct_shm_lane_t *lane);
/* Between these two, the peer's close waits for us. False if that close came first. */
bool uct_shm_guard_enter(const uct_shm_lane_t *lane);
void uct_shm_guard_leave(const uct_shm_lane_t *lane);
ucs_status_t uct_shm_cma_guarded(uct_shm_lane_t *lane, bool is_put, void *buffer,
                                 uint64_t remote_address, size_t length);
ucs_status_t uct_shm_cma_part(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma,
                              size_t offset, size_t length);
/* Moves them all from the helper to the leader, with one system call of either. */
ucs_status_t uct_shm_cma_parts(uct_shm_lane_t *lane, bool is_helper, const uct_shm_part_t *parts,
                               unsigned count);
/* The result of a whole copy whose parts gave `status`. */
ucs_status_t uct_shm_cma_verdict(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma,
                                 ucs_status_t status);

/* backlog.c */
/* False if the get is better made at once. */
bool uct_shm_backlog_add(uct_shm_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
/* Leaves gets in the backlog only behind a job that waits for its helper. */
unsigned uct_shm_backlog_progress(uct_shm_lane_t *lane);

/* job.c */
bool uct_shm_job_is_worthwhile(uct_shm_lane_t *lane, size_t length);
ucs_status_t uct_shm_job_lead(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma,
                              uct_completion_t *comp);
/* Gets several pieces as one job, and changes `parts`. An error does not say which one failed. */
ucs_status_t uct_shm_job_lead_parts(uct_shm_lane_t *lane, uct_shm_part_t *parts, unsigned count,
                                    uct_completion_t *comp);
/* Returns the chunk's index, or -1 if none is left. */
int64_t uct_shm_job_claim(uct_shm_job_t *job, bool from_front);
/* Completes the lane's job if it can. */
bool uct_shm_job_progress(uct_shm_lane_t *lane);

/* help.c */
void uct_shm_job_help(uct_shm_lane_t *lane);

#endif
