/* Usage: growth unexpected|posted|queued|endpoints|clients COUNT
 *
 * Does one job of that size between two workers of this process, over the transports of UCX_TLS,
 * and prints the time and the resident memory that each unit of it took. Public API only. */
#include <ucp/api/ucp.h>

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (puts("failed: " #condition), exit(1)))

static ucp_worker_h sender, receiver;
static ucp_ep_params_t to_receiver = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
static ucp_ep_h ep;
static size_t unfinished;

static void on_sent(void *request, ucs_status_t status, void *arg)
{
    REQUIRE(status == UCS_OK);
    unfinished--;
    ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *arg)
{
    on_sent(request, status, arg);
}

static void track(ucs_status_ptr_t result)
{
    REQUIRE(!UCS_PTR_IS_ERR(result));
    unfinished += result != NULL;
}

static void send_tag(ucp_ep_h to, ucp_tag_t tag)
{
    static const ucp_request_param_t param = {UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = on_sent};
    static const uint64_t word;

    track(ucp_tag_send_nbx(to, &word, sizeof(word), tag, &param));
}

static void receive_tag(ucp_tag_t tag)
{
    static const ucp_request_param_t param = {
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv = on_received};
    static uint64_t word;

    unfinished++;
    REQUIRE(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(receiver, &word, sizeof(word), tag, ~0ul, &param)));
}

static void progress_down_to(size_t left)
{
    while (unfinished > left) {
        ucp_worker_progress(sender);
        ucp_worker_progress(receiver);
    }
}

static void exchange(ucp_ep_h through, ucp_tag_t tag)
{
    receive_tag(tag);
    send_tag(through, tag);
    progress_down_to(0);
}

/* This and the next match in reverse order, which is the worst for a list. */
static void job_unexpected(size_t count)
{
    for (size_t i = 0; i < count; i++) {
        send_tag(ep, i);
        progress_down_to(100);
    }
    exchange(ep, count);
    for (size_t i = count; i-- > 0; progress_down_to(100)) {
        receive_tag(i);
    }
}

static void job_posted(size_t count)
{
    for (size_t i = 0; i < count; i++) {
        receive_tag(i);
    }
    for (size_t i = count; i-- > 0; progress_down_to(i + 100)) {
        send_tag(ep, i);
    }
}

static void job_queued(size_t count)
{
    for (size_t i = 0; i < count; i++) {
        send_tag(ep, i);
    }
    for (size_t i = 0; i < count; i++) {
        receive_tag(i);
    }
}

static void job_endpoints(size_t count)
{
    for (size_t i = 0; i < count; i++) {
        REQUIRE(ucp_ep_create(sender, &to_receiver, &ep) == UCS_OK);
        exchange(ep, i);
    }
}

static void on_request(ucp_conn_request_h request, void *arg)
{
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    ucp_ep_h accepted;

    REQUIRE(ucp_ep_create(receiver, &params, &accepted) == UCS_OK);
}

/* They call a hundred at a time. */
static void job_clients(size_t count)
{
    struct sockaddr_in any_port  = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t listen = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = {(struct sockaddr *)&any_port, sizeof(any_port)},
                                    .conn_handler = {on_request, NULL}};
    ucp_listener_attr_t bound    = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_ep_params_t dial         = {UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                    .flags    = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                    .sockaddr = {(struct sockaddr *)&bound.sockaddr, sizeof(any_port)}};
    ucp_listener_h listener;

    REQUIRE(ucp_listener_create(receiver, &listen, &listener) == UCS_OK);
    REQUIRE(ucp_listener_query(listener, &bound) == UCS_OK);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(ucp_ep_create(sender, &dial, &ep) == UCS_OK);
        receive_tag(i);
        send_tag(ep, i);
        progress_down_to(i % 100 == 99 ? 0 : SIZE_MAX);
    }
}

static void set_up(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;

    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &(ucp_worker_params_t){0}, &sender) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &(ucp_worker_params_t){0}, &receiver) == UCS_OK);
    REQUIRE(ucp_worker_get_address(receiver, &address, &length) == UCS_OK);
    to_receiver.address = address;
    job_endpoints(1);
}

static double microseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static double peak_bytes(void)
{
    struct rusage usage;

    getrusage(RUSAGE_SELF, &usage);
    return (double)usage.ru_maxrss * 1024;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(size_t count);
    } jobs[]     = {{"unexpected", job_unexpected},
                    {"posted", job_posted},
                    {"queued", job_queued},
                    {"endpoints", job_endpoints},
                    {"clients", job_clients}};
    size_t count = argc == 3 ? strtoul(argv[2], NULL, 0) : 0;

    for (size_t i = 0; count > 0 && i < sizeof(jobs) / sizeof(*jobs); i++) {
        if (strcmp(argv[1], jobs[i].name) == 0) {
            set_up();
            double bytes = peak_bytes(), start = microseconds();
            jobs[i].run(count);
            progress_down_to(0);
            printf("%s %zu: %.3f us and %.0f bytes each\n", argv[1], count,
                   (microseconds() - start) / (double)count,
                   (peak_bytes() - bytes) / (double)count);
            return 0;
        }
    }
    fprintf(stderr, "usage: growth unexpected|posted|queued|endpoints|clients COUNT\n");
    return 2;
}
