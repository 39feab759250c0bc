#include "conn.h"
#include "route.h"

#include <ucp/cm/cm.h>
#include <ucp/stream/stream.h>

#include <stdlib.h>

/* A peer that was lost has most likely died, and one that parted in order may well come back. */
#define UCP_MAX_LOST_PEERS   1024
#define UCP_MAX_CLOSED_PEERS 65536

typedef struct {
    ucs_hash_node_t node;
    uint64_t next_channel;
    size_t endpoints;         /* numbered ones that still exist */
    ucp_former_peers_t *list; /* once there are none */
    ucs_list_t link;
} ucp_peer_t;

/* A server knows its client's channel before it knows the client's worker. */
static uint64_t ucp_ep_key(uint64_t peer_id, uint64_t channel)
{
    return channel & UCP_CHANNEL_CLIENT_SERVER ? channel : peer_id + channel;
}

static ucp_ep_t *ucp_ep_search(const ucp_worker_t *worker, uint64_t peer_id, uint64_t channel,
                               unsigned mask, unsigned flags)
{
    ucs_hash_node_t *oldest = ucs_hash_find(&worker->eps, ucp_ep_key(peer_id, channel));

    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        ucp_ep_t *ep = ucs_container_of(node, ucp_ep_t, node);
        if (ep->channel == channel && (ep->flags & mask) == flags) {
            return ep;
        }
    }
    return NULL;
}

