/* Usage: soak [DEATHS]
 *
 * Four processes trade checked traffic over the transports of UCX_TLS. Two of them are stopped,
 * killed and restarted at random, and endpoints to those are closed by force. Fails on a hang, a
 * wrong byte, a lost or doubled completion, an error between the other two, or growth in them. */
#include "soak.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define HEAP_SLACK (4 * UCS_MIB) /* pools keep their high-water mark */

static soak_board_t *board;
static pid_t members[SOAK_SEATS];

static void start(unsigned seat)
{
    members[seat] = fork();
    SOAK_CHECK(members[seat] >= 0);
    if (members[seat] == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        soak_member(board, seat);
    }
}

static void finish(unsigned index)
{
    soak_seat_t *seat = &board->seats[index];
    int status;

    seat->killed_at = ucs_time_now();
    kill(members[index], SIGKILL);
    seat->term += seat->term % 2;
    SOAK_CHECK(waitpid(members[index], &status, 0) > 0);
    SOAK_CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    seat->term += seat->term % 2;
}

static void nap(ucs_time_t since)
{
    SOAK_CHECK(waitpid(-1, NULL, WNOHANG) == 0); /* no member ends by itself */
    SOAK_CHECK(ucs_time_now() < since + SOAK_PATIENCE);
    usleep(200);
}

static void harm_one(void)
{
    unsigned index    = SOAK_SURVIVORS + random() % (SOAK_SEATS - SOAK_SURVIVORS);
    soak_seat_t *seat = &board->seats[index];
    uint64_t checked  = seat->checked;
    bool is_early     = random() % 8 == 0;

    /* Most die in the midst of traffic, and some while they start or connect. */
    for (ucs_time_t since = ucs_time_now(); !is_early && seat->checked == checked;) {
        nap(since);
    }
    usleep(random() % 500);
    if (random() % 8 == 0) {
        kill(members[index], SIGSTOP);
        usleep(random() % 2000);
        kill(members[index], random() % 2 ? SIGCONT : SIGSTOP);
    }
    finish(index);
    start(index);
}

/* With nobody else left, a survivor must come back to what it had at the last census. */
static soak_usage_t take_census(const soak_usage_t *before)
{
    soak_usage_t most = {0};

    for (unsigned i = SOAK_SURVIVORS; i < SOAK_SEATS; i++) {
        finish(i);
    }
    unsigned census = ++board->census;
    for (ucs_time_t since = ucs_time_now(), calm = since + 300 * UCS_MSEC;; nap(since)) {
        bool is_complete = ucs_time_now() > calm;
        most             = (soak_usage_t){0};
        for (const soak_seat_t *seat = board->seats; seat < board->seats + SOAK_SURVIVORS; seat++) {
            is_complete &= seat->census == census;
            most = (soak_usage_t){ucs_max(most.heap, seat->usage.heap),
                                  ucs_max(most.mappings, seat->usage.mappings),
                                  ucs_max(most.descriptors, seat->usage.descriptors)};
        }
        bool is_flat = before == NULL || (most.heap <= before->heap + HEAP_SLACK &&
                                          most.mappings <= before->mappings &&
                                          most.descriptors <= before->descriptors);
        if (is_complete && (is_flat || ucs_time_now() > since + SOAK_PATIENCE / 4)) {
            printf("a survivor has %zu KiB of heap, %zu shared mappings, %zu descriptors\n",
                   most.heap / UCS_KIB, most.mappings, most.descriptors);
            SOAK_CHECK(is_flat);
            return most;
        }
    }
}

static void run(unsigned deaths)
{
    board->census += board->census % 2;
    for (unsigned i = SOAK_SURVIVORS; i < SOAK_SEATS; i++) {
        start(i);
    }
    while (deaths-- > 0) {
        harm_one();
    }
}

static unsigned delay_percentile(unsigned percent)
{
    uint64_t total = 0, seen = 0;
    unsigned delay = 0;

    for (unsigned i = 0; i < SOAK_DELAYS; i++) {
        total += board->delays[i];
    }
    while ((seen += board->delays[delay]) * 100 < total * percent) {
        delay++;
    }
    return delay + 1;
}

int main(int argc, char **argv)
{
    unsigned deaths  = argc > 1 ? (unsigned)strtoul(argv[1], NULL, 0) : 200;
    uint64_t checked = 0;

    if (deaths == 0 || argc > 2) {
        fprintf(stderr, "usage: soak [DEATHS]\n");
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    SOAK_CHECK(board != MAP_FAILED);
    for (unsigned i = 0; i < SOAK_SURVIVORS; i++) {
        start(i);
    }
    run(deaths / 5);
    soak_usage_t early = take_census(NULL);
    run(deaths - deaths / 5);
    take_census(&early);
    for (unsigned i = 0; i < SOAK_SURVIVORS; i++) {
        kill(members[i], SIGSTOP); /* or one would see the other go */
        SOAK_CHECK(waitpid(members[i], NULL, WUNTRACED) > 0);
    }
    for (unsigned i = 0; i < SOAK_SURVIVORS; i++) {
        finish(i);
    }
    for (unsigned i = 0; i < SOAK_SEATS; i++) {
        checked += board->seats[i].checked;
    }
    printf("%u deaths, %" PRIu64 " forced closes, %" PRIu64 " payloads checked, %" PRIu64
           " operations failed cleanly\n",
           deaths, board->forced_closes, checked, board->failed_operations);
    printf("a death was reported within %u ms (median), %u ms (99%%), %u ms (all)\n",
           delay_percentile(50), delay_percentile(99), delay_percentile(100));
    return 0;
}
