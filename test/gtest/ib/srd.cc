// SRD's faults and limits, through the public API, on the software EFA device.
#include "rdma.h"

#include <poll.h>
#include <sys/mman.h>

namespace test
{
namespace
{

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

TEST_F(Srd, AWritableRegionOver4GiBIsStillReachedByRdma)
{
    const size_t size = 9 * GiB, step = 3968 * MiB;
    void *heap = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    EfaSetting lazy("lazy_pins", 1);

    ASSERT_NE(MAP_FAILED, heap);
    connect();
    {
        Region region(*receiver, map_params(heap, size));
        Key key(*ep, region);
        Pause pause(*receiver);
        for (size_t length : {size_t{8}, LARGE}) {
            for (size_t offset :
                 {size_t{0}, step - 4, step, 4 * GiB - 4, 2 * step + 1, size - length}) {
                Bytes data = pattern(length, offset), got(length);
                ASSERT_OK(put(*ep, data, region.address(offset), key).wait());
                ASSERT_OK(flush(*ep).wait());
                EXPECT_TRUE(same(data, region.data + offset));
                ASSERT_OK(get(*ep, got, region.address(offset), key).wait());
                EXPECT_TRUE(same(data, got));
            }
        }
    }
    munmap(heap, size);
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

    options.set("UD_TIMEOUT", "1ms"); // for which a worker that ends waits for its sends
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
                  options.set("MEM_EVENTS", "n");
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

    options.set("SRD_FRESH_IOVA", "n");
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

TEST_F(Srd, OneBufferForManyPeersIsRegisteredOnceUnlessTheyAreWatched)
{
    if (!reuses_registrations()) {
        GTEST_SKIP() << "needs userfaultfd";
    }
    Bytes data = pattern(LARGE), got(LARGE);

    connect();
    for (auto mode : {UCP_ERR_HANDLING_MODE_NONE, UCP_ERR_HANDLING_MODE_PEER}) {
        long before = 0;
        for (int i = 0; i <= 4; i++) {
            ep = &sender->connect(receiver->address(), mode);
            transfer(pattern(8));
            Op receive = tag_recv(*receiver, got, 1);
            ASSERT_OK(tag_send(*ep, data, 1).wait());
            ASSERT_OK(receive.wait());
            before = i == 0 ? efa_count("registrations") : before;
        }
        EXPECT_EQ(mode == UCP_ERR_HANDLING_MODE_PEER ? 4 : 0, efa_count("registrations") - before);
    }
}

TEST_F(Srd, ADeviceThatTakesOnlyPlainAddressesStillReads)
{
    for (long refusal : {1, 2}) { // by the driver, and by the firmware
        EfaSetting plain("fixed_iova", refusal);
        sender.reset();
        connect();
        long read = efa_count("read_bytes");
        transfer(pattern(LARGE));
        EXPECT_EQ(LARGE, efa_count("read_bytes") - read);
    }
}

TEST_F(Srd, AnOpenThatThePeerHadToDropIsRepeated)
{
    CapturedOutput output;

    sender = std::make_unique<Node>(options);
    EfaSetting elsewhere("host", 1);
    receiver = std::make_unique<Node>(options);
    ep       = &sender->connect(receiver->address());
    efa_set("fail_create", 2); // the sender's address handle is the first
    transfer(pattern(8));
    EXPECT_EQ(0, efa_set("fail_create", 0));
}

TEST_F(Srd, AnOpenThatThePeerCanNeverTakeFails)
{
    CapturedOutput output;
    Bytes data = pattern(8);

    sender = std::make_unique<Node>(options.set("UD_TIMEOUT", "1s"));
    EfaSetting elsewhere("host", 1);
    receiver = std::make_unique<Node>(options);
    ep       = &sender->connect(receiver->address(), UCP_ERR_HANDLING_MODE_PEER);
    EfaSetting none_left("full_host", 1);
    EXPECT_EQ(UCS_ERR_UNREACHABLE, tag_send_sync(*ep, data, 1).wait());
}

TEST_F(Srd, TheRanksOfAHostShareOutItsDevicesAndTheirPages)
{
    EfaSetting devices("devices", 8);
    EfaSetting pages("pages", 16 * 4 * 8 * MiB / 4096);
    ScopedEnv ranks("OMPI_COMM_WORLD_LOCAL_SIZE", "16");
    ScopedEnv rank("OMPI_COMM_WORLD_LOCAL_RANK", "11");
    std::vector<Bytes> buffers(24, pattern(2 * MiB));

    options.set("NET_DEVICES", "all").set("MAX_RNDV_RAILS", "1");
    connect();
    std::string report =
        printed_by([&](FILE *file) { ucp_context_print_info(sender->context, file); });
    for (int i = 0; i < 8; i++) {
        EXPECT_EQ(i == 3 || i == 4, !!contains(report, "efa_" + std::to_string(i))) << report;
    }
    long locked = efa_count("locked_bytes");
    for (const Bytes &buffer : buffers) {
        transfer(buffer);
    }
    EXPECT_LT(efa_count("locked_bytes") - locked, 2 * 17 * MiB);
}

} // namespace
} // namespace test
