// What a shared-memory inbox costs, and how it fares when it is full or its users fork and die.
#include "station.h"

#include <common/child.h>
#include <common/op.h>
#include <ucs/host/sys.h>

extern "C" {
#include <uct/shm/iface.h>
}

#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

namespace test
{
namespace
{

constexpr int SKIPPED = 77;

size_t status_bytes(const std::string &field)
{
    std::ifstream status("/proc/self/status");
    std::string word;
    size_t kib = 0;

    while (status >> word && word != field) {
    }
    status >> kib;
    return kib * KiB;
}

uct_shm_iface_t &iface_of(const Station &station)
{
    return *reinterpret_cast<uct_shm_iface_t *>(station.iface);
}

// Does at once what the next few seconds would.
void let_time_pass(Station &station)
{
    for (int i = 0; i < 4; i++) {
        iface_of(station).next_sweep = 0;
        uct_poller_schedule(&station.iface->poller, 0);
        run_until([&] { return iface_of(station).next_sweep != 0; });
        run_until_idle();
        for (End &end : station.ends) {
            if (end.failure != UCS_OK && !end.is_closing) {
                end.close();
            }
        }
    }
}

size_t inbox_bytes(const Station &station)
{
    std::vector<unsigned char> pages(UCT_SHM_INBOX_SIZE / ucs_page_size());

    REQUIRE(mincore(iface_of(station).inbox, UCT_SHM_INBOX_SIZE, pages.data()) == 0);
    return ucs_page_size() *
           std::count_if(pages.begin(), pages.end(), [](auto p) { return p & 1; });
}

// Sends long messages until the lane refuses.
void flood(End &end)
{
    static const Bytes data(16 * KiB, 1);

    while (end.try_send({1, 0, 0, nullptr, data.data(), data.size()}, nullptr) == UCS_OK) {
    }
}

// Workers in another process, which never call progress.
struct Others : Child {
    Others(const std::string &tls, size_t count, const std::function<void()> &then = {})
        : Child([&](const Channel &parent) {
              std::list<Station> stations;
              while (stations.size() < count) {
                  uct_peer_t peer = stations.emplace_back(tls).peer();
                  Bytes bytes(sizeof(peer) + peer.address_length);
                  memcpy(bytes.data(), &peer, sizeof(peer));
                  memcpy(&bytes[sizeof(peer)], peer.address, peer.address_length);
                  parent.send(bytes);
              }
              then ? then() : void();
              parent.notify();
              pause();
          })
    {
        for (addresses.reserve(count); peers.size() < count;) {
            const Bytes &bytes = addresses.emplace_back(receive());
            memcpy(&peers.emplace_back(), bytes.data(), sizeof(uct_peer_t));
            peers.back().address = &bytes[sizeof(uct_peer_t)];
        }
        await();
    }

    std::vector<Bytes> addresses;
    std::vector<uct_peer_t> peers;
};

class Inbox : public testing::TestWithParam<std::string>
{
protected:
    // Claims every free slot, in the name of a process that lives.
    static void fill(const Station &station)
    {
        while (uct_shm_inbox_claim_slot(iface_of(station).inbox, iface_of(station).life.id) >= 0) {
        }
    }

    static void free_last_slot(const Station &station)
    {
        iface_of(station).inbox->claims[UCT_SHM_SLOTS - 1] = 0;
    }

