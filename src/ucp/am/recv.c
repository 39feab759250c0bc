/* Handlers of active messages, and the data that they keep. */
#include "am.h"

#include <ucp/gpu/gpu.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/rndv.h>

#include <stdlib.h>

static ucs_status_t ucp_am_set_handler(ucp_worker_t *worker, unsigned id, ucp_am_handler_t handler)
{
    if (ucp_context_require(worker->context, UCP_FEATURE_AM, "an active message handler") !=
        UCS_OK) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (id > UCP_AM_MAX_ID) {
        ucs_error("%u is no active message id: the largest is %d", id, UCP_AM_MAX_ID);
        return UCS_ERR_INVALID_PARAM;
    }
    UCP_WORKER_GUARD(worker);
    if (id >= worker->num_am_handlers) {
        unsigned count             = (unsigned)ucs_align_up(id + 1, 16);
        ucp_am_handler_t *handlers = realloc(worker->am_handlers, count * sizeof(*handlers));
        if (handlers == NULL) {
            return UCS_ERR_NO_MEMORY;
        }
        memset(handlers + worker->num_am_handlers, 0,
               (count - worker->num_am_handlers) * sizeof(*handlers));
        worker->am_handlers     = handlers;
        worker->num_am_handlers = count;
    }
    worker->am_handlers[id] = handler;
    return UCS_OK;
}

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param)
{
    uint32_t flags = ucp_field(param, UCP_AM_HANDLER_PARAM_FIELD_FLAGS, flags, 0);

    if (~param->field_mask & (UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB)) {
        ucs_error("an active message handler needs both the ID and the CB field");
        return UCS_ERR_INVALID_PARAM;
    }
    return ucp_am_set_handler(
        worker, param->id,
        (ucp_am_handler_t){param->cb, NULL,
                           ucp_field(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg, NULL),
                           flags & UCP_AM_FLAG_PERSISTENT_DATA});
}

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb,
                                       void *arg, uint32_t flags)
{
    return ucp_am_set_handler(worker, id, (ucp_am_handler_t){NULL, cb, arg, true});
}

UCS_INLINE const ucp_am_handler_t *ucp_am_handler(const ucp_worker_t *worker, unsigned id)
{
    static const ucp_am_handler_t none;

    return id < worker->num_am_handlers ? &worker->am_handlers[id] : &none;
}

UCS_INLINE ucs_status_t ucp_am_call(ucp_conn_t *conn, ucp_wire_am_t wire, const void *header,
                                    void *data, size_t length, uint64_t attributes)
{
    const ucp_am_handler_t *handler = ucp_am_handler(conn->worker, wire.id);
    ucp_am_recv_param_t param       = {attributes, NULL};

    if ((wire.flags & UCP_WIRE_AM_REPLY) && !(conn->ep->flags & UCP_EP_CLOSED)) {
        param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
        param.reply_ep = conn->ep;
        conn->ep->flags |= UCP_EP_LENT;
    } else if (wire.flags & UCP_WIRE_AM_REPLY) {
        ucs_diag("dropped an active message that wants a reply: its endpoint has been closed");
        return UCS_ERR_CONNECTION_RESET;
    }
    if (ucs_likely(handler->callback != NULL)) {
        return handler->callback(handler->arg, header, wire.header_length, data, length, &param);
    }
    if (handler->old_callback != NULL) {
        return handler->old_callback(handler->arg, data, length, param.reply_ep,
                                     UCP_CB_PARAM_FLAG_DATA);
    }
    ucs_warn_distinct("dropped an active message with id %u: set its handler before the peer sends",
                      wire.id);
    return UCS_OK;
}

/* The sender of a rendezvous that nobody receives gets `status`. */
static void ucp_am_drop(ucp_worker_t *worker, ucp_desc_t *desc, ucs_status_t status)
{
    if (desc->flags & UCP_DESC_RNDV) {
        ucp_conn_send_done(ucp_desc_conn(worker, desc), ((const ucp_wire_offer_t *)desc->data)->id,
                           status);
        desc->flags &= ~UCP_DESC_RNDV;
    }
    if (desc->flags & UCP_DESC_IN_HANDLER) {
        desc->flags |= UCP_DESC_CONSUMED;
    } else {
        ucp_desc_put(worker, desc);
    }
}

