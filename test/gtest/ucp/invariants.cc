// Three rules, on the simulated transport, which can hold, refuse or complete any operation:
//   - whatever a completion, reply or flush reads is written before the operation is posted
//   - an operation takes effect once, whichever of its four results the transport gives
//   - whoever joins after progress began is served
#include "api_test.h"

#include <sim/transport.h>
#include <ucp/base/wire.h>

#include <deque>
#include <set>

using namespace test;

class Invariant : public ApiTest
{
protected:
    Invariant()
    {
        sim_reset(env_number("LANEWAY_TEST_SEED", 1));
        options.set("NET_DEVICES", "sim0");
        error_mode = UCP_ERR_HANDLING_MODE_PEER;
    }

    void TearDown() override
    {
        key.reset();
        region.reset();
        ApiTest::TearDown();
        EXPECT_EQ(0u, sim_counts.lanes + sim_counts.loans);
    }

    void start()
    {
        warm_up();
        region = std::make_unique<Region>(receiver(), 256 * KiB, Memory::heap);
        key    = std::make_unique<Key>(ep(), *region);
    }

    void run_every_protocol()
    {
        for (size_t size : {1, 8, 5000, 15000, 200000}) {
            use_every_protocol(*region, *key, size);
        }
    }

    static unsigned messages_sent()
    {
        unsigned total = 0;
        for (unsigned id = UCP_MSG_NOTICE + 1; id < UCT_MESSAGE_IDS; id++) {
            total += std::exchange(sim_counts.sent[id], 0);
        }
        return total;
    }

    void fetch_adds_are_distinct(size_t count)
    {
        std::vector<uint64_t> olds(count);
        uint64_t before = region->load<uint64_t>();
        Ops ops;
        for (uint64_t &old : olds) {
            ops.push_back(atomic_op(ep(), UCP_ATOMIC_OP_ADD, 1, 8, &old, region->address(), *key));
            REQUIRE_OK(ucp_atomic_add64(ep(), 1, region->address(), *key));
        }
        REQUIRE_OK(flush(ep()).wait());
        REQUIRE_OK(wait_all(ops));
        EXPECT_EQ(before + 2 * count, region->load<uint64_t>());
        EXPECT_EQ(count, std::set<uint64_t>(olds.begin(), olds.end()).size());
    }

    std::unique_ptr<Region> region;
    std::unique_ptr<Key> key;
};

INSTANTIATE_TEST_SUITE_P(, Invariant, testing::Values(Variant{"sim", "sim"}), variant_name);

TEST_P(Invariant, AFlushWaitsForAHeldPutThoughALaterOneEndsInsideItsCall)
{
    start();
    Bytes data            = pattern(4 * KiB);
    sim_settings.held_rma = SIM_ALL_DEVICES;
    Op held               = put(ep(), data, region->address(), *key);
    ASSERT_EQ(1u, sim_counts.rma_in_flight);
    sim_settings.held_rma    = 0;
    sim_settings.done_inline = 1024;
    EXPECT_OK(put(ep(), data, region->address(data.size()), *key).status());
    sim_settings.held_rma = SIM_ALL_DEVICES;

    Op flushes[] = {flush(ep()), flush(sender())};
    settle();
    EXPECT_FALSE(flushes[0].done() || flushes[1].done());
    sim_settings.held_rma = 0;
    EXPECT_OK(flushes[0].wait());
    EXPECT_OK(flushes[1].wait());
    EXPECT_TRUE(held.done() && same(data, region->data));
}

TEST_P(Invariant, AFlushWaitsForWhatIsQueuedUnappliedOrUnacknowledged)
{
    start();
    uint64_t word            = 7;
    sim_settings.refused_ids = 1u << UCP_MSG_PUT | 1u << UCP_MSG_NOTICE;
    Op written               = put(ep(), span_of(word), region->address(), *key);
    Op flushed               = flush(ep());
    settle();
    EXPECT_FALSE(written.done() || flushed.done());
    {
        Pause busy(receiver());
        sim_settings.refused_ids = 1u << UCP_MSG_NOTICE;
        settle();
        EXPECT_TRUE(written.done() && !flushed.done());
    }
    settle();
    EXPECT_TRUE(region->load<uint64_t>() == word && !flushed.done());
    sim_settings.refused_ids = 0;
    EXPECT_OK(flushed.wait());
}

TEST_P(Invariant, AWaitingFlushEndsWhenARefusedPostThenFails)
{
    start();
    Bytes data               = pattern(200 * KiB);
    sim_settings.refused_ids = 1u << SIM_ID_RMA;
    Op written               = put(ep(), data, region->address(), *key);
    Op flushed               = flush(sender());
    settle();
    sim_settings.refused_ids = 0;
    sim_settings.fault       = 1024;
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, flushed.wait());
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, written.status());
}

