/* Sending again what a peer had no buffer for.
 *
 * A send is reported as done before the device has refused it, and its worker may never be called
 * again. So each domain has a thread that stands in for absent workers: it polls their queues,
 * sends refused packets again, and sets every other completion aside for the worker.
 *
 * The data path takes no lock for this. Verbs calls are thread-safe, what describes an operation
 * does not change until it is complete, and only one thread gets its completion. The domain's lock
 * covers the rest: every uct_srd_resend_t and uct_srd_backoff_t. */
#include "srd.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <stdlib.h>
#include <string.h>

#define UCT_SRD_MAX_PAUSE  (10 * UCS_MSEC)
#define UCT_SRD_ABSENCE    (2 * UCS_MSEC) /* without progress, after which the thread steps in */
#define UCT_SRD_QUICK_LOOK UCS_MSEC
#define UCT_SRD_SLOW_LOOK  (32 * UCS_MSEC)

static uct_srd_stand_in_t *uct_srd_stand_in(const uct_srd_iface_t *iface)
{
    return &uct_srd_iface_domain(iface)->stand_in;
}

static void uct_srd_backoff_update(uct_srd_lane_t *lane)
{
    uct_srd_backoff_t *backoff = &lane->backoff;
    bool is_waiting            = !ucs_list_is_empty(&backoff->refused);

    if (is_waiting && !backoff->is_waiting) {
        ucs_list_add_tail(&uct_srd_lane_iface(lane)->resend.lanes, &backoff->link);
    } else if (!is_waiting && backoff->is_waiting) {
        ucs_list_del(&backoff->link);
    }
    __atomic_store_n(&backoff->is_waiting, is_waiting, __ATOMIC_RELAXED);
}

/* Only this one error proves that a packet was not delivered, so only this one is retried. */
static bool uct_srd_backoff_take(uct_srd_iface_t *iface, const struct ibv_wc *wc)
{
    uct_ib_op_t *op            = uct_srd_completed_op(wc);
    uct_srd_backoff_t *backoff = &((uct_srd_lane_t *)op->lane)->backoff;

    iface->resend.room += (wc->wr_id & UCT_SRD_WR_RESENT) != 0;
    if (wc->status == IBV_WC_SUCCESS || wc->vendor_err != UCT_SRD_ERROR_RNR) {
        backoff->pause = 0;
        return false;
    }
    ucs_time_t now = ucs_time_now();
    if (now >= backoff->resume_time || backoff->pause == 0) {
        backoff->pause = ucs_min(ucs_max(2 * backoff->pause, UCT_SRD_MIN_PAUSE), UCT_SRD_MAX_PAUSE);
        backoff->resume_time = now + backoff->pause;
    }
    ucs_list_add_tail(&backoff->refused, &op->refused_link);
    uct_srd_backoff_update((uct_srd_lane_t *)op->lane);
    return true;
}

/* Returns an errno. */
static int uct_srd_backoff_post(uct_srd_lane_t *lane, ucs_time_t now)
{
    uct_srd_iface_t *iface = uct_srd_lane_iface(lane);
    ucs_list_t *refused    = &lane->backoff.refused;
    int error              = 0;

    while (now >= lane->backoff.resume_time && iface->resend.room > 0 &&
           !ucs_list_is_empty(refused) && error == 0) {
        uct_ib_op_t *op = ucs_list_first(refused, uct_ib_op_t, refused_link);
        ibv_wr_start(iface->qp);
        uct_srd_op_describe(iface->qp, lane, op, op->kind, UCT_SRD_WR_RESENT);
        if ((error = ibv_wr_complete(iface->qp)) == 0) {
            ucs_list_del(&op->refused_link);
            iface->resend.room--;
        }
    }
    uct_srd_backoff_update(lane);
    return error;
}

/* Moves refused operations to the lane's queue, to be cancelled there. */
static void uct_srd_backoff_give_up(uct_srd_lane_t *lane, bool includes_control)
{
    ucs_list_for_each(uct_ib_op_t, op, &lane->backoff.refused, refused_link) {
        if (includes_control || op->kind != UCT_IB_OP_CONTROL) {
            ucs_list_del(&op->refused_link);
            uct_ib_op_enqueue(op);
        }
    }
    uct_srd_backoff_update(lane);
}

