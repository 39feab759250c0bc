/* Handles, callback types and the few structs that every part of the UCP API shares. */

#ifndef UCP_DEF_H
#define UCP_DEF_H

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#include <stddef.h>
#include <stdint.h>

/* Room for the name of a context, worker or endpoint, with its terminator. */
#define UCP_ENTITY_NAME_MAX 32

#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID        NULL

typedef struct ucp_config ucp_config_t;              /* settings, read from UCX_* variables */
typedef struct ucp_context *ucp_context_h;           /* features, devices and mapped memory */
typedef struct ucp_worker *ucp_worker_h;             /* one engine of progress and matching */
typedef struct ucp_address ucp_address_t;            /* bytes by which peers reach a worker */
typedef struct ucp_ep *ucp_ep_h;                     /* a worker's connection to one peer */
typedef struct ucp_listener *ucp_listener_h;         /* takes connections on an IP address */
typedef struct ucp_conn_request *ucp_conn_request_h; /* a client that awaits an answer */
typedef struct ucp_mem *ucp_mem_h;                   /* a mapped region of local memory */
typedef struct ucp_rkey *ucp_rkey_h;                 /* access to a peer's mapped region */
typedef struct ucp_recv_desc *ucp_tag_message_h;     /* a message found by a probe */

/* Handles of UCX's GPU-side API. No call here takes them. */
typedef struct ucp_device_local_mem_list *ucp_device_local_mem_list_h;
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;

typedef uint64_t ucp_tag_t;
typedef uint64_t ucp_datatype_t;

typedef struct ucp_tag_recv_info ucp_tag_recv_info_t;
typedef struct ucp_am_recv_param ucp_am_recv_param_t;

typedef enum {
    UCP_ERR_HANDLING_MODE_NONE,    /* no promise about requests if the peer fails */
    UCP_ERR_HANDLING_MODE_PEER,    /* every request ends, and the error handler is called */
    UCP_ERR_HANDLING_MODE_FAILOVER /* asks for traffic to move off a failed path as well */
} ucp_err_handling_mode_t;

/* Bits of ucp_worker_params_t.events. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA      = UCS_BIT(0),
    UCP_WAKEUP_AMO      = UCS_BIT(1),
    UCP_WAKEUP_TAG_SEND = UCS_BIT(2),
    UCP_WAKEUP_TAG_RECV = UCS_BIT(3),
    UCP_WAKEUP_TX       = UCS_BIT(10), /* any outgoing operation */
    UCP_WAKEUP_RX       = UCS_BIT(11), /* any arrival */
    UCP_WAKEUP_EDGE     = UCS_BIT(16)  /* edge-triggered: new events only */
} ucp_wakeup_event_t;

/* Run on the caller's part of a request when its memory is created and destroyed, not per use. */
typedef void (*ucp_request_init_callback_t)(void *request);
typedef void (*ucp_request_cleanup_callback_t)(void *request);

/* Completions of the _nbx calls. */
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status,
                                            const ucp_tag_recv_info_t *info, void *user_data);
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                               void *user_data);
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                                void *user_data);

/* Completions of the older _nb calls. */
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status,
                                        ucp_tag_recv_info_t *info);
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

/* Active message handlers, new and old. Returning UCS_INPROGRESS keeps `data`, where the flags
 * allow that; the header is valid only during the call. */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length,
                                               void *data, size_t length,
                                               const ucp_am_recv_param_t *param);
typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                                          unsigned flags);

/* Called at most once per endpoint. The endpoint must still be closed. */
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg;
} ucp_err_handler_t;

/* The handler answers, then or later, with ucp_ep_create or ucp_listener_reject. */
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
} ucp_listener_conn_handler_t;

/* The older way: every client is accepted, and the handler is given its endpoint. */
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

typedef struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
} ucp_listener_accept_handler_t;

/* Exactly one of address, sockaddr and conn_request names the peer. */
typedef struct ucp_ep_params {
    uint64_t field_mask; /* enum ucp_ep_params_field */
    const ucp_address_t *address;
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data;
    unsigned flags;           /* enum ucp_ep_params_flags_field */
    ucs_sock_addr_t sockaddr; /* a listener */
    ucp_conn_request_h conn_request;
    const char *name;
    ucs_sock_addr_t local_sockaddr; /* the client's source address */
} ucp_ep_params_t;

/* The strings belong to the library. */
typedef struct {
    const char *transport_name;
    const char *device_name;
} ucp_transport_entry_t;

typedef struct {
    ucp_transport_entry_t *entries; /* the caller's array */
    unsigned num_entries;           /* in: its capacity; out: how many were filled */
    size_t entry_size;              /* sizeof(ucp_transport_entry_t), as the caller knows it */
} ucp_transports_t;

enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS  = UCS_BIT(0),
    UCP_MEM_ATTR_FIELD_LENGTH   = UCS_BIT(1),
    UCP_MEM_ATTR_FIELD_MEM_TYPE = UCS_BIT(2)
};

typedef struct ucp_mem_attr {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

#endif