static void ucp_am_call_with_desc(ucp_conn_t *conn, ucp_wire_am_t wire, const void *header,
                                  ucp_desc_t *desc)
{
    desc->flags |= UCP_DESC_IN_HANDLER;
    ucs_status_t status = ucp_am_call(conn, wire, header, desc->data, desc->length,
                                      desc->flags & UCP_DESC_RNDV ? UCP_AM_RECV_ATTR_FLAG_RNDV
                                                                  : UCP_AM_RECV_ATTR_FLAG_DATA);
    desc->flags &= ~UCP_DESC_IN_HANDLER;
    if (status != UCS_INPROGRESS || (desc->flags & UCP_DESC_CONSUMED)) {
        ucp_am_drop(conn->worker, desc, status < UCS_OK && status > UCS_ERR_LAST ? status : UCS_OK);
    }
}

/* Held, and marked with the message's header, which a descriptor has no other place for. */
static ucp_desc_t *ucp_am_get_desc(ucp_conn_t *conn, ucp_wire_am_t wire, size_t size)
{
    ucp_desc_t *desc = ucp_conn_get_desc(conn, size, conn->worker->am_alignment);

    if (desc != NULL) {
        desc->tag = ucp_wire_word(&wire);
        ucp_desc_hold(conn->worker, desc);
    }
    return desc;
}

static ucp_wire_am_t ucp_am_desc_wire(const ucp_desc_t *desc)
{
    return *(const ucp_wire_am_t *)&desc->tag;
}

static void ucp_am_on_fetched(void *handle, ucs_status_t status, void *user_data)
{
    ucp_worker_t *worker = ucp_request_of(handle)->worker;
    ucp_desc_t *desc     = user_data;
    ucp_conn_t *conn     = ucp_desc_conn(worker, desc);

    if (status == UCS_OK && conn != NULL) {
        ucp_am_call_with_desc(conn, ucp_am_desc_wire(desc), NULL, desc);
    } else {
        ucp_desc_put(worker, desc);
    }
}

/* For an old handler, which knows of no rendezvous, and for a long eager message. The first bytes
 * of the latter may come behind the offer, in the header's place. */
static void ucp_am_fetch(ucp_conn_t *conn, ucp_wire_am_t wire, const ucp_wire_offer_t *offer)
{
    size_t ahead = wire.flags & UCP_WIRE_AM_FETCH ? wire.header_length : 0;

    wire.header_length = 0;
    ucp_desc_t *desc   = ucp_am_get_desc(conn, wire, ahead + ucs_min(offer->length, PTRDIFF_MAX));
    ucp_request_t *request = desc == NULL ? NULL : ucp_request_get_internal(conn->worker);

    if (request == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        return;
    }
    request->callback.send = ucp_am_on_fetched;
    request->user_data     = desc;
    memcpy(desc->data, (const char *)offer + ucp_wire_offer_size(offer), ahead);
    ucp_data_init_bytes(&request->data, desc->data + ahead, offer->length);
    ucp_rndv_receive(request, conn, offer);
}

/* The descriptor holds all that followed the wire header. */
static void ucp_am_on_whole(ucp_conn_t *conn, ucp_desc_t *desc)
{
    const ucp_wire_offer_t *offer = (const void *)desc->data;
    ucp_wire_am_t wire            = ucp_am_desc_wire(desc);
    bool is_rndv                  = wire.flags & UCP_WIRE_AM_RNDV;
    size_t length                 = desc->length - wire.header_length;

    if (desc->status != UCS_OK || conn->worker->is_ending) {
        ucs_diag("dropped an active message that its connection or worker did not outlast");
    } else if (wire.header_length > desc->length ||
               (is_rndv && !ucp_wire_offer_is_valid(offer, length))) {
        ucp_conn_reject_message(conn, "active message");
    } else if (is_rndv && ((wire.flags & UCP_WIRE_AM_FETCH) ||
                           ucp_am_handler(conn->worker, wire.id)->old_callback != NULL)) {
        ucp_am_fetch(conn, wire, offer);
    } else {
        desc->length = is_rndv ? offer->length : length;
        desc->flags |= is_rndv ? UCP_DESC_RNDV : 0;
        ucp_am_call_with_desc(conn, wire, desc->data + length, desc);
        return;
    }
    ucp_desc_put(conn->worker, desc);
}

static UCS_NOINLINE void ucp_am_copy_whole(ucp_conn_t *conn, ucp_wire_am_t wire, const void *body,
                                           size_t length)
{
    ucp_desc_t *desc = ucp_am_get_desc(conn, wire, length);

    if (desc != NULL) {
        ucs_copy(desc->data, body, length);
        ucp_am_on_whole(conn, desc);
    }
}

