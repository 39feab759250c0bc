/* Routes: the pairs of ifaces, ours and a peer's, that a lane might join. */
#ifndef UCP_CORE_ROUTE_H_
#define UCP_CORE_ROUTE_H_

#include "address.h"

typedef struct {
    uint64_t rank; /* the best is lowest, and never 0; both ends rank alike */
    unsigned distance;
    uct_iface_t *iface;
    uct_peer_t peer;
} ucp_route_t;

/* Steps to the best route that ranks after route->rank. */
bool ucp_route_next(const ucp_worker_t *worker, const ucp_address_body_t *address,
                    ucp_route_t *route);

/* Says why each of our ifaces before `chosen`, or each of all, leads nowhere. */
void ucp_route_explain(const ucp_worker_t *worker, const ucp_address_body_t *address,
                       const uct_iface_t *chosen, char *text, size_t size);

/* What UCX_RNDV_THRESH says for this peer. `address` may be NULL. */
uint64_t ucp_rndv_setting(const ucp_worker_t *worker, const uct_iface_t *iface,
                          const ucp_address_body_t *address);

/* Unless the user has set the threshold, it is `at_least` that. */
size_t ucp_rndv_threshold(const ucp_worker_t *worker, const uct_iface_t *iface,
                          const ucp_address_body_t *address, size_t at_least);

UCS_INLINE size_t ucp_zcopy_threshold(const ucp_worker_t *worker, const uct_iface_t *iface)
{
    uint64_t threshold = worker->context->config.zcopy_thresh;

    return threshold == UCS_OPTION_AUTO ? iface->rma_threshold : threshold;
}

#endif
