/* An iface's queues and buffers, its timers, and its sleep. */
#include "iface.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UCT_IB_CHUNK_BUFFERS 32
#define UCT_IB_QUICK_TICK    UCS_MSEC
#define UCT_IB_SLOW_TICK     (100 * UCS_MSEC)
#define UCT_IB_LINGER        (2 * UCS_SEC)

typedef struct uct_ib_chunk {
    struct uct_ib_chunk *next;
    uct_ib_pages_t pages;
    uct_ib_buffer_t buffers[UCT_IB_CHUNK_BUFFERS];
} uct_ib_chunk_t;

bool uct_ib_iface_add_buffers(uct_ib_iface_t *iface)
{
    uct_ib_chunk_t *chunk = malloc(sizeof(*chunk));

    if (chunk == NULL ||
        !uct_ib_pages_alloc(uct_ib_iface_domain(iface),
                            (size_t)UCT_IB_CHUNK_BUFFERS * UCT_IB_BUFFER_SIZE, &chunk->pages)) {
        free(chunk);
        return false;
    }
    for (size_t i = 0; i < UCT_IB_CHUNK_BUFFERS; i++) {
        chunk->buffers[i] = (uct_ib_buffer_t){
            iface->buffers, chunk->pages.base + i * UCT_IB_BUFFER_SIZE, chunk->pages.mr->lkey};
        iface->buffers = &chunk->buffers[i];
    }
    chunk->next   = iface->chunks;
    iface->chunks = chunk;
    return true;
}

bool uct_ib_receives_alloc(uct_ib_receives_t *receives, uct_ib_domain_t *domain, unsigned depth)
{
    while (!uct_ib_pages_alloc(domain, (size_t)depth * UCT_IB_BUFFER_SIZE, &receives->pages)) {
        if ((depth /= 2) < UCT_IB_MIN_RECEIVES) {
            return false;
        }
    }
    if ((receives->slots = calloc(depth, sizeof(uct_ib_slot_t))) == NULL) {
        return false;
    }
    receives->depth = depth;
    receives->batch = (unsigned)ucs_min(depth / 4, 64);
    for (size_t i = 0; i < depth; i++) {
        uct_ib_slot_t *slot = &receives->slots[i];
        slot->sge       = (struct ibv_sge){(uintptr_t)receives->pages.base + i * UCT_IB_BUFFER_SIZE,
                                           UCT_IB_BUFFER_SIZE, receives->pages.mr->lkey};
        slot->wr        = (struct ibv_recv_wr){(uintptr_t)slot | UCT_IB_WR_RECEIVE, receives->spent,
                                               &slot->sge, 1};
        receives->spent = &slot->wr;
    }
    return true;
}

/* What the device refuses stays spent, for the next batch. */
void uct_ib_receives_post(uct_ib_receives_t *receives)
{
    struct ibv_recv_wr *refused = NULL;
    int error = receives->srq != NULL ? ibv_post_srq_recv(receives->srq, receives->spent, &refused)
                                      : ibv_post_recv(receives->qp, receives->spent, &refused);

    receives->spent      = error != 0 ? refused : NULL;
    receives->until_post = error != 0 ? 1 : receives->batch;
}

void uct_ib_receives_free(uct_ib_receives_t *receives)
{
    uct_ib_pages_free(&receives->pages);
    free(receives->slots);
}

/* Some EFA drivers have no completion events, and say so only when the queue is made. */
static ucs_status_t uct_ib_iface_create_cq(uct_ib_iface_t *iface, int completions)
{
    uct_ib_domain_t *domain = uct_ib_iface_domain(iface);

    if (iface->super.worker->wakeup &&
        (iface->channel = uct_verbs.create_comp_channel(domain->context)) != NULL) {
        if (fcntl(iface->channel->fd, F_SETFL, O_NONBLOCK) == 0 &&
            (iface->cq = uct_verbs.create_cq(domain->context, completions, NULL, iface->channel,
                                             0)) != NULL) {
            return uct_worker_watch_fd(iface->super.worker, iface->channel->fd);
        }
        uct_verbs.destroy_comp_channel(iface->channel);
        iface->channel = NULL;
    }
    iface->cq = uct_verbs.create_cq(domain->context, completions, NULL, NULL, 0);
    return iface->cq != NULL ? UCS_OK : uct_ib_leave_out(domain, "making a completion queue");
}

