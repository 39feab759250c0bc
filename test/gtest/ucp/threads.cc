// Threads on one worker, and on a worker each. A program of its own, for ThreadSanitizer's build.
#include "api_test.h"

#include <ucs/net/socket.h>

#include <deque>
#include <mutex>

using namespace test;

class Threads : public ApiTest
{
protected:
    static constexpr unsigned COUNT = 4;

    Threads()
    {
        options.context.field_mask |= UCP_PARAM_FIELD_MT_WORKERS_SHARED;
        options.context.mt_workers_shared = 1;
        options.context.features |= UCP_FEATURE_WAKEUP;
    }

    static void in_threads(const std::function<void(unsigned)> &body)
    {
        std::vector<std::thread> threads;
        for (unsigned i = 0; i < COUNT; i++) {
            threads.emplace_back([&body, i] {
                try {
                    body(i);
                } catch (const std::exception &error) {
                    ADD_FAILURE() << "thread " << i << ": " << error.what();
                }
            });
        }
        for (std::thread &thread : threads) {
            thread.join();
        }
    }

    static void both(const Op &first, const Op &second)
    {
        REQUIRE_OK(first.wait());
        REQUIRE_OK(second.wait());
    }

    void use_two_sided(unsigned id, ucp_ep_h out, ucp_ep_h in, const Bytes &data)
    {
        Bytes dest(data.size());
        both(tag_send(ep(), data, id), tag_recv(receiver(), dest, id));
        REQUIRE(same(data, dest));

        Buffer generic(Layout::generic, Bytes(data.size()));
        Op send = tag_send_sync(ep(), data, id);
        both(tag_msg_recv(receiver(), generic, await_message(receiver(), id, true)), send);
        REQUIRE(same(data, generic.contents()));

        Op canceled = tag_recv(receiver(), dest, id);
        ucp_request_cancel(receiver().worker, canceled.request());
        REQUIRE(canceled.wait() == UCS_ERR_CANCELED);

        std::atomic<void *> kept{nullptr};
        static thread_local AmHandler keep;
        keep = [&kept](const ActiveMessage &message) {
            kept = message.data;
            return UCS_INPROGRESS;
        };
        set_handler(receiver(), id, keep, UCP_AM_FLAG_PERSISTENT_DATA);
        send = am_send(ep(), id, span_of(id), data);
        progress_until([&] { return kept != nullptr; });
        dest.assign(dest.size(), 0);
        both(am_recv_data(receiver(), kept, dest), send);
        REQUIRE(same(data, dest));

        dest.assign(dest.size(), 0);
        both(stream_send(out, data), stream_recv_all(in, dest));
        REQUIRE(same(data, dest));
    }

    void use_one_sided(const Bytes &data, Memory kind)
    {
        Region region(receiver(), data.size(), kind);
        Key key(ep(), region);
        Bytes dest(data.size());
        Op written = put(ep(), data, region.address(), key);
        both(kind == Memory::heap ? flush(sender()) : flush(ep()), written);
        worker_info(receiver()); // takes the target's lock, which a thread checker needs to see
        REQUIRE(same(data, region.data));
        REQUIRE_OK(ucp_worker_fence(sender().worker));
        REQUIRE_OK(get(ep(), dest, region.address(), key).wait());
        worker_info(receiver());
        REQUIRE(same(data, dest));
    }
};

UCP_INSTANTIATE(Threads, any);

TEST_P(Threads, ShareOneWorkerForEveryFeature)
{
    constexpr unsigned rounds = 12;
    options.thread_mode(UCS_THREAD_MODE_MULTI);
    reverse_ep();
    Region counter(receiver(), 8, Memory::heap);
    Key key(ep(), counter);
    Bytes addresses[] = {receiver().address(), sender().address()};
    std::mutex pairing;

    in_threads([&](unsigned id) {
        for (unsigned round = 0; round < rounds; round++) {
            ucp_ep_h out = nullptr, in = nullptr;
            {
                std::lock_guard<std::mutex> in_step(pairing); // endpoints pair by their order
                out = sender().connect(addresses[0]);
                in  = is_self() ? out : receiver().connect(addresses[1]);
            }
            Bytes data = pattern(size_t{8} << (round * 3 + id) % 17, round * COUNT + id);
            use_two_sided(id, out, in, data);
            use_one_sided(data, round % 2 ? Memory::heap : Memory::allocated);
            uint64_t old = 0;
            REQUIRE_OK(ucp_atomic_add64(ep(), 1, counter.address(), key));
            REQUIRE_OK(
                atomic_op(ep(), UCP_ATOMIC_OP_ADD, 1, 8, &old, counter.address(), key).wait());
            REQUIRE_OK(ucp_worker_signal(sender().worker));
            ucp_worker_arm(sender().worker);
            REQUIRE(!ep().transports().empty());
            REQUIRE_OK(flush_close(out).wait());
            REQUIRE(is_self() || flush_close(in).wait() == UCS_OK);
        }
    });
    ASSERT_OK(flush(ep()).wait());
    EXPECT_EQ(2 * COUNT * rounds, counter.load<uint64_t>());
}

