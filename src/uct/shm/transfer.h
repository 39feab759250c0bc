/* A lane's puts and gets, from their origin's side. They wait in one queue and end in its order.
 *
 * Pieces go to the peer as errands, from the front of each transfer. The origin copies from the
 * back, by the kernel: its half of a long one, and whatever a peer that is away leaves over.
 *
 * There is no put_inject: a put that we had recalled could land after the peer has read a later
 * message, so none is called done before it is in place. */
#ifndef UCT_SHM_TRANSFER_H_
#define UCT_SHM_TRANSFER_H_

#include "lane.h"

void uct_shm_transfers_init(uct_shm_iface_t *iface);

ucs_status_t uct_shm_get(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp);
ucs_status_t uct_shm_put(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp);

void uct_shm_answer_handle(uct_shm_lane_t *lane, const char *body, size_t length);

/* Returns the number of events. The wait for an errand counts as one until it is overdue, so that
 * the caller neither yields nor sleeps before we have finished alone. */
unsigned uct_shm_transfers_progress(uct_shm_lane_t *lane);

#endif
