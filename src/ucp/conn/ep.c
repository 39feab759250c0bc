/* A worker's table of endpoints. */
#include "conn.h"

#include <ucs/host/random.h>

#include <stdlib.h>

/* A reply endpoint outlives its peer by this many others. */
#define UCP_MAX_DEPARTED_EPS 65536

uint64_t ucp_channel_random(void)
{
    return (ucs_random() & ~(UCP_CHANNEL_RAIL_MASK | UCP_CHANNEL_ERA_MASK)) |
           UCP_CHANNEL_CLIENT_SERVER;
}

/* A server knows its client's channel before it knows the client's worker. */
static uint64_t ucp_ep_key(uint64_t peer_id, uint64_t channel)
{
    return channel & UCP_CHANNEL_CLIENT_SERVER ? channel : peer_id + channel;
}

ucp_ep_t *ucp_ep_next(const ucp_worker_t *worker, uint64_t peer_id, uint64_t channel,
                      const ucp_ep_t *last)
{
    ucs_hash_node_t *oldest = ucs_hash_find(&worker->eps, ucp_ep_key(peer_id, channel));

    for (ucs_hash_node_t *node = last == NULL ? oldest : ucs_hash_next(oldest, &last->node);
         node != NULL; node    = ucs_hash_next(oldest, node)) {
        ucp_ep_t *ep = ucs_container_of(node, ucp_ep_t, node);
        if (ep->channel == channel) {
            return ep;
        }
    }
    return NULL;
}

ucp_ep_t *ucp_ep_find(const ucp_worker_t *worker, uint64_t peer_id, uint64_t channel)
{
    ucp_ep_t *ep = NULL;

    do {
        ep = ucp_ep_next(worker, peer_id, channel, ep);
    } while (ep != NULL && (ep->flags & UCP_EP_UNPAIRED));
    return ep;
}

ucp_ep_t *ucp_ep_new(ucp_worker_t *worker, uint64_t peer_id, uint64_t channel)
{
    ucp_ep_t *ep = malloc(sizeof(*ep));

    if (ep != NULL) {
        *ep = (ucp_ep_t){.worker  = worker,
                         .conn    = (ucp_conn_t *)&ucp_conn_unused,
                         .peer_id = peer_id,
                         .channel = channel};
        ucs_hash_insert(&worker->eps, &ep->node, ucp_ep_key(peer_id, channel));
    }
    return ep;
}

static void ucp_ep_empty(ucp_ep_t *ep)
{
    if (ucp_ep_is_used(ep)) {
        ucp_conn_free(ep->conn);
    }
    free(ep->address);
    free(ep->name);
}

static void ucp_ep_release(ucs_hash_node_t *node, void *arg)
{
    ucp_ep_t *ep = ucs_container_of(node, ucp_ep_t, node);

    ucp_ep_empty(ep);
    free(ep);
}

void ucp_ep_free(ucp_ep_t *ep)
{
    if (ep->flags & UCP_EP_DEPARTED) {
        ucs_list_del(&ep->node.same_key);
        ep->worker->departed_eps.count--;
    } else {
        ucs_hash_remove(&ep->worker->eps, &ep->node);
        ucp_peer_drop_endpoint(ep);
    }
    ucp_ep_release(&ep->node, NULL);
}

void ucp_ep_depart(ucp_ep_t *ep)
{
    ucp_former_t *departed = &ep->worker->departed_eps;

    ucs_hash_remove(&ep->worker->eps, &ep->node);
    ucp_ep_empty(ep);
    *ep = (ucp_ep_t){.worker = ep->worker,
                     .conn   = (ucp_conn_t *)&ucp_conn_unused,
                     .flags  = UCP_EP_DEPARTED | UCP_EP_UNPAIRED};
    ucs_list_add_tail(&departed->list, &ep->node.same_key);
    if (++departed->count > departed->limit) {
        ucp_ep_free(ucs_list_first(&departed->list, ucp_ep_t, node.same_key));
    }
}

void ucp_eps_init(ucp_worker_t *worker)
{
    ucs_hash_init(&worker->eps);
    ucs_hash_init(&worker->peers);
    ucs_list_init(&worker->former_peers.list);
    ucs_list_init(&worker->departed_eps.list);
    worker->departed_eps.limit = UCP_MAX_DEPARTED_EPS;
}

void ucp_eps_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each(ucp_ep_t, ep, &worker->departed_eps.list, node.same_key) {
        ucp_ep_free(ep);
    }
    ucs_hash_drain(&worker->eps, ucp_ep_release, NULL);
    ucs_hash_cleanup(&worker->eps);
    ucp_peers_cleanup(worker);
}

ucs_status_t ucp_ep_set_address(ucp_ep_t *ep, const ucp_address_body_t *body, size_t length)
{
    void *copy = malloc(length);

    if (copy == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    free(ep->address);
    ep->address = memcpy(copy, body, length);
    ep->peer_id = body->worker_id;
    return UCS_OK;
}

const uct_iface_t *ucp_ep_iface(const ucp_ep_t *ep)
{
    ucp_route_t route = {0};

    if (ep->conn->lane != NULL) {
        return ep->conn->lane->iface;
    }
    return ep->address != NULL && ucp_route_next(ep->worker, ep->address, &route) ? route.iface
                                                                                  : NULL;
}

void ucp_ep_configure(ucp_ep_t *ep, const ucp_ep_params_t *params)
{
    if (params->field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLER) {
        ep->on_error  = params->err_handler.cb;
        ep->user_data = params->err_handler.arg != NULL ? params->err_handler.arg : ep->user_data;
    }
    if (params->field_mask & UCP_EP_PARAM_FIELD_USER_DATA) {
        ep->user_data = params->user_data;
    }
    if ((params->field_mask & UCP_EP_PARAM_FIELD_NAME) && params->name != NULL) {
        free(ep->name);
        ep->name = strndup(params->name, UCP_ENTITY_NAME_MAX - 1);
    }
}
