/* Tagged messages. A receive matches a message if their tags agree on every bit of the mask.
 * Messages from one endpoint match in the order sent, and receives in the order posted. */

#ifndef UCP_TAG_H
#define UCP_TAG_H

#include <ucp/api/ucp_request.h>

UCS_API_BEGIN

struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length;
};

/* Completes when the buffer may be reused, which says nothing about the receiver. */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param);

/* Completes only after a receive has matched the message. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param);

/* A message that is too long for the buffer ends in UCS_ERR_MESSAGE_TRUNCATED. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param);

/* The oldest matching message that has arrived, or NULL; makes no progress. With `remove`, no
 * other receive can match it, and it must go to ucp_tag_msg_recv_nbx. Without, the result is only
 * a yes or a no. */
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info);

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param);

/* ucp_request_check_status that also fills in `info` once the receive is complete. */
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

UCS_API_END

#endif
