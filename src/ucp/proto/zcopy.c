#include "zcopy.h"

#include <ucp/gpu/direct.h>

typedef struct {
    uct_lane_t *lane;
    const ucp_wire_key_t *key;
} ucp_rail_t;

/* Under failover, other main lanes come and go with no new era. */
static bool ucp_lane_may_zcopy(const ucp_conn_t *conn, const uct_lane_t *lane, bool is_put)
{
    return conn->failover == NULL || ucp_lane_is_rail(lane) ||
           (lane == conn->lane && !(is_put && conn->rails.awaits_answer));
}

static unsigned ucp_zcopy_find_rails(const ucp_conn_t *conn, const ucp_zcopy_t *zcopy,
                                     ucp_rail_t *rails)
{
    unsigned cap   = zcopy->is_put ? UCT_LANE_CAP_PUT : UCT_LANE_CAP_GET;
    unsigned count = 0;

    for (unsigned k = 0;
         k < zcopy->num_keys && count < ucs_min(ucs_max(zcopy->max_rails, 1), UCP_MAX_RAILS); k++) {
        for (unsigned i = 0; i < conn->num_places; i++) {
            uct_lane_t *lane = ucp_conn_live_lane(conn, i);
            if (lane != NULL && (lane->caps & cap) &&
                ucp_lane_may_zcopy(conn, lane, zcopy->is_put) &&
                lane->peer_domain_id == zcopy->keys[k].domain_id) {
                rails[count++] = (ucp_rail_t){lane, &zcopy->keys[k]};
                break;
            }
        }
    }
    return count;
}

/* Each rail takes a share by its speed. */
static size_t ucp_zcopy_stripe(const ucp_rail_t *rails, unsigned count, const uct_lane_t *lane,
                               size_t length)
{
    double total = 0;

    if (count == 1) {
        return length;
    }
    for (unsigned i = 0; i < count; i++) {
        total += rails[i].lane->iface->bandwidth;
    }
    size_t share = (size_t)((double)length * (lane->iface->bandwidth / total));
    return ucs_max(ucs_align_up(share + 1, UCS_CACHE_LINE), UCP_MIN_STRIPE);
}

ucs_status_t ucp_zcopy_advance(ucp_request_t *request, const ucp_zcopy_t *zcopy)
{
    ucp_data_t *data = &request->data;
    ucp_rail_t rails[UCP_MAX_RAILS];
    unsigned count   = request->era == request->conn->rails.era
                           ? ucp_zcopy_find_rails(request->conn, zcopy, rails)
                           : 0;
    unsigned refused = 0;

    request->flags |= UCP_REQUEST_REPEATABLE;
    if (count == 0 && request->comp.status == UCS_OK) {
        /* What was posted on a lane that is lost may still land, so the repeat must wait. */
        request->comp.status =
            data->offset > 0 && (request->era != request->conn->rails.era ||
                                 request->conn->failed != 0 || request->conn->failover != NULL)
                ? UCS_ERR_CANCELED
                : UCS_ERR_UNSUPPORTED;
    }
    while (count > 0 && ucp_data_left(data) > 0 && request->comp.status == UCS_OK) {
        const ucp_rail_t *rail           = &rails[request->next_lane++ % count];
        const uct_transport_t *transport = rail->lane->iface->transport;
        size_t stripe                    = ucp_zcopy_stripe(rails, count, rail->lane, data->length);
        uct_rma_t rma                    = {data->buffer + data->offset,
                                            ucs_min(ucp_data_left(data), ucs_min(stripe, rail->lane->max_rma)),
                                            {rail->key->address + data->offset, rail->key->key},
                                            ucp_zcopy_local(zcopy->memh, data, rail->lane, zcopy->is_put)};
        if (ucs_unlikely(data->kind == UCP_DATA_DEVICE) &&
            !ucp_gpu_register(request, rail->lane, zcopy->is_put, &rma.local)) {
            request->comp.status = UCS_ERR_UNSUPPORTED;
            break;
        }
        ucs_status_t status =
            ucp_request_posted(request, (zcopy->is_put ? transport->put : transport->get)(
                                            rail->lane, &rma, ucp_request_post(request)));
        if (status == UCS_OK) {
            data->offset += rma.length;
            refused = 0;
            ucp_link_report_working(request->conn, rail->lane);
        } else if (status != UCS_ERR_NO_RESOURCE) {
            request->comp.status = status;
        } else if (++refused == count) {
            return status;
        }
    }
    return UCS_OK;
}

bool ucp_zcopy_was_refused(ucp_request_t *request)
{
    request->flags &= ~UCP_REQUEST_REPEATABLE;
    if (request->comp.status == UCS_OK) {
        return false;
    }
    request->comp.status = UCS_OK;
    request->data.offset = 0;
    return true;
}

void ucp_zcopy_lend(ucp_request_t *request, ucp_wire_offer_t *offer, unsigned access)
{
    const ucp_conn_t *conn = request->conn;

    ucp_request_take_back(request, NULL); /* from an earlier try */
    for (uint8_t i = 0; i < conn->num_places && offer->num_keys < UCP_MAX_RAILS; i++) {
        uct_lane_t *lane = ucp_conn_live_lane(conn, i);
        uct_mem_t plain  = {(uintptr_t)request->data.buffer, 0};
        uct_mem_t *mem   = &plain;
        /* A rail that has yet to connect may be left out, with no new era to void its keys. */
        if (lane == NULL || lane->iface->transport->get == NULL ||
            (lane->caps == 0 && ucp_lane_is_rail(lane)) ||
            !ucp_lane_may_zcopy(conn, lane, access & UCT_ACCESS_WRITE) ||
            ucp_wire_offer_has_domain(offer, lane->iface->domain->id)) {
            continue;
        }
        if (lane->iface->transport->lend != NULL) {
            if (lane->iface->transport->lend(lane, request->data.buffer, request->data.length,
                                             access, &mem) != UCS_OK) {
                continue;
            }
            request->lent_lanes[request->num_lent] = i;
            request->lent[request->num_lent++]     = mem;
        }
        offer->keys[offer->num_keys++] =
            (ucp_wire_key_t){lane->iface->domain->id, mem->address, mem->key};
    }
}
