/* Carries work requests out, late and in any order, and completes them later still. Keys, ranges
 * and rights are checked when the bytes move. */
#include "sim.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define SIM_PIECES    4
#define SIM_STEP_USEC 200
#define SIM_JUNK      0x5a
#define SIM_NOT_YET   (-1)

/* A send that was on the wire when its queue pair went. */
typedef struct sim_ghost {
    struct sim_ghost *next;
    uint32_t source_qp;
    uint32_t node;
    sim_request_t request;
    size_t length;
    char bytes[SIM_MAX_PACKET];
} sim_ghost_t;

static struct {
    sim_ghost_t *ghosts;
    bool has_thread;
    bool is_busy;
    sem_t doorbell;
} sim_engine;

/* Whether the injected faults apply to it. */
static bool sim_is_aimed_at(const sim_qp_t *qp, const sim_request_t *request)
{
    long host = (request->route == SIM_NO_AH ? sim_fabric->qps[qp->ex.qp_base.qp_num].peer_node
                                             : sim_fabric->routes[request->route].node) /
                SIM_MAX_DEVICES;

    return (sim_settings.aim_opcodes & request->opcode) &&
           (sim_settings.aim_qp < 0 || sim_settings.aim_qp == qp->ex.qp_base.qp_num) &&
           (sim_settings.aim_host < 0 || sim_settings.aim_host == host) &&
           (sim_settings.aim_peer_qp < 0 || sim_settings.aim_peer_qp == request->qp_number);
}

char *sim_translate(uint32_t number, uint32_t pd, uint64_t iova, uint64_t length, unsigned access)
{
    const sim_key_t *key = &sim_fabric->keys[number < SIM_MAX_KEYS ? number : 0];

    if (key->pd != pd || (key->access & access) != access || iova - key->iova > key->length ||
        length > key->length - (iova - key->iova)) {
        return NULL;
    }
    if (key->is_unmapped) {
        sim_abort("a key is used whose memory was unmapped: hardware would use the old pages");
    }
    return (char *)(key->address + (iova - key->iova));
}

static bool sim_translate_list(const struct ibv_sge *list, int count, uint32_t pd, unsigned access,
                               struct iovec *pieces, size_t *length)
{
    *length = 0;
    for (int i = 0; i < count; i++) {
        pieces[i] = (struct iovec){
            sim_translate(list[i].lkey, pd, list[i].addr, list[i].length, access), list[i].length};
        *length += list[i].length;
        if (pieces[i].iov_base == NULL) {
            return false;
        }
    }
    return true;
}

bool sim_locate(const sim_qp_t *qp, sim_request_t *request, struct iovec *pieces, size_t *length)
{
    if (request->is_inline) {
        *length   = request->sge[0].length;
        pieces[0] = (struct iovec){request->bytes, *length};
        return true;
    }
    return sim_translate_list(request->sge, request->num_sge, qp->ex.qp_base.pd->handle,
                              request->opcode & (SIM_SEND | SIM_WRITE) ? 0 : IBV_ACCESS_LOCAL_WRITE,
                              pieces, length);
}

/* Of a send's source; 0 if that cannot be read. */
uint64_t sim_checksum(const sim_qp_t *qp, sim_request_t *request)
{
    uint64_t words[SIM_MAX_PACKET / sizeof(uint64_t) + 1];
    struct iovec pieces[SIM_MAX_SGE];
    uint64_t sum = 0;
    size_t length;

    if (request->opcode != SIM_SEND || request->is_inline ||
        !sim_locate(qp, request, pieces, &length) || length > SIM_MAX_PACKET) {
        return 0;
    }
    words[length / sizeof(uint64_t)] = 0;
    if (process_vm_readv(sim_pid, &(struct iovec){words, length}, 1, pieces,
                         (unsigned long)request->num_sge, 0) != (ssize_t)length) {
        return 0;
    }
    for (size_t i = 0; i <= length / sizeof(uint64_t); i++) {
        sum = sum * 31 + words[i];
    }
    return sum | 1;
}

