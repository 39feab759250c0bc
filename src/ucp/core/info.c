/* The paths that were chosen, and why. */
#include "core.h"

#include <ucp/base/report.h>
#include <ucp/cm/cm.h>
#include <ucp/gpu/direct.h>
#include <ucs/settings/values.h>

#include <stdlib.h>
#include <unistd.h>

static void ucp_print_protocols(FILE *stream, const ucp_path_t *path, ucp_layout_t remote)
{
    static const struct {
        const char *name;
        ucp_operation_t operation;
        ucp_layout_t local;
    } rows[] = {
        {"tag and am:", UCP_OPERATION_SEND, UCP_LAYOUT_FLAT},
        {"blocking tag send:", UCP_OPERATION_BLOCKING_SEND, UCP_LAYOUT_FLAT},
        {"eager am:", UCP_OPERATION_EAGER_SEND, UCP_LAYOUT_FLAT},
        {"derived datatype:", UCP_OPERATION_SEND, UCP_LAYOUT_PACKED},
        {"put:", UCP_OPERATION_PUT, UCP_LAYOUT_FLAT},
        {"get:", UCP_OPERATION_GET, UCP_LAYOUT_FLAT},
    };

    for (size_t i = 0; i < ucs_array_size(rows); i++) {
        ucp_protocol_print(stream, rows[i].name, path, rows[i].operation, rows[i].local, remote);
    }
}

static void ucp_print_path(FILE *stream, const ucp_ep_t *ep, const uct_iface_t *iface)
{
    const uct_lane_t *lane = ep->conn->lane;
    const uct_resource_t *resource =
        lane != NULL ? uct_lane_resource(lane) : iface->domain->resources;
    bool can_get = lane != NULL ? lane->caps & UCT_LANE_CAP_GET : iface->transport->get != NULL;
    ucp_path_t path =
        lane != NULL ? ep->conn->path
                     : ucp_path_describe(&ep->worker->context->config, iface, NULL, ep->address);
    char why[1024] = "";

    fprintf(stream, "#   transport: %s/%s\n", resource->transport, resource->device);
    ucp_print_protocols(stream, &path, can_get ? UCP_LAYOUT_FLAT : UCP_LAYOUT_PACKED);
    if (iface->transport->mem_attach != NULL) {
        ucp_protocol_print(stream, "allocated memory:", &path, UCP_OPERATION_PUT, UCP_LAYOUT_FLAT,
                           UCP_LAYOUT_MAPPED);
    }
    ucp_gpu_print_path(stream, ep, iface);
    if (!can_get && iface->transport->get != NULL) {
        fprintf(stream,
                "#   no zero-copy: it is left out of UCX_TLS or denied; see ucx_info --check\n");
    }
    if (ep->address != NULL) {
        ucp_route_explain(ep->worker, ep->address, iface, why, sizeof(why));
    }
    if (*why != '\0') {
        fprintf(stream, "#   passed over: %s\n", why);
    }
    if (ep->conn->dialing != NULL && ep->conn->dialing->tried != NULL) {
        fprintf(stream, "#   failed to connect: %s\n", ep->conn->dialing->tried);
    }
}

static void ucp_info_connected(ucp_conn_t *conn)
{
    const uct_lane_t *lane = conn->lane;
    ucp_worker_t *worker   = conn->worker;
    const char *setting    = worker->context->config.proto_info;
    bool is_wanted;

    ucp_report_resource(uct_lane_resource(lane));
    if (worker->described & UCS_BIT(lane->iface->index)) {
        return;
    }
    worker->described |= UCS_BIT(lane->iface->index);
    ucs_info("%s: tag(%s/%s) am(%s/%s) rma(%s/%s)", worker->name,
             uct_lane_resource(lane)->transport, uct_lane_resource(lane)->device,
             uct_lane_resource(lane)->transport, uct_lane_resource(lane)->device,
             uct_lane_resource(lane)->transport, uct_lane_resource(lane)->device);
    if (ucs_parse_flag(setting, &is_wanted) ? is_wanted : strcasecmp(setting, "auto") != 0) {
        char *text   = NULL;
        size_t size  = 0;
        FILE *stream = open_memstream(&text, &size);
        if (stream != NULL) {
            fprintf(stream, "# Laneway protocols of process %d\n", getpid());
            ucp_print_path(stream, conn->ep, lane->iface);
            fclose(stream);
            fputs(text, stdout); /* in one piece, since ranks share the terminal */
            fflush(stdout);
        }
        free(text);
    }
}

const ucp_feature_t ucp_info_feature = {.on = {[UCP_EVENT_OPENED] = ucp_info_connected}};

