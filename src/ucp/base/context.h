#ifndef UCP_BASE_CONTEXT_H_
#define UCP_BASE_CONTEXT_H_

#include "options.h"

#include <ucp/api/ucp.h>
#include <ucs/datastruct/hash.h>
#include <ucs/gpu/select.h>
#include <uct/api/uct.h>

#include <pthread.h>

typedef struct ucp_context {
    uint64_t id;
    uint64_t features;
    size_t request_size;
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    unsigned local_processes; /* 0 if the caller did not say */
    size_t estimated_peers;   /* 0 if the caller did not say */
    bool is_shared;
    bool has_device_atomics;
    char name[UCP_ENTITY_NAME_MAX];
    ucs_config_t *settings;
    ucp_core_config_t config;
    uct_domain_list_t domains;
    ucs_gpu_selection_t gpu;

    /* Workers cache what they look up, for as long as `unmaps` stays the same. */
    pthread_mutex_t regions_lock;
    ucs_hash_t regions; /* of ucp_mem_t, by token */
    uint64_t unmaps;
} ucp_context_t;

UCS_INLINE bool ucp_context_serves(const ucp_context_t *context, ucs_memory_type_t device_type)
{
    return device_type < UCS_MEMORY_TYPE_LAST && (context->gpu.types & UCS_BIT(device_type));
}

/* Logs an error that names `call`, unless the context has one of `features`. */
ucs_status_t ucp_context_require(const ucp_context_t *context, uint64_t features, const char *call);

/* Fills in a name of UCP_ENTITY_NAME_MAX bytes: the given one, or else the address. */
void ucp_entity_name(char *name, const char *given, const void *entity);

/* The value of an optional member of a parameter block. */
#define ucp_field(params, bit, member, preset) \
    ((params)->field_mask & (bit) ? (params)->member : (preset))

#endif
