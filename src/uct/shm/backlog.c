/* Rendezvous gets of middle size that come in a run. A system call and a call for help take a good
 * part of the time of one such copy, so they wait for the end of the progress call, and go in
 * groups that pay for each once. */
#include "shm.h"

#include <stdlib.h>

#define UCT_SHM_BACKLOG_GETS 64 /* what one look at a ring can bring */

/* Beyond this, a group saves nothing more, and only keeps its first message waiting. */
#define UCT_SHM_GROUP_BYTES (512 * UCS_KIB)

typedef struct {
    uct_rma_t rma;
    uct_completion_t *comp;
} uct_shm_get_t;

struct uct_shm_backlog {
    uct_completion_t comp; /* of the group's job */
    uct_shm_lane_t *lane;
    unsigned first;
    unsigned grouped; /* from the first on */
    uct_shm_get_t gets[UCT_SHM_BACKLOG_GETS];
};

static uct_shm_get_t *uct_shm_backlog_at(uct_shm_backlog_t *backlog, unsigned index)
{
    return &backlog->gets[(backlog->first + index) % UCT_SHM_BACKLOG_GETS];
}

/* A group that failed is copied again one by one, so that each get has a result of its own. */
static void uct_shm_backlog_end_group(uct_completion_t *comp)
{
    uct_shm_backlog_t *backlog = ucs_container_of(comp, uct_shm_backlog_t, comp);
    uct_shm_lane_t *lane       = backlog->lane;

    for (; backlog->grouped > 0; backlog->grouped--) {
        uct_shm_get_t get   = *uct_shm_backlog_at(backlog, 0);
        ucs_status_t status = lane->failure;
        if (status == UCS_OK) {
            status = comp->status == UCS_OK
                         ? UCS_OK
                         : uct_shm_cma_part(lane, false, &get.rma, 0, get.rma.length);
            status = uct_shm_cma_verdict(lane, false, &get.rma, status);
        }
        backlog->first++;
        lane->cma.backlogged--;
        uct_completion_done(get.comp, status);
    }
}

bool uct_shm_backlog_add(uct_shm_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    if (rma->remote.key != 0 || rma->length > UCT_SHM_GROUP_BYTES / 2 || lane->super.watched ||
        lane->rx.slot == NULL || lane->cma.backlogged == UCT_SHM_BACKLOG_GETS ||
        (lane->cma.backlogged == 0 && !uct_shm_lane_has_record(lane))) {
        return false;
    }
    if (lane->cma.backlog == NULL) {
        lane->cma.backlog = calloc(1, sizeof(*lane->cma.backlog));
        if (lane->cma.backlog == NULL) {
            return false;
        }
        lane->cma.backlog->lane = lane;
    }
    *uct_shm_backlog_at(lane->cma.backlog, lane->cma.backlogged++) = (uct_shm_get_t){*rma, comp};
    uct_shm_lane_wait(lane);
    return true;
}

/* Returns how many of the oldest gets it has described in `parts`. */
static unsigned uct_shm_backlog_group(const uct_shm_lane_t *lane, uct_shm_part_t *parts)
{
    unsigned count = 0;

    for (size_t bytes = 0;
         count < ucs_min(lane->cma.backlogged, UCT_SHM_JOB_PARTS) && bytes < UCT_SHM_GROUP_BYTES;
         count++) {
        const uct_rma_t *rma = &uct_shm_backlog_at(lane->cma.backlog, count)->rma;
        parts[count] = (uct_shm_part_t){(uintptr_t)rma->buffer, rma->remote.address, rma->length};
        bytes += rma->length;
    }
    return count;
}

unsigned uct_shm_backlog_progress(uct_shm_lane_t *lane)
{
    uct_shm_backlog_t *backlog = lane->cma.backlog;
    unsigned count             = 0;

    while (lane->cma.backlogged > 0 && lane->cma.comp == NULL) {
        uct_shm_part_t parts[UCT_SHM_JOB_PARTS];
        ucs_status_t status = lane->failure;
        backlog->comp       = (uct_completion_t){uct_shm_backlog_end_group, 1, UCS_OK};
        backlog->grouped    = uct_shm_backlog_group(lane, parts);
        count += backlog->grouped;
        if (status == UCS_OK) {
            status = uct_shm_job_lead_parts(lane, parts, backlog->grouped, &backlog->comp);
        }
        if (status != UCS_INPROGRESS) {
            uct_completion_done(&backlog->comp, status);
        }
    }
    return count;
}