/* Open MPI reads the resource lines, to decide whether to use UCX at all. */
void ucp_context_print_info(ucp_context_h context, FILE *stream)
{
    unsigned index = 0;

    fprintf(stream, "#\n# UCP context %s\n#\n", context->name);
    for (unsigned i = 0; i < context->domains.count; i++) {
        const uct_domain_t *domain = context->domains.domains[i];
        for (unsigned j = 0; j < domain->num_resources; j++) {
            fprintf(stream, "#      resource %-2u :  md %-2u dev %-2u flags -- %s/%s\n", index++, i,
                    i, domain->resources[j].transport, domain->resources[j].device);
        }
    }
    for (unsigned i = 0; i < (context->gpu.types != 0) + (unsigned)context->gpu.has_ipc; i++) {
        fprintf(stream, "#      resource %-2u :  md %-2u dev %-2u flags -- cuda_%s/cuda\n", index++,
                context->domains.count + i, context->domains.count, i == 0 ? "copy" : "ipc");
    }
    fprintf(stream, "#\n");
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream)
{
    UCP_WORKER_GUARD(ep->worker);
    const ucp_conn_t *conn   = ep->conn;
    const uct_iface_t *iface = conn->status == UCS_OK ? ucp_ep_iface(ep) : NULL;

    fprintf(stream, "#\n# UCP endpoint %s\n#\n", ep->name != NULL ? ep->name : "");
    if (iface != NULL) {
        ucp_print_path(stream, ep, iface);
    }
    if (ucp_ep_is_used(ep)) {
        size_t parked = conn->state >= UCP_CONN_TORN_DOWN ? ucs_list_length(&conn->canceled) : 0;
        fprintf(stream,
                "#   status: %s\n#   lanes: %u\n#   queued: %zu\n#   waiting: %zu\n"
                "#   canceled: %zu parked until the lanes close\n",
                ucs_status_string(conn->status), conn->num_lanes,
                ucs_list_length(&conn->pending) + ucs_list_length(&conn->bulk) +
                    ucs_list_length(&conn->held) - parked,
                ucs_list_length(&conn->waiting), parked);
    }
    fprintf(stream, "#\n");
}

void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    const char *type            = mem_spec + strcspn(mem_spec, ",");
    char size[64];
    ucp_mem_h mem;

    snprintf(size, sizeof(size), "%.*s", (int)(type - mem_spec), mem_spec);
    if (!ucs_parse_size(size, &params.length) ||
        (*type != '\0' && strcasecmp(type, ",host") != 0) ||
        ucp_mem_map(context, &params, &mem) != UCS_OK) {
        fprintf(stream, "# cannot allocate '%s': give a size of host memory, such as 4m\n",
                mem_spec);
        return;
    }
    fprintf(stream, "#\n# UCP memory allocation\n#\n#   allocated %zu bytes at %p, %s\n#\n",
            mem->allocated, (void *)mem->region.address,
            mem->allocator != NULL ? "which peers on this host can map" : "private");
    ucp_mem_unmap(context, mem);
}

static void ucp_transports_add(ucp_transports_t *list, unsigned room,
                               const uct_resource_t *resource)
{
    ucp_transport_entry_t entry = {resource->transport, resource->device};

    if (list->num_entries < room) {
        memcpy((char *)list->entries + list->num_entries++ * list->entry_size, &entry,
               ucs_min(list->entry_size, sizeof(entry)));
    }
}

static void ucp_ep_list_transports(const ucp_ep_t *ep, ucp_transports_t *list)
{
    const uct_iface_t *iface = ucp_ep_iface(ep);
    unsigned room            = list->num_entries;

    list->num_entries = 0;
    for (unsigned i = 0; i < ep->conn->num_places; i++) {
        if (ucp_conn_lane_at(ep->conn, i) != NULL) {
            ucp_transports_add(list, room, uct_lane_resource(ucp_conn_lane_at(ep->conn, i)));
        }
    }
    if (list->num_entries == 0 && iface != NULL) {
        ucp_transports_add(list, room, iface->domain->resources);
    }
}

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr)
{
    ucs_status_t status = UCS_OK;

    UCP_WORKER_GUARD(ep->worker);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_NAME) {
        ucp_entity_name(attr->name, ep->name, ep);
    }
    if (attr->field_mask & UCP_EP_ATTR_FIELD_USER_DATA) {
        attr->user_data = ep->user_data;
    }
    if (attr->field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS) {
        ucp_ep_list_transports(ep, &attr->transports);
    }
    if (attr->field_mask & UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR) {
        status = ucp_cm_query(ep->conn, true, &attr->local_sockaddr);
    }
    if (attr->field_mask & UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR) {
        status = ucp_cm_query(ep->conn, false, &attr->remote_sockaddr);
    }
    return status;
}

ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr)
{
    UCP_WORKER_GUARD(ep->worker);
    const uct_iface_t *iface = ucp_ep_iface(ep);
    if (!(param->field_mask & UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE) ||
        !(attr->field_mask & UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME)) {
        ucs_error("ucp_ep_evaluate_perf needs the MESSAGE_SIZE and ESTIMATED_TIME fields");
        return UCS_ERR_INVALID_PARAM;
    }
    if (iface == NULL) {
        return UCS_ERR_NOT_CONNECTED;
    }
    attr->estimated_time = iface->latency + (double)param->message_size / iface->bandwidth;
    return UCS_OK;
}
