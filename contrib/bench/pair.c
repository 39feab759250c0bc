/* One two-process measurement through the public UCP API, whichever libucp is loaded.
 * Usage: pair CASE SIZE; prints ns per operation, or for a case whose name says so, ms. */
#include "session.h"
#include "turns.h"
#include "two_links.h"

#include <pthread.h>
#include <semaphore.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum {
    DATA_TAG      = 1,
    ACK_TAG       = 2,
    IDLE_TAG      = 1 << 20,
    IDLE_RECEIVES = 1000,
    IOV_PIECES    = 4,
    BATCH_BLOCKS  = 4096,
    BATCH_GAP     = 512, /* so that no two blocks can be moved as one */
    THREAD_WINDOW = 8
};

static int rank, oob;
static size_t size;
static char *src, *dst;
static uint64_t round_no, am_count, remote_address;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_rkey_h rkey;
static ucp_request_param_t typed;
static void *send_buffer, *recv_buffer;
static size_t count;
static char *blocks;
static ucp_request_param_t batched;

/* Trades one blob with the peer out of band, progressing the worker meanwhile. */
static void *trade(const void *mine, size_t length)
{
    static char theirs[65536];
    REQUIRE(send(oob, mine, length, 0) == (ssize_t)length);
    ssize_t got;
    while ((got = recv(oob, theirs, sizeof(theirs), MSG_DONTWAIT)) < 0) {
        for (int i = 0; i < 1000; i++) {
            ucp_worker_progress(worker);
        }
    }
    REQUIRE(got > 0);
    return theirs;
}

static long agree(long number)
{
    long theirs = *(long *)trade(&number, sizeof(number));

    return rank == 0 ? number : theirs;
}

static void open_pair(void)
{
    ucp_address_t *address;
    size_t length;

    context = open_context();
    worker  = open_worker(context);
    REQUIRE(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    ep = open_endpoint(worker, trade(address, length));
    ucp_worker_release_address(worker, address);
}

static void close_pair(void)
{
    finish(worker, ucp_ep_close_nbx(ep, &plain));
    trade("", 1);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}

static void tag_send(void)
{
    stamp(src, size, round_no);
    finish(worker, ucp_tag_send_nbx(ep, send_buffer, count, DATA_TAG, &typed));
}

static void tag_recv(void)
{
    finish(worker, ucp_tag_recv_nbx(worker, recv_buffer, count, DATA_TAG, UINT64_MAX, &typed));
    check_stamp(dst, size, round_no);
}

static void tag_lat(void)
{
    round_no++;
    (rank ? tag_recv : tag_send)();
    (rank ? tag_send : tag_recv)();
}

/* Both ends send at once, as in a barrier or a halo exchange. */
static void tag_swap(void)
{
    round_no++;
    void *request = ucp_tag_recv_nbx(worker, recv_buffer, count, DATA_TAG, UINT64_MAX, &typed);
    tag_send();
    finish(worker, request);
    check_stamp(dst, size, round_no);
}

/* As an application does: the sender has just written every line, and the receiver reads them. */
static void tag_lat_used(void)
{
    round_no++;
    for (int turn = 0; turn < 2; turn++) {
        volatile char *out = src, *in = dst;
        if (turn == rank) {
            for (size_t i = 0; i < size; i += 64) {
                out[i] = out[i];
            }
            tag_send();
        } else {
            tag_recv();
            for (size_t i = 0; i < size; i += 64) {
                (void)in[i];
            }
        }
    }
}

/* The receive is posted only once the message has arrived. */
static void tag_lat_late(void)
{
    ucp_tag_recv_info_t info;

    round_no++;
    for (int turn = 0; turn < 2; turn++) {
        while (turn != rank && ucp_tag_probe_nb(worker, DATA_TAG, UINT64_MAX, 0, &info) == NULL) {
            ucp_worker_progress(worker);
        }
        (turn == rank ? tag_send : tag_recv)();
    }
}

static void acknowledge(void)
{
    finish(worker, rank ? ucp_tag_send_nbx(ep, NULL, 0, ACK_TAG, &plain)
                        : ucp_tag_recv_nbx(worker, NULL, 0, ACK_TAG, UINT64_MAX, &plain));
}

/* The sender computes, for as long as a copy at 4 GB/s takes, before it waits for its send. */
static void tag_busy(void)
{
    round_no++;
    if (rank == 1) {
        tag_recv();
    } else {
        stamp(src, size, round_no);
        void *request = ucp_tag_send_nbx(ep, send_buffer, count, DATA_TAG, &typed);
        double end    = now_ns() + (double)size / 4;
        while (now_ns() < end) {
        }
        finish(worker, request);
    }
    acknowledge();
}

static void tag_bw(void)
{
    void *requests[WINDOW];
    stamp(src, size, ++round_no);
    for (int i = 0; i < WINDOW; i++) {
        requests[i] =
            rank ? ucp_tag_recv_nbx(worker, recv_buffer, count, DATA_TAG, UINT64_MAX, &typed)
                 : ucp_tag_send_nbx(ep, send_buffer, count, DATA_TAG, &typed);
    }
    for (int i = 0; i < WINDOW; i++) {
        finish(worker, requests[i]);
    }
    check_stamp(rank ? dst : src, size, round_no);
    acknowledge();
}

static ucs_status_t on_am(void *arg, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    REQUIRE(length == size && !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV));
    memcpy(dst, data, length);
    am_count++;
    return UCS_OK;
}

