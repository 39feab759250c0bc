/* Receiving tagged messages. */
#include "tag.h"

#include <ucp/gpu/gpu.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/rndv.h>

/* For a request in UCP_STATE_POSTED. Returns the caller's handle. */
UCS_INLINE void *ucp_tag_post(ucp_tag_match_t *tags, ucp_request_t *request, ucp_tag_t tag,
                              ucp_tag_t mask)
{
    request->tag_mask        = mask;
    request->info.sender_tag = tag; /* what a cancel reports, too */
    ucs_list_add_tail(&tags->recent, &request->link);
    return request + 1;
}

UCS_INLINE void ucp_tag_accept(ucp_request_t *request, ucp_tag_t tag, size_t length)
{
    request->info.sender_tag = tag;
    ucp_request_expect(request, length);
}

static UCS_NOINLINE void ucp_tag_deliver(ucp_request_t *request, ucp_tag_t tag, const void *data,
                                         size_t length)
{
    ucp_tag_accept(request, tag, length);
    ucp_data_unpack(&request->data, data, request->data.length);
    ucp_request_complete(request, request->result);
}

/* NULL, and the connection ends, without memory. */
static ucp_desc_t *ucp_tag_store(ucp_conn_t *conn, ucp_tag_t tag, size_t size, size_t length,
                                 uint8_t flags)
{
    ucp_desc_t *desc = ucp_conn_get_desc(conn, size, 1);

    if (desc != NULL) {
        desc->tag    = tag;
        desc->length = length;
        desc->flags  = flags;
        ucp_tag_add_unexpected(conn, desc);
    }
    return desc;
}

static UCS_NOINLINE void ucp_tag_store_any(ucp_conn_t *conn, ucp_tag_t tag, const void *data,
                                           size_t length)
{
    ucp_desc_t *desc = ucp_tag_store(conn, tag, length, length, 0);

    if (desc != NULL) {
        ucs_copy(desc->data, data, length);
    }
}

/* A short message with nothing special about it needs no call. */
static UCS_NOINLINE void ucp_tag_store_whole(ucp_conn_t *conn, ucp_tag_t tag, const void *data,
                                             size_t length)
{
    ucp_tag_match_t *tags = ucp_worker_tags(conn->worker);
    ucs_mpool_t *pool     = &conn->worker->desc_pools[0];
    size_t bytes          = tags->unexpected_bytes + sizeof(ucp_desc_t) + length;

    if (length > UCP_DESC_SHORT || ucs_mpool_is_empty(pool) ||
        bytes > conn->worker->unexpected_limit || !ucp_tag_unexpected_are_plain(tags)) {
        ucp_tag_store_any(conn, tag, data, length);
        return;
    }

    ucp_desc_t *desc       = ucs_mpool_take(pool);
    *desc                  = (ucp_desc_t){.tag = tag, .length = length, .conn_id = conn->id};
    tags->unexpected_bytes = bytes;
    ucs_list_add_tail(&tags->unexpected, &desc->link);
    ucs_copy_short(desc->data, data, length);
}

static UCS_NOINLINE void ucp_tag_publish(ucp_request_t *request)
{
    ucp_request_publish(request, UCS_OK);
}

static UCS_NOINLINE void ucp_tag_deliver_long(ucp_request_t *request, const void *payload,
                                              size_t length)
{
    ucs_land(&request->worker->uct.landing, request->data.buffer, payload, length);
    ucp_request_publish(request, UCS_OK);
}

/* A short message needs no call but the last, so that no register is saved. */
UCS_INLINE void ucp_tag_deliver_whole(ucp_request_t *request, ucp_tag_t tag, const void *payload,
                                      size_t length)
{
    if (ucs_unlikely(request->data.kind != UCP_DATA_CONTIG || length > request->data.length)) {
        ucp_tag_deliver(request, tag, payload, length);
        return;
    }
    request->info  = (ucp_tag_recv_info_t){tag, length};
    request->state = UCP_STATE_NONE;
    if (ucs_unlikely(length > UCS_COPY_SHORT_MAX)) {
        ucp_tag_deliver_long(request, payload, length);
        return;
    }
    ucs_copy_short(request->data.buffer, payload, length);
    if (ucs_likely(request->callback.send == NULL && !(request->flags & UCP_REQUEST_RELEASED))) {
        __atomic_store_n(&request->status, UCS_OK, __ATOMIC_RELEASE);
    } else {
        ucp_tag_publish(request);
    }
}

