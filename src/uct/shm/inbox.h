/* A worker's inbox: the memory that its peers on this host write into. The receiver holds all of
 * it, so whatever was sent outlives its sender.
 *
 *   head      who holds which slot and cell, the bells, and the gates of regions
 *   banks     of cells, for long messages: first the common ones, then the reserves
 *   slots     one for each sender, with its ring
 *
 * A sender maps only the head with the common banks, the group of its slot, and perhaps a reserve.
 * It takes a slot or a cell by writing its own name in one atomic step, so one that is killed at
 * any point leaves nothing that the receiver cannot find and free. No two senders share a lock. */
#ifndef UCT_SHM_INBOX_H_
#define UCT_SHM_INBOX_H_

#include "segment.h"

#include <ucs/datastruct/hash.h>
#include <ucs/time/clock.h>

#define UCT_SHM_VERSION      5
#define UCT_SHM_LINE         64 /* records start at multiples of this */
#define UCT_SHM_SLOTS        4096
#define UCT_SHM_SLOT_SIZE    (16 * UCS_KIB)
#define UCT_SHM_SLOT_HEADER  640
#define UCT_SHM_GROUP_SLOTS  16
#define UCT_SHM_CELL_SIZE    (16 * UCS_KIB + 256)
#define UCT_SHM_BANK_CELLS   19 /* enough for the longest eager message */
#define UCT_SHM_COMMON_BANKS 7
#define UCT_SHM_RESERVES     128
#define UCT_SHM_BANKS        (UCT_SHM_COMMON_BANKS + UCT_SHM_RESERVES)

/* Each is whole pages, even of 64 KiB. */
#define UCT_SHM_HEAD_SIZE  (128 * UCS_KIB)
#define UCT_SHM_BANK_SIZE  (320 * UCS_KIB)
#define UCT_SHM_GROUP_SIZE (UCT_SHM_GROUP_SLOTS * UCT_SHM_SLOT_SIZE)

#define UCT_SHM_BANK_OFFSET(bank) (UCT_SHM_HEAD_SIZE + (bank)*UCT_SHM_BANK_SIZE)
#define UCT_SHM_SLOT_OFFSET(slot) (UCT_SHM_BANK_OFFSET(UCT_SHM_BANKS) + (slot)*UCT_SHM_SLOT_SIZE)
#define UCT_SHM_COMMON_SIZE       UCT_SHM_BANK_OFFSET(UCT_SHM_COMMON_BANKS)
#define UCT_SHM_INBOX_SIZE        UCT_SHM_SLOT_OFFSET(UCT_SHM_SLOTS)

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

/* Fields are grouped into pairs of cache lines by who writes them and how often. */
typedef struct {
    uint64_t worker_id;
    uint64_t channel;
    uint64_t serial;  /* of the sender's lane */
    uint64_t answers; /* the serial of the lane that this one was accepted from, or 0 */
    uct_shm_address_t address;
    uint8_t iface_index;
    uint32_t ready;  /* the fields above are valid */
    uint64_t reader; /* the serial of the receiver's lane, once there is one */
    uint32_t shuttle_claimed;

    uint64_t shuttle[UCT_SHM_LINE / sizeof(uint64_t)] UCS_ALIGNED(128);

    uint32_t notify UCS_ALIGNED(128);
    uint32_t sender_closed;
    uint32_t receiver_closed;
    uint32_t wants_room; /* the sender sleeps until the ring drains */

    uint32_t consumed UCS_ALIGNED(128); /* the receiver's place in the ring */

    uint64_t errand_turn UCS_ALIGNED(128); /* see errand.h */
    uint32_t errands_seen;
    uint64_t receiver_gate; /* not 0 while it touches memory that the sender's close takes back */

    char ring[UCT_SHM_SLOT_SIZE - UCT_SHM_SLOT_HEADER] UCS_ALIGNED(128);
} uct_shm_slot_t;

typedef struct {
    uint64_t worker_id;
    uint64_t secret;
    uint64_t domain_id;
    uint64_t id_address; /* where the owner keeps worker_id, to try cross-memory reads on */
    uint64_t life;       /* the id of a segment that exists while the owner does */
    uint32_t kind;
    uint32_t pid;
    uint32_t pid_namespace;
    uint32_t allows_cma;
    uint32_t closed;
    uint32_t claims_end;    /* no slot from here on was ever claimed */
    uint64_t regions_ended; /* by the domain, so far */

    uint64_t summary UCS_ALIGNED(128); /* a bit per word of `bells` */
    uint64_t sleeping;                 /* the number of the owner's sleep, or 0 */
    uint64_t bells[UCT_SHM_SLOTS / 64];

    uint64_t own_gate UCS_ALIGNED(128); /* the key of the region that the owner is serving */
    uint16_t holders[UCT_SHM_BANKS][32] UCS_ALIGNED(128); /* of each cell: its slot + 1, or 0 */
    uint64_t claims[UCT_SHM_SLOTS];                       /* the life of each sender, or 0 */
    uint64_t gates[UCT_SHM_SLOTS]; /* the key of the region that it is writing, or 0 */
} uct_shm_inbox_t;

static_assert(sizeof(uct_shm_slot_t) == UCT_SHM_SLOT_SIZE, "slots are found by their index");
static_assert(sizeof(uct_shm_inbox_t) <= UCT_SHM_HEAD_SIZE, "the banks follow the head");
static_assert(UCT_SHM_BANK_SIZE / UCT_SHM_CELL_SIZE == UCT_SHM_BANK_CELLS, "cells fill a bank");

/* A part of an inbox as this process maps it: once, however many lanes use it. */
typedef struct {
    ucs_hash_node_t node;
    void *base;
    size_t length;
    unsigned users;
    ucs_time_t seen_alive;
} uct_shm_view_t;

/* A view of a whole new inbox, in which only the head and the common banks are accessible yet.
 * NULL, with errno set, on failure. */
uct_shm_view_t *uct_shm_inbox_create(uct_shm_kind_t kind, uint64_t worker_id, uct_shm_name_t *name);

/* Makes its banks or slots accessible up to `end`. Until then, mlockall gives them no memory. */
bool uct_shm_inbox_unseal(const uct_shm_view_t *whole, size_t end);

/* Returns the address of a part of an inbox, or NULL with errno set. The head comes first. */
void *uct_shm_view_open(const uct_shm_name_t *name, uint64_t worker_id, size_t offset,
                        size_t length, uct_shm_view_t **view_p);
void uct_shm_view_close(uct_shm_view_t **view_p); /* leaves NULL there, and takes it too */

/* Asks the kernel, unless the owner was seen alive at or after `since`. */
bool uct_shm_inbox_is_alive(uct_shm_view_t *head, ucs_time_t since);

/* Returns the lowest free slot, so that pages are used again, or -1. */
int uct_shm_inbox_claim_slot(uct_shm_inbox_t *inbox, uint64_t life);
unsigned uct_shm_inbox_claims_end(const uct_shm_inbox_t *inbox);

void uct_shm_inbox_ring_bell(uct_shm_inbox_t *inbox, unsigned slot);

#endif