static void am_send(void)
{
    static const ucp_request_param_t eager = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                              .flags        = UCP_AM_SEND_FLAG_EAGER};
    stamp(src, size, round_no);
    finish(worker, ucp_am_send_nbx(ep, 1, NULL, 0, src, size, &eager));
}

static void am_recv(void)
{
    while (am_count < round_no) {
        ucp_worker_progress(worker);
    }
    check_stamp(dst, size, round_no);
}

static void am_lat(void)
{
    round_no++;
    (rank ? am_recv : am_send)();
    (rank ? am_send : am_recv)();
}

static void put_flush(void)
{
    stamp(src, size, ++round_no);
    finish(worker, ucp_put_nbx(ep, src, size, remote_address, rkey, &plain));
    finish(worker, ucp_ep_flush_nbx(ep, &plain));
}

static void get(void)
{
    finish(worker, ucp_get_nbx(ep, dst, size, remote_address, rkey, &plain));
}

static void fadd(void)
{
    uint64_t one              = 1, before;
    ucp_request_param_t param = {.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype     = ucp_dt_make_contig(8),
                                 .reply_buffer = &before};
    finish(worker, ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, remote_address, rkey, &param));
    REQUIRE(before == round_no++);
}

static size_t block_offset(size_t index)
{
    return index * (size + BATCH_GAP);
}

/* As NIXL moves a list of descriptors: it keeps only the last request, and then flushes. */
static void batch(bool is_put)
{
    void *last = NULL;

    for (size_t i = 0; i < BATCH_BLOCKS; i++) {
        char *local     = blocks + block_offset(i);
        uint64_t remote = remote_address + block_offset(i);
        void *request   = is_put ? ucp_put_nbx(ep, local, size, remote, rkey, &batched)
                                 : ucp_get_nbx(ep, local, size, remote, rkey, &batched);
        REQUIRE(!UCS_PTR_IS_ERR(request));
        if (request != NULL && last != NULL) {
            ucp_request_free(last);
        }
        last = request != NULL ? request : last;
    }
    finish(worker, ucp_ep_flush_nbx(ep, &plain));
    finish(worker, last);
}

static void put_batch(void)
{
    stamp(blocks + block_offset(round_no % BATCH_BLOCKS), size, round_no + 1);
    round_no++;
    batch(true);
}

static void get_batch(void)
{
    batch(false);
}

/* Every block must be at the peer as it is here. */
static void check_batch(void)
{
    size_t length = block_offset(BATCH_BLOCKS);
    char *before  = memcpy(new_buffer(length), blocks, length);

    for (size_t i = 0; i < BATCH_BLOCKS; i++) {
        memset(blocks + block_offset(i), 1, size);
    }
    get_batch();
    REQUIRE(memcmp(before, blocks, length) == 0);
}

/* The two threads of rank 0 receive on one worker, each on a CPU of its own. */
static atomic_ulong started_round, finished_round;
static sem_t round_is_due;

static void receive_window(ucp_tag_t tag, char *buffer)
{
    void *requests[THREAD_WINDOW];

    for (int i = 0; i < THREAD_WINDOW; i++) {
        requests[i] = ucp_tag_recv_nbx(worker, buffer, size, tag, UINT64_MAX, &plain);
    }
    for (int i = 0; i < THREAD_WINDOW; i++) {
        finish(worker, requests[i]);
    }
    check_stamp(buffer, size, started_round);
}

