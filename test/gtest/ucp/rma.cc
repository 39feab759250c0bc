// Memory, keys, put, get, atomics, fence and flush.
#include "api_test.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <set>

using namespace test;

constexpr Memory MEMORIES[] = {Memory::heap, Memory::allocated};

class Rma : public ApiTest
{
protected:
    struct Window : Region {
        Window(Rma &test, size_t size, Memory kind)
            : Region(test.receiver(), size, kind), key(test.ep(), *this)
        {
        }
        Key key;
    };
};

UCP_INSTANTIATE(Rma, any);

TEST_P(Rma, PutAndGetTouchExactlyTheirBytes)
{
    for (Memory kind : MEMORIES) {
        Window window(*this, 256 * KiB + 8, kind);
        for (size_t size : edge_sizes(256 * KiB)) {
            Bytes data = pattern(size, size);
            Bytes back(size + 1);
            memset(window.data, 0, window.size);
            ASSERT_OK(put(ep(), data, window.address(3), window.key).wait());
            ASSERT_OK(flush(ep()).wait());
            ASSERT_TRUE(same(data, window.data + 3));
            ASSERT_EQ(0, window.data[2] + window.data[3 + size]);
            ASSERT_OK(get(ep(), {back.data(), size}, window.address(3), window.key).wait());
            data.push_back(0);
            ASSERT_TRUE(same(data, back));
        }
    }
}

TEST_P(Rma, TheLocalBufferMayHaveAnyDatatype)
{
    for (Memory kind : MEMORIES) {
        for (size_t size : {24, 24000, 600000}) {
            for (Layout layout : LAYOUTS) {
                Window window(*this, size, kind);
                Buffer source(layout, pattern(size), 12);
                Buffer dest(layout, Bytes(size), 12);
                ASSERT_OK(put(ep(), source, window.address(), window.key).wait());
                ASSERT_OK(ucp_worker_fence(sender().worker));
                ASSERT_OK(get(ep(), dest, window.address(), window.key).wait());
                ASSERT_TRUE(same(pattern(size), dest.contents()));
            }
        }
    }
}

static uint64_t apply(unsigned op, uint64_t old, uint64_t operand, uint64_t swap)
{
    const uint64_t results[] = {old + operand, operand,       old == operand ? swap : old,
                                old & operand, old | operand, old ^ operand};
    return results[op];
}

TEST_P(Rma, AtomicsFollowTheirDefinitions)
{
    Random random(1);
    for (Memory kind : MEMORIES) {
        for (size_t size : {4, 8}) {
            Window window(*this, 24, kind);
            const uint64_t mask = ~uint64_t{0} >> (64 - 8 * size);
            uint64_t model      = 0;
            for (int i = 0; i < 200; i++) {
                auto op          = static_cast<ucp_atomic_op_t>(random.below(UCP_ATOMIC_OP_LAST));
                uint64_t operand = random.below(3) == 0 ? model : random.next() & mask;
                uint64_t swap    = random.next();
                uint64_t result  = swap;
                bool fetches = op == UCP_ATOMIC_OP_SWAP || op == UCP_ATOMIC_OP_CSWAP || i % 2 == 0;
                Op atomic    = atomic_op(ep(), op, operand, size, fetches ? &result : nullptr,
                                         window.address(8), window.key);
                ASSERT_TRUE(fetches || atomic.done());
                ASSERT_OK(atomic.wait());
                ASSERT_EQ(fetches ? (swap & ~mask) | model : swap, result);
                model = apply(op, model, operand, swap) & mask;
                ASSERT_OK(flush(sender()).wait());
                ASSERT_EQ(model, window.load<uint64_t>(8));
            }
            EXPECT_EQ(0u, window.load<uint64_t>(0) | window.load<uint64_t>(16));
        }
    }
}