bool uct_srd_resend_take(uct_srd_iface_t *iface, const struct ibv_wc *wc)
{
    pthread_mutex_lock(&uct_srd_stand_in(iface)->lock);
    bool is_taken = uct_srd_backoff_take(iface, wc);
    pthread_mutex_unlock(&uct_srd_stand_in(iface)->lock);
    return is_taken;
}

void uct_srd_resend_attend(uct_srd_lane_t *lane)
{
    pthread_mutex_t *lock      = &uct_srd_stand_in(uct_srd_lane_iface(lane))->lock;
    uct_srd_backoff_t *backoff = &lane->backoff;
    ucs_time_t now             = ucs_time_now();
    bool is_ending             = lane->super.is_closing || lane->super.failure != UCS_OK;

    pthread_mutex_lock(lock);
    if (is_ending) {
        uct_srd_backoff_give_up(lane, false);
    }
    int error = uct_srd_backoff_post(lane, now);
    if (error != 0) {
        uct_srd_backoff_give_up(lane, true);
    } else if (backoff->is_waiting) {
        uct_ib_lane_sleep(&lane->super, ucs_max(backoff->resume_time, now + UCT_SRD_MIN_PAUSE));
    }
    pthread_mutex_unlock(lock);
    if (error != 0) {
        uct_srd_lane_fail_post(lane, error);
    }
    if (error != 0 || is_ending) {
        uct_ib_lane_cancel_queued(&lane->super);
    }
}

unsigned uct_srd_resend_collect(uct_srd_iface_t *iface, struct ibv_wc **found_p)
{
    uct_srd_resend_t *resend = &iface->resend;

    pthread_mutex_lock(&uct_srd_stand_in(iface)->lock);
    __atomic_store_n(&iface->super.is_announced, false, __ATOMIC_RELAXED);
    unsigned count = resend->num_found;
    *found_p       = resend->found;
    iface->super.room += resend->freed;
    resend->found     = NULL;
    resend->num_found = resend->max_found = 0;
    resend->freed                         = 0;
    ucs_list_for_each(uct_srd_lane_t, lane, &resend->lanes, backoff.link) {
        uct_ib_lane_need_attention(&lane->super);
    }
    pthread_mutex_unlock(&uct_srd_stand_in(iface)->lock);
    return count;
}

static bool uct_srd_stand_in_reserve(uct_srd_resend_t *resend)
{
    if (resend->num_found + UCT_IB_BATCH > resend->max_found) {
        unsigned most        = 2 * resend->num_found + UCT_IB_BATCH;
        struct ibv_wc *found = realloc(resend->found, most * sizeof(*found));
        if (found == NULL) {
            return false;
        }
        resend->found     = found;
        resend->max_found = most;
    }
    return true;
}

static void uct_srd_stand_in_poll(uct_srd_iface_t *iface)
{
    uct_srd_resend_t *resend = &iface->resend;
    struct ibv_wc polled[UCT_IB_BATCH];
    int count = UCT_IB_BATCH;

    /* First, so that a worker that finds the queue empty cannot overlook what was in it. */
    uct_ib_iface_announce(&iface->super);
    for (int left = iface->super.cq->cqe;
         left > 0 && count == UCT_IB_BATCH && uct_srd_stand_in_reserve(resend); left -= count) {
        count = ibv_poll_cq(iface->super.cq, UCT_IB_BATCH, polled);
        for (int i = 0; i < count; i++) {
            resend->freed += !(polled[i].wr_id & (UCT_IB_WR_RECEIVE | UCT_SRD_WR_RESENT));
            if ((polled[i].wr_id & UCT_IB_WR_RECEIVE) || !uct_srd_backoff_take(iface, &polled[i])) {
                resend->found[resend->num_found++] = polled[i];
            }
        }
    }
}

