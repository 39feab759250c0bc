/* One-sided operations on a peer's mapped memory. They are unordered, except across a fence or
 * a flush. */

#ifndef UCP_RMA_H
#define UCP_RMA_H

#include <ucp/api/ucp_request.h>

UCS_API_BEGIN

typedef enum {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP,
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST
} ucp_atomic_op_t;

/* Completion frees the buffer for reuse. Only a flush says that the data has landed. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

/* Completes when the data is in `buffer`. */
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

/* Works on one aligned integer: `count` is 1, and the datatype is contiguous, of 4 or 8 bytes.
 * `buffer` holds the operand. The old value goes to `param->reply_buffer`, which SWAP and CSWAP
 * require. For CSWAP, `buffer` holds the value to compare with, and the reply buffer first holds
 * the value to store. */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

UCS_API_END

#endif
