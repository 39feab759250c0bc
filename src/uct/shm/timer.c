/* What goes by the clock: cooling idle rings, looking for dead peers, and sleep. */
#include "shm.h"

#define UCT_SHM_STANDBY_PERIOD    UCS_MSEC
#define UCT_SHM_CHECK_PERIOD      (25 * UCS_MSEC) /* for peers whose failure is handled */
#define UCT_SHM_FULL_CHECK_PERIOD UCS_SEC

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

static unsigned uct_shm_check_peers(uct_shm_iface_t *iface, ucs_time_t now, bool all)
{
    unsigned count = 0;

    ucs_list_for_each(uct_shm_lane_t, lane, &iface->lanes, link) {
        if (lane->tx.slot == NULL || lane->peer_dead || !(all || lane->super.watched)) {
            continue;
        }
        if (all) {
            uct_shm_trial_reset(lane);
        }
        lane->peer_dead = !uct_shm_inbox_is_alive(lane->peer, now);
        if (lane->peer_dead ||
            (lane->failure == UCS_OK && lane->rx.slot == NULL &&
             __atomic_load_n(&lane->tx.slot->receiver_closed, __ATOMIC_RELAXED))) {
            uct_shm_lane_break(lane, UCS_ERR_CONNECTION_RESET);
            count++;
        } else if (lane->rx.slot != NULL && !lane->stopped && uct_shm_lane_has_record(lane)) {
            /* No memory model bounds how late a store may show: this backs up the cooling. */
            uct_shm_inbox_ring_bell(iface->inbox, (unsigned)(lane->rx.slot - iface->inbox->slots));
        }
    }
    return count;
}

unsigned uct_shm_tick(uct_poller_t *poller, ucs_time_t now)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)poller;
    unsigned count         = 0;

    uct_shm_cool_idle_lanes(iface);
    if (now >= iface->next_check) {
        bool all          = now >= iface->next_full_check;
        iface->next_check = now + UCT_SHM_CHECK_PERIOD;
        count             = uct_shm_check_peers(iface, now, all);
        if (all) {
            iface->next_full_check = now + UCT_SHM_FULL_CHECK_PERIOD;
            uct_shm_sweep_abandoned(iface);
        }
    }
    if (iface->is_standby && ucs_list_is_empty(&iface->lanes)) {
        uct_poller_deactivate(poller);
        uct_poller_schedule(poller, now + UCT_SHM_STANDBY_PERIOD);
        count += uct_shm_answer_bells(iface);
    } else if (iface->num_hot > UCT_SHM_ALWAYS_HOT) {
        uct_poller_schedule(poller, now + UCT_SHM_COOL_PERIOD);
    } else if (!ucs_list_is_empty(&iface->lanes) || iface->num_abandoned > 0) {
        uct_poller_schedule(poller, iface->next_check);
    }
    return count;
}

ucs_status_t uct_shm_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)poller;

    if (!(poller->worker->active & poller->bit)) {
        uct_poller_schedule(poller, 0); /* the next progress call looks at the bells */
    }
    uct_shm_wake_clear(iface);
    (void)__atomic_exchange_n(&iface->inbox->sleeping, 1, __ATOMIC_SEQ_CST);
    ucs_list_for_each(uct_shm_lane_t, lane, &iface->waiting, waiting_link) {
        if (lane->failure != UCS_OK || lane->cma.comp != NULL || lane->cma.backlogged > 0 ||
            lane->tx.wanted == 0) {
            return UCS_ERR_BUSY;
        }
        (void)__atomic_exchange_n(&lane->tx.slot->wants_room, 1, __ATOMIC_SEQ_CST);
        if (uct_shm_tx_has_room(lane)) {
            return UCS_ERR_BUSY;
        }
    }
    if (__atomic_load_n(&iface->inbox->summary, __ATOMIC_RELAXED) != 0) {
        return UCS_ERR_BUSY;
    }
    ucs_list_for_each(uct_shm_lane_t, lane, &iface->lanes, link) {
        if (lane->stopped) {
            continue;
        }
        if (lane->rx.slot != NULL && uct_shm_lane_has_record(lane)) {
            uct_shm_inbox_ring_bell(iface->inbox, (unsigned)(lane->rx.slot - iface->inbox->slots));
            return UCS_ERR_BUSY;
        }
        *deadline = ucs_min(*deadline, lane->super.watched
                                           ? iface->next_check
                                           : ucs_max(iface->next_check, iface->next_full_check));
    }
    return UCS_OK;
}
