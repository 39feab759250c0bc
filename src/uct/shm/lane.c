/* The life of a lane: a slot in the peer's inbox, joined with the peer's slot in ours. */
#include "shuttle.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void uct_shm_lane_announce(uct_shm_lane_t *lane, unsigned index, uint64_t answers)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    uct_shm_slot_t *slot   = &lane->peer->inbox->slots[index];

    slot->worker_id     = iface->super.worker->id;
    slot->channel       = lane->super.key.channel;
    slot->serial        = lane->serial;
    slot->answers       = answers;
    slot->life          = iface->inbox->life;
    slot->address       = iface->address;
    slot->iface_index   = iface->super.index;
    slot->large_ring    = 0;
    slot->notify        = UCT_SHM_NOTIFY_BELL;
    slot->sender_closed = slot->receiver_closed = slot->wants_room = 0;
    __atomic_store_n(&slot->receiver_copying, 0, __ATOMIC_RELAXED);
    slot->job             = (uct_shm_job_t){0};
    slot->reader          = 0;
    slot->shuttle_claimed = 0;
    slot->shuttle[0]      = 0;
    uct_shm_tx_init(lane, slot);
    __atomic_store_n(&slot->ready, 1, __ATOMIC_RELEASE);
    uct_shm_inbox_ring_bell(lane->peer->inbox, index);
    uct_shm_wake_peer(lane);
}

