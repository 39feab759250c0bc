/* Runs one fast path over shared memory, for callgrind to count: only `counted` is measured.
 * Usage: instructions CASE REPEATS */
#include "session.h"

#include <time.h>

static ucp_worker_h worker, peer;
static ucp_ep_h ep, ep_back;
static ucp_rkey_h rkey;
static uint64_t *window;
static uint64_t sent, received;

/* The library reads the clock more often, and runs more timers, for a caller that is slow. Here
 * time passes only as it is read, so that no count depends on how fast callgrind runs. */
int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    static long microseconds = 1000000;

    microseconds++;
    *tp = (struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000};
    return 0;
}

static void idle(void)
{
    ucp_worker_progress(peer);
}

static void tag(void)
{
    void *request = ucp_tag_recv_nbx(peer, &received, 8, 1, UINT64_MAX, &plain);

    sent++;
    finish_between(worker, peer, ucp_tag_send_nbx(ep, &sent, 8, 1, &plain));
    finish(peer, request);
}

static void round_trip(void)
{
    tag();
    void *request = ucp_tag_recv_nbx(worker, &received, 8, 1, UINT64_MAX, &plain);

    sent++;
    finish_between(peer, worker, ucp_tag_send_nbx(ep_back, &sent, 8, 1, &plain));
    finish(worker, request);
}

/* Of 16 messages, which the receiver finds all at once. */
static void burst(void)
{
    void *requests[16];

    for (size_t i = 0; i < 16; i++) {
        requests[i] = ucp_tag_recv_nbx(peer, &received, 8, 1, UINT64_MAX, &plain);
        sent++;
        finish_between(worker, peer, ucp_tag_send_nbx(ep, &sent, 8, 1, &plain));
    }
    for (size_t i = 0; i < 16; i++) {
        finish(peer, requests[i]);
    }
}

/* Of six faces, too long for one line. */
static void halo(void)
{
    static uint64_t out[64], in[64];
    void *requests[6];

    for (size_t i = 0; i < 6; i++) {
        requests[i] = ucp_tag_recv_nbx(peer, in, sizeof(in), 1, UINT64_MAX, &plain);
        out[63]     = ++sent;
        finish_between(worker, peer, ucp_tag_send_nbx(ep, out, sizeof(out), 1, &plain));
    }
    for (size_t i = 0; i < 6; i++) {
        finish(peer, requests[i]);
    }
    received = in[63];
}

static ucs_status_t on_am(void *arg, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    memcpy(&received, data, 8);
    return UCS_OK;
}

static void am(void)
{
    sent++;
    finish_between(worker, peer, ucp_am_send_nbx(ep, 1, NULL, 0, &sent, 8, &plain));
    while (received != sent) {
        ucp_worker_progress(peer);
    }
}

static void put(void)
{
    sent++;
    finish_between(worker, peer, ucp_put_nbx(ep, &sent, 8, (uintptr_t)window, rkey, &plain));
    finish_between(worker, peer, ucp_ep_flush_nbx(ep, &plain));
    received = *window;
}

static void fetch_add(void)
{
    static const uint64_t one              = 1;
    static const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE |
                                                              UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                              .datatype     = ucp_dt_make_contig(8),
                                              .reply_buffer = &received};

    sent = *window;
    finish_between(
        worker, peer,
        ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, (uintptr_t)window, rkey, &param));
}

static void expose_window(ucp_context_h context, void *heap)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = heap,
                                   .length  = 8,
                                   .flags   = heap != NULL ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr         = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;
    void *packed;
    size_t length;

    REQUIRE(ucp_mem_map(context, &params, &memh) == UCS_OK && ucp_mem_query(memh, &attr) == UCS_OK);
    REQUIRE(ucp_rkey_pack(context, memh, &packed, &length) == UCS_OK);
    REQUIRE(ucp_ep_rkey_unpack(ep, packed, &rkey) == UCS_OK);
    window = attr.address;
}

__attribute__((noinline)) void counted(void (*step)(void), long repeats)
{
    while (repeats-- > 0) {
        step();
    }
}

int main(int argc, char **argv)
{
    static uint64_t heap;
    static const struct {
        const char *name;
        void (*step)(void);
        void *heap;
    } cases[]                      = {{"idle", idle, NULL},
                                      {"tag", tag, NULL},
                                      {"round_trip", round_trip, NULL},
                                      {"burst", burst, NULL},
                                      {"halo", halo, NULL},
                                      {"am", am, NULL},
                                      {"put", put, NULL},
                                      {"fetch_add", fetch_add, NULL},
                                      {"put_heap", put, &heap},
                                      {"fetch_add_heap", fetch_add, &heap}};
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .id = 1,
                                      .cb = on_am};
    ucp_context_h context          = open_context();
    size_t which                   = 0;

    REQUIRE(argc == 3);
    while (strcmp(cases[which].name, argv[1]) != 0) {
        REQUIRE(++which < sizeof(cases) / sizeof(*cases));
    }
    worker  = open_worker(context);
    peer    = open_worker(context);
    ep      = link_workers(worker, peer);
    ep_back = link_workers(peer, worker);
    REQUIRE(ucp_worker_set_am_recv_handler(peer, &handler) == UCS_OK);
    expose_window(context, cases[which].heap);
    for (int i = 0; i < 1000; i++) {
        tag();
        cases[which].step();
    }
    counted(cases[which].step, strtol(argv[2], NULL, 0));
    REQUIRE(received == sent);
    _exit(0);
}
