/* Finding work: lanes that are polled, those whose bell has rung, and those that wait. */
#include "shuttle.h"

#define UCT_SHM_ANSWER_PAUSES 2 /* about 40 ns on the CPUs that need them */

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

    if (lane->cma.backlogged > 0) {
        count += uct_shm_backlog_progress(lane);
    }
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
    return ucs_unlikely(__atomic_load_n(&iface->inbox->summary, __ATOMIC_RELAXED) != 0) ||
           ucs_unlikely(!ucs_list_is_empty(&iface->waiting));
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
    return uct_shm_has_chores(iface) ? count + uct_shm_progress_chores(iface) : count;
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

    if (ucs_unlikely(lane != NULL)) {
        iface->asked = NULL;
        if (poller->worker->is_spinning && !uct_shm_hold_off(lane)) {
            return uct_shm_progress_shuttle(iface, lane, lane->crossing);
        }
    }
    for (unsigned i = 0; i < iface->num_hot; i++) {
        lane = iface->hot[i];
        if (ucs_unlikely(uct_shm_ring_has_record(lane))) {
            return uct_shm_progress_ring(iface, i);
        }
        if (ucs_unlikely(uct_shm_shuttle_has_record(&lane->shuttles[0]))) {
            return uct_shm_progress_shuttle(iface, lane, &lane->shuttles[0]);
        }
        if (ucs_unlikely(uct_shm_shuttle_has_record(&lane->shuttles[1]))) {
            return uct_shm_progress_shuttle(iface, lane, &lane->shuttles[1]);
        }
    }
    if (uct_shm_has_chores(iface)) {
        return uct_shm_progress_chores(iface);
    }
    iface->idle_polls++;
    return ucs_unlikely(!ucs_list_is_empty(&iface->warming)) ? uct_shm_tx_warm(iface) : 0;
}
