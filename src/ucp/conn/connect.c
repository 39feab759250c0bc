#include "conn.h"

#include <ucp/base/report.h>

#include <stdlib.h>

#define UCP_TRIED_TEXT 1024

#define UCP_DIAL_PAUSE          (250 * UCS_MSEC)
#define UCP_DIAL_WARN_AFTER     (10 * UCS_SEC)
#define UCP_DIAL_WATCHED_TIME   (120 * UCS_SEC)
#define UCP_DIAL_REFUSED_ROUNDS 3

static bool ucp_transport_is_rdma(const uct_transport_t *transport)
{
    return transport->is_network && transport->get != NULL;
}

void ucp_conn_use_lane(ucp_conn_t *conn, uct_lane_t *lane)
{
    conn->lane   = lane;
    conn->counts = conn->worker->counts[lane->iface->index];
    if (conn->failover == NULL) {
        conn->carrier = lane->iface->transport;
    }
    ucp_conn_configure(conn);
}

static void ucp_conn_set_main(ucp_conn_t *conn, uct_lane_t *lane)
{
    ucp_conn_use_lane(conn, lane);
    ucp_conn_step(conn, UCP_CONN_CONNECTING);
    ucp_conn_raise(conn, UCP_EVENT_ROUTED);
    if (conn->status == UCS_OK) {
        ucp_conn_send_notice(conn);
    }
    if (!ucs_list_is_empty(&conn->pending) || !ucs_list_is_empty(&conn->bulk) ||
        conn->is_observed) {
        ucp_conn_need_attention(conn);
    }
}

/* NULL without memory, and the connection ends. */
static ucp_dialing_t *ucp_conn_dialing(ucp_conn_t *conn)
{
    if (conn->dialing == NULL && (conn->dialing = calloc(1, sizeof(*conn->dialing))) == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
    }
    return conn->dialing;
}

void ucp_conn_end_dialing(ucp_conn_t *conn)
{
    if (conn->dialing != NULL) {
        free(conn->dialing->tried);
        free(conn->dialing);
        conn->dialing = NULL;
    }
}

static void ucp_dialing_note_try(ucp_dialing_t *dialing, const uct_iface_t *iface,
                                 const char *trouble)
{
    const uct_resource_t *resource = iface->domain->resources;
    char text[UCP_TRIED_TEXT];

    snprintf(text, sizeof(text), "%s%s%s/%s (%s)", dialing->tried != NULL ? dialing->tried : "",
             dialing->tried != NULL ? ", " : "", resource->transport, resource->device, trouble);
    size_t size = strlen(text) + 1;
    char *tried = realloc(dialing->tried, size);
    if (tried != NULL) {
        dialing->tried = memcpy(tried, text, size);
    }
    dialing->has_left_rdma |= ucp_transport_is_rdma(iface->transport);
}

uct_lane_t *ucp_conn_open_lane(ucp_conn_t *conn, const ucp_route_t *route, uint64_t channel)
{
    uct_iface_t *iface = route->iface;
    uct_lane_t *lane;
    ucs_status_t status =
        iface->transport->lane_open(iface, &route->peer, channel, route->path, &lane);

    if (status != UCS_OK && conn->state == UCP_CONN_IDLE) {
        ucp_dialing_note_try(conn->dialing, iface, ucs_status_string(status));
    }
    return status == UCS_OK && ucp_conn_add_lane(conn, lane) ? lane : NULL;
}

static void ucp_conn_connect_twin(ucp_conn_t *conn)
{
    ucp_worker_t *worker = conn->worker;
    uct_lane_t *lane     = NULL;

    if (worker->twin_iface != NULL ||
        uct_iface_open(uct_twin_domain(), &worker->uct, UCT_MAX_DOMAINS, &worker->twin_iface) ==
            UCS_OK) {
        ucp_route_t route = {.iface = worker->twin_iface,
                             .peer  = uct_iface_as_peer(worker->twin_iface)};
        lane              = ucp_conn_open_lane(conn, &route, conn->ep->channel);
    }
    if (lane != NULL) {
        ucp_conn_set_main(conn, lane);
    } else {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
    }
}

