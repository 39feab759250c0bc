/* A server that doubles a number for one client, and sleeps while it has nothing to do.
 *
 *   ./client_server server 127.0.0.1 13337 &
 *   ./client_server client 127.0.0.1 13337 */
#include "common.h"

#include <netdb.h>
#include <stdbool.h>
#include <string.h>

static const ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                          .flags        = UCP_STREAM_RECV_FLAG_WAITALL};
static ucp_conn_request_h caller;
static bool peer_is_gone;

static void on_caller(ucp_conn_request_h request, void *listener)
{
    if (caller == NULL) {
        caller = request;
    } else {
        ucp_listener_reject(*(ucp_listener_h *)listener, request);
    }
}

static void on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    peer_is_gone = true;
}

static ucp_ep_h open_endpoint(ucp_ep_params_t params)
{
    ucp_ep_h ep;

    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode       = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_error;
    CHECK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static void progress_or_sleep(void)
{
    if (ucp_worker_progress(worker) == 0) {
        CHECK(ucp_worker_wait(worker));
    }
}

static ucp_ep_h serve(ucs_sock_addr_t address)
{
    ucp_listener_h listener;
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr     = address,
                                    .conn_handler = {on_caller, &listener}};
    size_t length;
    int number;

    CHECK(ucp_listener_create(worker, &params, &listener));
    puts("listening");
    fflush(stdout);
    while (caller == NULL) {
        progress_or_sleep();
    }
    ucp_ep_h ep = open_endpoint(
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = caller});
    ucp_listener_destroy(listener);
    CHECK(finish(ucp_stream_recv_nbx(ep, &number, sizeof(number), &length, &whole)));
    number *= 2;
    CHECK(finish(ucp_stream_send_nbx(ep, &number, sizeof(number), &defaults)));
    while (!peer_is_gone) {
        progress_or_sleep();
    }
    return ep;
}

static ucp_ep_h ask(ucs_sock_addr_t address)
{
    ucp_ep_h ep = open_endpoint(
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                          .flags      = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                          .sockaddr   = address});
    int number = 21;
    size_t length;

    CHECK(finish(ucp_stream_send_nbx(ep, &number, sizeof(number), &defaults)));
    CHECK(finish(ucp_stream_recv_nbx(ep, &number, sizeof(number), &length, &whole)));
    printf("the server answered %d\n", number);
    return ep;
}

int main(int argc, char **argv)
{
    struct addrinfo *host;

    if (argc != 4 || getaddrinfo(argv[2], argv[3], NULL, &host) != 0) {
        fprintf(stderr, "usage: %s server|client HOST PORT\n", argv[0]);
        return EXIT_FAILURE;
    }
    ucs_sock_addr_t address = {host->ai_addr, host->ai_addrlen};
    start(UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP);
    ucp_ep_h ep = strcmp(argv[1], "server") == 0 ? serve(address) : ask(address);
    CHECK(finish(ucp_ep_close_nbx(ep, &defaults)));
    stop();
    freeaddrinfo(host);
    return EXIT_SUCCESS;
}