static void ucp_am_handle_whole(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_am_t *wire = data;
    ucp_conn_t *conn          = lane->owner;
    ucp_worker_t *worker      = conn->worker;
    char *body                = (char *)(wire + 1);

    if (ucs_unlikely(length < sizeof(*wire))) {
        ucp_conn_reject_message(conn, "active message");
        return;
    }
    ucp_wire_am_t am = *wire;
    length -= sizeof(am);
    if (ucs_unlikely((am.flags & UCP_WIRE_AM_RNDV) || am.header_length > length ||
                     ucp_am_handler(worker, am.id)->keeps_data ||
                     ((uintptr_t)body & (worker->am_alignment - 1)) != 0)) {
        ucp_am_copy_whole(conn, am, body, length);
        return;
    }
    length -= am.header_length;
    worker->am_lent_data   = body;
    worker->am_lent_length = length;
    if (ucs_unlikely(ucp_am_call(conn, am, body + length, body, length, 0) == UCS_INPROGRESS) &&
        worker->am_lent_data != NULL) {
        ucs_log_once(UCS_LOG_LEVEL_ERROR,
                     "the handler of active message %u kept data that had no "
                     "UCP_AM_RECV_ATTR_FLAG_DATA: set it with UCP_AM_FLAG_PERSISTENT_DATA",
                     am.id);
    }
    worker->am_lent_data = NULL;
}

static void ucp_am_open_sink(ucp_conn_t *conn, const void *header, size_t length)
{
    const ucp_wire_am_first_t *first = header;

    ucp_sink_open_desc(conn, ucp_am_get_desc(conn, first->am, first->length), first->length,
                       ucp_am_on_whole);
}

static void ucp_am_handle_first(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_sink_handle_first(lane->owner, data, length, sizeof(ucp_wire_am_first_t), ucp_am_open_sink);
}

static void *ucp_am_place(uct_lane_t *lane, const void *header, size_t length)
{
    return ucp_sink_place(lane, header, length, ucp_am_open_sink);
}

static void ucp_am_cleanup(ucp_worker_t *worker)
{
    free(worker->am_handlers);
}

const ucp_feature_t ucp_am_feature = {
    .messages =
        (const ucp_message_kind_t[]){
            {UCP_MSG_AM, ucp_am_handle_whole},
            {UCP_MSG_AM_FIRST, ucp_am_handle_first, .place = ucp_am_place,
             sizeof(ucp_wire_am_first_t)},
            {0},
        },
    .worker_cleanup = ucp_am_cleanup,
};

void ucp_am_data_release(ucp_worker_h worker, void *data)
{
    UCP_WORKER_GUARD(worker);
    if (data != worker->am_lent_data) {
        ucp_am_drop(worker, ucp_desc_of(data), UCS_OK);
    }
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param)
{
    UCP_GPU_RESOLVE(worker, buffer, count, param);
    UCP_WORKER_GUARD(worker);
    ucp_desc_t *desc = data_desc == worker->am_lent_data ? NULL : ucp_desc_of(data_desc);
    if (desc != NULL && (desc->flags & UCP_DESC_CONSUMED)) {
        ucs_error("this active message's data has already been received or released");
        return ucp_param_result(param, UCS_ERR_INVALID_PARAM);
    }
    ucp_request_t *request =
        ucp_request_prepare(worker, buffer, count, param, UCP_STYLE_AM_RECV, false);
    if (UCS_PTR_IS_ERR(request)) {
        return request;
    }
    uint32_t mask = param->op_attr_mask;
    ucp_request_expect(request, desc == NULL ? worker->am_lent_length : desc->length);
    if (mask & UCP_OP_ATTR_FIELD_RECV_INFO) {
        *param->recv_info.length = request->info.length;
    }
    if (desc != NULL && (desc->flags & UCP_DESC_RNDV)) {
        desc->flags &= ~UCP_DESC_RNDV;
        ucp_rndv_receive(request, ucp_desc_conn(worker, desc), data_desc);
        /* Clients count on a callback for a rendezvous, however quick it was. */
        mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    } else {
        ucp_data_unpack(&request->data, data_desc, request->data.length);
        ucp_request_complete(request, request->result);
    }
    if (desc != NULL) {
        ucp_am_drop(worker, desc, UCS_OK);
    } else {
        worker->am_lent_data = NULL;
    }
    return ucp_request_return(request, mask);
}
