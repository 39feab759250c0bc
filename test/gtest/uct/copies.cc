// Puts and gets over shared memory, with the other end acting at the worst moment: just before the
// system call.
#include "station.h"

#include <common/child.h>

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>
#include <utility>

namespace
{

// Runs once, before the next copy of data. Returning false makes that copy a short one.
std::function<bool()> before_copy;
std::atomic<size_t> copies_made{0};

// Data is what lies in the tests' own buffers; the library also reads its ids and records.
std::atomic<const void *> data_start[2], data_end[2];

ssize_t copy(long call, pid_t pid, const iovec *local, unsigned long local_count,
             const iovec *remote, unsigned long remote_count)
{
    const void *last = remote[remote_count - 1].iov_base;
    bool is_data     = (last >= data_start[0] && last < data_end[0]) ||
                   (last >= data_start[1] && last < data_end[1]);
    auto action = is_data && before_copy ? std::exchange(before_copy, nullptr) : nullptr;
    std::vector<iovec> ranges(local, local + local_count);

    copies_made += is_data;
    if (action && !action()) {
        ranges.back().iov_len /= 2;
    }
    return syscall(call, pid, ranges.data(), local_count, remote, remote_count, 0);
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

constexpr unsigned READ_WRITE = UCT_ACCESS_READ | UCT_ACCESS_WRITE;

// The owner polls only where a test says so.
class Copy : public testing::TestWithParam<size_t>
{
protected:
    void SetUp() override
    {
        near.send(0, {});
        far = &owner.await_accepted();
        far->send(0, {});
        run_until([&] { return !near.messages.empty(); });
        REQUIRE_OK(shm.mem_reg(domain, remote.data(), remote.size(), READ_WRITE, &region));
        key          = *region;
        owner.paused = true;
        copies_made  = 0;
        for (int i : {0, 1}) {
            data_start[i] = (i == 0 ? local : remote).data();
            data_end[i]   = (i == 0 ? local : remote).data() + GetParam();
        }
    }

    void TearDown() override
    {
        before_copy = nullptr;
        end_region();
    }

    void end_region()
    {
        if (region != nullptr) {
            shm.mem_dereg(domain, std::exchange(region, nullptr));
        }
    }

    void use_plain_address()
    {
        key.key = 0;
    }

    void post(bool is_put, Completion &completion, size_t offset, size_t length)
    {
        uct_rma_t rma       = {&local[offset], length, {key.address + offset, key.key}};
        ucs_status_t status = completion.track([&](uct_completion_t *comp) {
            return (is_put ? shm.put : shm.get)(near.lane, &rma, comp);
        });
        completion.status   = status < UCS_OK ? status : completion.status;
    }

    static ucs_status_t finish(const Completion &completion)
    {
        run_until([&] { return completion.count == 0; });
        return completion.status;
    }

    ucs_status_t transfer(bool is_put)
    {
        Completion completion;
        post(is_put, completion, 0, local.size());
        return finish(completion);
    }

    void progress_owner()
    {
        for (int i = 0; i < 10; i++) {
            uct_worker_progress(&owner.worker);
        }
    }

    // Ends the region in another thread, which must still be waiting a while later.
    std::future<void> expect_region_to_stay()
    {
        auto ended = std::async(std::launch::async, [this] { end_region(); });
        EXPECT_EQ(std::future_status::timeout, ended.wait_for(std::chrono::milliseconds(20)));
        return ended;
    }

    Station copier{"sm", true};
    Station owner{"sm"};
    const uct_transport_t &shm = *owner.iface->transport;
    uct_domain_t *domain       = owner.iface->domain;
    End &near                  = copier.open(owner.peer());
    End *far                   = nullptr;
    Bytes remote               = pattern(GetParam(), 1);
    Bytes local                = pattern(GetParam(), 2);
    uct_mem_t *region          = nullptr;
    uct_mem_t key              = {};
};

TEST_P(Copy, NeedsNothingOfTheOwnerEvenIfTheOriginWouldSleep)
{
    for (int round = 0; round < 8; round++) {
        Completion completion;
        near.lane->watched = round & 2;
        fill_pattern(local.data(), local.size(), 3 + round);
        post(round & 1, completion, 0, local.size());
        for (Deadline deadline; completion.count > 0; deadline.check()) {
            ASSERT_EQ(UCS_ERR_BUSY, uct_worker_arm(&copier.worker));
            uct_worker_progress(&copier.worker);
        }
        EXPECT_OK(completion.status);
        EXPECT_TRUE(same(remote, local));
        progress_owner(); // so that it is asked again
    }
}

TEST_P(Copy, WhatWasRecalledIsNotDoneAgainByTheOwner)
{
    for (bool is_put : {true, false}) {
        ASSERT_OK(transfer(is_put));
        std::fill(remote.begin(), remote.end(), 1);
        std::fill(local.begin(), local.end(), 2);
        progress_owner();
        run_until_idle();
        EXPECT_TRUE(same(Bytes(remote.size(), 1), remote));
        EXPECT_TRUE(same(Bytes(local.size(), 2), local));
    }
}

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

TEST_P(Copy, AReadThatTheEndOfItsRegionOvertakesIsRefused)
{
    before_copy = [&] { return end_region(), true; };
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, transfer(false));
    EXPECT_OK(near.failure);
}

TEST_P(Copy, CloseWaitsForAWriteOutsideARegion)
{
    use_plain_address();
    before_copy = [&] {
        far->close();
        progress_owner();
        EXPECT_NE(nullptr, far->lane);
        return true;
    };
    transfer(true);
    progress_owner();
    EXPECT_EQ(nullptr, far->lane);
}

TEST_P(Copy, AWatchedLaneWritesOnlyRegions)
{
    use_plain_address();
    near.lane->watched = true;
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, transfer(true));
    EXPECT_TRUE(same(pattern(GetParam(), 1), remote));
}

