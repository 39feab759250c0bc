/* An iface's queues and buffers, its timers, and its sleep. */
#include "iface.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UCT_IB_CHUNK_BUFFERS 32
#define UCT_IB_FIRST_NUMBERS 64
#define UCT_IB_CHECK_PERIOD  (40 * UCS_MSEC)
#define UCT_IB_CHECK_SLICE   1024 /* lanes, or more if a round would take too many periods */
#define UCT_IB_CHECK_ROUND   16
#define UCT_IB_TRIM_PERIOD   UCS_SEC
#define UCT_IB_LINGER        (2 * UCS_SEC)

typedef struct uct_ib_chunk {
    struct uct_ib_chunk *next;
    uct_ib_pages_t pages;
    uct_ib_buffer_t buffers[UCT_IB_CHUNK_BUFFERS];
} uct_ib_chunk_t;

static void uct_ib_iface_offer_chunk(uct_ib_iface_t *iface, uct_ib_chunk_t *chunk)
{
    for (size_t i = 0; i < UCT_IB_CHUNK_BUFFERS; i++) {
        chunk->buffers[i] = (uct_ib_buffer_t){
            iface->buffers, chunk->pages.base + i * iface->receives.size, chunk->pages.mr->lkey};
        iface->buffers = &chunk->buffers[i];
    }
}

bool uct_ib_iface_add_buffers(uct_ib_iface_t *iface)
{
    uct_ib_chunk_t *chunk = malloc(sizeof(*chunk));

    if (chunk == NULL ||
        !uct_ib_pages_alloc(iface->port, (size_t)UCT_IB_CHUNK_BUFFERS * iface->receives.size, 0,
                            &chunk->pages)) {
        free(chunk);
        return false;
    }
    uct_ib_iface_offer_chunk(iface, chunk);
    chunk->next      = iface->chunks;
    iface->chunks    = chunk;
    iface->trim_time = iface->super.worker->now + UCT_IB_TRIM_PERIOD;
    return true;
}

static void uct_ib_iface_free_chunk(uct_ib_iface_t *iface)
{
    uct_ib_chunk_t *chunk = iface->chunks;

    iface->chunks = chunk->next;
    uct_ib_pages_free(&chunk->pages);
    free(chunk);
}

/* Halves the send buffers while none is in use. */
static void uct_ib_iface_trim(uct_ib_iface_t *iface)
{
    size_t chunks = 0;
    size_t unused = 0;

    ucs_mpool_trim(&iface->op_pool);
    ucs_mpool_trim(&iface->loans);
    for (const uct_ib_chunk_t *chunk = iface->chunks; chunk != NULL; chunk = chunk->next) {
        chunks++;
    }
    for (const uct_ib_buffer_t *buffer = iface->buffers; buffer != NULL && chunks > 1;
         buffer                        = buffer->next) {
        unused++;
    }
    if (unused < chunks * UCT_IB_CHUNK_BUFFERS) {
        return;
    }
    for (chunks /= 2; chunks > 0; chunks--) {
        uct_ib_iface_free_chunk(iface);
    }
    iface->buffers = NULL;
    for (uct_ib_chunk_t *chunk = iface->chunks; chunk != NULL; chunk = chunk->next) {
        uct_ib_iface_offer_chunk(iface, chunk);
    }
}

static struct ibv_cq *uct_ib_iface_try_cq(uct_ib_iface_t *iface, int completions)
{
    for (;;) {
        struct ibv_cq *cq =
            uct_verbs.create_cq(iface->port->context, completions, NULL, iface->channel, 0);
        int error = errno;
        if (cq != NULL || error != ENOMEM || !ucs_rcache_evict_all()) {
            errno = error;
            return cq;
        }
    }
}

/* Some EFA drivers have no completion events, and say so only when the queue is made. */
static ucs_status_t uct_ib_iface_create_cq(uct_ib_iface_t *iface, int completions)
{
    if (iface->super.worker->wakeup &&
        (iface->channel = uct_verbs.create_comp_channel(iface->port->context)) != NULL) {
        if (fcntl(iface->channel->fd, F_SETFL, O_NONBLOCK) == 0 &&
            (iface->cq = uct_ib_iface_try_cq(iface, completions)) != NULL) {
            return uct_worker_watch_fd(iface->super.worker, iface->channel->fd);
        }
        uct_verbs.destroy_comp_channel(iface->channel);
        iface->channel = NULL;
    }
    iface->cq = uct_ib_iface_try_cq(iface, completions);
    return iface->cq != NULL ? UCS_OK : uct_ib_leave_out(iface->port, "making a completion queue");
}

