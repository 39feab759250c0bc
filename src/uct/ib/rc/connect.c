/* Opening and ending lanes. Each end says HELLO with its queue pair, and READY once that can
 * receive. An empty write then proves the path, so a wrong one can still be given up for another.
 */
#include "rc.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* Old kernels never report a queue pair's last receive. */
#define UCT_RC_LAST_RECEIVE_WAIT (100 * UCS_MSEC)
#define UCT_RC_DEAD_ENDS         1024
#define UCT_RC_DEAD_END_TIME     (60 * UCS_SEC)
#define UCT_RC_PATIENT_RMA       (16 * UCS_MIB) /* so that a transfer is not taken for silence */
#define UCT_RC_PAUSE             (200 * UCS_USEC)

/* Message ids, and the count of steps that `said` and `heard` have before each. */
enum {
    UCT_RC_HELLO,
    UCT_RC_READY,
    UCT_RC_STEPS
};

/* What one end tells the other. */
typedef struct UCS_PACKED {
    uint64_t domain_id;
    uct_ib_locator_t port;
    uct_ib_rc_end_t end;
    uint32_t lane_number;
    uint8_t credits;
    uint8_t atomic_cap;
    uint8_t is_watched;
} uct_rc_hello_t;

static uct_peer_t uct_rc_setup_peer(const uct_peer_t *peer)
{
    uct_peer_t setup = *peer;

    setup.address = (const uct_rc_address_t *)peer->address + 1;
    setup.address_length -= sizeof(uct_rc_address_t);
    return setup;
}

/* Then further peers take UD. */
static bool uct_rc_iface_is_full(const uct_rc_iface_t *iface)
{
    const uct_rc_domain_t *domain = (const uct_rc_domain_t *)iface->super.super.domain;

    return domain->super.has_twin && !domain->is_needed && uct_ib_rc_is_full(iface->super.port);
}

unsigned uct_rc_reachable(const uct_iface_t *base, const uct_peer_t *peer, const char **why)
{
    const uct_rc_iface_t *iface     = (const uct_rc_iface_t *)base;
    const uct_rc_address_t *address = peer->address;

    *why = peer->address_length < sizeof(*address) || address->version != UCT_RC_VERSION
               ? "its address is of another Laneway release"
           : uct_rc_iface_is_full(iface)
               ? "the queue pairs of UCX_RC_MAX_PEERS are in use"
               : uct_ib_locator_mismatch(iface->super.port, &iface->super.locator, &address->port);
    if (*why != NULL) {
        return 0;
    }
    uct_peer_t setup = uct_rc_setup_peer(peer);
    return iface->setup->transport->reachable(iface->setup, &setup, why) == 0
               ? 0
               : (unsigned)ucs_min(iface->super.locator.paths, address->port.paths);
}

unsigned uct_rc_distance(const uct_iface_t *iface, const uct_peer_t *peer)
{
    return uct_ib_locator_distance(&((const uct_ib_iface_t *)iface)->locator,
                                   &((const uct_rc_address_t *)peer->address)->port);
}

/* The entry for the lane's peer, whose `port` is that peer's if it was a dead end; or NULL. */
static uct_rc_dead_end_t *uct_rc_dead_end(const uct_rc_lane_t *lane, uint64_t *port_p)
{
    uct_rc_dead_end_t *table = uct_rc_lane_iface(lane)->dead_ends;

    *port_p = uct_ib_locator_hash(&lane->peer);
    return table == NULL ? NULL : &table[(*port_p >> 32) % UCT_RC_DEAD_ENDS];
}

/* The host's other ranks are behind the same port, and each would cost the same wait. */
static void uct_rc_lane_note_dead_end(const uct_rc_lane_t *lane)
{
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);
    uint64_t port;

    if (iface->dead_ends == NULL) {
        iface->dead_ends = calloc(UCT_RC_DEAD_ENDS, sizeof(uct_rc_dead_end_t));
    }
    uct_rc_dead_end_t *entry = uct_rc_dead_end(lane, &port);
    if (entry != NULL) {
        *entry = (uct_rc_dead_end_t){port, ucs_time_now() + UCT_RC_DEAD_END_TIME};
    }
}

/* A lane with patience may be the one that finds a path to be back. */
static bool uct_rc_lane_is_hopeless(const uct_rc_lane_t *lane)
{
    uint64_t port;
    const uct_rc_dead_end_t *entry = uct_rc_dead_end(lane, &port);

    return lane->super.super.impatient && lane->super.super.patience == 0 && entry != NULL &&
           entry->port == port && ucs_time_now() < entry->until;
}

