/* Times every iteration into a histogram whose buckets are under 1% wide. */
#ifndef TOOLS_PERFTEST_METER_H_
#define TOOLS_PERFTEST_METER_H_

#include <ucs/time/clock.h>

#define PERF_BUCKET_BITS 7
#define PERF_LOOK_TICKS  UCS_BIT(22) /* between two looks at the real clock */

typedef struct {
    uint64_t count;
    ucs_time_t time;
} perf_mark_t;

typedef struct perf_meter {
    uint64_t tick;
    uint64_t next_look;
    uint64_t first_tick;
    double tick_time; /* nanoseconds */
    perf_mark_t start, interval, now;
    void (*report)(const struct perf_meter *meter); /* once a second; may be NULL */
    unsigned legs;                                  /* transfers in an iteration */
    unsigned threads;                               /* meters merged into this one */
    size_t size;
    uint64_t *due; /* the last iteration's bucket until it is counted, and then `spare` */
    uint64_t spare;
    uint64_t buckets[64 << PERF_BUCKET_BITS];
} perf_meter_t;

typedef struct {
    double microseconds; /* per transfer */
    double megabytes;    /* per second, of 2^20 bytes, over all threads */
    double messages;
} perf_rate_t;

/* The CPU's counter costs less than the clock, which matters for an operation of 10 ns. */
UCS_INLINE uint64_t perf_ticks(void)
{
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return ucs_time_now();
#endif
}

void perf_meter_start(perf_meter_t *meter);
void perf_meter_look(perf_meter_t *meter, bool may_report);
void perf_meter_merge(perf_meter_t *total, const perf_meter_t *meter);

UCS_INLINE void perf_meter_count(perf_meter_t *meter)
{
    uint64_t tick  = ucs_max(perf_ticks(), meter->tick);
    uint64_t span  = tick - meter->tick;
    unsigned shift = 63 - PERF_BUCKET_BITS - __builtin_clzll(span | UCS_BIT(PERF_BUCKET_BITS));

    /* One iteration late: loads can stall behind a store whose address waits for the counter. */
    ++*meter->due;
    meter->due = &meter->buckets[(shift << PERF_BUCKET_BITS) + (span >> shift)];
    meter->now.count++;
    meter->tick = tick;
    if (ucs_unlikely(tick > meter->next_look)) {
        perf_meter_look(meter, true);
    }
}

/* `since` is the meter's `start` or `interval`. */
perf_rate_t perf_meter_rate(const perf_meter_t *meter, const perf_mark_t *since);

/* Microseconds per transfer that `rank` percent of the iterations did not exceed. */
double perf_meter_percentile(const perf_meter_t *meter, double rank);

#endif
