/* Telling hosts apart. */

#ifndef UCS_UID_H
#define UCS_UID_H

#include <ucs/sys/compiler_def.h>

UCS_API_BEGIN

/* Equal for the processes on one running kernel. */
uint64_t ucs_get_system_id(void);

UCS_API_END

#endif
