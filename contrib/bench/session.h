/* The UCP set-up that the benchmark programs share. It uses the public API only. */
#ifndef BENCH_SESSION_H
#define BENCH_SESSION_H

#include "measure.h"

#include <stdbool.h>
#include <ucp/api/ucp.h>

static const ucp_request_param_t plain;
static bool is_crowded; /* more processes than cores: yield when idle, as an MPI then does */

static inline void finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status;

    REQUIRE(!UCS_PTR_IS_ERR(request));
    if (request != NULL) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            if (ucp_worker_progress(worker) == 0 && is_crowded) {
                sched_yield();
            }
        }
        REQUIRE(status == UCS_OK);
        ucp_request_free(request);
    }
}

static inline ucp_context_h open_context(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features   = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                                       UCP_FEATURE_AMO64};
    ucp_context_h context;

    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    return context;
}

static inline ucp_worker_h open_worker(ucp_context_h context)
{
    ucp_worker_params_t params = {.field_mask  = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = getenv("BENCH_MULTI") != NULL
                                                     ? UCS_THREAD_MODE_MULTI
                                                     : UCS_THREAD_MODE_SINGLE};
    ucp_worker_h worker;

    REQUIRE(ucp_worker_create(context, &params, &worker) == UCS_OK);
    return worker;
}

static inline ucp_ep_h open_endpoint(ucp_worker_h worker, const void *address)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_ep_h ep;

    if (getenv("BENCH_PEER_ERRORS") != NULL) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    }
    REQUIRE(ucp_ep_create(worker, &params, &ep) == UCS_OK);
    return ep;
}

/* For two workers of one process. */
static inline ucp_ep_h link_workers(ucp_worker_h from, ucp_worker_h to)
{
    ucp_address_t *address;
    size_t length;

    REQUIRE(ucp_worker_get_address(to, &address, &length) == UCS_OK);
    ucp_ep_h ep = open_endpoint(from, address);
    ucp_worker_release_address(to, address);
    return ep;
}

static inline void finish_between(ucp_worker_h a, ucp_worker_h b, ucs_status_ptr_t request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS) {
        ucp_worker_progress(a);
        ucp_worker_progress(b);
    }
    finish(a, request);
}

#endif
