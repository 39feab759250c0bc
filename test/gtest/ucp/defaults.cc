// What must hold with no setting at all: nothing lost, nothing out of order, nothing leaked.
#include "api_test.h"

#include <sim/transport.h>
#include <ucp/base/worker.h>

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <thread>

using namespace test;

constexpr auto NONE = UCP_ERR_HANDLING_MODE_NONE;
constexpr auto PEER = UCP_ERR_HANDLING_MODE_PEER;

class Defaults : public ApiTest
{
protected:
    static bool has_failed(ucp_ep_h ep)
    {
        return !contains(printed_by([&](FILE *stream) { ucp_ep_print_info(ep, stream); }),
                         "status: Success");
    }

    // Runs the worker's timers as if that much time had passed.
    static void pass_seconds(const Node &node, unsigned seconds)
    {
        static ucs_time_t passed = 0;
        for (unsigned i = 0; i < seconds; i++) {
            passed += UCS_SEC;
            node.worker->chores.ops.tick(&node.worker->chores, ucs_time_now() + passed);
        }
    }
};

UCP_INSTANTIATE(Defaults, two_workers);

TEST_P(Defaults, CompletedSendsArriveThoughTheirSenderOnlyExits)
{
    for (auto mode : {UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_MULTI}) {
        for (bool is_in_thread : {false, true}) {
            Bytes data = pattern(4000), dest(4000);
            Child source([&](const Channel &parent) {
                auto send = [&] {
                    static Node *volatile node; // so that it is no leak
                    node         = new Node(options.thread_mode(mode));
                    Endpoint &to = node->connect(parent.receive());
                    parent.send(node->address());
                    ASSERT_OK(tag_send(to, data, 1).wait());
                    parent.await();
                    uint64_t count = 1;
                    for (Op last;
                         (last = tag_send(to, data, 1)).done() || (last.abandon(), false);) {
                        count++;
                    }
                    parent.send_number(count);
                };
                is_in_thread ? std::thread(send).join() : send();
                exit(0);
            });
            Node sink(options);
            source.send(sink.address());
            Endpoint &back = sink.connect(source.receive(), PEER);
            ASSERT_OK(tag_recv(sink, dest, 1).wait());
            uint64_t count;
            {
                Pause busy(sink);
                source.notify();
                count = source.receive_number();
                usleep(100000);
            }
            Op unheard = tag_send(back, span_of(count), 2); // it would reset a closed socket
            for (uint64_t i = 1; i < count; i++) {
                ASSERT_OK(tag_recv(sink, dest, 1).wait());
            }
            unheard.wait();
            EXPECT_EQ(0, source.wait());
        }
    }
}

TEST_P(Defaults, AWorkersFlushReportsALossOnce)
{
    for (auto mode : {NONE, PEER}) {
        Child target([&](const Channel &parent) {
            Node node(options);
            Region region(node, 8, Memory::heap);
            parent.send(node.address());
            parent.send(region.packed_key());
            parent.send_number(region.address());
            parent.await();
            parent.notify();
            parent.await_without_progress();
        });
        Endpoint &ep = sender().connect(target.receive(), mode);
        Key key(ep, target.receive());
        uint64_t address = target.receive_number();
        ASSERT_OK(ucp_atomic_add64(ep, 1, address, key));
        ASSERT_OK(flush(sender()).wait());
        target.notify();
        target.await();

        ASSERT_OK(ucp_atomic_add64(ep, 1, address, key));
        settle();
        target.kill();
        progress_until([&] { return has_failed(ep); });
        settle();
        EXPECT_EQ(mode == NONE,
                  static_cast<bool>(contains(log.take(), "with operations unfinished")));
        flush_close(ep).wait();
        settle();
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, flush(sender()).wait());
        EXPECT_OK(flush(sender()).wait());
    }
}

