// What the verbs transports promise below the protocol layer, on the software devices.
#include "device.h"

#include <uct/station.h>

#include <sys/mman.h>
#include <unistd.h>

#include <thread>

namespace test
{
namespace
{

constexpr ucs_time_t PATIENCE = 600 * UCS_MSEC;

class Lanes : public testing::TestWithParam<std::string>
{
protected:
    void SetUp() override
    {
        if (!has_software_efa()) {
            GTEST_SKIP() << "needs contrib/efa-sim/run";
        }
        ScopedEnv profile("EFA_SIM_PROFILE", is_efa() ? "read-write" : "connectx");
        EfaSetting one("devices", 1);
        a = std::make_unique<Station>(GetParam());
        EfaSetting elsewhere("host", 1);
        b    = std::make_unique<Station>(GetParam());
        near = &a->open(b->peer());
        near->send(0, {});
        far = &b->await_accepted();
        far->send(0, {});
        run_until([&] { return !near->messages.empty() && !far->messages.empty(); });
        far->messages.clear();
        near->flush();
        far->flush();
    }

    void TearDown() override
    {
        if (has_software_efa()) {
            set_link(0, 0, Link::up);
            set_link(1, 0, Link::up);
            for (Station *station : {a.get(), b.get()}) {
                station->close_iface();
            }
        }
    }

    bool is_efa() const
    {
        return GetParam() == "srd";
    }

    static void run_for(double seconds)
    {
        double end = seconds_now() + seconds;

        run_until([&] { return usleep(200) == 0 && seconds_now() > end; });
    }

    ucs_status_t finish(const std::function<ucs_status_t(uct_completion_t *)> &post)
    {
        Completion completion;
        ucs_status_t status = completion.track(post);

        run_until([&] { return completion.count == 0; });
        return status == UCS_INPROGRESS ? completion.status : status;
    }

    std::unique_ptr<Station> a, b;
    End *near = nullptr;
    End *far  = nullptr;
};

// As in MPI_Finalize, which closes an endpoint and then waits for the other ranks with no progress.
TEST_P(Lanes, AClosedLaneEndsItsPeersFlushWithNoFurtherCall)
{
    uct_message_t message = {};

    a->paused = true;
    near->close();
    far->try_send(message, nullptr);
    finish([&](uct_completion_t *comp) { return far->transport().flush(far->lane, comp); });
    a->paused = false;
    run_until([&] { return near->lane == nullptr && far->failure != UCS_OK; });
}

TEST_P(Lanes, APeerThatComputesIsNotSilentHoweverMuchWaitsForIt)
{
    const ucs_time_t patience = 2 * UCS_SEC; // more than a loaded machine holds its thread up
    size_t sent               = 0;

    near->lane->watched  = true;
    near->lane->patience = patience;
    b->paused            = true;
    for (double end = seconds_now() + 1.25 * patience / UCS_SEC; seconds_now() < end;
         run_for(0.01)) {
        while (near->is_writable && near->try_send({1}, nullptr) == UCS_OK) {
            sent++;
        }
    }
    EXPECT_OK(near->failure);
    EXPECT_LT(sent, 2000U);
    b->paused = false;
    run_until([&] { return far->messages.size() == sent && near->is_writable; });
}

TEST_P(Lanes, SilenceEndsAnIdleLaneAfterItsPatienceAndSparesOthers)
{
    End &other = a->open(b->peer(), 1);

    other.send(1, {1});
    End &other_far = b->await_accepted(1);
    other.flush();
    near->lane->patience = PATIENCE;
    double start         = seconds_now();
    set_link(1, 0, Link::silent);
    other.send(1, {2});
    run_until([&] { return near->failure != UCS_OK; });
    EXPECT_GE(seconds_now() - start, 1.0 * PATIENCE / UCS_SEC);
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, near->failure);
    EXPECT_TRUE(contains(uct_lane_trouble(near->lane, ""), "no answer from"));
    set_link(1, 0, Link::up);
    run_until([&] { return other_far.messages.size() == 2; });
    EXPECT_OK(other.failure);
}

TEST_P(Lanes, AnIdleLaneIsProbedOnlyWhileItsPeerIsAwaited)
{
    bool is_never_probed = GetParam() == "rc"; // its set-up socket tells of a death
    long requests        = 0;

    near->is_awaited = is_never_probed;
    for (Deadline deadline; requests != efa_count("work_requests"); deadline.check()) {
        requests = efa_count("work_requests");
        run_for(1.2); // longer than from one probe to the next
    }
    if (!is_never_probed) {
        near->is_awaited = true;
        run_until([&] { return usleep(200) == 0 && efa_count("work_requests") > requests; });
    }
    EXPECT_OK(near->failure);
}

TEST_P(Lanes, AnIfaceThatClosesWaitsOutAnOutageForItsSends)
{
    EfaSetting patient("timeout_ms", 60000);

    set_link(1, 0, Link::silent);
    near->send(1, {42});
    std::thread repair([] {
        usleep(2300000); // longer than a farewell gets
        set_link(1, 0, Link::up);
    });
    a->close_iface();
    repair.join();
    run_until([&] { return !far->messages.empty(); });
}

TEST_P(Lanes, ALongSilenceDrawsOneWarningAndEndsNothing)
{
    if (GetParam() != "dc") {
        GTEST_SKIP() << "it takes 10 s, and the transports share the code";
    }
    CapturedOutput output;

    set_link(1, 0, Link::silent);
    near->send(1, {42});
    run_until([&] { return usleep(1000) == 0 && output.lines() > 0; });
    run_for(0.2);
    set_link(1, 0, Link::up);
    run_until([&] { return !far->messages.empty(); });
    EXPECT_TRUE(contains(output.text(), "LID 9 has not answered over ud_verbs/hca_0:1"));
    EXPECT_EQ(1U, output.lines());
}

TEST_P(Lanes, APortThatGoesDownEndsALaneWithPatienceAtOnce)
{
    if (is_efa()) {
        GTEST_SKIP() << "an EFA has no events";
    }
    CapturedOutput output;

    near->lane->patience = 1000 * UCS_SEC;
    set_link(0, 0, Link::down);
    run_until([&] { return near->failure != UCS_OK; });
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, near->failure);
    EXPECT_STREQ("the port is down", uct_lane_trouble(near->lane, ""));
    near->close();
    run_until([&] { return near->lane == nullptr; });
    set_link(0, 0, Link::up);
    run_for(0.1);
    End &again           = a->open(b->peer(), 1);
    again.lane->patience = 1000 * UCS_SEC;
    again.send(1, {1});
}

