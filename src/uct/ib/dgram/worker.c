/* The worker's side: it hands operations to the wire, and turns what happened there into upcalls.
 */
#include "dgram.h"

#include <stdlib.h>
#include <string.h>

#define UCT_DGRAM_LONG_WAIT  (15 * 60 * UCS_SEC) /* for a peer whose failure nobody handles */
#define UCT_DGRAM_RAIL_PAUSE (100 * UCS_MSEC)

UCS_NOINLINE void uct_dgram_lock(uct_dgram_iface_t *iface)
{
    for (unsigned spins = 0; !uct_dgram_try_lock(iface);) {
        ucs_spin_wait(&spins);
    }
}

void uct_dgram_leave(uct_dgram_iface_t *iface)
{
    if (!ucs_list_is_empty(&iface->ready) && !iface->super.is_abandoned) {
        uct_dgram_iface_transmit(iface);
    }
    ucs_time_t timer_time = iface->timer_time;
    iface->super.room     = iface->queue_room > 0;
    iface->has_news |= !ucs_list_is_empty(&iface->ready);
    uct_dgram_unlock(iface);
    uct_poller_schedule(&iface->super.super.poller, timer_time);
}

/* Old releases of rdma-core give many errors one status, so the vendor's code decides. */
static void uct_srd_lane_report_error(uct_ib_lane_t *lane, unsigned error)
{
    bool is_silent = error == UCT_SRD_ERROR_SILENT || error == UCT_SRD_ERROR_NO_ANSWER;
    bool is_gone   = error == UCT_SRD_ERROR_NO_QP || error == UCT_SRD_ERROR_ABORT;

    lane->super.is_refused = is_gone && !lane->is_connected;
    uct_ib_lane_fail(lane,
                     !lane->is_connected ? UCS_ERR_UNREACHABLE
                     : is_silent         ? UCS_ERR_ENDPOINT_TIMEOUT
                                         : UCS_ERR_CONNECTION_RESET,
                     "%s (EFA error %u)",
                     is_silent
                         ? "no answer; the security group must allow all traffic to and from itself"
                     : is_gone ? "the peer has exited"
                     : error == UCT_SRD_ERROR_BAD_KEY || error == UCT_SRD_ERROR_NO_AH
                         ? "the peer has withdrawn its memory"
                         : "a work request failed",
                     error);
}

static void uct_dgram_lane_report_failure(uct_ib_lane_t *lane, uct_dgram_cause_t cause,
                                          unsigned code)
{
    ucs_status_t status = lane->is_connected ? UCS_ERR_CONNECTION_RESET : UCS_ERR_UNREACHABLE;

    switch (cause) {
    case UCT_DGRAM_CAUSE_NONE:
        break;
    case UCT_DGRAM_CAUSE_PEER_CLOSED:
        lane->super.is_refused = !lane->is_connected;
        uct_ib_lane_fail(lane, status, NULL);
        break;
    case UCT_DGRAM_CAUSE_NO_MEMORY:
        uct_ib_lane_fail(lane, status, "out of memory");
        break;
    case UCT_DGRAM_CAUSE_POST:
        uct_ib_lane_fail(lane, status, "the device refuses work: %s", strerror((int)code));
        break;
    case UCT_DGRAM_CAUSE_EFA:
        uct_srd_lane_report_error(lane, code);
        break;
    case UCT_DGRAM_CAUSE_RAIL:
        uct_ib_lane_fail_rc(lane, (enum ibv_wc_status)code);
        break;
    }
}

/* With the lock. It makes no upcall, and is true if `accepted` is owed. */
static bool uct_dgram_lane_catch_up(uct_dgram_lane_t *lane)
{
    uct_ib_lane_t *base = &lane->super;
    bool is_new         = !lane->is_reported;

    ucs_list_del_init(&lane->news_link);
    lane->is_reported = true;
    if (is_new) {
        uct_ib_lane_adopt(base);
    }
    if (lane->peer_number != 0 && !base->is_connected) {
        base->immediate  = lane->peer_number << UCT_IB_NUMBER_SHIFT;
        base->super.caps = lane->caps;
        uct_ib_lane_connected(base);
    }
    uct_ib_lane_set_credits(base, !lane->is_held);
    uct_dgram_lane_report_failure(base, (uct_dgram_cause_t)lane->cause, lane->code);
    if (lane->holds_peer) {
        lane->holds_peer = false;
        uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
    }
    if (base->is_closing) {
        uct_ib_lane_need_attention(base);
    }
    return is_new && !base->is_deaf;
}