ucp_ep_t *ucp_ep_find(const ucp_worker_t *worker, uint64_t peer_id, uint64_t channel)
{
    return ucp_ep_search(worker, peer_id, channel, UCP_EP_UNPAIRED, 0);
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

static void ucp_ep_release(ucs_hash_node_t *node, void *arg)
{
    ucp_ep_t *ep = ucs_container_of(node, ucp_ep_t, node);

    if (ucp_ep_is_used(ep)) {
        ucp_conn_free(ep->conn);
    }
    free(ep->address);
    free(ep->name);
    free(ep);
}

static void ucp_peer_unlist(ucp_peer_t *peer)
{
    ucs_list_del(&peer->link);
    peer->list->count--;
}

/* The endpoint has been closed, so its peer has a record. */
static void ucp_peer_drop_endpoint(const ucp_ep_t *ep)
{
    ucp_worker_t *worker = ep->worker;
    ucp_peer_t *peer     = (ucp_peer_t *)ucs_hash_find(&worker->peers, ep->peer_id);
    bool is_lost         = ep->conn->status != UCS_OK && ep->conn->status != UCS_ERR_NOT_CONNECTED;

    if (--peer->endpoints > 0) {
        return;
    }
    peer->list = is_lost ? &worker->lost_peers : &worker->closed_peers;
    ucs_list_add_tail(&peer->list->peers, &peer->link);
    if (++peer->list->count > (is_lost ? UCP_MAX_LOST_PEERS : UCP_MAX_CLOSED_PEERS)) {
        ucp_peer_t *oldest = ucs_list_first(&peer->list->peers, ucp_peer_t, link);
        ucp_peer_unlist(oldest);
        ucs_hash_remove(&worker->peers, &oldest->node);
        free(oldest);
    }
}

void ucp_ep_free(ucp_ep_t *ep)
{
    if (ep->flags & UCP_EP_NUMBERED) {
        ucp_peer_drop_endpoint(ep);
    }
    ucs_hash_remove(&ep->worker->eps, &ep->node);
    ucp_ep_release(&ep->node, NULL);
}

static void ucp_peer_release(ucs_hash_node_t *node, void *arg)
{
    free(node);
}

void ucp_ep_free_all(ucp_worker_t *worker)
{
    ucs_hash_drain(&worker->eps, ucp_ep_release, NULL);
    ucs_hash_drain(&worker->peers, ucp_peer_release, NULL);
    ucs_hash_cleanup(&worker->eps);
    ucs_hash_cleanup(&worker->peers);
}

static bool ucp_ep_owns_first(const ucp_worker_t *worker, uint64_t peer_id)
{
    return ucp_ep_search(worker, peer_id, 0, UCP_EP_OWNED, UCP_EP_OWNED) != NULL;
}

/* The usual single endpoint to a peer needs no record: it stands for itself while it is open. */
static ucp_peer_t *ucp_peer_record(ucp_worker_t *worker, uint64_t peer_id)
{
    ucp_peer_t *peer = (ucp_peer_t *)ucs_hash_find(&worker->peers, peer_id);

    if (peer == NULL && ucp_ep_owns_first(worker, peer_id) &&
        (peer = malloc(sizeof(*peer))) != NULL) {
        *peer = (ucp_peer_t){.next_channel = 1, .endpoints = 1};
        ucs_hash_insert(&worker->peers, &peer->node, peer_id);
    }
    return peer;
}

ucs_status_t ucp_ep_disown(ucp_ep_t *ep)
{
    if (ep->channel == 0 && (ep->flags & UCP_EP_OWNED) &&
        ucp_peer_record(ep->worker, ep->peer_id) == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ep->flags = (ep->flags & ~UCP_EP_OWNED) | UCP_EP_CLOSED;
    return UCS_OK;
}

static bool ucp_ep_may_be_adopted(const ucp_ep_t *ep)
{
    if (ep->flags & (UCP_EP_UNPAIRED | UCP_EP_CLOSED)) {
        return false;
    }
    const ucp_peer_t *peer = (ucp_peer_t *)ucs_hash_find(&ep->worker->peers, ep->peer_id);
    return peer != NULL ? ep->channel >= peer->next_channel
                        : ep->channel > 0 || !ucp_ep_owns_first(ep->worker, ep->peer_id);
}

bool ucp_ep_awaits_owner(const ucp_ep_t *ep)
{
    return !ucs_list_is_empty(&ep->conn->stream_data) && ucp_ep_may_be_adopted(ep);
}

bool ucp_ep_is_spent(const ucp_ep_t *ep)
{
    return !(ep->flags & UCP_EP_OWNED) && !ucp_ep_may_be_adopted(ep);
}

ucs_status_t ucp_ep_set_address(ucp_ep_t *ep, const ucp_address_body_t *body, size_t length)
{
    ep->address = malloc(length);
    if (ep->address == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    memcpy(ep->address, body, length);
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

static ucs_status_t ucp_ep_create_by_address(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                             ucp_ep_t **ep_p)
{
    unsigned flags    = ucp_field(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0);
    ucp_route_t route = {0};
    const ucp_address_body_t *body;
    size_t length;
    ucs_status_t status = ucp_address_open(params->address, &body, &length);

    if (status != UCS_OK) {
        return status;
    }
    if (!ucp_route_next(worker, body, &route)) {
        char why[1024];
        ucp_route_explain(worker, body, NULL, why, sizeof(why));
        ucs_error(
            "no transport reaches this peer, check UCX_TLS and UCX_NET_DEVICES at both ends: %s",
            why);
        return UCS_ERR_UNREACHABLE;
    }
    if ((flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK) && body->worker_id == worker->uct.id) {
        ucs_error("UCP_EP_PARAMS_FLAGS_NO_LOOPBACK is not supported: use two workers");
        return UCS_ERR_UNSUPPORTED;
    }
    ucp_peer_t *peer = ucp_peer_record(worker, body->worker_id);
    uint64_t channel = peer != NULL ? peer->next_channel : 0;
    ucp_ep_t *ep     = ucp_ep_find(worker, body->worker_id, channel);
    if (peer == NULL && ucp_ep_owns_first(worker, body->worker_id)) {
        return UCS_ERR_NO_MEMORY; /* for the record */
    }
    if (ep != NULL &&
        ((ep->flags & UCP_EP_CLOSED) || (ep->conn->notice_flags & UCP_NOTICE_CLOSED))) {
        ep->flags |= UCP_EP_UNPAIRED;
        ep = NULL;
    }
    if (ep == NULL && (ep = ucp_ep_new(worker, body->worker_id, channel)) == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    status = ucp_ep_set_address(ep, body, length);
    if (status != UCS_OK) {
        if (!ucp_ep_is_used(ep)) {
            ucp_ep_free(ep);
        }
        return status;
    }
    if (peer != NULL) {
        peer->next_channel++;
        if (peer->endpoints++ == 0) {
            ucp_peer_unlist(peer);
        }
    }
    ep->flags |= UCP_EP_NUMBERED;
    *ep_p = ep;
    return UCS_OK;
}

void ucp_ep_configure(ucp_ep_t *ep, const ucp_ep_params_t *params)
{
    if (params->field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLER) {
        ep->err_handler = params->err_handler;
    }
    if (params->field_mask & UCP_EP_PARAM_FIELD_USER_DATA) {
        ep->user_data = params->user_data;
        /* Stock UCX keeps the two in one place, and clients count on that. */
        if (ep->err_handler.arg == NULL) {
            ep->err_handler.arg = params->user_data;
        }
    }
    if ((params->field_mask & UCP_EP_PARAM_FIELD_NAME) && params->name != NULL) {
        free(ep->name);
        ep->name = strndup(params->name, UCP_ENTITY_NAME_MAX - 1);
    }
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    ucp_err_handling_mode_t mode = ucp_field(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode,
                                             UCP_ERR_HANDLING_MODE_NONE);
    ucs_status_t status          = UCS_ERR_INVALID_PARAM;
    ucp_ep_t *ep                 = NULL;

    UCP_WORKER_GUARD(worker);
    if (mode > UCP_ERR_HANDLING_MODE_FAILOVER) {
        ucs_error("%d is no error handling mode", mode);
    } else if (params->field_mask & UCP_EP_PARAM_FIELD_CONN_REQUEST) {
        status = ucp_cm_accept(worker, params->conn_request, &ep);
    } else if ((params->field_mask & UCP_EP_PARAM_FIELD_SOCK_ADDR) &&
               ((ucp_field(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) &
                 UCP_EP_PARAMS_FLAGS_CLIENT_SERVER) ||
                !(params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS))) {
        status = ucp_cm_connect(worker, params, &ep);
    } else if (params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) {
        status = ucp_ep_create_by_address(worker, params, &ep);
    } else {
        ucs_error("ucp_ep_create needs a worker address, a socket address or a connection request");
    }
    if (status != UCS_OK) {
        return status;
    }
    ep->flags |= UCP_EP_OWNED | (mode != UCP_ERR_HANDLING_MODE_NONE ? UCP_EP_WATCHED : 0);
    ucp_ep_configure(ep, params);
    if (ucp_ep_is_used(ep)) {
        ucp_conn_notify(ep->conn, ep->flags & UCP_EP_WATCHED ? UCP_NOTICE_WATCHED : 0, 0);
        ucp_conn_watch(ep->conn);
        ucp_conn_refresh(ep->conn);
        ucp_stream_update_ready(ep->conn);
    }
    /* Only a lane can tell a handler that the peer has died. */
    if ((ep->flags & UCP_EP_WATCHED) && ep->err_handler.cb != NULL) {
        ucp_ep_open(ep);
    }
    *ep_p = ep;
    return UCS_OK;
}
