#include "cell.h"

#include <ucs/sys/landing.h>

#include <sys/mman.h>

#define UCT_SHM_HELD_BY_OWNER UINT16_MAX
#define UCT_SHM_MAX_KEPT      128 /* by a worker */
#define UCT_SHM_STREAM        32  /* cells taken in a row */
#define UCT_SHM_BANK_TERM     2   /* sweeps */

static unsigned uct_shm_reserve_of(unsigned slot)
{
    return UCT_SHM_COMMON_BANKS + slot % UCT_SHM_RESERVES;
}

static char *uct_shm_cell_at(uct_shm_inbox_t *inbox, uct_shm_cell_t cell)
{
    return (char *)inbox + UCT_SHM_BANK_OFFSET(cell.bank) + cell.index * UCT_SHM_CELL_SIZE;
}

/* Pairs with the acquire in uct_shm_bank_take. */
static void uct_shm_cell_free(uct_shm_inbox_t *inbox, uct_shm_cell_t cell)
{
    __atomic_store_n(&inbox->holders[cell.bank][cell.index], 0, __ATOMIC_RELEASE);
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

static bool uct_shm_cells_may_keep(const uct_shm_lane_t *lane)
{
    return lane->keeps && lane->num_kept < UCT_SHM_KEPT_CELLS &&
           uct_shm_lane_iface(lane)->num_kept < UCT_SHM_MAX_KEPT;
}

static void uct_shm_cell_keep(uct_shm_lane_t *lane, uct_shm_cell_t cell)
{
    lane->kept[lane->num_kept++] = cell;
    uct_shm_lane_iface(lane)->num_kept++;
}

static char *uct_shm_cell_take(uct_shm_lane_t *lane, bool may_use_reserve,
                               uct_shm_cell_record_t *record)
{
    uint16_t holder = (uint16_t)(lane->tx.index + 1);
    bool is_stream  = lane->tx.streak > UCT_SHM_STREAM && lane->address.inbox.kind != UCT_SHM_FILE;
    unsigned first  = is_stream ? lane->tx.streak / UCT_SHM_KEPT_CELLS : 0;
    unsigned bank   = 0;
    int index       = -1;

    for (unsigned i = 0; index < 0 && i < UCT_SHM_COMMON_BANKS; i++) {
        bank = (first + i) % UCT_SHM_COMMON_BANKS;
        ucs_prefetch_to_write((char *)lane->peer->holders[bank]); /* or it would travel twice */
        index = uct_shm_bank_take(lane->peer, bank, holder);
    }
    /* An atomic operation waits for every earlier store, so a stream takes several cells at once.
     */
    for (int next; is_stream && index >= 0 && uct_shm_cells_may_keep(lane) &&
                   (next = uct_shm_bank_take(lane->peer, bank, holder)) >= 0;) {
        uct_shm_cell_keep(lane, (uct_shm_cell_t){(uint8_t)bank, (uint8_t)next, false});
    }
    char *cells = (char *)lane->peer + UCT_SHM_BANK_OFFSET(bank);
    if (index < 0 && may_use_reserve) {
        bank = uct_shm_reserve_of(lane->tx.index);
        if (lane->reserve_view == NULL) {
            lane->tx.reserve = uct_shm_view_open(&lane->address.inbox, lane->super.key.worker_id,
                                                 UCT_SHM_BANK_OFFSET(bank), UCT_SHM_BANK_SIZE,
                                                 &lane->reserve_view);
        }
        cells = lane->tx.reserve;
        index = cells == NULL ? -1 : uct_shm_bank_take(lane->peer, bank, holder);
    }
    if (index < 0) {
        return NULL;
    }
    record->cell = (uct_shm_cell_t){(uint8_t)bank, (uint8_t)index, false};
    char *place  = cells + index * UCT_SHM_CELL_SIZE;
    if (!uct_shm_segment_reserve(lane->address.inbox.kind, place, UCT_SHM_CELL_SIZE)) {
        uct_shm_cell_free(lane->peer, record->cell);
        return NULL;
    }
    return place;
}

static uct_shm_inbox_t *uct_shm_cell_home(const uct_shm_lane_t *lane, bool is_ours)
{
    return is_ours ? uct_shm_lane_iface(lane)->inbox : lane->peer;
}

/* Of those that the lane has kept. */
static char *uct_shm_cell_next(const uct_shm_lane_t *lane)
{
    uct_shm_cell_t cell = lane->kept[lane->num_kept - 1];

    return uct_shm_cell_at(uct_shm_cell_home(lane, cell.is_writers), cell);
}

/* Between cores that share no cache, a stream is twice as fast by way of memory. Between others it
 * is half as fast, but still ahead of the kernel's copy. */
static size_t uct_shm_cell_write(const uct_shm_lane_t *lane, const uct_message_t *message,
                                 char *place)
{
    if (lane->tx.streak <= UCT_SHM_STREAM || message->length < UCS_LANDING_MIN ||
        message->pack != NULL) {
        return uct_message_write(message, place);
    }
    ucs_copy_short(place, message->header, message->header_length);
    ucs_copy_past_cache(place + message->header_length, message->payload, message->length);
    return message->header_length + message->length;
}

bool uct_shm_cell_fill(uct_shm_lane_t *lane, const uct_message_t *message, bool may_use_reserve,
                       uct_shm_cell_record_t *record)
{
    uintptr_t source = message->pack == NULL ? (uintptr_t)message->payload : 0;
    char *place;

    /* A long copy is fastest between equal places in two lines. */
    record->start = (source - message->header_length) % UCT_SHM_LINE;
    record->id    = message->id;
    if (lane->num_kept > 0) {
        place        = uct_shm_cell_next(lane);
        record->cell = lane->kept[--lane->num_kept];
        uct_shm_lane_iface(lane)->num_kept--;
    } else if ((place = uct_shm_cell_take(lane, may_use_reserve, record)) == NULL) {
        return false;
    }
    /* Lines that are still in the reader's own cache are the slowest to write. So a stream, which
     * gets no cell back, goes round all the common ones, and round the room in each. */
    if (++lane->tx.streak > UCT_SHM_STREAM) {
        unsigned size =
            ucs_align_up(message->header_length + message->length + UCT_SHM_LINE, UCT_SHM_LINE);
        unsigned lap = lane->tx.streak / (UCT_SHM_KEPT_CELLS * UCT_SHM_COMMON_BANKS);
        record->start += lap % (UCT_SHM_CELL_SIZE / size) * size;
    }
    record->length = (uint16_t)uct_shm_cell_write(lane, message, place + record->start);
    /* Its next message is often as long. */
    if (lane->tx.streak > UCT_SHM_STREAM && record->length < UCS_LANDING_MIN &&
        lane->num_kept > 0) {
        ucs_prefetch_all_to_write(uct_shm_cell_next(lane) + record->start, record->length);
    }
    return true;
}

const char *uct_shm_cell_open(uct_shm_lane_t *lane, uct_shm_cell_record_t record)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    uct_shm_cell_t cell    = record.cell;

    if (cell.index >= UCT_SHM_BANK_CELLS ||
        (size_t)record.start + record.length > UCT_SHM_CELL_SIZE) {
        return NULL;
    }
    if (cell.is_writers) {
        return cell.bank < UCT_SHM_COMMON_BANKS && lane->tx.slot != NULL
                   ? uct_shm_cell_at(lane->peer, cell) + record.start
                   : NULL;
    }
    if (cell.bank >= UCT_SHM_COMMON_BANKS &&
        (cell.bank != uct_shm_reserve_of(lane->rx.index) ||
         (iface->bank_terms[cell.bank] != UCT_SHM_BANK_TERM &&
          !uct_shm_inbox_unseal(iface->view, UCT_SHM_BANK_OFFSET(cell.bank + 1))))) {
        return NULL;
    }
    iface->bank_terms[cell.bank] = UCT_SHM_BANK_TERM;
    return uct_shm_cell_at(iface->inbox, cell) + record.start;
}

void uct_shm_cell_close(uct_shm_lane_t *lane, uct_shm_cell_t cell)
{
    cell.is_writers = !cell.is_writers;
    lane->tx.streak = 0;
    if (uct_shm_cells_may_keep(lane) && cell.bank < UCT_SHM_COMMON_BANKS &&
        uct_shm_lane_is_mutual(lane)) {
        uct_shm_cell_keep(lane, cell);
    } else {
        uct_shm_cell_free(uct_shm_cell_home(lane, cell.is_writers), cell);
    }
}

void uct_shm_cells_let_go(uct_shm_lane_t *lane)
{
    for (; lane->num_kept > 0; uct_shm_lane_iface(lane)->num_kept--) {
        uct_shm_cell_t cell = lane->kept[--lane->num_kept];
        uct_shm_cell_free(uct_shm_cell_home(lane, cell.is_writers), cell);
    }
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
