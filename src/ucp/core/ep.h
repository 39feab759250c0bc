/* Endpoints. One holds little more than its peer's address until it is first used.
 *
 * The n-th endpoint that a worker makes to a peer pairs with the peer's n-th to it: n is their
 * channel. If the peer's lane arrives first, it gets an internal endpoint, which a later
 * ucp_ep_create adopts. So a worker remembers n after its last endpoint to a peer has gone, though
 * only for so many peers. Streams are all that needs the pairing. */
#ifndef UCP_CORE_EP_H_
#define UCP_CORE_EP_H_

#include "address.h"

/* The rest of a channel is an ordinal, or random for a client and server. */
#define UCP_CHANNEL_CLIENT_SERVER UCS_BIT(63)
#define UCP_CHANNEL_RAIL_SHIFT    60
#define UCP_CHANNEL_RAIL_MASK     ((uint64_t)7 << UCP_CHANNEL_RAIL_SHIFT)

/* An ordinal may serve a second connection, if an endpoint is made after the peer has closed its
 * own. So a rail's channel also holds the serials of its connection's two ends. */
#define UCP_CHANNEL_SERIAL_SHIFT 32
#define UCP_CHANNEL_SERIAL_BITS  14
#define UCP_CHANNEL_SERIAL_MAX   ((1u << UCP_CHANNEL_SERIAL_BITS) - 1)

enum {
    UCP_EP_OWNED    = UCS_BIT(0), /* the caller made it and has not closed it */
    UCP_EP_CLOSED   = UCS_BIT(1), /* the caller has */
    UCP_EP_LENT     = UCS_BIT(2), /* a handler got it for replies, and may keep the pointer */
    UCP_EP_UNPAIRED = UCS_BIT(3), /* new lanes on its channel belong to another endpoint */
    UCP_EP_WATCHED  = UCS_BIT(4), /* peer error handling */
    UCP_EP_NUMBERED = UCS_BIT(5)  /* the caller made it from a worker address */
};

typedef struct ucp_ep {
    ucp_worker_t *worker;
    ucp_conn_t *conn; /* ucp_conn_unused until there is one */
    uint64_t peer_id;
    uint64_t channel;
    ucs_hash_node_t node;
    ucp_address_body_t *address; /* NULL if only the peer can open lanes */
    ucp_err_handler_t err_handler;
    void *user_data;
    char *name;
    unsigned flags;
} ucp_ep_t;

/* An internal endpoint, or NULL without memory. */
ucp_ep_t *ucp_ep_new(ucp_worker_t *worker, uint64_t peer_id, uint64_t channel);
ucp_ep_t *ucp_ep_find(const ucp_worker_t *worker, uint64_t peer_id, uint64_t channel);

/* Keeps a copy of a checked address. */
ucs_status_t ucp_ep_set_address(ucp_ep_t *ep, const ucp_address_body_t *body, size_t length);

/* The iface that the endpoint uses or would use; NULL if it has none. */
const uct_iface_t *ucp_ep_iface(const ucp_ep_t *ep);

/* Takes the handler, user data and name from `params`. */
void ucp_ep_configure(ucp_ep_t *ep, const ucp_ep_params_t *params);

/* The caller has closed it. Its channel is not handed out again. Fails without memory. */
ucs_status_t ucp_ep_disown(ucp_ep_t *ep);

/* Whether it holds stream data for an endpoint that the caller may yet create. */
bool ucp_ep_awaits_owner(const ucp_ep_t *ep);

/* Whether the caller has closed its endpoint on this channel, perhaps before the peer's lane came.
 */
bool ucp_ep_is_spent(const ucp_ep_t *ep);

/* With its connection, which has no lane or request left. */
void ucp_ep_free(ucp_ep_t *ep);

/* For the end of a worker, once its ifaces are closed. */
void ucp_ep_free_all(ucp_worker_t *worker);

#endif
