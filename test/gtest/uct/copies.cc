// Cross-memory copies, with the other end acting at the worst moment: just before the system call.
#include "station.h"

#include <ucs/sys/copy.h>

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <future>
#include <thread>

namespace
{

// Runs once, before the next copy. Returning false makes that copy a short one.
std::function<bool()> before_copy;
std::atomic<size_t> copies_made{0};

ssize_t copy(long call, pid_t pid, const iovec *local, unsigned long local_count,
             const iovec *remote, unsigned long remote_count)
{
    auto action = local->iov_len > 0 ? std::exchange(before_copy, nullptr) : nullptr;
    iovec half  = {local->iov_base, local->iov_len / 2};

    copies_made += local->iov_len > 0;
    return action && !action() ? syscall(call, pid, &half, 1, remote, 1, 0)
                               : syscall(call, pid, local, local_count, remote, remote_count, 0);
}

} // namespace

ssize_t process_vm_readv(pid_t pid, const iovec *local, unsigned long local_count,
                         const iovec *remote, unsigned long remote_count, unsigned long) noexcept
{
    return copy(SYS_process_vm_readv, pid, local, local_count, remote, remote_count);
}

ssize_t process_vm_writev(pid_t pid, const iovec *local, unsigned long local_count,
                          const iovec *remote, unsigned long remote_count, unsigned long) noexcept
{
    return copy(SYS_process_vm_writev, pid, local, local_count, remote, remote_count);
}

namespace test
{
namespace
{

class Copy : public testing::TestWithParam<size_t>
{
protected:
    void SetUp() override
    {
        near.send(0, {});
        far = &owner.await_accepted();
        far->send(0, {});
        run_until([&] { return !near.messages.empty(); });
        REQUIRE_OK(transfer(false));
        run_until_idle();
        std::fill(local.begin(), local.end(), 0);
    }

    ucs_status_t transfer(bool is_put)
    {
        uct_rma_t rma = {local.data(), local.size(), {reinterpret_cast<uintptr_t>(remote.data())}};
        Completion completion;
        ucs_status_t status = completion.track([&](uct_completion_t *comp) {
            return (is_put ? near.transport().put : near.transport().get)(near.lane, &rma, comp);
        });
        run_until([&] { return completion.count == 0; });
        return status == UCS_INPROGRESS ? completion.status : status;
    }

    void progress_owner()
    {
        for (int i = 0; i < 10; i++) {
            uct_worker_progress(&owner.worker);
        }
    }

