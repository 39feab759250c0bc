/* Writing records into the peer's ring, or the shuttle. */
#include "shuttle.h"

/* A ring holds at least three messages, so that both ends can copy at once. */
#define UCT_SHM_SMALL_MESSAGE (4 * UCS_KIB + 120)
#define UCT_SHM_LARGE_MESSAGE (8 * UCS_KIB + 120)

/* A large ring goes to a lane that stays busy, not to each one of a passing all-to-all. */
#define UCT_SHM_GROW_AFTER (256 * UCS_KIB)

#define UCT_SHM_WARM_STEP (4 * UCS_KIB) /* in one progress call, so that no arrival waits long */

#define UCT_SHM_LONG_EXTRA (sizeof(uct_shm_long_t) + UCT_SHM_LINE - 1)

/* What an inject's payload has of the first line. */
#define UCT_SHM_FIRST_LINE (UCT_SHM_LINE - 2 * sizeof(uint64_t))

static void uct_shm_tx_set_ring(uct_shm_lane_t *lane, char *start, size_t size, uint32_t message)
{
    lane->tx.start          = start;
    lane->tx.end            = start + size;
    lane->super.max_message = message;
    lane->super.max_inject  = message - sizeof(uint64_t);
}

/* Old payload where the next record will start must not pass for that record. Looking is cheaper
 * than clearing, which would take the line out of the receiver's cache. */
UCS_INLINE void uct_shm_tx_defuse(char *next, uint32_t sequence)
{
    if (ucs_unlikely(__atomic_load_n((uint64_t *)next, __ATOMIC_RELAXED) >> 32 == sequence)) {
        __atomic_store_n((uint64_t *)next, (uint64_t)~sequence << 32, __ATOMIC_RELAXED);
    }
}

void uct_shm_tx_init(uct_shm_lane_t *lane, uct_shm_slot_t *slot)
{
    uct_shm_tx_set_ring(lane, slot->ring, sizeof(slot->ring), UCT_SHM_SMALL_MESSAGE);
    lane->tx.slot     = slot;
    lane->tx.place    = slot->ring;
    lane->tx.limit    = lane->tx.end - UCT_SHM_LINE;
    lane->tx.sequence = 1;
    slot->consumed    = (uint32_t)(slot->ring - (char *)lane->peer->inbox);
    uct_shm_tx_defuse(slot->ring, lane->tx.sequence);
}

static UCS_NOINLINE bool uct_shm_tx_notify(uct_shm_lane_t *lane)
{
    uct_shm_inbox_t *inbox = lane->peer->inbox;

    if (__atomic_load_n(&lane->tx.slot->notify, __ATOMIC_RELAXED) & UCT_SHM_NOTIFY_BELL) {
        uct_shm_inbox_ring_bell(inbox, (unsigned)(lane->tx.slot - inbox->slots));
    }
    uct_shm_wake_peer(lane);
    return true;
}

/* Returns the word of a record that the one at `place` is to follow. */
UCS_INLINE uint64_t uct_shm_tx_number(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uint64_t word = (uint64_t)lane->tx.sequence << 32 | length << 8 | id;

    uct_shm_tx_defuse(lane->tx.place, ++lane->tx.sequence);
    return word;
}

UCS_INLINE void uct_shm_tx_publish(uct_shm_lane_t *lane, uint8_t id, size_t length, char *next)
{
    char *record = lane->tx.place;

    lane->tx.place = next;
    __atomic_store_n((uint64_t *)record, uct_shm_tx_number(lane, id, length), __ATOMIC_RELEASE);
}

/* No fence stands between the record and the look at `notify`. The receiver makes up for that: it
 * goes on polling for a while after it has asked for the bell. */
UCS_INLINE bool uct_shm_tx_tell(uct_shm_lane_t *lane)
{
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return ucs_likely(__atomic_load_n(&lane->tx.slot->notify, __ATOMIC_RELAXED) == 0) ||
           uct_shm_tx_notify(lane);
}

UCS_INLINE bool uct_shm_tx_commit(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uct_shm_tx_publish(lane, id, length, lane->tx.place + uct_shm_record_size(length));
    return uct_shm_tx_tell(lane);
}

