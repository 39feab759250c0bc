/* Usage: detect KILLS
 *
 * Kills an idle peer, over the transports of UCX_TLS, and prints how long the error handler took to
 * run. Public API only. */
#include <ucp/api/ucp.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (puts("failed: " #condition), exit(1)))
#define MAX_KILLS          10000

static ucp_worker_h worker;
static double failed_at;

static double milliseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void on_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    failed_at = milliseconds();
}

static void open_worker(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;

    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
}

static void finish(ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_PTR(request)) {
        while (ucp_request_check_status(request) == UCS_INPROGRESS) {
            ucp_worker_progress(worker);
        }
        ucp_request_free(request);
    }
}

/* Started afresh, so that it has none of the watcher's sockets. Its address goes to stdout. */
static void be_victim(void)
{
    ucp_address_t *address;
    size_t length;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_worker();
    REQUIRE(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    REQUIRE(write(STDOUT_FILENO, address, length) == (ssize_t)length);
    for (;;) {
        finish(ucp_tag_recv_nbx(worker, NULL, 0, 0, 0, &(ucp_request_param_t){0}));
    }
}

static double kill_one(void)
{
    char address[4096];
    ucp_ep_params_t params       = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address     = (ucp_address_t *)address,
                                    .err_mode    = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_failure, NULL}};
    ucp_request_param_t by_force = {UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE};
    ucp_ep_h ep;
    int ends[2];

    failed_at = 0;
    REQUIRE(pipe(ends) == 0);
    pid_t victim = fork();
    REQUIRE(victim >= 0);
    if (victim == 0) {
        dup2(ends[1], STDOUT_FILENO);
        _exit(execl("/proc/self/exe", "detect", "victim", NULL));
    }
    close(ends[1]);
    REQUIRE(read(ends[0], address, sizeof(address)) > 0);
    REQUIRE(ucp_ep_create(worker, &params, &ep) == UCS_OK);
    finish(ucp_tag_send_sync_nbx(ep, NULL, 0, 0, &(ucp_request_param_t){0}));
    /* The kill may fall anywhere between two checks. */
    for (double end = milliseconds() + 50 * drand48(); milliseconds() < end;) {
        ucp_worker_progress(worker);
    }
    double killed_at = milliseconds();
    REQUIRE(failed_at == 0 && kill(victim, SIGKILL) == 0);
    while (failed_at == 0) {
        ucp_worker_progress(worker);
        REQUIRE(milliseconds() < killed_at + 60e3);
    }
    finish(ucp_ep_close_nbx(ep, &by_force));
    REQUIRE(waitpid(victim, NULL, 0) == victim && close(ends[0]) == 0);
    return failed_at - killed_at;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    static double delays[MAX_KILLS];
    size_t kills = argc == 2 ? strtoul(argv[1], NULL, 0) : 0;

    if (argc == 2 && strcmp(argv[1], "victim") == 0) {
        be_victim();
    }
    if (kills == 0 || kills > MAX_KILLS) {
        fprintf(stderr, "usage: detect KILLS, up to %d\n", MAX_KILLS);
        return 2;
    }
    open_worker();
    for (size_t i = 0; i < kills; i++) {
        delays[i] = kill_one();
    }
    qsort(delays, kills, sizeof(*delays), compare);
    printf("%zu kills: median %.1f ms, worst %.1f ms\n", kills, delays[kills / 2],
           delays[kills - 1]);
    return 0;
}
