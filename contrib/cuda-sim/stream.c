/* Streams, events and copies. A copy reads and writes only when it ends: after a seeded number of
 * queries, or for one who waits. A query moves no other stream, so streams overtake one another. */
#include "sim.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SIM_MAX_DELAY 4 /* queries */

typedef struct sim_work {
    struct sim_work *next;
    unsigned delay;
    char *target;
    const char *source;
    size_t size;
    void (*function)(void *); /* or else a copy; called with `target` */
    char kept[];              /* a pageable source */
} sim_work_t;

typedef struct sim_stream {
    struct sim_stream *next;
    const sim_context_t *context;
    sim_work_t *first;
    sim_work_t *last;
    uint64_t queued;
    uint64_t done;
    unsigned functions;
} sim_stream_t;

typedef struct sim_event {
    struct sim_event *next;
    const sim_context_t *context;
    sim_stream_t *stream; /* NULL if there is nothing to wait for */
    uint64_t position;
} sim_event_t;

static sim_stream_t sim_legacy;
static sim_stream_t *sim_streams = &sim_legacy;
static sim_event_t *sim_events;
static bool sim_is_held;
static bool sim_has_thread;
static const sim_stream_t *sim_captured;
static bool sim_capture_is_broken;
static __thread int sim_capture_mode;

static unsigned sim_random(unsigned bound)
{
    static uint64_t state;

    state = state != 0 ? state : (uint64_t)sim_setting("CUDA_SIM_SEED", 1) * 2 + 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)(state >> 33) % bound;
}

/* Where the bytes are, or NULL. Cuts *size to what is there in one run. */
static char *sim_bytes(const char *address, size_t *size, const sim_context_t *context)
{
    const sim_range_t *range = sim_range_of(address);

    if (range == NULL) {
        return sim_is_device_address(address) ? NULL : (char *)address;
    }
    size_t skip = (size_t)(address - range->base);
    sim_check_registered(range);
    if (range->kind != SIM_PIECE) {
        return *size > range->size - skip ? NULL
               : range->block != NULL     ? range->block->bytes + range->offset + skip
                                          : (char *)address;
    }
    *size = *size < range->size - skip ? *size : range->size - skip;
    return context == NULL || (range->access >> context->device & 1) ? range->block->bytes + skip
                                                                     : NULL;
}

static bool sim_transfer(char *target, const char *source, size_t size,
                         const sim_context_t *context, bool is_trial)
{
    for (size_t done = 0, step; done < size; done += step) {
        step             = size - done;
        char *to         = sim_bytes(target + done, &step, context);
        const char *from = sim_bytes(source + done, &step, context);
        if (to == NULL || from == NULL) {
            return false;
        }
        if (!is_trial) {
            memmove(to, from, step);
        }
    }
    return true;
}

static void sim_run_to(sim_stream_t *stream, uint64_t position)
{
    for (; stream->done < position; stream->done++) {
        sim_work_t *work = stream->first;
        stream->first    = work->next;
        if (work->function != NULL) {
            sim_in_host_function = true;
            work->function(work->target);
            sim_in_host_function = false;
            stream->functions--;
        } else if (!sim_transfer(work->target, work->source, work->size, NULL, false)) {
            sim_violation("memory was unmapped under a copy from %p to %p", (void *)work->source,
                          (void *)work->target);
        }
        free(work);
    }
}

static int sim_query(sim_stream_t *stream, uint64_t position)
{
    while (!sim_is_held && stream->done < position && stream->first->delay-- == 0) {
        sim_run_to(stream, stream->done + 1);
    }
    return stream->done < position ? CU_NOT_READY : CU_OK;
}

void sim_drain(void)
{
    sim_each(sim_stream_t, stream, sim_streams)
    {
        sim_run_to(stream, stream->queued);
    }
}

static sim_work_t *sim_enqueue(sim_stream_t *stream, void *target, const void *source, size_t size,
                               bool keeps_source)
{
    sim_work_t *work = sim_new(sizeof(*work) + (keeps_source ? size : 0));

    *work = (sim_work_t){NULL, sim_random(SIM_MAX_DELAY) + 1, target, source, size};
    if (keeps_source) {
        work->source = memcpy(work->kept, source, size);
    }
    *(stream->first != NULL ? &stream->last->next : &stream->first) = work;
    stream->last                                                    = work;
    stream->queued++;
    return work;
}