UCS_INLINE bool uct_shm_tx_commit_shuttle(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uct_shm_shuttle_publish(lane, uct_shm_tx_number(lane, id, length));
    return uct_shm_tx_tell(lane);
}

static char *uct_shm_tx_reader(const uct_shm_lane_t *lane)
{
    char *reader =
        (char *)lane->peer->inbox + __atomic_load_n(&lane->tx.slot->consumed, __ATOMIC_ACQUIRE);

    /* Outside the ring, it has yet to follow us from the small one. */
    return reader < lane->tx.start || reader >= lane->tx.end ? lane->tx.start : reader;
}

static void uct_shm_tx_jump(uct_shm_lane_t *lane)
{
    size_t line = (size_t)(lane->tx.start - (char *)lane->peer->inbox) / UCT_SHM_LINE;

    uct_shm_tx_publish(lane, UCT_SHM_RECORD_JUMP, line, lane->tx.start);
}

static void uct_shm_tx_grow(uct_shm_lane_t *lane)
{
    int index = uct_shm_inbox_claim_large(lane->peer->inbox);

    lane->tx.carried = 0;
    if (index >= 0) {
        lane->tx.slot->large_ring = (uint8_t)(index + 1);
        uct_shm_tx_set_ring(lane, lane->peer->inbox->large[index], UCT_SHM_LARGE_SIZE,
                            UCT_SHM_LARGE_MESSAGE);
        uct_shm_tx_jump(lane);
    }
}

/* Makes `size` bytes fit between `place` and `limit`, if the receiver has left that much. */
static UCS_NOINLINE bool uct_shm_tx_make_room(uct_shm_lane_t *lane, size_t size)
{
    if (lane->failure != UCS_OK) {
        return false;
    }
    lane->tx.cramped |= size > UCS_KIB;
    if (lane->tx.carried >= UCT_SHM_GROW_AFTER && lane->tx.cramped &&
        lane->tx.start == lane->tx.slot->ring) {
        uct_shm_tx_grow(lane);
    }
    char *reader   = uct_shm_tx_reader(lane);
    lane->tx.limit = (reader > lane->tx.place ? reader : lane->tx.end) - UCT_SHM_LINE;
    if (lane->tx.place + size <= lane->tx.limit) {
        return true;
    }
    if (reader > lane->tx.place || lane->tx.start + size + UCT_SHM_LINE > reader) {
        lane->tx.cramped = true;
        return false;
    }
    lane->tx.carried += (size_t)(lane->tx.place - lane->tx.start);
    lane->tx.limit = reader - UCT_SHM_LINE;
    uct_shm_tx_jump(lane);
    return true;
}

UCS_INLINE bool uct_shm_tx_fits(const uct_shm_lane_t *lane, size_t length)
{
    return (uintptr_t)lane->tx.place + uct_shm_record_size(length) <= (uintptr_t)lane->tx.limit;
}

UCS_INLINE bool uct_shm_tx_reserve(uct_shm_lane_t *lane, size_t length)
{
    return ucs_likely(uct_shm_tx_fits(lane, length)) ||
           uct_shm_tx_make_room(lane, uct_shm_record_size(length));
}

/* Waits for a good part of the ring, or the two ends would fight over each line. */
bool uct_shm_tx_has_room(const uct_shm_lane_t *lane)
{
    const char *reader = uct_shm_tx_reader(lane);
    ptrdiff_t wanted   = ucs_max(lane->tx.wanted, (lane->tx.end - lane->tx.start) / 8);

    if (reader > lane->tx.place) {
        return reader - lane->tx.place > wanted;
    }
    return lane->tx.end - lane->tx.place > wanted || reader - lane->tx.start > wanted;
}

bool uct_shm_tx_enlarge(uct_shm_lane_t *lane)
{
    lane->tx.carried = UCT_SHM_GROW_AFTER;
    lane->tx.cramped = true;
    uct_shm_tx_make_room(lane, 0);
    return lane->tx.start != lane->tx.slot->ring;
}

