// The CUDA driver for tests: the software one, or with LANEWAY_TEST_GPU=real the host's.
// A process that has initialised CUDA cannot fork users of it, so each test runs in a child.
#ifndef TEST_GPU_DEVICE_H
#define TEST_GPU_DEVICE_H

#include "../../../contrib/cuda-sim/api.h"

#include <common/child.h>
#include <common/op.h>

#define REQUIRE_CU(call) REQUIRE((call) == CU_OK)

namespace test
{

// Each is null until load_driver.
#define DECLARE_CALL(name, ...) extern int (*name)(__VA_ARGS__);
CUDA_CALLS(DECLARE_CALL)
CUDA_SIM_CALLS(DECLARE_CALL)
#undef DECLARE_CALL

bool gpu_is_real();
void load_driver();
// Loads and initialises the driver, and makes a device's primary context current.
void *start_cuda(int device = 0);
size_t free_device_memory();

// Runs the body in a child that has not touched the driver, on software GPUs of its own.
void run_on_gpu(const std::function<void()> &body);

// For a scope, this thread may or may not make calls that wait for kernels.
class Hurry
{
public:
    explicit Hurry(bool is_hurried);
    ~Hurry();
    Hurry(const Hurry &)            = delete;
    Hurry &operator=(const Hurry &) = delete;

private:
    bool was_hurried;
};

enum class Kind {
    host,
    pinned,
    device,
    managed,
    pool,
    pieces,         // mapped from 2 MiB pieces that can be shared
    private_pieces, // the same with no handle type
};

constexpr Kind KINDS[] = {Kind::host, Kind::pinned, Kind::device,        Kind::managed,
                          Kind::pool, Kind::pieces, Kind::private_pieces};
constexpr size_t PIECE = 2 * MiB;

// Bytes in memory of some kind. In pieces, even a few bytes straddle the first two.
class GpuBuffer
{
public:
    GpuBuffer(Kind kind, const Bytes &contents);
    GpuBuffer(Kind kind, size_t size);
    ~GpuBuffer();
    GpuBuffer(const GpuBuffer &)            = delete;
    GpuBuffer &operator=(const GpuBuffer &) = delete;

    operator Span() const; // NOLINT(google-explicit-constructor)
    Span part(size_t offset, size_t length) const;
    uint64_t address(size_t offset = 0) const;
    void store(const Bytes &bytes, size_t offset = 0) const;
    Bytes contents() const;
    void replace_piece(size_t index) const; // other memory at the same address

    char *data  = nullptr;
    size_t size = 0;

private:
    void map_piece(size_t index) const;

    Kind kind;
    char *base      = nullptr;
    size_t reserved = 0;
};

} // namespace test

#define SKIP_ON_A_REAL_GPU() \
    if (::test::gpu_is_real()) { \
        GTEST_SKIP() << "needs the software driver's controls"; \
    }

#endif
