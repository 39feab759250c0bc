/* Writing records: into a shuttle if one is at hand, or else into the ring, with a cell if long. */
#include "ring.h"

#include "cell.h"
#include "wake.h"

#include <ucs/sys/copy.h>

/* The longest payload of an inject that takes one line. */
#define UCT_SHM_FIRST_LINE (UCT_SHM_SHORT_BODY - sizeof(uint64_t))

/* A shorter message comes sooner with its word, in the ring, than by a second trip to a cell. The
 * first two sizes hold for traffic in both directions, whose cells go round: where the ends take
 * turns, and where they send in bursts, whose lines in the ring travel together. */
#define UCT_SHM_MIN_ANSWER_CELL 320
#define UCT_SHM_MIN_BURST_CELL  (UCS_KIB + 128)
#define UCT_SHM_MIN_CELL        (2 * UCS_KIB)

/* The last of the ring is kept for records of one line, each of which can name a cell; and the last
 * of that for those of one eager message. */
#define UCT_SHM_SPARE       (96 * (size_t)UCT_SHM_LINE)
#define UCT_SHM_EAGER_SPARE (24 * (size_t)UCT_SHM_LINE)

/* Old payload where the next record will start must not pass for that record. Looking is cheaper
 * than clearing, which would take the line out of the receiver's cache. */
UCS_INLINE void uct_shm_ring_defuse(char *next, uint32_t sequence)
{
    if (ucs_unlikely(__atomic_load_n((uint64_t *)next, __ATOMIC_RELAXED) >> 32 == sequence)) {
        __atomic_store_n((uint64_t *)next, (uint64_t)~sequence << 32, __ATOMIC_RELAXED);
    }
}

static void uct_shm_ring_set_limits(uct_shm_lane_t *lane, uint32_t max_message)
{
    lane->super.max_message = max_message;
    lane->super.max_inject  = max_message - sizeof(uint64_t);
}

void uct_shm_ring_init(uct_shm_lane_t *lane, uct_shm_slot_t *slot)
{
    lane->tx.slot     = slot;
    lane->tx.place    = slot->ring;
    lane->tx.limit    = uct_shm_ring_end(slot) - UCT_SHM_LINE;
    lane->tx.sequence = 1;
    uct_shm_ring_defuse(slot->ring, lane->tx.sequence);
    uct_shm_ring_set_limits(lane, UCT_SHM_CELL_MESSAGE);
}

/* Returns the word for a record, after which the receiver will look at `place`. */
UCS_INLINE uint64_t uct_shm_ring_number(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uint64_t word = (uint64_t)lane->tx.sequence << 32 | length << 8 | id;

    uct_shm_ring_defuse(lane->tx.place, ++lane->tx.sequence);
    return word;
}

UCS_INLINE void uct_shm_ring_publish(uct_shm_lane_t *lane, uint8_t id, size_t length, char *next)
{
    char *record = lane->tx.place;

    lane->tx.place = next;
    __atomic_store_n((uint64_t *)record, uct_shm_ring_number(lane, id, length), __ATOMIC_RELEASE);
}

static UCS_NOINLINE bool uct_shm_ring_notify(uct_shm_lane_t *lane)
{
    if (__atomic_load_n(&lane->tx.slot->notify, __ATOMIC_RELAXED) & UCT_SHM_NOTIFY_BELL) {
        uct_shm_inbox_ring_bell(lane->peer, lane->tx.index);
    }
    uct_shm_wake_peer(lane);
    return true;
}

/* No fence stands between the record and the look at `notify`. The receiver makes up for that: it
 * goes on polling for a while after it has asked for the bell. */
UCS_INLINE bool uct_shm_ring_tell(uct_shm_lane_t *lane)
{
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return ucs_likely(__atomic_load_n(&lane->tx.slot->notify, __ATOMIC_RELAXED) == 0) ||
           uct_shm_ring_notify(lane);
}

UCS_INLINE bool uct_shm_ring_commit(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uct_shm_ring_publish(lane, id, length, lane->tx.place + uct_shm_record_size(length));
    return uct_shm_ring_tell(lane);
}

/* Sends lane->held[0] off, with its body in place. */
UCS_INLINE bool uct_shm_shuttle_publish(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uct_shm_shuttle_t *shuttle = lane->held[0];

    shuttle->word = uct_shm_ring_number(lane, id, length) | (~shuttle->word & UCT_SHM_SHUTTLE_FLIP);
    __atomic_store_n(shuttle->line, shuttle->word, __ATOMIC_RELEASE);
    lane->held[0] = lane->held[1];
    lane->held[1] = NULL;
    return uct_shm_ring_tell(lane);
}

