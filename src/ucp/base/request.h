/* Requests. The caller's handle points just past one, at the caller's own part. */
#ifndef UCP_BASE_REQUEST_H_
#define UCP_BASE_REQUEST_H_

#include "wire.h"
#include "worker.h"

#include <ucp/dt/data.h>

#define UCP_RMA_RAILS 2

/* Among a message's flags: the send may last until the peer has it, if that saves a copy. */
#define UCP_SEND_MAY_WAIT UCS_BIT(7)

#define UCP_QUEUE_RECENT UINT8_MAX /* a posted receive that is in no table yet */

typedef struct ucp_request ucp_request_t;

/* Posts what it can. UCS_OK once the request has left its queue, by moving or completing;
 * UCS_ERR_NO_RESOURCE to be called again; any other error fails the connection. */
typedef ucs_status_t (*ucp_advance_func_t)(ucp_request_t *request);
typedef void (*ucp_request_func_t)(ucp_request_t *request);

/* Which callback a request has. Those of receives may run inside the call that made it. */
typedef enum {
    UCP_STYLE_SEND,
    UCP_STYLE_SEND_NB,
    UCP_STYLE_AM_RECV,
    UCP_STYLE_TAG_RECV,
    UCP_STYLE_TAG_RECV_NB,
    UCP_STYLE_STREAM_RECV,
    UCP_STYLE_STREAM_RECV_NB
} ucp_request_style_t;

enum {
    UCP_REQUEST_IN_CALL    = UCS_BIT(0), /* the caller has no handle yet */
    UCP_REQUEST_FINISHED   = UCS_BIT(1), /* in the call: `result` holds the status */
    UCP_REQUEST_RELEASED   = UCS_BIT(2), /* nobody holds the handle */
    UCP_REQUEST_EXTERNAL   = UCS_BIT(3), /* the caller's memory */
    UCP_REQUEST_EXPOSED    = UCS_BIT(4), /* the peer may touch the buffer: teardown must park it */
    UCP_REQUEST_STARTED    = UCS_BIT(5), /* its first message has left */
    UCP_REQUEST_UNACKED    = UCS_BIT(6), /* the peer may send a DONE for it */
    UCP_REQUEST_REPEATABLE = UCS_BIT(7)  /* what a lost lane cuts short can go again on another */
};

typedef enum {
    UCP_STATE_NONE,
    UCP_STATE_POSTED, /* a tagged receive that nothing has matched */
    UCP_STATE_STREAM_POSTED,
    UCP_STATE_QUEUED,     /* an eager send, an RTS or a one-sided operation, yet to leave */
    UCP_STATE_LEAVING,    /* the lanes have it */
    UCP_STATE_WAIT_MATCH, /* a synchronous eager send */
    UCP_STATE_FILLING,    /* a receive, amid the fragments of an eager message */
    UCP_STATE_RTS_SENT,
    UCP_STATE_SENDING_DATA,
    UCP_STATE_PUTTING,
    UCP_STATE_WAIT_ATS,
    UCP_STATE_GETTING,
    UCP_STATE_RTR_QUEUED,
    UCP_STATE_RTR_SENT,
    UCP_STATE_ACKING,     /* the data is in place, and the DONE has yet to leave */
    UCP_STATE_WAIT_REPLY, /* an emulated get or fetch */
    UCP_STATE_FLUSHING,
    UCP_STATE_CANCELED /* parked until every lane is destroyed */
} ucp_request_state_t;

typedef union {
    ucp_send_nbx_callback_t send;
    ucp_send_callback_t send_nb;
    ucp_tag_recv_nbx_callback_t tag_recv;
    ucp_tag_recv_callback_t tag_recv_nb;
    ucp_stream_recv_nbx_callback_t stream_recv; /* also an active message's data */
    ucp_stream_recv_callback_t stream_recv_nb;
} ucp_callback_t;

/* Aligned to 8 only, since Open MPI puts requests on its stack with no more. */
struct ucp_request {
    union {
        ucs_list_t link;      /* in one of a connection's queues */
        ucs_hash_node_t node; /* among the posted receives */
    };

    /* From ucp_request_bind on. */
    ucp_conn_t *conn;
    ucs_list_t order; /* among the connection's issued operations, or linked to itself */
    ucp_advance_func_t advance;
    ucp_request_func_t after_drain;
    uct_completion_t comp;
    uint64_t id;      /* 0 until the peer needs one */
    uint64_t peer_id; /* of the peer's request */
    void *scratch;    /* freed at the end */
    uint8_t num_lent;
    uint8_t next_lane;
    uint8_t offer_flags;
    uint8_t num_keys;
    uint8_t lent_lanes[UCP_MAX_RAILS];
    uct_mem_t *lent[UCP_MAX_RAILS];
    uint64_t epoch;      /* the worker's count of fences when it was issued */
    uint32_t era;        /* of the lanes, for a repeatable one */
    uint32_t padding[3]; /* to a multiple of 16 bytes */

