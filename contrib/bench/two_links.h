/* Two ranks as two hosts: each has a network of its own, and two links join them. */
#ifndef BENCH_TWO_LINKS_H
#define BENCH_TWO_LINKS_H

#include "measure.h"

#include <stdarg.h>
#include <stdbool.h>
#include <sys/socket.h>

static inline void run_ip(const char *format, ...)
{
    char command[512] = "PATH=$PATH:/usr/sbin:/sbin; set -e; ";
    va_list args;

    va_start(args, format);
    vsnprintf(command + strlen(command), sizeof(command) - strlen(command), format, args);
    va_end(args);
    REQUIRE(system(command) == 0);
}

/* Returns the other rank's process id, once it has come this far. */
static inline pid_t meet_over(int socket)
{
    pid_t pid = getpid();

    REQUIRE(send(socket, &pid, sizeof(pid), 0) > 0 && recv(socket, &pid, sizeof(pid), 0) > 0);
    return pid;
}

static inline void join_by_two_links(int rank, int socket)
{
    REQUIRE(unshare(CLONE_NEWNET) == 0);
    pid_t other = meet_over(socket);
    if (rank == 0) {
        run_ip("for i in 0 1; do ip link add link$i type veth peer name link$i netns %d; done",
               other);
    }
    meet_over(socket);
    run_ip("for i in 0 1; do ip address add 10.8.$i.%d/24 dev link$i; ip link set link$i up; done;"
           "until [ $(ip link | grep -c 'state UP') = 2 ]; do sleep 0.01; done",
           1 + rank);
}

static inline int busier_link(void)
{
    FILE *file               = fopen("/proc/self/net/dev", "r");
    unsigned long packets[2] = {0}, count;
    char line[256];
    int link;

    REQUIRE(file != NULL);
    while (fgets(line, sizeof(line), file) != NULL) {
        if (sscanf(line, " link%d: %*u %lu", &link, &count) == 2) {
            packets[link != 0] = count;
        }
    }
    fclose(file);
    return packets[1] > packets[0];
}

/* For rank 0. In a silent loss, packets both ways go to hardware addresses that nobody has. */
static inline void cut_link(int link, bool is_silent)
{
    if (is_silent) {
        run_ip("i=%d; ip link set link$i address 02:00:00:00:00:01;"
               "ip neigh replace 10.8.$i.2 dev link$i lladdr 02:00:00:00:00:02 nud permanent",
               link);
    } else {
        run_ip("ip link set link%d down", link);
    }
}

#endif
