/* A cell holds one long message, and a record names it. The sender takes the lowest free one of the
 * common banks, so memory grows with what is unread and not with the number of senders. If those
 * are full, it turns to the reserve of its slot. The receiver frees a cell once it has read it. */
#ifndef UCT_SHM_CELL_H_
#define UCT_SHM_CELL_H_

#include "lane.h"

typedef struct {
    uint8_t bank;
    uint8_t index;
    uint8_t id;    /* of the message */
    uint8_t start; /* of it in the cell */
    uint32_t length;
} uct_shm_cell_t;

/* False if no cell is free, and then nothing has happened. */
bool uct_shm_cell_fill(uct_shm_lane_t *lane, const uct_message_t *message, bool may_use_reserve,
                       uct_shm_cell_t *cell);

/* The message in a cell that the peer has named, or NULL if there can be none such. */
const char *uct_shm_cell_open(uct_shm_lane_t *lane, uct_shm_cell_t cell);

/* Pairs with the acquire in uct_shm_bank_take. */
UCS_INLINE void uct_shm_cell_free(uct_shm_inbox_t *inbox, uct_shm_cell_t cell)
{
    __atomic_store_n(&inbox->holders[cell.bank][cell.index], 0, __ATOMIC_RELEASE);
}

/* Frees the cells of a slot whose sender has gone. */
void uct_shm_cells_reclaim(uct_shm_iface_t *iface, unsigned slot);

/* Gives back the memory of banks that have been idle since the last call. */
void uct_shm_cells_sweep(uct_shm_iface_t *iface);
bool uct_shm_cells_have_memory(const uct_shm_iface_t *iface);

#endif
