#ifndef UCS_TIME_CLOCK_H_
#define UCS_TIME_CLOCK_H_

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

/* Nanoseconds, as a span or on the monotonic clock. */
typedef uint64_t ucs_time_t;

#define UCS_USEC       ((ucs_time_t)1000)
#define UCS_MSEC       (1000 * UCS_USEC)
#define UCS_SEC        (1000 * UCS_MSEC)
#define UCS_TIME_NEVER UINT64_MAX

/* The library's only clock. It has a file to itself so that a simulation can wrap it when linking.
 */
ucs_time_t ucs_time_now(void);

END_C_DECLS

#endif
