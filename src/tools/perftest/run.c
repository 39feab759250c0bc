/* A test is a series of rounds: warm-up, checks, and last the timed one. */
#include "run.h"

#include <tools/common/tool.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERF_CHECK_ROUNDS 16

static const perf_layer_t *perf_layer(const perf_test_t *test)
{
    return test->is_uct ? &perf_uct_layer : &perf_ucp_layer;
}

/* Never 0, which marks a byte that did not arrive, and with no period that hides a shift. */
static uint8_t perf_pattern(size_t offset, unsigned round)
{
    uint64_t mixed = (offset + 1 + ((uint64_t)round << 40)) * 0x9e3779b97f4a7c15;

    return (uint8_t)((mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15 >> 56) | 1;
}

/* A put ping-pong ends each message with this. */
static uint8_t perf_marker(uint64_t number)
{
    return (uint8_t)(number % 128 + 1);
}

static bool perf_word_is(const perf_link_t *link, const void *word, uint64_t value)
{
    return link->size == sizeof(uint32_t)
               ? __atomic_load_n((const uint32_t *)word, __ATOMIC_ACQUIRE) == (uint32_t)value
               : __atomic_load_n((const uint64_t *)word, __ATOMIC_ACQUIRE) == value;
}

UCS_INLINE void perf_send(const perf_layer_t *layer, perf_link_t *link)
{
    if (link->test->op == PERF_OP_PUT && link->test->is_ping_pong) {
        link->source.view[link->size - 1] = perf_marker(link->sent);
        perf_buffer_store(&link->source, link->size - 1, 1);
    }
    layer->send(link);
    link->sent++;
}

UCS_INLINE bool perf_has_arrived(const perf_link_t *link)
{
    if (link->test->op != PERF_OP_PUT) {
        return perf_word_is(link, link->target.view, link->seen + 1);
    }
    perf_buffer_load(&link->target, link->size - 1, 1);
    return __atomic_load_n(&link->target.view[link->size - 1], __ATOMIC_ACQUIRE) ==
           perf_marker(link->seen);
}

UCS_INLINE void perf_receive(const perf_layer_t *layer, perf_link_t *link)
{
    if (link->test->op < PERF_OP_PUT) {
        layer->receive(link);
        return;
    }
    while (!perf_has_arrived(link)) {
        perf_link_spin(link, layer->progress(link));
    }
    link->seen++;
}

static void perf_check(const perf_link_t *link, unsigned round, uint64_t count)
{
    const perf_test_t *test = link->test;
    bool is_client          = link->run->is_client;
    bool is_target          = test->is_ping_pong || (link->flags & PERF_FLAG_LOOPBACK) ||
                     is_client == (test->op == PERF_OP_GET);

    perf_buffer_load(&link->target, 0, link->size);
    if (test->op >= PERF_OP_ADD) {
        if ((is_target && !perf_word_is(link, link->target.view, count)) ||
            (is_client && test->op != PERF_OP_ADD && link->window == 1 &&
             !perf_word_is(link, link->source.view, count - 1))) {
            tool_fail("data check failed: %" PRIu64 " atomics gave another total", count);
        }
        return;
    }
    size_t size = is_target ? link->size - (test->op == PERF_OP_PUT && test->is_ping_pong) : 0;
    for (size_t i = 0; i < size; i++) {
        if (link->target.view[i] != perf_pattern(i, round)) {
            tool_fail("data check failed: byte %zu of %zu is 0x%02x, not 0x%02x", i, link->size,
                      link->target.view[i], perf_pattern(i, round));
        }
    }
}

static void perf_rouse_peer(perf_link_t *link)
{
    if (link->passive_since != 0) {
        perf_control_send(link->run->control, "", 1);
        link->passive_since = 0;
    }
}

void perf_link_stalled(perf_link_t *link)
{
    perf_control_watch(link->run->control, -1, 0);
    sched_yield();
    if (link->passive_since != 0 && link->passive_sent != link->sent) {
        link->passive_sent  = link->sent;
        link->passive_since = ucs_time_now();
    } else if (link->passive_since != 0 && ucs_time_now() - link->passive_since > UCS_SEC) {
        fprintf(stderr, "%s stalled with -o, so its target now makes progress\n", link->test->name);
        perf_rouse_peer(link);
    }
}

static void perf_round(perf_link_t *link, unsigned round, uint64_t count)
{
    const perf_layer_t *layer = perf_layer(link->test);
    bool is_ping_pong         = link->test->is_ping_pong;
    bool has_receives         = is_ping_pong || link->test->op < PERF_OP_PUT;
    bool awaits_each = is_ping_pong || (has_receives && (link->flags & PERF_FLAG_LOOPBACK));

    if (link->flags & PERF_FLAG_VERIFY) {
        for (size_t i = 0; i < link->size; i++) {
            link->source.view[i] = perf_pattern(i, round);
        }
    }
    memset(link->target.view, 0, link->size);
    perf_buffer_store(&link->source, 0, link->size);
    perf_buffer_store(&link->target, 0, link->size);
    link->sent = link->seen = 0;
    layer->meet(link);
    if ((link->flags & (PERF_FLAG_PASSIVE | PERF_FLAG_LOOPBACK)) == PERF_FLAG_PASSIVE &&
        !has_receives && round > PERF_CHECK_ROUNDS) {
        if (link->run->is_client) {
            link->passive_since = ucs_time_now();
        } else {
            perf_control_receive(link->run->control, &(char){0}, 1);
        }
    }
    perf_meter_start(&link->meter);
    for (uint64_t i = 0; link->run->is_client && i < count; i++) {
        perf_send(layer, link);
        if (awaits_each) {
            perf_receive(layer, link);
        }
        perf_meter_count(&link->meter);
    }
    for (uint64_t i = 0; !link->run->is_client && has_receives && i < count; i++) {
        perf_receive(layer, link);
        if (is_ping_pong) {
            perf_send(layer, link);
        }
    }
    perf_rouse_peer(link);
    layer->meet(link);
    perf_meter_look(&link->meter, false);
    if ((link->flags & PERF_FLAG_VERIFY) && count > 0) {
        perf_check(link, round, count);
    }
}

static void perf_pin(const cpu_set_t *cpus, unsigned thread)
{
    unsigned skip = thread % (unsigned)CPU_COUNT(cpus);
    cpu_set_t one;
    int cpu = 0;

    while (!CPU_ISSET(cpu, cpus) || skip-- > 0) {
        cpu++;
    }
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    if (sched_setaffinity(0, sizeof(one), &one) != 0) {
        tool_fail("cannot run on CPU %d (%s): give -c one that this process may use", cpu,
                  strerror(errno));
    }
}

static void *perf_thread(void *arg)
{
    perf_link_t *link     = arg;
    const perf_run_t *run = link->run;

    if (link->source.is_device || link->target.is_device) {
        perf_device_attach();
    }
    memset(link->source.view, 1, link->size); /* untouched pages would all be one cached page */
    perf_round(link, 0, run->params.warmup);
    for (unsigned round = 1; (link->flags & PERF_FLAG_VERIFY) && round <= PERF_CHECK_ROUNDS;
         round++) {
        perf_round(link, round, 1);
    }
    link->meter.report = link->index == 0 ? run->report : NULL;
    pthread_barrier_wait(&link->run->warm);
    perf_round(link, PERF_CHECK_ROUNDS + 1, run->params.iterations);
    return NULL;
}

/* Made on its thread's CPU, so that its memory is near; the thread inherits that CPU. */
static perf_link_t *perf_link_open(perf_run_t *run, unsigned index, const perf_link_t *first)
{
    const perf_test_t *test = &perf_tests[run->params.test];
    perf_link_t *link       = tool_allocated(calloc(1, perf_layer(test)->link_size));

    link->run   = run;
    link->test  = test;
    link->index = index;
    link->flags = run->params.flags;
    link->size = link->meter.size = perf_params_size(&run->params);
    link->window                  = (int64_t)run->params.window;
    link->room = ucs_align_up(ucs_max(link->size, run->params.stride * run->params.num_pieces) + 1,
                              ucs_page_size());
    link->meter.legs = test->is_ping_pong && !(link->flags & PERF_FLAG_LOOPBACK) ? 2 : 1;
    if (link->room > ucs_memory_available() / 2 / run->params.threads) {
        tool_fail("buffers for messages of %zu bytes do not fit in memory: lower -s", link->size);
    }
    if (run->cpus != NULL) {
        perf_pin(run->cpus, index);
    }
    perf_layer(test)->open(link, first != NULL ? first : link);
    return link;
}

/* Neither side closes before the other has finished, and has passed its data check. */
static void perf_await_peer(const perf_run_t *run, perf_link_t **links)
{
    struct pollfd control = {.fd = run->control, .events = POLLIN};
    char token            = 0;

    if (run->control == PERF_NO_PEER) {
        return;
    }
    perf_control_send(run->control, &token, 1);
    while (poll(&control, 1, 1) <= 0) {
        for (unsigned i = 0; i < run->params.threads; i++) {
            perf_layer(links[i]->test)->progress(links[i]);
        }
    }
    perf_control_receive(run->control, &token, 1);
}

void perf_run(perf_run_t *run)
{
    const perf_layer_t *layer            = perf_layer(&perf_tests[run->params.test]);
    unsigned count                       = (unsigned)run->params.threads;
    perf_link_t *links[PERF_MAX_THREADS] = {NULL};

    pthread_barrier_init(&run->warm, NULL, count);
    for (unsigned i = 0; i < count; i++) {
        links[i] = perf_link_open(run, i, links[0]);
        if (i + 1 < count && pthread_create(&links[i]->thread, NULL, perf_thread, links[i]) != 0) {
            tool_fail("cannot start thread %u: lower -T", i);
        }
    }
    perf_thread(links[count - 1]);
    run->meter = links[count - 1]->meter;
    for (unsigned i = 0; i + 1 < count; i++) {
        pthread_join(links[i]->thread, NULL);
        perf_meter_merge(&run->meter, &links[i]->meter);
    }
    pthread_barrier_destroy(&run->warm);
    layer->describe(links[0], run->path);
    perf_await_peer(run, links);
    while (count-- > 0) {
        layer->close(links[count]);
        free(links[count]);
    }
}