ucs_status_t uct_ib_iface_start(uct_ib_iface_t *iface, uct_domain_t *domain, uct_worker_t *worker,
                                uint8_t index, const uct_ib_lane_ops_t *ops, int completions)
{
    uct_iface_init(&iface->super, domain, worker, index);
    iface->port    = ((uct_ib_domain_t *)domain)->port;
    iface->locator = uct_ib_port_locator(iface->port);
    /* Registering both buffers anew costs more than copying up to here. */
    iface->super.rndv_threshold =
        ucs_rcache_can_reuse(iface->port->rcache) ? 32 * UCS_KIB : UCS_MIB;
    iface->super.bandwidth = iface->port->bandwidth;
    iface->ops             = *ops;
    iface->wake_time       = UCS_TIME_NEVER;
    iface->number_mask     = UCT_IB_FIRST_NUMBERS - 1;
    ucs_list_init(&iface->needy);
    ucs_list_init(&iface->sleeping);
    ucs_list_init(&iface->lanes);
    ucs_list_init(&iface->shared_loans);
    ucs_mpool_init(&iface->op_pool, sizeof(uct_ib_op_t));
    ucs_mpool_init(&iface->loans, sizeof(uct_ib_mem_t));
    uct_poller_schedule(&iface->super.poller, 0);
    if ((iface->by_number = calloc(UCT_IB_FIRST_NUMBERS, sizeof(uct_ib_lane_t *))) == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (!uct_ib_iface_add_buffers(iface)) {
        return uct_ib_leave_out(iface->port, "locking send buffers");
    }
    return uct_ib_iface_create_cq(iface, completions);
}

void uct_ib_iface_fail(uct_ib_iface_t *iface, const char *what, int error)
{
    if (!__atomic_exchange_n(&iface->has_failed, true, __ATOMIC_RELAXED)) {
        ucs_warn("RDMA device %s is given up: %s failed: %s", iface->port->name, what,
                 strerror(error));
    }
}

unsigned uct_ib_iface_progress_all(uct_poller_t *poller)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)poller;
    ucs_list_t lanes;

    iface->has_backlog = false;
    unsigned count     = iface->is_abandoned ? 0 : iface->ops.poll(iface);
    ucs_list_init(&lanes);
    ucs_list_splice_tail(&lanes, &iface->needy);
    for (; !ucs_list_is_empty(&lanes); count++) {
        uct_ib_lane_t *lane = ucs_list_first(&lanes, uct_ib_lane_t, needy_link);
        ucs_list_del_init(&lane->needy_link);
        uct_ib_lane_attend(lane);
    }
    return count;
}

void uct_ib_iface_drain(uct_ib_iface_t *iface)
{
    for (int left = iface->cq->cqe, count = 1; left > 0 && count > 0 && !iface->is_abandoned;
         left -= count) {
        count = (int)iface->ops.poll(iface);
    }
}

/* A dead device may never complete what it has, so its queue pairs go first. */
static void uct_ib_iface_give_up(uct_ib_iface_t *iface)
{
    uct_ib_iface_drain(iface);
    iface->ops.abandon(iface);
    iface->is_abandoned              = true;
    iface->super.poller.ops.progress = uct_ib_iface_progress_all;
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        uct_ib_lane_fail(lane, lane->is_connected ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_UNREACHABLE,
                         "the device has failed");
        uct_ib_lane_need_attention(lane);
    }
}

/* The caller sets a lane's `watched` and `patience` at any time, so every lane gets its turn. */
static void uct_ib_iface_check(uct_ib_iface_t *iface, ucs_time_t now)
{
    uct_ib_port_t *port = iface->port;
    bool has_slept      = now > iface->check_time + UCT_IB_CHECK_ROUND * UCT_IB_CHECK_PERIOD;

    iface->check_time = now + UCT_IB_CHECK_PERIOD;
    uct_ib_port_take_events(port);
    ucs_rcache_tidy(port->rcache);
    if (now >= iface->trim_time) {
        iface->trim_time = now + UCT_IB_TRIM_PERIOD;
        uct_ib_iface_trim(iface);
    }
    unsigned changes = __atomic_load_n(&port->changes, __ATOMIC_ACQUIRE);
    if (!iface->is_abandoned && (__atomic_load_n(&port->is_dead, __ATOMIC_RELAXED) ||
                                 __atomic_load_n(&iface->has_failed, __ATOMIC_RELAXED))) {
        uct_ib_iface_give_up(iface);
    }
    uint64_t slice = changes != iface->changes || has_slept
                         ? iface->num_lanes
                         : ucs_max(UCT_IB_CHECK_SLICE, iface->num_lanes / UCT_IB_CHECK_ROUND);
    iface->changes = changes;
    for (slice = ucs_min(slice, iface->num_lanes); slice > 0; slice--) {
        uct_ib_lane_t *lane = ucs_list_first(&iface->lanes, uct_ib_lane_t, link);
        ucs_list_del(&lane->link);
        ucs_list_add_tail(&iface->lanes, &lane->link);
        uct_ib_lane_check(lane, now);
    }
}

