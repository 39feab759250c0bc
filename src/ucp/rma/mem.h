/* A context's mapped regions. */
#ifndef UCP_RMA_MEM_H_
#define UCP_RMA_MEM_H_

#include <ucp/base/worker.h>

/* The domain through which peers on this host share memory, or NULL. */
uct_domain_t *ucp_context_sharing_domain(const ucp_context_t *context);

/* Whether a peer may reach these bytes in this way; logs a refusal. With UCS_OK, the region stays
 * mapped until ucp_region_leave, and no callback may run before that. */
ucs_status_t ucp_region_enter(ucp_worker_t *worker, uint64_t token, uint64_t address,
                              uint64_t length, unsigned prot);

UCS_INLINE void ucp_region_leave(ucp_worker_t *worker)
{
    __atomic_store_n(&worker->touched_token, 0, __ATOMIC_RELEASE);
}

/* For the end of a context. */
void ucp_mem_release_all(ucp_context_t *context);

#endif
