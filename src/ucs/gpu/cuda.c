/* CUDA's driver API. The few declarations are our own, so that building needs no toolkit. */
#include "gpu.h"

#include <ucs/debug/log.h>

#include <dlfcn.h>
#include <string.h>
#include <sys/eventfd.h>

enum {
    CU_NOT_READY = 600,

    CU_POINTER_CONTEXT       = 1,
    CU_POINTER_MEMORY_TYPE   = 2,
    CU_POINTER_SYNC_MEMOPS   = 6,
    CU_POINTER_BUFFER_ID     = 7,
    CU_POINTER_IS_MANAGED    = 8,
    CU_POINTER_DEVICE        = 9,
    CU_POINTER_HAS_IPC       = 10,
    CU_POINTER_RANGE_START   = 11,
    CU_POINTER_RANGE_SIZE    = 12,
    CU_POINTER_HANDLE_TYPES  = 14,
    CU_POINTER_POOL          = 17,
    CU_POINTER_BLOCK_ID      = 20,
    CU_DEVICE_WRITE_ORDERING = 118,
    CU_DEVICE_HAS_DMABUF     = 124,

    CU_MEMORY_DEVICE       = 2,
    CU_CAPTURE_RELAXED     = 2,
    CU_STREAM_NON_BLOCKING = 1,
    CU_EVENT_NO_TIMING     = 2,
    CU_ATTACH_GLOBAL       = 1,
    CU_HOST_PORTABLE       = 1,
    CU_IPC_ENABLE_PEER     = 1,
    CU_HANDLE_POSIX_FD     = 1,
    CU_RANGE_DMABUF        = 1,
    CU_LOCATION_DEVICE     = 1,
    CU_ACCESS_READ_WRITE   = 3,
    CU_SOURCE_IN_ORDER     = 1,
    CU_ORDERED_FOR_OWNER   = 100
};

typedef struct {
    char bytes[UCS_GPU_HANDLE_SIZE];
} cu_ipc_handle_t;

typedef struct {
    int location_type;
    int device;
    int flags;
} cu_access_t;

typedef struct {
    int source_order;
    int hints[4];
    unsigned flags;
} cu_copy_attributes_t;

/* Name, version suffix, whether CUDA 11.3 has it, and parameters. A plain name is the oldest ABI.
 */
#define CU_FUNCTIONS(X) \
    X(GetErrorName, , true, int, const char **) \
    X(PointerGetAttributes, , true, unsigned, const int *, void **, uint64_t) \
    X(PointerSetAttribute, , true, const void *, int, uint64_t) \
    X(DeviceGetAttribute, , true, int *, int, int) \
    X(DevicePrimaryCtxGetState, , true, int, unsigned *, int *) \
    X(DevicePrimaryCtxRetain, , true, void **, int) \
    X(DevicePrimaryCtxRelease, _v2, true, int) \
    X(CtxGetCurrent, , true, void **) \
    X(CtxGetDevice, , true, int *) \
    X(CtxPushCurrent, _v2, true, void *) \
    X(CtxPopCurrent, _v2, true, void **) \
    X(ThreadExchangeStreamCaptureMode, , true, int *) \
    X(StreamCreate, , true, void **, unsigned) \
    X(StreamSynchronize, , true, void *) \
    X(StreamDestroy, _v2, true, void *) \
    X(EventCreate, , true, void **, unsigned) \
    X(EventRecord, , true, void *, void *) \
    X(EventQuery, , true, void *) \
    X(EventSynchronize, , true, void *) \
    X(EventDestroy, _v2, true, void *) \
    X(LaunchHostFunc, , true, void *, void (*)(void *), void *) \
    X(MemHostAlloc, , true, void **, size_t, unsigned) \
    X(MemAlloc, _v2, true, void **, size_t) \
    X(MemAllocManaged, , true, void **, size_t, unsigned) \
    X(MemFree, _v2, true, void *) \
    X(MemFreeHost, , true, void *) \
    X(MemcpyAsync, , true, void *, void *, size_t, void *) \
    X(MemcpyBatchAsync, _v2, false, void **, void **, size_t *, size_t, cu_copy_attributes_t *, \
      size_t *, size_t, void *) \
    X(MemGetAddressRange, _v2, true, uint64_t *, uint64_t *, uint64_t) \
    X(IpcGetMemHandle, , true, void *, uint64_t) \
    X(IpcOpenMemHandle, _v2, true, uint64_t *, cu_ipc_handle_t, unsigned) \
    X(IpcCloseMemHandle, , true, uint64_t) \
    X(MemRetainAllocationHandle, , true, uint64_t *, uint64_t) \
    X(MemExportToShareableHandle, , true, void *, uint64_t, int, uint64_t) \
    X(MemImportFromShareableHandle, , true, uint64_t *, void *, int) \
    X(MemRelease, , true, uint64_t) \
    X(MemAddressReserve, , true, uint64_t *, size_t, size_t, uint64_t, uint64_t) \
    X(MemAddressFree, , true, uint64_t, size_t) \
    X(MemMap, , true, uint64_t, size_t, size_t, uint64_t, uint64_t) \
    X(MemUnmap, , true, uint64_t, size_t) \
    X(MemSetAccess, , true, uint64_t, size_t, const cu_access_t *, size_t) \
    X(MemGetHandleForAddressRange, , false, void *, uint64_t, size_t, int, uint64_t) \
    X(FlushGPUDirectRDMAWrites, , true, int, int)

