#include "device.h"

#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>

extern "C" __attribute__((weak)) int __lsan_do_recoverable_leak_check(); // NOLINT

namespace test
{

#define DEFINE_CALL(name, ...) int (*name)(__VA_ARGS__);
CUDA_CALLS(DEFINE_CALL)
CUDA_SIM_CALLS(DEFINE_CALL)

bool gpu_is_real()
{
    const char *which = getenv("LANEWAY_TEST_GPU");
    return which != nullptr && strcmp(which, "real") == 0;
}

static std::string software_driver_folder()
{
    return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "contrib/cuda-sim/.libs";
}

void load_driver()
{
    std::string folder = gpu_is_real() ? "" : software_driver_folder() + "/";
    void *driver       = dlopen((folder + "libcuda.so.1").c_str(), RTLD_NOW);
    if (driver == nullptr) {
        throw std::runtime_error(dlerror());
    }
#define RESOLVE_CALL(name, ...) name = reinterpret_cast<decltype(name)>(dlsym(driver, #name));
    CUDA_CALLS(RESOLVE_CALL)
    CUDA_SIM_CALLS(RESOLVE_CALL)
}

void *start_cuda(int device)
{
    void *context = nullptr;
    load_driver();
    REQUIRE_CU(cuInit(0));
    REQUIRE_CU(cuDevicePrimaryCtxRetain(&context, device));
    REQUIRE_CU(cuCtxSetCurrent(context));
    return context;
}

size_t free_device_memory()
{
    size_t available = 0, total = 0;
    REQUIRE_CU(cuMemGetInfo_v2(&available, &total));
    return available;
}

void run_on_gpu(const std::function<void()> &body)
{
    std::string folder = std::filesystem::temp_directory_path() / "cuda-sim.XXXXXX";
    REQUIRE(mkdtemp(folder.data()) != nullptr);
    int status = run_in_child([&] {
        if (!gpu_is_real()) {
            setenv("CUDA_SIM_FOLDER", folder.c_str(), 1);
            setenv("CUDA_SIM_FIRST_DEVICE", "0", 1);
            setenv("LD_LIBRARY_PATH", software_driver_folder().c_str(), 1); // so it is "installed"
        }
        body();
        if (__lsan_do_recoverable_leak_check != nullptr) {
            EXPECT_EQ(0, __lsan_do_recoverable_leak_check());
        }
    });
    std::filesystem::remove_all(folder);
    EXPECT_EQ(0, status);
}

static bool set_hurry(bool is_hurried)
{
    static thread_local bool now;
    if (cudaSimHurry != nullptr) {
        cudaSimHurry(is_hurried);
    }
    return std::exchange(now, is_hurried);
}

Hurry::Hurry(bool is_hurried) : was_hurried(set_hurry(is_hurried))
{
}

Hurry::~Hurry()
{
    set_hurry(was_hurried);
}

GpuBuffer::GpuBuffer(Kind kind, size_t size) : GpuBuffer(kind, Bytes(size))
{
}

GpuBuffer::GpuBuffer(Kind kind, const Bytes &contents) : size(contents.size()), kind(kind)
{
    Hurry hurry(false);
    size_t skip = 24; // a tensor is an interior pointer
    switch (kind) {
    case Kind::host:
        base = new char[skip + size];
        break;
    case Kind::pinned:
        REQUIRE_CU(cuMemHostAlloc(&base, skip + size, 1));
        break;
    case Kind::device:
        REQUIRE_CU(cuMemAlloc_v2(&base, skip + size));
        break;
    case Kind::managed:
        REQUIRE_CU(cuMemAllocManaged(&base, skip + size, 1));
        break;
    case Kind::pool:
        REQUIRE_CU(cuMemAllocAsync(&base, skip + size, nullptr));
        break;
    default:
        skip     = PIECE - std::min(size / 2, PIECE / 2) / 8 * 8;
        reserved = (skip + size) / PIECE * PIECE + PIECE;
        REQUIRE_CU(cuMemAddressReserve(&base, reserved + PIECE, 0, nullptr, 0));
        for (size_t i = 0; i < reserved / PIECE; i++) {
            map_piece(i);
        }
    }
    data = base + skip;
    store(contents);
}

GpuBuffer::~GpuBuffer()
{
    Hurry hurry(false);
    if (kind == Kind::host) {
        delete[] base;
    } else if (kind == Kind::pinned) {
        cuMemFreeHost(base);
    } else if (reserved == 0) {
        cuMemFree_v2(base);
    } else {
        cuMemUnmap(base, reserved);
        cuMemAddressFree(base, reserved + PIECE);
    }
}

void GpuBuffer::map_piece(size_t index) const
{
    cu_properties_t properties = {1, kind == Kind::pieces, 1, 0, nullptr, 0, !gpu_is_real(), {}};
    void *handle               = nullptr;
    REQUIRE_CU(cuCtxGetDevice(&properties.device));
    cu_access_t access = {1, properties.device, 3};
    REQUIRE_CU(cuMemCreate(&handle, PIECE, &properties, 0));
    REQUIRE_CU(cuMemMap(base + index * PIECE, PIECE, 0, handle, 0));
    REQUIRE_CU(cuMemSetAccess(base + index * PIECE, PIECE, &access, 1));
    REQUIRE_CU(cuMemRelease(handle));
}

void GpuBuffer::replace_piece(size_t index) const
{
    Hurry hurry(false);
    REQUIRE_CU(cuMemUnmap(base + index * PIECE, PIECE));
    map_piece(index);
}

GpuBuffer::operator Span() const
{
    return {data, size};
}

Span GpuBuffer::part(size_t offset, size_t length) const
{
    return {data + offset, length};
}

uint64_t GpuBuffer::address(size_t offset) const
{
    return reinterpret_cast<uintptr_t>(data) + offset;
}

// Only the default stream is waited for, so a copy that the library has left behind stays there.
void GpuBuffer::store(const Bytes &bytes, size_t offset) const
{
    Hurry hurry(false);
    if (kind == Kind::host) {
        std::copy(bytes.begin(), bytes.end(), data + offset);
    } else if (!bytes.empty()) {
        REQUIRE_CU(cuMemcpy(data + offset, bytes.data(), bytes.size()));
        REQUIRE_CU(cuStreamSynchronize(nullptr));
    }
}

Bytes GpuBuffer::contents() const
{
    Hurry hurry(false);
    Bytes bytes(size);
    if (kind == Kind::host) {
        std::copy_n(data, size, bytes.begin());
    } else if (size > 0) {
        REQUIRE_CU(cuMemcpy(bytes.data(), data, size));
    }
    return bytes;
}

} // namespace test
