/* Timing, pinning and payload checks shared by the benchmark programs. */
#ifndef BENCH_MEASURE_H
#define BENCH_MEASURE_H

#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    BATCHES = 21,
    WINDOW  = 64
};

#define REQUIRE(cond) \
    do { \
        if (!(cond)) { \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #cond); \
            _exit(1); \
        } \
    } while (0)

static inline double now_ns(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

static inline void pin(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    REQUIRE(sched_setaffinity(0, sizeof(set), &set) == 0);
}

static inline int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Median cost in ns of one of a step's `ops` operations, after one warm-up batch. */
static inline double median_ns(void (*step)(void), long steps, int ops)
{
    double cost[BATCHES + 1];
    for (int b = 0; b <= BATCHES; b++) {
        double start = now_ns();
        for (long i = 0; i < steps; i++) {
            step();
        }
        cost[b] = (now_ns() - start) / steps / ops;
    }
    qsort(cost + 1, BATCHES, sizeof(*cost), by_value);
    return cost[1 + BATCHES / 2];
}

static inline char *new_buffer(size_t size)
{
    char *buffer = aligned_alloc(4096, (size + 4095) & ~4095ul);
    REQUIRE(buffer != NULL);
    for (size_t i = 0; i < size; i++) {
        buffer[i] = (char)(i * 131 + (i >> 12));
    }
    return buffer;
}

/* Every message carries its round number at both ends. */
static inline void stamp(char *buffer, size_t size, uint64_t round)
{
    if (size < 16 && size != 8) {
        buffer[0] = buffer[size - 1] = (char)round;
        return;
    }
    memcpy(buffer, &round, 8);
    memcpy(buffer + size - 8, &round, 8);
}

static inline void check_stamp(const char *buffer, size_t size, uint64_t round)
{
    REQUIRE(size < 16 && size != 8
                ? buffer[0] == (char)round && buffer[size - 1] == (char)round
                : memcmp(buffer, &round, 8) == 0 && memcmp(buffer + size - 8, &round, 8) == 0);
}

/* Between the stamps a received buffer must equal what new_buffer() makes. */
static inline void check_body(const char *buffer, size_t size)
{
    for (size_t i = 8; i + 8 < size; i++) {
        REQUIRE(buffer[i] == (char)(i * 131 + (i >> 12)));
    }
}

#endif
