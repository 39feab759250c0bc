#ifndef UCP_CORE_WORKER_H_
#define UCP_CORE_WORKER_H_

#include "context.h"

#include <ucp/tag/match.h>
#include <ucs/datastruct/idtable.h>
#include <ucs/datastruct/mpool.h>
#include <ucs/sys/lock.h>

#define UCP_DESC_POOLS 2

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

/* A mapped region, as the target of messages. */
typedef struct {
    uint64_t token;
    uint64_t address;
    uint64_t length;
    unsigned prot;
} ucp_region_t;

/* Peers to which the worker has no endpoint left, the longest gone first. */
typedef struct {
    ucs_list_t peers;
    size_t count;
} ucp_former_peers_t;

typedef struct ucp_worker {
    bool is_locking; /* UCS_THREAD_MODE_MULTI */
    bool attention;  /* `needy` or `deferred` may have entries */
    bool armed;      /* somebody may be asleep on the event descriptor */
    ucs_lock_t lock;
    ucs_mpool_t requests;
    uint64_t fence_epoch;
    ucs_list_t dirty; /* connections that may have work for a flush */
    uct_worker_t uct;
    ucp_tag_match_t tags;

    ucp_context_t *context;
    ucs_list_t needy;    /* connections to look at before progress returns */
    ucs_list_t deferred; /* requests that are done, and whose callback waits for progress */
    ucs_idtable_t request_ids;
    ucs_idtable_t conn_ids;
    unsigned conn_serial;
    ucs_hash_t eps;   /* by peer and channel */
    ucs_hash_t peers; /* the next channel, for peers that have had more than one endpoint */
    ucp_former_peers_t closed_peers;
    ucp_former_peers_t lost_peers; /* by a failure or a forced close */
    ucs_mpool_t desc_pools[UCP_DESC_POOLS];
    void *spare_block; /* the last one freed that was too large for the pools */
    size_t spare_size;
    ucs_list_t held_descs;    /* in the caller's hands, or being filled */
    ucs_list_t ready_streams; /* connections with unread stream data */
    size_t unread_bytes;      /* of all streams */

    ucp_am_handler_t *am_handlers;
    unsigned num_am_handlers;
    size_t am_alignment;
    const void *am_lent_data; /* what the running handler sees, if that is no descriptor */
    size_t am_lent_length;

    ucp_region_t last_region;
    uint64_t last_region_unmaps;

    struct ucp_cm *cm; /* made by the first listener or client */
    uct_poller_t dump_poller;
    unsigned dumps_seen;
    int signal_fd;
    ucs_thread_mode_t thread_mode;
    uint64_t client_id;
    char name[UCP_ENTITY_NAME_MAX];
    uint64_t described; /* a bit per iface whose protocols have been printed */
    uint64_t counts[UCT_MAX_DOMAINS][UCP_COUNT_KINDS];
    unsigned num_ifaces;
    uct_iface_t *ifaces[UCT_MAX_DOMAINS];
} ucp_worker_t;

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

ucs_status_t ucp_worker_wakeup_init(ucp_worker_t *worker, const ucp_worker_params_t *params);
void ucp_worker_wakeup_cleanup(ucp_worker_t *worker);

#endif
