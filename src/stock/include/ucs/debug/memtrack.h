/* Named allocations. As in a release build of UCX, nothing keeps count of them. */

#ifndef UCS_MEMTRACK_H_
#define UCS_MEMTRACK_H_

#include <ucs/sys/compiler_def.h>

UCS_API_BEGIN

void *ucs_malloc(size_t size, const char *name);
void ucs_free(void *pointer);

void ucs_memtrack_allocated(void *pointer, size_t size, const char *name);
void ucs_memtrack_releasing(void *pointer);

UCS_API_END

#endif
