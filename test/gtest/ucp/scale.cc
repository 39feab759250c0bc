// Matching against a reference, and everything large: queues, floods, messages and jobs.
#include "api_test.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>

using namespace test;

class Match : public ApiTest
{
};

UCP_INSTANTIATE(Match, any);

namespace
{

// MPI's rule, by linear search. Ids stand for messages and receives.
struct Reference {
    struct Entry {
        ucp_tag_t tag;
        ucp_tag_t mask;
        size_t id;
    };
    static constexpr size_t NONE = SIZE_MAX;

    static size_t find(std::deque<Entry> &queue, const Entry &wanted, bool remove)
    {
        for (auto entry = queue.begin(); entry != queue.end(); ++entry) {
            if (((entry->tag ^ wanted.tag) & entry->mask & wanted.mask) == 0) {
                size_t id = entry->id;
                if (remove) {
                    queue.erase(entry);
                }
                return id;
            }
        }
        return NONE;
    }

    std::deque<Entry> posted;
    std::deque<Entry> unexpected;
};

struct Receive {
    Bytes dest = Bytes(40000);
    Op op;
    size_t message = Reference::NONE;
};

} // namespace

// More masks than there are tables, and phases in which either queue grows deep.
TEST_P(Match, FollowsTheReferenceWithManyMasks)
{
    constexpr ucp_tag_t FENCE = ucp_tag_t{1} << 63; // in every mask, so no receive takes it
    Random random(env_number("LANEWAY_TEST_SEED", 1));
    std::vector<ucp_tag_t> masks = {EXACT, 0xffffffff9fffffff, 0x80000000000fffff, FENCE};
    while (masks.size() < 14) {
        masks.push_back(random.next() | random.next() | FENCE);
    }
    auto any_tag = [&] { return random.below(6) << 40 | random.below(4) << 29 | random.below(8); };

    Reference model;
    std::deque<Bytes> messages;
    std::deque<Receive> receives;
    Ops sends;
    auto post = [&](ucp_tag_t tag, ucp_tag_t mask) {
        Reference::Entry entry = {tag, mask, receives.size()};
        Receive &receive       = receives.emplace_back();
        receive.op             = tag_recv(receiver(), receive.dest, tag, mask);
        receive.message        = Reference::find(model.unexpected, entry, true);
        if (receive.message == Reference::NONE) {
            model.posted.push_back(entry);
        }
    };
    auto send_some = [&] {
        for (size_t count = 1 + random.below(4); count > 0; count--) {
            Reference::Entry entry = {any_tag(), EXACT, messages.size()};
            messages.push_back(pattern(random.below(8) ? 16 : 8 + random.below(39000), entry.id));
            sends.push_back(
                (random.below(8) ? tag_send : tag_send_sync)(ep(), messages.back(), entry.tag, {}));
            size_t taker = Reference::find(model.posted, entry, true);
            if (taker == Reference::NONE) {
                model.unexpected.push_back(entry);
            } else {
                receives[taker].message = entry.id;
            }
        }
        sends.push_back(tag_send(ep(), {nullptr, 0}, FENCE));
        REQUIRE_OK(
            tag_msg_recv(receiver(), {nullptr, 0}, await_message(receiver(), FENCE, true)).wait());
    };

    options.set("RNDV_THRESH", "20000");
    for (int step = 0; step < 2400; step++) {
        size_t choice          = random.below(20);
        Reference::Entry entry = {any_tag(), masks[random.below(step % 1200 < 300 ? 2 : 14)]};
        if (choice < (step % 600 < 200 ? 12u : 1u)) {
            send_some();
        } else if (choice < 17) {
            post(entry.tag, entry.mask);
        } else if (choice < 19) {
            ucp_tag_recv_info_t info;
            size_t id = Reference::find(model.unexpected, entry, false);
            ASSERT_EQ(id != Reference::NONE, ucp_tag_probe_nb(receiver().worker, entry.tag,
                                                              entry.mask, 0, &info) != nullptr);
            ASSERT_TRUE(id == Reference::NONE || info.length == messages[id].size());
        } else if (!model.posted.empty()) {
            auto victim = model.posted.begin() + random.below(model.posted.size());
            ucp_request_cancel(receiver().worker, receives[victim->id].op.request());
            ASSERT_EQ(UCS_ERR_CANCELED, receives[victim->id].op.status());
            model.posted.erase(victim);
        }
    }
    while (!model.unexpected.empty()) {
        post(0, FENCE);
    }
    ASSERT_OK(wait_all(sends));
    for (const Receive &receive : receives) {
        if (receive.message == Reference::NONE) {
            ASSERT_NE(UCS_OK, receive.op.status());
        } else {
            ASSERT_OK(receive.op.wait());
            ASSERT_TRUE(same(messages[receive.message], receive.dest.data()));
        }
    }
}