/* The worker's fields are hints: a stale value costs one look. */
static bool uct_srd_stand_in_is_needed(const uct_srd_iface_t *iface, ucs_time_t now)
{
    const uct_srd_resend_t *resend = &iface->resend;
    int room = __atomic_load_n(&iface->super.room, __ATOMIC_RELAXED) + resend->freed + resend->room;

    return (room < resend->depth || !ucs_list_is_empty(&resend->lanes)) &&
           __atomic_load_n(&iface->super.super.worker->now, __ATOMIC_RELAXED) + UCT_SRD_ABSENCE <
               now;
}

static void *uct_srd_stand_in_run(void *arg)
{
    uct_srd_stand_in_t *stand_in = arg;

    pthread_mutex_lock(&stand_in->lock);
    while (!stand_in->is_stopping) {
        ucs_time_t now  = ucs_time_now();
        ucs_time_t next = now + UCT_SRD_SLOW_LOOK;
        ucs_list_for_each(uct_srd_iface_t, iface, &stand_in->ifaces, resend.link) {
            if (!uct_srd_stand_in_is_needed(iface, now)) {
                continue;
            }
            uct_srd_stand_in_poll(iface);
            ucs_list_for_each(uct_srd_lane_t, lane, &iface->resend.lanes, backoff.link) {
                uct_srd_backoff_post(lane,
                                     now); /* the worker meets an error again, and reports it */
            }
            next = ucs_time_now() + UCT_SRD_QUICK_LOOK;
        }
        struct timespec until = {(time_t)(next / UCS_SEC), (long)(next % UCS_SEC)};
        pthread_cond_timedwait(&stand_in->stop, &stand_in->lock, &until);
    }
    pthread_mutex_unlock(&stand_in->lock);
    return NULL;
}

void uct_srd_stand_in_init(uct_srd_stand_in_t *stand_in)
{
    pthread_condattr_t attr;

    pthread_condattr_init(&attr);
    pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
    pthread_cond_init(&stand_in->stop, &attr);
    pthread_condattr_destroy(&attr);
    pthread_mutex_init(&stand_in->lock, NULL);
    ucs_list_init(&stand_in->ifaces);
}

void uct_srd_stand_in_stop(uct_srd_stand_in_t *stand_in)
{
    if (stand_in->is_running) {
        pthread_mutex_lock(&stand_in->lock);
        stand_in->is_stopping = true;
        pthread_cond_signal(&stand_in->stop);
        pthread_mutex_unlock(&stand_in->lock);
        pthread_join(stand_in->thread, NULL);
    }
}

void uct_srd_resend_init(uct_srd_iface_t *iface, int depth, int room)
{
    iface->resend = (uct_srd_resend_t){.depth = depth, .room = room};
    ucs_list_init(&iface->resend.lanes);
}

void uct_srd_resend_start(uct_srd_iface_t *iface)
{
    uct_srd_stand_in_t *stand_in = uct_srd_stand_in(iface);
    int error                    = 0;

    if (iface->resend.is_started) {
        return;
    }
    iface->resend.is_started = true;
    pthread_mutex_lock(&stand_in->lock);
    ucs_list_add_tail(&stand_in->ifaces, &iface->resend.link);
    if (!stand_in->is_running) {
        error                = ucs_thread_start(&stand_in->thread, uct_srd_stand_in_run, stand_in);
        stand_in->is_running = error == 0;
    }
    pthread_mutex_unlock(&stand_in->lock);
    if (error != 0) {
        ucs_warn_once(
            "%s cannot start a thread (%s), so only its worker's progress sends a refused "
            "packet again: raise ulimit -u",
            uct_srd_iface_domain(iface)->super.resource.device, strerror(error));
    }
}

void uct_srd_resend_stop(uct_srd_iface_t *iface)
{
    if (iface->resend.is_started) {
        pthread_mutex_lock(&uct_srd_stand_in(iface)->lock);
        ucs_list_del(&iface->resend.link);
        pthread_mutex_unlock(&uct_srd_stand_in(iface)->lock);
    }
    free(iface->resend.found);
}
