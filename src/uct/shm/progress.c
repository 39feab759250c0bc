/* Finding and reading records: of lanes that are polled, and of those whose bell has rung. */
#include "progress.h"

#include "cell.h"
#include "errand.h"
#include "ring.h"
#include "transfer.h"
#include "wake.h"

#include <string.h>

#define UCT_SHM_BATCH        64 /* records of one lane in one progress call */
#define UCT_SHM_LONG_MESSAGE (2 * UCS_KIB)
#define UCT_SHM_READ_AHEAD   UCS_KIB /* the CPU's own prefetcher does the rest */

/* A handler reads the header before it copies the rest, so the lines would travel one by one. */
static void uct_shm_read_ahead(const char *start, size_t length)
{
    for (size_t i = UCT_SHM_LINE; i <= ucs_min(length, UCT_SHM_READ_AHEAD); i += UCT_SHM_LINE) {
        __builtin_prefetch(start + i);
    }
}

static void uct_shm_deliver_body(uct_shm_lane_t *lane, uint8_t id, const char *body, size_t length)
{
    if (id < UCT_MESSAGE_IDS) {
        lane->super.iface->worker->handlers[id](&lane->super, body, length);
    } else if (id == UCT_SHM_RECORD_ERRAND) {
        uct_shm_errand_handle(lane, body, length);
    } else if (id == UCT_SHM_RECORD_ANSWER) {
        uct_shm_answer_handle(lane, body, length);
    } else {
        uct_shm_lane_reject(lane);
    }
}

/* After a long message. The caller may be waiting for just that one, to post the receive of the
 * next. Reading on would cost a second copy, which is worse than another call unless those are
 * rare. */
static void uct_shm_consider_pause(uct_shm_lane_t *lane)
{
    if (!uct_shm_lane_has_record(lane)) {
        lane->rx.paused_at = 0;
    } else if (!lane->rx.reads_on) {
        bool has_paused = lane->rx.paused_at != 0;
        lane->rx.reads_on =
            uct_worker_was_away(lane->super.iface->worker, &lane->rx.paused_at) && has_paused;
        lane->rx.pauses = !lane->rx.reads_on;
    }
}

static UCS_NOINLINE void uct_shm_deliver_other(uct_shm_lane_t *lane, uint8_t id, const char *body,
                                               size_t length)
{
    uct_shm_cell_record_t cell;

    if (id != UCT_SHM_RECORD_CELL || length != sizeof(cell)) {
        uct_shm_deliver_body(lane, id, body, length);
        return;
    }
    memcpy(&cell, body, sizeof(cell));
    if ((body = uct_shm_cell_open(lane, cell)) == NULL) {
        uct_shm_lane_reject(lane);
        return;
    }
    uct_shm_read_ahead(body, cell.length);
    lane->is_in_cell = true;
    uct_shm_deliver_body(lane, cell.id, body, cell.length);
    lane->is_in_cell = false;
    uct_shm_cell_close(lane, cell.cell);
    if (ucs_unlikely(lane->closing)) {
        uct_shm_lane_hang_up(lane);
    } else if (cell.id < UCT_MESSAGE_IDS && cell.length >= UCT_SHM_LONG_MESSAGE) {
        uct_shm_consider_pause(lane);
    }
}

UCS_INLINE void uct_shm_deliver(uct_shm_lane_t *lane, uint8_t id, const char *body, size_t length)
{
    lane->rx.sequence++;
    if (ucs_likely(id < UCT_MESSAGE_IDS)) {
        lane->super.iface->worker->handlers[id](&lane->super, body, length);
    } else {
        uct_shm_deliver_other(lane, id, body, length);
    }
}

/* Delivers the shuttle's new record, unless it is not the next or is damaged. */
UCS_INLINE bool uct_shm_shuttle_deliver(uct_shm_lane_t *lane, uct_shm_shuttle_t *shuttle)
{
    uint64_t word = __atomic_load_n(shuttle->line, __ATOMIC_ACQUIRE);
    size_t length = (uint32_t)(word & ~UCT_SHM_SHUTTLE_FLIP) >> 8;
    char body[UCT_SHM_SHORT_BODY] UCS_ALIGNED(8);

    if (ucs_unlikely(word >> 32 != lane->rx.sequence || length > sizeof(body))) {
        return false;
    }
    memcpy(body, shuttle->line + 1, sizeof(body)); /* the handler may write its answer there */
    shuttle->word = word;
    uct_shm_shuttle_keep(lane, shuttle);
    uct_shm_deliver(lane, (uint8_t)word, body, length);
    return true;
}

/* False if they have nothing. If one is ahead of its turn, the earlier records show by now. */
static UCS_NOINLINE bool uct_shm_shuttles_deliver(uct_shm_lane_t *lane)
{
    bool has_record = false;

    for (unsigned i = 0; i < 2 * ucs_array_size(lane->shuttles); i++) {
        uct_shm_shuttle_t *shuttle = &lane->shuttles[i % 2];
        if (uct_shm_shuttle_has_record(shuttle)) {
            if (uct_shm_shuttle_deliver(lane, shuttle)) {
                return true;
            }
            has_record = true;
        } else if (i == 1 && !has_record) {
            return false;
        }
    }
    if (!uct_shm_ring_has_record(lane)) {
        uct_shm_lane_reject(lane);
    }
    return true;
}

