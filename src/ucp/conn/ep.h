/* Endpoints. One holds little more than its peer's address until it is first used.
 *
 * The n-th endpoint that a worker makes to a peer pairs with the peer's n-th to it: n is their
 * channel. If the peer's lane arrives first, it gets an internal endpoint, which a later
 * ucp_ep_create adopts. So a worker remembers n after its last endpoint to a peer has gone:
 * see peers.c. Streams are all that needs the pairing. */
#ifndef UCP_CONN_EP_H_
#define UCP_CONN_EP_H_

#include <ucp/base/address.h>

/* The rest of a channel is an ordinal, or random for a client and server. */
#define UCP_CHANNEL_CLIENT_SERVER UCS_BIT(63)
#define UCP_CHANNEL_RAIL_SHIFT    60
#define UCP_CHANNEL_RAIL_MASK     ((uint64_t)7 << UCP_CHANNEL_RAIL_SHIFT)
#define UCP_CHANNEL_SUCCESSOR     UCP_CHANNEL_RAIL_MASK /* no rail: it replaces a main lane */
#define UCP_CHANNEL_ERA_SHIFT     54
#define UCP_CHANNEL_ERA_MASK      ((uint64_t)63 << UCP_CHANNEL_ERA_SHIFT)

/* In place of a first lane's era: its opener wants failover. */
#define UCP_CHANNEL_FAILOVER UCS_BIT(UCP_CHANNEL_ERA_SHIFT)

/* The path of a lane that was a handshake's socket. */
#define UCP_PATH_FORWARDED UINT8_MAX

/* Both ends are in one worker. They differ in the lowest bit, as do its own client and server. */
#define UCP_CHANNEL_TWIN UCS_BIT(31)

/* An ordinal may serve a second connection, if an endpoint is made after the peer has closed its
 * own. So a rail's channel also holds the serials of its connection's two ends. */
#define UCP_CHANNEL_SERIAL_SHIFT 32
#define UCP_CHANNEL_SERIAL_BITS  11
#define UCP_CHANNEL_SERIAL_MAX   ((1u << UCP_CHANNEL_SERIAL_BITS) - 1)

enum {
    UCP_EP_OWNED    = UCS_BIT(0), /* the caller made it and has not closed it */
    UCP_EP_CLOSED   = UCS_BIT(1), /* the caller has */
    UCP_EP_LENT     = UCS_BIT(2), /* a handler got it for replies, and may keep the pointer */
    UCP_EP_UNPAIRED = UCS_BIT(3), /* new lanes on its channel belong to another endpoint */
    UCP_EP_WATCHED  = UCS_BIT(4), /* peer error handling */
    UCP_EP_NUMBERED = UCS_BIT(5), /* the caller made it from a worker address */
    UCP_EP_REACHED  = UCS_BIT(6), /* its connection has been open */
    UCP_EP_DEPARTED = UCS_BIT(7), /* lent, and all that is left of a peer that has gone */
    UCP_EP_UNREAD   = UCS_BIT(8), /* it holds stream data */
    UCP_EP_FAILOVER = UCS_BIT(9),
    UCP_EP_PROBE    = UCS_BIT(10) /* only finds out whether a former peer lives */
};

typedef struct ucp_ep {
    ucp_worker_t *worker;
    ucp_conn_t *conn; /* ucp_conn_unused until there is one */
    uint64_t peer_id;
    uint64_t channel;
    ucs_hash_node_t node;
    ucp_address_body_t *address; /* NULL if only the peer can open lanes */
    ucp_err_handler_cb_t on_error;
    void *user_data; /* also the argument of on_error, as on stock UCX */
    char *name;
    unsigned flags;
} ucp_ep_t;

/* An internal endpoint, or NULL without memory. */
ucp_ep_t *ucp_ep_new(ucp_worker_t *worker, uint64_t peer_id, uint64_t channel);

/* The endpoint that new lanes on a channel belong to; and each of that channel's, after `last`. */
ucp_ep_t *ucp_ep_find(const ucp_worker_t *worker, uint64_t peer_id, uint64_t channel);
ucp_ep_t *ucp_ep_next(const ucp_worker_t *worker, uint64_t peer_id, uint64_t channel,
                      const ucp_ep_t *last);

/* A channel for a client and its server. */
uint64_t ucp_channel_random(void);

/* Keeps a copy of a checked address. */
ucs_status_t ucp_ep_set_address(ucp_ep_t *ep, const ucp_address_body_t *body, size_t length);

/* The iface that the endpoint uses or would use; NULL if it has none. */
const uct_iface_t *ucp_ep_iface(const ucp_ep_t *ep);

/* Takes the handler, user data and name from `params`. */
void ucp_ep_configure(ucp_ep_t *ep, const ucp_ep_params_t *params);

/* With its connection, which has no lane or request left. */
void ucp_ep_free(ucp_ep_t *ep);

/* The same for a lent one, whose pointer a handler may have kept: sends on it fail from now on. */
void ucp_ep_depart(ucp_ep_t *ep);

/* For the start of a worker, and for its end, once its ifaces are closed. */
void ucp_eps_init(ucp_worker_t *worker);
void ucp_eps_cleanup(ucp_worker_t *worker);

/* peers.c */

/* The endpoint on the next channel to this peer, which may be an internal one. */
ucs_status_t ucp_ep_take_next(ucp_worker_t *worker, const ucp_address_body_t *body, size_t length,
                              bool is_twin, ucp_ep_t **ep_p);

/* The caller has closed it. Its channel is not handed out again. Fails without memory. */
ucs_status_t ucp_ep_disown(ucp_ep_t *ep);

/* Whether the caller may yet create the endpoint on this channel. */
bool ucp_ep_may_be_adopted(const ucp_ep_t *ep);

/* Whether it holds stream data for such an endpoint. */
bool ucp_ep_awaits_owner(const ucp_ep_t *ep);

/* For an endpoint that is about to be freed. */
void ucp_peer_drop_endpoint(ucp_ep_t *ep);
void ucp_peers_cleanup(ucp_worker_t *worker);

#endif
