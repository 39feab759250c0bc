/* Get and put by cross-memory copy, and the checks that keep one out of a peer that has closed. */
#include "shm.h"

#include <ucs/debug/log.h>
#include <ucs/sys/memcheck.h>

#include <errno.h>
#include <string.h>
#include <sys/uio.h>

/* Too short for a peer's pid to pass to another program that has memory at the same address. */
#define UCT_SHM_PROOF_TIME UCS_MSEC

static bool uct_shm_cma_needs_proof(const uct_shm_lane_t *lane)
{
    return lane->super.watched || ucs_time_now() - lane->cma.proven_at > UCT_SHM_PROOF_TIME;
}

/* Of a system call that has just returned `done`. */
static ucs_status_t uct_shm_cma_status(ssize_t done, size_t length)
{
    if (done == (ssize_t)length) {
        return UCS_OK;
    }
    /* Memory that the kernel cannot pin may still be fit for a plain copy. */
    return done < 0 && errno == ESRCH ? UCS_ERR_CONNECTION_RESET : UCS_ERR_UNSUPPORTED;
}

/* Reads the peer's worker id behind the data, in the same call and so from the same process. */
static ucs_status_t uct_shm_cma_read_proven(uct_shm_lane_t *lane, void *buffer,
                                            uint64_t remote_address, size_t length)
{
    const uct_shm_inbox_t *inbox = lane->peer->inbox;
    uint64_t id                  = 0;
    struct iovec local[]         = {{buffer, length}, {&id, sizeof(id)}};
    struct iovec remote[]        = {{(void *)remote_address, length},
                                    {(void *)inbox->id_address, sizeof(id)}};
    ssize_t done                 = process_vm_readv((pid_t)inbox->pid, local, 2, remote, 2, 0);
    ucs_status_t status          = uct_shm_cma_status(done, length + sizeof(id));

    if (status != UCS_OK) {
        return status;
    }
    lane->cma.proven_at = id == lane->super.key.worker_id ? ucs_time_now() : 0;
    return lane->cma.proven_at != 0 ? UCS_OK : UCS_ERR_CONNECTION_RESET;
}

static ucs_status_t uct_shm_cma_call(uct_shm_lane_t *lane, bool is_put, void *buffer,
                                     uint64_t remote_address, size_t length)
{
    struct iovec local  = {buffer, length};
    struct iovec remote = {(void *)remote_address, length};
    pid_t pid           = (pid_t)lane->peer->inbox->pid;

    if (uct_shm_cma_needs_proof(lane)) {
        ucs_status_t status =
            uct_shm_cma_read_proven(lane, buffer, remote_address, is_put ? 0 : length);
        if (status != UCS_OK || !is_put) {
            return status;
        }
    }
    return uct_shm_cma_status(
        (is_put ? process_vm_writev : process_vm_readv)(pid, &local, 1, &remote, 1, 0), length);
}

bool uct_shm_cma_prove(uct_shm_lane_t *lane)
{
    if (lane->cma.proven_at != 0 || lane->super.caps == 0) {
        return lane->super.caps != 0;
    }
    ucs_status_t status = uct_shm_cma_read_proven(lane, NULL, 0, 0);
    if (status != UCS_OK) {
        lane->super.caps = 0;
    }
    if (status == UCS_ERR_UNSUPPORTED) {
        ucs_log_once(UCS_LOG_LEVEL_DIAG,
                     "cross-memory copies are denied (%s), so large messages are copied twice: see "
                     "kernel.yama.ptrace_scope and the container's seccomp profile",
                     strerror(errno));
    }
    return status == UCS_OK;
}

static bool uct_shm_peer_has_closed(const uct_shm_lane_t *lane)
{
    return __atomic_load_n(lane->rx.slot != NULL ? &lane->rx.slot->sender_closed
                                                 : &lane->peer->inbox->closed,
                           __ATOMIC_SEQ_CST);
}

bool uct_shm_guard_enter(const uct_shm_lane_t *lane)
{
    if (lane->rx.slot != NULL) {
        __atomic_store_n(&lane->rx.slot->receiver_copying, 1, __ATOMIC_SEQ_CST);
    }
    return !uct_shm_peer_has_closed(lane);
}

void uct_shm_guard_leave(const uct_shm_lane_t *lane)
{
    if (lane->rx.slot != NULL) {
        __atomic_store_n(&lane->rx.slot->receiver_copying, 0, __ATOMIC_RELEASE);
    }
}

