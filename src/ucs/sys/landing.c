#include "landing.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define UCS_LANDING_GRAIN (16 * UCS_KIB)

/* After so much has landed elsewhere, a buffer has left one process's share of any cache. */
#define UCS_LANDING_COLD_KIB (8 * 1024)

/* Meanwhile it fetches as much of `other` as it copies, up to `other_length`. */
static void ucs_copy_and_fetch(char *dest, const char *source, size_t length, uintptr_t other,
                               size_t other_length)
{
#ifdef __x86_64__
    size_t done = -(uintptr_t)dest % 64;

    ucs_copy_short(dest, source, done);
    for (; done + 64 <= length; done += 64) {
        __builtin_prefetch(source + done + 512);
        if (done < other_length) {
            __builtin_prefetch((const char *)(other + done), 0, 2);
        }
        for (size_t i = done; i < done + 64; i += 16) {
            _mm_stream_si128((__m128i *)(dest + i), _mm_loadu_si128((const __m128i *)(source + i)));
        }
    }
    ucs_copy_short(dest + done, source + done, length - done);
    _mm_sfence();
#else
    memcpy(dest, source, length); /* Arm's cores see a run of whole lines for themselves */
#endif
}

void ucs_copy_past_cache(char *dest, const char *source, size_t length)
{
    ucs_copy_and_fetch(dest, source, length, 0, 0);
}

void ucs_land_long(ucs_landing_t *landing, void *dest, const void *source, size_t length)
{
    uint32_t *seen =
        &landing->seen[((uintptr_t)dest + length / 2) / UCS_LANDING_GRAIN % UCS_LANDING_PLACES];
    bool is_cold = landing->landed - *seen > UCS_LANDING_COLD_KIB;

    *seen = landing->landed += (uint32_t)(length / UCS_KIB);
    if (is_cold) {
        size_t fetched = ucs_min(landing->outgoing_end - landing->outgoing, length);
        ucs_copy_and_fetch(dest, source, length, landing->outgoing, fetched);
        landing->outgoing += fetched;
    } else {
        memcpy(dest, source, length);
    }
}
