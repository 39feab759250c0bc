// Who may read a process under Yama's ptrace_scope 1. The verbs lab's kernel has that.
#include <common/child.h>
#include <common/op.h>

#include <linux/capability.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <fstream>
#include <optional>

namespace test
{
namespace
{

// The test is process 1 of a namespace, with no capabilities, so its children are strangers.
void run_as_init(const std::function<void()> &body)
{
    int scope = 0;

    std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
    if (scope != 1 || geteuid() != 0) {
        GTEST_SKIP() << "needs root and Yama's ptrace_scope 1";
    }
    EXPECT_EQ(0, run_in_child([&] {
                  REQUIRE(unshare(CLONE_NEWPID | CLONE_NEWNS) == 0);
                  REQUIRE(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0);
                  int status = run_in_child([&] {
                      __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
                      __user_cap_data_struct none[2]  = {};
                      REQUIRE(mount("proc", "/proc", "proc", 0, nullptr) == 0);
                      REQUIRE(syscall(SYS_capset, &header, none) == 0);
                      body();
                  });
                  _exit(status); // no further process can start here, a leak checker included
              }));
}

// Whether a new child of the caller can.
bool child_can_read(pid_t pid)
{
    static char byte;
    iovec range = {&byte, 1};

    return run_in_child([&] { _exit(process_vm_readv(pid, &range, 1, &range, 1, 0) == 1); }) == 1;
}

enum Order : uint64_t {
    CONNECT,
    PACK,
    CLEAN_UP
};

void obey(const Channel &parent, const char *allows)
{
    std::optional<Node> node(NodeOptions().set("TLS", "sm").set("LANEWAY_ALLOW_PTRACE", allows));

    for (parent.send(node->address());; parent.notify()) {
        uint64_t order = parent.receive_number();
        if (order == CONNECT) {
            REQUIRE_OK(tag_send(node->connect(parent.receive()), Span(nullptr, 0), 1).wait());
        } else if (order == PACK) {
            Region(*node, 8, Memory::heap).packed_key();
        } else {
            node.reset();
        }
    }
}

struct Rank : Child {
    explicit Rank(const char *allows = "y")
        : Child([&](const Channel &parent) { obey(parent, allows); }), address(receive())
    {
    }

    void order(Order order, const Rank *peer = nullptr) const
    {
        send_number(order);
        if (peer != nullptr) {
            send(peer->address);
        }
        await();
    }

    const Bytes address;
};

TEST(Yama, AJobOpensToItsLaunchersDescendantsAndAKeyToAll)
{
    run_as_init([] {
        Child launcher([](const Channel &init) {
            Rank rank, peer;
            auto stranger_can_read = [&] {
                return init.send_number(rank.pid), init.receive_number();
            };
            EXPECT_FALSE(child_can_read(rank.pid));
            rank.order(CONNECT, &peer);
            EXPECT_TRUE(child_can_read(rank.pid));
            EXPECT_FALSE(stranger_can_read());
            rank.order(PACK);
            EXPECT_TRUE(stranger_can_read());
            rank.order(CLEAN_UP);
            EXPECT_FALSE(child_can_read(rank.pid));
            init.send_number(0);
        });
        while (pid_t pid = pid_t(launcher.receive_number())) {
            launcher.send_number(child_can_read(pid));
        }
        EXPECT_EQ(0, launcher.wait());
    });
}

TEST(Yama, AnUnrelatedPeerOpensToAllUnlessThatIsForbidden)
{
    run_as_init([] {
        Rank rank, peer, closed("n");
        rank.order(CONNECT, &peer);
        EXPECT_TRUE(child_can_read(rank.pid));
        closed.order(CONNECT, &peer);
        closed.order(PACK);
        EXPECT_FALSE(child_can_read(closed.pid));
    });
}

} // namespace
} // namespace test
