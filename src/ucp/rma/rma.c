/* Put and get, and the way of any one-sided request. Each takes the fastest way that its key
 * allows: the CPU's own loads and stores, the lane's get or put, or messages that the target's
 * progress serves. */
#include "rma.h"

#include <ucp/core/route.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/zcopy.h>

#include <inttypes.h>
#include <stdlib.h>

#define UCP_PUT_PIECE (64 * UCS_KIB)

#define UCP_REMOTE_LAYOUT_FIELDS \
    (UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT)

static void ucp_rma_run_directly(ucp_request_t *request)
{
    const ucp_wire_atomic_t *wire = &request->rma.wire;
    ucp_data_t *data              = &request->data;
    char *local                   = request->rma.local;

    ucs_data_fence();
    if (request->rma.kind >= UCP_RMA_POST) {
        uint64_t old = ucp_access_atomic(local, wire->size, wire->op, wire->value, wire->compare);
        ucp_access_copy(data->buffer, &old, ucs_min(data->length, sizeof(old)));
    } else if (ucp_data_is_flat(data)) {
        bool is_put = request->rma.kind == UCP_RMA_PUT;
        ucp_access_copy(is_put ? local : data->buffer, is_put ? data->buffer : local, data->length);
    } else if (request->rma.kind == UCP_RMA_GET) {
        ucp_data_unpack(data, local, data->length);
    }
    while (request->rma.kind == UCP_RMA_PUT && !ucp_data_is_flat(data) && ucp_data_left(data) > 0 &&
           data->status == UCS_OK) {
        ucp_data_pack(local + data->offset, ucp_data_left(data), data);
    }
}

static ucs_status_t ucp_rma_send_put(ucp_request_t *request)
{
    while (ucp_data_left(&request->data) > 0) {
        ucp_wire_target_t target = request->rma.wire.target;
        target.address += request->data.offset;
        ucs_status_t status = ucp_request_send_piece(request, request->conn->lane, UCP_MSG_PUT,
                                                     &target, sizeof(target), UCP_PUT_PIECE);
        if (status != UCS_OK) {
            return status;
        }
        request->conn->writes_sent++;
    }
    ucp_request_drain(request, UCP_STATE_LEAVING, ucp_request_finish);
    return UCS_OK;
}

ucs_status_t ucp_rma_advance_by_message(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    uint8_t kind     = request->rma.kind;

    if (kind == UCP_RMA_PUT) {
        return ucp_rma_send_put(request);
    }
    if (kind != UCP_RMA_POST && ucp_request_name(request) != UCS_OK) {
        return UCS_ERR_NO_MEMORY;
    }
    ucp_wire_get_t get   = {request->rma.wire.target, request->id, request->data.length};
    request->rma.wire.id = request->id;
    ucs_status_t status  = kind == UCP_RMA_GET
                               ? ucp_conn_send(conn, UCP_MSG_GET, &get, sizeof(get), NULL, 0)
                               : ucp_conn_send(conn, UCP_MSG_ATOMIC, &request->rma.wire,
                                               sizeof(request->rma.wire), NULL, 0);
    if (status == UCS_OK && kind == UCP_RMA_POST) {
        conn->writes_sent++;
        ucp_request_finish(request);
    } else if (status == UCS_OK) {
        ucp_rma_await_reply(request);
    }
    return status;
}

static void ucp_rma_on_zcopied(ucp_request_t *request)
{
    if (ucp_zcopy_was_refused(request)) {
        ucp_request_continue(request, UCP_STATE_QUEUED, ucp_rma_advance_by_message);
    } else {
        ucp_request_finish(request);
    }
}

static ucs_status_t ucp_rma_advance_zcopy(ucp_request_t *request)
{
    ucp_zcopy_t zcopy   = {request->rma.keys, request->rma.num_keys, UCP_RMA_RAILS,
                           request->rma.kind == UCP_RMA_PUT};
    ucs_status_t status = ucp_zcopy_advance(request, &zcopy);

    if (status == UCS_OK) {
        ucp_request_drain(request, zcopy.is_put ? UCP_STATE_PUTTING : UCP_STATE_GETTING,
                          ucp_rma_on_zcopied);
    }
    return status;
}

/* Keeps the keys that the lanes can use, since the caller may destroy the rkey before they do. */
static void ucp_rma_choose_keys(ucp_request_t *request, ucp_conn_t *conn, const ucp_rkey_t *rkey)
{
    uint64_t wanted =
        ucs_min(ucs_max(conn->worker->context->config.max_rma_rails, 1), UCP_RMA_RAILS);

    if (wanted > 1 && !conn->has_rails) {
        ucp_conn_open_rails(conn);
    }
    for (unsigned k = 0; k < rkey->num_keys && request->rma.num_keys < wanted; k++) {
        for (unsigned i = 0; i < UCP_MAX_LANES; i++) {
            const uct_lane_t *lane = conn->lanes[i].lane;
            if (lane != NULL && lane->caps != 0 &&
                lane->peer_domain_id == rkey->keys[k].domain_id) {
                ucp_wire_key_t *key = &request->rma.keys[request->rma.num_keys++];
                *key                = rkey->keys[k];
                key->address += request->rma.wire.target.address - rkey->region.address;
                break;
            }
        }
    }
}

