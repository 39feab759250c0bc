#include "report.h"

#include "build_info.h"

#include <ucs/settings/values.h>

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t ucp_report_lock = PTHREAD_MUTEX_INITIALIZER;
static bool ucp_report_has_context;
static bool ucp_report_is_wanted;
static char ucp_report_resources[512];

void ucp_report_context(bool is_wanted)
{
    pthread_mutex_lock(&ucp_report_lock);
    ucp_report_has_context = true;
    __atomic_store_n(&ucp_report_is_wanted, ucp_report_is_wanted || is_wanted, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&ucp_report_lock);
}

void ucp_report_resource(const uct_resource_t *resource)
{
    char name[2 * UCT_MAX_DEVICE_NAME];

    if (!__atomic_load_n(&ucp_report_is_wanted, __ATOMIC_RELAXED)) {
        return;
    }
    snprintf(name, sizeof(name), " %s/%s", resource->transport, resource->device);
    pthread_mutex_lock(&ucp_report_lock);
    size_t used = strlen(ucp_report_resources);
    if (ucs_word_index(ucp_report_resources, name + 1) < 0 &&
        used + strlen(name) < sizeof(ucp_report_resources)) {
        memcpy(ucp_report_resources + used, name, strlen(name) + 1);
    }
    pthread_mutex_unlock(&ucp_report_lock);
}

void ucp_report_visits(ucp_worker_t *worker, void *unused)
{
    for (unsigned i = 0; i < worker->num_ifaces && !worker->is_inert; i++) {
        const uct_iface_t *iface = worker->ifaces[i];
        if (iface->visits != NULL && __atomic_load_n(iface->visits, __ATOMIC_RELAXED) != 0) {
            ucp_report_resource(iface->domain->resources);
        }
    }
}

/* Without a context no setting was read, so this looks at the environment itself. */
__attribute__((destructor)) static void ucp_report_print(void)
{
    const char *setting = getenv("UCX_LANEWAY_REPORT");
    Dl_info library     = {.dli_fname = "?"};
    bool is_wanted      = ucp_report_is_wanted;

    if (!ucp_report_has_context && setting != NULL) {
        ucs_parse_flag(setting, &is_wanted);
    }
    if (!is_wanted) {
        return;
    }
    ucp_workers_visit(ucp_report_visits, NULL);
    dladdr(&ucp_report_lock, &library);
    dprintf(STDERR_FILENO, "laneway: process %d: Laneway %s (%s) %s%s\n", getpid(), LANEWAY_VERSION,
            library.dli_fname,
            !ucp_report_has_context         ? "went unused: the program never started UCX"
            : *ucp_report_resources == '\0' ? "went unused: UCX started, but reached no peer"
                                            : "served it over",
            ucp_report_resources);
}