static UCS_NOINLINE void ucp_tag_match_any(ucp_conn_t *conn, ucp_tag_t tag, const void *payload,
                                           size_t length)
{
    ucp_request_t *request = ucp_tag_take_posted(ucp_worker_tags(conn->worker), tag);

    if (request == NULL) {
        ucp_tag_store_whole(conn, tag, payload, length);
    } else {
        ucp_tag_deliver_whole(request, tag, payload, length);
    }
}

UCS_INLINE void ucp_tag_match_whole(ucp_conn_t *conn, ucp_tag_match_t *tags, ucp_tag_t tag,
                                    const void *payload, size_t length)
{
    ucp_request_t *oldest = ucs_list_first(&tags->recent, ucp_request_t, link);

    if (ucp_tag_none_posted(tags)) {
        ucp_tag_store_whole(conn, tag, payload, length);
    } else if (tags->busy_tables == 0 &&
               ((oldest->info.sender_tag ^ tag) & oldest->tag_mask) == 0) {
        ucs_list_del_first(&tags->recent);
        ucp_tag_deliver_whole(oldest, tag, payload, length);
    } else {
        ucp_tag_match_any(conn, tag, payload, length);
    }
}

static void ucp_tag_handle_whole(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_conn_t *conn = lane->owner;

    if (ucs_unlikely(length < sizeof(ucp_tag_t))) {
        ucp_conn_reject_message(conn, "tagged message");
        return;
    }
    ucp_tag_match_whole(conn, ucp_worker_tags(conn->worker), ucp_wire_word(data),
                        (const char *)data + sizeof(ucp_tag_t), length - sizeof(ucp_tag_t));
}

static void ucp_tag_receive_stored(ucp_request_t *request, ucp_desc_t *desc)
{
    ucp_tag_accept(request, desc->tag, desc->length);
    if (desc->status == UCS_OK) {
        ucp_data_unpack(&request->data, desc->data, request->data.length);
    } else {
        request->result = desc->status;
    }
    ucp_desc_put(request->worker, desc);
    ucp_request_complete(request, request->result);
}

/* Ends the receive that matched a descriptor while it was partial, if one did. */
static void ucp_tag_on_whole(ucp_conn_t *conn, ucp_desc_t *desc)
{
    if (desc->flags & UCP_DESC_CONSUMED) {
        ucp_tag_receive_stored(desc->request, desc);
    }
}

/* Points the connection's sink at a receive or a descriptor. `length` is the first fragment's. */
static void ucp_tag_open_sink(ucp_conn_t *conn, const void *header, size_t length)
{
    const ucp_wire_tag_first_t *first = header;
    ucp_request_t *request = ucp_tag_take_posted(ucp_worker_tags(conn->worker), first->tag);

    if (request == NULL) {
        ucp_desc_t *desc = ucp_tag_store(conn, first->tag, first->length, first->length, 0);
        ucp_sink_open_desc(conn, desc, first->length, ucp_tag_on_whole);
        if (desc != NULL) {
            desc->sync_id = first->sync_id;
        }
        return;
    }
    ucp_tag_accept(request, first->tag, first->length);
    if (!first->packed && length < request->data.length) {
        ucp_data_stage(&request->data);
    }
    ucp_sink_open_request(conn, request, first->length);
    if (first->sync_id != 0) {
        ucp_conn_send_done(conn, first->sync_id, UCS_OK);
    }
}