static ucs_status_t ucp_rma_advance(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;
    bool by_message  = request->rma.local == NULL && request->rma.num_keys == 0;

    if (!ucp_fence_allows(conn, request, request->rma.epoch, by_message)) {
        conn->is_observed = true;
        return UCS_ERR_NO_RESOURCE;
    }
    if (request->rma.local != NULL) {
        ucp_rma_run_directly(request);
        ucp_request_finish(request);
        return UCS_OK;
    }
    conn->counts[by_message ? UCP_COUNT_RMA_MESSAGE : UCP_COUNT_RMA_ZCOPY]++;
    request->advance = by_message                          ? ucp_rma_advance_by_message
                       : request->rma.kind >= UCP_RMA_POST ? ucp_atomic_advance_on_device
                                                           : ucp_rma_advance_zcopy;
    return request->advance(request);
}

ucs_status_t ucp_rma_check(const ucp_rkey_t *rkey, ucp_rma_kind_t kind, uint64_t address,
                           size_t length)
{
    unsigned prot =
        (kind != UCP_RMA_GET ? UCP_MEM_MAP_PROT_REMOTE_WRITE : 0) |
        (kind == UCP_RMA_GET || kind == UCP_RMA_FETCH ? UCP_MEM_MAP_PROT_REMOTE_READ : 0);

    if (rkey == NULL) {
        ucs_error("a one-sided operation needs a key from ucp_ep_rkey_unpack");
        return UCS_ERR_INVALID_PARAM;
    }
    if (!ucs_range_contains(rkey->region.address, rkey->region.length, address, length)) {
        ucs_error("%zu bytes at 0x%" PRIx64 " are outside the key's %" PRIu64
                  " bytes at 0x%" PRIx64,
                  length, address, rkey->region.length, rkey->region.address);
        return UCS_ERR_INVALID_ADDR;
    }
    if ((rkey->region.prot & prot) != prot) {
        ucs_error("the region's protection forbids this operation: see its ucp_mem_map");
        return UCS_ERR_INVALID_ADDR;
    }
    return UCS_OK;
}

ucs_status_ptr_t ucp_rma_start(ucp_request_t *request, ucp_ep_t *ep, const ucp_rkey_t *rkey,
                               ucp_rma_kind_t kind, const ucp_wire_atomic_t *wire, uint32_t mask)
{
    size_t length    = kind >= UCP_RMA_POST ? wire->size : request->data.length;
    ucp_conn_t *conn = ep->conn;

    if (length == 0) {
        ucp_request_complete(request, UCS_OK);
        return ucp_request_return(request, mask);
    }
    ucs_status_t status = ucp_rma_check(rkey, kind, wire->target.address, length);
    if (status != UCS_OK) {
        return ucp_request_refuse(request, status);
    }
    request->rma.wire              = *wire;
    request->rma.wire.target.token = rkey->region.token;
    request->rma.local    = rkey->local != NULL ? ucp_rma_local(rkey, wire->target.address) : NULL;
    request->rma.epoch    = ep->worker->fence_epoch;
    request->rma.kind     = kind;
    request->rma.num_keys = 0;
    if (rkey->local != NULL && conn->is_dirty) {
        ucp_conn_try_clean(conn);
    }
    if (rkey->local != NULL &&
        (!conn->is_dirty ||
         (conn->status == UCS_OK && ucp_fence_allows(conn, NULL, request->rma.epoch, false)))) {
        ucp_rma_run_directly(request);
        ucp_request_complete(request, UCS_OK);
        return ucp_request_return(request, mask);
    }
    if (mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return ucp_request_refuse(request, UCS_ERR_NO_RESOURCE);
    }
    if (rkey->local == NULL && kind < UCP_RMA_POST && ucp_data_is_flat(&request->data) &&
        ucp_ep_open(ep) == UCS_OK && ep->conn->lane != NULL &&
        length >= ucp_zcopy_threshold(ep->worker, ep->conn->lane->iface)) {
        ucp_rma_choose_keys(request, ep->conn, rkey);
    }
    if (kind >= UCP_RMA_POST && ucp_atomic_is_for_device(ep, rkey, length)) {
        request->rma.keys[request->rma.num_keys++] = rkey->keys[0];
        request->rma.keys->address += wire->target.address - rkey->region.address;
    }
    if (kind == UCP_RMA_GET) {
        ucp_data_stage(&request->data);
    }
    ucp_request_issue(request, ep, ucp_rma_advance);
    return ucp_request_return(request, mask);
}