ucs_status_t uct_shm_cma_guarded(uct_shm_lane_t *lane, bool is_put, void *buffer,
                                 uint64_t remote_address, size_t length)
{
    ucs_status_t status = uct_shm_guard_enter(lane)
                              ? uct_shm_cma_call(lane, is_put, buffer, remote_address, length)
                              : UCS_ERR_CONNECTION_RESET;

    uct_shm_guard_leave(lane);
    return status;
}

ucs_status_t uct_shm_cma_part(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma,
                              size_t offset, size_t length)
{
    return (is_put ? uct_shm_cma_guarded : uct_shm_cma_call)(
        lane, is_put, (char *)rma->buffer + offset, rma->remote.address + offset, length);
}

ucs_status_t uct_shm_cma_parts(uct_shm_lane_t *lane, bool is_helper, const uct_shm_part_t *parts,
                               unsigned count)
{
    struct iovec leader[UCT_SHM_JOB_PARTS];
    struct iovec helper[UCT_SHM_JOB_PARTS];
    size_t length = 0;

    for (unsigned i = 0; i < count; i++) {
        leader[i] = (struct iovec){(void *)parts[i].leader_address, parts[i].length};
        helper[i] = (struct iovec){(void *)parts[i].helper_address, leader[i].iov_len};
        length += leader[i].iov_len;
    }
    ucs_status_t status =
        uct_shm_cma_needs_proof(lane) ? uct_shm_cma_read_proven(lane, NULL, 0, 0) : UCS_OK;
    if (status != UCS_OK) {
        return status;
    }
    pid_t pid = (pid_t)lane->peer->inbox->pid;
    return uct_shm_cma_status(is_helper ? process_vm_writev(pid, helper, count, leader, count, 0)
                                        : process_vm_readv(pid, leader, count, helper, count, 0),
                              length);
}

/* A peer that closed may have reused its buffer while we read it. */
ucs_status_t uct_shm_cma_verdict(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma,
                                 ucs_status_t status)
{
    if (!is_put) {
        ucs_memcheck_defined(rma->buffer, rma->length);
        ucs_load_fence();
        status = uct_shm_peer_has_closed(lane) ? UCS_ERR_CONNECTION_RESET : status;
    }
    if (status == UCS_ERR_CONNECTION_RESET) {
        uct_shm_lane_break(lane, status);
    } else if (status == UCS_ERR_UNSUPPORTED) {
        lane->cma.proven_at = 0; /* if the right has been lost, the next proof finds out for good */
    }
    return status;
}

static ucs_status_t uct_shm_cma_copy(uct_shm_lane_t *lane, bool is_put, const uct_rma_t *rma,
                                     uct_completion_t *comp)
{
    if (lane->failure != UCS_OK) {
        return UCS_ERR_CONNECTION_RESET;
    }
    /* A stopped writer would hold up the other end's close, which a watched lane may not risk. */
    if ((is_put && lane->super.watched) || !uct_shm_cma_prove(lane)) {
        return UCS_ERR_UNSUPPORTED;
    }
    /* A rendezvous has no key. As a message, the owner refuses the copy and says why. */
    if (rma->remote.key != 0 && !uct_shm_region_allows(lane, is_put, rma)) {
        return UCS_ERR_UNSUPPORTED;
    }
    if (!is_put && uct_shm_backlog_add(lane, rma, comp)) {
        return UCS_INPROGRESS;
    }
    bool wants_help = uct_shm_job_is_worthwhile(lane, rma->length);
    if (wants_help && lane->rx.slot != NULL) {
        return uct_shm_job_lead(lane, is_put, rma, comp);
    }
    /* A caller whose every copy is done at once never calls progress, and so would never learn
     * that the peer has joined the lane and can help. */
    lane->cma.has_waited =
        wants_help && !lane->cma.has_waited &&
        __atomic_load_n(&uct_shm_lane_iface(lane)->inbox->summary, __ATOMIC_RELAXED) != 0;
    if (lane->cma.has_waited) {
        lane->tx.wanted = ucs_max(lane->tx.wanted, UCT_SHM_LINE);
        uct_shm_lane_wait(lane);
        return UCS_ERR_NO_RESOURCE;
    }
    return uct_shm_cma_verdict(lane, is_put, rma,
                               uct_shm_cma_part(lane, is_put, rma, 0, rma->length));
}

ucs_status_t uct_shm_get(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_shm_cma_copy((uct_shm_lane_t *)base, false, rma, comp);
}

ucs_status_t uct_shm_put(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_shm_cma_copy((uct_shm_lane_t *)base, true, rma, comp);
}
