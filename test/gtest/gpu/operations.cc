// Every operation, between any two kinds of memory.
#include "pair.h"

#include <common/buffer.h>

#include <deque>

using namespace test;

GPU_SUITE(Device, both_extremes);
GPU_SUITE(DevicePath, all);

static PairOptions with_unshared_kinds()
{
    PairOptions options = plain();
    options.messages    = {"takes a slower path"};
    return options;
}

static Param with_hint(ucs_memory_type_t type)
{
    Param param;
    param.memory_type = type;
    return param.with(UCP_OP_ATTR_FIELD_MEMORY_TYPE);
}

PAIR_TEST(Device, TagsGoBetweenAnyTwoKinds, with_unshared_kinds())
{
    uint64_t seed = 0;
    for (size_t size : {size_t{8}, 9000 + KiB, MiB + 300 * KiB}) {
        for (Kind from : KINDS) {
            for (Kind to : KINDS) {
                side.transfer(GpuBuffer(side.is_first ? from : to, size), ++seed);
            }
        }
    }
}

PAIR_TEST(Device, TagsOfEverySizeArriveExpectedOrNot, plain())
{
    for (size_t size : edge_sizes(MiB)) {
        GpuBuffer buffer(Kind::device, size);
        side.transfer(buffer, 2 * size);
        if (!side.is_first) {
            await_message(side.node, 2 * size + 1, false);
        }
        side.transfer(buffer, 2 * size + 1);
    }
}

