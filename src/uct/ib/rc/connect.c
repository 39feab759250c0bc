/* Opening and ending lanes. Each end says HELLO with its queue pair, and READY once that can
 * receive. An empty write then proves the path, so a wrong one can still be given up for another.
 */
#include "rc.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

/* Old kernels never report a queue pair's last receive. */
#define UCT_RC_LAST_RECEIVE_WAIT (100 * UCS_MSEC)
#define UCT_RC_PAUSE             (200 * UCS_USEC)

/* Message ids, and the count of steps that `said` and `heard` have before each. */
enum {
    UCT_RC_HELLO,
    UCT_RC_READY,
    UCT_RC_STEPS
};

static uct_peer_t uct_rc_setup_peer(const uct_peer_t *peer)
{
    uct_peer_t setup = *peer;

    setup.address = (const uct_rc_address_t *)peer->address + 1;
    setup.address_length -= sizeof(uct_rc_address_t);
    return setup;
}

unsigned uct_rc_reachable(const uct_iface_t *base, const uct_peer_t *peer, const char **why)
{
    const uct_rc_iface_t *iface     = (const uct_rc_iface_t *)base;
    const uct_rc_address_t *address = peer->address;

    if (peer->address_length < sizeof(*address) || address->version != UCT_RC_VERSION) {
        *why = "its address is of another Laneway release";
        return 0;
    }
    if (address->network != uct_rc_iface_domain(iface)->network) {
        *why = "its link layer or kind of GID differs: see UCX_IB_GID_INDEX";
        return 0;
    }
    uct_peer_t setup = uct_rc_setup_peer(peer);
    return iface->setup->transport->reachable(iface->setup, &setup, why) > 0;
}

unsigned uct_rc_distance(const uct_iface_t *base, const uct_peer_t *peer)
{
    const uct_iface_t *iface = ((const uct_rc_iface_t *)base)->setup;
    uct_peer_t setup         = uct_rc_setup_peer(peer);

    return iface->transport->distance(iface, &setup);
}

static void uct_rc_lane_fail_setup(uct_rc_lane_t *lane, const char *what, int error)
{
    ucs_warn_once("%s: %s failed: %s%s", lane->super.super.resource->device, what, strerror(error),
                  error == ENOMEM ? "; see ulimit -l" : "");
    uct_ib_lane_fail(&lane->super, UCS_ERR_UNREACHABLE, "%s failed: %s", what, strerror(error));
}

static int uct_rc_lane_add_receives(uct_rc_lane_t *lane)
{
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);

    lane->receives = &lane->own_receives;
    if (iface->super.room - UCT_RC_LANE_RECEIVES < iface->reserve) {
        return ENOSPC;
    }
    if (!uct_ib_receives_alloc(lane->receives, uct_ib_iface_domain(&iface->super),
                               UCT_RC_LANE_RECEIVES)) {
        return errno;
    }
    iface->super.room -= (int)lane->receives->depth;
    lane->receives->qp = lane->qp;
    uct_ib_receives_post(lane->receives);
    return 0;
}

/* Takes over `setup`. */
static uct_rc_lane_t *uct_rc_lane_create(uct_rc_iface_t *iface, uct_lane_t *setup)
{
    uct_rc_lane_t *lane = (uct_rc_lane_t *)uct_ib_lane_create(&iface->super, &setup->key);

    iface->is_setup_armed = false;
    setup->owner          = lane;
    if (lane == NULL) {
        setup->iface->transport->lane_close(setup);
        return NULL;
    }
    lane->setup    = setup;
    lane->receives = &iface->super.receives;
    int error      = uct_rc_qp_create(lane);
    if (error == 0 && lane->receives->srq == NULL) {
        error = uct_rc_lane_add_receives(lane);
    }
    if (error != 0) {
        uct_rc_lane_fail_setup(lane, "making a queue pair", error);
    }
    uct_lane_t *limits  = &lane->super.super;
    limits->max_message = UCT_IB_BUFFER_SIZE;
    limits->max_inject =
        (uint32_t)(ucs_max(lane->super.max_inline, sizeof(uint64_t)) - sizeof(uint64_t));
    limits->max_rma =
        ucs_min(uct_ib_iface_domain(&iface->super)->port_attr.max_msg_sz, UCS_BIT(30));
    return lane;
}