    union {
        struct {
            ucp_tag_t tag;
            bool is_sync;
            bool is_blocking;
        } tag;
        struct {
            ucp_wire_am_t wire;
            const char *header; /* what is left of it */
            size_t header_left;
            uint32_t flags;
        } am;
        ucp_wire_key_t keys[UCP_MAX_RAILS]; /* a rendezvous, once it has the peer's offer */
        struct {
            ucp_wire_atomic_t wire;
            uint8_t kind;
            uint8_t num_keys;
            char *local;           /* where this process sees the target, or NULL */
            const ucp_mem_t *memh; /* the caller's, or NULL */
            ucp_wire_key_t keys[UCP_RMA_RAILS];
        } rma;
        struct {
            uint32_t writes; /* these three are what it waits for, once it has a target */
            uint32_t puts;
            uint32_t sends;
            bool has_target;
            bool is_for_worker;
        } flush;
        size_t children; /* of a request that stands for several */
        struct {
            size_t element;
            bool wait_all;
        } stream;
    };

    /* All that a posted receive touches, with `node`, is from here on. */
    ucp_data_t data;
    ucp_tag_recv_info_t info;
    uint64_t sequence;
    ucp_tag_t tag_mask;
    ucp_worker_t *worker;
    ucp_callback_t callback;
    void *user_data;
    union {
        struct {
            uint8_t flags;
            uint8_t style;
            uint8_t state;
            uint8_t queue;       /* which table of posted receives */
            uint8_t send_flags;  /* for the transport; set by ucp_request_prepare */
            uint8_t sightings;   /* by core/waits.c */
            ucs_status_t result; /* the outcome so far */
            ucs_status_t status; /* what the caller sees; stored last */
        };
        uint64_t small_fields; /* to set them with one store */
    };
};

#define UCP_SMALL_FIELD(name) \
    (offsetof(ucp_request_t, name) - offsetof(ucp_request_t, small_fields))

_Static_assert(sizeof(ucp_request_t) % 16 == 0, "the caller's part must be aligned");
_Static_assert(UCP_SMALL_FIELD(status) < sizeof(uint64_t), "one store must set them all");

UCS_INLINE ucp_request_t *ucp_request_of(void *handle)
{
    return (ucp_request_t *)handle - 1;
}

void ucp_request_pool_init(ucp_worker_t *worker);

UCS_INLINE void ucp_request_set_small_fields(ucp_request_t *request, ucp_request_style_t style,
                                             uint8_t flags, ucp_request_state_t state)
{
    /* Not a whole request, all of which gcc would clear. */
    const union {
        uint8_t bytes[sizeof(uint64_t)];
        uint64_t word;
    } fresh = {{[UCP_SMALL_FIELD(flags)]  = flags,
                [UCP_SMALL_FIELD(style)]  = style,
                [UCP_SMALL_FIELD(state)]  = state,
                [UCP_SMALL_FIELD(queue)]  = UCP_QUEUE_RECENT,
                [UCP_SMALL_FIELD(status)] = UCS_INPROGRESS}};

    request->small_fields = fresh.word;
}

/* NULL without memory. The data is yet to be set. */
UCS_INLINE ucp_request_t *ucp_request_get_as(ucp_worker_t *worker, const ucp_request_param_t *param,
                                             ucp_request_style_t style, uint8_t flags,
                                             ucp_request_state_t state)
{
    uint32_t mask = param->op_attr_mask;
    ucp_request_t *request;

    if (mask & UCP_OP_ATTR_FIELD_REQUEST) {
        request         = ucp_request_of(param->request);
        request->worker = worker;
        ucp_request_set_small_fields(request, style, flags | UCP_REQUEST_EXTERNAL, state);
    } else if (ucs_likely((request = ucs_mpool_get(&worker->requests)) != NULL)) {
        ucp_request_set_small_fields(request, style, flags, state);
    } else {
        return NULL;
    }
    request->callback.send = mask & UCP_OP_ATTR_FIELD_CALLBACK ? param->cb.send : NULL;
    request->user_data     = mask & UCP_OP_ATTR_FIELD_USER_DATA ? param->user_data : NULL;
    return request;
}

UCS_INLINE ucp_request_t *ucp_request_get(ucp_worker_t *worker, const ucp_request_param_t *param,
                                          ucp_request_style_t style)
{
    return ucp_request_get_as(worker, param, style, UCP_REQUEST_IN_CALL, UCP_STATE_NONE);
}

/* One that nobody waits for, with no data. */
ucp_request_t *ucp_request_get_internal(ucp_worker_t *worker);

UCS_INLINE void ucp_request_put(ucp_request_t *request)
{
    request->flags = UCP_REQUEST_RELEASED;
    ucs_mpool_put(&request->worker->requests, request);
}

