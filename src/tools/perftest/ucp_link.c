/* The tests of the protocol layer, through the public API alone. */
#include "run.h"

#include <tools/common/tool.h>
#include <ucp/api/ucp.h>

#include <stdlib.h>
#include <string.h>

#define PERF_TAG_DATA 1
#define PERF_TAG_MEET 2
#define PERF_AM_ID    1

typedef struct {
    void *buffer;
    size_t count;
    ucp_mem_h memory;
    ucp_request_param_t param;
    int64_t pending; /* below 0 for active messages that came before they were expected */
    ucp_dt_iov_t iov[PERF_MAX_PIECES];
} perf_ucp_side_t;

typedef struct {
    perf_link_t super;
    ucp_context_h context; /* the first link's */
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucp_rkey_h rkey;
    uint64_t peer_address; /* of its source for a get, or else of its target */
    uint64_t operand;
    size_t stream_offset; /* into the message that is arriving */
    int event_fd;
    perf_ucp_side_t tx, rx;
    char header[PERF_MAX_HEADER];
} perf_ucp_t;

static unsigned perf_ucp_progress(perf_link_t *link)
{
    return ucp_worker_progress(((perf_ucp_t *)link)->worker);
}

UCS_INLINE void perf_ucp_step(perf_ucp_t *ucp)
{
    unsigned events = ucp_worker_progress(ucp->worker);

    if (!(ucp->super.flags & PERF_FLAG_SLEEP)) {
        perf_link_spin(&ucp->super, events);
    } else if (events == 0 && ucp_worker_arm(ucp->worker) == UCS_OK) {
        perf_control_watch(ucp->super.run->control, ucp->event_fd, -1);
    }
}

UCS_INLINE void perf_ucp_await(perf_ucp_t *ucp, const perf_ucp_side_t *side, int64_t below)
{
    while (side->pending >= below) {
        perf_ucp_step(ucp);
    }
}

static void perf_ucp_done(void *request, ucs_status_t status, void *side)
{
    if (status != UCS_OK) {
        tool_require(status, "a transfer");
    }
    ((perf_ucp_side_t *)side)->pending--;
    ucp_request_free(request);
}

static void perf_ucp_tag_done(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                              void *side)
{
    perf_ucp_done(request, status, side);
}

static void perf_ucp_data_done(void *request, ucs_status_t status, size_t length, void *side)
{
    perf_ucp_done(request, status, side);
}

UCS_INLINE void perf_ucp_track(perf_ucp_side_t *side, ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_ERR(request)) {
        tool_require(UCS_PTR_STATUS(request), "starting a transfer");
    }
    side->pending += request != NULL;
}

static void perf_ucp_finish(perf_ucp_t *ucp, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            perf_ucp_step(ucp);
        }
        ucp_request_free(request);
    }
    tool_require(status, "reaching the other side");
}

static ucs_status_ptr_t perf_ucp_atomic(perf_ucp_t *ucp, uint64_t address)
{
    perf_link_t *link  = &ucp->super;
    ucp_atomic_op_t op = UCP_ATOMIC_OP_ADD;

    if (link->test->op == PERF_OP_SWAP) {
        op = UCP_ATOMIC_OP_SWAP;
        perf_word_store(link, &ucp->operand, link->sent + 1);
    } else if (link->test->op == PERF_OP_CSWAP) {
        op = UCP_ATOMIC_OP_CSWAP;
        perf_word_store(link, &ucp->operand, link->sent);
        perf_word_store(link, link->source.view, link->sent + 1);
    }
    return ucp_atomic_op_nbx(ucp->ep, op, &ucp->operand, 1, address, ucp->rkey, &ucp->tx.param);
}

UCS_INLINE ucs_status_ptr_t perf_ucp_start(perf_ucp_t *ucp)
{
    const perf_link_t *link   = &ucp->super;
    const perf_ucp_side_t *tx = &ucp->tx;

    switch (link->test->op) {
    case PERF_OP_TAG:
        return ucp_tag_send_nbx(ucp->ep, tx->buffer, tx->count, PERF_TAG_DATA, &tx->param);
    case PERF_OP_TAG_SYNC:
        return ucp_tag_send_sync_nbx(ucp->ep, tx->buffer, tx->count, PERF_TAG_DATA, &tx->param);
    case PERF_OP_STREAM:
        return ucp_stream_send_nbx(ucp->ep, tx->buffer, tx->count, &tx->param);
    case PERF_OP_AM:
        return ucp_am_send_nbx(ucp->ep, PERF_AM_ID, ucp->header, link->run->params.header_size,
                               tx->buffer, tx->count, &tx->param);
    case PERF_OP_PUT:
        return ucp_put_nbx(ucp->ep, tx->buffer, tx->count, ucp->peer_address, ucp->rkey,
                           &tx->param);
    case PERF_OP_GET:
        return ucp_get_nbx(ucp->ep, tx->buffer, tx->count, ucp->peer_address, ucp->rkey,
                           &tx->param);
    default:
        return perf_ucp_atomic(ucp, ucp->peer_address);
    }
}

