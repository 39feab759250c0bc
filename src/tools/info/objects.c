/* Makes UCP objects, and lets each describe itself. */
#include "info.h"

#include <tools/common/json.h>
#include <tools/common/tool.h>

#include <stdlib.h>
#include <string.h>

typedef struct {
    FILE *stream;
    char *text;
    size_t size;
} info_text_t;

static FILE *info_text_open(info_text_t *text)
{
    return text->stream = tool_allocated(open_memstream(&text->text, &text->size));
}

static void info_text_print(const info_command_t *command, const char *key, info_text_t *text)
{
    fclose(text->stream);
    if (command->is_json) {
        json_text(key, text->text);
    } else {
        fputs(text->text, stdout);
    }
    free(text->text);
}

static ucp_context_h info_context(const info_command_t *command)
{
    static const char *const lists[] = {"SELF_DEVICES", "SHM_DEVICES", "NET_DEVICES"};
    ucp_context_h context;
    ucp_config_t *config;

    tool_require(ucp_config_read(NULL, NULL, &config), "reading the UCX_* settings");
    for (unsigned i = 0; command->device_kind != 0 && i < ucs_array_size(lists); i++) {
        if (i + 1 != command->device_kind) {
            tool_require(ucp_config_modify(config, lists[i], ""), "-D");
        }
    }
    tool_require(ucp_init(&command->params, config, &context), "ucp_init");
    ucp_config_release(config);
    return context;
}

static ucp_worker_h info_worker(ucp_context_h context)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_NAME, .name = "ucx_info"};
    ucp_worker_h worker;

    tool_require(ucp_worker_create(context, &params, &worker), "creating a worker");
    return worker;
}

/* A second worker stands in for the peer; for another host, with its network address alone. */
static void info_print_endpoint(const info_command_t *command, ucp_context_h context,
                                ucp_worker_h worker, FILE *stream)
{
    ucp_worker_h peer      = command->peer == INFO_PEER_SELF ? worker : info_worker(context);
    ucp_worker_attr_t attr = {
        .field_mask    = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
        .address_flags = command->peer == INFO_PEER_INTER ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0};
    ucp_ep_h ep;

    tool_require(ucp_worker_query(peer, &attr), "getting the address");
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .address  = attr.address,
                              .err_mode = command->handles_errors ? UCP_ERR_HANDLING_MODE_PEER
                                                                  : UCP_ERR_HANDLING_MODE_NONE};
    tool_require(ucp_ep_create(worker, &params, &ep), "creating an endpoint");
    ucp_ep_print_info(ep, stream);
    ucp_worker_release_address(peer, attr.address);
    if (peer != worker) {
        ucp_worker_destroy(peer);
    }
}

void info_print_objects(const info_command_t *command)
{
    ucp_context_h context = info_context(command);
    info_text_t text;

    if (command->has['p']) {
        ucp_context_print_info(context, info_text_open(&text));
        info_text_print(command, "context", &text);
    }
    if (command->has['m']) {
        ucp_mem_print_info(command->memory, context, info_text_open(&text));
        if (fflush(text.stream) != 0 || strstr(text.text, " allocated ") == NULL) {
            tool_fail("cannot allocate '%s': give -m a size of host memory, such as 4m",
                      command->memory);
        }
        info_text_print(command, "memory", &text);
    }
    if (command->has['w'] || command->has['e']) {
        ucp_worker_h worker = info_worker(context);
        if (command->has['w']) {
            ucp_worker_print_info(worker, info_text_open(&text));
            info_text_print(command, "worker", &text);
        }
        if (command->has['e']) {
            info_print_endpoint(command, context, worker, info_text_open(&text));
            info_text_print(command, "endpoint", &text);
        }
        ucp_worker_destroy(worker);
    }
    ucp_cleanup(context);
}
