// What TCP has called done arrives: whoever computes, forks, exits or runs out of descriptors.
#include "network.h"

#include <common/op.h>
#include <uct/tcp/wire.h>

#include <fcntl.h>
#include <linux/filter.h>
#include <malloc.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>

namespace test
{
namespace
{

bool has_exited(const Child &child)
{
    siginfo_t info = {};

    return waitid(P_PID, child.pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

void limit_descriptors(rlim_t count)
{
    const rlimit limit = {count, count};

    REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

int only_listener_on(const Station &station)
{
    uint16_t port = reinterpret_cast<const uct_tcp_address_t *>(station.iface->address)->port;

    for (int fd = 0;; fd++) {
        sockaddr_in address = {};
        socklen_t size      = sizeof(address);
        REQUIRE(fd < 1024);
        if (getsockname(fd, reinterpret_cast<sockaddr *>(&address), &size) == 0 &&
            address.sin_family == AF_INET && address.sin_port == port) {
            return fd;
        }
    }
}

// Holds every descriptor that the process can still open.
struct Hoard : std::vector<int> {
    Hoard()
    {
        limit_descriptors(64);
        for (int fd; (fd = open("/", O_PATH)) >= 0;) {
            push_back(fd);
        }
    }

    void release()
    {
        for (; !empty(); pop_back()) {
            close(back());
        }
    }
};

TEST_F(Tcp, DoneSendsOutliveTheirSenderHoweverLongTheReceiverComputes)
{
    for (bool has_other_worker : {false, true}) {
        Child child([&](const Channel &parent) {
            static Station *other;
            other        = has_other_worker ? new Station("tcp") : nullptr;
            auto *sender = new Station("tcp");
            parent.send_number(fill_socket(sender->open(Card(parent.receive()).peer()), 4000));
            delete sender;
            if (other != nullptr) {
                exit(0);
            }
        });
        Station receiver("tcp");
        child.send(Card(receiver).bytes());
        uint64_t count = child.receive_number();
        usleep(200000);
        EXPECT_FALSE(has_exited(child));
        End &end = receiver.await_accepted(); // its answer would reset a closed socket
        run_until([&] { return end.failure != UCS_OK; });
        expect_numbered(end, count);
        EXPECT_EQ(0, child.wait());
    }
}

TEST_F(Tcp, AWorkerDoesNotWaitForAnotherOfItsThread)
{
    size_t descriptors = open_descriptors();

    for (bool is_received : {true, false}) {
        Station sender("tcp"), receiver("tcp");
        uint64_t count = fill_socket(sender.open(receiver.peer()), 4000);
        sender.close_iface();
        if (is_received) {
            End &end = receiver.await_accepted();
            run_until([&] { return end.failure != UCS_OK; });
            expect_numbered(end, count);
        }
    }
    EXPECT_LE(open_descriptors(), descriptors + 1); // the process keeps a spare
}

TEST_F(Tcp, TwoProcessesWithFullSocketsCanEndAtOnce)
{
    for (bool is_merged : {false, true}) {
        auto flood_and_end = [&](const Channel &other) {
            Station station("tcp");
            other.send(Card(station).bytes());
            End &end = station.open(Card(other.receive()).peer());
            other.notify();
            other.await();
            if (is_merged) {
                run_until_idle();
            }
            other.notify();
            other.await();
            fill_socket(end, 4000);
            other.notify();
            other.await();
        };
        Child child(flood_and_end);
        flood_and_end(child);
        EXPECT_EQ(0, child.wait());
    }
}

TEST_F(Tcp, AClosedLaneIsNotWaitedFor)
{
    Child child([&](const Channel &parent) {
        Station sender("tcp");
        End &end = sender.open(Card(parent.receive()).peer());
        fill_socket(end, 4000);
        end.close();
    });
    Station receiver("tcp");

    child.send(Card(receiver).bytes());
    EXPECT_EQ(0, child.wait());
}

// Each end fills the socket that it dialed, and one of them then has to move to the other's.
TEST_F(Tcp, AMergeLosesNothingEvenIfOneEndHasGoneBeforeTheOtherLooks)
{
    for (int round = 0; round < 4; round++) {
        Station one("tcp"), two("tcp");
        Station &early = (one.worker.id > two.worker.id) == (round % 2 == 0) ? one : two;
        Station &late  = &early == &one ? two : one;
        End &ours = early.open(late.peer()), &theirs = late.open(early.peer());
        uint64_t count = round < 2 ? fill_socket(ours, 4000) : 0;
        late.paused    = true;
        while (round >= 2 && count < 10) {
            ASSERT_TRUE(send_numbered(ours, count++));
            run_until_idle();
        }
        early.close_iface();
        send_numbered(theirs, 0);
        send_numbered(theirs, 1);
        late.paused = false;
        run_until([&] { return theirs.failure != UCS_OK; });
        expect_numbered(theirs, count);
        EXPECT_TRUE(late.accepted.empty());
    }
}

TEST_F(Tcp, AFlushWaitsForThePeersKernelAndReportsALoss)
{
    for (bool is_lost : {false, true}) {
        Station sender("tcp"), receiver("tcp");
        End &end   = sender.open(receiver.peer());
        auto flush = [&](uct_completion_t *comp) { return end.transport().flush(end.lane, comp); };
        Completion completion;
        receiver.paused = true;
        end.flush();
        fill_socket(end, 4000);
        ASSERT_EQ(UCS_INPROGRESS, completion.track(flush));
        run_for(0.05);
        EXPECT_EQ(1u, completion.count);
        if (is_lost) {
            receiver.close_iface();
        }
        receiver.paused = false;
        run_until([&] { return completion.count == 0; });
        EXPECT_EQ(is_lost ? UCS_ERR_CONNECTION_RESET : UCS_OK, completion.status);
    }
}

TEST_F(Tcp, ALaneToAWorkerThatIsGoneIsRefusedInTheFirstCall)
{
    Station station("tcp");
    Card gone{Station("tcp")};
    End &end = station.open(gone.peer());

    uct_worker_progress(&station.worker);
    EXPECT_EQ(UCS_ERR_UNREACHABLE, end.failure);
    EXPECT_TRUE(end.lane->is_refused);
}

TEST_F(Tcp, LanesOutlastAFullAcceptQueue)
{
    in_own_network([] {
        set_sysctl("core/somaxconn", 4);
        set_sysctl("ipv4/tcp_syn_retries", 1);
        Station sender("tcp"), receiver("tcp");
        receiver.paused = true;
        for (uint64_t channel = 0; channel < 8; channel++) {
            sender.open(receiver.peer(), channel).lane->watched = channel % 2;
        }
        run_for(3.2); // the kernel gives up after 3 s
        receiver.paused = false;
        run_until([&] { return receiver.accepted.size() == 8 || sender.ends.back().failure; });
        for (End &end : sender.ends) {
            EXPECT_OK(end.failure);
        }
    });
}

// The peer's kernel drops all data and then resets the socket, as it does with one that its full
// accept queue has had no room for in a minute.
TEST_F(Tcp, SendsOnASocketThatThePeerNeverGotGoAgainOnAnother)
{
    const linger at_once    = {1, 0};
    sock_filter no_data[]   = {BPF_STMT(BPF_LD | BPF_B | BPF_ABS, offsetof(tcphdr, th_flags)),
                               BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_PUSH, 1, 0),
                               BPF_STMT(BPF_RET | BPF_K, UINT32_MAX), BPF_STMT(BPF_RET | BPF_K, 0)};
    const sock_fprog filter = {std::size(no_data), no_data};

    for (bool is_destroyed : {false, true}) {
        Station sender("tcp"), receiver("tcp");
        pollfd listener = {only_listener_on(receiver), POLLIN, 0};
        if (setsockopt(listener.fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)) != 0) {
            GTEST_SKIP() << "this user may not filter a TCP socket";
        }
        End &end = sender.open(receiver.peer());
        for (uint64_t i = 0; i < 5; i++) {
            ASSERT_TRUE(send_numbered(end, i, 3000));
        }
        if (is_destroyed) {
            sender.close_iface();
        }
        ASSERT_EQ(1, poll(&listener, 1, 1000 * patience()));
        int unheard = accept(listener.fd, nullptr, nullptr);
        ASSERT_EQ(0, setsockopt(listener.fd, SOL_SOCKET, SO_DETACH_FILTER, &unheard, sizeof(int)));
        ASSERT_EQ(0, setsockopt(unheard, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once)));
        close(unheard);
        End &far = receiver.await_accepted();
        run_until([&] { return far.messages.size() == 5; });
        expect_numbered(far, 5);
        EXPECT_OK(end.failure);
    }
}

TEST_F(Tcp, AForkedChildNeitherEndsAConnectionNorKeepsItAlive)
{
    Child peer([&](const Channel &parent) {
        Station station("tcp", true);
        End &end = station.open(Card(parent.receive()).peer());
        end.send(1, {});
        EXPECT_EQ(0, run_in_child([&] { station.close_iface(); }));
        end.send(1, {});
        pid_t lingerer = fork();
        if (lingerer == 0) {
            char byte;
            _exit(read(parent.fd, &byte, 1) < 0); // until the test has ended
        }
        parent.notify();
        pause();
    });
    Station station("tcp");

    peer.send(Card(station).bytes());
    End &end = station.await_accepted();
    peer.await();
    run_until([&] { return end.messages.size() == 2 || end.failure != UCS_OK; });
    run_until_idle();
    EXPECT_OK(end.failure);
    peer.kill();
    run_until([&] { return end.failure != UCS_OK; });
}

TEST_F(Tcp, ConnectionsWaitForADescriptorAtEitherEnd)
{
    ScopedEnv wait("UCX_LANEWAY_TCP_DESCRIPTOR_WAIT", "inf");

    EXPECT_EQ(0, run_in_child([] {
                  Station sender("tcp"), receiver("tcp");
                  End &early = sender.open(receiver.peer(), 0);
                  Hoard hoard;
                  End &late = sender.open(receiver.peer(), 1);
                  run_for(0.15);
                  hoard.release();
                  EXPECT_TRUE(receiver.accepted.empty());
                  early.send(1, {});
                  late.send(1, {});
                  run_until([&] { return receiver.accepted.size() == 2; });
              }));
}

TEST_F(Tcp, APeerThatIsTurnedAwayLosesNothingAndIsTold)
{
    ScopedEnv wait("UCX_LANEWAY_TCP_DESCRIPTOR_WAIT", "50ms");
    CapturedOutput log;

    EXPECT_EQ(0, run_in_child([] {
                  Station sender("tcp"), receiver("tcp");
                  uint64_t counts[3];
                  for (uint64_t i = 0; i < 3; i++) {
                      counts[i] = fill_socket(sender.open(receiver.peer(), i), 4000);
                  }
                  Hoard hoard;
                  End &extra      = sender.open(receiver.peer(), 3);
                  receiver.paused = true;
                  run_until([&] { return extra.failure != UCS_OK; });
                  receiver.paused = false;
                  End &far        = receiver.await_accepted();
                  run_until([&] { return far.failure != UCS_OK; });
                  hoard.release(); // UBSan needs descriptors to check gtest's calls
                  EXPECT_TRUE(contains(uct_lane_trouble(extra.lane, ""), "ulimit -n"));
                  expect_numbered(far, counts[0]);
                  EXPECT_EQ(UCS_ERR_CONNECTION_RESET, sender.ends.front().failure);
              }));
    EXPECT_TRUE(contains(log.text(), "ulimit -n"));
}

// Every process dials every other before any accepts, which needs twice the sockets for a while.
TEST_F(Tcp, ThirtyTwoProcessesWithSixtyFourDescriptorsFinishAnAllToAll)
{
    const uint64_t count = 32;
    std::list<Child> ranks;

    for (uint64_t rank = 0; rank < count; rank++) {
        ranks.emplace_back([&](const Channel &parent) {
            for (const Child &sibling : ranks) {
                close(sibling.fd);
            }
            limit_descriptors(64);
            Node node(NodeOptions().set("TLS", "tcp"));
            std::vector<Bytes> received(count, Bytes(2 * KiB));
            const Bytes sent = pattern(2 * KiB, rank);
            Ops ops;
            parent.send(node.address());
            node.paused = true;
            for (uint64_t other = 0; other < count; other++) {
                Bytes address = parent.receive();
                if (other != rank) {
                    ops.push_back(tag_recv(node, received[other], other));
                    ops.push_back(tag_send(node.connect(address), sent, rank));
                }
            }
            parent.notify();
            parent.await_without_progress();
            node.paused = false;
            EXPECT_OK(wait_all(ops));
            for (uint64_t other = 0; other < count; other++) {
                EXPECT_TRUE(other == rank || same(pattern(2 * KiB, other), received[other]));
            }
            parent.notify();
            parent.await();
        });
    }
    for (Child &rank : ranks) {
        Bytes address = rank.receive();
        for (Child &other : ranks) {
            other.send(address);
        }
    }
    for (int barrier = 0; barrier < 2; barrier++) {
        for (Child &rank : ranks) {
            rank.await_without_progress();
        }
        for (Child &rank : ranks) {
            rank.notify();
        }
    }
    for (Child &rank : ranks) {
        EXPECT_EQ(0, rank.wait());
    }
}

TEST_F(Tcp, MemoryAndDescriptorsComeBackAfterABurstOfPeers)
{
    ScopedEnv small("UCX_TCP_SNDBUF", "16k");
    Station server("tcp"), client("tcp");
    auto heap          = [] { return size_t(mallinfo2().uordblks + mallinfo2().hblkhd); };
    size_t descriptors = open_descriptors(), before = heap();

    for (uint64_t channel = 0; channel < 40; channel++) {
        fill_socket(client.open(server.peer(), channel), 60000);
    }
    server.await_accepted(39);
    for (Station *station : {&client, &server}) {
        for (End &end : station->ends) {
            end.close();
            end.messages = {};
        }
    }
    run_until([&] { return heap() < before + 200 * KiB && open_descriptors() == descriptors; });
    run_until_idle();
}

} // namespace
} // namespace test
