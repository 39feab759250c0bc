#include <stock/core/services.h>
#include <stock/include/ucs/sys/sock.h>
#include <stock/include/ucs/sys/string.h>

#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

ucs_status_t ucs_str_to_memunits(const char *text, void *dest)
{
    uint64_t value;

    if (!ucp_laneway_services.parse_size(text, &value)) {
        return UCS_ERR_INVALID_PARAM;
    }
    *(size_t *)dest = value; /* our inf and auto have UCX's values */
    return UCS_OK;
}

char *ucs_memunits_to_str(size_t value, char *buffer, size_t size)
{
    static const char *const units[] = {"", "K", "M", "G", "T"};
    size_t unit                      = 0;

    if (value >= UCS_MEMUNITS_AUTO) {
        return ucs_strncpy_safe(buffer, value == UCS_MEMUNITS_INF ? "inf" : "auto", size);
    }
    for (; value != 0 && value % UCS_KIB == 0 && unit + 1 < ucs_array_size(units); unit++) {
        value /= UCS_KIB;
    }
    snprintf(buffer, size, "%zu%s", value, units[unit]);
    return buffer;
}

const char *ucs_memunits_range_str(size_t first, size_t last, char *buffer, size_t size)
{
    char low[24];
    char high[24];

    if (first == last) {
        return ucs_memunits_to_str(first, buffer, size);
    }
    snprintf(buffer, size, "%s..%s", ucs_memunits_to_str(first, low, sizeof(low)),
             ucs_memunits_to_str(last, high, sizeof(high)));
    return buffer;
}

char *ucs_strncpy_safe(char *dest, const char *source, size_t size)
{
    if (size > 0) {
        *(char *)mempcpy(dest, source, strnlen(source, size - 1)) = '\0';
    }
    return dest;
}

ssize_t ucs_string_find_in_list(const char *text, const char **list, int case_sensitive)
{
    for (ssize_t i = 0; list[i] != NULL; i++) {
        if ((case_sensitive ? strcmp : strcasecmp)(text, list[i]) == 0) {
            return i;
        }
    }
    return -1;
}

const char *ucs_sockaddr_str(const struct sockaddr *address, char *buffer, size_t size)
{
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];

    if (address == NULL) {
        return ucs_strncpy_safe(buffer, "<null>", size);
    }
    socklen_t length =
        address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
    if ((address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
        getnameinfo(address, length, host, sizeof(host), port, sizeof(port),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
        snprintf(buffer, size, "<address family %d>", address->sa_family);
    } else {
        snprintf(buffer, size, "%s:%s", host, port);
    }
    return buffer;
}
