/* A burst is a row of messages with one id and length, a cache line each, that a transport hands
 * over in one call. For messages that short, a call and its checks cost as much as the delivery. */
#ifndef UCT_API_BURST_H_
#define UCT_API_BURST_H_

#include <uct/api/worker.h>

#define UCT_BURST_LINE 64
#define UCT_BURST_STEP UCS_BIT(32) /* from one message's word to the next's */

/* A line starts with a word. If that is the expected one, a message follows it. */
typedef struct {
    char *line;
    uint64_t word;
} uct_burst_place_t;

struct uct_burst {
    uct_burst_place_t first; /* known to be there */
    const char *end;         /* falls if the lane is closed meanwhile */
    size_t length;
};

UCS_INLINE const char *uct_burst_message(uct_burst_place_t place)
{
    return place.line + sizeof(place.word);
}

/* Steps past a message. False if the burst has no other. */
UCS_INLINE bool uct_burst_next(const uct_burst_t *burst, uct_burst_place_t *place)
{
    place->line += UCT_BURST_LINE;
    place->word += UCT_BURST_STEP;
    return ucs_likely((uintptr_t)place->line < (uintptr_t)burst->end &&
                      __atomic_load_n((uint64_t *)place->line, __ATOMIC_ACQUIRE) == place->word);
}

#endif
