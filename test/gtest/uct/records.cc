// The records of a shared-memory ring.
#include "station.h"

#include <ucs/sys/copy.h>

#ifdef __x86_64__
// What __builtin_cpu_is reads, in both compilers' run-time libraries.
extern "C" struct {
    unsigned vendor, type, subtype, features;
} __cpu_model; // NOLINT(bugprone-reserved-identifier)
#endif

namespace test
{
namespace
{

enum : uint8_t {
    JUMP = UCT_MESSAGE_IDS,
    HELP,
    LONG,
    UNKNOWN
};

TEST(Records, ALongMessageArrivesFromAnyPlaceInALine)
{
    Station sender("sm"), receiver("sm");
    End &near    = sender.open(receiver.peer());
    Bytes source = pattern(5 * KiB);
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
    // An inject writes its id and header unchecked. The header of a LONG is its id and its start.
    const std::pair<uint8_t, uint64_t> records[] = {
        {UNKNOWN, 0}, {JUMP, 0}, {LONG, 2 << 8 | UCT_MESSAGE_IDS}, {LONG, 9 << 8}};

    for (auto [id, header] : records) {
        Station sender("sm"), receiver("sm");
        End &near = sender.open(receiver.peer());
        near.send(0, {});
        End &far = receiver.await_accepted();
        CapturedOutput log;
        ASSERT_TRUE(near.transport().inject(near.lane, id, header, nullptr, 0));
        run_until([&] { return far.failure != UCS_OK; });
        EXPECT_EQ(UCS_ERR_IO_ERROR, far.failure);
        EXPECT_EQ(1U, far.messages.size());
        EXPECT_TRUE(contains(log.text(), "damaged record"));
    }
}

// Each kind of CPU has its own way to move a ring's lines between caches, and any can run them all.
class Lines : public testing::TestWithParam<std::string>
{
#ifdef __x86_64__
    void SetUp() override
    {
        __cpu_model.vendor = GetParam() == "intel" ? 1 : 2;
        for (__cpu_model.type = 0; __cpu_model.type < 64; __cpu_model.type++) {
            if (ucs_shared_lines_are_slow() == (GetParam() == "zen4")) {
                break;
            }
        }
        if (ucs_shared_lines_are_slow() != (GetParam() == "zen4")) {
            GTEST_SKIP() << "this compiler does not know that CPU";
        }
        ASSERT_EQ(GetParam() == "intel", ucs_copy_waits_for_lines());
    }

    void TearDown() override
    {
        __cpu_model = real;
    }

    decltype(__cpu_model) real = __cpu_model;
#endif
};

// Either end is idle at random, so that a ring is anything from empty to full when lines are taken.
TEST_P(Lines, TakingThemSparesWhatIsUnread)
{
    Station left("sm"), right("sm");
    End *ends[] = {&left.open(right.peer()), nullptr};
    ends[0]->send(0, {});
    ends[1] = &right.await_accepted();
    ends[1]->messages.clear();
    Bytes source = pattern(9 * KiB);
    std::vector<Bytes> sent[2];
    Random random(1);

    for (int turn = 0; turn < 600; turn++) {
        size_t side    = random.below(2);
        size_t longest = size_t{32} << random.below(9);
        for (uint64_t burst = random.below(60); burst > 0 && ends[side]->is_writable; burst--) {
            const uint8_t *data = source.data() + random.below(64);
            size_t length = random.below(std::min<size_t>(longest, ends[side]->lane->max_message));
            if (ends[side]->try_send({1, 0, 0, nullptr, data, length}, nullptr) == UCS_OK) {
                sent[side].emplace_back(data, data + length);
            }
        }
        for (uint64_t calls = random.below(70); calls > 0; calls--) {
            uct_worker_progress(&(side == 0 ? left : right).worker);
        }
    }
    for (size_t side : {0, 1}) {
        const std::vector<Message> &arrived = ends[1 - side]->messages;
        run_until([&] { return arrived.size() == sent[side].size(); });
        for (size_t i = 0; i < arrived.size(); i++) {
            ASSERT_TRUE(same(sent[side][i], arrived[i].data)) << "message " << i;
        }
    }
}

INSTANTIATE_TEST_SUITE_P(, Lines, testing::Values("intel", "zen4", "other"),
                         [](const auto &info) { return info.param; });

} // namespace
} // namespace test
