/* Numbering the endpoints to each peer, so that they pair with the peer's.
 *
 * The count must last for as long as the peer does, and a server meets ever more peers. So past a
 * limit the longest gone is called on: it is forgotten if nobody answers. Without streams the
 * pairing does not matter, and it is forgotten unasked. */
#include "conn.h"

#include <stdlib.h>

#define UCP_FORMER_PEERS 1024 /* that are kept whether or not they live */

typedef struct {
    ucs_hash_node_t node;
    uint32_t next_channel;
    uint32_t endpoints; /* numbered ones that still exist */
    ucs_list_t link;    /* once there are none */
    ucp_address_body_t *address;
} ucp_peer_t;

static ucp_peer_t *ucp_peer_find(const ucp_worker_t *worker, uint64_t peer_id)
{
    return (ucp_peer_t *)ucs_hash_find(&worker->peers, peer_id);
}

static void ucp_peer_release(ucs_hash_node_t *node, void *arg)
{
    free(((ucp_peer_t *)node)->address);
    free(node);
}

void ucp_peers_cleanup(ucp_worker_t *worker)
{
    ucs_hash_drain(&worker->peers, ucp_peer_release, NULL);
    ucs_hash_cleanup(&worker->peers);
}

static void ucp_peer_unlist(ucp_worker_t *worker, ucp_peer_t *peer)
{
    ucs_list_del(&peer->link);
    worker->former_peers.count--;
}

static void ucp_peer_forget(ucp_worker_t *worker, ucp_peer_t *peer)
{
    ucp_peer_unlist(worker, peer);
    ucs_hash_remove(&worker->peers, &peer->node);
    ucp_peer_release(&peer->node, NULL);
}

/* No endpoint of the peer's has this channel, so it only closes the lane. */
static void ucp_peer_probe(ucp_worker_t *worker, ucp_peer_t *peer)
{
    ucs_list_del(&peer->link);
    ucs_list_add_tail(&worker->former_peers.list, &peer->link);

    ucp_ep_t *ep =
        peer->address != NULL ? ucp_ep_new(worker, peer->node.key, ucp_channel_random()) : NULL;
    if (ep == NULL) {
        return;
    }
    ep->flags     = UCP_EP_PROBE | UCP_EP_CLOSED | UCP_EP_WATCHED;
    ep->address   = peer->address;
    peer->address = NULL;
    if (ucp_ep_open(ep) == UCS_ERR_NO_MEMORY && !ucp_ep_is_used(ep)) {
        ep->flags |= UCP_EP_REACHED;
        ucp_ep_free(ep);
    } else {
        ep->conn->is_observed = true;
        ucp_conn_need_attention(ep->conn);
    }
}

static void ucp_peer_keep_address(ucp_peer_t *peer, ucp_ep_t *ep)
{
    free(peer->address);
    peer->address = ep->address;
    ep->address   = NULL;
}

/* Each that lives makes room for two, so that few are asked again. */
static void ucp_peer_judge(ucp_ep_t *probe)
{
    ucp_worker_t *worker = probe->worker;
    ucp_former_t *former = &worker->former_peers;
    ucp_peer_t *peer     = ucp_peer_find(worker, probe->peer_id);

    if (peer == NULL || peer->endpoints > 0) {
        return;
    }
    if ((probe->flags & UCP_EP_REACHED) && probe->conn->status != UCS_ERR_UNREACHABLE) {
        ucp_peer_keep_address(peer, probe);
        former->limit += 2;
    } else {
        ucp_peer_forget(worker, peer);
        former->limit -= former->limit > 0;
    }
}

