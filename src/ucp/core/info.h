/* What the library tells of itself: the paths that it chose, and what a worker is waiting for. */
#ifndef UCP_CORE_INFO_H_
#define UCP_CORE_INFO_H_

#include "worker.h"

void ucp_info_connected(const ucp_conn_t *conn);
void ucp_info_worker_created(ucp_worker_t *worker);
void ucp_info_worker_ending(ucp_worker_t *worker);

#endif
