// The records of a shared-memory ring.
#include "station.h"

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

} // namespace
} // namespace test
