#ifndef UCS_HOST_RANDOM_H_
#define UCS_HOST_RANDOM_H_

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

/* 64 unguessable bits, never 0. The library's only source of ids and secrets; it has a file to
 * itself so that a simulation can wrap it when linking. */
uint64_t ucs_random(void);

END_C_DECLS

#endif
