// Limits of the process and of the transports, signals, and peers that stop or misbehave.
#include "station.h"

#include <common/child.h>
#include <common/fixture.h>
#include <sim/transport.h>

#include <malloc.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <csignal>

namespace test
{
namespace
{

constexpr ucp_tag_t TAG = 1;

using Peers = UcpTest;
UCP_INSTANTIATE(Peers, two_workers);

TEST_P(Peers, CloseNeedsNothingFromAStoppedPeer)
{
    CapturedOutput log;
    Child child([&](const Channel &parent) {
        parent.send(receiver().address());
        parent.await();
    });
    Bytes address = child.receive(), large = pattern(4 * MiB);
    Endpoint *eps[3];
    for (Endpoint *&ep : eps) {
        ep = &sender().connect(address, UCP_ERR_HANDLING_MODE_PEER);
        ASSERT_OK(tag_send(*ep, Span(large.data(), 8), TAG).wait());
        ASSERT_OK(flush(*ep).wait());
    }
    child.stop();
    Op parked = tag_send(*eps[0], large, TAG);
    EXPECT_OK(force_close(*eps[0]).wait());
    EXPECT_EQ(UCS_ERR_CANCELED, parked.status());
    EXPECT_OK(flush_close(*eps[1]).wait());

    // Behind a full queue, it ends when the peer goes away.
    Op stuck = stream_send(*eps[2], large), more = stream_send(*eps[2], large);
    Op most = stream_send(*eps[2], large), close = flush_close(*eps[2]);
    settle();
    EXPECT_FALSE(close.done());
    child.kill();
    EXPECT_TRUE(UCS_STATUS_IS_ERR(close.wait()));
    EXPECT_TRUE(stuck.done() && more.done() && most.done());
    EXPECT_EQ("", log.text());
}

TEST_P(Peers, SignalsInterruptNothing)
{
    EXPECT_EQ(0, run_in_child([&] {
                  struct sigaction action = {};
                  action.sa_handler       = [](int) {};
                  itimerval timer         = {{0, 200}, {0, 200}};
                  sigaction(SIGALRM, &action, nullptr);
                  setitimer(ITIMER_REAL, &timer, nullptr);
                  for (int i = 0; i < 20; i++) {
                      transfer(ep(), receiver(), MiB >> i);
                  }
                  // Writing to a peer that is gone must not raise SIGPIPE.
                  CapturedOutput log;
                  receiver().destroy_worker();
                  progress_until([&] { return tag_send(ep(), Bytes(8), TAG).wait() != UCS_OK; });
              }));
}

// The time is not asserted, but a cost that grew with the square would run out of patience.
TEST_P(Peers, MemoryGrowsNoFasterThanTheEndpoints)
{
    rlimit files = {};
    getrlimit(RLIMIT_NOFILE, &files);
    const size_t count = is_shared_memory() ? 4000 : std::min<size_t>(4000, files.rlim_max / 3);
    Bytes address      = receiver().address();
    size_t used[3]     = {mallinfo2().uordblks};
    std::vector<Endpoint *> eps;

    for (size_t step : {1, 2}) {
        while (eps.size() < (step == 1 ? count / 10 : count)) {
            eps.push_back(&sender().connect(address));
            transfer(*eps.back(), receiver());
        }
        used[step] = mallinfo2().uordblks;
    }
    EXPECT_LE(used[2] - used[0], 11 * (used[1] - used[0]) + MiB);
    size_t descriptors = open_descriptors();
    for (Endpoint *ep : eps) {
        ASSERT_OK(flush_close(*ep).wait());
    }
    if (GetParam().name == "tcp") {
        progress_until([&] { return open_descriptors() == descriptors - 2 * count; });
    }
}

// With more busy lanes than are polled, the others are served by their bells alone.
TEST(SharedMemory, BellsMissNoJoinerAndNoRecord)
{
    Station sender("sm"), receiver("sm");
    const size_t lanes = 40, records = 100;

    for (size_t i = 0; i < lanes; i++) {
        End &end = sender.open(receiver.peer(), i);
        for (size_t j = 0; j < records; j++) {
            ASSERT_OK(end.try_send({1}, nullptr));
        }
    }
    receiver.worker.clock_countdown = 1000; // no timer helps
    uct_worker_progress(&receiver.worker);
    ASSERT_EQ(lanes, receiver.accepted.size());
    receiver.accepted.back()->on_message = [&] {
        if (receiver.accepted.back()->messages.size() == records) {
            sender.open(receiver.peer(), lanes);
        }
    };
    for (int i = 0; i < 10; i++) {
        uct_worker_progress(&receiver.worker);
    }
    ASSERT_EQ(lanes + 1, receiver.accepted.size());
    for (size_t i = 0; i < lanes; i++) {
        EXPECT_EQ(records, receiver.accepted[i]->messages.size());
    }
}

TEST(SharedMemory, ADamagedRecordEndsItsLane)
{
    for (uint8_t id : {UCT_MESSAGE_IDS + 1, 200}) {
        CapturedOutput log;
        Station sender("sm"), receiver("sm");
        ASSERT_OK(sender.open(receiver.peer()).try_send({id}, nullptr));
        End &end = receiver.await_accepted();
        run_until([&] { return end.failure != UCS_OK; });
        EXPECT_EQ(UCS_ERR_IO_ERROR, end.failure);
        EXPECT_TRUE(contains(log.text(), "damaged"));
    }
}

} // namespace
} // namespace test
