#include "queue.h"

#include <ucs/debug/log.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define UCS_GPU_READ_AHEAD 3  /* slots that one reader may hold */
#define UCS_GPU_MAX_WRITES 64 /* in a batch: each is checked against the others */

static pthread_mutex_t ucs_gpu_queues_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t ucs_gpu_queues           = {&ucs_gpu_queues, &ucs_gpu_queues};

static void ucs_gpu_queue_unlock(ucs_gpu_queue_t *const *queue)
{
    ucs_unlock(&(*queue)->lock);
}

/* Holds the queue's lock to the end of the block. */
#define UCS_GPU_QUEUE_GUARD(queue) \
    ucs_gpu_queue_t *guarded __attribute__((cleanup(ucs_gpu_queue_unlock))) = (queue); \
    ucs_lock(&guarded->lock)

static bool ucs_gpu_queue_is_alive(ucs_gpu_queue_t *queue)
{
    if (queue->context != NULL && queue->kind->id_of(queue->pinned) != queue->id) {
        queue->context = NULL;
    }
    return queue->context != NULL;
}

static bool ucs_gpu_queue_enter(ucs_gpu_queue_t *queue, int *saved)
{
    return ucs_gpu_queue_is_alive(queue) && queue->kind->enter(queue->context, saved) == UCS_OK;
}

/* Learns which batches have ended, and waits for those up to `needed`. */
static void ucs_gpu_stream_poll(ucs_gpu_queue_t *queue, ucs_gpu_stream_t *stream, uint64_t needed)
{
    int saved;

    if (stream->ended == stream->submitted) {
        return;
    }
    if (!ucs_gpu_queue_enter(queue, &saved)) {
        stream->ended = stream->failed = stream->submitted;
        return;
    }
    while (stream->ended < stream->submitted) {
        uint64_t batch = ucs_max(stream->ended + 1, needed);
        ucs_status_t status =
            queue->kind->test(stream->events[batch % UCS_GPU_EVENTS], stream->ended < needed);
        if (status == UCS_INPROGRESS) {
            break;
        }
        stream->ended  = batch;
        stream->failed = status == UCS_OK ? stream->failed : ucs_max(stream->failed, batch);
        if (batch == needed) {
            break;
        }
    }
    queue->kind->leave(saved);
}

static void ucs_gpu_stream_submit(ucs_gpu_queue_t *queue, ucs_gpu_stream_t *stream)
{
    bool is_taken = false;
    int saved;

    if (stream->count == 0) {
        return;
    }
    if (stream->submitted - stream->ended == UCS_GPU_EVENTS) {
        ucs_gpu_stream_poll(queue, stream, stream->ended + 1);
    }
    stream->submitted++;
    if (ucs_gpu_queue_enter(queue, &saved)) {
        is_taken = queue->kind->copy(stream->handle, stream->targets, stream->sources,
                                     stream->sizes, stream->count) == UCS_OK;
        is_taken &=
            queue->kind->record(stream->handle,
                                stream->events[stream->submitted % UCS_GPU_EVENTS]) == UCS_OK;
        queue->kind->leave(saved);
    }
    stream->failed = is_taken ? stream->failed : stream->submitted;
    stream->count  = 0;
}

static void ucs_gpu_stream_wait(ucs_gpu_queue_t *queue, ucs_gpu_stream_t *stream, uint64_t batch)
{
    if (batch > stream->submitted) {
        ucs_gpu_stream_submit(queue, stream);
    }
    if (batch > stream->ended) {
        ucs_gpu_stream_poll(queue, stream, batch);
    }
}

/* Makes the job part of the batch that is gathering, and returns that. */
static uint64_t ucs_gpu_job_join(ucs_gpu_job_t *job, ucs_gpu_stream_t *stream)
{
    job->stream = stream;
    job->last   = stream->submitted + 1;
    job->first  = job->first != 0 ? job->first : job->last;
    return job->last;
}