// All that was sent has arrived by then, so that no packet fails by itself.
TEST_P(Defaults, WhatWaitsForAKilledPeerEndsWithoutErrorHandling)
{
    Bytes data                                  = pattern(4 * MiB);
    const std::function<Op(Endpoint &)> waits[] = {
        [&](Endpoint &ep) { return tag_send(ep, data, 2); },
        [&](Endpoint &ep) { return tag_send_sync(ep, Span(data.data(), 8), 2); },
        [&](Endpoint &ep) { return stream_recv(ep, data); }};

    for (const auto &start : waits) {
        Child peer([&](const Channel &parent) {
            Node node(options);
            Bytes dest(8);
            parent.send(node.address());
            ASSERT_OK(tag_recv(node, dest, 1).wait());
            parent.await();
        });
        Endpoint &ep = sender().connect(peer.receive(), NONE);
        ASSERT_OK(tag_send_sync(ep, Span(data.data(), 8), 1).wait());
        Op op = start(ep);
        settle();
        ASSERT_FALSE(op.done());
        peer.kill();
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, op.wait());
        flush_close(ep).wait();
        log.take();
    }
}

TEST_P(Defaults, APeerThatLeavesInOrderIsNoLoss)
{
    transfer(ep(), receiver());
    receiver().destroy_worker();
    progress_until([&] { return has_failed(ep()); });
    EXPECT_OK(flush(sender()).wait());
}

TEST_P(Defaults, TheFirstFlushTellsOfADeadWorker)
{
    Bytes address = receiver().address();
    receiver().destroy_worker();
    EXPECT_NE(UCS_OK, flush(sender().connect(address, PEER)).wait());
    EXPECT_NE(UCS_OK, flush(sender()).wait());
}

TEST_P(Defaults, NoKindOfMessageOvertakesAPutAcrossAFence)
{
    for (auto mode : {NONE, PEER}) {
        Endpoint &out = sender().connect(receiver().address(), mode);
        Endpoint &in  = receiver().connect(sender().address(), mode);
        Region region(receiver(), 4 * MiB, Memory::heap);
        Key key(out, region);
        for (unsigned round = 0; round < 12; round++) {
            const Bytes data = pattern(round % 4 == 0 ? 64 : 4 * MiB, round + 1);
            uint64_t word = 0, heard = 0;
            bool is_checked = false;
            auto check      = [&] {
                is_checked = true;
                EXPECT_TRUE(same(data, region.data)) << round;
            };
            AmHandler handler = [&](const ActiveMessage &) { return check(), UCS_OK; };
            set_handler(receiver(), 1, handler);
            Op recv = round % 3 == 1   ? tag_recv(receiver(), span_of(heard), 1)
                      : round % 3 == 2 ? stream_recv_all(in, span_of(heard))
                                       : Op();
            if (round % 3 != 0) {
                recv.then(check);
            }
            Op write = put(out, data, region.address(), key);
            ASSERT_OK(ucp_worker_fence(sender().worker));
            Op send = round % 3 == 1   ? tag_send(out, span_of(word), 1)
                      : round % 3 == 2 ? stream_send(out, span_of(word))
                                       : am_send(out, 1, {nullptr, 0}, span_of(word));
            progress_until([&] { return is_checked; });
            ASSERT_OK(write.wait());
            ASSERT_OK(send.wait());
        }
    }
}

TEST_P(Defaults, AForcedCloseWithNothingParkedEndsAtOnce)
{
    error_mode = PEER;
    warm_up();
    ucs_status_t in_handler = UCS_INPROGRESS;
    reverse_ep().on_error   = [&] { in_handler = force_close(reverse_ep()).status(); };
    EXPECT_OK(force_close(ep()).status());
    progress_until([&] { return reverse_ep().errors > 0; });
    EXPECT_OK(in_handler);
}

