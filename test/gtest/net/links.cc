// TCP between two network namespaces, over links that fail.
#include "network.h"

#include <common/op.h>

#include <fcntl.h>

#include <memory>

namespace test
{
namespace
{

// This process's network, with near0 and near1, and another, with far0 and far1.
class Hosts
{
public:
    explicit Hosts(bool shares_subnet = false) : near(open("/proc/self/ns/net", O_RDONLY))
    {
        REQUIRE(unshare(CLONE_NEWNET) == 0);
        far = open("/proc/self/ns/net", O_RDONLY);
        for (int i : {0, 1}) {
            std::string prefix = "10.9." + std::to_string(shares_subnet ? 0 : i) + ".";
            ips[0][i]          = prefix + std::to_string(1 + i);
            ips[1][i]          = prefix + std::to_string(11 + i);
            shell("ip link add far" + std::to_string(i) + " type veth peer name near" +
                  std::to_string(i) + " netns /proc/self/fd/" + std::to_string(near));
        }
        for (bool is_far : {true, false}) {
            on(is_far, [&] {
                set_sysctl("ipv4/conf/all/rp_filter", 0);
                shell("ip link set lo up");
            });
            for (int i : {0, 1}) {
                run(is_far, i, "ip address add $own/24 dev $dev; ip link set $dev up");
            }
        }
        for (int i : {0, 1}) {
            await_link(i);
        }
    }

    void on(bool is_far, const std::function<void()> &body) const
    {
        REQUIRE(setns(is_far ? far : near, CLONE_NEWNET) == 0);
        body();
        REQUIRE(setns(near, CLONE_NEWNET) == 0);
    }

    void run(bool is_far, int link, const std::string &command) const
    {
        on(is_far, [&] {
            shell("dev=" + device(is_far, link) + " own=" + ips[is_far][link] +
                  " other=" + ips[!is_far][link] + "; " + command);
        });
    }

    void await_link(int link) const
    {
        for (bool is_far : {false, true}) {
            run(is_far, link, "until ip link show $dev | grep -q 'state UP'; do sleep 0.01; done");
        }
    }

    // Packets go to a hardware address that nobody has, so neither end is told.
    void cut(bool is_far, int link = 0) const
    {
        run(is_far, link,
            "ip neigh replace $other dev $dev lladdr 02:00:00:00:00:01 nud permanent");
    }

    void mend(bool is_far, int link = 0) const
    {
        run(is_far, link, "ip neigh del $other dev $dev");
    }

    // A far station can accept, but would dial from the near network.
    Station &station(bool is_far, int link = 0)
    {
        ScopedEnv only("UCX_NET_DEVICES", device(is_far, link).c_str());

        on(is_far, [&] { stations.emplace_back("tcp"); });
        return stations.back();
    }

    static std::string device(bool is_far, int link)
    {
        return (is_far ? "far" : "near") + std::to_string(link);
    }

    std::string ips[2][2];
    int near, far = -1;

private:
    std::list<Station> stations;
};

// A lane whose far end has accepted it.
struct Pair {
    explicit Pair(Hosts &hosts, int link = 0)
        : dialer(hosts.station(false, link)), listener(hosts.station(true, link)),
          near(dialer.open(listener.peer())), far(listener.await_accepted())
    {
        near.flush();
    }