PAIR_TEST(Device, HintsHandlesAndFlagsChangeNoByte, plain())
{
    for (size_t size : {size_t{64}, 600 * KiB}) {
        GpuBuffer buffer(Kind::device, size);
        Region region(side.node, map_params(buffer.data, size));
        side.transfer(buffer, 1, with_hint(UCS_MEMORY_TYPE_CUDA));
        side.transfer(buffer, 2, with_hint(UCS_MEMORY_TYPE_UNKNOWN));
        side.transfer(buffer, 3, with_hint(UCS_MEMORY_TYPE_ZE_HOST)); // an older binary's "unknown"
        side.transfer(buffer, 4, Param().with_memh(region.memh));
        side.transfer(buffer, 5, Param().with(UCP_OP_ATTR_FLAG_FAST_CMPL));
        side.transfer(buffer, 6, Param().with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
        side.transfer(GpuBuffer(Kind::host, size), 7, with_hint(UCS_MEMORY_TYPE_CUDA));
    }
}

PAIR_TEST(Device, TheOldCallsServeItToo, plain())
{
    GpuBuffer buffer(Kind::device, side.is_first ? pattern(8) : Bytes(8));
    ucp_datatype_t words = ucp_dt_make_contig(4);
    side.transfer(GpuBuffer(Kind::host, 8), 2);
    EXPECT_OK(wait_request(
        side.is_first
            ? ucp_tag_send_nb(side.ep, buffer.data, 2, words, 1, [](void *, ucs_status_t) {})
            : ucp_tag_recv_nb(side.node.worker, buffer.data, 2, words, 1, EXACT,
                              [](void *, ucs_status_t, ucp_tag_recv_info_t *) {})));
    EXPECT_TRUE(same(pattern(8), buffer.contents()));
}

PAIR_TEST(Device, ATruncatedOrCanceledReceiveWritesNothing, plain())
{
    for (size_t size : {size_t{100}, MiB}) {
        GpuBuffer buffer(Kind::device, side.is_first ? pattern(size) : Bytes(size));
        if (side.is_first) {
            EXPECT_OK(tag_send_sync(side.ep, buffer, 1).wait());
            continue;
        }
        Op unwanted             = tag_recv(side.node, buffer, 2);
        ucp_request_attr_t attr = {UCP_REQUEST_ATTR_FIELD_MEM_TYPE};
        EXPECT_OK(ucp_request_query(unwanted.request(), &attr));
        EXPECT_EQ(UCS_MEMORY_TYPE_CUDA, attr.mem_type);
        ucp_request_cancel(side.node.worker, unwanted.request());
        EXPECT_EQ(UCS_ERR_CANCELED, unwanted.wait());
        EXPECT_EQ(UCS_ERR_MESSAGE_TRUNCATED,
                  tag_recv(side.node, buffer.part(0, size - 1), 1).wait());
        EXPECT_TRUE(same(Bytes(size), buffer.contents()));
    }
}

// Entries of mixed kinds, the first on the host and some empty.
struct List {
    List(const Bytes &contents, uint64_t seed)
    {
        Random random(seed);
        for (size_t done = 0; done < contents.size(); done += entries.back().length) {
            size_t length = std::min(random.below(contents.size() / 3), contents.size() - done);
            length        = random.below(5) == 0 ? 0 : length;
            Kind kind     = done == 0 ? Kind::host : KINDS[random.below(std::size(KINDS))];
            buffers.emplace_back(kind, Bytes(&contents[done], &contents[done] + length));
            entries.push_back({buffers.back().data, length});
        }
    }

    operator Span() const // NOLINT(google-explicit-constructor)
    {
        return {entries.data(), entries.size(), ucp_dt_make_iov()};
    }

    Bytes contents() const
    {
        Bytes all;
        for (const GpuBuffer &buffer : buffers) {
            Bytes part = buffer.contents();
            all.insert(all.end(), part.begin(), part.end());
        }
        return all;
    }

    std::deque<GpuBuffer> buffers;
    std::vector<ucp_dt_iov_t> entries;
};

PAIR_TEST(Device, AnIovMayMixKinds, plain())
{
    for (size_t size : {size_t{90}, 40 * KiB, 2 * MiB}) {
        List list(side.is_first ? pattern(size) : Bytes(size), size + side.is_first);
        EXPECT_OK(
            (side.is_first ? tag_send(side.ep, list, 1) : tag_recv(side.node, list, 1)).wait());
        EXPECT_TRUE(same(pattern(size), list.contents()));

        Window window(side, Kind::device, Bytes(size));
        List back(Bytes(size), size + 2);
        EXPECT_OK(put(side.ep, list, window.remote, window.key).wait());
        EXPECT_OK(flush(side.ep).wait());
        EXPECT_OK(get(side.ep, back, window.remote, window.key).wait());
        EXPECT_TRUE(same(pattern(size), back.contents()));
        side.meet();
    }
}

PAIR_TEST(Device, AGenericDatatypeMeetsIt, plain())
{
    for (size_t size : {size_t{96}, MiB}) {
        Buffer generic(Layout::generic, Bytes(size), 12 - size / MiB * 4);
        GpuBuffer device(Kind::device, pattern(size)), back(Kind::device, size);
        if (side.is_first) {
            EXPECT_OK(tag_send(side.ep, device, 1).wait());
            EXPECT_OK(tag_recv(side.node, back, 2).wait());
            EXPECT_TRUE(same(pattern(size), back.contents()));
        } else {
            EXPECT_OK(tag_recv(side.node, generic, 1).wait());
            EXPECT_OK(tag_send(side.ep, generic, 2).wait());
        }
    }
}

PAIR_TEST(Device, ActiveMessagesLeaveItAndLandInIt, plain())
{
    struct Landing {
        const Node &node;
        const GpuBuffer *buffer;
        Ops ops;
    } landing{side.node, nullptr, {}};
    ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID |
                                      UCP_AM_HANDLER_PARAM_FIELD_CB |
                                      UCP_AM_HANDLER_PARAM_FIELD_ARG};
    handler.arg                    = &landing;
    handler.cb = [](void *arg, const void *header, size_t header_length, void *data, size_t,
                    const ucp_am_recv_param_t *param) {
        auto *self = static_cast<Landing *>(arg);
        EXPECT_TRUE(same(pattern(header_length, 9), header));
        self->ops.push_back(am_recv_data(self->node, data, *self->buffer));
        return param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV ? UCS_INPROGRESS : UCS_OK;
    };
    REQUIRE_OK(ucp_worker_set_am_recv_handler(side.node.worker, &handler));
    for (uint32_t flags : {0, +UCP_AM_SEND_FLAG_EAGER, +UCP_AM_SEND_FLAG_RNDV}) {
        for (size_t size : {size_t{8}, 20 * KiB, MiB}) {
            for (size_t header : {0, 16, 3000}) {
                GpuBuffer buffer(Kind::device, side.is_first ? pattern(size) : Bytes(size));
                landing.buffer = &buffer;
                side.meet();
                if (side.is_first) {
                    landing.ops.push_back(
                        am_send(side.ep, 0, pattern(header, 9), buffer, Param().with_flags(flags)));
                }
                progress_until([&] { return !landing.ops.empty(); });
                EXPECT_OK(wait_all(std::exchange(landing.ops, {})));
                EXPECT_TRUE(same(pattern(size), buffer.contents())) << flags << " " << header;
                side.meet();
            }
        }
    }
}

