/* The line at exit that says which library and transports served the process. */
#ifndef UCP_BASE_REPORT_H_
#define UCP_BASE_REPORT_H_

#include "worker.h"

void ucp_report_context(bool is_wanted);
void ucp_report_resource(const uct_resource_t *resource);

/* Reports the ifaces that peers have come to: one that only read from us left no other trace. */
void ucp_report_visits(ucp_worker_t *worker, void *unused);

#endif
