// What holds on every verbs transport, and RC in the verbs lab, through the public API.
#include "rdma.h"

#include <uct/ib/port.h>

#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/resource.h>

namespace test
{
namespace
{

class Rc : public Rdma
{
    void SetUp() override
    {
        if (!is_lab()) {
            GTEST_SKIP() << "needs contrib/verbs-lab/run";
        }
        Rdma::SetUp();
    }
};

TEST_F(Rdma, TwoRailsShareALargeMessage)
{
    use_two_rails();
    long before[] = {carried(0), carried(1)};
    transfer(pattern(LARGE));
    EXPECT_GT(carried(0) - before[0], static_cast<long>(LARGE / 3));
    EXPECT_GT(carried(1) - before[1], static_cast<long>(LARGE / 3));
}

TEST_F(Rdma, RendezvousByPut)
{
    options.set("RNDV_SCHEME", "put_zcopy");
    sender       = std::make_unique<Node>(options);
    receiver     = std::make_unique<Node>(options);
    ep           = &sender->connect(receiver->address());
    long written = is_lab() ? 0 : efa_count("written_bytes");
    transfer(pattern(8));
    transfer(pattern(LARGE));
    EXPECT_TRUE(is_lab() || efa_count("written_bytes") - written == LARGE);
}

TEST_F(Rdma, NewDataAtAnOldAddressArrives)
{
    connect();
    for (size_t size : {8 * KiB, LARGE}) {
        void *address = nullptr;
        for (int round = 0; round < 3; round++) {
            address =
                mmap(address, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED_NOREPLACE : 0), -1, 0);
            ASSERT_NE(MAP_FAILED, address);
            fill_pattern(address, size, round);
            for (int i = 0; i < 3; i++) {
                transfer({address, size});
            }
            munmap(address, size);
        }
    }
}

// Far more unmaps than the cache's log holds, while no worker is called.
TEST_F(Rdma, ABacklogOfUnmapsLosesNone)
{
    auto map = [](void *address, size_t size) {
        return static_cast<char *>(
            mmap(address, size, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | (address != nullptr ? MAP_FIXED : 0), -1, 0));
    };
    char *data = map(nullptr, LARGE), *churned = map(nullptr, LARGE);

    connect();
    transfer({data, LARGE});
    transfer({churned, LARGE});
    munmap(data, LARGE);
    fill_pattern(map(data, LARGE), LARGE, 1);
    for (int i = 0; i < 2 * UCS_UNMAP_LOG_SIZE; i++) {
        madvise(churned, 4096, MADV_DONTNEED);
    }
    transfer({data, LARGE});
    munmap(data, LARGE);
    munmap(churned, LARGE);
}

TEST_F(Rdma, OurThreadsBlockEverySignal)
{
    connect();
    transfer(pattern(LARGE));
    for (const std::string &thread : list_directory("/proc/self/task")) {
        std::ifstream status("/proc/self/task/" + thread + "/status");
        std::string word;
        while (status >> word && word != "SigBlk:") {
        }
        if (thread != std::to_string(getpid()) && status >> word) {
            // SIGKILL and SIGSTOP cannot be blocked.
            EXPECT_EQ(0x7ffbfeffU, std::stoull(word, nullptr, 16) & 0x7fffffff);
        }
    }
}

TEST_F(Rdma, ReadOnlyMemoryCanBeSentAndThenWritten)
{
    void *pages = mmap(nullptr, LARGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    connect();
    transfer({pages, LARGE});
    mprotect(pages, LARGE, PROT_READ | PROT_WRITE);
    fill_pattern(pages, LARGE, 1);
    transfer({pages, LARGE});
    munmap(pages, LARGE);
}

TEST_F(Rdma, ALateReceiverGetsEverythingInOrder)
{
    options.set("IB_RX_QUEUE_LEN", "16");
    connect();
    flood(is_lab() ? 300 : 5000); // past the wrap of SRD's sequence
    EXPECT_TRUE(!is_efa || (efa_count("rnr_errors") > 0 && efa_count("reordered") > 0));
    EXPECT_TRUE(is_lab() || efa_count("rnr_waits") == 0) << "an RC message had no buffer";
}

TEST_F(Rdma, AChildLeavesItsParentsTrafficAlone)
{
    Bytes data = pattern(LARGE);

    connect();
    transfer(data);
    EXPECT_EQ(0, run_in_child([&] {
                  (void)sender.release();
                  (void)receiver.release();
                  connect();
                  transfer(data);
                  sender.reset();
                  receiver.reset();
              }));
    fill_pattern(data.data(), data.size(), 2);
    transfer(data);
}

TEST_F(Rdma, AKilledPeerEndsEveryRequest)
{
    Child child([&](const Channel &parent) {
        Node node(options);
        parent.send(node.address());
        parent.await();
    });
    Bytes data = pattern(LARGE);

    options.set("UD_TIMEOUT", "2s").set("KEEPALIVE_INTERVAL", "100ms");
    sender   = std::make_unique<Node>(options);
    ep       = &sender->connect(child.receive(), UCP_ERR_HANDLING_MODE_PEER);
    Op large = tag_send(*ep, data, 1);
    Op sync  = tag_send_sync(*ep, {data.data(), 8}, 1);
    ASSERT_OK(flush(*ep).wait());
    child.kill();
    // On UD, silence is the only sign.
    ucs_status_t expected = tls == "dc" ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_CONNECTION_RESET;
    EXPECT_EQ(expected, large.wait());
    EXPECT_EQ(expected, sync.wait());
    EXPECT_EQ(1, ep->errors);
}

TEST_F(Rc, ADownedLinkEndsEveryRequest)
{
    CapturedOutput output;
    Bytes data = pattern(LARGE);

    sender = std::make_unique<Node>(options);
    options.set("NET_DEVICES", "rxe1:1");
    connect();
    Op large = tag_send(*ep, data, 1);
    ASSERT_OK(flush(*ep).wait());
    ASSERT_EQ(0, system("/sbin/ip link set veth1 down"));
    EXPECT_LT(large.wait(), UCS_OK);
    EXPECT_TRUE(contains(output.text(), "port error"));
    EXPECT_EQ(0, system("/sbin/ip link set veth1 up && sleep 2"));
}

// GID 0 is link-local, and GID 1 the routable one.
TEST_F(Rc, ASilentPeerIsNamedWithTheDeviceAndTheGid)
{
    CapturedOutput output;
    Bytes data = pattern(8);

    sender   = std::make_unique<Node>(options);
    receiver = std::make_unique<Node>(options.set("NET_DEVICES", "rxe1:1"));
    ep       = &sender->connect(receiver->address()); // with error handling, only level diag tells
    transfer(data);
    ASSERT_EQ(0, system("/sbin/tc qdisc add dev veth0 root netem loss 100%"));
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, tag_send_sync(*ep, data, 2).wait());
    EXPECT_EQ(0, system("/sbin/tc qdisc del dev veth0 root"));
    EXPECT_TRUE(contains(output.text(), "rxe0:1"));
    EXPECT_TRUE(contains(output.text(), "from GID index 1 to ::ffff:192.0.2.2"));
}

// The kernel's own limit, which root is exempt from.
TEST_F(Rc, ATightLimitOnLockedMemoryLeavesTheDeviceOut)
{
    EXPECT_EQ(0, run_in_child([&] {
                  CapturedOutput output;
                  rlimit limit = {64 * KiB, 64 * KiB};
                  ASSERT_EQ(0, setrlimit(RLIMIT_MEMLOCK, &limit));
                  ASSERT_EQ(0, setuid(65534));
                  ScopedEnv home("HOME", nullptr);
                  options.set("TLS", "rc,sm").set("WARN_INVALID_CONFIG", "n");
                  connect();
                  EXPECT_TRUE(contains(output.text(), "rxe0:1 is left out"));
                  EXPECT_TRUE(contains(output.text(), "ulimit -l is 64"));
                  EXPECT_EQ(1U, output.lines());
              }));
}

TEST_F(Rc, WorksWithoutASharedReceiveQueue)
{
    options.set("RC_SRQ", "n");
    connect();
    flood(100);
}

TEST_F(Rc, DeviceAtomicsNeedNoProgressAtTheTarget)
{
    const struct {
        ucp_atomic_op_t op;
        uint64_t operand, after;
    } steps[] = {{UCP_ATOMIC_OP_ADD, 6, 6},   {UCP_ATOMIC_OP_OR, 9, 15},
                 {UCP_ATOMIC_OP_AND, 28, 12}, {UCP_ATOMIC_OP_XOR, 5, 9},
                 {UCP_ATOMIC_OP_SWAP, 3, 3},  {UCP_ATOMIC_OP_CSWAP, 3, 77}};

    options.set("TLS", "all").set("ATOMIC_MODE", "device");
    connect();
    Region region(*receiver, 16, Memory::allocated);
    Key key(*ep, region);
    Pause pause(*receiver);
    for (const auto &step : steps) {
        uint64_t before = region.load<uint64_t>(8);
        uint64_t result = 77;
        long packets    = carried(0);
        ASSERT_OK(atomic_op(*ep, step.op, step.operand, 8, &result, region.address(8), key).wait());
        EXPECT_EQ(before, result);
        EXPECT_EQ(step.after, region.load<uint64_t>(8));
        EXPECT_GT(carried(0), packets);
    }
}

TEST_F(Rc, AGidThatDoesNotExistIsNamed)
{
    CapturedOutput output;
    Node node(options.set("TLS", "rc,self").set("IB_GID_INDEX", "9"));

    EXPECT_TRUE(contains(output.text(), "rxe0:1 is left out: it has no such address"));
}

TEST(RcGid, TheRoutableOneRanksFirst)
{
    unsigned last = 0;

    for (auto [type, text] : {std::pair{UCT_VERBS_GID_ROCE_V1, "fe80::1"},
                              {UCT_VERBS_GID_ROCE_V1, "::ffff:192.0.2.1"},
                              {UCT_VERBS_GID_ROCE_V2, "fe80::1"},
                              {UCT_VERBS_GID_ROCE_V2, "::ffff:169.254.0.1"},
                              {UCT_VERBS_GID_ROCE_V2, "2001:db8::1"},
                              {UCT_VERBS_GID_ROCE_V2, "::ffff:192.0.2.1"}}) {
        uct_verbs_gid_t entry = {{}, 0, 1, type};
        inet_pton(AF_INET6, text, entry.gid.raw);
        EXPECT_GT(uct_ib_gid_rank(&entry), last) << text;
        last = uct_ib_gid_rank(&entry);
    }
}

// More than any sequence number of 11 bits, and than the receiver has buffers.
TEST_F(Rdma, ABacklogAtAComputingPeerKeepsItsOrder)
{
    const uint64_t count = is_lab() ? 700 : 3000;
    std::vector<uint64_t> values(count);
    Ops sends;

    options.set("IB_RX_QUEUE_LEN", "4096");
    connect();
    {
        Pause pause(*receiver);
        for (uint64_t i = 0; i < count; i++) {
            sends.push_back(tag_send(*ep, span_of(values[i] = i), 1));
            progress();
        }
        settle();
    }
    for (uint64_t i = 0, got = count; i < count; i++) {
        ASSERT_OK(tag_recv(*receiver, span_of(got), 1).wait());
        ASSERT_EQ(i, got);
    }
    EXPECT_OK(wait_all(sends));
}

TEST_F(Rdma, WhatWasCalledDoneArrivesAfterTheSenderHasGone)
{
    std::vector<Bytes> sent;
    Ops sends;

    options.set("IB_RX_QUEUE_LEN", "16");
    connect(UCP_ERR_HANDLING_MODE_NONE);
    {
        Pause pause(*receiver);
        do {
            sent.push_back(pattern(sent.size() % 2 ? 8 : 900, sent.size()));
            sends.push_back(tag_send(*ep, sent.back(), 1));
            progress();
            if (!sends.back().done()) {
                settle();
            }
        } while (sends.back().done() && sent.size() < 2000);
        EXPECT_LT(sent.size(), 2000U) << "nothing holds the sender back";
        sends.back().abandon();
        sender.reset();
    }
    sent.pop_back();
    EXPECT_GE(sent.size(), 4U);
    CapturedOutput output; // the sender has left a send unfinished
    for (const Bytes &expected : sent) {
        Bytes got(expected.size());
        ASSERT_OK(tag_recv(*receiver, got, 1).wait());
        ASSERT_TRUE(same(expected, got));
    }
}

TEST_F(Rdma, ShortPutsAndGetsNeedNoProgressAtTheTarget)
{
    connect();
    Region region(*receiver, 8 * KiB, Memory::heap);
    Key key(*ep, region);
    Pause pause(*receiver);
    for (size_t size : {1, 8, 200, 4096, 8192}) {
        Bytes data = pattern(size, size), got(size);
        ASSERT_OK(put(*ep, data, region.address(), key).wait());
        ASSERT_OK(flush(*ep).wait());
        EXPECT_TRUE(same(data, region.data));
        ASSERT_OK(get(*ep, got, region.address(), key).wait());
        EXPECT_TRUE(same(data, got));
    }
}

TEST_F(Rdma, AFlushSucceedsAfterTheTargetHasSeenAPutAndUnmapped)
{
    connect();
    Region region(*receiver, 8, Memory::heap);
    Key key(*ep, region);
    ASSERT_OK(put(*ep, span_of(uint64_t{7}), region.address(), key).wait());
    progress_until([&] { return region.load<uint64_t>() == 7; });
    region.unmap();
    EXPECT_OK(flush(*ep).wait());
}

TEST_F(Rdma, AChildsCleanUpLeavesItsParentsConnectionAlone)
{
    Bytes data = pattern(LARGE);

    connect();
    auto region = std::make_unique<Region>(*sender, LARGE, Memory::heap);
    transfer(data);
    EXPECT_EQ(0, run_in_child([&] {
                  region.reset();
                  sender.reset();
                  receiver.reset();
              }));
    transfer(data);
    EXPECT_EQ(0, ep->errors);
}

TEST_F(Rdma, PeersThatComeAndGoLeaveNothingBehind)
{
    if (is_lab()) {
        GTEST_SKIP() << "needs the counters of the software device";
    }
    Bytes data = pattern(LARGE);
    long first = 0;

    options.set("RCACHE_ENABLE", "n");
    connect();
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 10; i++) {
            sender = std::make_unique<Node>(options);
            ep     = &sender->connect(receiver->address(), UCP_ERR_HANDLING_MODE_PEER);
            transfer(data);
            ASSERT_OK((i % 2 ? force_close : flush_close)(*ep).wait());
        }
        sender.reset();
        if (round == 0) {
            settle();
            first = efa_count("objects") + static_cast<long>(open_descriptors());
        }
    }
    progress_until(
        [&] { return efa_count("objects") + static_cast<long>(open_descriptors()) <= first + 1; });
}

TEST_F(Rdma, FreedMemoryIsUnpinned)
{
    if (is_lab() || !reuses_registrations()) {
        GTEST_SKIP() << "needs userfaultfd, and the counters of the software device";
    }
    void *pages =
        mmap(nullptr, 4 * LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    connect();
    transfer({pages, 4 * LARGE});
    settle();
    Bytes got(4 * LARGE);
    Op receive = tag_recv(*receiver, got, 1);
    ASSERT_OK(tag_send(*ep, {pages, 4 * LARGE}, 1).wait());
    long locked = efa_count("locked_bytes");
    munmap(pages, 4 * LARGE);
    progress_until(
        [&] { return efa_count("locked_bytes") <= locked - static_cast<long>(3 * LARGE); });
}

TEST_F(Rdma, PeersOnOneHostPreferSharedMemory)
{
    options.set("TLS", "all");
    connect();
    long before = carried(0);
    transfer(pattern(LARGE));
    EXPECT_EQ(before, carried(0));
}

} // namespace
} // namespace test
