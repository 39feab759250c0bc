/* The library as a whole, its settings, and contexts. */

#ifndef UCP_CONTEXT_H
#define UCP_CONTEXT_H

#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>
#include <ucs/type/thread_mode.h>

#include <stdio.h>

UCS_API_BEGIN

enum ucp_feature {
    UCP_FEATURE_TAG           = UCS_BIT(0),
    UCP_FEATURE_RMA           = UCS_BIT(1),
    UCP_FEATURE_AMO32         = UCS_BIT(2),
    UCP_FEATURE_AMO64         = UCS_BIT(3),
    UCP_FEATURE_WAKEUP        = UCS_BIT(4), /* workers may sleep */
    UCP_FEATURE_STREAM        = UCS_BIT(5),
    UCP_FEATURE_AM            = UCS_BIT(6),
    UCP_FEATURE_EXPORTED_MEMH = UCS_BIT(7),
    UCP_FEATURE_DEVICE        = UCS_BIT(8)
};

enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES          = UCS_BIT(0),
    UCP_PARAM_FIELD_REQUEST_SIZE      = UCS_BIT(1),
    UCP_PARAM_FIELD_REQUEST_INIT      = UCS_BIT(2),
    UCP_PARAM_FIELD_REQUEST_CLEANUP   = UCS_BIT(3),
    UCP_PARAM_FIELD_TAG_SENDER_MASK   = UCS_BIT(4),
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = UCS_BIT(5),
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = UCS_BIT(6),
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = UCS_BIT(7),
    UCP_PARAM_FIELD_NAME              = UCS_BIT(8),
    UCP_PARAM_FIELD_NODE_LOCAL_ID     = UCS_BIT(9)
};

typedef struct ucp_params {
    uint64_t field_mask;
    uint64_t features;   /* enum ucp_feature; required */
    size_t request_size; /* bytes for the caller's own use, at every request handle */
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    uint64_t tag_sender_mask; /* the tag bits that identify a sender */
    int mt_workers_shared;    /* non-zero if several threads use this context's workers */
    size_t estimated_num_eps; /* hint: endpoints to come */
    size_t estimated_num_ppn; /* hint: processes on this host */
    const char *name;
    size_t node_local_id; /* hint: this process's rank on its host */
} ucp_params_t;

enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = UCS_BIT(0)
};

typedef struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE        = UCS_BIT(0),
    UCP_ATTR_FIELD_THREAD_MODE         = UCS_BIT(1),
    UCP_ATTR_FIELD_MEMORY_TYPES        = UCS_BIT(2),
    UCP_ATTR_FIELD_NAME                = UCS_BIT(3),
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = UCS_BIT(4)
};

typedef struct ucp_context_attr {
    uint64_t field_mask;
    size_t request_size; /* bytes that the library needs in front of a caller-owned request */
    ucs_thread_mode_t thread_mode;
    uint64_t memory_types; /* a bit per ucs_memory_type_t */
    char name[UCP_ENTITY_NAME_MAX];
    size_t device_counter_size;
} ucp_context_attr_t;

/* The UCP version that the loaded library implements. */
void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release);
const char *ucp_get_version_string(void);

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/* Reads the UCX_* variables. With an `env_prefix` P, P_UCX_* overrides them. Either string may be
 * NULL. Free the result with ucp_config_release, which may come straight after ucp_init. */
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p);
void ucp_config_release(ucp_config_t *config);

/* `name` is the variable's name without "UCX_". */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t print_flags);

/* ucp_init, with the API version that the caller was compiled against. */
ucs_status_t ucp_init_version(unsigned api_major, unsigned api_minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *context_p);

/* Creates a context. A NULL `config` stands for the environment's. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

/* Destroy the context's workers and unmap its memory first. */
void ucp_cleanup(ucp_context_h context);

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);
void ucp_context_print_info(ucp_context_h context, FILE *stream);

UCS_API_END

#endif
