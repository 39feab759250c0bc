/* The line at exit that says which library and transports served the process. */
#ifndef UCP_CORE_REPORT_H_
#define UCP_CORE_REPORT_H_

#include <uct/api/uct.h>

void ucp_report_context(bool is_wanted);
void ucp_report_resource(const uct_resource_t *resource);

#endif
