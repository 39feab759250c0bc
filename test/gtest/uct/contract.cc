// The contract of uct.h, on every transport. LANEWAY_TEST_TLS=NAME runs it on that one instead,
// with the first device that UCX_NET_DEVICES leaves.
#include "station.h"

#include <ib/device.h>
#include <sim/transport.h>

#include <poll.h>

namespace test
{
namespace
{

class Contract : public testing::TestWithParam<std::string>
{
protected:
    void SetUp() override
    {
        if (GetParam() == "sim") {
            sim_reset(1);
            sim_settings.places = true;
            sim_settings.refuse = sim_settings.defer = sim_settings.delay = 300;
        }
    }

    bool is_self() const
    {
        return GetParam() == "self";
    }

    void make_stations(bool wakeup = false)
    {
        first  = std::make_unique<Station>(GetParam(), wakeup);
        second = is_self() ? nullptr : std::make_unique<Station>(GetParam(), wakeup);
        a      = first.get();
        b      = is_self() ? a : second.get();
    }

    // A lane that has carried a message each way.
    void connect(bool wakeup = false)
    {
        make_stations(wakeup);
        near = &a->open(b->peer());
        near->send(0, {});
        far = is_self() ? near : &b->await_accepted();
        far->send(0, {});
        run_until(
            [&] { return near->messages.size() + far->messages.size() >= 2u + 2 * is_self(); });
        near->messages.clear();
        far->messages.clear();
    }

    // Numbered messages from one buffer, until the lane refuses for good.
    size_t fill(Completion &completion)
    {
        size_t count = 0;

        payload = pattern(std::min<size_t>(near->lane->max_message, 64 * KiB) - sizeof(count));
        do {
            uct_message_t message = {1, 0, sizeof(count), &count, payload.data(), payload.size()};
            while (near->try_send(message, &completion) >= UCS_OK) {
                count++;
            }
            b->paused = true;
            run_until_idle();
            b->paused = false;
        } while (near->is_writable && !is_self() && count < 100000);
        return count;
    }

    ucs_status_t transfer(bool is_put, Bytes &local, const uct_mem_t &remote)
    {
        uct_rma_t rma = {local.data(), local.size(), remote};
        auto post     = [&](uct_completion_t *comp) {
            return (is_put ? near->transport().put : near->transport().get)(near->lane, &rma, comp);
        };
        Completion completion;
        ucs_status_t status = UCS_OK;

        run_until([&] {
            status = near->failure != UCS_OK ? near->failure : completion.track(post);
            return status != UCS_ERR_NO_RESOURCE;
        });
        run_until([&] { return completion.count == 0; });
        return status == UCS_INPROGRESS ? completion.status : status;
    }

    uct_mem_t lend(Bytes &buffer, unsigned access)
    {
        if (far->transport().lend == nullptr) {
            return {reinterpret_cast<uintptr_t>(buffer.data()), 0};
        }
        REQUIRE_OK(far->transport().lend(far->lane, buffer.data(), buffer.size(), access, &loan));
        return *loan;
    }

    void take_back()
    {
        if (loan != nullptr) {
            far->transport().take_back(far->lane, std::exchange(loan, nullptr));
        }
    }