static void ucp_conn_give_up(ucp_conn_t *conn)
{
    const ucp_ep_t *ep = conn->ep;
    bool is_moot       = (ep->flags & UCP_EP_CLOSED) && ucs_list_is_empty(&conn->order.issued);

    ucs_log(ep->on_error != NULL || is_moot ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
            "cannot connect to a peer, which has exited or needs other UCX_NET_DEVICES; tried %s",
            conn->dialing->tried != NULL ? conn->dialing->tried : "every transport");
    conn->order.has_lost_work |= !is_moot;
    ucp_conn_abort(conn, UCS_ERR_UNREACHABLE);
}

ucs_time_t ucp_worker_outage(const ucp_worker_t *worker)
{
    ucs_time_t outage = 0;

    for (unsigned i = 0; i < worker->num_ifaces; i++) {
        outage = ucs_max(outage, worker->ifaces[i]->outage);
    }
    return outage;
}

/* Silence may be an outage, or a peer so busy that its accept queue is full. A refusal is a peer
 * that has gone, unless the route led elsewhere. */
static bool ucp_conn_may_dial_on(const ucp_conn_t *conn, ucs_time_t now)
{
    const ucp_dialing_t *dialing = conn->dialing;
    ucs_time_t outage            = ucp_worker_outage(conn->worker);
    bool was_silent              = now - dialing->round_began >= UCP_LINK_PATIENCE;

    if (dialing->is_patient || (conn->ep->flags & UCP_EP_PROBE)) {
        return false;
    }
    if (outage == 0) {
        return dialing->rounds == 1;
    }
    if (dialing->was_refused) {
        return was_silent && dialing->rounds < UCP_DIAL_REFUSED_ROUNDS;
    }
    if ((conn->ep->flags & UCP_EP_WATCHED) && !ucp_ep_wants_failover(conn->ep) && !was_silent) {
        return false;
    }
    return dialing->rank != 0 &&
           dialing->round_began - dialing->since <
               (conn->ep->flags & UCP_EP_WATCHED ? ucs_min(outage, UCP_DIAL_WATCHED_TIME) : outage);
}

/* Returns whether the next round begins at once. */
static bool ucp_conn_end_round(ucp_conn_t *conn)
{
    ucp_dialing_t *dialing = conn->dialing;
    ucs_time_t now         = ucs_time_now();

    ucp_conn_raise(conn, UCP_EVENT_NO_ROUTE);
    if (conn->state != UCP_CONN_IDLE) {
        return false;
    }
    dialing->rounds += dialing->rounds < UINT8_MAX;
    if (!ucp_conn_may_dial_on(conn, now)) {
        ucp_conn_give_up(conn);
        return false;
    }
    if (now - dialing->since >= UCP_DIAL_WARN_AFTER && !(conn->ep->flags & UCP_EP_WATCHED)) {
        ucs_warn_once("a peer cannot be reached, and is waited for; tried %s",
                      dialing->tried != NULL ? dialing->tried : "every transport");
    }
    free(dialing->tried);
    *dialing = (ucp_dialing_t){.since = dialing->since, .rounds = dialing->rounds};
    if (dialing->rounds > 1) {
        ucp_conn_set_alarm(conn, now + UCP_DIAL_PAUSE);
    }
    return dialing->rounds == 1;
}

/* An only route gets its full time. Several take turns, and a silent one is soon left; where only
 * the devices know how long to wait, each gets its full time in the second round. */
