/* What a worker keeps for its peers on UD or SRD, and what they cost an idle progress call.
 * Usage: peers COUNT
 *
 * A child process plays the peers. Each is an endpoint of its one worker, and so a connection of
 * its own to the measured worker; they share only the address handle, as the ranks of a host do. */
#include "../bench/session.h"

#include <dirent.h>
#include <dlfcn.h>
#include <malloc.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#define GROUP 256 /* peers that talk at once */

static ucp_worker_h worker;
static long arrived;
static bool answers;

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    arrived++;
    if (answers) {
        void *request = ucp_am_send_nbx(param->reply_ep, 0, NULL, 0, &arrived, 0, &plain);
        REQUIRE(!UCS_PTR_IS_ERR(request));
        if (request != NULL) {
            ucp_request_free(request);
        }
    }
    return UCS_OK;
}

static void start(void)
{
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .cb = on_message};

    worker = open_worker(open_context());
    REQUIRE(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK);
}

static void await(long count)
{
    while (arrived < count) {
        if (ucp_worker_progress(worker) == 0) {
            sched_yield();
        }
    }
}

static void play_peers(int channel)
{
    ucp_request_param_t reply = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags        = UCP_AM_SEND_FLAG_REPLY};
    char address[4096];
    long made = 0;

    REQUIRE(read(channel, address, sizeof(address)) > 0);
    start();
    for (long count; read(channel, &count, sizeof(count)) == sizeof(count); await(count)) {
        for (; made < count; made++) {
            void *request =
                ucp_am_send_nbx(open_endpoint(worker, address), 0, NULL, 0, &made, 0, &reply);
            REQUIRE(!UCS_PTR_IS_ERR(request));
            if (request != NULL) {
                ucp_request_free(request);
            }
            await(made - GROUP);
        }
    }
}

static double cpu_ns(void)
{
    struct timespec time;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

/* The mean over two seconds, so that every timer has its share. */
static double idle_ns(void)
{
    double start = cpu_ns();
    long calls   = 0;

    for (double end = now_ns() + 2e9; now_ns() < end; calls += 10000) {
        for (int i = 0; i < 10000; i++) {
            ucp_worker_progress(worker);
        }
    }
    return (cpu_ns() - start) / (double)calls;
}

static long count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    long count  = 0;

    REQUIRE(folder != NULL);
    while (readdir(folder) != NULL) {
        count++;
    }
    closedir(folder);
    return count;
}

static double heap_bytes(void)
{
    struct mallinfo2 info = mallinfo2();

    return (double)(info.uordblks + info.hblkhd);
}

int main(int argc, char **argv)
{
    long (*counter)(const char *) = (long (*)(const char *))dlsym(RTLD_DEFAULT, "efa_sim_count");
    long (*set)(const char *, long) =
        (long (*)(const char *, long))dlsym(RTLD_DEFAULT, "efa_sim_set");
    long counts[] = {2, argc == 2 ? strtol(argv[1], NULL, 0) : 0};
    double heap[2], locked[2], idle[2];
    ucp_address_t *address;
    size_t length;
    int channel[2];

    REQUIRE(counts[1] > 2 && counter != NULL &&
            socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) == 0);
    if (fork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(channel[0]);
        play_peers(channel[1]);
        _exit(0);
    }
    long descriptors = count_descriptors();
    answers          = true;
    start();
    REQUIRE(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    REQUIRE(write(channel[0], address, length) == (ssize_t)length);
    for (int i = 0; i < 2; i++) {
        REQUIRE(write(channel[0], &counts[i], sizeof(long)) == sizeof(long));
        await(counts[i]);
        set("yield", 0);
        idle_ns(); /* for the last acknowledgements, and for pools to shrink */
        idle[i]   = idle_ns();
        heap[i]   = heap_bytes();
        locked[i] = (double)counter("locked_bytes");
        set("yield", 1);
    }
    printf(
        "%ld peers: %.0f bytes each, and %.1f MiB more of receive buffers in all; %ld descriptors, "
        "%ld RC queue pairs; an idle call takes %.1f ns, %.2f times that with 2\n",
        counts[1], (heap[1] - heap[0]) / (double)(counts[1] - 2),
        (locked[1] - locked[0]) / (1 << 20), count_descriptors() - descriptors, counter("rc_qps"),
        idle[1], idle[1] / idle[0]);
    fflush(stdout);
    _exit(0);
}
