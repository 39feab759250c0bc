/* Finding a connection its main lane, and what the transports tell of its lanes. */
#ifndef UCP_CONN_CONNECT_H_
#define UCP_CONN_CONNECT_H_

#include <ucp/base/route.h>

typedef struct {
    uint64_t rank;    /* of the route being tried */
    char *tried;      /* what went wrong with each */
    ucs_time_t since; /* the first try */
    ucs_time_t round_began;
    uint8_t rounds;  /* that have ended */
    bool is_patient; /* the lane being tried gets its full time */
    bool was_refused;
    bool has_left_rdma;
} ucp_dialing_t;

/* Tries the next route, or fails the connection. */
void ucp_conn_connect(ucp_conn_t *conn);

void ucp_conn_end_dialing(ucp_conn_t *conn);

/* Everything ordered goes on this lane from now on. */
void ucp_conn_use_lane(ucp_conn_t *conn, uct_lane_t *lane);

/* How long this worker's links are waited for, without peer error handling. */
ucs_time_t ucp_worker_outage(const ucp_worker_t *worker);

/* NULL on failure. Otherwise the lane is the connection's. */
uct_lane_t *ucp_conn_open_lane(ucp_conn_t *conn, const ucp_route_t *route, uint64_t channel);

/* Gives the connection a lane that the peer has opened. Without room, it closes it. */
void ucp_conn_accept_lane(ucp_conn_t *conn, uct_lane_t *lane);

/* For a connection that has just opened. */
void ucp_conn_warn_of_fallback(const ucp_conn_t *conn);

/* Whether it has failed, or has heard from its peer already, which needs no first lane then. */
bool ucp_conn_has_other_peer(const ucp_conn_t *conn, const uct_lane_t *lane);

/* Gives the lane to the endpoint of its channel, or to a new one if that `is_superseded`. */
void ucp_lane_accept_main(uct_lane_t *lane,
                          bool (*is_superseded)(const ucp_conn_t *, const uct_lane_t *));

void ucp_lane_on_accepted(uct_lane_t *lane);
void *ucp_lane_on_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                        size_t length);
void ucp_lane_on_placed(uct_lane_t *lane);
void ucp_lane_on_writable(uct_lane_t *lane);
void ucp_lane_on_failed(uct_lane_t *lane, ucs_status_t status);

#endif
