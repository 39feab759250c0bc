/* A connection: the lanes, queues and protocol state of an endpoint that is in use. */
#ifndef UCP_CONN_CONN_H_
#define UCP_CONN_CONN_H_

#include "connect.h"
#include "ep.h"
#include "feature.h"
#include "order.h"
#include "rails.h"

#include <ucp/base/desc.h>
#include <ucp/base/protocol.h>
#include <ucs/debug/log.h>

BEGIN_C_DECLS

/* Each end may have opened a main lane and its own rails. */
#define UCP_MAX_LANES (2 * UCP_MAX_RAILS)

/* The most that is sent with no completion, which makes the transport copy it. */
#define UCP_MAX_COPIED (8 * UCS_KIB)

/* A stream's credit until the peer's first notice. */
#define UCP_FIRST_CREDIT (4 * UCS_MIB)

/* ucp_conn_step has the table of steps. From UCP_CONN_DRAINING on, `status` is an error. */
typedef enum {
    UCP_CONN_IDLE,       /* it has no main lane yet */
    UCP_CONN_CONNECTING, /* nothing has left on the main lane, so another may take its place */
    UCP_CONN_OPEN,
    UCP_CONN_DRAINING,  /* nothing is sent, but what the peer did send is still read */
    UCP_CONN_ABORTED,   /* the lanes are closing */
    UCP_CONN_TORN_DOWN, /* every request has ended, or is parked until the lanes are destroyed */
    UCP_CONN_DEAD       /* no lane and no request is left */
} ucp_conn_state_t;

/* A worker may have 100,000 of these, so what is rarely needed is allocated apart. */
struct ucp_conn {
    uct_lane_t *lane;               /* carries everything that is ordered */
    const uct_transport_t *carrier; /* has the send, inject and flush for that lane */
    uint64_t *counts;               /* the worker's, for this lane's iface */
    ucp_worker_t *worker;
    ucp_ep_t *ep;
    uint32_t inject_limit; /* a shorter payload may skip the queue; 0 if none may */
    uint8_t state;         /* ucp_conn_state_t */
    ucs_status_t status;   /* why it has left UCP_CONN_OPEN */
    uint8_t notice_flags;
    uint8_t peer_flags;
    bool notice_due;
    bool is_observed; /* somebody waits for its requests to end */
    uint8_t first_queue;
    uint8_t num_lanes;
    uint8_t num_places; /* for lanes: 1, or UCP_MAX_LANES from the second on */
    uint8_t accepted;   /* these three have a bit for each place */
    uint8_t failed;
    uint8_t retired; /* closing, though the connection goes on */
    uint16_t serial;
    uint16_t peer_serial; /* 0 until its first notice */
    unsigned num_copies;  /* on a device, which closing the lanes does not end */
    ucp_order_t order;
    ucp_path_t path;

    ucs_list_t pending; /* in order */
    ucs_list_t bulk;    /* in no order: rendezvous data and replies */
    ucs_list_t waiting; /* for the peer or the lanes */
    union {
        ucs_list_t held;     /* in order: stream sends that have run out of credit */
        ucs_list_t canceled; /* from the teardown on: until the last lane has closed */
    };
    ucs_list_t needy_link;
    uint64_t credit;  /* how far our stream may go, as the peer's notices say */
    uint64_t granted; /* and the peer's, as ours do */

    uint64_t id;
    union {
        uct_lane_t *only_place;
        uct_lane_t **places;
    };
    ucp_rails_t rails;
    ucs_time_t alarm_at; /* also when a draining one is torn down */
    ucs_list_t alarm_link;
    ucp_request_t *close_request;

    /* Each is NULL while it is not needed. */
    ucp_dialing_t *dialing;
    struct ucp_sink *sink;
    struct ucp_stream *stream;
    struct ucp_failover *failover;
    struct ucp_conn_request *handshake;
};

/* Stands in for the connection of an unused endpoint, so that fast paths need no test for one. */
extern const ucp_conn_t ucp_conn_unused;

extern const ucp_feature_t ucp_conn_feature;

/* The only function that changes the state. */
void ucp_conn_step(ucp_conn_t *conn, ucp_conn_state_t next);
const char *ucp_conn_state_name(const ucp_conn_t *conn);

/* Tells every feature. */
void ucp_conn_raise(ucp_conn_t *conn, ucp_conn_event_t event);

void ucp_worker_visit_conns(ucp_worker_t *worker, void (*visit)(ucp_conn_t *));

/* The lane in a place below conn->num_places, or NULL. */
UCS_INLINE uct_lane_t *ucp_conn_lane_at(const ucp_conn_t *conn, unsigned index)
{
    return conn->num_places == 1 ? conn->only_place : conn->places[index];
}

/* The same, if it works. */
UCS_INLINE uct_lane_t *ucp_conn_live_lane(const ucp_conn_t *conn, unsigned index)
{
    return conn->failed & UCS_BIT(index) ? NULL : ucp_conn_lane_at(conn, index);
}

