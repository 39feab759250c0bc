#include "cell.h"
#include "ring.h"
#include "tracer.h"
#include "wake.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Shuttles are used only by lanes that are mutual. At least one end sees that as it joins, and each
 * shuttle's first turn goes to whichever claims it. Memcheck does not see a peer write, and would
 * take what it leaves in our buffers, shuttles and cells for uninitialised. */
static void uct_shm_lane_join_shuttles(uct_shm_lane_t *lane)
{
    static const uint64_t unwritten;
    uct_shm_slot_t *ours = lane->tx.slot, *theirs = lane->rx.slot;

    if (ours == NULL || ours == theirs ||
        uct_shm_iface_domain(uct_shm_lane_iface(lane))->is_memchecked) {
        lane->shuttles[0].line = lane->shuttles[1].line = (uint64_t *)&unwritten;
        return;
    }
    __atomic_store_n(&theirs->reader, lane->serial, __ATOMIC_SEQ_CST);
    lane->keeps    = lane->failure == UCS_OK;
    bool is_mutual = uct_shm_lane_is_mutual(lane);
    for (unsigned i = 0; i < ucs_array_size(lane->shuttles); i++) {
        uct_shm_slot_t *home   = i == 0 ? ours : theirs;
        lane->shuttles[i].line = home->shuttle;
        if (is_mutual && !__atomic_exchange_n(&home->shuttle_claimed, 1, __ATOMIC_RELAXED)) {
            uct_shm_shuttle_keep(lane, &lane->shuttles[i]);
        }
    }
}

static void uct_shm_lane_announce(uct_shm_lane_t *lane, uct_shm_slot_t *slot)
{
    uct_shm_iface_t *iface         = uct_shm_lane_iface(lane);
    const uct_shm_domain_t *domain = uct_shm_iface_domain(iface);

    lane->super.peer_domain_id = lane->peer->domain_id;
    if (domain->allows_cma && lane->peer->allows_cma &&
        lane->peer->pid_namespace == domain->pid_namespace) {
        lane->super.caps    = UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT;
        lane->super.max_rma = 256 * UCS_MIB;
        if (domain->allows_ptrace) {
            uct_shm_tracer_admit((pid_t)lane->peer->pid);
        }
    }
    slot->worker_id   = iface->super.worker->id;
    slot->channel     = lane->super.key.channel;
    slot->serial      = lane->serial;
    slot->answers     = lane->answers;
    slot->address     = iface->address;
    slot->iface_index = iface->super.index;
    slot->notify      = UCT_SHM_NOTIFY_BELL;
    uct_shm_ring_init(lane, slot);
    if (lane->rx.slot != NULL) {
        uct_shm_lane_join_shuttles(lane);
    }
    __atomic_store_n(&slot->ready, 1, __ATOMIC_RELEASE);
    uct_shm_inbox_ring_bell(lane->peer, lane->tx.index);
    uct_shm_wake_peer(lane);
}

static void uct_shm_lane_give_up(uct_shm_lane_t *lane, int error)
{
    uct_lane_set_trouble(&lane->super, "%s",
                         error == EUSERS ? "its inbox is full" : strerror(error));
    if (error == ENOSPC) {
        ucs_warn_once("UCX_POSIX_DIR is full, so peers on this host use the network: enlarge it");
    } else if (error == EUSERS) {
        ucs_warn_once("a peer already has %d shared-memory connections, which is the limit: "
                      "close unused endpoints",
                      UCT_SHM_SLOTS);
    } else if (error != ENOENT && error != EINVAL && error != EIDRM) {
        ucs_warn_once("cannot map the shared memory of a peer on this host (%s): have them "
                      "share an IPC namespace, or see ulimit -v",
                      strerror(error));
    }
    uct_shm_lane_break(lane, lane->answers == 0 ? UCS_ERR_UNREACHABLE : UCS_ERR_CONNECTION_RESET);
}

