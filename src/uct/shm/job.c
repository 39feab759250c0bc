/* A long get or put as a job for both processes. One core cannot saturate the memory system, so a
 * peer that is polling anyway copies a part; one that is computing loses nothing. */
#include "shm.h"

#define UCT_SHM_MAX_CHUNK (512 * UCS_KIB)
/* What the leader copies while its call for help travels. */
#define UCT_SHM_HEAD_START (4 * UCS_KIB)

#define UCT_SHM_MAX_UNHELPED 6 /* from then on, one short copy in 17 asks for help */

/* A peer that is polling has taken a job by then. */
#define UCT_SHM_TAKE_UP_TIME (3 * UCS_USEC)

/* Returns the chunk's index, or -1 if none is left. */
static int64_t uct_shm_job_claim(uct_shm_job_t *job, bool from_front)
{
    uint64_t seen = __atomic_load_n(&job->unclaimed, __ATOMIC_RELAXED);

    while (seen >> 32 < (uint32_t)seen) {
        if (__atomic_compare_exchange_n(&job->unclaimed, &seen,
                                        from_front ? seen + UCS_BIT(32) : seen - 1, false,
                                        __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
            return from_front ? (int64_t)(seen >> 32) : (int64_t)(uint32_t)seen - 1;
        }
    }
    return -1;
}

/* Like a cross-memory copy, this holds up the leader's close, which would free the relay. */
static void uct_shm_job_help_relay(uct_shm_lane_t *lane, uct_shm_job_t *job)
{
    job->failed = !uct_shm_guard_enter(lane) || !uct_shm_relay_help(lane, job);
    uct_shm_guard_leave(lane);
    __atomic_add_fetch(&job->helped, 1, __ATOMIC_RELEASE);
}

void uct_shm_job_help(uct_shm_lane_t *lane)
{
    uct_shm_job_t *job = &lane->rx.slot->job;
    int64_t index;

    if (lane->failure != UCS_OK || lane->super.watched || !uct_shm_cma_prove(lane)) {
        return;
    }
    while ((index = uct_shm_job_claim(job, false)) >= 0) {
        if (job->relay != 0) {
            uct_shm_job_help_relay(lane, job);
            return;
        }
        size_t offset    = (size_t)index * job->chunk;
        ucs_time_t start = ucs_time_now();
        size_t sent      = job->to_helper ? 0 : job->length;
        bool copied =
            offset < job->length &&
            uct_shm_cma_guarded(lane, !job->to_helper, (void *)(job->helper_address + offset),
                                job->leader_address + offset,
                                ucs_min(job->chunk, job->length - offset)) == UCS_OK;
        job->failed |= !copied;
        __atomic_add_fetch(&job->helped, 1, __ATOMIC_RELEASE);
        if (!copied) {
            return;
        }
        if (sent > 0) {
            uct_shm_trial_note_help(lane, sent, ucs_time_now() - start);
        }
    }
}

static bool uct_shm_job_is_over(const uct_shm_lane_t *lane)
{
    return __atomic_load_n(&lane->tx.slot->job.helped, __ATOMIC_ACQUIRE) == lane->cma.helper_chunks;
}

static ucs_status_t uct_shm_job_finish(uct_shm_lane_t *lane)
{
    const uct_rma_t *rma = &lane->cma.rma;
    ucs_status_t status  = lane->cma.status;
    bool is_relayed      = uct_shm_lane_iface(lane)->relay_user == lane;

    uct_shm_relay_let_go(lane);
    if (status == UCS_OK && (lane->tx.slot->job.failed || lane->cma.must_redo) &&
        lane->cma.done < rma->length) {
        lane->cma.no_helper = !is_relayed;
        status              = uct_shm_cma_part(lane, lane->cma.is_put, rma, lane->cma.done,
                                               rma->length - lane->cma.done);
    }
    return uct_shm_cma_verdict(lane, lane->cma.is_put, rma, status);
}

bool uct_shm_job_progress(uct_shm_lane_t *lane)
{
    uct_completion_t *comp = lane->cma.comp;
    ucs_status_t status    = lane->failure;

    if (lane->closing || lane->peer_dead) {
        if (uct_shm_lane_is_in_use(lane)) {
            return false;
        }
    } else if (uct_shm_job_is_over(lane)) {
        status = uct_shm_job_finish(lane);
    } else {
        return false;
    }
    uct_shm_relay_let_go(lane);
    lane->cma.comp = NULL;
    uct_completion_done(comp, status);
    return true;
}

/* Offers the job in lane->cma; the first `kept` chunks are not to be claimed. */
static void uct_shm_job_offer(uct_shm_lane_t *lane, size_t chunk, uint64_t kept, uint32_t chunks,
                              uint32_t relay)
{
    uct_shm_job_t *job = &lane->tx.slot->job;

    job->leader_address = (uintptr_t)lane->cma.rma.buffer;
    job->helper_address = lane->cma.rma.remote.address;
    job->length         = lane->cma.rma.length;
    job->chunk          = chunk;
    job->to_helper      = lane->cma.is_put;
    job->relay          = relay;
    job->helped = job->failed = 0;
    __atomic_store_n(&job->unclaimed, kept << 32 | chunks, __ATOMIC_RELEASE);
    uct_shm_tx_ask_help(lane);
}

/* False if the peer did not take it up, and nothing has happened. */
static bool uct_shm_job_relay(uct_shm_lane_t *lane)
{
    uct_shm_job_t *job   = &lane->tx.slot->job;
    const uct_rma_t *rma = &lane->cma.rma;
    ucs_time_t limit     = ucs_time_now() + UCT_SHM_TAKE_UP_TIME;

    uct_shm_job_offer(lane, rma->length, 0, 1, uct_shm_lane_iface(lane)->relay);
    while (__atomic_load_n(&job->unclaimed, __ATOMIC_RELAXED) != 0 && ucs_time_now() < limit) {
        ucs_cpu_relax();
    }
    if (uct_shm_job_claim(job, true) >= 0) {
        uct_shm_relay_let_go(lane);
        return false;
    }
    lane->cma.helper_chunks = 1;
    lane->cma.must_redo     = !uct_shm_relay_lead(lane, lane->cma.is_put, rma);
    return true;
}

static void uct_shm_job_share(uct_shm_lane_t *lane)
{
    const uct_rma_t *rma = &lane->cma.rma;
    size_t pairs         = (rma->length - 1) / (2 * UCT_SHM_MAX_CHUNK) + 1;
    size_t chunk =
        ucs_align_up((rma->length - 1) / (2 * pairs) + 1 + UCT_SHM_HEAD_START, 4 * UCS_KIB);
    uint32_t chunks = (uint32_t)((rma->length - 1) / chunk + 1);
    uint32_t ours   = 0;

    uct_shm_job_offer(lane, chunk, 1, chunks, 0);
    do {
        size_t length = ucs_min(chunk, rma->length - lane->cma.done);
        if (lane->cma.status == UCS_OK) {
            lane->cma.status =
                uct_shm_cma_part(lane, lane->cma.is_put, rma, lane->cma.done, length);
        }
        lane->cma.done += length;
    } while (++ours < chunks && uct_shm_job_claim(&lane->tx.slot->job, true) >= 0);
    lane->cma.helper_chunks = chunks - ours;
    lane->cma.was_helped    = ours < chunks;
    /* A peer that computes, or shares our core, only costs us the second system call. */
    lane->cma.unhelped =
        ours == 2 && chunks == 2 ? ucs_min(lane->cma.unhelped + 1, UCT_SHM_MAX_UNHELPED) : 0;
    lane->cma.alone = (uint8_t)(UCS_BIT(lane->cma.unhelped) / 4);
}

bool uct_shm_job_is_worthwhile(uct_shm_lane_t *lane, size_t length)
{
    if (length < UCT_SHM_MIN_JOB || lane->super.watched || lane->cma.no_helper ||
        lane->cma.comp != NULL) {
        return false;
    }
    if (lane->cma.alone > 0 && length < UCT_SHM_MAX_CHUNK) {
        lane->cma.alone--;
        return false;
    }
    return true;
}

ucs_status_t uct_shm_job_lead(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma,
                              uct_completion_t *comp)
{
    /* A shorter rendezvous has the ring itself to try. */
    bool may_relay   = rma->remote.key != 0 || rma->length >= lane->super.iface->max_eager_limit;
    ucs_time_t start = may_relay ? ucs_time_now() : 0;

    lane->cma.rma       = *rma;
    lane->cma.is_put    = is_put;
    lane->cma.status    = UCS_OK;
    lane->cma.done      = 0;
    lane->cma.must_redo = false;
    bool is_relayed =
        may_relay && uct_shm_relay_choose(lane, is_put, rma) && uct_shm_job_relay(lane);
    if (!is_relayed) {
        uct_shm_job_share(lane);
    }
    /* A chunk from main memory outlasts the usual patience, and once this call has returned, the
     * copies that are queued behind it get no help. So a long job is worth a longer wait. */
    ucs_time_t now   = may_relay ? ucs_time_now() : 0;
    ucs_time_t limit = may_relay ? now + UCT_SHM_HELPER_PATIENCE + (now - start) / 2 : 0;
    while (!uct_shm_job_is_over(lane)) {
        if (!uct_shm_is_patient(&limit)) {
            lane->cma.was_helped = false;
            lane->cma.comp       = comp;
            uct_shm_lane_wait(lane);
            return UCS_INPROGRESS;
        }
    }

    ucs_status_t status = uct_shm_job_finish(lane);
    if (may_relay) {
        uct_shm_relay_note_cost(lane, is_relayed, rma->length, ucs_time_now() - start);
    }
    return status;
}
