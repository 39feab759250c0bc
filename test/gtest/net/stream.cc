// The bytes on a socket, when they leave, and how soon the progress engine finds them.
#include "network.h"

#include <uct/tcp/wire.h>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <set>

namespace test
{
namespace
{

// Plays a peer by hand.
class HandPeer
{
public:
    explicit HandPeer(const Station &station, uint8_t flags = 0, uint8_t version = UCT_TCP_VERSION)
        : fd(socket(AF_INET, SOCK_STREAM, 0))
    {
        const auto *packed  = reinterpret_cast<const uct_tcp_address_t *>(station.iface->address);
        sockaddr_in address = {AF_INET, packed->port, {htonl(INADDR_LOOPBACK)}};
        int on              = 1;

        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
        REQUIRE(connect(fd, reinterpret_cast<sockaddr *>(&address), sizeof(address)) == 0);
        append(uct_tcp_greeting_t{UCT_TCP_MAGIC, version, flags, 0, 0, 1, station.worker.secret, 0,
                                  77});
    }

    ~HandPeer()
    {
        close(fd);
    }

    template <typename T> void append(const T &value)
    {
        const auto *bytes = reinterpret_cast<const uint8_t *>(&value);
        stream.insert(stream.end(), bytes, bytes + sizeof(value));
    }

    void append_frame(size_t id, size_t header_length, const Bytes &body)
    {
        append(uct_tcp_frame_t{uint32_t(body.size()), uint8_t(id), uint8_t(header_length), 0});
        stream.insert(stream.end(), body.begin(), body.end());
    }

    void send(Station &station, size_t piece = SIZE_MAX / 2)
    {
        for (size_t offset = 0; offset < stream.size(); offset += piece) {
            REQUIRE(write(fd, &stream[offset], std::min(piece, stream.size() - offset)) > 0);
            uct_worker_progress(&station.worker);
        }
    }

    bool is_dropped() const
    {
        char byte;
        ssize_t count = recv(fd, &byte, 1, MSG_DONTWAIT);
        return count == 0 || (count < 0 && errno == ECONNRESET);
    }

private:
    int fd;
    Bytes stream;
};

// Runs every timer as if so much time had passed.
void tick_after(Station &station, ucs_time_t span)
{
    station.worker.in_progress = true;
    for (uct_poller_t *poller : station.worker.pollers) {
        if (poller != nullptr && poller->ops.tick != nullptr) {
            poller->ops.tick(poller, ucs_time_now() + span);
        }
    }
    station.worker.in_progress = false;
}

struct Source : uct_poller_t {
    Source(uct_worker_t *worker, unsigned events) : events(events)
    {
        uct_poller_ops_t ops = {[](uct_poller_t *poller) {
                                    static_cast<Source *>(poller)->polls++;
                                    return static_cast<Source *>(poller)->events;
                                },
                                [](uct_poller_t *poller, ucs_time_t) {
                                    static_cast<Source *>(poller)->ticks++;
                                    return 0U;
                                },
                                [](uct_poller_t *, ucs_time_t *) { return UCS_OK; }};
        uct_poller_add(worker, this, &ops);
    }

    ~Source()
    {
        uct_poller_remove(this);
    }

