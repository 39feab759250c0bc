/* Seeing sends that were called done to their peers, when their worker or their process ends. */
#include "core.h"

#include <ucp/base/report.h>
#include <ucp/conn/flush.h>
#include <ucs/host/sys.h>

#include <sys/syscall.h>
#include <unistd.h>

#define UCP_PARTING_NAP_USEC 100

/* Enough to notice a lost link, and to move to another. */
#define UCP_PARTING_TIME (4 * UCP_LINK_PATIENCE)

static void ucp_handle_nothing(uct_lane_t *lane, const void *data, size_t length)
{
}

/* The caller may have freed the buffers of its unfinished requests already. */
static void ucp_worker_mute(ucp_worker_t *worker)
{
    worker->is_ending = true;

    ucs_list_init(&worker->deferred);
    for (unsigned id = UCP_MSG_NOTICE + 1; id < UCP_MSG_FAILOVER; id++) {
        worker->messages[id]     = NULL;
        worker->uct.handlers[id] = ucp_handle_nothing;
    }
}

static bool ucp_worker_may_have_to_replay(ucp_worker_t *worker)
{
    bool may = false;

    ucs_list_for_each(ucp_conn_t, conn, &worker->dirty, order.dirty_link) {
        may |= conn->order.is_keeping && ucp_conn_can_send(conn) &&
               !ucp_conn_flush_sends(conn, conn->order.sends.begun);
    }
    return may;
}

/* A transport would wait for its own link, while the peer has left that for another. A peer with
 * full buffers may be waiting for another worker of this thread, so then the wait has a limit. */
void ucp_worker_outlast_links(ucp_worker_t *worker, bool has_company)
{
    if (worker->is_inert || !ucp_worker_may_have_to_replay(worker)) {
        return;
    }
    ucp_worker_mute(worker);
    for (ucs_time_t end = has_company ? ucs_time_now() + UCP_PARTING_TIME : UCS_TIME_NEVER;
         ucp_worker_may_have_to_replay(worker) && ucs_time_now() < end;) {
        if (ucp_worker_progress(worker) == 0) {
            usleep(UCP_PARTING_NAP_USEC);
        }
    }
}

void ucp_worker_close_ifaces(ucp_worker_t *worker)
{
    ucp_worker_visit_conns(worker, ucp_conn_part);
    if (worker->twin_iface != NULL) {
        uct_iface_close(worker->twin_iface);
        worker->twin_iface = NULL;
    }
    while (worker->num_ifaces > 0) {
        uct_iface_close(worker->ifaces[--worker->num_ifaces]);
    }
}

static bool ucp_worker_has_unflushed_sends(const ucp_worker_t *worker)
{
    ucs_list_for_each(ucp_conn_t, conn, &worker->dirty, order.dirty_link) {
        if (ucp_conn_can_send(conn) && conn->order.sends.done != conn->order.sends.begun) {
            return true;
        }
    }
    return false;
}

/* Exit kills the other threads, and with one of them the worker that it is driving. */
static bool ucp_worker_seize(ucp_worker_t *worker)
{
    pid_t driver = __atomic_load_n(&worker->uct.driver, __ATOMIC_RELAXED);

    if (!worker->is_locking) {
        return driver == ucs_thread_id() || syscall(SYS_tgkill, getpid(), driver, 0) != 0;
    }
    /* The thread that has the lock may be in a callback, and never come back. */
    for (ucs_time_t end = ucs_time_now() + UCS_SEC; !ucs_try_lock(&worker->lock); sched_yield()) {
        if (ucs_time_now() > end) {
            return false;
        }
    }
    return true;
}

/* Later destructors may still call on it. */
static void ucp_conn_forget_lanes(ucp_conn_t *conn)
{
    for (unsigned i = 0; i < conn->num_places; i++) {
        if (ucp_conn_lane_at(conn, i) != NULL) {
            ucp_conn_remove_lane(conn, ucp_conn_lane_at(conn, i));
        }
    }
    ucp_conn_abort(conn, UCS_ERR_CANCELED);
    conn->lane                = NULL;
    conn->order.has_lost_work = true;
}

static void ucp_worker_part_at_exit(ucp_worker_t *worker, void *has_company)
{
    if (worker->is_inert || !ucp_worker_seize(worker)) {
        return;
    }
    if (!worker->uct.in_progress && ucp_worker_has_unflushed_sends(worker)) {
        ucp_report_visits(worker, NULL);
        ucp_worker_outlast_links(worker, *(bool *)has_company);
        worker->is_inert = worker->uct.in_progress = true; /* so peers hear of no orderly end */
        ucp_worker_close_ifaces(worker);
        ucp_worker_visit_conns(worker, ucp_conn_forget_lanes);
    }
    ucp_worker_unlock(worker);
}

/* It runs before the transports' destructors, which have a priority. */
__attribute__((destructor)) static void ucp_workers_part_at_exit(void)
{
    bool has_company = ucp_workers_count() > 1;

    ucp_workers_visit(ucp_worker_part_at_exit, &has_company);
}
