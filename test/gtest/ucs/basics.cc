// The containers and small routines of UCS, most against a standard container as their model.
#include <common/support.h>

#include <ucs/datastruct/hash.h>
#include <ucs/datastruct/idtable.h>
#include <ucs/datastruct/mpool.h>
#include <ucs/host/sys.h>
#include <ucs/net/socket.h>
#include <ucs/sys/copy.h>
#include <ucs/sys/landing.h>
#include <ucs/sys/lock.h>

#include <arpa/inet.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <thread>

using namespace test;

TEST(Hash, KeepsEachKeyInOrderThroughGrowthAndRemoval)
{
    std::vector<ucs_hash_node_t> nodes(5000);
    std::map<uint64_t, std::vector<ucs_hash_node_t *>> model;
    Random random(1);
    ucs_hash_t hash;
    ucs_hash_init(&hash);

    for (ucs_hash_node_t &node : nodes) {
        uint64_t key = random.below(700) << (random.below(2) * 50);
        ucs_hash_insert(&hash, &node, key);
        auto &queue = model[key];
        queue.push_back(&node);
        if (random.below(3) == 0) {
            auto victim = queue.begin() + random.below(queue.size());
            ucs_hash_remove(&hash, *victim);
            queue.erase(victim);
        }
    }
    size_t total = 0;
    for (const auto &[key, queue] : model) {
        std::vector<ucs_hash_node_t *> found;
        ucs_hash_node_t *oldest = ucs_hash_find(&hash, key);
        for (auto *node = oldest; node != nullptr; node = ucs_hash_next(oldest, node)) {
            found.push_back(node);
        }
        ASSERT_TRUE(found == queue) << "key " << key;
        total += queue.size();
    }
    size_t seen = 0;
    auto count  = [](ucs_hash_node_t *, void *counter) { ++*static_cast<size_t *>(counter); };
    ucs_hash_visit(&hash, count, &seen);
    EXPECT_EQ(total, seen);
    ucs_hash_drain(&hash, count, &seen);
    EXPECT_EQ(2 * total, seen);
}

TEST(Hash, ShrinksAfterABurstAndKeepsWhatRemains)
{
    std::vector<ucs_hash_node_t> nodes(5000);
    ucs_hash_t hash;
    ucs_hash_init(&hash);

    for (size_t kept : {100, 3}) {
        for (size_t i = 0; i < nodes.size(); i++) {
            ucs_hash_insert(&hash, &nodes[i], i);
        }
        for (size_t i = kept; i < nodes.size(); i++) {
            ucs_hash_remove(&hash, &nodes[i]);
        }
        ucs_hash_trim(&hash);
        EXPECT_LE(hash.grow_at, 6 * kept);
        for (size_t i = 0; i < nodes.size(); i++) {
            ASSERT_EQ(i < kept ? &nodes[i] : nullptr, ucs_hash_find(&hash, i));
        }
        ucs_hash_drain(
            &hash, [](ucs_hash_node_t *, void *) {}, nullptr);
    }
}

TEST(IdTable, ShrinksAndNeverIssuesAnIdTwice)
{
    ucs_idtable_t table = {};
    std::set<uint64_t> issued;

    for (int burst = 0; burst < 3; burst++) {
        std::vector<uint64_t> ids(5000);
        for (uint64_t &id : ids) {
            id = ucs_idtable_insert(&table, &id);
            ASSERT_TRUE(issued.insert(id).second);
        }
        for (uint64_t &id : ids) {
            if (&id != &ids[3000]) {
                ucs_idtable_retire(&table, id);
            }
        }
        ucs_idtable_trim(&table);
        EXPECT_EQ(3001u, table.capacity);
        EXPECT_EQ(&ids[3000], ucs_idtable_find(&table, ids[3000]));
        ucs_idtable_retire(&table, ids[3000]);
        ucs_idtable_trim(&table);
        EXPECT_EQ(1024u, table.capacity);
    }
    ucs_idtable_cleanup(&table);
}