TEST_P(Defaults, UserDataIsTheHandlersArgument)
{
    static void *seen;
    int user_data, other;
    Bytes address          = receiver().address();
    ucp_ep_params_t params = address_params(address.data());
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                         UCP_EP_PARAM_FIELD_USER_DATA;
    params.err_mode    = PEER;
    params.err_handler = {[](void *arg, ucp_ep_h, ucs_status_t) { seen = arg; }, &other};
    params.user_data   = &user_data;
    seen               = nullptr;
    ucp_ep_h ep;
    ASSERT_OK(ucp_ep_create(sender().worker, &params, &ep));
    transfer(ep, receiver());
    receiver().destroy_worker();
    progress_until([&] { return seen != nullptr; });
    EXPECT_EQ(&user_data, seen);
}

TEST_P(Defaults, EveryReleasesUnknownMemoryTypeIsServed)
{
    for (int type : {5, 6, 9, 10}) {
        Param hinted       = Param().with(UCP_OP_ATTR_FIELD_MEMORY_TYPE);
        hinted.memory_type = static_cast<ucs_memory_type_t>(type);
        Bytes data         = pattern(100, type), dest(100);
        ASSERT_OK(tag_send(ep(), data, 1, hinted).wait());
        ASSERT_OK(tag_recv(receiver(), dest, 1, EXACT, hinted).wait());
        EXPECT_TRUE(same(data, dest));
    }
}

TEST_P(Defaults, AnAllocationTakesItsHintedAddressOnlyIfThatIsFree)
{
    void *place = mmap(nullptr, 4 * MiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *hint  = static_cast<char *>(place) + MiB;
    Node &node  = sender();
    EXPECT_NE(hint, Region(node, map_params(hint, 8192, UCP_MEM_MAP_ALLOCATE)).data);
    munmap(hint, MiB);
    EXPECT_EQ(hint, Region(node, map_params(hint, 8192, UCP_MEM_MAP_ALLOCATE)).data);
    munmap(place, MiB);
    munmap(static_cast<char *>(hint) + MiB, 2 * MiB);
}

TEST_P(Defaults, EndpointsToItselfWithNoLoopbackPairUp)
{
    Bytes address          = sender().address();
    ucp_ep_params_t params = address_params(address.data());
    params.field_mask |= UCP_EP_PARAM_FIELD_FLAGS;
    params.flags    = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
    Endpoint &first = sender().create_endpoint(params, NONE);
    Bytes there = pattern(MiB, 1), back = pattern(100, 2), heard(MiB), answer(100);
    Op send          = stream_send(first, there);
    Op listen        = stream_recv_all(first, answer);
    Endpoint &second = sender().create_endpoint(params, NONE);
    ASSERT_OK(stream_recv_all(second, heard).wait());
    ASSERT_OK(stream_send(second, back).wait());
    ASSERT_OK(listen.wait());
    ASSERT_OK(send.wait());
    EXPECT_TRUE(same(there, heard));
    EXPECT_TRUE(same(back, answer));
}

TEST_P(Defaults, AWorkersOwnKeyWritesNothingAfterTheUnmap)
{
    Endpoint &self = sender().connect(sender().address());
    uint64_t word = 0, one = 1;
    Region region(sender(), map_params(&word, sizeof(word)));
    Key key(self, region);
    Bytes packed = region.packed_key();
    region.unmap();
    Key late(self, packed);
    for (ucp_rkey_h stale : {ucp_rkey_h{key}, ucp_rkey_h{late}}) {
        ucs_status_t status =
            put(self, span_of(one), reinterpret_cast<uintptr_t>(&word), stale).wait();
        EXPECT_TRUE(status != UCS_OK || flush(self).wait() != UCS_OK);
        EXPECT_EQ(0u, word);
    }
    log.take();
}

TEST_P(Defaults, AScatterGatherPutIsOnePutForEachElement)
{
    Region heap(receiver(), MiB, Memory::heap), allocated(receiver(), MiB, Memory::allocated);
    Key heap_key(ep(), heap), allocated_key(ep(), allocated);
    Bytes data[]         = {pattern(8, 1), pattern(MiB - 8, 2), {}, pattern(5000, 3)};
    void *buffers[]      = {data[0].data(), data[1].data(), nullptr, data[3].data()};
    size_t lengths[]     = {8, MiB - 8, 0, 5000};
    uint64_t addresses[] = {heap.address(), heap.address(8), heap.address(), allocated.address(1)};
    ucp_rkey_h keys[]    = {heap_key, heap_key, heap_key, allocated_key};
    ucp_dt_local_sgl_t local   = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                  buffers, lengths};
    ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                      UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                                      UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                  addresses, lengths, keys};
    auto put_list              = [&](size_t count, size_t remote_count,
                        uint64_t address = UCP_REMOTE_ADDR_INVALID) {
        Param param = Param().with(UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                                                UCP_OP_ATTR_FIELD_REMOTE_COUNT);
        param.remote_datatype = ucp_dt_make_sgl();
        param.remote          = &remote;
        param.remote_count    = remote_count;
        return put(ep(), {&local, count, ucp_dt_make_sgl()}, address, UCP_RKEY_INVALID, param)
            .wait();
    };

    EXPECT_EQ(UCS_ERR_INVALID_PARAM, put_list(4, 3));
    EXPECT_LOGGED("the same count");
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, put_list(4, 4, heap.address()));
    EXPECT_LOGGED("UCP_REMOTE_ADDR_INVALID");
    addresses[3] += MiB;
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, put_list(4, 4));
    EXPECT_LOGGED("outside");
    addresses[3] -= MiB;
    EXPECT_OK(put_list(0, 0));
    ASSERT_OK(flush(ep()).wait());
    EXPECT_TRUE(same(Bytes(MiB), heap.data));

    ASSERT_OK(put_list(4, 4));
    ASSERT_OK(flush(ep()).wait());
    EXPECT_TRUE(same(data[0], heap.data));
    EXPECT_TRUE(same(data[1], heap.data + 8));
    EXPECT_TRUE(same(data[3], allocated.data + 1));
}

