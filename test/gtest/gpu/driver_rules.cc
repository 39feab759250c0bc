// The software driver must be as strict as it says, or the tests on it prove little.
#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>

using namespace test;

#define RULE(name) \
    static void rule_##name(); \
    TEST(SoftwareDriver, name) \
    { \
        SKIP_ON_A_REAL_GPU(); \
        run_on_gpu(rule_##name); \
    } \
    static void rule_##name()

static void expect_violation(const char *text, const std::function<void()> &body)
{
    CapturedOutput output;
    EXPECT_EQ(CUDA_SIM_VIOLATION, run_in_child([&] {
                  start_cuda();
                  body();
              }));
    EXPECT_TRUE(contains(output.text(), text));
}

static void *new_stream()
{
    void *stream = nullptr;
    REQUIRE_CU(cuStreamCreate(&stream, 1));
    return stream;
}

static char *allocate(size_t size)
{
    char *address = nullptr;
    REQUIRE_CU(cuMemAlloc_v2(&address, size));
    return address;
}

static uint64_t attribute(int which, const void *address)
{
    uint64_t value = 0;
    void *place    = &value;
    REQUIRE_CU(cuPointerGetAttributes(1, &which, &place, address));
    return value;
}

// Holds 8 MiB that start with a 7, and frees them when it is told to.
static void export_memory(const Channel &parent)
{
    cu_handle_t handle;
    start_cuda();
    char *address = allocate(8 * MiB);
    REQUIRE_CU(cuMemcpy(address, "\7", 1));
    REQUIRE_CU(cuCtxSynchronize());
    REQUIRE_CU(cuIpcGetMemHandle(&handle, address));
    parent.send({handle.bytes, handle.bytes + sizeof(handle)});
    parent.await();
    REQUIRE_CU(cuMemFree_v2(address));
    parent.notify();
    parent.await();
}

static cu_handle_t receive_handle(const Channel &exporter)
{
    cu_handle_t handle;
    memcpy(&handle, exporter.receive().data(), sizeof(handle));
    return handle;
}

RULE(TheCpuCannotTouchDeviceMemory)
{
    int ends[2];
    start_cuda();
    REQUIRE(pipe(ends) == 0);
    EXPECT_EQ(-1, write(ends[1], allocate(8), 8));
    EXPECT_EQ(EFAULT, errno);
}

RULE(ACopyReadsAndWritesOnlyAtItsEndAndStreamsOvertake)
{
    start_cuda();
    GpuBuffer source(Kind::pinned, Bytes{1}), slow(Kind::device, 1), fast(Kind::device, 1);
    void *first = new_stream(), *second = new_stream();
    REQUIRE_CU(cuMemcpyAsync(slow.data, source.data, 1, first));
    REQUIRE_CU(cuMemcpyAsync(fast.data, source.data, 1, second));
    EXPECT_EQ(CU_NOT_READY, cuStreamQuery(second));
    while (cuStreamQuery(second) != CU_OK) {
    }
    EXPECT_EQ(Bytes{1}, fast.contents());
    EXPECT_EQ(Bytes{0}, slow.contents());
    *source.data = 2;
    REQUIRE_CU(cuStreamSynchronize(first));
    EXPECT_EQ(Bytes{2}, slow.contents());
}

RULE(ABatchIsUnorderedAndASynchronousCopyMayReturnEarly)
{
    start_cuda();
    GpuBuffer source(Kind::pinned, {1, 2}), target(Kind::device, 1), seen(Kind::pinned, 1);
    void *stream = new_stream(), *targets[] = {target.data, target.data};
    void *sources[] = {source.data, source.data + 1};
    size_t sizes[] = {1, 1}, first = 0;
    int attributes[6] = {1};
    REQUIRE_CU(cuMemcpyBatchAsync_v2(targets, sources, sizes, 2, attributes, &first, 1, stream));
    REQUIRE_CU(cuStreamSynchronize(stream));
    REQUIRE_CU(cuMemcpy(target.data, "\3", 1));
    REQUIRE_CU(cuMemcpyAsync(seen.data, target.data, 1, stream));
    REQUIRE_CU(cuStreamSynchronize(stream));
    EXPECT_EQ(1, *seen.data);
}

RULE(CallsFailBeforeInitInAForkedChildAndWithoutAContext)
{
    int count;
    char *address;
    load_driver();
    EXPECT_EQ(CU_NOT_INITIALIZED, cuDeviceGetCount(&count));
    start_cuda();
    EXPECT_EQ(0, run_in_child([] { EXPECT_EQ(CU_NOT_INITIALIZED, cuInit(0)); }));
    std::thread([&] { EXPECT_EQ(CU_INVALID_CONTEXT, cuMemAlloc_v2(&address, 8)); }).join();
}

RULE(StreamsAndEventsBelongToAContextAndEndWithIt)
{
    expect_violation("has been destroyed", [] {
        void *stream = new_stream();
        REQUIRE_CU(cuDevicePrimaryCtxReset_v2(0));
        cuStreamQuery(stream);
    });
    start_cuda();
    void *stream = new_stream(), *event = nullptr;
    start_cuda(1);
    REQUIRE_CU(cuEventCreate(&event, 0));
    EXPECT_EQ(CU_INVALID_HANDLE, cuEventRecord(event, stream));
}

RULE(AFreedAddressIsReusedWithANewIdAndSmallOnesShareABlock)
{
    start_cuda();
    char *first = allocate(100), *second = allocate(100);
    uint64_t id = attribute(7, first);
    EXPECT_EQ(attribute(20, first), attribute(20, second));
    REQUIRE_CU(cuMemFree_v2(first));
    EXPECT_EQ(0u, attribute(2, first));
    EXPECT_EQ(first, allocate(100));
    EXPECT_NE(id, attribute(7, first));
}

RULE(OnlyPlainAllocationsHaveHandlesAndNotForTheirOwner)
{
    cu_handle_t handle;
    char *base = nullptr;
    start_cuda();
    for (Kind kind : {Kind::managed, Kind::pool, Kind::pieces, Kind::device}) {
        GpuBuffer buffer(kind, 64);
        REQUIRE_CU(cuMemGetAddressRange_v2(&base, nullptr, buffer.data));
        EXPECT_EQ(kind == Kind::device, cuIpcGetMemHandle(&handle, base) == CU_OK);
    }
    EXPECT_EQ(CU_INVALID_CONTEXT, cuIpcOpenMemHandle_v2(&base, handle, 1));
}

RULE(AStaleMappingShowsOldBytesAndKeepsItsMemory)
{
    Child exporter(export_memory);
    cu_handle_t handle = receive_handle(exporter);
    char *mapped = nullptr, *again = nullptr, byte = 0;
    setenv("CUDA_SIM_MIB", "12", 1);
    start_cuda();
    REQUIRE_CU(cuIpcOpenMemHandle_v2(&mapped, handle, 1));
    REQUIRE_CU(cuIpcOpenMemHandle_v2(&again, handle, 1));
    EXPECT_EQ(mapped, again);
    REQUIRE_CU(cuIpcCloseMemHandle(again));
    exporter.notify();
    exporter.await();
    EXPECT_EQ(CU_INVALID_HANDLE, cuIpcOpenMemHandle_v2(&again, handle, 1));
    REQUIRE_CU(cuMemcpy(&byte, mapped, 1));
    EXPECT_EQ(7, byte);
    EXPECT_EQ(CU_OUT_OF_MEMORY, cuMemAlloc_v2(&again, 8 * MiB));
    REQUIRE_CU(cuIpcCloseMemHandle(mapped));
    EXPECT_EQ(CU_OK, cuMemAlloc_v2(&again, 8 * MiB));
}

RULE(OrdinalsDifferPeerAccessCanBeRefusedAndADeadOwnerCannotBeOpened)
{
    Child exporter(export_memory);
    cu_handle_t handle = receive_handle(exporter);
    char *mapped       = nullptr;
    setenv("CUDA_SIM_FIRST_DEVICE", "1", 1);
    setenv("CUDA_SIM_PEER_ACCESS", "0", 1);
    start_cuda(0);
    EXPECT_EQ(CU_NO_PEER_ACCESS, cuIpcOpenMemHandle_v2(&mapped, handle, 1));
    start_cuda(1);
    EXPECT_EQ(CU_OK, cuIpcOpenMemHandle_v2(&mapped, handle, 1));
    exporter.kill();
    EXPECT_EQ(CU_INVALID_HANDLE, cuIpcOpenMemHandle_v2(&mapped, handle, 1));
}

RULE(PiecesAreSeparateCanBeReplacedAndNeedAHandleType)
{
    start_cuda();
    GpuBuffer shared(Kind::pieces, pattern(64)), hidden(Kind::private_pieces, 64);
    uint64_t id = attribute(7, shared.data + 63);
    EXPECT_NE(id, attribute(7, shared.data));
    shared.replace_piece(1);
    EXPECT_NE(id, attribute(7, shared.data + 63));
    EXPECT_EQ(0, shared.contents()[63]);
    for (const GpuBuffer *buffer : {&shared, &hidden}) {
        void *handle = nullptr;
        int fd;
        REQUIRE_CU(cuMemRetainAllocationHandle(&handle, buffer->data));
        EXPECT_EQ(buffer == &shared, cuMemExportToShareableHandle(&fd, handle, 1, 0) == CU_OK);
        REQUIRE_CU(cuMemRelease(handle));
    }
}

RULE(ADmabufNeedsWholePagesAndCanBeAbsent)
{
    size_t page = getpagesize();
    char byte   = 0;
    int fd      = -1;
    start_cuda();
    char *address = allocate(4 * page);
    REQUIRE_CU(cuMemcpy(address + page, "\7", 1));
    REQUIRE_CU(cuCtxSynchronize());
    EXPECT_EQ(CU_INVALID_VALUE, cuMemGetHandleForAddressRange(&fd, address + 8, page, 1, 0));
    REQUIRE_CU(cuMemGetHandleForAddressRange(&fd, address + page, page, 1, 0));
    EXPECT_TRUE(read(fd, &byte, 1) == 1 && byte == 7);
    setenv("CUDA_SIM_DMABUF", "0", 1);
    EXPECT_EQ(CU_NOT_SUPPORTED, cuMemGetHandleForAddressRange(&fd, address, page, 1, 0));
}

RULE(RegisteredMemoryMustNeitherOverlapNorBeUnmapped)
{
    expect_violation("has been unmapped", [] {
        void *pages = mmap(nullptr, MiB, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE_CU(cuMemHostRegister_v2(pages, MiB, 0));
        REQUIRE(cuMemHostRegister_v2(static_cast<char *>(pages) + 8, 8, 0) ==
                CU_ALREADY_REGISTERED);
        munmap(pages, MiB);
        cuMemHostUnregister(pages);
    });
}

RULE(WaitingCallsAreFlaggedInAHurryAndAnyInAHostFunction)
{
    expect_violation("cuMemFree_v2 may wait", [] {
        cudaSimHurry(1);
        cuMemFree_v2(allocate(8));
    });
    expect_violation("default stream may wait", [] {
        cudaSimHurry(1);
        cuStreamQuery(nullptr);
    });
    expect_violation("a host function called cuInit", [] {
        cuLaunchHostFunc(
            new_stream(), [](void *) { cuInit(0); }, nullptr);
        sleep(patience());
    });
}

RULE(AnUnsafeCallBreaksACaptureUnlessItsThreadIsRelaxed)
{
    start_cuda();
    void *captured = new_stream(), *other = new_stream(), *graph = nullptr;
    for (int mode : {0, 2}) {
        REQUIRE_CU(cuStreamBeginCapture_v2(captured, 0));
        std::thread([=]() mutable {
            cuThreadExchangeStreamCaptureMode(&mode);
            cuStreamSynchronize(other);
        }).join();
        EXPECT_EQ(mode == 0 ? CU_CAPTURE_INVALIDATED : CU_OK, cuStreamEndCapture(captured, &graph));
    }
}

RULE(CallsAreCountedAndCanFailAndLeaksAreReported)
{
    expect_violation("leaked at exit: 1 streams", [] {
        setenv("CUDA_SIM_LEAKS", "1", 1);
        new_stream();
        exit(0);
    });
    int count;
    start_cuda();
    cudaSimFail("cuDeviceGetCount", 1, 1);
    for (int expected : {CU_OK, CU_UNKNOWN, CU_OK}) {
        EXPECT_EQ(expected, cuDeviceGetCount(&count));
    }
    EXPECT_EQ(3, cudaSimCalls("cuDeviceGetCount"));
}
