/* The helper's side of a job. */
#include "shm.h"

/* Like a cross-memory copy, this holds up the leader's close, which would free the relay. */
static void uct_shm_job_help_relay(uct_shm_lane_t *lane, uct_shm_job_t *job)
{
    job->failed = !uct_shm_guard_enter(lane) || !uct_shm_relay_help(lane, job);
    uct_shm_guard_leave(lane);
    __atomic_add_fetch(&job->helped, 1, __ATOMIC_RELEASE);
}

static void uct_shm_job_help_parts(uct_shm_lane_t *lane, uct_shm_job_t *job)
{
    unsigned count   = __atomic_load_n(&job->parts, __ATOMIC_RELAXED);
    size_t sent      = job->length;
    ucs_time_t start = ucs_time_now();
    bool copied      = count <= UCT_SHM_JOB_PARTS && uct_shm_guard_enter(lane) &&
                  uct_shm_cma_parts(lane, true, lane->rx.slot->parts, count) == UCS_OK;

    uct_shm_guard_leave(lane);
    job->failed = !copied;
    __atomic_add_fetch(&job->helped, 1, __ATOMIC_RELEASE);
    ucs_time_t spent = ucs_time_now() - start;
    for (unsigned i = 0; copied && i < count; i++) {
        uct_shm_trial_note_help(lane, sent / count, spent / count);
    }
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
        if (job->parts != 0) {
            uct_shm_job_help_parts(lane, job);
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
