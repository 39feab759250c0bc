// The ways in which a library of this kind can hurt a GPU program.
#include "pair.h"

#include <ucp/api/device/ucp_host.h>

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <thread>

using namespace test;

GPU_SUITE(Harm, both_extremes);
GPU_SUITE(SharingHarm, with_ipc);

#define ALONE_WITH(name, guard) \
    static void alone_##name(); \
    TEST(Alone, name) \
    { \
        guard; \
        run_on_gpu(alone_##name); \
    } \
    static void alone_##name()

#define ALONE(name)     ALONE_WITH(name, (void)0)
#define SIM_ALONE(name) ALONE_WITH(name, SKIP_ON_A_REAL_GPU())

constexpr size_t LONG = 3 * MiB;

struct Self {
    explicit Self(const char *tls = "self,cuda")
        : node(NodeOptions().set("TLS", tls)), ep(node.connect(node.address()))
    {
    }

    void transfer(const GpuBuffer &from, const GpuBuffer &to, const Param &param = {}) const
    {
        from.store(pattern(from.size));
        Op receive = tag_recv(node, to, 1, EXACT, param);
        EXPECT_OK(tag_send(ep, from, 1, param).wait());
        EXPECT_OK(receive.wait());
        EXPECT_TRUE(same(pattern(from.size), to.contents()));
    }

    void transfer(Kind kind, size_t size = 8) const
    {
        transfer(GpuBuffer(kind, size), GpuBuffer(kind, size));
    }

    Node node;
    Endpoint &ep;
};

static ucs_memory_type_t type_of(const Region &region)
{
    ucp_mem_attr_t attr = {UCP_MEM_ATTR_FIELD_MEM_TYPE};
    REQUIRE_OK(ucp_mem_query(region.memh, &attr));
    return attr.mem_type;
}

static uint64_t types_of(const Node &node)
{
    ucp_context_attr_t attr = {UCP_ATTR_FIELD_MEMORY_TYPES};
    REQUIRE_OK(ucp_context_query(node.context, &attr));
    return attr.memory_types;
}

ALONE(ADevicePointerIsNotTakenForHostMemoryEvenIfCudaComesLate)
{
    Self self("self");
    EXPECT_EQ(7u, types_of(self.node));
    self.transfer(Kind::host);
    start_cuda();
    for (Kind kind : KINDS) {
        self.transfer(kind);
        self.transfer(kind, LONG);
        GpuBuffer buffer(kind, 64);
        EXPECT_EQ(kind == Kind::managed  ? UCS_MEMORY_TYPE_CUDA_MANAGED
                  : kind <= Kind::pinned ? UCS_MEMORY_TYPE_HOST
                                         : UCS_MEMORY_TYPE_CUDA,
                  type_of(Region(self.node, map_params(buffer.data, 64))));
    }
}

ALONE(OneSidedOperationsReachTheWorkersOwnDeviceMemory)
{
    start_cuda();
    for (const char *tls : {"self", "self,cuda"}) {
        Self self(tls);
        GpuBuffer source(Kind::device, pattern(LONG)), target(Kind::device, LONG);
        Region region(self.node, map_params(target.data, LONG));
        Key key(self.ep, region);
        Bytes back(LONG);
        void *pointer;
        EXPECT_EQ(UCS_ERR_UNREACHABLE, ucp_rkey_ptr(key, target.address(), &pointer));
        EXPECT_OK(put(self.ep, source, target.address(), key).wait());
        EXPECT_OK(flush(self.ep).wait());
        EXPECT_OK(get(self.ep, back, target.address(), key).wait());
        EXPECT_TRUE(same(pattern(LONG), back));
    }
}

SIM_ALONE(AHostProgramStartsNothingAndIdleProgressMakesNoCall)
{
    load_driver();
    Self self;
    self.transfer(Kind::host, LONG);
    EXPECT_EQ(cudaSimCalls(nullptr), cudaSimCalls("cuPointerGetAttributes"));
    start_cuda();
    self.transfer(Kind::device, LONG);
    int calls = cudaSimCalls(nullptr);
    settle();
    EXPECT_EQ(calls, cudaSimCalls(nullptr));
    EXPECT_EQ(1, cudaSimCalls("cuInit"));
    EXPECT_EQ(1, cudaSimLive("contexts"));
}

SIM_ALONE(AHostBufferCostsOneQueryAndNoneWithAHintOrAHandle)
{
    start_cuda();
    Self self;
    for (size_t size : {size_t{8}, LONG}) {
        GpuBuffer buffer(Kind::host, size);
        Region region(self.node, map_params(buffer.data, size));
        Param hinted;
        hinted.memory_type = UCS_MEMORY_TYPE_HOST;
        int calls          = cudaSimCalls(nullptr);
        self.transfer(buffer, buffer, hinted.with(UCP_OP_ATTR_FIELD_MEMORY_TYPE));
        self.transfer(buffer, buffer, Param().with_memh(region.memh));
        EXPECT_EQ(calls, cudaSimCalls(nullptr));
        self.transfer(Kind::host, size);
        EXPECT_EQ(calls + 2, cudaSimCalls(nullptr));
    }
}

ALONE(TheCudaNamesSelect)
{
    start_cuda();
    const std::tuple<const char *, bool, bool> cases[] = {
        {"all", true, true},        {"self,cuda", true, true},       {"self,cuda_ipc", true, true},
        {"^cuda_ipc", true, false}, {"self,gdr_copy", true, false},  {"all,^cuda_ipc", true, false},
        {"^cuda", false, false},    {"^tcp,cuda_copy", false, false}};
    for (auto [tls, has_copy, has_ipc] : cases) {
        Node node(NodeOptions().set("TLS", tls));
        std::string info = printed_by([&](FILE *to) { ucp_context_print_info(node.context, to); });
        EXPECT_EQ(has_copy ? 7u : 1u, types_of(node)) << tls;
        EXPECT_EQ(has_copy, bool{contains(info, "cuda_copy/cuda")}) << tls;
        EXPECT_EQ(has_ipc, bool{contains(info, "cuda_ipc/cuda")}) << tls;
    }
}

ALONE(BadBuffersAreRefusedWithTheirCause)
{
    start_cuda();
    CapturedOutput log;
    Self self, without("^cuda");
    GpuBuffer buffer(Kind::device, 64);
    Param hinted;
    hinted.memory_type = UCS_MEMORY_TYPE_CUDA;
    EXPECT_EQ(UCS_ERR_UNSUPPORTED,
              tag_send(without.ep, buffer, 1, hinted.with(UCP_OP_ATTR_FIELD_MEMORY_TYPE)).wait());
    EXPECT_TRUE(contains(log.text(), "UCX_TLS"));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, tag_send(self.ep, buffer.part(0, LONG), 1).wait());
    EXPECT_TRUE(contains(log.text(), "run past the end of their GPU allocation"));
    self.transfer(Kind::device);
}

