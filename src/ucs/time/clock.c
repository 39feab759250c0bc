#include "clock.h"

#include <time.h>

ucs_time_t ucs_time_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (ucs_time_t)now.tv_sec * UCS_SEC + (ucs_time_t)now.tv_nsec;
}
