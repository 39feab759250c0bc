/* A cell holds one long message, and a record names it. The sender takes the lowest free one of the
 * common banks, so memory grows with what is unread and not with the number of senders. If those
 * are full, it turns to the reserve of its slot.
 *
 * The reader frees the cell, or keeps it for an answer, like a shuttle: its lines are now in that
 * core's cache, where they are written twice as fast. Both ends map the common banks of both
 * inboxes, and such a cell stays in the name of the lane's slot there. */
#ifndef UCT_SHM_CELL_H_
#define UCT_SHM_CELL_H_

#include "lane.h"

typedef struct {
    uct_shm_cell_t cell;
    uint8_t id;     /* of the message */
    uint16_t start; /* of it in the cell */
    uint16_t length;
} uct_shm_cell_record_t;

/* False if no cell is free, and then nothing has happened. */
bool uct_shm_cell_fill(uct_shm_lane_t *lane, const uct_message_t *message, bool may_use_reserve,
                       uct_shm_cell_record_t *record);

/* The message in a cell that the peer has named, or NULL if there can be none such. */
const char *uct_shm_cell_open(uct_shm_lane_t *lane, uct_shm_cell_record_t record);
void uct_shm_cell_close(uct_shm_lane_t *lane, uct_shm_cell_t cell);

void uct_shm_cells_let_go(uct_shm_lane_t *lane); /* of those that it has kept */

/* Frees the cells of a slot whose sender has gone. */
void uct_shm_cells_reclaim(uct_shm_iface_t *iface, unsigned slot);

/* Gives back the memory of banks that have been idle since the last call. */
void uct_shm_cells_sweep(uct_shm_iface_t *iface);
bool uct_shm_cells_have_memory(const uct_shm_iface_t *iface);

#endif
