#include "services.h"

#include <ucm/api/ucm.h>
#include <ucs/debug/log.h>
#include <ucs/debug/signals.h>
#include <ucs/host/sys.h>
#include <ucs/settings/global.h>
#include <ucs/settings/settings.h>
#include <ucs/settings/values.h>
#include <uct/api/uct.h>

static ucs_status_t stock_set_global_option(const char *name, const char *value)
{
    ucs_config_t *config = ucs_config_create();
    ucs_status_t status  = config == NULL ? UCS_ERR_NO_MEMORY : ucs_config_set(config, name, value);
    bool is_known        = ucs_config_is_stock_name(name);
    ucs_global_config_t values;

    for (const ucs_option_t *option = ucs_global_options; option->names != NULL; option++) {
        is_known |= ucs_word_index(option->names, name) >= 0;
    }
    if (status == UCS_OK) {
        status = is_known ? ucs_global_apply(config, &values) : UCS_ERR_NO_ELEM;
    }
    ucs_config_destroy(config);
    return status;
}

static void stock_log(ucs_log_level_t level, const char *file, int line, const char *text)
{
    if (level <= ucs_log_level) {
        ucs_log_write(level, file, line, "%s", text);
    }
}

static ucs_status_t stock_visit_resources(ucs_status_t (*visit)(const stock_resource_t *, void *),
                                          void *arg)
{
    ucs_config_t *config   = ucs_config_create();
    ucs_status_t status    = config == NULL ? UCS_ERR_NO_MEMORY : ucs_config_load(config, NULL);
    uct_domain_list_t list = {.count = 0};

    if (status == UCS_OK && (status = uct_domains_open(config, &list)) == UCS_OK) {
        for (unsigned i = 0; i < list.count; i++) {
            const uct_domain_t *domain = list.domains[i];

            for (unsigned j = 0; j < domain->num_resources && status == UCS_OK; j++) {
                status = visit(&(stock_resource_t){.component  = domain->transport->name,
                                                   .name       = domain->resources[j].transport,
                                                   .device     = domain->resources[j].device,
                                                   .is_network = domain->transport->is_network},
                               arg);
            }
        }
        uct_domains_close(&list);
    }
    ucs_config_destroy(config);
    return status == UCS_ERR_NO_DEVICE ? UCS_OK : status;
}

const stock_services_t ucp_laneway_services = {
    .status_string        = ucs_status_string,
    .host_id              = ucs_host_id,
    .parse_flag           = ucs_parse_flag,
    .parse_size           = ucs_parse_size,
    .set_global_option    = stock_set_global_option,
    .restore_signal       = ucs_debug_backtrace_off,
    .log                  = stock_log,
    .log_print            = ucs_log_print,
    .log_set_sink         = ucs_log_set_sink,
    .visit_resources      = stock_visit_resources,
    .set_external_event   = ucm_set_external_event,
    .test_events          = ucm_test_events,
    .test_external_events = ucm_test_external_events,
    .vm_munmap            = ucm_vm_munmap,
};
