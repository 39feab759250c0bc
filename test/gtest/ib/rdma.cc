// Faults and limits of the verbs transports, through the public API: SRD on the software EFA
// device, and RC in the verbs lab.
#include "device.h"

#include <common/child.h>
#include <common/op.h>
#include <uct/ib/port.h>

#include <arpa/inet.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>

namespace test
{
namespace
{

constexpr size_t LARGE = MiB;

bool is_lab()
{
    return getenv("VERBS_LAB") != nullptr;
}

// A measure of what the first or the second device has carried, in bytes.
long carried(int device)
{
    long packets = 0;

    if (!is_lab()) {
        return efa_count(device == 0 ? "device0_bytes" : "device1_bytes");
    }
    usleep(30000); // the kernel caches its counters
    std::ifstream("/sys/class/infiniband/rxe" + std::to_string(device) +
                  "/ports/1/hw_counters/rcvd_pkts") >>
        packets;
    return packets * 4096;
}

class Rdma : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!is_lab() && !has_software_efa()) {
            GTEST_SKIP() << "needs contrib/efa-sim/run or contrib/verbs-lab/run";
        }
        options.set("TLS", is_lab() ? "rc" : "srd").set("RC_TIMEOUT", "200ms");
        options.set("NET_DEVICES", is_lab() ? "rxe0:1" : "efa_0:1");
        objects = is_lab() ? 0 : efa_count("objects");
    }

    void TearDown() override
    {
        sender.reset();
        receiver.reset();
        if (has_software_efa()) {
            EXPECT_EQ(objects, efa_count("objects")) << "verbs objects have leaked";
        }
    }

    void connect()
    {
        sender   = sender != nullptr ? std::move(sender) : std::make_unique<Node>(options);
        receiver = std::make_unique<Node>(options);
        ep       = &sender->connect(receiver->address(), UCP_ERR_HANDLING_MODE_PEER);
        transfer(pattern(8));
    }

    void transfer(Span data)
    {
        Bytes got(data.count);
        Op receive = tag_recv(*receiver, got, 1);

        ASSERT_OK(tag_send(*ep, data, 1).wait());
        ASSERT_OK(receive.wait());
        ASSERT_TRUE(same(got, data.buffer));
    }

    void use_two_rails()
    {
        options.set("NET_DEVICES", "all");
        connect();
        // The second rail connects in the background.
        long before = carried(1);
        for (Deadline deadline; carried(1) - before < static_cast<long>(LARGE / 3);
             deadline.check()) {
            transfer(pattern(LARGE));
        }
    }

    // Mixed sizes to a receiver that is late.
    void flood(size_t count)
    {
        std::vector<Bytes> sent;
        Ops sends;
        Random random(1);

        sent.reserve(count);
        {
            Pause pause(*receiver);
            for (size_t i = 0; i < count; i++) {
                sent.push_back(pattern(i % 16 != 0 ? random.below(40) : random.below(20000), i));
                sends.push_back(tag_send(*ep, sent.back(), 1));
            }
            settle();
        }
        for (const Bytes &expected : sent) {
            Bytes got(expected.size());
            ASSERT_OK(tag_recv(*receiver, got, 1).wait());
            ASSERT_TRUE(same(expected, got));
        }
        EXPECT_OK(wait_all(sends));
    }

    NodeOptions options;
    std::unique_ptr<Node> sender, receiver;
    Endpoint *ep = nullptr;
    long objects = 0;
};

class Srd : public Rdma
{
    void SetUp() override
    {
        if (!has_software_efa()) {
            GTEST_SKIP() << "needs contrib/efa-sim/run";
        }
        Rdma::SetUp();
    }
};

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
    EXPECT_TRUE(is_lab() || (efa_count("rnr_errors") > 0 && efa_count("reordered") > 0));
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

    sender   = std::make_unique<Node>(options);
    ep       = &sender->connect(child.receive(), UCP_ERR_HANDLING_MODE_PEER);
    Op large = tag_send(*ep, data, 1);
    Op sync  = tag_send_sync(*ep, {data.data(), 8}, 1);
    ASSERT_OK(flush(*ep).wait());
    child.kill();
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, large.wait());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, sync.wait());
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

