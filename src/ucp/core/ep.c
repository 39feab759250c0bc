/* Making an endpoint, from a worker address, a socket address or a connection request. */
#include <ucp/cm/cm.h>
#include <ucp/conn/flush.h>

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
    bool is_twin = (flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK) && body->worker_id == worker->uct.id;
    if (!is_twin && !ucp_route_next(worker, body, &route)) {
        char why[1024];
        ucp_route_explain(worker, body, NULL, why, sizeof(why));
        ucs_error(
            "no transport reaches this peer, check UCX_TLS and UCX_NET_DEVICES at both ends: %s",
            why);
        return UCS_ERR_UNREACHABLE;
    }
    return ucp_ep_take_next(worker, body, length, is_twin, ep_p);
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    bool is_server               = params->field_mask & UCP_EP_PARAM_FIELD_CONN_REQUEST;
    ucp_err_handling_mode_t mode = ucp_field(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode,
                                             is_server ? ucp_cm_client_mode(params->conn_request)
                                                       : UCP_ERR_HANDLING_MODE_NONE);
    ucs_status_t status          = UCS_ERR_INVALID_PARAM;
    ucp_ep_t *ep                 = NULL;

    UCP_WORKER_GUARD(worker);
    if (mode > UCP_ERR_HANDLING_MODE_FAILOVER) {
        ucs_error("%d is no error handling mode", mode);
    } else if (is_server) {
        status = ucp_cm_accept(worker, params->conn_request, &ep);
    } else if ((params->field_mask & UCP_EP_PARAM_FIELD_SOCK_ADDR) &&
               ((ucp_field(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) &
                 UCP_EP_PARAMS_FLAGS_CLIENT_SERVER) ||
                !(params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS))) {
        status = ucp_cm_connect(worker, params, mode, &ep);
    } else if (params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) {
        status = ucp_ep_create_by_address(worker, params, &ep);
    } else {
        ucs_error("ucp_ep_create needs a worker address, a socket address or a connection request");
    }
    if (status != UCS_OK) {
        return status;
    }
    ep->flags |= UCP_EP_OWNED | (mode != UCP_ERR_HANDLING_MODE_NONE ? UCP_EP_WATCHED : 0) |
                 (mode == UCP_ERR_HANDLING_MODE_FAILOVER ? UCP_EP_FAILOVER : 0);
    ucp_ep_configure(ep, params);
    if (ucp_ep_is_used(ep)) {
        ucp_conn_notify(ep->conn, ep->flags & UCP_EP_WATCHED ? UCP_NOTICE_WATCHED : 0, 0);
        ucp_conn_configure(ep->conn);
        ucp_conn_raise(ep->conn, UCP_EVENT_OWNED);
    }
    /* Only a lane can tell a handler, or a flush, that the peer has died. */
    if ((ep->flags & UCP_EP_WATCHED) && (ucp_ep_is_used(ep) || ucp_conn_create(ep) != NULL)) {
        ucp_conn_mark_dirty(ep->conn);
        ucp_ep_open(ep);
        ucp_conn_try_clean(ep->conn);
    }
    *ep_p = ep;
    return UCS_OK;
}
