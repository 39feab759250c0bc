/* Writing messages: into a shuttle or a block if one is at hand, or else into the peer's ring. */
#include "ring.h"
#include "shuttle.h"

/* What an inject's payload has of the first line. */
#define UCT_SHM_FIRST_LINE (UCT_SHM_SHORT_BODY - sizeof(uint64_t))

UCS_INLINE bool uct_shm_tx_commit_shuttle(uct_shm_lane_t *lane, uint8_t id, size_t length)
{
    uct_shm_shuttle_publish(lane, uct_shm_tx_number(lane, id, length));
    return uct_shm_tx_tell(lane);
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

/* Writes the body of a long record, and returns its length. */
static size_t uct_shm_tx_fill(const uct_message_t *message, char *body)
{
    uintptr_t source      = message->pack == NULL ? (uintptr_t)message->payload : 0;
    uintptr_t earliest    = (uintptr_t)body + sizeof(uct_shm_long_t) + message->header_length;
    uct_shm_long_t prefix = {message->id, sizeof(prefix) + (source - earliest) % UCT_SHM_LINE};
    char *payload         = body + prefix.start + message->header_length;
    size_t length         = message->length;

    if (message->pack != NULL) {
        length = message->pack(payload, length, (void *)message->payload);
    } else {
        ucs_copy(payload, message->payload, length);
    }
    /* Last, since the receiver polls their line. */
    ucs_copy_short(body + prefix.start, message->header, message->header_length);
    memcpy(body, &prefix, sizeof(prefix));
    return length + (size_t)(payload - body);
}

/* With a small ring to fall back on, messages would be cut to half a block. */
UCS_INLINE bool uct_shm_tx_takes_block(const uct_shm_lane_t *lane, size_t length)
{
    return length >= UCT_SHM_MIN_BLOCK && lane->blocks.held != 0 && uct_shm_tx_is_large(lane);
}

/* Both ends take the lowest, so that the same few go round, each filled after the one before it. */
static bool uct_shm_tx_write_block(uct_shm_lane_t *lane, const uct_message_t *message)
{
    uct_shm_block_t block = {.index = (uint32_t)__builtin_ctz(lane->blocks.held)};

    if (lane->held[0] == NULL && !uct_shm_tx_reserve(lane, sizeof(block))) {
        return false;
    }
    lane->blocks.held &= lane->blocks.held - 1;
    block.length =
        (uint32_t)uct_shm_tx_fill(message, lane->blocks.start + block.index * UCT_SHM_BLOCK_SIZE);
    if (lane->held[0] != NULL) {
        memcpy(lane->held[0]->line + 1, &block, sizeof(block));
        return uct_shm_tx_commit_shuttle(lane, UCT_SHM_RECORD_BLOCK, sizeof(block));
    }
    memcpy(lane->tx.place + sizeof(uint64_t), &block, sizeof(block));
    return uct_shm_tx_commit_long(lane, UCT_SHM_RECORD_BLOCK, sizeof(block));
}

static bool uct_shm_tx_write(uct_shm_lane_t *lane, const uct_message_t *message)
{
    size_t length = uct_shm_tx_most_needed(message);

    if (uct_shm_tx_takes_block(lane, message->length)) {
        return uct_shm_tx_write_block(lane, message);
    }
    if (!uct_shm_tx_reserve(lane, length)) {
        return false;
    }
    char *body = lane->tx.place + sizeof(uint64_t);
    uct_shm_tx_claim_lines(lane, UCT_SHM_LINE, length);
    if (message->length < UCT_SHM_LONG_MESSAGE) {
        return uct_shm_tx_commit_long(lane, message->id, uct_message_write(message, body));
    }
    bool is_timed    = message->pack == NULL && uct_shm_trial_times_record(lane, message->length);
    ucs_time_t start = is_timed ? ucs_time_now() : 0;
    uct_shm_tx_commit_long(lane, UCT_SHM_RECORD_LONG, uct_shm_tx_fill(message, body));
    if (is_timed) {
        uct_shm_trial_note_record(lane, message->length, ucs_time_now() - start);
    }
    return true;
}

static UCS_NOINLINE bool uct_shm_inject_long(uct_shm_lane_t *lane, uint8_t id, uint64_t header,
                                             const char *payload, size_t length)
{
    if (length >= UCT_SHM_LONG_MESSAGE || uct_shm_tx_takes_block(lane, length)) {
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

static UCS_NOINLINE bool uct_shm_inject_shuttle(uct_shm_lane_t *lane, uint8_t id, uint64_t header,
                                                const void *payload, size_t length)
{
    uint64_t *record = lane->held[0]->line;
    ucs_copy_short(record + 2, payload, length);
    record[1] = header;
    return uct_shm_tx_commit_shuttle(lane, id, sizeof(header) + length);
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
    uint64_t word  = uct_shm_tx_number(lane, id, sizeof(header) + length);
    ucs_prefetch_to_write((char *)record + 2 * (size_t)UCT_SHM_LINE);
    record[1] = header;
    ucs_copy_short(record + 2, payload, length);
    __atomic_store_n(record, word, __ATOMIC_RELEASE);
    uct_shm_tx_note_burst(lane, UCT_SHM_LINE);
    return uct_shm_tx_tell(lane);
}

static UCS_NOINLINE ucs_status_t uct_shm_send_long(uct_shm_lane_t *lane,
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

    if (length > UCT_SHM_SHORT_BODY || message->pack != NULL || lane->held[0] == NULL) {
        return uct_shm_send_long(lane, message);
    }
    char *body = (char *)(lane->held[0]->line + 1);
    ucs_copy_short(body, message->header, message->header_length);
    ucs_copy_short(body + message->header_length, message->payload, message->length);
    uct_shm_tx_commit_shuttle(lane, message->id, length);
    return UCS_OK;
}