TEST(IdTable, RetiredAndInventedIdsFindNothing)
{
    ucs_idtable_t table = {};
    std::vector<uint64_t> live;
    std::set<uint64_t> issued;
    Random random(2);

    EXPECT_EQ(nullptr, ucs_idtable_find(&table, 0));
    for (int i = 0; i < 3000; i++) {
        live.push_back(ucs_idtable_insert(&table, &table));
        ASSERT_TRUE(issued.insert(live.back()).second);
        if (random.below(3) != 0) {
            auto victim = live.begin() + random.below(live.size());
            ucs_idtable_retire(&table, *victim);
            live.erase(victim);
        }
        ASSERT_EQ(nullptr, ucs_idtable_find(&table, random.next()));
    }
    EXPECT_EQ(live.size(), table.count);
    for (uint64_t id : issued) {
        ASSERT_EQ(std::count(live.begin(), live.end(), id) == 1,
                  ucs_idtable_find(&table, id) != nullptr);
    }
    ucs_idtable_cleanup(&table);
}

TEST(Pool, HooksRunOncePerElementAndTheTailSurvivesReuse)
{
    static size_t alive;
    ucs_mpool_t pool;
    ucs_mpool_init(&pool, 64);
    pool.scratch   = 32;
    pool.construct = [](ucs_mpool_t *, void *) { alive++; };
    pool.destruct  = [](ucs_mpool_t *, void *) { alive--; };

    std::set<char *> taken;
    for (int i = 0; i < 1000; i++) {
        auto *element = static_cast<char *>(ucs_mpool_get(&pool));
        ASSERT_TRUE(taken.insert(element).second && ucs_mpool_owns(&pool, element));
        ASSERT_EQ(0u, reinterpret_cast<uintptr_t>(element) % UCS_CACHE_LINE);
        element[40] = 7;
    }
    EXPECT_EQ(pool.capacity, alive);
    EXPECT_FALSE(ucs_mpool_owns(&pool, &pool));
    ucs_mpool_put(&pool, *taken.begin());
    EXPECT_EQ(999u, ucs_mpool_in_use(&pool));
    EXPECT_EQ(7, static_cast<char *>(ucs_mpool_get(&pool))[40]);
    ucs_mpool_cleanup(&pool);
    EXPECT_EQ(0u, alive);
}

TEST(Pool, ShrinksAfterABurstAroundTheElementsInUse)
{
    static size_t alive;
    ucs_mpool_t pool;
    ucs_mpool_init(&pool, 256);
    pool.construct = [](ucs_mpool_t *, void *) { alive++; };
    pool.destruct  = [](ucs_mpool_t *, void *) { alive--; };
    Random random(3);
    std::vector<void *> kept;

    for (int burst = 0; burst < 3; burst++) {
        std::vector<void *> taken(20000);
        for (void *&element : taken) {
            element = memset(ucs_mpool_get(&pool), 0x5a, 256);
        }
        for (size_t left = taken.size(); left > 0; left--) {
            std::swap(taken[random.below(left)], taken[left - 1]);
            left > 2 ? ucs_mpool_put(&pool, taken[left - 1]) : kept.push_back(taken[left - 1]);
        }
        ucs_mpool_trim(&pool);
        EXPECT_LE(pool.capacity * 256, (kept.size() + 3) * 64 * UCS_KIB);
        EXPECT_EQ(pool.capacity, alive);
        EXPECT_EQ(kept.size(), ucs_mpool_in_use(&pool));
        for (void *element : kept) {
            ASSERT_TRUE(ucs_mpool_owns(&pool, element) && same(Bytes(256, 0x5a), element));
        }
    }
    ucs_mpool_cleanup(&pool);
    EXPECT_EQ(0u, alive);
}

TEST(Copy, WritesExactlyItsLength)
{
    for (size_t length = 0; length < 200; length++) {
        Bytes source = pattern(length, length);
        Bytes dest(length + 2);
        ucs_copy(&dest[1], source.data(), length);
        ASSERT_TRUE(same(source, &dest[1]));
        ASSERT_EQ(0, dest.front() + dest.back());
    }
}

// Every other round counts 64 MiB as landed elsewhere, which makes the buffer cold.
TEST(Landing, WritesExactlyItsLengthAtAnyAlignment)
{
    auto landing = std::make_unique<ucs_landing_t>();
    Random random(1);

    for (unsigned round = 0; round < 400; round++) {
        size_t length = UCS_LANDING_MIN - 64 + random.below(256), start = 1 + random.below(64);
        Bytes source = pattern(length, round);
        Bytes dest(start + length + 64);
        landing->landed += round % 2 * 64 * 1024;
        ucs_land(landing.get(), &dest[start], source.data(), length);
        ASSERT_TRUE(same(source, &dest[start]));
        std::fill_n(&dest[start], length, 0);
        ASSERT_TRUE(dest == Bytes(dest.size())) << "it wrote outside the buffer";
    }
}

