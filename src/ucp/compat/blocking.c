/* The deprecated calls that wait, or that give the caller no request. */
#include <ucp/conn/conn.h>

static const ucp_request_param_t ucp_no_param;

static ucs_status_t ucp_wait(ucp_worker_t *worker, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    ucs_status_t status;
    unsigned spins = 0;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        if (ucp_worker_progress(worker) != 0) {
            spins = 0;
        } else {
            ucs_spin_wait(&spins); /* the peer may need this core, and the caller cannot yield it */
        }
    }
    ucp_request_free(request);
    return status;
}

static bool ucp_may_block(ucp_worker_t *worker)
{
    UCP_WORKER_GUARD(worker);
    if (ucp_worker_is_in_callback(worker)) {
        ucs_error("a blocking call cannot be made from a callback: use its _nbx form");
    }
    return !ucp_worker_is_in_callback(worker);
}

#define UCP_BLOCK(worker, call) (ucp_may_block(worker) ? ucp_wait(worker, call) : UCS_ERR_BUSY)

static ucs_status_t ucp_let_go(ucs_status_ptr_t request)
{
    if (ucs_likely(!UCS_PTR_IS_PTR(request))) {
        return UCS_PTR_STATUS(request);
    }
    ucp_request_free(request);
    return UCS_INPROGRESS;
}

ucs_status_t ucp_ep_flush(ucp_ep_h ep)
{
    ucp_worker_t *worker = ep->worker;

    return UCP_BLOCK(worker, ucp_ep_flush_nbx(ep, &ucp_no_param));
}

ucs_status_t ucp_worker_flush(ucp_worker_h worker)
{
    return UCP_BLOCK(worker, ucp_worker_flush_nbx(worker, &ucp_no_param));
}

void ucp_ep_destroy(ucp_ep_h ep)
{
    ucp_worker_t *worker = ep->worker;

    UCP_WORKER_GUARD(worker);
    if (ucp_worker_is_in_callback(worker)) {
        ucp_let_go(ucp_ep_close_nbx(ep, &ucp_no_param));
    } else {
        ucp_wait(worker, ucp_ep_close_nbx(ep, &ucp_no_param));
    }
}

ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey)
{
    return ucp_let_go(ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &ucp_no_param));
}

ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey)
{
    return ucp_let_go(ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &ucp_no_param));
}

ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                     ucp_rkey_h rkey)
{
    ucp_worker_t *worker = ep->worker;

    return UCP_BLOCK(worker, ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &ucp_no_param));
}

ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                     ucp_rkey_h rkey)
{
    ucp_worker_t *worker = ep->worker;

    return UCP_BLOCK(worker, ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &ucp_no_param));
}

ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value,
                             size_t op_size, uint64_t remote_addr, ucp_rkey_h rkey)
{
    static const ucp_atomic_op_t ops[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR,
                                          UCP_ATOMIC_OP_XOR, UCP_ATOMIC_OP_LAST};
    ucp_request_param_t param;

    param.op_attr_mask      = UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype          = ucp_dt_make_contig(op_size);
    ucs_status_ptr_t result = ucp_atomic_op_nbx(ep, ops[ucs_min(opcode, UCP_ATOMIC_POST_OP_LAST)],
                                                &value, 1, remote_addr, rkey, &param);
    return UCS_PTR_STATUS(result);
}

ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey)
{
    return ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, sizeof(add), remote_addr, rkey);
}

ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey)
{
    return ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, sizeof(add), remote_addr, rkey);
}

static ucs_status_t ucp_fetch(ucp_ep_t *ep, ucp_atomic_fetch_op_t op, uint64_t value, void *result,
                              size_t size, uint64_t address, ucp_rkey_h rkey)
{
    ucp_worker_t *worker = ep->worker;

    return UCP_BLOCK(worker, ucp_atomic_fetch_nb(ep, op, value, result, size, address, rkey, NULL));
}

ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint32_t *result)
{
    return ucp_fetch(ep, UCP_ATOMIC_FETCH_OP_FADD, add, result, sizeof(add), remote_addr, rkey);
}

ucs_status_t ucp_atomic_swap32(ucp_ep_h ep, uint32_t swap, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint32_t *result)
{
    return ucp_fetch(ep, UCP_ATOMIC_FETCH_OP_SWAP, swap, result, sizeof(swap), remote_addr, rkey);
}

ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep, uint32_t compare, uint32_t swap, uint64_t remote_addr,
                                ucp_rkey_h rkey, uint32_t *result)
{
    *result = swap;
    return ucp_fetch(ep, UCP_ATOMIC_FETCH_OP_CSWAP, compare, result, sizeof(swap), remote_addr,
                     rkey);
}

ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint64_t *result)
{
    return ucp_fetch(ep, UCP_ATOMIC_FETCH_OP_FADD, add, result, sizeof(add), remote_addr, rkey);
}

ucs_status_t ucp_atomic_swap64(ucp_ep_h ep, uint64_t swap, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint64_t *result)
{
    return ucp_fetch(ep, UCP_ATOMIC_FETCH_OP_SWAP, swap, result, sizeof(swap), remote_addr, rkey);
}

ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep, uint64_t compare, uint64_t swap, uint64_t remote_addr,
                                ucp_rkey_h rkey, uint64_t *result)
{
    *result = swap;
    return ucp_fetch(ep, UCP_ATOMIC_FETCH_OP_CSWAP, compare, result, sizeof(swap), remote_addr,
                     rkey);
}
