#include "conn.h"

#define UCP_RAILS_RETRY_MSEC 1000

/* A rail that is so much slower than the main lane would hold a transfer up. */
#define UCP_RAILS_MIN_SPEED 0.25

static uint32_t ucp_rails_clock(void)
{
    return (uint32_t)(ucs_time_now() / UCS_MSEC);
}

static bool ucp_rails_are_agreed(const ucp_rails_t *rails)
{
    return rails->told_era == rails->era && rails->peer_era == rails->era;
}

static uint64_t ucp_rails_era_bits(const ucp_conn_t *conn)
{
    return (uint64_t)(conn->rails.era + (conn->rails.era >> 13)) << UCP_CHANNEL_ERA_SHIFT &
           UCP_CHANNEL_ERA_MASK;
}

static bool ucp_conn_shares_device(const ucp_conn_t *conn, const ucp_route_t *route)
{
    for (unsigned i = 0; i < conn->num_places; i++) {
        const uct_lane_t *lane = ucp_conn_live_lane(conn, i);
        if (lane != NULL && (lane == conn->lane || ucp_lane_is_rail(lane)) &&
            lane->iface->transport == route->iface->transport && lane->key.path == route->path &&
            (lane->iface->domain->resources == route->iface->domain->resources ||
             strcmp(uct_lane_resource(lane)->device, route->iface->domain->resources->device) ==
                 0 ||
             lane->key.iface_index == route->peer.iface_index)) {
            return true;
        }
    }
    return false;
}

void ucp_rails_open(ucp_conn_t *conn)
{
    const ucp_core_config_t *config = &conn->worker->context->config;
    const uct_iface_t *main         = conn->lane->iface;
    uint64_t wanted =
        ucs_min(ucs_max(config->max_rndv_rails, config->max_rma_rails), UCP_MAX_RAILS);
    ucp_route_t route = {0};
    unsigned nearest  = UINT32_MAX;

    if (conn->peer_serial == 0 || !ucp_rails_are_agreed(&conn->rails) || conn->retired != 0 ||
        (conn->rails.retry_at != 0 &&
         conn->rails.retry_at - ucp_rails_clock() <= UCP_RAILS_RETRY_MSEC)) {
        return;
    }
    unsigned count = 1;
    for (unsigned i = 0; i < conn->num_places; i++) {
        count += ucp_conn_lane_at(conn, i) != NULL && ucp_lane_is_rail(ucp_conn_lane_at(conn, i));
    }
    conn->rails.are_open = true;
    while (conn->ep->address != NULL && conn->lane->key.path != UCP_PATH_FORWARDED &&
           count < wanted && ucp_route_next(conn->worker, conn->ep->address, &route)) {
        if (route.iface->transport != main->transport) {
            continue;
        }
        nearest = (unsigned)ucs_min(nearest, route.distance);
        if (route.distance - nearest < UCT_DISTANCE_STEP &&
            route.iface->bandwidth >= UCP_RAILS_MIN_SPEED * main->bandwidth &&
            !ucp_conn_shares_device(conn, &route)) {
            uct_lane_t *lane = ucp_conn_open_lane(
                conn, &route, ucp_conn_channel(conn, count) | ucp_rails_era_bits(conn));
            if (lane != NULL) {
                lane->patience = UCP_LINK_PATIENCE;
                count++;
            }
        }
    }
}

void ucp_rails_accept(ucp_worker_t *worker, uct_lane_t *lane)
{
    ucp_conn_t *conn = ucp_conn_find(worker, &lane->key);

    if (conn != NULL && conn->lane != NULL &&
        (lane->key.channel & UCP_CHANNEL_ERA_MASK) == ucp_rails_era_bits(conn)) {
        lane->patience = UCP_LINK_PATIENCE;
        ucp_link_report_working(conn, lane);
        ucp_conn_accept_lane(conn, lane);
    } else {
        ucp_lane_discard(lane);
    }
}

static void ucp_rails_retry_later(ucp_conn_t *conn)
{
    conn->rails.are_open = false;
    conn->rails.retry_at = ucp_rails_clock() + UCP_RAILS_RETRY_MSEC;
}

