/* For runtimes, such as Java's, that need some signals for themselves. */

#ifndef UCS_DEBUG_H_
#define UCS_DEBUG_H_

#include <ucs/sys/compiler_def.h>

UCS_API_BEGIN

/* Undo UCX_HANDLE_ERRORS for one signal, or for all. */
void ucs_debug_disable_signal(int signum);
void ucs_debug_disable_signals(void);

UCS_API_END

#endif
