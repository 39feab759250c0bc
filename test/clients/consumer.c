/* A program as another project would build it: sends itself one message. */
#include <ucp/api/ucp.h>

#include <stdio.h>
#include <stdlib.h>

static void require(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
        exit(EXIT_FAILURE);
    }
}

static ucs_status_t await(ucp_worker_h worker, ucs_status_ptr_t request)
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

int main(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t worker_params = {0};
    ucp_worker_attr_t attr            = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_request_param_t plain         = {0};
    const char sent[]                 = "consumer ok";
    char received[sizeof(sent)]       = "";
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;

    /* Open MPI's sources use these two, which are no part of the UCP API. */
    UCS_STATIC_ASSERT(sizeof(ucp_tag_t) == 8);
    puts(ucs_memory_type_names[UCS_MEMORY_TYPE_HOST]);

    require(ucp_init(&params, NULL, &context), "ucp_init");
    require(ucp_worker_create(context, &worker_params, &worker), "ucp_worker_create");
    require(ucp_worker_query(worker, &attr), "ucp_worker_query");
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .address    = attr.address};
    require(ucp_ep_create(worker, &ep_params, &ep), "ucp_ep_create");
    ucp_worker_release_address(worker, attr.address);

    require(await(worker, ucp_tag_send_nbx(ep, sent, sizeof(sent), 1, &plain)), "send");
    require(await(worker, ucp_tag_recv_nbx(worker, received, sizeof(received), 1, 1, &plain)),
            "receive");
    puts(received);

    require(await(worker, ucp_ep_close_nbx(ep, &plain)), "close");
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return EXIT_SUCCESS;
}
