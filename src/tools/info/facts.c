/* The version, the build, the host, its devices and the settings. Scripts parse these shapes. */
#include "info.h"

#include "build_info.h"

#include <tools/common/json.h>
#include <tools/common/tool.h>
#include <ucs/gpu/select.h>
#include <ucs/host/sys.h>
#include <ucs/settings/global.h>
#include <ucs/settings/settings.h>
#include <uct/api/version.h>

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#ifdef HAVE_VERBS
#define INFO_MODULES ":cuda:ib:cma"
#define INFO_FLAGS   LANEWAY_CONFIGURE_FLAGS " --with-verbs" /* scripts look for the word */
#else
#define INFO_MODULES ":cuda:cma"
#define INFO_FLAGS   LANEWAY_CONFIGURE_FLAGS
#endif

typedef struct {
    const char *key;
    const char *label;
    const char *value;
} info_fact_t;

static void info_print_facts(const info_command_t *command, const char *key,
                             const info_fact_t *facts, size_t count)
{
    if (!command->is_json) {
        for (size_t i = 0; i < count; i++) {
            printf("%s %s\n", facts[i].label, facts[i].value);
        }
        return;
    }
    json_open(key, '{');
    for (size_t i = 0; i < count; i++) {
        json_text(facts[i].key, facts[i].value);
    }
    json_close('}');
}

void info_print_version(const info_command_t *command)
{
    Dl_info library = {.dli_fname = "unknown"};

    dladdr(ucp_get_version_string(), &library);
    const info_fact_t facts[] = {{"library", "# Library version:", ucp_get_version_string()},
                                 {"path", "# Library path:", library.dli_fname},
                                 {"headers", "# API headers version:", UCT_VERNO_STRING},
                                 {"revision", "# Git branch '', revision", LANEWAY_GIT_REVISION},
                                 {"configured_with", "# Configured with:", INFO_FLAGS},
                                 {"laneway", "# Laneway version:", LANEWAY_VERSION}};
    info_print_facts(command, "version", facts, ucs_array_size(facts));
}

/* A switch is 1 or undefined, and so its text is "1" or its own name. */
#define INFO_TEXT(value) #value
#define INFO_SWITCH(name) \
    { \
#name, "#define " #name, *INFO_TEXT(name) == '1' ? "1" : "0" \
    }
#define INFO_STRING(name, text) \
    { \
        name, "#define " name, command->is_json ? text : "\"" text "\"" \
    }

void info_print_build(const info_command_t *command)
{
    const info_fact_t facts[] = {{"ENABLE_MT", "#define ENABLE_MT", "1"},
                                 INFO_SWITCH(ENABLE_ASSERT),
                                 INFO_SWITCH(HAVE_VALGRIND),
                                 INFO_SWITCH(HAVE_VERBS),
                                 INFO_STRING("PACKAGE_STRING", PACKAGE_STRING),
                                 INFO_STRING("UCX_CONFIG_DIR", UCS_SYSCONFDIR "/ucx"),
                                 INFO_STRING("UCX_CONFIGURE_FLAGS", INFO_FLAGS),
                                 INFO_STRING("uct_MODULES", INFO_MODULES)};

    info_print_facts(command, "build", facts, ucs_array_size(facts));
}

void info_print_system(const info_command_t *command)
{
    struct utsname host = {0};
    char cpus[24];
    char page[24];
    char memory[24];

    uname(&host);
    snprintf(cpus, sizeof(cpus), "%ld", sysconf(_SC_NPROCESSORS_ONLN));
    snprintf(page, sizeof(page), "%zu", ucs_page_size());
    snprintf(memory, sizeof(memory), "%zu", ucs_memory_available() / UCS_MIB);
    const info_fact_t facts[] = {{"host", "# Host:", host.nodename},
                                 {"kernel", "# Kernel:", host.release},
                                 {"architecture", "# Architecture:", host.machine},
                                 {"cpus", "# CPUs:", cpus},
                                 {"page_size", "# Page size:", page},
                                 {"memory_mib", "# Memory (MiB):", memory}};
    info_print_facts(command, "system", facts, ucs_array_size(facts));
}

ucs_config_t *info_open_domains(uct_domain_list_t *domains)
{
    ucs_config_t *config = tool_allocated(ucs_config_create());
    ucs_global_config_t global;

    tool_require(ucs_config_load(config, NULL), "reading the UCX_* settings");
    tool_require(ucs_global_apply(config, &global), "reading the UCX_* settings");
    tool_require(uct_domains_open(config, domains), "opening the transports");
    return config;
}