static UCS_NOINLINE void uct_dgram_op_report(uct_dgram_iface_t *iface, uct_ib_op_t *op)
{
    if (op->outcome == UCS_ERR_UNSUPPORTED) {
        iface->rail_time = iface->super.super.worker->now + UCT_DGRAM_RAIL_PAUSE;
    }
    op->outcome == UCS_ERR_CANCELED ? uct_ib_op_fail(op)
                                    : uct_ib_op_complete(op, (ucs_status_t)op->outcome);
}

/* A lane is accepted before its messages, and has failed before its operations do. */
UCS_NOINLINE unsigned uct_dgram_report(uct_dgram_iface_t *iface, int count)
{
    const uct_worker_t *worker = iface->super.super.worker;
    size_t lead                = iface->super.headroom + (iface->is_lossy ? UCT_DGRAM_GRH : 0);
    unsigned events            = count > 0 ? (unsigned)count : 0;
    ucs_list_t finished;

    uct_dgram_slots_free(iface, &iface->delivered);
    uct_dgram_handle(iface, iface->super.completions, count, false);
    for (; !ucs_list_is_empty(&iface->news); events++) {
        uct_dgram_lane_t *lane = ucs_list_first(&iface->news, uct_dgram_lane_t, news_link);
        if (uct_dgram_lane_catch_up(lane)) {
            uct_dgram_unlock(iface);
            worker->upcalls->accepted(&lane->super.super);
            uct_dgram_lock(iface);
        }
    }
    ucs_list_init(&finished);
    ucs_list_splice_tail(&finished, &iface->finished);
    ucs_list_splice_tail(&iface->delivered, &iface->arrived);
    iface->num_copied = 0;
    iface->has_news   = false;
    uct_dgram_leave(iface);
    ucs_list_for_each(uct_ib_op_t, op, &finished, queue_link) {
        if (op->outcome != UCS_OK || !uct_ib_op_try_retire(&iface->super, op)) {
            uct_dgram_op_report(iface, op);
        }
        events += count <= 0;
    }
    ucs_list_for_each(uct_ib_slot_t, slot, &iface->delivered, link) {
        if (!((uct_ib_lane_t *)slot->lane)->is_deaf) {
            worker->handlers[slot->id](slot->lane, (const char *)slot->sge.addr + lead,
                                       slot->length - lead);
        }
        events += count <= 0;
    }
    return events;
}

static unsigned uct_dgram_poll(uct_ib_iface_t *base)
{
    uct_dgram_lock((uct_dgram_iface_t *)base);
    return uct_dgram_report((uct_dgram_iface_t *)base,
                            ibv_poll_cq(base->cq, UCT_IB_BATCH, base->completions));
}

static bool uct_dgram_has_upcalls(const uct_dgram_iface_t *iface)
{
    return !ucs_list_is_empty(&iface->news) || !ucs_list_is_empty(&iface->finished) ||
           !ucs_list_is_empty(&iface->arrived);
}

static bool uct_dgram_peek(uct_ib_iface_t *base)
{
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)base;

    uct_dgram_lock(iface);
    uct_dgram_slots_free(iface, &iface->delivered);
    int count = ibv_poll_cq(base->cq, UCT_IB_BATCH, base->completions);
    uct_dgram_handle(iface, base->completions, count, false);
    bool has_work = count > 0 || uct_dgram_has_upcalls(iface);
    uct_dgram_leave(iface);
    return has_work;
}

ucs_status_t uct_dgram_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)poller;
    ucs_status_t status      = uct_ib_iface_arm(poller, deadline);

    uct_dgram_lock(iface);
    *deadline = ucs_min(*deadline, iface->timer_time);
    uct_dgram_unlock(iface);
    return status;
}