    Station copier{"sm"};
    Station owner{"sm"};
    End &near    = copier.open(owner.peer());
    End *far     = nullptr;
    Bytes remote = pattern(GetParam());
    Bytes local  = Bytes(GetParam());
};

TEST_P(Copy, AReadThatTheOwnersCloseOvertakesFails)
{
    before_copy = [&] {
        far->close();
        progress_owner();
        EXPECT_EQ(nullptr, far->lane) << "the owner never waits for a reader";
        return true;
    };
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, transfer(false));
}

TEST_P(Copy, CloseWaitsForAWriteThatHasBegun)
{
    before_copy = [&] {
        far->close();
        progress_owner();
        EXPECT_NE(nullptr, far->lane);
        return true;
    };
    transfer(true);
    run_until([&] { return far->lane == nullptr; });
}

TEST_P(Copy, APollingOwnerCopiesAPart)
{
    for (bool is_put : {false, true}) {
        fill_pattern((is_put ? local : remote).data(), GetParam(), 2 + is_put);
        before_copy = [&] { return progress_owner(), true; };
        EXPECT_OK(transfer(is_put));
        EXPECT_TRUE(same(pattern(GetParam(), 2 + is_put), is_put ? remote : local));
    }
}

// The owner is held inside its part of a get, like a process that has lost its core.
TEST_P(Copy, ASlowOrFailingHelperDelaysTheEndButNotTheCall)
{
    if (GetParam() < MiB) {
        GTEST_SKIP() << "a short copy has no helper";
    }
    for (bool closes : {false, true}) {
        uct_rma_t rma = {local.data(), local.size(), {reinterpret_cast<uintptr_t>(remote.data())}};
        std::promise<void> is_inside, may_leave;
        std::thread helper;
        Completion completion;
        before_copy = [&] {
            before_copy = [&] {
                return is_inside.set_value(), may_leave.get_future().wait(), closes;
            };
            helper = std::thread([&] { progress_owner(); });
            is_inside.get_future().wait();
            return true;
        };
        Station second("sm");
        End &end = second.open(owner.peer());
        end.send(0, {});
        owner.await_accepted(1 + closes).send(0, {});
        run_until([&] { return !end.messages.empty(); });
        owner.paused = true;
        EXPECT_EQ(UCS_INPROGRESS, completion.track([&](uct_completion_t *comp) {
            return end.transport().get(end.lane, &rma, comp);
        }));
        if (closes) {
            end.close();
        }
        run_until_idle();
        EXPECT_EQ(1u, completion.count);
        may_leave.set_value();
        helper.join();
        owner.paused = false;
        run_until([&] { return completion.count == 0; });
        EXPECT_EQ(closes ? UCS_ERR_CANCELED : UCS_OK, completion.status);
        EXPECT_TRUE(same(remote, local));
    }
}

TEST_P(Copy, AShortCopyIsNeverASuccess)
{
    for (bool is_put : {true, false}) {
        near.lane->watched = !is_put; // every read then proves the pid
        before_copy        = [] { return false; };
        EXPECT_EQ(UCS_ERR_UNSUPPORTED, transfer(is_put));
        EXPECT_OK(transfer(is_put));
        EXPECT_TRUE(same(remote, local));
    }
}

INSTANTIATE_TEST_SUITE_P(, Copy, testing::Values(4 * KiB, 3 * MiB),
                         testing::PrintToStringParamName());

class MiddleCopy : public Copy
{
};

TEST_P(MiddleCopy, OnlyAnOwnerThatHelpsTriesItsRingAndNotForLong)
{
    if (owner.iface->max_eager_limit == 0) {
        GTEST_SKIP() << "this CPU makes no trial of the ring";
    }
    for (int i = 0; i < 100; i++) {
        ASSERT_OK(transfer(false));
        run_until_idle();
        ASSERT_EQ(0u, far->lane->eager_limit);
    }
    for (Deadline deadline; far->lane->eager_limit == 0; deadline.check()) {
        before_copy = [&] { return progress_owner(), true; };
        ASSERT_OK(transfer(false));
    }
    EXPECT_EQ(owner.iface->max_eager_limit, far->lane->eager_limit);
    EXPECT_GT(far->lane->max_message, 8 * KiB) << "it has moved to a large ring";
    far->send(1, pattern(8 * KiB));
    run_until([&] { return near.messages.size() == 2 && far->lane->eager_limit == 0; });
    EXPECT_TRUE(same(pattern(8 * KiB), near.messages[1].data));
}

TEST_P(MiddleCopy, OnlyASenderThatNeverWaitsLeavesItsCopiesToThePeerAndOnlyWhileThatPays)
{
    auto prefers_get = [&](size_t length) {
        return near.transport().prefers_get(near.lane, length, false);
    };

    for (int i = 0; i < 1000; i++) {
        uct_worker_progress(&copier.worker);
        ASSERT_FALSE(prefers_get(16 * KiB));
    }
    for (Deadline deadline; !prefers_get(16 * KiB); deadline.check()) {
    }
    EXPECT_FALSE(prefers_get(4 * KiB));
    for (int i = 0; prefers_get(16 * KiB); i++) {
        ASSERT_LT(i, 100);
        usleep(100);
    }
}

TEST_P(MiddleCopy, ASenderThatBlocksDoesSoOnlyWhereTheRingIsSlowAndOnlyWhileThatPays)
{
    auto prefers_get = [&](size_t length) {
        uct_worker_progress(&copier.worker);
        return near.transport().prefers_get(near.lane, length, true);
    };

    for (int i = 0; i < 1000; i++) {
        ASSERT_FALSE(prefers_get(ucs_copy_waits_for_lines() ? 32 * KiB - 1 : 64 * KiB));
    }
    if (!ucs_copy_waits_for_lines()) {
        return;
    }
    for (Deadline deadline; !prefers_get(32 * KiB); deadline.check()) {
    }
    for (int i = 0; prefers_get(32 * KiB); i++) {
        ASSERT_LT(i, 100);
        usleep(100);
    }
}

// With a key and an owner that polls, transfers take turns between the relay and the kernel. The
// owner also pauses at random, and ends other regions, both of which break a relay off.
TEST_P(MiddleCopy, KeyedTransfersStayWholeWhicheverWayTheyTake)
{
    const uct_transport_t &shm = near.transport();
    uct_domain_t *domain       = owner.iface->domain;
    Bytes target(MiB + 77), buffer(target.size());
    std::atomic<bool> is_over{false};
    uct_mem_t *mem = nullptr;
    Random random(1);

    REQUIRE_OK(shm.mem_reg(domain, target.data(), target.size(), UCT_ACCESS_READ | UCT_ACCESS_WRITE,
                           &mem));
    owner.paused = true;
    std::thread polling([&] {
        for (Random moods(2); !is_over;) {
            uct_mem_t *other = nullptr;
            uct_worker_progress(&owner.worker);
            if (moods.below(20000) == 0 && shm.mem_reg(domain, &other, 1, 0, &other) == UCS_OK) {
                shm.mem_dereg(domain, other);
                usleep(moods.below(200));
            }
        }
    });
    for (uint64_t i = 0; i < 200 && !HasFailure(); i++) {
        bool is_put    = random.below(2) == 0;
        size_t length  = GetParam() + random.below(target.size() - GetParam());
        size_t offset  = target.size() - length;
        uct_rma_t rma  = {buffer.data(), length, {mem->address + offset, mem->key}};
        Bytes expected = pattern(length, i);
        Completion completion;
        memcpy(is_put ? buffer.data() : &target[offset], expected.data(), length);
        ucs_status_t status = completion.track([&](uct_completion_t *comp) {
            return (is_put ? shm.put : shm.get)(near.lane, &rma, comp);
        });
        run_until([&] { return completion.count == 0; });
        EXPECT_OK(status == UCS_INPROGRESS ? completion.status : status);
        EXPECT_TRUE(same(expected, is_put ? &target[offset] : buffer.data()));
    }
    is_over = true;
    polling.join();
    shm.mem_dereg(domain, mem);
}

INSTANTIATE_TEST_SUITE_P(, MiddleCopy, testing::Values(64 * KiB),
                         testing::PrintToStringParamName());

// Gets that are made while a message is unread, as all but the last of a run of rendezvous are.
class Backlog : public Copy
{
protected:
    struct Get {
        Bytes remote;
        Bytes local;
        Completion completion;
        ucs_status_t status;
    };

