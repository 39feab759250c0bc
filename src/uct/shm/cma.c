#include "cma.h"

#include "region.h"

#include <ucs/debug/log.h>
#include <ucs/sys/lock.h>

#include <errno.h>
#include <string.h>

/* Too short for a peer's pid to pass to another program that has memory at the same address. */
#define UCT_SHM_PROOF_TIME UCS_MSEC

#define UCT_SHM_LONG_COPY (32 * UCS_KIB) /* worth letting other threads into the worker */

void uct_shm_batch_init(uct_shm_batch_t *batch, bool is_put, uint64_t region)
{
    memset(batch, 0, offsetof(uct_shm_batch_t, local));
    batch->is_put = is_put;
    batch->region = region;
    batch->low    = UINT64_MAX;
}

void uct_shm_batch_add(uct_shm_batch_t *batch, void *local, uint64_t remote, size_t length)
{
    batch->count++;
    batch->local[batch->count]  = (struct iovec){local, length};
    batch->remote[batch->count] = (struct iovec){(void *)remote, length};
    batch->low                  = ucs_min(batch->low, remote);
    batch->high                 = ucs_max(batch->high, remote + length);
    batch->length += length;
}

static void uct_shm_batch_leave_gate(uct_shm_batch_t *batch)
{
    if (batch->gate != NULL) {
        uct_shm_gate_leave(batch->gate);
        batch->gate = NULL;
    }
}

/* Other errors are of memory that the kernel cannot pin, which may be fit for a plain copy. */
static void uct_shm_cma_heed(uct_shm_lane_t *lane, int error, bool is_put)
{
    if (error == ESRCH) {
        uct_shm_lane_break(lane, UCS_ERR_CONNECTION_RESET);
    } else if (error == EPERM || error == EACCES || error == ENOSYS) {
        lane->super.caps &= is_put ? ~UCT_LANE_CAP_PUT : 0;
        ucs_log_once(UCS_LOG_LEVEL_DIAG,
                     "cross-memory copies are denied (%s), so large messages are copied twice: see "
                     "kernel.yama.ptrace_scope and the container's seccomp profile",
                     strerror(error));
    }
}

/* A read may take the peer's worker id along with the data, and so from the same process. With no
 * parts, it proves the pid for a write. Returns -1 on failure. */
static ssize_t uct_shm_cma_call(uct_shm_lane_t *lane, uct_shm_batch_t *batch, bool is_put,
                                unsigned count)
{
    uct_worker_t *worker = lane->super.iface->worker;
    ucs_time_t now       = ucs_time_now();
    bool proves          = now - lane->proven_at > UCT_SHM_PROOF_TIME;
    bool steps_out       = batch->may_step_out && count > 0 && batch->length >= UCT_SHM_LONG_COPY &&
                     worker->upcalls->step_out != NULL;
    uint64_t id = 0;

    if (is_put && proves && uct_shm_cma_call(lane, batch, false, 0) < 0) {
        return -1;
    }
    proves           = proves && !is_put;
    batch->local[0]  = (struct iovec){&id, sizeof(id)};
    batch->remote[0] = (struct iovec){(void *)lane->peer->id_address, sizeof(id)};
    if (steps_out) {
        worker->upcalls->step_out(worker);
    }
    ssize_t done = (is_put ? process_vm_writev : process_vm_readv)(
        (pid_t)lane->peer->pid, batch->local + !proves, count + proves, batch->remote + !proves,
        count + proves, 0);
    int error = errno;
    if (steps_out) {
        uct_shm_batch_leave_gate(batch); /* a thread in the worker may be waiting for it */
        worker->upcalls->step_in(worker);
    }
    if (done < 0 || (proves && id != lane->super.key.worker_id)) {
        uct_shm_cma_heed(lane, done < 0 ? error : ESRCH, is_put);
        return -1;
    }
    lane->proven_at = proves ? now : lane->proven_at;
    return done - (proves ? (ssize_t)sizeof(id) : 0);
}

/* Pairs with the stores of uct_shm_lane_close, uct_shm_iface_close and uct_shm_mem_dereg. */
static bool uct_shm_cma_is_allowed(uct_shm_lane_t *lane, const uct_shm_batch_t *batch)
{
    if (__atomic_load_n(&lane->peer->closed, __ATOMIC_SEQ_CST) ||
        (lane->rx.slot != NULL &&
         __atomic_load_n(&lane->rx.slot->sender_closed, __ATOMIC_SEQ_CST))) {
        uct_shm_lane_break(lane, UCS_ERR_CONNECTION_RESET);
        return false;
    }
    if (batch->region == 0) {
        return true;
    }
    errno = 0;
    if (uct_shm_region_allows(uct_shm_lane_iface(lane), lane->peer,
                              (uct_mem_t){batch->low, batch->region}, batch->high - batch->low,
                              batch->is_put ? UCT_ACCESS_WRITE : UCT_ACCESS_READ)) {
        return true;
    }
    uct_shm_cma_heed(lane, errno, false);
    return false;
}

/* The owner never waits for a reader, so a read counts only if it is still allowed afterwards. */
static ssize_t uct_shm_cma_read(uct_shm_lane_t *lane, uct_shm_batch_t *batch)
{
    ssize_t done = uct_shm_cma_is_allowed(lane, batch)
                       ? uct_shm_cma_call(lane, batch, false, batch->count)
                       : -1;

    ucs_load_fence();
    return done > 0 && uct_shm_cma_is_allowed(lane, batch) ? done : 0;
}

size_t uct_shm_batch_copy(uct_shm_lane_t *lane, uct_shm_batch_t *batch)
{
    ssize_t done = 0;

    if (!(lane->super.caps & (batch->is_put ? UCT_LANE_CAP_PUT : UCT_LANE_CAP_GET))) {
        return 0;
    }
    if (!batch->is_put && !batch->is_for_peer) {
        return (size_t)uct_shm_cma_read(lane, batch);
    }
    /* Outside a region, we would hold up the peer's close, which a watched lane may not risk. */
    if (batch->region == 0 && (lane->super.watched || lane->rx.slot == NULL)) {
        return 0;
    }
    batch->gate =
        batch->region != 0 ? &lane->peer->gates[lane->tx.index] : &lane->rx.slot->receiver_gate;
    uct_shm_gate_enter(batch->gate, ucs_max(batch->region, 1));
    if (uct_shm_cma_is_allowed(lane, batch)) {
        done = uct_shm_cma_call(lane, batch, batch->is_put, batch->count);
    }
    uct_shm_batch_leave_gate(batch);
    return done < 0 ? 0 : (size_t)done;
}