PAIR_TEST(Device, AStreamKeepsItsOrderAndWholeElements, plain())
{
    constexpr size_t size = 6 * MiB; // more than the window of credit
    GpuBuffer buffer(Kind::device, side.is_first ? pattern(size) : Bytes(size));
    Random random(side.is_first);
    Ops sends;
    for (size_t done = 0; done < size;) {
        size_t length = std::min(8 * (1 + random.below(random.below(2) ? 8 : 60000)), size - done);
        if (side.is_first) {
            length -= length > 8 ? 3 : 0;
            sends.push_back(stream_send(side.ep, buffer.part(done, length)));
            done += length;
            continue;
        }
        Op receive = stream_recv(side.ep, {buffer.data + done, length / 8, ucp_dt_make_contig(8)});
        ASSERT_OK(receive.wait());
        ASSERT_EQ(0u, receive.length() % 8);
        done += receive.length();
    }
    EXPECT_OK(wait_all(sends));
    EXPECT_TRUE(same(pattern(size), buffer.contents()));
}

PAIR_TEST(Device, PutAndGetGoBetweenAnyTwoKinds, with_unshared_kinds())
{
    constexpr size_t room = 300 * KiB;
    uint64_t seed         = 0;
    for (Kind remote : KINDS) {
        Window window(side, remote, Bytes(room));
        for (Kind local : KINDS) {
            for (size_t size : {size_t{5}, room - 7}) {
                GpuBuffer source(local, pattern(size, ++seed)), back(local, size);
                EXPECT_OK(put(side.ep, source, window.remote + 7, window.key).wait());
                EXPECT_OK(flush(side.ep).wait());
                side.meet();
                EXPECT_TRUE(same(pattern(size, seed), &window.buffer.contents()[7])) << seed;
                EXPECT_OK(get(side.ep, back, window.remote + 7, window.key).wait());
                EXPECT_TRUE(same(pattern(size, seed), back.contents())) << seed;
                side.meet();
            }
        }
    }
}

PAIR_TEST(DevicePath, ItMeetsAllocatedHostMemory, plain())
{
    Region region(side.node, MiB, Memory::allocated);
    Key key(side.ep, side.trade(region.packed_key()));
    GpuBuffer source(Kind::device, pattern(MiB)), back(Kind::device, MiB);
    side.other.send_number(region.address());
    uint64_t remote = side.other.receive_number();
    EXPECT_OK(put(side.ep, source, remote, key).wait());
    EXPECT_OK(flush(side.ep).wait());
    EXPECT_OK(get(side.ep, back, remote, key).wait());
    EXPECT_TRUE(same(pattern(MiB), back.contents()));
    side.meet();
}

PAIR_TEST(DevicePath, AFenceOrdersPutsAndAFlagOnTheHostFollowsItsData, plain())
{
    constexpr size_t size = 3000;
    Window data(side, Kind::device, Bytes(size)), flag(side, Kind::host, Bytes(8));
    for (uint8_t round = 1; round < 12; round++) {
        GpuBuffer stale(round % 2 ? Kind::device : Kind::host, pattern(size, 99));
        GpuBuffer fresh(round % 3 ? Kind::device : Kind::host, pattern(size, round));
        if (side.is_first) {
            Ops ops;
            ops.push_back(put(side.ep, stale, data.remote, data.key));
            ucp_worker_fence(side.node.worker);
            ops.push_back(put(side.ep, fresh, data.remote, data.key));
            ucp_worker_fence(side.node.worker);
            ops.push_back(put(side.ep, span_of(round), flag.remote, flag.key));
            EXPECT_OK(wait_all(ops));
        } else {
            progress_until([&] { return flag.region.load<uint8_t>() == round; });
            EXPECT_TRUE(same(pattern(size, round), data.buffer.contents()));
        }
        side.meet();
    }
}

