// RC and UD on software adapters that are set up as sites set theirs up, through the public API.
#include "rdma.h"

#include <sys/stat.h>

#include <thread>

namespace test
{
namespace
{

class Adapter : public Rdma
{
protected:
    void SetUp() override
    {
        if (!has_software_efa()) {
            GTEST_SKIP() << "needs contrib/efa-sim/run";
        }
        use("connectx");
        Rdma::SetUp();
        options.set("TLS", "rc");
    }

    void use(const char *make)
    {
        profile.reset();
        profile = std::make_unique<ScopedEnv>("EFA_SIM_PROFILE", make);
    }

    void reconnect()
    {
        sender.reset();
        receiver.reset();
        connect();
    }

    // What a counter gains while `work` runs.
    static long gain(const char *counter, const std::function<void()> &work)
    {
        long before = efa_count(counter);

        work();
        return efa_count(counter) - before;
    }

    // A file of the devices' sysfs, for the rest of the test.
    void write_sysfs(const std::string &path, const std::string &text)
    {
        files.push_back(std::string(getenv("SYSFS_PATH")) + "/class/" + path);
        for (size_t end = 0; (end = files.back().find('/', end + 1)) != std::string::npos;) {
            mkdir(files.back().substr(0, end).c_str(), 0700);
        }
        std::ofstream(files.back()) << text << "\n";
    }

    ~Adapter() override
    {
        for (const std::string &file : files) {
            unlink(file.c_str());
        }
    }