/* Pairs with the release at the end of uct_shm_drain. */
static char *uct_shm_ring_reader(const uct_shm_lane_t *lane)
{
    uct_shm_slot_t *slot = lane->tx.slot;

    return slot->ring +
           ucs_min(__atomic_load_n(&slot->consumed, __ATOMIC_ACQUIRE), sizeof(slot->ring));
}

/* Whether a record of `size` fits at `place`, and leaves `spare` bytes here or past a wrap. */
UCS_INLINE bool uct_shm_ring_fits(const uct_shm_lane_t *lane, size_t size, size_t spare)
{
    uintptr_t end = (uintptr_t)lane->tx.place + size, limit = (uintptr_t)lane->tx.limit;

    return end <= limit && (spare == 0 || end + spare <= limit + lane->tx.wrap_room);
}

/* Makes it fit, if the receiver has left that much. */
static UCS_NOINLINE bool uct_shm_ring_make_room(uct_shm_lane_t *lane, size_t size, size_t spare)
{
    if (lane->failure != UCS_OK || lane->tx.slot == NULL) {
        return false;
    }
    char *start = lane->tx.slot->ring, *reader = uct_shm_ring_reader(lane);
    bool is_ahead      = reader > lane->tx.place;
    lane->tx.limit     = (is_ahead ? reader : uct_shm_ring_end(lane->tx.slot)) - UCT_SHM_LINE;
    lane->tx.wrap_room = is_ahead ? 0 : ucs_max(reader - start, UCT_SHM_LINE) - UCT_SHM_LINE;
    if (uct_shm_ring_fits(lane, size, spare)) {
        return true;
    }
    if (size + spare > lane->tx.wrap_room) {
        return false;
    }
    lane->tx.limit     = start + lane->tx.wrap_room;
    lane->tx.wrap_room = 0;
    uct_shm_ring_publish(lane, UCT_SHM_RECORD_WRAP, 0, start);
    return uct_shm_ring_tell(lane);
}

UCS_INLINE bool uct_shm_ring_reserve(uct_shm_lane_t *lane, size_t length, size_t spare)
{
    size_t size = uct_shm_record_size(length);

    return ucs_likely(uct_shm_ring_fits(lane, size, spare)) ||
           uct_shm_ring_make_room(lane, size, spare);
}

/* Waits for a good part of the ring, or the two ends would fight over each line. */
bool uct_shm_ring_has_room(const uct_shm_lane_t *lane)
{
    const char *reader = uct_shm_ring_reader(lane);
    ptrdiff_t size     = sizeof(lane->tx.slot->ring);
    ptrdiff_t unread   = (lane->tx.place - reader + size) % size;

    return unread == 0 || (reader != lane->tx.refused_at && unread < size - size / 8);
}

/* The next record is often as long, and its lines can be taken from the reader meanwhile: all but
 * the first, which the reader polls. */
static bool uct_shm_write_in_ring(uct_shm_lane_t *lane, const uct_message_t *message)
{
    size_t length = uct_message_write(message, lane->tx.place + sizeof(uint64_t));

    uct_shm_ring_commit(lane, message->id, length);
    ucs_prefetch_all_to_write(lane->tx.place + UCT_SHM_LINE,
                              uct_shm_record_size(length) - UCT_SHM_LINE);
    return true;
}

static bool uct_shm_write_in_cell(uct_shm_lane_t *lane, const uct_message_t *message,
                                  bool may_use_reserve)
{
    uct_shm_cell_record_t cell;

    if ((lane->held[0] == NULL && !uct_shm_ring_reserve(lane, sizeof(cell), 0)) ||
        !uct_shm_cell_fill(lane, message, may_use_reserve, &cell)) {
        return false;
    }
    uct_shm_ring_set_limits(lane, UCT_SHM_CELL_MESSAGE);
    if (lane->held[0] != NULL) {
        memcpy(lane->held[0]->line + 1, &cell, sizeof(cell));
        return uct_shm_shuttle_publish(lane, UCT_SHM_RECORD_CELL, sizeof(cell));
    }
    ucs_prefetch_to_write(lane->tx.place + 2 * (size_t)UCT_SHM_LINE);
    memcpy(lane->tx.place + sizeof(uint64_t), &cell, sizeof(cell));
    return uct_shm_ring_commit(lane, UCT_SHM_RECORD_CELL, sizeof(cell));
}

