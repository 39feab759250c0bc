/* Opening, probing and closing lanes, with control packets.
 *
 * An OPEN is repeated until any packet tells the peer's number. When both ends open a lane at once,
 * the OPEN of the lower worker id wins, and the other is passed over. */
#include "dgram.h"

#include <string.h>

void uct_dgram_lane_tell(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    if (ucs_list_is_empty(&lane->news_link)) {
        ucs_list_add_tail(&iface->news, &lane->news_link);
    }
    iface->has_news = true;
}

void uct_dgram_lane_say(uct_dgram_lane_t *lane, uct_dgram_kind_t kind)
{
    if (lane->state <= UCT_DGRAM_JOINED || kind == UCT_DGRAM_CLOSE) {
        lane->due |= UCS_BIT(kind);
        uct_dgram_lane_wake(lane);
    }
}

void uct_dgram_lane_ask(uct_dgram_lane_t *lane)
{
    lane->is_asking = true;
    uct_dgram_lane_say(lane, lane->state == UCT_DGRAM_OPENING  ? UCT_DGRAM_OPEN
                             : lane->state == UCT_DGRAM_JOINED ? UCT_DGRAM_PING
                                                               : UCT_DGRAM_CLOSE);
    uct_dgram_lane_start_timer(lane);
}

void uct_dgram_lane_fail(uct_dgram_lane_t *lane, uct_dgram_cause_t cause, unsigned code)
{
    if (lane->state <= UCT_DGRAM_JOINED) {
        lane->state = UCT_DGRAM_FAILED;
        lane->cause = cause;
        lane->code  = (uint8_t)code;
        uct_dgram_lane_cancel(lane);
        uct_dgram_rail_stop(lane);
    }
    lane->due       = 0;
    lane->is_asking = lane->is_paused = false;
    uct_dgram_lane_tell(lane);
}

static uct_dgram_control_t uct_dgram_describe(const uct_dgram_iface_t *iface, uint64_t channel,
                                              uint8_t path)
{
    const uct_iface_t *own      = &iface->super.super;
    uct_dgram_control_t control = {.worker_id   = own->worker->id,
                                   .secret      = own->worker->secret,
                                   .domain_id   = own->domain->id,
                                   .channel     = channel,
                                   .iface_index = own->index,
                                   .path        = path};

    memcpy(&control.address, own->address, sizeof(control.address));
    return control;
}

/* One packet does for all that is due. */
uct_dgram_control_t uct_dgram_lane_compose(uct_dgram_lane_t *lane)
{
    const uct_lane_key_t *key = &lane->super.super.key;
    uct_dgram_control_t control =
        uct_dgram_describe(uct_dgram_lane_iface(lane), key->channel, key->path);

    control.your_secret = lane->peer_secret;
    control.sequence    = lane->sequence;
    control.expected = lane->told = lane->expected;
    control.number                = lane->super.number;
    control.your_number           = lane->peer_number;
    control.kind                  = lane->state >= UCT_DGRAM_FAILED       ? UCT_DGRAM_CLOSE
                                    : lane->state == UCT_DGRAM_OPENING    ? UCT_DGRAM_OPEN
                                    : lane->due & UCS_BIT(UCT_DGRAM_PING) ? UCT_DGRAM_PING
                                                                          : UCT_DGRAM_STATUS;
    control.flags                 = (ucs_list_is_empty(&lane->early) ? 0 : UCT_DGRAM_FLAG_GAP) |
                    (lane->holds_peer ? UCT_DGRAM_FLAG_HOLD : 0);
    control.rail = uct_dgram_rail_describe(lane);
    lane->due    = 0;
    return control;
}

/* Without the means for it now, the peer will ask again. */
static void uct_dgram_say_gone(uct_dgram_iface_t *iface, const uct_dgram_control_t *question)
{
    uct_dgram_domain_t *domain  = uct_dgram_iface_domain(iface);
    uct_dgram_control_t control = uct_dgram_describe(iface, question->channel, question->path);
    uct_dgram_host_t *host      = iface->free_notes != NULL && iface->queue_room > 0
                                      ? uct_dgram_host_get(domain, &question->address.port)
                                      : NULL;

    control.kind        = UCT_DGRAM_GONE;
    control.your_secret = question->secret;
    control.number      = question->your_number;
    control.your_number = question->number;
    if (host != NULL &&
        uct_dgram_note_post(iface, NULL, host, question->address.qp_number, &control) != 0) {
        uct_dgram_host_put(domain, host);
    }
}