TEST_P(Rma, AtomicsFromBothEndsAreAtomicTogether)
{
    for (Memory kind : MEMORIES) {
        Window window(*this, 8, kind);
        Endpoint &own = receiver().connect(receiver().address());
        Key own_key(own, window);
        std::vector<uint64_t> olds(4000);
        Ops ops;
        for (size_t i = 0; i < olds.size(); i++) {
            ops.push_back(atomic_op(i % 2 ? own : ep(), UCP_ATOMIC_OP_ADD, 1, 8, &olds[i],
                                    window.address(), i % 2 ? own_key : window.key));
        }
        ASSERT_OK(wait_all(ops));
        EXPECT_EQ(olds.size(), window.load<uint64_t>());
        EXPECT_EQ(olds.size(), std::set<uint64_t>(olds.begin(), olds.end()).size());
    }
}

// Every pair of paths: loads and stores, a cross-memory copy, and messages.
TEST_P(Rma, FenceOrdersAcrossPaths)
{
    warm_up();
    for (int form = 0; form < 16; form++) {
        Window data(*this, form & 4 ? 8 * MiB : 64, MEMORIES[form & 1]);
        Window flag(*this, 64 * KiB, MEMORIES[form >> 1 & 1]);
        Bytes payload = pattern(data.size, form);
        Bytes raised(form & 8 ? flag.size : 8, 1);
        Ops ops;
        ops.push_back(put(ep(), payload, data.address(), data.key));
        ASSERT_OK(ucp_worker_fence(sender().worker));
        ops.push_back(put(ep(), raised, flag.address(), flag.key));
        while (flag.load<uint8_t>() == 0) {
            ucp_worker_progress(sender().worker);
            if (flag.load<uint8_t>() == 0) {
                ucp_worker_progress(receiver().worker);
            }
        }
        ASSERT_TRUE(same(payload, data.data)) << form;
        ASSERT_OK(flush(ep()).wait());
        ASSERT_OK(wait_all(ops));
    }
}

// This is Open MPI's MPI_Rget.
TEST_P(Rma, AFetchBehindAFenceEndsAfterTheGet)
{
    for (int form = 0; form < 4; form++) {
        Window data(*this, 4 * MiB, MEMORIES[form & 1]);
        Window word(*this, 8, MEMORIES[form >> 1]);
        Bytes dest(data.size);
        uint64_t old = 0;
        fill_pattern(data.data, data.size, 1);
        ASSERT_GE(ucp_get_nbi(ep(), dest.data(), dest.size(), data.address(), data.key), UCS_OK);
        ASSERT_OK(ucp_worker_fence(sender().worker));
        ASSERT_OK(atomic_op(ep(), UCP_ATOMIC_OP_ADD, 0, 8, &old, word.address(), word.key).wait());
        ASSERT_TRUE(same(dest, data.data));
    }
}

TEST_P(Rma, FlushCoversWhatHasNoRequest)
{
    constexpr size_t count = 20000;
    Window window(*this, 8 + count * 16, Memory::heap);
    Bytes data = pattern(count * 16);
    Ops flushes;
    for (size_t i = 0; i < count; i++) {
        ASSERT_OK(
            ucp_atomic_post(ep(), UCP_ATOMIC_POST_OP_ADD, 1, 8, window.address(), window.key));
        ASSERT_GE(ucp_put_nbi(ep(), &data[i * 16], 16, window.address(8 + i * 16), window.key), 0);
        if (i % 2500 == 2499) {
            flushes.push_back(i % 5000 == 2499 ? flush(ep()) : flush(sender()));
            flushes.back().then([&window, i] { EXPECT_GT(window.load<uint64_t>(), i); });
        }
    }
    ASSERT_OK(wait_all(flushes));
    EXPECT_EQ(count, window.load<uint64_t>());
    EXPECT_TRUE(same(data, window.data + 8));
}

TEST_P(Rma, OnlySharedMemoryDoesWithoutTheTarget)
{
    if (!is_self()) {
        warm_up();
    }
    for (Memory kind : MEMORIES) {
        Window window(*this, 16, kind);
        void *local    = nullptr;
        bool is_direct = is_self() || (is_shared_memory() && kind == Memory::allocated);
        ASSERT_EQ(is_direct, ucp_rkey_ptr(window.key, window.address(8), &local) == UCS_OK);
        EXPECT_NE(UCS_OK, ucp_rkey_ptr(window.key, window.address(16), &local));

        std::optional<Pause> busy(std::in_place, receiver());
        ASSERT_OK(ucp_atomic_add64(ep(), 5, window.address(8), window.key));
        Op flushed = flush(ep());
        settle();
        EXPECT_EQ(is_direct, flushed.done());
        busy.reset();
        ASSERT_OK(flushed.wait());
        EXPECT_EQ(5u, is_direct ? *static_cast<uint64_t *>(local) : window.load<uint64_t>(8));
    }
}

