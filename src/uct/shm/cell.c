#include "cell.h"

#include <ucs/sys/copy.h>

#include <sys/mman.h>

#define UCT_SHM_HELD_BY_OWNER UINT16_MAX
#define UCT_SHM_BANK_TERM     2 /* sweeps */

static unsigned uct_shm_reserve_of(unsigned slot)
{
    return UCT_SHM_COMMON_BANKS + slot % UCT_SHM_RESERVES;
}

static int uct_shm_bank_take(uct_shm_inbox_t *inbox, unsigned bank, uint16_t holder)
{
    uint16_t *holders = inbox->holders[bank];

    for (int i = 0; i < UCT_SHM_BANK_CELLS; i++) {
        uint16_t nobody = 0;
        if (__atomic_load_n(&holders[i], __ATOMIC_RELAXED) == 0 &&
            __atomic_compare_exchange_n(&holders[i], &nobody, holder, false, __ATOMIC_ACQUIRE,
                                        __ATOMIC_RELAXED)) {
            return i;
        }
    }
    return -1;
}

/* Returns how many cells that holder had. */
static unsigned uct_shm_bank_release(uct_shm_inbox_t *inbox, unsigned bank, uint16_t holder)
{
    unsigned count = 0;

    for (unsigned i = 0; i < UCT_SHM_BANK_CELLS; i++) {
        if (__atomic_load_n(&inbox->holders[bank][i], __ATOMIC_RELAXED) == holder) {
            uct_shm_cell_free(inbox, (uct_shm_cell_t){.bank = bank, .index = i});
            count++;
        }
    }
    return count;
}

static char *uct_shm_cell_take(uct_shm_lane_t *lane, bool may_use_reserve, uct_shm_cell_t *cell)
{
    uint16_t holder = (uint16_t)(lane->tx.index + 1);
    unsigned bank   = 0;
    int index;

    ucs_prefetch_to_write((char *)lane->peer->holders); /* or the line would travel twice */
    while ((index = uct_shm_bank_take(lane->peer, bank, holder)) < 0 &&
           ++bank < UCT_SHM_COMMON_BANKS) {
    }
    char *cells = (char *)lane->peer + UCT_SHM_BANK_OFFSET(bank);
    if (index < 0 && may_use_reserve) {
        bank             = uct_shm_reserve_of(lane->tx.index);
        cells            = lane->reserve_view != NULL
                               ? lane->tx.reserve
                               : uct_shm_view_open(&lane->address.inbox, lane->super.key.worker_id,
                                                   UCT_SHM_BANK_OFFSET(bank), UCT_SHM_BANK_SIZE,
                                                   &lane->reserve_view);
        lane->tx.reserve = cells;
        index            = cells == NULL ? -1 : uct_shm_bank_take(lane->peer, bank, holder);
    }
    cell->bank  = (uint8_t)bank;
    cell->index = (uint8_t)index;
    return index < 0 ? NULL : cells + index * UCT_SHM_CELL_SIZE;
}

bool uct_shm_cell_fill(uct_shm_lane_t *lane, const uct_message_t *message, bool may_use_reserve,
                       uct_shm_cell_t *cell)
{
    char *place = uct_shm_cell_take(lane, may_use_reserve, cell);

    if (place == NULL) {
        return false;
    }
    if (lane->address.inbox.kind == UCT_SHM_FILE &&
        !uct_shm_segment_reserve(UCT_SHM_FILE, place, UCT_SHM_CELL_SIZE)) {
        uct_shm_cell_free(lane->peer, *cell);
        return false;
    }
    /* A long copy is fastest between equal places in two lines. */
    uintptr_t source = message->pack == NULL ? (uintptr_t)message->payload : 0;
    cell->id         = message->id;
    cell->start      = (source - message->header_length) % UCT_SHM_LINE;
    cell->length     = (uint32_t)uct_message_write(message, place + cell->start);
    return true;
}

const char *uct_shm_cell_open(uct_shm_lane_t *lane, uct_shm_cell_t cell)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    size_t offset          = UCT_SHM_BANK_OFFSET(cell.bank);

    if (cell.index >= UCT_SHM_BANK_CELLS || cell.start + (size_t)cell.length > UCT_SHM_CELL_SIZE) {
        return NULL;
    }
    if (cell.bank >= UCT_SHM_COMMON_BANKS &&
        (cell.bank != uct_shm_reserve_of(lane->rx.index) ||
         (iface->bank_terms[cell.bank] != UCT_SHM_BANK_TERM &&
          !uct_shm_inbox_unseal(iface->view, offset, UCT_SHM_BANK_SIZE)))) {
        return NULL;
    }
    iface->bank_terms[cell.bank] = UCT_SHM_BANK_TERM;
    return (char *)iface->inbox + offset + cell.index * UCT_SHM_CELL_SIZE + cell.start;
}

void uct_shm_cells_reclaim(uct_shm_iface_t *iface, unsigned slot)
{
    for (unsigned i = 0; i <= UCT_SHM_COMMON_BANKS; i++) {
        unsigned bank = i < UCT_SHM_COMMON_BANKS ? i : uct_shm_reserve_of(slot);
        if (uct_shm_bank_release(iface->inbox, bank, (uint16_t)(slot + 1)) > 0 &&
            iface->bank_terms[bank] == 0) {
            iface->bank_terms[bank] = 1;
        }
    }
}

void uct_shm_cells_sweep(uct_shm_iface_t *iface)
{
    for (unsigned bank = 0; bank < UCT_SHM_BANKS; bank++) {
        unsigned taken = 0;
        if (iface->bank_terms[bank] == 0 || --iface->bank_terms[bank] > 0) {
            continue;
        }
        while (uct_shm_bank_take(iface->inbox, bank, UCT_SHM_HELD_BY_OWNER) >= 0) {
            taken++;
        }
        if (taken == UCT_SHM_BANK_CELLS) {
            madvise((char *)iface->inbox + UCT_SHM_BANK_OFFSET(bank), UCT_SHM_BANK_SIZE,
                    MADV_REMOVE);
        }
        uct_shm_bank_release(iface->inbox, bank, UCT_SHM_HELD_BY_OWNER);
    }
}

bool uct_shm_cells_have_memory(const uct_shm_iface_t *iface)
{
    static const uint8_t none[UCT_SHM_BANKS];

    return memcmp(iface->bank_terms, none, sizeof(none)) != 0;
}
