/* Memory, descriptors and costs that grow with a job, whichever libucp is loaded.
 * Usage: scale CASE N; prints one number. */
#include "session.h"

#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum {
    MAX_PEERS   = 256,
    MAX_ADDRESS = 8192,
    MESSAGES    = 20000,
    LARGEST     = 65536
};

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_worker_h peer;

static double pss_bytes(void)
{
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    char line[256];

    REQUIRE(file != NULL);
    do {
        REQUIRE(fgets(line, sizeof(line), file) != NULL);
    } while (strncmp(line, "Pss:", 4) != 0);
    fclose(file);
    return strtod(line + 4, NULL) * 1024;
}

static double open_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count   = -3; /* ".", ".." and the listing's own */

    REQUIRE(folder != NULL);
    while (readdir(folder) != NULL) {
        count++;
    }
    closedir(folder);
    return count;
}

typedef struct {
    long arrivals;
    double results[MAX_PEERS];
    char addresses[MAX_PEERS][MAX_ADDRESS];
} board_t;

static void meet(board_t *board, long ranks)
{
    static long wanted;

    wanted += ranks;
    __atomic_add_fetch(&board->arrivals, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&board->arrivals, __ATOMIC_SEQ_CST) < wanted) {
        ucp_worker_progress(worker);
        sched_yield();
    }
}

