/* Put and get, and the way of any one-sided request. Each takes the fastest way that its key
 * allows: the CPU's own loads and stores, the lane's get or put, or messages that the target's
 * progress serves. */
#include "rma.h"

#include "mem.h"

#include <ucp/gpu/direct.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/zcopy.h>

#include <inttypes.h>
#include <stdlib.h>

#define UCP_PUT_PIECE (64 * UCS_KIB)

static void ucp_rma_run_directly(ucp_request_t *request)
{
    const ucp_wire_atomic_t *wire = &request->rma.wire;
    ucp_data_t *data              = &request->data;
    char *local                   = request->rma.local;

    ucs_data_fence();
    if (request->rma.kind >= UCP_RMA_POST) {
        uint64_t old = ucp_access_atomic(local, wire->size, wire->op, wire->value, wire->compare);
        ucp_atomic_reply(data, &old);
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
    ucs_load_fence();
}

static ucs_status_t ucp_rma_send_put(ucp_request_t *request)
{
    request->send_flags |= request->data.length >= UCP_FETCH_THRESHOLD ? UCP_SEND_MAY_WAIT : 0;
    while (ucp_data_left(&request->data) > 0) {
        ucp_wire_target_t target = request->rma.wire.target;
        target.address += request->data.offset;
        ucs_status_t status = ucp_request_send_piece(request, request->conn->lane, UCP_MSG_PUT,
                                                     &target, sizeof(target), UCP_PUT_PIECE);
        if (status != UCS_OK) {
            return status;
        }
        request->conn->order.writes_sent++;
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
        conn->order.writes_sent++;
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
                           request->rma.kind == UCP_RMA_PUT, request->rma.memh};
    ucs_status_t status = ucp_zcopy_advance(request, &zcopy);

    if (status == UCS_OK) {
        ucp_request_drain(request, zcopy.is_put ? UCP_STATE_PUTTING : UCP_STATE_GETTING,
                          ucp_rma_on_zcopied);
    }
    return status;
}

static ucs_status_t ucp_rma_advance_copy(ucp_request_t *request)
{
    bool is_put = request->rma.kind == UCP_RMA_PUT;

    ucp_gpu_copy(request, is_put);
    ucp_request_drain(request, is_put ? UCP_STATE_PUTTING : UCP_STATE_GETTING, ucp_rma_on_zcopied);
    return UCS_OK;
}

static UCS_COLD bool ucp_rma_find_piece(const ucp_rkey_t *rkey, uint64_t domain_id, uint64_t offset,
                                        size_t length, ucp_wire_key_t *key)
{
    uint64_t piece = offset / UCP_MEM_PIECE_STEP;

    offset %= UCP_MEM_PIECE_STEP;
    for (unsigned i = 0; i < rkey->num_keys && offset + length <= UCT_MAX_LIMITED_REGION; i++) {
        if (rkey->keys[i].domain_id == domain_id + 1 + piece) {
            *key = (ucp_wire_key_t){domain_id, rkey->keys[i].address + offset, rkey->keys[i].key};
            return true;
        }
    }
    return false;
}

/* Finds the key by which the lane reaches those bytes, with their address in it. */
UCS_INLINE bool ucp_rma_find_key(const ucp_rkey_t *rkey, const uct_lane_t *lane, uint64_t address,
                                 size_t length, ucp_wire_key_t *key)
{
    uint64_t offset = address - rkey->region.address;

    if (lane == NULL || lane->caps == 0) {
        return false;
    }
    for (unsigned i = 0; i < rkey->num_keys; i++) {
        if (rkey->keys[i].domain_id == lane->peer_domain_id) {
            *key = (ucp_wire_key_t){lane->peer_domain_id, rkey->keys[i].address + offset,
                                    rkey->keys[i].key};
            return true;
        }
    }
    return rkey->region.length > UCT_MAX_LIMITED_REGION &&
           ucp_rma_find_piece(rkey, lane->peer_domain_id, offset, length, key);
}

/* For memory that is not mapped here, on a connection that is open. */
UCS_INLINE ucp_protocol_t ucp_rma_protocol(const ucp_conn_t *conn, ucp_rma_kind_t kind,
                                           size_t length, ucp_layout_t local, bool has_key)
{
    return ucp_protocol_choose(&conn->path,
                               kind == UCP_RMA_PUT ? UCP_OPERATION_PUT : UCP_OPERATION_GET, length,
                               local, has_key ? UCP_LAYOUT_FLAT : UCP_LAYOUT_PACKED);
}

/* Keeps the keys that the lanes can use, since the caller may destroy the rkey before they do. */
static void ucp_rma_choose_keys(ucp_request_t *request, ucp_conn_t *conn, const ucp_rkey_t *rkey)
{
    uint64_t wanted =
        ucs_min(ucs_max(conn->worker->context->config.max_rma_rails, 1), UCP_RMA_RAILS);
    uint64_t address     = request->rma.wire.target.address;
    size_t length        = request->data.length;
    ucp_wire_key_t *keys = request->rma.keys;
    bool has_key         = ucp_rma_find_key(rkey, conn->lane, address, length, keys);

    /* However short it is, a device buffer is better off with no staging. */
    if (request->data.kind == UCP_DATA_DEVICE
            ? !has_key || conn->lane->iface->transport->mem_import == NULL
            : ucp_rma_protocol(conn, request->rma.kind, length, ucp_data_layout(&request->data),
                               has_key) == UCP_PROTOCOL_MESSAGES) {
        return;
    }
    if (wanted > 1 && !conn->rails.are_open) {
        ucp_rails_open(conn);
    }
    request->rma.num_keys = 1;
    for (unsigned i = 0; i < conn->num_places && request->rma.num_keys < wanted; i++) {
        ucp_wire_key_t *other = &keys[request->rma.num_keys];
        request->rma.num_keys +=
            ucp_rma_find_key(rkey, ucp_conn_live_lane(conn, i), address, length, other) &&
            other->domain_id != keys->domain_id;
    }
}

/* Before a lane has connected, nobody knows which key it needs. Without memory, messages do. */
static void ucp_rma_keep_rkey(ucp_request_t *request, const ucp_rkey_t *rkey)
{
    size_t size = sizeof(*rkey) + rkey->num_keys * sizeof(*rkey->keys);

    request->scratch = malloc(size);
    if (request->scratch != NULL) {
        memcpy(request->scratch, rkey, size);
    }
}

/* The caller may have unmapped its own region while the request waited. */
static bool ucp_rma_is_revoked(const ucp_request_t *request)
{
    const ucp_wire_target_t *target = &request->rma.wire.target;

    if (request->conn->ep->peer_id != request->worker->uct.id ||
        request->rma.local != (char *)target->address) {
        return false;
    }
    bool is_mapped =
        ucp_region_enter(request->worker, target->token, target->address, 0, 0) == UCS_OK;
    ucp_region_leave(request->worker);
    return !is_mapped;
}

static ucs_status_t ucp_rma_advance(ucp_request_t *request)
{
    ucp_conn_t *conn = request->conn;

    if (request->scratch != NULL) {
        ucp_rma_choose_keys(request, conn, request->scratch);
        free(request->scratch);
        request->scratch = NULL;
    }
    if (request->rma.local != NULL && ucp_rma_is_revoked(request)) {
        request->rma.local = NULL;
    }
    bool by_copy    = ucp_gpu_has_reached(&request->data);
    bool by_message = request->rma.local == NULL && request->rma.num_keys == 0 && !by_copy;
    if (!ucp_fence_allows(conn, request, request->epoch, by_message)) {
        conn->is_observed = true;
        return UCS_ERR_NO_RESOURCE;
    }
    if (request->rma.local != NULL) {
        ucp_rma_run_directly(request);
        ucp_request_finish(request);
        return UCS_OK;
    }
    conn->counts[by_message ? UCP_COUNT_RMA_MESSAGE : UCP_COUNT_RMA_ZCOPY]++;
    ucp_conn_note_overtakable(conn);
    request->era     = conn->rails.era;
    request->advance = by_message                          ? ucp_rma_advance_by_message
                       : by_copy                           ? ucp_rma_advance_copy
                       : request->rma.kind >= UCP_RMA_POST ? ucp_atomic_advance_on_device
                                                           : ucp_rma_advance_zcopy;
    return request->advance(request);
}

/* A fence ends a company, since a get before it may be filling a later put's buffer. */
UCS_INLINE bool ucp_rma_may_gather(ucp_request_t *request, uint32_t mask)
{
    return ucs_unlikely(request->data.kind == UCP_DATA_DEVICE) &&
           request->rma.kind == UCP_RMA_PUT && request->rma.num_keys == 0 &&
           !ucp_gpu_has_reached(&request->data) &&
           ucp_gpu_has_company(&request->data, request->worker->fence_epoch + 1) &&
           (mask & UCP_OP_ATTR_FLAG_MULTI_SEND);
}

/* Leaves the caller time to queue more. */
static ucs_status_t ucp_rma_advance_later(ucp_request_t *request)
{
    if (request->flags & UCP_REQUEST_IN_CALL) {
        ucp_conn_need_attention(request->conn);
        return UCS_ERR_NO_RESOURCE;
    }
    return ucp_rma_advance(request);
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
    bool is_mapped                 = ucp_rkey_mapping(rkey) != NULL;
    request->rma.wire              = *wire;
    request->rma.wire.target.token = rkey->region.token;
    request->rma.local             = is_mapped ? ucp_rma_local(rkey, wire->target.address) : NULL;
    request->rma.kind              = kind;
    request->rma.num_keys          = 0;
    if (is_mapped && conn->order.is_dirty) {
        ucp_conn_try_clean(conn);
    }
    if (is_mapped &&
        (!conn->order.is_dirty || (conn->status == UCS_OK &&
                                   ucp_fence_allows(conn, NULL, ep->worker->fence_epoch, false)))) {
        ucp_rma_run_directly(request);
        ucp_request_complete(request, UCS_OK);
        return ucp_request_return(request, mask);
    }
    if (mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return ucp_request_refuse(request, UCS_ERR_NO_RESOURCE);
    }
    bool wants_keys =
        !is_mapped && kind < UCP_RMA_POST && rkey->num_keys > 0 && ucp_ep_open(ep) == UCS_OK;
    if (ucs_unlikely(rkey->region.is_device) && kind < UCP_RMA_POST && ucp_ep_open(ep) == UCS_OK) {
        ep->conn->order.writes_may_lag = true;
        wants_keys &= rkey->window == NULL ||
                      !ucp_gpu_reach_window(request, rkey->window, wire->target.address);
    }
    if (wants_keys && ucp_conn_can_send(ep->conn)) {
        ucp_rma_choose_keys(request, ep->conn, rkey);
        wants_keys = false;
    }
    if (kind >= UCP_RMA_POST && ucp_atomic_is_for_device(ep, rkey, length)) {
        *request->rma.keys = rkey->keys[0];
        request->rma.keys->address += wire->target.address - rkey->region.address;
        request->rma.num_keys =
            ep->worker->context->has_device_atomics ||
            ucp_rma_find_key(rkey, conn->lane, wire->target.address, length, request->rma.keys);
    }
    if (kind == UCP_RMA_GET) {
        ucp_data_stage(&request->data);
    }
    ucp_request_issue(request, ep,
                      ucp_rma_may_gather(request, mask) ? ucp_rma_advance_later : ucp_rma_advance);
    if (wants_keys && request->state == UCP_STATE_QUEUED) {
        ucp_rma_keep_rkey(request, rkey);
    }
    return ucp_request_return(request, mask);
}

/* Whether the key allows these bytes, and an open connection has to carry them. */
UCS_INLINE bool ucp_rma_is_plain(const ucp_ep_t *ep, const ucp_rkey_t *rkey, unsigned prot,
                                 uint64_t address, size_t length)
{
    return rkey != NULL && rkey->local == NULL && !rkey->region.is_device &&
           (rkey->region.prot & prot) && length > 0 &&
           ucs_range_contains(rkey->region.address, rkey->region.length, address, length) &&
           ucp_conn_can_send(ep->conn);
}

/* A put that its lane copies needs no request. */
UCS_INLINE bool ucp_rma_try_put(ucp_ep_t *ep, const void *buffer, size_t length,
                                const ucp_wire_target_t *target, const ucp_rkey_t *rkey)
{
    ucp_conn_t *conn   = ep->conn;
    uct_lane_t *lane   = conn->lane;
    ucp_wire_key_t key = {0};
    ucp_protocol_t protocol =
        ucp_rma_protocol(conn, UCP_RMA_PUT, length, UCP_LAYOUT_FLAT,
                         ucp_rma_find_key(rkey, lane, target->address, length, &key));

    if (protocol == UCP_PROTOCOL_MESSAGES) {
        return ucp_rma_try_write(ep, UCP_MSG_PUT, target, sizeof(*target), buffer, length);
    }
    if (protocol != UCP_PROTOCOL_INJECTED || length > lane->max_put_inject) {
        return false;
    }
    ucp_conn_mark_dirty(conn);
    uct_mem_t remote = {key.address, key.key};
    if (!ucp_fence_allows(conn, NULL, ep->worker->fence_epoch, false) ||
        !lane->iface->transport->put_inject(lane, buffer, length, remote)) {
        return false;
    }
    ucp_rounds_note(&conn->order.puts);
    ucp_conn_note_overtakable(conn);
    conn->counts[UCP_COUNT_RMA_ZCOPY]++;
    ucp_worker_rouse(ep->worker);
    return true;
}

/* What one operation of the main lane can carry leaves first, and is filed while it travels. */
UCS_INLINE bool ucp_rma_try_post(ucp_request_t *request, ucp_conn_t *conn, bool is_put,
                                 const ucp_wire_key_t *key)
{
    const uct_transport_t *transport = conn->lane->iface->transport;
    uct_rma_t rma = {request->data.buffer, request->data.length, {key->address, key->key}};

    ucp_conn_mark_dirty(conn);
    if (rma.length > ucs_min(conn->lane->max_rma, UCP_MIN_STRIPE) || conn->failover != NULL ||
        !ucp_fence_allows(conn, NULL, conn->worker->fence_epoch, false) ||
        !ucs_list_is_empty(&conn->pending)) {
        return false;
    }
    ucp_request_bind(request, conn);
    rma.local = ucp_zcopy_local(request->rma.memh, &request->data, conn->lane, is_put);
    if (ucp_request_posted(request, (is_put ? transport->put : transport->get)(
                                        conn->lane, &rma, ucp_request_post(request))) != UCS_OK) {
        return false;
    }
    request->flags |= UCP_REQUEST_REPEATABLE;
    request->era = conn->rails.era;
    ucs_list_add_tail(&conn->order.issued, &request->order);
    ucp_conn_note_overtakable(conn);
    conn->counts[UCP_COUNT_RMA_ZCOPY]++;
    ucp_worker_rouse(conn->worker);
    ucp_request_drain(request, is_put ? UCP_STATE_PUTTING : UCP_STATE_GETTING, ucp_rma_on_zcopied);
    return true;
}

/* For plain bytes on an open connection. */
UCS_INLINE bool ucp_rma_try_start(ucp_request_t *request, ucp_conn_t *conn, const ucp_rkey_t *rkey,
                                  ucp_rma_kind_t kind, ucp_wire_target_t target)
{
    ucp_wire_get_t get = {target, 0, request->data.length};
    ucp_wire_key_t key = {0};
    bool has_key       = ucp_rma_find_key(rkey, conn->lane, target.address, get.length, &key);

    if (ucp_rma_protocol(conn, kind, get.length, UCP_LAYOUT_FLAT, has_key) ==
        UCP_PROTOCOL_MESSAGES) {
        return kind == UCP_RMA_GET &&
               ucp_rma_try_ask(request, conn, UCP_MSG_GET, &get, sizeof(get));
    }
    request->rma.wire.target = target;
    request->rma.kind        = kind;
    return ucp_rma_try_post(request, conn, kind == UCP_RMA_PUT, &key);
}

static UCS_NOINLINE ucs_status_ptr_t ucp_rma_transfer(
    ucp_ep_t *ep, const void *buffer, size_t count, uint64_t address, const ucp_rkey_t *rkey,
    const ucp_request_param_t *param, ucp_request_style_t style, ucp_rma_kind_t kind)
{
    ucp_wire_atomic_t wire = {.target = {rkey != NULL ? rkey->region.token : 0, address}};
    size_t length;

    UCP_WORKER_GUARD(ep->worker);
    if (ucs_unlikely((param->op_attr_mask & UCP_REMOTE_LAYOUT_FIELDS) ||
                     ucp_param_datatype(param) == ucp_dt_make_sgl())) {
        if (kind == UCP_RMA_PUT) {
            return ucp_put_sgl(ep, buffer, count, address, rkey, param);
        }
        ucs_error("only a put takes lists: use one get for each remote range");
        return ucp_param_result(param, UCS_ERR_INVALID_PARAM);
    }
    UCP_GPU_RESOLVE(ep->worker, buffer, count, param);
    ucp_rkey_renew_watch(rkey, ep->worker);
    bool is_plain = ucp_param_is_bytes(param, count, &length) &&
                    ucp_rma_is_plain(ep, rkey,
                                     kind == UCP_RMA_PUT ? UCP_MEM_MAP_PROT_REMOTE_WRITE
                                                         : UCP_MEM_MAP_PROT_REMOTE_READ,
                                     address, length);
    if (is_plain && kind == UCP_RMA_PUT && !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) &&
        ucp_rma_try_put(ep, buffer, length, &wire.target, rkey)) {
        return ucp_param_result(param, UCS_OK);
    }
    ucp_request_t *request =
        ucp_request_prepare(ep->worker, buffer, count, param, style, kind == UCP_RMA_PUT);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    request->rma.memh = param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH ? param->memh : NULL;
    if (is_plain && !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        ucp_rma_try_start(request, ep->conn, rkey, kind, wire.target)) {
        return ucp_request_return(request, param->op_attr_mask);
    }
    return ucp_rma_start(request, ep, rkey, kind, &wire, param->op_attr_mask);
}

/* Six arguments fit in registers, so the fast path can jump here. */
static UCS_NOINLINE ucs_status_ptr_t ucp_rma_put(ucp_ep_t *ep, const void *buffer, size_t count,
                                                 uint64_t address, const ucp_rkey_t *rkey,
                                                 const ucp_request_param_t *param)
{
    return ucp_rma_transfer(ep, buffer, count, address, rkey, param, UCP_STYLE_SEND, UCP_RMA_PUT);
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
        return is_put && style == UCP_STYLE_SEND
                   ? ucp_rma_put(ep, buffer, count, address, rkey, param)
                   : ucp_rma_transfer(ep, buffer, count, address, rkey, param, style, kind);
    }
    char *local = ucp_rma_local(rkey, address);
    ucp_access_copy(is_put ? local : buffer, is_put ? buffer : local, length);
    if (!is_put) {
        ucs_load_fence(); /* what the caller reads next may be what this flag announced */
    }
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

    param.request = NULL;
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