    Station &dialer, &listener;
    End &near, &far;
};

size_t bytes_sent(const std::string &device)
{
    std::ifstream file("/proc/self/net/dev");
    size_t value = 0;

    for (std::string word; file >> word && word != device + ":";) {
    }
    for (int column = 0; column < 9; column++) {
        file >> value;
    }
    return value;
}

TEST_F(Tcp, AnOutageIsWaitedOutWithOneWarningAndThenEnds)
{
    ScopedEnv outage("UCX_LANEWAY_TCP_OUTAGE", "3s");

    in_own_network([] {
        CapturedOutput log;
        Hosts hosts;
        set_sysctl("ipv4/tcp_retries2", 2); // the kernel alone would give up within 2 s
        Pair lost(hosts, 1);
        hosts.cut(false, 1);
        double start = seconds_now();
        REQUIRE(send_numbered(lost.near, 0));
        End &unborn = lost.dialer.open(lost.listener.peer(), 1);
        double last = start, longest_stall = 0;
        run_until([&] {
            longest_stall = std::max(longest_stall, seconds_now() - last);
            last          = seconds_now();
            return usleep(500) == 0 && lost.near.failure != UCS_OK;
        });
        // Only a process that gets to look in time can tell the kernel to wait.
        EXPECT_GE(seconds_now() - start, longest_stall < 0.15 ? 3 : 1);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, lost.near.failure);
        run_until([&] { return unborn.failure != UCS_OK; });
        EXPECT_EQ(UCS_ERR_UNREACHABLE, unborn.failure);
        EXPECT_FALSE(unborn.lane->is_refused);
        EXPECT_EQ(1u, log.lines());
        EXPECT_TRUE(contains(log.text(), hosts.ips[1][1]));
        EXPECT_TRUE(contains(log.text(), "tcp/near1"));
    });
}

TEST_F(Tcp, OldAndNewLanesGoOnWhenADeviceComesBack)
{
    in_own_network([] {
        Hosts hosts;
        Pair pair(hosts);
        hosts.run(false, 0, "ip link set $dev down");
        REQUIRE(send_numbered(pair.near, 0));
        End &fresh = pair.dialer.open(pair.listener.peer(), 1);
        run_for(0.3);
        hosts.run(false, 0, "ip link set $dev up");
        fresh.send(1, {});
        run_until([&] { return !pair.far.messages.empty() && pair.listener.accepted.size() == 2; });
        EXPECT_OK(pair.near.failure);
    });
}

TEST_F(Tcp, PatienceEndsWithASilentLinkAndNeverWithABusyPeer)
{
    in_own_network([] {
        Hosts hosts;
        Pair idle(hosts), busy(hosts), full(hosts), relieved(hosts);
        for (Pair *pair : {&idle, &busy, &full, &relieved}) {
            pair->near.lane->patience = 400 * UCS_MSEC;
            pair->listener.paused     = true;
        }
        fill_socket(full.near, 60000);
        run_for(1.7);
        relieved.near.lane->patience = 0;
        for (Pair *pair : {&idle, &busy, &full}) {
            ASSERT_OK(pair->near.failure);
        }
        hosts.cut(false);
        REQUIRE(send_numbered(busy.near, 0) && send_numbered(relieved.near, 0));
        End &unborn           = idle.dialer.open(idle.listener.peer(), 1);
        unborn.lane->patience = 400 * UCS_MSEC;
        for (End *end : {&idle.near, &busy.near, &full.near, &unborn}) {
            run_until([&] { return usleep(500) == 0 && end->failure != UCS_OK; });
            EXPECT_EQ(end == &unborn ? UCS_ERR_UNREACHABLE : UCS_ERR_ENDPOINT_TIMEOUT,
                      end->failure);
        }
        EXPECT_OK(relieved.near.failure);
        relieved.near.close();
    });
}

TEST_F(Tcp, ADeviceThatGoesDownEndsALaneWithPatienceInOneCheck)
{
    in_own_network([] {
        Hosts hosts;
        Pair lost(hosts, 0), kept(hosts, 1);
        for (End *end : {&lost.near, &lost.far, &kept.near}) {
            end->lane->patience = 3600 * UCS_SEC;
        }
        hosts.run(false, 0, "ip link set $dev down");
        hosts.run(true, 0, "while ip link show $dev | grep -q 'state UP'; do sleep 0.01; done");
        usleep(50000);
        for (int call = 0; call < 2; call++) {
            uct_worker_progress(&lost.dialer.worker);
            uct_worker_progress(&lost.listener.worker);
        }
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, lost.near.failure);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, lost.far.failure);
        run_for(0.05);
        EXPECT_OK(kept.near.failure);
    });
}

