/* What the client's and the server's sides share. */
#ifndef UCP_CM_HANDSHAKE_H_
#define UCP_CM_HANDSHAKE_H_

#include "cm.h"

#define UCP_CM_MAGIC 0x6d63574cu /* "LWcm" */

/* Of one dial. A client that is away for longer dials again, since the server drops a silent one
 * after a minute. */
#define UCP_CM_DIAL_TIME (15 * UCS_SEC)

typedef struct {
    uint32_t magic;
    uint16_t version;
    uint64_t client_id;
    uint64_t channel;
    uint8_t error_mode;
} UCP_WIRE ucp_cm_hello_t;

/* The server's worker address follows. */
typedef struct {
    uint32_t magic;
    uint16_t version;
    int8_t status;
    uint16_t length;
} UCP_WIRE ucp_cm_reply_t;

/* The client's answer, if no route reaches that address: this socket is to be the lane. */
typedef struct {
    uint64_t worker_id;
} UCP_WIRE ucp_cm_forward_t;

typedef enum {
    UCP_CM_FOREVER,
    UCP_CM_GRACE_PERIOD,
    UCP_CM_CONNECT_TIMEOUT,
    UCP_CM_HELLO_TIMEOUT,
    UCP_CM_TIMEOUTS
} ucp_cm_timeout_t;

typedef struct ucp_cm_socket ucp_cm_socket_t;

/* `on_event` may free its socket and no other: it runs for readiness, and at the deadline. */
struct ucp_cm_socket {
    ucs_list_t link;
    struct ucp_cm *cm;
    int fd;
    uint32_t events;
    ucs_time_t deadline;
    void (*on_event)(ucp_cm_socket_t *socket, bool is_late);
};

typedef struct ucp_cm {
    uct_poller_t poller;
    ucp_worker_t *worker;
    int epoll_fd;
    ucs_list_t sockets[UCP_CM_TIMEOUTS]; /* the open ones; each list is in order of deadline */
    ucs_list_t closed;

    /* Requests in the caller's hands. Any thread may answer one, on any worker, so they have a lock
     * of their own, under which no other is taken. */
    ucs_lock_t lent_lock;
    ucs_list_t lent;
    size_t num_lent;
} ucp_cm_t;

typedef struct ucp_conn_request {
    ucp_cm_socket_t socket;
    struct ucp_listener *listener; /* until the caller has been told */
    ucp_conn_t *conn;
    ucs_sockaddr_t local;
    ucs_sockaddr_t remote;
    ucp_cm_hello_t hello;
    ucp_cm_reply_t reply;
    ucp_cm_forward_t forward;
    ucs_time_t began; /* a client's first dial, and its last */
    ucs_time_t dialed;
    size_t received;
    char *address;
    unsigned grace_rounds;
} ucp_handshake_t;

/* Zeroed memory of `size` bytes that starts with a socket. On failure, `fd` is closed. */
void *ucp_cm_socket_create(ucp_worker_t *worker, size_t size, int fd);
void ucp_cm_socket_destroy(ucp_cm_socket_t *socket);
void ucp_cm_socket_close(ucp_cm_socket_t *socket);

/* Takes the socket out of its worker's progress, unless `limit` others are out already. */
bool ucp_cm_socket_lend(ucp_cm_socket_t *socket, size_t limit);

/* Gives a lent socket to `worker`. With NULL, or on failure, it is destroyed. */
bool ucp_cm_socket_take(ucp_cm_socket_t *socket, ucp_worker_t *worker);

/* Returns false if the system refuses. */
bool ucp_cm_socket_await(ucp_cm_socket_t *socket, uint32_t events, ucp_cm_timeout_t timeout,
                         void (*on_event)(ucp_cm_socket_t *, bool));

ucs_status_t ucp_cm_read_sockaddr(const ucs_sock_addr_t *given, ucs_sockaddr_t *address);
void ucp_cm_write_sockaddr(const ucs_sockaddr_t *address, struct sockaddr_storage *storage);

/* The iface that can make a lane of a socket, or NULL. */
uct_iface_t *ucp_cm_socket_iface(const ucp_worker_t *worker);

/* Makes the handshake's socket its connection's lane, or fails the connection. */
void ucp_handshake_become_lane(ucp_handshake_t *handshake, uint64_t peer_id);

/* For a server behind a forwarded port: of its addresses, the client can reach only that. */
void ucp_client_on_no_route(ucp_conn_t *conn);

/* Gives the handshake an endpoint with a connection. */
ucs_status_t ucp_handshake_attach(ucp_handshake_t *handshake, ucp_worker_t *worker,
                                  ucp_ep_t **ep_p);

#endif