static uint16_t sim_route_number(uint32_t pd, uint32_t node)
{
    for (uint32_t i = 0; i < sim_fabric->routes_used; i++) {
        if (sim_fabric->routes[i].pd == pd && sim_fabric->routes[i].node == node) {
            return (uint16_t)i;
        }
    }
    return SIM_NO_AH;
}

static enum ibv_wc_status sim_status(int error)
{
    static const enum ibv_wc_status statuses[] = {
        IBV_WC_SUCCESS,           IBV_WC_WR_FLUSH_ERR,
        IBV_WC_LOC_QP_OP_ERR,     IBV_WC_LOC_QP_OP_ERR,
        IBV_WC_LOC_QP_OP_ERR,     IBV_WC_LOC_PROT_ERR,
        IBV_WC_LOC_LEN_ERR,       IBV_WC_REM_ACCESS_ERR,
        IBV_WC_REM_ABORT_ERR,     IBV_WC_REM_INV_RD_REQ_ERR,
        IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_REM_INV_REQ_ERR,
        IBV_WC_BAD_RESP_ERR,      IBV_WC_RESP_TIMEOUT_ERR,
        IBV_WC_REM_OP_ERR,        IBV_WC_RESP_TIMEOUT_ERR,
        IBV_WC_GENERAL_ERR,       IBV_WC_GENERAL_ERR,
        IBV_WC_REM_INV_REQ_ERR};

    return error > 18 || (sim_settings.old_status && (error == SIM_BAD_RKEY || error >= 14))
               ? IBV_WC_GENERAL_ERR
               : statuses[error];
}

/* What the hardware leaves undefined is junk. */
sim_completion_t sim_completion(uint32_t qp, uint64_t wr_id, enum ibv_wc_opcode opcode, int error)
{
    sim_completion_t completion;

    memset(&completion, SIM_JUNK, sizeof(completion));
    completion.wc.wr_id      = wr_id;
    completion.wc.status     = sim_status(error);
    completion.wc.opcode     = opcode;
    completion.wc.vendor_err = (uint32_t)error;
    completion.wc.qp_num     = qp;
    completion.wc.wc_flags   = 0;
    completion.places        = !(opcode & IBV_WC_RECV);
    completion.qp_serial     = sim_fabric->qps[qp].serial;
    return completion;
}

bool sim_is_alive(const sim_shared_qp_t *qp)
{
    char byte;

    return process_vm_readv(qp->pid, &(struct iovec){&byte, 1}, 1,
                            &(struct iovec){(void *)qp->landmark, 1}, 1, 0) == 1;
}

int sim_blame(const sim_shared_qp_t *target)
{
    if (errno == EPERM || errno == ENOSYS) {
        sim_abort("process_vm_readv is forbidden here, and the device needs it");
    }
    if (sim_is_alive(target)) {
        sim_abort("registered memory has gone: hardware would use the old pages");
    }
    return SIM_BAD_QP;
}

static int sim_deliver(const sim_qp_t *qp, const sim_request_t *request, const struct iovec *pieces,
                       size_t length)
{
    sim_shared_qp_t *target = &sim_fabric->qps[request->qp_number];
    const sim_receive_t *receive =
        &sim_fabric->receives[request->qp_number][target->head % target->depth];
    struct iovec room[3];
    size_t capacity;
    int error = SIM_OK;

    if (request->opcode != SIM_SEND) {
        /* A write's immediate takes a receive, but not its buffer. */
    } else if (!sim_translate_list(receive->sge, receive->num_sge, target->pd,
                                   IBV_ACCESS_LOCAL_WRITE, room, &capacity)) {
        error = SIM_BAD_LKEY;
    } else if (capacity < length) {
        error = SIM_BAD_LENGTH;
    } else if (length == 0
                   ? !sim_is_alive(target)
                   : process_vm_writev(target->pid, pieces, (unsigned long)request->num_sge, room,
                                       (unsigned long)receive->num_sge, 0) != (ssize_t)length) {
        return sim_blame(target);
    }
    sim_completion_t completion = sim_completion(
        request->qp_number, receive->wr_id,
        request->opcode == SIM_SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM, error);
    completion.source_node = sim_context(qp->ex.qp_base.context)->node;
    completion.wc.byte_len = (uint32_t)length;
    completion.wc.src_qp   = qp->ex.qp_base.qp_num;
    completion.wc.slid     = sim_route_number(target->pd, completion.source_node);
    if (request->has_immediate) {
        completion.wc.wc_flags = IBV_WC_WITH_IMM;
        completion.wc.imm_data = request->immediate;
    }
    target->head++;
    sim_complete(target->cq, completion);
    return error == SIM_OK ? SIM_OK : SIM_SHORT_BUFFER;
}