TEST_P(Copy, OnlyTheEndOfItsRegionWaitsForAWriter)
{
    std::future<void> ended;
    uct_mem_t *other = nullptr;

    near.lane->watched = far->lane->watched = true;
    REQUIRE_OK(shm.mem_reg(domain, &other, 1, READ_WRITE, &other));
    before_copy = [&] {
        shm.mem_dereg(domain, other);
        far->close();
        progress_owner();
        EXPECT_EQ(nullptr, far->lane);
        owner.close_iface();
        ended = expect_region_to_stay();
        return true;
    };
    transfer(true);
    ended.get();
}

TEST_P(Copy, NothingWritesARegionThatHasEnded)
{
    for (bool owner_polls : {false, true}) {
        Completion completion;
        if (!owner_polls) {
            ASSERT_OK(transfer(true));
            end_region();
            std::fill(remote.begin(), remote.end(), 0);
        }
        progress_owner();
        post(true, completion, 0, local.size());
        owner.paused = !owner_polls;
        EXPECT_EQ(UCS_ERR_UNSUPPORTED, finish(completion));
        EXPECT_TRUE(same(Bytes(remote.size()), remote));
    }
}

TEST_P(Copy, AShortCopyIsNeverASuccess)
{
    for (bool is_put : {true, false}) {
        before_copy = [] { return false; };
        EXPECT_EQ(UCS_ERR_UNSUPPORTED, transfer(is_put));
        EXPECT_OK(transfer(is_put));
        EXPECT_TRUE(same(remote, local));
    }
}

INSTANTIATE_TEST_SUITE_P(, Copy, testing::Values(8, 4 * KiB, 100 * KiB + 1, 3 * MiB),
                         testing::PrintToStringParamName());

using ShortCopy = Copy;

TEST_P(ShortCopy, APollingOwnerSparesTheSystemCall)
{
    for (bool is_put : {true, false}) {
        Completion completion;
        fill_pattern(local.data(), local.size(), 3 + is_put);
        post(is_put, completion, 0, local.size());
        progress_owner();
        EXPECT_OK(finish(completion));
        EXPECT_TRUE(same(remote, local));
    }
    EXPECT_EQ(0u, copies_made);
}