/* An iface without lanes costs progress nothing: it is polled from here only. */
unsigned uct_ib_iface_tick(uct_poller_t *poller, ucs_time_t now)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)poller;

    if (now >= iface->wake_time) {
        iface->wake_time = UCS_TIME_NEVER;
        ucs_list_splice_tail(&iface->needy, &iface->sleeping);
        iface->has_backlog = true;
    }
    if (now >= iface->check_time) {
        uct_ib_iface_check(iface, now);
    }
    ucs_time_t next = iface->check_time;
    unsigned count  = iface->ops.tick(iface, now, &next);
    if (iface->num_lanes == 0 || iface->has_backlog) {
        count += uct_ib_iface_progress_all(poller);
    }
    if (iface->num_lanes == 0) {
        uct_poller_deactivate(poller);
        next = now + UCT_IB_QUICK_TICK;
    }
    uct_poller_schedule(poller, ucs_min(next, iface->wake_time));
    return count;
}

/* A new request for events reports only later completions, so a look at the queue follows it. */
ucs_status_t uct_ib_iface_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)poller;
    ucs_time_t keepalive  = iface->port->config.keepalive;
    struct ibv_cq *cq;
    void *context;

    uct_poller_schedule(poller, 0);
    if (!ucs_list_is_empty(&iface->needy)) {
        return UCS_ERR_BUSY;
    }
    while (iface->channel != NULL && uct_verbs.get_cq_event(iface->channel, &cq, &context) == 0) {
        uct_verbs.ack_cq_events(cq, 1);
    }
    *deadline = ucs_min(*deadline, iface->wake_time);
    if (iface->is_abandoned) {
        return UCS_OK;
    }
    if (iface->channel == NULL || ibv_req_notify_cq(iface->cq, 0) != 0) {
        *deadline = ucs_min(*deadline, ucs_time_now() + UCT_IB_QUICK_TICK);
    }
    if (iface->num_connecting > 0 || iface->check_time < iface->patient_until) {
        *deadline = ucs_min(*deadline, iface->check_time);
    } else if (iface->num_lanes > 0 && keepalive != UCS_OPTION_INF) {
        *deadline = ucs_min(*deadline, iface->check_time + ucs_min(keepalive, UCS_SEC));
    }
    if (iface->ops.peek(iface)) {
        iface->has_backlog = true;
        return UCS_ERR_BUSY;
    }
    return UCS_OK;
}

static bool uct_ib_iface_is_sending(const uct_ib_iface_t *iface, ucs_time_t waited)
{
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        if (!lane->is_closing &&
            (!lane->super.watched || waited < iface->port->config.ud_timeout)) {
            return true;
        }
    }
    return false;
}

/* Lets sends and farewells leave, with no upcall. A peer has room for all that was sent, so only a
 * silent one uses up the time: a short one for a farewell, and for sends all that its lane
 * would have waited. */
static void uct_ib_iface_linger(uct_ib_iface_t *iface)
{
    ucs_time_t start    = ucs_time_now();
    ucs_time_t deadline = start + UCT_IB_LINGER;

    __atomic_store_n(&iface->is_closing, true, __ATOMIC_RELAXED);
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        lane->is_deaf = lane->is_closed = lane->is_blocked = true;
        ucs_list_for_each(uct_ib_op_t, op, &lane->ops, link) {
            op->comp   = NULL;
            op->result = NULL;
        }
        uct_ib_lane_need_attention(lane);
    }
    if (iface->super.address_length > 0) {
        uct_ib_iface_drain(iface); /* for lanes that a thread has accepted */
    }
    for (ucs_time_t now; iface->num_lanes > 0 && (now = ucs_time_now()) < deadline;) {
        unsigned before    = iface->num_lanes;
        iface->has_backlog = true; /* so that the tick polls */
        if (uct_ib_iface_tick(&iface->super.poller, now) == 0) {
            usleep(100);
        }
        if (iface->num_lanes < before || uct_ib_iface_is_sending(iface, now - start)) {
            deadline = ucs_time_now() + UCT_IB_LINGER;
        }
    }
}

void uct_ib_iface_close(uct_iface_t *base)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)base;

    if (uct_ib_port_is_inherited(iface->port)) {
        return;
    }
    uct_ib_iface_linger(iface);
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        uct_ib_lane_close(&lane->super);
    }
    if (!iface->is_abandoned) {
        iface->ops.abandon(iface);
        iface->is_abandoned = true;
    }
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        iface->ops.release(lane);
        uct_ib_lane_free(lane);
    }
    iface->ops.shut(iface);
    if (iface->cq != NULL) {
        uct_verbs.destroy_cq(iface->cq);
    }
    if (iface->channel != NULL) {
        uct_worker_unwatch_fd(iface->super.worker, iface->channel->fd);
        uct_verbs.destroy_comp_channel(iface->channel);
    }
    while (iface->chunks != NULL) {
        uct_ib_iface_free_chunk(iface);
    }
    uct_ib_receives_free(&iface->receives);
    ucs_mpool_cleanup(&iface->op_pool);
    ucs_mpool_cleanup(&iface->loans);
    free((void *)iface->by_number);
    free(iface);
}
