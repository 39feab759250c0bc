#include "meter.h"

#include <string.h>

void perf_meter_start(perf_meter_t *meter)
{
    memset(meter->buckets, 0, sizeof(meter->buckets));
    meter->start = meter->interval = meter->now = (perf_mark_t){0, ucs_time_now()};
    meter->first_tick = meter->tick = perf_ticks();
    meter->next_look                = meter->tick + PERF_LOOK_TICKS;
    meter->threads                  = 1;
    meter->due                      = &meter->spare;
}

void perf_meter_look(perf_meter_t *meter, bool may_report)
{
    ++*meter->due;
    meter->due       = &meter->spare;
    meter->now.time  = ucs_time_now();
    meter->tick_time = (double)(meter->now.time - meter->start.time) /
                       (double)ucs_max(perf_ticks() - meter->first_tick, 1);
    if (may_report && meter->report != NULL && meter->now.time - meter->interval.time >= UCS_SEC) {
        meter->report(meter);
        meter->interval = meter->now;
        meter->tick     = perf_ticks(); /* printing is no part of the next iteration */
    }
    meter->next_look = meter->tick + PERF_LOOK_TICKS;
}

/* The threads together took from the first start to the last end. */
void perf_meter_merge(perf_meter_t *total, const perf_meter_t *meter)
{
    for (size_t i = 0; i < ucs_array_size(total->buckets); i++) {
        total->buckets[i] += meter->buckets[i];
    }
    total->start.time = ucs_min(total->start.time, meter->start.time);
    total->now.time   = ucs_max(total->now.time, meter->now.time);
    total->interval   = total->start;
    total->threads++;
}

perf_rate_t perf_meter_rate(const perf_meter_t *meter, const perf_mark_t *since)
{
    since = since->count < meter->now.count ? since : &meter->start;

    double microseconds = (double)ucs_max(meter->now.time - since->time, 1) / UCS_USEC /
                          (double)((meter->now.count - since->count) * meter->legs);
    double messages = 1e6 / microseconds * meter->threads;
    return (perf_rate_t){microseconds, messages * (double)meter->size / UCS_MIB, messages};
}

double perf_meter_percentile(const perf_meter_t *meter, double rank)
{
    double wanted = rank / 100 * (double)(meter->now.count * meter->threads);
    uint64_t seen = meter->buckets[0];
    size_t bucket = 0;

    while ((seen == 0 || (double)seen < wanted) && bucket + 1 < ucs_array_size(meter->buckets)) {
        seen += meter->buckets[++bucket];
    }
    size_t shift    = ucs_max(bucket >> PERF_BUCKET_BITS, 1) - 1;
    uint64_t middle = ((bucket - (shift << PERF_BUCKET_BITS)) << shift) + UCS_BIT(shift) / 2;
    return (double)middle * meter->tick_time / UCS_USEC / meter->legs;
}
