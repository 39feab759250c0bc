// The real transports on a host that cuts transfers short, runs out of memory, or watches them.
#include "api_test.h"
#include "fake_host.h"

using namespace test;

class Host : public ApiTest
{
protected:
    void TearDown() override
    {
        fake_host = {};
        ApiTest::TearDown();
    }
};

class ShortCopies : public Host
{
};
class Sockets : public Host
{
};
class Joining : public Host
{
};

static const Variant SHM = {"shm", "sm,self"}, TCP = {"tcp", "tcp,self"};

INSTANTIATE_TEST_SUITE_P(, Sockets, testing::Values(TCP), variant_name);
INSTANTIATE_TEST_SUITE_P(, ShortCopies, testing::Values(SHM), variant_name);
INSTANTIATE_TEST_SUITE_P(, Joining, testing::Values(SHM, TCP), variant_name);

TEST_P(Sockets, MayMoveOneByteInEachCall)
{
    options.set("RNDV_THRESH", "4k");
    warm_up();
    Region region(receiver(), 5000, Memory::heap);
    Key key(ep(), region);
    for (size_t limit : {1, 13}) {
        fake_host.socket_bytes = limit;
        for (size_t size : {1, 8, 3000, 5000}) {
            use_every_protocol(region, key, size);
        }
        std::vector<uint64_t> words(100); // a burst shares one backlog
        Ops burst;
        for (uint64_t &word : words) {
            word = &word - words.data();
            burst.push_back(tag_send(ep(), span_of(word), 2));
        }
        for (uint64_t word : words) {
            uint64_t received = 0;
            ASSERT_OK(tag_recv(receiver(), span_of(received), 2).wait());
            ASSERT_EQ(word, received);
        }
        ASSERT_OK(wait_all(burst));
    }
    EXPECT_GT(fake_host.cut_calls, 50000u);
}

TEST_P(ShortCopies, AreMadeGoodWithMessages)
{
    if (!cross_memory_works()) {
        GTEST_SKIP() << "this host denies cross-memory copies";
    }
    options.set("RNDV_THRESH", "16k").set("ZCOPY_THRESH", "16k");
    warm_up();
    Region region(receiver(), 3 * MiB, Memory::heap);
    Key key(ep(), region);
    fake_host.copy_bytes = 10000;
    for (size_t size : {20000, 3000000}) {
        use_every_protocol(region, key, size);
        // A sender that polls may serve all that with no cross-memory copy. An idle one cannot.
        Bytes data          = pattern(size), dest(size);
        Op send             = tag_send(ep(), data, 9), recv;
        fake_host.cut_calls = 0;
        {
            Pause idle(sender());
            recv = tag_recv(receiver(), dest, 9);
            progress_until([&] { return fake_host.cut_calls > 0; });
        }
        ASSERT_OK(recv.wait());
        ASSERT_OK(send.wait());
        EXPECT_TRUE(same(data, dest));
    }
}

// Each round fails one later allocation of a worker that has been idle and has had no peer yet.
TEST_P(Joining, AFailedAllocationIsReportedAndTheNextTryIsServed)
{
    unsigned failing = 0;
    for (bool has_failed = true; has_failed;) {
        SCOPED_TRACE("allocation " + std::to_string(++failing));
        Node server(options);
        settle();
        Endpoint &joiner = sender().connect(server.address(), UCP_ERR_HANDLING_MODE_PEER);
        Bytes data       = pattern(1000), dest(1000);
        Op recv          = tag_recv(server, dest, 1);
        Op send          = tag_send_sync(joiner, data, 1);
        unsigned left    = failing;
        {
            Pause by_hand(server);
            progress_until([&] {
                fake_host.allocations_to_failure = left;
                ucp_worker_progress(server.worker);
                left = std::exchange(fake_host.allocations_to_failure, 0);
                return send.done();
            });
        }
        has_failed = left == 0;
        if (send.status() != UCS_OK) {
            ASSERT_TRUE(has_failed);
            progress_until([&] { return joiner.errors == 1; });
        }
        if (!recv.done() && send.status() != UCS_OK) {
            ucp_request_cancel(server.worker, recv.request());
        }
        EXPECT_TRUE(recv.wait() == UCS_OK ? same(data, dest) : send.status() != UCS_OK);
        transfer(sender().connect(server.address(), UCP_ERR_HANDLING_MODE_PEER), server, MiB);
        log.take();
    }
    EXPECT_GT(failing, 3u); // at least a lane, an endpoint and a connection
}

TEST_P(Joining, ProgressDoesNotScanAThousandIdleEndpoints)
{
    constexpr size_t endpoints = 1000;
    constexpr size_t polled    = 2 * 32; // the most rings that two workers poll directly
    const Bytes address        = receiver().address();
    sender();
    fake_host.spreads_blocks = true;
    for (size_t i = 0; i < endpoints; i++) {
        transfer(sender().connect(address), receiver());
    }
    fake_host.spreads_blocks = false;
    settle();
    EXPECT_GE(count_touched_pages([&] { worker_info(sender()); }), endpoints) << "this is a scan";
    EXPECT_GE(polled, count_touched_pages([&] {
                  for (int i = 0; i < 500000; i++) {
                      ucp_worker_progress(sender().worker);
                      ucp_worker_progress(receiver().worker);
                  }
              }));
    transfer(ep(), receiver());
}
