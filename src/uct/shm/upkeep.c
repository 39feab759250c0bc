/* What goes by the clock: cooling idle rings, looking for dead peers, giving memory back; and
 * sleep. */
#include "cell.h"
#include "progress.h"
#include "ring.h"
#include "wake.h"

#define UCT_SHM_STANDBY_PERIOD UCS_MSEC
#define UCT_SHM_CHECK_PERIOD   (25 * UCS_MSEC) /* for peers whose failure is handled */
#define UCT_SHM_SWEEP_PERIOD   UCS_SEC

static void uct_shm_cool_idle_lanes(uct_shm_iface_t *iface)
{
    unsigned staying = iface->num_hot;

    for (unsigned i = iface->num_hot; i-- > 0;) {
        uct_shm_lane_t *lane = iface->hot[i];
        bool idle =
            lane->rx.sequence == lane->rx.sequence_at_tick && !uct_shm_lane_has_record(lane);
        lane->rx.sequence_at_tick = lane->rx.sequence;
        if (!idle || staying <= UCT_SHM_ALWAYS_HOT) {
            continue;
        }
        staying--;
        if (lane->rx.heat == UCT_SHM_COOLING) {
            uct_shm_lane_cool(lane);
        } else {
            uct_shm_lane_set_heat(lane, UCT_SHM_COOLING);
        }
    }
}

static bool uct_shm_lane_needs_slot(const uct_shm_lane_t *lane)
{
    return lane->tx.slot == NULL && lane->failure == UCS_OK;
}

static unsigned uct_shm_check_peers(uct_shm_iface_t *iface, ucs_time_t now, bool all)
{
    unsigned count = 0;

    ucs_list_for_each(uct_shm_lane_t, lane, &iface->lanes, link) {
        if (all) {
            uct_shm_view_close(&lane->reserve_view);
            uct_shm_cells_let_go(lane);
        }
        if (lane->peer == NULL || lane->peer_dead ||
            !(all || lane->super.watched || uct_shm_lane_needs_slot(lane))) {
            continue;
        }
        lane->peer_dead = !uct_shm_inbox_is_alive(lane->head_view, now);
        if (lane->peer_dead ||
            (lane->failure == UCS_OK && lane->rx.slot == NULL && lane->tx.slot != NULL &&
             __atomic_load_n(&lane->tx.slot->receiver_closed, __ATOMIC_RELAXED))) {
            uct_shm_lane_break(lane, UCS_ERR_CONNECTION_RESET);
            count++;
        } else if (uct_shm_lane_needs_slot(lane)) {
            uct_shm_lane_retry(lane, ++lane->tx.retries > 2);
            if (!uct_shm_lane_needs_slot(lane)) {
                uct_shm_lane_wait(lane);
                count++;
            }
        } else if (uct_shm_lane_has_unread(lane)) {
            /* No memory model bounds how late a store may show: this backs up the cooling. */
            uct_shm_inbox_ring_bell(iface->inbox, lane->rx.index);
        }
    }
    return count;
}

unsigned uct_shm_tick(uct_poller_t *poller, ucs_time_t now)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)poller;
    bool sweeps            = now >= iface->next_sweep;
    unsigned count         = 0;

    uct_shm_cool_idle_lanes(iface);
    if (sweeps || now >= iface->next_check) {
        iface->next_check = now + UCT_SHM_CHECK_PERIOD;
        count             = uct_shm_check_peers(iface, now, sweeps);
    }
    if (sweeps) {
        iface->next_sweep = now + UCT_SHM_SWEEP_PERIOD;
        uct_shm_slots_sweep(iface);
        uct_shm_cells_sweep(iface);
        ucs_idtable_trim(&iface->loans);
        ucs_mpool_trim(&iface->transfers);
        ucs_hash_trim(&iface->unjoined);
    }
    if (iface->is_standby && ucs_list_is_empty(&iface->lanes)) {
        uct_poller_deactivate(poller);
        uct_poller_schedule(poller, now + UCT_SHM_STANDBY_PERIOD);
        count += uct_shm_answer_bells(iface);
    } else if (iface->num_hot > UCT_SHM_ALWAYS_HOT) {
        uct_poller_schedule(poller, now + UCT_SHM_COOL_PERIOD);
    } else {
        uct_poller_schedule(poller, ucs_list_is_empty(&iface->lanes) ? iface->next_sweep
                                                                     : iface->next_check);
    }
    return count;
}

/* Whether the peer will wake us for whatever the lane is waiting for. */
static bool uct_shm_lane_may_sleep(uct_shm_lane_t *lane, ucs_time_t *deadline)
{
    if (lane->failure != UCS_OK || lane->tx.slot == NULL || lane->owes_answer) {
        return false;
    }
    if (lane->queue.first != NULL) {
        if (!lane->queue.is_stuck) {
            return false;
        }
        *deadline = ucs_min(*deadline, ucs_time_now() + UCS_MSEC); /* its answer may find no room */
    }
    if (lane->tx.refused_at == NULL) {
        return true;
    }
    (void)__atomic_exchange_n(&lane->tx.slot->wants_room, 1, __ATOMIC_SEQ_CST);
    return !uct_shm_ring_has_room(lane);
}

ucs_status_t uct_shm_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)poller;

    if (!(poller->worker->active & poller->bit)) {
        uct_poller_schedule(poller, 0); /* the next progress call looks at the bells */
    }
    uct_shm_wake_expect(iface);
    ucs_list_for_each(uct_shm_lane_t, lane, &iface->waiting, waiting_link) {
        if (!uct_shm_lane_may_sleep(lane, deadline)) {
            return UCS_ERR_BUSY;
        }
    }
    if (__atomic_load_n(&iface->inbox->summary, __ATOMIC_RELAXED) != 0) {
        return UCS_ERR_BUSY;
    }
    ucs_list_for_each(uct_shm_lane_t, lane, &iface->lanes, link) {
        if (uct_shm_lane_has_unread(lane)) {
            uct_shm_inbox_ring_bell(iface->inbox, lane->rx.index);
            return UCS_ERR_BUSY;
        }
        if (!lane->stopped) {
            *deadline = ucs_min(*deadline, lane->super.watched || uct_shm_lane_needs_slot(lane)
                                               ? iface->next_check
                                               : iface->next_sweep);
        }
    }
    if (uct_shm_cells_have_memory(iface)) {
        *deadline = ucs_min(*deadline, iface->next_sweep);
    }
    return UCS_OK;
}
