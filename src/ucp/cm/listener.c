/* The server's side of a handshake. */
#include "handshake.h"

#include <ucs/host/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* A client that sends and leaves at once may hang up before its lane has been noticed. The wait
 * for it comes in rounds, since time in which the worker was not progressed does not count. */
#define UCP_CM_GRACE_ROUNDS 10

typedef struct ucp_listener {
    ucp_cm_socket_t socket;
    ucs_sockaddr_t address;
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
    size_t max_pending;
} ucp_listener_t;

static bool ucp_server_reply(ucp_handshake_t *request, ucs_status_t status, const void *address,
                             size_t length)
{
    char message[sizeof(ucp_cm_reply_t) + sizeof(ucp_seal_t) + UCP_MAX_ADDRESS];

    *(ucp_cm_reply_t *)message =
        (ucp_cm_reply_t){UCP_CM_MAGIC, UCP_WIRE_VERSION, status, (uint16_t)length};
    ucs_copy(message + sizeof(ucp_cm_reply_t), address, length);
    return !request->socket.cm->worker->is_inert &&
           ucs_socket_send_all(request->socket.fd, message, sizeof(ucp_cm_reply_t) + length);
}

static void ucp_server_reject(ucp_handshake_t *request)
{
    ucp_server_reply(request, UCS_ERR_REJECTED, NULL, 0);
    ucp_cm_socket_destroy(&request->socket);
}

static void ucp_server_on_hang_up(ucp_cm_socket_t *socket, bool is_late)
{
    ucp_handshake_t *request = ucs_container_of(socket, ucp_handshake_t, socket);

    if (request->grace_rounds++ < UCP_CM_GRACE_ROUNDS) {
        ucp_cm_socket_await(socket, 0, UCP_CM_GRACE_PERIOD, ucp_server_on_hang_up);
    } else {
        ucp_conn_abort(request->conn, UCS_ERR_CONNECTION_RESET);
    }
}

static void ucp_server_on_answer(ucp_cm_socket_t *socket, bool is_late)
{
    ucp_handshake_t *request = ucs_container_of(socket, ucp_handshake_t, socket);
    ucs_status_t status = ucs_socket_fill(socket->fd, &request->forward, sizeof(request->forward),
                                          &request->received);

    if (status == UCS_OK) {
        ucp_handshake_become_lane(request, request->forward.worker_id);
    } else if (status != UCS_INPROGRESS) {
        ucp_server_on_hang_up(socket, false);
    }
}

/* `worker` need not be the listener's. */
ucs_status_t ucp_cm_accept(ucp_worker_t *worker, ucp_conn_request_h request, ucp_ep_t **ep_p)
{
    ucp_address_t *address;
    size_t length;

    if (!ucp_cm_socket_take(&request->socket, worker)) {
        return UCS_ERR_NO_MEMORY;
    }
    /* If this worker is the client too, the two ends are twins. */
    request->hello.channel ^= ucp_ep_find(worker, 0, request->hello.channel) != NULL;
    ucs_status_t status = ucp_address_pack(worker, false, &address, &length);
    if (status != UCS_OK) {
        ucp_server_reject(request);
        return status;
    }
    request->received = 0;
    status            = ucp_handshake_attach(request, worker, ep_p);
    if (status == UCS_OK &&
        !(ucp_server_reply(request, UCS_OK, address, length) &&
          ucp_cm_socket_await(&request->socket, EPOLLIN, UCP_CM_FOREVER, ucp_server_on_answer))) {
        ucp_conn_abort(request->conn, UCS_ERR_CONNECTION_RESET);
    }
    free(address);
    return status;
}

ucp_err_handling_mode_t ucp_cm_client_mode(ucp_conn_request_h request)
{
    return (ucp_err_handling_mode_t)request->hello.error_mode;
}

static void ucp_server_announce(ucp_handshake_t *request)
{
    const ucp_listener_t *listener = request->listener;
    ucp_ep_params_t params         = {.field_mask   = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                      .conn_request = request};
    ucp_ep_t *ep;

    request->listener = NULL;
    if (!ucp_cm_socket_lend(&request->socket, listener->max_pending)) {
        ucs_warn_once("%zu connection requests are unanswered, so further clients are turned away: "
                      "accept or reject them sooner, or raise UCX_LANEWAY_MAX_PENDING_CLIENTS",
                      listener->max_pending);
        ucp_server_reply(request, UCS_ERR_EXCEEDS_LIMIT, NULL, 0);
        ucp_cm_socket_destroy(&request->socket);
    } else if (listener->conn_handler.cb != NULL) {
        listener->conn_handler.cb(request, listener->conn_handler.arg);
    } else if (ucp_ep_create(listener->socket.cm->worker, &params, &ep) == UCS_OK) {
        listener->accept_handler.cb(ep, listener->accept_handler.arg);
    }
}

