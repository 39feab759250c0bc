/* A host can move two virtual CPUs between a shared cache and separate ones, above all when a
 * process starts. So the program that is timed reports their distance itself, before and after. */
#ifndef BENCH_PLACEMENT_H
#define BENCH_PLACEMENT_H

#include "measure.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>

static struct {
    struct {
        _Alignas(128) atomic_ulong value;
    } * flags;
    unsigned long round;
    int rank;
} placement;

static inline void placement_round_trip(void)
{
    placement.round++;
    for (int turn = 0; turn < 2; turn++) {
        atomic_ulong *flag = &placement.flags[turn].value;
        if (turn == placement.rank) {
            atomic_store_explicit(flag, placement.round, memory_order_release);
        }
        while (atomic_load_explicit(flag, memory_order_relaxed) < placement.round) {
        }
    }
}

/* Both ranks call it. It does nothing unless BENCH_PAGE names a file of 4096 zeros. */
static inline void report_placement(int rank)
{
    const char *path = getenv("BENCH_PAGE");

    if (path == NULL) {
        return;
    }
    if (placement.flags == NULL) {
        int fd          = open(path, O_RDWR);
        placement.flags = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        placement.rank  = rank;
        REQUIRE(placement.flags != MAP_FAILED && close(fd) == 0);
    }
    double cost = median_ns(placement_round_trip, 50, 2);
    if (rank == 0) {
        printf("placement %.1f\n", cost);
    }
}

#endif