TEST_P(Defaults, AReplyEndpointOutlivesItsPeerButNotForEver)
{
    std::vector<ucp_ep_h> kept;
    AmHandler keep = [&](const ActiveMessage &message) {
        return kept.push_back(message.param.reply_ep), UCS_OK;
    };
    set_handler(receiver(), 1, keep);
    receiver().worker->departed_eps.limit = 2;
    for (size_t i = 1; i <= 4; i++) {
        Node client(options);
        Endpoint &ep = client.connect(receiver().address());
        ASSERT_OK(
            am_send(ep, 1, {nullptr, 0}, {nullptr, 0}, Param().with_flags(UCP_AM_SEND_FLAG_REPLY))
                .wait());
        progress_until([&] { return kept.size() == i; });
        ASSERT_OK(flush_close(ep).wait());
        progress_until([&] { return receiver().worker->conn_ids.count == 0; });
    }
    EXPECT_EQ(2u, receiver().worker->departed_eps.count);
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, am_send(kept[3], 1, {nullptr, 0}, {nullptr, 0}).wait());
    EXPECT_OK(flush_close(kept[3]).wait());
    EXPECT_EQ(1u, receiver().worker->departed_eps.count);
}

TEST_P(Defaults, PoolsShrinkAfterABurst)
{
    const size_t count         = 20000;
    const ucp_worker_t *worker = receiver().worker;
    uint64_t word              = 0;
    Ops ops;
    for (size_t i = 0; i < count; i++) {
        ops.push_back(tag_recv(receiver(), span_of(word), 1));
    }
    EXPECT_GE(worker->requests.capacity, count);
    for (size_t i = 0; i < 2 * count; i++) {
        ASSERT_OK(tag_send(ep(), span_of(count), 1).wait());
    }
    ASSERT_OK(wait_all(ops));
    transfer(ep(), receiver(), 8);
    EXPECT_GE(worker->desc_pools[0].capacity, count - 1);
    ucp_tag_recv_info_t info;
    while (ucp_tag_probe_nb(receiver().worker, 0, ANY, 0, &info) != nullptr) {
        ASSERT_OK(tag_recv(receiver(), span_of(word), 0, ANY).wait());
    }
    pass_seconds(receiver(), 3);
    EXPECT_LT(worker->requests.capacity, count / 4);
    EXPECT_LT(worker->desc_pools[0].capacity, count / 4);
}