TEST(Landing, FetchesNoFurtherThanWhatWillBeSentEvenIfThatIsGone)
{
    auto landing       = std::make_unique<ucs_landing_t>();
    const Bytes source = pattern(16 * KiB);
    void *gone         = mmap(nullptr, 40 * KiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    ASSERT_EQ(0, munmap(gone, 40 * KiB));
    ucs_landing_fetch_meanwhile(landing.get(), gone, 40 * KiB);
    for (size_t left : {24 * KiB, 8 * KiB, 0 * KiB, 0 * KiB}) {
        Bytes dest(source.size());
        landing->landed += 64 * 1024; // so that no buffer counts as cached
        ucs_land(landing.get(), dest.data(), source.data(), source.size());
        EXPECT_TRUE(same(source, dest));
        EXPECT_EQ(left, landing->outgoing_end - landing->outgoing);
    }
}

TEST(Checksum, ChangesWithEveryBitAndTheLength)
{
    Bytes data(37);
    std::set<uint64_t> sums = {ucs_checksum(data.data(), 36), ucs_checksum(data.data(), 37)};
    for (size_t bit = 0; bit < 8 * data.size(); bit++) {
        data[bit / 8] ^= 1 << bit % 8;
        sums.insert(ucs_checksum(data.data(), data.size()));
        data[bit / 8] = 0;
    }
    EXPECT_EQ(2 + 8 * data.size(), sums.size());
}

TEST(Numa, DistancesSkipTheNodesThatAreMissing)
{
    const char *row = "10 21 40 80 81\n";
    EXPECT_EQ(21, ucs_numa_distance_in("0-1,8,254-255\n", row, 1));
    EXPECT_EQ(40, ucs_numa_distance_in("0-1,8,254-255\n", row, 8));
    EXPECT_EQ(81, ucs_numa_distance_in("0-1,8,254-255\n", row, 255));
    EXPECT_EQ(0, ucs_numa_distance_in("0-1,8,254-255\n", row, 2));
    EXPECT_EQ(0, ucs_numa_distance_in("0-1\n", "", 1));
}

TEST(Range, DoesNotWrapAround)
{
    EXPECT_TRUE(ucs_range_contains(100, 10, 100, 10));
    EXPECT_TRUE(ucs_range_contains(100, 10, 110, 0));
    EXPECT_FALSE(ucs_range_contains(100, 10, 99, 1));
    EXPECT_FALSE(ucs_range_contains(100, 10, 105, 6));
    EXPECT_FALSE(ucs_range_contains(100, 10, 105, UINT64_MAX - 2));
    EXPECT_FALSE(ucs_range_contains(100, 10, UINT64_MAX, 102));
}

TEST(Lock, IsRecursiveAndExclusive)
{
    ucs_lock_t lock = {};
    long counter    = 0;
    auto work       = [&] {
        for (int i = 0; i < 20000; i++) {
            ucs_lock(&lock);
            ucs_lock(&lock);
            ucs_unlock(&lock);
            counter++;
            ucs_unlock(&lock);
        }
    };
    std::thread other(work);
    work();
    other.join();
    EXPECT_EQ(40000, counter);
}

TEST(Sockaddr, PrintsBothFamilies)
{
    char text[UCS_SOCKADDR_TEXT];
    ucs_sockaddr_t address = {};
    address.v4             = {AF_INET, htons(80), {htonl(INADDR_LOOPBACK)}};
    EXPECT_STREQ("127.0.0.1:80", ucs_sockaddr_text(&address, text));
    address.v6 = {AF_INET6, htons(81), 0, in6addr_loopback};
    EXPECT_STREQ("[::1]:81", ucs_sockaddr_text(&address, text));
    EXPECT_TRUE(ucs_sockaddr_is_loopback(&address));
}

TEST(Status, EveryValueHasItsOwnText)
{
    std::set<std::string> texts;
    for (int status = -100; status <= 1; status++) {
        ASSERT_TRUE(texts.insert(ucs_status_string(static_cast<ucs_status_t>(status))).second);
    }
    EXPECT_STREQ("Message truncated", ucs_status_string(UCS_ERR_MESSAGE_TRUNCATED));
}