static unsigned uct_dgram_tick(uct_ib_iface_t *base, ucs_time_t now, ucs_time_t *next)
{
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)base;

    if (!base->is_abandoned) {
        uct_dgram_lock(iface);
        uct_dgram_slots_free(iface, &iface->delivered);
        uct_dgram_run_timers(iface, now);
        if (base->num_lanes == 0) {
            ucs_hash_trim(&iface->by_key);
        }
        base->has_backlog |= uct_dgram_has_upcalls(iface);
        uct_dgram_leave(iface);
    }
    return 0;
}

static void uct_dgram_lane_post(uct_ib_lane_t *base)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    uct_dgram_lock(iface);
    while (base->num_queued > 0) {
        uct_dgram_lane_submit(lane, uct_ib_lane_dequeue(base));
    }
    uct_dgram_lane_transmit(lane);
    uct_dgram_leave(iface);
}

UCS_NOINLINE bool uct_dgram_inject(uct_lane_t *base, uint8_t id, uint64_t header,
                                   const void *payload, size_t length)
{
    uct_ib_lane_t *lane   = (uct_ib_lane_t *)base;
    uct_message_t message = {id, 0, sizeof(header), &header, payload, length, NULL};

    return uct_ib_lane_has_room(lane) && lane->credits > 0 && lane->num_queued == 0 &&
           uct_ib_send(base, &message, NULL) == UCS_OK;
}

static void uct_dgram_lane_attend(uct_ib_lane_t *base)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    if (base->num_queued > 0) {
        uct_dgram_lane_post(base);
    } else if (base->failure != UCS_OK && !iface->super.is_abandoned) {
        uct_dgram_lock(iface);
        if (lane->state <= UCT_DGRAM_JOINED) {
            lane->is_peer_gone =
                !iface->is_lossy; /* a CLOSE would only wait for the device's verdict */
            uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_NONE, 0);
        }
        uct_dgram_leave(iface);
    }
}

/* An EFA's completion shows that the peer's device is there. On UD, and for an OPEN, only the
 * peer's process can answer, so a silence that lasts is the only sign of its death. */
static ucs_time_t uct_dgram_lane_check(uct_ib_lane_t *base, ucs_time_t now, bool should_probe)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    ucs_time_t limit =
        base->super.watched ? iface->super.port->config.ud_timeout : UCT_DGRAM_LONG_WAIT;

    uct_dgram_lock(iface);
    if (lane->state == UCT_DGRAM_JOINED && should_probe && !lane->is_asking) {
        if (iface->is_lossy) {
            uct_dgram_lane_ask(lane);
        } else if (lane->num_posted == 0) {
            uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
        }
    }
    bool is_waiting    = iface->is_lossy ? lane->is_asking || !ucs_list_is_empty(&lane->outgoing) ||
                                            uct_dgram_rail_is_asking(lane)
                                         : lane->num_posted > 0;
    lane->asked_time   = !is_waiting ? 0 : lane->asked_time != 0 ? lane->asked_time : now;
    ucs_time_t silence = is_waiting ? now - lane->asked_time : 0;
    ucs_time_t waited =
        lane->tries <= 1  ? 0
        : iface->is_lossy ? silence
        : lane->state == UCT_DGRAM_OPENING
            ? (ucs_max(lane->tries, UCT_DGRAM_MAX_DOUBLINGS - 1) - (UCT_DGRAM_MAX_DOUBLINGS - 1)) *
                  UCS_SEC
            : 0;
    uct_dgram_leave(iface);
    if (waited > 0 && waited >= limit) {
        uct_ib_lane_time_out(base, waited);
    }
    return silence;
}

static const uct_ib_locator_t *uct_dgram_lane_peer(const uct_ib_lane_t *lane)
{
    return &((const uct_dgram_lane_t *)lane)->host->port;
}

static void uct_dgram_lane_stop(uct_ib_lane_t *base)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    uct_ib_lane_call_in_loans(base);
    if (!iface->super.is_abandoned) {
        uct_dgram_lock(iface);
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_NONE, 0);
        lane->state = UCT_DGRAM_CLOSED;
        uct_dgram_leave(iface);
    }
}

