/* A large transfer as two plain copies through shared memory, one by each process, at once.
 * Between cores that share a cache this beats the kernel, which pins every page. A lane times both
 * ways and takes the faster. The relay starts only once the peer has taken the job, and whatever
 * breaks off is copied by the kernel after all, so it never waits for the peer's next progress. */
#include "shm.h"

#include <ucs/sys/copy.h>

/* Two transfers in so many take the slower way, to time it: the first finds the caches against it.
 */
#define UCT_SHM_RELAY_RETRY 64

_Static_assert(sizeof(uct_shm_relay_t) <= UCT_SHM_LARGE_SIZE, "a relay is one large ring");

static uct_shm_relay_t *uct_shm_relay_at(uct_shm_inbox_t *inbox, uint32_t number)
{
    return (uct_shm_relay_t *)inbox->large[number - 1];
}

bool uct_shm_relay_choose(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    bool is_faster         = lane->relay.cost[true] < lane->relay.cost[false];

    if (!lane->cma.was_helped || iface->relay_user != NULL ||
        is_faster == (++lane->relay.turn % UCT_SHM_RELAY_RETRY < 2)) {
        return false;
    }
    if (iface->relay == 0) {
        iface->relay = (uint32_t)(uct_shm_inbox_claim_large(iface->inbox) + 1);
    }
    /* The count is read first: if the helper still has it, the region still exists. */
    uint64_t ended = __atomic_load_n(&lane->peer->inbox->regions_ended, __ATOMIC_ACQUIRE);
    if (iface->relay == 0 || (rma->remote.key != 0 && !uct_shm_region_allows(lane, is_put, rma))) {
        return false;
    }
    uct_shm_relay_t *relay = uct_shm_relay_at(iface->inbox, iface->relay);
    relay->regions_ended   = ended;
    relay->written = relay->read = 0;
    iface->relay_user            = lane;
    return true;
}

void uct_shm_relay_let_go(const uct_shm_lane_t *lane)
{
    if (uct_shm_lane_iface(lane)->relay_user == lane) {
        uct_shm_lane_iface(lane)->relay_user = NULL;
    }
}

void uct_shm_relay_note_cost(uct_shm_lane_t *lane, bool is_relayed, size_t length, ucs_time_t spent)
{
    uint64_t cost   = ucs_min(spent * UCS_KIB / (length / UCS_KIB), UINT32_MAX);
    uint32_t *known = &lane->relay.cost[is_relayed];

    /* An interrupt only ever adds time, so one slow transfer counts for little. */
    *known = (uint32_t)(*known == 0 ? cost : ucs_min(cost, (uint64_t)*known + *known / 8));
}

static bool uct_shm_relay_await(const uint64_t *count, uint64_t wanted)
{
    for (ucs_time_t limit = 0; __atomic_load_n(count, __ATOMIC_ACQUIRE) < wanted;) {
        if (!uct_shm_is_patient(&limit)) {
            return __atomic_load_n(count, __ATOMIC_ACQUIRE) >= wanted;
        }
    }
    return true;
}

static bool uct_shm_relay_pump(uct_shm_relay_t *relay, bool writes, char *buffer, size_t length)
{
    for (uint64_t i = 0; i * UCT_SHM_RELAY_PIECE < length; i++) {
        char *own   = buffer + i * UCT_SHM_RELAY_PIECE;
        char *piece = relay->pieces[i % UCT_SHM_RELAY_PIECES];
        if (writes ? i >= UCT_SHM_RELAY_PIECES &&
                         !uct_shm_relay_await(&relay->read, i + 1 - UCT_SHM_RELAY_PIECES)
                   : !uct_shm_relay_await(&relay->written, i + 1)) {
            return false;
        }
        size_t size = ucs_min(UCT_SHM_RELAY_PIECE, length - i * UCT_SHM_RELAY_PIECE);
        memcpy(writes ? piece : own, writes ? own : piece, size);
        if (!writes && ucs_shared_lines_are_slow()) {
            uct_shm_take_lines(piece, size);
        }
        __atomic_store_n(writes ? &relay->written : &relay->read, i + 1, __ATOMIC_RELEASE);
    }
    return true;
}

bool uct_shm_relay_lead(const uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma)
{
    const uct_shm_iface_t *iface = uct_shm_lane_iface(lane);

    return uct_shm_relay_pump(uct_shm_relay_at(iface->inbox, iface->relay), is_put, rma->buffer,
                              rma->length);
}

bool uct_shm_relay_help(const uct_shm_lane_t *lane, const uct_shm_job_t *job)
{
    const uct_shm_inbox_t *own = uct_shm_lane_iface(lane)->inbox;
    uint32_t number            = __atomic_load_n(&job->relay, __ATOMIC_RELAXED);

    if (number - 1 >= UCT_SHM_LARGE_RINGS) {
        return false;
    }
    uct_shm_relay_t *relay = uct_shm_relay_at(lane->peer->inbox, number);
    return relay->regions_ended == __atomic_load_n(&own->regions_ended, __ATOMIC_ACQUIRE) &&
           uct_shm_relay_pump(relay, !job->to_helper, (char *)job->helper_address, job->length);
}
