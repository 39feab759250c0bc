/* Whether messages of middle size reach a peer sooner through its ring than by cross-memory copy.
 * Between cores that share a cache they do, by up to three times; between others it depends on
 * whether the data was just written. So each second a busy lane tries both on its own traffic.
 *
 * Only a sender that helps with its copies takes part. One that computes meanwhile is better off
 * leaving them to the receiver. */
#include "shm.h"

/* Enough copies for a steady figure, and more than a passing all-to-all brings. */
#define UCT_SHM_TRIAL_BYTES (2 * UCS_MIB)

/* By this many, slow records must outnumber fast ones: page faults slow a new ring's first lap. */
#define UCT_SHM_TRIAL_DOUBTS 8

void uct_shm_trial_reset(uct_shm_lane_t *lane)
{
    lane->trial             = (uct_shm_trial_t){0};
    lane->super.eager_limit = 0;
}

void uct_shm_trial_note_help(uct_shm_lane_t *lane, size_t length, ucs_time_t spent)
{
    uct_shm_trial_t *trial = &lane->trial;
    size_t limit           = lane->super.iface->max_eager_limit;

    if (length >= limit || trial->copied_bytes >= UCT_SHM_TRIAL_BYTES) {
        return;
    }
    trial->copied_bytes += length;
    trial->copy_time += spent;
    if (trial->copied_bytes >= UCT_SHM_TRIAL_BYTES && uct_shm_tx_enlarge(lane)) {
        lane->super.eager_limit = (uint32_t)limit;
    }
}

void uct_shm_trial_note_record(uct_shm_lane_t *lane, size_t length, ucs_time_t spent)
{
    uct_shm_trial_t *trial = &lane->trial;

    if (spent * trial->copied_bytes <= trial->copy_time * length) {
        trial->doubts -= trial->doubts > 0;
    } else if (++trial->doubts == UCT_SHM_TRIAL_DOUBTS) {
        lane->super.eager_limit = 0;
    }
}
