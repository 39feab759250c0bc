/* A worker, as every feature sees it. core/worker.c puts one together. */
#ifndef UCP_BASE_WORKER_H_
#define UCP_BASE_WORKER_H_

#include "mem.h"
#include "wire.h"

#include <ucs/datastruct/idtable.h>
#include <ucs/datastruct/mpool.h>
#include <ucs/sys/lock.h>

#define UCP_DESC_POOLS 2
#define UCP_MAX_IFACES (UCT_MAX_DOMAINS + 1) /* the last is for twins */

typedef struct ucp_conn ucp_conn_t;

typedef enum {
    UCP_COUNT_EAGER,
    UCP_COUNT_RNDV,
    UCP_COUNT_RMA_MESSAGE,
    UCP_COUNT_RMA_ZCOPY,
    UCP_COUNT_KINDS
} ucp_count_kind_t;

typedef struct {
    ucp_am_recv_callback_t callback;
    ucp_am_callback_t old_callback;
    void *arg;
    bool keeps_data;
} ucp_am_handler_t;

/* What is kept of those who have gone, the longest gone first. */
typedef struct {
    ucs_list_t list;
    size_t count;
    size_t limit;
} ucp_former_t;

typedef struct ucp_worker {
    bool is_locking;      /* UCS_THREAD_MODE_MULTI */
    bool attention;       /* `needy` or `deferred` may have entries */
    bool armed;           /* somebody may be asleep on the event descriptor */
    bool is_stepped_out;  /* a progress call is copying, and has let go of the lock */
    bool is_inert;        /* a forked child's copy, or past exit: it must not touch the lanes */
    bool is_ending;       /* no callback runs, and nothing that is queued starts */
    uint8_t old_flushes;  /* counts */
    ucs_status_t loss;    /* of work that no flush of the worker has reported */
    ucs_gpu_watch_t gate; /* stirred if a call must lock, or look for device memory */
    ucs_gpu_watch_t gpu_watch;
    ucs_lock_t lock;
    ucs_mpool_t requests;
    uint64_t fence_epoch;
    ucs_list_t dirty; /* connections that may have work for a flush */
    uct_worker_t uct;

    ucp_context_t *context;
    const struct ucp_feature_ops *const *features; /* then NULL */
    const struct ucp_message_kind *messages[UCP_MSG_COUNT];
    ucs_list_t link;     /* among the process's workers */
    ucs_list_t needy;    /* connections to look at before progress returns */
    ucs_list_t deferred; /* requests that are done, and whose callback waits for progress */
    ucs_idtable_t request_ids;
    ucs_idtable_t conn_ids;
    unsigned conn_serial;
    ucs_hash_t eps;   /* by peer and channel */
    ucs_hash_t peers; /* the next channel, for peers that have had more than one endpoint */
    ucp_former_t former_peers;
    ucp_former_t departed_eps;
    uint32_t next_twin;
    ucs_mpool_t desc_pools[UCP_DESC_POOLS];
    void *spare_block; /* the last one freed that was too large for the pools */
    size_t spare_size;
    ucs_list_t held_descs;    /* in the caller's hands, or being filled */
    size_t unexpected_limit;  /* UCX_MAX_UNEXPECTED */
    bool has_guessed_limit;   /* the real one costs system calls, and is rarely needed */
    ucs_list_t ready_streams; /* connections with unread stream data */
    size_t unread_bytes;      /* of all streams */

    ucp_am_handler_t *am_handlers;
    unsigned num_am_handlers;
    size_t am_alignment;
    const void *am_lent_data; /* what the running handler sees, if that is no descriptor */
    size_t am_lent_length;

    ucp_region_t last_region;
    uint64_t last_region_unmaps;
    uint64_t
        touched_token; /* of the region that it is serving now, or 0; an unmap waits for that */

    struct ucp_cm *cm;   /* made by the first listener or client */
    struct ucp_gpu *gpu; /* made by the first device buffer */
    uct_poller_t chores;
    uct_poller_t alarm_clock;
    ucs_list_t alarms;                       /* connections that wait for a time */
    struct ucp_ended_streams *ended_streams; /* of failover */
    unsigned dumps_seen;
    ucs_time_t next_watch; /* for operations that wait long */
    int waits_fd;          /* lists those; -1 while there are none */
    int signal_fd;
    ucs_thread_mode_t thread_mode;
    uint64_t client_id;
    char name[UCP_ENTITY_NAME_MAX];
    uint64_t described; /* a bit per iface whose protocols have been printed */
    uint64_t counts[UCP_MAX_IFACES][UCP_COUNT_KINDS];
    unsigned lost_links[UCP_MAX_IFACES]; /* connections that miss a lane on each */
    uct_iface_t *twin_iface; /* for connections with both ends here; made on first use */
    unsigned num_ifaces;
    uct_iface_t *ifaces[UCT_MAX_DOMAINS];
} ucp_worker_t;

UCS_INLINE ucp_worker_t *ucp_worker_of(uct_worker_t *uct)
{
    return ucs_container_of(uct, ucp_worker_t, uct);
}

/* Whether the caller, who holds the lock, is inside one of the worker's callbacks. */
UCS_INLINE bool ucp_worker_is_in_callback(const ucp_worker_t *worker)
{
    return worker->uct.in_progress && !worker->is_stepped_out && !worker->is_inert;
}

/* The process's list of workers. None comes or goes during a visit. */
void ucp_worker_enlist(ucp_worker_t *worker);
void ucp_worker_delist(ucp_worker_t *worker);
size_t ucp_workers_count(void);
void ucp_workers_visit(void (*visit)(ucp_worker_t *worker, void *arg), void *arg);

/* Whether a call may touch its buffer and the worker with no more ado. */
UCS_INLINE bool ucp_worker_is_plain(const ucp_worker_t *worker)
{
    return !ucs_gpu_is_stirred(&worker->gate);
}

UCS_INLINE void ucp_worker_lock(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->is_locking)) {
        ucs_lock(&worker->lock);
    }
}

UCS_INLINE void ucp_worker_unlock(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->is_locking)) {
        ucs_unlock(&worker->lock);
    }
}

UCS_INLINE ucp_worker_t *ucp_worker_enter(ucp_worker_t *worker)
{
    ucp_worker_lock(worker);
    return worker;
}

UCS_INLINE void ucp_worker_leave(ucp_worker_t *const *worker)
{
    ucp_worker_unlock(*worker);
}

/* Holds the worker's lock, if it has one, to the end of the block. */
#define UCP_WORKER_GUARD(worker) \
    ucp_worker_t *guarded __attribute__((cleanup(ucp_worker_leave), unused)) = \
        ucp_worker_enter(worker)

void ucp_worker_disarm(ucp_worker_t *worker);

/* Work that a call leaves for progress must also end a sleep that began before it. */
UCS_INLINE void ucp_worker_rouse(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->armed)) {
        ucp_worker_disarm(worker);
    }
}

UCS_INLINE void ucp_worker_need_attention(ucp_worker_t *worker)
{
    worker->attention = true;
    ucp_worker_rouse(worker);
}

#endif
