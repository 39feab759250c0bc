/* The signal handlers that the user may ask for. Without that, none is installed. */
#ifndef UCS_DEBUG_SIGNALS_H_
#define UCS_DEBUG_SIGNALS_H_

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

/* Whether UCX_DEBUG_SIGNO is being caught. */
bool ucs_debug_dump_enabled(void);

/* How often it has arrived. A worker prints its state when it sees this change. */
unsigned ucs_debug_dump_requests(void);

/* Counts this signal from now on. */
void ucs_debug_dump_on(int signo);

END_C_DECLS

#endif