// In reverse order, where a linear search would need 10^10 steps.
TEST_P(Match, QueuesMayHoldAHundredThousand)
{
    constexpr uint64_t depth = 100000;
    constexpr ucp_tag_t mask = 0xffffffff9fffffff;
    const Param plain;
    std::vector<uint64_t> words(depth);
    auto let_go = [](ucs_status_ptr_t request) {
        REQUIRE(!UCS_PTR_IS_ERR(request));
        if (request != nullptr) {
            ucp_request_free(request);
        }
    };
    for (uint64_t i = 0; i < depth; i++) {
        words[i] = i + 1;
    }
    for (bool is_expected : {true, false}) {
        std::vector<uint64_t> got(depth);
        for (bool posts : {is_expected, !is_expected}) {
            for (uint64_t i = 0; i < depth; i++) {
                uint64_t last = depth - 1 - i;
                let_go(posts ? ucp_tag_recv_nbx(receiver().worker, &got[last], 8, last << 32,
                                                last % 2 ? mask : EXACT, &plain)
                             : ucp_tag_send_nbx(ep(), &words[i], 8, i << 32, &plain));
            }
            transfer(ep(), receiver());
        }
        ASSERT_TRUE(words == got);
    }
}

TEST_P(Match, AFloodStaysAtTheSenderUntilItIsReceived)
{
    options.set("MAX_UNEXPECTED", "256k");
    warm_up();
    constexpr size_t count = 3000;
    Bytes data             = pattern(count + 4000);
    Ops sends;
    for (size_t i = 0; i < count; i++) {
        sends.push_back(tag_send(ep(), {&data[i], 4000}, i));
        if (i % 50 == 0) {
            transfer(ep(), receiver());
        }
    }
    await_message(receiver(), count - 1, false);
    EXPECT_LT(std::count_if(sends.begin(), sends.end(), [](const Op &op) { return op.done(); }),
              300);
    settle();
    EXPECT_EQ(UCS_ERR_NO_RESOURCE,
              tag_send(ep(), Bytes(8), 0, Param().with(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)).status());

    Bytes dest(4000);
    for (size_t i = 0; i < count; i++) {
        ASSERT_OK(tag_recv(receiver(), dest, 0, ANY).wait());
        ASSERT_TRUE(same(dest, &data[i])) << i;
    }
    ASSERT_OK(wait_all(sends));
    warm_up();
    EXPECT_OK(tag_send(ep(), dest, 1).wait()) << "eager again";
}

class Job : public ApiTest
{
protected:
    void all_to_all(size_t size)
    {
        std::deque<Node> nodes;
        std::vector<Bytes> addresses;
        for (size_t i = 0; i < size; i++) {
            addresses.push_back(nodes.emplace_back(sender(), options).address());
        }
        std::vector<uint64_t> sent(size * size);
        std::vector<uint64_t> got(size * size);
        Ops ops;
        for (size_t i = 0; i < sent.size(); i++) {
            sent[i] = i + 1;
            ops.push_back(tag_recv(nodes[i % size], span_of(got[i]), i / size));
            ops.push_back(
                tag_send(nodes[i / size].connect(addresses[i % size]), span_of(sent[i]), i / size));
        }
        ASSERT_OK(wait_all(ops));
        EXPECT_TRUE(sent == got);
    }
};