TEST_P(Invariant, FragmentsThatEndInlineOrOutOfOrderCompleteOnceAfterTheLast)
{
    start();
    sim_settings.done_inline = 1024;
    sim_settings.defer       = 512;
    sim_settings.delay       = 512;
    for (int i = 0; i < 30; i++) {
        Bytes data = pattern(region->size, i);
        Op written = put(ep(), data, region->address(), *key);
        written.then(
            [&] { EXPECT_TRUE(sim_counts.rma_in_flight == 0 && same(data, region->data)); });
        ASSERT_OK(written.wait());
    }
}

TEST_P(Invariant, EveryResultOfASendGivesTheSameMessages)
{
    start();
    messages_sent();
    run_every_protocol();
    const unsigned expected     = messages_sent();
    const unsigned chances[][3] = {{0, 1024, 0},   {0, 0, 1024},   {800, 0, 0},
                                   {800, 1024, 0}, {800, 0, 1024}, {400, 400, 400}};
    for (const auto &chance : chances) {
        sim_settings.refuse      = chance[0];
        sim_settings.defer       = chance[1];
        sim_settings.done_inline = chance[2];
        run_every_protocol();
        EXPECT_EQ(expected, messages_sent()) << chance[0] << " " << chance[1] << " " << chance[2];
        fetch_adds_are_distinct(500);
        EXPECT_EQ(1500u, messages_sent());
    }
}

TEST_P(Invariant, AnErrorInSendingAnyKindOfMessageEndsEveryOperationOnce)
{
    region                 = std::make_unique<Region>(receiver(), 256 * KiB, Memory::heap);
    const AmHandler ignore = [](const ActiveMessage &) { return UCS_OK; };
    set_handler(receiver(), 1, ignore);
    for (unsigned id = 0; id < UCP_MSG_FAILOVER; id++) {
        SCOPED_TRACE("message id " + std::to_string(id));
        Endpoint &out = sender().connect(receiver().address(), error_mode);
        Endpoint &in  = receiver().connect(sender().address(), error_mode);
        Key remote(out, *region);
        transfer(out, receiver());
        settle();

        sim_settings.refused_ids = 1u << id;
        const Bytes data[]       = {pattern(8), pattern(15000), pattern(200000), pattern(200000)};
        Bytes dests[]            = {Bytes(8), Bytes(15000), Bytes(200000), Bytes(200000)};
        Buffer generic(Layout::generic, data[3]);
        uint64_t words[3] = {};
        Ops sends, receives;
        for (ucp_tag_t i = 0; i < std::size(data); i++) {
            receives.push_back(tag_recv(receiver(), dests[i], id << 8 | i));
            sends.push_back(tag_send(out, i < 3 ? Span(data[i]) : Span(generic), id << 8 | i));
        }
        sends.push_back(am_send(out, 1, {nullptr, 0}, data[0]));
        sends.push_back(am_send(out, 1, {nullptr, 0}, data[1]));
        sends.push_back(stream_send(out, data[0]));
        sends.push_back(put(out, span_of(words[0]), region->address(), remote));
        sends.push_back(get(out, span_of(words[1]), region->address(), remote));
        sends.push_back(
            atomic_op(out, UCP_ATOMIC_OP_ADD, 1, 8, &words[2], region->address(), remote));
        sends.push_back(flush(out));
        settle();

        sim_settings.refused_ids = 0;
        sim_settings.fault       = 1024;
        EXPECT_NE(UCS_OK, wait_all(sends));
        progress_until([&] { return out.errors > 0 && in.errors > 0; });
        sim_settings.fault = 0;
        for (size_t i = 0; i < receives.size(); i++) {
            if (!receives[i].done()) {
                ucp_request_cancel(receiver().worker, receives[i].request());
            }
            EXPECT_TRUE(receives[i].wait() != UCS_OK || same(data[i], dests[i])) << i;
        }
        EXPECT_EQ(2, out.errors + in.errors);
        EXPECT_OK(force_close(out).wait());
        EXPECT_OK(force_close(in).wait());
    }
}

TEST_P(Invariant, TheSmallestLanesWithNoRdmaCarryEverything)
{
    sim_settings.max_message = UCT_MIN_MESSAGE;
    sim_settings.queue_depth = 1;
    sim_settings.unsupported = 700;
    sim_settings.refuse = sim_settings.defer = sim_settings.done_inline = 300;
    options.set("RNDV_SCHEME", "put_zcopy");
    error_mode = UCP_ERR_HANDLING_MODE_NONE;
    start();
    run_every_protocol();
    fetch_adds_are_distinct(100);
}

