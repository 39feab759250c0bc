/* A connection's set of lanes, and the channels that name them. */
#include "conn.h"

#include <stdlib.h>

uint8_t ucp_conn_lane_bit(const ucp_conn_t *conn, const uct_lane_t *lane)
{
    for (unsigned i = 0; i < conn->num_places; i++) {
        if (ucp_conn_lane_at(conn, i) == lane) {
            return (uint8_t)UCS_BIT(i);
        }
    }
    return 0;
}

void ucp_lane_discard(uct_lane_t *lane)
{
    lane->owner = NULL;
    lane->iface->transport->lane_close(lane);
}

static uct_lane_t **ucp_conn_place(ucp_conn_t *conn, uint8_t bit)
{
    return conn->num_places == 1 ? &conn->only_place : &conn->places[__builtin_ctz(bit)];
}

static void ucp_conn_add_places(ucp_conn_t *conn)
{
    uct_lane_t **places = calloc(UCP_MAX_LANES, sizeof(uct_lane_t *));

    if (places != NULL) {
        places[0]        = conn->only_place;
        conn->places     = places;
        conn->num_places = UCP_MAX_LANES;
    }
}

bool ucp_conn_add_lane(ucp_conn_t *conn, uct_lane_t *lane)
{
    if (conn->num_places == 1 && conn->num_lanes == 1) {
        ucp_conn_add_places(conn);
    }
    uint8_t bit = ucp_conn_lane_bit(conn, NULL);
    if (bit == 0) {
        ucp_lane_discard(lane);
        return false;
    }
    *ucp_conn_place(conn, bit) = lane;
    conn->num_lanes++;
    lane->owner   = conn;
    lane->landing = NULL;
    ucp_conn_configure(conn);
    return true;
}

void ucp_conn_remove_lane(ucp_conn_t *conn, const uct_lane_t *lane)
{
    uint8_t bit = ucp_conn_lane_bit(conn, lane);

    *ucp_conn_place(conn, bit) = NULL;
    conn->num_lanes--;
    conn->accepted &= ~bit;
    conn->failed &= ~bit;
    conn->retired &= ~bit;
}

void ucp_conn_retire_lane(ucp_conn_t *conn, uct_lane_t *lane)
{
    uint8_t bit = ucp_conn_lane_bit(conn, lane);

    if (!(conn->retired & bit)) {
        conn->retired |= bit;
        conn->failed |= bit;
        lane->iface->transport->lane_close(lane);
    }
}

static unsigned ucp_serial_shift(uint64_t worker_id, uint64_t other_id)
{
    return UCP_CHANNEL_SERIAL_SHIFT + (worker_id > other_id ? UCP_CHANNEL_SERIAL_BITS : 0);
}

uint64_t ucp_conn_channel(const ucp_conn_t *conn, uint64_t rail)
{
    const ucp_ep_t *ep = conn->ep;
    uint64_t id        = conn->worker->uct.id;
    uint64_t serials   = (uint64_t)conn->serial << ucp_serial_shift(id, ep->peer_id) |
                       (uint64_t)(conn->peer_serial & UCP_CHANNEL_SERIAL_MAX)
                           << ucp_serial_shift(ep->peer_id, id);

    return ep->channel | rail << UCP_CHANNEL_RAIL_SHIFT |
           (ep->channel & UCP_CHANNEL_CLIENT_SERVER ? 0 : serials);
}

uint64_t ucp_channel_base(uint64_t channel)
{
    return channel & UCP_CHANNEL_CLIENT_SERVER
               ? channel & ~(UCP_CHANNEL_RAIL_MASK | UCP_CHANNEL_ERA_MASK)
               : (uint32_t)channel;
}

static uint16_t ucp_channel_serial(uint64_t channel, uint64_t worker_id, uint64_t other_id)
{
    return channel >> ucp_serial_shift(worker_id, other_id) & UCP_CHANNEL_SERIAL_MAX;
}

bool ucp_channel_names_us(const ucp_worker_t *worker, const uct_lane_key_t *key)
{
    return (key->channel & UCP_CHANNEL_CLIENT_SERVER) ||
           ucp_channel_serial(key->channel, worker->uct.id, key->worker_id) != 0;
}

ucp_conn_t *ucp_conn_find(const ucp_worker_t *worker, const uct_lane_key_t *key)
{
    uint16_t ours      = ucp_channel_serial(key->channel, worker->uct.id, key->worker_id);
    uint16_t theirs    = ucp_channel_serial(key->channel, key->worker_id, worker->uct.id);
    const ucp_ep_t *ep = NULL;

    while ((ep = ucp_ep_next(worker, key->worker_id, ucp_channel_base(key->channel), ep)) != NULL) {
        if (ucp_ep_is_used(ep) && ep->conn->status == UCS_OK &&
            ((key->channel & UCP_CHANNEL_CLIENT_SERVER) ||
             (ours != 0 ? ours == ep->conn->serial : theirs == ep->conn->peer_serial))) {
            return ep->conn;
        }
    }
    return NULL;
}
