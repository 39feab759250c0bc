#include "memory.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define UCT_IB_VENDOR_AMAZON 0x1d0f

UCS_OPTIONS_DEFINE(uct_ib, UCT_IB_OPTIONS);

ucs_status_t uct_ib_leave_out(const uct_ib_domain_t *domain, const char *what)
{
    int error        = errno;
    char remedy[128] = "";
    struct rlimit limit;

    if ((error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY) {
        snprintf(remedy, sizeof(remedy),
                 "; ulimit -l is %lld KiB, and a worker needs 1024 KiB on each device",
                 (long long)(limit.rlim_cur / UCS_KIB));
    }
    ucs_warn_once("RDMA device %s is left out: %s failed: %s%s", domain->resource.device, what,
                  strerror(error), remedy);
    return UCS_ERR_NO_DEVICE;
}

double uct_ib_domain_bandwidth(const uct_ib_domain_t *domain)
{
    static const double lanes[]    = {1, 4, 8, 12, 2};
    static const double gigabits[] = {2, 4, 8, 10, 13.6, 25, 50, 100};

    return lanes[__builtin_ctz(domain->port_attr.active_width | 16)] *
           gigabits[__builtin_ctz(domain->port_attr.active_speed | 128)] * 1e9 / 8;
}

void uct_ib_domain_take_events(uct_ib_domain_t *domain)
{
    for (struct ibv_async_event event; uct_verbs.get_async_event(domain->context, &event) == 0;
         uct_verbs.ack_async_event(&event)) {
        if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED) {
            __atomic_store_n((bool *)event.element.qp->qp_context, true, __ATOMIC_RELEASE);
            continue;
        }
        bool is_grave =
            event.event_type == IBV_EVENT_DEVICE_FATAL || event.event_type == IBV_EVENT_CQ_ERR ||
            event.event_type == IBV_EVENT_SRQ_ERR ||
            (event.event_type == IBV_EVENT_PORT_ERR && event.element.port_num == domain->port);
        __atomic_add_fetch(&domain->alarms, is_grave, __ATOMIC_RELAXED);
        ucs_log(is_grave ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DIAG, "RDMA device %s reports: %s",
                domain->resource.device, uct_verbs.event_type_str(event.event_type));
    }
}

void uct_ib_domain_close(uct_domain_t *base)
{
    uct_ib_domain_t *domain = (uct_ib_domain_t *)base;

    if (domain->rcache != NULL) {
        ucs_rcache_destroy(domain->rcache);
    }
    if (domain->pd != NULL) {
        uct_verbs.dealloc_pd(domain->pd);
    }
    if (domain->context != NULL) {
        uct_verbs.close_device(domain->context);
    }
    free(domain);
}

static int uct_ib_numa_node(const struct ibv_device *device)
{
    char text[IBV_SYSFS_PATH_MAX + 32];
    int node = -1;

    snprintf(text, sizeof(text), "%s/device/numa_node", device->ibdev_path);
    FILE *file = fopen(text, "re");
    if (file != NULL) {
        node = fgets(text, sizeof(text), file) != NULL ? (int)strtol(text, NULL, 10) : -1;
        fclose(file);
    }
    return node;
}

static bool uct_ib_is_efa(const uct_ib_domain_t *domain)
{
    __typeof__(efadv_query_device) *query =
        domain->device_attr.vendor_id == UCT_IB_VENDOR_AMAZON
            ? uct_verbs_provider_function("libefa.so.1", "efadv_query_device")
            : NULL;
    struct efadv_device_attr attr = {0};

    return query != NULL && query(domain->context, &attr, sizeof(attr)) == 0;
}

