/* Usage: bench [tcp]
 *
 * Times checked transfers of device memory between two processes on the first GPU, on whichever
 * libucp.so.0 the loader finds. Prints lines of "row microseconds floor", where the floor is what
 * the driver's bare copies take for the same bytes: one on the device, or with `tcp` one each way
 * between the device and pinned memory. BENCH_QUICK shortens the run. */
#include "../cuda-sim/api.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define REQUIRE(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            _exit(1); \
        } \
    } while (0)

#define BLOCK   ((size_t)32 << 10)
#define BLOCKS  (is_quick ? 256 : 4096)
#define ROOM    (BLOCK * BLOCKS)
#define WINDOW  8
#define BATCHES 7

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
CUDA_CALLS(DECLARE)

static const ucp_request_param_t plain;
static bool is_first, is_staged, is_quick;
static int channel;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_mem_h source_memh;
static ucp_rkey_h rkey;
static uint64_t peer_target;
static char *source, *target, *pinned;
static void *stream;
static size_t size;

static double now_us(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

static void finish(ucs_status_ptr_t request)
{
    REQUIRE(!UCS_PTR_IS_ERR(request));
    for (unsigned spins = 1; request != NULL && ucp_request_check_status(request) == UCS_INPROGRESS;
         spins++) {
        if (ucp_worker_progress(worker) == 0 && spins % 4096 == 0) {
            sched_yield();
        }
    }
    if (request != NULL) {
        REQUIRE(ucp_request_check_status(request) == UCS_OK);
        ucp_request_free(request);
    }
}

static void ping_pong(void *from, void *to, size_t length)
{
    void *reply = ucp_tag_recv_nbx(worker, to, length, 1, UINT64_MAX, &plain);

    if (!is_first) {
        finish(reply);
    }
    finish(ucp_tag_send_nbx(ep, from, length, 1, &plain));
    if (is_first) {
        finish(reply);
    }
}

static void meet(void)
{
    static char bytes[16];

    ping_pong(bytes, bytes + 8, 8);
}

static void step_latency(void)
{
    ping_pong(source, target, size);
}

static void step_bandwidth(void)
{
    void *requests[WINDOW];

    for (size_t i = 0; i < WINDOW; i++) {
        requests[i] =
            is_first ? ucp_tag_send_nbx(ep, source + i * size, size, 2, &plain)
                     : ucp_tag_recv_nbx(worker, target + i * size, size, 2, UINT64_MAX, &plain);
    }
    for (size_t i = 0; i < WINDOW; i++) {
        finish(requests[i]);
    }
    meet();
}

/* As NIXL writes a cache: blocks out of order, with a handle, and one flush. */
static void step_blocks(void)
{
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND, .memh = source_memh};

    for (size_t i = 0; is_first && i < BLOCKS; i++) {
        size_t at     = i * 5 % BLOCKS * BLOCK;
        void *request = ucp_put_nbx(ep, source + at, BLOCK, peer_target + at, rkey, &param);
        REQUIRE(!UCS_PTR_IS_ERR(request));
        if (request != NULL) {
            ucp_request_free(request);
        }
    }
    finish(ucp_ep_flush_nbx(ep, &plain));
    meet();
}

