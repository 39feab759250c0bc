/* Which transports and devices the user allows. */
#include <ucs/debug/log.h>
#include <ucs/settings/values.h>
#include <uct/api/uct.h>

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UCT_SELECT_OPTIONS(X) \
    X(string, tls, "TLS", "all", \
      "Transports to use, such as rc,sm,self, or after a ^ those not to use. Stock UCX's names " \
      "and aliases all work.") \
    X(string, net_devices, "NET_DEVICES", "all", \
      "Network devices to use, such as mlx5_0:1,eth0, or after a ^ those not to use.") \
    X(string, shm_devices, "SHM_DEVICES", "all", \
      "The same for shared memory, whose one device is memory.") \
    X(string, self_devices, "SELF_DEVICES", "all", "The same for a worker's sends to itself.") \
    X(flag, warn, "WARN_INVALID_CONFIG", "y", \
      "Warn of a transport or device that is asked for and missing.")

UCS_OPTIONS_DECLARE(uct_select, UCT_SELECT_OPTIONS);
UCS_OPTIONS_DEFINE(uct_select, UCT_SELECT_OPTIONS);

#define UCT_MAX_ITEM 128

struct uct_selection {
    uct_select_config_t config;
    char net_devices[2048]; /* that exist, each with a blank behind it */
};

/* What a name brings in, and what it takes away after a ^. */
static const struct {
    const char *names;
    const char *allows;
    const char *denies;
} uct_aliases[] = {
    {"self", "self", "self"},
    {"tcp", "tcp", "tcp"},
    {"sm shm", "posix sysv cma", "posix sysv cma"},
    {"mm", "posix sysv", "posix sysv"},
    {"posix", "posix", "posix"},
    {"sysv", "sysv", "sysv"},
    {"xpmem", "posix sysv", ""},
    {"cma", "cma", "cma"},
    {"knem", "cma", ""},
    {"ib", "rc_verbs ud_verbs srd", "rc_verbs rc_mlx5 ud_verbs ud_mlx5 dc_mlx5 srd"},
    {"rc", "rc_verbs", "rc_verbs rc_mlx5"},
    {"rc_v rc_verbs", "rc_verbs", "rc_verbs"},
    {"rc_x rc_mlx5", "rc_verbs", "rc_mlx5"},
    {"srd efa", "srd", "srd"},
    {"ud", "ud_verbs srd", "ud_verbs ud_mlx5"},
    {"ud_v ud_verbs", "ud_verbs srd", "ud_verbs"},
    {"ud_x ud_mlx5", "ud_verbs srd", "ud_mlx5"},
    /* The second name gives UD its rails. */
    {"dc dc_x dc_mlx5", "ud_verbs dc_mlx5 srd", "dc_mlx5"},
    {"cuda cuda_copy cuda_ipc gdr_copy rocm rocm_copy rocm_ipc rocm_gdr ze ze_copy ze_ipc gga "
     "gga_mlx5 rc_gda gaudi_gdr ugni ugni_rdma ugni_smsg ugni_udt sockcm rdmacm cm",
     "", ""},
};

/* A ^ before the first item negates the whole list; a later one, that item. */
static bool uct_list_is_denial(const char *list)
{
    return list[strspn(list, " \t")] == '^';
}

static bool uct_list_next(const char *list, const char **cursor, char *item, bool *is_denial)
{
    if (!ucs_list_next_item(cursor, ',', item, UCT_MAX_ITEM)) {
        return false;
    }
    size_t skip = strspn(item, "^\\ \t");
    *is_denial  = *item == '^' || uct_list_is_denial(list);
    memmove(item, item + skip, strlen(item + skip) + 1);
    return true;
}

static bool uct_next_transport_name(const char *list, const char **cursor, char *name,
                                    bool *is_denial)
{
    bool is_found = uct_list_next(list, cursor, name, is_denial);

    if (is_found) {
        name[strcspn(name, ":")] = '\0';
    }
    return is_found;
}

/* The transports that a name stands for; a name that is no alias stands for itself. */
static const char *uct_alias_expand(const char *name, bool is_denial)
{
    for (size_t i = 0; i < ucs_array_size(uct_aliases); i++) {
        if (ucs_word_index(uct_aliases[i].names, name) >= 0) {
            return is_denial ? uct_aliases[i].denies : uct_aliases[i].allows;
        }
    }
    return name;
}

static bool uct_list_names_transport(const char *list, const char *transport, bool as_denial)
{
    char name[UCT_MAX_ITEM];
    bool is_denial;

    for (const char *next = list; uct_next_transport_name(list, &next, name, &is_denial);) {
        if (is_denial == as_denial &&
            (strcasecmp(name, "all") == 0 ||
             ucs_word_index(uct_alias_expand(name, is_denial), transport) >= 0)) {
            return true;
        }
    }
    return false;
}

bool uct_selection_has_transport(uct_selection_t *selection, const char *transport)
{
    const char *list = selection->config.tls;
    /* Users deny one of stock UCX's two RC or UD transports in order to get the other. */
    const char *other = strcmp(transport, "rc_verbs") == 0   ? "rc_mlx5"
                        : strcmp(transport, "ud_verbs") == 0 ? "ud_mlx5"
                                                             : transport;
    bool is_denied    = uct_list_names_transport(list, transport, true) &&
                     uct_list_names_transport(list, other, true);

    /* It is never had by default, since RC decides then. */
    if (strcmp(transport, "dc_mlx5") == 0 && uct_list_is_denial(list)) {
        return false;
    }
    return !is_denied &&
           (uct_list_is_denial(list) || uct_list_names_transport(list, transport, false));
}