TEST_F(Srd, AHeldReadFailsOnceTheSendersCallbackHasRun)
{
    for (bool has_two_rails : {false, true}) {
        Bytes data = pattern(LARGE);
        Bytes got(LARGE);
        sender.reset();
        has_two_rails ? use_two_rails() : connect();
        std::unique_ptr<Region> successor;
        long held  = efa_count("held");
        long bytes = efa_count("read_bytes");
        Op receive = tag_recv(*receiver, got, 1);
        {
            EfaSetting hold("hold", HOLD_READS);
            Op send = tag_send(*ep, data, 1);
            progress_until([&] { return efa_count("held") - held == 1 + has_two_rails; });
            Pause pause(*receiver);
            send.then([&] { fill_pattern(data.data(), data.size(), 2); });
            ASSERT_OK(force_close(*ep).wait());
            ASSERT_EQ(UCS_ERR_CANCELED, send.wait());
            // The device gives the same key to the next registration.
            successor = std::make_unique<Region>(*sender, map_params(data.data(), LARGE));
        }
        EXPECT_LT(receive.wait(), UCS_OK);
        EXPECT_EQ(bytes, efa_count("read_bytes"));
    }
}

TEST_F(Srd, EveryErrorEndsTheEndpointAndSparesTheWorker)
{
    Bytes data = pattern(100);

    connect();
    for (long error : {1, 2, 5, 7, 8, 9, 11, 12, 13, 14, 15, 18, 99}) {
        for (long is_delivered : {0, 1}) {
            EfaSetting code("fail_error", error);
            EfaSetting delivered("fail_delivered", is_delivered);
            EfaSetting old("old_status", is_delivered);
            settle();
            efa_set("fail_wr", 1);
            Op send = tag_send_sync(*ep, data, 2);
            EXPECT_EQ(error == 13 || error == 15 ? UCS_ERR_ENDPOINT_TIMEOUT
                                                 : UCS_ERR_CONNECTION_RESET,
                      send.wait());
            ASSERT_OK(force_close(*ep).wait());
            connect();
        }
    }
}

TEST_F(Srd, EveryPairOfProfilesAndTinyQueuesCarryData)
{
    EfaSetting tiny("queue", 16);

    for (const char *near : {"send-only", "read-only", "read-write", "wide"}) {
        for (const char *far : {"send-only", "read-only", "read-write"}) {
            ScopedEnv near_profile("EFA_SIM_PROFILE", near);
            sender = std::make_unique<Node>(options);
            ScopedEnv far_profile("EFA_SIM_PROFILE", far);
            connect();
            long read = efa_count("read_bytes");
            transfer(pattern(LARGE));
            EXPECT_EQ(near[0] == 's' || far[0] == 's' ? 0 : LARGE, efa_count("read_bytes") - read);
            flood(100);
        }
    }
}

TEST_F(Srd, ASleeperWakesWithoutCompletionEvents)
{
    ScopedEnv profile("EFA_SIM_PROFILE", "send-only");
    Bytes data    = pattern(8);
    pollfd events = {-1, POLLIN, 0};

    options.context.features |= UCP_FEATURE_WAKEUP;
    options.set("KEEPALIVE_INTERVAL", "inf");
    connect();
    progress_until([&] { return ucp_worker_arm(receiver->worker) == UCS_OK; });
    Pause pause(*receiver);
    ASSERT_OK(tag_send(*ep, data, 1).wait());
    ASSERT_OK(ucp_worker_get_efd(receiver->worker, &events.fd));
    EXPECT_EQ(1, poll(&events, 1, static_cast<int>(patience()) * 1000));
}

TEST_F(Srd, RefusedPacketsNeedNoProgressAtTheSender)
{
    EfaSetting tiny("queue", 64); // too few places to send them all again at once

    for (const char *retries : {"0", "7"}) {
        for (bool sees_refusals : {false, true}) {
            sender.reset();
            options.set("SRD_RNR_RETRY_COUNT", retries);
            connect();
            settle();
            long errors = efa_count("rnr_errors");
            long before = efa_set("rnr", 100);
            for (int i = 0; i < 40; i++) {
                EXPECT_OK(tag_send(*ep, pattern(8, i), 1).status());
            }
            if (sees_refusals) {
                settle();
            }
            Pause pause(*sender);
            progress_until(
                [&] { return *retries == '7' || efa_count("rnr_errors") - errors > 80; });
            efa_set("rnr", before);
            for (int i = 0; i < 40; i++) {
                Bytes got(8);
                ASSERT_OK(tag_recv(*receiver, got, 1).wait());
                ASSERT_TRUE(same(pattern(8, i), got));
            }
        }
    }
}

