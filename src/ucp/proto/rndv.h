/* The rendezvous protocol. After the sender's RTS, one of:
 *
 *   the receiver gets the data, and sends DONE
 *   the receiver sends an RTR with keys; the sender puts the data, and sends DONE
 *   the receiver sends an RTR; the sender sends DATA, which a DONE answers if it was striped
 *
 * A peer can read device memory even after a teardown has given the buffer back. So a receiver that
 * has got it sends an RTR that says so, and completes on the DONE, which only a live send answers.
 *
 * DATA and DONE also answer one-sided operations that went as messages. */
#ifndef UCP_PROTO_RNDV_H_
#define UCP_PROTO_RNDV_H_

#include <ucp/conn/flush.h>

extern const ucp_feature_t ucp_rndv_feature;

/* The sender's part of an RTS. */
ucs_status_t ucp_rndv_offer(ucp_request_t *request, ucp_wire_offer_t *offer);

/* The RTS has left: from here on, teardown parks the request. */
void ucp_rndv_offered(ucp_request_t *request);

/* Starts a receive whose data has been cut to length. `conn` is NULL if it is gone. */
void ucp_rndv_receive(ucp_request_t *request, ucp_conn_t *conn, const ucp_wire_offer_t *offer);

/* Sends the request's data to the peer's request, and ends it. A ucp_advance_func_t. */
ucs_status_t ucp_rndv_advance_data(ucp_request_t *request);

#endif
