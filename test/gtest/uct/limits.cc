// Limits of the process and of the transports, signals, and peers that stop or misbehave.
#include "station.h"

#include <common/child.h>
#include <common/fixture.h>
#include <sim/transport.h>
#include <ucp/core/worker.h>

#include <malloc.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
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

// Opens an endpoint to each of so many new workers, and closes it.
void meet_passers_by(Node &node, const NodeOptions &options, size_t count, bool is_lost)
{
    while (count-- > 0) {
        Node passer(node, options);
        Endpoint &ep = node.connect(passer.address(), UCP_ERR_HANDLING_MODE_PEER);
        if (is_lost) {
            passer.destroy_worker();
            progress_until([&] { return ep.errors > 0; });
        }
        REQUIRE_OK(flush_close(ep).wait());
        while (progress() > 0) {
        }
        node.forget(ep);
    }
}

TEST(Limit, FormerPeersAreForgottenAndTheLostOnesFirst)
{
    sim_reset(1);
    NodeOptions options = NodeOptions().set("TLS", "sim").set("NET_DEVICES", "sim0");
    Node node(options), regular(options);
    auto visit = [&] {
        Endpoint &out = node.connect(regular.address());
        Endpoint &in  = regular.connect(node.address());
        Bytes sent    = pattern(8), received(8);
        REQUIRE_OK(stream_send(out, sent).wait());
        REQUIRE_OK(stream_recv_all(in, received).wait());
        REQUIRE_OK(flush_close(out).wait());
        REQUIRE_OK(flush_close(in).wait());
        settle();
    };

    visit();
    meet_passers_by(node, options, 3000, true);
    EXPECT_EQ(1 + 1024u, node.worker->peers.num_keys);
    visit();
    meet_passers_by(node, options, 65535, false);
    visit();
    meet_passers_by(node, options, 100, false);
    EXPECT_EQ(65536 + 1024u, node.worker->peers.num_keys);
}

// Of 100 TCP peers those fail that find no descriptor, at either end, and the rest go on.
void run_out_of_descriptors(bool at_server)
{
    NodeOptions options = NodeOptions().set("TLS", "tcp");
    const rlimit few    = {64, 64};
    CapturedOutput log;
    Child server([&](const Channel &parent) {
        Node node(options);
        REQUIRE(!at_server || setrlimit(RLIMIT_NOFILE, &few) == 0);
        parent.send(node.address());
        for (;;) {
            Op receive = tag_recv(node, Span(nullptr, 0), TAG);
            receive.wait();
        }
    });
    Node node(options);
    Bytes address = server.receive();
    std::vector<Endpoint *> working;

    REQUIRE(at_server || setrlimit(RLIMIT_NOFILE, &few) == 0);
    for (int i = 0; i < 100; i++) {
        Endpoint &ep = node.connect(address);
        if (tag_send_sync(ep, Span(nullptr, 0), TAG).wait() == UCS_OK) {
            working.push_back(&ep);
        }
    }
    EXPECT_GT(working.size(), 30u);
    EXPECT_LT(working.size(), 64u);
    for (Endpoint *ep : working) {
        EXPECT_OK(tag_send_sync(*ep, Span(nullptr, 0), TAG).wait());
    }
    EXPECT_TRUE(contains(log.text(), "ulimit -n"));
}

TEST(Limit, DescriptorsRunOutAtTheConnectingEnd)
{
    EXPECT_EQ(0, run_in_child([] { run_out_of_descriptors(false); }));
}

TEST(Limit, DescriptorsRunOutAtTheAcceptingEnd)
{
    EXPECT_EQ(0, run_in_child([] { run_out_of_descriptors(true); }));
}

// Plays a TCP peer by hand, in the layouts of tcp.h.
class HandPeer
{
public:
    explicit HandPeer(const Station &station, uint64_t version = 2)
        : fd(socket(AF_INET, SOCK_STREAM, 0))
    {
        sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
        int on              = 1;

        memcpy(&address.sin_port, station.iface->address + 1, sizeof(address.sin_port));
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
        REQUIRE(connect(fd, reinterpret_cast<sockaddr *>(&address), sizeof(address)) == 0);
        for (uint64_t word :
             {version << 32 | 0x4354574c, uint64_t{1}, station.worker.secret, uint64_t{0}}) {
            append(word);
        }
    }

    ~HandPeer()
    {
        close(fd);
    }

    void append(uint64_t word)
    {
        stream.resize(stream.size() + sizeof(word));
        memcpy(&*stream.end() - sizeof(word), &word, sizeof(word));
    }

    void append_frame(uint64_t id, uint64_t header_length, const Bytes &body)
    {
        append(body.size() | id << 32 | header_length << 40);
        stream.insert(stream.end(), body.begin(), body.end());
    }