static void uct_shm_lane_take_slot(uct_shm_lane_t *lane, unsigned index)
{
    unsigned in_group     = index % UCT_SHM_GROUP_SLOTS;
    uct_shm_slot_t *group = uct_shm_view_open(&lane->address.inbox, lane->super.key.worker_id,
                                              UCT_SHM_SLOT_OFFSET(index - in_group),
                                              UCT_SHM_GROUP_SIZE, &lane->slot_view);

    if (group == NULL ||
        !uct_shm_segment_reserve(lane->peer->kind, &group[in_group], UCT_SHM_SLOT_SIZE)) {
        uct_shm_lane_give_up(lane, errno);
        __atomic_store_n(&lane->peer->claims[index], 0, __ATOMIC_RELEASE);
        return;
    }
    lane->tx.index = index;
    uct_shm_lane_announce(lane, &group[in_group]);
}

/* A peer that has bells to answer is busy, and may be about to free the slots of closed lanes.
 * And a lane that the peer has opened too is a connection already, which no full inbox may end. */
void uct_shm_lane_retry(uct_shm_lane_t *lane, bool may_give_up)
{
    bool is_busy = __atomic_load_n(&lane->peer->summary, __ATOMIC_ACQUIRE) != 0;
    int index    = uct_shm_inbox_claim_slot(lane->peer, uct_shm_lane_iface(lane)->life.id);

    if (index >= 0) {
        uct_shm_lane_take_slot(lane, (unsigned)index);
    } else if (lane->rx.slot == NULL && (lane->super.impatient || (may_give_up && !is_busy))) {
        uct_shm_lane_give_up(lane, EUSERS);
    }
}

/* A lane that cannot write still delivers what the peer left, and then fails. */
static uct_shm_lane_t *uct_shm_lane_create(uct_shm_iface_t *iface, const uct_lane_key_t *key,
                                           const uct_shm_address_t *address, const uint64_t *secret,
                                           uint64_t answers)
{
    uct_shm_lane_t *lane = calloc(1, sizeof(*lane));

    if (lane == NULL) {
        return NULL;
    }
    uct_lane_init(&lane->super, &iface->super, key);
    lane->serial  = ++iface->last_serial;
    lane->answers = answers;
    lane->address = *address;
    ucs_list_init(&lane->waiting_link);
    ucs_list_add_tail(&iface->lanes, &lane->link);
    ucs_hash_insert(&iface->unjoined, &lane->unjoined, uct_lane_key_hash(key));
    uct_poller_activate(&iface->super.poller);
    uct_poller_schedule(&iface->super.poller, iface->next_check);

    lane->peer = uct_shm_view_open(&lane->address.inbox, key->worker_id, 0, UCT_SHM_COMMON_SIZE,
                                   &lane->head_view);
    if (lane->peer == NULL) {
        uct_shm_lane_give_up(lane, errno);
    } else if ((secret != NULL && lane->peer->secret != *secret) ||
               !uct_shm_inbox_is_alive(lane->head_view, UCS_TIME_NEVER)) {
        uct_shm_lane_give_up(lane, ENOENT);
    } else {
        uct_shm_lane_retry(lane, false);
    }
    if (lane->tx.slot == NULL) {
        uct_shm_lane_wait(lane); /* by then it is known whether the caller is impatient */
    }
    return lane;
}

ucs_status_t uct_shm_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p)
{
    uct_lane_key_t key = uct_lane_key(peer, channel, path);

    *lane_p = (uct_lane_t *)uct_shm_lane_create((uct_shm_iface_t *)base, &key, peer->address,
                                                &peer->secret, 0);
    return *lane_p == NULL ? UCS_ERR_NO_MEMORY : UCS_OK;
}

static uct_shm_lane_t *uct_shm_lane_find(uct_shm_iface_t *iface, const uct_lane_key_t *key,
                                         uint64_t serial)
{
    ucs_hash_node_t *oldest = ucs_hash_find(&iface->unjoined, uct_lane_key_hash(key));

    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        uct_shm_lane_t *lane = ucs_container_of(node, uct_shm_lane_t, unjoined);
        if (uct_lane_key_equal(&lane->super.key, key) && (serial == 0 || serial == lane->serial)) {
            return lane;
        }
    }
    return NULL;
}