static void uct_rc_lane_fail_setup(uct_rc_lane_t *lane, const char *what, int error)
{
    ucs_warn_once("%s: %s failed: %s%s", uct_lane_resource(&lane->super.super)->device, what,
                  strerror(error), error == ENOMEM ? "; see ulimit -l" : "");
    uct_ib_lane_fail(&lane->super, UCS_ERR_UNREACHABLE, "%s failed: %s", what, strerror(error));
}

/* Takes over `setup`. */
static uct_rc_lane_t *uct_rc_lane_create(uct_rc_iface_t *iface, uct_lane_t *setup)
{
    uct_rc_lane_t *lane =
        (uct_rc_lane_t *)uct_ib_lane_alloc(&iface->super, &setup->key, sizeof(*lane));

    iface->is_setup_armed = false;
    setup->owner          = lane;
    if (lane == NULL) {
        setup->iface->transport->lane_close(setup);
        return NULL;
    }
    uct_ib_lane_adopt(&lane->super);
    ucs_list_init(&lane->unproven_link);
    lane->setup = setup;
    int error   = uct_rc_lane_equip(lane);
    if (error != 0) {
        uct_rc_lane_fail_setup(lane, "making a queue pair", error);
    }
    uct_lane_t *limits  = &lane->super.super;
    limits->max_message = UCT_IB_BUFFER_SIZE;
    limits->max_inject =
        (uint32_t)(ucs_max(iface->super.max_inline, sizeof(uint64_t)) - sizeof(uint64_t));
    limits->max_put_inject = UCT_MAX_INJECTED_PUT;
    limits->max_rma        = ucs_min(iface->super.port->port_attr.max_msg_sz, UCS_BIT(30));
    return lane;
}

/* False if the caller knows of the lane already, or never will. */
static bool uct_rc_lane_hand_over(uct_rc_lane_t *lane)
{
    if (ucs_list_is_empty(&lane->unproven_link) || uct_rc_lane_iface(lane)->super.is_closing) {
        return false;
    }
    ucs_list_del_init(&lane->unproven_link);
    lane->super.is_deaf = lane->super.is_closed = false;
    return true;
}

void uct_rc_lane_reveal(uct_rc_lane_t *lane)
{
    if (uct_rc_lane_hand_over(lane)) {
        lane->super.super.iface->worker->upcalls->accepted(&lane->super.super);
    }
}

ucs_status_t uct_rc_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                              uint8_t path, uct_lane_t **lane_p)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;
    uct_peer_t setup_peer = uct_rc_setup_peer(peer);
    uct_lane_key_t key    = uct_lane_key(peer, channel, path);
    uct_lane_t *setup;

    ucs_list_for_each(uct_rc_lane_t, lane, &iface->unproven, unproven_link) {
        if (uct_lane_key_equal(&lane->super.super.key, &key) && lane->super.failure == UCS_OK &&
            uct_rc_lane_hand_over(lane)) {
            *lane_p = &lane->super.super;
            return UCS_OK;
        }
    }
    ucs_status_t status =
        iface->setup->transport->lane_open(iface->setup, &setup_peer, channel, path, &setup);
    if (status != UCS_OK) {
        return status;
    }
    uct_rc_lane_t *lane = uct_rc_lane_create(iface, setup);
    if (lane == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    lane->peer = ((const uct_rc_address_t *)peer->address)->port;
    *lane_p    = &lane->super.super;
    return UCS_OK;
}

static bool uct_rc_lane_say(uct_rc_lane_t *lane)
{
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);
    uct_rc_hello_t hello  = {.domain_id   = iface->super.super.domain->id,
                             .port        = uct_ib_port_locator(iface->super.port),
                             .end         = lane->own_end,
                             .lane_number = lane->super.number,
                             .credits     = (uint8_t)lane->allowance,
                             .atomic_cap  = (uint8_t)iface->super.port->device_attr.atomic_cap,
                             .is_watched  = lane->super.super.watched};
    uct_message_t message = {lane->said, 0, sizeof(hello), &hello, NULL, 0, NULL};

    static_assert(sizeof(hello) <= UCT_MAX_HEADER, "it is sent as a header");
    iface->is_setup_armed = false;
    return lane->setup->iface->transport->send(lane->setup, &message, NULL) == UCS_OK;
}