ALONE(MapAllocatesDeviceMemoryAndCountersWork)
{
    start_cuda();
    Self self;
    for (ucs_memory_type_t type :
         {UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED}) {
        ucp_mem_map_params_t params = map_params(nullptr, 64, UCP_MEM_MAP_ALLOCATE);
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        params.memory_type = type;
        Region region(self.node, params);
        Key key(self.ep, region);
        ucp_device_counter_params_t none = {};
        EXPECT_EQ(type, type_of(region));
        EXPECT_OK(put(self.ep, pattern(8), region.address(), key).wait());
        EXPECT_OK(flush(self.ep).wait());
        EXPECT_OK(ucp_device_counter_init(self.node.worker, &none, region.data));
        EXPECT_OK(
            atomic_op(self.ep, UCP_ATOMIC_OP_ADD, 5, 8, nullptr, region.address(), key).wait());
        EXPECT_OK(flush(self.ep).wait());
        EXPECT_EQ(5u, ucp_device_counter_read(self.node.worker, &none, region.data));
    }
    CapturedOutput log;
    ucp_device_mem_list_params_t params = {};
    ucp_device_local_mem_list_h local;
    ucp_device_remote_mem_list_h remote;
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, ucp_device_local_mem_list_create(&params, &local));
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, ucp_device_remote_mem_list_create(&params, &remote));
}

