/* What a worker does by the clock: giving memory back, and telling what it waits for. */
#include "core.h"

#include <ucs/debug/signals.h>

#define UCP_CHORE_PERIOD  UCS_SEC
#define UCP_SIGNAL_PERIOD (250 * UCS_MSEC)
#define UCP_SMALL_POOL    4096 /* elements, which are not worth waking a sleeper for */

static void ucp_chores_trim(ucp_worker_t *worker)
{
    ucs_mpool_trim(&worker->requests);
    for (unsigned i = 0; i < UCP_DESC_POOLS; i++) {
        ucs_mpool_trim(&worker->desc_pools[i]);
    }
    ucs_idtable_trim(&worker->request_ids);
    ucs_idtable_trim(&worker->conn_ids);
    ucs_hash_trim(&worker->eps);
    ucs_hash_trim(&worker->peers);
    ucp_features_call(worker, worker_trim, worker);
}

static unsigned ucp_chores_tick(uct_poller_t *poller, ucs_time_t now)
{
    ucp_worker_t *worker = ucs_container_of(poller, ucp_worker_t, chores);
    unsigned requests    = ucs_debug_dump_requests();

    if (worker->dumps_seen != requests) {
        worker->dumps_seen = requests;
        ucp_worker_print_info(worker, stderr);
    }
    ucp_chores_trim(worker);
    ucp_waits_watch(worker, now);
    uct_poller_schedule(poller,
                        now + (ucs_debug_dump_enabled() ? UCP_SIGNAL_PERIOD : UCP_CHORE_PERIOD));
    return 0;
}

/* Any thread may take the signal, so a sleeping worker has to look by the clock. */
static ucs_status_t ucp_chores_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    const ucp_worker_t *worker = ucs_container_of(poller, ucp_worker_t, chores);
    size_t pooled              = worker->requests.capacity;

    for (unsigned i = 0; i < UCP_DESC_POOLS; i++) {
        pooled += worker->desc_pools[i].capacity;
    }
    if (pooled > UCP_SMALL_POOL || ucs_debug_dump_enabled()) {
        *deadline = ucs_min(*deadline, poller->next_tick);
    }
    return UCS_OK;
}

void ucp_chores_start(ucp_worker_t *worker)
{
    static const uct_poller_ops_t ops = {NULL, ucp_chores_tick, ucp_chores_arm};

    worker->dumps_seen = ucs_debug_dump_requests();
    uct_poller_add(&worker->uct, &worker->chores, &ops);
    uct_poller_schedule(&worker->chores, ucs_time_now() + UCP_SIGNAL_PERIOD);
}
