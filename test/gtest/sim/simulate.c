/* Usage: simulate [-v] [RUNS [FIRST_SEED]]
 *
 * Runs random programs on the sim transport, one for each seed. -v traces every step. */
#include "world.h"

#include <ucp/base/worker.h>

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_ROUNDS   200000
#define OUTAGE       (900 * UCS_SEC)
#define MAX_ALARMS   30
#define LATE_ALARMS  4 /* the last ones, which show who gives up */
#define IDLE_ROUNDS  30
#define RUN_PATIENCE 60 /* seconds */

world_t world;

static ucp_context_h contexts[2][MAX_NODES]; /* without and with wake-ups */
static char replay_hint[64];

void world_fail(const char *what, const char *file, int line)
{
    printf("%s:%d: violated: %s\n", file, line, what);
    for (unsigned i = 0; i < world.num_nodes && world.is_verbose; i++) {
        if (world.nodes[i].worker != NULL) {
            ucp_worker_print_info(world.nodes[i].worker, stdout);
        }
    }
    fflush(stdout);
    abort();
}

static void on_crash(int number)
{
    if (write(STDOUT_FILENO, replay_hint, strlen(replay_hint)) >= 0) {
        _exit(1);
    }
}

/* Sanitizers end by abort, so that the seed is printed. */
const char *__asan_default_options(void) __attribute__((visibility("default")));
const char *__ubsan_default_options(void) __attribute__((visibility("default")));

const char *__asan_default_options(void)
{
    return "abort_on_error=1";
}

const char *__ubsan_default_options(void)
{
    return "abort_on_error=1";
}

#define PICK(...) \
    ((const uint64_t[]){__VA_ARGS__})[sim_below(sizeof((uint64_t[]){__VA_ARGS__}) / 8)]

static void choose_transport(void)
{
    size_t scale = world.has_large_messages ? 128 : 1;

    sim_settings = (sim_settings_t){
        .max_message         = (uint32_t)(PICK(UCT_MIN_MESSAGE, 200, 1024, 4096) * scale),
        .max_inject          = PICK(0, 16, 100),
        .max_rma             = PICK(100, 1000, 100000) * scale,
        .rndv_threshold      = PICK(1, 100, 1000, SIZE_MAX),
        .rma_threshold       = PICK(1, 100, SIZE_MAX),
        .caps                = PICK(0, UCT_LANE_CAP_GET, UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT,
                                    UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT),
        .unreachable_devices = PICK(0, 0, 0, 0, 1, 2),
        .max_put_inject      = PICK(0, 0, 64, 1000),
        .has_small_second    = PICK(0, 1),
        .outage              = world.has_cuts ? OUTAGE : 0,
        .queue_depth         = PICK(1, 4, 64),
        .is_traced           = world.is_verbose,
        .places              = PICK(0, 1),
        .refuse              = PICK(0, 100, 500),
        .defer               = PICK(0, 300, 1024),
        .done_inline         = PICK(0, 300),
        .delay               = PICK(0, 200, 600),
        .unsupported         = PICK(0, 0, 100),
    };
}

static void node_start(node_t *node, bool sleeps)
{
    ucp_worker_params_t params = {
        .field_mask   = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
        .thread_mode  = PICK(UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_MULTI),
        .am_alignment = PICK(1, 1, 64, 256)};
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                              UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = &node->region,
                                .length  = sizeof(node->region)};
    size_t length;

    memset(node, 0, sizeof(*node));
    memcpy(node->region.readable, world.noise, REGION_PART);
    node->index               = (unsigned)(node - world.nodes);
    node->context             = contexts[sleeps][node->index];
    ucp_core_config_t *config = &node->context->config;
    config->rndv_scheme       = PICK(UCP_RNDV_SCHEME_AUTO, UCP_RNDV_SCHEME_AUTO,
                                     UCP_RNDV_SCHEME_PUT_ZCOPY, UCP_RNDV_SCHEME_AM);
    config->max_rndv_rails    = PICK(1, 2);
    config->max_rma_rails     = PICK(1, 2);
    config->failover          = world.is_all_failover && world.failover_share < 1024;
    config->max_unexpected    = PICK(1000, UCS_MIB * 64, UCS_MIB * 64);
    while (ucp_worker_create(node->context, &params, &node->worker) != UCS_OK) {
        CHECK(world.may_fail);
    }
    while (ucp_worker_get_address(node->worker, &node->address, &length) != UCS_OK) {
        CHECK(world.may_fail);
    }
    while (ucp_mem_map(node->context, &map, &node->memh) != UCS_OK) {
        CHECK(world.may_fail);
    }
    while (ucp_rkey_pack(node->context, node->memh, &node->packed_key, &length) != UCS_OK) {
        CHECK(world.may_fail);
    }
    TRACE("node %u is worker %02x\n", node->index, (uint8_t)node->worker->uct.id);
    act_set_handlers(node);
    if (world.has_listeners) {
        link_listen(node);
    }
}

