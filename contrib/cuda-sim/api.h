/* The calls of the software driver: CUDA's, under their exported names, and its own for tests. */
#ifndef CUDA_SIM_API_H_
#define CUDA_SIM_API_H_

#include <stddef.h>
#include <stdint.h>

enum {
    CU_OK,
    CU_INVALID_VALUE,
    CU_OUT_OF_MEMORY,
    CU_NOT_INITIALIZED,
    CU_INVALID_DEVICE      = 101,
    CU_INVALID_CONTEXT     = 201,
    CU_ALREADY_MAPPED      = 208,
    CU_NO_PEER_ACCESS      = 217,
    CU_INVALID_HANDLE      = 400,
    CU_NOT_FOUND           = 500,
    CU_NOT_READY           = 600,
    CU_ALREADY_REGISTERED  = 712,
    CU_NOT_REGISTERED      = 713,
    CU_NOT_SUPPORTED       = 801,
    CU_CAPTURE_UNSUPPORTED = 900,
    CU_CAPTURE_INVALIDATED = 901,
    CU_UNKNOWN             = 999
};

typedef struct {
    char bytes[64];
} cu_handle_t;

typedef struct {
    int location_type; /* 1 is a device */
    int device;
    int flags; /* 3 is read and write */
} cu_access_t;

typedef struct {
    int type;         /* 1 */
    int handle_types; /* 1 is a POSIX descriptor */
    int location_type;
    int device;
    void *windows;
    unsigned char compression;
    unsigned char is_rdma_capable;
    unsigned char reserved[6];
} cu_properties_t;

/* A device address is 64 bits, and passed as a pointer is. */
#define CUDA_CALLS(X) \
    X(cuInit, unsigned) \
    X(cuDriverGetVersion, int *) \
    X(cuGetErrorName, int, const char **) \
    X(cuDeviceGet, int *, int) \
    X(cuDeviceGetCount, int *) \
    X(cuDeviceGetName, char *, int, int) \
    X(cuDeviceGetPCIBusId, char *, int, int) \
    X(cuDeviceGetAttribute, int *, int, int) \
    X(cuDeviceCanAccessPeer, int *, int, int) \
    X(cuDevicePrimaryCtxGetState, int, unsigned *, int *) \
    X(cuDevicePrimaryCtxRetain, void **, int) \
    X(cuDevicePrimaryCtxRelease_v2, int) \
    X(cuDevicePrimaryCtxReset_v2, int) \
    X(cuCtxCreate_v2, void **, unsigned, int) \
    X(cuCtxDestroy_v2, void *) \
    X(cuCtxGetCurrent, void **) \
    X(cuCtxSetCurrent, void *) \
    X(cuCtxGetDevice, int *) \
    X(cuCtxPushCurrent_v2, void *) \
    X(cuCtxPopCurrent_v2, void **) \
    X(cuCtxSynchronize, void) \
    X(cuPointerGetAttribute, void *, int, const void *) \
    X(cuPointerGetAttributes, unsigned, const int *, void **, const void *) \
    X(cuPointerSetAttribute, const void *, int, const void *) \
    X(cuMemGetInfo_v2, size_t *, size_t *) \
    X(cuMemGetAddressRange_v2, char **, size_t *, const void *) \
    X(cuMemAlloc_v2, char **, size_t) \
    X(cuMemAllocManaged, char **, size_t, unsigned) \
    X(cuMemAllocAsync, char **, size_t, void *) \
    X(cuMemFree_v2, void *) \
    X(cuMemHostAlloc, char **, size_t, unsigned) \
    X(cuMemFreeHost, void *) \
    X(cuMemHostRegister_v2, void *, size_t, unsigned) \
    X(cuMemHostUnregister, void *) \
    X(cuMemPoolGetAccess, int *, void *, const void *) \
    X(cuIpcGetMemHandle, cu_handle_t *, const void *) \
    X(cuIpcOpenMemHandle_v2, char **, cu_handle_t, unsigned) \
    X(cuIpcCloseMemHandle, void *) \
    X(cuIpcGetEventHandle, cu_handle_t *, void *) \
    X(cuMemCreate, void **, size_t, const cu_properties_t *, uint64_t) \
    X(cuMemRelease, void *) \
    X(cuMemRetainAllocationHandle, void **, const void *) \
    X(cuMemGetAllocationPropertiesFromHandle, cu_properties_t *, void *) \
    X(cuMemExportToShareableHandle, int *, void *, int, uint64_t) \
    X(cuMemImportFromShareableHandle, void **, intptr_t, int) \
    X(cuMemAddressReserve, char **, size_t, size_t, void *, uint64_t) \
    X(cuMemAddressFree, void *, size_t) \
    X(cuMemMap, char *, size_t, size_t, void *, uint64_t) \
    X(cuMemUnmap, char *, size_t) \
    X(cuMemSetAccess, char *, size_t, const cu_access_t *, size_t) \
    X(cuMemGetAccess, uint64_t *, const void *, const void *) \
    X(cuMemGetHandleForAddressRange, int *, const char *, size_t, int, uint64_t) \
    X(cuFlushGPUDirectRDMAWrites, int, int) \
    X(cuMemcpy, void *, const void *, size_t) \
    X(cuMemcpyAsync, void *, const void *, size_t, void *) \
    X(cuMemcpyBatchAsync_v2, void **, void **, size_t *, size_t, const int *, size_t *, size_t, \
      void *) \
    X(cuStreamCreate, void **, unsigned) \
    X(cuStreamDestroy_v2, void *) \
    X(cuStreamQuery, void *) \
    X(cuStreamSynchronize, void *) \
    X(cuStreamBeginCapture_v2, void *, int) \
    X(cuStreamEndCapture, void *, void **) \
    X(cuThreadExchangeStreamCaptureMode, int *) \
    X(cuLaunchHostFunc, void *, void (*)(void *), void *) \
    X(cuEventCreate, void **, unsigned) \
    X(cuEventDestroy_v2, void *) \
    X(cuEventRecord, void *, void *) \
    X(cuEventQuery, void *) \
    X(cuEventSynchronize, void *)

/* Calls  how often a call was made, or with NULL any
 * Fail   makes a call fail `count` times, after `skip` more successes
 * Hold   while set, work ends only for one who waits for it
 * Hurry  while set, this thread must make no call that may wait for kernels
 * Live   how many there are of "streams", "events", "contexts", "imports" or "pinned" bytes */
#define CUDA_SIM_CALLS(X) \
    X(cudaSimCalls, const char *) \
    X(cudaSimFail, const char *, int, int) \
    X(cudaSimHold, int) \
    X(cudaSimHurry, int) \
    X(cudaSimLive, const char *)

/* The exit status of a process that has broken a rule. */
#define CUDA_SIM_VIOLATION 86

#endif