static void ucp_tag_handle_first(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_tag_first_t *first = data;
    ucp_conn_t *conn                  = lane->owner;

    /* A generic datatype's message is a fragment even if it turns out to be the only one. */
    if (length < sizeof(*first) || first->length != length - sizeof(*first) ||
        first->sync_id != 0 || conn->sink != NULL) {
        ucp_sink_handle_first(conn, data, length, sizeof(*first), ucp_tag_open_sink);
        return;
    }
    ucp_tag_match_whole(conn, ucp_worker_tags(conn->worker), first->tag, first + 1,
                        length - sizeof(*first));
}

static void ucp_tag_handle_rts(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_offer_t *offer = (const void *)((const char *)data + sizeof(ucp_tag_t));
    ucp_conn_t *conn              = lane->owner;

    if (length < sizeof(ucp_tag_t) || !ucp_wire_offer_is_valid(offer, length - sizeof(ucp_tag_t))) {
        ucp_conn_reject_message(conn, "RTS");
        return;
    }
    ucp_tag_t tag          = ucp_wire_word(data);
    ucp_request_t *request = ucp_tag_take_posted(ucp_worker_tags(conn->worker), tag);
    if (request != NULL) {
        ucp_tag_accept(request, tag, offer->length);
        ucp_rndv_receive(request, conn, offer);
        return;
    }
    size_t size      = length - sizeof(ucp_tag_t);
    ucp_desc_t *desc = ucp_tag_store(conn, tag, size, offer->length, UCP_DESC_RNDV);
    if (desc != NULL) {
        memcpy(desc->data, offer, size);
    }
}

static void *ucp_tag_place(uct_lane_t *lane, const void *header, size_t length)
{
    return ucp_sink_place(lane, header, length, ucp_tag_open_sink);
}

const ucp_feature_t ucp_tag_feature = {
    .messages =
        (const ucp_message_kind_t[]){
            {UCP_MSG_TAG, ucp_tag_handle_whole},
            {UCP_MSG_TAG_FIRST, ucp_tag_handle_first, .place = ucp_tag_place,
             sizeof(ucp_wire_tag_first_t)},
            {UCP_MSG_TAG_RTS, ucp_tag_handle_rts},
            {0},
        },
    .worker_init    = ucp_tag_match_init,
    .worker_trim    = ucp_tag_match_trim,
    .worker_cleanup = ucp_tag_match_cleanup,
};

/* Has the fragments that are still to come go straight to the receive, unless one is landing. */
static bool ucp_tag_take_over_sink(ucp_request_t *request, ucp_desc_t *desc)
{
    ucp_conn_t *conn = ucp_desc_conn(request->worker, desc);

    if (conn == NULL || conn->status != UCS_OK || conn->sink->placing.count > 0 ||
        conn->sink->has_seen_first || !ucp_data_is_flat(&request->data) ||
        desc->length > request->data.length) {
        return false;
    }
    ucp_tag_accept(request, desc->tag, desc->length);
    ucp_data_unpack(&request->data, desc->data, desc->length - conn->sink->left);
    ucp_sink_open_request(conn, request, conn->sink->left);
    ucp_desc_put(request->worker, desc);
    return true;
}

/* The descriptor has left the unexpected queue. */
static ucs_status_ptr_t ucp_tag_receive_desc(ucp_request_t *request, ucp_desc_t *desc,
                                             const ucp_request_param_t *param)
{
    ucp_worker_t *worker = request->worker;

    if (desc->sync_id != 0) {
        ucp_conn_send_done(ucp_desc_conn(worker, desc), desc->sync_id, UCS_OK);
    }
    if (desc->flags & UCP_DESC_RNDV) {
        ucp_tag_accept(request, desc->tag, desc->length);
        ucp_rndv_receive(request, ucp_desc_conn(worker, desc), (const void *)desc->data);
        ucp_desc_put(worker, desc);
        /* UCXX counts on a request for a rendezvous, even within one worker. */
        if ((request->flags & UCP_REQUEST_FINISHED) && request->result == UCS_OK) {
            return ucp_request_return_deferred(request);
        }
    } else if (desc->flags & UCP_DESC_PARTIAL) {
        if (!ucp_tag_take_over_sink(request, desc)) {
            desc->flags |= UCP_DESC_CONSUMED;
            desc->request  = request;
            request->state = UCP_STATE_FILLING;
        }
    } else {
        ucp_tag_receive_stored(request, desc);
    }
    if ((request->flags & UCP_REQUEST_FINISHED) &&
        (param->op_attr_mask & UCP_OP_ATTR_FIELD_RECV_INFO)) {
        *param->recv_info.tag_info = request->info;
    }
    return ucp_request_return(request, param->op_attr_mask);
}

