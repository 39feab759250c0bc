/* A shared machine's speed changes within a second. So all contenders of a row run at once, and
 * sleep but for their turns of a few milliseconds, which turns.py deals out.
 *
 * A host can also move two virtual CPUs between a shared cache and separate ones. So each turn
 * reports their distance, before and after its work. */
#ifndef BENCH_TURNS_H
#define BENCH_TURNS_H

#include "measure.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>

typedef struct {
    int rank;
    void (*step)(void); /* NULL for a rank that only serves the other */
    int ops;            /* in a step */
    /* Waits for every rank, and returns the number that rank 0 gave. */
    long (*agree)(long number);
    bool is_crowded; /* there are more ranks than CPUs */
} work_t;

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

/* A cache line's time between the two CPUs. */
static inline double distance_ns(const work_t *work)
{
    return work->is_crowded ? 1 : median_ns(placement_round_trip, 10, 2);
}

/* In a crowd, one rank can run many steps ahead of the last. */
static inline double time_steps(const work_t *work, long steps)
{
    double start = now_ns();

    for (long i = 0; work->step != NULL && i < steps; i++) {
        work->step();
    }
    if (work->is_crowded) {
        work->agree(0);
    }
    return (now_ns() - start) / steps;
}

/* Steps that fill a turn. The first ones are slow, and a crowd's turn must dwarf its meeting. */
static inline long count_steps(const work_t *work)
{
    double length = work->is_crowded ? 1e8 : getenv("BENCH_QUICK") != NULL ? 2e6 : 1e7;
    long steps    = 1;

    for (int i = 0; i < 5; i++) {
        long fitting = 1 + (long)(length / time_steps(work, steps));
        steps        = work->agree(fitting < 32 * steps ? fitting : 32 * steps);
    }
    return steps;
}

static inline int open_in(const char *folder, const char *name, int flags)
{
    int fd = openat(open(folder, O_PATH), name, flags);

    REQUIRE(fd >= 0);
    return fd;
}

/* Every rank calls it. BENCH_TURNS names a folder with two pipes, `go` and `done`, and a `page` of
 * zeros. Without it, as under a profiler, rank 0 prints the median cost of an operation in ns. */
static inline void take_turns(work_t work)
{
    const char *folder = getenv("BENCH_TURNS");
    double costs[BATCHES];
    long steps = 0;
    char token;

    if (folder == NULL) {
        steps = count_steps(&work);
        for (int i = 0; i < BATCHES; i++) {
            costs[i] = time_steps(&work, steps) / work.ops;
        }
        work.agree(0);
        qsort(costs, BATCHES, sizeof(*costs), by_value);
        REQUIRE(work.rank != 0 || printf("%.1f\n", costs[BATCHES / 2]) > 0);
        return;
    }
    int go = open_in(folder, "go", O_RDONLY), done = open_in(folder, "done", O_WRONLY);
    placement.rank = work.rank;
    placement.flags =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open_in(folder, "page", O_RDWR), 0);
    REQUIRE(placement.flags != MAP_FAILED);
    work.agree(0);
    REQUIRE(work.rank != 0 || dprintf(done, "0\n") > 0); /* it is ready */
    while (read(go, &token, 1) == 1) {
        alarm(100);
        work.agree(0);
        steps         = steps > 0 ? steps : count_steps(&work);
        double before = distance_ns(&work);
        time_steps(&work, steps / 4 + 1); /* the others have had the caches */
        double cost = time_steps(&work, steps) / work.ops;
        work.agree(0);
        double after = distance_ns(&work);
        REQUIRE(work.rank != 0 || dprintf(done, "%.2f %.1f %.1f\n", cost, before, after) > 0);
    }
}

#endif