bool uct_shm_tx_ask_help(uct_shm_lane_t *lane)
{
    return uct_shm_tx_reserve(lane, 0) && uct_shm_tx_commit(lane, UCT_SHM_RECORD_HELP, 0);
}

/* Asks for all lines of a record at once, where the copy would wait for a few at a time. The first
 * is left to the receiver, which polls it. */
UCS_INLINE void uct_shm_tx_claim_lines(const uct_shm_lane_t *lane, size_t from, size_t length)
{
    const char *end = lane->tx.place + uct_shm_record_size(length);

    if (!ucs_copy_waits_for_lines()) {
        return;
    }
    for (const char *line = lane->tx.place + from; line < end; line += UCT_SHM_LINE) {
        ucs_prefetch_to_write(line);
    }
}

/* On its first lap, a ring's lines are in nobody's cache, and its pages may never be needed. */
UCS_INLINE void uct_shm_tx_note_burst(uct_shm_lane_t *lane, size_t size)
{
    if (!ucs_copy_waits_for_lines() && lane->tx.carried != 0) {
        lane->tx.burst += size;
        if (ucs_list_is_empty(&lane->tx.warm_link)) {
            ucs_list_add_tail(&uct_shm_lane_iface(lane)->warming, &lane->tx.warm_link);
        }
    }
}

/* Much of a burst's time is its sender's wait for lines that the receiver still shares. So
 * an idle worker takes back as many as its last burst needed. The nearest come last, since the
 * receiver's CPU reads ahead into them, and the very first is left to the receiver, which polls it.
 */
unsigned uct_shm_tx_warm(uct_shm_iface_t *iface)
{
    uct_shm_lane_t *lane = ucs_list_first(&iface->warming, uct_shm_lane_t, tx.warm_link);
    size_t room = lane->tx.limit > lane->tx.place ? (size_t)(lane->tx.limit - lane->tx.place) : 0;
    size_t end  = ucs_min(lane->tx.burst != 0 ? lane->tx.burst : lane->tx.cold, room);
    size_t from = ucs_max(end - ucs_min(end, UCT_SHM_WARM_STEP), UCT_SHM_LINE);

    uct_shm_take_lines(lane->tx.place + from, end - ucs_min(end, from));
    lane->tx.burst = 0;
    lane->tx.cold  = from;
    if (from == UCT_SHM_LINE) {
        ucs_list_del_init(&lane->tx.warm_link);
    }
    return 0;
}

/* The next message is often as long, and its lines can arrive while this one is being read. */
UCS_INLINE bool uct_shm_tx_commit_long(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uct_shm_tx_commit(lane, id, length);
    uct_shm_tx_note_burst(lane, uct_shm_record_size(length));
    if (ucs_copy_waits_for_lines() && uct_shm_tx_fits(lane, length)) {
        uct_shm_tx_claim_lines(lane, 2 * (size_t)UCT_SHM_LINE, length);
    }
    return true;
}

static size_t uct_shm_tx_most_needed(const uct_message_t *message)
{
    return message->header_length + message->length +
           (message->length < UCT_SHM_LONG_MESSAGE ? 0 : UCT_SHM_LONG_EXTRA);
}

static bool uct_shm_tx_write(uct_shm_lane_t *lane, const uct_message_t *message)
{
    size_t length = uct_shm_tx_most_needed(message);

    if (!uct_shm_tx_reserve(lane, length)) {
        return false;
    }
    char *body = lane->tx.place + sizeof(uint64_t);
    uct_shm_tx_claim_lines(lane, UCT_SHM_LINE, length);
    if (message->length < UCT_SHM_LONG_MESSAGE) {
        return uct_shm_tx_commit_long(lane, message->id, uct_message_write(message, body));
    }
    uintptr_t source      = message->pack == NULL ? (uintptr_t)message->payload : 0;
    uintptr_t earliest    = (uintptr_t)body + sizeof(uct_shm_long_t) + message->header_length;
    uct_shm_long_t prefix = {message->id, sizeof(prefix) + (source - earliest) % UCT_SHM_LINE};
    char *payload         = body + prefix.start + message->header_length;
    length                = message->length;
    if (message->pack != NULL) {
        length = message->pack(payload, length, (void *)message->payload);
    } else if (uct_shm_trial_times_record(lane)) {
        ucs_time_t start = ucs_time_now();
        memcpy(payload, message->payload, length);
        uct_shm_trial_note_record(lane, length, ucs_time_now() - start);
    } else {
        memcpy(payload, message->payload, length);
    }
    /* Last, since the receiver polls their line. */
    ucs_copy_short(body + prefix.start, message->header, message->header_length);
    memcpy(body, &prefix, sizeof(prefix));
    length += (size_t)(payload - body);
    return uct_shm_tx_commit_long(lane, UCT_SHM_RECORD_LONG, length);
}

