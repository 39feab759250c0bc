/* One worker's copies in one context of a driver.
 *
 * Copies gather in a batch, which goes to the driver in one call with one event. Batches are
 * numbered, and end in order. Staged bytes pass through a fixed set of pinned slots: reads run
 * ahead of their consumer and writes behind their producer, which waits only when it has outrun
 * the device. Direct copies have a stream of their own, so that no such wait is behind a long one.
 */
#ifndef UCS_GPU_QUEUE_H_
#define UCS_GPU_QUEUE_H_

#include "gpu.h"

#include <ucs/datastruct/list.h>
#include <ucs/sys/lock.h>

BEGIN_C_DECLS

#define UCS_GPU_SLOT_SIZE   (256 * UCS_KIB)
#define UCS_GPU_READ_SLOTS  9 /* the last is never held, so that any reader can go on */
#define UCS_GPU_WRITE_SLOTS 4
#define UCS_GPU_SLOTS_SIZE  ((UCS_GPU_READ_SLOTS + UCS_GPU_WRITE_SLOTS) * UCS_GPU_SLOT_SIZE)
#define UCS_GPU_GATHER_SIZE (3 * UCS_GPU_SLOT_SIZE) /* behind the slots */
#define UCS_GPU_EVENTS      16
#define UCS_GPU_BATCH       512

typedef struct ucs_gpu_queue ucs_gpu_queue_t;

typedef struct {
    void *handle;
    uint64_t submitted; /* the batch that is gathering is the next */
    uint64_t ended;
    uint64_t failed; /* the last batch that did */
    uint64_t signaled;
    ucs_list_t waiters;
    void *events[UCS_GPU_EVENTS];
    size_t count;
    void *targets[UCS_GPU_BATCH];
    void *sources[UCS_GPU_BATCH];
    size_t sizes[UCS_GPU_BATCH];
} ucs_gpu_stream_t;

/* The copies of one operation. All zero before the first. */
typedef struct ucs_gpu_job {
    ucs_list_t link;
    ucs_gpu_stream_t *stream;
    uint64_t first; /* batches */
    uint64_t last;
    uint64_t gathering; /* that has fetched its bytes, unless a later one has begun */
    uintptr_t shift;    /* from their device address to their place in that */
    void (*on_end)(struct ucs_gpu_job *job, ucs_status_t status);
} ucs_gpu_job_t;

typedef struct {
    const ucs_gpu_job_t *reader; /* NULL if it is free */
    const char *source;
    size_t length;
    uint64_t batch;
} ucs_gpu_slot_t;

struct ucs_gpu_queue {
    ucs_list_t link;
    ucs_list_t process_link;
    ucs_lock_t lock; /* only ucs_gpu_settle_all comes from other threads */
    const ucs_gpu_kind_t *kind;
    void *context; /* NULL once it has been destroyed or reset; everything then fails */
    char *pinned;
    uint64_t id; /* of `pinned`, which ends with the context */
    ucs_gpu_slot_t reads[UCS_GPU_READ_SLOTS];
    uint64_t writes[UCS_GPU_WRITE_SLOTS]; /* the last batch that reads each slot */
    unsigned write_slot;
    size_t write_offset;
    uint64_t gathering; /* counts them */
    size_t gathered;    /* bytes */
    ucs_gpu_stream_t staged;
    ucs_gpu_stream_t direct;
};

/* Finds the list's queue for this memory's context, or adds one. Logs a failure. */
ucs_status_t ucs_gpu_queue_get(ucs_list_t *queues, const ucs_gpu_memory_t *memory,
                               ucs_gpu_queue_t **queue_p);

/* Waits for every copy; no job is awaited. May wait for the application's kernels.
 */
void ucs_gpu_queue_close(ucs_gpu_queue_t *queue);

/* Gets bytes from the device. The job's next `ahead` bytes follow these. */
ucs_status_t ucs_gpu_read(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, void *host,
                          const void *device, size_t length, size_t ahead);

/* Fetches all the bytes of several short jobs in one batch, for their reads. `is_first` begins a
 * new gathering, whose first job is read at once. False if there is no more room. */
bool ucs_gpu_gather(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, const void *device, size_t length,
                    bool is_first);

UCS_INLINE bool ucs_gpu_is_gathered(const ucs_gpu_queue_t *queue, const ucs_gpu_job_t *job)
{
    return job->gathering == queue->gathering;
}

/* Takes bytes for the device. Reads and writes take effect in the order of the calls. */
void ucs_gpu_write(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, void *device, const void *host,
                   size_t length);

/* From device to device, in no order. A job has either such copies or staged ones. */
void ucs_gpu_copy(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job, void *target, const void *source,
                  size_t length);

/* Waits until the device is done with the job, which can then start afresh. */
ucs_status_t ucs_gpu_finish(ucs_gpu_queue_t *queue, ucs_gpu_job_t *job);

/* Or has job->on_end called by ucs_gpu_queue_progress. The job has a copy. */
void ucs_gpu_await(ucs_gpu_job_t *job);

/* Waits for every staged copy, and says how those from batch `since` on went. */
ucs_status_t ucs_gpu_queue_settle(ucs_gpu_queue_t *queue, uint64_t since);

/* The same for every queue of the process. */
void ucs_gpu_settle_all(void);

/* Returns how many jobs have ended. */
unsigned ucs_gpu_queue_progress(ucs_gpu_queue_t *queue);

/* UCS_OK if `eventfd` will be written once the awaited jobs have ended, or else UCS_ERR_BUSY. */
ucs_status_t ucs_gpu_queue_arm(ucs_gpu_queue_t *queue, int eventfd);

UCS_INLINE bool ucs_gpu_queue_is_idle(const ucs_gpu_queue_t *queue)
{
    return ucs_list_is_empty(&queue->staged.waiters) && ucs_list_is_empty(&queue->direct.waiters);
}

END_C_DECLS

#endif
