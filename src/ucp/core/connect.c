/* Opening and accepting a connection's lanes, and what the transports tell of them. */
#include "conn.h"
#include "report.h"
#include "route.h"

#include <ucp/cm/cm.h>
#include <ucp/proto/place.h>

#include <stdlib.h>

#define UCP_TRIED_TEXT 1024

ucp_conn_lane_t *ucp_conn_lane(ucp_conn_t *conn, const uct_lane_t *lane)
{
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        if (conn->lanes[i].lane == lane) {
            return &conn->lanes[i];
        }
    }
    return NULL;
}

static bool ucp_lane_is_rail(const uct_lane_t *lane)
{
    return (lane->key.channel & UCP_CHANNEL_RAIL_MASK) != 0;
}

void ucp_conn_watch(ucp_conn_t *conn)
{
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        if (conn->lanes[i].lane != NULL) {
            conn->lanes[i].lane->watched =
                (conn->notice_flags | conn->peer_flags) & UCP_NOTICE_WATCHED;
        }
    }
}

static void ucp_lane_discard(uct_lane_t *lane)
{
    lane->owner = NULL;
    lane->iface->transport->lane_close(lane);
}

static bool ucp_conn_add_lane(ucp_conn_t *conn, uct_lane_t *lane, bool is_accepted)
{
    ucp_conn_lane_t *place = ucp_conn_lane(conn, NULL);

    if (place == NULL) {
        ucp_lane_discard(lane);
        return false;
    }
    *place      = (ucp_conn_lane_t){.lane = lane, .is_accepted = is_accepted};
    lane->owner = conn;
    conn->num_lanes++;
    ucp_conn_watch(conn);
    return true;
}

static void ucp_conn_drop_lane(ucp_conn_t *conn, uct_lane_t *lane)
{
    ucp_conn_lane(conn, lane)->lane = NULL;
    conn->num_lanes--;
    ucp_lane_discard(lane);
}

static void ucp_conn_set_main(ucp_conn_t *conn, uct_lane_t *lane)
{
    conn->lane   = lane;
    conn->inject = lane->iface->transport->inject;
    conn->counts = conn->worker->counts[lane->iface->index];
    ucp_conn_send_notice(conn);
    if (!ucs_list_is_empty(&conn->pending) || !ucs_list_is_empty(&conn->bulk) ||
        conn->is_observed) {
        ucp_conn_need_attention(conn);
    }
}

static unsigned ucp_serial_shift(uint64_t worker_id, uint64_t other_id)
{
    return UCP_CHANNEL_SERIAL_SHIFT + (worker_id > other_id ? UCP_CHANNEL_SERIAL_BITS : 0);
}

static uint64_t ucp_conn_rail_channel(const ucp_conn_t *conn, uint64_t rail)
{
    const ucp_ep_t *ep = conn->ep;
    uint64_t id        = conn->worker->uct.id;
    uint64_t serials   = (uint64_t)conn->serial << ucp_serial_shift(id, ep->peer_id) |
                       (uint64_t)(conn->peer_serial & UCP_CHANNEL_SERIAL_MAX)
                           << ucp_serial_shift(ep->peer_id, id);

    return ep->channel | rail << UCP_CHANNEL_RAIL_SHIFT |
           (ep->channel & UCP_CHANNEL_CLIENT_SERVER ? 0 : serials);
}

static uct_lane_t *ucp_conn_open_lane(ucp_conn_t *conn, const ucp_route_t *route, uint64_t channel)
{
    uct_lane_t *lane;

    return route->iface->transport->lane_open(route->iface, &route->peer, channel, 0, &lane) ==
                       UCS_OK &&
                   ucp_conn_add_lane(conn, lane, false)
               ? lane
               : NULL;
}