TEST_P(Lanes, ADeadAdapterEndsItsOperationsWithoutCompletingThem)
{
    if (is_efa()) {
        GTEST_SKIP() << "an EFA has no events";
    }
    CapturedOutput output;
    Bytes data = pattern(1000);

    set_link(0, 0, Link::fatal);
    near->send(1, data);
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT,
              finish([&](auto *comp) { return near->transport().flush(near->lane, comp); }));
    run_until([&] { return near->failure != UCS_OK; });
    near->close();
    run_until([&] { return near->lane == nullptr; });
    uct_lane_t *lane = nullptr;
    uct_peer_t peer  = b->peer();
    EXPECT_NE(UCS_OK, a->iface->transport->lane_open(a->iface, &peer, 1, 0, &lane));
}

TEST_P(Lanes, InjectedPutsAreInPlaceOnceSettled)
{
    const uct_transport_t &transport = near->transport();
    Bytes window(8 * KiB), expected(window.size());
    uct_mem_t *mem = nullptr;

    if (transport.put_inject == nullptr) {
        GTEST_SKIP() << "UD's puts need a rail, which may be refused";
    }
    ASSERT_OK(
        transport.mem_reg(b->iface->domain, window.data(), window.size(), UCT_ACCESS_WRITE, &mem));
    b->paused = true;
    for (size_t size = 1, offset = 0; size <= near->lane->max_put_inject;
         offset += size, size *= 2) {
        Bytes data = pattern(size, size);
        std::copy(data.begin(), data.end(), expected.begin() + static_cast<long>(offset));
        ASSERT_TRUE(
            transport.put_inject(near->lane, data.data(), size, {mem->address + offset, mem->key}));
    }
    EXPECT_OK(finish([&](auto *comp) { return transport.settle(near->lane, comp); }));
    EXPECT_TRUE(same(expected, window));
    transport.mem_dereg(b->iface->domain, mem);
}

TEST_P(Lanes, AMessageDoesNotOvertakeAnInjectedPut)
{
    const uct_transport_t &transport = near->transport();
    uint64_t word = 0, value = 7;
    uct_mem_t *mem = nullptr;

    if (transport.put_inject == nullptr) {
        GTEST_SKIP() << "UD's puts need a rail, which may be refused";
    }
    ASSERT_OK(transport.mem_reg(b->iface->domain, &word, sizeof(word), UCT_ACCESS_WRITE, &mem));
    far->on_message = [&] { EXPECT_EQ(value, word); };
    {
        EfaSetting hold("hold", HOLD_WRITES);
        ASSERT_TRUE(transport.put_inject(near->lane, &value, sizeof(value), *mem));
        ASSERT_TRUE(transport.inject(near->lane, 1, 0, nullptr, 0));
        near->send(1, {});
        run_for(0.02);
    }
    run_until([&] { return far->messages.size() == 2; });
    transport.mem_dereg(b->iface->domain, mem);
}