// Not promised, but they do so on the host, and a batch would turn them round.
ALONE(PutsToOnePlaceByMessagesLandInOrder)
{
    start_cuda();
    Self self("self");
    GpuBuffer target(Kind::device, 64);
    Region region(self.node, map_params(target.data, 64));
    Key key(self.ep, region);
    Bytes old = pattern(64, 1), last = pattern(64, 2);
    Ops ops;
    for (const Bytes *bytes : {&old, &old, &old, &last}) {
        ops.push_back(put(self.ep, *bytes, target.address(), key));
    }
    EXPECT_OK(flush(self.ep).wait());
    EXPECT_TRUE(same(last, target.contents()));
}

SIM_ALONE(UnmappingWaitsForAPutThatHasBeenTaken)
{
    start_cuda();
    Self self("self");
    GpuBuffer target(Kind::device, 128);
    Region region(self.node, map_params(target.data, 128));
    Key key(self.ep, region);
    Bytes bytes = pattern(128), note(1);
    self.transfer(Kind::host);
    Op told = tag_recv(self.node, note, 2);
    told.then([&] {
        region.unmap();
        EXPECT_TRUE(same(bytes, target.contents()));
    });
    Op first  = put(self.ep, Span(bytes.data(), 64), target.address(), key);
    Op second = put(self.ep, Span(bytes.data() + 64, 64), target.address(64), key);
    EXPECT_OK(tag_send(self.ep, note, 2).wait());
    EXPECT_OK(told.wait());
}