static void *run_second_thread(void *buffer)
{
    pin(1);
    for (;;) {
        REQUIRE(sem_wait(&round_is_due) == 0);
        receive_window(DATA_TAG + 2, buffer);
        finished_round++;
    }
    return NULL;
}

static void start_second_thread(void)
{
    pthread_t thread;

    is_crowded = true;
    REQUIRE(sem_init(&round_is_due, 0, 0) == 0);
    REQUIRE(rank == 1 || pthread_create(&thread, NULL, run_second_thread, new_buffer(size)) == 0);
}

static void tag_threads(void)
{
    void *requests[2 * THREAD_WINDOW];

    stamp(src, size, ++started_round);
    if (rank == 0) {
        REQUIRE(sem_post(&round_is_due) == 0);
        receive_window(DATA_TAG, dst);
        while (finished_round != started_round) {
            sched_yield();
        }
        return;
    }
    for (int i = 0; i < 2 * THREAD_WINDOW; i++) {
        requests[i] = ucp_tag_send_nbx(ep, src, size, DATA_TAG + i % 2 * 2, &plain);
    }
    for (int i = 0; i < 2 * THREAD_WINDOW; i++) {
        finish(worker, requests[i]);
    }
}

static void startup(void)
{
    open_pair();
    tag_lat();
    close_pair();
}

/* From just before the link in use is cut, until a round trip has been made again. */
static double recovery_ms(bool is_silent)
{
    for (int i = 0; i < 1000; i++) {
        tag_lat();
    }
    int link     = busier_link();
    double start = now_ns();
    if (rank == 0) {
        cut_link(link, is_silent);
    }
    tag_lat();
    return (now_ns() - start) / 1e6;
}

static void use_iov(void)
{
    static ucp_dt_iov_t pieces[2][IOV_PIECES];

    for (size_t i = 0; i < IOV_PIECES; i++) {
        size_t start = size * i / IOV_PIECES, end = size * (i + 1) / IOV_PIECES;
        pieces[0][i] = (ucp_dt_iov_t){src + start, end - start};
        pieces[1][i] = (ucp_dt_iov_t){dst + start, end - start};
    }
    typed       = (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                        .datatype     = ucp_dt_make_iov()};
    send_buffer = pieces[0];
    recv_buffer = pieces[1];
    count       = IOV_PIECES;
}

static void *start_pack(void *arg, const void *buffer, size_t elements)
{
    return (void *)buffer;
}
static void *start_unpack(void *arg, void *buffer, size_t elements)
{
    return buffer;
}
static size_t packed_size(void *state)
{
    return size;
}
static void end_packing(void *state)
{
}

static size_t pack(void *state, size_t offset, void *dest, size_t room)
{
    size_t length = room < size - offset ? room : size - offset;

    memcpy(dest, (char *)state + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *source, size_t length)
{
    memcpy((char *)state + offset, source, length);
    return UCS_OK;
}

static void use_generic(void)
{
    static const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size,
                                             pack,       unpack,       end_packing};

    typed.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
    REQUIRE(ucp_dt_create_generic(&ops, NULL, &typed.datatype) == UCS_OK);
}

static void set_am_handler(void)
{
    ucp_am_handler_param_t param = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                  UCP_AM_HANDLER_PARAM_FIELD_CB,
                                    .id = 1,
                                    .cb = on_am};
    REQUIRE(ucp_worker_set_am_recv_handler(worker, &param) == UCS_OK);
}

/* Receives that never match, with a partial mask as MPI_ANY_SOURCE gives. */
static void post_idle_receives(void)
{
    for (uint64_t i = 1; i <= IDLE_RECEIVES; i++) {
        REQUIRE(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, NULL, 0, i * IDLE_TAG, ~0xff00ul, &plain)));
    }
}

/* Exposes a window on each side: the caller's heap, or memory that the library allocates. */
static ucp_mem_h expose(void *heap, size_t window_length)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = heap,
                                   .length  = window_length,
                                   .flags   = heap ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr         = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;
    void *packed;
    size_t length;

    REQUIRE(ucp_mem_map(context, &params, &memh) == UCS_OK && ucp_mem_query(memh, &attr) == UCS_OK);
    memcpy(attr.address, src, size);
    stamp(attr.address, size, 0);
    REQUIRE(ucp_rkey_pack(context, memh, &packed, &length) == UCS_OK);
    REQUIRE(ucp_ep_rkey_unpack(ep, trade(packed, length), &rkey) == UCS_OK);
    remote_address = *(uint64_t *)trade(&attr.address, 8);
    return memh;
}

