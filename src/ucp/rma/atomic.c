/* Atomic operations: by the CPU, by the adapter, or as messages. */
#include "rma.h"

#include <ucp/gpu/gpu.h>
#include <ucp/proto/zcopy.h>

#define UCP_OWN_FETCHES_PER_WAIT 16

/* An atomic operation has one key, so the second one's place is free. */
static uint64_t *ucp_atomic_old_value(ucp_request_t *request)
{
    return (uint64_t *)((char *)request + offsetof(ucp_request_t, rma.keys[1]));
}

/* The adapter adds, and compares and swaps. The rest repeat the latter until their guess holds. */
static void ucp_atomic_on_device_answer(ucp_request_t *request)
{
    ucp_wire_atomic_t *wire = &request->rma.wire;

    if (ucp_zcopy_was_refused(request)) {
        ucp_request_continue(request, UCP_STATE_QUEUED, ucp_rma_advance_by_message);
    } else if (wire->op != UCP_ATOMIC_OP_ADD && wire->op != UCP_ATOMIC_OP_CSWAP &&
               *ucp_atomic_old_value(request) != wire->compare) {
        wire->compare = *ucp_atomic_old_value(request);
        ucp_request_continue(request, UCP_STATE_GETTING, ucp_atomic_advance_on_device);
    } else {
        ucp_atomic_reply(&request->data, ucp_atomic_old_value(request));
        ucp_request_finish(request);
    }
}

ucs_status_t ucp_atomic_advance_on_device(ucp_request_t *request)
{
    const ucp_wire_atomic_t *wire = &request->rma.wire;
    uct_lane_t *lane              = request->conn->lane;
    uct_atomic_t atomic           = {wire->op != UCP_ATOMIC_OP_ADD,
                                     wire->value,
                                     wire->compare,
                                     ucp_atomic_old_value(request),
                                     {request->rma.keys->address, request->rma.keys->key}};

    if (atomic.compare_swap) {
        atomic.value = wire->compare;
        ucp_access_atomic64(&atomic.value, wire->op, wire->value, wire->compare);
    }
    ucs_status_t status = UCS_ERR_UNSUPPORTED;
    if (lane->peer_domain_id == request->rma.keys->domain_id) {
        status = ucp_request_posted(
            request, lane->iface->transport->atomic(lane, &atomic, ucp_request_post(request)));
    }
    if (status == UCS_OK || status == UCS_ERR_UNSUPPORTED) {
        request->comp.status = status;
        ucp_request_drain(request, UCP_STATE_GETTING, ucp_atomic_on_device_answer);
        return UCS_OK;
    }
    return status;
}

/* A compare-and-swap has its new value in the reply buffer, and the operand is what it expects. */
UCS_INLINE ucp_wire_atomic_t ucp_atomic_wire(ucp_atomic_op_t op, const void *operand,
                                             const void *reply, size_t size, uint64_t address)
{
    uint64_t value = ucp_access_operand(operand, size);

    return (ucp_wire_atomic_t){{0, address},
                               0,
                               op == UCP_ATOMIC_OP_CSWAP ? ucp_access_operand(reply, size) : value,
                               value,
                               (uint8_t)op,
                               (uint8_t)size};
}

/* Peers' atomics on a worker's private memory wait for its progress, so one that spins on a lock
 * there would never see it released. A request now and then has the caller make progress. */