    std::unique_ptr<ScopedEnv> profile;
    std::vector<std::string> files;
};

TEST_F(Adapter, AFastPortIsPreferredAndASlowOneIsNoRail)
{
    EfaSetting two("devices", 2), slow("slow", 1);

    options.set("NET_DEVICES", "all");
    EXPECT_EQ(0, gain("device0_bytes", [&] {
                  connect();
                  for (int i = 0; i < 3; i++) {
                      transfer(pattern(LARGE));
                      settle();
                  }
              }));
}

TEST_F(Adapter, TheRanksOfAHostStartAtDifferentPorts)
{
    EfaSetting two("devices", 2);

    options.set("NET_DEVICES", "all");
    for (const char *rank : {"0", "1"}) {
        ScopedEnv local("OMPI_COMM_WORLD_LOCAL_RANK", rank);
        reconnect();
        EXPECT_TRUE(contains(ep->transports(), std::string("hca_") + rank));
    }
}

TEST_F(Adapter, RoceHasTheTrafficClassOfItsSettingOrItsPortOrElse106)
{
    use("connectx-roce");
    for (const char *tls : {"rc", "ud"}) {
        options.set("TLS", tls);
        reconnect();
        EXPECT_EQ(106, efa_count("traffic_class"));
    }
    write_sysfs("infiniband/hca_0/tc/1/traffic_class", "Global tclass=160");
    reconnect();
    EXPECT_EQ(160, efa_count("traffic_class"));
    options.set("IB_TRAFFIC_CLASS", "8")
        .set("RC_VERBS_TRAFFIC_CLASS", "auto")
        .set("RC_MLX5_TRAFFIC_CLASS", "12");
    reconnect();
    EXPECT_EQ(12, efa_count("traffic_class"));
}

TEST_F(Adapter, RoutingSettingsAreFollowedOrNamed)
{
    CapturedOutput output;

    options.set("RC_SL", "3").set("RC_VERBS_PATH_MTU", "1024");
    connect();
    EXPECT_EQ(3, efa_count("service_level"));
    EXPECT_EQ(1024, efa_count("path_mtu"));
    EXPECT_EQ("", output.text());
    options.set("UD_VERBS_SL", "4").set("IB_LID_PATH_BITS", "1");
    reconnect();
    EXPECT_TRUE(contains(output.text(), "UCX_UD_VERBS_SL=4 is not followed"));
    EXPECT_TRUE(contains(output.text(), "UCX_IB_LID_PATH_BITS=1 is not followed"));
}

TEST_F(Adapter, SubnetsSelectPorts)
{
    EfaSetting two("devices", 2);
    auto ports = [&](const char *name, const char *value) {
        Node node(NodeOptions(options).set(name, value));
        std::string report =
            printed_by([&](FILE *file) { ucp_context_print_info(node.context, file); });
        return !!contains(report, "hca_0") + 2 * !!contains(report, "hca_1");
    };

    options.set("NET_DEVICES", "all").set("TLS", "rc,self").set("WARN_INVALID_CONFIG", "n");
    EXPECT_EQ(3, ports("IB_SUBNET_PREFIX", "fe80:0:0:0"));
    EXPECT_EQ(0, ports("IB_SUBNET_PREFIX", "fe80:0:0:1"));
    use("connectx-roce");
    EXPECT_EQ(2, ports("IB_ROCE_SUBNETS", "10.1.0.0/16, 192.0.2.0/24"));
    EXPECT_EQ(1, ports("IB_ROCE_SUBNETS", "^10.1.0.0/16,100.1.0.0/16,fe80::/10"));
    CapturedOutput output;
    EXPECT_EQ(0, ports("IB_ROCE_SUBNETS", "10.1.0.0"));
    EXPECT_TRUE(contains(output.text(), "UCX_IB_ROCE_SUBNETS takes"));
}

TEST_F(Adapter, ATenantTalksInItsOwnPartitionAndKnowsAnothersAtOnce)
{
    EfaSetting tenant("tenant", 0x12);

    for (const char *tls : {"ud", "rc"}) {
        options.set("TLS", tls);
        reconnect();
    }
    efa_set("tenant", 0x13);
    CapturedOutput output;
    Node other(options);
    ucs_status_t status = UCS_OK;
    Bytes address       = other.address();
    EXPECT_EQ(nullptr, sender->try_create_endpoint(address_params(address.data()),
                                                   UCP_ERR_HANDLING_MODE_NONE, &status));
    EXPECT_TRUE(contains(output.text(), "another partition"));
}

TEST_F(Adapter, AnotherContainersGidIsPassedOver)
{
    EfaSetting foreign("foreign_gid", 1);

    use("connectx-roce");
    connect();
}

TEST_F(Adapter, ARouteThatTimesOutIsTriedAgain)
{
    use("connectx-roce");
    connect();
    efa_set("slow_routes", 2);
    ep = &sender->connect(receiver->address());
    transfer(pattern(8));
    EXPECT_EQ(0, efa_set("slow_routes", 0));
}

TEST_F(Adapter, ANewLidIsUsedForNewConnections)
{
    connect(UCP_ERR_HANDLING_MODE_NONE);
    Bytes address = receiver->address();
    EfaSetting moved("lid", 1);
    for (double end = seconds_now() + 0.3; seconds_now() < end;) {
        settle();
    }
    ep = &sender->connect(address);
    transfer(pattern(8));
}

TEST_F(Adapter, LikePortsAreTriedFirst)
{
    EfaSetting four("devices", 4), planes("planes", 1);

    options.set("NET_DEVICES", "all");
    sender = std::make_unique<Node>(options);
    ScopedEnv local("OMPI_COMM_WORLD_LOCAL_RANK", "2");
    EXPECT_LE(gain("rc_qps_made", [&] { connect(); }), 4); // two, unless both ends open a lane
}

TEST_F(Adapter, ADeadEndIsRememberedAndLeavingRdmaDrawsOneWarning)
{
    EXPECT_EQ(0, run_in_child([&] {
                  CapturedOutput output;
                  EfaSetting two("devices", 2), planes("planes", 1);
                  options.set("TLS", "rc,tcp").set("RC_TIMEOUT", "10ms");
                  sender = std::make_unique<Node>(options.set("NET_DEVICES", "hca_0:1,lo"));
                  options.set("NET_DEVICES", "hca_1:1,lo");
                  EXPECT_GE(gain("other_errors", [&] { connect(UCP_ERR_HANDLING_MODE_NONE); }), 1);
                  EXPECT_TRUE(contains(ep->transports(), "tcp"));
                  std::unique_ptr<Node> first = std::move(receiver);
                  EXPECT_EQ(0, gain("other_errors", [&] { connect(UCP_ERR_HANDLING_MODE_NONE); }));
                  EXPECT_TRUE(contains(output.text(), "hca_0:1"));
                  EXPECT_EQ(1U, output.lines()) << output.text();
              }));
}

TEST_F(Adapter, ASilentPeerIsNamedOnceTheAdapterGivesUp)
{
    CapturedOutput output;
    Bytes data = pattern(8);

    sender = std::make_unique<Node>(options.set("RC_TIMEOUT", "20ms"));
    EfaSetting elsewhere("host", 1);
    connect(UCP_ERR_HANDLING_MODE_NONE);
    set_link(1, 0, Link::silent);
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, tag_send_sync(*ep, data, 2).wait());
    set_link(1, 0, Link::up);
    EXPECT_TRUE(contains(output.text(), "hca_0:1"));
    EXPECT_TRUE(contains(output.text(), "to LID 9"));
}

TEST_F(Adapter, FiveHundredPeersWorkWithoutASharedReceiveQueue)
{
    use("e810");
    options.context.field_mask |= UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
    options.context.estimated_num_eps = 500;
    connect();
    Bytes data = pattern(8), address = receiver->address();
    Ops sends;
    for (int i = 0; i < 500; i++) {
        sends.push_back(tag_send(sender->connect(address), data, 2));
    }
    ASSERT_OK(wait_all(sends));
    EXPECT_GE(efa_count("rc_qps"), 1000);
    flood(200);
}

TEST_F(Adapter, IdleRegistrationsMakeWayForAQueuePairAndItKeepsItsInlineSize)
{
    if (!reuses_registrations()) {
        GTEST_SKIP() << "needs userfaultfd";
    }
    Bytes data = pattern(LARGE);

    connect();
    transfer(data);
    settle();
    EfaSetting limit("memlock", efa_count("locked_bytes"));
    ep = &sender->connect(receiver->address());
    transfer(pattern(8));
    EfaSetting hold("hold", HOLD_SENDS);
    EXPECT_EQ(nullptr, tag_send(*ep, pattern(120), 1).request());
}

TEST_F(Adapter, ManyPeersAtOnceNeverFindTheReceiverWithoutABuffer)
{
    Bytes data = pattern(64);
    Ops sends;

    options.set("IB_RX_QUEUE_LEN", "64");
    connect();
    long waits = efa_count("rnr_waits");
    for (int peer = 0; peer < 20; peer++) {
        Endpoint &to = sender->connect(receiver->address());
        for (int i = 0; i < 150; i++) {
            sends.push_back(tag_send(to, data, 2));
        }
    }
    ASSERT_OK(wait_all(sends));
    EXPECT_EQ(waits, efa_count("rnr_waits"));
}

TEST_F(Adapter, RelaxedOrderingFollowsItsSetting)
{
    for (const char *setting : {"y", "n"}) {
        options.set("IB_PCI_RELAXED_ORDERING", setting);
        reconnect();
        EXPECT_EQ(*setting == 'y', gain("relaxed_regions", [&] { transfer(pattern(LARGE)); }) > 0);
    }
}

TEST_F(Adapter, ABondGetsAQueuePairForEachMember)
{
    use("connectx-roce");
    write_sysfs("infiniband/hca_0/ports/1/gid_attrs/ndevs/2", "bond0");
    write_sysfs("net/bond0/bonding/ad_num_ports", "2");
    options.set("RC_SETUP_DEVICE", "lo");
    connect();
    for (Deadline deadline; efa_count("rc_qps") < 4; deadline.check()) {
        transfer(pattern(LARGE));
    }
}

TEST_F(Adapter, WithoutReuseMessagesUpToAMebibyteAreCopied)
{
    options.set("MEM_EVENTS", "n");
    connect();
    EXPECT_EQ(0, gain("read_bytes", [&] { transfer(pattern(LARGE - 1)); }));
    EXPECT_EQ(LARGE, gain("read_bytes", [&] { transfer(pattern(LARGE)); }));
}

TEST_F(Adapter, AtomicsRunOnTheAdapterWhateverTheJobsSize)
{
    uint64_t result = 1;

    options.set("TLS", "ib").set("ATOMIC_MODE", "device").set("RC_MAX_PEERS", "0");
    connect();
    Region region(*receiver, 8, Memory::allocated);
    Key key(*ep, region);
    Pause pause(*receiver);
    ASSERT_OK(atomic_op(*ep, UCP_ATOMIC_OP_ADD, 5, 8, &result, region.address(), key).wait());
    EXPECT_EQ(0U, result);
    EXPECT_EQ(5U, region.load<uint64_t>());
}

TEST_F(Adapter, UnaskedAtomicsRunOnlyOnAnAdapterThatIsAtomicAgainstTheCpu)
{
    for (long is_global : {0, 1}) {
        EfaSetting global("global_atomics", is_global);
        uint64_t result = 1;
        reconnect();
        Region region(*receiver, 16, Memory::heap);
        Key key(*ep, region);
        Op add;
        {
            Pause pause(*receiver);
            add = atomic_op(*ep, UCP_ATOMIC_OP_ADD, 5, 8, &result, region.address(8), key);
            is_global ? (void)add.wait() : settle();
            EXPECT_EQ(is_global, add.done());
        }
        ASSERT_OK(add.wait());
        EXPECT_EQ(0U, result);
        EXPECT_EQ(5U, region.load<uint64_t>(8));
    }
}

class Ud : public Adapter
{
protected:
    void SetUp() override
    {
        Adapter::SetUp();
        options.set("TLS", "ud");
    }

