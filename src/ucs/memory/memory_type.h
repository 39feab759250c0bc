/* Kinds of memory that the API can name. */

#ifndef UCS_MEMORY_MEMORY_TYPE_H
#define UCS_MEMORY_MEMORY_TYPE_H

#include <ucs/sys/compiler_def.h>

typedef enum ucs_memory_type {
    UCS_MEMORY_TYPE_HOST,
    UCS_MEMORY_TYPE_CUDA,
    UCS_MEMORY_TYPE_CUDA_MANAGED,
    UCS_MEMORY_TYPE_ROCM,
    UCS_MEMORY_TYPE_ROCM_MANAGED,
    UCS_MEMORY_TYPE_RDMA,
    UCS_MEMORY_TYPE_ZE_HOST,
    UCS_MEMORY_TYPE_ZE_DEVICE,
    UCS_MEMORY_TYPE_ZE_MANAGED,
    UCS_MEMORY_TYPE_GAUDI,
    UCS_MEMORY_TYPE_LAST,

    /* "Find out for me". The value is 5 in binaries built against UCX 1.13. */
    UCS_MEMORY_TYPE_UNKNOWN = UCS_MEMORY_TYPE_LAST
} ucs_memory_type_t;

/* UCX's number for a PCI device. Laneway numbers none. */
typedef uint8_t ucs_sys_device_t;
#define UCS_SYS_DEVICE_ID_UNKNOWN UINT8_MAX

/* Static, so that a program that links libucp alone has it too. */
static const char *const ucs_memory_type_names[UCS_MEMORY_TYPE_LAST + 1] UCS_V_UNUSED = {
    "host",    "cuda",      "cuda-managed", "rocm",  "rocm-managed", "rdma",
    "ze-host", "ze-device", "ze-managed",   "gaudi", "unknown"};

#endif