static UCS_NOINLINE bool uct_shm_inject_long(uct_shm_lane_t *lane, uint8_t id, uint64_t header,
                                             const char *payload, size_t length)
{
    if (length >= UCT_SHM_LONG_MESSAGE) {
        return uct_shm_tx_write(lane,
                                &(uct_message_t){id, 0, sizeof(header), &header, payload, length});
    }
    if (!uct_shm_tx_reserve(lane, sizeof(header) + length)) {
        return false;
    }
    uint64_t *record = (uint64_t *)lane->tx.place;
    /* The receiver polls the first line, so that one is written last and in one go. */
    if (length > UCT_SHM_FIRST_LINE) {
        uct_shm_tx_claim_lines(lane, UCT_SHM_LINE, sizeof(header) + length);
        ucs_copy((char *)record + UCT_SHM_LINE, payload + UCT_SHM_FIRST_LINE,
                 length - UCT_SHM_FIRST_LINE);
    }
    ucs_copy_short(record + 2, payload, ucs_min(length, UCT_SHM_FIRST_LINE));
    record[1] = header;
    return uct_shm_tx_commit_long(lane, id, sizeof(header) + length);
}

bool uct_shm_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                    size_t length)
{
    uct_shm_lane_t *lane = (uct_shm_lane_t *)base;
    uint64_t *record     = (uint64_t *)lane->tx.place;

    if (length <= UCT_SHM_FIRST_LINE && lane->held[0] != NULL) {
        record = lane->held[0]->line;
        ucs_copy_short(record + 2, payload, length);
        record[1] = header;
        return uct_shm_tx_commit_shuttle(lane, id, sizeof(header) + length);
    }
    if (ucs_unlikely(length > UCT_SHM_FIRST_LINE || lane->tx.place >= lane->tx.limit)) {
        return uct_shm_inject_long(lane, id, header, payload, length);
    }
    /* With no shuttle at hand, this is one of a burst. */
    ucs_prefetch_to_write(lane->tx.place + 2 * (size_t)UCT_SHM_LINE);
    ucs_copy_short(record + 2, payload, length);
    record[1] = header;
    uct_shm_tx_note_burst(lane, UCT_SHM_LINE);
    return uct_shm_tx_commit(lane, id, sizeof(header) + length);
}

static UCS_NOINLINE ucs_status_t uct_shm_send_by_ring(uct_shm_lane_t *lane,
                                                      const uct_message_t *message)
{
    if (uct_shm_tx_write(lane, message)) {
        return UCS_OK;
    }
    lane->tx.wanted =
        ucs_max(lane->tx.wanted, (uint32_t)uct_shm_record_size(uct_shm_tx_most_needed(message)));
    uct_shm_lane_wait(lane);
    return UCS_ERR_NO_RESOURCE;
}

ucs_status_t uct_shm_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
{
    uct_shm_lane_t *lane = (uct_shm_lane_t *)base;
    size_t length        = message->header_length + message->length;

    if (length > UCT_SHM_SHUTTLE_BODY || message->pack != NULL || lane->held[0] == NULL) {
        return uct_shm_send_by_ring(lane, message);
    }
    char *body = (char *)(lane->held[0]->line + 1);
    ucs_copy_short(body, message->header, message->header_length);
    ucs_copy_short(body + message->header_length, message->payload, message->length);
    uct_shm_tx_commit_shuttle(lane, message->id, length);
    return UCS_OK;
}
