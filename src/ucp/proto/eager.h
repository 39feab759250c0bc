/* Eager messages: a FIRST and any number of MORE fragments, sent back to back, and the sink that
 * puts them together again. */
#ifndef UCP_PROTO_EAGER_H_
#define UCP_PROTO_EAGER_H_

#include <ucp/conn/flush.h>

extern const ucp_feature_t ucp_eager_feature;

/* A longer message goes as fragments, which the receiver can place with no copy. */
#define UCP_MAX_WHOLE (16 * UCS_KIB)

/* Whether `length` bytes can follow an 8-byte header in one message. A generic datatype or a device
 * may pack less than it is asked for, so it never can. */
UCS_INLINE bool ucp_eager_fits(const ucp_request_t *request, size_t length)
{
    return request->data.kind < UCP_DATA_GENERIC &&
           length <= ucs_min(request->conn->lane->max_message - sizeof(uint64_t), UCP_MAX_WHOLE);
}

/* Sends one message with up to `limit` of the request's next bytes. */
ucs_status_t ucp_request_send_piece(ucp_request_t *request, uct_lane_t *lane, uint8_t id,
                                    const void *header, size_t header_length, size_t limit);

/* Sends what is left of the data; the first piece goes as message `id`, with the header. */
ucs_status_t ucp_eager_send_fragments(ucp_request_t *request, uint8_t id, const void *header,
                                      size_t header_length);

/* The last step of an eager send. Returns UCS_OK. */
ucs_status_t ucp_eager_sent(ucp_request_t *request);

/* What a call with UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL returns. */
ucs_status_ptr_t ucp_eager_send_now(ucp_ep_t *ep, uint8_t id, uint64_t header, const void *payload,
                                    size_t length, const ucp_request_param_t *param);

/* Where the fragments of the eager message under way go. */
typedef struct ucp_sink {
    ucp_conn_t *conn;
    size_t left;
    ucp_request_t *request;
    ucp_desc_t *desc;
    char *dest; /* in the descriptor */
    void (*on_whole)(ucp_conn_t *conn, ucp_desc_t *desc);
    uct_completion_t placing; /* counts a fragment that the lane is reading in place */
    bool has_seen_first;      /* its header was handled when the lane asked where to place it */
} ucp_sink_t;

/* Opens the sink for a FIRST message with this header and `length` bytes behind it. */
typedef void (*ucp_sink_opener_t)(ucp_conn_t *conn, const void *header, size_t length);

/* Bytes that the request has no room for are dropped. */
void ucp_sink_open_request(ucp_conn_t *conn, ucp_request_t *request, size_t length);

/* `on_whole` also runs if the message never ends, with desc->status set. A null `desc` drops it. */
void ucp_sink_open_desc(ucp_conn_t *conn, ucp_desc_t *desc, size_t length,
                        void (*on_whole)(ucp_conn_t *, ucp_desc_t *));

void ucp_sink_handle_first(ucp_conn_t *conn, const void *data, size_t length, size_t header_length,
                           ucp_sink_opener_t open);

/* Where a fragment's bytes may land, or NULL. `open` is NULL for a MORE. */
void *ucp_sink_place(uct_lane_t *lane, const void *header, size_t length, ucp_sink_opener_t open);

#endif
