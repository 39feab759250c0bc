/* Active messages: a header and data, given to the handler that the peer set for their id. */

#ifndef UCP_AM_H
#define UCP_AM_H

#include <ucp/api/ucp_request.h>

UCS_API_BEGIN

enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG       = UCS_BIT(0), /* one call per message, never fragments */
    UCP_AM_FLAG_PERSISTENT_DATA = UCS_BIT(1)  /* the handler may always keep eager data */
};

enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY       = UCS_BIT(0), /* give the handler an endpoint to answer on */
    UCP_AM_SEND_FLAG_EAGER       = UCS_BIT(1), /* never by rendezvous */
    UCP_AM_SEND_FLAG_RNDV        = UCS_BIT(2), /* always by rendezvous */
    UCP_AM_SEND_FLAG_COPY_HEADER = UCS_BIT(3), /* the header may be reused once the call returns */
    UCP_AM_SEND_REPLY            = UCP_AM_SEND_FLAG_REPLY /* older name */
};

/* The `flags` of a ucp_am_callback_t. */
enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = UCS_BIT(0) /* as UCP_AM_RECV_ATTR_FLAG_DATA */
};

typedef enum {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = UCS_BIT(0),
    /* The handler may keep the data by returning UCS_INPROGRESS. */
    UCP_AM_RECV_ATTR_FLAG_DATA = UCS_BIT(16),
    /* `data` is only a descriptor, for ucp_am_recv_data_nbx. */
    UCP_AM_RECV_ATTR_FLAG_RNDV = UCS_BIT(17)
} ucp_am_recv_attr_t;

struct ucp_am_recv_param {
    uint64_t recv_attr; /* ucp_am_recv_attr_t */
    ucp_ep_h reply_ep;
};

enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID    = UCS_BIT(0),
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = UCS_BIT(1),
    UCP_AM_HANDLER_PARAM_FIELD_CB    = UCS_BIT(2),
    UCP_AM_HANDLER_PARAM_FIELD_ARG   = UCS_BIT(3)
};

typedef struct ucp_am_handler_param {
    uint64_t field_mask;
    unsigned id;               /* 0 to 65535 */
    uint32_t flags;            /* enum ucp_am_cb_flags */
    ucp_am_recv_callback_t cb; /* NULL removes the handler */
    void *arg;
} ucp_am_handler_param_t;

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);

/* The header holds at most ucp_worker_attr_t.max_am_header bytes. `param->flags` takes
 * enum ucp_send_am_flags. */
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count,
                                 const ucp_request_param_t *param);

/* Moves the data of a rendezvous descriptor, or kept eager data, into `buffer`, and consumes
 * `data_desc`. It may be called inside the handler or later. */
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param);

/* Hands back kept data, or declines a kept rendezvous descriptor. */
void ucp_am_data_release(ucp_worker_h worker, void *data);

UCS_API_END

#endif