TEST_P(ShortCopy, APutLandsWhileItsOriginComputes)
{
    Completion completion;

    post(true, completion, 0, local.size());
    progress_owner();
    EXPECT_TRUE(same(local, remote));
    EXPECT_OK(finish(completion));
}

TEST_P(ShortCopy, APutThatAClosedOwnerNeverTookFails)
{
    Completion completion;

    post(true, completion, 0, local.size());
    far->close();
    progress_owner();
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, finish(completion));
}

TEST_P(ShortCopy, TheOwnerServesOnlyWhatItHasLent)
{
    Completion completion;
    uct_mem_t *loan = nullptr;

    REQUIRE_OK(shm.lend(far->lane, remote.data(), remote.size() - 1, UCT_ACCESS_READ, &loan));
    key = *loan;
    for (size_t length : {remote.size() - 1, remote.size()}) {
        post(false, completion, 0, length);
        progress_owner();
        EXPECT_OK(finish(completion));
        EXPECT_EQ(length == remote.size(), copies_made);
    }
    shm.take_back(far->lane, loan);
}

TEST_P(ShortCopy, TheEndOfARegionDoesNotWaitForAWriterThatWasKilled)
{
    Child writer([&](const Channel &parent) {
        Station station("sm");
        uct_rma_t rma = {local.data(), local.size(), key};
        Completion completion;
        before_copy = [&] { return parent.notify(), pause(), true; };
        shm.put(station.open(owner.peer()).lane, &rma, &completion);
        parent.notify();
    });
    writer.await_without_progress();
    std::future<void> ended = expect_region_to_stay();
    writer.kill();
    ended.get();
}

INSTANTIATE_TEST_SUITE_P(, ShortCopy, testing::Values(8, 1000, 4 * KiB),
                         testing::PrintToStringParamName());

using LongCopy = Copy;

TEST_P(LongCopy, APollingOwnerCopiesHalf)
{
    for (bool is_put : {false, true}) {
        Bytes &source = is_put ? local : remote, &dest = is_put ? remote : local;
        fill_pattern(source.data(), GetParam(), 3 + is_put);
        before_copy = [&] {
            progress_owner();
            EXPECT_EQ(0, memcmp(source.data(), dest.data(), GetParam() / 2));
            return true;
        };
        EXPECT_OK(transfer(is_put));
        EXPECT_TRUE(same(pattern(GetParam(), 3 + is_put), dest));
    }
}

TEST_P(LongCopy, AHelperThatFailsCostsOnlyTime)
{
    before_copy = [&] {
        before_copy = [] { return false; };
        return progress_owner(), true;
    };
    EXPECT_OK(transfer(false));
    EXPECT_TRUE(same(remote, local));
}

// The owner is held inside its part, like a process that has lost its core.
TEST_P(LongCopy, ASlowHelperHoldsBackTheCompletionAndTheClose)
{
    for (bool closes : {false, true}) {
        std::promise<void> is_inside, may_leave;
        std::thread helper;
        Completion completion;
        before_copy = [&] {
            before_copy = [&] {
                return is_inside.set_value(), may_leave.get_future().wait(), true;
            };
            helper = std::thread([&] { progress_owner(); });
            is_inside.get_future().wait();
            return true;
        };
        post(false, completion, 0, local.size());
        if (closes) {
            near.close();
        }
        run_until_idle();
        EXPECT_EQ(1u, completion.count);
        EXPECT_NE(nullptr, near.lane);
        may_leave.set_value();
        helper.join();
        EXPECT_EQ(closes ? UCS_ERR_CANCELED : UCS_OK, finish(completion));
    }
}