static void ucp_server_on_hello(ucp_cm_socket_t *socket, bool is_late)
{
    ucp_handshake_t *request    = ucs_container_of(socket, ucp_handshake_t, socket);
    const ucp_cm_hello_t *hello = &request->hello;
    ucs_status_t status =
        ucs_socket_fill(socket->fd, &request->hello, sizeof(*hello), &request->received);
    char text[UCS_SOCKADDR_TEXT];
    /* Another release's hello may be shorter. */
    bool is_foreign = request->received >= offsetof(ucp_cm_hello_t, client_id) &&
                      hello->version != UCP_WIRE_VERSION;

    if (status == UCS_INPROGRESS && !is_late && !is_foreign) {
        return;
    }
    if ((status != UCS_OK && !is_foreign) || hello->magic != UCP_CM_MAGIC) {
        ucs_diag("dropped %s, which is no Laneway client",
                 ucs_sockaddr_text(&request->remote, text));
        ucp_cm_socket_destroy(socket);
    } else if (is_foreign || hello->error_mode > UCP_ERR_HANDLING_MODE_FAILOVER ||
               (hello->channel & (UCP_CHANNEL_RAIL_MASK | UCP_CHANNEL_ERA_MASK |
                                  UCP_CHANNEL_CLIENT_SERVER)) != UCP_CHANNEL_CLIENT_SERVER) {
        ucs_error(
            "the client at %s has wire version %u, not %d: use one Laneway release at both ends",
            ucs_sockaddr_text(&request->remote, text), hello->version, UCP_WIRE_VERSION);
        ucp_server_reject(request);
    } else {
        ucp_server_announce(request);
    }
}

static void ucp_listener_on_client(ucp_cm_socket_t *socket, bool is_late)
{
    ucs_sockaddr_t remote;
    int fd = ucs_socket_accept(socket->fd, &remote);
    ucp_handshake_t *request =
        fd < 0 ? NULL : ucp_cm_socket_create(socket->cm->worker, sizeof(*request), fd);

    if (request != NULL) {
        ucs_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        request->listener = ucs_container_of(socket, ucp_listener_t, socket);
        request->remote   = remote;
        if (!ucp_cm_socket_await(&request->socket, EPOLLIN, UCP_CM_HELLO_TIMEOUT,
                                 ucp_server_on_hello)) {
            ucp_cm_socket_destroy(&request->socket);
        }
    }
}

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p)
{
    bool accepts = (params->field_mask & UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER) &&
                   params->accept_handler.cb != NULL;
    bool asks = (params->field_mask & UCP_LISTENER_PARAM_FIELD_CONN_HANDLER) &&
                params->conn_handler.cb != NULL;
    char text[UCS_SOCKADDR_TEXT];
    ucs_sockaddr_t address;
    ucp_cm_config_t config;

    if (!(params->field_mask & UCP_LISTENER_PARAM_FIELD_SOCK_ADDR) || accepts == asks) {
        ucs_error(
            "a listener needs a socket address, and either an accept or a connection handler");
        return UCS_ERR_INVALID_PARAM;
    }
    if (ucp_cm_read_sockaddr(&params->sockaddr, &address) != UCS_OK ||
        ucs_config_fill(worker->context->settings, ucp_cm_options, &config) != UCS_OK) {
        return UCS_ERR_INVALID_PARAM;
    }
    int fd = ucs_socket_listen(&address, config.reuse_address);
    if (fd < 0) {
        return ucs_errno_status("listening at %s", ucs_sockaddr_text(&address, text));
    }
    UCP_WORKER_GUARD(worker);
    ucp_listener_t *listener = ucp_cm_socket_create(worker, sizeof(*listener), fd);
    if (listener == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    listener->address     = address;
    listener->max_pending = config.max_pending;
    if (accepts) {
        listener->accept_handler = params->accept_handler;
    } else {
        listener->conn_handler = params->conn_handler;
    }
    if (!ucp_cm_socket_await(&listener->socket, EPOLLIN, UCP_CM_FOREVER, ucp_listener_on_client)) {
        ucp_cm_socket_destroy(&listener->socket);
        return UCS_ERR_NO_RESOURCE;
    }
    *listener_p = listener;
    return UCS_OK;
}

void ucp_listener_destroy(ucp_listener_h listener)
{
    ucp_cm_t *cm = listener->socket.cm;

    UCP_WORKER_GUARD(cm->worker);
    ucs_list_for_each(ucp_cm_socket_t, socket, &cm->sockets[UCP_CM_HELLO_TIMEOUT], link) {
        ucp_handshake_t *request = ucs_container_of(socket, ucp_handshake_t, socket);
        if (request->listener == listener) {
            ucp_server_reject(request);
        }
    }
    ucp_cm_socket_destroy(&listener->socket);
}

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr)
{
    if (attr->field_mask & UCP_LISTENER_ATTR_FIELD_SOCKADDR) {
        ucp_cm_write_sockaddr(&listener->address, &attr->sockaddr);
    }
    return UCS_OK;
}

ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request)
{
    ucp_server_reply(conn_request, UCS_ERR_REJECTED, NULL, 0);
    ucp_cm_socket_take(&conn_request->socket, NULL);
    return UCS_OK;
}

ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr)
{
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR) {
        ucp_cm_write_sockaddr(&conn_request->remote, &attr->client_address);
    }
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID) {
        attr->client_id = conn_request->hello.client_id;
    }
    return UCS_OK;
}