/* Whether either end handles peer failure. */
UCS_INLINE bool ucp_conn_is_watched(const ucp_conn_t *conn)
{
    return (conn->notice_flags | conn->peer_flags) & UCP_NOTICE_WATCHED;
}

UCS_INLINE bool ucp_ep_wants_failover(const ucp_ep_t *ep)
{
    return ((ep->flags & UCP_EP_FAILOVER) || ep->worker->context->config.failover) &&
           !(ep->flags & UCP_EP_PROBE);
}

UCS_INLINE bool ucp_lane_is_rail(const uct_lane_t *lane)
{
    uint64_t rail = lane->key.channel & UCP_CHANNEL_RAIL_MASK;

    return rail != 0 && rail != UCP_CHANNEL_SUCCESSOR;
}

/* NULL without memory. This opens no lane. */
ucp_conn_t *ucp_conn_create(ucp_ep_t *ep);
void ucp_conn_free(ucp_conn_t *conn);

UCS_INLINE bool ucp_ep_is_used(const ucp_ep_t *ep)
{
    return ep->conn != &ucp_conn_unused;
}

ucs_status_t ucp_ep_open_slow(ucp_ep_t *ep);

/* Gets ep->conn ready to take requests, or returns why it has failed. */
UCS_INLINE ucs_status_t ucp_ep_open(ucp_ep_t *ep)
{
    return ucs_likely(ep->conn->lane != NULL && ep->conn->status == UCS_OK) ? UCS_OK
                                                                            : ucp_ep_open_slow(ep);
}

/* Stops sending. Teardown follows from progress, once what the peer did send has been read. */
void ucp_conn_fail(ucp_conn_t *conn, ucs_status_t status);
/* The same, but nothing more is read. */
void ucp_conn_abort(ucp_conn_t *conn, ucs_status_t status);

/* Recomputes what may skip the queue. */
void ucp_conn_refresh(ucp_conn_t *conn);

/* Tells the lanes, and works out the path, after a change of a lane or of either end's mode. */
void ucp_conn_configure(ucp_conn_t *conn);

/* Sends the notice and whatever is queued, as far as the lanes allow. */
void ucp_conn_dispatch(ucp_conn_t *conn);

/* Has ucp_conn_attend run before the current, or else the next, progress call returns. */
void ucp_conn_need_attention(ucp_conn_t *conn);
void ucp_conn_set_alarm(ucp_conn_t *conn, ucs_time_t when);
void ucp_conn_notify(ucp_conn_t *conn, uint8_t set_flags, uint8_t clear_flags);
ucs_status_t ucp_conn_send_notice(ucp_conn_t *conn);
/* Waits until the peer's puts are on the device. */
void ucp_conn_land_puts(ucp_conn_t *conn);

UCS_INLINE bool ucp_conn_can_send(const ucp_conn_t *conn)
{
    return conn->state == UCP_CONN_OPEN;
}

/* Sends a short message on the main lane, which copies it. */
UCS_INLINE ucs_status_t ucp_conn_send(ucp_conn_t *conn, uint8_t id, const void *header,
                                      size_t header_length, const void *payload, size_t length)
{
    uct_message_t message = {id, 0, (uint8_t)header_length, header, payload, length, NULL};

    return conn->carrier->send(conn->lane, &message, NULL);
}

/* The same for a caller's message with no request: only if it overtakes nothing, and the peer
 * has not asked us to keep such messages. */
UCS_INLINE bool ucp_conn_try_send(ucp_conn_t *conn, uint8_t id, const void *header,
                                  size_t header_length, const void *payload, size_t length)
{
    return ucp_conn_can_send(conn) && ucs_list_is_empty(&conn->pending) &&
           !(id == UCP_MSG_TAG && (conn->peer_flags & UCP_NOTICE_THROTTLE)) &&
           length <= ucs_min(conn->lane->max_message, UCP_MAX_COPIED) - header_length &&
           ucp_conn_send(conn, id, header, header_length, payload, length) == UCS_OK;
}

UCS_INLINE bool ucp_conn_inject(ucp_conn_t *conn, uint8_t id, uint64_t header, const void *payload,
                                size_t length)
{
    if (ucs_likely(length < conn->inject_limit &&
                   conn->carrier->inject(conn->lane, id, header, payload, length))) {
        conn->counts[UCP_COUNT_EAGER]++;
        return true;
    }
    return false;
}

/* A descriptor for this connection's data. NULL without memory, and the connection ends. */
UCS_INLINE ucp_desc_t *ucp_conn_get_desc(ucp_conn_t *conn, size_t size, size_t alignment)
{
    ucp_desc_t *desc = ucp_desc_get(conn->worker, size, alignment);

    if (desc == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
    } else {
        desc->conn_id = conn->id;
    }
    return desc;
}

/* NULL if it is gone. */
UCS_INLINE ucp_conn_t *ucp_desc_conn(const ucp_worker_t *worker, const ucp_desc_t *desc)
{
    return (ucp_conn_t *)ucs_idtable_find(&worker->conn_ids, desc->conn_id);
}

