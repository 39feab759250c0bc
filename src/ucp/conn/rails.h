/* Rails: further lanes, which carry parts of large transfers and nothing that is ordered.
 *
 * Losing one costs only bandwidth. The end that notices starts a new era, and closes all its rails.
 * Its notices name that era once they are destroyed, and the peer does the same. When both name the
 * same era, no write of an old lane can land any more, and what was cut short goes again. A key is
 * good only in the era that it was lent in. */
#ifndef UCP_CONN_RAILS_H_
#define UCP_CONN_RAILS_H_

#include <ucp/base/request.h>

/* How long a link may be silent if there is another. */
#define UCP_LINK_PATIENCE UCS_SEC

typedef struct {
    uint32_t era;
    uint32_t told_era; /* what our notices say */
    uint32_t peer_era;
    uint32_t repeated_era; /* the last on which both agreed */
    bool are_open;
    bool keeps_old_lane; /* a main lane of an earlier era is still being read */
    bool awaits_answer;  /* the peer has not spoken on the main lane, so could not stop a late write
                          */
    uint8_t lost;        /* 1 + the index of the iface whose link was last lost, or 0 */
    uint32_t retry_at;   /* in milliseconds, unless 0: no more are opened before this */
} ucp_rails_t;

void ucp_rails_open(ucp_conn_t *conn);
void ucp_rails_accept(ucp_worker_t *worker, uct_lane_t *lane);
void ucp_rails_on_failed(ucp_conn_t *conn, uct_lane_t *lane, ucs_status_t status);

/* Enters an era. */
void ucp_rails_renew(ucp_conn_t *conn, uint32_t era);

/* After a lane has closed, or a notice has named an era. */
void ucp_rails_progress(ucp_conn_t *conn);

/* For a repeatable request that has drained with a lane's error. True if it may go on now; else it
 * is drained again once it may, or its connection fails. */
bool ucp_rails_may_repeat(ucp_request_t *request);

/* One line for the first connection that loses a link, and one when the last has it back. */
void ucp_link_report_lost(ucp_conn_t *conn, const uct_lane_t *lane, const uct_lane_t *successor);
void ucp_link_report_working(ucp_conn_t *conn, const uct_lane_t *lane);

#endif