TEST_F(Tcp, EachRailKeepsToItsOwnDeviceAndLosingOneCostsOnlyBandwidth)
{
    for (bool shares_subnet : {false, true}) {
        in_own_network([&] {
            Hosts hosts(shares_subnet);
            NodeOptions options = NodeOptions().set("TLS", "tcp");
            std::unique_ptr<Node> far;
            hosts.on(true, [&] {
                far = std::make_unique<Node>(NodeOptions(options).set("NET_DEVICES", "far*"));
            });
            Node near(options.set("NET_DEVICES", "near*").set("MAX_RNDV_RAILS", "2"));
            Endpoint &ep = near.connect(far->address());
            Bytes sent   = pattern(4 * MiB), received(sent.size());
            CapturedOutput log; // of the loss
            for (int i = 0; i < 6; i++) {
                sent       = pattern(sent.size(), i);
                Op receive = tag_recv(*far, received, 1);
                Op send    = tag_send(ep, sent, 1);
                if (i == 4) {
                    EXPECT_GT(bytes_sent("near0"), 2 * MiB);
                    size_t before = bytes_sent("near1");
                    EXPECT_GT(before, 2 * MiB);
                    progress_until(
                        [&] { return bytes_sent("near1") > before + 1000 || send.done(); });
                    hosts.run(false, 1, "ip link set $dev down");
                }
                ASSERT_OK(send.wait());
                ASSERT_OK(receive.wait());
                ASSERT_TRUE(same(sent, received));
            }
        });
    }
}

TEST_F(Tcp, AProcessThatOnlyExitsMovesItsLastMessageToAnotherLink)
{
    in_own_network([] {
        Hosts hosts;
        CapturedOutput log; // of the loss
        NodeOptions options = NodeOptions().set("TLS", "tcp").set("LANEWAY_FAILOVER", "y");
        Bytes sent          = pattern(10000), received(sent.size());
        Child source([&](const Channel &parent) {
            static Node *volatile near; // so that it is no leak
            near         = new Node(options.set("NET_DEVICES", "near*"));
            Endpoint &ep = near->connect(parent.receive());
            ASSERT_OK(tag_send(ep, sent, 1).wait());
            parent.await();
            ASSERT_OK(tag_send(ep, sent, 2).wait());
            exit(0);
        });
        REQUIRE(setns(hosts.far, CLONE_NEWNET) == 0);
        Node far(options.set("NET_DEVICES", "far*"));
        source.send(far.address());
        ASSERT_OK(tag_recv(far, received, 1).wait());
        run_for(0.05);
        hosts.on(false, [&] { hosts.cut(false, bytes_sent("near1") > bytes_sent("near0")); });
        REQUIRE(setns(hosts.far, CLONE_NEWNET) == 0);
        source.notify();
        ASSERT_OK(tag_recv(far, received, 2).wait());
        EXPECT_TRUE(same(sent, received));
        EXPECT_EQ(0, source.wait());
        EXPECT_TRUE(contains(log.text(), "takes over"));
    });
}

TEST_F(Tcp, AHostWithHundredsOfDevicesUsesThoseThatLeadSomewhere)
{
    in_own_network([] {
        shell("for i in $(seq 250); do echo link add a$i up type veth peer name b$i;"
              "echo address add 10.7.$i.1/24 dev a$i; echo address add 10.8.$i.1/24 dev b$i;"
              "echo link set b$i up; done | ip -batch -;"
              "ip route add default via 10.7.250.2 dev a250;"
              "until ip link show a250 | grep -q 'state UP'; do sleep 0.01; done");
        CapturedOutput log;
        size_t descriptors  = open_descriptors();
        NodeOptions options = NodeOptions().set("TLS", "tcp").set("NET_DEVICES", "all");
        Node one(options), two(options);
        EXPECT_LT(open_descriptors(), descriptors + 40);
        std::string info =
            printed_by([&](FILE *file) { ucp_context_print_info(one.context, file); });
        EXPECT_TRUE(contains(info, "tcp/lo"));
        EXPECT_TRUE(contains(info, "tcp/a250"));
        Bytes sent = pattern(8), received(8);
        Op receive = tag_recv(two, received, 1);
        EXPECT_OK(tag_send(one.connect(two.address()), sent, 1).wait());
        EXPECT_OK(receive.wait());
        EXPECT_EQ("", log.text());
    });
}

} // namespace
} // namespace test