    void post(size_t length, bool is_readable = true)
    {
        if (gets.empty()) {
            REQUIRE_OK(far->try_send({0}, nullptr));
        }
        gets.push_back({pattern(length, ++seed), Bytes(length), {}, UCS_OK});
        Get &get      = gets.back();
        uct_rma_t rma = {get.local.data(),
                         length,
                         {is_readable ? reinterpret_cast<uintptr_t>(get.remote.data()) : 8}};
        get.status    = get.completion.track(
            [&](uct_completion_t *comp) { return near.transport().get(near.lane, &rma, comp); });
    }

    void post_group()
    {
        for (int i = 0; i < 8; i++) {
            post(GetParam());
            ASSERT_EQ(UCS_INPROGRESS, gets.back().status);
        }
    }

    void expect_first(ucs_status_t status)
    {
        Get &get = gets.front();
        run_until([&] { return get.completion.count == 0; });
        EXPECT_EQ(status, get.status == UCS_INPROGRESS ? get.completion.status : get.status);
        EXPECT_TRUE(status != UCS_OK || same(get.remote, get.local));
        gets.pop_front();
    }

    void expect_all(ucs_status_t status)
    {
        while (!gets.empty()) {
            expect_first(status);
        }
    }

    // Leaves the owner inside its share of the next group, until `may_leave`.
    std::thread stall_helper(std::future<void> may_leave, bool succeeds)
    {
        std::promise<void> is_inside;
        std::thread helper;
        before_copy = [&] {
            before_copy = [&is_inside, leave = may_leave.share(), succeeds] {
                return is_inside.set_value(), leave.wait(), succeeds;
            };
            std::future<void> entered = is_inside.get_future();
            helper                    = std::thread([this] { progress_owner(); });
            return entered.wait(), true;
        };
        owner.paused = true;
        run_until_idle();
        return helper;
    }