/* A pattern is a glob, or has one range of numbers, as in mlx5_[8-11]:1. The port is optional. */
static bool uct_device_matches(const char *pattern, const char *device)
{
    const char *open = strchr(pattern, '[');
    size_t length    = strlen(pattern);
    char *end        = NULL;
    char *rest       = NULL;

    if (open != NULL && strncasecmp(pattern, device, (size_t)(open - pattern)) == 0) {
        unsigned long first  = strtoul(open + 1, &end, 10);
        unsigned long last   = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        unsigned long number = strtoul(device + (open - pattern), &rest, 10);
        if (*end == ']' && rest != device + (open - pattern)) {
            return number >= first && number <= last &&
                   (strcasecmp(end + 1, rest) == 0 || (end[1] == '\0' && *rest == ':'));
        }
    }
    return strcasecmp(pattern, "all") == 0 || fnmatch(pattern, device, FNM_CASEFOLD) == 0 ||
           (strncasecmp(pattern, device, length) == 0 && device[length] == ':');
}

bool uct_selection_has_device(uct_selection_t *selection, uct_device_kind_t kind,
                              const char *device)
{
    const char *list = kind == UCT_DEVICE_NET   ? selection->config.net_devices
                       : kind == UCT_DEVICE_SHM ? selection->config.shm_devices
                                                : selection->config.self_devices;
    size_t used      = strlen(selection->net_devices);
    bool is_allowed  = uct_list_is_denial(list);
    char pattern[UCT_MAX_ITEM];
    bool is_denial;

    if (kind == UCT_DEVICE_NET && ucs_word_index(selection->net_devices, device) < 0) {
        snprintf(selection->net_devices + used, sizeof(selection->net_devices) - used, "%s ",
                 device);
    }
    for (const char *next = list; uct_list_next(list, &next, pattern, &is_denial);) {
        if (uct_device_matches(pattern, device)) {
            if (is_denial) {
                return false;
            }
            is_allowed = true;
        }
    }
    return is_allowed;
}

static bool uct_domains_offer(const uct_domain_list_t *list, const char *transports)
{
    for (unsigned i = 0; i < list->count; i++) {
        for (unsigned j = 0; j < list->domains[i]->num_resources; j++) {
            if (ucs_word_index(transports, list->domains[i]->resources[j].transport) >= 0) {
                return true;
            }
        }
    }
    return false;
}

static void uct_warn_of_transport(const char *origin, const char *name, bool is_known)
{
    char alias[UCT_MAX_ITEM];
    char nearest[UCT_MAX_ITEM] = "";
    unsigned best              = 3;

    for (size_t i = 0; i < ucs_array_size(uct_aliases) && !is_known; i++) {
        for (const char *next = uct_aliases[i].names;
             ucs_list_next_item(&next, ' ', alias, sizeof(alias));) {
            if (ucs_edit_distance(alias, name) < best) {
                best = ucs_edit_distance(alias, name);
                memcpy(nearest, alias, sizeof(alias));
            }
        }
    }
    if (is_known) {
        ucs_warn_distinct(
            "%stransport '%s' of UCX_TLS has no device here: ucx_info -d lists those that do",
            origin, name);
    } else {
        ucs_warn_distinct("%s'%s' in UCX_TLS is no transport%s%s: use self, sm, tcp, rc, ud or srd",
                          origin, name, *nearest != '\0' ? ", did you mean " : "", nearest);
    }
}

static void uct_review_transports(const char *origin, const char *tls,
                                  const uct_domain_list_t *list)
{
    char name[UCT_MAX_ITEM];
    bool is_denial;

    for (const char *next = tls; uct_next_transport_name(tls, &next, name, &is_denial);) {
        const char *transports = uct_alias_expand(name, false);
        bool is_known          = transports != name;
        if (*transports != '\0' && strcasecmp(name, "all") != 0 &&
            !uct_domains_offer(list, transports) &&
            (!is_known || (!is_denial && strcmp(transports, "cma") != 0))) {
            uct_warn_of_transport(origin, name, is_known);
        }
    }
}

static void uct_review_devices(const char *origin, const char *wanted, const char *present)
{
    char name[UCT_MAX_ITEM];
    char device[UCT_MAX_ITEM];
    bool is_denial;

    for (const char *next = wanted;
         *present != '\0' && uct_list_next(wanted, &next, name, &is_denial);) {
        bool is_found = is_denial || *name == '\0';
        for (const char *known = present;
             !is_found && ucs_list_next_item(&known, ' ', device, sizeof(device));) {
            is_found = uct_device_matches(name, device);
        }
        if (!is_found) {
            ucs_warn_distinct("%sdevice '%s' of UCX_NET_DEVICES is not available; these are: %s",
                              origin, name, present);
        }
    }
}

ucs_status_t uct_domains_open(const ucs_config_t *config, uct_domain_list_t *list)
{
    uct_selection_t selection;
    ucs_status_t status = ucs_config_fill(config, uct_select_options, &selection.config);

    list->count              = 0;
    selection.net_devices[0] = '\0';
    for (const uct_transport_t *const *t = uct_transports(); *t != NULL && status == UCS_OK; t++) {
        status = (*t)->domains_open(&selection, config, list);
    }
    if (status == UCS_OK && selection.config.warn) {
        uct_review_transports(ucs_config_origin(config, "TLS"), selection.config.tls, list);
        uct_review_devices(ucs_config_origin(config, "NET_DEVICES"), selection.config.net_devices,
                           selection.net_devices);
    }
    if (status == UCS_OK && list->count == 0) {
        ucs_error("UCX_TLS='%s' and UCX_NET_DEVICES='%s' leave no transport: see ucx_info -d",
                  selection.config.tls, selection.config.net_devices);
        status = UCS_ERR_NO_DEVICE;
    }
    if (status != UCS_OK) {
        uct_domains_close(list);
    }
    return status;
}