/* As far as its peers can tell, the process has died. */
static void node_kill(node_t *node)
{
    TRACE("node %u ends\n", node->index);
    for (unsigned i = 0; i < world.num_nodes; i++) {
        world.is_disturbed[node->index][i] = true;
        node->links[i]                     = NULL;
    }
    for (link_t *link = world.links; link < world.links + world.num_links; link++) {
        if (link->from == node && link->ep != NULL) {
            ucp_rkey_destroy(link->rkey);
            link->ep = NULL;
        }
    }
    if (node->listener != NULL) {
        ucp_listener_destroy(node->listener);
    }
    ucp_worker_destroy(node->worker);
    node->worker = NULL;
    CHECK(ucp_mem_unmap(node->context, node->memh) == UCS_OK);
    for (op_t *op = world.ops; op < world.ops + world.num_ops; op++) {
        if (op->node == node && op->status == UCS_INPROGRESS) {
            op_abandon(op);
        }
    }
}

/* A sleeper runs only once its descriptor is readable, so a lost wake-up shows as a hang. */
static bool node_progress(node_t *node)
{
    ucp_worker_h worker = node->worker;

    if (worker == NULL) {
        return false;
    }
    bool is_alarmed = worker->alarm_clock.next_tick <= host_time;
    if ((node->is_asleep && !is_alarmed &&
         poll(&(struct pollfd){worker->uct.event_fd, POLLIN, 0}, 1, 0) == 0)) {
        return false;
    }
    node->is_asleep = false;
    if (ucp_worker_progress(worker) > 0 || is_alarmed) {
        return true;
    }
    host_time += 5 * UCS_MSEC;
    if (!worker->uct.wakeup) {
        return worker->attention;
    }
    node->is_asleep = ucp_worker_arm(worker) == UCS_OK;
    return !node->is_asleep;
}

static bool progress_all(void)
{
    bool is_busy = false;

    for (node_t *node = world.nodes; node < world.nodes + world.num_nodes; node++) {
        is_busy |= node_progress(node) || (node->worker != NULL && act_collect(node));
    }
    return is_busy;
}

static bool skip_to_alarm(ucs_time_t lateness)
{
    ucs_time_t next = UCS_TIME_NEVER;

    for (const node_t *node = world.nodes; node < world.nodes + world.num_nodes; node++) {
        next = ucs_min(next, node->worker != NULL ? node->worker->alarm_clock.next_tick : next);
    }
    host_time = next == UCS_TIME_NEVER ? host_time : ucs_max(host_time, next) + lateness;
    return next != UCS_TIME_NEVER;
}

/* A route that never works is tried for ever, and listeners are polled by the clock. */
static void settle(void)
{
    unsigned alarms = world.may_fail ? 10 * MAX_ALARMS : MAX_ALARMS;

    for (unsigned round = 0, idle = 0; idle <= (world.has_listeners ? IDLE_ROUNDS : 0); round++) {
        CHECK(round < MAX_ROUNDS);
        idle = progress_all() ||
                       (alarms > 0 && skip_to_alarm(alarms <= LATE_ALARMS ? OUTAGE : 0) && alarms--)
                   ? 0
                   : idle + 1;
    }
}

static void flip_links(void)
{
    unsigned devices = (unsigned)PICK(0, 0, 1, 1, 2, SIM_ALL_DEVICES);

    TRACE("the silent devices are %#x\n", devices);
    sim_cut_links(devices);
    host_time += PICK(0, 0, 200, 1100) * UCS_MSEC;
}

static void play(unsigned kills)
{
    unsigned progress_share = PICK(300, 600, 800);
    unsigned cuts           = world.has_cuts ? PICK(30, 100, 300) : 0;
    ucs_time_t end          = host_time + 15 * UCS_SEC; /* before anybody gives up */

    for (size_t steps = 1 + sim_below(cuts != 0 || world.has_listeners ? 200 : 80);
         steps > 0 && host_time < end; steps--) {
        if (sim_chance(cuts)) {
            flip_links();
        }
        node_t *node = &world.nodes[sim_below(world.num_nodes)];
        if (node->worker == NULL) {
            continue;
        }
        if (sim_chance(kills)) {
            node_kill(node);
        } else if (sim_chance(progress_share)) {
            node_progress(node);
        } else {
            act_randomly(node);
        }
    }
}