void ucp_rails_renew(ucp_conn_t *conn, uint32_t era)
{
    conn->rails.era = era;
    ucp_rails_retry_later(conn);
    for (unsigned i = 0; i < conn->num_places; i++) {
        if (ucp_conn_lane_at(conn, i) != NULL && ucp_lane_is_rail(ucp_conn_lane_at(conn, i))) {
            ucp_conn_retire_lane(conn, ucp_conn_lane_at(conn, i));
        }
    }
    ucp_conn_need_attention(conn);
}

/* The upper half of an era belongs to the main lane. */
static void ucp_rails_start_era(ucp_conn_t *conn)
{
    ucp_rails_renew(conn, (conn->rails.era & ~UINT16_MAX) | (uint16_t)(conn->rails.era + 1));
}

void ucp_rails_on_failed(ucp_conn_t *conn, uct_lane_t *lane, ucs_status_t status)
{
    if (status == UCS_ERR_UNREACHABLE) {
        ucs_diag("a rail over %s/%s is left out: %s", uct_lane_resource(lane)->transport,
                 uct_lane_resource(lane)->device, uct_lane_trouble(lane, "no answer"));
        ucp_conn_retire_lane(conn, lane); /* it has carried nothing, and nothing was lent on it */
        ucp_rails_retry_later(conn);
        return;
    }
    if (status != UCS_ERR_CONNECTION_RESET && conn->lane != NULL) {
        ucp_link_report_lost(conn, lane, conn->lane);
    }
    ucp_rails_start_era(conn);
}

static bool ucp_request_was_cut_short(const ucp_request_t *request)
{
    return request->comp.count == 0 && request->comp.status != UCS_OK &&
           request->after_drain != NULL;
}

static void ucp_rails_repeat(ucp_conn_t *conn)
{
    ucp_conn_raise(conn, UCP_EVENT_RENEWED);
    ucp_conn_revisit(conn, ucp_request_was_cut_short, ucp_request_on_drained);
}

void ucp_rails_progress(ucp_conn_t *conn)
{
    ucp_rails_t *rails = &conn->rails;

    if ((rails->peer_era ^ rails->era) <= UINT16_MAX &&
        (int16_t)(rails->peer_era - rails->era) > 0) {
        ucp_rails_renew(conn, rails->peer_era);
    }
    if (rails->told_era != rails->era && conn->retired == 0 && !rails->keeps_old_lane) {
        rails->told_era  = rails->era;
        conn->notice_due = true;
    }
    if (ucp_rails_are_agreed(rails) && rails->repeated_era != rails->era) {
        rails->repeated_era = rails->era;
        ucp_rails_repeat(conn);
    }
}

bool ucp_rails_may_repeat(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (conn->status != UCS_OK) {
        return false;
    }
    if (request->era != conn->rails.era) {
        return conn->rails.repeated_era == conn->rails.era;
    }
    if (conn->num_lanes > 1 || conn->failover != NULL) {
        ucp_rails_start_era(conn);
    } else {
        ucp_conn_fail(conn, request->comp.status);
    }
    return false;
}

void ucp_link_report_lost(ucp_conn_t *conn, const uct_lane_t *lane, const uct_lane_t *successor)
{
    bool is_news = conn->rails.lost != 1 + lane->iface->index;

    if (conn->rails.lost != 0) {
        conn->worker->lost_links[conn->rails.lost - 1]--;
    }
    conn->rails.lost = 1 + lane->iface->index;
    if (conn->worker->lost_links[lane->iface->index]++ == 0 && is_news) {
        ucs_warn("lost the link to a peer over %s/%s (%s): %s/%s takes over",
                 uct_lane_resource(lane)->transport, uct_lane_resource(lane)->device,
                 uct_lane_trouble(lane, "it went silent"), uct_lane_resource(successor)->transport,
                 uct_lane_resource(successor)->device);
    }
}

void ucp_link_report_working(ucp_conn_t *conn, const uct_lane_t *lane)
{
    if (conn->rails.lost == 1 + lane->iface->index) {
        conn->rails.lost = 0;
        if (--conn->worker->lost_links[lane->iface->index] == 0) {
            ucs_warn("the link over %s/%s is back", uct_lane_resource(lane)->transport,
                     uct_lane_resource(lane)->device);
        }
    }
}