TEST_P(Lanes, DmabufsAreReadAndWrittenWithNoAccessByTheCpu)
{
    const uct_transport_t &transport = near->transport();
    const size_t size = 64 * KiB, offset = 64 * KiB + 100;
    Bytes data = pattern(size), got(size);
    char *addresses =
        static_cast<char *>(mmap(nullptr, 4 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    int files[]      = {memfd_create("near", 0), memfd_create("far", 0)};
    uct_mem_t *local = nullptr, *remote = nullptr;

    ASSERT_EQ(0, ftruncate(files[0], 4 * size) | ftruncate(files[1], 4 * size));
    ASSERT_OK(
        transport.mem_import(a->iface->domain, addresses + 100, size, files[0], offset, 0, &local));
    ASSERT_OK(transport.mem_import(b->iface->domain, addresses + 2 * size + 100, size, files[1],
                                   offset, UCT_ACCESS_READ | UCT_ACCESS_WRITE, &remote));
    long registrations = efa_count("registrations");
    for (size_t length : {size_t{8}, size}) {
        for (bool is_put : {false, true}) {
            uct_rma_t rma = {addresses + 100, length, *remote, local};
            fill_pattern(data.data(), size, length + is_put);
            ASSERT_EQ(length, pwrite(files[!is_put], data.data(), length, offset));
            ASSERT_OK(finish([&](auto *comp) {
                return (is_put ? transport.put : transport.get)(near->lane, &rma, comp);
            }));
            ASSERT_EQ(length, pread(files[is_put], got.data(), length, offset));
            EXPECT_EQ(0, memcmp(data.data(), got.data(), length));
        }
    }
    EXPECT_EQ(registrations, efa_count("registrations"));
    transport.mem_dereg(a->iface->domain, local);
    transport.mem_dereg(b->iface->domain, remote);
    close(files[0]), close(files[1]);
    munmap(addresses, 4 * size);
}

TEST_P(Lanes, ClosingOneLaneSparesAnotherThatLentTheSameBuffer)
{
    Bytes data = pattern(64 * KiB), got(data.size());
    End &other = a->open(b->peer(), 1);
    uct_mem_t *loans[2];

    other.send(1, {});
    End *lenders[] = {far, &b->await_accepted(1)};
    lenders[1]->send(1, {});
    for (int i : {0, 1}) {
        ASSERT_OK(far->transport().lend(lenders[i]->lane, data.data(), data.size(), UCT_ACCESS_READ,
                                        &loans[i]));
    }
    uct_rma_t rma                    = {got.data(), got.size(), *loans[1]};
    const uct_transport_t &transport = far->transport();
    uct_lane_t *closing              = far->lane;
    bool is_shared                   = is_efa() && loans[0]->key == loans[1]->key;
    if (!is_shared) {
        transport.take_back(closing, loans[0]);
    }
    far->close();
    run_for(0.02);
    EXPECT_OK(finish([&](auto *comp) { return transport.get(other.lane, &rma, comp); }));
    EXPECT_TRUE(same(data, got));
    if (is_shared) {
        ASSERT_NE(nullptr, far->lane) << "its peer can still read the buffer";
        transport.take_back(closing, loans[0]);
    }
    transport.take_back(lenders[1]->lane, loans[1]);
    run_until([&] { return far->lane == nullptr; });
}

TEST_P(Lanes, AClosedLaneTakesNoWriteThatWasOnItsWay)
{
    const uct_transport_t &transport = far->transport();
    Bytes target(64 * KiB), data = pattern(target.size());
    uct_mem_t *loan = nullptr;
    Completion late;

    ASSERT_OK(transport.lend(far->lane, target.data(), target.size(), UCT_ACCESS_WRITE, &loan));
    uct_rma_t rma = {data.data(), data.size(), *loan};
    auto post     = [&](uct_completion_t *comp) { return transport.put(near->lane, &rma, comp); };
    ASSERT_OK(finish(post));
    std::fill(target.begin(), target.end(), 0);
    {
        EfaSetting hold("hold", HOLD_WRITES | HOLD_SENDS); // so that the writer hears of nothing
        ASSERT_EQ(UCS_INPROGRESS, late.track(post));
        transport.take_back(far->lane, loan);
        a->paused = true;
        far->close();
        efa_set("hold", HOLD_SENDS);
        efa_step();
        run_until([&] { return far->lane == nullptr; });
        run_for(0.02);
    }
    a->paused = false;
    run_until([&] { return late.count == 0; });
    EXPECT_NE(UCS_OK, late.status);
    EXPECT_TRUE(same(Bytes(target.size()), target));
}

TEST_P(Lanes, AWorkerHasMoreThanSixteenBitsOfLanes)
{
    if (GetParam() != "dc") {
        GTEST_SKIP() << "SRD has the same table, and RC a queue pair for each";
    }
    // Lanes to the iface itself need no packet to open.
    for (uint64_t channel = 0; channel < 66000; channel++) {
        a->open(a->peer(), channel);
    }
    End &last = a->open(b->peer(), 1);
    last.send(1, {42});
    End &joined = b->await_accepted(1);
    joined.send(1, {43});
    run_until([&] { return !last.messages.empty() && !joined.messages.empty(); });
    EXPECT_EQ(Bytes{43}, last.messages[0].data);
}

INSTANTIATE_TEST_SUITE_P(, Lanes, testing::Values("rc", "dc", "srd"),
                         [](const auto &info) { return info.param; });

} // namespace
} // namespace test