/* NULL if it cannot be read for now. In a file, touching a slot that has no pages could fault. */
static uct_shm_slot_t *uct_shm_slot_at(uct_shm_iface_t *iface, unsigned index)
{
    uct_shm_slot_t *slot = (void *)((char *)iface->inbox + UCT_SHM_SLOT_OFFSET(index));
    unsigned count       = (unsigned)ucs_align_up(index + 1, UCT_SHM_GROUP_SLOTS);

    if (count > iface->num_readers) {
        uct_shm_lane_t **readers = realloc(iface->readers, count * sizeof(void *));
        if (readers == NULL) {
            return NULL;
        }
        iface->readers = readers;
        if (!uct_shm_inbox_unseal(iface->view, UCT_SHM_SLOT_OFFSET(count))) {
            return NULL;
        }
        memset(readers + iface->num_readers, 0, (count - iface->num_readers) * sizeof(void *));
        iface->num_readers = count;
    }
    return uct_shm_segment_reserve(iface->address.inbox.kind, slot, 1) ? slot : NULL;
}

/* The slot is free once its sender, too, has let go. The first group keeps its pages. */
static void uct_shm_slot_abandon(uct_shm_iface_t *iface, uct_shm_slot_t *slot, unsigned index,
                                 bool sender_dead)
{
    uct_shm_inbox_t *inbox = iface->inbox;

    __atomic_store_n(&slot->receiver_closed, 1, __ATOMIC_SEQ_CST);
    if (!sender_dead && (!__atomic_load_n(&slot->sender_closed, __ATOMIC_ACQUIRE) ||
                         __atomic_load_n(&inbox->gates[index], __ATOMIC_ACQUIRE) != 0)) {
        return;
    }
    uct_shm_cells_reclaim(iface, index);
    /* The sender's close may still be watching the gate. */
    __atomic_store_n(&slot->receiver_gate, 0, __ATOMIC_RELAXED);
    memset(slot, 0, offsetof(uct_shm_slot_t, receiver_gate));
    if (index >= UCT_SHM_GROUP_SLOTS && ucs_page_size() <= UCT_SHM_SLOT_SIZE &&
        inbox->kind != UCT_SHM_FILE) {
        madvise(slot, UCT_SHM_SLOT_SIZE, MADV_REMOVE);
    }
    __atomic_store_n(&inbox->gates[index], 0, __ATOMIC_RELAXED);
    __atomic_store_n(&inbox->claims[index], 0, __ATOMIC_RELEASE);
}

void uct_shm_slots_sweep(uct_shm_iface_t *iface)
{
    uct_shm_inbox_t *inbox = iface->inbox;

    for (unsigned i = 0; i < uct_shm_inbox_claims_end(inbox); i++) {
        uint64_t life = __atomic_load_n(&inbox->claims[i], __ATOMIC_ACQUIRE);
        if (life == 0 || (i < iface->num_readers && iface->readers[i] != NULL)) {
            continue;
        }
        /* In this order: a sender that is dead by now has done all that it ever will. */
        bool is_dead         = !uct_shm_segment_exists(iface->address.inbox.kind, life);
        uct_shm_slot_t *slot = uct_shm_slot_at(iface, i);
        if (slot == NULL || __atomic_load_n(&inbox->claims[i], __ATOMIC_ACQUIRE) != life) {
            continue;
        }
        if (__atomic_load_n(&slot->ready, __ATOMIC_ACQUIRE) && !slot->receiver_closed) {
            uct_shm_inbox_ring_bell(inbox, i);
        } else if (is_dead || slot->receiver_closed) {
            uct_shm_slot_abandon(iface, slot, i, is_dead);
        }
    }
}