/* 0, 1 and 2 name the default streams. */
static sim_stream_t *sim_stream(void *handle)
{
    if ((uintptr_t)handle <= 2) {
        sim_may_wait("the default stream");
        return &sim_legacy;
    }
    sim_each(sim_stream_t, stream, sim_streams)
    {
        if (stream == handle) {
            return stream;
        }
    }
    sim_violation("stream %p has been destroyed", handle);
}

static sim_event_t *sim_event(void *handle)
{
    sim_each(sim_event_t, event, sim_events)
    {
        if (event == handle) {
            return event;
        }
    }
    sim_violation("event %p has been destroyed", handle);
}

static void sim_stream_destroy(sim_stream_t *stream)
{
    sim_run_to(stream, stream->queued);
    sim_each(sim_event_t, event, sim_events)
    {
        event->stream = event->stream == stream ? NULL : event->stream;
    }
    sim_unlink(sim_streams, stream);
    free(stream);
}

static void sim_event_destroy(sim_event_t *event)
{
    sim_unlink(sim_events, event);
    free(event);
}

void sim_streams_end(const sim_context_t *context)
{
    for (sim_stream_t *stream = sim_streams, *next; stream != NULL; stream = next) {
        next = stream->next;
        if (stream->context == context) {
            sim_stream_destroy(stream);
        }
    }
    for (sim_event_t *event = sim_events, *next; event != NULL; event = next) {
        next = event->next;
        if (event->context == context) {
            sim_event_destroy(event);
        }
    }
}

int sim_streams_count(bool counts_events)
{
    int streams = -1, events = 0;

    sim_each(sim_stream_t, stream, sim_streams)
    {
        streams++;
    }
    sim_each(sim_event_t, event, sim_events)
    {
        events++;
    }
    return counts_events ? events : streams;
}

int cudaSimHold(int is_held)
{
    sim_lock();
    sim_is_held = is_held;
    sim_unlock();
    return 0;
}

int cuStreamCreate(void **handle, unsigned flags)
{
    SIM_CALL(SIM_CONTEXT)
    if (flags == 0) {
        sim_may_wait("a stream that is ordered with the default one");
    }
    sim_stream_t *stream = sim_new(sizeof(*stream));
    *stream              = (sim_stream_t){sim_streams, sim_current()};
    *handle = sim_streams = stream;
    return CU_OK;
}

int cuStreamDestroy_v2(void *handle)
{
    SIM_CALL(0)
    if ((uintptr_t)handle <= 2) {
        return CU_INVALID_HANDLE;
    }
    sim_stream_destroy(sim_stream(handle));
    return CU_OK;
}

int cuStreamQuery(void *handle)
{
    SIM_CALL(SIM_UNSAFE)
    return sim_query(sim_stream(handle), sim_stream(handle)->queued);
}

int cuStreamSynchronize(void *handle)
{
    SIM_CALL(SIM_UNSAFE)
    sim_run_to(sim_stream(handle), sim_stream(handle)->queued);
    return CU_OK;
}

int cuEventCreate(void **handle, unsigned flags)
{
    SIM_CALL(SIM_CONTEXT)
    sim_event_t *event = sim_new(sizeof(*event));
    *event             = (sim_event_t){sim_events, sim_current()};
    *handle = sim_events = event;
    return CU_OK;
}

int cuEventDestroy_v2(void *handle)
{
    SIM_CALL(0)
    sim_event_destroy(sim_event(handle));
    return CU_OK;
}

int cuEventRecord(void *handle, void *stream_handle)
{
    SIM_CALL(0)
    sim_event_t *event   = sim_event(handle);
    sim_stream_t *stream = sim_stream(stream_handle);
    if (stream != &sim_legacy && stream->context != event->context) {
        return CU_INVALID_HANDLE;
    }
    event->stream   = stream;
    event->position = stream->queued;
    return CU_OK;
}

int cuEventQuery(void *handle)
{
    SIM_CALL(SIM_UNSAFE)
    const sim_event_t *event = sim_event(handle);
    return event->stream != NULL ? sim_query(event->stream, event->position) : CU_OK;
}

int cuEventSynchronize(void *handle)
{
    SIM_CALL(SIM_UNSAFE)
    const sim_event_t *event = sim_event(handle);
    if (event->stream != NULL) {
        sim_run_to(event->stream, event->position);
    }
    return CU_OK;
}

static bool sim_is_pageable(const void *address)
{
    return sim_range_of(address) == NULL;
}

static bool sim_is_synchronous(const void *address)
{
    return !sim_is_pageable(address) && sim_range_of(address)->is_synchronous;
}