    Bytes payload;
    std::unique_ptr<Station> first, second;
    Station *a      = nullptr;
    Station *b      = nullptr;
    End *near       = nullptr;
    End *far        = nullptr;
    uct_mem_t *loan = nullptr;
};

using PeerContract = Contract; // needs two workers

TEST_P(Contract, MessagesOfEverySizeArriveWholeAndInOrder)
{
    connect();
    std::vector<Message> sent;
    Random random(1);
    ASSERT_GE(near->lane->max_message, size_t{UCT_MIN_MESSAGE});
    for (size_t size = 0; size <= near->lane->max_message; size += 1 + size / 8) {
        sent.push_back({uint8_t(sent.size() % SIM_ID_RMA), pattern(size, size)});
    }
    sent.push_back({0, pattern(near->lane->max_message)});
    for (const Message &message : sent) {
        b->places = random.below(2) != 0;
        near->send(message.id, message.data,
                   random.below(std::min<size_t>(message.data.size(), UCT_MAX_HEADER) + 1));
    }
    run_until([&] { return far->messages.size() == sent.size(); });
    for (size_t i = 0; i < sent.size(); i++) {
        ASSERT_EQ(sent[i].id, far->messages[i].id);
        ASSERT_TRUE(same(sent[i].data, far->messages[i].data));
    }
}

TEST_P(Contract, PackRunsOnceAndMayWriteLessOrNothing)
{
    connect();
    for (size_t length : {0, 1, 100}) {
        size_t state[]        = {length, 0};
        uct_message_t message = {2, 0, 1, "h", state, 100, [](void *dest, size_t, void *arg) {
                                     auto *state = static_cast<size_t *>(arg);
                                     state[1]++;
                                     memset(dest, 'p', state[0]);
                                     return state[0];
                                 }};
        Completion completion;
        run_until([&] { return near->try_send(message, &completion) != UCS_ERR_NO_RESOURCE; });
        EXPECT_EQ(1u, state[1]);
        run_until([&] { return completion.count == 0 && !far->messages.empty(); });
        EXPECT_EQ(1 + length, far->messages[0].data.size());
        far->messages.clear();
    }
}

TEST_P(Contract, InjectsAndCopiedSendsKeepTheirPlace)
{
    connect();
    const uint64_t count = 20000;
    for (uint64_t i = 0; i < count; i++) {
        Bytes body = pattern(i % 57, i);
        if (i % 3 == 0 || body.size() > near->lane->max_inject || !near->transport().inject ||
            !near->transport().inject(near->lane, 3, i, body.data(), body.size())) {
            uct_message_t message = {3, 0, sizeof(i), &i, body.data(), body.size()};
            run_until([&] { return near->is_writable && near->try_send(message, nullptr) == 0; });
        }
    }
    run_until([&] { return far->messages.size() == count; });
    for (uint64_t i = 0; i < count; i++) {
        const Bytes &data = far->messages[i].data;
        ASSERT_EQ(8 + i % 57, data.size());
        ASSERT_EQ(0, memcmp(&i, data.data(), sizeof(i)));
        ASSERT_TRUE(same(pattern(i % 57, i), data.data() + 8));
    }
}

TEST_P(Contract, ARefusalSendsNothingAndWritableFollows)
{
    connect();
    Completion completion;
    size_t count = fill(completion);
    run_until([&] {
        return near->is_writable && completion.count == 0 && far->messages.size() >= count;
    });
    run_until_idle();
    EXPECT_OK(completion.status);
    ASSERT_EQ(count, far->messages.size());
    for (size_t i = 0; i < count; i++) {
        ASSERT_EQ(0, memcmp(&i, far->messages[i].data.data(), sizeof(i)));
        ASSERT_TRUE(same(payload, far->messages[i].data.data() + sizeof(i)));
    }
}

TEST_P(Contract, CloseEndsEveryCompletionWithoutThePeer)
{
    connect();
    Completion completion;
    fill(completion);
    b->paused           = !is_self();
    near->lane->watched = true;
    near->close();
    run_until([&] { return near->lane == nullptr; });
    EXPECT_EQ(0u, completion.count);
}

TEST_P(Contract, AHandlerMayCloseItsLane)
{
    connect();
    uct_message_t message = {1};
    far->on_message       = [&] { far->close(); };
    run_until([&] { return near->try_send(message, nullptr) == UCS_OK; });
    near->try_send(message, nullptr);
    run_until([&] { return far->lane == nullptr; });
    EXPECT_EQ(1u, far->messages.size());
}

TEST_P(Contract, GetAndPutMoveLentMemory)
{
    connect();
    if (near->lane->caps == 0) {
        GTEST_SKIP() << "this transport moves messages only";
    }
    for (size_t size : {size_t{1}, 4 * KiB + 1, std::min<size_t>(near->lane->max_rma, 3 * MiB)}) {
        Bytes remote = pattern(size, 1), local(size), fresh = pattern(size, 2);
        uct_mem_t mem = lend(remote, UCT_ACCESS_READ | UCT_ACCESS_WRITE);
        if (near->lane->caps & UCT_LANE_CAP_GET) {
            EXPECT_OK(transfer(false, local, mem));
            EXPECT_TRUE(same(remote, local));
        }
        if (near->lane->caps & UCT_LANE_CAP_PUT) {
            EXPECT_OK(transfer(true, fresh, mem));
            EXPECT_TRUE(same(fresh, remote));
        }
        take_back();
    }
}

TEST_P(Contract, ArmIsBusyWithWorkAndNewWorkWakes)
{
    connect(true);
    for (size_t round = 1; round <= 20; round++) {
        run_until([&] { return uct_worker_arm(&b->worker) == UCS_OK; });
        b->paused = true;
        if (is_self()) {
            ASSERT_OK(near->try_send({1}, nullptr));
            ASSERT_EQ(UCS_ERR_BUSY, uct_worker_arm(&b->worker));
        } else {
            run_until([&] { return near->try_send({1}, nullptr) == UCS_OK; });
        }
        for (Deadline deadline; far->messages.size() < round; deadline.check()) {
            pollfd event = {b->worker.event_fd, POLLIN};
            ASSERT_TRUE(is_self() || poll(&event, 1, 1000 * patience()) == 1);
            do {
                uct_worker_progress(&b->worker);
            } while (uct_worker_arm(&b->worker) == UCS_ERR_BUSY);
        }
        b->paused = false;
    }
}

TEST_P(PeerContract, AcceptedTellsTheKey)
{
    make_stations();
    a->open(b->peer(), 77).send(1, {});
    const uct_lane_key_t &key = b->await_accepted().lane->key;
    EXPECT_EQ(a->worker.id, key.worker_id);
    EXPECT_EQ(77u, key.channel);
    EXPECT_TRUE(a->accepted.empty());
}

TEST_P(PeerContract, LanesOpenedAtBothEndsMerge)
{
    make_stations();
    for (uint64_t channel = 0; channel < 8; channel++) {
        End *ends[]    = {&a->open(b->peer(), channel), &b->open(a->peer(), channel)};
        uint8_t sent[] = {0, 0};
        run_until([&] {
            for (int i : {0, 1}) {
                sent[i] += sent[i] < 50 && ends[i]->try_send({1, 0, 1, &sent[i]}, nullptr) == 0;
            }
            return ends[0]->messages.size() == 50 && ends[1]->messages.size() == 50;
        });
        for (uint8_t i = 0; i < 50; i++) {
            ASSERT_EQ(Bytes{i}, ends[0]->messages[i].data);
            ASSERT_EQ(Bytes{i}, ends[1]->messages[i].data);
        }
    }
    EXPECT_TRUE(a->accepted.empty() && b->accepted.empty());
}

TEST_P(PeerContract, FlushedMessagesOutliveTheSenderAndComeBeforeTheFailure)
{
    connect();
    far->lane->watched = true;
    for (uint8_t i = 0; i < 10; i++) {
        near->send(1, {i});
    }
    near->flush();
    a->close_iface();
    run_until([&] { return far->failure != UCS_OK; });
    EXPECT_EQ(10u, far->messages.size());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, far->failure);
}

TEST_P(PeerContract, ACloseFailsTheOtherEndAndTheKeyCanBeUsedAgain)
{
    connect();
    near->close();
    run_until([&] { return near->lane == nullptr && far->failure != UCS_OK; });
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, far->failure);
    a->open(b->peer()).send(1, {42});
    End &again = b->await_accepted(1);
    run_until([&] { return !again.messages.empty(); });
    EXPECT_TRUE(far->messages.empty());
    far->close();
    run_until([&] { return far->lane == nullptr; });
}