void ucp_conn_connect(ucp_conn_t *conn)
{
    const ucp_ep_t *ep     = conn->ep;
    ucp_dialing_t *dialing = ucp_conn_dialing(conn);

    if (dialing == NULL) {
        return;
    }
    if (ep->peer_id == conn->worker->uct.id &&
        (ep->channel & (UCP_CHANNEL_TWIN | UCP_CHANNEL_CLIENT_SERVER))) {
        ucp_conn_connect_twin(conn);
        return;
    }
    do {
        ucp_route_t route = {.rank = dialing->rank};
        if (dialing->rank == 0) {
            dialing->round_began = ucs_time_now();
            dialing->since       = dialing->rounds == 0 ? dialing->round_began : dialing->since;
        }
        while (ucp_route_next(conn->worker, ep->address, &route)) {
            ucp_route_t other = route;
            bool has_failover = route.iface->transport->is_network && ucp_ep_wants_failover(ep);
            uct_lane_t *lane  = ucp_conn_open_lane(
                 conn, &route, ep->channel | (has_failover ? UCP_CHANNEL_FAILOVER : 0));
            if (lane != NULL) {
                bool is_only = dialing->rank == 0 && conn->handshake == NULL &&
                               !ucp_route_next(conn->worker, ep->address, &other);
                dialing->is_patient = (is_only && !has_failover) ||
                                      (dialing->rounds > 0 && ucp_worker_outage(conn->worker) == 0);
                dialing->rank   = route.rank;
                lane->impatient = !dialing->is_patient;
                ucp_conn_set_main(conn, lane);
                return;
            }
        }
    } while (ucp_conn_end_round(conn));
}

bool ucp_conn_has_other_peer(const ucp_conn_t *conn, const uct_lane_t *lane)
{
    return conn->status != UCS_OK || conn->peer_serial != 0;
}

/* Whether the peer has made a new endpoint on a channel whose old one we still have. */
static bool ucp_conn_is_superseded(const ucp_conn_t *conn, const uct_lane_t *lane)
{
    if (ucp_conn_has_other_peer(conn, lane)) {
        return true;
    }
    for (unsigned i = 0; i < conn->num_places; i++) {
        const uct_lane_t *old = ucp_conn_lane_at(conn, i);
        if (old != NULL && !ucp_lane_is_rail(old) &&
            ((conn->accepted & UCS_BIT(i)) ||
             (old->iface == lane->iface && uct_lane_key_equal(&old->key, &lane->key) &&
              ucp_conn_can_send(conn)))) {
            return true;
        }
    }
    return false;
}

void ucp_conn_accept_lane(ucp_conn_t *conn, uct_lane_t *lane)
{
    if (!ucp_conn_add_lane(conn, lane)) {
        if (conn->num_places == 1) {
            ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        }
        return;
    }
    conn->accepted |= ucp_conn_lane_bit(conn, lane);
    if (conn->state == UCP_CONN_IDLE) {
        conn->ep->peer_id = lane->key.worker_id;
        ucp_conn_raise(conn, UCP_EVENT_JOINED);
        ucp_report_resource(
            uct_lane_resource(lane)); /* the peer may be gone before we can greet it */
        ucp_conn_set_main(conn, lane);
    }
}

void ucp_lane_accept_main(uct_lane_t *lane,
                          bool (*is_superseded)(const ucp_conn_t *, const uct_lane_t *))
{
    ucp_worker_t *worker = ucp_worker_of(lane->iface->worker);
    uint64_t channel     = ucp_channel_base(lane->key.channel);
    ucp_ep_t *ep         = ucp_ep_find(worker, lane->key.worker_id, channel);

    if (ep != NULL && ucp_ep_is_used(ep) && is_superseded(ep->conn, lane)) {
        ep->flags |= UCP_EP_UNPAIRED;
        ep = NULL;
    }
    bool is_new = ep == NULL && !(channel & UCP_CHANNEL_CLIENT_SERVER);
    if (is_new) {
        ep = ucp_ep_new(worker, lane->key.worker_id, channel);
    }
    if (ep == NULL || (!ucp_ep_is_used(ep) && ucp_conn_create(ep) == NULL)) {
        if (is_new && ep != NULL) {
            ucp_ep_free(ep);
        }
        ucp_lane_discard(lane);
        return;
    }
    ucp_conn_accept_lane(ep->conn, lane);
}

