/* Choosing the IP addresses of this host that workers listen on. */
#include "tcp.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>
#include <ucs/net/device.h>

#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each costs every worker a descriptor, and room in its address. */
#define UCT_TCP_MAX_ADDRESSES 16

#define UCT_TCP_USUAL_MEGABITS 25000 /* of a device that does not say, as in a cloud */

UCS_OPTIONS_DEFINE(uct_tcp, UCT_TCP_OPTIONS);

typedef struct {
    const struct ifaddrs *entry;
    ucs_sockaddr_t address;
    size_t place; /* in the kernel's list */
    int family_rank;
    unsigned demerit;
} uct_tcp_candidate_t;

typedef struct {
    uct_tcp_config_t config;
    uct_tcp_candidate_t *candidates;
    size_t num_candidates;
    uct_tcp_ip_t *ips;
    size_t num_ips;
} uct_tcp_survey_t;

bool uct_tcp_is_link_local(const ucs_sockaddr_t *address)
{
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

static ucs_sockaddr_t uct_tcp_sockaddr(const struct sockaddr *address)
{
    ucs_sockaddr_t copy = {.v6 = {.sin6_family = address->sa_family}};

    memcpy(&copy, address, ucs_sockaddr_size(&copy));
    return copy;
}

static uct_tcp_ip_t uct_tcp_ip(const ucs_sockaddr_t *address)
{
    uct_tcp_ip_t ip = {.bytes = {[10] = 0xff, [11] = 0xff}};
    size_t length;
    const uint8_t *bytes = ucs_sockaddr_ip(address, &length);

    memcpy(ip.bytes + sizeof(ip.bytes) - length, bytes, length);
    return ip;
}

static int uct_tcp_compare_ips(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(uct_tcp_ip_t));
}

bool uct_tcp_is_ours(const uct_tcp_domain_t *domain, const ucs_sockaddr_t *address)
{
    uct_tcp_ip_t ip = uct_tcp_ip(address);

    return ucs_sockaddr_is_loopback(address) ||
           bsearch(&ip, domain->host_ips, domain->num_host_ips, sizeof(ip), uct_tcp_compare_ips);
}

/* The family's place in a list such as "inet,inet6", or -1. */
static int uct_tcp_family_rank(const char *families, int family)
{
    const char *name = family == AF_INET ? "inet" : "inet6";

    for (int rank = 0; *families != '\0'; rank++) {
        families += strspn(families, ", ");
        size_t length = strcspn(families, ", ");
        if (length == strlen(name) && strncasecmp(families, name, length) == 0) {
            return rank;
        }
        families += length;
    }
    return -1;
}

static int uct_tcp_by_place(const void *left, const void *right)
{
    const uct_tcp_candidate_t *a = left, *b = right;

    return (a->place > b->place) - (a->place < b->place);
}

static int uct_tcp_by_demerit(const void *left, const void *right)
{
    const uct_tcp_candidate_t *a = left, *b = right;

    return a->demerit != b->demerit ? (int)a->demerit - (int)b->demerit : uct_tcp_by_place(a, b);
}

/* Each device's addresses in a row, the best first. */
static int uct_tcp_by_device(const void *left, const void *right)
{
    const uct_tcp_candidate_t *a = left, *b = right;
    int order = strcmp(a->entry->ifa_name, b->entry->ifa_name);

    order = order != 0 ? order
                       : uct_tcp_is_link_local(&a->address) - uct_tcp_is_link_local(&b->address);
    order = order != 0 ? order : a->family_rank - b->family_rank;
    return order != 0 ? order : uct_tcp_by_place(a, b);
}

static void uct_tcp_survey_sort(uct_tcp_survey_t *survey, int (*order)(const void *, const void *))
{
    qsort(survey->candidates, survey->num_candidates, sizeof(*survey->candidates), order);
}

static void uct_tcp_survey_take(uct_tcp_survey_t *survey, const struct ifaddrs *all,
                                uct_selection_t *selection)
{
    for (const struct ifaddrs *entry = all; entry != NULL; entry = entry->ifa_next) {
        int family = entry->ifa_addr == NULL ? AF_UNSPEC : entry->ifa_addr->sa_family;
        if (family != AF_INET && family != AF_INET6) {
            continue;
        }
        uct_tcp_candidate_t candidate  = {entry, uct_tcp_sockaddr(entry->ifa_addr), survey->num_ips,
                                          uct_tcp_family_rank(survey->config.families, family), 0};
        survey->ips[survey->num_ips++] = uct_tcp_ip(&candidate.address);
        if ((entry->ifa_flags & IFF_UP) && (entry->ifa_flags & IFF_RUNNING) &&
            candidate.family_rank >= 0 &&
            uct_selection_has_device(selection, UCT_DEVICE_NET, entry->ifa_name)) {
            survey->candidates[survey->num_candidates++] = candidate;
        }
    }
    qsort(survey->ips, survey->num_ips, sizeof(*survey->ips), uct_tcp_compare_ips);
}

/* A device is used with its first address of each family. Loopback needs only one family, and a
 * link-local address serves only where there is no other. */
static void uct_tcp_survey_drop_duplicates(uct_tcp_survey_t *survey)
{
    size_t count = 0;

    uct_tcp_survey_sort(survey, uct_tcp_by_device);
    for (size_t i = 0; i < survey->num_candidates; i++) {
        const uct_tcp_candidate_t *next = &survey->candidates[i];
        const uct_tcp_candidate_t *last = &survey->candidates[count > 0 ? count - 1 : 0];
        if (count == 0 || strcmp(next->entry->ifa_name, last->entry->ifa_name) != 0 ||
            (next->family_rank != last->family_rank && !uct_tcp_is_link_local(&next->address) &&
             !(next->entry->ifa_flags & IFF_LOOPBACK))) {
            survey->candidates[count++] = *next;
        }
    }
    survey->num_candidates = count;
}

