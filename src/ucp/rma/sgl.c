/* A put from a list of buffers to a list of remote ranges: one put for each, under one request. */
#include "rma.h"

#define UCP_SGL_LOCAL_FIELDS (UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS)
#define UCP_SGL_REMOTE_FIELDS \
    (UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | \
     UCP_DT_REMOTE_SGL_FIELD_RKEYS)
#define UCP_SGL_PARAM_FIELDS \
    (UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | \
     UCP_OP_ATTR_FIELD_REMOTE_COUNT)

/* What is wrong with the call, or NULL. */
static const char *ucp_sgl_fault(const ucp_ep_t *ep, const ucp_dt_local_sgl_t *local, size_t count,
                                 uint64_t address, const ucp_rkey_t *rkey,
                                 const ucp_request_param_t *param)
{
    if ((~param->op_attr_mask & UCP_SGL_PARAM_FIELDS) || param->datatype != ucp_dt_make_sgl() ||
        param->remote_datatype != ucp_dt_make_sgl()) {
        return "ucp_dt_make_sgl as both datatypes, a remote list and its count";
    }
    if (address != UCP_REMOTE_ADDR_INVALID || rkey != UCP_RKEY_INVALID) {
        return "UCP_REMOTE_ADDR_INVALID and UCP_RKEY_INVALID as the call's address and key";
    }
    if (param->remote_count != count) {
        return "two lists of the same count";
    }
    const ucp_dt_remote_sgl_t *remote = param->remote;
    if (count > 0 &&
        (local == NULL || remote == NULL || (~local->field_mask & UCP_SGL_LOCAL_FIELDS) ||
         (~remote->field_mask & UCP_SGL_REMOTE_FIELDS))) {
        return "local buffers and lengths, and remote addresses, lengths and keys";
    }
    for (size_t i = 0; i < count; i++) {
        if (local->lengths[i] != remote->lengths[i]) {
            return "the same length at both ends of each element";
        }
        if (remote->rkeys[i] == NULL || remote->rkeys[i]->ep != ep) {
            return "keys that were unpacked for its endpoint";
        }
    }
    return NULL;
}

/* Nothing is written unless every element may be. */
static ucs_status_t ucp_sgl_check_ranges(const ucp_dt_remote_sgl_t *remote, size_t count)
{
    ucs_status_t status = UCS_OK;

    for (size_t i = 0; i < count && status == UCS_OK; i++) {
        if (remote->lengths[i] > 0) {
            status = ucp_rma_check(remote->rkeys[i], UCP_RMA_PUT, remote->remote_addrs[i],
                                   remote->lengths[i]);
        }
    }
    return status;
}

ucs_status_ptr_t ucp_put_sgl(ucp_ep_t *ep, const ucp_dt_local_sgl_t *local, size_t count,
                             uint64_t address, const ucp_rkey_t *rkey,
                             const ucp_request_param_t *param)
{
    const char *fault = ucp_sgl_fault(ep, local, count, address, rkey, param);

    if (fault != NULL) {
        ucs_error("a scatter-gather put needs %s", fault);
        return ucp_param_result(param, UCS_ERR_INVALID_PARAM);
    }
    const ucp_dt_remote_sgl_t *remote = param->remote;
    ucs_status_t status               = ucp_sgl_check_ranges(remote, count);
    if (status != UCS_OK ||
        (count > 0 && (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))) {
        return ucp_param_result(param, status != UCS_OK ? status : UCS_ERR_NO_RESOURCE);
    }
    ucp_request_t *request = ucp_request_get(ep->worker, param, UCP_STYLE_SEND);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucp_data_init_bytes(&request->data, NULL, 0);
    request->state    = UCP_STATE_PUTTING;
    request->children = 1;
    for (size_t i = 0; i < count && status == UCS_OK; i++) {
        ucp_request_param_t piece = {.op_attr_mask =
                                         UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                         (i + 1 < count ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0),
                                     .cb.send   = ucp_request_on_child,
                                     .user_data = request};
        if (local->field_mask & UCP_DT_LOCAL_SGL_FIELD_MEMHS) {
            piece.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
            piece.memh = local->memhs[i];
        }
        ucs_status_ptr_t child = ucp_put_nbx(ep, local->buffers[i], local->lengths[i],
                                             remote->remote_addrs[i], remote->rkeys[i], &piece);
        if (UCS_PTR_IS_PTR(child)) {
            request->children++;
            ucp_request_release(child);
        } else {
            status = UCS_PTR_STATUS(child);
        }
    }
    ucp_request_on_child(NULL, status, request);
    return ucp_request_return(request, param->op_attr_mask);
}