static void ucp_conn_note_try(ucp_conn_t *conn, const uct_lane_t *lane, ucs_status_t status)
{
    char text[UCP_TRIED_TEXT];

    snprintf(text, sizeof(text), "%s%s%s/%s (%s)", conn->tried != NULL ? conn->tried : "",
             conn->tried != NULL ? ", " : "", lane->resource->transport, lane->resource->device,
             lane->trouble[0] != '\0' ? lane->trouble : ucs_status_string(status));
    size_t size = strlen(text) + 1;
    char *tried = realloc(conn->tried, size);
    if (tried != NULL) {
        conn->tried = memcpy(tried, text, size);
    }
}

/* The first round moves on from a silent route quickly; the second gives each its full time. */
void ucp_conn_connect(ucp_conn_t *conn)
{
    const ucp_ep_t *ep = conn->ep;
    ucp_route_t route  = {.rank = conn->last_choice};

    for (;;) {
        if (ucp_route_next(conn->worker, ep->address, &route)) {
            ucp_route_t other = route;
            uct_lane_t *lane  = ucp_conn_open_lane(conn, &route, ep->channel);
            if (lane == NULL) {
                continue;
            }
            lane->impatient =
                !conn->is_patient &&
                (conn->last_choice != 0 || ucp_route_next(conn->worker, ep->address, &other));
            conn->is_patient  = !lane->impatient;
            conn->last_choice = route.rank;
            ucp_conn_set_main(conn, lane);
            return;
        }
        if (conn->is_patient) {
            break;
        }
        conn->is_patient = true;
        route.rank       = 0;
        free(conn->tried);
        conn->tried = NULL;
    }
    bool is_moot = (ep->flags & UCP_EP_CLOSED) && ucs_list_is_empty(&conn->issued);
    ucs_log(ep->err_handler.cb != NULL || is_moot ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
            "cannot connect to a peer, which has exited or needs other UCX_NET_DEVICES; tried %s",
            conn->tried != NULL ? conn->tried : "every transport, without the memory for a lane");
    conn->has_lost_work = true;
    ucp_conn_abort(conn, UCS_ERR_UNREACHABLE);
}

static bool ucp_conn_shares_device(const ucp_conn_t *conn, const ucp_route_t *route)
{
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        const uct_lane_t *lane = conn->lanes[i].lane;
        if (lane != NULL && lane->iface->transport == route->iface->transport &&
            (lane->iface->domain->resources == route->iface->domain->resources ||
             strcmp(lane->resource->device, route->iface->domain->resources->device) == 0 ||
             lane->key.iface_index == route->peer.iface_index)) {
            return true;
        }
    }
    return false;
}

void ucp_conn_open_rails(ucp_conn_t *conn)
{
    const ucp_core_config_t *config = &conn->worker->context->config;
    uint64_t wanted =
        ucs_min(ucs_max(config->max_rndv_rails, config->max_rma_rails), UCP_MAX_RAILS);
    ucp_route_t route = {0};
    unsigned nearest  = UINT32_MAX;

    conn->has_rails = conn->peer_serial != 0;
    while (conn->has_rails && conn->ep->address != NULL && conn->num_lanes < wanted &&
           ucp_route_next(conn->worker, conn->ep->address, &route)) {
        if (route.iface->transport != conn->lane->iface->transport) {
            continue;
        }
        nearest = (unsigned)ucs_min(nearest, route.distance);
        if (route.distance == nearest && !ucp_conn_shares_device(conn, &route)) {
            ucp_conn_open_lane(conn, &route, ucp_conn_rail_channel(conn, conn->num_lanes));
        }
    }
}

/* Whether the peer has made a new endpoint on a channel whose old one we still have. */
static bool ucp_conn_is_superseded(const ucp_conn_t *conn, const uct_lane_t *lane)
{
    if (conn->status != UCS_OK) {
        return true;
    }
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        const uct_lane_t *old = conn->lanes[i].lane;
        if (old != NULL && !ucp_lane_is_rail(old) &&
            (conn->lanes[i].is_accepted ||
             (old->iface == lane->iface && uct_lane_key_equal(&old->key, &lane->key) &&
              conn->is_greeted))) {
            return true;
        }
    }
    return false;
}