// The two would arrive in one progress call, and the copy ends only for one who waits for it.
SIM_PAIR_TEST(DevicePath, AFenceHoldsAMessageUntilTheDeviceHasThePut, plain())
{
    Window data(side, Kind::device, Bytes(3000));
    Bytes fresh = pattern(3000);
    side.transfer(GpuBuffer(Kind::host, 8), 2); // connects
    side.meet();
    if (side.is_first) {
        Ops ops;
        ops.push_back(put(side.ep, fresh, data.remote, data.key));
        ucp_worker_fence(side.node.worker);
        ops.push_back(tag_send(side.ep, Bytes(), 1));
        settle();
        side.other.notify();
        EXPECT_OK(wait_all(ops));
    } else {
        Op told = tag_recv(side.node, Bytes(), 1);
        told.then([&] { EXPECT_TRUE(same(fresh, data.buffer.contents())); });
        cudaSimHold(1);
        side.other.await_without_progress();
        EXPECT_OK(told.wait());
        cudaSimHold(0);
    }
    side.meet();
}

PAIR_TEST(Device, AtomicsTakeTargetsOperandsAndRepliesOnIt, plain())
{
    auto word = [](uint64_t value, size_t size) {
        Bytes bytes(size);
        memcpy(bytes.data(), &value, size);
        return bytes;
    };
    const struct {
        ucp_atomic_op_t op;
        uint64_t operand, after;
    } steps[] = {{UCP_ATOMIC_OP_ADD, 5, 5},   {UCP_ATOMIC_OP_OR, 10, 15},
                 {UCP_ATOMIC_OP_AND, 6, 6},   {UCP_ATOMIC_OP_XOR, 3, 5},
                 {UCP_ATOMIC_OP_CSWAP, 4, 5}, {UCP_ATOMIC_OP_CSWAP, 5, 77},
                 {UCP_ATOMIC_OP_SWAP, 40, 40}};
    for (Kind target : {Kind::device, Kind::managed, Kind::host}) {
        for (auto [local, size] :
             {std::pair{Kind::device, 8}, {Kind::device, 4}, {Kind::host, 8}}) {
            Window window(side, target, Bytes(8));
            uint64_t before = 0;
            auto start      = [&, size = size](ucp_atomic_op_t op, void *operand, Param param) {
                return Op(Op::Kind::send, param.with_datatype(ucp_dt_make_contig(size)),
                               [&](const ucp_request_param_t *given, Op::State &) {
                              return ucp_atomic_op_nbx(side.ep, op, operand, 1, window.remote,
                                                            window.key, given);
                          });
            };
            for (const auto &step : steps) {
                GpuBuffer operand(local, word(step.operand, size)), reply(local, word(77, size));
                EXPECT_OK(start(step.op, operand.data, Param().with_reply(reply.data)).wait());
                EXPECT_EQ(word(std::exchange(before, step.after), size), reply.contents());
            }
            EXPECT_OK(start(UCP_ATOMIC_OP_ADD, GpuBuffer(local, word(2, size)).data, {}).wait());
            EXPECT_OK(flush(side.ep).wait());
            side.meet();
            EXPECT_EQ(word(42, 8), window.buffer.contents());
        }
    }
}

// More at once than there are pinned slots, in both directions.
PAIR_TEST(Device, ManyTransfersShareTheStagingMemory, plain())
{
    constexpr size_t count = 40, room = 400 * KiB;
    GpuBuffer source(Kind::device, pattern(count * room)), target(Kind::device, count * room);
    Window window(side, Kind::device, pattern(count * room));
    Bytes expected(count * room), all = pattern(count * room);
    Random random(7);
    Ops ops;
    for (size_t i = 0; i < count; i++) {
        size_t at = i * room, length = 1 + random.below(i % 3 == 0 ? 2000 : room);
        std::copy_n(&all[at], length, &expected[at]);
        if (random.below(3) == 0) {
            ops.push_back(get(side.ep, target.part(at, length), window.remote + at, window.key));
        } else {
            ops.push_back(tag_send(side.ep, source.part(at, length), i));
            ops.push_back(tag_recv(side.node, target.part(at, room), i));
        }
    }
    EXPECT_OK(wait_all(ops));
    EXPECT_TRUE(same(expected, target.contents()));
    EXPECT_LE(gpu_is_real() ? 0 : cudaSimLive("pinned"), 4 << 20);
    side.meet();
}