static void step_floor(void)
{
    REQUIRE(cuMemcpyAsync(is_staged ? pinned : target, source, size, stream) == CU_OK);
    REQUIRE(cuStreamSynchronize(stream) == CU_OK);
    if (is_staged) {
        REQUIRE(cuMemcpyAsync(target, pinned, size, stream) == CU_OK);
        REQUIRE(cuStreamSynchronize(stream) == CU_OK);
    }
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_us(void (*step)(void), int steps)
{
    int batches = is_quick ? 1 : BATCHES;
    double costs[BATCHES];

    steps = is_quick ? 1 : steps;
    step();
    for (int batch = 0; batch < batches; batch++) {
        double start = now_us();
        for (int i = 0; i < steps; i++) {
            step();
        }
        costs[batch] = (now_us() - start) / steps;
    }
    qsort(costs, (size_t)batches, sizeof(*costs), by_value);
    return costs[batches / 2];
}

static void fill(char *device, size_t length, bool is_pattern)
{
    for (size_t i = 0; i < length; i++) {
        pinned[i] = (char)(is_pattern ? i % 251 + 1 : 0);
    }
    REQUIRE(cuMemcpy(device, pinned, length) == CU_OK && cuCtxSynchronize() == CU_OK);
}

/* A step is `messages` messages of `length` bytes, and fills the target's first `filled`. */
static void row(const char *name, void (*step)(void), size_t length, int messages, size_t filled)
{
    int steps = length < ((size_t)1 << 20) ? 300 : length < ROOM ? 8 : 1;

    size = length;
    fill(target, filled, false);
    meet();
    double cost = median_us(step, steps) / messages;
    if (is_first) {
        printf("%s/%zu %.3f %.3f\n", name, length, cost,
               filled > 0 ? median_us(step_floor, steps) : 0);
    }
    meet();
    REQUIRE(is_first || filled == 0 || cuMemcpy(pinned, target, filled) == CU_OK);
    for (size_t i = 0; !is_first && i < filled; i++) {
        REQUIRE(pinned[i] == (char)(i % 251 + 1));
    }
}

static void *trade(const void *mine, size_t length)
{
    static char theirs[65536] __attribute__((aligned(8)));

    REQUIRE(send(channel, mine, length, 0) > 0 && recv(channel, theirs, sizeof(theirs), 0) > 0);
    return theirs;
}

static void start_cuda(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;

    REQUIRE(driver != NULL);
#define RESOLVE(name, ...) name = dlsym(driver, #name);
    CUDA_CALLS(RESOLVE)
    REQUIRE(cuInit(0) == CU_OK && cuDevicePrimaryCtxRetain(&context, 0) == CU_OK);
    REQUIRE(cuCtxSetCurrent(context) == CU_OK && cuStreamCreate(&stream, 1) == CU_OK);
    REQUIRE(cuMemAlloc_v2(&source, ROOM) == CU_OK && cuMemAlloc_v2(&target, ROOM) == CU_OK);
    REQUIRE(cuMemHostAlloc(&pinned, ROOM, 1) == CU_OK);
    fill(source, ROOM, true);
}

static ucp_mem_h map(ucp_context_h context, void *address)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = address,
                                   .length  = ROOM};
    ucp_mem_h memh;

    REQUIRE(ucp_mem_map(context, &params, &memh) == UCS_OK);
    return memh;
}

static void start_ucp(void)
{
    ucp_params_t params     = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                               .features   = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_ep_params_t peer    = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    void *key;

    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    REQUIRE(ucp_context_query(context, &attr) == UCS_OK &&
            (attr.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)));
    REQUIRE(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    REQUIRE(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    peer.address = trade(address, length);
    REQUIRE(ucp_ep_create(worker, &peer, &ep) == UCS_OK);
    source_memh = map(context, source);
    REQUIRE(ucp_rkey_pack(context, map(context, target), &key, &length) == UCS_OK);
    REQUIRE(ucp_ep_rkey_unpack(ep, trade(key, length), &rkey) == UCS_OK);
    peer_target = *(uint64_t *)trade(&target, sizeof(target));
}

int main(int argc, char **argv)
{
    int ends[2], status = 0;

    is_staged = argc > 1 && strcmp(argv[1], "tcp") == 0;
    is_quick  = getenv("BENCH_QUICK") != NULL;
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    is_first = fork() != 0;
    channel  = ends[is_first];
    close(ends[!is_first]);
    start_cuda();
    start_ucp();
    row("host", meet, 8, 2, 0);
    for (size_t length = 8; length <= 65536; length *= length < 1024 ? 128 : 8) {
        row("latency", step_latency, length, 2, length);
    }
    for (size_t length = (size_t)1 << 20; length <= ROOM / WINDOW; length *= 16) {
        row("bandwidth", step_bandwidth, length, WINDOW, WINDOW * length);
    }
    row("blocks", step_blocks, ROOM, 1, ROOM);
    fflush(stdout);
    trade("", 1);
    REQUIRE(!is_first || (wait(&status) > 0 && status == 0));
    _exit(0);
}
