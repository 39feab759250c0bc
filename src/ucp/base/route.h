/* Routes: the pairs of ifaces, ours and a peer's, that a lane might join. */
#ifndef UCP_BASE_ROUTE_H_
#define UCP_BASE_ROUTE_H_

#include "address.h"

typedef struct {
    uint64_t rank; /* the best is lowest, and never 0; both ends rank alike */
    unsigned distance;
    uint8_t path;
    uct_iface_t *iface;
    uct_peer_t peer;
} ucp_route_t;

/* Steps to the best route that ranks after route->rank. */
bool ucp_route_next(const ucp_worker_t *worker, const ucp_address_body_t *address,
                    ucp_route_t *route);

/* Says why each of our ifaces before `chosen`, or each of all, leads nowhere. */
void ucp_route_explain(const ucp_worker_t *worker, const ucp_address_body_t *address,
                       const uct_iface_t *chosen, char *text, size_t size);

#endif