static void uct_rc_lane_advance(uct_rc_lane_t *lane)
{
    uct_ib_lane_t *base = &lane->super;

    if (lane->said == 0 && uct_rc_lane_is_hopeless(lane)) {
        uct_ib_lane_fail(base, UCS_ERR_UNREACHABLE, "its port did not answer a moment ago");
    }
    if (base->is_closing || base->failure != UCS_OK) {
        return;
    }
    lane->setup->impatient = base->super.impatient;
    lane->setup->watched   = base->super.watched;
    while (lane->said < UCT_RC_STEPS && lane->said <= lane->heard && uct_rc_lane_say(lane)) {
        lane->said++;
    }
    if (lane->heard == UCT_RC_STEPS && !base->is_connected && ucs_list_is_empty(&base->ops)) {
        uct_rc_lane_post_probe(base);
    }
    if (base->num_queued > 0) {
        uct_rc_lane_post(base);
    }
}

void uct_rc_lane_attend(uct_ib_lane_t *base)
{
    uct_rc_lane_t *lane = (uct_rc_lane_t *)base;

    uct_rc_lane_advance(lane);
    if (base->failure != UCS_OK && !ucs_list_is_empty(&lane->unproven_link)) {
        uct_ib_iface_drain(uct_ib_lane_iface(base)); /* a message would reveal it */
        if (!ucs_list_is_empty(&lane->unproven_link)) {
            uct_ib_lane_close(&base->super);
        }
    }
    if (base->failure != UCS_OK && !base->is_closing && lane->qp != NULL) {
        uct_ib_rc_stop(lane->qp); /* or its operations would wait out every retry */
    }
}

/* The peer's adapter answers, whatever its process does. Any request under way is a probe. */
ucs_time_t uct_rc_lane_check(uct_ib_lane_t *base, ucs_time_t now, bool should_probe)
{
    uct_rc_lane_t *lane = (uct_rc_lane_t *)base;

    lane->setup->watched  = base->super.watched;
    lane->setup->patience = lane->heard < UCT_RC_STEPS ? base->super.patience : 0;
    if (base->super.patience != 0) {
        base->super.max_rma = ucs_min(base->super.max_rma, UCT_RC_PATIENT_RMA);
    }
    if (lane->heard == UCT_RC_STEPS && ucs_list_is_empty(&base->ops) &&
        (should_probe || lane->unsignalled > 0 || !base->is_connected)) {
        uct_rc_lane_post_probe(base);
    }
    lane->asked_time = ucs_list_is_empty(&base->ops) ? 0
                       : lane->asked_time != 0       ? lane->asked_time
                                                     : now;
    return lane->asked_time != 0 ? now - lane->asked_time : 0;
}

static void uct_rc_lane_greet(uct_rc_lane_t *lane, const uct_rc_hello_t *peer)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(&lane->super);
    uct_lane_t *own       = &lane->super.super;

    lane->peer     = peer->port;
    lane->peer_end = peer->end;
    int error      = uct_ib_rc_connect(iface->port, lane->qp, &lane->own_end, &lane->peer,
                                       &lane->peer_end, own->watched || peer->is_watched);
    if (error != 0) {
        uct_rc_lane_fail_setup(lane, "connecting a queue pair (see UCX_IB_GID_INDEX)", error);
        return;
    }
    lane->super.immediate = peer->lane_number << UCT_IB_NUMBER_SHIFT;
    own->peer_domain_id   = peer->domain_id;
    own->caps             = UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT;
    if (peer->atomic_cap != IBV_ATOMIC_NONE &&
        iface->port->device_attr.atomic_cap != IBV_ATOMIC_NONE) {
        own->caps |=
            UCT_LANE_CAP_ATOMIC | (peer->atomic_cap == IBV_ATOMIC_GLOB ? UCT_LANE_CAP_COHERENT : 0);
    }
    uct_ib_lane_set_credits(&lane->super, peer->credits);
}

static void uct_rc_on_step(uct_lane_t *setup, const void *data, size_t length)
{
    uct_rc_lane_t *lane = setup->owner;

    if (length != sizeof(uct_rc_hello_t) || lane->heard == UCT_RC_STEPS) {
        uct_ib_lane_fail(&lane->super, UCS_ERR_CONNECTION_RESET, "its handshake is malformed");
    }
    if (lane->super.failure == UCS_OK && lane->heard++ == UCT_RC_HELLO) {
        uct_rc_lane_greet(lane, data);
    }
    uct_rc_lane_advance(lane);
}

