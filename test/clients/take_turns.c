/* For a job with more ranks than cores, confined to one core and one session: a rank that the
 * witness would put to sleep hands the core straight to the next. The kernel shares time between
 * sessions first, so no bystander gets the slice, as long as the launcher starts no new ones. */
#include <sched.h>
#include <time.h>
#include <unistd.h>

#define LONGEST_NAP_NANOSECONDS 20000

int nanosleep(const struct timespec *time, struct timespec *left)
{
    if (time->tv_sec == 0 && time->tv_nsec <= LONGEST_NAP_NANOSECONDS) {
        return sched_yield();
    }
    return clock_nanosleep(CLOCK_MONOTONIC, 0, time, left) == 0 ? 0 : -1;
}

pid_t setsid(void)
{
    return setpgid(0, 0) == 0 ? getpid() : -1;
}
