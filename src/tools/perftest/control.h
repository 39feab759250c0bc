/* The socket over which client and server agree on a test, and notice each other's end. A process
 * that runs a test against itself has PERF_NO_PEER in its place. */
#ifndef TOOLS_PERFTEST_CONTROL_H_
#define TOOLS_PERFTEST_CONTROL_H_

#include <ucs/sys/compiler.h>

#define PERF_NO_PEER (-1)

int perf_control_accept(unsigned port, bool is_ipv6);
int perf_control_connect(const char *host, unsigned port, bool is_ipv6);

void perf_control_send(int control, const void *data, size_t size);
void perf_control_receive(int control, void *data, size_t size);

/* Gives these bytes, and returns the peer's in memory to free. With `exact`, the sizes are equal.
 */
void *perf_control_swap(int control, const void *data, size_t size, bool exact);

/* Waits until `fd` (-1 for none) is readable or the time is up. Fails if the peer has gone. */
void perf_control_watch(int control, int fd, int milliseconds);

#endif
