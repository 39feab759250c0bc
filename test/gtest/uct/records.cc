// The records of a shared-memory lane: in its ring, its shuttles and its cells.
#include "station.h"

#include <common/child.h>

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>

namespace test
{
namespace
{

enum : uint8_t {
    CELL = UCT_MESSAGE_IDS + 1,
    ERRAND,
    ANSWER,
    UNKNOWN
};

// A lane whose ends have found each other. The first one has both shuttles.
struct Pair {
    Pair()
    {
        ends[0] = &stations[0].open(stations[1].peer());
        ends[1] = &stations[1].await_accepted();
        run_until_idle();
    }

    bool inject(size_t side, uint8_t id, uint64_t header)
    {
        return ends[side]->transport().inject(ends[side]->lane, id, header, nullptr, 0);
    }

    void expect_damage(uint8_t id, uint64_t header)
    {
        CapturedOutput log;
        ASSERT_TRUE(inject(0, id, header));
        run_until([&] { return ends[1]->failure != UCS_OK; });
        EXPECT_EQ(UCS_ERR_IO_ERROR, ends[1]->failure);
        EXPECT_TRUE(ends[1]->messages.empty());
        EXPECT_TRUE(contains(log.text(), "damaged record"));
    }

    Station stations[2] = {Station("sm"), Station("sm")};
    End *ends[2]        = {};
};

uint64_t header_of(const Message &message)
{
    uint64_t header;

    REQUIRE(message.data.size() >= sizeof(header));
    memcpy(&header, message.data.data(), sizeof(header));
    return header;
}

TEST(Records, ALongMessageArrivesFromAnyPlaceInALine)
{
    Station sender("sm"), receiver("sm");
    End &near    = sender.open(receiver.peer());
    Bytes source = pattern(17 * KiB);
    std::vector<Bytes> sent;

    for (size_t offset = 0; offset < 64; offset++) {
        for (uint8_t header_length : {0, 8, UCT_MAX_HEADER}) {
            const uint8_t *header = source.data() + offset;
            size_t length         = near.lane->max_message - header_length;
            length                = std::min(length, source.size() - offset - header_length);
            uct_message_t message = {5, 0, header_length, header, header + header_length, length};
            run_until([&] { return near.is_writable && near.try_send(message, nullptr) == 0; });
            sent.emplace_back(header, header + header_length + length);
        }
    }
    End &far = receiver.await_accepted();
    run_until([&] { return far.messages.size() == sent.size(); });
    for (size_t i = 0; i < sent.size(); i++) {
        ASSERT_EQ(5, far.messages[i].id);
        ASSERT_TRUE(same(sent[i], far.messages[i].data));
    }
}

TEST(Records, ADamagedOneEndsItsLane)
{
    // An inject writes its id and header unchecked. A cell's has, from its lowest byte: the bank,
    // the index, whether it is the writer's, the id, and two bytes each of start and length.
    const std::pair<uint8_t, uint64_t> records[] = {
        {UNKNOWN, 0}, {ERRAND, 0},     {CELL, 8},          {CELL, 7 | 1 << 16},
        {CELL, 255},  {CELL, 19 << 8}, {CELL, CELL << 24}, {CELL, 17 * KiB << 48}};

    for (auto [id, header] : records) {
        for (size_t shuttles_gone : {0, 2}) {
            Pair pair;
            for (size_t i = 0; i < shuttles_gone; i++) {
                ASSERT_TRUE(pair.inject(0, 0, 0));
            }
            run_until([&] { return pair.ends[1]->messages.size() == shuttles_gone; });
            pair.ends[1]->messages.clear();
            pair.expect_damage(id, header);
        }
    }
}

TEST(Records, AShortAnswerNeedsNoRoomInTheRingAndKeepsItsPlace)
{
    Pair pair;
    uint64_t sent = 0;

    while (pair.inject(1, 0, sent)) {
        sent++;
    }
    pair.stations[0].paused = true;
    ASSERT_TRUE(pair.inject(0, 0, 0));
    run_until([&] { return !pair.ends[1]->messages.empty(); });
    EXPECT_TRUE(pair.inject(1, 0, sent++));
    EXPECT_FALSE(pair.inject(1, 0, sent));
    pair.stations[0].paused = false;
    run_until([&] { return pair.ends[0]->messages.size() == sent; });
    for (uint64_t i = 0; i < sent; i++) {
        ASSERT_EQ(i, header_of(pair.ends[0]->messages[i]));
    }
}

TEST(Records, ThoseInShuttlesComeBeforeTheClose)
{
    Pair pair;

    for (uint64_t i = 0; i < 2; i++) {
        ASSERT_TRUE(pair.inject(0, 0, i));
    }
    pair.ends[0]->close();
    run_until([&] { return pair.ends[1]->failure != UCS_OK; });
    ASSERT_EQ(2U, pair.ends[1]->messages.size());
    EXPECT_EQ(0U, header_of(pair.ends[1]->messages[0]));
    EXPECT_EQ(1U, header_of(pair.ends[1]->messages[1]));
}

TEST(Records, KeepTheirOrderOverManyLaps)
{
    Pair pair;
    Random random(1);
    std::vector<Message> sent;

    while (sent.size() < 20000) {
        uint8_t id  = random.below(4) == 0;
        size_t size = random.below(70);
        for (size_t left = 1 + random.below(100); left > 0; left--) {
            sent.push_back({id, pattern(size, sent.size()), nullptr});
            pair.ends[0]->send(id, sent.back().data);
        }
        // An answer brings a shuttle back, so the next record bypasses the ring.
        if (random.below(3) == 0) {
            pair.ends[1]->send(0, Bytes(8));
        }
    }
    run_until([&] { return pair.ends[1]->messages.size() >= sent.size(); });
    run_until_idle();
    ASSERT_EQ(sent.size(), pair.ends[1]->messages.size());
    for (size_t i = 0; i < sent.size(); i++) {
        ASSERT_EQ(sent[i].id, pair.ends[1]->messages[i].id) << i;
        ASSERT_EQ(sent[i].data, pair.ends[1]->messages[i].data) << i;
    }
}

TEST(Records, ALongMessageEndsABatchUnlessCallsAreRare)
{
    Pair pair;
    std::vector<Message> &arrived = pair.ends[1]->messages;

    ASSERT_TRUE(pair.inject(0, 0, 0) && pair.inject(0, 0, 0)); // so that the rest take the ring
    run_until([&] { return arrived.size() == 2; });
    arrived.clear();
    for (int i = 0; i < 10; i++) {
        pair.ends[0]->send(1, Bytes(8 * KiB));
    }
    uct_worker_progress(&pair.stations[1].worker);
    EXPECT_EQ(1u, arrived.size());
    usleep(1000);
    uct_worker_progress(&pair.stations[1].worker);
    EXPECT_EQ(10u, arrived.size());
}

// With one key opened often, an end may read one lane's slot while another lane reads its own.
TEST(Records, EachEndHearsOneOtherFromItsFirstMessageOn)
{
    for (uint64_t seed = 0; seed < 40; seed++) {
        Station stations[] = {Station("sm"), Station("sm")};
        std::map<const End *, uint64_t> next; // its number << 32 | messages sent
        CapturedOutput log;
        Random random(seed);

        for (int step = 0; step < 300; step++) {
            size_t side      = random.below(2);
            Station &station = stations[side];
            size_t choice    = random.below(16);
            if (choice == 0 || station.ends.empty()) {
                station.open(stations[1 - side].peer());
            } else if (choice < 5) {
                uct_worker_progress(&station.worker);
            }
            End &end         = *std::prev(station.ends.end(),
                                          1 + random.below(std::min<size_t>(station.ends.size(), 3)));
            uint64_t &header = next.try_emplace(&end, next.size() << 32).first->second;
            if (!end.is_closing && choice == 5) {
                end.close();
            } else if (!end.is_closing) {
                header += end.transport().inject(end.lane, 0, header, nullptr, 0);
            }
        }
        run_until_idle();
        ASSERT_EQ("", log.text()) << "seed " << seed;
        for (const Station &station : stations) {
            for (const End &end : station.ends) {
                for (uint64_t i = 0; i < end.messages.size(); i++) {
                    uint64_t sender = header_of(end.messages[0]) >> 32;
                    ASSERT_EQ(sender << 32 | i, header_of(end.messages[i])) << "seed " << seed;
                }
            }
        }
    }
}

// Handlers answer at once, while their own message is still in its shuttle or cell.
TEST(Records, AnAnswerOverwritesNothingThatIsUnread)
{
    Pair pair;
    Bytes source = pattern(17 * KiB);
    std::vector<Bytes> sent[2];
    Random random(1);
    auto send = [&](size_t side) {
        End &end            = *pair.ends[side];
        const uint8_t *data = source.data() + random.below(64);
        size_t length       = random.below(end.lane->max_message >> random.below(10));
        if (sent[side].size() < 1000 && end.is_writable &&
            end.try_send({1, 0, 0, nullptr, data, length}, nullptr) == UCS_OK) {
            sent[side].emplace_back(data, data + length);
        }
    };

    for (size_t side : {0, 1}) {
        pair.ends[side]->on_message = [&, side] {
            const Message &message = pair.ends[side]->messages.back();
            for (size_t answers = random.below(3); answers > 0; answers--) {
                send(side);
            }
            EXPECT_TRUE(same(message.data, message.place));
        };
    }
    while (sent[0].size() + sent[1].size() < 2000) {
        size_t side = random.below(2);
        for (size_t burst = random.below(8) ? 1 : 100; burst > 0; burst--) {
            send(side);
        }
        for (size_t calls = random.below(20); calls > 0; calls--) {
            uct_worker_progress(&pair.stations[random.below(2)].worker);
        }
    }
    for (size_t side : {0, 1}) {
        const std::vector<Message> &arrived = pair.ends[1 - side]->messages;
        run_until([&] { return arrived.size() == sent[side].size(); });
        for (size_t i = 0; i < arrived.size(); i++) {
            ASSERT_TRUE(same(sent[side][i], arrived[i].data)) << "message " << i;
        }
    }
}

// Sends in fragments, as the protocol layer does, until the lane refuses. Returns the bytes sent.
size_t send_what_fits(End &end, const Bytes &data, size_t offset = 0)
{
    while (offset < data.size()) {
        size_t length = std::min<size_t>(data.size() - offset, end.lane->max_message - 120);
        if (end.try_send({1, 0, 0, nullptr, &data[offset], length}, nullptr) != UCS_OK) {
            break;
        }
        offset += length;
    }
    return offset;
}

Bytes received_by(const End &end)
{
    Bytes all;

    for (const Message &message : end.messages) {
        all.insert(all.end(), message.data.begin(), message.data.end());
    }
    return all;
}

// The first lane takes all that it can, and the sender is gone before the receiver has looked.
TEST(Cells, EachOfAHundredLanesTakesTheLongestEagerMessageWithNoHelp)
{
    for (const char *tls : {"sysv", "posix"}) {
        Station receiver(tls);
        const Bytes data = pattern(256 * KiB);
        receiver.paused  = true;
        Child sender([&](const Channel &) {
            Station station(tls);
            EXPECT_LT(send_what_fits(station.open(receiver.peer(), 100), Bytes(4 * MiB)), 4 * MiB);
            for (uint64_t channel = 0; channel < 100; channel++) {
                REQUIRE(send_what_fits(station.open(receiver.peer(), channel), data) ==
                        data.size());
            }
            raise(SIGKILL);
        });
        ASSERT_EQ(128 + SIGKILL, sender.wait());
        receiver.paused = false;
        for (size_t i = 1; i <= 100; i++) {
            End &end = receiver.await_accepted(i);
            run_until([&] { return end.failure != UCS_OK; });
            ASSERT_TRUE(same(data, received_by(end)));
        }
    }
}

TEST(Cells, MessagesInTheRingLeaveRoomToNameThemWhereverItWraps)
{
    const Bytes longest = pattern(256 * KiB);

    for (size_t lines_before = 0; lines_before < 500; lines_before += 17) {
        Pair pair;
        End &near = *pair.ends[0], &far = *pair.ends[1];
        for (size_t i = 0; i < lines_before; i++) {
            near.send(1, Bytes(8));
        }
        run_until([&] { return far.messages.size() == lines_before; });
        far.messages.clear();
        Bytes sent;
        for (uint64_t i = 0; i < 80; i++) {
            const Bytes data = pattern(500, i);
            ASSERT_EQ(data.size(), send_what_fits(near, data)) << lines_before << ", " << i;
            sent.insert(sent.end(), data.begin(), data.end());
        }
        ASSERT_EQ(longest.size(), send_what_fits(near, longest)) << lines_before;
        sent.insert(sent.end(), longest.begin(), longest.end());
        run_until_idle();
        ASSERT_TRUE(same(sent, received_by(far)));
    }
}

TEST(Cells, BurstsThatTheRingHasRoomForTakeNone)
{
    Pair pair;
    const std::vector<Message> &arrived = pair.ends[1]->messages;

    for (size_t i = 1; i <= 600; i++) {
        ASSERT_EQ(600u, send_what_fits(*pair.ends[0], pattern(600, i)));
        if (i % 12 == 0) {
            run_until([&] { return arrived.size() == i; });
        }
    }
    for (const Message &message : arrived) {
        ASSERT_LT(uintptr_t(message.place) - uintptr_t(arrived[0].place), 16 * KiB);
    }
}

TEST(Cells, AnAnswerGoesWhereTheQuestionWas)
{
    Pair pair;
    auto page = [&](size_t side, size_t index) {
        return uintptr_t(pair.ends[side]->messages[index].place) / 4096;
    };

    for (size_t length : {8 * KiB, size_t(512)}) {
        for (size_t turn = 0; turn < 4; turn++) {
            const Bytes data = pattern(length, turn);
            End &to          = *pair.ends[1 - turn % 2];
            size_t before    = to.messages.size();
            pair.ends[turn % 2]->send(1, data);
            run_until([&] { return to.messages.size() > before; });
            EXPECT_TRUE(same(data, to.messages.back().data));
        }
        size_t last = pair.ends[0]->messages.size() - 1;
        EXPECT_EQ(page(0, last), page(1, last)) << length;
    }
    EXPECT_EQ(page(0, 0), page(1, 0));
}

// The cell is in the peer's inbox, and the peer gives it to another lane as soon as it may.
TEST(Cells, AHandlerThatClosesItsLaneMayGoOnReading)
{
    Pair pair;
    Station third("sm");
    End &near = *pair.ends[0], &far = *pair.ends[1];

    near.send(1, pattern(8 * KiB, 1));
    run_until([&] { return !far.messages.empty(); });
    far.send(1, pattern(8 * KiB, 2));
    far.close();
    near.on_message = [&] {
        near.close();
        for (int i = 0; i < 10; i++) {
            uct_worker_progress(&pair.stations[1].worker);
        }
        send_what_fits(third.open(pair.stations[1].peer()), Bytes(MiB));
        EXPECT_TRUE(same(pattern(8 * KiB, 2), near.messages[0].place));
    };
    run_until([&] { return near.lane == nullptr; });
    EXPECT_EQ(1u, near.messages.size());
}

TEST(Cells, AStreamOfAnyLengthsStaysWhole)
{
    Pair pair;
    Random random(1);
    const Bytes source = pattern(17 * KiB);
    std::vector<Bytes> sent;

    while (sent.size() < 1500) {
        auto start = source.begin() + random.below(64);
        sent.emplace_back(start, start + 2 * KiB + random.below(14 * KiB >> random.below(4)));
        pair.ends[0]->send(1, sent.back(), random.below(64));
    }
    run_until([&] { return pair.ends[1]->messages.size() == sent.size(); });
    for (size_t i = 0; i < sent.size(); i++) {
        ASSERT_TRUE(same(sent[i], pair.ends[1]->messages[i].data)) << i;
    }
}

TEST(Cells, ALaneGoesOnByItsRingWhileOthersHoldThemAll)
{
    Station sender("sm"), receiver("sm");
    const Bytes data = pattern(100 * KiB);

    for (uint64_t channel = 0; channel <= 128; channel++) {
        sender.open(receiver.peer(), channel);
    }
    receiver.await_accepted(128);
    // The first and the last share a reserve. Nobody will read the first one's cells.
    End &hog = sender.ends.front(), &near = sender.ends.back(), &far = *receiver.accepted.back();
    receiver.accepted[0]->close();
    send_what_fits(hog, Bytes(4 * MiB));
    uint32_t usual = near.lane->max_message;
    size_t sent    = 0;
    sender.paused  = true;
    run_until([&] { return (sent = send_what_fits(near, data, sent)) == data.size(); });
    EXPECT_LT(near.lane->max_message, usual);
    run_until([&] { return received_by(far).size() == data.size(); });
    EXPECT_TRUE(same(data, received_by(far)));

    hog.close();
    run_until_idle();
    near.send(1, Bytes(near.lane->max_message));
    EXPECT_EQ(usual, near.lane->max_message) << "its close has freed them";
}

} // namespace
} // namespace test