static void info_print_resource(const info_command_t *command, const uct_iface_t *iface,
                                const uct_resource_t *resource)
{
    const uct_transport_t *transport = iface->transport;
    const char *type                 = transport->is_network                    ? "network"
                                       : transport->wire_id == UCT_WIRE_ID_SELF ? "loopback"
                                                                                : "intra-node";
    bool is_cma                      = strcmp(resource->transport, "cma") == 0;
    char operations[64];

    snprintf(operations, sizeof(operations), "%s%s", is_cma ? "put, get" : "messages",
             is_cma                         ? ""
             : transport->mem_alloc != NULL ? ", mapped memory"
             : transport->get != NULL       ? ", put, get"
                                            : "");
    if (command->is_json) {
        json_open(NULL, '{');
        json_text("transport", resource->transport);
        json_text("device", resource->device);
        json_text("type", type);
        json_text("operations", operations);
        json_number("nominal_mib_per_s", iface->bandwidth / UCS_MIB);
        json_number("nominal_latency_us", iface->latency * 1e6);
        json_close('}');
        return;
    }
    printf("#\n# Memory domain: %s\n#     Component: %s\n#\n#      Transport: %s\n"
           "#         Device: %s\n#           Type: %s\n#\n#      capabilities:\n"
           "#            bandwidth: %.2f MB/sec (nominal)\n"
           "#              latency: %.0f nsec (nominal)\n#           operations: %s\n#\n",
           resource->transport, transport->name, resource->transport, resource->device, type,
           iface->bandwidth / UCS_MIB, iface->latency * 1e9, operations);
}

/* These are no lanes: they move device memory for whichever lane serves. */
static unsigned info_print_gpu(const info_command_t *command, const char *name, const char *type,
                               const char *operations)
{
    if (command->transport != NULL && strcasecmp(command->transport, name) != 0) {
        return 0;
    }
    if (command->is_json) {
        json_open(NULL, '{');
        json_text("transport", name);
        json_text("device", "cuda");
        json_text("type", type);
        json_text("operations", operations);
        json_close('}');
    } else {
        printf("#\n# Memory domain: %s\n#     Component: cuda\n#\n#      Transport: %s\n"
               "#         Device: cuda\n#           Type: %s\n#\n#      capabilities:\n"
               "#           operations: %s\n#\n",
               name, name, type, operations);
    }
    return 1;
}

void info_print_devices(const info_command_t *command)
{
    static const uct_upcalls_t no_upcalls; /* nothing is progressed */
    uct_domain_list_t domains;
    uct_worker_t worker;
    uct_iface_t *iface;
    ucs_config_t *config = info_open_domains(&domains);
    unsigned shown       = 0;

    tool_require(uct_worker_init(&worker, &no_upcalls, false), "creating a worker");
    if (command->is_json) {
        json_open("devices", '[');
    }
    for (unsigned i = 0; i < domains.count; i++) {
        uct_domain_t *domain = domains.domains[i];
        if (uct_iface_open(domain, &worker, (uint8_t)i, &iface) != UCS_OK) {
            fprintf(stderr, "# %s/%s cannot be opened: see ucx_info --check\n",
                    domain->resources->transport, domain->resources->device);
            continue;
        }
        for (unsigned j = 0; j < domain->num_resources; j++) {
            if (command->transport == NULL ||
                strcasecmp(command->transport, domain->resources[j].transport) == 0) {
                info_print_resource(command, iface, &domain->resources[j]);
                shown++;
            }
        }
        uct_iface_close(iface);
    }
    ucs_gpu_selection_t gpu = ucs_gpu_select(config);
    if (gpu.types != 0) {
        shown += info_print_gpu(command, "cuda_copy", "accelerator",
                                "staging of cuda and cuda-managed memory");
    }
    if (gpu.has_ipc) {
        shown += info_print_gpu(command, "cuda_ipc", "intra-node", "put, get of cuda memory");
    }
    if (command->is_json) {
        json_close(']');
    }
    if (shown == 0 && !command->is_json) {
        tool_fail("no device matches: -d without -t lists them");
    }
    uct_worker_cleanup(&worker);
    uct_domains_close(&domains);
    ucs_config_destroy(config);
}

/* The library prints each setting as lines of help, if asked, and then NAME=value. */
static void info_print_settings(const info_command_t *command, char *text)
{
    for (char *entry = text, *line = text; *line != '\0';) {
        char *end     = strchrnul(line, '\n');
        char *name    = line + strspn(line, "# ");
        size_t length = strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");

        line = end + (*end != '\0');
        if (strncmp(name, "UCX_", 4) != 0 || name[length] != '=') {
            continue;
        }
        *end = name[length] = '\0';
        if (command->filter == NULL || strcasestr(name, command->filter) != NULL) {
            if (command->is_json) {
                json_text(name, name + length + 1);
            } else {
                printf("%s=%s\n", entry, name + length + 1);
            }
        }
        entry = line;
    }
}

void info_print_config(const info_command_t *command)
{
    char *text   = NULL;
    size_t size  = 0;
    FILE *stream = tool_allocated(open_memstream(&text, &size));
    ucp_config_t *config;

    tool_require(ucp_config_read(NULL, NULL, &config), "reading the UCX_* settings");
    ucp_config_print(config, stream, NULL,
                     UCS_CONFIG_PRINT_CONFIG | (command->has['f'] ? UCS_CONFIG_PRINT_DOC : 0) |
                         (command->has['a'] ? UCS_CONFIG_PRINT_HIDDEN : 0) |
                         (command->has['C'] ? UCS_CONFIG_PRINT_COMMENT_DEFAULT : 0));
    ucp_config_release(config);
    fclose(stream);
    if (command->is_json) {
        json_open("settings", '{');
    }
    info_print_settings(command, text);
    if (command->is_json) {
        json_close('}');
    }
    free(text);
}