TEST_P(LongCopy, OnAWatchedLaneTheOwnerWritesNothingButCells)
{
    Completion completion;

    near.lane->watched = true;
    post(false, completion, 0, local.size());
    progress_owner();
    EXPECT_TRUE(same(pattern(GetParam(), 2), local));
    EXPECT_OK(finish(completion));
    EXPECT_TRUE(same(remote, local));
    EXPECT_EQ(0u, copies_made);
}

TEST_P(LongCopy, OtherThreadsMayPostAndCloseDuringACopy)
{
    Completion first, second;

    near.lane->watched = true;
    post(false, first, 0, local.size());
    copier.on_step_out = [&] {
        post(true, second, 0, 8);
        near.close();
    };
    run_until([&] { return near.lane == nullptr; });
    EXPECT_EQ(0u, first.count + second.count);
    EXPECT_EQ(UCS_ERR_CANCELED, second.status);
}

INSTANTIATE_TEST_SUITE_P(, LongCopy, testing::Values(32 * KiB, 100 * KiB + 1),
                         testing::PrintToStringParamName());

using Row = Copy;

TEST_P(Row, ShortOnesShareSystemCalls)
{
    for (bool is_put : {true, false}) {
        Completion completion;
        fill_pattern(local.data(), local.size(), 3 + is_put);
        copies_made = 0;
        for (size_t offset = 0; offset < local.size(); offset += 512) {
            post(is_put, completion, offset, 512);
        }
        EXPECT_OK(finish(completion));
        EXPECT_TRUE(same(remote, local));
        EXPECT_LT(copies_made, local.size() / 512 / 32);
    }
}

TEST_P(Row, OneThatTheKernelRefusesFailsAlone)
{
    std::vector<Completion> completions(20);

    use_plain_address();
    for (size_t i = 0; i < completions.size(); i++) {
        key.address = i == 10 ? 8 : region->address;
        post(false, completions[i], i * 100, 100);
    }
    for (size_t i = 0; i < completions.size(); i++) {
        EXPECT_EQ(i == 10 ? UCS_ERR_UNSUPPORTED : UCS_OK, finish(completions[i]));
        EXPECT_EQ(i != 10, memcmp(&local[i * 100], &remote[i * 100], 100) == 0);
    }
}

// The owner polls in a thread, pauses at random, and ends other regions. What a put has written is
// wiped as soon as it is done, so that a second write would show.
TEST_P(Row, EachLandsOnceWhicheverWayItsPiecesTake)
{
    std::atomic<bool> is_over{false};
    Random random(1);
    std::thread polling([&] {
        for (Random moods(2); !is_over;) {
            uct_mem_t *other = nullptr;
            uct_worker_progress(&owner.worker);
            if (moods.below(500) == 0 && shm.mem_reg(domain, &other, 1, 0, &other) == UCS_OK) {
                shm.mem_dereg(domain, other);
                usleep(moods.below(100));
            }
        }
    });
    for (uint64_t round = 0; round < 100 && !HasFailure(); round++) {
        const Bytes expected = pattern(local.size(), round);
        Completion completion;
        size_t end         = 0;
        near.lane->watched = random.below(2) == 0;
        for (size_t left = 1 + random.below(40); left > 0 && end < local.size(); left--) {
            size_t length = 1 + random.below((local.size() - end) >> random.below(21) | 1);
            bool is_put   = random.below(2) == 0;
            length        = std::min(length, local.size() - end);
            memcpy(&(is_put ? local : remote)[end], &expected[end], length);
            post(is_put, completion, end, length);
            end += length;
        }
        EXPECT_OK(finish(completion));
        EXPECT_EQ(0, memcmp(expected.data(), local.data(), end)) << round;
        EXPECT_EQ(0, memcmp(expected.data(), remote.data(), end)) << round;
        memset(remote.data(), 0, end);
        usleep(100);
        EXPECT_TRUE(same(Bytes(end), remote.data()));
    }
    is_over = true;
    polling.join();
}

INSTANTIATE_TEST_SUITE_P(, Row, testing::Values(2 * MiB), testing::PrintToStringParamName());

} // namespace
} // namespace test