static void run_rank(board_t *board, long rank, long ranks, double (*read_result)(void))
{
    static const size_t sizes[] = {8, 4096, LARGEST};
    size_t extent               = (size_t)(ranks + 1) * LARGEST;
    char *buffers = mmap(NULL, extent, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *requests[2 * MAX_PEERS];
    ucp_ep_h eps[MAX_PEERS];
    ucp_address_t *address;
    size_t length;

    is_crowded = true;
    worker     = open_worker(open_context());
    REQUIRE(ucp_worker_get_address(worker, &address, &length) == UCS_OK && length <= MAX_ADDRESS);
    memcpy(board->addresses[rank], address, length);
    meet(board, ranks);
    for (long i = 0; i < ranks; i++) {
        eps[i] = open_endpoint(worker, board->addresses[i]);
    }
    for (uint64_t round = 0; round < 30; round++) {
        size_t size = sizes[round % 3];
        stamp(buffers, size, round);
        for (long i = 0; i < ranks; i++) {
            requests[i] = ucp_tag_recv_nbx(worker, buffers + (i + 1) * LARGEST, size, (ucp_tag_t)i,
                                           UINT64_MAX, &plain);
        }
        for (long i = 0; i < ranks; i++) {
            requests[ranks + i] =
                ucp_tag_send_nbx(eps[(rank + i) % ranks], buffers, size, (ucp_tag_t)rank, &plain);
        }
        for (long i = 0; i < ranks; i++) {
            finish(worker, requests[i]);
            finish(worker, requests[ranks + i]);
            check_stamp(buffers + (i + 1) * LARGEST, size, round);
        }
    }
    meet(board, ranks);
    munmap(buffers, extent);
    meet(board, ranks);
    board->results[rank] = read_result();
    meet(board, ranks);
}

/* The sum over the ranks. */
static double after_all_to_all(long ranks, double (*read_result)(void))
{
    board_t *board =
        mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    double total = 0;
    int status;

    REQUIRE(board != MAP_FAILED && ranks <= MAX_PEERS);
    for (long rank = 0; rank < ranks; rank++) {
        if (fork() == 0) {
            alarm(100);
            run_rank(board, rank, ranks, read_result);
            _exit(0);
        }
    }
    while (wait(&status) > 0) {
        REQUIRE(status == 0);
    }
    for (long rank = 0; rank < ranks; rank++) {
        total += board->results[rank];
    }
    return total;
}

static double job_mib(long ranks)
{
    return after_all_to_all(ranks, pss_bytes) / (1 << 20);
}
static double descriptors(long ranks)
{
    return after_all_to_all(ranks, open_descriptors) / (double)ranks;
}

static void transfer(ucp_ep_h over, ucp_worker_h from, ucp_worker_h to)
{
    uint64_t sent = 1, received = 0;
    void *request = ucp_tag_recv_nbx(to, &received, 8, 0, UINT64_MAX, &plain);

    finish_between(from, to, ucp_tag_send_nbx(over, &sent, 8, 0, &plain));
    finish_between(to, from, request);
    REQUIRE(received == sent);
}

static void one_message(void)
{
    transfer(ep, worker, peer);
}

static void open_two(void)
{
    context = open_context();
    worker  = open_worker(context);
    peer    = open_worker(context);
    ep      = link_workers(worker, peer);
    one_message();
}

static double pss_after_pile(const char *buffer, size_t size)
{
    for (int i = 0; i < MESSAGES; i++) {
        finish_between(worker, peer, ucp_tag_send_nbx(ep, buffer, size, 1, &plain));
    }
    one_message();
    return pss_bytes();
}

/* Of a second pile, so that a transport's own buffers do not count. */
static double unexpected_bytes(long size)
{
    char *buffer = new_buffer((size_t)size);

    open_two();
    double first = pss_after_pile(buffer, (size_t)size);
    double both  = pss_after_pile(buffer, (size_t)size);
    free(buffer);
    return (both - first) / MESSAGES;
}

static double endpoint_bytes(long count)
{
    open_two();
    double before = pss_bytes();
    for (long i = 0; i < count; i++) {
        link_workers(worker, peer);
    }
    return (pss_bytes() - before) / (double)count;
}

static double endpoint_ns(long count)
{
    ucp_address_t *address;
    size_t length;

    open_two();
    REQUIRE(ucp_worker_get_address(peer, &address, &length) == UCS_OK);
    double start = now_ns();
    for (long i = 0; i < count; i++) {
        open_endpoint(worker, address);
    }
    return (now_ns() - start) / (double)count;
}

static void idle_call(void)
{
    ucp_worker_progress(worker);
}

/* Once every one of `workers` has sent to every other. */
static double idle_ns(long workers)
{
    ucp_worker_h all[MAX_PEERS];

    REQUIRE(workers >= 2 && workers <= MAX_PEERS);
    context = open_context();
    for (long i = 0; i < workers; i++) {
        all[i] = open_worker(context);
    }
    for (long i = 0; i < workers * workers; i++) {
        if (i / workers != i % workers) {
            transfer(link_workers(all[i / workers], all[i % workers]), all[i / workers],
                     all[i % workers]);
        }
    }
    worker = all[0];
    return median_ns(idle_call, 200000, 1);
}

/* One message, behind `depth` posted receives and as many unexpected messages. */
static double match_ns(long depth)
{
    open_two();
    for (ucp_tag_t i = 1; i <= (ucp_tag_t)depth; i++) {
        REQUIRE(UCS_PTR_IS_PTR(
            ucp_tag_recv_nbx(peer, NULL, 0, i << 32, i % 2 ? UINT64_MAX : ~0xff00UL, &plain)));
        finish_between(worker, peer, ucp_tag_send_nbx(ep, NULL, 0, i << 32 | 1, &plain));
    }
    return median_ns(one_message, 1 + (long)(1e7 / median_ns(one_message, 1, 1)), 1);
}

static _Thread_local ucp_worker_h own_worker;
static _Thread_local ucp_ep_h own_ep;

static void own_message(void)
{
    transfer(own_ep, own_worker, own_worker);
}

/* `slot` holds the CPU to run on, and then the cost. */
static void *run_own_worker(void *slot)
{
    pin((int)*(double *)slot);
    own_worker      = open_worker(context);
    own_ep          = link_workers(own_worker, own_worker);
    *(double *)slot = median_ns(own_message, 100000, 1);
    return NULL;
}

/* Two workers, each sending to itself, in 1 process with two threads or in 2 processes. */
static double two_workers_ns(long processes)
{
    double slots[] = {0, 1};
    pthread_t thread;
    int status;

    if (processes == 2 && fork() == 0) {
        context = open_context();
        run_own_worker(&slots[1]);
        _exit(0);
    }
    ucp_params_t params = {.field_mask =
                               UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features          = UCP_FEATURE_TAG,
                           .mt_workers_shared = processes == 1};
    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    REQUIRE(processes == 2 || pthread_create(&thread, NULL, run_own_worker, &slots[1]) == 0);
    run_own_worker(&slots[0]);
    REQUIRE(processes == 2 ? wait(&status) > 0 && status == 0 : pthread_join(thread, NULL) == 0);
    return slots[0];
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        double (*measure)(long);
    } cases[]    = {{"job_mib", job_mib},
                    {"descriptors", descriptors},
                    {"unexpected_bytes", unexpected_bytes},
                    {"endpoint_bytes", endpoint_bytes},
                    {"endpoint_ns", endpoint_ns},
                    {"idle_ns", idle_ns},
                    {"match_ns", match_ns},
                    {"two_workers_ns", two_workers_ns}};
    size_t which = 0;

    REQUIRE(argc == 3);
    while (strcmp(cases[which].name, argv[1]) != 0) {
        REQUIRE(++which < sizeof(cases) / sizeof(*cases));
    }
    printf("%.1f\n", cases[which].measure(strtol(argv[2], NULL, 0)));
    fflush(stdout);
    _exit(0);
}
