#include "random.h"

#include <ucs/sys/hashing.h>
#include <ucs/time/clock.h>

#include <errno.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <unistd.h>

/* For sandboxes that refuse getrandom: the kernel's start-up entropy, made unique per call. */
static uint64_t ucs_random_fallback(void)
{
    static uint64_t calls;
    uint64_t entropy[2];

    memcpy(entropy, (const void *)getauxval(AT_RANDOM), sizeof(entropy));
    return ucs_mix64(entropy[0] + __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED)) ^
           ucs_mix64(entropy[1] + ucs_time_now()) ^ ucs_mix64((uint64_t)getpid());
}

uint64_t ucs_random(void)
{
    uint64_t value = 0;

    while (value == 0) {
        if (getrandom(&value, sizeof(value), 0) < 0 && errno != EINTR) {
            value = ucs_random_fallback();
        }
    }
    return value;
}