static uct_dgram_lane_t *uct_dgram_lane_create(uct_dgram_iface_t *iface, const uct_lane_key_t *key,
                                               const uct_dgram_address_t *peer, uint64_t secret)
{
    uct_dgram_domain_t *domain = uct_dgram_iface_domain(iface);
    uct_dgram_host_t *host     = uct_dgram_host_get(domain, &peer->port);
    uct_dgram_lane_t *lane =
        host == NULL ? NULL
                     : (uct_dgram_lane_t *)uct_ib_lane_alloc(&iface->super, key, sizeof(*lane));

    if (lane == NULL) {
        if (host != NULL) {
            uct_dgram_host_put(domain, host);
        }
        return NULL;
    }
    uct_lane_t *limits = &lane->super.super;
    size_t overhead    = iface->super.headroom + sizeof(uint64_t);
    limits->max_message =
        (uint32_t)ucs_min(peer->max_packet, domain->address.max_packet) - iface->super.headroom;
    limits->max_inject     = (uint32_t)(ucs_max(iface->super.max_inline, overhead) - overhead);
    limits->max_put_inject = iface->is_lossy ? 0 : UCT_MAX_INJECTED_PUT;
    limits->max_rma        = domain->max_rma;
    lane->super.source_qp  = peer->qp_number;
    lane->caps = peer->family == domain->address.family ? peer->caps & domain->address.caps : 0;
    lane->host = host;
    lane->peer_secret = secret;
    lane->qkey        = uct_dgram_qkey(secret);
    lane->sequence = lane->acked = lane->expected = lane->told = lane->recovery =
        UCT_DGRAM_FIRST_SEQUENCE;
    lane->window    = UCT_DGRAM_FIRST_WINDOW;
    lane->threshold = UCT_DGRAM_WINDOW;
    lane->next      = &lane->outgoing;
    ucs_list_init(&lane->outgoing);
    ucs_list_init(&lane->early);
    ucs_list_init(&lane->ready_link);
    ucs_list_init(&lane->timed_link);
    ucs_list_init(&lane->news_link);
    ucs_hash_insert(&iface->by_key, &lane->node, uct_lane_key_hash(key));
    uct_dgram_iface_add_receives(iface);
    return lane;
}

void uct_dgram_lane_forget(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    uct_dgram_rail_destroy(lane);
    uct_dgram_slots_free(iface, &lane->early);
    ucs_list_del(&lane->ready_link);
    ucs_list_del(&lane->timed_link);
    ucs_list_del(&lane->news_link);
    ucs_hash_remove(&iface->by_key, &lane->node);
    uct_dgram_host_put(uct_dgram_iface_domain(iface), lane->host);
    uct_ib_lane_drop_number(&lane->super);
}

static void uct_dgram_lane_join(uct_dgram_lane_t *lane, uint32_t number, uint64_t domain_id)
{
    lane->state                      = UCT_DGRAM_JOINED;
    lane->peer_number                = number;
    lane->super.super.peer_domain_id = domain_id;
    lane->is_asking                  = false;
    lane->due                        = 0;
    lane->tries                      = 0;
    lane->deadline = lane->asked_time = 0;
    uct_dgram_lane_tell(lane);
    uct_dgram_lane_take_early(lane);
    if (lane->told != lane->expected) {
        uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
    }
}

typedef enum {
    UCT_DGRAM_FIND_JOINED,
    UCT_DGRAM_FIND_OPENING,
    UCT_DGRAM_FIND_UNREPORTED
} uct_dgram_search_t;

static uct_dgram_lane_t *uct_dgram_lane_find(const uct_dgram_iface_t *iface,
                                             const uct_lane_key_t *key, uct_dgram_search_t search,
                                             uint32_t peer_number)
{
    ucs_hash_node_t *oldest = ucs_hash_find(&iface->by_key, uct_lane_key_hash(key));

    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        uct_dgram_lane_t *lane = ucs_container_of(node, uct_dgram_lane_t, node);
        if (uct_lane_key_equal(&lane->super.super.key, key) &&
            (search == UCT_DGRAM_FIND_JOINED ? lane->peer_number == peer_number
             : search == UCT_DGRAM_FIND_OPENING
                 ? lane->state == UCT_DGRAM_OPENING
                 : !lane->is_reported && lane->state == UCT_DGRAM_JOINED && !lane->is_peer_gone)) {
            return lane;
        }
    }
    return NULL;
}

/* To the worker, a lane that was accepted in its absence is one that both ends open at once. */
uct_dgram_lane_t *uct_dgram_lane_open_locked(uct_dgram_iface_t *iface, const uct_lane_key_t *key,
                                             const uct_dgram_address_t *peer, uint64_t secret)
{
    const uct_iface_t *own = &iface->super.super;
    uct_dgram_lane_t *lane = uct_dgram_lane_find(iface, key, UCT_DGRAM_FIND_UNREPORTED, 0);

    if (lane != NULL || (lane = uct_dgram_lane_create(iface, key, peer, secret)) == NULL) {
        return lane;
    }
    if (key->worker_id == own->worker->id && key->iface_index == own->index) {
        uct_dgram_lane_join(lane, lane->super.number, own->domain->id);
    } else {
        uct_dgram_lane_ask(lane);
    }
    return lane;
}