void ucp_lane_on_accepted(uct_lane_t *lane)
{
    if (ucp_lane_is_rail(lane)) {
        ucp_rails_accept(ucp_worker_of(lane->iface->worker), lane);
    } else {
        ucp_lane_accept_main(lane, ucp_conn_is_superseded);
    }
}

/* What is malformed gets no place, and is refused when it arrives as a message. */
void *ucp_lane_on_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                        size_t length)
{
    const ucp_conn_t *conn         = lane->owner;
    const ucp_message_kind_t *kind = id < UCP_MSG_COUNT ? conn->worker->messages[id] : NULL;

    return kind != NULL && kind->place != NULL && kind->header_length == header_length
               ? kind->place(lane, header, length)
               : NULL;
}

void ucp_lane_on_placed(uct_lane_t *lane)
{
    uct_completion_t *comp = lane->landing;

    lane->landing = NULL;
    uct_completion_done(comp, UCS_OK);
}

void ucp_lane_on_writable(uct_lane_t *lane)
{
    ucp_conn_t *conn = lane->owner;

    ucp_conn_dispatch(conn);
    if (conn->is_observed) {
        ucp_conn_need_attention(conn);
    }
}

/* Nothing has left on the main lane, so another may take its place: best one of the peer's. */
static void ucp_conn_reroute(ucp_conn_t *conn, ucs_status_t status)
{
    uct_lane_t *lane = conn->lane;

    if (ucp_conn_dialing(conn) == NULL) {
        return;
    }
    ucp_dialing_note_try(conn->dialing, lane->iface,
                         uct_lane_trouble(lane, ucs_status_string(status)));
    conn->dialing->was_refused |= lane->is_refused;
    conn->lane = NULL;
    ucp_conn_remove_lane(conn, lane);
    ucp_lane_discard(lane);
    ucp_conn_step(conn, UCP_CONN_IDLE);
    for (unsigned i = 0; i < conn->num_places; i++) {
        lane = ucp_conn_live_lane(conn, i);
        if (lane != NULL && !ucp_lane_is_rail(lane)) {
            ucp_conn_set_main(conn, lane);
            return;
        }
    }
    ucp_conn_connect(conn);
}

void ucp_lane_on_failed(uct_lane_t *lane, ucs_status_t status)
{
    ucp_conn_t *conn = lane->owner;
    bool is_live     = false;

    if (conn->status == UCS_OK && ucp_lane_is_rail(lane)) {
        ucp_rails_on_failed(conn, lane, status);
        return;
    }
    if (status == UCS_ERR_UNREACHABLE && conn->state == UCP_CONN_CONNECTING && lane == conn->lane &&
        conn->ep->address != NULL) {
        ucp_conn_reroute(conn, status);
        return;
    }
    if (lane->trouble != NULL) {
        ucs_log(status == UCS_ERR_CONNECTION_RESET || ucp_conn_is_watched(conn)
                    ? UCS_LOG_LEVEL_DIAG
                    : UCS_LOG_LEVEL_ERROR,
                "lost a peer over %s/%s: %s", uct_lane_resource(lane)->transport,
                uct_lane_resource(lane)->device, lane->trouble);
    }
    conn->failed |= ucp_conn_lane_bit(conn, lane);
    for (unsigned i = 0; i < conn->num_places; i++) {
        is_live |= ucp_conn_live_lane(conn, i) != NULL;
    }
    (is_live ? ucp_conn_fail : ucp_conn_abort)(conn, status);
}

void ucp_conn_warn_of_fallback(const ucp_conn_t *conn)
{
    const uct_lane_t *lane = conn->lane;

    if (conn->dialing != NULL && conn->dialing->has_left_rdma && conn->dialing->tried != NULL &&
        !ucp_transport_is_rdma(lane->iface->transport)) {
        ucs_warn_once("RDMA does not reach a peer, so %s/%s serves it, more slowly; tried %s",
                      uct_lane_resource(lane)->transport, uct_lane_resource(lane)->device,
                      conn->dialing->tried);
    }
}