TEST_P(Rma, BadAddressesChangeNothing)
{
    warm_up();
    Bytes memory(3 * MiB);
    Bytes data = pattern(MiB + 1);
    Region heap(receiver(), map_params(&memory[MiB], MiB));
    Region allocated(receiver(), MiB, Memory::allocated);
    uint64_t old = 0;
    for (Region *region : {&heap, &allocated}) {
        Key key(ep(), *region);
        const std::pair<uint64_t, size_t> ranges[] = {
            {region->address() - 1, 8},   {region->address(MiB - 7), 8}, {region->address(MiB), 1},
            {region->address(), MiB + 1}, {UINT64_MAX - 3, 8},           {0, 8}};
        for (auto [address, size] : ranges) {
            EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(ep(), {data.data(), size}, address, key).wait());
            EXPECT_EQ(UCS_ERR_INVALID_ADDR, get(ep(), {data.data(), size}, address, key).wait());
            EXPECT_LOGGED("outside the key's");
        }
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, ucp_atomic_add64(ep(), 1, region->address(MiB), key));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_atomic_add64(ep(), 1, region->address(4), key));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM,
                  atomic_op(ep(), UCP_ATOMIC_OP_ADD, 1, 2, &old, region->address(), key).wait());
        EXPECT_EQ(
            UCS_ERR_INVALID_PARAM,
            atomic_op(ep(), UCP_ATOMIC_OP_SWAP, 1, 8, nullptr, region->address(), key).wait());
        EXPECT_LOGGED("one aligned element");
        EXPECT_EQ(UCS_ERR_INVALID_PARAM,
                  put(ep(), span_of(old), region->address(), nullptr).wait());
        EXPECT_LOGGED("needs a key");
        ASSERT_OK(flush(ep()).wait());
    }
    EXPECT_TRUE(same(Bytes(3 * MiB), memory));
    EXPECT_TRUE(same(Bytes(MiB), allocated.data));
}

TEST_P(Rma, ProtectionIsEnforced)
{
    for (unsigned prot : {UCP_MEM_MAP_PROT_REMOTE_READ, UCP_MEM_MAP_PROT_REMOTE_WRITE}) {
        ucp_mem_map_params_t params = map_params(nullptr, 8, UCP_MEM_MAP_ALLOCATE);
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.prot = prot;
        Region region(receiver(), params);
        Key key(ep(), region);
        uint64_t word = 1;
        bool reads    = prot == UCP_MEM_MAP_PROT_REMOTE_READ;
        EXPECT_EQ(!reads, put(ep(), span_of(word), region.address(), key).wait() == UCS_OK);
        EXPECT_EQ(reads, get(ep(), span_of(word), region.address(), key).wait() == UCS_OK);
        EXPECT_NE(UCS_OK,
                  atomic_op(ep(), UCP_ATOMIC_OP_ADD, 1, 8, &word, region.address(), key).wait());
        EXPECT_LOGGED("protection forbids");
        ASSERT_OK(flush(ep()).wait());
        EXPECT_EQ(!reads, region.load<uint64_t>());
    }
}

TEST_P(Rma, EveryDamagedBitOfAKeyIsNoticed)
{
    Region region(receiver(), 64, Memory::allocated);
    Bytes packed = region.packed_key();
    ucp_rkey_h key;
    EXPECT_LE(packed.size(), 1024u);
    for (size_t bit = 0; bit < 8 * packed.size(); bit++) {
        packed[bit / 8] ^= 1 << bit % 8;
        ASSERT_EQ(UCS_ERR_INVALID_ADDR, ucp_ep_rkey_unpack(ep(), packed.data(), &key)) << bit;
        packed[bit / 8] ^= 1 << bit % 8;
    }
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, ucp_ep_rkey_unpack(ep(), receiver().address().data(), &key));
    EXPECT_LOGGED("remote key is damaged");
}

