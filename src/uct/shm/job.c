/* A long get or put as a job for both processes. One core cannot saturate the memory system, so a
 * peer that is polling anyway copies a part; one that is computing loses nothing. */
#include "shm.h"

#define UCT_SHM_MAX_CHUNK (512 * UCS_KIB)
/* What the leader copies while its call for help travels. */
#define UCT_SHM_HEAD_START (4 * UCS_KIB)

#define UCT_SHM_MAX_UNHELPED 6 /* from then on, one short copy in 17 asks for help */

/* A peer that is polling has taken a job by then. */
#define UCT_SHM_TAKE_UP_TIME (3 * UCS_USEC)

int64_t uct_shm_job_claim(uct_shm_job_t *job, bool from_front)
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

static bool uct_shm_job_is_over(const uct_shm_lane_t *lane)
{
    return __atomic_load_n(&lane->tx.slot->job.helped, __ATOMIC_ACQUIRE) == lane->cma.helper_chunks;
}

static ucs_status_t uct_shm_job_finish(uct_shm_lane_t *lane)
{
    const uct_rma_t *rma = &lane->cma.rma;
    ucs_status_t status  = lane->cma.status;
    bool is_relayed      = uct_shm_lane_iface(lane)->relay_user == lane;

    if (lane->cma.parts != 0) {
        lane->cma.no_helper = status == UCS_OK && lane->tx.slot->job.failed;
        return lane->cma.no_helper ? UCS_ERR_UNSUPPORTED : status;
    }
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
    job->parts          = lane->cma.parts;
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

/* A peer that computes, or shares our core, only costs us the second system call. */
static void uct_shm_job_back_off(uct_shm_lane_t *lane, bool asked_in_vain)
{
    lane->cma.unhelped = asked_in_vain ? ucs_min(lane->cma.unhelped + 1, UCT_SHM_MAX_UNHELPED) : 0;
    lane->cma.alone    = (uint8_t)(UCS_BIT(lane->cma.unhelped) / 4);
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
    uct_shm_job_back_off(lane, ours == 2 && chunks == 2);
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

/* False if the helper is overdue, and progress is to complete the job. */
static bool uct_shm_job_await(uct_shm_lane_t *lane, ucs_time_t limit, uct_completion_t *comp)
{
    while (!uct_shm_job_is_over(lane)) {
        if (!uct_shm_is_patient(&limit)) {
            lane->cma.was_helped = false;
            lane->cma.comp       = comp;
            uct_shm_lane_wait(lane);
            return false;
        }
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
    lane->cma.parts     = 0;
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
    if (!uct_shm_job_await(lane, limit, comp)) {
        return UCS_INPROGRESS;
    }

    ucs_status_t status = uct_shm_job_finish(lane);
    if (may_relay) {
        uct_shm_relay_note_cost(lane, is_relayed, rma->length, ucs_time_now() - start);
    }
    return status;
}

/* Cuts the helper's share off the end of a part. Always the same end, so that a buffer that is used
 * again finds its lines where they were. */
static uct_shm_part_t uct_shm_part_split(uct_shm_part_t *part, size_t head_start)
{
    size_t whole = part->length;

    part->length = ucs_min(whole, ucs_align_up(whole / 2 + head_start, UCT_SHM_LINE));
    return (uct_shm_part_t){part->leader_address + part->length,
                            part->helper_address + part->length, whole - part->length};
}

ucs_status_t uct_shm_job_lead_parts(uct_shm_lane_t *lane, uct_shm_part_t *parts, unsigned count,
                                    uct_completion_t *comp)
{
    uct_shm_part_t ends[UCT_SHM_JOB_PARTS];
    size_t length = 0;

    for (unsigned i = 0; i < count; i++) {
        length += parts[i].length;
    }
    if (!uct_shm_job_is_worthwhile(lane, length)) {
        return uct_shm_cma_parts(lane, false, parts, count);
    }
    for (unsigned i = 0; i < count; i++) {
        lane->tx.slot->parts[i] = ends[i] =
            uct_shm_part_split(&parts[i], UCT_SHM_HEAD_START / count);
    }
    lane->cma.rma    = (uct_rma_t){.length = length};
    lane->cma.is_put = false;
    lane->cma.parts  = (uint8_t)count;
    uct_shm_job_offer(lane, length, 0, 1, 0);
    lane->cma.status        = uct_shm_cma_parts(lane, false, parts, count);
    lane->cma.was_helped    = uct_shm_job_claim(&lane->tx.slot->job, true) < 0;
    lane->cma.helper_chunks = lane->cma.was_helped;
    uct_shm_job_back_off(lane, !lane->cma.was_helped);
    if (!lane->cma.was_helped && lane->cma.status == UCS_OK) {
        lane->cma.status = uct_shm_cma_parts(lane, false, ends, count);
    }
    return uct_shm_job_await(lane, 0, comp) ? uct_shm_job_finish(lane) : UCS_INPROGRESS;
}
