/* What the soak's supervisor and its member processes share. */
#ifndef TEST_SOAK_SOAK_H
#define TEST_SOAK_SOAK_H

#include <ucs/time/clock.h>

#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#define SOAK_SEATS     4
#define SOAK_SURVIVORS 2 /* the first seats: never harmed, and they must not notice the rest */
#define SOAK_PATIENCE  (60 * UCS_SEC)
#define SOAK_DELAYS    1000 /* milliseconds, in the histogram */

#define SOAK_CHECK(condition) \
    ((condition) \
         ? (void)0 \
         : (fprintf(stderr, "%s:%d: violated: %s\n", __FILE__, __LINE__, #condition), _exit(1)))

typedef struct {
    char address[1024];
    char key[512];
    uint64_t region;
} soak_card_t;

typedef struct {
    size_t heap;
    size_t mappings;
    size_t descriptors;
} soak_usage_t;

typedef struct {
    /* Odd while `card` describes a member. Its member raises it, and the supervisor after a kill.
     */
    _Atomic uint64_t term;
    _Atomic ucs_time_t killed_at;
    _Atomic uint64_t checked; /* payloads, by all of its members */
    _Atomic unsigned census;  /* the last one that `usage` answers */
    soak_usage_t usage;
    soak_card_t card;
} soak_seat_t;

typedef struct {
    _Atomic unsigned census; /* odd: the survivors go quiet and report their usage */
    _Atomic uint64_t failed_operations;
    _Atomic uint64_t forced_closes;
    _Atomic uint64_t delays[SOAK_DELAYS]; /* from a kill to a survivor's error handler */
    soak_seat_t seats[SOAK_SEATS];
} soak_board_t;

void soak_member(soak_board_t *board, unsigned seat) __attribute__((noreturn));

#endif