static void perf_ucp_send(perf_link_t *link)
{
    perf_ucp_t *ucp = (perf_ucp_t *)link;

    perf_ucp_await(ucp, &ucp->tx, link->window);
    perf_ucp_track(&ucp->tx, perf_ucp_start(ucp));
}

static ucs_status_t perf_ucp_on_am(void *arg, const void *header, size_t header_length, void *data,
                                   size_t length, const ucp_am_recv_param_t *param)
{
    perf_ucp_t *ucp     = arg;
    perf_ucp_side_t *rx = &ucp->rx;

    rx->pending--;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        perf_ucp_track(rx,
                       ucp_am_recv_data_nbx(ucp->worker, data, rx->buffer, rx->count, &rx->param));
        return UCS_INPROGRESS;
    }
    if ((ucp->super.flags & (PERF_FLAG_AM_COPY | PERF_FLAG_VERIFY)) && length > 0) {
        memcpy(ucp->super.target.view, data, ucs_min(length, ucp->super.size));
        perf_buffer_store(&ucp->super.target, 0, ucp->super.size);
    }
    return UCS_OK;
}

/* The pieces that the library lends need not end where a message does. */
static void perf_ucp_borrow_stream(perf_ucp_t *ucp)
{
    const perf_link_t *link = &ucp->super;
    size_t length;

    while (ucp->stream_offset < link->size) {
        uint8_t *data = ucp_stream_recv_data_nb(ucp->ep, &length);
        if (!UCS_PTR_IS_PTR(data)) {
            tool_require(UCS_PTR_STATUS(data), "reading the stream");
            perf_ucp_step(ucp);
            continue;
        }
        for (size_t i = 0; (link->flags & PERF_FLAG_VERIFY) && i < length; i++) {
            link->target.view[(ucp->stream_offset + i) % link->size] = data[i];
        }
        ucp->stream_offset += length;
        ucp_stream_data_release(ucp->ep, data);
    }
    ucp->stream_offset -= link->size;
    if (link->flags & PERF_FLAG_VERIFY) {
        perf_buffer_store(&link->target, 0, link->size);
    }
}

static void perf_ucp_receive(perf_link_t *link)
{
    perf_ucp_t *ucp     = (perf_ucp_t *)link;
    perf_ucp_side_t *rx = &ucp->rx;
    ucp_tag_t mask      = link->flags & PERF_FLAG_WILDCARD ? 0 : UINT64_MAX;
    ucp_tag_recv_info_t info;
    size_t length;

    if (link->test->op == PERF_OP_AM) {
        rx->pending++;
    } else if (link->test->op != PERF_OP_STREAM) {
        while ((link->flags & PERF_FLAG_PROBE) &&
               ucp_tag_probe_nb(ucp->worker, PERF_TAG_DATA, mask, 0, &info) == NULL) {
            perf_ucp_step(ucp);
        }
        perf_ucp_track(rx, ucp_tag_recv_nbx(ucp->worker, rx->buffer, rx->count, PERF_TAG_DATA, mask,
                                            &rx->param));
    } else if (link->flags & PERF_FLAG_RECV_DATA) {
        perf_ucp_borrow_stream(ucp);
    } else {
        perf_ucp_track(rx,
                       ucp_stream_recv_nbx(ucp->ep, rx->buffer, rx->count, &length, &rx->param));
    }
    perf_ucp_await(ucp, rx, link->window);
}

static void perf_ucp_meet(perf_link_t *link)
{
    static const ucp_request_param_t plain;
    perf_ucp_t *ucp = (perf_ucp_t *)link;

    perf_ucp_await(ucp, &ucp->tx, 1);
    perf_ucp_await(ucp, &ucp->rx, 1);
    if (link->test->op >= PERF_OP_PUT) {
        perf_ucp_finish(ucp, ucp_ep_flush_nbx(ucp->ep, &plain));
    }
    void *answer = ucp_tag_recv_nbx(ucp->worker, NULL, 0, PERF_TAG_MEET, UINT64_MAX, &plain);
    perf_ucp_finish(ucp, ucp_tag_send_nbx(ucp->ep, NULL, 0, PERF_TAG_MEET, &plain));
    perf_ucp_finish(ucp, answer);
}

