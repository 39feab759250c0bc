// Shared memory between processes that share less than a host usually does, or that die.
#include <common/child.h>
#include <common/fixture.h>

#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace test
{
namespace
{

constexpr ucp_tag_t TAG = 1;
constexpr size_t LARGE  = MiB;

std::string file_text(const std::string &path)
{
    std::ifstream file(path);
    return {std::istreambuf_iterator<char>(file), {}};
}

size_t count_lines(const std::string &text)
{
    return std::count(text.begin(), text.end(), '\n');
}

// A new PID namespace takes a further fork, whose parent only passes the exit status on.
void enter_namespaces(int flags)
{
    uid_t user = geteuid();
    int status = 0;

    REQUIRE(unshare(flags) == 0);
    if (flags & CLONE_NEWUSER) {
        std::ofstream("/proc/self/uid_map") << "0 " << user << " 1";
    }
    if (flags & CLONE_NEWUTS) {
        std::string name = "host" + std::to_string(getpid());
        REQUIRE(sethostname(name.data(), name.size()) == 0);
    }
    if (pid_t first = flags & CLONE_NEWPID ? fork() : 0) {
        _exit(waitpid(first, &status, 0) > 0 && status == 0 ? 0 : 1);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void mount_private_dev_shm(const char *options)
{
    enter_namespaces(CLONE_NEWNS);
    REQUIRE(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0);
    REQUIRE(mount("tmpfs", "/dev/shm", "tmpfs", 0, options) == 0);
}

void deny_system_calls(unsigned first, unsigned last, int error)
{
    sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, first, 0, 2),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, last, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<unsigned>(error)),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog program = {std::size(code), code};

    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
            prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

// Both processes call this. It returns once the other has all of its messages.
void exchange(Node &node, Endpoint &ep, const Channel &other)
{
    for (size_t size : {size_t{8}, LARGE, LARGE}) {
        Bytes sent = pattern(size, size), received(size);
        Op send    = tag_send(ep, sent, TAG);
        REQUIRE_OK(tag_recv(node, received, TAG).wait());
        REQUIRE_OK(send.wait());
        EXPECT_TRUE(same(sent, received));
    }
    other.notify();
    other.await();
}

Endpoint &meet(Node &node, const Channel &other, ucp_err_handling_mode_t mode = {})
{
    other.send(node.address());
    return node.connect(other.receive(), mode);
}

class Container : public testing::Test
{
protected:
    void SetUp() override
    {
        if (geteuid() != 0) {
            GTEST_SKIP() << "needs to make namespaces: run it under contrib/isolate";
        }
    }

    // The transport between two processes, each of which has made these namespaces for itself.
    void expect_transport(int flags, const std::string &transport)
    {
        auto rank = [&](const Channel &other) {
            enter_namespaces(flags);
            Node node(options);
            Endpoint &ep = meet(node, other);
            exchange(node, ep, other);
            EXPECT_TRUE(contains(ep.transports(), transport));
            other.notify();
            other.await();
        };
        Child first([&](const Channel &) {
            Child second(rank);
            rank(second);
            if (flags & CLONE_NEWPID) {
                second.pid = -1; // not this process's child, nor in its namespace
            } else {
                EXPECT_EQ(0, second.wait());
            }
        });
        EXPECT_EQ(0, first.wait());
    }

    NodeOptions options = NodeOptions().set("TLS", "sm,tcp");
    CapturedOutput log;
};

TEST_F(Container, AUserNamespaceEachKeepsSharedMemory)
{
    expect_transport(CLONE_NEWUSER, "sysv/");
    EXPECT_EQ("", log.text());
}

TEST_F(Container, APidNamespaceEachKeepsSharedMemory)
{
    expect_transport(CLONE_NEWPID, "sysv/");
    EXPECT_EQ("", log.text());
}

TEST_F(Container, AnIpcNamespaceEachKeepsSharedMemory)
{
    expect_transport(CLONE_NEWIPC, "posix/");
    EXPECT_EQ("", log.text());
}

TEST_F(Container, ANetworkNamespaceAndAHostNameEachKeepSharedMemory)
{
    options.set("TLS", "sm");
    expect_transport(CLONE_NEWNET | CLONE_NEWUTS, "sysv/");
    EXPECT_EQ("", log.text());
}

TEST_F(Container, WithNothingSharedTheNetworkCarriesTheTraffic)
{
    expect_transport(CLONE_NEWIPC | CLONE_NEWPID, "tcp/");
    EXPECT_EQ("", log.text());
}

TEST_F(Container, ACommonDirectoryIsEnoughUntilItIsFull)
{
    options.set("POSIX_DIR", "/dev/shm/.");
    for (const char *size : {"size=64m", "size=256k", "size=160k"}) {
        bool has_room = strcmp(size, "size=160k") != 0;
        EXPECT_EQ(0, run_in_child([&] {
                      mount_private_dev_shm(size);
                      expect_transport(CLONE_NEWIPC | CLONE_NEWPID, has_room ? "posix/" : "tcp/");
                  }));
        EXPECT_EQ(has_room, log.text().find("UCX_POSIX_DIR is full") == std::string::npos);
    }
}

TEST_F(Container, ADeadOwnersFileIsNoticedAndSweptAtTheNextStart)
{
    options.set("POSIX_DIR", "/dev/shm/.").set("TLS", "posix");
    EXPECT_EQ(0, run_in_child([&] {
                  mount_private_dev_shm("size=64m");
                  auto rank = [&](const Channel &other) {
                      Node node(options);
                      Endpoint &ep = meet(node, other, UCP_ERR_HANDLING_MODE_PEER);
                      exchange(node, ep, other);
                      progress_until([&] { return ep.errors == 1; });
                  };
                  Child survivor([&](const Channel &) {
                      Child victim([&](const Channel &other) {
                          Node node(options);
                          exchange(node, meet(node, other), other);
                          raise(SIGKILL);
                      });
                      rank(victim);
                  });
                  EXPECT_EQ(0, survivor.wait());
                  EXPECT_EQ(2u, list_directory("/dev/shm").size());
                  Node{options}.destroy_worker();
                  EXPECT_TRUE(list_directory("/dev/shm").empty());
              }));
}

TEST_F(Container, ADeniedAttachStepsDownAndSaysSoOnce)
{
    expect_transport(CLONE_NEWIPC | CLONE_NEWUSER, "tcp/");
    EXPECT_TRUE(contains(log.text(), "cannot map the shared memory"));
    EXPECT_LE(log.lines(), 2u);
}

TEST_F(Container, APeerInAnotherIpcNamespaceWakesASleeper)
{
    options.context.features |= UCP_FEATURE_WAKEUP;
    Child child([&](const Channel &parent) {
        enter_namespaces(CLONE_NEWIPC);
        Node node(options);
        parent.send(node.address());
        Op receive = tag_recv(node, Span(nullptr, 0), TAG);
        while (ucp_worker_progress(node.worker) > 0 || !receive.done()) {
            REQUIRE(receive.done() || ucp_worker_wait(node.worker) == UCS_OK);
        }
    });
    Node node(options.set("TLS", "sm"));
    Endpoint &ep = node.connect(child.receive());
    settle();
    EXPECT_OK(tag_send(ep, Span(nullptr, 0), TAG).wait());
    EXPECT_EQ(0, child.wait());
}

TEST_F(Container, SigkillLeavesNothingAndSegmentsAreThisUsersOnly)
{
    EXPECT_EQ(0, run_in_child([&] {
                  enter_namespaces(CLONE_NEWIPC);
                  mount_private_dev_shm("size=4k");
                  Child first([&](const Channel &test) {
                      auto rank = [&](const Channel &other) {
                          Node node(options);
                          Region region(node, LARGE, Memory::allocated);
                          exchange(node, meet(node, other), other);
                          test.send_number(getpid());
                          pause();
                      };
                      Child second(rank);
                      rank(second);
                  });
                  prctl(PR_SET_CHILD_SUBREAPER, 1);
                  pid_t ranks[] = {pid_t(first.receive_number()), pid_t(first.receive_number())};
                  std::istringstream segments(file_text("/proc/sysvipc/shm"));
                  std::string line, key, id, mode;
                  size_t count = 0;
                  for (getline(segments, line); segments >> key >> id >> mode; count++) {
                      EXPECT_EQ("1600", mode) << "marked for removal, and closed to others";
                      getline(segments, line);
                  }
                  EXPECT_EQ(6u, count);
                  first.kill();
                  waitpid(ranks[0], nullptr, 0);
                  waitpid(ranks[1], nullptr, 0);
                  EXPECT_EQ(1u, count_lines(file_text("/proc/sysvipc/shm")));
                  EXPECT_TRUE(list_directory("/dev/shm").empty());
              }));
}

TEST_F(Container, WithoutSystemVTheOtherKindServes)
{
    auto rank = [&](const Channel &other) {
        deny_system_calls(SYS_shmget, SYS_shmget, ENOSPC);
        Node node(options);
        Endpoint &ep = meet(node, other);
        exchange(node, ep, other);
        EXPECT_TRUE(contains(ep.transports(), "posix/"));
        other.notify();
        other.await();
    };
    EXPECT_EQ(0, run_in_child([&] { rank(Child(rank)); }));
    EXPECT_EQ("", log.text());
}

TEST(CrossMemory, ADenialBeforeOrAfterConnectingCostsOnlySpeed)
{
    for (const char *scheme : {"get_zcopy", "put_zcopy"}) {
        for (int error : {EPERM, ENOSYS}) {
            NodeOptions options = NodeOptions().set("TLS", "sm").set("RNDV_SCHEME", scheme);
            CapturedOutput log;
            auto rank = [&](const Channel &other, bool is_denied) {
                Node node(options);
                Endpoint &ep = meet(node, other);
                for (int round = 0; round < 3; round++) {
                    if (is_denied && round == (error == EPERM)) {
                        deny_system_calls(SYS_process_vm_readv, SYS_process_vm_writev, error);
                    }
                    exchange(node, ep, other);
                }
            };
            Child child([&](const Channel &parent) { rank(parent, true); });
            rank(child, false);
            EXPECT_EQ(0, child.wait());
            EXPECT_EQ("", log.text());
        }
    }
}

// Root may trace even that, so both give up their capabilities.
TEST(CrossMemory, APeerThatTurnsUndumpableCostsOnlySpeed)
{
    CapturedOutput log;
    auto rank = [&](const Channel &other, bool hides) {
        __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
        __user_cap_data_struct none[2]  = {};
        REQUIRE(syscall(SYS_capset, &header, none) == 0);
        Node node(NodeOptions().set("TLS", "sm"));
        Endpoint &ep = meet(node, other);
        exchange(node, ep, other);
        REQUIRE(!hides || prctl(PR_SET_DUMPABLE, 0) == 0);
        exchange(node, ep, other);
        exchange(node, ep, other);
    };
    EXPECT_EQ(0, run_in_child([&] {
                  Child child([&](const Channel &parent) { rank(parent, true); });
                  rank(child, false);
                  EXPECT_EQ(0, child.wait());
              }));
    EXPECT_EQ("", log.text());
}

// The sender is gone in one way or another, and its buffer now holds something else.
TEST(CrossMemory, ALateReceiveNeverGetsOtherBytes)
{
    enum Ending {
        Destroyed,
        Killed,
        Replaced
    };

    for (auto mode : {UCP_ERR_HANDLING_MODE_NONE, UCP_ERR_HANDLING_MODE_PEER}) {
        for (Ending ending : {Destroyed, Killed, Replaced}) {
            NodeOptions options = NodeOptions().set("TLS", "sm");
            CapturedOutput log;
            Child child([&](const Channel &parent) {
                Node node(options);
                Endpoint &ep = meet(node, parent, mode);
                Bytes sent   = pattern(LARGE);
                exchange(node, ep, parent);
                Op send = tag_send(ep, sent, TAG);
                parent.await();
                send.abandon();
                if (ending == Destroyed) {
                    node.destroy_worker();
                } else if (ending == Replaced) {
                    // As in another process with this pid: the worker's id is not where it was.
                    uint64_t id = 0;
                    memcpy(&id, node.address().data() + 16, sizeof(id));
                    *static_cast<uint64_t *>(
                        memmem(node.worker, malloc_usable_size(node.worker), &id, sizeof(id))) = 0;
                }
                std::fill(sent.begin(), sent.end(), 0);
                parent.notify();
                pause();
            });
            Node node(options);
            Bytes received(LARGE);
            exchange(node, meet(node, child, mode), child);
            await_message(node, TAG, false);
            node.paused = true;
            child.notify();
            child.await();
            if (ending == Killed) {
                child.kill();
            }
            usleep(2000); // longer than a proof of the pid lasts
            node.paused = false;
            EXPECT_EQ(UCS_ERR_CONNECTION_RESET, tag_recv(node, received, TAG).wait()) << ending;
        }
    }
}

TEST(SharedMemory, SendersKilledOrStoppedInMidSendBlockNobody)
{
    NodeOptions options = NodeOptions().set("TLS", "mm").set("RNDV_THRESH", "inf");
    const Bytes sent    = pattern(20 * KiB);
    Bytes received(sent.size());
    CapturedOutput log;
    Node server(options), client(options);
    Bytes address = server.address();
    Endpoint &ep  = client.connect(address);
    Random random(1);

    for (int round = 0; round < 16; round++) {
        Child child([&](const Channel &) {
            Node node(options);
            for (Endpoint &to_server = node.connect(address);;) {
                tag_send(to_server, sent, TAG).wait();
            }
        });
        for (size_t count = 1 + random.below(20); count > 0;) {
            Op receive = tag_recv(server, received, TAG);
            count -= receive.wait() == UCS_OK;
            ASSERT_TRUE(receive.status() != UCS_OK || same(sent, received));
        }
        round % 2 ? child.stop() : child.kill();
        UcpTest::transfer(ep, server, 100 * KiB);
    }
}

} // namespace
} // namespace test