TEST_P(Rma, MapTakesWhatClientsGiveIt)
{
    static char fixed_data[100];
    Region odd(receiver(), map_params(fixed_data + 3, 50));
    Region overlapping(receiver(), map_params(fixed_data + 5, 90, UCP_MEM_MAP_NONBLOCK));
    EXPECT_EQ(static_cast<void *>(fixed_data + 3), odd.data);
    EXPECT_EQ(50u, odd.size);

    Key first(ep(), odd), again(ep(), odd), other(ep(), overlapping);
    auto compare = [&](ucp_rkey_h a, ucp_rkey_h b) {
        ucp_rkey_compare_params_t none = {};
        int order                      = 7;
        REQUIRE_OK(ucp_rkey_compare(sender().worker, a, b, &none, &order));
        return order;
    };
    EXPECT_EQ(0, compare(first, again));
    EXPECT_EQ(-1, compare(first, other) * compare(other, first));

    for (unsigned flags : {0u, unsigned{UCP_MEM_MAP_ALLOCATE}}) {
        Region empty(receiver(), map_params(nullptr, 0, flags));
        EXPECT_OK(put(ep(), {nullptr, 0}, empty.address(), Key(ep(), empty)).wait());
    }

    // OpenSHMEM's heap replaces a mapping of its own, and is mostly never touched.
    size_t resident = resident_bytes();
    void *place     = mmap(nullptr, 258 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Region heap(receiver(), map_params(place, 258 * MiB, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED));
    ASSERT_EQ(place, heap.data);
    ASSERT_OK(ucp_atomic_add32(ep(), 9, heap.address(257 * MiB), Key(ep(), heap)));
    ASSERT_OK(flush(ep()).wait());
    EXPECT_EQ(9u, heap.load<uint32_t>(257 * MiB));
    // An RDMA device pins what it registers, and under memcheck all of it is marked as written.
    const char *preloaded = getenv("LD_PRELOAD");
    if (GetParam().name != "env" &&
        (preloaded == nullptr || strstr(preloaded, "vgpreload_memcheck") == nullptr)) {
        EXPECT_LT(resident_bytes(), resident + 128 * MiB);
    }

    ucp_mem_advise_params_t advice = {7, heap.data + 1, 5000, UCP_MADV_WILLNEED};
    EXPECT_OK(ucp_mem_advise(receiver().context, heap.memh, &advice));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_mem_advise(receiver().context, odd.memh, &advice));
    EXPECT_LOGGED("inside the region");
}

