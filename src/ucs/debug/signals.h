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

/* Prints a backtrace on this signal, and then passes it to its earlier handler. */
void ucs_debug_backtrace_on(int signo);

/* Gives the signal back to that handler, unless somebody else has taken it since. */
void ucs_debug_backtrace_off(int signo);

/* For a text such as SIGHUP, HUP or 1; -1 if it names no signal that can be caught. */
int ucs_signal_number(const char *text);

END_C_DECLS

#endif
