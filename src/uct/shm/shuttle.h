/* A shuttle is a cache line that the two ends of a lane take turns to write: whoever has read a
 * message there may write the next. A line of a ring must travel to its writer and then to its
 * reader. Here the question has already brought the line to the writer of the answer.
 *
 * A lane has two, so that both ends can send at once. Each holds a record like a ring's, numbered
 * among the ring's. */
#ifndef UCT_SHM_SHUTTLE_H_
#define UCT_SHM_SHUTTLE_H_

#include "shm.h"

#include <ucs/sys/copy.h>

/* In the record's word, above any length. Each record flips it, so none equals the one before. */
#define UCT_SHM_SHUTTLE_FLIP UCS_BIT(31)

/* For a lane that has just found the peer's slot. */
void uct_shm_shuttles_join(uct_shm_lane_t *lane);

UCS_INLINE void uct_shm_shuttle_keep(uct_shm_lane_t *lane, uct_shm_shuttle_t *shuttle)
{
    lane->held[1] = lane->held[0];
    lane->held[0] = shuttle;
}

/* Sends lane->held[0] off, with its body in place. */
UCS_INLINE void uct_shm_shuttle_publish(uct_shm_lane_t *lane, uint64_t word)
{
    uct_shm_shuttle_t *shuttle = lane->held[0];

    word |= ~shuttle->word & UCT_SHM_SHUTTLE_FLIP;
    __atomic_store_n(shuttle->line, word, __ATOMIC_RELEASE);
    shuttle->word = word;
    lane->held[0] = lane->held[1];
    lane->held[1] = NULL;
    if (ucs_reads_take_lines()) {
        uct_shm_lane_iface(lane)->asked = lane;
        lane->crossing                  = &lane->shuttles[shuttle == lane->shuttles];
    }
}

/* Delivers the shuttle's new record, unless it is not the next or is damaged. */
UCS_INLINE bool uct_shm_shuttle_deliver(uct_shm_lane_t *lane, uct_shm_shuttle_t *shuttle)
{
    uint64_t word = __atomic_load_n(shuttle->line, __ATOMIC_ACQUIRE);
    size_t length = (uint32_t)(word & ~UCT_SHM_SHUTTLE_FLIP) >> 8;
    uint64_t body[UCT_SHM_SHORT_BODY / sizeof(uint64_t)];

    if (ucs_unlikely(word >> 32 != lane->rx.sequence || !uct_shm_record_is_message((uint8_t)word) ||
                     length > sizeof(body))) {
        return false;
    }
    memcpy(body, shuttle->line + 1, sizeof(body)); /* the handler may write its answer there */
    if (!ucs_reads_take_lines()) {
        ucs_prefetch_to_write((const char *)shuttle->line); /* it arrives while the handler runs */
    }
    shuttle->word = word;
    if (ucs_likely(lane->failure == UCS_OK)) {
        uct_shm_shuttle_keep(lane, shuttle);
    }
    lane->rx.sequence++;
    uct_shm_record_handler(lane, (uint8_t)word)(&lane->super, body, length);
    return true;
}

/* The same for whichever shuttle has the next record. */
bool uct_shm_shuttles_deliver(uct_shm_lane_t *lane);

#endif
