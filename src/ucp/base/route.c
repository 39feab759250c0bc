#include "route.h"

#include <string.h>

#define UCP_MAX_PATHS 16

static uct_peer_t ucp_route_peer(const ucp_address_body_t *address,
                                 const ucp_address_entry_t *entry)
{
    return (uct_peer_t){address->worker_id, address->secret, address->host_id,
                        entry->bytes,       entry->length,   entry->iface_index};
}

bool ucp_route_next(const ucp_worker_t *worker, const ucp_address_body_t *address,
                    ucp_route_t *route)
{
    ucp_route_t best = {.rank = UINT64_MAX};
    uint64_t group   = 0;
    const char *why;

    for (unsigned i = 0; i < worker->num_ifaces; i++) {
        uct_iface_t *iface               = worker->ifaces[i];
        const uct_transport_t *transport = iface->transport;
        const ucp_address_entry_t *entry = (const ucp_address_entry_t *)address->entries;
        group += i == 0 || transport != worker->ifaces[i - 1]->transport;
        for (unsigned j = 0; j < address->num_entries; j++, entry = ucp_address_next(entry)) {
            uct_peer_t peer = ucp_route_peer(address, entry);
            unsigned paths =
                entry->wire_id == transport->wire_id ? transport->reachable(iface, &peer, &why) : 0;
            if (paths == 0) {
                continue;
            }
            unsigned distance = transport->distance == NULL ? 0 : transport->distance(iface, &peer);
            uint64_t pair     = worker->uct.id < address->worker_id
                                    ? iface->index << 8 | peer.iface_index
                                    : peer.iface_index << 8 | iface->index;
            for (uint64_t path = 0; path < ucs_min(paths, UCP_MAX_PATHS); path++) {
                uint64_t rank = group << 52 | (uint64_t)distance << 20 | path << 16 | pair;
                if (rank > route->rank && rank < best.rank) {
                    best = (ucp_route_t){rank, distance, (uint8_t)path, iface, peer};
                }
            }
        }
    }
    if (best.iface != NULL) {
        *route = best;
    }
    return best.iface != NULL;
}

void ucp_route_explain(const ucp_worker_t *worker, const ucp_address_body_t *address,
                       const uct_iface_t *chosen, char *text, size_t size)
{
    *text = '\0';
    for (unsigned i = 0; i < worker->num_ifaces && worker->ifaces[i] != chosen; i++) {
        const uct_iface_t *iface         = worker->ifaces[i];
        const uct_resource_t *resource   = iface->domain->resources;
        const ucp_address_entry_t *entry = (const ucp_address_entry_t *)address->entries;
        const char *why                  = "the peer does not offer it";
        for (unsigned j = 0; j < address->num_entries; j++, entry = ucp_address_next(entry)) {
            uct_peer_t peer = ucp_route_peer(address, entry);
            if (entry->wire_id == iface->transport->wire_id &&
                iface->transport->reachable(iface, &peer, &why) > 0) {
                why = "it failed to connect, or is further away";
                break;
            }
        }
        size_t used = strlen(text);
        snprintf(text + used, size - used, "%s%s/%s: %s", used > 0 ? "; " : "", resource->transport,
                 resource->device, why);
    }
}
