/* Clients and servers. A short exchange on a socket gives the client the server's worker address;
 * the client then opens a lane as any endpoint would, and the socket is closed. */
#ifndef UCP_CM_CM_H_
#define UCP_CM_CM_H_

#include <ucp/conn/flush.h>
#include <ucs/net/socket.h>

BEGIN_C_DECLS

#define UCP_CM_OPTIONS(X) \
    X(flag, reuse_address, "TCP_CM_REUSEADDR CM_REUSEADDR", "y", \
      "Let a listener take a port that was in use a moment ago.") \
    X(uint, max_pending, "LANEWAY_MAX_PENDING_CLIENTS", "16384", \
      "Connection requests that a worker's listeners may have announced, with no accept or " \
      "reject yet. Further clients fail with UCS_ERR_EXCEEDS_LIMIT.")

UCS_OPTIONS_DECLARE(ucp_cm, UCP_CM_OPTIONS);

extern const ucp_feature_t ucp_cm_feature;

ucs_status_t ucp_cm_connect(ucp_worker_t *worker, const ucp_ep_params_t *params,
                            ucp_err_handling_mode_t mode, ucp_ep_t **ep_p);
ucs_status_t ucp_cm_accept(ucp_worker_t *worker, ucp_conn_request_h request, ucp_ep_t **ep_p);
ucp_err_handling_mode_t ucp_cm_client_mode(ucp_conn_request_h request);

/* An error for a connection that was made from a worker address. */
ucs_status_t ucp_cm_query(const ucp_conn_t *conn, bool is_local, struct sockaddr_storage *address);

END_C_DECLS

#endif