static ucp_context_h perf_ucp_context(const perf_link_t *link)
{
    const perf_params_t *test = &link->run->params;
    perf_op_t op              = link->test->op;
    ucp_params_t params       = {.field_mask =
                                     UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                                 .features          = UCP_FEATURE_TAG,
                                 .mt_workers_shared = test->threads > 1};
    ucp_context_h context;
    ucp_config_t *config;

    params.features |= op == PERF_OP_STREAM ? UCP_FEATURE_STREAM
                       : op == PERF_OP_AM   ? UCP_FEATURE_AM
                       : op < PERF_OP_PUT   ? 0
                       : op < PERF_OP_ADD   ? UCP_FEATURE_RMA
                       : link->size == 4    ? UCP_FEATURE_AMO32
                                            : UCP_FEATURE_AMO64;
    params.features |= link->flags & (PERF_FLAG_WAKEUP | PERF_FLAG_SLEEP) ? UCP_FEATURE_WAKEUP : 0;
    tool_require(ucp_config_read(NULL, NULL, &config), "reading the UCX_* settings");
    if (*test->transport != '\0') {
        tool_require(ucp_config_modify(config, "TLS", test->transport), "-x");
    }
    if (*test->device != '\0' && strcmp(test->device, "memory") != 0) {
        tool_require(ucp_config_modify(config, "NET_DEVICES", test->device), "-d");
    }
    tool_require(ucp_init(&params, config, &context), "ucp_init");
    ucp_config_release(config);
    return context;
}

static ucp_mem_h perf_ucp_map(perf_ucp_t *ucp, perf_buffer_t *buffer, uint64_t type, bool is_iov)
{
    const perf_link_t *link     = &ucp->super;
    ucp_mem_attr_t attr         = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .length      = link->room,
        .memory_type = (ucs_memory_type_t)type,
        .flags =
            UCP_MEM_MAP_ALLOCATE | (link->flags & PERF_FLAG_LAZY_PAGES ? UCP_MEM_MAP_NONBLOCK : 0)};
    ucp_mem_h memory;

    buffer->is_device = type != UCS_MEMORY_TYPE_HOST;
    buffer->scattered = is_iov && link->run->params.stride != 0 ? &link->run->params : NULL;
    if (buffer->is_device) {
        perf_device_attach();
    }
    tool_require(ucp_mem_map(ucp->context, &params, &memory), "allocating the buffers");
    tool_require(ucp_mem_query(memory, &attr), "ucp_mem_query");
    buffer->real = attr.address;
    buffer->view = buffer->is_device || buffer->scattered != NULL
                       ? tool_allocated(malloc(link->room))
                       : buffer->real;
    return memory;
}

/* The failed operation, or the control socket, reports it. */
static void perf_ucp_on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
}

static void perf_ucp_connect(perf_ucp_t *ucp)
{
    int control            = ucp->super.run->control;
    uint64_t exposed       = (uintptr_t)ucp->rx.buffer;
    ucp_ep_params_t params = {.field_mask  = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .err_mode    = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {perf_ucp_on_error}};
    ucp_address_t *address;
    void *key;
    size_t size;

    if (ucp->super.flags & PERF_FLAG_ERRORS) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    }
    tool_require(ucp_worker_get_address(ucp->worker, &address, &size), "getting the address");
    params.address = perf_control_swap(control, address, size, false);
    tool_require(ucp_ep_create(ucp->worker, &params, &ucp->ep), "connecting");
    ucp_worker_release_address(ucp->worker, address);
    free((void *)params.address);
    if (ucp->super.test->op < PERF_OP_PUT) {
        return;
    }
    tool_require(ucp_rkey_pack(ucp->context, ucp->rx.memory, &key, &size), "packing the key");
    void *peer_key         = perf_control_swap(control, key, size, false);
    uint64_t *peer_address = perf_control_swap(control, &exposed, sizeof(exposed), true);
    tool_require(ucp_ep_rkey_unpack(ucp->ep, peer_key, &ucp->rkey), "unpacking the key");
    ucp->peer_address = *peer_address;
    ucp_rkey_buffer_release(key);
    free(peer_key);
    free(peer_address);
}

static void perf_ucp_side_init(perf_ucp_t *ucp, perf_ucp_side_t *side, perf_buffer_t *buffer,
                               uint64_t type, bool is_iov)
{
    const perf_link_t *link   = &ucp->super;
    const perf_params_t *test = &link->run->params;

    side->memory = perf_ucp_map(ucp, buffer, type, is_iov);
    side->buffer = is_iov ? (void *)side->iov : buffer->real;
    side->count  = is_iov ? test->num_pieces : link->size;
    side->param  = (ucp_request_param_t){
         .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                         (is_iov ? UCP_OP_ATTR_FIELD_DATATYPE : 0) |
                         (link->flags & PERF_FLAG_MEMH ? UCP_OP_ATTR_FIELD_MEMH : 0),
         .datatype  = ucp_dt_make_iov(),
         .user_data = side,
         .memh      = side->memory};
    for (size_t i = 0, offset = 0; i < test->num_pieces; i++) {
        side->iov[i] = (ucp_dt_iov_t){buffer->real + offset, test->pieces[i]};
        offset += ucs_max(test->pieces[i], test->stride);
    }
}