#define CU_DECLARE(name, suffix, is_needed, ...) int (*name)(__VA_ARGS__);

static struct {
    CU_FUNCTIONS(CU_DECLARE)
    const char *missing;
} cu;

static const char *ucs_cuda_error_name(int result)
{
    const char *name = NULL;

    return cu.GetErrorName(result, &name) == 0 ? name : "an unknown error";
}

static ucs_status_t ucs_cuda_check(int result, const char *call)
{
    if (result != 0) {
        ucs_log_distinct(UCS_LOG_LEVEL_ERROR, "cu%s failed: %s", call, ucs_cuda_error_name(result));
    }
    return result == 0 ? UCS_OK : UCS_ERR_IO_ERROR;
}

static bool ucs_cuda_succeeds(int result, const char *call)
{
    if (result != 0) {
        ucs_log_distinct(UCS_LOG_LEVEL_DIAG, "cu%s failed: %s", call, ucs_cuda_error_name(result));
    }
    return result == 0;
}

/* The first fails an operation; after the second there is another way. */
#define CU_CALL(name, ...) ucs_cuda_check(cu.name(__VA_ARGS__), #name)
#define CU_TRY(name, ...)  ucs_cuda_succeeds(cu.name(__VA_ARGS__), #name)

#define CU_RESOLVE(name, suffix, is_needed, ...) \
    cu.name = dlsym(library, "cu" #name #suffix); \
    missing = cu.name == NULL && (is_needed) ? "cu" #name #suffix : missing;

static bool ucs_cuda_bind(void *library)
{
    const char *missing = NULL;

    CU_FUNCTIONS(CU_RESOLVE)
    cu.missing = missing;
    return cu.PointerGetAttributes != NULL;
}

static bool ucs_cuda_is_usable(void)
{
    if (cu.missing != NULL) {
        ucs_log_distinct(UCS_LOG_LEVEL_ERROR,
                         "CUDA memory cannot be served, since libcuda.so.1 has no %s: install "
                         "NVIDIA's driver 470 or later",
                         cu.missing);
    }
    return cu.missing == NULL;
}

static uint64_t ucs_cuda_attribute(int attribute, uint64_t address)
{
    uint64_t value = 0;

    return cu.PointerGetAttributes(1, &attribute, (void *[]){&value}, address) == 0 ? value : 0;
}

static bool ucs_cuda_detect(const void *address, ucs_gpu_memory_t *memory)
{
    static const int asked[] = {
        CU_POINTER_MEMORY_TYPE, CU_POINTER_IS_MANAGED, CU_POINTER_CONTEXT,
        CU_POINTER_BUFFER_ID,   CU_POINTER_DEVICE,     CU_POINTER_HAS_IPC,
        CU_POINTER_RANGE_START, CU_POINTER_RANGE_SIZE, CU_POINTER_SYNC_MEMOPS};
    unsigned type = 0, is_managed = 0, has_ipc = 0, is_synchronous = 0;
    void *answers[] = {&type,    &is_managed,   &memory->context, &memory->id,    &memory->device,
                       &has_ipc, &memory->base, &memory->size,    &is_synchronous};
    uint64_t where  = (uintptr_t)address;

    if (cu.PointerGetAttributes(ucs_array_size(asked), asked, answers, where) != 0 ||
        (type != CU_MEMORY_DEVICE && !is_managed)) {
        return false;
    }
    memory->type    = is_managed ? UCS_MEMORY_TYPE_CUDA_MANAGED : UCS_MEMORY_TYPE_CUDA;
    memory->sharing = is_managed ? UCS_GPU_SHARING_NONE
                      : has_ipc  ? UCS_GPU_SHARING_HANDLE
                      : (ucs_cuda_attribute(CU_POINTER_HANDLE_TYPES, where) & CU_HANDLE_POSIX_FD) &&
                              ucs_cuda_attribute(CU_POINTER_POOL, where) == 0
                          ? UCS_GPU_SHARING_PIECES
                          : UCS_GPU_SHARING_NONE;
    /* Or the application's cudaMemcpy may return before the bytes are there for us to send. */
    if (has_ipc && !is_synchronous && cu.missing == NULL) {
        is_synchronous = 1;
        CU_TRY(PointerSetAttribute, &is_synchronous, CU_POINTER_SYNC_MEMOPS, where);
    }
    return true;
}

static uint64_t ucs_cuda_id_of(const void *address)
{
    return ucs_cuda_attribute(CU_POINTER_BUFFER_ID, (uintptr_t)address);
}

/* Retaining an inactive primary context would make it. The application's reference keeps it. */
static void *ucs_cuda_context_of(int device)
{
    void *context = NULL;
    unsigned flags;
    int current, is_active;

    if (!ucs_cuda_is_usable()) {
        return NULL;
    }
    if (cu.CtxGetCurrent(&context) == 0 && context != NULL && cu.CtxGetDevice(&current) == 0 &&
        (device < 0 || device == current)) {
        return context;
    }
    if (device >= 0 && cu.DevicePrimaryCtxGetState(device, &flags, &is_active) == 0 && is_active &&
        cu.DevicePrimaryCtxRetain(&context, device) == 0) {
        cu.DevicePrimaryCtxRelease(device);
        return context;
    }
    return NULL;
}

static ucs_status_t ucs_cuda_enter(void *context, int *saved)
{
    ucs_status_t status =
        ucs_cuda_is_usable() ? CU_CALL(CtxPushCurrent, context) : UCS_ERR_UNSUPPORTED;

    *saved = CU_CAPTURE_RELAXED;
    if (status == UCS_OK) {
        cu.ThreadExchangeStreamCaptureMode(saved);
    }
    return status;
}

static void ucs_cuda_leave(int saved)
{
    void *context;

    cu.ThreadExchangeStreamCaptureMode(&saved);
    cu.CtxPopCurrent(&context);
}

static ucs_status_t ucs_cuda_stream_open(void **stream)
{
    return CU_CALL(StreamCreate, stream, CU_STREAM_NON_BLOCKING);
}

static void ucs_cuda_stream_close(void *stream)
{
    cu.StreamSynchronize(stream);
    cu.StreamDestroy(stream);
}

static ucs_status_t ucs_cuda_event_open(void **event)
{
    return CU_CALL(EventCreate, event, CU_EVENT_NO_TIMING);
}

static void ucs_cuda_event_close(void *event)
{
    cu.EventDestroy(event);
}

static ucs_status_t ucs_cuda_pinned_alloc(size_t size, void **address)
{
    return CU_CALL(MemHostAlloc, address, size, CU_HOST_PORTABLE);
}

static void ucs_cuda_pinned_free(void *address)
{
    cu.MemFreeHost(address);
}

static ucs_status_t ucs_cuda_alloc(ucs_memory_type_t type, size_t size, void **address)
{
    ucs_status_t status = type == UCS_MEMORY_TYPE_CUDA
                              ? CU_CALL(MemAlloc, address, size)
                              : CU_CALL(MemAllocManaged, address, size, CU_ATTACH_GLOBAL);

    return status == UCS_OK ? UCS_OK : UCS_ERR_NO_MEMORY;
}

static void ucs_cuda_free(void *address)
{
    CU_TRY(MemFree, address);
}

static ucs_status_t ucs_cuda_copy(void *stream, void **targets, void **sources, size_t *sizes,
                                  size_t count)
{
    cu_copy_attributes_t attributes = {CU_SOURCE_IN_ORDER};
    ucs_status_t status             = UCS_OK;
    size_t first                    = 0;

    if (count > 1 && cu.MemcpyBatchAsync != NULL &&
        CU_TRY(MemcpyBatchAsync, targets, sources, sizes, count, &attributes, &first, 1, stream)) {
        return UCS_OK;
    }
    for (size_t i = 0; i < count && status == UCS_OK; i++) {
        status = CU_CALL(MemcpyAsync, targets[i], sources[i], sizes[i], stream);
    }
    return status;
}

/* Without its event, the work must end here: its buffers are about to be given back. */
static ucs_status_t ucs_cuda_record(void *stream, void *event)
{
    ucs_status_t status = CU_CALL(EventRecord, event, stream);

    if (status != UCS_OK) {
        cu.StreamSynchronize(stream);
    }
    return status;
}

static ucs_status_t ucs_cuda_test(void *event, bool waits)
{
    int result = waits ? cu.EventSynchronize(event) : cu.EventQuery(event);

    return result == CU_NOT_READY
               ? UCS_INPROGRESS
               : ucs_cuda_check(result, waits ? "EventSynchronize" : "EventQuery");
}

static void ucs_cuda_on_reached(void *eventfd)
{
    eventfd_write((int)(intptr_t)eventfd, 1);
}

static ucs_status_t ucs_cuda_signal(void *stream, int eventfd)
{
    return CU_TRY(LaunchHostFunc, stream, ucs_cuda_on_reached, (void *)(intptr_t)eventfd)
               ? UCS_OK
               : UCS_ERR_IO_ERROR;
}

static bool ucs_cuda_piece_of(uint64_t address, ucs_gpu_piece_t *piece)
{
    piece->id = ucs_cuda_attribute(CU_POINTER_BUFFER_ID, address) ^
                ucs_cuda_attribute(CU_POINTER_BLOCK_ID, address) << 32;
    return CU_TRY(MemGetAddressRange, &piece->base, &piece->size, address);
}

static bool ucs_cuda_export_handle(uint64_t base, void *handle)
{
    return CU_TRY(IpcGetMemHandle, handle, base);
}

static int ucs_cuda_export_piece(uint64_t base)
{
    uint64_t handle;
    int fd = -1;

    if (CU_TRY(MemRetainAllocationHandle, &handle, base)) {
        fd = CU_TRY(MemExportToShareableHandle, &fd, handle, CU_HANDLE_POSIX_FD, 0) ? fd : -1;
        cu.MemRelease(handle);
    }
    return fd;
}

static int ucs_cuda_device_attribute(int attribute, int device)
{
    int value;

    return cu.DeviceGetAttribute(&value, attribute, device) == 0 ? value : 0;
}

static int ucs_cuda_export_dmabuf(int device, uint64_t base, uint64_t size)
{
    int fd;

    return cu.MemGetHandleForAddressRange != NULL &&
                   ucs_cuda_device_attribute(CU_DEVICE_HAS_DMABUF, device) &&
                   CU_TRY(MemGetHandleForAddressRange, &fd, base, size, CU_RANGE_DMABUF, 0)
               ? fd
               : -1;
}

static void ucs_cuda_see_dma_writes(int device)
{
    if (ucs_cuda_device_attribute(CU_DEVICE_WRITE_ORDERING, device) < CU_ORDERED_FOR_OWNER) {
        CU_TRY(FlushGPUDirectRDMAWrites, 0, CU_ORDERED_FOR_OWNER);
    }
}

static uint64_t ucs_cuda_import_handle(const void *bytes)
{
    cu_ipc_handle_t handle;
    uint64_t address;

    memcpy(&handle, bytes, sizeof(handle));
    return CU_TRY(IpcOpenMemHandle, &address, handle, CU_IPC_ENABLE_PEER) ? address : 0;
}

static void ucs_cuda_close_handle(uint64_t address)
{
    CU_TRY(IpcCloseMemHandle, address);
}

static void ucs_cuda_close_pieces(const ucs_gpu_mosaic_t *mosaic)
{
    uint64_t address = mosaic->address;

    for (unsigned i = 0; i < mosaic->mapped; address += mosaic->sizes[i++]) {
        CU_TRY(MemUnmap, address, mosaic->sizes[i]);
    }
    CU_TRY(MemAddressFree, mosaic->address, mosaic->size);
}

static bool ucs_cuda_map_piece(int descriptor, uint64_t address, uint64_t size)
{
    uint64_t handle;

    if (!CU_TRY(MemImportFromShareableHandle, &handle, (void *)(intptr_t)descriptor,
                CU_HANDLE_POSIX_FD)) {
        return false;
    }
    bool is_mapped = CU_TRY(MemMap, address, size, 0, handle, 0);
    cu.MemRelease(handle);
    return is_mapped;
}

static bool ucs_cuda_import_pieces(ucs_gpu_mosaic_t *mosaic, const int *descriptors)
{
    cu_access_t access = {CU_LOCATION_DEVICE, 0, CU_ACCESS_READ_WRITE};
    uint64_t address;

    if (!CU_TRY(CtxGetDevice, &access.device) ||
        !CU_TRY(MemAddressReserve, &address, mosaic->size, 0, 0, 0)) {
        return false;
    }
    mosaic->address = address;
    while (
        mosaic->mapped < mosaic->count &&
        ucs_cuda_map_piece(descriptors[mosaic->mapped], address, mosaic->sizes[mosaic->mapped])) {
        address += mosaic->sizes[mosaic->mapped++];
    }
    return mosaic->mapped == mosaic->count &&
           CU_TRY(MemSetAccess, mosaic->address, mosaic->size, &access, 1);
}

const ucs_gpu_kind_t ucs_gpu_cuda = {
    .name           = "cuda",
    .library        = "libcuda.so.1",
    .device_files   = "/dev/nvidiactl /proc/driver/nvidia /dev/dxg /dev/nvmap",
    .types          = UCS_BIT(UCS_MEMORY_TYPE_CUDA) | UCS_BIT(UCS_MEMORY_TYPE_CUDA_MANAGED),
    .bind           = ucs_cuda_bind,
    .detect         = ucs_cuda_detect,
    .id_of          = ucs_cuda_id_of,
    .context_of     = ucs_cuda_context_of,
    .enter          = ucs_cuda_enter,
    .leave          = ucs_cuda_leave,
    .stream_open    = ucs_cuda_stream_open,
    .stream_close   = ucs_cuda_stream_close,
    .event_open     = ucs_cuda_event_open,
    .event_close    = ucs_cuda_event_close,
    .pinned_alloc   = ucs_cuda_pinned_alloc,
    .pinned_free    = ucs_cuda_pinned_free,
    .alloc          = ucs_cuda_alloc,
    .free           = ucs_cuda_free,
    .copy           = ucs_cuda_copy,
    .record         = ucs_cuda_record,
    .test           = ucs_cuda_test,
    .signal         = ucs_cuda_signal,
    .piece_of       = ucs_cuda_piece_of,
    .export_handle  = ucs_cuda_export_handle,
    .export_piece   = ucs_cuda_export_piece,
    .export_dmabuf  = ucs_cuda_export_dmabuf,
    .see_dma_writes = ucs_cuda_see_dma_writes,
    .import_handle  = ucs_cuda_import_handle,
    .import_pieces  = ucs_cuda_import_pieces,
    .close_handle   = ucs_cuda_close_handle,
    .close_pieces   = ucs_cuda_close_pieces,
};
