/* Sockets as a library must use them: non-blocking, without SIGPIPE, and out of the reach of the
 * program's children, whether they exec or not. */
#ifndef UCS_NET_SOCKET_H_
#define UCS_NET_SOCKET_H_

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

#include <netinet/in.h>
#include <sys/socket.h>

BEGIN_C_DECLS

#define UCS_SOCKADDR_TEXT 64

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} ucs_sockaddr_t;

/* These return a descriptor, or -1 with errno set. They raise the soft limit if need be. */
int ucs_socket_open(int family, int type);
int ucs_epoll_open(void);
/* With no descriptor left, the peer stays in the queue. The process has one spare descriptor, which
 * comes back with the next ucs_socket_close. */
int ucs_socket_take(int listener, ucs_sockaddr_t *peer, bool uses_spare);
/* With no descriptor left, it turns the waiting peer away, so that neither side waits for ever. */
int ucs_socket_accept(int listener, ucs_sockaddr_t *peer);

/* Binds and listens, and fills in the port. */
int ucs_socket_listen(ucs_sockaddr_t *address, bool reuse);

/* Ends the connection even if a child that is about to exec holds a copy. Keeps errno. */
void ucs_socket_close(int fd);

bool ucs_socket_set(int fd, int level, int option, int value);

/* The pending error, such as that of a connect, or 0. */
int ucs_socket_error(int fd);

/* Whether this process or host lacks descriptors or memory. */
bool ucs_socket_is_shortage(int error);

/* Whether errno only means "not now". */
bool ucs_socket_would_block(void);

/* Reads towards `length` bytes, of which *done are there. UCS_OK once all are, UCS_INPROGRESS
 * until then, or UCS_ERR_CONNECTION_RESET. */
ucs_status_t ucs_socket_fill(int fd, void *buffer, size_t length, size_t *done);

/* For a greeting, which fits any new socket's buffer. */
bool ucs_socket_send_all(int fd, const void *buffer, size_t length);

/* Makes an epoll set wait for `events` on `fd`, in place of *current. 0 takes it out of the set. */
bool ucs_epoll_change(int epoll_fd, int fd, uint32_t *current, uint32_t events, void *owner);

socklen_t ucs_sockaddr_size(const ucs_sockaddr_t *address);
bool ucs_sockaddr_is_loopback(const ucs_sockaddr_t *address);

/* The bytes of the IP address. */
const uint8_t *ucs_sockaddr_ip(const ucs_sockaddr_t *address, size_t *length);

/* Such as 10.0.0.1:80 or [::1]:80, in `text`, which holds UCS_SOCKADDR_TEXT bytes. */
const char *ucs_sockaddr_text(const ucs_sockaddr_t *address, char *text);

END_C_DECLS

#endif