/* Without memory the slot stays as it is, and the next sweep rings for it again. */
uct_shm_lane_t *uct_shm_lane_accept(uct_shm_iface_t *iface, unsigned index)
{
    uct_shm_slot_t *slot = __atomic_load_n(&iface->inbox->claims[index], __ATOMIC_RELAXED) == 0
                               ? NULL
                               : uct_shm_slot_at(iface, index);

    if (slot == NULL || !__atomic_load_n(&slot->ready, __ATOMIC_ACQUIRE)) {
        return NULL;
    }
    uct_lane_key_t key   = {slot->worker_id, slot->channel, slot->iface_index, 0};
    uct_shm_lane_t *lane = uct_shm_lane_find(iface, &key, slot->answers);
    bool is_new          = lane == NULL;
    if (slot->receiver_closed || (is_new && slot->answers != 0)) {
        uct_shm_slot_abandon(iface, slot, index, false);
        return NULL;
    }
    if (is_new &&
        (lane = uct_shm_lane_create(iface, &key, &slot->address, NULL, slot->serial)) == NULL) {
        return NULL;
    }
    ucs_hash_remove(&iface->unjoined, &lane->unjoined);
    iface->readers[index] = lane;
    lane->rx.slot         = slot;
    lane->rx.index        = index;
    lane->rx.place        = slot->ring;
    lane->rx.sequence     = 1;
    uct_shm_lane_join_shuttles(lane);
    if (lane->failure == UCS_ERR_UNREACHABLE) {
        lane->failure = UCS_ERR_CONNECTION_RESET;
    }
    if (is_new) {
        iface->super.worker->upcalls->accepted(&lane->super);
    }
    return lane;
}

static void uct_shm_lane_stop(uct_shm_lane_t *lane, ucs_status_t status)
{
    if (!lane->stopped && lane->rx.slot == NULL) {
        ucs_hash_remove(&uct_shm_lane_iface(lane)->unjoined, &lane->unjoined);
    }
    uct_shm_cells_let_go(lane);
    lane->stopped = true;
    uct_shm_lane_break(lane, status);
}

void uct_shm_lane_fail(uct_shm_lane_t *lane, ucs_status_t status)
{
    uct_shm_lane_stop(lane, status);
    lane->super.iface->worker->upcalls->failed(&lane->super, status);
}

void uct_shm_lane_reject(uct_shm_lane_t *lane)
{
    ucs_error("a peer on this host wrote a damaged record to shared memory: look for a stray write "
              "in that process");
    uct_shm_lane_fail(lane, UCS_ERR_IO_ERROR);
}

/* Pairs with the checks around each cross-memory copy of the peer. From here on, our slot and its
 * cells may pass to another sender. */
void uct_shm_lane_hang_up(uct_shm_lane_t *lane)
{
    if (lane->tx.slot != NULL) {
        __atomic_store_n(&lane->tx.slot->sender_closed, 1, __ATOMIC_SEQ_CST);
        uct_shm_inbox_ring_bell(lane->peer, lane->tx.index);
        uct_shm_wake_peer(lane);
    }
}

void uct_shm_lane_close(uct_lane_t *base)
{
    uct_shm_lane_t *lane = (uct_shm_lane_t *)base;

    uct_shm_lane_stop(lane, UCS_ERR_CANCELED);
    lane->closing = true;
    if (!lane->is_in_cell) {
        uct_shm_lane_hang_up(lane);
    }
}

void uct_shm_lane_cool(uct_shm_lane_t *lane)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);

    for (unsigned i = 0; i < iface->num_hot; i++) {
        if (iface->hot[i] == lane) {
            iface->hot[i] = iface->hot[--iface->num_hot];
        }
    }
    lane->rx.heat = UCT_SHM_COLD;
}

void uct_shm_lane_free(uct_shm_lane_t *lane, bool owns_inbox)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);

    uct_shm_lane_cool(lane);
    if (lane->rx.slot != NULL && owns_inbox) {
        iface->readers[lane->rx.index] = NULL;
        uct_shm_slot_abandon(iface, lane->rx.slot, lane->rx.index, lane->peer_dead);
    }
    uct_shm_view_close(&lane->reserve_view);
    uct_shm_view_close(&lane->slot_view);
    uct_shm_view_close(&lane->head_view);
    ucs_list_del(&lane->waiting_link);
    ucs_list_del(&lane->link);
    uct_lane_free(&lane->super);
}
