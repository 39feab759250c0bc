// The registration cache, with registrations that are only counted.
#include <common/child.h>
#include <ucm/api/ucm.h>
#include <ucs/host/sys.h>
#include <ucs/rcache/mappings.h>
#include <ucs/rcache/rcache.h>
#include <ucs/rcache/unmap_watch.h>

#include <sys/mman.h>
#include <sys/shm.h>

#include <thread>

namespace test
{
namespace
{

constexpr size_t SIZE = 256 * KiB;

class Rcache : public testing::Test
{
protected:
    void SetUp() override
    {
        params = {sizeof(ucs_rcache_region_t),
                  [](void *arg, ucs_rcache_region_t *) {
                      auto *self = static_cast<Rcache *>(arg);
                      if (self->live == self->limit) {
                          return UCS_ERR_NO_MEMORY;
                      }
                      self->live++;
                      self->made++;
                      return UCS_OK;
                  },
                  [](void *arg, ucs_rcache_region_t *) { static_cast<Rcache *>(arg)->live--; },
                  this,
                  4,
                  SIZE_MAX,
                  true};
        // Aligned, or it might straddle two of the pieces in which held memory is registered.
        void *room  = mmap(nullptr, 2 * SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        size_t skip = -reinterpret_cast<uintptr_t>(room) % SIZE;
        memory      = map(static_cast<char *>(room) + skip);
        munmap(room, skip);
        munmap(memory + SIZE, SIZE - skip);
    }

    void TearDown() override
    {
        if (cache != nullptr) {
            ucs_rcache_destroy(cache);
        }
        EXPECT_EQ(0, live);
        munmap(memory, SIZE);
    }

    static char *map(void *fixed)
    {
        return static_cast<char *>(mmap(fixed, SIZE, PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS | (fixed ? MAP_FIXED : 0), -1,
                                        0));
    }

    ucs_rcache_region_t *get(const void *address, size_t length, unsigned access = 0,
                             const void *owner      = nullptr,
                             ucs_rcache_mode_t mode = UCS_RCACHE_FOR_USE)
    {
        cache                    = cache != nullptr ? cache : ucs_rcache_create(&params);
        ucs_rcache_query_t query = {address, length, access, owner, mode};
        REQUIRE_OK(ucs_rcache_get(cache, &query, &recent));
        return recent;
    }

    ucs_rcache_region_t *hold(unsigned holder)
    {
        ucs_rcache_query_t query    = {memory, SIZE, 1};
        ucs_rcache_region_t *region = nullptr;

        cache = cache != nullptr ? cache : ucs_rcache_create(&params);
        REQUIRE_OK(ucs_rcache_hold(cache, &query, holder, &region));
        return region;
    }

    bool hits(const void *address, size_t length = SIZE, unsigned access = 0,
              const void *owner = nullptr)
    {
        int before                  = made;
        ucs_rcache_region_t *region = get(address, length, access, owner);

        ucs_rcache_put(cache, region);
        return made == before;
    }

    ucs_rcache_params_t params  = {};
    ucs_rcache_t *cache         = nullptr;
    ucs_rcache_region_t *recent = nullptr;
    char *memory                = nullptr;
    int made                    = 0;
    int live                    = 0;
    int limit                   = -1;
};

class WatchedRcache : public Rcache
{
protected:
    void SetUp() override
    {
        Rcache::SetUp();
        cache      = ucs_rcache_create(&params);
        auto start = reinterpret_cast<uintptr_t>(memory);
        if (!ucs_unmap_watch_add({start, start + SIZE})) {
            GTEST_SKIP() << "needs userfaultfd";
        }
    }
};

TEST_F(WatchedRcache, ServesPartsAndFewerRightsForTheSameOwner)
{
    EXPECT_FALSE(hits(memory, SIZE, 3));
    EXPECT_TRUE(hits(memory + 5000, 70000, 1));
    EXPECT_FALSE(hits(memory, SIZE, 4));
    EXPECT_FALSE(hits(memory, SIZE, 1, this));
}

TEST_F(WatchedRcache, ForgetsMemoryHoweverItGoes)
{
    const std::function<void()> ways[] = {
        [&] { munmap(memory, SIZE), map(memory); }, [&] { map(memory); },
        [&] { madvise(memory + SIZE / 2, 64 * KiB, MADV_DONTNEED); },
        [&] {
            munmap(mremap(memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map(nullptr)), SIZE);
            map(memory);
        },
        [&] {
            map(memory);
            for (int i = 0; i < 2 * UCS_UNMAP_LOG_SIZE; i++) {
                ucm_vm_munmap(this, 1);
            }
        }};

    EXPECT_FALSE(hits(memory));
    for (const auto &lose : ways) {
        EXPECT_TRUE(hits(memory));
        lose();
        EXPECT_FALSE(hits(memory)) << "way " << &lose - ways;
    }
}

TEST_F(WatchedRcache, DoesNotKeepSharedMemory)
{
    int id      = shmget(IPC_PRIVATE, SIZE, 0600);
    void *pages = shmat(id, nullptr, 0);

    ASSERT_EQ(0, shmctl(id, IPC_RMID, nullptr));
    memset(pages, 1, SIZE);
    EXPECT_FALSE(hits(pages));
    EXPECT_EQ(0, live);
    shmdt(pages);
}

TEST_F(WatchedRcache, KeepsTheNewestWithinItsBound)
{
    for (size_t i = 0; i < 4; i++) {
        hits(memory, 1, 1 << i);
    }
    EXPECT_TRUE(hits(memory, 1, 1));
    EXPECT_FALSE(hits(memory, 1, 16));
    EXPECT_EQ(4, live);
    EXPECT_TRUE(hits(memory, 1, 1));
    EXPECT_FALSE(hits(memory, 1, 2));
}

TEST_F(WatchedRcache, EvictsWhenLockedMemoryRunsOut)
{
    limit = 1;
    hits(memory, 1);
    ucs_rcache_region_t *used  = get(memory, SIZE);
    ucs_rcache_region_t *other = nullptr;
    ucs_rcache_query_t query   = {memory, 1, 1, nullptr, UCS_RCACHE_FOR_USE};
    EXPECT_EQ(UCS_ERR_NO_MEMORY, ucs_rcache_get(cache, &query, &other));
    ucs_rcache_put(cache, used);
}

TEST_F(WatchedRcache, RevokesOneOwnersRegionsEvenInUse)
{
    hits(memory);
    hits(memory, SIZE, 1, this);
    ucs_rcache_region_t *used = get(memory, SIZE, 2, this);
    ucs_rcache_revoke(cache, this, true);
    EXPECT_EQ(1, live);
    ucs_rcache_put(cache, used);
    EXPECT_TRUE(hits(memory));
}

TEST_F(Rcache, WithoutEventsOnlyHeldMemoryIsKept)
{
    params.may_watch = false;
    EXPECT_FALSE(hits(memory));
    EXPECT_EQ(0, live);
    ucs_rcache_region_t *held = hold(1);
    EXPECT_FALSE(hits(memory, 1));
    EXPECT_TRUE(hits(memory));
    EXPECT_FALSE(hits(memory, SIZE, 1, this));
    EXPECT_TRUE(hits(memory, SIZE, 1, this));
    ucs_rcache_release(cache, held, 1);
    EXPECT_EQ(0, live);
}

TEST_F(Rcache, AReleaseEndsTheKeyWhileTheMemoryIsInUse)
{
    ucs_rcache_region_t *held = hold(1);
    ucs_rcache_region_t *used = get(memory, SIZE, 1);

    EXPECT_NE(held, used);
    EXPECT_EQ(held, hold(2));
    ucs_rcache_release(cache, held, 1);
    EXPECT_EQ(2, live);
    ucs_rcache_release(cache, held, 2);
    EXPECT_EQ(1, live);
    ucs_rcache_put(cache, used);
}

TEST_F(WatchedRcache, ASharedRegionGoesOnceEveryUserHasGivenItUp)
{
    ucs_rcache_region_t *region = get(memory, SIZE);

    get(memory, SIZE), get(memory, SIZE);
    ucs_rcache_give_up(cache, region, true);
    EXPECT_FALSE(ucs_rcache_try_revoke(cache, region));
    ucs_rcache_give_up(cache, region, false);
    ucs_rcache_put(cache, region);
    ucs_rcache_give_up(cache, region, true);
    EXPECT_FALSE(ucs_rcache_try_revoke(cache, region));
    ucs_rcache_put(cache, region);
    EXPECT_TRUE(ucs_rcache_try_revoke(cache, region));
    EXPECT_EQ(0, live);
    ucs_rcache_put(cache, region);
}

TEST_F(WatchedRcache, MergesWhatLargelyOverlapsAndNothingElse)
{
    for (size_t offset = 0; offset <= SIZE / 2; offset += 4 * KiB) {
        hits(memory + offset, SIZE / 2);
    }
    EXPECT_EQ(1, live);
    EXPECT_TRUE(hits(memory));
    map(memory);
    hits(memory, SIZE / 2 + 1);
    hits(memory + SIZE / 2 + 1, SIZE / 2 - 1);
    EXPECT_EQ(2, live);
}

TEST_F(WatchedRcache, UnmappedMemoryIsUnpinnedWithoutALookUp)
{
    hits(memory);
    map(memory);
    ucs_rcache_tidy(cache);
    EXPECT_EQ(0, live);
}

TEST_F(WatchedRcache, SplitsNoMapping)
{
    const size_t rows = 1000, stride = 3 * ucs_page_size(), size = rows * stride;
    char *array = static_cast<char *>(
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    size_t before = ucs_mappings_count();

    for (size_t row = 0; row < rows; row++) {
        hits(array + row * stride, 1);
    }
    EXPECT_TRUE(hits(array + size - stride, 1));
    EXPECT_LT(ucs_mappings_count(), before + 50);
    void *moved = mremap(array, size, 2 * size, MREMAP_MAYMOVE);
    ASSERT_NE(MAP_FAILED, moved);
    munmap(moved, 2 * size);
}

TEST_F(WatchedRcache, ThreadsRecallRegionsWhileOthersRetireThem)
{
    std::vector<std::thread> threads;

    for (size_t i = 0; i < 3; i++) {
        threads.emplace_back([this, i] {
            ucs_rcache_region_t *own = nullptr;
            Random random(i + 1);
            for (int round = 0; round < 2000; round++) {
                auto start = reinterpret_cast<uintptr_t>(memory) + random.below(2) * SIZE / 2;
                ucs_rcache_query_t query = {reinterpret_cast<void *>(start), 1,
                                            1U << random.below(3), nullptr, UCS_RCACHE_FOR_USE};
                ASSERT_OK(ucs_rcache_get(cache, &query, &own));
                ASSERT_TRUE(own->node.range.start == start && own->access == query.access);
                ucs_rcache_put(cache, own);
            }
        });
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
}

TEST(Mappings, BothWaysFindTheEndsOfPrivateMemoryOnly)
{
    const size_t page = ucs_page_size();
    auto map          = [&](char *at, size_t pages, int protection, int flags) {
        return static_cast<char *>(
            mmap(at, pages * page, protection, MAP_ANONYMOUS | flags, -1, 0));
    };
    char *base = map(nullptr, 8, PROT_NONE, MAP_SHARED);
    auto at    = [&](size_t pages) { return reinterpret_cast<uintptr_t>(base) + pages * page; };

    map(base + page, 3, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED);
    map(base + 4 * page, 3, PROT_READ, MAP_PRIVATE | MAP_FIXED);
    for (auto widen : {ucs_mappings_widen, ucs_mappings_widen_by_text}) {
        ucs_address_range_t range = {at(2), at(5)};
        ASSERT_TRUE(widen(&range));
        EXPECT_EQ(at(1), range.start);
        EXPECT_EQ(at(7), range.end);
        range = {at(6), at(8)};
        EXPECT_FALSE(widen(&range));
    }
    munmap(base, 8 * page);
}

TEST_F(Rcache, FollowsTheApplicationsEvents)
{
    params.may_watch = false;
    EXPECT_EQ(0, run_in_child([&] {
                  ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
                  EXPECT_FALSE(hits(memory));
                  EXPECT_TRUE(hits(memory));
                  ucm_vm_munmap(memory + SIZE - 1, 1);
                  EXPECT_FALSE(hits(memory));
              }));
}

TEST(RangeTree, FindsWhatASearchOfAllRangesFinds)
{
    std::vector<ucs_range_node_t> nodes(200);
    ucs_range_node_t *tree = nullptr;
    Random random(1);

    for (int step = 0; step < 5000; step++) {
        ucs_range_node_t &node    = nodes[random.below(nodes.size())];
        uintptr_t start           = random.below(4000);
        ucs_address_range_t range = {start, start + 1 + random.below(40)};
        bool is_wanted            = false;
        for (const auto &other : nodes) {
            is_wanted |= other.range.start < range.end && other.range.end > range.start;
        }
        ASSERT_EQ(is_wanted, ucs_range_tree_find(tree, range, nullptr, nullptr) != nullptr);
        if (node.range.end != 0) {
            ucs_range_tree_remove(&tree, &node);
            node.range = {};
        } else {
            node.range = range;
            ucs_range_tree_insert(&tree, &node);
        }
    }
}

} // namespace
} // namespace test
