/* Memory that the caller has opened to its peers. */
#ifndef UCP_RMA_MEM_H_
#define UCP_RMA_MEM_H_

#include <ucp/core/worker.h>

typedef struct ucp_mem {
    ucs_hash_node_t node;
    ucp_region_t region;
    ucp_context_t *context;
    size_t allocated;        /* 0 for the caller's own memory */
    uct_domain_t *allocator; /* NULL unless peers on this host can map it */
    uct_shared_key_t shared_key;
    uct_mem_t *registrations[]; /* by domain; NULL where there is none */
} ucp_mem_t;

/* The domain through which peers on this host share memory, or NULL. */
uct_domain_t *ucp_context_sharing_domain(const ucp_context_t *context);

/* Whether a peer may reach these bytes in this way. Logs a refusal. */
ucs_status_t ucp_region_check(ucp_worker_t *worker, uint64_t token, uint64_t address,
                              uint64_t length, unsigned prot);

/* For the end of a context. */
void ucp_mem_release_all(ucp_context_t *context);

#endif
