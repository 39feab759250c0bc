/* What the client's and the server's sides share. */
#ifndef UCP_CM_HANDSHAKE_H_
#define UCP_CM_HANDSHAKE_H_

#include "cm.h"

#define UCP_CM_MAGIC 0x6d63574cu /* "LWcm" */

typedef struct {
    uint32_t magic;
    uint16_t version;
    uint64_t client_id;
    uint64_t channel;
} UCP_WIRE ucp_cm_hello_t;

/* The server's worker address follows. */
typedef struct {
    uint32_t magic;
    uint16_t version;
    int8_t status;
    uint16_t length;
} UCP_WIRE ucp_cm_reply_t;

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
    ucs_list_t sockets; /* those that are open or have a deadline */
    ucs_list_t closed;
} ucp_cm_t;

typedef struct ucp_conn_request {
    ucp_cm_socket_t socket;
    struct ucp_listener *listener; /* until the caller has been told */
    ucp_conn_t *conn;
    ucs_sockaddr_t local;
    ucs_sockaddr_t remote;
    ucp_cm_hello_t hello;
    ucp_cm_reply_t reply;
    size_t received;
    char *address;
    unsigned grace_rounds;
} ucp_handshake_t;

/* Zeroed memory of `size` bytes that starts with a socket. On failure, `fd` is closed. */
void *ucp_cm_socket_create(ucp_worker_t *worker, size_t size, int fd);
void ucp_cm_socket_destroy(ucp_cm_socket_t *socket);
void ucp_cm_socket_close(ucp_cm_socket_t *socket);

/* A `timeout` of 0 is none. Returns false if the system refuses. */
bool ucp_cm_socket_await(ucp_cm_socket_t *socket, uint32_t events, ucs_time_t timeout,
                         void (*on_event)(ucp_cm_socket_t *, bool));

ucs_status_t ucp_cm_read_sockaddr(const ucs_sock_addr_t *given, ucs_sockaddr_t *address);
void ucp_cm_write_sockaddr(const ucs_sockaddr_t *address, struct sockaddr_storage *storage);

/* Gives the handshake an endpoint with a connection. */
ucs_status_t ucp_handshake_attach(ucp_handshake_t *handshake, ucp_worker_t *worker,
                                  ucp_ep_t **ep_p);

#endif
