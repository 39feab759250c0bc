/* What the examples share. Build one with: cc tags.c $(pkg-config --cflags --libs ucx) */
#ifndef EXAMPLES_COMMON_H
#define EXAMPLES_COMMON_H

#include <ucp/api/ucp.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) check(call, #call)

static const ucp_request_param_t defaults;
static ucp_context_h context;
static ucp_worker_h worker;

static inline void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
        exit(EXIT_FAILURE);
    }
}

static inline void start(uint64_t features)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};

    CHECK(ucp_init(&params, NULL, &context));
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
}

static inline void stop(void)
{
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}

/* An _nbx call returns NULL if it is done, an error, or a request that progress completes. */
static inline ucs_status_t finish(ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        ucp_worker_progress(worker);
    }
    ucp_request_free(request);
    return status;
}

/* Makes a second process and an endpoint to it, and returns 0 in the parent and 1 in the child.
 * A socket carries the workers' addresses here; in a real job the launcher does that. */
static inline int start_pair(uint64_t features, ucp_ep_h *ep)
{
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    char peer[4096];
    int ends[2];
    pid_t child = -1;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) != 0 || (child = fork()) < 0) {
        check(UCS_ERR_IO_ERROR, "starting the second process");
    }
    int rank = child == 0;
    close(ends[!rank]);
    start(features);
    CHECK(ucp_worker_query(worker, &own));
    if (write(ends[rank], own.address, own.address_length) < 0 ||
        read(ends[rank], peer, sizeof(peer)) <= 0) {
        check(UCS_ERR_IO_ERROR, "exchanging addresses");
    }
    close(ends[rank]);
    ucp_worker_release_address(worker, own.address);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address    = (ucp_address_t *)peer};
    CHECK(ucp_ep_create(worker, &params, ep));
    return rank;
}

/* Returns the process's exit status. */
static inline int stop_pair(ucp_ep_h ep)
{
    int status = 0;

    CHECK(finish(ucp_ep_close_nbx(ep, &defaults)));
    stop();
    return wait(&status) > 0 && status != 0;
}

#endif
