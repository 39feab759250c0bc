#include "params.h"

#include <tools/common/tool.h>
#include <ucs/memory/memory_type.h>
#include <ucs/settings/values.h>
#include <ucs/type/thread_mode.h>

#include <string.h>

const perf_test_t perf_tests[] = {
    {"tag_lat", false, PERF_OP_TAG, true, 1, "tag match latency"},
    {"tag_bw", false, PERF_OP_TAG, false, 32, "tag match bandwidth"},
    {"tag_sync_lat", false, PERF_OP_TAG_SYNC, true, 1, "synchronous tag match latency"},
    {"tag_sync_bw", false, PERF_OP_TAG_SYNC, false, 32, "synchronous tag match bandwidth"},
    {"stream_lat", false, PERF_OP_STREAM, true, 1, "stream latency"},
    {"stream_bw", false, PERF_OP_STREAM, false, 1, "stream bandwidth"},
    {"ucp_am_lat", false, PERF_OP_AM, true, 1, "active message latency"},
    {"ucp_am_bw", false, PERF_OP_AM, false, 32, "active message bandwidth"},
    {"ucp_put_lat", false, PERF_OP_PUT, true, 1, "put latency"},
    {"ucp_put_bw", false, PERF_OP_PUT, false, 32, "put bandwidth"},
    {"ucp_get", false, PERF_OP_GET, false, 1, "get latency and bandwidth"},
    {"ucp_add", false, PERF_OP_ADD, false, 1, "atomic add rate"},
    {"ucp_fadd", false, PERF_OP_FADD, false, 1, "atomic fetch-and-add latency"},
    {"ucp_swap", false, PERF_OP_SWAP, false, 1, "atomic swap latency"},
    {"ucp_cswap", false, PERF_OP_CSWAP, false, 1, "atomic compare-and-swap latency"},
    {"am_lat", true, PERF_OP_AM, true, 1, "message latency"},
    {"am_bw", true, PERF_OP_AM, false, 32, "message bandwidth"},
    {"put_lat", true, PERF_OP_PUT, true, 1, "put latency"},
    {"put_bw", true, PERF_OP_PUT, false, 32, "put bandwidth"},
    {"get", true, PERF_OP_GET, false, 1, "get latency"},
    {"get_bw", true, PERF_OP_GET, false, 32, "get bandwidth"},
    {"add_lat", true, PERF_OP_ADD, true, 1, "atomic add latency"},
    {"add_mr", true, PERF_OP_ADD, false, 32, "atomic add rate"},
    {"fadd", true, PERF_OP_FADD, false, 1, "atomic fetch-and-add latency"},
    {"swap", true, PERF_OP_SWAP, false, 1, "atomic swap latency"},
    {"cswap", true, PERF_OP_CSWAP, false, 1, "atomic compare-and-swap latency"},
    {0}};

void perf_params_init(perf_params_t *params)
{
    *params = (perf_params_t){.test       = PERF_UNSET,
                              .iterations = PERF_UNSET,
                              .warmup     = PERF_UNSET,
                              .threads    = 1,
                              .num_pieces = 1,
                              .pieces     = {8}};
}

uint64_t perf_test_find(const char *name)
{
    const perf_test_t *nearest = perf_tests;

    for (const perf_test_t *test = perf_tests; test->name != NULL; test++) {
        if (ucs_edit_distance(test->name, name) < ucs_edit_distance(nearest->name, name)) {
            nearest = test;
        }
    }
    if (strcasecmp(nearest->name, name) != 0) {
        tool_misuse("'%s' is no test; the nearest is %s, and -h lists them all", name,
                    nearest->name);
    }
    return (uint64_t)(nearest - perf_tests);
}

size_t perf_params_size(const perf_params_t *params)
{
    size_t size = 0;

    for (uint64_t i = 0; i < params->num_pieces; i++) {
        size += ucs_min(params->pieces[i], PERF_MAX_SIZE + 1);
    }
    return size;
}

/* The command line checks each of these better, but a server gets them from a socket. */
static bool perf_params_in_range(const perf_params_t *params)
{
    return params->test < ucs_array_size(perf_tests) - 1 && params->iterations > 0 &&
           params->window <= PERF_MAX_WINDOW && params->threads - 1 < PERF_MAX_THREADS &&
           params->thread_mode <= UCS_THREAD_MODE_MULTI && params->header_size <= PERF_MAX_HEADER &&
           params->num_pieces - 1 < PERF_MAX_PIECES && perf_params_size(params) <= PERF_MAX_SIZE &&
           params->stride <= PERF_MAX_SIZE &&
           ucs_max(params->memory_types[0], params->memory_types[1]) <=
               UCS_MEMORY_TYPE_CUDA_MANAGED &&
           memchr(params->transport, '\0', sizeof(params->transport)) != NULL &&
           memchr(params->device, '\0', sizeof(params->device)) != NULL;
}

static const char *perf_params_conflict(const perf_params_t *params, const perf_test_t *test)
{
    size_t size = perf_params_size(params);

    for (uint64_t i = 0; params->stride != 0 && i < params->num_pieces; i++) {
        if (params->pieces[i] > params->stride) {
            return "needs an -i of at least its longest piece";
        }
    }
    if (test->op >= PERF_OP_ADD && size != 8 && (size != 4 || test->is_uct)) {
        return test->is_uct ? "needs -s 8" : "needs -s 4 or -s 8";
    } else if (size == 0 && (test->op == PERF_OP_STREAM || test->op >= PERF_OP_PUT)) {
        return "needs a size of at least 1";
    } else if (test->is_uct && *params->transport == '\0') {
        return "is a transport test and needs -x TRANSPORT: ucx_info -d lists them";
    } else if (test->is_uct && (params->flags & (PERF_FLAG_SLEEP | PERF_FLAG_ERRORS))) {
        return "is a transport test and takes neither -E sleep nor -e";
    } else if (test->is_uct && (params->memory_types[0] | params->memory_types[1]) != 0) {
        return "is a transport test and takes only -m host: try a ucp_ test";
    } else if (!test->is_uct && test->op >= PERF_OP_ADD &&
               (params->flags & (PERF_FLAG_SEND_IOV | PERF_FLAG_RECV_IOV))) {
        return "takes no -D iov, since an atomic operation has one word";
    } else if ((params->flags & PERF_FLAG_PASSIVE) &&
               (params->threads > 1 || (params->flags & PERF_FLAG_SLEEP))) {
        return "takes -o with neither -T nor -E sleep";
    } else if ((params->flags & PERF_FLAG_SLEEP) && test->op == PERF_OP_PUT && test->is_ping_pong) {
        return "cannot use -E sleep, since a put wakes nobody";
    }
    return NULL;
}

void perf_params_settle(perf_params_t *params)
{
    if (params->test == PERF_UNSET) {
        tool_misuse("name a test, as in -t tag_lat: -h lists them");
    }
    if (!perf_params_in_range(params)) {
        tool_misuse("the test's parameters are out of range");
    }
    const perf_test_t *test = &perf_tests[params->test];
    const char *conflict    = perf_params_conflict(params, test);
    if (conflict != NULL) {
        tool_misuse("%s %s", test->name, conflict);
    }
    if (params->iterations == PERF_UNSET) {
        params->iterations = 1000000;
    }
    if (params->warmup == PERF_UNSET) {
        params->warmup = ucs_min(10000, params->iterations / 10 + 1);
    }
    if (params->window == 0 || test->is_ping_pong) {
        params->window = test->window;
    }
}