SIM_PAIR_TEST(DevicePath, TheFastestPathServes, plain())
{
    GpuBuffer buffer(Kind::device, 8 * MiB);
    side.transfer(GpuBuffer(Kind::host, MiB), 1); // the lanes learn of the peer
    Window window(side, Kind::device, Bytes(8 * MiB));
    side.transfer(buffer, 2);
    EXPECT_OK(put(side.ep, buffer, window.remote, window.key).wait());
    EXPECT_OK(get(side.ep, buffer, window.remote, window.key).wait());
    side.meet();
    int copies = cudaSimCalls("cuMemcpyAsync");
    if (side.has_ipc) {
        EXPECT_EQ(side.is_first ? 2 : 3, copies);
    } else if (side.has_rdma) {
        EXPECT_EQ(0, copies);
        EXPECT_EQ(side.is_first ? 1 : 2, cudaSimCalls("cuFlushGPUDirectRDMAWrites"));
    } else {
        EXPECT_GE(copies, 5 * 32); // in slots of 256 KiB
        EXPECT_EQ(0, cudaSimCalls("cuIpcOpenMemHandle_v2"));
    }
}

SIM_PAIR_TEST(DevicePath, SmallBlocksShareBatches, plain())
{
    constexpr size_t count = 1024, block = 520;
    GpuBuffer source(Kind::device, pattern(count * block)), back(Kind::device, count * block);
    Window window(side, Kind::device, Bytes(count * block));
    side.transfer(GpuBuffer(Kind::host, 8), 1);
    for (bool is_put : {true, false}) {
        Ops ops;
        for (size_t i = 0; side.is_first && i < count; i++) {
            size_t at = i * 5 % count * block;
            ops.push_back((is_put ? put : get)(side.ep, (is_put ? source : back).part(at, block),
                                               window.remote + at, window.key,
                                               Param().with(UCP_OP_ATTR_FLAG_MULTI_SEND)));
        }
        if (side.is_first) {
            side.other.notify(); // the target finds them all at once
        } else {
            side.other.await_without_progress();
        }
        EXPECT_OK(flush(side.ep).wait());
        side.meet();
        EXPECT_OK(wait_all(ops));
    }
    EXPECT_TRUE(same(pattern(count * block), (side.is_first ? back : window.buffer).contents()));
    // How many reach the target together is up to the scheduler, but for its first gets.
    int batches = cudaSimCalls("cuEventRecord");
    if (side.has_ipc) {
        EXPECT_LE(batches, 8);
    } else if (!side.has_rdma) {
        EXPECT_LT(batches, side.is_first ? count + count / 4 : 2 * count - 32);
    }
}

PAIR_TEST(DevicePath, AFencedPutSendsWhatAGetBeforeItBrought, plain())
{
    constexpr size_t block = 1000;
    GpuBuffer local(Kind::device, pattern(2 * block, 5));
    Window window(side, Kind::device, pattern(3 * block));
    Param more = Param().with(UCP_OP_ATTR_FLAG_MULTI_SEND);
    Ops ops;
    side.transfer(GpuBuffer(Kind::host, 8), 2); // connects
    side.meet();
    if (!side.is_first) {
        side.other.await_without_progress(); // so that the other's get is slow
    }
    ops.push_back(get(side.ep, local.part(0, block), window.remote, window.key, more));
    ops.push_back(put(side.ep, local.part(block, block), window.remote + block, window.key, more));
    ucp_worker_fence(side.node.worker);
    ops.push_back(put(side.ep, local.part(0, block), window.remote + 2 * block, window.key, more));
    ucp_worker_fence(side.node.worker);
    ops.push_back(tag_send(side.ep, Bytes(), 1));
    if (side.is_first) {
        settle();
        side.other.notify();
    }
    Op told = tag_recv(side.node, Bytes(), 1);
    told.then([&] { EXPECT_TRUE(same(pattern(block), &window.buffer.contents()[2 * block])); });
    EXPECT_OK(told.wait());
    EXPECT_OK(wait_all(ops));
    side.meet();
}