/* UD always says CLOSE, since its completion shows that the address handle is no longer needed. */
static bool uct_dgram_lane_release(uct_ib_lane_t *base)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    uct_dgram_lock(iface);
    if (!lane->has_said_close && !iface->super.is_abandoned) {
        lane->has_said_close = true;
        lane->tries          = 0;
        lane->deadline       = 0;
        uct_dgram_rail_destroy(lane);
        if (iface->is_lossy && !lane->is_peer_gone) {
            uct_dgram_lane_ask(lane);
        } else if (iface->is_lossy || !lane->is_peer_gone) {
            uct_dgram_lane_say(lane, UCT_DGRAM_CLOSE);
        }
    }
    bool is_over =
        iface->super.is_abandoned || (lane->due == 0 && lane->num_posted == 0 && !lane->is_asking);
    if (is_over && !ucs_list_is_empty(&iface->arrived)) {
        is_over = false; /* some of those may be its own */
        uct_dgram_lane_tell(lane);
    }
    if (is_over) {
        uct_dgram_lane_forget(lane);
    }
    uct_dgram_leave(iface);
    return is_over;
}

static void uct_dgram_iface_abandon(uct_ib_iface_t *base)
{
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)base;

    uct_dgram_stand_in_stop(iface);
    if (base->receives.qp != NULL) {
        uct_verbs.destroy_qp(base->receives.qp);
    }
    iface->until_post = UINT32_MAX; /* nothing is posted again */
    iface->timer_time = UCS_TIME_NEVER;
    uct_dgram_slots_free(iface, &iface->arrived);
    uct_dgram_slots_free(iface, &iface->delivered);
    for (uint32_t i = 0; base->by_number != NULL && i <= base->number_mask; i++) {
        uct_dgram_lane_t *lane = (uct_dgram_lane_t *)base->by_number[i];
        if (lane != NULL && lane->is_reported) {
            uct_dgram_rail_destroy(lane);
        } else if (lane != NULL) {
            uct_dgram_lane_forget(lane);
            free(lane);
        }
    }
    for (uct_dgram_note_t *note = iface->notes; note < iface->notes + UCT_DGRAM_NOTES; note++) {
        if (note->queue_places > 0 && note->lane == NULL) {
            uct_dgram_host_put(uct_dgram_iface_domain(iface), note->host);
        }
    }
}

static void uct_dgram_iface_shut(uct_ib_iface_t *base)
{
    uct_ib_pages_free(&((uct_dgram_iface_t *)base)->note_pages);
    ucs_hash_cleanup(&((uct_dgram_iface_t *)base)->by_key);
}

ucs_status_t uct_dgram_iface_start(uct_dgram_iface_t *iface, uct_domain_t *domain,
                                   uct_worker_t *worker, uint8_t index, unsigned sends,
                                   unsigned receives)
{
    static const uct_ib_lane_ops_t ops = {.window         = UCT_DGRAM_WINDOW,
                                          .hears_no_death = true,
                                          .post           = uct_dgram_lane_post,
                                          .attend         = uct_dgram_lane_attend,
                                          .check          = uct_dgram_lane_check,
                                          .peer           = uct_dgram_lane_peer,
                                          .stop           = uct_dgram_lane_stop,
                                          .release        = uct_dgram_lane_release,
                                          .abandon        = uct_dgram_iface_abandon,
                                          .shut           = uct_dgram_iface_shut,
                                          .poll           = uct_dgram_poll,
                                          .peek           = uct_dgram_peek,
                                          .tick           = uct_dgram_tick};
    ucs_list_t *lists[] = {&iface->news,  &iface->finished, &iface->arrived, &iface->delivered,
                           &iface->ready, &iface->timed,    &iface->rails,   &iface->link};

    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_init(lists[i]);
    }
    ucs_hash_init(&iface->by_key);
    iface->super.room     = 1;
    iface->super.headroom = iface->is_lossy ? UCT_DGRAM_UD_HEADER : UCT_DGRAM_SRD_HEADER;
    iface->queue_room     = (int)sends;
    iface->rail_room      = iface->is_lossy ? UCT_DGRAM_RAIL_PLACES : 0;
    iface->max_receives   = receives;
    iface->until_post     = 1;
    iface->timer_time     = UCS_TIME_NEVER;
    ucs_status_t status   = uct_ib_iface_start(&iface->super, domain, worker, index, &ops,
                                               (int)(sends + receives) + iface->rail_room);
    if (status != UCS_OK) {
        return status;
    }
    if (uct_ib_receives_add(&iface->super.receives, iface->super.port,
                            (unsigned)ucs_min(receives, UCT_IB_FIRST_RECEIVES)) == 0 ||
        !uct_ib_pages_alloc(iface->super.port, (size_t)UCT_DGRAM_NOTES * UCT_DGRAM_NOTE_SIZE, 0,
                            &iface->note_pages)) {
        return uct_ib_leave_out(iface->super.port, "locking receive buffers");
    }
    for (size_t i = 0; i < UCT_DGRAM_NOTES; i++) {
        iface->notes[i].control =
            (uct_dgram_control_t *)(iface->note_pages.base + i * UCT_DGRAM_NOTE_SIZE);
        iface->notes[i].next = iface->free_notes;
        iface->free_notes    = &iface->notes[i];
    }
    return UCS_OK;
}

