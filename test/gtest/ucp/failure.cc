// Peers that are killed, that exit, or that fork.
#include "api_test.h"

#include <unistd.h>

using namespace test;

class Failure : public ApiTest
{
protected:
    // A process that serves until it is told to stop progressing, and then waits to be killed.
    struct Victim : Child {
        Victim(const NodeOptions &options, Memory kind)
            : Child([&](const Channel &parent) {
                  Node node(options);
                  Region region(node, 8 * MiB, kind);
                  parent.send(node.address());
                  parent.send(region.packed_key());
                  parent.send_number(region.address());
                  parent.await();
                  parent.notify();
                  parent.await_without_progress();
              })
        {
        }

        Bytes address   = receive();
        Bytes key       = receive();
        uint64_t region = receive_number();
    };

    static constexpr auto PEER = UCP_ERR_HANDLING_MODE_PEER;
};

UCP_INSTANTIATE(Failure, two_workers);

TEST_P(Failure, EveryKindOfOperationEndsAndOtherPeersGoOn)
{
    Victim victim(options, Memory::heap);
    warm_up(); // so that the victim joins a worker that is already watching
    Endpoint &peer = sender().connect(victim.address, UCP_ERR_HANDLING_MODE_FAILOVER);
    Key key(peer, victim.key);
    Bytes data   = pattern(8 * MiB), dest(8 * MiB);
    uint64_t old = 0;
    ASSERT_OK(get(peer, span_of(old), victim.region, key).wait());
    victim.notify();
    victim.await();

    Ops doomed;
    doomed.push_back(tag_send(peer, data, 1));
    doomed.push_back(tag_send_sync(peer, span_of(old), 1));
    doomed.push_back(am_send(peer, 1, span_of(old), data));
    doomed.push_back(stream_recv(peer, dest));
    if (GetParam().name != "shm" &&
        GetParam().name != "env") { // where it would need nothing of the victim
        doomed.push_back(get(peer, {dest.data(), 64}, victim.region, key));
    }
    doomed.push_back(atomic_op(peer, UCP_ATOMIC_OP_ADD, 1, 8, &old, victim.region, key));
    ASSERT_OK(ucp_worker_fence(sender().worker));
    doomed.push_back(put(peer, data, victim.region, key));
    doomed.push_back(stream_send(peer, data));
    doomed.push_back(flush(peer));
    doomed.push_back(flush(sender()));
    settle();
    victim.kill();
    for (const Op &op : doomed) {
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, op.wait()) << &op - doomed.data();
    }
    EXPECT_EQ(1, peer.errors);
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, tag_send(peer, span_of(old), 1).wait());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, put(peer, span_of(old), victim.region, key).wait());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, stream_recv(peer, dest).wait());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, flush(peer).wait());
    EXPECT_OK(force_close(peer).wait());
    EXPECT_OK(flush(sender()).wait());
    transfer(ep(), receiver(), MiB);
}

TEST_P(Failure, SharedMemoryAndAtomicsStayAndAnIdlePeersDeathIsNoticed)
{
    options.set("TLS", GetParam().tls + ",tcp").set("NET_DEVICES", "lo");
    Victim first(options, Memory::allocated);
    Victim late(options, Memory::allocated);
    for (Victim *victim : {&first, &late}) {
        Endpoint &peer = sender().connect(victim->address, PEER);
        Key key(peer, victim->key);
        void *local = nullptr;
        EXPECT_EQ(is_shared_memory(), ucp_rkey_ptr(key, victim->region, &local) == UCS_OK);
        ASSERT_OK(ucp_atomic_add64(peer, 1, victim->region, key));
        ASSERT_OK(flush(peer).wait());
        settle();
        victim->kill();
        progress_until([&] { return peer.errors > 0; });
        EXPECT_EQ(peer.error, ucp_atomic_add64(peer, 1, victim->region, key));
    }
}

TEST_P(Failure, APeerThatIsAlreadyGoneIsReported)
{
    Victim victim(options, Memory::heap);
    victim.kill();
    Endpoint &watched = sender().connect(victim.address, PEER);
    progress_until([&] { return watched.errors > 0; });
    EXPECT_EQ("", log.take());

    EXPECT_EQ(UCS_ERR_UNREACHABLE,
              tag_send(sender().connect(victim.address), {nullptr, 0}, 1).wait());
    EXPECT_LOGGED("has exited");
}

TEST_P(Failure, ADeadSendersMessagesArriveWholeOrFail)
{
    Child child([&](const Channel &parent) {
        Node node(options);
        Endpoint &peer = node.connect(parent.receive(), PEER);
        Bytes small = pattern(100), large = pattern(MiB);
        REQUIRE_OK(tag_send(peer, small, 1).wait());
        Op tagged = tag_send(peer, large, 2);
        Op active = am_send(peer, 1, {nullptr, 0}, large);
        parent.await();
    });
    void *descriptor = nullptr;
    AmHandler keep   = [&](const ActiveMessage &message) {
        descriptor = message.data;
        return UCS_INPROGRESS;
    };
    set_handler(receiver(), 1, keep);
    child.send(receiver().address());
    progress_until([&] { return descriptor != nullptr; });
    child.kill();
    Bytes dest(MiB);
    EXPECT_NE(UCS_OK, tag_recv(receiver(), dest, 2).wait());
    EXPECT_NE(UCS_OK, am_recv_data(receiver(), descriptor, dest).wait());
    ASSERT_OK(tag_recv(receiver(), dest, 1).wait());
    EXPECT_TRUE(same(pattern(100), dest.data()));
}

TEST_P(Failure, WhatWasSentSurvivesACleanExit)
{
    constexpr size_t count = 50;
    Child child([&](const Channel &parent) {
        Node node(options);
        Endpoint &peer = node.connect(parent.receive());
        REQUIRE_OK(tag_send_sync(peer, {nullptr, 0}, count).wait());
        parent.await();
        for (size_t i = 0; i < count; i++) {
            REQUIRE_OK(tag_send(peer, pattern(40, i), i).wait());
        }
        ucp_ep_destroy(peer);
    });
    child.send(receiver().address());
    ASSERT_OK(tag_recv(receiver(), {nullptr, 0}, count).wait());
    settle();
    {
        Pause busy(receiver());
        child.notify();
        ASSERT_EQ(0, child.wait());
    }
    Bytes dest(40);
    for (size_t i = 0; i < count; i++) {
        ASSERT_OK(tag_recv(receiver(), dest, 0, ANY).wait());
        ASSERT_TRUE(same(pattern(40, i), dest));
    }
    settle();
}

TEST_P(Failure, AForkedChildsExitHarmsNothing)
{
    error_mode = PEER;
    warm_up();
    Region region(receiver(), 8, Memory::allocated);
    EXPECT_EQ(0, run_in_child([] {}));
    EXPECT_EQ(0, system("true"));
    ASSERT_OK(ucp_atomic_add64(ep(), 1, region.address(), Key(ep(), region)));
    ASSERT_OK(flush(ep()).wait());
    EXPECT_EQ(1u, region.load<uint64_t>());
    transfer(ep(), receiver(), MiB);
    EXPECT_EQ(0, ep().errors);
}
