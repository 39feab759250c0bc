#ifndef BENCH_LOOPBACK_H
#define BENCH_LOOPBACK_H

#include "measure.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

/* Reno, as the library chooses within a host: a default that paces would raise the floor. */
static inline void connect_pair(int pair[2])
{
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length      = sizeof(at);
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    REQUIRE(!bind(listener, (void *)&at, length) && !listen(listener, 1));
    REQUIRE(!getsockname(listener, (void *)&at, &length));
    pair[0] = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(!connect(pair[0], (void *)&at, length));
    pair[1] = accept(listener, NULL, NULL);
    for (int i = 0; i < 2; i++) {
        REQUIRE(!setsockopt(pair[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
        REQUIRE(!setsockopt(pair[i], IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno")));
    }
}

#endif