ucs_status_t uct_ib_iface_start(uct_ib_iface_t *iface, uct_domain_t *domain, uct_worker_t *worker,
                                uint8_t index, const uct_ib_lane_ops_t *ops, int completions)
{
    uct_iface_init(&iface->super, domain, worker, index);
    iface->super.rndv_threshold = 32 * UCS_KIB;
    /* A short put by message is complete at once; by RDMA, only after a round trip. */
    iface->super.rma_threshold = UCS_KIB;
    iface->super.bandwidth     = uct_ib_domain_bandwidth(uct_ib_iface_domain(iface));
    iface->ops                 = *ops;
    iface->idle_polls          = UCT_IB_IDLE_POLLS;
    iface->wake_time           = UCS_TIME_NEVER;
    ucs_list_init(&iface->needy);
    ucs_list_init(&iface->sleeping);
    ucs_list_init(&iface->lanes);
    ucs_mpool_init(&iface->op_pool, sizeof(uct_ib_op_t));
    ucs_mpool_init(&iface->loans, sizeof(uct_ib_mem_t));
    uct_poller_schedule(&iface->super.poller, 0);
    if ((iface->by_number = calloc(UCT_IB_MAX_LANES, sizeof(uct_ib_lane_t *))) == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (!uct_ib_iface_add_buffers(iface)) {
        return uct_ib_leave_out(uct_ib_iface_domain(iface), "locking send buffers");
    }
    return uct_ib_iface_create_cq(iface, completions);
}

static unsigned uct_ib_iface_attend(uct_ib_iface_t *iface)
{
    unsigned count = 0;
    ucs_list_t lanes;

    ucs_list_init(&lanes);
    ucs_list_splice_tail(&lanes, &iface->needy);
    for (; !ucs_list_is_empty(&lanes); count++) {
        uct_ib_lane_t *lane = ucs_list_first(&lanes, uct_ib_lane_t, needy_link);
        ucs_list_del_init(&lane->needy_link);
        uct_ib_lane_attend(lane);
    }
    return count;
}

unsigned uct_ib_iface_poll_others(uct_ib_iface_t *iface)
{
    iface->idle_polls = UCT_IB_IDLE_POLLS;
    return iface->ops.poll_others != NULL ? iface->ops.poll_others(iface) : 0;
}

static unsigned uct_ib_iface_poll(uct_ib_iface_t *iface)
{
    int count = iface->has_peeked ? 1 : ibv_poll_cq(iface->cq, UCT_IB_BATCH, iface->completions);

    iface->has_peeked = false;
    return count > 0 ? iface->ops.handle(iface, (unsigned)count) : 0;
}

void uct_ib_iface_announce(uct_ib_iface_t *iface)
{
    __atomic_store_n(&iface->is_announced, true, __ATOMIC_RELAXED);
    /* Pairs with the exchange in uct_ib_iface_progress_all. */
    __atomic_store_n(&iface->has_backlog, true, __ATOMIC_SEQ_CST);
}

static unsigned uct_ib_iface_collect(uct_ib_iface_t *iface)
{
    return __atomic_load_n(&iface->is_announced, __ATOMIC_RELAXED) ? iface->ops.collect(iface) : 0;
}

unsigned uct_ib_iface_progress_all(uct_ib_iface_t *iface)
{
    (void)__atomic_exchange_n(&iface->has_backlog, false, __ATOMIC_SEQ_CST);
    unsigned count = uct_ib_iface_poll(iface);
    count += uct_ib_iface_collect(iface);
    return count + uct_ib_iface_attend(iface);
}

void uct_ib_iface_drain(uct_ib_iface_t *iface)
{
    for (int left = iface->cq->cqe, count = 1; left > 0 && count > 0; left -= count) {
        count = (int)uct_ib_iface_poll(iface);
    }
    uct_ib_iface_collect(iface);
}

static void uct_ib_iface_probe(uct_ib_iface_t *iface, ucs_time_t now)
{
    uct_ib_domain_t *domain = uct_ib_iface_domain(iface);

    uct_ib_domain_take_events(domain);
    unsigned alarms = __atomic_load_n(&domain->alarms, __ATOMIC_RELAXED);
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        if ((lane->super.watched || !lane->is_connected || alarms != iface->alarms) &&
            !lane->is_closing && lane->failure == UCS_OK) {
            iface->ops.probe(lane);
        }
    }
    iface->alarms     = alarms;
    iface->probe_time = now + (domain->config.keepalive == UCS_OPTION_AUTO
                                   ? UCS_SEC
                                   : ucs_min(domain->config.keepalive, UCS_TIME_NEVER - now));
}

