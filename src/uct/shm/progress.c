/* Reading rings: those that are polled, those whose bell has rung, and lanes that wait. */
#include "shuttle.h"

#include <ucs/debug/log.h>

#define UCT_SHM_BATCH 32 /* records of one lane in one progress call */

#define UCT_SHM_ANSWER_PAUSES 2 /* 40 ns on the CPUs that need them */

static void uct_shm_lane_fail(uct_shm_lane_t *lane, ucs_status_t status)
{
    uct_shm_lane_break(lane, status);
    uct_shm_lane_stop(lane);
    lane->super.iface->worker->upcalls->failed(&lane->super, status);
}

/* Gives the sender back what has been read. Unless it waits for an answer of the same order, it has
 * no time to warm those lines, and writes them faster if it has lost them altogether. */
UCS_INLINE void uct_shm_rx_release(uct_shm_lane_t *lane, bool is_batch)
{
    ptrdiff_t offset = lane->rx.place - (char *)uct_shm_lane_iface(lane)->inbox;

    if (ucs_shared_lines_are_slow()) {
        size_t read = (size_t)(lane->rx.place - lane->rx.released);
        size_t sent = (uintptr_t)lane->tx.place - (uintptr_t)lane->rx.answer;
        if (is_batch || sent < read / 2) {
            uct_shm_take_lines(lane->rx.released, read);
        }
        lane->rx.answer   = lane->tx.place;
        lane->rx.released = lane->rx.place;
    }
    __atomic_store_n(&lane->rx.slot->consumed, (uint32_t)offset, __ATOMIC_RELEASE);
}

static bool uct_shm_rx_jump(uct_shm_lane_t *lane, size_t line)
{
    uct_shm_inbox_t *inbox = uct_shm_lane_iface(lane)->inbox;
    size_t offset          = line * UCT_SHM_LINE;
    size_t in_large        = offset - offsetof(uct_shm_inbox_t, large);

    if (offset == (size_t)(lane->rx.slot->ring - (char *)inbox)) {
        lane->rx.end = lane->rx.slot->ring + sizeof(lane->rx.slot->ring);
    } else if (in_large < sizeof(inbox->large) && in_large % UCT_SHM_LARGE_SIZE == 0) {
        lane->rx.end = (char *)inbox + offset + UCT_SHM_LARGE_SIZE;
    } else {
        return false;
    }
    uct_shm_rx_release(lane, false);
    lane->rx.place = lane->rx.released = (char *)inbox + offset;
    return true;
}

static bool uct_shm_rx_long(uct_shm_lane_t *lane, size_t length)
{
    char *body            = lane->rx.place + sizeof(uint64_t);
    uct_shm_long_t prefix = *(volatile uct_shm_long_t *)body;

    if (prefix.id >= UCT_MESSAGE_IDS || prefix.start > length) {
        return false;
    }
    lane->rx.place += uct_shm_record_size(length);
    lane->super.iface->worker->handlers[prefix.id](&lane->super, body + prefix.start,
                                                   length - prefix.start);
    /* A batch of these could span the ring, and the sender would stand still. */
    uct_shm_rx_release(lane, false);
    return true;
}

/* False if the record is damaged. */
static bool uct_shm_rx_obey(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    if (id == UCT_SHM_RECORD_JUMP) {
        return uct_shm_rx_jump(lane, length);
    }
    if (lane->rx.place + uct_shm_record_size(length) >= lane->rx.end) {
        return false;
    }
    if (id < UCT_MESSAGE_IDS) {
        const char *body = lane->rx.place + sizeof(uint64_t);
        lane->rx.place += uct_shm_record_size(length);
        lane->super.iface->worker->handlers[id](&lane->super, body, length);
        return true;
    }
    if (id == UCT_SHM_RECORD_HELP) {
        lane->rx.place += UCT_SHM_LINE;
        uct_shm_job_help(lane);
        return true;
    }
    return id == UCT_SHM_RECORD_LONG && uct_shm_rx_long(lane, length);
}

static UCS_COLD void uct_shm_rx_reject(uct_shm_lane_t *lane)
{
    ucs_error("a peer on this host wrote a damaged record to shared memory: look for a stray write "
              "in that process");
    uct_shm_lane_fail(lane, UCS_ERR_IO_ERROR);
}