TEST_F(Srd, APeerWithoutBuffersHoldsUpNeitherOthersNorAClose)
{
    EfaSetting tiny("queue", 16);
    Bytes data = pattern(8);
    Ops sends;

    connect();
    std::unique_ptr<Node> stalled = std::move(receiver);
    Endpoint &to_stalled          = *ep;
    Pause pause(*stalled);
    for (int i = 0; i < 100; i++) {
        sends.push_back(tag_send(to_stalled, data, 1));
    }
    connect();
    flood(100);
    EXPECT_OK(force_close(to_stalled).wait());
}

TEST_F(Srd, ASilentHostEndsItsEndpointAlone)
{
    Bytes data = pattern(8);

    sender = std::make_unique<Node>(options);
    {
        EfaSetting elsewhere("host", 1);
        connect();
    }
    std::unique_ptr<Node> silent = std::move(receiver);
    Endpoint &to_silent          = *ep;
    connect();
    EfaSetting aim("aim_host", 1);
    EfaSetting fail("fail_wr", -1);
    Op send = tag_send_sync(to_silent, data, 1);
    flood(100);
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, send.wait());
    EXPECT_EQ(0, ep->errors);
}

TEST_F(Srd, PacketsOfADeadPeerDoNotReachItsSuccessor)
{
    EfaSetting ghosts("ghosts", 1);
    long before = efa_count("ghost_packets");

    connect();
    settle();
    {
        EfaSetting hold("hold", HOLD_SENDS);
        for (int i = 0; i < 4; i++) {
            ASSERT_OK(tag_send(*ep, pattern(8, 100), 2).status());
        }
        sender.reset();
    }
    sender = std::make_unique<Node>(options);
    ep     = &sender->connect(receiver->address());
    flood(100);
    EXPECT_GE(efa_count("ghost_packets") - before, 4);
}

TEST_F(Srd, ABufferIsRegisteredOnce)
{
    Bytes data = pattern(LARGE);
    Bytes got(LARGE);
    long before = 0;

    connect();
    Region known(*sender, map_params(data.data(), LARGE));
    Region target(*receiver, map_params(got.data(), LARGE));
    for (int i = 0; i < 2; i++) {
        before     = efa_count("registrations");
        Op receive = tag_recv(*receiver, got, 1);
        ASSERT_OK(tag_send(*ep, data, 1).wait());
        ASSERT_OK(receive.wait());
    }
    EXPECT_EQ(before, efa_count("registrations"));
}

// Warnings come once in a process, so these take one each.
TEST_F(Srd, WithoutLockedMemoryMessagesAreCopied)
{
    EXPECT_EQ(0, run_in_child([&] {
                  CapturedOutput output;
                  connect();
                  EfaSetting limit("memlock", 0);
                  long read = efa_count("read_bytes");
                  transfer(pattern(LARGE));
                  transfer(pattern(2 * LARGE));
                  EXPECT_EQ(read, efa_count("read_bytes"));
                  EXPECT_TRUE(contains(output.text(), "ulimit -l"));
                  EXPECT_EQ(1U, output.lines());
              }));
}

TEST_F(Srd, AFailedRegistrationEvictsAndTriesAgain)
{
    Bytes first  = pattern(LARGE);
    Bytes second = pattern(LARGE);

    connect();
    Region known(*sender, map_params(first.data(), LARGE));
    transfer(first);
    long read = efa_count("read_bytes");
    efa_set("fail_reg", 1);
    transfer(second);
    EXPECT_EQ(0, efa_set("fail_reg", 0));
    EXPECT_EQ(LARGE, efa_count("read_bytes") - read);
}

TEST_F(Srd, ADeviceThatCannotStartIsLeftOutWithOneWarning)
{
    EfaSetting one("devices", 1);

    for (long failing_call = 0; failing_call <= 4; failing_call++) {
        EXPECT_EQ(0, run_in_child([&] {
                      CapturedOutput output;
                      efa_set(failing_call == 0 ? "memlock" : "fail_create",
                              failing_call == 0 ? 64 * KiB : failing_call);
                      options.set("TLS", "srd,sm").set("WARN_INVALID_CONFIG", "n");
                      connect();
                      EXPECT_TRUE(contains(output.text(), "efa_0:1 is left out"));
                      EXPECT_TRUE(contains(output.text(), "ulimit -l"));
                      EXPECT_EQ(1U, output.lines());
                  }));
    }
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