    unsigned events, polls = 0, ticks = 0;
};

TEST_F(Tcp, FramesSurviveEverySplit)
{
    const size_t sizes[] = {0, 1, 64, 600, 8, 0, 700};

    for (size_t piece = 1; piece <= 90; piece++) {
        Station station("tcp");
        HandPeer peer(station);
        station.places = piece % 2;
        for (size_t size : sizes) {
            peer.append(uct_tcp_frame_t{0, 0, 0, uint16_t(UCT_TCP_FRAME_EMPTY | (size & 2))});
            peer.append_frame(size % 7, std::min<size_t>(size, 64), pattern(size));
        }
        peer.send(station, piece);
        End &end = station.await_accepted();
        run_until([&] { return end.messages.size() >= std::size(sizes); });
        for (size_t i = 0; i < std::size(sizes); i++) {
            ASSERT_TRUE(same(pattern(sizes[i]), end.messages[i].data));
        }
    }
}

// Each is read alone, to the start of one buffer, so where it lands shows what came before it.
TEST_F(Tcp, ALongPayloadKeepsItsPlaceInALine)
{
    Station sender("tcp"), receiver("tcp");
    const Bytes source = pattern(9 * KiB);
    End &near          = sender.open(receiver.peer());
    std::set<uintptr_t> shifts;

    near.send(1, {});
    End &far = receiver.await_accepted();
    run_until_idle();
    for (size_t offset = 0; offset < 128; offset += 8) {
        for (uint8_t header_length : {0, 8, 16, UCT_MAX_HEADER}) {
            const uint8_t *header = source.data() + offset;
            Completion done;
            far.messages.clear();
            ASSERT_EQ(UCS_OK,
                      near.try_send({1, 0, header_length, header, header + header_length, 8 * KiB},
                                    &done));
            run_until([&] { return !far.messages.empty(); });
            ASSERT_TRUE(
                same(Bytes(header, header + header_length + 8 * KiB), far.messages[0].data));
            shifts.insert((uintptr_t(far.messages[0].place) - uintptr_t(header)) % 64);
        }
    }
    EXPECT_EQ(1u, shifts.size());
}

TEST_F(Tcp, ADamagedFrameEndsItsLane)
{
    const uct_tcp_frame_t frames[] = {{UINT32_MAX, 0, 0, 0},
                                      {0, UCT_MESSAGE_IDS, 0, 0},
                                      {0, 0, 1, 0},
                                      {0, 0, 0, 4},
                                      {1, 0, 0, UCT_TCP_FRAME_EMPTY}};

    for (const uct_tcp_frame_t &frame : frames) {
        CapturedOutput log;
        Station station("tcp");
        HandPeer peer(station);
        peer.append_frame(1, 0, {});
        peer.append(frame);
        peer.append_frame(1, 0, {});
        peer.send(station);
        End &end = station.await_accepted();
        run_until([&] { return end.failure != UCS_OK; });
        EXPECT_EQ(UCS_ERR_IO_ERROR, end.failure);
        EXPECT_EQ(1u, end.messages.size());
        EXPECT_TRUE(contains(log.text(), "damaged"));
    }
}

TEST_F(Tcp, AGreetingOfAnotherVersionIsDroppedAtOnceAndSilenceAfterTenSeconds)
{
    Station station("tcp");
    HandPeer silent(station), newer(station, 0, UCT_TCP_VERSION + 1);

    newer.send(station);
    run_until([&] { return newer.is_dropped(); });
    tick_after(station, UCS_SEC);
    EXPECT_FALSE(silent.is_dropped());
    tick_after(station, 11 * UCS_SEC);
    run_until([&] { return silent.is_dropped(); });
    EXPECT_TRUE(station.accepted.empty());
}

TEST_F(Tcp, AStreamThatIsSentAgainIsNotDeliveredTwice)
{
    Station station("tcp");
    HandPeer first(station, UCT_TCP_GREETS_AGAIN);

    first.send(station);
    End &end = station.await_accepted();
    for (bool is_closed : {false, true}) {
        if (is_closed) {
            end.close();
            run_until([&] { return end.lane == nullptr; });
        }
        HandPeer again(station, UCT_TCP_GREETS_AGAIN);
        again.send(station);
        run_until([&] { return again.is_dropped() || station.accepted.size() > 1; });
        ASSERT_EQ(1u, station.accepted.size());
    }
}

TEST_F(Tcp, SendsArriveWithNoFurtherCallOfTheSender)
{
    for (size_t length : {0, 1000, 6000}) {
        Station sender("tcp"), receiver("tcp");
        sender.paused  = true;
        End &end       = sender.open(receiver.peer());
        uint64_t count = 0;
        for (int step = 0; step < 3; step++) {
            for (int i = 0; i < 26; i++) {
                ASSERT_TRUE(send_numbered(end, count++, length));
            }
            End &far = receiver.await_accepted();
            run_until([&] { return far.messages.size() == count; });
            expect_numbered(far, count);
        }
    }
}

// Whatever the kernel gathers, it must not wait for its timer of delayed acknowledgments.
TEST_F(Tcp, TheEndOfABurstComesWithinAFewCallsOfTheReceiver)
{
    Station sender("tcp"), receiver("tcp");
    End &end       = sender.open(receiver.peer());
    End &far       = receiver.await_accepted();
    uint64_t count = 0;
    int prompt     = 0;

    for (int step = 0; step < 40; step++) {
        far.send(2, {}); // a dialogue makes the kernel delay its acknowledgments
        run_until([&] { return end.messages.size() == step + 1u; });
        for (int i = 0; i < 20; i++) {
            ASSERT_TRUE(send_numbered(end, count++));
        }
        usleep(100); // acknowledgments are spaced
        for (int call = 0; call < 3; call++) {
            uct_worker_progress(&receiver.worker);
        }
        prompt += far.messages.size() == count;
        run_until([&] { return far.messages.size() == count; });
    }
    EXPECT_GE(prompt, 30); // a busy kernel may put its packets off
}

TEST_F(Tcp, ASendWithMoreToFollowIsHeldOnlyForACallerThatComesStraightBack)
{
    Station sender("tcp"), receiver("tcp");
    End &end = sender.open(receiver.peer());
    End &far = receiver.await_accepted();
    Completion completion;
    size_t count = 0;
    auto is_held = [&] {
        count++;
        return end.try_send({1, UCT_SEND_MORE}, &completion) == UCS_INPROGRESS;
    };

    sender.paused = true;
    EXPECT_FALSE(is_held());
    for (bool is_followed : {true, false}) {
        run_until([&] {
            uct_worker_progress(&sender.worker);
            is_held();
            uct_worker_progress(&sender.worker);
            return is_held();
        });
        run_until_idle();
        EXPECT_LT(far.messages.size(), count);
        if (is_followed) {
            EXPECT_OK(end.try_send({1}, nullptr));
            count++;
        } else {
            uct_worker_progress(&sender.worker);
        }
        run_until([&] { return far.messages.size() == count; });
    }
    EXPECT_EQ(0u, completion.count);
    EXPECT_FALSE(is_held());
}

TEST_F(Tcp, ACallerThatComesBackFromAPauseSeesAMessageInItsFirstCall)
{
    Station sender("tcp"), receiver("tcp", true);
    Source company(&receiver.worker, 0);
    auto calls_after_pause = [&](int spins, const std::function<void()> &send,
                                 const std::function<bool()> &has_arrived) {
        pollfd event = {receiver.worker.event_fd, POLLIN, 0};
        int calls    = 0;
        while (spins-- > 0) {
            uct_worker_progress(&receiver.worker);
        }
        send();
        REQUIRE(poll(&event, 1, 1000 * patience()) == 1);
        for (usleep(1000); !has_arrived() && calls < 1000; calls++) {
            uct_worker_progress(&receiver.worker);
        }
        return calls;
    };
    End *end = nullptr;

    uct_poller_activate(&company);
    EXPECT_GE(3, calls_after_pause(
                     10000, [&] { end = &sender.open(receiver.peer()); },
                     [&] { return !receiver.accepted.empty(); }));
    const End &far = receiver.await_accepted();
    for (size_t i = 0; i < 20; i++) {
        EXPECT_EQ(1, calls_after_pause(
                         6000 + i, [&] { REQUIRE(send_numbered(*end, i)); },
                         [&] { return far.messages.size() > i; }));
    }
}

TEST_F(Tcp, ASlowLinkRanksBehindAFastOneAndIsNoRailBesideIt)
{
    Station ours("tcp"), theirs("tcp");
    Card slow(theirs);
    auto distance = [&](const Card &card) {
        uct_peer_t peer = card.peer();
        return ours.iface->transport->distance(ours.iface, &peer);
    };

    reinterpret_cast<uct_tcp_address_t *>(slow.address)->slowness++;
    EXPECT_EQ(distance(Card(theirs)) + UCT_DISTANCE_STEP, distance(slow));
}

TEST(Engine, PollsExactlyTheActiveSources)
{
    uct_worker_t worker;

    ASSERT_OK(uct_worker_init(&worker, nullptr, false));
    Source one(&worker, 1), two(&worker, 2);
    EXPECT_EQ(0U, uct_worker_progress(&worker));
    uct_poller_activate(&two);
    EXPECT_EQ(2U, uct_worker_progress(&worker));
    uct_poller_activate(&one);
    EXPECT_EQ(3U, uct_worker_progress(&worker));
    uct_poller_remove(&two);
    EXPECT_EQ(1U, uct_worker_progress(&worker));
    uct_poller_deactivate(&one);
    EXPECT_EQ(0U, uct_worker_progress(&worker));
    EXPECT_EQ(2U, one.polls);
    EXPECT_EQ(2U, two.polls);
}

TEST(Engine, ARareCallersTimersRunAtOnceEvenIfItAlwaysHasEvents)
{
    uct_worker_t worker;

    ASSERT_OK(uct_worker_init(&worker, nullptr, false));
    Source source(&worker, 1);
    uct_poller_activate(&source);
    uct_worker_notice_pauses(&worker, 1);
    auto calls_until_tick = [&] {
        int calls = 0;
        uct_poller_schedule(&source, ucs_time_now() + 1);
        for (source.ticks = 0; source.ticks == 0 && calls < 100; calls++) {
            usleep(500);
            uct_worker_progress(&worker);
        }
        return calls;
    };
    for (int spins : {0, 1000, 1001, 1002, 1003}) {
        while (spins-- > 0) {
            uct_worker_progress(&worker);
        }
        EXPECT_LE(calls_until_tick(), UCT_IDLE_CALL_WEIGHT);
        EXPECT_EQ(1, calls_until_tick());
        EXPECT_EQ(1, calls_until_tick());
    }
}

} // namespace
} // namespace test