static void perf_ucp_prepare(perf_ucp_t *ucp)
{
    perf_link_t *link       = &ucp->super;
    const uint64_t *types   = link->run->params.memory_types;
    ucp_request_param_t *tx = &ucp->tx.param;
    ucp_request_param_t *rx = &ucp->rx.param;
    perf_op_t op            = link->test->op;

    /* `tx` is what an operation names locally, so a get's is the target. */
    perf_ucp_side_init(ucp, &ucp->tx, op == PERF_OP_GET ? &link->target : &link->source, types[0],
                       link->flags & PERF_FLAG_SEND_IOV);
    perf_ucp_side_init(ucp, &ucp->rx, op == PERF_OP_GET ? &link->source : &link->target, types[1],
                       (link->flags & PERF_FLAG_RECV_IOV) && op < PERF_OP_PUT);
    tx->cb.send = perf_ucp_done;
    tx->op_attr_mask |= link->window > 1 ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0;
    rx->cb.recv = perf_ucp_tag_done;
    if (op == PERF_OP_STREAM) {
        rx->cb.recv_stream = perf_ucp_data_done;
        rx->flags          = UCP_STREAM_RECV_FLAG_WAITALL;
        rx->op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    } else if (op == PERF_OP_AM) {
        ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                        UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                        UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                          .id  = PERF_AM_ID,
                                          .cb  = perf_ucp_on_am,
                                          .arg = ucp};
        rx->cb.recv_am                 = perf_ucp_data_done;
        tool_require(ucp_worker_set_am_recv_handler(ucp->worker, &handler), "setting the handler");
    } else if (op >= PERF_OP_ADD) {
        perf_word_store(link, &ucp->operand, 1);
        tx->datatype     = ucp_dt_make_contig(link->size);
        tx->reply_buffer = link->source.view;
        tx->op_attr_mask &= ~UCP_OP_ATTR_FIELD_MEMH; /* the operand is not in it */
        tx->op_attr_mask |=
            UCP_OP_ATTR_FIELD_DATATYPE | (op != PERF_OP_ADD ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
    }
}

static void perf_ucp_open(perf_link_t *link, const perf_link_t *first)
{
    perf_ucp_t *ucp            = (perf_ucp_t *)link;
    ucp_worker_params_t params = {.field_mask  = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = (ucs_thread_mode_t)link->run->params.thread_mode};

    ucp->context = link == first ? perf_ucp_context(link) : ((const perf_ucp_t *)first)->context;
    tool_require(ucp_worker_create(ucp->context, &params, &ucp->worker), "creating a worker");
    if (link->flags & PERF_FLAG_SLEEP) {
        tool_require(ucp_worker_get_efd(ucp->worker, &ucp->event_fd), "ucp_worker_get_efd");
    }
    perf_ucp_prepare(ucp);
    perf_ucp_connect(ucp);
}

static void perf_ucp_describe(perf_link_t *link, char *path)
{
    ucp_transport_entry_t lanes[4];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {lanes, ucs_array_size(lanes), sizeof(*lanes)}};

    *path = '\0';
    tool_require(ucp_ep_query(((perf_ucp_t *)link)->ep, &attr), "ucp_ep_query");
    for (unsigned i = 0; i < attr.transports.num_entries; i++) {
        size_t used = strlen(path);
        snprintf(path + used, PERF_MAX_PATH - used, "%s%s/%s", i > 0 ? " " : "",
                 lanes[i].transport_name, lanes[i].device_name);
    }
}

static void perf_ucp_close(perf_link_t *link)
{
    perf_ucp_t *ucp = (perf_ucp_t *)link;

    if (ucp->rkey != NULL) {
        ucp_rkey_destroy(ucp->rkey);
    }
    ucp_worker_destroy(ucp->worker);
    ucp_mem_unmap(ucp->context, ucp->tx.memory);
    ucp_mem_unmap(ucp->context, ucp->rx.memory);
    free(link->source.view != link->source.real ? link->source.view : NULL);
    free(link->target.view != link->target.real ? link->target.view : NULL);
    if (link->index == 0) {
        ucp_cleanup(ucp->context);
    }
}

const perf_layer_t perf_ucp_layer = {
    .link_size = sizeof(perf_ucp_t),
    .open      = perf_ucp_open,
    .close     = perf_ucp_close,
    .progress  = perf_ucp_progress,
    .send      = perf_ucp_send,
    .receive   = perf_ucp_receive,
    .meet      = perf_ucp_meet,
    .describe  = perf_ucp_describe,
};
