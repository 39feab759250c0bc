// Links that are lost and come back, on the sim transport. The simulation does the same at random.
#include "api_test.h"
#include "raw.h"

#include <sim/transport.h>

using namespace test;

class Failover : public ApiTest
{
protected:
    void SetUp() override
    {
        sim_reset(1);
        ApiTest::SetUp();
        error_mode = UCP_ERR_HANDLING_MODE_FAILOVER;
    }

    void TearDown() override
    {
        sim_cut_links(0);
        ApiTest::TearDown();
    }

    bool uses_only(const char *device)
    {
        return ep().transports() == std::string("sim/") + device + " ";
    }
};

INSTANTIATE_TEST_SUITE_P(, Failover, testing::Values(Variant{"sim", "sim"}), variant_name);

TEST_P(Failover, TheMainLaneMovesAndComesBackWithALineForEach)
{
    options.set("MAX_RNDV_RAILS", "1");
    warm_up();
    Region region(receiver(), MiB, Memory::heap);
    Key key(ep(), region);
    sim_cut_links(1);
    use_every_protocol(region, key, 100 * KiB);
    progress_until([&] { return uses_only("sim1"); });
    EXPECT_LOGGED("sim/sim0 (it went silent): sim/sim1 takes over");

    sim_cut_links(0);
    progress_until([&] { return uses_only("sim0"); });
    use_every_protocol(region, key, 100 * KiB);
    EXPECT_LOGGED("the link over sim/sim0 is back");
    EXPECT_EQ(0, ep().errors + reverse_ep().errors);
}

TEST_P(Failover, ALinkThatWasOutAtTheStartIsUsedOnceItIsBack)
{
    options.set("MAX_RNDV_RAILS", "1");
    sim_cut_links(1);
    warm_up();
    ASSERT_TRUE(uses_only("sim1"));
    sim_cut_links(0);
    progress_until([&] { return uses_only("sim0"); });
    transfer(ep(), receiver());
    EXPECT_EQ(0, ep().errors + reverse_ep().errors);
}

TEST_P(Failover, WithNoLinkLeftThePeerFails)
{
    sim_settings.outage = 300 * UCS_MSEC;
    warm_up();
    sim_cut_links(SIM_ALL_DEVICES);
    Bytes data = pattern(MiB);
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, tag_send(ep(), data, 1).wait());
    EXPECT_EQ(1, ep().errors);
}

TEST_P(Failover, APeerThatIsGoneIsNotWaitedFor)
{
    sim_settings.outage = 1000 * UCS_SEC;
    error_mode          = UCP_ERR_HANDLING_MODE_NONE;
    options.set("LANEWAY_FAILOVER", "y");
    warm_up();
    sim_cut_links(1); // so that its last words are lost
    receiver().destroy_worker();
    Bytes data = pattern(MiB);
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, tag_send(ep(), data, 1).wait());
    EXPECT_LOGGED("a peer went away");
}

TEST_P(Failover, AWorkerThatEndsFirstMovesItsLastMessagesToAnotherLink)
{
    options.set("MAX_RNDV_RAILS", "1");
    warm_up();
    Bytes data = pattern(1000), dest(1000), unwanted(8);
    Op late    = tag_recv(sender(), unwanted, 2);
    ASSERT_OK(tag_send(reverse_ep(), unwanted, 2).status());
    sim_cut_links(1);
    ASSERT_OK(tag_send(ep(), data, 1).status());
    late.then([] { ADD_FAILURE() << "a callback ran inside ucp_worker_destroy"; });
    late.abandon();
    sender().destroy_worker();
    ASSERT_OK(tag_recv(receiver(), dest, 1).wait());
    EXPECT_TRUE(same(data, dest));
    EXPECT_LOGGED("sim/sim1 takes over");
}

TEST_P(Failover, WhatIsKeptForReplayIsBounded)
{
    sim_settings.queue_depth = 1000000;
    warm_up();
    Bytes data = pattern(8000), dest(8000);
    Ops sends;
    {
        Pause busy(receiver());
        for (int i = 0; i < 3000; i++) {
            sends.push_back(tag_send(ep(), data, 1));
        }
        settle();
        EXPECT_FALSE(sends.back().done());
        EXPECT_LT(raw_kept_for_replay(ep()), 9 * MiB);
    }
    for (int i = 0; i < 3000; i++) {
        ASSERT_OK(tag_recv(receiver(), dest, 1).wait());
    }
    ASSERT_OK(wait_all(sends));
    settle();
    EXPECT_LT(raw_kept_for_replay(ep()), 300 * KiB);
}

TEST_P(Failover, ALostRailCostsOnlyBandwidthInAnyMode)
{
    error_mode = UCP_ERR_HANDLING_MODE_NONE;
    for (unsigned caps : {0U, unsigned{UCT_LANE_CAP_GET}}) {
        sim_settings.caps = caps;
        Node source(options), sink(options);
        Endpoint &ep = source.connect(sink.address());
        auto rails   = [&] { return ep.transports() == "sim/sim0 sim/sim1 "; };
        progress_until([&] { return transfer(ep, sink, MiB), rails(); });

        Bytes data = pattern(4 * MiB), dest(4 * MiB);
        Op recv = tag_recv(sink, dest, 1), send = tag_send(ep, data, 1);
        progress();
        sim_cut_links(2);
        ASSERT_OK(recv.wait());
        ASSERT_OK(send.wait());
        EXPECT_TRUE(same(data, dest));
        progress_until([&] { return !rails(); });
        EXPECT_LOGGED("sim/sim0 takes over");

        sim_cut_links(0);
        progress_until([&] { return transfer(ep, sink, MiB), rails(); });
        transfer(ep, sink, MiB);
        EXPECT_LOGGED("sim/sim1 is back");
        EXPECT_EQ(0, ep.errors);
    }
}

// Until the target has closed the lost rail, what was given up on it may still land.
TEST_P(Failover, APutGoesAgainOnlyAfterTheTargetHasClosedTheLostRail)
{
    error_mode = UCP_ERR_HANDLING_MODE_NONE;
    options.set("MAX_RMA_RAILS", "2");
    warm_up();
    auto rails = [&] { return ep().transports() == "sim/sim0 sim/sim1 "; };
    progress_until([&] { return transfer(ep(), receiver(), MiB), rails(); });
    Region region(receiver(), 4 * MiB, Memory::heap);
    Key key(ep(), region);
    Bytes older = pattern(4 * MiB, 1), newer = pattern(4 * MiB, 2);
    Ops ops;
    {
        Pause busy(receiver());
        sim_cut_links(2);
        ops.push_back(put(ep(), older, region.address(), key));
        progress_until([&] { return !rails(); });
        settle();
    }
    sim_settings.held_close = 2;
    settle();
    EXPECT_FALSE(ops.back().done());
    sim_settings.held_close = 0;
    ucp_worker_fence(sender().worker);
    ops.push_back(put(ep(), newer, region.address(), key));
    ops.push_back(flush(ep()));
    ASSERT_OK(wait_all(ops));
    settle();
    EXPECT_GT(sim_counts.late_writes, 0U);
    EXPECT_TRUE(same(newer, region.data));
    EXPECT_LOGGED("sim/sim0 takes over");
}