ucs_status_t uct_rc_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                              uint8_t path, uct_lane_t **lane_p)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;
    uct_peer_t setup_peer = uct_rc_setup_peer(peer);
    uct_lane_t *setup;
    ucs_status_t status =
        iface->setup->transport->lane_open(iface->setup, &setup_peer, channel, path, &setup);

    if (status != UCS_OK) {
        return status;
    }
    *lane_p = (uct_lane_t *)uct_rc_lane_create(iface, setup);
    return *lane_p != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void uct_rc_lane_attend(uct_ib_lane_t *base)
{
    uct_rc_lane_t *lane = (uct_rc_lane_t *)base;

    if (base->is_closing || base->failure != UCS_OK) {
        return;
    }
    lane->setup->impatient = base->super.impatient;
    lane->setup->watched   = base->super.watched;
    while (lane->said < UCT_RC_STEPS && lane->said <= lane->heard) {
        uct_rc_hello_t hello  = uct_rc_qp_describe(lane);
        uct_message_t message = {lane->said, UCT_SEND_NOW, sizeof(hello), &hello, NULL, 0, NULL};
        uct_rc_lane_iface(lane)->is_setup_armed = false;
        if (lane->setup->iface->transport->send(lane->setup, &message, NULL) != UCS_OK) {
            return;
        }
        lane->said++;
    }
    if (lane->heard == UCT_RC_STEPS && !base->is_connected) {
        uct_rc_lane_probe(base);
    }
    if (base->num_queued > 0) {
        uct_rc_lane_post(base);
    }
}

/* Any request that is under way does as well. */
void uct_rc_lane_probe(uct_ib_lane_t *base)
{
    if (((uct_rc_lane_t *)base)->heard == UCT_RC_STEPS && ucs_list_is_empty(&base->ops)) {
        uct_rc_lane_post_probe(base);
    }
}

static void uct_rc_on_step(uct_lane_t *setup, const void *data, size_t length)
{
    uct_rc_lane_t *lane        = setup->owner;
    const uct_rc_hello_t *peer = data;

    if (length != sizeof(*peer) || lane->heard == UCT_RC_STEPS) {
        uct_ib_lane_fail(&lane->super, UCS_ERR_CONNECTION_RESET, "its handshake is malformed");
    }
    if (lane->super.failure != UCS_OK) {
        return;
    }
    if (lane->heard++ == UCT_RC_HELLO) {
        int error = uct_rc_qp_connect(lane, peer);
        if (error != 0) {
            uct_rc_lane_fail_setup(lane, "connecting a queue pair (see UCX_IB_GID_INDEX)", error);
            return;
        }
        lane->super.immediate            = (uint32_t)peer->lane_number << UCT_IB_NUMBER_SHIFT;
        lane->super.super.peer_domain_id = peer->domain_id;
        lane->super.super.caps =
            UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT |
            (peer->has_atomics && uct_rc_qp_describe(lane).has_atomics ? UCT_LANE_CAP_ATOMIC : 0);
    }
    uct_rc_lane_attend(&lane->super);
}

static void uct_rc_on_accepted(uct_lane_t *setup)
{
    uct_rc_iface_t *iface = ucs_container_of(setup->iface->worker, uct_rc_iface_t, setup_worker);
    uct_rc_lane_t *lane   = uct_rc_lane_create(iface, setup);

    if (lane != NULL) {
        iface->super.super.worker->upcalls->accepted(&lane->super.super);
    }
}

static void uct_rc_on_writable(uct_lane_t *setup)
{
    uct_rc_lane_attend(setup->owner);
}

static void uct_rc_on_failed(uct_lane_t *setup, ucs_status_t status)
{
    uct_rc_lane_t *lane = setup->owner;

    uct_ib_lane_fail(&lane->super, status, "%s", setup->trouble);
}

static void *uct_rc_on_place(uct_lane_t *setup, uint8_t id, const void *header,
                             size_t header_length, size_t length)
{
    return NULL;
}

static void uct_rc_on_closed(uct_lane_t *setup)
{
}

void uct_rc_lane_stop(uct_ib_lane_t *base)
{
    uct_rc_lane_t *lane     = (uct_rc_lane_t *)base;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};

    if (lane->qp != NULL) {
        uct_verbs.modify_qp(lane->qp, &attr, IBV_QP_STATE);
    }
    lane->stop_time                         = ucs_time_now();
    uct_rc_lane_iface(lane)->is_setup_armed = false;
    lane->setup->iface->transport->lane_close(lane->setup);
}