TEST_P(PeerContract, NoAccessSucceedsThroughAClosedLane)
{
    connect();
    if (near->lane->caps == 0) {
        GTEST_SKIP() << "this transport moves messages only";
    }
    Bytes remote  = pattern(4 * KiB), local(4 * KiB);
    uct_mem_t mem = lend(remote, UCT_ACCESS_READ | UCT_ACCESS_WRITE);
    take_back();
    a->paused = true;
    far->close();
    run_until([&] { return far->lane == nullptr; });
    a->paused = false;
    EXPECT_NE(UCS_OK, transfer(near->lane->caps & UCT_LANE_CAP_PUT, local, mem));
    EXPECT_NE(UCS_OK, transfer(false, local, mem));
    EXPECT_TRUE(same(pattern(4 * KiB), remote));
}

TEST_P(PeerContract, AWrongSecretGetsNoLane)
{
    make_stations();
    uct_peer_t peer = b->peer();
    peer.secret ^= 1;
    End &end          = a->open(peer);
    end.lane->watched = end.lane->impatient = true;
    end.try_send({1}, nullptr);
    run_until([&] { return end.failure != UCS_OK; });
    EXPECT_TRUE(b->accepted.empty());
}

TEST_P(PeerContract, APeerThatIsGoneIsUnreachable)
{
    make_stations();
    uct_peer_t peer = b->peer();
    Bytes address(b->iface->address, b->iface->address + peer.address_length);
    peer.address = address.data();
    b->close_iface();
    End &end          = a->open(peer);
    end.lane->watched = end.lane->impatient = true;
    run_until([&] { return end.failure != UCS_OK; });
    EXPECT_EQ(UCS_ERR_UNREACHABLE, end.failure);
}