/* lanes.c */

/* The lane's bit in `accepted`, `failed` and `retired`; with NULL a free one's, or 0. */
uint8_t ucp_conn_lane_bit(const ucp_conn_t *conn, const uct_lane_t *lane);
bool ucp_conn_add_lane(ucp_conn_t *conn, uct_lane_t *lane);
void ucp_conn_remove_lane(ucp_conn_t *conn, const uct_lane_t *lane);
/* Closes one lane, unless that has begun. */
void ucp_conn_retire_lane(ucp_conn_t *conn, uct_lane_t *lane);
void ucp_lane_discard(uct_lane_t *lane);
/* The channel of a further lane, and the working connection that such a lane is for, or NULL. */
uint64_t ucp_conn_channel(const ucp_conn_t *conn, uint64_t rail);
ucp_conn_t *ucp_conn_find(const ucp_worker_t *worker, const uct_lane_key_t *key);
/* That of the lane's endpoint; and whether a connection's opener knew our serial. */
uint64_t ucp_channel_base(uint64_t channel);
bool ucp_channel_names_us(const ucp_worker_t *worker, const uct_lane_key_t *key);

/* teardown.c */
void ucp_conn_reject_message(ucp_conn_t *conn, const char *what) UCS_COLD;
void ucp_conn_teardown(ucp_conn_t *conn, ucs_status_t status);
void ucp_lane_on_closed(uct_lane_t *lane);
bool ucp_lane_is_awaited(const uct_lane_t *lane);
/* `is_quiet`: this progress call found nothing else to do. Returns the events handled. */
unsigned ucp_conn_attend(ucp_conn_t *conn, bool is_quiet);
/* For the end of a worker: before its ifaces close, and after. No callback runs. */
void ucp_conn_part(ucp_conn_t *conn);
void ucp_conn_abandon(ucp_conn_t *conn);

/* close.c */
void ucp_conn_progress_close(ucp_conn_t *conn);
/* Tells the peer, if the lane has room, that the end of the lanes is no accident. */
void ucp_conn_take_leave(ucp_conn_t *conn);

/* queue.c */

/* Tells the peer that its request `id` has ended. */
void ucp_conn_send_done(ucp_conn_t *conn, uint64_t id, ucs_status_t status);

/* The last step of a request: sends a DONE for the peer's, and if that leaves, finishes. */
ucs_status_t ucp_request_send_done(ucp_request_t *request, ucs_status_t outcome);

/* Attaches a request to a connection, in no queue yet. */
void ucp_request_bind(ucp_request_t *request, ucp_conn_t *conn);

/* Starts an ordered operation, inside the call that made the request. */
void ucp_request_issue(ucp_request_t *request, ucp_ep_t *ep, ucp_advance_func_t advance);

/* Runs a step that is ordered against nothing, now or from the bulk queue. */
void ucp_request_continue(ucp_request_t *request, ucp_request_state_t state,
                          ucp_advance_func_t advance);

/* Moves a request to the waiting list. */
void ucp_request_wait(ucp_request_t *request, ucp_request_state_t state);

/* Calls `func` once the lanes have completed all that the request posted: perhaps at once. After
 * a lane's failure it is never called, and teardown ends the request. */
void ucp_request_drain(ucp_request_t *request, ucp_request_state_t state, ucp_request_func_t func);

/* Accounts for a post whose completion is the request's. UCS_OK if it was taken. */
UCS_INLINE ucs_status_t ucp_request_posted(ucp_request_t *request, ucs_status_t status)
{
    if (status == UCS_INPROGRESS) {
        return UCS_OK;
    }
    request->comp.count--;
    return status;
}

/* Counts a post before it is made, and returns its completion. */
UCS_INLINE uct_completion_t *ucp_request_post(ucp_request_t *request)
{
    request->comp.count++;
    return &request->comp;
}

/* Gives the request an id for the peer to name it by. */
ucs_status_t ucp_request_name(ucp_request_t *request);

/* NULL for an id that is stale, or belongs to another connection. */
UCS_INLINE ucp_request_t *ucp_conn_find_request(const ucp_conn_t *conn, uint64_t id)
{
    ucp_request_t *request = (ucp_request_t *)ucs_idtable_find(&conn->worker->request_ids, id);

    return request != NULL && request->conn == conn ? request : NULL;
}

void ucp_request_unissue(ucp_request_t *request);

/* Takes back what was lent on one lane, or with NULL on all. */
void ucp_request_take_back(ucp_request_t *request, const uct_lane_t *lane);

/* Takes a bound request out of everything, and completes it with request->result. */
void ucp_request_finish(ucp_request_t *request);

/* Calls `func` for each waiting request that `is_wanted`. It may do anything. */
void ucp_conn_revisit(ucp_conn_t *conn, bool (*is_wanted)(const ucp_request_t *),
                      ucp_request_func_t func);

/* The request has nothing posted any more. */
void ucp_request_on_drained(ucp_request_t *request);

END_C_DECLS

#endif