ALONE(ThreadsShareAWorker)
{
    void *context = start_cuda();
    Node node(NodeOptions().set("TLS", "self,cuda").thread_mode(UCS_THREAD_MODE_MULTI));
    ucp_ep_h ep = node.connect(node.address());
    std::vector<std::thread> threads;
    for (uint64_t tag = 0; tag < 3; tag++) {
        threads.emplace_back([&, tag] {
            REQUIRE_CU(cuCtxSetCurrent(context));
            for (size_t size = 5; size < MiB; size *= 3) {
                GpuBuffer from(Kind::device, pattern(size, tag)), to(Kind::device, size);
                Region region(node, map_params(to.data, size));
                ucp_request_param_t none = {};
                void *receive = ucp_tag_recv_nbx(node.worker, to.data, size, tag, EXACT, &none);
                EXPECT_OK(wait_request(ucp_tag_send_nbx(ep, from.data, size, tag, &none)));
                EXPECT_OK(wait_request(receive));
                EXPECT_TRUE(same(pattern(size, tag), to.contents()));
            }
        });
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
}

SIM_ALONE(AResetOfTheContextIsSurvived)
{
    start_cuda();
    Self self;
    for (int round = 0; round < 2; round++) {
        self.transfer(Kind::device);
        self.transfer(Kind::device, LONG);
        REQUIRE_CU(cuDevicePrimaryCtxReset_v2(0));
    }
}

// Ordinary buffers, which get the same addresses each time.
PAIR_TEST(Harm, AFreedAndReusedAddressGivesNewBytes, plain())
{
    for (uint64_t round = 1; round < 5; round++) {
        side.transfer(GpuBuffer(Kind::device, LONG), round);
        side.meet();
    }
}

PAIR_TEST(Harm, NoRegistrationOrMappingOutlivesARemap, plain())
{
    GpuBuffer buffer(Kind::pieces, 5 * MiB);
    Span inside_one = buffer.part(MiB, MiB);
    for (uint64_t round = 1; round < 5; round++) {
        side.transfer(buffer, round);
        buffer.replace_piece(1);
        buffer.store(side.is_first ? pattern(MiB, round + 10) : Bytes(MiB), MiB);
        EXPECT_OK(
            (side.is_first ? tag_send(side.ep, inside_one, 0) : tag_recv(side.node, inside_one, 0))
                .wait());
        EXPECT_TRUE(same(pattern(MiB, round + 10), &buffer.contents()[MiB]));
        buffer.replace_piece(round % 4);
    }
}

PAIR_TEST(Harm, AThreadMayHaveNoContextOrAnother, plain())
{
    for (bool has_another : {false, true}) {
        for (auto [kind, size] :
             {std::pair{Kind::device, size_t{8}}, {Kind::device, LONG}, {Kind::pieces, LONG}}) {
            GpuBuffer buffer(kind, side.is_first ? pattern(size) : Bytes(size));
            std::thread([&] {
                void *before = nullptr, *after = nullptr;
                if (has_another) {
                    REQUIRE_CU(cuCtxCreate_v2(&before, 0, gpu_is_real() ? 0 : 1));
                }
                EXPECT_OK(
                    (side.is_first ? tag_send(side.ep, buffer, 1) : tag_recv(side.node, buffer, 1))
                        .wait());
                REQUIRE_CU(cuCtxGetCurrent(&after));
                EXPECT_EQ(before, after);
                REQUIRE_CU(has_another ? cuCtxDestroy_v2(before) : CU_OK);
            }).join();
            EXPECT_TRUE(same(pattern(size), buffer.contents()));
        }
    }
}

PAIR_TEST(Harm, AGraphCaptureOnAnotherThreadStaysWhole, plain())
{
    GpuBuffer small(Kind::device, 8), large(Kind::device, LONG);
    void *stream = nullptr, *graph = nullptr;
    REQUIRE_CU(cuStreamCreate(&stream, 1));
    REQUIRE_CU(cuStreamBeginCapture_v2(stream, 0));
    std::thread([&] {
        for (const GpuBuffer *buffer : {&small, &large}) {
            EXPECT_OK(
                (side.is_first ? tag_send(side.ep, *buffer, 1) : tag_recv(side.node, *buffer, 1))
                    .wait());
        }
    }).join();
    EXPECT_EQ(CU_OK, cuStreamEndCapture(stream, &graph));
    REQUIRE_CU(cuStreamDestroy_v2(stream));
}

SIM_PAIR_TEST(Harm, StagingTakesNoDeviceMemory, plain())
{
    GpuBuffer buffer(Kind::device, 24 * MiB);
    side.meet();
    size_t before = free_device_memory();
    side.transfer(buffer, 1);
    EXPECT_EQ(before, free_device_memory());
    EXPECT_LE(cudaSimLive("pinned"), 4 << 20);
    side.meet();
}

static PairOptions with_a_short_memory()
{
    PairOptions options = watched({"lost a peer"});
    options.node.set("CUDA_CACHE_TIME", "20ms");
    return options;
}

// The importer makes no progress meanwhile.
SIM_PAIR_TEST(Harm, FreedMemoryIsGivenBack, with_a_short_memory())
{
    for (Kind kind : {Kind::device, Kind::pieces}) {
        side.transfer(GpuBuffer(kind, LONG), 1);
        side.meet();
        for (Deadline deadline; free_device_memory() < GiB; deadline.check()) {
            usleep(2000);
        }
        side.meet();
    }
}

SIM_PAIR_TEST(Harm, ADeadPeersMemoryIsGivenBack, with_a_short_memory())
{
    {
        GpuBuffer buffer(Kind::device, LONG);
        EXPECT_OK(
            (side.is_first ? tag_recv(side.node, buffer, 1) : tag_send(side.ep, buffer, 1)).wait());
        if (!side.is_first) {
            pause();
        }
    }
    side.child->kill();
    for (Deadline deadline; free_device_memory() < GiB; deadline.check()) {
        usleep(2000);
    }
}

static PairOptions with_a_long_memory()
{
    PairOptions options = plain();
    options.node.set("CUDA_CACHE_TIME", "inf").set("RNDV_THRESH", "0");
    return options;
}

SIM_PAIR_TEST(SharingHarm, MappingsAreReusedUpToALimit, with_a_long_memory())
{
    GpuBuffer buffer(Kind::device, 64);
    for (uint64_t round = 0; round < 300; round++) {
        side.transfer(buffer, round);
    }
    EXPECT_EQ(side.is_first ? 0 : 1, cudaSimCalls("cuIpcOpenMemHandle_v2"));
    for (uint64_t round = 0; round < 300; round++) {
        side.transfer(GpuBuffer(Kind::device, 64), round);
    }
    progress_until([] { return cudaSimLive("imports") <= 256; });
}

SIM_PAIR_TEST(SharingHarm, SeveralPiecesAreMappedAndCopiedAtOnce, plain())
{
    side.transfer(GpuBuffer(Kind::pieces, 9 * MiB), 1);
    EXPECT_EQ(side.is_first ? 0 : 1, cudaSimCalls("cuMemcpyAsync"));
    EXPECT_EQ(side.is_first ? 0 : 5, cudaSimCalls("cuMemImportFromShareableHandle"));
}

static PairOptions with_a_warning()
{
    PairOptions options = plain();
    options.messages    = {"takes a slower path"};
    return options;
}

PAIR_TEST(SharingHarm, MemoryThatCannotBeSharedIsStagedAndSaysSoOnce, plain())
{
    CapturedOutput log;
    GpuBuffer buffer(side.is_first ? Kind::private_pieces : Kind::device, LONG);
    side.transfer(buffer, 1);
    side.transfer(buffer, 2);
    EXPECT_EQ(side.is_first ? 0u : 1u, log.lines());
    EXPECT_EQ(!side.is_first, bool{contains(log.text(), "without a POSIX handle type")});
}

SIM_PAIR_TEST(Harm, EveryDenialOfAFastPathLeadsToStaging, with_a_warning())
{
    uint64_t seed = 0;
    auto try_both = [&](Kind kind) {
        GpuBuffer buffer(kind, LONG);
        Window window(side, kind, Bytes(LONG));
        side.transfer(buffer, ++seed);
        EXPECT_OK(put(side.ep, buffer, window.remote, window.key).wait());
        EXPECT_OK(flush(side.ep).wait());
        side.meet();
        EXPECT_TRUE(same(pattern(LONG, seed), window.buffer.contents()));
    };
    for (const char *call : {"cuMemGetHandleForAddressRange", "cuMemExportToShareableHandle",
                             "cuMemImportFromShareableHandle", "cuIpcOpenMemHandle_v2"}) {
        cudaSimFail(call, 0, side.is_first ? 1000 : 1);
        try_both(Kind::pieces);
        try_both(Kind::device);
        cudaSimFail(call, 0, 0);
    }
    setenv("CUDA_SIM_PEER_ACCESS", "0", 1);
    setenv("CUDA_SIM_DMABUF", "0", 1);
    start_cuda(side.is_first);
    try_both(Kind::pieces);
    try_both(Kind::device);
}

PAIR_TEST(SharingHarm, TheApplicationMayHaveOpenedTheSameHandle, with_a_warning())
{
    GpuBuffer buffer(Kind::device, LONG);
    cu_handle_t handle;
    char *base = nullptr, byte = 0;
    REQUIRE_CU(cuMemGetAddressRange_v2(&base, nullptr, buffer.data));
    REQUIRE_CU(cuIpcGetMemHandle(&handle, base));
    memcpy(&handle, side.trade({handle.bytes, handle.bytes + sizeof(handle)}).data(),
           sizeof(handle));
    REQUIRE_CU(cuIpcOpenMemHandle_v2(&base, handle, 1));
    side.transfer(buffer, 1);
    side.meet();
    Hurry hurry(false);
    side.node.destroy_worker();
    {
        Node passing(NodeOptions().set("TLS", "self")); // its end closes the unused mappings
    }
    EXPECT_EQ(CU_OK, cuMemcpy(&byte, base, 1));
    EXPECT_EQ(CU_OK, cuIpcCloseMemHandle(base));
    side.meet();
}
