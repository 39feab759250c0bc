/* Finding, ranking and opening ports. */
#include "memory.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UCT_IB_VENDOR_AMAZON 0x1d0f
#define UCT_IB_MAX_PORTS     64
#define UCT_IB_RC_PEERS      512
#define UCT_IB_FIRST_INLINE  128

typedef struct {
    const uct_ib_driver_t *driver;
    uct_selection_t *selection;
    const uct_domain_list_t *list;
    uct_ib_config_t config;
    uct_ib_port_t *ports[UCT_IB_MAX_PORTS];
    unsigned count;
    unsigned ordinal;
    int numa_node; /* of this thread */
} uct_ib_search_t;

static void uct_ib_port_put(uct_ib_port_t *port)
{
    if (--port->references > 0) {
        return;
    }
    if (port->rcache != NULL) {
        ucs_rcache_destroy(port->rcache);
    }
    uct_ib_pages_free(&port->beacon);
    if (port->pd != NULL) {
        uct_verbs.dealloc_pd(port->pd);
    }
    if (port->context != NULL) {
        ucs_fork_lock();
        ucs_fork_forget(port->context->cmd_fd);
        ucs_fork_unlock();
        uct_verbs.close_device(port->context);
    }
    free(port);
}

void uct_ib_domain_close(uct_domain_t *domain)
{
    uct_ib_port_t *port = ((uct_ib_domain_t *)domain)->port;

    if (!uct_ib_port_is_inherited(port)) {
        uct_ib_port_put(port);
    }
    free(domain);
}

static bool uct_ib_is_efa(const uct_ib_port_t *port)
{
    __typeof__(efadv_query_device) *query =
        port->device_attr.vendor_id == UCT_IB_VENDOR_AMAZON
            ? uct_verbs_provider_function("libefa.so.1", "efadv_query_device")
            : NULL;
    struct efadv_device_attr attr = {0};

    return query != NULL && query(port->context, &attr, sizeof(attr)) == 0;
}

/* The RC domain of a port. */
static uct_ib_domain_t *uct_ib_find_twin(const uct_domain_list_t *list, const char *name)
{
    for (unsigned i = 0; i < list->count; i++) {
        if (list->domains[i]->transport->wire_id == UCT_WIRE_ID_RC &&
            strcmp(list->domains[i]->resources->device, name) == 0) {
            return (uct_ib_domain_t *)list->domains[i];
        }
    }
    return NULL;
}

/* A child's copy of the descriptor would keep the queue pairs answering after this process's death.
 */
static struct ibv_context *uct_ib_open_device(struct ibv_device *device)
{
    struct ibv_context *context = uct_verbs.open_device(device);

    if (context != NULL && context->cmd_fd > 0) {
        ucs_fork_lock();
        context->cmd_fd = ucs_fork_withhold(context->cmd_fd);
        ucs_fork_unlock();
    }
    return context;
}

/* False if the port is not to be used. */
static bool uct_ib_port_start(uct_ib_port_t *port, const uct_ib_search_t *search,
                              struct ibv_device *device)
{
    bool is_selected = uct_selection_has_device(search->selection, UCT_DEVICE_NET, port->name);
    bool is_efa      = search->driver->drives_efa;
    char text[16];

