#include "shuttle.h"

/* Shuttles are used only by lanes that are mutual. At least one end sees that as it joins, and each
 * shuttle's first turn goes to whichever claims it. */
void uct_shm_shuttles_join(uct_shm_lane_t *lane)
{
    static const uint64_t unwritten;
    uct_shm_slot_t *ours = lane->tx.slot, *theirs = lane->rx.slot;

    if (ours == NULL || ours == theirs) {
        lane->shuttles[0].line = lane->shuttles[1].line = (uint64_t *)&unwritten;
        return;
    }
    __atomic_store_n(&theirs->reader, lane->serial, __ATOMIC_SEQ_CST);
    bool is_mutual = uct_shm_lane_is_mutual(lane);
    for (unsigned i = 0; i < ucs_array_size(lane->shuttles); i++) {
        uct_shm_slot_t *home   = i == 0 ? ours : theirs;
        lane->shuttles[i].line = home->shuttle;
        if (is_mutual && lane->failure == UCS_OK &&
            !__atomic_exchange_n(&home->shuttle_claimed, 1, __ATOMIC_RELAXED)) {
            uct_shm_shuttle_keep(lane, &lane->shuttles[i]);
        }
    }
}

bool uct_shm_shuttles_deliver(uct_shm_lane_t *lane)
{
    for (unsigned i = 0; i < ucs_array_size(lane->shuttles); i++) {
        if (uct_shm_shuttle_has_record(&lane->shuttles[i]) &&
            uct_shm_shuttle_deliver(lane, &lane->shuttles[i])) {
            return true;
        }
    }
    return false;
}
