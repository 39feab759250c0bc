/* Services that UCX can run without, and that we always do: each answers as UCX does when it is
 * off. The profiler and asynchronous contexts have no header, so nothing new comes to need them. */
#include "report.h"

#include <stock/include/ucs/debug/memtrack.h>
#include <stock/include/ucs/memory/memtype_cache.h>

ucs_status_t ucs_memtype_cache_lookup(const void *address, size_t size, ucs_memory_info_t *info)
{
    return UCS_ERR_UNSUPPORTED;
}

void ucs_memtype_cache_update(const void *address, size_t size, ucs_memory_type_t type,
                              ucs_sys_device_t sys_dev, ...)
{
}

void ucs_memtrack_allocated(void *pointer, size_t size, const char *name)
{
}

void ucs_memtrack_releasing(void *pointer)
{
}

UCS_API_BEGIN

ucs_status_t ucs_profile_init(unsigned mode, const char *file, size_t max_size, void **context_p)
{
    *context_p = NULL;
    if (mode != 0) {
        stock_error("Laneway has no profiler: leave PROFILE_MODE empty, and use perf");
        return UCS_ERR_UNSUPPORTED;
    }
    return UCS_OK;
}

void ucs_profile_cleanup(void *context)
{
}

/* These serve UCT's data path only. */
ucs_status_t ucs_async_context_create(int mode, void **context_p)
{
    return UCS_ERR_UNSUPPORTED;
}

void ucs_async_context_destroy(void *context)
{
}

UCS_API_END