    if ((port->context = uct_ib_open_device(device)) == NULL ||
        (errno = uct_verbs.query_device(port->context, &port->device_attr)) != 0 ||
        (errno = uct_verbs.query_port(port->context, port->number,
                                      (struct _compat_ibv_port_attr *)&port->port_attr)) != 0) {
        if (is_selected) {
            uct_ib_leave_out(port, "opening it");
        }
        return false;
    }
    if (!is_selected || port->port_attr.state != IBV_PORT_ACTIVE || uct_ib_is_efa(port) != is_efa) {
        return false;
    }
    uct_ib_port_read(port, text, sizeof(text), "device/numa_node");
    port->numa_node      = *text != '\0' ? (int)strtol(text, NULL, 10) : -1;
    port->locator.is_far = port->numa_node >= 0 && port->numa_node != search->numa_node;
    if (fcntl(port->context->async_fd, F_SETFL, O_NONBLOCK) != 0 ||
        (port->pd = uct_verbs.alloc_pd(port->context)) == NULL ||
        (port->rcache = uct_ib_rcache_create(port)) == NULL ||
        (!is_efa &&
         !uct_ib_pages_alloc(port, ucs_page_size(), IBV_ACCESS_REMOTE_READ, &port->beacon))) {
        uct_ib_leave_out(port, "making a protection domain");
        return false;
    }
    const char *why = uct_ib_port_locate(port);
    if (why != NULL && *why != '\0') {
        ucs_warn_distinct("RDMA device %s is left out: %s", port->name, why);
    }
    port->remote_access =
        IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
        (port->device_attr.atomic_cap != IBV_ATOMIC_NONE ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    port->max_rc_qps = port->config.rc_max_peers != UCS_OPTION_AUTO
                           ? port->config.rc_max_peers
                           : ucs_min(UCT_IB_RC_PEERS,
                                     (unsigned)port->device_attr.max_qp / 2 / uct_ib_local_ranks());
    return why == NULL;
}

/* Adds the port to the search if it is usable. Returns how many ports its device has. */
static unsigned uct_ib_search_port(uct_ib_search_t *search, struct ibv_device *device,
                                   unsigned number)
{
    uct_ib_port_t *port = search->count < UCT_IB_MAX_PORTS ? malloc(sizeof(*port)) : NULL;

    if (port == NULL) {
        return 0;
    }
    *port = (uct_ib_port_t){.config          = search->config,
                            .number          = (uint8_t)number,
                            .fork_generation = ucs_fork_generation(),
                            .references      = 1,
                            .lock            = PTHREAD_MUTEX_INITIALIZER,
                            .locator.ordinal = (uint8_t)search->ordinal++,
                            .max_inline      = UCT_IB_FIRST_INLINE};
    snprintf(port->name, sizeof(port->name), "%s:%u", uct_verbs.get_device_name(device),
             port->number);
    const uct_ib_domain_t *twin = uct_ib_find_twin(search->list, port->name);
    if (twin != NULL) {
        free(port);
        port = twin->port;
        port->references++;
    }
    bool is_usable = twin != NULL || uct_ib_port_start(port, search, device);
    unsigned ports = port->device_attr.phys_port_cnt;
    if (is_usable) {
        search->ports[search->count++] = port;
    } else {
        uct_ib_port_put(port);
    }
    return ports;
}

/* The lowest first. */
static int64_t uct_ib_port_rank(const uct_ib_search_t *search, const uct_ib_port_t *port)
{
    return ucs_numa_distance(search->numa_node, port->numa_node) -
           (int64_t)port->locator.gigabits * 1024;
}

static void uct_ib_search_sort(uct_ib_search_t *search)
{
    uct_ib_port_t *sorted[UCT_IB_MAX_PORTS];
    int64_t ranks[UCT_IB_MAX_PORTS];
    unsigned local_rank = uct_ib_local_rank();

    for (unsigned i = 0; i < search->count; i++) {
        ranks[i] = uct_ib_port_rank(search, search->ports[i]);
    }
    for (unsigned i = 0; i < search->count; i++) {
        unsigned better = 0, equal = 1, earlier = 0;
        for (unsigned j = 0; j < search->count; j++) {
            better += ranks[j] < ranks[i];
            equal += ranks[j] == ranks[i] && j != i;
            earlier += ranks[j] == ranks[i] && j < i;
        }
        sorted[better + (earlier + equal - local_rank % equal) % equal] = search->ports[i];
    }
    for (unsigned i = 0; i < search->count; i++) {
        search->ports[i] = sorted[i];
    }
}

/* Each worker takes one of an EFA's few queue pairs, and a rank often has two workers. Other
 * fabrics may join only like ports, so a rank needs them all. */
static uint64_t uct_ib_search_limit(const uct_ib_search_t *search)
{
    unsigned ranks = uct_ib_local_ranks();

    if (!search->driver->drives_efa || search->count == 0) {
        return search->count;
    }
    if (search->config.srd_max_devices != UCS_OPTION_AUTO) {
        return search->config.srd_max_devices;
    }
    uint64_t affordable =
        (uint64_t)search->ports[0]->device_attr.max_qp * search->count / 2 / ranks;
    return ucs_max(ucs_min(ucs_max((search->count + ranks - 1) / ranks, 2), affordable), 1);
}

/* Takes over the port. */
static ucs_status_t uct_ib_domain_add(const uct_ib_search_t *search, uct_ib_port_t *port,
                                      const ucs_config_t *config, uct_domain_list_t *list)
{
    uct_ib_domain_t *twin   = uct_ib_find_twin(list, port->name);
    uct_ib_domain_t *domain = calloc(1, search->driver->domain_size);

    if (domain == NULL) {
        uct_ib_port_put(port);
        return UCS_ERR_NO_MEMORY;
    }
    uct_domain_init(&domain->super, search->driver->transport);
    domain->super.resources     = &domain->resource;
    domain->super.num_resources = 1;
    domain->resource.transport  = search->driver->name;
    domain->port                = port;
    memcpy(domain->resource.device, port->name, sizeof(port->name));
    const char *why = search->driver->init(domain, search->selection, config);
    if (why != NULL) {
        ucs_log(*why != '\0' ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
                "RDMA device %s is left out: %s", port->name, why);
        uct_ib_domain_close(&domain->super);
        return UCS_OK;
    }
    if (twin != NULL) {
        twin->has_twin = domain->has_twin = true;
    }
    return uct_domain_append(list, &domain->super);
}

static ucs_status_t uct_ib_prepare_fork(const uct_ib_config_t *config)
{
    if (config->fork_init == UCS_NO ||
        (uct_verbs.is_fork_initialized != NULL && uct_verbs.is_fork_initialized() != 0) ||
        (errno = uct_verbs.fork_init()) == 0 || config->fork_init != UCS_YES) {
        return UCS_OK;
    }
    return ucs_errno_status("ibv_fork_init, which UCX_IB_FORK_INIT=y demands,");
}

ucs_status_t uct_ib_domains_open(const uct_ib_driver_t *driver, uct_selection_t *selection,
                                 const ucs_config_t *config, uct_domain_list_t *list)
{
    uct_ib_search_t search = {.driver = driver, .selection = selection, .list = list};

    if (!uct_selection_has_transport(selection, driver->name) || !uct_verbs_load()) {
        return UCS_OK;
    }
    ucs_status_t status = uct_ib_config_read(config, &search.config);
    if (status != UCS_OK || (status = uct_ib_prepare_fork(&search.config)) != UCS_OK) {
        return status;
    }
    struct ibv_device **devices = uct_verbs.get_device_list(NULL);
    if (devices == NULL) {
        return UCS_OK;
    }
    search.numa_node = ucs_numa_current_node();
    for (struct ibv_device **device = devices; *device != NULL; device++) {
        /* Opening a device is slow, so this rules most out before. */
        unsigned ports = ((*device)->transport_type == IBV_TRANSPORT_IB) != driver->drives_efa;
        for (unsigned number = 1; number <= ports; number++) {
            ports = uct_ib_search_port(&search, *device, number);
        }
    }
    uct_verbs.free_device_list(devices);
    uct_ib_search_sort(&search);
    uint64_t limit = uct_ib_search_limit(&search);
    for (unsigned i = 0; i < search.count; i++) {
        if (i < limit && status == UCS_OK) {
            status = uct_ib_domain_add(&search, search.ports[i], config, list);
        } else {
            uct_ib_port_put(search.ports[i]);
        }
    }
    return status;
}