/* The length from which the next message takes a cell. */
static size_t uct_shm_next_min_cell(uct_shm_lane_t *lane)
{
    bool is_answer   = lane->tx.heard != lane->rx.sequence;
    bool takes_turns = is_answer && lane->tx.was_answer;

    lane->tx.heard      = lane->rx.sequence;
    lane->tx.was_answer = is_answer;
    if (lane->num_kept == 0 && lane->held[0] == NULL) {
        return UCT_SHM_MIN_CELL;
    }
    return takes_turns ? UCT_SHM_MIN_ANSWER_CELL : UCT_SHM_MIN_BURST_CELL;
}

static bool uct_shm_write(uct_shm_lane_t *lane, const uct_message_t *message, bool is_spare)
{
    size_t length = message->header_length + message->length;

    if (length <= UCT_SHM_SHORT_BODY && lane->held[0] != NULL) {
        return uct_shm_shuttle_publish(lane, message->id,
                                       uct_message_write(message, lane->held[0]->line + 1));
    }
    if (length < uct_shm_next_min_cell(lane) &&
        uct_shm_ring_reserve(lane, length, length > UCT_SHM_SHORT_BODY ? UCT_SHM_SPARE : 0)) {
        return uct_shm_write_in_ring(lane, message);
    }
    return length > UCT_SHM_SHORT_BODY &&
           (uct_shm_write_in_cell(lane, message, !is_spare) ||
            (!is_spare && length <= UCT_SHM_RING_MESSAGE && uct_shm_ring_reserve(lane, length, 0) &&
             uct_shm_write_in_ring(lane, message)));
}

bool uct_shm_send_spare(uct_shm_lane_t *lane, const uct_message_t *message)
{
    return uct_shm_ring_reserve(lane, 0, UCT_SHM_EAGER_SPARE) && uct_shm_write(lane, message, true);
}

ucs_status_t uct_shm_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
{
    uct_shm_lane_t *lane = (uct_shm_lane_t *)base;

    if (ucs_likely(uct_shm_write(lane, message, false))) {
        return UCS_OK;
    }
    if (lane->tx.slot == NULL || lane->failure != UCS_OK) {
        lane->tx.refused_at = "";
        return UCS_ERR_NO_RESOURCE;
    }
    /* If others hold every cell, the ring alone must do: a sender waits only for its own records.
     */
    lane->tx.refused_at = uct_shm_ring_reader(lane);
    if (lane->tx.refused_at == lane->tx.place) {
        uct_shm_ring_set_limits(lane, UCT_SHM_RING_MESSAGE);
    }
    uct_shm_lane_wait(lane);
    return UCS_ERR_NO_RESOURCE;
}

static UCS_NOINLINE bool uct_shm_inject_long(uct_shm_lane_t *lane, uint8_t id, uint64_t header,
                                             const char *payload, size_t length)
{
    return uct_shm_write(lane, &(uct_message_t){id, 0, sizeof(header), &header, payload, length},
                         false);
}

static UCS_NOINLINE bool uct_shm_inject_shuttle(uct_shm_lane_t *lane, uint8_t id, uint64_t header,
                                                const void *payload, size_t length)
{
    uint64_t *record = lane->held[0]->line;

    ucs_copy_short(record + 2, payload, length);
    record[1] = header;
    return uct_shm_shuttle_publish(lane, id, sizeof(header) + length);
}

bool uct_shm_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                    size_t length)
{
    uct_shm_lane_t *lane = (uct_shm_lane_t *)base;
    uint64_t *record     = (uint64_t *)lane->tx.place;

    if (ucs_unlikely(length > UCT_SHM_FIRST_LINE)) {
        return uct_shm_inject_long(lane, id, header, payload, length);
    }
    if (ucs_unlikely(lane->held[0] != NULL)) {
        return uct_shm_inject_shuttle(lane, id, header, payload, length);
    }
    if (ucs_unlikely(lane->tx.place >= lane->tx.limit)) {
        return uct_shm_inject_long(lane, id, header, payload, length);
    }
    /* With no shuttle at hand, this is one of a burst. The lane is read before the record is
     * written, which for all that the compiler knows might change it. */
    lane->tx.place = (char *)record + UCT_SHM_LINE;
    uint64_t word  = uct_shm_ring_number(lane, id, sizeof(header) + length);
    ucs_prefetch_to_write((char *)record + 2 * (size_t)UCT_SHM_LINE);
    record[1] = header;
    ucs_copy_short(record + 2, payload, length);
    __atomic_store_n(record, word, __ATOMIC_RELEASE);
    return uct_shm_ring_tell(lane);
}