TEST_P(Threads, WorkOfOneEndsTheSleepOfAnother)
{
    options.thread_mode(UCS_THREAD_MODE_MULTI);
    warm_up();
    std::atomic<bool> stop{false};
    std::deque<std::thread> sleepers;
    for (Node *node : {&sender(), &receiver()}) {
        sleepers.emplace_back([&stop, node] {
            while (!stop) {
                if (ucp_worker_progress(node->worker) == 0) {
                    EXPECT_OK(ucp_worker_wait(node->worker));
                }
            }
            ucp_worker_signal(node->worker); // for a second sleeper on the same worker
        });
    }
    {
        Pause pauses[] = {Pause(sender()), Pause(receiver())};
        in_threads([&](unsigned id) {
            for (size_t size = 1; size <= MiB; size *= 4) {
                Bytes data = pattern(size, id), dest(size);
                both(tag_send_sync(ep(), data, id), tag_recv(receiver(), dest, id));
                REQUIRE(same(data, dest));
            }
        });
    }
    stop = true;
    ucp_worker_signal(sender().worker);
    ucp_worker_signal(receiver().worker);
    for (std::thread &sleeper : sleepers) {
        sleeper.join();
    }
}

TEST_P(Threads, MayEachHaveAWorkerOfOneContext)
{
    ucp_context_h context = sender().context;
    in_threads([&](unsigned id) {
        for (int round = 0; round < 10; round++) {
            ucp_worker_h worker;
            ucp_address_t *address;
            ucp_ep_h self;
            size_t length;
            REQUIRE_OK(ucp_worker_create(context, &options.worker, &worker));
            REQUIRE_OK(ucp_worker_get_address(worker, &address, &length));
            ucp_ep_params_t params = address_params(address);
            REQUIRE_OK(ucp_ep_create(worker, &params, &self));
            Region region(sender(), 8, Memory::allocated);
            REQUIRE_OK(ucp_atomic_add64(self, id + 1, region.address(), Key(self, region)));
            REQUIRE_OK(ucp_worker_flush(worker));
            REQUIRE(region.load<uint64_t>() == id + 1);
            ucp_worker_release_address(worker, address);
            ucp_worker_destroy(worker);
        }
    });
}

class ThreadedServer : public Threads
{
};

UCP_INSTANTIATE(ThreadedServer, two_workers);

TEST_P(ThreadedServer, AcceptsClientsFromAnyThread)
{
    options.thread_mode(UCS_THREAD_MODE_MULTI);
    static std::atomic<unsigned> accepted;
    sockaddr_in address          = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                        UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
                                    {reinterpret_cast<sockaddr *>(&address), sizeof(address)}};
    params.accept_handler.cb     = [](ucp_ep_h, void *) { accepted++; };
    ucp_listener_h listener;
    ucp_listener_attr_t attr = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ASSERT_OK(ucp_listener_create(receiver().worker, &params, &listener));
    ASSERT_OK(ucp_listener_query(listener, &attr));
    ucp_worker_h worker = sender().worker;
    accepted            = 0;
    in_threads([&](unsigned id) {
        ucp_ep_params_t client = {UCP_EP_PARAM_FIELD_SOCK_ADDR};
        client.sockaddr        = {reinterpret_cast<sockaddr *>(&attr.sockaddr), sizeof(address)};
        for (int round = 0; round < 5; round++) {
            ucp_ep_h out;
            Bytes data = pattern(100, id), dest(100);
            REQUIRE_OK(ucp_ep_create(worker, &client, &out));
            both(tag_send(out, data, id), tag_recv(receiver(), dest, id));
            REQUIRE(same(data, dest));
            REQUIRE_OK(flush_close(out).wait());
        }
    });
    ucp_listener_destroy(listener);
    EXPECT_EQ(5 * COUNT, accepted);
}

// The word is the caller's again once the unmap returns, whatever the worker's thread was doing.
TEST_P(Threads, AnUnmapWaitsForAPeersWriteInAnotherThread)
{
    if (GetParam().name == "env" || is_self()) {
        GTEST_SKIP() << "only messages from another worker are meant";
    }
    options.thread_mode(UCS_THREAD_MODE_MULTI);
    warm_up();
    Background serving(receiver());
    for (int round = 0; round < 100; round++) {
        uint64_t word = 0;
        Region region(receiver(), map_params(&word, sizeof(word)));
        Key key(ep(), region);
        uint64_t address = region.address();
        for (int i = 0; i < 200; i++) {
            ASSERT_OK(ucp_atomic_add64(ep(), 1, address, key));
        }
        progress_until([&] { return __atomic_load_n(&word, __ATOMIC_RELAXED) > 0; });
        region.unmap();
        uint64_t at_unmap = word;
        flush(ep()).wait();
        ASSERT_EQ(at_unmap, word);
    }
    log.take(); // of the refused ones
}

TEST_P(Threads, ARequestCanBeQueriedWhileACallbackWaitsForTheCaller)
{
    options.thread_mode(UCS_THREAD_MODE_MULTI);
    Bytes data(8), first(8), second(8);
    Op waiting = tag_recv(receiver(), first, 1), ending = tag_recv(receiver(), second, 2);
    char text[128]          = "";
    ucp_request_attr_t attr = {};

    attr.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE |
                      UCP_REQUEST_ATTR_FIELD_MEM_TYPE;
    attr.debug_string      = text;
    attr.debug_string_size = sizeof(text);
    ending.then([&] { std::thread([&] { ucp_request_query(waiting.request(), &attr); }).join(); });
    both(tag_send(ep(), data, 2), ending);
    EXPECT_TRUE(contains(text, "receive posted"));
    both(tag_send(ep(), data, 1), waiting);
}
