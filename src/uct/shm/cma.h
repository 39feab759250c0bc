/* Cross-memory copies, and the checks that keep one out of memory that its owner has taken back. */
#ifndef UCT_SHM_CMA_H_
#define UCT_SHM_CMA_H_

#include "lane.h"

#include <sys/uio.h>

#define UCT_SHM_BATCH_PARTS 64

/* What one system call copies. */
typedef struct {
    bool is_put;
    bool is_for_peer;  /* the peer's transfer: its close waits even for a read */
    bool may_step_out; /* of the worker, during the call */
    uint64_t region;   /* the key of the one that holds every part, or 0 */
    uint64_t *gate;    /* while it is held */
    uint64_t low, high;
    size_t length;
    unsigned count;
    struct iovec local[1 + UCT_SHM_BATCH_PARTS]; /* the first pair is for the proof */
    struct iovec remote[1 + UCT_SHM_BATCH_PARTS];
} uct_shm_batch_t;

void uct_shm_batch_init(uct_shm_batch_t *batch, bool is_put, uint64_t region);
void uct_shm_batch_add(uct_shm_batch_t *batch, void *local, uint64_t remote, size_t length);

/* Returns how many bytes were copied, in the order of the parts. If the peer has gone, the lane
 * breaks; if it is closed to such copies, the lane loses that capability. */
size_t uct_shm_batch_copy(uct_shm_lane_t *lane, uct_shm_batch_t *batch);

#endif
