// The library as a guest in a process: what it leaves alone, and what it leaves behind.
#include <common/child.h>
#include <common/fixture.h>

#include <ucs/debug/log.h>

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

namespace test
{
namespace
{

using Guest = UcpTest;
UCP_INSTANTIATE(Guest, two_workers);

TEST_P(Guest, StartsNoThreadAndPassesNoDescriptorOn)
{
    const auto threads   = list_directory("/proc/self/task"),
               inherited = list_directory("/proc/self/fd");
    stack_t before, after;
    size_t opened = 0;

    sigaltstack(nullptr, &before);
    options.context.features |= UCP_FEATURE_WAKEUP;
    error_mode = UCP_ERR_HANDLING_MODE_PEER;
    Region region(receiver(), MiB, Memory::allocated);
    transfer(ep(), receiver(), MiB);
    ucp_worker_arm(sender().worker);
    sigaltstack(nullptr, &after);
    EXPECT_TRUE(before.ss_sp == after.ss_sp && before.ss_flags == after.ss_flags);
    if (GetParam().name != "env") { // a registration cache watches for unmapping
        EXPECT_EQ(threads, list_directory("/proc/self/task"));
    }
    for (const std::string &name : list_directory("/proc/self/fd")) {
        if (std::find(inherited.begin(), inherited.end(), name) == inherited.end()) {
            EXPECT_TRUE(fcntl(std::stoi(name), F_GETFD) & FD_CLOEXEC) << name;
            opened++;
        }
    }
    EXPECT_GT(opened, 2u);
}

TEST_P(Guest, AChildThatRunsTheExitHandlersHarmsNothing)
{
    error_mode = UCP_ERR_HANDLING_MODE_PEER;
    Bytes sent = pattern(MiB), received(MiB);
    transfer(ep(), receiver());
    Op send = tag_send(ep(), sent, 1);
    EXPECT_EQ(0, run_in_child([] { exit(0); }));
    ASSERT_OK(tag_recv(receiver(), received, 1).wait());
    ASSERT_OK(send.wait());
    EXPECT_TRUE(same(sent, received));
    Node late(options);
    transfer(late.connect(receiver().address()), receiver(), MiB);
    EXPECT_EQ(0, ep().errors);
}

TEST_P(Guest, WhatIsLeftAtTheEndTakesOneLineAndOnlyOnRequest)
{
    for (ucs_log_level_t level : {UCS_LOG_LEVEL_WARN, UCS_LOG_LEVEL_DIAG}) {
        CapturedOutput log;
        EXPECT_EQ(0, run_in_child([&] {
                      for (int i = 0; i < 1000; i++) {
                          REQUIRE_OK(tag_send(ep(), Bytes(8), 1).wait());
                          tag_recv(receiver(), {nullptr, 0}, 2).abandon();
                      }
                      transfer(ep(), receiver());
                      ucs_log_level = level;
                      receiver().destroy_worker();
                  }));
        EXPECT_EQ(level == UCS_LOG_LEVEL_DIAG ? 1u : 0u, log.lines());
        EXPECT_EQ(level == UCS_LOG_LEVEL_DIAG,
                  contains(log.text(), "1000 requests unfreed and 1000 messages unreceived"));
    }
}

TEST_P(Guest, ClosingEndsWhateverThePeerHasDone)
{
    CapturedOutput log;
    transfer(ep(), receiver());
    transfer(reverse_ep(), sender());
    Op one = flush_close(ep()), other = flush_close(reverse_ep());
    EXPECT_OK(one.wait());
    EXPECT_OK(other.wait());

    Endpoint &used   = sender().connect(receiver().address());
    Endpoint &unused = sender().connect(receiver().address());
    transfer(used, receiver());
    receiver().destroy_worker();
    EXPECT_OK(flush_close(used).wait());
    EXPECT_OK(flush_close(unused).wait());
    settle();
    EXPECT_EQ("", log.text());
}

// Its own suite runs this under valgrind, which must find every received byte initialised.
TEST(Memcheck, WhatAPeerHasWrittenIsDefined)
{
    const Bytes data = pattern(256 * KiB);
    const int rounds = 10;
    Child sender([&](const Channel &parent) {
        Node node(NodeOptions().set("TLS", "sm"));
        Endpoint &ep = node.connect(parent.receive());
        for (int i = 0; i < rounds; i++) {
            REQUIRE_OK(tag_send(ep, data, 1).wait());
        }
        Key key(ep, parent.receive());
        REQUIRE_OK(put(ep, data, parent.receive_number(), key).wait());
        REQUIRE_OK(flush(ep).wait());
        parent.notify();
    });
    Node node(NodeOptions().set("TLS", "sm"));
    auto fresh = [&] { return std::unique_ptr<uint8_t[]>(new uint8_t[data.size()]); };

    sender.send(node.address());
    for (int i = 0; i < rounds; i++) {
        auto buffer = fresh();
        ASSERT_OK(tag_recv(node, Span(buffer.get(), data.size()), 1).wait());
        EXPECT_TRUE(same(data, buffer.get()));
    }
    auto buffer = fresh();
    Region region(node, map_params(buffer.get(), data.size()));
    sender.send(region.packed_key());
    sender.send_number(region.address());
    sender.await_without_progress();
    EXPECT_TRUE(same(data, buffer.get()));
    EXPECT_EQ(0, sender.wait());
}

} // namespace
} // namespace test
