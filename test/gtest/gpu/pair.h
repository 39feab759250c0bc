// Two processes that use CUDA, each with a worker and an endpoint to the other. Both run the test's
// body, in a hurry: the library may make no call that waits for kernels.
#ifndef TEST_GPU_PAIR_H
#define TEST_GPU_PAIR_H

#include "device.h"

#include <common/fixture.h>

namespace test
{

struct Side {
    // Returns once the other side has come here too. Makes progress meanwhile.
    void meet() const;
    Bytes trade(const Bytes &mine) const;
    // One checked tagged message from the first side to the second; each names its own buffer.
    void transfer(const GpuBuffer &buffer, uint64_t seed, const Param &param = {}) const;

    bool is_first; // the parent of the other
    bool has_ipc;
    bool has_rdma;
    const Channel &other;
    Child *child; // of the first
    Node &node;
    Endpoint &ep;
};

// Each side's buffer, mapped, with a key to the other's.
struct Window {
    Window(const Side &side, Kind kind, const Bytes &contents);

    GpuBuffer buffer;
    Region region;
    Key key;
    uint64_t remote;
};

struct PairOptions {
    NodeOptions node;
    ucp_err_handling_mode_t error_mode = UCP_ERR_HANDLING_MODE_NONE;
    std::vector<std::string> messages; // the library may log only lines that have one of these
};

void run_pair(const Variant &variant, const PairOptions &options, void (*body)(Side &));

// Shared memory and TCP, or LANEWAY_TEST_TLS; each with IPC and without.
enum class Paths {
    all,
    with_ipc,
    both_extremes // shared memory with IPC and TCP without; all on a real GPU
};
std::vector<Variant> gpu_variants(Paths paths);

PairOptions plain();
PairOptions watched(const std::vector<std::string> &messages = {});

} // namespace test

#define GPU_SUITE(suite, paths) \
    using suite = testing::TestWithParam<::test::Variant>; \
    INSTANTIATE_TEST_SUITE_P(, suite, \
                             testing::ValuesIn(::test::gpu_variants(::test::Paths::paths)), \
                             ::test::variant_name)

#define PAIR_TEST_WITH(suite, name, options, guard) \
    static void pair_##name(::test::Side &side); \
    TEST_P(suite, name) \
    { \
        guard; \
        run_pair(GetParam(), options, pair_##name); \
    } \
    static void pair_##name(::test::Side &side)

#define PAIR_TEST(suite, name, options) PAIR_TEST_WITH(suite, name, options, (void)0)
#define SIM_PAIR_TEST(suite, name, options) \
    PAIR_TEST_WITH(suite, name, options, SKIP_ON_A_REAL_GPU())

#endif
