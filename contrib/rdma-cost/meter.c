/* Sends tagged messages between two workers over a verbs device, and prints what each asked of the
 * device. It stands between the library and libibverbs, so it meters any UCP library alike.
 * Usage: meter BYTES REPEATS PAUSE_USEC [map]
 *
 * Copied bytes are those that the device takes from, or puts into, a buffer of the library's. */
#include "../bench/session.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <valgrind/callgrind.h>

#undef ibv_reg_mr

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static struct {
    double requests, doorbells, copied, registrations;
} meter;
static struct ibv_context_ops provider;
static struct ibv_qp_ex provider_ex;
static bool is_send; /* of the request being described */
static ucp_worker_h sender, receiver;
static ucp_ep_h ep;
static char *buffers; /* the source, then the destination */
static size_t size;
static useconds_t pause_usec;
static int64_t slowdown = 1, origin;

static void count_piece(uint64_t address, size_t length, bool is_inline)
{
    meter.copied +=
        (double)length * ((is_inline || address - (uintptr_t)buffers >= 2 * size) + is_send);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
    meter.doorbells++;
    for (const struct ibv_send_wr *wr = list; wr != NULL; wr = wr->next) {
        meter.requests++;
        is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
        for (int i = 0; i < wr->num_sge; i++) {
            count_piece(wr->sg_list[i].addr, wr->sg_list[i].length,
                        wr->send_flags & IBV_SEND_INLINE);
        }
    }
    return provider.post_send(qp, list, bad);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
    is_send = true;
    provider_ex.wr_send_imm(qp, immediate);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
    for (size_t i = 0; i < count; i++) {
        count_piece(list[i].addr, list[i].length, false);
    }
    provider_ex.wr_set_sge_list(qp, count, list);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *address, size_t length)
{
    count_piece(0, length, true);
    provider_ex.wr_set_inline_data(qp, address, length);
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t number, uint32_t qkey)
{
    meter.requests++;
    provider_ex.wr_set_ud_addr(qp, ah, number, qkey);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
    meter.doorbells++;
    is_send = false;
    return provider_ex.wr_complete(qp);
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *base)
{
    struct ibv_qp_ex *qp = NEXT(ibv_qp_to_qp_ex)(base);

    if (qp != NULL && qp->wr_complete != wr_complete) {
        provider_ex            = *qp;
        qp->wr_send_imm        = wr_send_imm;
        qp->wr_set_sge_list    = wr_set_sge_list;
        qp->wr_set_inline_data = wr_set_inline_data;
        qp->wr_set_ud_addr     = wr_set_ud_addr;
        qp->wr_complete        = wr_complete;
    }
    return qp;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = NEXT(ibv_open_device)(device);

    if (context != NULL) {
        provider               = context->ops;
        context->ops.post_send = post_send;
    }
    return context;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    meter.registrations++;
    return NEXT(ibv_reg_mr_iova2)(pd, address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

/* Callgrind and the software device make a message some fifty times slower than an adapter does,
 * and as many more timers would fall on it. So this process's time passes as much more slowly. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    static __typeof__(clock_gettime) *next;

    next       = next != NULL ? next : NEXT(clock_gettime);
    int result = next(clock, time);
    if (clock == CLOCK_MONOTONIC && slowdown > 1) {
        int64_t now = (int64_t)time->tv_sec * 1000000000 + time->tv_nsec;
        origin      = origin != 0 ? origin : now;
        now         = origin + (now - origin) / slowdown;
        *time       = (struct timespec){now / 1000000000, now % 1000000000};
    }
    return result;
}

/* Its deadline is by that clock. */
int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                           const struct timespec *time)
{
    int64_t until =
        origin + ((int64_t)time->tv_sec * 1000000000 + time->tv_nsec - origin) * slowdown;

    return NEXT(pthread_cond_timedwait)(condition, mutex,
                                        &(struct timespec){until / 1000000000, until % 1000000000});
}

static bool is_done(void *request)
{
    return request == NULL || ucp_request_check_status(request) != UCS_INPROGRESS;
}

/* The pause lets the device finish, so that no poll spins. */
static void exchange(void)
{
    buffers[0]++;
    void *receive = ucp_tag_recv_nbx(receiver, buffers + size, size, 1, UINT64_MAX, &plain);
    void *send    = ucp_tag_send_nbx(ep, buffers, size, 1, &plain);

    REQUIRE(!UCS_PTR_IS_ERR(receive) && !UCS_PTR_IS_ERR(send));
    do {
        if (pause_usec > 0) {
            usleep(pause_usec);
        }
        ucp_worker_progress(sender);
        ucp_worker_progress(receiver);
    } while (!is_done(receive) || !is_done(send));
    finish(sender, send);
    finish(receiver, receive);
    REQUIRE(buffers[size] == buffers[0]);
}

int main(int argc, char **argv)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_mem_h memh;

    if (RUNNING_ON_VALGRIND && getenv("RDMA_COST_SLOWDOWN") != NULL) {
        slowdown = strtol(getenv("RDMA_COST_SLOWDOWN"), NULL, 0);
    }
    REQUIRE(argc >= 4 && ucp_init(&params, NULL, &context) == UCS_OK);
    long repeats = strtol(argv[2], NULL, 0);
    size         = strtoul(argv[1], NULL, 0);
    pause_usec   = (useconds_t)strtoul(argv[3], NULL, 0);
    buffers      = valloc(2 * size);
    REQUIRE(buffers != NULL);
    for (size_t i = 0; i < 2 * size; i++) {
        buffers[i] = (char)(i < size ? i % 251 : 0);
    }
    /* Under valgrind, neither library learns of unmaps, so neither would keep a registration. */
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                              UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = buffers,
                                .length  = 2 * size};
    REQUIRE(argc == 4 || ucp_mem_map(context, &map, &memh) == UCS_OK);
    sender   = open_worker(context);
    receiver = open_worker(context);
    ep       = link_workers(sender, receiver);
    for (long i = 0; i < 8 + repeats / 8; i++) {
        exchange();
    }
    CALLGRIND_START_INSTRUMENTATION;
    exchange();
    memset(&meter, 0, sizeof(meter));
    CALLGRIND_TOGGLE_COLLECT;
    for (long i = 0; i < repeats; i++) {
        exchange();
    }
    CALLGRIND_TOGGLE_COLLECT;
    REQUIRE(memcmp(buffers, buffers + size, size) == 0);
    printf("cost %.2f %.2f %.0f %.2f\n", meter.requests / (double)repeats,
           meter.doorbells / (double)repeats, meter.copied / (double)repeats,
           meter.registrations / (double)repeats);
    fflush(stdout);
    _exit(0);
}