TEST_P(Rma, OldCallsWork)
{
    Window window(*this, MiB, Memory::heap);
    Bytes data = pattern(MiB);
    Bytes back(MiB);
    uint64_t at = window.address();
    {
        std::optional<Background> target;
        if (!is_self()) {
            target.emplace(receiver());
        }
        uint32_t narrow = 0;
        uint64_t wide   = 0;
        auto holds      = [&](ucs_status_t status, const auto &old, uint64_t expected) {
            return status == UCS_OK && old == expected;
        };
        ASSERT_OK(ucp_atomic_add32(ep(), 1, at, window.key));
        ASSERT_OK(ucp_worker_flush(sender().worker));
        EXPECT_TRUE(holds(ucp_atomic_fadd32(ep(), 2, at, window.key, &narrow), narrow, 1));
        EXPECT_TRUE(holds(ucp_atomic_swap32(ep(), 5, at, window.key, &narrow), narrow, 3));
        EXPECT_TRUE(holds(ucp_atomic_cswap32(ep(), 5, 7, at, window.key, &narrow), narrow, 5));
        EXPECT_TRUE(holds(ucp_atomic_fadd64(ep(), GiB * 8, at, window.key, &wide), wide, 7));
        EXPECT_TRUE(holds(ucp_atomic_swap64(ep(), 9, at, window.key, &wide), wide, GiB * 8 + 7));
        EXPECT_TRUE(holds(ucp_atomic_cswap64(ep(), 9, 12, at, window.key, &wide), wide, 9));
        ASSERT_OK(ucp_atomic_post(ep(), UCP_ATOMIC_POST_OP_OR, 3, 8, at, window.key));
        ASSERT_OK(ucp_atomic_post(ep(), UCP_ATOMIC_POST_OP_AND, 13, 8, at, window.key));
        ASSERT_OK(ucp_atomic_post(ep(), UCP_ATOMIC_POST_OP_XOR, 20, 8, at, window.key));
        ASSERT_OK(ucp_ep_flush(ep()));
        EXPECT_TRUE(holds(ucp_get(ep(), &wide, 8, at, window.key), wide, 25));
        ASSERT_OK(ucp_put(ep(), data.data(), MiB, at, window.key));
        ASSERT_OK(ucp_ep_flush(ep()));
    }
    ASSERT_OK(wait_request(ucp_get_nb(ep(), back.data(), MiB, at, window.key, nullptr)));
    EXPECT_TRUE(same(data, back));
    data = pattern(MiB, 2);
    ASSERT_OK(wait_request(ucp_put_nb(ep(), data.data(), MiB, at, window.key, nullptr)));
    ASSERT_OK(wait_request(ucp_ep_flush_nb(ep(), 0, nullptr)));
    EXPECT_TRUE(same(data, window.data));
    ASSERT_OK(wait_request(ucp_worker_flush_nb(sender().worker, 0, nullptr)));
    ASSERT_OK(wait_request(ucp_disconnect_nb(ep())));
}

class RemoteRma : public Rma
{
};

UCP_INSTANTIATE(RemoteRma, two_workers);

TEST_P(RemoteRma, TheTargetRefusesAKeyAfterUnmap)
{
    if (GetParam().name == "env") {
        GTEST_SKIP() << "an RDMA adapter has its own answer to a stale key";
    }
    Window window(*this, 64, Memory::heap);
    uint64_t word = 1;
    ASSERT_OK(get(ep(), span_of(word), window.address(), window.key).wait());
    window.unmap();
    word = 1;
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, get(ep(), span_of(word), window.address(), window.key).wait());
    EXPECT_EQ(UCS_ERR_INVALID_ADDR,
              atomic_op(ep(), UCP_ATOMIC_OP_ADD, 1, 8, &word, window.address(), window.key).wait());
    EXPECT_OK(put(ep(), span_of(word), window.address(), window.key).wait());
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, flush(ep()).wait());
    EXPECT_LOGGED("unmapped");
    EXPECT_EQ(0u, window.load<uint64_t>());
    EXPECT_OK(flush(ep()).wait());
    transfer(ep(), receiver());
}

TEST_P(RemoteRma, AKeyThatMapsAnAllocationLearnsOfItsEnd)
{
    if (GetParam().name == "env") {
        GTEST_SKIP() << "an RDMA adapter has its own answer to a stale key";
    }
    Window window(*this, 64, Memory::allocated);
    uint64_t word = 1;
    void *pointer;
    ASSERT_OK(get(ep(), span_of(word), window.address(), window.key).wait());
    window.unmap();
    EXPECT_EQ(UCS_ERR_UNREACHABLE, ucp_rkey_ptr(window.key, window.address(), &pointer));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, get(ep(), span_of(word), window.address(), window.key).wait());
    EXPECT_EQ(UCS_ERR_INVALID_ADDR,
              atomic_op(ep(), UCP_ATOMIC_OP_ADD, 1, 8, &word, window.address(), window.key).wait());
    EXPECT_OK(put(ep(), span_of(word), window.address(), window.key).wait());
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, flush(ep()).wait());
    EXPECT_LOGGED("unmapped");
}

TEST_P(RemoteRma, AFlushCallsBackAfterThePutBeforeIt)
{
    Window window(*this, 8, Memory::heap);
    Param later   = Param().with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    uint64_t word = 1;

    warm_up();
    Op write   = put(ep(), span_of(word), window.address(), window.key, later);
    Op flushed = flush(ep());
    flushed.then([&] { EXPECT_TRUE(write.done()); });
    // Where the target can answer by itself, the answer is the first thing that the origin meets.
    for (int i = 0; i < 100; i++) {
        ucp_worker_progress(receiver().worker);
    }
    EXPECT_OK(flushed.wait());
}

