#include "device.h"

#include <errno.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>

typedef struct {
    struct nlmsghdr header;
    struct rtmsg route;
    char attributes[1024];
} ucs_route_message_t;

/* Returns the address's length in bits. */
static uint8_t ucs_route_add_address(ucs_route_message_t *message, uint16_t type,
                                     const ucs_sockaddr_t *address)
{
    size_t length;
    const uint8_t *ip       = ucs_sockaddr_ip(address, &length);
    struct rtattr attribute = {(uint16_t)RTA_LENGTH(length), type};
    char *end =
        message->attributes + message->header.nlmsg_len - NLMSG_LENGTH(sizeof(struct rtmsg));

    memcpy(end, &attribute, sizeof(attribute));
    memcpy(end + sizeof(attribute), ip, length);
    message->header.nlmsg_len += attribute.rta_len;
    return (uint8_t)(8 * length);
}

unsigned ucs_device_route(const ucs_sockaddr_t *to, const ucs_sockaddr_t *from)
{
    ucs_route_message_t message = {
        .header = {NLMSG_LENGTH(sizeof(struct rtmsg)), RTM_GETROUTE, NLM_F_REQUEST},
        .route  = {.rtm_family = (uint8_t)to->any.sa_family}};
    int fd         = ucs_socket_open(AF_NETLINK, SOCK_RAW);
    ssize_t length = -1;
    uint32_t index = 0;
    struct rtattr attribute;

    if (fd < 0) {
        return 0;
    }
    message.route.rtm_dst_len = ucs_route_add_address(&message, RTA_DST, to);
    message.route.rtm_src_len = from == NULL ? 0 : ucs_route_add_address(&message, RTA_SRC, from);
    if (ucs_socket_send_all(fd, &message, message.header.nlmsg_len)) {
        length = recv(fd, &message, sizeof(message), 0); /* the kernel answers inside the send */
    }
    ucs_socket_close(fd);
    length -= (ssize_t)offsetof(ucs_route_message_t, attributes);
    for (ssize_t at = 0; message.header.nlmsg_type == RTM_NEWROUTE &&
                         at + (ssize_t)RTA_LENGTH(sizeof(index)) <= length;
         at += ucs_max(RTA_ALIGN(attribute.rta_len), sizeof(attribute))) {
        memcpy(&attribute, message.attributes + at, sizeof(attribute));
        if (attribute.rta_type == RTA_OIF) {
            memcpy(&index, message.attributes + at + sizeof(attribute), sizeof(index));
        }
    }
    return index;
}

void ucs_device_default(char *name)
{
    FILE *file = fopen("/proc/net/route", "re");
    bool found = false;
    char line[256];
    char destination[9];

    while (file != NULL && !found && fgets(line, sizeof(line), file) != NULL) {
        found = sscanf(line, "%15s %8s", name, destination) == 2 &&
                strcmp(destination, "00000000") == 0;
    }
    if (file != NULL) {
        fclose(file);
    }
    if (!found) {
        *name = '\0';
    }
}

bool ucs_device_is_down(int socket, const char *name)
{
    struct ifreq request = {0};

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
    if (ioctl(socket, SIOCGIFFLAGS, &request) != 0) {
        return errno == ENODEV;
    }
    return !(request.ifr_flags & IFF_UP) || !(request.ifr_flags & IFF_RUNNING);
}

static bool ucs_device_ask_driver(int socket, const char *name, void *command)
{
    struct ifreq request = {0};

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
    request.ifr_data = command;
    return ioctl(socket, SIOCETHTOOL, &request) == 0;
}

/* A virtual device makes its speed up. */
unsigned ucs_device_megabits(const char *name)
{
    struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
    int fd                      = ucs_socket_open(AF_INET, SOCK_DGRAM);
    uint32_t speed              = 0;

    if (fd >= 0) {
        if (!ucs_device_is_virtual(fd, name) && ucs_device_ask_driver(fd, name, &settings)) {
            speed = (uint32_t)settings.speed_hi << 16 | settings.speed;
        }
        ucs_socket_close(fd);
    }
    return speed == (uint32_t)SPEED_UNKNOWN || speed == UINT16_MAX ? 0 : speed;
}

bool ucs_device_is_virtual(int socket, const char *name)
{
    static const char *const drivers[] = {"veth", "netkit", "bridge", "tun", "dummy"};
    struct ethtool_drvinfo info        = {.cmd = ETHTOOL_GDRVINFO};

    if (!ucs_device_ask_driver(socket, name, &info)) {
        return false;
    }
    for (size_t i = 0; i < ucs_array_size(drivers); i++) {
        if (strcmp(info.driver, drivers[i]) == 0) {
            return true;
        }
    }
    return false;
}
