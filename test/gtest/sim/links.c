/* The endpoints of a random program: from worker addresses, or through listeners. */
#include "world.h"

#include <netinet/in.h>
#include <string.h>

void act_close(link_t *link, bool is_forced)
{
    ucp_ep_h ep = link->ep;
    op_t *op    = op_new(OP_CLOSE, link->from, link, 0, NULL);
    ucp_request_param_t param;

    link->ep         = NULL;
    link->was_forced = is_forced;
    if (link->from->links[link->to->index] == link) {
        link->from->links[link->to->index] = NULL;
    }
    /* A client or server that closes ends the connection for both. */
    world.is_disturbed[link->from->index][link->to->index] |= is_forced || world.has_listeners;
    ucp_rkey_destroy(link->rkey);
    op_prepare(op, &param, false);
    TRACE("  %s close\n", is_forced ? "forced" : "flushing");
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    param.flags = is_forced ? UCP_EP_CLOSE_FLAG_FORCE : 0;
    ucs_status_ptr_t result;
    while ((result = ucp_ep_close_nbx(ep, &param)) == UCS_STATUS_PTR(UCS_ERR_NO_MEMORY)) {
    }
    op_started(op, result);
}

static void on_link_failed(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    link_t *link = arg;

    TRACE("link %u to %u fails: %s\n", link->from->index, link->to->index,
          ucs_status_string(status));
    CHECK(link->ep == ep && !link->has_failed && status < UCS_OK);
    CHECK(is_disturbed(link->from, link->to));
    link->has_failed = true;
    if (sim_chance(512)) {
        act_close(link, link->is_watched && sim_chance(700));
    }
}

/* `params` says where to. A server may leave the mode to its client. */
static link_t *link_create(node_t *from, node_t *to, ucp_ep_params_t params, link_t *client)
{
    link_t *link     = &world.links[world.num_links];
    bool is_failover = sim_chance(world.failover_share);
    bool inherits    = client != NULL && sim_chance(512);

    *link = (link_t){from, to, client != NULL ? client->generation : from->generations[to->index],
                     .is_watched = inherits ? client->is_watched : is_failover || sim_chance(600),
                     .other      = client};
    params.field_mask |= (inherits ? 0 : UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE) |
                         (sim_chance(700) ? UCP_EP_PARAM_FIELD_ERR_HANDLER : 0);
    params.err_mode    = is_failover        ? UCP_ERR_HANDLING_MODE_FAILOVER
                         : link->is_watched ? UCP_ERR_HANDLING_MODE_PEER
                                            : UCP_ERR_HANDLING_MODE_NONE;
    params.err_handler = (ucp_err_handler_t){on_link_failed, link};
    /* Such an endpoint would rather hear at once that there is no route. */
    world.is_disturbed[from->index][to->index] |=
        world.has_cuts && link->is_watched && !is_failover && !world.is_all_failover;
    TRACE("link %u to %u opens, in mode %d\n", from->index, to->index, params.err_mode);
    if (ucp_ep_create(from->worker, &params, &link->ep) != UCS_OK) {
        CHECK(world.may_fail);
        return NULL;
    }
    while (ucp_ep_rkey_unpack(link->ep, to->packed_key, &link->rkey) != UCS_OK) {
        CHECK(world.may_fail);
    }
    world.num_links++;
    if (from->links[to->index] == NULL) {
        from->links[to->index] = link;
    }
    return link;
}

link_t *link_to(node_t *from, node_t *to)
{
    ucp_ep_params_t params = {.field_mask = world.has_listeners ? UCP_EP_PARAM_FIELD_SOCK_ADDR
                                                                : UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address    = to->address,
                              .sockaddr   = {(const struct sockaddr *)&to->port, sizeof(to->port)}};

    /* Another program may have the port of a listener that is gone. */
    if (from->links[to->index] != NULL || (world.has_listeners && to->worker == NULL)) {
        return from->links[to->index];
    }
    link_t *link = link_create(from, to, params, NULL);
    if (link != NULL) {
        ucp_ep_attr_t attr = {.field_mask =
                                  world.has_listeners ? UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR : 0};
        CHECK(ucp_ep_query(link->ep, &attr) == UCS_OK);
        link->port = attr.local_sockaddr;
        from->generations[to->index]++;
    }
    return link;
}

static void on_request(ucp_conn_request_h request, void *arg)
{
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    node_t *node                 = arg;
    link_t *client               = world.links + world.num_links;

    CHECK(ucp_conn_request_query(request, &attr) == UCS_OK);
    do {
        CHECK(client-- > world.links);
    } while (client->to != node ||
             memcmp(&client->port, &attr.client_address, sizeof(struct sockaddr_in)) != 0);
    if (world.is_closing || sim_chance(50)) {
        world.is_disturbed[node->index][client->from->index] = true;
        CHECK(ucp_listener_reject(node->listener, request) == UCS_OK);
        return;
    }
    client->other = link_create(
        node, client->from,
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request},
        client);
}

void link_listen(node_t *node)
{
    struct sockaddr_in loopback  = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    ucp_listener_attr_t attr     = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_params_t params = {
        .field_mask   = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr     = {(const struct sockaddr *)&loopback, sizeof(loopback)},
        .conn_handler = {on_request, node}};

    while (ucp_listener_create(node->worker, &params, &node->listener) != UCS_OK) {
        CHECK(world.may_fail);
    }
    CHECK(ucp_listener_query(node->listener, &attr) == UCS_OK);
    node->port = attr.sockaddr;
}