TEST_P(RemoteRma, AFlushLetsACloseBehindItEnd)
{
    Window window(*this, 8, Memory::heap);
    uint64_t word = 1;

    warm_up();
    ASSERT_OK(put(ep(), span_of(word), window.address(), window.key).wait());
    Op flushed = flush(ep());
    Op closed  = flush_close(ep());
    for (int i = 0; i < 100; i++) {
        ucp_worker_progress(sender().worker);
    }
    EXPECT_OK(flushed.wait());
    EXPECT_OK(closed.wait());
    EXPECT_EQ(1u, window.load<uint64_t>());
}

TEST_P(RemoteRma, AFlushsCallbackMayPutFlushAndClose)
{
    Window window(*this, 8, Memory::heap);
    const uint64_t words[] = {1, 2};
    Op later, second, closed;

    warm_up();
    ASSERT_OK(put(ep(), span_of(words[0]), window.address(), window.key).wait());
    Op first = flush(ep());
    first.then([&] {
        later  = put(ep(), span_of(words[1]), window.address(), window.key);
        second = flush(ep());
        second.then([&] { closed = flush_close(ep()); });
    });
    EXPECT_OK(first.wait());
    EXPECT_OK(later.wait());
    EXPECT_OK(second.wait());
    EXPECT_OK(closed.wait());
    EXPECT_EQ(2u, window.load<uint64_t>());
}

TEST_P(RemoteRma, ALargeTransferAfterUnmapChangesNothing)
{
    if (GetParam().name == "env") {
        GTEST_SKIP() << "an RDMA adapter has its own answer to a stale key";
    }
    warm_up();
    const Bytes zeros(MiB), data = pattern(MiB);
    for (bool was_used : {false, true}) {
        Window window(*this, MiB, Memory::heap), other(*this, MiB, Memory::heap);
        if (was_used) {
            ASSERT_OK(put(ep(), zeros, window.address(), window.key).wait());
            ASSERT_OK(flush(ep()).wait());
        }
        window.unmap();
        Window successor(*this, 8, Memory::heap); // may take over the bookkeeping's memory
        Bytes dest = data;
        EXPECT_OK(put(ep(), data, window.address(), window.key).wait());
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, flush(ep()).wait());
        EXPECT_LOGGED("unmapped");
        EXPECT_TRUE(same(zeros, window.data));
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, get(ep(), dest, window.address(), window.key).wait());
        EXPECT_TRUE(same(data, dest));

        ASSERT_OK(put(ep(), data, other.address(), other.key).wait());
        ASSERT_OK(flush(ep()).wait());
        EXPECT_TRUE(same(data, other.data));
    }
}

TEST_P(RemoteRma, AnotherPeersKeyChangesNothing)
{
    warm_up();
    Node third(options);
    Region region(third, MiB, Memory::heap);
    Key key(ep(), region);
    Bytes data = pattern(MiB);
    EXPECT_OK(put(ep(), data, region.address(), key).wait());
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, flush(sender()).wait());
    EXPECT_LOGGED("another peer's");
    EXPECT_TRUE(same(Bytes(MiB), region.data));
}

// As in OpenSHMEM's locks on static data: the owner calls progress only to wait for a request.
TEST_P(RemoteRma, AnOwnerThatSpinsOnItsOwnWordSeesAPeersAtomic)
{
    warm_up();
    Window window(*this, 8, Memory::heap);
    Endpoint &loop = receiver().connect(receiver().address());
    Key own(loop, window);
    ASSERT_OK(ucp_atomic_add64(ep(), 5, window.address(), window.key));
    uint64_t seen = 0;
    for (Deadline deadline; seen == 0; deadline.check()) {
        ASSERT_OK(ucp_atomic_fadd64(loop, 0, window.address(), own, &seen));
    }
    EXPECT_EQ(5u, seen);
}

