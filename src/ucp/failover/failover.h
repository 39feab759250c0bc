/* Failover: a connection whose main lane is lost goes on over another.
 *
 * Each end counts its messages and keeps them until the peer has acknowledged them (outbox.c). On a
 * new lane it sends them again, and the peer drops those that it has had (inbox.c). So a switch
 * needs no answer. Either end may start one, in an epoch above any that it knows; if both do, the
 * higher epoch wins (switch.c). Transfers by RDMA are repeated as after the loss of a rail. */
#ifndef UCP_FAILOVER_FAILOVER_H_
#define UCP_FAILOVER_FAILOVER_H_

#include "wire.h"

#include <ucp/conn/flush.h>

/* The longest message, with its header. */
#define UCP_FAILOVER_MAX_MESSAGE (16 * UCS_MIB)

/* An acknowledgement is due after so many bytes. */
#define UCP_FAILOVER_ACK_COST (256 * UCS_KIB)

/* From this length on a message is acknowledged at once, so its sender need not copy it. */
#define UCP_FAILOVER_LONG_MESSAGE (32 * UCS_KIB)

typedef struct {
    ucs_list_t kept;     /* oldest first */
    ucs_list_t released; /* acknowledged, while a lane still reads them */
    ucs_list_t *next;    /* the first that this lane has not taken whole */
    size_t next_offset;
    uint64_t first; /* the number of the oldest that is kept */
    uint64_t acked;
    size_t bytes;
    bool is_resumed; /* this lane has taken our RESUME */
    bool has_gap;    /* messages went before the counting began, and may not have arrived */
    const uct_lane_t *gap_lane; /* on which, while it is the main one */
} ucp_outbox_t;

typedef struct {
    uct_lane_t *lane; /* that the peer's latest RESUME came on, while it works */
    uint64_t received;
    uint64_t duplicates; /* yet to come on this lane */
    size_t unacked_cost;
    uint64_t peer_token; /* 0 until the first RESUME */
    uint16_t epoch;
    /* Where the next message's payload was being placed when its lane was lost. */
    uct_completion_t placing;
    uct_completion_t *landing;
    void *place;
    size_t place_length;
    char *parts;
    size_t parts_length;
    size_t parts_room;
} ucp_inbox_t;

typedef struct ucp_failover {
    ucp_conn_t *conn;
    ucp_outbox_t out;
    ucp_inbox_t in;
    uint64_t token;
    uint16_t epoch;         /* of the main lane */
    uct_lane_t *candidate;  /* a lane that is connecting, to become the main one */
    uct_lane_t stand_in;    /* the connection's lane while it has none: a copy of the lost one */
    uint64_t rank;          /* of the last route that was tried */
    ucs_time_t lost_at;     /* 0 while the main lane works */
    ucs_time_t round_began; /* over the routes */
    ucs_status_t cause;
    uint8_t unanswered; /* lanes in a row that the peer has closed with no RESUME */
    uint8_t looks;      /* for a better route than the first lane's */
    bool was_refused;
} ucp_failover_t;

extern const ucp_feature_t ucp_failover_feature;

/* These stand in front of the connection's own upcalls. */
void ucp_failover_on_accepted(uct_lane_t *lane);
void *ucp_failover_on_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                            size_t length);
void ucp_failover_on_writable(uct_lane_t *lane);
void ucp_failover_on_failed(uct_lane_t *lane, ucs_status_t status);

/* switch.c */
void ucp_failover_handle_resume(uct_lane_t *lane, const ucp_wire_resume_t *resume);
void ucp_failover_progress(ucp_conn_t *conn);
/* Drops a main lane that is not the current one. */
void ucp_failover_retire(ucp_failover_t *failover, uct_lane_t *lane);
void ucp_failover_on_alarm(ucp_conn_t *conn);

/* failover.c. `was_held`: the caller has had the endpoint. False if it fails, and the connection
 * with it. */
bool ucp_failover_start(ucp_conn_t *conn, bool was_held);
/* Whether the end with this token has had a connection here other than `conn`. */
bool ucp_failover_has_met(const ucp_conn_t *conn, uint64_t token);

/* outbox.c */
extern const uct_transport_t ucp_outbox_carrier;
ucs_status_t ucp_outbox_add_address(ucp_failover_t *failover);
/* Sends a message that is not counted on any lane. */
ucs_status_t ucp_outbox_send_plain(uct_lane_t *lane, const void *message, size_t length);
ucs_status_t ucp_outbox_send_resume(const ucp_failover_t *failover, uct_lane_t *lane,
                                    uint16_t epoch);
/* Sends what the main lane has yet to take. Returns whether that was all. */
bool ucp_outbox_push(ucp_failover_t *failover);
void ucp_outbox_rewind(ucp_outbox_t *out);
void ucp_outbox_handle_ack(ucp_failover_t *failover, uint64_t received);
void ucp_outbox_cleanup(ucp_outbox_t *out);

/* inbox.c */
void ucp_inbox_add_handlers(ucp_worker_t *worker);
void ucp_inbox_handle_part(ucp_failover_t *failover, const ucp_wire_part_t *part, size_t length);
/* The lane is of no more use. */
void ucp_inbox_leave_lane(ucp_inbox_t *in);
void ucp_inbox_acknowledge(ucp_failover_t *failover);

/* A forwarded port is the only way to its server. */
UCS_INLINE void ucp_lane_limit_patience(uct_lane_t *lane)
{
    lane->patience = lane->key.path == UCP_PATH_FORWARDED ? 0 : UCP_LINK_PATIENCE;
}

UCS_INLINE bool ucp_failover_is_up(const ucp_failover_t *failover)
{
    return failover->lost_at == 0;
}

#endif
