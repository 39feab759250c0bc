#include "config.h"

#include <ucp/base/report.h>
#include <ucp/base/request.h>
#include <ucp/rma/mem.h>
#include <ucs/debug/log.h>
#include <ucs/gpu/cache.h>
#include <ucs/host/random.h>

#include <stdlib.h>

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release)
{
    *major   = UCP_API_MAJOR;
    *minor   = UCP_API_MINOR;
    *release = 0;
}

#define UCP_TEXT(value)        #value
#define UCP_VERSION_TEXT(a, b) UCP_TEXT(a) "." UCP_TEXT(b) ".0"

const char *ucp_get_version_string(void)
{
    return UCP_VERSION_TEXT(UCP_API_MAJOR, UCP_API_MINOR);
}

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr)
{
    if (attr->field_mask & UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL) {
        attr->max_thread_level = UCS_THREAD_MODE_MULTI;
    }
    return UCS_OK;
}

/* An adapter's atomics are atomic against neither the CPU's nor another adapter's. */
static void ucp_context_keep_atomic_domain(ucp_context_t *context)
{
    uct_domain_list_t *list = &context->domains;

    for (unsigned i = 0; i < list->count; i++) {
        uct_domain_t *domain = list->domains[i];
        if (domain->transport->atomic != NULL) {
            list->domains[i] = list->domains[--list->count];
            uct_domains_close(list);
            list->domains[list->count++] = domain;
            context->has_device_atomics  = true;
            return;
        }
    }
    ucs_diag("no device has atomics, so UCX_ATOMIC_MODE=device leaves them to the CPU");
}

ucs_status_t ucp_init_version(unsigned api_major, unsigned api_minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *context_p)
{
    if (params == NULL || !(params->field_mask & UCP_PARAM_FIELD_FEATURES)) {
        ucs_error("ucp_init needs the features: set UCP_PARAM_FIELD_FEATURES");
        return UCS_ERR_INVALID_PARAM;
    }
    if (UCP_VERSION(api_major, api_minor) > UCP_API_VERSION) {
        ucs_diag("the caller was built for UCP %u.%u; this library implements %s", api_major,
                 api_minor, ucp_get_version_string());
    }
    ucp_context_t *context = calloc(1, sizeof(*context));
    if (context == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    context->id           = ucs_random();
    context->features     = params->features;
    context->request_size = ucp_field(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size, 0);
    context->request_init = ucp_field(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init, NULL);
    context->request_cleanup =
        ucp_field(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup, NULL);
    context->local_processes = (unsigned)ucs_min(
        ucp_field(params, UCP_PARAM_FIELD_ESTIMATED_NUM_PPN, estimated_num_ppn, 0), UINT16_MAX);
    context->is_shared = ucp_field(params, UCP_PARAM_FIELD_MT_WORKERS_SHARED, mt_workers_shared, 0);
    context->estimated_peers =
        ucp_field(params, UCP_PARAM_FIELD_ESTIMATED_NUM_EPS, estimated_num_eps, 0);
    ucp_entity_name(context->name, ucp_field(params, UCP_PARAM_FIELD_NAME, name, NULL), context);
    pthread_mutex_init(&context->regions_lock, NULL);
    ucs_hash_init(&context->regions);

    ucs_status_t status = ucp_config_snapshot(config, &context->settings);
    if (status == UCS_OK) {
        status = ucs_config_fill(context->settings, ucp_core_options, &context->config);
    }
    if (status == UCS_OK) {
        status = uct_domains_open(context->settings, &context->domains);
    }
    if (status != UCS_OK) {
        ucp_cleanup(context);
        return status;
    }
    if (context->config.atomic_mode == UCP_ATOMIC_MODE_DEVICE && !context->config.failover) {
        ucp_context_keep_atomic_domain(context);
    }
    context->gpu = ucs_gpu_select(context->settings);
    ucp_report_context(context->config.report);
    *context_p = context;
    return UCS_OK;
}

void ucp_cleanup(ucp_context_h context)
{
    ucp_mem_release_all(context);
    if (context->gpu.types != 0) {
        ucs_gpu_cache_purge();
    }
    uct_domains_close(&context->domains);
    ucs_config_destroy(context->settings);
    pthread_mutex_destroy(&context->regions_lock);
    free(context);
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr)
{
    if (attr->field_mask & UCP_ATTR_FIELD_REQUEST_SIZE) {
        attr->request_size = sizeof(ucp_request_t);
    }
    if (attr->field_mask & UCP_ATTR_FIELD_THREAD_MODE) {
        attr->thread_mode = context->is_shared ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE;
    }
    if (attr->field_mask & UCP_ATTR_FIELD_MEMORY_TYPES) {
        attr->memory_types = UCS_BIT(UCS_MEMORY_TYPE_HOST) | context->gpu.types;
    }
    if (attr->field_mask & UCP_ATTR_FIELD_NAME) {
        memcpy(attr->name, context->name, sizeof(attr->name));
    }
    if (attr->field_mask & UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE) {
        attr->device_counter_size = sizeof(uint64_t);
    }
    return UCS_OK;
}
