// Sleeping workers.
#include "api_test.h"

#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

using namespace test;

class Wakeup : public ApiTest
{
protected:
    Wakeup()
    {
        options.context.features |= UCP_FEATURE_WAKEUP;
    }

    static bool is_readable(const Node &node, int milliseconds)
    {
        pollfd request = {-1, POLLIN, 0};
        REQUIRE_OK(ucp_worker_get_efd(node.worker, &request.fd));
        return poll(&request, 1, milliseconds) == 1;
    }

    static void arm(const Node &node)
    {
        Deadline deadline;
        while (ucp_worker_progress(node.worker) != 0 || ucp_worker_arm(node.worker) != UCS_OK) {
            deadline.check();
        }
    }

    // Never spins, so one lost wake-up is a hang.
    static void sleep_until(const Node &node, const std::function<bool()> &done)
    {
        while (!done()) {
            if (ucp_worker_progress(node.worker) == 0 && !done() &&
                ucp_worker_arm(node.worker) == UCS_OK) {
                REQUIRE(is_readable(node, static_cast<int>(patience()) * 1000));
            }
        }
    }

    static ucs_status_t sleep_for(const Node &node, const Op &op)
    {
        sleep_until(node, [&] { return op.done(); });
        return op.status();
    }
};

UCP_INSTANTIATE(Wakeup, two_workers);

TEST_P(Wakeup, NoneIsLostBetweenTwoSleepingProcesses)
{
    auto play = [&](const Channel &other, bool starts) {
        Node node(options);
        Region region(node, 4 * MiB, Memory::heap);
        other.send(node.address());
        Endpoint &peer = node.connect(other.receive());
        other.send(region.packed_key());
        Key key(peer, other.receive());
        other.send_number(region.address());
        uint64_t remote = other.receive_number();
        Bytes data(4 * MiB);
        for (size_t round = 0; round < 240; round++) {
            Span span = {data.data(), size_t{4} << (round % 10 ? round % 13 : round / 10 % 21)};
            if ((round % 2 == 0) != starts) {
                REQUIRE_OK(sleep_for(node, tag_recv(node, span, round)));
                continue;
            }
            REQUIRE_OK(sleep_for(node, (round % 3 ? put : get)(peer, span, remote, key, {})));
            REQUIRE_OK(sleep_for(node, flush(peer)));
            REQUIRE_OK(
                sleep_for(node, (round % 7 ? tag_send : tag_send_sync)(peer, span, round, {})));
        }
        REQUIRE_OK(sleep_for(node, flush_close(peer)));
        other.notify();
        other.await();
    };
    Child child([&](const Channel &parent) { play(parent, false); });
    play(child, true);
    EXPECT_EQ(0, child.wait());
}

TEST_P(Wakeup, AnIdleWorkerStaysAsleepUntilAMessageComes)
{
    warm_up();
    arm(receiver());
    EXPECT_FALSE(is_readable(receiver(), 30));
    uint64_t word = 0;
    Pause asleep(receiver());
    ASSERT_OK(tag_send(ep(), span_of(word), 1).wait());
    EXPECT_TRUE(is_readable(receiver(), static_cast<int>(patience()) * 1000));
    EXPECT_OK(sleep_for(receiver(), tag_recv(receiver(), span_of(word), 1)));
}

TEST_P(Wakeup, APeerThatJoinsAfterArmingWakesIt)
{
    warm_up();
    uint64_t word = 0;
    for (int i = 0; i < 3; i++) {
        Op recv = tag_recv(receiver(), span_of(word), 1);
        arm(receiver());
        Node late(sender(), options);
        Op send = tag_send(late.connect(receiver().address()), span_of(word), 1);
        Background running(late);
        ASSERT_TRUE(is_readable(receiver(), static_cast<int>(patience()) * 1000));
        ASSERT_OK(sleep_for(receiver(), recv));
        ASSERT_OK(send.wait());
    }
}

TEST_P(Wakeup, APeersDeathWakesIt)
{
    Child child([&](const Channel &parent) {
        Node node(options);
        parent.send(node.address());
        parent.await();
    });
    Endpoint &peer = sender().connect(child.receive(), UCP_ERR_HANDLING_MODE_PEER);
    ASSERT_OK(tag_send(peer, {nullptr, 0}, 1).wait());
    settle();
    arm(sender());
    child.kill();
    ASSERT_TRUE(is_readable(sender(), static_cast<int>(patience()) * 1000));
    sleep_until(sender(), [&] { return peer.errors == 1; });
}

TEST_P(Wakeup, ASignalEndsTheCurrentOrTheNextSleep)
{
    ucp_worker_h worker = sender().worker;
    ASSERT_OK(ucp_worker_signal(worker));
    EXPECT_EQ(UCS_ERR_BUSY, ucp_worker_arm(worker));
    arm(sender());
    EXPECT_FALSE(is_readable(sender(), 0));

    std::atomic<bool> signalled{false};
    std::thread other([&] {
        usleep(10000);
        signalled = true;
        EXPECT_OK(ucp_worker_signal(worker));
    });
    EXPECT_OK(ucp_worker_wait(worker));
    EXPECT_TRUE(signalled);
    other.join();
    ucp_worker_wait_mem(worker, &signalled);
}

TEST_P(Wakeup, TheCallersEpollSetGetsItsUserData)
{
    int set = epoll_create1(EPOLL_CLOEXEC);
    epoll_event event;
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA;
    options.worker.event_fd  = set;
    options.worker.user_data = &set;
    arm(sender());
    EXPECT_EQ(0, epoll_wait(set, &event, 1, 0));
    ASSERT_OK(ucp_worker_signal(sender().worker));
    ASSERT_EQ(1, epoll_wait(set, &event, 1, 0));
    EXPECT_EQ(&set, static_cast<int *>(event.data.ptr));
    close(set);
}

TEST_P(Wakeup, NeedsItsFeature)
{
    options.context.features = UCP_FEATURE_TAG;
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_worker_wait(sender().worker));
    EXPECT_LOGGED("UCP_FEATURE_WAKEUP");
}