static void uct_dgram_handle_open(uct_dgram_iface_t *iface, const uct_lane_key_t *key,
                                  const uct_dgram_control_t *open)
{
    const uct_iface_t *own = &iface->super.super;
    uct_dgram_lane_t *lane = uct_dgram_lane_find(iface, key, UCT_DGRAM_FIND_OPENING, 0);

    if (lane != NULL && (own->worker->id != key->worker_id ? own->worker->id < key->worker_id
                                                           : own->index < key->iface_index)) {
        return;
    }
    if (lane == NULL && __atomic_load_n(&iface->super.is_closing, __ATOMIC_RELAXED)) {
        uct_dgram_say_gone(iface, open);
    } else if (lane != NULL ||
               (lane = uct_dgram_lane_create(iface, key, &open->address, open->secret)) != NULL) {
        uct_dgram_lane_join(lane, open->number, open->domain_id);
        uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
    }
}

/* A CLOSE may have overtaken the last messages, which then get until the timer. */
static void uct_dgram_lane_hear_end(uct_dgram_lane_t *lane, const uct_dgram_control_t *control)
{
    if (lane->state == UCT_DGRAM_JOINED && control->kind == UCT_DGRAM_CLOSE &&
        control->sequence != lane->expected) {
        lane->deadline = lane->is_peer_gone ? lane->deadline : 0;
        uct_dgram_lane_start_timer(lane);
    } else if (lane->state == UCT_DGRAM_CLOSED) {
        lane->is_asking = false;
        uct_dgram_lane_tell(lane);
    } else if (lane->state != UCT_DGRAM_JOINED || !lane->is_peer_gone) {
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_PEER_CLOSED, 0);
    }
    lane->is_peer_gone = true;
}

static void uct_dgram_lane_hear(uct_dgram_lane_t *lane, const uct_dgram_control_t *control)
{
    bool is_held = control->flags & UCT_DGRAM_FLAG_HOLD;

    /* A path that takes only short packets must not seem to work. */
    lane->asked_time = ucs_list_is_empty(&lane->outgoing) ? 0 : lane->asked_time;
    lane->is_asking  = false;
    if (is_held != lane->is_held) {
        lane->is_held = is_held;
        uct_dgram_lane_tell(lane);
        uct_dgram_lane_start_timer(lane);
    }
    if (uct_dgram_rail_hear(lane, &control->rail) || control->kind != UCT_DGRAM_STATUS) {
        uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
    }
}

void uct_dgram_handle_control(uct_dgram_iface_t *iface, const void *data, size_t length)
{
    const uct_dgram_control_t *control = data;

    if (length != sizeof(*control) || control->address.version != UCT_DGRAM_VERSION ||
        control->your_secret != iface->super.super.worker->secret ||
        control->kind > UCT_DGRAM_GONE ||
        (control->number == 0 && control->kind != UCT_DGRAM_GONE) ||
        control->address.max_packet < UCT_MIN_MESSAGE + UCT_DGRAM_UD_HEADER) {
        return;
    }
    uct_lane_key_t key = {control->worker_id, control->channel, control->iface_index,
                          control->path};
    uct_dgram_lane_t *lane =
        control->your_number == 0
            ? uct_dgram_lane_find(iface, &key, UCT_DGRAM_FIND_JOINED, control->number)
            : (uct_dgram_lane_t *)uct_ib_iface_find(&iface->super, control->your_number);

    if (lane != NULL && (!uct_lane_key_equal(&lane->super.super.key, &key) ||
                         (lane->peer_number != 0 && lane->peer_number != control->number))) {
        lane = NULL;
    }
    if (lane == NULL && control->kind == UCT_DGRAM_OPEN) {
        uct_dgram_handle_open(iface, &key, control);
        return;
    }
    if (control->kind == UCT_DGRAM_CLOSE ? iface->is_lossy
                                         : lane == NULL && control->kind != UCT_DGRAM_GONE) {
        uct_dgram_say_gone(iface, control);
    }
    if (lane == NULL) {
        return;
    }
    if (control->kind != UCT_DGRAM_GONE && lane->state == UCT_DGRAM_OPENING) {
        uct_dgram_lane_join(lane, control->number, control->domain_id);
    }
    if (control->kind != UCT_DGRAM_GONE && iface->is_lossy) {
        uct_dgram_lane_acknowledge(lane, control->expected, control->flags & UCT_DGRAM_FLAG_GAP);
    }
    if (control->kind >= UCT_DGRAM_CLOSE) {
        uct_dgram_lane_hear_end(lane, control);
    } else if (lane->state == UCT_DGRAM_JOINED) {
        uct_dgram_lane_hear(lane, control);
    } else if (iface->is_lossy) {
        uct_dgram_lane_say(lane, UCT_DGRAM_CLOSE); /* the worker may never be back to say it */
    }
}