static uint64_t ucs_gpu_stream_add(ucs_gpu_stream_t *stream, ucs_gpu_job_t *job, void *target,
                                   const void *source, size_t length)
{
    stream->targets[stream->count] = target;
    stream->sources[stream->count] = (void *)source;
    stream->sizes[stream->count++] = length;
    return ucs_gpu_job_join(job, stream);
}

/* A failure of a later batch counts too, which errs on the safe side. */
static ucs_status_t ucs_gpu_job_status(const ucs_gpu_job_t *job)
{
    return job->stream->failed >= job->first ? UCS_ERR_IO_ERROR : UCS_OK;
}

static ucs_status_t ucs_gpu_stream_open(const ucs_gpu_kind_t *kind, ucs_gpu_stream_t *stream)
{
    ucs_status_t status = kind->stream_open(&stream->handle);

    for (unsigned i = 0; i < UCS_GPU_EVENTS && status == UCS_OK; i++) {
        status = kind->event_open(&stream->events[i]);
    }
    return status;
}

static void ucs_gpu_stream_close(const ucs_gpu_kind_t *kind, ucs_gpu_stream_t *stream)
{
    if (stream->handle != NULL) {
        kind->stream_close(stream->handle);
    }
    for (unsigned i = 0; i < UCS_GPU_EVENTS && stream->events[i] != NULL; i++) {
        kind->event_close(stream->events[i]);
    }
}

static ucs_status_t ucs_gpu_queue_open(ucs_gpu_queue_t *queue)
{
    const ucs_gpu_kind_t *kind = queue->kind;
    int saved;
    ucs_status_t status = kind->enter(queue->context, &saved);

    if (status != UCS_OK) {
        return status;
    }
    if ((status = ucs_gpu_stream_open(kind, &queue->staged)) != UCS_OK ||
        (status = ucs_gpu_stream_open(kind, &queue->direct)) != UCS_OK ||
        (status = kind->pinned_alloc(UCS_GPU_SLOTS_SIZE + UCS_GPU_GATHER_SIZE,
                                     (void **)&queue->pinned)) != UCS_OK) {
        ucs_gpu_stream_close(kind, &queue->staged);
        ucs_gpu_stream_close(kind, &queue->direct);
    } else {
        queue->id = kind->id_of(queue->pinned);
    }
    kind->leave(saved);
    return status;
}

