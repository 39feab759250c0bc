/* How many threads may use an object. */

#ifndef UCS_TYPE_THREAD_MODE_H
#define UCS_TYPE_THREAD_MODE_H

#include <ucs/sys/compiler_def.h>

typedef enum {
    UCS_THREAD_MODE_SINGLE,     /* one thread, always the same */
    UCS_THREAD_MODE_SERIALIZED, /* any thread, one at a time; the caller does the locking */
    UCS_THREAD_MODE_MULTI,      /* any threads at once */
    UCS_THREAD_MODE_LAST
} ucs_thread_mode_t;

UCS_API_BEGIN

/* In libucs. */
extern const char *ucs_thread_mode_names[];

UCS_API_END

#endif