    void expect_a_large_job()
    {
        options.set("TLS", "rc,ud").set("RC_MAX_PEERS", "1");
        options.context.field_mask |= UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
        options.context.estimated_num_eps = 4;
    }
};

TEST_F(Ud, AloneItMakesNoRcQueuePairAndNoSocket)
{
    for (const char *make : {"connectx", "e810"}) {
        use(make);
        EXPECT_EQ(0, gain("rc_qps_made", [&] {
                      reconnect();
                      size_t descriptors = open_descriptors();
                      ep                 = &sender->connect(receiver->address());
                      flood(100);
                      EXPECT_EQ(descriptors, open_descriptors());
                      EXPECT_GT(gain("ud_bytes", [&] { transfer(pattern(LARGE)); }), LARGE);
                  }));
    }
}

TEST_F(Ud, EveryMessageArrivesOnceAndInOrderOnABadFabric)
{
    EfaSetting loss("loss", 5), twice("twice", 5), delay("delay", 5);

    for (const char *make : {"connectx", "e810"}) {
        use(make);
        reconnect();
        flood(1500);
        transfer(pattern(LARGE));
        settle();
        ucp_tag_recv_info_t info;
        EXPECT_EQ(nullptr, ucp_tag_probe_nb(receiver->worker, 0, 0, 0, &info));
    }
    EXPECT_GT(std::min({efa_count("lost"), efa_count("doubled"), efa_count("reordered")}), 100);
}

TEST_F(Ud, TheTeardownRuleHoldsOnABadFabric)
{
    EfaSetting loss("loss", 5), twice("twice", 5), delay("delay", 5);
    Random random(1);

    options.set("UD_TIMEOUT", "5s");
    for (int round = 0; round < 24; round++) {
        const Bytes original = pattern(LARGE, round);
        Bytes data           = original, got(LARGE);
        options.set("TLS", round % 2 ? "ud" : "dc");
        reconnect();
        Op receive = tag_recv(*receiver, got, 1);
        Op send    = tag_send(*ep, data, 1);
        send.then([&] { std::fill(data.begin(), data.end(), 0); });
        for (size_t steps = random.below(12); steps > 0; steps--) {
            progress();
        }
        ASSERT_OK(force_close(*ep).wait());
        ASSERT_TRUE(send.done());
        settle();
        if (!receive.done()) {
            ucp_request_cancel(receiver->worker, receive.request());
        }
        ASSERT_TRUE(receive.wait() != UCS_OK || same(original, got));
    }
}

TEST_F(Ud, ALostPacketIsSentAgainWhileBothWorkersCompute)
{
    connect();
    settle();
    {
        Pause both[] = {Pause(*sender), Pause(*receiver)};
        EfaSetting loss("loss", 100);
        ASSERT_OK(tag_send(*ep, pattern(8), 1).status());
    }
    Pause pause(*sender);
    Bytes got(8);
    ASSERT_OK(tag_recv(*receiver, got, 1).wait());
    EXPECT_TRUE(same(pattern(8), got));
}

TEST_F(Ud, AFirstMessageAndItsFlushNeedNoProgressAtThePeer)
{
    sender     = std::make_unique<Node>(options);
    receiver   = std::make_unique<Node>(options);
    Bytes data = pattern(8), got(8);
    {
        Pause pause(*receiver);
        ep = &sender->connect(receiver->address());
        ASSERT_OK(tag_send(*ep, data, 1).wait());
    }
    // The receiver's own endpoint takes over the lane that was accepted in its absence.
    Op back = tag_send(receiver->connect(sender->address()), data, 2);
    ASSERT_OK(tag_recv(*receiver, got, 1).wait());
    ASSERT_OK(tag_recv(*sender, got, 2).wait());
    EXPECT_OK(back.wait());
}

TEST_F(Ud, APeerThatExitsWithoutACleanUpSaysSo)
{
    Bytes data = pattern(8);
    Child child([&](const Channel &parent) {
        Node node(options);
        parent.send(node.address());
        parent.await();
        exit(0);
    });

    sender = std::make_unique<Node>(options);
    ep     = &sender->connect(child.receive(), UCP_ERR_HANDLING_MODE_PEER);
    ASSERT_OK(tag_send(*ep, data, 1).wait());
    ASSERT_OK(flush(*ep).wait());
    child.notify();
    progress_until([&] { return ep->errors > 0; });
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, ep->error);
}

