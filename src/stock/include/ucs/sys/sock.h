/* Socket addresses as text. */

#ifndef UCS_SOCKET_H
#define UCS_SOCKET_H

#include <ucs/sys/compiler_def.h>

#include <sys/socket.h>

UCS_API_BEGIN

/* Writes ADDRESS:PORT to `buffer`, and returns it. */
const char *ucs_sockaddr_str(const struct sockaddr *address, char *buffer, size_t size);

UCS_API_END

#endif
