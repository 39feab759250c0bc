#include "worker.h"

#include <sys/eventfd.h>

static pthread_mutex_t ucp_workers_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t ucp_workers           = {&ucp_workers, &ucp_workers};

static void ucp_workers_hold(void)
{
    pthread_mutex_lock(&ucp_workers_lock);
}

static void ucp_workers_release(void)
{
    pthread_mutex_unlock(&ucp_workers_lock);
}

/* A child's progress would take its parent's messages, and the thread that held a lock is gone. */
static void ucp_workers_inherit(void)
{
    ucs_list_for_each(ucp_worker_t, worker, &ucp_workers, link) {
        worker->is_inert        = true;
        worker->uct.in_progress = true;
        worker->armed           = false;
        worker->touched_token   = 0;
        worker->is_locking      = false;
    }
    ucp_workers_release();
}

static void ucp_workers_watch_forks(void)
{
    pthread_atfork(ucp_workers_hold, ucp_workers_release, ucp_workers_inherit);
}

void ucp_worker_enlist(ucp_worker_t *worker)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, ucp_workers_watch_forks);
    ucp_workers_hold();
    ucs_list_add_tail(&ucp_workers, &worker->link);
    ucp_workers_release();
}

void ucp_worker_delist(ucp_worker_t *worker)
{
    ucp_workers_hold();
    ucs_list_del_init(&worker->link);
    ucp_workers_release();
}

size_t ucp_workers_count(void)
{
    ucp_workers_hold();
    size_t count = ucs_list_length(&ucp_workers);
    ucp_workers_release();
    return count;
}

void ucp_workers_visit(void (*visit)(ucp_worker_t *worker, void *arg), void *arg)
{
    ucp_workers_hold();
    ucs_list_for_each(ucp_worker_t, worker, &ucp_workers, link) {
        visit(worker, arg);
    }
    ucp_workers_release();
}

void ucp_worker_disarm(ucp_worker_t *worker)
{
    worker->armed = false;
    /* With one thread, a progress call shows that the sleep is over. */
    if (worker->is_locking || !worker->uct.in_progress) {
        eventfd_write(worker->signal_fd, 1);
    }
}