    std::deque<Get> gets;
    uint64_t seed = 0;
};

TEST_P(Backlog, AGroupTakesOneSystemCallOfEachEnd)
{
    copies_made = 0;
    post_group();
    before_copy = [&] {
        progress_owner();
        EXPECT_EQ(gets.back().remote.back(), gets.back().local.back()) << "the owner has helped";
        return true;
    };
    expect_all(UCS_OK);
    EXPECT_EQ(2u, copies_made);
}

TEST_P(Backlog, GetsOfAnyNumberAndLengthArriveWhole)
{
    Random random(1);

    for (int round = 0; round < 40 && !HasFailure(); round++) {
        for (size_t left = 1 + random.below(80); left > 0; left--) {
            post(1 + random.below(size_t{1} << random.below(20)));
        }
        if (round % 2 == 0) {
            before_copy = [&] { return progress_owner(), true; };
        }
        expect_all(UCS_OK);
        before_copy = nullptr;
    }
}

TEST_P(Backlog, AGetThatTheKernelRefusesFailsAlone)
{
    for (bool is_helped : {false, true}) {
        for (int i = 0; i < 3; i++) {
            post(GetParam(), i != 1);
        }
        before_copy = [&] { return !is_helped || (progress_owner(), true); };
        for (ucs_status_t status : {UCS_OK, UCS_ERR_UNSUPPORTED, UCS_OK}) {
            expect_first(status);
        }
        ASSERT_OK(transfer(false));
    }
}

TEST_P(Backlog, CloseCancelsItWithNoCopy)
{
    post_group();
    post_group();
    copies_made = 0;
    near.close();
    run_until([&] { return near.lane == nullptr; });
    EXPECT_EQ(0u, gets.back().completion.count);
    expect_all(UCS_ERR_CANCELED);
    EXPECT_EQ(0u, copies_made);
}

TEST_P(Backlog, AGroupThatTheOwnersCloseOvertakesFails)
{
    post_group();
    before_copy = [&] { return far->close(), progress_owner(), true; };
    expect_all(UCS_ERR_CONNECTION_RESET);
}

TEST_P(Backlog, TheShareOfASlowHelperThatFailsIsCopiedAgain)
{
    std::promise<void> may_leave;

    post_group();
    post_group();
    std::thread helper = stall_helper(may_leave.get_future(), false);
    EXPECT_EQ(1u, gets.front().completion.count);
    may_leave.set_value();
    helper.join();
    expect_all(UCS_OK);
}

TEST_P(Backlog, CloseWaitsForAHelperThatHasBegun)
{
    std::promise<void> may_leave;

    post_group();
    post_group();
    std::thread helper = stall_helper(may_leave.get_future(), true);
    near.close();
    run_until_idle();
    EXPECT_NE(nullptr, near.lane);
    EXPECT_EQ(1u, gets.front().completion.count);
    may_leave.set_value();
    helper.join();
    expect_all(UCS_ERR_CANCELED);
}

INSTANTIATE_TEST_SUITE_P(, Backlog, testing::Values(16 * KiB + 1, 64 * KiB),
                         testing::PrintToStringParamName());

} // namespace
} // namespace test
