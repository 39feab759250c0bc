/* Runs one test. Each thread has a link to its twin in the other process, made by UCP or UCT. */
#ifndef TOOLS_PERFTEST_RUN_H_
#define TOOLS_PERFTEST_RUN_H_

#include "buffer.h"
#include "control.h"
#include "meter.h"
#include "params.h"

#include <ucs/time/clock.h>

#include <pthread.h>
#include <sched.h>

#define PERF_MAX_PATH 256

typedef struct {
    perf_params_t params; /* settled */
    int control;
    bool is_client;
    const cpu_set_t *cpus; /* one for each thread in turn; may be NULL */
    void (*report)(const perf_meter_t *meter);

    pthread_barrier_t warm; /* the threads start their timed rounds together */

    /* Results, for the client. */
    perf_meter_t meter;
    char path[PERF_MAX_PATH]; /* such as tcp/eth0 */
} perf_run_t;

void perf_run(perf_run_t *run);

/* A layer extends this, as its first member. */
typedef struct {
    perf_run_t *run;
    const perf_test_t *test;
    uint64_t flags;
    size_t size;
    int64_t window;
    perf_buffer_t source; /* the peer can reach both */
    perf_buffer_t target;
    size_t room;              /* of each: whole pages */
    ucs_time_t passive_since; /* not 0 while the peer waits for a word before it makes progress */
    uint64_t passive_sent;    /* `sent` at that time */
    uint64_t sent;            /* in this round, as is `seen` */
    uint64_t seen;
    unsigned idle_spins;
    unsigned index;
    pthread_t thread;
    perf_meter_t meter;
} perf_link_t;

typedef struct {
    size_t link_size;
    /* Sets `source` and `target`. `first` is the run's first link. */
    void (*open)(perf_link_t *link, const perf_link_t *first);
    void (*close)(perf_link_t *link);
    unsigned (*progress)(perf_link_t *link);
    /* Waits for room in the window, and starts operation number `sent`. A put writes the peer's
     * target and a get reads its source. An atomic takes the word at the peer's target from `sent`
     * to one more, and fetches into our source. */
    void (*send)(perf_link_t *link);
    /* Expects one more message at `target`, and waits for room in the window. */
    void (*receive)(perf_link_t *link);
    /* Completes everything, and waits until the peer has done so too. */
    void (*meet)(perf_link_t *link);
    void (*describe)(perf_link_t *link, char *path);
} perf_layer_t;

extern const perf_layer_t perf_ucp_layer;
extern const perf_layer_t perf_uct_layer;

void perf_link_stalled(perf_link_t *link);

/* After a progress call. A long wait may mean that the peer needs this core, or has died. */
UCS_INLINE void perf_link_spin(perf_link_t *link, unsigned events)
{
    link->idle_spins = events != 0 ? 0 : link->idle_spins + 1;
    if (ucs_unlikely(link->idle_spins % 1024 == 1023)) {
        perf_link_stalled(link);
    }
}

/* An atomic test's word has the test's size. */
UCS_INLINE void perf_word_store(const perf_link_t *link, void *word, uint64_t value)
{
    if (link->size == sizeof(uint32_t)) {
        *(uint32_t *)word = (uint32_t)value;
    } else {
        *(uint64_t *)word = value;
    }
}

#endif