/* An iface without lanes costs progress nothing: it is polled from here only. */
unsigned uct_ib_iface_tick(uct_poller_t *poller, ucs_time_t now)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)poller;

    if (now >= iface->wake_time) {
        iface->wake_time = UCS_TIME_NEVER;
        ucs_list_splice_tail(&iface->needy, &iface->sleeping);
        uct_ib_iface_note_backlog(iface);
    }
    if (now >= iface->probe_time && iface->num_lanes > 0) {
        uct_ib_iface_probe(iface, now);
    }
    unsigned count = uct_ib_iface_poll_others(iface);
    if (iface->num_lanes == 0 || __atomic_load_n(&iface->has_backlog, __ATOMIC_RELAXED)) {
        count += uct_ib_iface_progress_all(iface);
    }
    if (iface->num_lanes == 0) {
        uct_poller_deactivate(poller);
    }
    bool is_quick = iface->num_lanes == 0 || iface->num_connecting > 0;
    uct_poller_schedule(
        poller, ucs_min(now + (is_quick ? UCT_IB_QUICK_TICK : UCT_IB_SLOW_TICK), iface->wake_time));
    return count;
}

/* A completion cannot be looked at and left, but a new request for events reports only later ones.
 * So what is found here is set aside for the next poll. */
ucs_status_t uct_ib_iface_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)poller;
    struct ibv_cq *cq;
    void *context;

    uct_poller_schedule(poller, 0);
    if (!ucs_list_is_empty(&iface->needy) || iface->has_peeked) {
        return UCS_ERR_BUSY;
    }
    while (iface->channel != NULL && uct_verbs.get_cq_event(iface->channel, &cq, &context) == 0) {
        uct_verbs.ack_cq_events(cq, 1);
    }
    if (iface->channel == NULL || ibv_req_notify_cq(iface->cq, 0) != 0) {
        *deadline = ucs_min(*deadline, ucs_time_now() + UCT_IB_QUICK_TICK);
    }
    *deadline = ucs_min(*deadline, iface->wake_time);
    if (iface->num_lanes > 0) {
        *deadline = ucs_min(*deadline, iface->probe_time);
    }
    iface->has_peeked = ibv_poll_cq(iface->cq, 1, iface->completions) > 0;
    if (iface->has_peeked || __atomic_load_n(&iface->is_announced, __ATOMIC_RELAXED)) {
        uct_ib_iface_note_backlog(iface);
        return UCS_ERR_BUSY;
    }
    return UCS_OK;
}

/* Gives sends and farewells a bounded time to leave, with no upcall. */
static void uct_ib_iface_linger(uct_ib_iface_t *iface)
{
    ucs_time_t deadline = ucs_time_now() + UCT_IB_LINGER;

    iface->is_closing = true;
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        lane->is_deaf = lane->is_closed = true;
        ucs_list_for_each(uct_ib_op_t, op, &lane->ops, link) {
            op->comp   = NULL;
            op->result = NULL;
        }
    }
    for (ucs_time_t now; iface->num_lanes > 0 && (now = ucs_time_now()) < deadline;) {
        ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
            if (lane->is_closing || (lane->failure == UCS_OK && !ucs_list_is_empty(&lane->ops))) {
                continue;
            }
            ucs_status_t status = iface->super.transport->flush(&lane->super, NULL);
            if (status != UCS_INPROGRESS && status != UCS_ERR_NO_RESOURCE) {
                uct_ib_lane_close(&lane->super);
            }
        }
        uct_ib_iface_note_backlog(iface); /* so that the tick polls */
        if (uct_ib_iface_tick(&iface->super.poller, now) == 0) {
            usleep(100);
        }
    }
}

void uct_ib_iface_close(uct_iface_t *base)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)base;

    uct_ib_iface_linger(iface);
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        uct_ib_lane_close(&lane->super);
    }
    iface->ops.shut(iface);
    if (iface->cq != NULL) {
        uct_verbs.destroy_cq(iface->cq);
    }
    if (iface->channel != NULL) {
        uct_worker_unwatch_fd(iface->super.worker, iface->channel->fd);
        uct_verbs.destroy_comp_channel(iface->channel);
    }
    for (uct_ib_chunk_t *chunk; (chunk = iface->chunks) != NULL; free(chunk)) {
        iface->chunks = chunk->next;
        uct_ib_pages_free(&chunk->pages);
    }
    uct_ib_receives_free(&iface->receives);
    ucs_mpool_cleanup(&iface->op_pool);
    ucs_mpool_cleanup(&iface->loans);
    free((void *)iface->by_number);
    free(iface);
}