/* Gives the sender back what has been read. */
UCS_INLINE void uct_shm_ring_release(uct_shm_lane_t *lane)
{
    __atomic_store_n(&lane->rx.slot->consumed, (uint32_t)(lane->rx.place - lane->rx.slot->ring),
                     __ATOMIC_RELEASE);
}

static UCS_NOINLINE void uct_shm_ring_deliver_long(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    char *record = lane->rx.place;

    if (id == UCT_SHM_RECORD_WRAP) {
        lane->rx.sequence++;
        lane->rx.place = lane->rx.slot->ring;
    } else if (uct_shm_record_size(length) >= (size_t)(uct_shm_ring_end(lane->rx.slot) - record)) {
        uct_shm_lane_reject(lane);
    } else {
        lane->rx.place += uct_shm_record_size(length);
        uct_shm_read_ahead(record, uct_shm_record_size(length)); /* and the next one's word */
        uct_shm_deliver(lane, id, record + sizeof(uint64_t), length);
    }
    /* A batch of these could span the ring, and the sender would stand still. */
    uct_shm_ring_release(lane);
}

static unsigned uct_shm_drain(uct_shm_lane_t *lane)
{
    const char *last_line = uct_shm_ring_end(lane->rx.slot) - UCT_SHM_LINE;
    unsigned count        = 0;

    for (; count < UCT_SHM_BATCH && ucs_likely(!(lane->stopped | lane->rx.pauses)); count++) {
        char *record  = lane->rx.place;
        uint64_t word = uct_shm_ring_peek(lane);
        uint8_t id    = (uint8_t)word;
        size_t length = (uint32_t)word >> 8;
        if (ucs_unlikely(word >> 32 != lane->rx.sequence)) {
            if (!uct_shm_shuttles_deliver(lane)) {
                break;
            }
        } else if (ucs_unlikely(length > UCT_SHM_SHORT_BODY || id == UCT_SHM_RECORD_WRAP ||
                                record >= last_line)) {
            uct_shm_ring_deliver_long(lane, id, length);
        } else {
            /* The next record's place does not depend on this one: their lines travel at once. */
            lane->rx.place = record + UCT_SHM_LINE;
            uct_shm_deliver(lane, id, record + sizeof(word), length);
        }
    }
    lane->rx.pauses = lane->rx.reads_on = false;
    uct_shm_ring_release(lane);
    if (ucs_unlikely(lane->address.sleeps) &&
        __atomic_exchange_n(&lane->rx.slot->wants_room, 0, __ATOMIC_SEQ_CST)) {
        uct_shm_wake_peer(lane);
    }
    return count;
}

void uct_shm_lane_set_heat(uct_shm_lane_t *lane, uct_shm_heat_t heat)
{
    uint32_t notify = (heat == UCT_SHM_HOT ? 0 : UCT_SHM_NOTIFY_BELL) |
                      (lane->super.iface->worker->wakeup ? UCT_SHM_NOTIFY_WAKE : 0);

    lane->rx.heat = heat;
    __atomic_store_n(&lane->rx.slot->notify, notify, __ATOMIC_SEQ_CST);
}

static unsigned uct_shm_answer_bell(uct_shm_iface_t *iface, unsigned index)
{
    uct_shm_lane_t *lane = index < iface->num_readers ? iface->readers[index] : NULL;
    unsigned count       = 0;

    if (lane == NULL) {
        lane  = uct_shm_lane_accept(iface, index);
        count = lane != NULL;
    }
    if (lane == NULL || lane->stopped) {
        return count;
    }
    if (__atomic_load_n(&lane->rx.slot->sender_closed, __ATOMIC_ACQUIRE)) {
        uct_shm_lane_break(lane, UCS_ERR_CONNECTION_RESET);
    }
    if (lane->rx.heat == UCT_SHM_COLD && iface->num_hot < UCT_SHM_MAX_HOT) {
        iface->hot[iface->num_hot++] = lane;
        uct_shm_lane_set_heat(lane, UCT_SHM_HOT);
        if (iface->num_hot > UCT_SHM_ALWAYS_HOT) {
            uct_poller_schedule(&iface->super.poller,
                                iface->super.worker->now + UCT_SHM_COOL_PERIOD);
        }
    } else if (lane->rx.heat == UCT_SHM_COOLING) {
        uct_shm_lane_set_heat(lane, UCT_SHM_HOT);
    }
    count += uct_shm_drain(lane);
    if (lane->rx.heat == UCT_SHM_COLD && uct_shm_lane_has_unread(lane)) {
        uct_shm_inbox_ring_bell(iface->inbox, index);
    }
    return count;
}

