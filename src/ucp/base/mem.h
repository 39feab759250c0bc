/* Memory that the caller has opened to its peers. */
#ifndef UCP_BASE_MEM_H_
#define UCP_BASE_MEM_H_

#include "context.h"

#include <ucs/datastruct/list.h>
#include <ucs/gpu/gpu.h>

/* A mapped region, as the target of messages. */
typedef struct {
    uint64_t token;
    uint64_t address;
    uint64_t length;
    unsigned prot;
    bool is_device;
} ucp_region_t;

typedef struct ucp_mem {
    ucs_hash_node_t node;
    ucp_region_t region;
    ucp_context_t *context;
    ucs_gpu_memory_t memory; /* all zero on the host */
    ucs_list_t own_keys;     /* that point straight at it; under the context's regions_lock */
    size_t allocated;        /* 0 for the caller's own memory */
    uct_domain_t *allocator; /* NULL unless peers on this host can map it */
    uct_shared_key_t shared_key;
    uct_mem_t *registrations[]; /* by domain; NULL where there is none */
} ucp_mem_t;

#endif
