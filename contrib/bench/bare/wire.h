/* What moves the bytes: memory.c or socket.c. */
#ifndef BENCH_BARE_WIRE_H
#define BENCH_BARE_WIRE_H

#include "../measure.h"
#include "mpi.h"

#include <stdbool.h>

enum {
    MAX_RANKS     = 64,
    MAX_TRANSFERS = 2 * MAX_RANKS
};

typedef struct {
    char *data;
    size_t length;
    int peer;
    bool is_send;
    bool is_blocking; /* its caller overwrites the data next, and does not wait for an answer */
    bool has_gaps;    /* 64 bytes of every 128 */
    const uint64_t *other; /* unless NULL, each word that lands is at least the one there */
    uint64_t serial;
} transfer_t;

void wire_open(void); /* before the fork */
void wire_start(transfer_t *transfer);
void wire_finish(transfer_t *transfers, int count);
size_t wire_peek(int peer); /* waits for the length of the next message */

#endif