static void ucp_accept_rail(ucp_worker_t *worker, uct_lane_t *lane)
{
    uint64_t channel = lane->key.channel & ~UCP_CHANNEL_RAIL_MASK;
    bool is_unique   = channel & UCP_CHANNEL_CLIENT_SERVER;
    uint64_t serial  = channel >> ucp_serial_shift(worker->uct.id, lane->key.worker_id);
    ucp_ep_t *ep =
        ucp_ep_find(worker, lane->key.worker_id, is_unique ? channel : (uint32_t)channel);

    if (ep != NULL && ep->conn->lane != NULL && ep->conn->status == UCS_OK &&
        (is_unique || (serial & UCP_CHANNEL_SERIAL_MAX) == ep->conn->serial)) {
        ucp_conn_add_lane(ep->conn, lane, true);
    } else {
        ucp_lane_discard(lane);
    }
}

static void ucp_on_accepted(uct_lane_t *lane)
{
    ucp_worker_t *worker = ucs_container_of(lane->iface->worker, ucp_worker_t, uct);
    uint64_t channel     = lane->key.channel;

    if (ucp_lane_is_rail(lane)) {
        ucp_accept_rail(worker, lane);
        return;
    }
    ucp_ep_t *ep = ucp_ep_find(worker, lane->key.worker_id, channel);
    if (ep != NULL && ucp_ep_is_used(ep) && ucp_conn_is_superseded(ep->conn, lane)) {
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
    ucp_conn_t *conn = ep->conn;
    if (ucp_conn_add_lane(conn, lane, true) && conn->lane == NULL) {
        ep->peer_id = lane->key.worker_id;
        ucp_cm_hang_up(conn);
        ucp_report_resource(lane->resource); /* the peer may be gone before we can greet it */
        ucp_conn_set_main(conn, lane);
    }
}

static void ucp_on_writable(uct_lane_t *lane)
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
    ucp_conn_note_try(conn, conn->lane, status);
    ucp_conn_drop_lane(conn, conn->lane);
    conn->lane = NULL;
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        uct_lane_t *lane = conn->lanes[i].lane;
        if (lane != NULL && !ucp_lane_is_rail(lane)) {
            ucp_conn_set_main(conn, lane);
            return;
        }
    }
    ucp_conn_connect(conn);
}

static void ucp_on_failed(uct_lane_t *lane, ucs_status_t status)
{
    ucp_conn_t *conn = lane->owner;
    bool is_live     = false;

    if (status == UCS_ERR_UNREACHABLE && conn->status == UCS_OK) {
        if (ucp_lane_is_rail(lane)) {
            ucs_diag("a second rail over %s/%s is left out: %s", lane->resource->transport,
                     lane->resource->device, lane->trouble);
            /* It stays until teardown, since requests may have lent their buffers through it. */
            ucp_conn_lane(conn, lane)->has_failed = true;
            return;
        }
        if (lane == conn->lane && !conn->is_greeted && conn->ep->address != NULL) {
            ucp_conn_reroute(conn, status);
            return;
        }
    }
    if (lane->trouble[0] != '\0') {
        ucs_log(status == UCS_ERR_CONNECTION_RESET || lane->watched ? UCS_LOG_LEVEL_DIAG
                                                                    : UCS_LOG_LEVEL_ERROR,
                "lost a peer over %s/%s: %s", lane->resource->transport, lane->resource->device,
                lane->trouble);
    }
    ucp_conn_lane(conn, lane)->has_failed = true;
    for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
        is_live |= ucp_conn_live_lane(conn, i) != NULL;
    }
    (is_live ? ucp_conn_fail : ucp_conn_abort)(conn, status);
}

const uct_upcalls_t ucp_upcalls = {
    .accepted = ucp_on_accepted,
    .place    = ucp_on_place,
    .placed   = ucp_on_placed,
    .writable = ucp_on_writable,
    .failed   = ucp_on_failed,
    .closed   = ucp_conn_on_lane_closed,
};