/* False if the port is not to be used. The domain must be closed then. */
static bool uct_ib_domain_start(uct_ib_domain_t *domain, const uct_ib_driver_t *driver,
                                struct ibv_device *device, uct_selection_t *selection,
                                const ucs_config_t *config)
{
    bool is_selected = uct_selection_has_device(selection, UCT_DEVICE_NET, domain->resource.device);

    if ((domain->context = uct_verbs.open_device(device)) == NULL ||
        (errno = uct_verbs.query_device(domain->context, &domain->device_attr)) != 0 ||
        (errno = uct_verbs.query_port(domain->context, domain->port,
                                      (struct _compat_ibv_port_attr *)&domain->port_attr)) != 0) {
        if (is_selected) {
            uct_ib_leave_out(domain, "opening it");
        }
        return false;
    }
    if (!is_selected || domain->port_attr.state != IBV_PORT_ACTIVE ||
        uct_ib_is_efa(domain) != driver->drives_efa) {
        return false;
    }
    if (fcntl(domain->context->async_fd, F_SETFL, O_NONBLOCK) != 0 ||
        (domain->pd = uct_verbs.alloc_pd(domain->context)) == NULL ||
        (domain->rcache = uct_ib_rcache_create(domain)) == NULL) {
        uct_ib_leave_out(domain, "making a protection domain");
        return false;
    }
    domain->numa_node = uct_ib_numa_node(device);
    const char *why   = driver->init(domain, config);
    if (why != NULL) {
        ucs_warn("RDMA device %s is left out: %s", domain->resource.device, why);
    }
    return why == NULL;
}

/* Moves the last domain before those from `first` on that are further from this thread. */
static void uct_ib_domains_sort_last(uct_domain_list_t *list, unsigned first)
{
    int here                = ucs_numa_current_node();
    unsigned place          = list->count - 1;
    uct_ib_domain_t *domain = (uct_ib_domain_t *)list->domains[place];

    for (; place > first &&
           ucs_numa_distance(here, ((uct_ib_domain_t *)list->domains[place - 1])->numa_node) >
               ucs_numa_distance(here, domain->numa_node);
         place--) {
        list->domains[place] = list->domains[place - 1];
    }
    list->domains[place] = &domain->super;
}

static ucs_status_t uct_ib_prepare_fork(const uct_ib_config_t *config)
{
    if (config->fork_init == UCS_NO ||
        (uct_verbs.is_fork_initialized != NULL &&
         uct_verbs.is_fork_initialized() != IBV_FORK_DISABLED) ||
        (errno = uct_verbs.fork_init()) == 0 || config->fork_init != UCS_YES) {
        return UCS_OK;
    }
    return ucs_errno_status("ibv_fork_init, which UCX_IB_FORK_INIT=y demands,");
}

ucs_status_t uct_ib_domains_open(const uct_ib_driver_t *driver, uct_selection_t *selection,
                                 const ucs_config_t *config, uct_domain_list_t *list)
{
    unsigned first = list->count;
    uct_ib_config_t settings;

    if (!uct_selection_has_transport(selection, driver->name) || !uct_verbs_load()) {
        return UCS_OK;
    }
    ucs_status_t status = ucs_config_fill(config, uct_ib_options, &settings);
    if (status != UCS_OK || (status = uct_ib_prepare_fork(&settings)) != UCS_OK) {
        return status;
    }
    struct ibv_device **devices = uct_verbs.get_device_list(NULL);
    if (devices == NULL) {
        return UCS_OK;
    }
    for (struct ibv_device **device = devices; *device != NULL; device++) {
        /* Opening a device is slow, so this rules most out before. */
        unsigned ports = ((*device)->transport_type == IBV_TRANSPORT_IB) != driver->drives_efa;
        for (unsigned port = 1; port <= ports && status == UCS_OK; port++) {
            uct_ib_domain_t *domain = calloc(1, driver->domain_size);
            if (domain == NULL) {
                status = UCS_ERR_NO_MEMORY;
                break;
            }
            uct_domain_init(&domain->super, driver->transport);
            domain->super.resources     = &domain->resource;
            domain->super.num_resources = 1;
            domain->resource.transport  = driver->name;
            domain->config              = settings;
            domain->port                = (uint8_t)port;
            snprintf(domain->resource.device, UCT_MAX_DEVICE_NAME, "%s:%u",
                     uct_verbs.get_device_name(*device), domain->port);
            bool is_usable = uct_ib_domain_start(domain, driver, *device, selection, config);
            ports          = domain->device_attr.phys_port_cnt;
            if (!is_usable) {
                uct_ib_domain_close(&domain->super);
            } else if ((status = uct_domain_append(list, &domain->super)) == UCS_OK) {
                uct_ib_domains_sort_last(list, first);
            }
        }
    }
    uct_verbs.free_device_list(devices);
    return status;
}
