/* An errand asks the peer to move one piece of a put or get. A peer that polls does that sooner
 * than the kernel, or beside it. From one that does not, the origin recalls its errands.
 *
 * They are numbered, and one word in the origin's slot, `errand_turn`, says whose turn it is:
 *
 *   word       | the peer begins n | it succeeds | it cannot | the origin recalls up to m
 *   -----------+-------------------+-------------+-----------+---------------------------
 *   n, open    | n, running        | n + 1, open | n, open   | m, open
 *   n, running | -                 | n + 1, open | n, open   | it must wait
 *
 * So each piece is written once. A get is never `running`, since a late answer does no harm. */
#ifndef UCT_SHM_ERRAND_H_
#define UCT_SHM_ERRAND_H_

#include "lane.h"

enum {
    UCT_SHM_TURN_OPEN,
    UCT_SHM_TURN_RUNNING
};

enum {
    UCT_SHM_ERRAND_PUT,    /* the data follows */
    UCT_SHM_ERRAND_GET,    /* the data comes with the answer */
    UCT_SHM_ERRAND_FETCH,  /* a put by the peer's cross-memory copy; the origin's address follows */
    UCT_SHM_ERRAND_DELIVER /* the same for a get */
};

#define UCT_SHM_PIECE         (16 * UCS_KIB) /* the most that travels with an errand or its answer */
#define UCT_SHM_MAX_FOLLOWING 15

typedef struct {
    uint32_t serial;
    uint32_t kind : 4;
    uint32_t following : 4; /* whole pieces of the same transfer, as far as this can count */
    uint32_t length : 24;
    uct_mem_t place;
} uct_shm_errand_t;

/* All errands before `next` have succeeded. The last of them is the get whose data follows. */
typedef struct {
    uint32_t next;
    uint32_t unused;
} uct_shm_answer_t;

UCS_INLINE uint64_t uct_shm_turn(uint32_t serial, unsigned state)
{
    return (uint64_t)serial << 32 | state;
}

void uct_shm_errand_handle(uct_shm_lane_t *lane, const char *body, size_t length);

/* Sends the answer that the lane owes. One that finds no room is dropped: the word tells too. */
void uct_shm_errand_answer(uct_shm_lane_t *lane);

#endif