static ucs_status_t uct_shm_lane_connect(uct_shm_lane_t *lane, const uct_shm_address_t *address,
                                         const uint64_t *secret, uint64_t answers)
{
    const uct_shm_domain_t *domain = uct_shm_iface_domain(uct_shm_lane_iface(lane));

    lane->peer = uct_shm_inbox_attach(&address->inbox, lane->super.key.worker_id);
    if (lane->peer == NULL) {
        snprintf(lane->super.trouble, sizeof(lane->super.trouble), "%s", strerror(errno));
        if (errno != ENOENT && errno != EINVAL && errno != EIDRM) {
            ucs_warn_once("cannot map the shared memory of a peer on this host (%s): have them "
                          "share an IPC namespace, or see ulimit -v",
                          lane->super.trouble);
        }
        return UCS_ERR_UNREACHABLE;
    }
    uct_shm_inbox_t *inbox = lane->peer->inbox;
    if ((secret != NULL && inbox->secret != *secret) ||
        !uct_shm_inbox_is_alive(lane->peer, UCS_TIME_NEVER)) {
        return UCS_ERR_UNREACHABLE;
    }
    int index = uct_shm_inbox_claim_slot(inbox);
    if (index < 0 && errno == ENOSPC) {
        ucs_warn_once("UCX_POSIX_DIR is full, so peers on this host use the network: enlarge it");
        return UCS_ERR_UNREACHABLE;
    }
    if (index < 0) {
        ucs_warn_once("a peer already has %d shared-memory connections, which is the limit: "
                      "close unused endpoints",
                      UCT_SHM_SLOTS);
        return UCS_ERR_UNREACHABLE;
    }
    lane->super.peer_domain_id = inbox->domain_id;
    if (domain->allows_cma && inbox->allows_cma && inbox->pid_namespace == domain->pid_namespace) {
        lane->super.caps    = UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT;
        lane->super.max_rma = 256 * UCS_MIB;
    }
    uct_shm_lane_announce(lane, (unsigned)index, answers);
    return UCS_OK;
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
    lane->serial      = ++iface->last_serial;
    lane->peer_sleeps = address->sleeps;
    ucs_list_init(&lane->waiting_link);
    ucs_list_init(&lane->tx.warm_link);
    ucs_list_add_tail(&iface->lanes, &lane->link);
    ucs_hash_insert(&iface->unjoined, &lane->unjoined, uct_lane_key_hash(key));
    uct_poller_activate(&iface->super.poller);
    uct_poller_schedule(&iface->super.poller, iface->next_check);

    ucs_status_t status = uct_shm_lane_connect(lane, address, secret, answers);
    if (status != UCS_OK) {
        uct_shm_lane_break(lane, secret != NULL ? status : UCS_ERR_CONNECTION_RESET);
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

/* The slot is free once its sender, too, has let go. */
static void uct_shm_slot_abandon(uct_shm_iface_t *iface, unsigned index, bool sender_dead)
{
    uct_shm_slot_t *slot = &iface->inbox->slots[index];
    bool was_abandoned   = __atomic_exchange_n(&slot->receiver_closed, 1, __ATOMIC_SEQ_CST);

    iface->num_abandoned += !was_abandoned;
    if (sender_dead || __atomic_load_n(&slot->sender_closed, __ATOMIC_ACQUIRE)) {
        iface->num_abandoned--;
        uct_shm_inbox_free_slot(iface->inbox, index);
    } else {
        uct_poller_schedule(&iface->super.poller, iface->next_full_check);
    }
}

void uct_shm_sweep_abandoned(uct_shm_iface_t *iface)
{
    for (unsigned i = 0; iface->num_abandoned > 0 && i < UCT_SHM_SLOTS; i++) {
        uct_shm_slot_t *slot = &iface->inbox->slots[i];
        if ((__atomic_load_n(&iface->inbox->claimed[i / 64], __ATOMIC_RELAXED) & UCS_BIT(i % 64)) &&
            __atomic_load_n(&slot->ready, __ATOMIC_ACQUIRE) && slot->receiver_closed) {
            uct_shm_slot_abandon(iface, i, !uct_shm_segment_exists(&slot->life));
        }
    }
}

static bool uct_shm_readers_reserve(uct_shm_iface_t *iface, unsigned index)
{
    if (index < iface->num_readers) {
        return true;
    }
    unsigned count           = 2 * index + 16;
    uct_shm_lane_t **readers = realloc(iface->readers, count * sizeof(void *));
    if (readers == NULL) {
        return false;
    }
    memset(readers + iface->num_readers, 0, (count - iface->num_readers) * sizeof(void *));
    iface->readers     = readers;
    iface->num_readers = count;
    return true;
}

uct_shm_lane_t *uct_shm_lane_accept(uct_shm_iface_t *iface, unsigned index)
{
    uct_shm_slot_t *slot = &iface->inbox->slots[index];
    uct_shm_lane_t *lane = NULL;
    bool is_new          = false;

    if (!__atomic_load_n(&slot->ready, __ATOMIC_ACQUIRE)) {
        return NULL;
    }
    uct_lane_key_t key = {slot->worker_id, slot->channel, slot->iface_index, 0};
    if (!slot->receiver_closed && uct_shm_readers_reserve(iface, index)) {
        lane   = uct_shm_lane_find(iface, &key, slot->answers);
        is_new = lane == NULL && slot->answers == 0;
    }
    if (is_new) {
        lane = uct_shm_lane_create(iface, &key, &slot->address, NULL, slot->serial);
    }
    if (lane == NULL) {
        uct_shm_slot_abandon(iface, index, false);
        return NULL;
    }
    ucs_hash_remove(&iface->unjoined, &lane->unjoined);
    iface->readers[index] = lane;
    lane->rx.slot         = slot;
    lane->rx.place        = slot->ring;
    lane->rx.released     = slot->ring;
    lane->rx.end          = slot->ring + sizeof(slot->ring);
    lane->rx.sequence     = 1;
    uct_shm_shuttles_join(lane);
    if (lane->failure == UCS_ERR_UNREACHABLE) {
        lane->failure = UCS_ERR_CONNECTION_RESET;
    }
    if (is_new) {
        iface->super.worker->upcalls->accepted(&lane->super);
    }
    return lane;
}

void uct_shm_lane_break(uct_shm_lane_t *lane, ucs_status_t status)
{
    if (lane->failure == UCS_OK) {
        lane->failure = status;
    }
    lane->tx.limit = lane->tx.place;
    lane->held[0] = lane->held[1] = NULL;
    lane->blocks.held             = 0;
    uct_shm_lane_wait(lane);
}

void uct_shm_lane_stop(uct_shm_lane_t *lane)
{
    if (!lane->stopped && lane->rx.slot == NULL) {
        ucs_hash_remove(&uct_shm_lane_iface(lane)->unjoined, &lane->unjoined);
    }
    lane->stopped      = true;
    lane->rx.burst.end = NULL;
}

void uct_shm_lane_fail(uct_shm_lane_t *lane, ucs_status_t status)
{
    uct_shm_lane_break(lane, status);
    uct_shm_lane_stop(lane);
    lane->super.iface->worker->upcalls->failed(&lane->super, status);
}

void uct_shm_lane_close(uct_lane_t *base)
{
    uct_shm_lane_t *lane = (uct_shm_lane_t *)base;

    uct_shm_lane_stop(lane);
    uct_shm_lane_break(lane, UCS_ERR_CANCELED);
    lane->closing = true;
    if (lane->tx.slot != NULL) {
        uct_shm_inbox_t *inbox = lane->peer->inbox;
        /* Pairs with the checks around each cross-memory copy of the peer. */
        __atomic_store_n(&lane->tx.slot->sender_closed, 1, __ATOMIC_SEQ_CST);
        uct_shm_inbox_ring_bell(inbox, (unsigned)(lane->tx.slot - inbox->slots));
        uct_shm_wake_peer(lane);
    }
}

bool uct_shm_lane_is_in_use(const uct_shm_lane_t *lane)
{
    return lane->tx.slot != NULL && !lane->peer_dead &&
           __atomic_load_n(&lane->tx.slot->receiver_copying, __ATOMIC_SEQ_CST);
}

void uct_shm_lane_free(uct_shm_lane_t *lane)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);

    uct_shm_lane_cool(lane);
    iface->asked = NULL;
    if (lane->rx.slot != NULL) {
        unsigned index        = (unsigned)(lane->rx.slot - iface->inbox->slots);
        iface->readers[index] = NULL;
        uct_shm_slot_abandon(iface, index, lane->peer_dead);
    }
    if (lane->peer != NULL) {
        uct_shm_inbox_detach(lane->peer);
    }
    ucs_list_del(&lane->waiting_link);
    ucs_list_del(&lane->tx.warm_link);
    ucs_list_del(&lane->link);
    free(lane->cma.backlog);
    free(lane);
}