/* Shows the result to the caller. The request may be gone or in new use afterwards. */
UCS_INLINE void ucp_request_publish(ucp_request_t *request, ucs_status_t status)
{
    ucp_callback_t callback  = request->callback;
    ucp_tag_recv_info_t info = request->info;
    void *user_data          = request->user_data;
    uint8_t style            = request->style;
    bool is_released         = request->flags & UCP_REQUEST_RELEASED;

    __atomic_store_n(&request->status, status, __ATOMIC_RELEASE);
    if (callback.send == NULL) {
    } else if (style == UCP_STYLE_TAG_RECV) {
        callback.tag_recv(request + 1, status, &info, user_data);
    } else if (style == UCP_STYLE_TAG_RECV_NB) {
        callback.tag_recv_nb(request + 1, status, &info);
    } else if (style == UCP_STYLE_SEND) {
        callback.send(request + 1, status, user_data);
    } else if (style == UCP_STYLE_SEND_NB) {
        callback.send_nb(request + 1, status);
    } else if (style == UCP_STYLE_STREAM_RECV_NB) {
        callback.stream_recv_nb(request + 1, status, info.length);
    } else {
        callback.stream_recv(request + 1, status, info.length, user_data);
    }
    if (is_released) {
        ucp_request_put(request);
    }
}

/* For a request that is in no queue. */
void ucp_request_complete(ucp_request_t *request, ucs_status_t status);

ucs_status_ptr_t ucp_request_return_finished(ucp_request_t *request, uint32_t op_attr_mask);

/* For one that has finished in its call: the next progress call shows the result. */
ucs_status_ptr_t ucp_request_return_deferred(ucp_request_t *request);

/* What the call that made the request returns. */
UCS_INLINE ucs_status_ptr_t ucp_request_return(ucp_request_t *request, uint32_t op_attr_mask)
{
    if (request->flags & UCP_REQUEST_FINISHED) {
        return ucp_request_return_finished(request, op_attr_mask);
    }
    request->flags &= ~UCP_REQUEST_IN_CALL;
    return request + 1;
}

/* Ends a request that could not start, and returns the error for the caller. */
ucs_status_ptr_t ucp_request_refuse(ucp_request_t *request, ucs_status_t status);

/* A request with its data, or else the pointer that the call returns. */
UCS_INLINE ucp_request_t *ucp_request_prepare(ucp_worker_t *worker, const void *buffer,
                                              size_t count, const ucp_request_param_t *param,
                                              ucp_request_style_t style, bool is_send)
{
    ucp_request_t *request = ucp_request_get(worker, param, style);
    uint32_t mask          = param->op_attr_mask;

    if (ucs_unlikely(request == NULL)) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucs_status_t status = ucp_data_init(&request->data, buffer, count, param, is_send);
    if (ucs_unlikely(status != UCS_OK)) {
        return ucp_request_refuse(request, status);
    }
    if (is_send) {
        request->send_flags = mask & UCP_OP_ATTR_FLAG_MULTI_SEND ? UCT_SEND_MORE : 0;
    }
    return request;
}

/* Cuts a receive's data to the length of its message. One that does not fit delivers nothing. */
UCS_INLINE void ucp_request_expect(ucp_request_t *request, size_t length)
{
    request->info.length = length;
    if (ucs_unlikely(length > request->data.length)) {
        request->result = UCS_ERR_MESSAGE_TRUNCATED;
        length          = 0;
    }
    request->data.length = length;
}

/* Gives a receive its next bytes. `length` is at most what is left. */
UCS_INLINE void ucp_request_unpack(ucp_request_t *request, const void *source, size_t length)
{
    ucp_data_t *data = &request->data;

    if (ucs_likely(ucp_data_is_flat(data))) {
        ucs_land(&request->worker->uct.landing, data->buffer + data->offset, source, length);
        data->offset += length;
    } else {
        ucp_data_unpack_other(data, source, length);
    }
}

/* Whether the operation may do without a request, and then its length. */
UCS_INLINE bool ucp_param_allows_shortcut(const ucp_request_param_t *param, size_t count,
                                          size_t *length)
{
    return !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) &&
           ucp_param_is_bytes(param, count, length);
}

/* For the calls that predate ucp_request_param_t. Clearing the rest would cost time. */
UCS_INLINE void ucp_param_init_old(ucp_request_param_t *param, ucp_datatype_t datatype,
                                   ucp_callback_t callback, uint32_t mask)
{
    param->op_attr_mask = mask | UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK;
    param->datatype     = datatype;
    param->cb.send      = callback.send;
}

UCS_INLINE uint32_t ucp_param_flags(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS ? param->flags : 0;
}

/* What a call returns when it needed no request. A caller's own must tell the same. */
UCS_INLINE ucs_status_ptr_t ucp_param_result(const ucp_request_param_t *param, ucs_status_t status)
{
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST) {
        ucp_request_of(param->request)->status = status;
        ucp_request_of(param->request)->flags  = UCP_REQUEST_EXTERNAL;
    }
    return UCS_STATUS_PTR(status);
}

/* For a request that ends with its last child, and with their first error. It starts with one
 * child, its maker, which ends like the others by ucp_request_on_child. */
void ucp_request_on_child(void *child, ucs_status_t status, void *parent);

/* Runs the callbacks that had to wait for a progress call. */
unsigned ucp_request_run_deferred(ucp_worker_t *worker);

const char *ucp_request_state_name(const ucp_request_t *request);

#endif
