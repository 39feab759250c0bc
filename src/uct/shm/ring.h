/* The writing end of a ring: its room, and the words that publish its records. */
#ifndef UCT_SHM_RING_H_
#define UCT_SHM_RING_H_

#include "shm.h"

#include <ucs/sys/copy.h>

/* Makes `size` bytes fit between `place` and `limit`, if the receiver has left that much. */
bool uct_shm_tx_make_room(uct_shm_lane_t *lane, size_t size);

bool uct_shm_tx_notify(uct_shm_lane_t *lane); /* returns true */

UCS_INLINE bool uct_shm_tx_fits(const uct_shm_lane_t *lane, size_t length)
{
    return (uintptr_t)lane->tx.place + uct_shm_record_size(length) <= (uintptr_t)lane->tx.limit;
}

UCS_INLINE bool uct_shm_tx_reserve(uct_shm_lane_t *lane, size_t length)
{
    return ucs_likely(uct_shm_tx_fits(lane, length)) ||
           uct_shm_tx_make_room(lane, uct_shm_record_size(length));
}

UCS_INLINE bool uct_shm_tx_is_large(const uct_shm_lane_t *lane)
{
    return lane->tx.start != lane->tx.slot->ring;
}

/* Old payload where the next record will start must not pass for that record. Looking is cheaper
 * than clearing, which would take the line out of the receiver's cache. */
UCS_INLINE void uct_shm_tx_defuse(char *next, uint32_t sequence)
{
    if (ucs_unlikely(__atomic_load_n((uint64_t *)next, __ATOMIC_RELAXED) >> 32 == sequence)) {
        __atomic_store_n((uint64_t *)next, (uint64_t)~sequence << 32, __ATOMIC_RELAXED);
    }
}

/* Returns the word for a record, after which the receiver will look at `place`. */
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

/* Counts the bytes of all records in this ring. */
UCS_INLINE uint64_t uct_shm_tx_position(const uct_shm_lane_t *lane)
{
    return lane->tx.carried + (size_t)(lane->tx.place - lane->tx.start);
}

/* On its first lap, a ring's lines are in nobody's cache, and its pages may never be needed. */
UCS_INLINE void uct_shm_tx_note_burst(uct_shm_lane_t *lane, size_t size)
{
    if (ucs_unlikely(ucs_list_is_empty(&lane->tx.warm_link)) && !ucs_copy_waits_for_lines() &&
        lane->tx.carried != 0) {
        lane->tx.idle_at = uct_shm_tx_position(lane) - size;
        ucs_list_add_tail(&uct_shm_lane_iface(lane)->warming, &lane->tx.warm_link);
    }
}

#endif