/* Keeps those that are most likely to lead to a peer. */
static void uct_tcp_survey_limit(uct_tcp_survey_t *survey, size_t limit)
{
    int fd = ucs_socket_open(survey->candidates->address.any.sa_family, SOCK_DGRAM);
    char gateway[IF_NAMESIZE];

    ucs_device_default(gateway);
    for (size_t i = 0; i < survey->num_candidates; i++) {
        uct_tcp_candidate_t *candidate = &survey->candidates[i];
        const char *name               = candidate->entry->ifa_name;
        unsigned kind                  = (candidate->entry->ifa_flags & IFF_LOOPBACK) ? 0
                                         : uct_tcp_is_link_local(&candidate->address) ? 4
                                         : strcmp(name, gateway) == 0                 ? 1
                                         : ucs_device_is_virtual(fd, name)            ? 3
                                                                                      : 2;
        candidate->demerit             = 2 * kind + (candidate->family_rank > 0);
    }
    if (fd >= 0) {
        ucs_socket_close(fd);
    }
    uct_tcp_survey_sort(survey, uct_tcp_by_demerit);
    ucs_diag("TCP uses %zu of this host's %zu addresses, and none from %s on: choose others with "
             "UCX_NET_DEVICES",
             limit, survey->num_candidates, survey->candidates[limit].entry->ifa_name);
    survey->num_candidates = limit;
}

static ucs_status_t uct_tcp_domain_open(const uct_tcp_survey_t *survey,
                                        const uct_tcp_candidate_t *candidate,
                                        uct_domain_list_t *list)
{
    const struct ifaddrs *entry = candidate->entry;
    size_t ips_size             = survey->num_ips * sizeof(*survey->ips);
    uct_tcp_domain_t *domain    = calloc(1, sizeof(*domain) + ips_size);
    size_t length;

    if (domain == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_domain_init(&domain->super, &uct_tcp_transport);
    domain->super.resources     = &domain->resource;
    domain->super.num_resources = 1;
    domain->resource.transport  = "tcp";
    snprintf(domain->resource.device, sizeof(domain->resource.device), "%s", entry->ifa_name);
    snprintf(domain->device.name, sizeof(domain->device.name), "%s", entry->ifa_name);
    domain->device.index = (entry->ifa_flags & IFF_LOOPBACK) ? 0 : if_nametoindex(entry->ifa_name);
    domain->device.address  = candidate->address;
    domain->config          = survey->config;
    domain->family_rank     = candidate->family_rank;
    domain->net_namespace   = ucs_namespace_id(UCS_NAMESPACE_NET);
    domain->host_ips        = memcpy(domain + 1, survey->ips, ips_size);
    domain->num_host_ips    = survey->num_ips;
    unsigned megabits       = domain->device.index == 0 ? 0 : ucs_device_megabits(entry->ifa_name);
    domain->device.megabits = megabits != 0 ? megabits : UCT_TCP_USUAL_MEGABITS;
    if (entry->ifa_netmask != NULL) {
        ucs_sockaddr_t mask = uct_tcp_sockaddr(entry->ifa_netmask);
        for (const uint8_t *bytes = ucs_sockaddr_ip(&mask, &length); length-- > 0;) {
            domain->device.prefix_bits += __builtin_popcount(bytes[length]);
        }
    }
    return uct_domain_append(list, &domain->super);
}

static ucs_status_t uct_tcp_survey_open_domains(uct_tcp_survey_t *survey, uct_domain_list_t *list)
{
    size_t limit        = ucs_min(UCT_TCP_MAX_ADDRESSES, UCT_MAX_DOMAINS - list->count);
    ucs_status_t status = UCS_OK;

    uct_tcp_survey_drop_duplicates(survey);
    if (survey->num_candidates > limit) {
        uct_tcp_survey_limit(survey, limit);
    }
    uct_tcp_survey_sort(survey, uct_tcp_by_place);
    for (size_t i = 0; i < survey->num_candidates && status == UCS_OK; i++) {
        status = uct_tcp_domain_open(survey, &survey->candidates[i], list);
    }
    return status;
}

ucs_status_t uct_tcp_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                  uct_domain_list_t *list)
{
    uct_tcp_survey_t survey = {0};
    ucs_status_t status     = ucs_config_fill(config, uct_tcp_options, &survey.config);
    struct ifaddrs *all;
    size_t count = 1;

    if (status != UCS_OK || !uct_selection_has_transport(selection, "tcp")) {
        return status;
    }
    if (survey.config.outage == UCS_OPTION_AUTO) {
        survey.config.outage = 15 * 60 * UCS_SEC;
    }
    if (survey.config.descriptor_wait == UCS_OPTION_AUTO) {
        survey.config.descriptor_wait = 10 * UCS_SEC;
    }
    if (getifaddrs(&all) != 0) {
        ucs_warn("TCP is left out, since the network devices cannot be listed: %s",
                 strerror(errno));
        return UCS_OK;
    }
    for (const struct ifaddrs *entry = all; entry != NULL; entry = entry->ifa_next) {
        count++;
    }
    survey.candidates = calloc(count, sizeof(*survey.candidates));
    survey.ips        = calloc(count, sizeof(*survey.ips));
    status            = UCS_ERR_NO_MEMORY;
    if (survey.candidates != NULL && survey.ips != NULL) {
        uct_tcp_survey_take(&survey, all, selection);
        status = uct_tcp_survey_open_domains(&survey, list);
    }
    free(survey.candidates);
    free(survey.ips);
    freeifaddrs(all);
    return status;
}

void uct_tcp_domain_close(uct_domain_t *domain)
{
    free(domain);
}