/* Pieces land in any order and one lands twice; a transfer that is to fail stops halfway. */
static int sim_transfer(const sim_qp_t *qp, const sim_request_t *request, char *local,
                        size_t length)
{
    const sim_shared_qp_t *target = &sim_fabric->qps[request->qp_number];
    bool is_read                  = request->opcode == SIM_READ;
    char *remote   = sim_translate(request->rkey, target->pd, request->remote_address, length,
                                 is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
    size_t size    = length / SIM_PIECES + 1;
    bool shuffles  = sim_settings.reorder && length >= 1024;
    unsigned first = shuffles ? sim_random(SIM_PIECES) : 0;
    unsigned count = request->error != SIM_OK ? SIM_PIECES / 2 : shuffles ? SIM_PIECES + 1 : 1;

    if (sim_route_number(target->pd, sim_context(qp->ex.qp_base.context)->node) == SIM_NO_AH) {
        return SIM_UNKNOWN_PEER;
    }
    if (remote == NULL) {
        return SIM_BAD_RKEY;
    }
    sim_counters.cut_transfers += request->error != SIM_OK;
    sim_counters.repeated_pieces += count > SIM_PIECES;
    for (unsigned i = 0; i < count; i++) {
        size_t offset = (first + i * (SIM_PIECES - 1)) % SIM_PIECES * size;
        size_t piece  = offset >= length                       ? 0
                        : count == 1 || length - offset < size ? length - offset
                                                               : size;
        if ((is_read ? process_vm_readv : process_vm_writev)(
                target->pid, &(struct iovec){local + offset, piece}, 1,
                &(struct iovec){remote + offset, piece}, 1, 0) != (ssize_t)piece) {
            return sim_blame(target);
        }
    }
    return SIM_OK;
}

static int sim_execute(sim_qp_t *qp, sim_request_t *request)
{
    const sim_shared_qp_t *target = &sim_fabric->qps[request->qp_number % SIM_MAX_QUEUES];
    uint32_t node                 = sim_fabric->routes[request->route].node;
    bool is_send                  = request->opcode == SIM_SEND;
    struct iovec pieces[2]        = {{0}};
    size_t length;

    if (!sim_locate(qp, request, pieces, &length)) {
        return SIM_BAD_LKEY;
    }
    if (length > (is_send ? SIM_MAX_PACKET : SIM_MAX_RDMA)) {
        return SIM_BAD_LENGTH;
    }
    if (!sim_is_joined(sim_context(qp->ex.qp_base.context)->node, node)) {
        return !sim_has_waited(request, (uint64_t)sim_settings.timeout_ms) ? SIM_NOT_YET
               : node < SIM_MAX_NODES && sim_fabric->is_present[node]      ? SIM_SILENT
                                                                           : SIM_NO_ANSWER;
    }
    if (request->qp_number >= SIM_MAX_QUEUES || !target->can_receive || target->node != node) {
        return SIM_BAD_QP;
    }
    if (target->qkey != request->qkey) {
        sim_counters.dropped += sim_settings.silent_qkey && is_send;
        return sim_settings.silent_qkey && is_send ? SIM_OK : SIM_BAD_QP;
    }
    if (is_send && request->error != SIM_OK && !sim_settings.fail_delivered) {
        return request->error;
    }
    if (is_send || request->has_immediate) {
        bool is_injected = sim_random(100) < sim_settings.rnr && sim_is_aimed_at(qp, request);
        if (target->head == target->tail && !sim_is_alive(target)) {
            return SIM_BAD_QP;
        }
        if (is_injected || target->head == target->tail) {
            return qp->rnr_retry == 7 || (!is_injected && request->rnr_tries++ < qp->rnr_retry)
                       ? SIM_NOT_YET
                       : SIM_RNR;
        }
    }
    /* Not later: the peer may answer a delivered packet, and rightly reuse its source. */
    if (request->checksum != 0 && request->checksum != sim_checksum(qp, request)) {
        sim_abort("a send's buffer has changed before its delivery");
    }
    int error = is_send ? SIM_OK : sim_transfer(qp, request, pieces[0].iov_base, length);
    if (error == SIM_OK && (is_send || (request->has_immediate && request->error == SIM_OK))) {
        error = sim_deliver(qp, request, pieces, length);
    }
    if (error == SIM_OK) {
        *(is_send                       ? &sim_counters.sent_bytes
          : request->opcode == SIM_READ ? &sim_counters.read_bytes
                                        : &sim_counters.written_bytes) += (long)length;
        sim_counters.device_bytes[sim_context(qp->ex.qp_base.context)->node % SIM_MAX_DEVICES] +=
            (long)length;
    }
    return error;
}

bool sim_is_held(const sim_qp_t *qp, sim_request_t *request)
{
    unsigned stage = request->is_executed ? SIM_HOLD_COMPLETIONS : request->opcode;
    bool is_held   = ((sim_settings.hold & stage) && sim_is_aimed_at(qp, request)) ||
                   (request->is_chosen && !request->is_executed && sim_settings.hold_wr < 0);

    sim_counters.held += is_held && !request->was_held;
    request->was_held |= is_held;
    return is_held;
}

/* True once the request is complete. */
static bool sim_advance(sim_qp_t *qp, sim_request_t *request)
{
    if (sim_is_held(qp, request)) {
        return false;
    }
    if (!request->is_executed) {
        int error = sim_settings.reorder && sim_random(2) ? SIM_NOT_YET : sim_execute(qp, request);
        if (error == SIM_NOT_YET) {
            return false;
        }
        request->is_executed = true;
        request->error       = request->error != SIM_OK ? request->error : error;
        sim_counters.reordered += request->order < qp->newest_executed;
        qp->newest_executed = request->order;
        qp->has_executed    = true;
    }
    if (sim_is_held(qp, request) || (sim_settings.reorder && sim_random(2))) {
        return false;
    }
    sim_counters.reordered_completions += request->order < qp->newest_completed;
    qp->newest_completed = request->order;
    sim_counters.rnr_errors += request->error == SIM_RNR;
    sim_counters.other_errors += request->error != SIM_RNR && request->error != SIM_OK;
    sim_complete(qp->ex.qp_base.send_cq->handle,
                 sim_completion(qp->ex.qp_base.qp_num, request->wr_id,
                                request->opcode == SIM_WRITE ? IBV_WC_RDMA_WRITE : IBV_WC_SEND,
                                request->error));
    return true;
}

void sim_engine_bury(sim_qp_t *qp)
{
    for (unsigned i = 0;
         sim_settings.ghosts && sim_is_efa(qp->ex.qp_base.context) && i < qp->num_pending; i++) {
        sim_request_t *request = &qp->pending[i];
        struct iovec pieces[2];
        sim_ghost_t *ghost;
        size_t length;
        if (request->opcode != SIM_SEND || request->is_executed ||
            !sim_locate(qp, request, pieces, &length) || length > SIM_MAX_PACKET ||
            (ghost = malloc(sizeof(*ghost))) == NULL) {
            continue;
        }
        *ghost = (sim_ghost_t){sim_engine.ghosts, qp->ex.qp_base.qp_num,
                               sim_context(qp->ex.qp_base.context)->node, *request, length};
        process_vm_readv(sim_pid, &(struct iovec){ghost->bytes, length}, 1, pieces,
                         (unsigned long)request->num_sge, 0);
        ghost->request.num_sge = 1;
        sim_engine.ghosts      = ghost;
    }
}

/* They arrive after the first packet of the next queue pair with their sender's address. */
static void sim_engine_haunt(const sim_qp_t *heir)
{
    for (sim_ghost_t **link = &sim_engine.ghosts, *ghost; (ghost = *link) != NULL;) {
        const sim_shared_qp_t *target = &sim_fabric->qps[ghost->request.qp_number % SIM_MAX_QUEUES];
        if (!heir->has_executed || ghost->source_qp != heir->ex.qp_base.qp_num ||
            ghost->node != sim_context(heir->ex.qp_base.context)->node) {
            link = &ghost->next;
            continue;
        }
        if (ghost->request.qp_number < SIM_MAX_QUEUES && target->can_receive &&
            target->qkey == ghost->request.qkey && target->head != target->tail) {
            sim_deliver(heir, &ghost->request, &(struct iovec){ghost->bytes, ghost->length},
                        ghost->length);
            sim_counters.ghost_packets++;
        }
        *link = ghost->next;
        free(ghost);
    }
}

/* Gives each work request one chance, and returns how many are unfinished. */
static long sim_engine_pass(void)
{
    long left = 0;

    for (sim_qp_t *qp = sim_qps; qp != NULL; qp = qp->next) {
        if (qp->ex.qp_base.qp_type != IBV_QPT_DRIVER) {
            left += qp->num_pending > 0 ? sim_adapter_advance(qp) : 0;
            continue;
        }
        unsigned kept = 0;
        for (unsigned i = 0; i < qp->num_pending; i++) {
            if (!sim_advance(qp, &qp->pending[i])) {
                qp->pending[kept++] = qp->pending[i];
            }
        }
        qp->num_pending = kept;
        left += kept;
        sim_engine_haunt(qp);
    }
    left += sim_adapter_deliver_late();
    __atomic_store_n(&sim_engine.is_busy, left > 0, __ATOMIC_RELAXED);
    return left;
}

void sim_engine_step(void)
{
    if (!sim_settings.manual) {
        sim_engine_pass();
    }
}

long efa_sim_step(void)
{
    sim_attach();
    SIM_LOCK(NULL);
    return sim_engine_pass();
}

bool sim_engine_is_busy(void)
{
    return __atomic_load_n(&sim_engine.is_busy, __ATOMIC_RELAXED);
}

static void *sim_engine_run(void *arg)
{
    for (;;) {
        sem_wait(&sim_engine.doorbell);
        do {
            usleep(SIM_STEP_USEC);
            SIM_LOCK(NULL);
            while (sem_trywait(&sim_engine.doorbell) == 0) {
            }
            sim_engine_step();
        } while (sim_engine_is_busy());
    }
    return NULL;
}

void sim_engine_submit(sim_qp_t *qp, sim_request_t *request)
{
    request->order    = qp->posted++;
    request->checksum = sim_checksum(qp, request);
    if (sim_is_aimed_at(qp, request)) {
        if (sim_settings.fail_wr < 0 || sim_is_due(&sim_settings.fail_wr)) {
            request->error = (int)sim_settings.fail_error;
            sim_counters.injected_errors++;
        }
        if (sim_is_due(&sim_settings.hold_wr)) {
            request->is_chosen   = true;
            sim_settings.hold_wr = -1;
        }
    }
    qp->pending[qp->num_pending++] = *request;
    qp->unpolled++;
    sim_counters.work_requests++;
}

void sim_engine_ring(void)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;

    sim_counters.doorbells++;
    if (!sim_engine.has_thread) {
        sim_engine.has_thread = true;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        if (pthread_create(&thread, NULL, sim_engine_run, NULL) != 0) {
            sim_abort("cannot start the device's thread");
        }
        pthread_detach(thread);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    __atomic_store_n(&sim_engine.is_busy, true, __ATOMIC_RELAXED);
    sem_post(&sim_engine.doorbell);
}

void sim_engine_forget(void)
{
    sim_engine.has_thread = sim_engine.is_busy = false;
    sim_engine.ghosts                          = NULL;
    sem_init(&sim_engine.doorbell, 0, 0);
}