// As under Open MPI's windows, whose flush calls progress only to wait for a request.
TEST_P(RemoteRma, AnOwnerThatSpinsOnFlushesSeesAPeersAtomic)
{
    warm_up();
    Window window(*this, 8, Memory::heap);
    Endpoint &loop = receiver().connect(receiver().address());
    for (uint64_t round : {1, 2}) {
        ASSERT_OK(ucp_atomic_add64(ep(), 1, window.address(), window.key));
        for (Deadline deadline; window.load<uint64_t>() != round; deadline.check()) {
            ASSERT_OK(wait_request(round == 1
                                       ? ucp_ep_flush_nb(loop, 0, nullptr)
                                       : ucp_worker_flush_nb(receiver().worker, 0, nullptr)));
        }
    }
}

static thread_local ucp_worker_h served_on_yield;

// Stands for a peer on the same core, which runs only when this thread gives the core up.
extern "C" int sched_yield() noexcept
{
    if (served_on_yield != nullptr) {
        ucp_worker_progress(served_on_yield);
    }
    return static_cast<int>(syscall(SYS_sched_yield));
}

TEST_P(RemoteRma, ABlockingCallGivesUpTheCore)
{
    Window window(*this, 8, Memory::heap);
    uint64_t old    = 1;
    served_on_yield = receiver().worker;
    EXPECT_OK(ucp_atomic_fadd64(ep(), 1, window.address(), window.key, &old));
    served_on_yield = nullptr;
    EXPECT_EQ(0u, old);
}

// laneway-run sets this threshold for OpenSHMEM, whose targets may never progress.
TEST_P(RemoteRma, CrossMemoryCopiesDoWithoutTheTargetFromTheFirstOne)
{
    options.set("ZCOPY_THRESH", "0");
    Window window(*this, 8, Memory::heap);
    uint64_t word = 7, back = 0;
    std::optional<Pause> busy(std::in_place, receiver());
    Op written = put(ep(), span_of(word), window.address(), window.key);
    ASSERT_OK(ucp_worker_fence(sender().worker));
    Op read = get(ep(), span_of(back), window.address(), window.key);
    settle();
    if (GetParam().name == "shm" &&
        contains(printed_by([&](FILE *out) { ucp_ep_print_info(ep(), out); }),
                 "0..inf: zero-copy")) {
        EXPECT_TRUE(read.done());
    }
    busy.reset();
    ASSERT_OK(read.wait());
    ASSERT_OK(written.wait());
    EXPECT_EQ(word, back);
}

TEST(MemoryMap, RefusesWhatItCannotDo)
{
    Log log;
    Node node(NodeOptions().set("TLS", "sm,self"));
    char byte;
    ucp_mem_h memh;
    for (ucp_mem_map_params_t params :
         {map_params(nullptr, 8), map_params(&byte, SIZE_MAX),
          map_params(&byte, 1, UCP_MEM_MAP_FIXED),
          map_params(nullptr, 8, UCP_MEM_MAP_FIXED | UCP_MEM_MAP_ALLOCATE)}) {
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_mem_map(node.context, &params, &memh));
        EXPECT_LOGGED("needs");
    }
    ucp_mem_map_params_t params = map_params(nullptr, size_t{1} << 62, UCP_MEM_MAP_ALLOCATE);
    EXPECT_NE(UCS_OK, ucp_mem_map(node.context, &params, &memh));
    EXPECT_LOGGED("allocating");
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    params.memory_type = UCS_MEMORY_TYPE_ROCM;
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, ucp_mem_map(node.context, &params, &memh));
    EXPECT_LOGGED("host memory");

    Region region(node, 8, Memory::heap);
    ucp_memh_pack_params_t pack = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    void *buffer;
    size_t size;
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, ucp_memh_pack(region.memh, &pack, &buffer, &size));
    EXPECT_EQ("", log.take()); // callers try this to see whether it works
    pack.field_mask = 0;
    ASSERT_OK(ucp_memh_pack(region.memh, &pack, &buffer, &size));
    EXPECT_TRUE(same(region.packed_key(), buffer));
    ucp_memh_buffer_release(buffer, nullptr);
}
