#include "socket.h"

#include "fork.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <unistd.h>

/* Kept from the first listener on, to be given up for a peer when descriptors run out. */
static int ucs_spare_fd = -1;
static bool ucs_wants_spare_fd;

/* Under the fork lock. */
static void ucs_spare_fd_renew(void)
{
    if (ucs_wants_spare_fd && ucs_spare_fd < 0) {
        ucs_spare_fd = open("/", O_PATH | O_CLOEXEC);
    }
}

int ucs_socket_open(int family, int type)
{
    int fd;

    ucs_fork_lock();
    while ((fd = socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) < 0 &&
           ucs_fd_limit_raise()) {
    }
    fd = ucs_fork_withhold(fd);
    ucs_fork_unlock();
    return fd;
}

int ucs_epoll_open(void)
{
    int fd;

    while ((fd = epoll_create1(EPOLL_CLOEXEC)) < 0 && ucs_fd_limit_raise()) {
    }
    return fd;
}

int ucs_socket_take(int listener, ucs_sockaddr_t *peer, bool uses_spare)
{
    socklen_t size = sizeof(*peer);
    int fd;

    ucs_fork_lock();
    if (uses_spare && ucs_spare_fd >= 0) {
        close(ucs_spare_fd);
        ucs_spare_fd = -1;
    }
    while ((fd = accept4(listener, &peer->any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC)) < 0 &&
           (errno == ECONNABORTED || ucs_fd_limit_raise())) {
    }
    fd        = ucs_fork_withhold(fd);
    int error = errno;
    ucs_spare_fd_renew();
    ucs_fork_unlock();
    errno = error;
    return fd;
}

int ucs_socket_accept(int listener, ucs_sockaddr_t *peer)
{
    int fd = ucs_socket_take(listener, peer, false);

    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        int unwelcome = ucs_socket_take(listener, peer, true);
        if (unwelcome >= 0) {
            ucs_warn_once("no file descriptor is left, so peers are turned away: raise ulimit -n");
            ucs_socket_close(unwelcome);
        }
        errno = EMFILE;
    }
    return fd;
}

int ucs_socket_listen(ucs_sockaddr_t *address, bool reuse)
{
    socklen_t size = ucs_sockaddr_size(address);
    int fd         = ucs_socket_open(address->any.sa_family, SOCK_STREAM);

    if (fd < 0) {
        return -1;
    }
    if ((reuse && !ucs_socket_set(fd, SOL_SOCKET, SO_REUSEADDR, 1)) ||
        bind(fd, &address->any, size) != 0 || listen(fd, INT32_MAX) != 0 ||
        getsockname(fd, &address->any, &size) != 0) {
        ucs_socket_close(fd);
        return -1;
    }
    ucs_fork_lock();
    ucs_wants_spare_fd = true;
    ucs_spare_fd_renew();
    ucs_fork_unlock();
    return fd;
}

void ucs_socket_close(int fd)
{
    int error = errno;

    shutdown(fd, SHUT_RDWR);
    ucs_fork_lock();
    ucs_fork_forget(fd);
    close(fd);
    ucs_spare_fd_renew();
    ucs_fork_unlock();
    errno = error;
}

bool ucs_socket_set(int fd, int level, int option, int value)
{
    return setsockopt(fd, level, option, &value, sizeof(value)) == 0;
}

int ucs_socket_error(int fd)
{
    int error      = 0;
    socklen_t size = sizeof(error);

    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

bool ucs_socket_is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM;
}

bool ucs_socket_would_block(void)
{
    return errno == EAGAIN || errno == EINTR || errno == ENOBUFS;
}

ucs_status_t ucs_socket_fill(int fd, void *buffer, size_t length, size_t *done)
{
    if (*done < length) {
        ssize_t count = recv(fd, (char *)buffer + *done, length - *done, 0);
        if (count == 0 || (count < 0 && !ucs_socket_would_block())) {
            return UCS_ERR_CONNECTION_RESET;
        }
        *done += count > 0 ? (size_t)count : 0;
    }
    return *done < length ? UCS_INPROGRESS : UCS_OK;
}

bool ucs_socket_send_all(int fd, const void *buffer, size_t length)
{
    return send(fd, buffer, length, MSG_NOSIGNAL) == (ssize_t)length;
}

bool ucs_epoll_change(int epoll_fd, int fd, uint32_t *current, uint32_t events, void *owner)
{
    struct epoll_event event = {.events = events, .data.ptr = owner};
    int operation = *current == 0 ? EPOLL_CTL_ADD : events == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;

    if (events != *current && epoll_ctl(epoll_fd, operation, fd, &event) != 0) {
        return false;
    }
    *current = events;
    return true;
}

socklen_t ucs_sockaddr_size(const ucs_sockaddr_t *address)
{
    return address->any.sa_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6);
}

bool ucs_sockaddr_is_loopback(const ucs_sockaddr_t *address)
{
    return address->any.sa_family == AF_INET
               ? ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

const uint8_t *ucs_sockaddr_ip(const ucs_sockaddr_t *address, size_t *length)
{
    bool is_v4 = address->any.sa_family == AF_INET;

    *length = is_v4 ? sizeof(address->v4.sin_addr) : sizeof(address->v6.sin6_addr);
    return is_v4 ? (const uint8_t *)&address->v4.sin_addr : address->v6.sin6_addr.s6_addr;
}

const char *ucs_sockaddr_text(const ucs_sockaddr_t *address, char *text)
{
    char ip[INET6_ADDRSTRLEN] = "?";
    size_t length;

    inet_ntop(address->any.sa_family, ucs_sockaddr_ip(address, &length), ip, sizeof(ip));
    /* Both families keep the port at the same place. */
    snprintf(text, UCS_SOCKADDR_TEXT, address->any.sa_family == AF_INET ? "%s:%u" : "[%s]:%u", ip,
             ntohs(address->v4.sin_port));
    return text;
}
