/* Which transports and devices the user allows. */
#include <uct/api/uct.h>

#include <ucs/debug/log.h>

#include <string.h>

#define UCT_SELECT_OPTIONS(X) \
    X(string, tls, "TLS", "all", "Transports to use.") \
    X(string, net, "NET_DEVICES", "all", "Network devices to use.")

UCS_OPTIONS_DECLARE(uct_select, UCT_SELECT_OPTIONS);
UCS_OPTIONS_DEFINE(uct_select, UCT_SELECT_OPTIONS);

struct uct_selection {
    uct_select_config_t config;
};

/* `names` has a blank on both sides of each name. */
static bool uct_list_allows(const char *list, const char *names)
{
    bool negated = *list == '^';

    for (list += negated; *list != '\0';) {
        size_t length  = strcspn(list, ",");
        const char *at = names;
        while ((at = strchr(at, ' ')) != NULL) {
            at++;
            if (strncmp(at, list, length) == 0 && at[length] == ' ') {
                return !negated;
            }
        }
        list += length + (list[length] != '\0');
    }
    return negated;
}

bool uct_selection_has_transport(uct_selection_t *selection, const char *transport)
{
    static const char *const aliases[] = {" self all ",
                                          " tcp all ",
                                          " posix sysv mm sm shm all ",
                                          " cma sm shm all ",
                                          " rc_verbs rc rc_v ib all ",
                                          " srd efa ib all "};

    for (size_t i = 0; i < ucs_array_size(aliases); i++) {
        if (strncmp(aliases[i] + 1, transport, strlen(transport)) == 0) {
            return uct_list_allows(selection->config.tls, aliases[i]);
        }
    }
    char names[64] = " all ";
    strcat(strncat(names, transport, 48), " ");
    return uct_list_allows(selection->config.tls, names);
}

bool uct_selection_has_device(uct_selection_t *selection, uct_device_kind_t kind,
                              const char *device)
{
    char names[128] = " all ";

    strcat(strncat(names, device, UCT_MAX_DEVICE_NAME), " ");
    return kind != UCT_DEVICE_NET || uct_list_allows(selection->config.net, names);
}

ucs_status_t uct_domains_open(const ucs_config_t *config, uct_domain_list_t *list)
{
    uct_selection_t selection;
    ucs_status_t status = ucs_config_fill(config, uct_select_options, &selection.config);

    list->count = 0;
    for (const uct_transport_t *const *t = uct_transports(); *t != NULL && status == UCS_OK; t++) {
        status = (*t)->domains_open(&selection, config, list);
    }
    if (status == UCS_OK && list->count == 0) {
        ucs_error("no transport is left: check UCX_TLS and UCX_NET_DEVICES");
        status = UCS_ERR_NO_DEVICE;
    }
    if (status != UCS_OK) {
        uct_domains_close(list);
    }
    return status;
}