/* A message that is here in full, and fits, needs no request. */
UCS_INLINE bool ucp_tag_try_copy(ucp_worker_t *worker, ucp_desc_t *desc, void *buffer, size_t count,
                                 const ucp_request_param_t *param)
{
    size_t room;

    if (desc->flags != 0 || desc->sync_id != 0 || desc->status != UCS_OK ||
        !ucp_param_allows_shortcut(param, count, &room) || desc->length > room) {
        return false;
    }
    ucp_tag_recv_info_t info = {desc->tag, desc->length};
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_RECV_INFO) {
        *param->recv_info.tag_info = info;
    }
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST) {
        ucp_request_of(param->request)->info   = info;
        ucp_request_of(param->request)->worker = worker;
    }
    ucs_copy(buffer, desc->data, desc->length);
    if (ucs_likely(ucp_tag_unexpected_are_plain(ucp_worker_tags(worker)))) {
        ucp_worker_tags(worker)->unexpected_bytes -= sizeof(*desc) + desc->length;
    } else {
        ucp_tag_take_unexpected(worker, desc);
    }
    ucp_desc_put(worker, desc);
    return true;
}

static UCS_NOINLINE ucs_status_ptr_t ucp_tag_receive(ucp_worker_t *worker, void *buffer,
                                                     size_t count, ucp_tag_t tag, ucp_tag_t mask,
                                                     const ucp_request_param_t *param,
                                                     ucp_request_style_t style)
{
    UCP_GPU_RESOLVE(worker, buffer, count, param);
    UCP_WORKER_GUARD(worker);
    ucp_desc_t *desc = ucp_tag_find_unexpected(ucp_worker_tags(worker), tag, mask);
    if (desc != NULL && ucp_tag_try_copy(worker, desc, buffer, count, param)) {
        return ucp_param_result(param, UCS_OK);
    }
    if (ucs_unlikely(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        (desc == NULL || (desc->flags & (UCP_DESC_RNDV | UCP_DESC_PARTIAL)))) {
        return ucp_param_result(param, UCS_ERR_NO_RESOURCE);
    }
    ucp_request_t *request = ucp_request_prepare(worker, buffer, count, param, style, false);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    if (desc == NULL) {
        request->state = UCP_STATE_POSTED;
        ucp_tag_post(ucp_worker_tags(worker), request, tag, mask);
        return ucp_request_return(request, 0);
    }
    ucp_tag_take_unexpected(worker, desc);
    return ucp_tag_receive_desc(request, desc, param);
}

/* Six arguments fit in registers, so the fast path can jump here. */
static UCS_NOINLINE ucs_status_ptr_t ucp_tag_receive_nbx(ucp_worker_t *worker, void *buffer,
                                                         size_t count, ucp_tag_t tag,
                                                         ucp_tag_t mask,
                                                         const ucp_request_param_t *param)
{
    ucp_desc_t *desc = ucp_worker_is_plain(worker)
                           ? ucp_tag_match_oldest(ucp_worker_tags(worker), tag, mask)
                           : NULL;

    if (desc != NULL && ucp_tag_try_copy(worker, desc, buffer, count, param)) {
        return ucp_param_result(param, UCS_OK);
    }
    return ucp_tag_receive(worker, buffer, count, tag, mask, param, UCP_STYLE_TAG_RECV);
}

UCS_INLINE ucs_status_ptr_t ucp_tag_receive_inline(ucp_worker_t *worker, void *buffer, size_t count,
                                                   ucp_tag_t tag, ucp_tag_t mask,
                                                   const ucp_request_param_t *param,
                                                   ucp_request_style_t style)
{
    size_t length;

    if (ucs_unlikely(!ucp_worker_is_plain(worker) ||
                     !ucs_list_is_empty(&ucp_worker_tags(worker)->unexpected) ||
                     (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) ||
                     ucs_mpool_is_empty(&worker->requests) ||
                     !ucp_param_is_bytes(param, count, &length))) {
        return style == UCP_STYLE_TAG_RECV
                   ? ucp_tag_receive_nbx(worker, buffer, count, tag, mask, param)
                   : ucp_tag_receive(worker, buffer, count, tag, mask, param, style);
    }
    ucp_request_t *request = ucp_request_get_as(worker, param, style, 0, UCP_STATE_POSTED);
    ucp_data_init_bytes(&request->data, buffer, length);
    return ucp_tag_post(ucp_worker_tags(worker), request, tag, mask);
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param)
{
    return ucp_tag_receive_inline(worker, buffer, count, tag, tag_mask, param, UCP_STYLE_TAG_RECV);
}

ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t tag_mask,
                                 ucp_tag_recv_callback_t cb)
{
    ucp_request_param_t param;

    ucp_param_init_old(&param, datatype, (ucp_callback_t){.tag_recv_nb = cb},
                       UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    return ucp_tag_receive_inline(worker, buffer, count, tag, tag_mask, &param,
                                  UCP_STYLE_TAG_RECV_NB);
}

static UCS_NOINLINE ucp_desc_t *ucp_tag_probe(ucp_worker_t *worker, ucp_tag_t tag,
                                              ucp_tag_t tag_mask, int remove,
                                              ucp_tag_recv_info_t *info)
{
    UCP_WORKER_GUARD(worker);
    ucp_desc_t *desc = ucp_tag_find_unexpected(ucp_worker_tags(worker), tag, tag_mask);
    if (desc != NULL) {
        *info = (ucp_tag_recv_info_t){desc->tag, desc->length};
        if (remove) {
            ucp_tag_take_unexpected(worker, desc);
            desc->flags |= UCP_DESC_PROBED;
        }
    }
    return desc;
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info)
{
    if (ucs_likely(!worker->is_locking)) {
        ucp_desc_t *desc = ucp_tag_match_oldest(ucp_worker_tags(worker), tag, tag_mask);
        if (desc != NULL && !remove) {
            *info = (ucp_tag_recv_info_t){desc->tag, desc->length};
            return desc;
        }
        if (ucs_list_is_empty(&ucp_worker_tags(worker)->unexpected)) {
            return NULL;
        }
    }
    return ucp_tag_probe(worker, tag, tag_mask, remove, info);
}

static ucs_status_ptr_t ucp_tag_receive_probed(ucp_worker_t *worker, void *buffer, size_t count,
                                               ucp_desc_t *desc, const ucp_request_param_t *param,
                                               ucp_request_style_t style)
{
    UCP_GPU_RESOLVE(worker, buffer, count, param);
    UCP_WORKER_GUARD(worker);
    if (desc == NULL || !(desc->flags & UCP_DESC_PROBED)) {
        ucs_error("this message was not removed by its probe: pass remove=1 to ucp_tag_probe_nb");
        return ucp_param_result(param, UCS_ERR_INVALID_PARAM);
    }
    ucp_request_t *request = ucp_request_prepare(worker, buffer, count, param, style, false);
    return UCS_PTR_IS_ERR(request) ? request : ucp_tag_receive_desc(request, desc, param);
}

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param)
{
    return ucp_tag_receive_probed(worker, buffer, count, message, param, UCP_STYLE_TAG_RECV);
}

ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t datatype, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb)
{
    ucp_request_param_t param;

    ucp_param_init_old(&param, datatype, (ucp_callback_t){.tag_recv_nb = cb},
                       UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    return ucp_tag_receive_probed(worker, buffer, count, message, &param, UCP_STYLE_TAG_RECV_NB);
}

ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info)
{
    ucs_status_t status = __atomic_load_n(&ucp_request_of(request)->status, __ATOMIC_ACQUIRE);

    if (status != UCS_INPROGRESS && info != NULL) {
        *info = ucp_request_of(request)->info;
    }
    return status;
}