/* Whether the key allows these bytes, and messages are the way to move them. */
UCS_INLINE bool ucp_rma_is_short(const ucp_ep_t *ep, const ucp_rkey_t *rkey, unsigned prot,
                                 uint64_t address, size_t length)
{
    return rkey != NULL && rkey->local == NULL && (rkey->region.prot & prot) &&
           ucs_range_contains(rkey->region.address, rkey->region.length, address, length) &&
           ep->conn->lane != NULL &&
           length < ucp_zcopy_threshold(ep->worker, ep->conn->lane->iface);
}

static UCS_NOINLINE ucs_status_ptr_t ucp_rma_transfer(
    ucp_ep_t *ep, const void *buffer, size_t count, uint64_t address, const ucp_rkey_t *rkey,
    const ucp_request_param_t *param, ucp_request_style_t style, ucp_rma_kind_t kind)
{
    ucp_wire_atomic_t wire = {.target = {rkey != NULL ? rkey->region.token : 0, address}};
    size_t length;

    UCP_WORKER_GUARD(ep->worker);
    if (param->op_attr_mask & UCP_REMOTE_LAYOUT_FIELDS) {
        ucs_error("a remote datatype is not supported: use one operation for each remote range");
        return ucp_param_result(param, UCS_ERR_UNSUPPORTED);
    }
    if (kind == UCP_RMA_PUT && ucp_param_allows_shortcut(param, count, &length) &&
        ucp_rma_is_short(ep, rkey, UCP_MEM_MAP_PROT_REMOTE_WRITE, address, length) &&
        ucp_rma_try_write(ep, UCP_MSG_PUT, &wire.target, sizeof(wire.target), buffer, length)) {
        return ucp_param_result(param, UCS_OK);
    }
    ucp_request_t *request =
        ucp_request_prepare(ep->worker, buffer, count, param, style, kind == UCP_RMA_PUT);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    ucp_wire_get_t get = {wire.target, 0, request->data.length};
    if (kind == UCP_RMA_GET && request->data.kind == UCP_DATA_CONTIG && get.length > 0 &&
        !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        ucp_rma_is_short(ep, rkey, UCP_MEM_MAP_PROT_REMOTE_READ, address, get.length) &&
        ucp_rma_try_ask(request, ep->conn, UCP_MSG_GET, &get, sizeof(get))) {
        return ucp_request_return(request, 0);
    }
    return ucp_rma_start(request, ep, rkey, kind, &wire, param->op_attr_mask);
}

UCS_INLINE ucs_status_ptr_t ucp_rma_transfer_inline(ucp_ep_t *ep, void *buffer, size_t count,
                                                    uint64_t address, const ucp_rkey_t *rkey,
                                                    const ucp_request_param_t *param,
                                                    ucp_request_style_t style, ucp_rma_kind_t kind)
{
    bool is_put = kind == UCP_RMA_PUT;
    size_t length;

    if (ucs_unlikely(rkey == NULL || (param->op_attr_mask & UCP_REMOTE_LAYOUT_FIELDS) ||
                     !ucp_param_allows_shortcut(param, count, &length) ||
                     !ucp_rma_is_direct(ep, rkey, is_put ? rkey->writable : rkey->readable, address,
                                        length))) {
        return ucp_rma_transfer(ep, buffer, count, address, rkey, param, style, kind);
    }
    char *local = ucp_rma_local(rkey, address);
    ucp_access_copy(is_put ? local : buffer, is_put ? buffer : local, length);
    return ucp_param_result(param, UCS_OK);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return ucp_rma_transfer_inline(ep, (void *)buffer, count, remote_addr, rkey, param,
                                   UCP_STYLE_SEND, UCP_RMA_PUT);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return ucp_rma_transfer_inline(ep, buffer, count, remote_addr, rkey, param, UCP_STYLE_SEND,
                                   UCP_RMA_GET);
}

UCS_INLINE ucs_status_ptr_t ucp_rma_transfer_old(ucp_ep_t *ep, void *buffer, size_t length,
                                                 uint64_t address, const ucp_rkey_t *rkey,
                                                 ucp_send_callback_t cb, ucp_rma_kind_t kind)
{
    ucp_request_param_t param;

    ucp_param_init_old(&param, ucp_dt_make_contig(1), (ucp_callback_t){.send_nb = cb}, 0);
    return ucp_rma_transfer_inline(ep, buffer, length, address, rkey, &param, UCP_STYLE_SEND_NB,
                                   kind);
}

ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    return ucp_rma_transfer_old(ep, (void *)buffer, length, remote_addr, rkey, cb, UCP_RMA_PUT);
}

ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    return ucp_rma_transfer_old(ep, buffer, length, remote_addr, rkey, cb, UCP_RMA_GET);
}