    const std::string tls = GetParam();
};

TEST_P(Inbox, APeerTakesUnderFourMiBOfAddressSpace)
{
    Others others(tls, 8);
    Station station(tls);
    size_t before = status_bytes("VmSize:");

    for (const uct_peer_t &peer : others.peers) {
        flood(station.open(peer));
    }
    EXPECT_LE(status_bytes("VmSize:") - before, others.peers.size() * 4 * MiB);
}

TEST_P(Inbox, LockingAllMemoryFillsNeitherOursNorAPeers)
{
    Others others(tls, 1);
    int status = run_in_child([&] {
        size_t before = status_bytes("VmLck:");
        if (mlockall(MCL_FUTURE) != 0 ||
            mmap(nullptr, 512 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED ||
            status_bytes("VmLck:") == before) {
            _exit(SKIPPED);
        }
        Station station(tls);
        station.open(others.peers[0]).send(1, {});
        EXPECT_LT(status_bytes("RssShmem:"), MiB);

        void *later = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        unsigned char is_resident = 0;
        EXPECT_TRUE(mincore(later, 1, &is_resident) == 0 && is_resident) << "locking goes on";
        REQUIRE(mlockall(MCL_CURRENT) == 0);
        EXPECT_LE(inbox_bytes(station), 4 * MiB);
    });
    if (status == SKIPPED) {
        GTEST_SKIP() << "needs to lock memory: no ulimit -l, and no sanitizer";
    }
    EXPECT_EQ(0, status);
}

TEST_P(Inbox, ItsMemoryGoesBackAfterABurst)
{
    Station receiver(tls);
    size_t idle = inbox_bytes(receiver);
    {
        Station sender(tls);
        for (uint64_t channel = 0; channel < 64; channel++) {
            flood(sender.open(receiver.peer(), channel));
        }
        EXPECT_GT(inbox_bytes(receiver), 16 * MiB);
    }
    let_time_pass(receiver);
    EXPECT_LE(inbox_bytes(receiver), idle + UCT_SHM_HEAD_SIZE + UCT_SHM_GROUP_SIZE +
                                         (ucs_page_size() > 16 * KiB ? MiB : 0));
}

TEST_P(Inbox, SendersKilledAtAnyPointLeaveNothingClaimed)
{
    Station receiver(tls);
    const uct_shm_inbox_t &inbox = *iface_of(receiver).inbox;
    const Bytes data(4 * KiB);
    Random random(1);

    receiver.paused = true;
    for (int round = 0; round < 24; round++) {
        Child sender([&](const Channel &parent) {
            Station station(tls);
            uct_message_t message = {1, 0, 0, nullptr, data.data(), data.size()};
            if (round == 0) {
                uct_shm_inbox_claim_slot(iface_of(receiver).inbox, iface_of(station).life.id);
            } else if (round == 1) {
                message.pack = [](void *, size_t, void *) { return size_t(raise(SIGKILL)); };
            }
            parent.notify();
            for (uint64_t channel = 0; channel < 50; channel++) {
                End &end = station.open(receiver.peer(), channel);
                end.try_send(message, nullptr);
                channel % 2 ? end.close() : void();
            }
            pause();
        });
        sender.await_without_progress();
        usleep(random.below(300));
        round == 1 ? void(sender.wait()) : sender.kill();
    }
    receiver.paused = false;
    let_time_pass(receiver);
    EXPECT_EQ(UCT_SHM_SLOTS, std::count(inbox.claims, inbox.claims + UCT_SHM_SLOTS, 0u));
    for (const auto &bank : inbox.holders) {
        EXPECT_EQ(0, *std::max_element(bank, bank + UCT_SHM_BANK_CELLS));
    }
}

TEST_P(Inbox, ALaneWaitsForABusyPeerToFreeASlot)
{
    Station sender(tls), receiver(tls);

    receiver.paused = true;
    sender.open(receiver.peer(), 0).close();
    fill(receiver);
    End &end = sender.open(receiver.peer(), 1);
    ASSERT_EQ(UCS_ERR_NO_RESOURCE, end.try_send({1}, nullptr));
    let_time_pass(sender);
    ASSERT_OK(end.failure);
    receiver.paused = false;
    End &closed     = receiver.await_accepted();
    run_until([&] { return closed.failure != UCS_OK; });
    closed.close();
    run_until([&] { return end.is_writable; });
    end.send(1, {});
    End &far = receiver.await_accepted(1);
    run_until([&] { return far.messages.size() == 1; });
}

TEST_P(Inbox, AFullOneEndsNoLaneThatItsOwnerHasOpened)
{
    Station opener(tls), other(tls);

    fill(opener);
    End &near = opener.open(other.peer());
    near.send(1, {});
    End &far = other.await_accepted();
    ASSERT_EQ(UCS_ERR_NO_RESOURCE, far.try_send({1}, nullptr));
    let_time_pass(other);
    EXPECT_EQ(1u, far.messages.size());
    free_last_slot(opener);
    run_until([&] { return far.is_writable; });
    far.send(1, pattern(8 * KiB));
    run_until([&] { return near.messages.size() == 1; });
}

TEST_P(Inbox, PastItsLimitANewLaneIsRefused)
{
    Station sender(tls), receiver(tls);
    CapturedOutput log;

    fill(receiver);
    for (bool is_impatient : {true, false}) {
        End &end            = sender.open(receiver.peer(), is_impatient);
        end.lane->impatient = is_impatient;
        uct_worker_progress(&sender.worker);
        EXPECT_EQ(is_impatient, end.failure != UCS_OK);
        run_until([&] { return end.failure != UCS_OK; });
        EXPECT_EQ(UCS_ERR_UNREACHABLE, end.failure);
        EXPECT_STREQ("its inbox is full", uct_lane_trouble(end.lane, ""));
    }
}

TEST_P(Inbox, AVisitShowsWithNoProgress)
{
    Station visitor(tls), host(tls);

    EXPECT_EQ(0u, *host.iface->visits);
    visitor.open(host.peer());
    EXPECT_NE(0u, *host.iface->visits);
}

TEST_P(Inbox, AForkedChildsCleanUpEndsNothingOfItsParents)
{
    Station sender(tls), receiver(tls, true);
    End &near = sender.open(receiver.peer());
    End &far  = receiver.await_accepted();

    EXPECT_EQ(0, run_in_child([&] { sender.close_iface(), receiver.close_iface(); }));
    let_time_pass(sender);
    run_until([&] { return uct_worker_arm(&receiver.worker) == UCS_OK; });
    ASSERT_OK(near.try_send({1}, nullptr));
    pollfd event = {receiver.worker.event_fd, POLLIN};
    EXPECT_EQ(1, poll(&event, 1, 0));
    sender.open(receiver.peer(), 1).send(1, {});
    receiver.await_accepted(1);
    EXPECT_EQ(1u, far.messages.size());
    EXPECT_TRUE(near.failure == UCS_OK && far.failure == UCS_OK);
}

// The child lives until the pipe closes.
void expect_death_to_show_despite_a_child(const std::string &tls)
{
    int ends[2];

    REQUIRE(pipe(ends) == 0);
    Others others(tls, 1, [&] {
        if (fork() == 0) {
            close(ends[1]);
            _exit(read(ends[0], ends, 1) != 0);
        }
    });
    Station station(tls);
    End &end          = station.open(others.peers[0]);
    end.lane->watched = true;
    end.send(1, {});
    others.kill();
    run_until([&] { return end.failure != UCS_OK; });
    End &late = station.open(others.peers[0], 1);
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, late.try_send({1}, nullptr));
    run_until([&] { return late.failure == UCS_ERR_UNREACHABLE; });
    close(ends[0]);
    close(ends[1]);
}

TEST_P(Inbox, AForkedChildHidesNoDeath)
{
    expect_death_to_show_despite_a_child(tls);
}

TEST_P(Inbox, APeerStaysAliveAfterWeDropPrivilegesUntilItDies)
{
    Others others(tls, 1);
    Child user([&](const Channel &parent) {
        Station station(tls);
        End &end          = station.open(others.peers[0]);
        end.lane->watched = true;
        bool may          = geteuid() == 0 && setgid(65534) == 0 && setuid(65534) == 0;
        let_time_pass(station);
        end.send(1, pattern(8 * KiB));
        parent.send_number(may);
        run_until([&] { return end.failure != UCS_OK; });
    });
    bool has_dropped = user.receive_number();
    others.kill();
    EXPECT_EQ(0, user.wait());
    if (!has_dropped) {
        GTEST_SKIP() << "needs root, with other users mapped";
    }
}

INSTANTIATE_TEST_SUITE_P(, Inbox, testing::Values("sysv", "posix"),
                         [](const auto &info) { return info.param; });

TEST(InboxFile, AForkedChildHidesNoDeath)
{
    char directory[] = "/tmp/laneway-XXXXXX";

    REQUIRE(mkdtemp(directory) != nullptr);
    ScopedEnv setting("UCX_POSIX_DIR", directory);
    EXPECT_EQ(0, run_in_child([] { expect_death_to_show_despite_a_child("posix"); }));
    for (const std::string &name : list_directory(directory)) {
        unlink((directory + ("/" + name)).c_str());
    }
    rmdir(directory);
}

TEST(Budget, AFileSizeLimitCostsNoSignal)
{
    CapturedOutput log;

    EXPECT_EQ(0, run_in_child([] {
                  const rlimit limit = {MiB, MiB};
                  REQUIRE(setrlimit(RLIMIT_FSIZE, &limit) == 0);
                  Node node(NodeOptions().set("TLS", "sm"));
                  Node other(NodeOptions().set("TLS", "posix,self"));
                  Region region(other, 2 * MiB, Memory::allocated);
              }));
    EXPECT_TRUE(contains(log.text(), "File too large"));
    EXPECT_EQ(1u, log.lines());
}

TEST(Budget, AllocationsLeaveTheHostSegmentsAndTheProgramDescriptors)
{
    int status = run_in_child([] {
        const rlimit limit = {256, 256};
        if (unshare(CLONE_NEWIPC) != 0 ||
            !(std::ofstream("/proc/sys/kernel/shmmni") << 64 << std::flush)) {
            _exit(SKIPPED);
        }
        REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
        Node node(NodeOptions().set("TLS", "sm")), other(NodeOptions().set("TLS", "sm"));
        size_t before = open_descriptors();
        std::list<Region> regions;
        while (regions.size() < 400) {
            regions.emplace_back(node, 8, Memory::allocated);
        }
        EXPECT_LE(open_descriptors(), before + limit.rlim_cur / 8);
        Node late(NodeOptions().set("TLS", "sysv"));

        Endpoint &ep        = other.connect(node.address());
        const uint64_t word = 7;
        Key key(ep, regions.back());
        REQUIRE_OK(put(ep, span_of(word), regions.back().address(), key).wait());
        REQUIRE_OK(flush(ep).wait());
        EXPECT_EQ(word, regions.back().load<uint64_t>());
    });
    if (status == SKIPPED) {
        GTEST_SKIP() << "needs an IPC namespace with limits of its own: run it as root";
    }
    EXPECT_EQ(0, status);
}

} // namespace
} // namespace test