unsigned uct_shm_answer_bells(uct_shm_iface_t *iface)
{
    uct_shm_inbox_t *inbox = iface->inbox;
    unsigned count         = 0;

    if (__atomic_load_n(&inbox->summary, __ATOMIC_RELAXED) == 0) {
        return 0;
    }
    for (uint64_t words = __atomic_exchange_n(&inbox->summary, 0, __ATOMIC_SEQ_CST); words != 0;
         words &= words - 1) {
        unsigned word = __builtin_ctzll(words);
        for (uint64_t bells = __atomic_exchange_n(&inbox->bells[word], 0, __ATOMIC_SEQ_CST);
             bells != 0; bells &= bells - 1) {
            count += uct_shm_answer_bell(iface, word * 64 + __builtin_ctzll(bells));
        }
    }
    return count;
}

/* Does what the lane waits for, or puts it back on the list. */
static unsigned uct_shm_lane_serve(uct_shm_lane_t *lane)
{
    const uct_upcalls_t *upcalls = lane->super.iface->worker->upcalls;
    unsigned count               = 0;

    if (lane->owes_answer) {
        uct_shm_errand_answer(lane);
    }
    if (lane->queue.first != NULL) {
        count = uct_shm_transfers_progress(lane);
    }
    if (lane->queue.first != NULL || (lane->closing && uct_shm_lane_is_in_use(lane))) {
        uct_shm_lane_wait(lane);
    } else if (lane->closing) {
        upcalls->closed(&lane->super);
        uct_shm_lane_free(lane, true);
        return count + 1;
    }
    if (lane->stopped) {
        return count;
    }
    if (lane->tx.slot == NULL && lane->failure == UCS_OK) {
        uct_shm_lane_retry(lane, false);
    }
    if (lane->failure != UCS_OK && uct_shm_lane_has_unread(lane)) {
        uct_shm_lane_wait(lane);
        count += uct_shm_drain(lane);
    } else if (lane->failure != UCS_OK) {
        uct_shm_lane_fail(lane, lane->failure);
        count++;
    } else if (lane->tx.slot == NULL) {
        return count; /* the timer tries again */
    } else if (lane->tx.refused_at != NULL && !uct_shm_ring_has_room(lane)) {
        uct_shm_lane_wait(lane);
    } else if (lane->tx.refused_at != NULL) {
        lane->tx.refused_at = NULL;
        upcalls->writable(&lane->super);
        count++;
    }
    return count;
}

static UCS_NOINLINE unsigned uct_shm_progress_chores(uct_shm_iface_t *iface)
{
    unsigned count = uct_shm_answer_bells(iface);
    ucs_list_t due;

    ucs_list_init(&due);
    ucs_list_splice_tail(&due, &iface->waiting);
    while (!ucs_list_is_empty(&due)) {
        uct_shm_lane_t *lane = ucs_list_first(&due, uct_shm_lane_t, waiting_link);
        ucs_list_del_init(&lane->waiting_link);
        count += uct_shm_lane_serve(lane);
    }
    return count;
}

UCS_INLINE bool uct_shm_has_chores(const uct_shm_iface_t *iface)
{
    return ucs_unlikely(__atomic_load_n(&iface->inbox->summary, __ATOMIC_RELAXED) != 0) ||
           ucs_unlikely(!ucs_list_is_empty(&iface->waiting));
}

/* The rest of a progress call that has handled `count` events. */
static UCS_NOINLINE unsigned uct_shm_progress_from(uct_shm_iface_t *iface, unsigned first,
                                                   unsigned count)
{
    for (unsigned i = first; i < iface->num_hot; i++) {
        if (uct_shm_lane_has_record(iface->hot[i])) {
            count += uct_shm_drain(iface->hot[i]);
        }
    }
    return uct_shm_has_chores(iface) ? count + uct_shm_progress_chores(iface) : count;
}

static UCS_NOINLINE unsigned uct_shm_progress_shuttle(uct_shm_iface_t *iface, uct_shm_lane_t *lane,
                                                      uct_shm_shuttle_t *shuttle)
{
    if (ucs_unlikely(lane->stopped || !uct_shm_shuttle_deliver(lane, shuttle))) {
        return uct_shm_progress_from(iface, 0, 0);
    }
    return iface->num_hot > 1 || lane->rx.pauses || uct_shm_ring_has_record(lane) ||
                   uct_shm_has_chores(iface)
               ? uct_shm_progress_from(iface, 0, 1)
               : 1;
}

/* Only tail calls, so that an idle poll saves no registers. */
unsigned uct_shm_progress(uct_poller_t *poller)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)poller;

    for (unsigned i = 0; i < iface->num_hot; i++) {
        uct_shm_lane_t *lane = iface->hot[i];
        if (ucs_unlikely(uct_shm_ring_has_record(lane))) {
            return uct_shm_progress_from(iface, i, 0);
        }
        if (ucs_unlikely(uct_shm_shuttle_has_record(&lane->shuttles[0]))) {
            return uct_shm_progress_shuttle(iface, lane, &lane->shuttles[0]);
        }
        if (ucs_unlikely(uct_shm_shuttle_has_record(&lane->shuttles[1]))) {
            return uct_shm_progress_shuttle(iface, lane, &lane->shuttles[1]);
        }
    }
    return uct_shm_has_chores(iface) ? uct_shm_progress_chores(iface) : 0;
}
