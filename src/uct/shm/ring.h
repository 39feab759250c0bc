/* A lane's records, and the two places where they travel.
 *
 * A record is a word, {sequence:32, length:24, id:8}, and then `length` bytes. Most go in the
 * sender's ring, each from the start of a cache line.
 *
 * A shuttle is a line that the two ends take turns to write: whoever has read a record there may
 * write the next. A line of a ring must travel to its writer and then to its reader. Here the
 * question has already brought the line to the writer of the answer. A lane has two, so that both
 * ends can send at once. Their records are numbered among the ring's. */
#ifndef UCT_SHM_RING_H_
#define UCT_SHM_RING_H_

#include "lane.h"

#define UCT_SHM_SHORT_BODY   (UCT_SHM_LINE - sizeof(uint64_t)) /* of a record of one line */
#define UCT_SHM_RING_MESSAGE (4 * UCS_KIB + 120)
#define UCT_SHM_CELL_MESSAGE (16 * UCS_KIB + 120)

/* In a shuttle's word, above any length. Each record flips it, so none equals the one before. */
#define UCT_SHM_SHUTTLE_FLIP UCS_BIT(31)

/* Record ids beyond those of messages. */
enum {
    UCT_SHM_RECORD_WRAP = UCT_MESSAGE_IDS, /* go on at the start of the ring */
    UCT_SHM_RECORD_CELL,                   /* uct_shm_cell_record_t */
    UCT_SHM_RECORD_ERRAND,                 /* uct_shm_errand_t, and the data of a put */
    UCT_SHM_RECORD_ANSWER                  /* uct_shm_answer_t, and the data of a get */
};

UCS_INLINE size_t uct_shm_record_size(size_t length)
{
    return ucs_align_up(sizeof(uint64_t) + length, UCT_SHM_LINE);
}

UCS_INLINE char *uct_shm_ring_end(uct_shm_slot_t *slot)
{
    return slot->ring + sizeof(slot->ring);
}

/* These acquire what uct_shm_ring_publish and uct_shm_shuttle_publish release. */
UCS_INLINE uint64_t uct_shm_ring_peek(const uct_shm_lane_t *lane)
{
    return __atomic_load_n((uint64_t *)lane->rx.place, __ATOMIC_ACQUIRE);
}

UCS_INLINE bool uct_shm_shuttle_has_record(const uct_shm_shuttle_t *shuttle)
{
    return __atomic_load_n(shuttle->line, __ATOMIC_ACQUIRE) != shuttle->word;
}

UCS_INLINE bool uct_shm_ring_has_record(const uct_shm_lane_t *lane)
{
    return uct_shm_ring_peek(lane) >> 32 == lane->rx.sequence;
}

UCS_INLINE bool uct_shm_lane_has_record(const uct_shm_lane_t *lane)
{
    return uct_shm_ring_has_record(lane) || uct_shm_shuttle_has_record(&lane->shuttles[0]) ||
           uct_shm_shuttle_has_record(&lane->shuttles[1]);
}

UCS_INLINE bool uct_shm_lane_has_unread(const uct_shm_lane_t *lane)
{
    return lane->rx.slot != NULL && !lane->stopped && uct_shm_lane_has_record(lane);
}

UCS_INLINE void uct_shm_shuttle_keep(uct_shm_lane_t *lane, uct_shm_shuttle_t *shuttle)
{
    if (ucs_likely(lane->keeps)) {
        lane->held[1] = lane->held[0];
        lane->held[0] = shuttle;
    }
}

void uct_shm_ring_init(uct_shm_lane_t *lane, uct_shm_slot_t *slot);

/* Whether a send that was refused is worth another try. */
bool uct_shm_ring_has_room(const uct_shm_lane_t *lane);

bool uct_shm_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                    size_t length);
ucs_status_t uct_shm_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp);

/* Sends a record of the transport's own, but only if room for a whole eager message remains. */
bool uct_shm_send_spare(uct_shm_lane_t *lane, const uct_message_t *message);

#endif
