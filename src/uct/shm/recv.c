/* Reading a lane's records. */
#include "shuttle.h"

#include <ucs/debug/log.h>

#define UCT_SHM_BATCH 64 /* records of one lane in one progress call */

_Static_assert(UCT_BURST_LINE == UCT_SHM_LINE, "a burst is read in place");

void uct_shm_rx_reject(uct_shm_lane_t *lane)
{
    ucs_error("a peer on this host wrote a damaged record to shared memory: look for a stray write "
              "in that process");
    uct_shm_lane_fail(lane, UCS_ERR_IO_ERROR);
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
        uct_shm_blocks_find(lane, (unsigned)(in_large / UCT_SHM_LARGE_SIZE));
    } else {
        return false;
    }
    uct_shm_rx_release(lane, false);
    lane->rx.place = lane->rx.released = (char *)inbox + offset;
    return true;
}

bool uct_shm_rx_long(uct_shm_lane_t *lane, const char *body, size_t length)
{
    uct_shm_long_t prefix = *(const volatile uct_shm_long_t *)body;

    if (prefix.id >= UCT_MESSAGE_IDS || prefix.start > length) {
        return false;
    }
    lane->super.iface->worker->handlers[prefix.id](&lane->super, body + prefix.start,
                                                   length - prefix.start);
    return true;
}

/* False if the record is damaged. */
static bool uct_shm_rx_obey(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    const char *body = lane->rx.place + sizeof(uint64_t);

    if (id == UCT_SHM_RECORD_JUMP) {
        return uct_shm_rx_jump(lane, length);
    }
    if (lane->rx.place + uct_shm_record_size(length) >= lane->rx.end) {
        return false;
    }
    lane->rx.place += uct_shm_record_size(length);
    if (uct_shm_record_is_message(id)) {
        uct_shm_record_handler(lane, id)(&lane->super, body, length);
    } else if (id == UCT_SHM_RECORD_HELP) {
        uct_shm_job_help(lane);
    } else if (id == UCT_SHM_RECORD_LONG && uct_shm_rx_long(lane, body, length)) {
        /* A batch of these could span the ring, and the sender would stand still. */
        uct_shm_rx_release(lane, false);
    } else {
        return false;
    }
    return true;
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

/* Delivers the one-line record at rx.place and those like it that follow. Returns how many. */
static UCS_NOINLINE unsigned uct_shm_rx_burst(uct_shm_lane_t *lane, uint64_t word, size_t most)
{
    uct_burst_handler_t handler = lane->super.iface->worker->burst_handlers[(uint8_t)word];
    char *first                 = lane->rx.place;
    size_t room = ucs_min((size_t)(lane->rx.end - first) - UCT_SHM_LINE, most * UCT_SHM_LINE);

    lane->rx.burst = (uct_burst_t){{first, word}, first + room, (uint32_t)word >> 8};
    lane->rx.place = handler(&lane->super, &lane->rx.burst);

    unsigned count = (unsigned)((size_t)(lane->rx.place - first) / UCT_SHM_LINE);
    lane->rx.sequence += count;
    return count;
}

/* Returns the batch's new limit. */
UCS_INLINE unsigned uct_shm_rx_heed_pause(uct_shm_lane_t *lane, unsigned most)
{
    if (ucs_likely(!lane->super.wants_pause)) {
        return most;
    }
    lane->super.wants_pause = false;
    return 0;
}

unsigned uct_shm_rx_drain(uct_shm_lane_t *lane)
{
    const uct_worker_t *worker = lane->super.iface->worker;
    unsigned count             = 0;

    for (unsigned most = UCT_SHM_BATCH; count < most && ucs_likely(!lane->stopped); count++) {
        char *record  = lane->rx.place;
        uint64_t word = uct_shm_record_peek(lane);
        size_t length = (uint32_t)word >> 8;
        if (ucs_unlikely(word >> 32 != lane->rx.sequence)) {
            if (!uct_shm_rx_shuttles(lane)) {
                break;
            }
            most = uct_shm_rx_heed_pause(lane, most);
            continue;
        }
        if (ucs_unlikely(length > UCT_SHM_SHORT_BODY || (uint8_t)word >= UCT_MESSAGE_IDS ||
                         record + UCT_SHM_LINE >= lane->rx.end)) {
            lane->rx.sequence++;
            uct_shm_rx_other(lane, (uint8_t)word, length);
            most = uct_shm_rx_heed_pause(lane, most);
        } else if (count > 0 && worker->burst_handlers[(uint8_t)word] != NULL) {
            /* Not for the first record: a lone one is delivered sooner by the plain handler. */
            count += uct_shm_rx_burst(lane, word, UCT_SHM_BATCH - count) - 1;
        } else {
            /* The next record's place does not depend on this one: their lines travel at once. */
            lane->rx.sequence++;
            lane->rx.place = record + UCT_SHM_LINE;
            worker->handlers[(uint8_t)word](&lane->super, record + sizeof(word), length);
        }
    }
    uct_shm_rx_release(lane, count > 1);
    if (ucs_unlikely(lane->peer_sleeps)) {
        uct_shm_rx_offer_room(lane);
    }
    return count;
}