static UCS_NOINLINE void uct_shm_rx_other(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    if (!uct_shm_rx_obey(lane, id, length)) {
        uct_shm_rx_reject(lane);
    }
}

static UCS_NOINLINE void uct_shm_rx_offer_room(uct_shm_lane_t *lane)
{
    if (__atomic_exchange_n(&lane->rx.slot->wants_room, 0, __ATOMIC_SEQ_CST)) {
        uct_shm_wake_peer(lane);
    }
}

/* False if they have nothing. If a shuttle is ahead of its turn, the earlier records show by
 * now. */
UCS_INLINE bool uct_shm_rx_shuttles(uct_shm_lane_t *lane)
{
    if (!uct_shm_shuttles_have_record(lane)) {
        return false;
    }
    if (!uct_shm_shuttles_deliver(lane) && !uct_shm_ring_has_record(lane)) {
        uct_shm_rx_reject(lane);
    }
    return true;
}

static unsigned uct_shm_rx_drain(uct_shm_lane_t *lane)
{
    const uct_handler_t *handlers = lane->super.iface->worker->handlers;
    unsigned count                = 0;

    for (; count < UCT_SHM_BATCH && ucs_likely(!lane->stopped); count++) {
        char *record  = lane->rx.place;
        uint64_t word = uct_shm_record_peek(lane);
        size_t length = (uint32_t)word >> 8;
        if (ucs_unlikely(word >> 32 != lane->rx.sequence)) {
            if (!uct_shm_rx_shuttles(lane)) {
                break;
            }
            continue;
        }
        lane->rx.sequence++;
        /* Here the next record's place does not depend on this one, so their lines travel at once.
         */
        if (ucs_likely(length <= UCT_SHM_SHUTTLE_BODY && (uint8_t)word < UCT_MESSAGE_IDS &&
                       record + UCT_SHM_LINE < lane->rx.end)) {
            lane->rx.place = record + UCT_SHM_LINE;
            handlers[(uint8_t)word](&lane->super, record + sizeof(word), length);
        } else {
            uct_shm_rx_other(lane, (uint8_t)word, length);
        }
    }
    uct_shm_rx_release(lane, count > 1);
    if (ucs_unlikely(lane->peer_sleeps)) {
        uct_shm_rx_offer_room(lane);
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

void uct_shm_lane_cool(uct_shm_lane_t *lane)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);

    for (unsigned i = 0; i < iface->num_hot; i++) {
        if (iface->hot[i] == lane) {
            iface->hot[i] = iface->hot[--iface->num_hot];
        }
    }
    lane->rx.heat = UCT_SHM_COLD;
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
    count += uct_shm_rx_drain(lane);
    if (lane->rx.heat == UCT_SHM_COLD && !lane->stopped && uct_shm_lane_has_record(lane)) {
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
    unsigned count               = lane->cma.comp != NULL && uct_shm_job_progress(lane);

    if (lane->cma.comp != NULL || (lane->closing && uct_shm_lane_is_in_use(lane))) {
        uct_shm_lane_wait(lane);
    } else if (lane->closing) {
        upcalls->closed(&lane->super);
        uct_shm_lane_free(lane);
        return count + 1;
    }
    if (lane->stopped) {
        return count;
    }
    if (lane->failure != UCS_OK) {
        if (lane->rx.slot != NULL && uct_shm_lane_has_record(lane)) {
            uct_shm_lane_wait(lane);
            return count + uct_shm_rx_drain(lane);
        }
        uct_shm_lane_fail(lane, lane->failure);
        return count + 1;
    }
    if (lane->tx.wanted != 0 && !uct_shm_tx_has_room(lane)) {
        uct_shm_lane_wait(lane);
    } else if (lane->tx.wanted != 0) {
        lane->tx.wanted = 0;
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
    return __atomic_load_n(&iface->inbox->summary, __ATOMIC_RELAXED) != 0 ||
           !ucs_list_is_empty(&iface->waiting);
}

/* A message is often answered by one as long. All lines of both can travel at once, while the
 * first is handled. A string copy needs no such help, or on Zen 4 only while it is short. */
UCS_INLINE void uct_shm_rx_fetch_ahead(const uct_shm_lane_t *lane)
{
    size_t size = sizeof(uint64_t) + ((uint32_t)uct_shm_record_peek(lane) >> 8);

    ucs_prefetch_to_write(lane->tx.place);
    if (size > UCT_SHM_LINE && size < UCT_SHM_LONG_MESSAGE && lane->tx.place != NULL) {
        for (size_t offset = UCT_SHM_LINE; offset < size; offset += UCT_SHM_LINE) {
            __builtin_prefetch(lane->rx.place + offset);
            ucs_prefetch_to_write(lane->tx.place + offset);
        }
    } else if (ucs_shared_lines_are_slow() && size < 2 * UCT_SHM_LONG_MESSAGE) {
        for (size_t offset = UCT_SHM_LINE; offset < size; offset += UCT_SHM_LINE) {
            ucs_prefetch_to_write(lane->rx.place + offset);
        }
    }
}

/* The rest of a progress call that has handled `count` events. */
static UCS_NOINLINE unsigned uct_shm_progress_from(uct_shm_iface_t *iface, unsigned first,
                                                   unsigned count)
{
    for (unsigned i = first; i < iface->num_hot; i++) {
        if (uct_shm_lane_has_record(iface->hot[i])) {
            count += uct_shm_rx_drain(iface->hot[i]);
        }
    }
    return ucs_unlikely(uct_shm_has_chores(iface)) ? count + uct_shm_progress_chores(iface) : count;
}

static UCS_NOINLINE unsigned uct_shm_progress_ring(uct_shm_iface_t *iface, unsigned index)
{
    uct_shm_lane_t *lane = iface->hot[index];
    const char *answer   = lane->tx.place;

    uct_shm_rx_fetch_ahead(lane);
    unsigned count = uct_shm_rx_drain(lane);
    /* A peer that is near has polled the answer's first line back by now. */
    if (lane->tx.place == answer) {
        ucs_prefetch_to_write(answer);
    }
    return uct_shm_progress_from(iface, index + 1, count);
}

static UCS_NOINLINE unsigned uct_shm_progress_shuttle(uct_shm_iface_t *iface, uct_shm_lane_t *lane,
                                                      uct_shm_shuttle_t *shuttle)
{
    if (ucs_unlikely(lane->stopped || !uct_shm_shuttle_deliver(lane, shuttle))) {
        return uct_shm_progress_from(iface, 0, 0);
    }
    return iface->num_hot > 1 || uct_shm_ring_has_record(lane) || uct_shm_has_chores(iface)
               ? uct_shm_progress_from(iface, 0, 1)
               : 1;
}

/* A look at a shuttle that the peer has only just read would take the line back before the answer
 * is in it. So the first poll waits about as long as an answer takes, unless two messages cross. */
UCS_INLINE bool uct_shm_hold_off(const uct_shm_lane_t *lane)
{
    for (unsigned i = 0; i < UCT_SHM_ANSWER_PAUSES; i++) {
        if (uct_shm_shuttle_has_record(lane->crossing)) {
            return false;
        }
        ucs_cpu_relax();
    }
    return true;
}

/* Only tail calls, so that an idle poll saves no registers. */
unsigned uct_shm_progress(uct_poller_t *poller)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)poller;
    uct_shm_lane_t *lane   = iface->asked;

    if (lane != NULL) {
        iface->asked = NULL;
        if (!uct_shm_hold_off(lane)) {
            return uct_shm_progress_shuttle(iface, lane, lane->crossing);
        }
    }
    for (unsigned i = 0; i < iface->num_hot; i++) {
        lane = iface->hot[i];
        if (uct_shm_ring_has_record(lane)) {
            return uct_shm_progress_ring(iface, i);
        }
        if (uct_shm_shuttle_has_record(&lane->shuttles[0])) {
            return uct_shm_progress_shuttle(iface, lane, &lane->shuttles[0]);
        }
        if (uct_shm_shuttle_has_record(&lane->shuttles[1])) {
            return uct_shm_progress_shuttle(iface, lane, &lane->shuttles[1]);
        }
    }
    if (ucs_unlikely(uct_shm_has_chores(iface))) {
        return uct_shm_progress_chores(iface);
    }
    return ucs_unlikely(!ucs_list_is_empty(&iface->warming)) ? uct_shm_tx_warm(iface) : 0;
}
