/* What the kernel knows of IP devices and routes. None of this sends a packet. */
#ifndef UCS_NET_DEVICE_H_
#define UCS_NET_DEVICE_H_

#include "socket.h"

BEGIN_C_DECLS

/* The index of the device through which packets to `to` leave, or 0 if none is known.
 * `from` may be NULL. */
unsigned ucs_device_route(const ucs_sockaddr_t *to, const ucs_sockaddr_t *from);

/* The name of a device with an IPv4 default route, in IF_NAMESIZE bytes; empty if there is none. */
void ucs_device_default(char *name);

/* The link's speed in Mbit/s, or 0 if it is not known. */
unsigned ucs_device_megabits(const char *name);

/* These two ask through any IP socket. The first is true of a device that has lost its link, or was
 * switched off or removed; the second of the kinds that hosts of containers have by the hundred. */
bool ucs_device_is_down(int socket, const char *name);
bool ucs_device_is_virtual(int socket, const char *name);

END_C_DECLS

#endif
