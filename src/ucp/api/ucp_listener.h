/* The server's side of connecting by IP address and port. */

#ifndef UCP_LISTENER_H
#define UCP_LISTENER_H

#include <ucp/api/ucp_def.h>

UCS_API_BEGIN

enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR      = UCS_BIT(0),
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = UCS_BIT(1),
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER   = UCS_BIT(2)
};

/* Give the address and exactly one of the handlers. */
typedef struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr; /* port 0 picks a free one: see ucp_listener_query */
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = UCS_BIT(0)
};

typedef struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr;
} ucp_listener_attr_t;

enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = UCS_BIT(0),
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID   = UCS_BIT(1)
};

typedef struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address;
    uint64_t client_id;
} ucp_conn_request_attr_t;

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);

/* Endpoints that were accepted live on. */
void ucp_listener_destroy(ucp_listener_h listener);

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

/* Frees `conn_request`. The client's endpoint fails with UCS_ERR_REJECTED. */
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);

ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

UCS_API_END

#endif
