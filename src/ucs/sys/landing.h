/* Long copies into a caller's buffer. An ordinary store first reads its line from memory, which
 * costs more than the copy itself where the buffer is in no cache. One that bypasses the cache does
 * not, but makes the caller's next read a miss. So each worker remembers where its copies have
 * lately landed, and bypasses the cache only elsewhere.
 *
 * Such a copy only writes to memory, and leaves room to read from there at the same time. In an
 * exchange, it fetches what the worker will send next. */
#ifndef UCS_SYS_LANDING_H_
#define UCS_SYS_LANDING_H_

#include <ucs/sys/copy.h>

BEGIN_C_DECLS

#define UCS_LANDING_MIN    (8 * UCS_KIB)
#define UCS_LANDING_PLACES 1024

/* All zero is a fresh one. */
typedef struct {
    uintptr_t outgoing, outgoing_end;  /* what is still to fetch; it may be unmapped by now */
    uint32_t landed;                   /* KiB, in all */
    uint32_t seen[UCS_LANDING_PLACES]; /* `landed` at the last copy to an address of that class */
} ucs_landing_t;

/* Of at least a line. Other cores see its stores before any later one. */
void ucs_copy_past_cache(char *dest, const char *source, size_t length);

void ucs_land_long(ucs_landing_t *landing, void *dest, const void *source, size_t length);

/* The worker will soon send these bytes. */
UCS_INLINE void ucs_landing_fetch_meanwhile(ucs_landing_t *landing, const void *start,
                                            size_t length)
{
    landing->outgoing     = (uintptr_t)start;
    landing->outgoing_end = (uintptr_t)start + length;
}

UCS_INLINE void ucs_land(ucs_landing_t *landing, void *dest, const void *source, size_t length)
{
    if (ucs_likely(length < UCS_LANDING_MIN)) {
        ucs_copy(dest, source, length);
    } else {
        ucs_land_long(landing, dest, source, length);
    }
}

END_C_DECLS

#endif
