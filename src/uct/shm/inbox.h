/* A worker's inbox: the memory that its peers on this host write into.
 *
 * Each sender claims a slot, which holds a small ring, and may later move to one of a few large
 * rings. No two senders share a ring or a lock, so one that dies or stops blocks nobody. The
 * receiver polls its busiest rings; the other senders ring a bell. */
#ifndef UCT_SHM_INBOX_H_
#define UCT_SHM_INBOX_H_

#include "segment.h"

#include <ucs/datastruct/hash.h>
#include <ucs/time/clock.h>

#define UCT_SHM_VERSION     3
#define UCT_SHM_SLOTS       4096
#define UCT_SHM_SLOT_SIZE   (16 * UCS_KIB)
#define UCT_SHM_SLOT_HEADER 704
#define UCT_SHM_LARGE_RINGS 32
#define UCT_SHM_LARGE_SIZE  (256 * UCS_KIB)
#define UCT_SHM_BLOCK_SIZE  (8 * UCS_KIB + 256)
#define UCT_SHM_BLOCKS      (UCT_SHM_LARGE_SIZE / UCT_SHM_BLOCK_SIZE)
#define UCT_SHM_LINE        64 /* records start at multiples of this */

typedef struct {
    uint8_t version;
    uint8_t sleeps; /* the worker must be woken, through a socket in `net_namespace` */
    uint32_t user;
    uint32_t net_namespace;
    uct_shm_name_t inbox;
} UCS_PACKED uct_shm_address_t;

/* What a sender must do after writing a record. */
enum {
    UCT_SHM_NOTIFY_BELL = UCS_BIT(0),
    UCT_SHM_NOTIFY_WAKE = UCS_BIT(1)
};

/* A cross-memory copy that both processes work on: the slot's sender takes chunks from the front,
 * and the receiver, if it happens to be polling, from the back. */
typedef struct {
    uint64_t unclaimed; /* the first such chunk << 32 | the one after the last */
    uint64_t leader_address;
    uint64_t helper_address;
    uint64_t length;
    uint64_t chunk;
    uint16_t to_helper;
    uint16_t parts;  /* 0, or how many of the slot's parts make up the one chunk */
    uint32_t helped; /* chunks that the helper is through with */
    uint32_t failed; /* it could not copy one of them */
    uint32_t relay;  /* 0, or the index + 1 of the leader's large ring that the one chunk takes */
} uct_shm_job_t;

#define UCT_SHM_JOB_PARTS 8

typedef struct {
    uint64_t leader_address;
    uint64_t helper_address;
    uint64_t length;
} uct_shm_part_t;

#define UCT_SHM_RELAY_PIECE  (16 * UCS_KIB)
#define UCT_SHM_RELAY_PIECES (UCT_SHM_LARGE_SIZE / UCT_SHM_RELAY_PIECE - 1)

/* A large ring that serves its own inbox's jobs. */
typedef struct {
    uint64_t regions_ended;            /* the helper's count when the leader checked its key */
    uint64_t written UCS_ALIGNED(128); /* pieces */
    uint64_t read UCS_ALIGNED(128);
    char pieces[UCT_SHM_RELAY_PIECES][UCT_SHM_RELAY_PIECE] UCS_ALIGNED(4096);
} uct_shm_relay_t;

/* Fields are grouped into cache lines by who writes them and how often. */
typedef struct {
    uint64_t worker_id;
    uint64_t channel;
    uint64_t serial;  /* of the sender's lane */
    uint64_t answers; /* the serial of the lane that this one was accepted from, or 0 */
    uct_shm_name_t life;
    uct_shm_address_t address;
    uint8_t iface_index;
    uint8_t large_ring; /* its index + 1, once claimed */
    uint32_t ready;     /* the fields above are valid */
    uint64_t reader;    /* the serial of the receiver's lane, once there is one */
    uint32_t shuttle_claimed;

    uint64_t shuttle[UCT_SHM_LINE / sizeof(uint64_t)] UCS_ALIGNED(128);

    uint32_t notify UCS_ALIGNED(128);
    uint32_t sender_closed;
    uint32_t receiver_closed;
    uint32_t wants_room; /* the sender sleeps until the ring drains */

    uint32_t consumed UCS_ALIGNED(128); /* the receiver's place, as an offset in the inbox */

    uct_shm_job_t job UCS_ALIGNED(64);
    uint32_t receiver_copying; /* it is touching the sender's private memory */

    uct_shm_part_t parts[UCT_SHM_JOB_PARTS] UCS_ALIGNED(64);

    char ring[UCT_SHM_SLOT_SIZE - UCT_SHM_SLOT_HEADER] UCS_ALIGNED(64);
} uct_shm_slot_t;

_Static_assert(sizeof(uct_shm_slot_t) == UCT_SHM_SLOT_SIZE, "a slot is a whole number of pages");

typedef struct {
    uint64_t worker_id;
    uint64_t secret;
    uint64_t domain_id;
    uint64_t id_address; /* where the owner keeps worker_id, to try cross-memory reads on */
    uct_shm_name_t life; /* exists while the owner does */
    uint32_t pid;
    uint32_t pid_namespace;
    uint32_t allows_cma;
    uint32_t closed;
    uint64_t regions_ended; /* by the domain, so far */

    uint64_t summary UCS_ALIGNED(128); /* a bit per word of `bells` */
    uint32_t sleeping;
    uint64_t bells[UCT_SHM_SLOTS / 64];

    uint64_t claimed[UCT_SHM_SLOTS / 64] UCS_ALIGNED(128);
    uint64_t large_claimed;

    uct_shm_slot_t slots[UCT_SHM_SLOTS] UCS_ALIGNED(4096);
    char large[UCT_SHM_LARGE_RINGS][UCT_SHM_LARGE_SIZE];
    char blocks[UCT_SHM_LARGE_RINGS][UCT_SHM_LARGE_SIZE]; /* each set goes with a large ring */
} uct_shm_inbox_t;

/* An inbox as this process maps it: once, however many workers use it. */
typedef struct {
    ucs_hash_node_t node;
    uct_shm_inbox_t *inbox;
    unsigned users;
    ucs_time_t seen_alive;
} uct_shm_mapping_t;

/* Both return NULL, with errno set, on failure. */
uct_shm_mapping_t *uct_shm_inbox_create(uct_shm_kind_t kind, uint64_t worker_id,
                                        uct_shm_name_t *name);
uct_shm_mapping_t *uct_shm_inbox_attach(const uct_shm_name_t *name, uint64_t worker_id);
void uct_shm_inbox_detach(uct_shm_mapping_t *mapping);

/* Asks the kernel, unless the owner was seen alive at or after `since`. */
bool uct_shm_inbox_is_alive(uct_shm_mapping_t *mapping, ucs_time_t since);

/* Each returns an index, or -1 if all are taken or, with ENOSPC, if its file system is full. */
int uct_shm_inbox_claim_slot(uct_shm_inbox_t *inbox);
int uct_shm_inbox_claim_large(uct_shm_inbox_t *inbox);

/* For the owner, once the slot's sender has closed it or died. */
void uct_shm_inbox_free_slot(uct_shm_inbox_t *inbox, unsigned index);

void uct_shm_inbox_ring_bell(uct_shm_inbox_t *inbox, unsigned index);

#endif