TEST_P(Defaults, AForkedChildsCleanUpLeavesItsParentsTrafficAlone)
{
    error_mode = PEER;
    warm_up();
    Bytes data = pattern(100), dest(100);
    ASSERT_OK(tag_send(reverse_ep(), data, 1).wait());
    Pause unread(sender());
    EXPECT_EQ(0, run_in_child([&] {
                  EXPECT_EQ(0u, ucp_worker_progress(sender().worker));
                  EXPECT_OK(flush(sender()).status());
                  EXPECT_OK(force_close(ep()).status());
                  ucp_worker_destroy(sender().worker);
              }));
    sender().paused = false;
    ASSERT_OK(tag_recv(sender(), dest, 1).wait());
    EXPECT_TRUE(same(data, dest));
    transfer(ep(), receiver(), MiB);
    EXPECT_EQ(0, ep().errors + reverse_ep().errors);
}

TEST_P(Defaults, ALongWaitCanBeReadFromOutside)
{
    auto listed = [] {
        std::string text;
        for (const std::string &fd : list_directory("/proc/self/fd")) {
            char target[64] = "";
            if (readlink(("/proc/self/fd/" + fd).c_str(), target, sizeof(target) - 1) > 0 &&
                strstr(target, "laneway-waiting") != nullptr) {
                std::getline(std::ifstream("/proc/self/fd/" + fd), text, '\0');
            }
        }
        return text;
    };
    Bytes data = pattern(MiB), dest(MiB);
    Op send = tag_send(ep(), data, 1), unmatched = tag_recv(sender(), dest, 0xabc);
    await_message(receiver(), 1, false);
    EXPECT_EQ("", listed());
    pass_seconds(sender(), 16);
    EXPECT_TRUE(contains(listed(), "RTS sent, 1048576 bytes, process " + std::to_string(getpid())));
    EXPECT_TRUE(contains(listed(), "it has not received this"));
    EXPECT_TRUE(contains(listed(), "nothing has matched tag 0xabc"));

    ucp_request_cancel(sender().worker, unmatched.request());
    ASSERT_OK(tag_recv(receiver(), dest, 1).wait());
    ASSERT_OK(send.wait());
    pass_seconds(sender(), 6);
    EXPECT_EQ("", listed());
}

TEST(FormerPeers, TheDeadAreForgottenAndTheLivingStillPair)
{
    sim_reset(1);
    NodeOptions options = NodeOptions().set("TLS", "sim").set("NET_DEVICES", "sim0");
    Node node(options), regular(options);
    auto visit = [&](Node &peer) {
        Endpoint &out = node.connect(peer.address(), PEER);
        Endpoint &in  = peer.connect(node.address(), PEER);
        Bytes sent    = pattern(8), received(8);
        REQUIRE_OK(stream_send(out, sent).wait());
        REQUIRE_OK(stream_recv_all(in, received).wait());
        REQUIRE_OK(force_close(out).wait());
        REQUIRE_OK(force_close(in).wait());
        while (progress() > 0) {
        }
        node.forget(out);
    };

    visit(regular);
    for (int i = 0; i < 2500; i++) {
        Node passer(node, options);
        visit(passer);
    }
    EXPECT_LT(node.worker->peers.num_keys, 1100u);
    visit(regular);
}