TEST_P(PeerContract, ALateJoinerIsServedAfterIdling)
{
    make_stations();
    for (size_t round = 0; round < 3; round++) {
        for (int i = 0; i < 10000; i++) {
            uct_worker_progress(&b->worker);
        }
        End &end = a->open(b->peer(), round);
        end.send(1, {1});
        End &joined = b->await_accepted(round);
        run_until([&] { return joined.messages.size() == 1; });
        end.close();
        joined.close();
        run_until([&] { return end.lane == nullptr && joined.lane == nullptr; });
    }
}

TEST_P(PeerContract, ManyLanesAllMakeProgress)
{
    make_stations();
    const size_t lanes = 48;
    for (size_t i = 0; i < lanes; i++) {
        a->open(b->peer(), i);
    }
    for (uint8_t round = 0; round < 4; round++) {
        for (End &end : a->ends) {
            end.send(1, {round});
        }
        for (size_t i = 0; i < lanes; i++) {
            End &end = b->await_accepted(i);
            run_until([&] { return end.messages.size() == round + 1u; });
        }
        run_until_idle();
    }
}

TEST_P(PeerContract, ADamagedAddressIsNotReachable)
{
    make_stations();
    uct_peer_t peer = b->peer();
    const char *why = nullptr;
    peer.address_length--;
    EXPECT_EQ(0u, a->iface->transport->reachable(a->iface, &peer, &why));
    EXPECT_NE(nullptr, why);
}

// The software EFA device can hold one operation while later ones complete.
using SrdContract = Contract;

TEST_P(SrdContract, AHeldReadKeepsBackALaterFlushAndTheClose)
{
    connect();
    if (!has_software_efa() || !(near->lane->caps & UCT_LANE_CAP_GET)) {
        GTEST_SKIP() << "needs the software EFA device, with RDMA reads";
    }
    Bytes remote  = pattern(4 * KiB), local(4 * KiB);
    uct_rma_t rma = {local.data(), local.size(), lend(remote, UCT_ACCESS_READ)};
    Completion read, flush;
    {
        EfaSetting hold("hold", HOLD_READS);
        long held = efa_count("held");
        ASSERT_EQ(UCS_INPROGRESS, read.track([&](auto *comp) {
            return near->transport().get(near->lane, &rma, comp);
        }));
        run_until([&] { return efa_count("held") > held; });
        Completion sent;
        ASSERT_GE(near->try_send({1, 0, 0, nullptr, remote.data(), 1000}, &sent), UCS_OK);
        ASSERT_EQ(UCS_INPROGRESS, flush.track([&](auto *comp) {
            return near->transport().flush(near->lane, comp);
        }));
        run_until([&] { return sent.count == 0 && !far->messages.empty(); });
        run_until_idle();
        EXPECT_EQ(1u, flush.count);
        near->close();
        run_until_idle();
        EXPECT_NE(nullptr, near->lane) << "the device may still write the buffer";
    }
    run_until([&] { return near->lane == nullptr; });
    EXPECT_EQ(0u, read.count + flush.count);
    take_back();
}

std::vector<std::string> transports(bool with_self)
{
    if (const char *tls = getenv("LANEWAY_TEST_TLS")) {
        return {tls};
    }
    std::vector<std::string> names = {"sysv,cma", "posix,cma", "tcp", "sim"};
    if (with_self) {
        names.emplace_back("self");
    }
    return names;
}

std::string transport_name(const testing::TestParamInfo<std::string> &info)
{
    return info.param.substr(0, info.param.find(','));
}

INSTANTIATE_TEST_SUITE_P(, Contract, testing::ValuesIn(transports(true)), transport_name);
INSTANTIATE_TEST_SUITE_P(, PeerContract, testing::ValuesIn(transports(false)), transport_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SrdContract);
INSTANTIATE_TEST_SUITE_P(, SrdContract,
                         testing::ValuesIn(transports(false)[0] == "srd"
                                               ? transports(false)
                                               : std::vector<std::string>()),
                         transport_name);

} // namespace
} // namespace test
