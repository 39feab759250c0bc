/* The UCP API: include this header, and link with -lucp.
 *
 * Conventions that hold throughout:
 *
 * - A struct that begins with `field_mask` need not be zeroed. The library reads, or fills in,
 *   only the members whose bits are set there. That is how old binaries keep working as the
 *   structs grow.
 * - A call that returns ucs_status_ptr_t does not block. It gives NULL if the operation is already
 *   complete (no callback runs), an error (test with UCS_PTR_IS_ERR), or a request. The buffers of
 *   an operation belong to the library until its request completes.
 * - Nothing advances unless ucp_worker_progress is called, and callbacks run inside it. */

#ifndef UCP_H
#define UCP_H

#include <ucp/api/ucp_am.h>
#include <ucp/api/ucp_compat.h>
#include <ucp/api/ucp_context.h>
#include <ucp/api/ucp_datatype.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_endpoint.h>
#include <ucp/api/ucp_listener.h>
#include <ucp/api/ucp_memory.h>
#include <ucp/api/ucp_request.h>
#include <ucp/api/ucp_rma.h>
#include <ucp/api/ucp_stream.h>
#include <ucp/api/ucp_tag.h>
#include <ucp/api/ucp_version.h>
#include <ucp/api/ucp_worker.h>

#endif
