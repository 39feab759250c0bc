/* The library asks the driver what kind of memory an address is, so there is no cache to feed. */

#ifndef UCS_MEMTYPE_CACHE_H_
#define UCS_MEMTYPE_CACHE_H_

#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

UCS_API_BEGIN

typedef struct ucs_memory_info {
    ucs_memory_type_t type;
    ucs_sys_device_t sys_dev;
    void *base_address;
    size_t alloc_length;
    uint8_t mem_flags;
} ucs_memory_info_t;

/* UCS_ERR_UNSUPPORTED, which is how UCX says that its cache is off. */
ucs_status_t ucs_memtype_cache_lookup(const void *address, size_t size, ucs_memory_info_t *info);

/* No effect. UCX 1.22 takes memory flags as well; this serves callers of either age. */
void ucs_memtype_cache_update(const void *address, size_t size, ucs_memory_type_t type,
                              ucs_sys_device_t sys_dev, ...);

UCS_API_END

#endif