UCP_INSTANTIATE(Job, two_workers);

// Over TCP, 192 workers would need 36,672 descriptors in this one process.
TEST_P(Job, ManyWorkersExchangeAllToAll)
{
    all_to_all(is_shared_memory() ? 192 : 24);
}

TEST_P(Job, LeavesNoDescriptorBehind)
{
    all_to_all(2);
    size_t descriptors = open_descriptors();
    all_to_all(5);
    EXPECT_EQ(descriptors, open_descriptors());
}

namespace
{

// Over 4 GiB of addresses on little memory: all chunks but the first and last are the same pages.
struct HugeBuffer {
    static constexpr size_t CHUNK = 2 * MiB;
    static constexpr size_t SIZE  = 4 * GiB + CHUNK;

    explicit HugeBuffer(bool is_filled)
    {
        int fd = memfd_create("chunk", MFD_CLOEXEC);
        data   = static_cast<uint8_t *>(mmap(nullptr, SIZE, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
        REQUIRE(data != MAP_FAILED && ftruncate(fd, CHUNK) == 0);
        for (size_t offset = CHUNK; offset < SIZE - CHUNK; offset += CHUNK) {
            REQUIRE(mmap(data + offset, CHUNK, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, 0) != MAP_FAILED);
        }
        close(fd);
        for (size_t offset : {size_t{0}, CHUNK, SIZE - CHUNK}) {
            fill_pattern(data + offset, is_filled ? CHUNK : 0, offset);
        }
    }

    ~HugeBuffer()
    {
        munmap(data, SIZE);
    }

    void check_and_clear() const
    {
        for (size_t offset : {size_t{0}, CHUNK, SIZE - CHUNK}) {
            EXPECT_TRUE(same(pattern(CHUNK, offset), data + offset)) << "at " << offset;
            memset(data + offset, 0, CHUNK);
        }
    }

    uint8_t *data;
};

} // namespace

class Huge : public ApiTest
{
};

UCP_INSTANTIATE(Huge, any);

TEST_P(Huge, MessagesPutsAndGetsGoBeyondFourGiB)
{
    constexpr size_t size = HugeBuffer::SIZE;
    HugeBuffer source(true);
    HugeBuffer dest(false);
    Op recv = tag_recv(receiver(), {dest.data, size}, 1);
    ASSERT_OK(tag_send(ep(), {source.data, size}, 1).wait());
    ASSERT_OK(recv.wait());
    EXPECT_EQ(size, recv.length());
    dest.check_and_clear();

    ucp_dt_iov_t from[] = {{source.data, 2 * GiB + 1},
                           {source.data + 2 * GiB + 1, size - 2 * GiB - 1}};
    ucp_dt_iov_t into[] = {{dest.data, 4 * GiB + 1}, {dest.data + 4 * GiB + 1, size - 4 * GiB - 1}};
    recv                = tag_recv(receiver(), {into, 2, ucp_dt_make_iov()}, 1);
    ASSERT_OK(tag_send(ep(), {from, 2, ucp_dt_make_iov()}, 1).wait());
    ASSERT_OK(recv.wait());
    dest.check_and_clear();

    Region written(receiver(), map_params(dest.data, size));
    ASSERT_OK(put(ep(), {source.data, size}, written.address(), Key(ep(), written)).wait());
    ASSERT_OK(flush(ep()).wait());
    dest.check_and_clear();

    Region read(receiver(), map_params(source.data, size));
    ASSERT_OK(get(ep(), {dest.data, size}, read.address(), Key(ep(), read)).wait());
    dest.check_and_clear();
}