TEST_P(Invariant, AnAtomicRunsOnceWhileItsReplyIsRefused)
{
    start();
    uint64_t old             = 9;
    sim_settings.refused_ids = 1u << UCP_MSG_DATA;
    Op fetch = atomic_op(ep(), UCP_ATOMIC_OP_ADD, 5, 8, &old, region->address(), *key);
    settle();
    EXPECT_FALSE(fetch.done());
    sim_settings.refused_ids = 0;
    EXPECT_OK(fetch.wait());
    EXPECT_EQ(0u, old);
    EXPECT_EQ(5u, region->load<uint64_t>());
}

TEST_P(Invariant, ASendWhoseRtsWasRefusedMayStillGoEager)
{
    options.set("MAX_UNEXPECTED", "1k");
    start();
    Bytes data = pattern(12000), dest(12000);
    ASSERT_OK(tag_send(ep(), data, 1).wait());
    settle(); // now the sender is throttled
    sim_settings.refused_ids = 1u << UCP_MSG_TAG_RTS;
    Op send                  = tag_send(ep(), data, 2);
    ASSERT_OK(tag_recv(receiver(), dest, 1).wait());
    Op recv = tag_recv(receiver(), dest, 2);
    settle();
    sim_settings.refused_ids = 1u << UCP_MSG_MORE; // it is matched while it is still leaving
    settle();
    sim_settings.refused_ids = 0;
    ASSERT_OK(send.wait());
    ASSERT_OK(recv.wait());
    settle();
    EXPECT_EQ(0, ep().errors);
}

TEST_P(Invariant, APackMayGiveNothingForAWhile)
{
    static int calls;
    ucp_generic_dt_ops_t ops = {};
    ops.start_pack           = [](void *, const void *, size_t) -> void           *{ return nullptr; };
    ops.packed_size          = [](void *) { return size_t{40}; };
    ops.finish               = [](void *) {};
    ops.pack                 = [](void *, size_t offset, void *dest, size_t) -> size_t {
        if (++calls % 3 != 0) {
            return 0;
        }
        *static_cast<uint8_t *>(dest) = pattern(40)[offset];
        return 1;
    };
    ucp_datatype_t reluctant;
    ASSERT_OK(ucp_dt_create_generic(&ops, nullptr, &reluctant));
    Bytes dest(40);
    Op recv = tag_recv(receiver(), dest, 1);
    Op send = tag_send(ep(), {nullptr, 1, reluctant}, 1);
    ucp_dt_destroy(reluctant);
    ASSERT_OK(send.wait());
    ASSERT_OK(recv.wait());
    EXPECT_TRUE(same(pattern(40), dest));
}

class LateJoiner : public ApiTest
{
};

UCP_INSTANTIATE(LateJoiner, two_workers);

TEST_P(LateJoiner, IsServedAlsoAfterAllOthersHaveLeft)
{
    receiver();
    for (int i = 0; i < 4; i++) {
        settle();
        Node newcomer(sender(), options);
        Endpoint &inward = newcomer.connect(receiver().address());
        transfer(inward, receiver());
        ASSERT_OK(flush_close(inward).wait());
        settle();
        Endpoint &outward = receiver().connect(newcomer.address());
        transfer(outward, newcomer, MiB);
        ASSERT_OK(flush_close(outward).wait());
    }
}

TEST_P(LateJoiner, MayJoinFromACallback)
{
    std::deque<Node> others;
    for (int i = 0; i < 8; i++) {
        others.emplace_back(sender(), options);
    }
    std::deque<Op> sends;
    size_t hops     = 0;
    AmHandler relay = [&](const ActiveMessage &) {
        Node &here = hops % 2 == 0 ? receiver() : others[hops / 2];
        if (++hops < 2 * others.size()) {
            Node &next = hops % 2 == 0 ? receiver() : others[hops / 2];
            sends.push_back(am_send(here.connect(next.address()), 1, {nullptr, 0}, {nullptr, 0}));
        }
        return UCS_OK;
    };
    set_handler(receiver(), 1, relay);
    for (Node &other : others) {
        set_handler(other, 1, relay);
    }
    settle();
    sends.push_back(am_send(ep(), 1, {nullptr, 0}, {nullptr, 0}));
    progress_until([&] { return hops == 2 * others.size(); });
    for (const Op &send : sends) {
        ASSERT_OK(send.wait());
    }
}

// An endpoint that is never used has no connection, so there is nothing of it to scan.
TEST_P(LateJoiner, UnusedEndpointsLeaveProgressNothingToDo)
{
    Bytes address = receiver().address();
    for (int i = 0; i < 1000; i++) {
        sender().connect(address);
    }
    unsigned events = 0;
    for (int i = 0; i < 100000; i++) {
        events += ucp_worker_progress(sender().worker);
    }
    EXPECT_EQ(0u, events);
    EXPECT_TRUE(contains(worker_info(sender()), "connections: 0"));
    transfer(ep(), receiver());
}
