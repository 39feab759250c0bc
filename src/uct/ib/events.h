/* Completion events, which end a worker's sleep, and a device's asynchronous events. */
#ifndef UCT_IB_EVENTS_H_
#define UCT_IB_EVENTS_H_

#include <uct/ib/domain.h>

BEGIN_C_DECLS

/* A non-blocking channel that the worker watches; NULL, and no error, unless worker->wakeup. */
ucs_status_t uct_ib_channel_open(uct_ib_domain_t *domain, uct_worker_t *worker,
                                 struct ibv_comp_channel **channel_p);

/* After its completion queues are destroyed. Takes NULL. */
void uct_ib_channel_close(uct_worker_t *worker, struct ibv_comp_channel *channel);

/* Reads and acknowledges the events so far. To arm: this, ibv_req_notify_cq, and one more poll. */
void uct_ib_channel_clear(struct ibv_comp_channel *channel);

/* Takes, logs and acknowledges one asynchronous event, without blocking; false if there is none.
 * `handle` may be NULL. It runs before the acknowledgement, while the event's object must exist. */
bool uct_ib_async_event_take(uct_ib_domain_t *domain,
                             void (*handle)(uct_ib_domain_t *, const struct ibv_async_event *));

END_C_DECLS

#endif
