/* How a feature, such as tags or streams, joins a worker. The connection layer knows features only
 * through this table, and core/worker.c lists them. */
#ifndef UCP_CONN_FEATURE_H_
#define UCP_CONN_FEATURE_H_

#include <ucp/base/worker.h>

typedef struct ucp_message_kind {
    uint8_t id;
    uct_handler_t handle;
    /* Optional: where the payload behind a header of this length may land, or NULL. It sets
     * lane->landing to the completion that its arrival is. */
    void *(*place)(uct_lane_t *lane, const void *header, size_t length);
    size_t header_length;
} ucp_message_kind_t;

typedef enum {
    UCP_EVENT_OWNED,     /* the caller has taken its endpoint */
    UCP_EVENT_JOINED,    /* its main lane is one that the peer opened */
    UCP_EVENT_ROUTED,    /* it has a main lane, on which nothing has left yet */
    UCP_EVENT_ALARM,     /* the time given to ucp_conn_set_alarm has come */
    UCP_EVENT_NO_ROUTE,  /* it fails, unless a feature gives it a lane */
    UCP_EVENT_OPENED,    /* the main lane has taken a message */
    UCP_EVENT_ATTENDED,  /* only if conn->failover: before it sends what is queued */
    UCP_EVENT_RENEWED,   /* both ends have let go of lanes: see rails.h */
    UCP_EVENT_CLOSED,    /* by the caller */
    UCP_EVENT_TORN_DOWN, /* requests that are not parked have ended */
    UCP_EVENT_DEAD,      /* the parked ones, too */
    UCP_EVENT_FREED,     /* perhaps with its worker, at any stage; no callback may run */
    UCP_EVENT_COUNT
} ucp_conn_event_t;

/* Every member is optional. */
typedef struct ucp_feature_ops {
    const ucp_message_kind_t *messages; /* then one with no handler */
    void (*worker_init)(ucp_worker_t *worker);
    void (*worker_trim)(ucp_worker_t *worker); /* gives back what a burst has left behind */
    void (*worker_cleanup)(ucp_worker_t *worker);
    void (*on[UCP_EVENT_COUNT])(ucp_conn_t *conn);
} ucp_feature_t;

#define ucp_features_call(worker, hook, argument) \
    for (const ucp_feature_t *const *feature = (worker)->features; *feature != NULL; feature++) \
        if ((*feature)->hook != NULL) \
    (*feature)->hook(argument)

#endif