int uct_dgram_qp_start(uct_dgram_iface_t *iface, int rnr_mask)
{
    uct_ib_port_t *port     = iface->super.port;
    struct ibv_qp *qp       = iface->super.receives.qp;
    struct ibv_qp_attr attr = {.qp_state   = IBV_QPS_INIT,
                               .port_num   = port->number,
                               .pkey_index = port->pkey_index,
                               .qkey       = uct_dgram_qkey(iface->super.super.worker->secret),
                               .rnr_retry  = (uint8_t)ucs_min(port->config.srd_rnr_retries, 7)};
    int error               = uct_verbs.modify_qp(qp, &attr,
                                                  IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);

    attr.qp_state = IBV_QPS_RTR;
    error         = error != 0 ? error : uct_verbs.modify_qp(qp, &attr, IBV_QP_STATE);
    attr.qp_state = IBV_QPS_RTS;
    return error != 0 ? error
                      : uct_verbs.modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | rnr_mask);
}

ucs_status_t uct_dgram_iface_finish(uct_dgram_iface_t *iface, ucs_status_t status,
                                    uct_iface_t **iface_p)
{
    uct_iface_t *own            = &iface->super.super;
    uct_ib_receives_t *receives = &iface->super.receives;
    uct_dgram_address_t address = uct_dgram_iface_domain(iface)->address;

    if (status != UCS_OK) {
        uct_ib_iface_close(own);
        return status;
    }
    address.qp_number   = receives->qp->qp_num;
    address.port        = iface->super.locator;
    own->address_length = sizeof(address);
    memcpy(own->address, &address, sizeof(address));
    iface->last_slot = ucs_container_of(receives->spent, uct_ib_slot_t, wr);
    receives->spent  = receives->spent->next;
    uct_ib_receives_post(receives);
    uct_dgram_stand_in_start(iface);
    *iface_p = own;
    return UCS_OK;
}

unsigned uct_dgram_reachable(const uct_iface_t *base, const uct_peer_t *peer, const char **why)
{
    const uct_ib_iface_t *iface        = (const uct_ib_iface_t *)base;
    const uct_dgram_address_t *address = peer->address;

    *why = peer->address_length != sizeof(*address) || address->version != UCT_DGRAM_VERSION ||
                   address->max_packet < UCT_MIN_MESSAGE + UCT_DGRAM_UD_HEADER
               ? "its address is of another Laneway release"
               : uct_ib_locator_mismatch(iface->port, &iface->locator, &address->port);
    return *why == NULL;
}

unsigned uct_dgram_distance(const uct_iface_t *iface, const uct_peer_t *peer)
{
    return uct_ib_locator_distance(&((const uct_ib_iface_t *)iface)->locator,
                                   &((const uct_dgram_address_t *)peer->address)->port);
}

ucs_status_t uct_dgram_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                                 uint8_t path, uct_lane_t **lane_p)
{
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)base;
    uct_lane_key_t key       = uct_lane_key(peer, channel, path);

    uct_dgram_lock(iface);
    uct_dgram_lane_t *lane = uct_dgram_lane_open_locked(iface, &key, peer->address, peer->secret);
    if (lane != NULL) {
        uct_dgram_lane_catch_up(lane);
    }
    uct_dgram_leave(iface);
    *lane_p = (uct_lane_t *)lane;
    return lane != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}