void ucp_peer_drop_endpoint(ucp_ep_t *ep)
{
    ucp_worker_t *worker = ep->worker;
    ucp_former_t *former = &worker->former_peers;
    bool has_streams     = worker->context->features & UCP_FEATURE_STREAM;

    if (ep->flags & UCP_EP_PROBE) {
        ucp_peer_judge(ep);
        return;
    }
    /* A numbered endpoint has been closed, so its peer has a record. */
    ucp_peer_t *peer = ep->flags & UCP_EP_NUMBERED ? ucp_peer_find(worker, ep->peer_id) : NULL;
    if (peer == NULL || --peer->endpoints > 0) {
        return;
    }
    if (has_streams) {
        ucp_peer_keep_address(peer, ep);
    }
    ucs_list_add_tail(&former->list, &peer->link);
    if (++former->count > UCP_FORMER_PEERS + former->limit) {
        ucp_peer_t *oldest = ucs_list_first(&former->list, ucp_peer_t, link);
        if (oldest->node.key == worker->uct.id) {
            ucs_list_del(&oldest->link);
            ucs_list_add_tail(&former->list, &oldest->link);
            oldest = ucs_list_first(&former->list, ucp_peer_t, link);
        }
        (has_streams ? ucp_peer_probe : ucp_peer_forget)(worker, oldest);
    }
}

static bool ucp_ep_owns_first(const ucp_worker_t *worker, uint64_t peer_id)
{
    const ucp_ep_t *ep = NULL;

    do {
        ep = ucp_ep_next(worker, peer_id, 0, ep);
    } while (ep != NULL && !(ep->flags & UCP_EP_OWNED));
    return ep != NULL;
}

/* The usual single endpoint to a peer needs no record: it stands for itself while it is open. */
static ucp_peer_t *ucp_peer_record(ucp_worker_t *worker, uint64_t peer_id)
{
    ucp_peer_t *peer = ucp_peer_find(worker, peer_id);

    if (peer == NULL && ucp_ep_owns_first(worker, peer_id) &&
        (peer = malloc(sizeof(*peer))) != NULL) {
        *peer = (ucp_peer_t){.next_channel = 1, .endpoints = 1};
        ucs_hash_insert(&worker->peers, &peer->node, peer_id);
    }
    return peer;
}

ucs_status_t ucp_ep_take_next(ucp_worker_t *worker, const ucp_address_body_t *body, size_t length,
                              bool is_twin, ucp_ep_t **ep_p)
{
    ucp_peer_t *peer = is_twin ? NULL : ucp_peer_record(worker, body->worker_id);
    uint64_t channel = is_twin        ? UCP_CHANNEL_TWIN | worker->next_twin
                       : peer != NULL ? peer->next_channel
                                      : 0;
    ucp_ep_t *ep     = ucp_ep_find(worker, body->worker_id, channel);

    if (channel == 0 && ucp_ep_owns_first(worker, body->worker_id)) {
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
    ucs_status_t status = ucp_ep_set_address(ep, body, length);
    if (status != UCS_OK) {
        if (!ucp_ep_is_used(ep)) {
            ucp_ep_free(ep);
        }
        return status;
    }
    if (peer != NULL) {
        peer->next_channel++;
        if (peer->endpoints++ == 0) {
            ucp_peer_unlist(worker, peer);
        }
    }
    worker->next_twin += is_twin;
    ep->flags |= is_twin ? 0 : UCP_EP_NUMBERED;
    *ep_p = ep;
    return UCS_OK;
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

bool ucp_ep_may_be_adopted(const ucp_ep_t *ep)
{
    if (ep->flags & (UCP_EP_UNPAIRED | UCP_EP_CLOSED)) {
        return false;
    }
    if ((ep->channel & (UCP_CHANNEL_TWIN | UCP_CHANNEL_CLIENT_SERVER)) == UCP_CHANNEL_TWIN) {
        return ep->channel >= (UCP_CHANNEL_TWIN | ep->worker->next_twin);
    }
    const ucp_peer_t *peer = ucp_peer_find(ep->worker, ep->peer_id);
    return peer != NULL ? ep->channel >= peer->next_channel
                        : ep->channel > 0 || !ucp_ep_owns_first(ep->worker, ep->peer_id);
}

bool ucp_ep_awaits_owner(const ucp_ep_t *ep)
{
    return (ep->flags & UCP_EP_UNREAD) && ucp_ep_may_be_adopted(ep);
}