/* Destroying a queue pair discards its completions, and shared buffers would be lost with them. */
bool uct_rc_lane_release(uct_ib_lane_t *base, bool is_forced)
{
    uct_rc_lane_t *lane   = (uct_rc_lane_t *)base;
    uct_ib_iface_t *iface = uct_ib_lane_iface(base);

    if (lane->qp == NULL) {
        return true;
    }
    if (!is_forced && !iface->is_closing && lane->receives->srq != NULL && lane->heard > 0) {
        ucs_time_t now = ucs_time_now();
        uct_ib_domain_take_events(uct_ib_iface_domain(iface));
        if (!__atomic_load_n(&lane->has_last_receive, __ATOMIC_ACQUIRE) &&
            now < lane->stop_time + UCT_RC_LAST_RECEIVE_WAIT) {
            uct_ib_lane_sleep(base, now + UCT_RC_PAUSE);
            return false;
        }
    }
    if (!is_forced) {
        uct_ib_iface_drain(iface);
    }
    uct_verbs.destroy_qp(lane->qp);
    iface->room += (int)(lane->unsignalled + lane->own_receives.depth);
    uct_ib_receives_free(&lane->own_receives);
    return true;
}

ucs_status_t uct_rc_setup_arm(uct_rc_iface_t *iface)
{
    ucs_status_t status = uct_worker_arm(&iface->setup_worker);

    iface->is_setup_armed = status == UCS_OK;
    return status;
}

static UCS_NOINLINE unsigned uct_rc_setup_work(uct_rc_iface_t *iface)
{
    iface->is_setup_armed = false;
    unsigned count        = uct_worker_progress(&iface->setup_worker);
    if (count == 0 && iface->super.num_connecting == 0) {
        uct_rc_setup_arm(iface);
    }
    return count;
}

/* The set-up worker is idle for most of its life, and is then treated as asleep. */
unsigned uct_rc_setup_progress(uct_ib_iface_t *base)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;
    struct epoll_event event;

    return iface->is_setup_armed && epoll_wait(iface->setup_worker.event_fd, &event, 1, 0) == 0
               ? 0
               : uct_rc_setup_work(iface);
}

ucs_status_t uct_rc_setup_open(uct_rc_iface_t *iface)
{
    static const uct_upcalls_t upcalls = {.accepted = uct_rc_on_accepted,
                                          .place    = uct_rc_on_place,
                                          .writable = uct_rc_on_writable,
                                          .failed   = uct_rc_on_failed,
                                          .closed   = uct_rc_on_closed};
    uct_rc_domain_t *domain            = uct_rc_iface_domain(iface);
    uct_iface_t *own                   = &iface->super.super;
    uct_worker_t *worker               = &iface->setup_worker;
    ucs_status_t status                = uct_worker_init(worker, &upcalls, true);

    if (status != UCS_OK) {
        return status;
    }
    worker->id     = own->worker->id;
    worker->secret = own->worker->secret;
    for (unsigned id = 0; id < UCT_MESSAGE_IDS; id++) {
        worker->handlers[id] = uct_rc_on_step;
    }
    status = uct_iface_open(domain->setup_domains.domains[0], worker, own->index, &iface->setup);
    if (status != UCS_OK) {
        uct_worker_cleanup(worker);
        return status;
    }
    uct_rc_address_t address = {UCT_RC_VERSION, domain->network};
    memcpy(own->address, &address, sizeof(address));
    memcpy(own->address + sizeof(address), iface->setup->address, iface->setup->address_length);
    own->address_length = sizeof(address) + iface->setup->address_length;
    return uct_worker_watch_fd(own->worker, worker->event_fd);
}

void uct_rc_iface_shut(uct_ib_iface_t *base)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;

    ucs_list_for_each(uct_ib_lane_t, lane, &base->lanes, link) {
        uct_rc_lane_release(lane, true);
        uct_ib_lane_free(lane);
    }
    if (base->receives.srq != NULL) {
        uct_verbs.destroy_srq(base->receives.srq);
    }
    if (iface->setup != NULL) {
        uct_worker_unwatch_fd(base->super.worker, iface->setup_worker.event_fd);
        uct_iface_close(iface->setup);
        uct_worker_cleanup(&iface->setup_worker);
    }
}
