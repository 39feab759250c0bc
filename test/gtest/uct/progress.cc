// The progress engine, with pollers that do nothing else.
#include <uct/api/worker.h>

#include <gtest/gtest.h>
#include <unistd.h>

namespace test
{
namespace
{

struct Source : uct_poller_t {
    Source(uct_worker_t *worker, unsigned events) : events(events)
    {
        uct_poller_ops_t ops = {[](uct_poller_t *poller) {
                                    static_cast<Source *>(poller)->polls++;
                                    return static_cast<Source *>(poller)->events;
                                },
                                [](uct_poller_t *poller, ucs_time_t) {
                                    static_cast<Source *>(poller)->ticks++;
                                    return 0U;
                                },
                                [](uct_poller_t *, ucs_time_t *) { return UCS_OK; }};
        uct_poller_add(worker, this, &ops);
    }

    unsigned events, polls = 0, ticks = 0;
};

TEST(Progress, PollsExactlyTheActiveSources)
{
    uct_worker_t worker;

    ASSERT_EQ(UCS_OK, uct_worker_init(&worker, nullptr, false));
    Source one(&worker, 1), two(&worker, 2);
    EXPECT_EQ(0U, uct_worker_progress(&worker));
    uct_poller_activate(&two);
    EXPECT_EQ(2U, uct_worker_progress(&worker));
    uct_poller_activate(&one);
    EXPECT_EQ(3U, uct_worker_progress(&worker));
    uct_poller_remove(&two);
    EXPECT_EQ(1U, uct_worker_progress(&worker));
    uct_poller_deactivate(&one);
    EXPECT_EQ(0U, uct_worker_progress(&worker));
    EXPECT_EQ(2U, one.polls);
    EXPECT_EQ(2U, two.polls);
}

TEST(Progress, ARareCallersTimersRunEvenIfItAlwaysHasEvents)
{
    uct_worker_t worker;

    ASSERT_EQ(UCS_OK, uct_worker_init(&worker, nullptr, false));
    Source source(&worker, 1);
    uct_poller_activate(&source);
    auto calls_until_tick = [&] {
        int calls = 0;
        uct_poller_schedule(&source, 0);
        for (source.ticks = 0; source.ticks == 0 && calls < 100; calls++) {
            usleep(200);
            uct_worker_progress(&worker);
        }
        return calls;
    };
    EXPECT_EQ(1, calls_until_tick());
    EXPECT_LE(calls_until_tick(), 8);
    ASSERT_EQ(UCS_OK, uct_worker_arm(&worker));
    EXPECT_EQ(1, calls_until_tick());
    source.events = 0;
    EXPECT_EQ(1, calls_until_tick());
}

TEST(Progress, ACallerThatWorksBetweenCallsStopsCountingAsSpinning)
{
    uct_worker_t worker;

    ASSERT_EQ(UCS_OK, uct_worker_init(&worker, nullptr, false));
    worker.is_spinning     = true;
    worker.clock_countdown = worker.clock_stride = 64;
    for (int i = 0; i < 64; i++) {
        usleep(1);
        uct_worker_progress(&worker);
    }
    EXPECT_FALSE(worker.is_spinning);
}

} // namespace
} // namespace test
