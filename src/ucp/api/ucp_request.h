/* Requests, and the parameter block of every _nbx call. */

#ifndef UCP_REQUEST_H
#define UCP_REQUEST_H

#include <ucp/api/ucp_def.h>

UCS_API_BEGIN

/* Bits of op_attr_mask: a FIELD marks a member as set, a FLAG stands alone. */
typedef enum {
    UCP_OP_ATTR_FIELD_REQUEST         = UCS_BIT(0),
    UCP_OP_ATTR_FIELD_CALLBACK        = UCS_BIT(1),
    UCP_OP_ATTR_FIELD_USER_DATA       = UCS_BIT(2),
    UCP_OP_ATTR_FIELD_DATATYPE        = UCS_BIT(3),
    UCP_OP_ATTR_FIELD_FLAGS           = UCS_BIT(4),
    UCP_OP_ATTR_FIELD_REPLY_BUFFER    = UCS_BIT(5),
    UCP_OP_ATTR_FIELD_MEMORY_TYPE     = UCS_BIT(6),
    UCP_OP_ATTR_FIELD_RECV_INFO       = UCS_BIT(7),
    UCP_OP_ATTR_FIELD_MEMH            = UCS_BIT(8),
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = UCS_BIT(9),
    UCP_OP_ATTR_FIELD_REMOTE          = UCS_BIT(10),
    UCP_OP_ATTR_FIELD_REMOTE_COUNT    = UCS_BIT(11),

    UCP_OP_ATTR_FLAG_NO_IMM_CMPL    = UCS_BIT(16), /* return a request even if already done */
    UCP_OP_ATTR_FLAG_FAST_CMPL      = UCS_BIT(17), /* hint: the caller waits for this buffer */
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = UCS_BIT(18), /* complete now, or UCS_ERR_NO_RESOURCE */
    UCP_OP_ATTR_FLAG_MULTI_SEND     = UCS_BIT(19)  /* hint: many sends are in flight together */
} ucp_op_attr_t;

typedef struct {
    uint32_t op_attr_mask;
    uint32_t flags; /* each call names its own */
    /* The caller's memory for the request, with ucp_context_attr_t.request_size bytes free in
     * front of it. Such a request is not passed to ucp_request_free. */
    void *request;
    union {
        ucp_send_nbx_callback_t send; /* also put, get, atomics, flush and close */
        ucp_tag_recv_nbx_callback_t recv;
        ucp_stream_recv_nbx_callback_t recv_stream;
        ucp_am_recv_data_nbx_callback_t recv_am;
    } cb;
    ucp_datatype_t datatype; /* bytes, unless set */
    void *user_data;         /* for the callback */
    void *reply_buffer;      /* makes an atomic fetch */
    ucs_memory_type_t memory_type;
    /* Filled in when a receive completes at once and so returns NULL. */
    union {
        size_t *length;
        ucp_tag_recv_info_t *tag_info;
    } recv_info;
    ucp_mem_h memh; /* a mapping that holds the whole buffer */
    /* The target of a scatter-gather put: see ucp_dt_remote_sgl_t. */
    ucp_datatype_t remote_datatype;
    const void *remote;
    size_t remote_count;
} ucp_request_param_t;

typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING      = UCS_BIT(0),
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = UCS_BIT(1),
    UCP_REQUEST_ATTR_FIELD_STATUS           = UCS_BIT(2),
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE         = UCS_BIT(3)
} ucp_req_attr_field;

typedef struct {
    uint64_t field_mask;
    char *debug_string; /* the caller's buffer, of debug_string_size bytes */
    size_t debug_string_size;
    ucs_status_t status;
    ucs_memory_type_t mem_type;
} ucp_request_attr_t;

/* UCS_INPROGRESS, or how the request ended. Makes no progress. */
ucs_status_t ucp_request_check_status(void *request);

ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

/* A receive that has not matched yet completes with UCS_ERR_CANCELED. Anything else runs to its
 * normal end. The request must still be freed. */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/* Gives the handle up. An unfinished operation goes on, but its callback will not run. */
void ucp_request_free(void *request);

UCS_API_END

#endif