static bool ucp_atomic_should_wait(const ucp_ep_t *ep, ucp_rkey_t *rkey, uint32_t mask)
{
    return rkey->local != NULL && rkey->shared == 0 && !ucp_worker_is_in_callback(ep->worker) &&
           !(mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
           ++rkey->own_fetches % UCP_OWN_FETCHES_PER_WAIT == 0;
}

static UCS_NOINLINE ucs_status_ptr_t
ucp_atomic_start(ucp_ep_t *ep, const ucp_wire_atomic_t *operation, void *reply,
                 const ucs_gpu_memory_t *reply_memory, ucp_rkey_t *rkey,
                 const ucp_request_param_t *param, ucp_request_style_t style)
{
    ucp_wire_atomic_t wire = *operation;
    bool is_quiet          = reply == NULL && !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL);

    UCP_WORKER_GUARD(ep->worker);
    ucs_status_t status = ucp_rma_check(rkey, reply == NULL ? UCP_RMA_POST : UCP_RMA_FETCH,
                                        wire.target.address, wire.size);
    if (status != UCS_OK) {
        return ucp_param_result(param, status);
    }
    wire.target.token = rkey->region.token;
    bool by_message =
        ucp_protocol_choose(&ep->conn->path, UCP_OPERATION_ATOMIC, wire.size, UCP_LAYOUT_FLAT,
                            ucp_rkey_mapping(rkey) != NULL ? UCP_LAYOUT_MAPPED
                            : ucp_atomic_is_for_device(ep, rkey, wire.size)
                                ? UCP_LAYOUT_FLAT
                                : UCP_LAYOUT_PACKED) == UCP_PROTOCOL_MESSAGES;
    if (is_quiet && by_message &&
        ucp_rma_try_write(ep, UCP_MSG_ATOMIC, &wire, sizeof(wire), NULL, 0)) {
        return ucp_param_result(param, UCS_OK);
    }
    /* The operand has been copied, so the caller has nothing to wait for but a flush. */
    ucp_request_t *request =
        ucp_request_get(ep->worker, is_quiet ? &(ucp_request_param_t){0} : param, style);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucp_data_init_bytes(&request->data, reply, reply != NULL ? wire.size : 0);
    if (ucs_unlikely(reply_memory != NULL) &&
        (status = ucp_gpu_adopt(&request->data, ep->worker, reply_memory)) != UCS_OK) {
        return ucp_request_refuse(request, status);
    }
    request->rma.memh = NULL;
    uint32_t mask     = param->op_attr_mask;
    if (reply != NULL && by_message && !(mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        ucp_rma_try_ask(request, ep->conn, UCP_MSG_ATOMIC, &wire, sizeof(wire))) {
        return ucp_request_return(request, 0);
    }
    if (reply != NULL && ucp_atomic_should_wait(ep, rkey, mask)) {
        mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    }
    ucs_status_ptr_t result =
        ucp_rma_start(request, ep, rkey, reply == NULL ? UCP_RMA_POST : UCP_RMA_FETCH, &wire, mask);
    if (is_quiet && UCS_PTR_IS_PTR(result)) {
        request->flags |= UCP_REQUEST_RELEASED;
        result = NULL;
    }
    return is_quiet ? ucp_param_result(param, UCS_PTR_RAW_STATUS(result)) : result;
}

/* The operand and the reply buffer may each be on a device. A hint speaks of the operand. */
static UCS_NOINLINE ucs_status_ptr_t ucp_atomic_start_anywhere(
    ucp_ep_t *ep, ucp_atomic_op_t op, const void *operand, void *reply, size_t size,
    uint64_t address, ucp_rkey_t *rkey, const ucp_request_param_t *param, ucp_request_style_t style)
{
    ucs_gpu_memory_t operand_memory = {0}, reply_memory = {0};
    uint64_t value = 0, swap = 0;

    UCP_WORKER_GUARD(ep->worker);
    if (!(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) ||
        param->memory_type != UCS_MEMORY_TYPE_HOST) {
        ucp_gpu_detect(ep->worker, operand, &operand_memory);
    }
    bool replies_to_device = reply != NULL && ucp_gpu_detect(ep->worker, reply, &reply_memory);
    ucs_status_t status =
        ucp_gpu_move_now(ep->worker, &operand_memory, (void *)operand, &value, size, true);
    if (status == UCS_OK && op == UCP_ATOMIC_OP_CSWAP) {
        status = ucp_gpu_move_now(ep->worker, &reply_memory, reply, &swap, size, true);
    }
    if (status != UCS_OK) {
        return ucp_param_result(param, status);
    }
    ucp_wire_atomic_t wire = ucp_atomic_wire(op, &value, &swap, size, address);
    return ucp_atomic_start(ep, &wire, reply, replies_to_device ? &reply_memory : NULL, rkey, param,
                            style);
}

UCS_INLINE ucs_status_ptr_t ucp_atomic_inline(ucp_ep_t *ep, ucp_atomic_op_t op, const void *operand,
                                              void *reply, size_t size, uint64_t address,
                                              ucp_rkey_t *rkey, const ucp_request_param_t *param,
                                              ucp_request_style_t style)
{
    if (ucs_unlikely(!ucp_access_atomic_is_valid(address, size, op) ||
                     (reply == NULL && (op == UCP_ATOMIC_OP_SWAP || op == UCP_ATOMIC_OP_CSWAP)))) {
        ucs_error(
            "an atomic operation needs a known opcode, one aligned element of 4 or 8 bytes as "
            "its datatype, and a reply buffer if it swaps");
        return ucp_param_result(param, UCS_ERR_INVALID_PARAM);
    }
    if (ucs_unlikely(rkey == NULL || (param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) ||
                     !ucp_rma_is_direct(ep, rkey, rkey->shared, address, size))) {
        ucp_rkey_renew_watch(rkey, ep->worker);
        if (ucp_gpu_may_be_used(ep->worker)) {
            return ucp_atomic_start_anywhere(ep, op, operand, reply, size, address, rkey, param,
                                             style);
        }
        ucp_wire_atomic_t wire = ucp_atomic_wire(op, operand, reply, size, address);
        return ucp_atomic_start(ep, &wire, reply, NULL, rkey, param, style);
    }
    ucp_wire_atomic_t wire = ucp_atomic_wire(op, operand, reply, size, address);
    uint64_t old =
        ucp_access_atomic(ucp_rma_local(rkey, address), size, op, wire.value, wire.compare);
    if (reply != NULL) {
        ucp_access_copy(reply, &old, size == 8 ? 8 : 4);
    }
    return ucp_param_result(param, UCS_OK);
}

/* 0 unless the operand is one element in device memory that is served. */
static UCS_COLD size_t ucp_atomic_hinted_size(const ucp_ep_t *ep, const ucp_request_param_t *param)
{
    size_t size;

    return ucp_datatype_is_bytes(ucp_param_datatype(param), 1, &size) &&
                   ucp_context_serves(ep->worker->context, param->memory_type)
               ? size
               : 0;
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    void *reply = param->op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER ? param->reply_buffer : NULL;
    size_t size;

    if (count != 1 || !ucp_param_is_bytes(param, 1, &size)) {
        size = count == 1 ? ucp_atomic_hinted_size(ep, param) : 0;
    }
    return ucp_atomic_inline(ep, opcode, buffer, reply, size, remote_addr, rkey, param,
                             UCP_STYLE_SEND);
}

ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value,
                                     void *result, size_t op_size, uint64_t remote_addr,
                                     ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    ucp_request_param_t param;

    /* The two enumerations list their operations in the same order. */
    ucp_param_init_old(&param, 0, (ucp_callback_t){.send_nb = cb}, 0);
    return ucp_atomic_inline(ep, (ucp_atomic_op_t)opcode, &value, result, op_size, remote_addr,
                             rkey, &param, UCP_STYLE_SEND_NB);
}
