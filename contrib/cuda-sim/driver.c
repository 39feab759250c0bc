/* Initialisation, devices and contexts; the rules that hold for every call; the tests' controls. */
#include "sim.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SIM_MAX_DEPTH 16

#define SIM_ACCOUNT(name, ...) {#name},

static struct sim_account {
    const char *name;
    int calls;
    int skip;
    int failures;
} sim_accounts[] = {CUDA_CALLS(SIM_ACCOUNT){NULL}};

static pthread_mutex_t sim_mutex = PTHREAD_MUTEX_INITIALIZER;
static pid_t sim_initialized_by;
static bool sim_is_forked;
static int sim_rotation;
static int sim_total_calls;
static sim_context_t sim_primary[SIM_DEVICES];
static sim_context_t *sim_contexts; /* the others */

static __thread sim_context_t *sim_stack[SIM_MAX_DEPTH];
static __thread unsigned sim_depth;
static __thread bool sim_is_hurried;
__thread bool sim_in_host_function;

void sim_lock(void)
{
    pthread_mutex_lock(&sim_mutex);
}

void sim_unlock(void)
{
    pthread_mutex_unlock(&sim_mutex);
}

void sim_violation(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    fputs("cuda-sim: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    _exit(CUDA_SIM_VIOLATION);
}

void sim_may_wait(const char *what)
{
    if (sim_is_hurried) {
        sim_violation("%s may wait for the application's kernels", what);
    }
}

long sim_setting(const char *name, long preset)
{
    const char *text = getenv(name);

    return text != NULL && *text != '\0' ? strtol(text, NULL, 0) : preset;
}

void *sim_new(size_t size)
{
    void *object = calloc(1, size);

    if (object == NULL) {
        sim_violation("the host is out of memory");
    }
    return object;
}

uint64_t sim_next_id(void)
{
    static uint64_t last;

    return ++last;
}

sim_context_t *sim_current(void)
{
    return sim_depth > 0 ? sim_stack[sim_depth - 1] : NULL;
}

int sim_board(int device)
{
    return device ^ sim_rotation;
}

bool sim_can_reach(int device, int board)
{
    return sim_board(device) == board || sim_setting("CUDA_SIM_PEER_ACCESS", 1);
}

static struct sim_account *sim_account(const char *name)
{
    struct sim_account *account = sim_accounts;

    while (account->name != NULL && strcmp(account->name, name) != 0) {
        account++;
    }
    if (account->name == NULL) {
        sim_violation("there is no call %s", name);
    }
    return account;
}

int sim_enter(const char *name, unsigned flags)
{
    if (sim_in_host_function) {
        sim_violation("a host function called %s", name);
    }
    if (flags & SIM_SLOW) {
        sim_may_wait(name);
    }
    sim_lock();
    struct sim_account *account = sim_account(name);
    account->calls++;
    sim_total_calls++;
    if (account->failures > 0 && account->skip-- <= 0) {
        account->failures--;
        return CU_UNKNOWN;
    }
    if (!(flags & SIM_EARLY) && (sim_initialized_by == 0 || sim_is_forked)) {
        return CU_NOT_INITIALIZED;
    }
    if ((flags & SIM_CONTEXT) && (sim_current() == NULL || sim_current()->users == 0)) {
        return CU_INVALID_CONTEXT;
    }
    return (flags & SIM_UNSAFE) && sim_capture_forbids() ? CU_CAPTURE_UNSUPPORTED : CU_OK;
}

void sim_leave(const int *result)
{
    (void)result;
    sim_unlock();
}

static void sim_in_child(void)
{
    sim_is_forked = true;
    sim_unlock();
}

static int sim_live(const char *what)
{
    int count = 0;

    if (strcmp(what, "streams") == 0 || strcmp(what, "events") == 0) {
        return sim_streams_count(*what == 'e');
    }
    if (strcmp(what, "contexts") == 0) {
        sim_each(sim_context_t, context, sim_contexts)
        {
            count += context->users > 0;
        }
        return count + (sim_primary[0].users > 0) + (sim_primary[1].users > 0);
    }
    sim_each(sim_range_t, range, sim_ranges)
    {
        if (strcmp(what, "imports") == 0) {
            count += range->block != NULL && range->block->is_imported;
        } else if (range->kind >= SIM_PINNED) {
            count += (int)range->size;
        }
    }
    return count;
}

__attribute__((destructor)) static void sim_report_leaks(void)
{
    static const char *const kinds[] = {"streams", "events", "imports", "pinned"};

    for (size_t i = 0; i < 4 && sim_initialized_by == getpid() && sim_setting("CUDA_SIM_LEAKS", 0);
         i++) {
        if (cudaSimLive(kinds[i]) > 0) {
            fflush(NULL);
            sim_violation("leaked at exit: %d %s", cudaSimLive(kinds[i]), kinds[i]);
        }
    }
}

__attribute__((constructor)) static void sim_read_failure(void)
{
    const char *name = getenv("CUDA_SIM_FAIL");

    if (name != NULL && *name != '\0') {
        cudaSimFail(name, 0, INT32_MAX);
    }
}

int cudaSimCalls(const char *name)
{
    sim_lock();
    int calls = name == NULL ? sim_total_calls : sim_account(name)->calls;
    sim_unlock();
    return calls;
}

int cudaSimFail(const char *name, int skip, int count)
{
    sim_lock();
    sim_account(name)->skip     = skip;
    sim_account(name)->failures = count;
    sim_unlock();
    return 0;
}

int cudaSimHurry(int is_hurried)
{
    sim_is_hurried = is_hurried;
    return 0;
}

int cudaSimLive(const char *what)
{
    sim_lock();
    int count = sim_live(what);
    sim_unlock();
    return count;
}

int cuInit(unsigned flags)
{
    SIM_CALL(SIM_EARLY)
    if (sim_initialized_by == 0 && flags == 0) {
        if (getenv("CUDA_SIM_FOLDER") == NULL) {
            sim_violation(
                "CUDA_SIM_FOLDER is not set: start the program with contrib/cuda-sim/run");
        }
        sim_initialized_by    = getpid();
        sim_rotation          = (int)sim_setting("CUDA_SIM_FIRST_DEVICE", getpid()) & 1;
        sim_primary[1].device = 1;
        pthread_atfork(sim_lock, sim_unlock, sim_in_child);
    }
    return flags != 0 ? CU_INVALID_VALUE : sim_is_forked ? CU_NOT_INITIALIZED : CU_OK;
}

int cuDriverGetVersion(int *version)
{
    SIM_CALL(SIM_EARLY)
    *version = 13000;
    return CU_OK;
}

int cuGetErrorName(int result, const char **name)
{
    static __thread char text[32];

    snprintf(text, sizeof(text), "CUDA_ERROR_%d", result);
    *name = text;
    return CU_OK;
}

static int sim_check_device(int device)
{
    return device >= 0 && device < SIM_DEVICES ? CU_OK : CU_INVALID_DEVICE;
}

int cuDeviceGet(int *device, int ordinal)
{
    SIM_CALL(0)
    *device = ordinal;
    return sim_check_device(ordinal);
}

int cuDeviceGetCount(int *count)
{
    SIM_CALL(0)
    *count = SIM_DEVICES;
    return CU_OK;
}

int cuDeviceGetName(char *name, int size, int device)
{
    SIM_CALL(0)
    snprintf(name, (size_t)size, "Software GPU");
    return sim_check_device(device);
}

int cuDeviceGetPCIBusId(char *name, int size, int device)
{
    SIM_CALL(0)
    snprintf(name, (size_t)size, "0000:%02x:00.0", 0x20 + sim_board(device));
    return sim_check_device(device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    SIM_CALL(0)
    switch (attribute) {
    case 41:  /* unified addressing */
    case 83:  /* managed memory */
    case 102: /* virtual memory management */
    case 103: /* descriptors as handles */
    case 116: /* GPUDirect RDMA */
    case 117: /* its writes can be flushed; 118 says that they must be */
        *value = 1;
        break;
    case 124:
        *value = (int)sim_setting("CUDA_SIM_DMABUF", 1);
        break;
    default:
        *value = 0;
    }
    return sim_check_device(device);
}

int cuDeviceCanAccessPeer(int *can, int device, int peer)
{
    SIM_CALL(0)
    *can = device != peer && sim_can_reach(device, sim_board(peer));
    return sim_check_device(device) | sim_check_device(peer);
}

static void sim_context_clear(const sim_context_t *context)
{
    sim_may_wait("the end of a context");
    sim_drain();
    sim_streams_end(context);
    for (sim_range_t *range = sim_ranges, *next; range != NULL; range = next) {
        next = range->next;
        if (range->context == context) {
            sim_range_destroy(range);
        }
    }
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active)
{
    SIM_CALL(0)
    *flags     = 0;
    *is_active = sim_check_device(device) == CU_OK && sim_primary[device].users > 0;
    return sim_check_device(device);
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    SIM_CALL(0)
    if (sim_check_device(device) == CU_OK) {
        sim_primary[device].users++;
        *context = &sim_primary[device];
    }
    return sim_check_device(device);
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
    SIM_CALL(0)
    if (sim_check_device(device) != CU_OK || sim_primary[device].users == 0) {
        return CU_INVALID_CONTEXT;
    }
    if (--sim_primary[device].users == 0) {
        sim_context_clear(&sim_primary[device]);
    }
    return CU_OK;
}

int cuDevicePrimaryCtxReset_v2(int device)
{
    SIM_CALL(0)
    if (sim_check_device(device) == CU_OK) {
        sim_context_clear(&sim_primary[device]);
    }
    return sim_check_device(device);
}

static int sim_push(sim_context_t *context)
{
    if (context == NULL || sim_depth == SIM_MAX_DEPTH) {
        return CU_INVALID_VALUE;
    }
    if (context->users == 0 && context != &sim_primary[context->device]) {
        sim_violation("a destroyed context was made current");
    }
    sim_stack[sim_depth++] = context;
    return CU_OK;
}

int cuCtxCreate_v2(void **handle, unsigned flags, int device)
{
    SIM_CALL(0)
    if (sim_check_device(device) != CU_OK) {
        return CU_INVALID_DEVICE;
    }
    sim_context_t *context = sim_new(sizeof(*context));
    *context               = (sim_context_t){sim_contexts, device, 1};
    *handle = sim_contexts = context;
    return sim_push(context);
}

int cuCtxDestroy_v2(void *handle)
{
    SIM_CALL(0)
    sim_context_t *context = handle;
    sim_context_clear(context);
    context->users = 0;
    sim_depth -= sim_current() == context;
    return CU_OK;
}

int cuCtxGetCurrent(void **context)
{
    SIM_CALL(0)
    *context = sim_current();
    return CU_OK;
}

int cuCtxSetCurrent(void *context)
{
    SIM_CALL(0)
    sim_depth -= sim_depth > 0;
    return context == NULL ? CU_OK : sim_push(context);
}

int cuCtxGetDevice(int *device)
{
    SIM_CALL(SIM_CONTEXT)
    *device = sim_current()->device;
    return CU_OK;
}

int cuCtxPushCurrent_v2(void *context)
{
    SIM_CALL(0)
    return sim_push(context);
}

int cuCtxPopCurrent_v2(void **context)
{
    SIM_CALL(0)
    if (sim_depth == 0) {
        return CU_INVALID_CONTEXT;
    }
    sim_depth--;
    if (context != NULL) {
        *context = sim_stack[sim_depth];
    }
    return CU_OK;
}

int cuCtxSynchronize(void)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE | SIM_SLOW)
    sim_drain();
    return CU_OK;
}
