/* Whether a sender is better off leaving the copy of a middle-sized message to the receiver. It can
 * be if it computes and never waits, while the receiver keeps up. So can one that blocks, where the
 * ring is slow and the receiver's cache still holds the data. Such a lane times a round of its
 * sends each way, and stays with the faster. */
#include "shm.h"

#include <ucs/sys/copy.h>

#define UCT_SHM_OFFLOAD_ROUND  16   /* sends */
#define UCT_SHM_OFFLOAD_DOUBTS 3    /* by this many, slow rounds must outnumber fast ones */
#define UCT_SHM_OFFLOAD_TERM   256  /* rounds, until the ring is timed again */
#define UCT_SHM_OFFLOAD_REST   1024 /* rounds after a loss, at most: each doubles it */

/* With more time than this between two sends, their copies do not matter. */
#define UCT_SHM_OFFLOAD_MAX_GAP (50 * UCS_USEC)

static void uct_shm_offload_consider(uct_shm_lane_t *lane, ucs_time_t span, bool is_blocking)
{
    uct_shm_offload_t *offload = &lane->offload;
    bool never_waits           = offload->idle_polls == uct_shm_lane_iface(lane)->idle_polls;

    if (offload->rounds_left > 0) {
        offload->rounds_left--;
    } else if (span < UCT_SHM_OFFLOAD_ROUND * UCT_SHM_OFFLOAD_MAX_GAP &&
               (lane->super.caps & UCT_LANE_CAP_GET) &&
               (is_blocking || (never_waits && uct_shm_tx_is_drained(lane)))) {
        offload->ring_span   = span;
        offload->rounds_left = UCT_SHM_OFFLOAD_TERM;
        offload->doubts      = 0;
    }
}

/* A round that takes less than half as long shows only that the program has moved on. */
static void uct_shm_offload_review(uct_shm_offload_t *offload, ucs_time_t span)
{
    if (span <= offload->ring_span && span > offload->ring_span / 2) {
        offload->doubts -= offload->doubts > 0;
    } else {
        offload->doubts++;
    }
    if (offload->doubts == UCT_SHM_OFFLOAD_DOUBTS) {
        offload->ring_span   = 0;
        offload->rest        = (uint16_t)ucs_min(2u * offload->rest + 4, UCT_SHM_OFFLOAD_REST);
        offload->rounds_left = offload->rest;
    } else if (--offload->rounds_left == 0) {
        offload->ring_span = 0;
        offload->rest      = 0;
    }
}

bool uct_shm_prefers_get(uct_lane_t *base, size_t length, bool is_blocking)
{
    uct_shm_lane_t *lane       = (uct_shm_lane_t *)base;
    uct_shm_offload_t *offload = &lane->offload;

    if (is_blocking ? length < UCT_SHM_MIN_JOB || !ucs_copy_waits_for_lines()
                    : length < UCT_SHM_MIN_GET) {
        return false;
    }
    if (++offload->sends % UCT_SHM_OFFLOAD_ROUND == 0) {
        ucs_time_t now = ucs_time_now();
        if (offload->ring_span == 0) {
            uct_shm_offload_consider(lane, now - offload->round_start, is_blocking);
        } else {
            uct_shm_offload_review(offload, now - offload->round_start);
        }
        offload->round_start = now;
        offload->idle_polls  = uct_shm_lane_iface(lane)->idle_polls;
    }
    return offload->ring_span != 0;
}
