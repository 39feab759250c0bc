#include "control.h"

#include <tools/common/tool.h>
#include <ucs/net/socket.h>

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PERF_GREETING      "Laneway perftest, protocol 2\n"
#define PERF_CONNECT_TRIES 100 /* for a server that was started at the same moment */
#define PERF_CONNECT_PAUSE 20000

static void perf_control_lost(void)
{
    tool_fail("the other side has gone: see its output for the cause");
}

void perf_control_send(int control, const void *data, size_t size)
{
    if (control != PERF_NO_PEER && send(control, data, size, MSG_NOSIGNAL) != (ssize_t)size) {
        perf_control_lost();
    }
}

void perf_control_receive(int control, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = recv(control, (char *)data + done, size - done, 0);
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0 || errno != EINTR) {
            perf_control_lost();
        }
    }
}

void *perf_control_swap(int control, const void *data, size_t size, bool exact)
{
    uint64_t length = size;

    if (control == PERF_NO_PEER) {
        return memcpy(tool_allocated(malloc(size)), data, size);
    }
    perf_control_send(control, &length, sizeof(length));
    perf_control_send(control, data, size);
    perf_control_receive(control, &length, sizeof(length));
    if (exact ? length != size : length - 1 >= UCS_MIB) {
        tool_fail("the other side is out of step: use one version of ucx_perftest on both");
    }
    void *theirs = tool_allocated(malloc(length));
    perf_control_receive(control, theirs, length);
    return theirs;
}

void perf_control_watch(int control, int fd, int milliseconds)
{
    struct pollfd events[] = {{.fd = control, .events = POLLRDHUP}, {.fd = fd, .events = POLLIN}};

    if (poll(events, 2, milliseconds) > 0 && events[0].revents != 0) {
        perf_control_lost();
    }
}

static void perf_control_time_out(int control, int option, int seconds)
{
    struct timeval limit = {.tv_sec = seconds};

    setsockopt(control, SOL_SOCKET, option, &limit, sizeof(limit));
}

static int perf_control_greet(int control)
{
    char theirs[sizeof(PERF_GREETING)] = "";

    ucs_socket_set(control, IPPROTO_TCP, TCP_NODELAY, 1);
    ucs_socket_set(control, SOL_SOCKET, SO_KEEPALIVE, 1);
    ucs_socket_set(control, IPPROTO_TCP, TCP_KEEPIDLE, 10);
    ucs_socket_set(control, IPPROTO_TCP, TCP_KEEPINTVL, 2);
    perf_control_send(control, PERF_GREETING, strlen(PERF_GREETING));
    perf_control_time_out(control, SO_RCVTIMEO, 10);
    if (recv(control, theirs, strlen(PERF_GREETING), MSG_WAITALL) < 0 ||
        strcmp(theirs, PERF_GREETING) != 0) {
        tool_fail("the other side is not this version of Laneway's ucx_perftest: run it on both");
    }
    perf_control_time_out(control, SO_RCVTIMEO, 0);
    perf_control_time_out(control, SO_SNDTIMEO, 0);
    return control;
}

int perf_control_accept(unsigned port, bool is_ipv6)
{
    ucs_sockaddr_t address = {
        .v6 = {.sin6_family = is_ipv6 ? AF_INET6 : AF_INET, .sin6_port = htons((uint16_t)port)}};
    socklen_t size = ucs_sockaddr_size(&address);
    int listener   = socket(address.any.sa_family, SOCK_STREAM, 0);
    char text[UCS_SOCKADDR_TEXT];

    if (listener < 0 || !ucs_socket_set(listener, SOL_SOCKET, SO_REUSEADDR, 1) ||
        bind(listener, &address.any, size) != 0 || listen(listener, 1) != 0) {
        tool_fail("cannot listen on port %u (%s): -p chooses another", port, strerror(errno));
    }
    puts("Waiting for connection...");
    tool_flush();
    int control = accept(listener, &address.any, &size);
    if (control < 0) {
        tool_fail("cannot accept a client: %s", strerror(errno));
    }
    close(listener);
    printf("Accepted connection from %s\n", ucs_sockaddr_text(&address, text));
    tool_flush();
    return perf_control_greet(control);
}

int perf_control_connect(const char *host, unsigned port, bool is_ipv6)
{
    struct addrinfo hints = {.ai_family   = is_ipv6 ? AF_INET6 : AF_UNSPEC,
                             .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    char service[16];

    snprintf(service, sizeof(service), "%u", port);
    int error = getaddrinfo(host, service, &hints, &found);
    if (error != 0) {
        tool_fail("cannot find the host '%s': %s", host, gai_strerror(error));
    }
    bool is_refused = true;
    for (unsigned try = 0; try < PERF_CONNECT_TRIES && is_refused; try++) {
        is_refused = false;
        for (const struct addrinfo *next = found; next != NULL; next = next->ai_next) {
            int control = socket(next->ai_family, SOCK_STREAM, 0);
            if (control < 0) {
                error = errno;
                continue;
            }
            perf_control_time_out(control, SO_SNDTIMEO, 10);
            if (connect(control, next->ai_addr, next->ai_addrlen) == 0) {
                freeaddrinfo(found);
                return perf_control_greet(control);
            }
            error = errno == EINPROGRESS ? ETIMEDOUT : errno;
            is_refused |= error == ECONNREFUSED;
            close(control);
        }
        usleep(PERF_CONNECT_PAUSE);
    }
    tool_fail("cannot reach %s on port %u (%s): start ucx_perftest there first, with the same -p",
              host, port, strerror(error));
}
