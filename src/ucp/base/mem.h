/* Memory that the caller has opened to its peers. */
#ifndef UCP_BASE_MEM_H_
#define UCP_BASE_MEM_H_

#include "context.h"

#include <ucs/datastruct/list.h>
#include <ucs/gpu/gpu.h>

/* Pieces of a long region start this far apart. They overlap, so that one holds a whole transfer.
 */
#define UCP_MEM_PIECE_STEP (UCT_MAX_LIMITED_REGION - 127 * UCS_MIB)
#define UCP_MEM_MAX_PIECES 256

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
    bool *has_ended;     /* with an allocator: peers see it behind the last page */
    pid_t pid;           /* a forked child's unmap ends nothing */
    unsigned num_pieces; /* for domains that limit regions; 0 if it is short enough */
    uct_mem_t
        *registrations[]; /* by domain, whole and then for each piece; NULL where there is none */
} ucp_mem_t;

UCS_INLINE unsigned ucp_mem_num_registrations(const ucp_mem_t *mem)
{
    return mem->context->domains.count * (1 + mem->num_pieces);
}

#endif