/* Only a copy that the CPU could see the end of has ended on return. */
int cuMemcpy(void *target, const void *source, size_t size)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE | SIM_SLOW)
    if (!sim_transfer(target, source, size, sim_current(), true)) {
        return CU_INVALID_VALUE;
    }
    sim_enqueue(&sim_legacy, target, source, size,
                sim_is_device_address(target) && !sim_is_device_address(source));
    if (!sim_is_device_address(target) || sim_is_synchronous(target) ||
        sim_is_synchronous(source)) {
        sim_run_to(&sim_legacy, sim_legacy.queued);
    }
    return CU_OK;
}

/* Returns the work, or NULL if pageable memory has made the caller wait for it. */
static sim_work_t *sim_copy(sim_stream_t *stream, void *target, const void *source, size_t size)
{
    sim_work_t *work = sim_enqueue(stream, target, source, size, false);

    if (!sim_is_pageable(target) && !sim_is_pageable(source)) {
        return work;
    }
    sim_may_wait("a copy with pageable memory");
    sim_run_to(stream, stream->queued);
    return NULL;
}

int cuMemcpyAsync(void *target, const void *source, size_t size, void *handle)
{
    SIM_CALL(SIM_CONTEXT)
    if (!sim_transfer(target, source, size, sim_current(), true)) {
        return CU_INVALID_VALUE;
    }
    sim_copy(sim_stream(handle), target, source, size);
    return CU_OK;
}

/* The copies are unordered: the last goes first. */
int cuMemcpyBatchAsync_v2(void **targets, void **sources, size_t *sizes, size_t count,
                          const int *attributes, size_t *firsts, size_t num_attributes,
                          void *handle)
{
    SIM_CALL(SIM_CONTEXT)
    if ((uintptr_t)handle <= 2 || num_attributes == 0 || firsts[0] != 0 || attributes[0] == 0) {
        return CU_INVALID_VALUE;
    }
    for (size_t i = 0; i < count; i++) {
        if (!sim_transfer(targets[i], sources[i], sizes[i], sim_current(), true)) {
            return CU_INVALID_VALUE;
        }
    }
    for (size_t i = count; i-- > 0;) {
        sim_work_t *work = sim_copy(sim_stream(handle), targets[i], sources[i], sizes[i]);
        if (work != NULL && i % 64 != 0) {
            work->delay = 0;
        }
    }
    return CU_OK;
}

/* Host functions must run although nobody asks. */
static void *sim_run_functions(void *unused)
{
    for (bool is_needed = true; is_needed;) {
        usleep(2000);
        sim_lock();
        is_needed = false;
        sim_each(sim_stream_t, stream, sim_streams)
        {
            while (stream->functions > 0 && !sim_is_held) {
                sim_run_to(stream, stream->done + 1);
            }
            is_needed |= stream->functions > 0;
        }
        sim_has_thread = is_needed;
        sim_unlock();
    }
    return NULL;
}

int cuLaunchHostFunc(void *handle, void (*function)(void *), void *argument)
{
    SIM_CALL(SIM_CONTEXT)
    sigset_t all, before;
    pthread_t thread;
    sim_enqueue(sim_stream(handle), argument, NULL, 0, false)->function = function;
    sim_stream(handle)->functions++;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!sim_has_thread && pthread_create(&thread, NULL, sim_run_functions, NULL) == 0) {
        sim_has_thread = true;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return CU_OK;
}

bool sim_capture_forbids(void)
{
    bool forbids = sim_captured != NULL && sim_capture_mode == 0;

    sim_capture_is_broken |= forbids;
    return forbids;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    SIM_CALL(0)
    int old          = sim_capture_mode;
    sim_capture_mode = *mode;
    *mode            = old;
    return CU_OK;
}

/* One capture at a time, in global mode. It records nothing. */
int cuStreamBeginCapture_v2(void *handle, int mode)
{
    SIM_CALL(SIM_CONTEXT)
    if (mode != 0 || sim_captured != NULL) {
        return CU_NOT_SUPPORTED;
    }
    sim_captured          = sim_stream(handle);
    sim_capture_is_broken = false;
    return CU_OK;
}

int cuStreamEndCapture(void *handle, void **graph)
{
    SIM_CALL(SIM_CONTEXT)
    if (sim_captured != sim_stream(handle)) {
        return CU_INVALID_VALUE;
    }
    sim_captured = NULL;
    *graph       = NULL;
    return sim_capture_is_broken ? CU_CAPTURE_INVALIDATED : CU_OK;
}