TEST_F(Ud, ASenderThatEndsWaitsOutAnOutage)
{
    options.set("UD_TIMEOUT", "100ms");
    for (bool destroys : {true, false}) {
        Bytes data = pattern(8), got(8);
        Child child([&](const Channel &parent) {
            static Node *volatile node; // so that it is no leak
            node         = new Node(options);
            Endpoint &to = node->connect(parent.receive());
            ASSERT_OK(tag_send(to, data, 1).wait());
            efa_set("loss", 100);
            ASSERT_OK(tag_send(to, data, 2).status());
            std::thread([] { usleep(2500000), efa_set("loss", 0); }).detach();
            if (destroys) {
                node->destroy_worker();
            }
            exit(0);
        });
        Node sink(options);
        child.send(sink.address());
        ASSERT_OK(tag_recv(sink, got, 2).wait());
        EXPECT_EQ(0, child.wait());
    }
}

TEST_F(Ud, AnErrorInTheSendQueueCostsOnlyItsPackets)
{
    connect();
    efa_set("fail_wr", 5);
    EXPECT_EQ(1, gain("other_errors", [&] { flood(100); }));
}

TEST_F(Ud, ALargeJobKeepsItsRailsWithinTheCapAndMovesThemToBusyPeers)
{
    Bytes data = pattern(LARGE);

    expect_a_large_job();
    connect();
    EXPECT_TRUE(contains(ep->transports(), "ud_verbs"));
    EXPECT_EQ(0, efa_count("rc_qps"));
    EXPECT_EQ(LARGE, gain("read_bytes", [&] { transfer(data); }));
    std::unique_ptr<Node> first = std::move(receiver);
    Endpoint *to_first          = ep;
    connect();
    for (Deadline deadline; gain("read_bytes", [&] { transfer(data); }) == 0; deadline.check()) {
        EXPECT_LE(efa_count("rc_qps"), 3); // one of them is being refused
        settle();
    }
    progress_until([] { return efa_count("rc_qps") == 2; });
    std::swap(first, receiver);
    ep = to_first;
    transfer(data);
}

TEST_F(Ud, PeersPastTheCapTakeItAtEitherEnd)
{
    options.set("TLS", "rc,ud").set("RC_MAX_PEERS", "1");
    connect();
    EXPECT_TRUE(contains(ep->transports(), "rc_verbs"));
    ep = &sender->connect(receiver->address());
    transfer(pattern(LARGE));
    EXPECT_TRUE(contains(ep->transports(), "ud_verbs"));
    Node third(options);
    ep = &third.connect(receiver->address());
    transfer(pattern(8));
    EXPECT_TRUE(contains(ep->transports(), "ud_verbs"));
}

TEST_F(Ud, ItSharesItsRegistrationsWithRc)
{
    options.set("TLS", "rc,ud");
    connect();
    EXPECT_EQ(1, gain("registrations", [&] { Region region(*sender, LARGE, Memory::heap); }));
}

} // namespace
} // namespace test