static void expose_heap(void)
{
    expose(new_buffer(size), size);
}
static void expose_allocated(void)
{
    expose(NULL, size);
}

static void expose_blocks(void)
{
    blocks = new_buffer(block_offset(BATCH_BLOCKS));
    batched =
        (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND,
                              .memh         = expose(blocks, block_offset(BATCH_BLOCKS))};
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*prepare)(void), (*step)(void);
        int ops, one_sided;
    } cases[] = {{"tag_lat", NULL, tag_lat, 2, 0},
                 {"tag_lat_used", NULL, tag_lat_used, 2, 0},
                 {"tag_lat_late", NULL, tag_lat_late, 2, 0},
                 {"tag_lat_iov", use_iov, tag_lat, 2, 0},
                 {"tag_lat_generic", use_generic, tag_lat, 2, 0},
                 {"tag_swap", NULL, tag_swap, 1, 0},
                 {"tag_busy", NULL, tag_busy, 1, 0},
                 {"tag_bw", NULL, tag_bw, WINDOW, 0},
                 {"tag_lat_wild", post_idle_receives, tag_lat, 2, 0},
                 {"am_lat", set_am_handler, am_lat, 2, 0},
                 {"put_heap", expose_heap, put_flush, 1, 1},
                 {"put_alloc", expose_allocated, put_flush, 1, 1},
                 {"get_heap", expose_heap, get, 1, 1},
                 {"get_alloc", expose_allocated, get, 1, 1},
                 {"fadd_heap", expose_heap, fadd, 1, 1},
                 {"fadd_alloc", expose_allocated, fadd, 1, 1},
                 {"put_batch", expose_blocks, put_batch, BATCH_BLOCKS, 1},
                 {"get_batch", expose_blocks, get_batch, BATCH_BLOCKS, 1},
                 {"tag_threads", start_second_thread, tag_threads, 2 * THREAD_WINDOW, 0},
                 {"silent_loss_ms", NULL, NULL, 1, 0},
                 {"link_down_ms", NULL, NULL, 1, 0},
                 {"startup", NULL, startup, 1, 0}};
    int pair[2], which = 0, status;

    REQUIRE(argc == 3);
    while (strcmp(cases[which].name, argv[1]) != 0) {
        REQUIRE(++which < (int)(sizeof(cases) / sizeof(*cases)));
    }
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0);
    rank = fork() == 0;
    oob  = pair[rank];
    close(pair[!rank]);
    is_crowded = getenv("BENCH_ONE_CORE") != NULL;
    pin(is_crowded ? 0 : rank);
    alarm(100);
    if (getenv("BENCH_TWO_LINKS") != NULL) {
        join_by_two_links(rank, oob);
    }
    size = strtoul(argv[2], NULL, 0);
    src  = new_buffer(size);
    dst  = memset(new_buffer(size), 0, size);

    send_buffer = src;
    recv_buffer = dst;
    count       = size;

    void (*step)(void) = cases[which].step;
    double cost        = 0;
    if (step == startup) {
        cost = median_ns(step, 1, 1);
    } else if (step == NULL) {
        open_pair();
        cost = recovery_ms(strcmp(argv[1], "silent_loss_ms") == 0);
        trade("", 1);
    } else {
        open_pair();
        if (cases[which].prepare) {
            cases[which].prepare();
        }
        trade("", 1);
        take_turns((work_t){rank, rank == 0 || !cases[which].one_sided ? step : NULL,
                            cases[which].ops, agree, is_crowded});
        if (rank == 0 && step == put_flush) {
            get();
            check_stamp(dst, size, round_no);
        }
        if (blocks != NULL && rank == 0) {
            check_batch();
        } else if (rank == (cases[which].one_sided || step == tag_threads ? 0 : 1)) {
            check_body(dst, size);
        }
        trade("", 1);
    }
    if (rank == 0) {
        REQUIRE(wait(&status) > 0 && status == 0);
        REQUIRE(cost == 0 || printf("%.1f\n", cost) > 0);
        fflush(stdout);
    }
    _exit(0);
}
