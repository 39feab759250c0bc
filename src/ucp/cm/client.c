/* The client's side of a handshake. */
#include "handshake.h"

#include <ucs/host/sys.h>

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>

#define UCP_CLIENT_WATCHED_TIME (120 * UCS_SEC)
#define UCP_CLIENT_REDIAL_MSEC  300

static void ucp_client_fail(ucp_handshake_t *client, ucs_status_t status, const char *why)
{
    char text[UCS_SOCKADDR_TEXT];

    ucs_log(client->conn->ep->on_error != NULL ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
            "cannot connect to the server at %s: %s", ucs_sockaddr_text(&client->remote, text),
            why);
    ucp_cm_socket_close(&client->socket);
    client->conn->order.has_lost_work = true;
    ucp_conn_abort(client->conn, status);
}

/* The server hangs up once it has our lane. If it dies instead, the lane tells. */
static void ucp_client_on_end(ucp_cm_socket_t *socket, bool is_late)
{
    ucp_cm_socket_close(socket);
}

void ucp_client_on_no_route(ucp_conn_t *conn)
{
    ucp_handshake_t *client  = conn->handshake;
    const uct_iface_t *iface = ucp_cm_socket_iface(conn->worker);
    ucp_cm_forward_t forward = {conn->worker->uct.id};

    if (client == NULL || client->socket.fd < 0 || iface == NULL) {
        return;
    }
    const ucp_address_body_t *address = conn->ep->address;
    const ucp_address_entry_t *entry  = (const ucp_address_entry_t *)address->entries;
    for (unsigned i = 0; i < address->num_entries; i++, entry = ucp_address_next(entry)) {
        if (entry->wire_id == iface->transport->wire_id &&
            ucs_socket_send_all(client->socket.fd, &forward, sizeof(forward))) {
            ucp_handshake_become_lane(client, address->worker_id);
            return;
        }
    }
}

static void ucp_client_on_address(ucp_cm_socket_t *socket, bool is_late)
{
    ucp_handshake_t *client = ucs_container_of(socket, ucp_handshake_t, socket);
    ucs_status_t status =
        ucs_socket_fill(socket->fd, client->address, client->reply.length, &client->received);
    const ucp_address_body_t *body;
    size_t length;

    if (status == UCS_INPROGRESS) {
        return;
    }
    if (status == UCS_OK) {
        status = ucp_address_open((const ucp_address_t *)client->address, &body, &length);
    }
    if (status == UCS_OK) {
        status = ucp_ep_set_address(client->conn->ep, body, length);
    }
    free(client->address);
    client->address = NULL;
    if (status != UCS_OK) {
        ucp_client_fail(client, status, "its address did not arrive whole");
    } else {
        ucp_cm_socket_await(socket, EPOLLIN, UCP_CM_FOREVER, ucp_client_on_end);
        ucp_ep_open(client->conn->ep);
    }
}

static void ucp_client_on_reply(ucp_cm_socket_t *socket, bool is_late)
{
    ucp_handshake_t *client = ucs_container_of(socket, ucp_handshake_t, socket);
    ucp_cm_reply_t *reply   = &client->reply;
    ucs_status_t status     = ucs_socket_fill(socket->fd, reply, sizeof(*reply), &client->received);

    if (status == UCS_INPROGRESS) {
        return;
    }
    if (status != UCS_OK) {
        ucp_client_fail(client, status, "it hung up");
    } else if (reply->magic != UCP_CM_MAGIC || reply->version != UCP_WIRE_VERSION ||
               reply->length > sizeof(ucp_seal_t) + UCP_MAX_ADDRESS) {
        ucp_client_fail(client, UCS_ERR_UNREACHABLE, "it does not run this Laneway release");
    } else if (reply->status == UCS_ERR_EXCEEDS_LIMIT) {
        ucp_client_fail(client, UCS_ERR_EXCEEDS_LIMIT,
                        "too many clients are waiting there: try again later");
    } else if (reply->status != UCS_OK) {
        ucp_client_fail(client, UCS_ERR_REJECTED, "it rejected the request");
    } else if ((client->address = calloc(1, sizeof(ucp_seal_t) + UCP_MAX_ADDRESS)) == NULL) {
        ucp_client_fail(client, UCS_ERR_NO_MEMORY, "there is no memory");
    } else {
        client->received = 0;
        socket->on_event = ucp_client_on_address;
    }
}

static void ucp_client_refused(ucp_handshake_t *client, int error)
{
    ucp_client_fail(client,
                    error == ECONNREFUSED ? UCS_ERR_NOT_CONNECTED
                    : error == ETIMEDOUT  ? UCS_ERR_ENDPOINT_TIMEOUT
                                          : UCS_ERR_UNREACHABLE,
                    strerror(error));
}

