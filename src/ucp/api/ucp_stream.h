/* Streams: ordered bytes between a pair of endpoints, with no message boundaries. */

#ifndef UCP_STREAM_H
#define UCP_STREAM_H

#include <ucp/api/ucp_request.h>

#include <sys/types.h>

UCS_API_BEGIN

typedef enum {
    UCP_STREAM_RECV_FLAG_WAITALL = UCS_BIT(0) /* complete only when the buffer is full */
} ucp_stream_recv_flags_t;

typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data; /* the endpoint's */
    unsigned flags;  /* reserved */
    uint8_t reserved[16];
} ucp_stream_poll_ep_t;

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param);

/* `*length` is set only if the result is NULL. `param->flags` takes ucp_stream_recv_flags_t. */
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param);

/* ucp_request_check_status that also gives the length once the receive is complete. */
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

/* Lends the next piece of the stream without a copy. The result is the data, not a request, or
 * NULL if there is none. Hand it back with ucp_stream_data_release. */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);
void ucp_stream_data_release(ucp_ep_h ep, void *data);

/* Lists endpoints with data to read. Returns how many, or a negative ucs_status_t. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags);

UCS_API_END

#endif