    void append_padding(size_t length)
    {
        append(length | length << 40 | 1ull << 48);
        stream.resize(stream.size() + length);
    }

    Bytes receive(size_t length) const
    {
        Bytes bytes(length);
        size_t done = 0;

        run_until([&] {
            done += std::max<ssize_t>(0, recv(fd, &bytes[done], length - done, MSG_DONTWAIT));
            return done == length;
        });
        return bytes;
    }

    void send(Station &station, size_t piece)
    {
        for (size_t offset = 0; offset < stream.size(); offset += piece) {
            REQUIRE(write(fd, &stream[offset], std::min(piece, stream.size() - offset)) > 0);
            uct_worker_progress(&station.worker);
        }
    }

    bool is_dropped() const
    {
        char byte;
        return recv(fd, &byte, 1, MSG_DONTWAIT) == 0;
    }

private:
    int fd;
    Bytes stream;
};

TEST(TcpStream, FramesSurviveEverySplit)
{
    ScopedEnv device("UCX_NET_DEVICES", "lo"), family("UCX_TCP_AF_PRIO", "inet");
    const size_t sizes[] = {0, 1, 64, 600, 8, 0, 700};

    for (size_t piece = 1; piece <= 90; piece++) {
        Station station("tcp");
        HandPeer peer(station);
        station.places = piece % 2;
        for (size_t size : sizes) {
            peer.append_padding(size % 65);
            peer.append_frame(size % 7, std::min<size_t>(size, 64), pattern(size));
        }
        peer.send(station, piece);
        End &end = station.await_accepted();
        run_until([&] { return end.messages.size() == std::size(sizes); });
        for (size_t i = 0; i < std::size(sizes); i++) {
            ASSERT_TRUE(same(pattern(sizes[i]), end.messages[i].data));
        }
    }
}

TEST(TcpStream, PaddingKeepsALongPayloadFromLandingJustPastItsSource)
{
    ScopedEnv device("UCX_NET_DEVICES", "lo"), family("UCX_TCP_AF_PRIO", "inet");
    const size_t page = 4 * KiB, frame_size = 8, padding = 32;
    const Bytes header = pattern(16), source = pattern(3 * page);
    const size_t to_page = -reinterpret_cast<uintptr_t>(source.data()) % page;
    Station station("tcp");
    HandPeer peer(station);

    peer.send(station, 1000);
    End &end = station.await_accepted();
    peer.receive(8); // the answer to its greeting
    for (size_t lead = 0; lead < 2 * padding; lead++) {
        const auto *payload   = &source[to_page + (frame_size + header.size() - lead) % page];
        uct_message_t message = {1, 0, uint8_t(header.size()), header.data(), payload, page};
        Completion completion;
        ASSERT_GE(end.try_send(message, &completion), UCS_OK);
        size_t start = (lead > 0 && lead < padding ? padding : 0) + frame_size + header.size();
        Bytes stream = peer.receive(start + page);
        run_until([&] { return completion.count == 0; });
        ASSERT_EQ(0, memcmp(payload, &stream[start], page)) << lead;
    }
}

TEST(TcpStream, ADamagedFrameEndsItsLane)
{
    ScopedEnv device("UCX_NET_DEVICES", "lo"), family("UCX_TCP_AF_PRIO", "inet");

    for (uint64_t frame : {0xffffffffull, 32ull << 32, 1ull << 40, 2ull << 48, 1ull << 48 | 1}) {
        CapturedOutput log;
        Station station("tcp");
        HandPeer peer(station);
        peer.append_frame(1, 0, {});
        peer.append(frame);
        peer.append_frame(1, 0, {});
        peer.send(station, 1000);
        End &end = station.await_accepted();
        run_until([&] { return end.failure != UCS_OK; });
        EXPECT_EQ(UCS_ERR_IO_ERROR, end.failure);
        EXPECT_EQ(1u, end.messages.size());
        EXPECT_TRUE(contains(log.text(), "damaged"));
    }
}

TEST(TcpStream, AGreetingOfAnotherVersionIsDroppedAtOnceAndSilenceAfterTenSeconds)
{
    ScopedEnv device("UCX_NET_DEVICES", "lo"), family("UCX_TCP_AF_PRIO", "inet");
    Station station("tcp");
    uct_poller_t *poller = &station.iface->poller;
    ucs_time_t start     = ucs_time_now();
    HandPeer silent(station), newer(station, 3);

    newer.send(station, 1000);
    run_until([&] { return newer.is_dropped(); });
    poller->ops.tick(poller, start + 9 * UCS_SEC);
    EXPECT_FALSE(silent.is_dropped());
    poller->ops.tick(poller, ucs_time_now() + 11 * UCS_SEC);
    run_until([&] { return silent.is_dropped(); });
    EXPECT_TRUE(station.accepted.empty());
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
    for (uint8_t id : {UCT_MESSAGE_IDS, 200}) {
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