static void uct_rc_on_accepted(uct_lane_t *setup)
{
    uct_rc_iface_t *iface = ucs_container_of(setup->iface->worker, uct_rc_iface_t, setup_worker);

    if (uct_rc_iface_is_full(iface)) {
        setup->iface->transport->lane_close(setup);
        return;
    }
    uct_rc_lane_t *lane = uct_rc_lane_create(iface, setup);
    if (lane != NULL) {
        lane->super.is_deaf = lane->super.is_closed = true;
        ucs_list_add_tail(&iface->unproven, &lane->unproven_link);
    }
}

static void uct_rc_on_writable(uct_lane_t *setup)
{
    uct_rc_lane_advance(setup->owner);
}

static void uct_rc_on_failed(uct_lane_t *setup, ucs_status_t status)
{
    uct_rc_lane_t *lane = setup->owner;

    lane->super.super.is_refused = setup->is_refused;
    uct_ib_lane_fail(&lane->super,
                     lane->said < UCT_RC_STEPS || lane->heard < UCT_RC_STEPS ? UCS_ERR_UNREACHABLE
                                                                             : status,
                     "%s", uct_lane_trouble(setup, "its set-up connection ended"));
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
    uct_rc_lane_t *lane = (uct_rc_lane_t *)base;

    if (lane->qp != NULL) {
        uct_ib_rc_stop(lane->qp);
    }
    if (!base->is_connected && base->failure == UCS_ERR_UNREACHABLE &&
        lane->heard == UCT_RC_STEPS) {
        uct_rc_lane_note_dead_end(lane);
    }
    ucs_list_del_init(&lane->unproven_link);
    lane->stop_time                         = ucs_time_now();
    uct_rc_lane_iface(lane)->is_setup_armed = false;
    lane->setup->iface->transport->lane_close(lane->setup);
}

/* Destroying a queue pair discards its completions, and shared buffers would be lost with them. */
bool uct_rc_lane_release(uct_ib_lane_t *base)
{
    uct_rc_lane_t *lane   = (uct_rc_lane_t *)base;
    uct_ib_iface_t *iface = uct_ib_lane_iface(base);

    if (lane->qp != NULL && !iface->is_closing && lane->receives->srq != NULL && lane->heard > 0) {
        ucs_time_t now = ucs_time_now();
        uct_ib_port_take_events(iface->port);
        if (!__atomic_load_n(&lane->has_last_receive, __ATOMIC_ACQUIRE) &&
            now < lane->stop_time + UCT_RC_LAST_RECEIVE_WAIT) {
            uct_ib_lane_sleep(base, now + UCT_RC_PAUSE);
            return false;
        }
    }
    uct_ib_iface_drain(iface);
    uct_rc_lane_unequip(lane);
    uct_ib_lane_drop_number(base);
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
unsigned uct_rc_setup_progress(uct_rc_iface_t *iface)
{
    struct epoll_event event;

    iface->idle_polls = UCT_RC_IDLE_POLLS;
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
    uct_rc_domain_t *domain            = (uct_rc_domain_t *)iface->super.super.domain;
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
    uct_rc_address_t address = {UCT_RC_VERSION, iface->super.locator};
    if (sizeof(address) + iface->setup->address_length > UCT_MAX_ADDRESS) {
        errno = E2BIG;
        return uct_ib_leave_out(iface->super.port,
                                "listing IP interfaces (see UCX_RC_SETUP_DEVICE)");
    }
    memcpy(own->address, &address, sizeof(address));
    memcpy(own->address + sizeof(address), iface->setup->address, iface->setup->address_length);
    own->address_length = sizeof(address) + iface->setup->address_length;
    return uct_worker_watch_fd(own->worker, worker->event_fd);
}

void uct_rc_iface_abandon(uct_ib_iface_t *iface)
{
    ucs_list_for_each(uct_ib_lane_t, lane, &iface->lanes, link) {
        uct_rc_lane_unequip((uct_rc_lane_t *)lane);
    }
}

void uct_rc_iface_shut(uct_ib_iface_t *base)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;

    free(iface->dead_ends);
    if (base->receives.srq != NULL) {
        uct_verbs.destroy_srq(base->receives.srq);
    }
    if (iface->setup != NULL) {
        uct_worker_unwatch_fd(base->super.worker, iface->setup_worker.event_fd);
        uct_iface_close(iface->setup);
        uct_worker_cleanup(&iface->setup_worker);
    }
}
