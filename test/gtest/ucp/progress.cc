// One side computes, and never calls progress. What stock UCX finishes meanwhile must finish.
#include "api_test.h"

#include <memory>

using namespace test;

namespace
{

struct Shape {
    ucp_err_handling_mode_t error_mode;
    ucs_thread_mode_t thread_mode;
    size_t peers;
    bool is_used;
};

void PrintTo(const Shape &shape, std::ostream *stream)
{
    *stream << "error mode " << shape.error_mode << ", thread mode " << shape.thread_mode << ", "
            << shape.peers << " peers, " << (shape.is_used ? "used" : "new");
}

std::vector<Shape> shapes()
{
    std::vector<Shape> all;
    for (auto errors :
         {UCP_ERR_HANDLING_MODE_NONE, UCP_ERR_HANDLING_MODE_PEER, UCP_ERR_HANDLING_MODE_FAILOVER}) {
        for (auto threads : {UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_MULTI}) {
            for (bool is_used : {false, true}) {
                all.push_back({errors, threads, 1, is_used});
                all.push_back({errors, threads, 100, is_used});
            }
        }
    }
    return all;
}

constexpr size_t STOCK_THRESHOLD = 256 * KiB; // below it, stock buffers a blocking send

} // namespace

class Progress : public testing::TestWithParam<Shape>
{
protected:
    void start(const char *transports)
    {
        if (strcmp(transports, "sm") == 0 && !cross_memory_works()) {
            GTEST_SKIP() << "this host denies cross-memory copies";
        }
        NodeOptions options =
            NodeOptions().set("TLS", transports).thread_mode(GetParam().thread_mode);
        if (strcmp(transports, "tcp") == 0) {
            options.set("NET_DEVICES", "lo");
        }
        center = std::make_unique<Node>(options);
        for (size_t i = 0; i < GetParam().peers; i++) {
            peers.push_back(std::make_unique<Node>(*center, options));
        }
    }

    void TearDown() override
    {
        peers.clear();
        EXPECT_EQ("", log.take());
    }

    std::vector<size_t> sizes(size_t most) const
    {
        std::vector<size_t> all = {1, 20 * KiB, std::min(most, 300 * KiB)};
        if (GetParam().peers == 1) {
            all.insert(all.end(), {100, 2 * KiB, 9 * KiB, 32 * KiB - 1, 32 * KiB,
                                   std::min(most, 100 * KiB), most});
        }
        return all;
    }

    // An endpoint to each peer, which stays idle from here on.
    std::vector<ucp_ep_h> connect()
    {
        std::vector<ucp_ep_h> eps;
        center->paused = false;
        for (auto &peer : peers) {
            peer->paused = true;
        }
        for (auto &peer : peers) {
            eps.push_back(center->connect(peer->address(), GetParam().error_mode));
            peer->paused = !GetParam().is_used;
            if (GetParam().is_used) {
                UcpTest::transfer(eps.back(), *peer);
            }
            peer->paused = true;
        }
        return eps;
    }

    void receive_at_each_peer(const Bytes &data)
    {
        for (auto &peer : peers) {
            Bytes dest(data.size());
            peer->paused = false;
            ASSERT_OK(tag_recv(*peer, dest, 1).wait()) << data.size();
            ASSERT_TRUE(same(data, dest));
            peer->paused = true;
        }
    }

    void wake_all()
    {
        center->paused = false;
        for (auto &peer : peers) {
            peer->paused = false;
        }
    }

    void receive_while_the_sender_is_idle(size_t most)
    {
        for (size_t size : sizes(most)) {
            Bytes data = pattern(size);
            Ops sends;
            for (ucp_ep_h ep : connect()) {
                sends.push_back(tag_send(ep, data, 1));
            }
            center->paused = true;
            receive_at_each_peer(data);
            wake_all();
            ASSERT_OK(wait_all(sends));
        }
    }

    Log log;
    std::unique_ptr<Node> center;
    std::vector<std::unique_ptr<Node>> peers;
};

INSTANTIATE_TEST_SUITE_P(, Progress, testing::ValuesIn(shapes()));

TEST_P(Progress, PutsAndGetsNeedNothingOfTheTarget)
{
    start("sm");
    for (size_t size : IsSkipped() ? std::vector<size_t>{} : sizes(4 * MiB)) {
        std::vector<ucp_ep_h> eps = connect();
        for (size_t i = 0; i < eps.size(); i++) {
            Region region(*peers[i], size, Memory::heap);
            Key key(eps[i], region);
            Bytes data = pattern(size, i + 1), back(size);
            ASSERT_OK(put(eps[i], data, region.address(), key).wait()) << size;
            ASSERT_OK(flush(eps[i]).wait()) << size;
            ASSERT_TRUE(same(data, region.data));
            ASSERT_OK(get(eps[i], back, region.address(), key).wait()) << size;
            ASSERT_TRUE(same(data, back));
        }
    }
}

TEST_P(Progress, ABlockingSendToEachPeerNeedsNothingOfThem)
{
    start("sm");
    for (size_t size : IsSkipped() ? std::vector<size_t>{} : sizes(STOCK_THRESHOLD - 1)) {
        Bytes data = pattern(size);
        for (ucp_ep_h ep : connect()) {
            ASSERT_OK(tag_send(ep, data, 1, Param().with(UCP_OP_ATTR_FLAG_FAST_CMPL)).wait())
                << size;
        }
        center->paused = true;
        receive_at_each_peer(data);
    }
}

TEST_P(Progress, AReceiveNeedsNothingOfItsSender)
{
    start("sm");
    if (!IsSkipped()) {
        receive_while_the_sender_is_idle(4 * MiB);
    }
}

TEST_P(Progress, WhatASocketHasRoomForLeaves)
{
    start("tcp");
    receive_while_the_sender_is_idle(32 * KiB);
}