ucs_status_t ucs_gpu_queue_get(ucs_list_t *queues, const ucs_gpu_memory_t *memory,
                               ucs_gpu_queue_t **queue_p)
{
    void *context = ucs_gpu_context(memory);

    if (context == NULL) {
        ucs_error("no context exists on GPU %d, which holds this buffer: make one current first",
                  memory->device);
        return UCS_ERR_NO_DEVICE;
    }
    ucs_list_for_each(ucs_gpu_queue_t, queue, queues, link) {
        UCS_GPU_QUEUE_GUARD(queue);
        if (queue->context == context && ucs_gpu_queue_is_alive(queue)) {
            *queue_p = queue;
            return UCS_OK;
        }
    }
    ucs_gpu_queue_t *queue = calloc(1, sizeof(*queue));
    if (queue == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    queue->kind      = memory->kind;
    queue->context   = context;
    queue->gathering = 1;
    ucs_list_init(&queue->staged.waiters);
    ucs_list_init(&queue->direct.waiters);
    ucs_status_t status = ucs_gpu_queue_open(queue);
    if (status != UCS_OK) {
        free(queue);
        return status;
    }
    ucs_list_add_head(queues, &queue->link);
    pthread_mutex_lock(&ucs_gpu_queues_lock);
    ucs_list_add_tail(&ucs_gpu_queues, &queue->process_link);
    pthread_mutex_unlock(&ucs_gpu_queues_lock);
    *queue_p = queue;
    return UCS_OK;
}

ucs_status_t ucs_gpu_queue_settle(ucs_gpu_queue_t *queue, uint64_t since)
{
    UCS_GPU_QUEUE_GUARD(queue);
    ucs_gpu_stream_submit(queue, &queue->staged);
    ucs_gpu_stream_wait(queue, &queue->staged, queue->staged.submitted);
    return queue->staged.failed >= since ? UCS_ERR_IO_ERROR : UCS_OK;
}

void ucs_gpu_settle_all(void)
{
    pthread_mutex_lock(&ucs_gpu_queues_lock);
    ucs_list_for_each(ucs_gpu_queue_t, queue, &ucs_gpu_queues, process_link) {
        ucs_gpu_queue_settle(queue, 0);
    }
    pthread_mutex_unlock(&ucs_gpu_queues_lock);
}

void ucs_gpu_queue_close(ucs_gpu_queue_t *queue)
{
    int saved;

    pthread_mutex_lock(&ucs_gpu_queues_lock);
    ucs_list_del(&queue->process_link);
    pthread_mutex_unlock(&ucs_gpu_queues_lock);
    ucs_gpu_queue_settle(queue, 0);
    if (ucs_gpu_queue_enter(queue, &saved)) {
        ucs_gpu_stream_close(queue->kind, &queue->staged);
        ucs_gpu_stream_close(queue->kind, &queue->direct);
        queue->kind->pinned_free(queue->pinned);
        queue->kind->leave(saved);
    }
    ucs_list_del(&queue->link);
    free(queue);
}

static char *ucs_gpu_read_buffer(const ucs_gpu_queue_t *queue, const ucs_gpu_slot_t *slot)
{
    return queue->pinned + (size_t)(slot - queue->reads) * UCS_GPU_SLOT_SIZE;
}

/* The job's slot that has this byte; with no job, a free slot. */
static ucs_gpu_slot_t *ucs_gpu_find_slot(ucs_gpu_queue_t *queue, const ucs_gpu_job_t *job,
                                         const char *device)
{
    for (ucs_gpu_slot_t *slot = queue->reads; slot < queue->reads + UCS_GPU_READ_SLOTS - 1;
         slot++) {
        if (slot->reader == job &&
            (job == NULL || (uintptr_t)device - (uintptr_t)slot->source < slot->length)) {
            return slot;
        }
    }
    return NULL;
}

static void ucs_gpu_fill_slot(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, ucs_gpu_slot_t *slot,
                              const char *device, size_t length)
{
    ucs_gpu_stream_submit(queue, &queue->staged); /* earlier writes come first */
    *slot       = (ucs_gpu_slot_t){job, device, ucs_min(length, UCS_GPU_SLOT_SIZE)};
    slot->batch = ucs_gpu_stream_add(&queue->staged, job, ucs_gpu_read_buffer(queue, slot), device,
                                     slot->length);
    ucs_gpu_stream_submit(queue, &queue->staged);
}

static void ucs_gpu_read_ahead(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, const char *next,
                               const char *end)
{
    for (unsigned i = 0; i < UCS_GPU_READ_AHEAD && next < end; i++) {
        ucs_gpu_slot_t *slot = ucs_gpu_find_slot(queue, job, next);
        if (slot == NULL) {
            if ((slot = ucs_gpu_find_slot(queue, NULL, NULL)) == NULL) {
                return;
            }
            ucs_gpu_fill_slot(queue, job, slot, next, (size_t)(end - next));
        }
        next = slot->source + slot->length;
    }
}

bool ucs_gpu_gather(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, const void *device, size_t length,
                    bool is_first)
{
    UCS_GPU_QUEUE_GUARD(queue);
    if (is_first) {
        ucs_gpu_stream_submit(queue, &queue->staged);
        queue->gathering++;
        queue->gathered = 0;
    }
    if (length > UCS_GPU_GATHER_SIZE - queue->gathered || queue->staged.count == UCS_GPU_BATCH) {
        return false;
    }
    char *place = queue->pinned + UCS_GPU_SLOTS_SIZE + queue->gathered;
    ucs_gpu_stream_add(&queue->staged, job, place, device, length);
    job->gathering = queue->gathering;
    job->shift     = (uintptr_t)place - (uintptr_t)device;
    queue->gathered += ucs_align_up(length, UCS_CACHE_LINE);
    return true;
}

/* Pinned memory goes with its context. */
static bool ucs_gpu_has_fetched(ucs_gpu_queue_t *queue, const ucs_gpu_job_t *job, uint64_t batch)
{
    ucs_gpu_stream_wait(queue, &queue->staged, batch);
    return ucs_gpu_job_status(job) == UCS_OK && ucs_gpu_queue_is_alive(queue);
}

ucs_status_t ucs_gpu_read(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, void *host,
                          const void *device, size_t length, size_t ahead)
{
    const char *next = device, *end = next + length;

    UCS_GPU_QUEUE_GUARD(queue);
    if (ucs_gpu_is_gathered(queue, job)) {
        if (!ucs_gpu_has_fetched(queue, job, job->last)) {
            return UCS_ERR_IO_ERROR;
        }
        memcpy(host, (const char *)((uintptr_t)device + job->shift), length);
        return UCS_OK;
    }
    while (next < end) {
        ucs_gpu_read_ahead(queue, job, next, end + ahead);
        ucs_gpu_slot_t *slot = ucs_gpu_find_slot(queue, job, next);
        if (slot == NULL) {
            slot = &queue->reads[UCS_GPU_READ_SLOTS - 1];
            ucs_gpu_fill_slot(queue, job, slot, next, (size_t)(end - next));
        }
        if (!ucs_gpu_has_fetched(queue, job, slot->batch)) {
            return UCS_ERR_IO_ERROR;
        }
        size_t skip = (size_t)(next - slot->source);
        size_t step = ucs_min((size_t)(end - next), slot->length - skip);
        memcpy((char *)host + (next - (const char *)device),
               ucs_gpu_read_buffer(queue, slot) + skip, step);
        next += step;
        slot->reader = skip + step == slot->length ? NULL : job;
    }
    return UCS_OK;
}

static bool ucs_gpu_batch_writes_to(const ucs_gpu_stream_t *stream, const char *target,
                                    size_t length)
{
    for (size_t i = 0; i < stream->count; i++) {
        const char *other = stream->targets[i];
        if (target < other + stream->sizes[i] && other < target + length) {
            return true;
        }
    }
    return false;
}

static void ucs_gpu_stage(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, char *target,
                          const char *host, size_t length)
{
    ucs_gpu_stream_t *stream = &queue->staged;
    char *pinned = queue->pinned + (UCS_GPU_READ_SLOTS + queue->write_slot) * UCS_GPU_SLOT_SIZE +
                   queue->write_offset;

    if (ucs_gpu_queue_is_alive(queue)) {
        memcpy(pinned, host, length);
    }
    queue->write_offset += length;
    if (stream->count == UCS_GPU_MAX_WRITES || ucs_gpu_batch_writes_to(stream, target, length)) {
        ucs_gpu_stream_submit(queue, stream);
    }
    size_t last = stream->count - 1;
    if (stream->count > 0 && (char *)stream->targets[last] + stream->sizes[last] == target &&
        (char *)stream->sources[last] + stream->sizes[last] == pinned) {
        stream->sizes[last] += length;
        ucs_gpu_job_join(job, stream);
    } else {
        ucs_gpu_stream_add(stream, job, target, pinned, length);
    }
    queue->writes[queue->write_slot] = job->last;
}

void ucs_gpu_write(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, void *device, const void *host,
                   size_t length)
{
    UCS_GPU_QUEUE_GUARD(queue);
    for (size_t done = 0, step; done < length; done += step) {
        if (queue->write_offset == 0) {
            ucs_gpu_stream_wait(queue, &queue->staged, queue->writes[queue->write_slot]);
        }
        step = ucs_min(length - done, UCS_GPU_SLOT_SIZE - queue->write_offset);
        ucs_gpu_stage(queue, job, (char *)device + done, (const char *)host + done, step);
        if (queue->write_offset == UCS_GPU_SLOT_SIZE) {
            ucs_gpu_stream_submit(queue, &queue->staged);
            queue->write_slot   = (queue->write_slot + 1) % UCS_GPU_WRITE_SLOTS;
            queue->write_offset = 0;
        }
    }
}

/* A copy leaves at once if the device has nothing to do; others gather until progress. */
void ucs_gpu_copy(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, void *target, const void *source,
                  size_t length)
{
    ucs_gpu_stream_t *stream = &queue->direct;

    UCS_GPU_QUEUE_GUARD(queue);
    ucs_gpu_stream_add(stream, job, target, source, length);
    if (stream->count == UCS_GPU_BATCH || stream->ended == stream->submitted) {
        ucs_gpu_stream_submit(queue, stream);
    }
}

ucs_status_t ucs_gpu_finish(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job)
{
    if (job->first == 0) {
        return UCS_OK;
    }
    UCS_GPU_QUEUE_GUARD(queue);
    ucs_gpu_stream_wait(queue, job->stream, job->last);
    for (unsigned i = 0; i < UCS_GPU_READ_SLOTS; i++) {
        queue->reads[i].reader = queue->reads[i].reader == job ? NULL : queue->reads[i].reader;
    }
    ucs_status_t status = ucs_gpu_job_status(job);
    job->first = job->last = 0;
    return status;
}

void ucs_gpu_await(ucs_gpu_job_t *job)
{
    ucs_list_add_tail(&job->stream->waiters, &job->link);
}

static bool ucs_gpu_stream_has_news(const ucs_gpu_stream_t *stream, uint64_t ended)
{
    return !ucs_list_is_empty(&stream->waiters) &&
           ucs_list_first(&stream->waiters, ucs_gpu_job_t, link)->last <= ended;
}

/* Callbacks run without the lock. What they start waits for the next call. */
static unsigned ucs_gpu_stream_progress(ucs_gpu_queue_t *queue, ucs_gpu_stream_t *stream)
{
    unsigned count = 0;

    if (ucs_list_is_empty(&stream->waiters)) {
        return 0;
    }
    ucs_lock(&queue->lock);
    if (stream->submitted - stream->ended < UCS_GPU_EVENTS / 2) {
        ucs_gpu_stream_submit(queue, stream);
    }
    ucs_gpu_stream_poll(queue, stream, 0);
    uint64_t ended = stream->ended, failed = stream->failed;
    ucs_unlock(&queue->lock);
    for (; ucs_gpu_stream_has_news(stream, ended); count++) {
        ucs_gpu_job_t *job  = ucs_list_first(&stream->waiters, ucs_gpu_job_t, link);
        ucs_status_t status = failed >= job->first ? UCS_ERR_IO_ERROR : UCS_OK;
        ucs_list_del(&job->link);
        job->first = job->last = 0;
        job->on_end(job, status);
    }
    return count;
}

unsigned ucs_gpu_queue_progress(ucs_gpu_queue_t *queue)
{
    unsigned count = ucs_gpu_stream_progress(queue, &queue->staged);

    return count + ucs_gpu_stream_progress(queue, &queue->direct);
}

static bool ucs_gpu_stream_arm(ucs_gpu_queue_t *queue, ucs_gpu_stream_t *stream, int eventfd)
{
    int saved;

    if (ucs_list_is_empty(&stream->waiters)) {
        return true;
    }
    ucs_gpu_stream_submit(queue, stream);
    if (stream->signaled < stream->submitted && ucs_gpu_queue_enter(queue, &saved)) {
        if (queue->kind->signal(stream->handle, eventfd) == UCS_OK) {
            stream->signaled = stream->submitted;
        }
        queue->kind->leave(saved);
    }
    ucs_gpu_stream_poll(queue, stream, 0);
    return stream->signaled == stream->submitted && !ucs_gpu_stream_has_news(stream, stream->ended);
}

ucs_status_t ucs_gpu_queue_arm(ucs_gpu_queue_t *queue, int eventfd)
{
    UCS_GPU_QUEUE_GUARD(queue);
    return ucs_gpu_stream_arm(queue, &queue->staged, eventfd) &&
                   ucs_gpu_stream_arm(queue, &queue->direct, eventfd)
               ? UCS_OK
               : UCS_ERR_BUSY;
}