static void wind_up(void)
{
    world.is_ending = true;
    sim_cut_links(0);
    for (const link_t *link = world.links; link < world.links + world.num_links; link++) {
        act_meet_stream(link);
    }
    settle();
    for (op_t *op = world.ops; op < world.ops + world.num_ops; op++) {
        act_cancel(op);
    }
    check_all_delivered();
    check_tag_order();
    world.is_closing = true;
    for (link_t *link = world.links; link < world.links + world.num_links; link++) {
        if (link->ep != NULL) {
            act_close(link, false);
            node_progress(&world.nodes[sim_below(world.num_nodes)]);
            if (world.has_cuts && sim_chance(200)) {
                sim_cut_links((unsigned)sim_below(SIM_ALL_DEVICES + 1));
            }
        }
    }
    sim_cut_links(0);
    for (unsigned i = 0; i < world.num_nodes * world.num_nodes; i++) {
        act_pair_up(&world.nodes[i / world.num_nodes], &world.nodes[i % world.num_nodes]);
    }
    settle();
    check_all_delivered();
    CHECK(sim_counts.lanes == 0);
    for (node_t *node = world.nodes; node < world.nodes + world.num_nodes; node++) {
        if (node->worker != NULL) {
            CHECK(ucs_mpool_in_use(&node->worker->requests) == 0);
            CHECK(node->worker->request_ids.count == 0);
            node_kill(node);
        }
        ucp_worker_release_address(NULL, node->address);
        ucp_rkey_buffer_release(node->packed_key);
    }
    for (op_t *op = world.ops; op < world.ops + world.num_ops; op++) {
        op_destroy(op);
    }
    CHECK(sim_counts.loans == 0);
}

static void run(uint64_t seed)
{
    long allocations = host_allocations;

    snprintf(replay_hint, sizeof(replay_hint), "replay with: simulate -v 1 %" PRIu64 "\n", seed);
    sim_reset(seed);
    memset(world.is_disturbed, 0, sizeof(world.is_disturbed));
    host_time       = UCS_SEC;
    world.is_ending = world.is_closing = false;
    world.clock = world.num_ops = world.num_links = 0;
    world.num_nodes                               = PICK(2, 2, 3);
    world.has_large_messages                      = sim_chance(8);
    world.has_forced_closes                       = sim_chance(400);
    world.has_listeners                           = sim_chance(10);
    world.has_cuts                                = sim_chance(400);
    world.is_all_failover                         = sim_chance(world.has_cuts ? 700 : 50);
    world.failover_share = world.is_all_failover ? PICK(300, 1024) : PICK(0, 0, 0, 300);
    choose_transport();
    sim_settings.fault       = PICK(0, 0, 0, 0, 0, 20);
    host_allocation_failures = PICK(0, 0, 0, 0, 0, 30);
    world.may_fail           = sim_settings.fault != 0 || host_allocation_failures != 0 ||
                     /* One end may begin to keep its messages only after some are lost. */
                     (world.has_cuts && !world.is_all_failover && world.failover_share != 0);
    bool sleeps = !world.has_listeners && sim_chance(100); /* whose timers are not simulated */
    for (unsigned i = 0; i < world.num_nodes; i++) {
        node_start(&world.nodes[i], sleeps);
    }
    play(PICK(0, 0, 0, 20));
    wind_up();
    host_allocation_failures = 0;
    CHECK(host_allocations == allocations);
}

static void world_create(void)
{
    static uint64_t noise[2 * MAX_LENGTH / sizeof(uint64_t)];
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_params_t params           = {.field_mask = UCP_PARAM_FIELD_FEATURES};
    ucp_config_t *config;

    sim_reset(0);
    for (size_t i = 0; i < ucs_array_size(noise); i++) {
        noise[i] = sim_random();
    }
    clearenv();
    CHECK(ucp_config_read(NULL, NULL, &config) == UCS_OK);
    CHECK(ucp_config_modify(config, "TLS", "sim") == UCS_OK);
    for (unsigned i = 0; i < 2 * MAX_NODES; i++) {
        params.features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA |
                          UCP_FEATURE_AMO64 | (i % 2 ? UCP_FEATURE_WAKEUP : 0);
        CHECK(ucp_init(&params, config, &contexts[i % 2][i / 2]) == UCS_OK);
    }
    ucp_config_release(config);
    CHECK(ucp_context_query(contexts[0][0], &attributes) == UCS_OK);
    world.request_size = attributes.request_size;
    world.noise        = (const uint8_t *)noise;
    world.generic      = op_generic_datatype();
}

int main(int argc, char **argv)
{
    world.is_verbose = argc > 1 && strcmp(argv[1], "-v") == 0;
    argc -= world.is_verbose;
    argv += world.is_verbose;
    uint64_t runs  = argc > 1 ? strtoull(argv[1], NULL, 0) : 1000;
    uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 0) : 1;
    uint64_t ops   = 0;

    if (runs == 0 || argc > 3) {
        fprintf(stderr, "usage: simulate [-v] [RUNS [FIRST_SEED]]\n");
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGABRT, on_crash);
    signal(SIGALRM, on_crash);
#ifndef UCS_ASAN
    signal(SIGSEGV, on_crash);
#endif
    world_create();
    for (uint64_t i = 0; i < runs; i++) {
        alarm(RUN_PATIENCE);
        run(first + i);
        ops += world.num_ops;
    }
    printf("%" PRIu64 " runs with %" PRIu64 " operations passed\n", runs, ops);
    return 0;
}