static void ucp_client_on_connected(ucp_cm_socket_t *socket, bool is_late);

/* Returns an errno. */
static int ucp_client_dial(ucp_handshake_t *client)
{
    int fd = client->socket.fd;

    client->dialed = ucs_time_now();
    ucs_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    return (connect(fd, &client->remote.any, ucs_sockaddr_size(&client->remote)) == 0 ||
            errno == EINPROGRESS) &&
                   getsockname(fd, &client->local.any, &(socklen_t){sizeof(client->local)}) == 0 &&
                   ucp_cm_socket_await(&client->socket, EPOLLOUT, UCP_CM_CONNECT_TIMEOUT,
                                       ucp_client_on_connected)
               ? 0
               : errno;
}

/* Silence may be a busy server's full accept queue. Within a host it can be nothing else. */
static bool ucp_client_may_wait(const ucp_handshake_t *client)
{
    const ucp_ep_t *ep = client->conn->ep;

    return ucs_sockaddr_is_loopback(&client->remote) ||
           client->dialed - client->began <
               (ep->flags & UCP_EP_WATCHED
                    ? UCP_CLIENT_WATCHED_TIME
                    : ucs_max(ucp_worker_outage(ep->worker), UCP_CLIENT_WATCHED_TIME));
}

/* The server may take its time to answer, so only a dead host ends that wait. */
static void ucp_client_on_connected(ucp_cm_socket_t *socket, bool is_late)
{
    ucp_handshake_t *client = ucs_container_of(socket, ucp_handshake_t, socket);
    int error               = is_late ? ETIMEDOUT : ucs_socket_error(socket->fd);
    bool was_away           = error == 0 && ucs_time_now() - client->dialed > UCP_CM_DIAL_TIME;

    if (was_away || (error == ETIMEDOUT && ucp_client_may_wait(client))) {
        /* This makes it a socket that has never been connected. The caller may leave again. */
        error = connect(socket->fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
                        sizeof(struct sockaddr)) == 0
                    ? (ucs_socket_error(socket->fd), ucp_client_dial(client))
                    : errno;
        if (error == 0 && poll(&(struct pollfd){socket->fd, POLLOUT, 0}, 1,
                               was_away ? UCP_CLIENT_REDIAL_MSEC : 0) != 1) {
            return;
        }
        error = error != 0 ? error : ucs_socket_error(socket->fd);
    }
    if (error != 0) {
        ucp_client_refused(client, error);
    } else if (!ucs_socket_send_all(socket->fd, &client->hello, sizeof(client->hello)) ||
               !ucp_cm_socket_await(socket, EPOLLIN, UCP_CM_FOREVER, ucp_client_on_reply)) {
        ucp_client_refused(client, errno);
    }
}

static ucs_status_t ucp_client_bind(int fd, const ucp_ep_params_t *params)
{
    char text[UCS_SOCKADDR_TEXT];
    ucs_sockaddr_t local;

    if (!(params->field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR)) {
        return UCS_OK;
    }
    ucs_status_t status = ucp_cm_read_sockaddr(&params->local_sockaddr, &local);
    if (status == UCS_OK && bind(fd, &local.any, ucs_sockaddr_size(&local)) != 0) {
        status = ucs_errno_status("binding to %s", ucs_sockaddr_text(&local, text));
    }
    return status;
}

ucs_status_t ucp_cm_connect(ucp_worker_t *worker, const ucp_ep_params_t *params,
                            ucp_err_handling_mode_t mode, ucp_ep_t **ep_p)
{
    bool sends_id =
        ucp_field(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    ucs_sockaddr_t remote;
    ucs_status_t status = ucp_cm_read_sockaddr(&params->sockaddr, &remote);

    if (status != UCS_OK) {
        return status;
    }
    int fd = ucs_socket_open(remote.any.sa_family, SOCK_STREAM);
    if (fd < 0) {
        return ucs_errno_status("making a socket");
    }
    status = ucp_client_bind(fd, params);
    if (status != UCS_OK) {
        ucs_socket_close(fd);
        return status;
    }
    ucp_handshake_t *client = ucp_cm_socket_create(worker, sizeof(*client), fd);
    if (client == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    client->remote = remote;
    client->hello =
        (ucp_cm_hello_t){UCP_CM_MAGIC, UCP_WIRE_VERSION, sends_id ? worker->client_id : 0,
                         ucp_channel_random(), (uint8_t)mode};
    status = ucp_handshake_attach(client, worker, ep_p);
    if (status != UCS_OK) {
        return status;
    }
    client->began = ucs_time_now();
    int error     = ucp_client_dial(client);
    if (error != 0) {
        ucp_ep_configure(*ep_p, params); /* whether it has a handler decides how loud this is */
        ucp_client_refused(client, error);
    }
    return UCS_OK;
}
