// The limits on memory, each tried in a process whose address space and processor time are capped.
// A cost that grew with the square of the job would meet the second cap. Public API only.
#include <common/child.h>
#include <common/fixture.h>

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

namespace test
{
namespace
{

constexpr size_t MILLION = 1000000;
constexpr ucp_tag_t TAG  = 1;

size_t heap_bytes()
{
    return mallinfo2().uordblks + mallinfo2().hblkhd;
}

// Leaves this process `room` more bytes. False where that has no effect, as under qemu-user.
bool cap_resources(size_t room)
{
    size_t pages = 0;

    std::ifstream("/proc/self/statm") >> pages;
    const rlim_t bytes  = pages * getpagesize() + room;
    const rlimit memory = {bytes, bytes}, time = {patience(), patience()};
    REQUIRE(setrlimit(RLIMIT_AS, &memory) == 0 && setrlimit(RLIMIT_CPU, &time) == 0);
    return mmap(nullptr, 2 * room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED;
}

// Counts operations, where an Op for each would take more memory than the library does.
struct Tally {
    Tally()
    {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
        param.user_data = this;
        param.cb.send   = [](void *request, ucs_status_t status, void *self) {
            static_cast<Tally *>(self)->end(status);
            ucp_request_free(request);
        };
    }

    void end(ucs_status_t status)
    {
        done++;
        failed += status != UCS_OK;
    }

    void add(ucs_status_ptr_t result)
    {
        started++;
        if (!UCS_PTR_IS_PTR(result)) {
            end(UCS_PTR_RAW_STATUS(result));
        }
    }

    size_t wait() const
    {
        progress_until([&] { return done == started; });
        return failed;
    }

    Param param;
    size_t started = 0;
    size_t done    = 0;
    size_t failed  = 0;
};

class Capped : public UcpTest
{
protected:
    void SetUp() override
    {
#ifdef __SANITIZE_ADDRESS__
        GTEST_SKIP() << "ASan's allocator takes no notice of a cap";
#endif
        if (run_in_child([] { _exit(cap_resources(MiB) ? 0 : 1); }) != 0) {
            GTEST_SKIP() << "RLIMIT_AS has no effect here";
        }
        UcpTest::SetUp();
    }

    // Returns what the library has logged.
    std::string run_with_room(size_t room, const std::function<void()> &body)
    {
        CapturedOutput log;

        EXPECT_EQ(0, run_in_child([&] {
                      transfer(ep(), receiver());
                      transfer(reverse_ep(), sender());
                      REQUIRE(cap_resources(room));
                      body();
                  }));
        return log.text();
    }

    // Takes a job to a tenth of `size` and then to all of it. Returns the bytes of heap for each
    // unit.
    static size_t grow_tenfold(size_t size, const std::function<void(size_t, size_t)> &grow)
    {
        size_t before = heap_bytes();
        grow(0, size / 10);
        size_t tenth = heap_bytes() - before;
        grow(size / 10, size);
        size_t all = heap_bytes() - before;
        EXPECT_LE(all, 11 * tenth + MiB);
        return all / size;
    }

    // Message i has tag i << 32 and holds words[i].
    void make_words(size_t count)
    {
        words.resize(count);
        fill_pattern(words.data(), count * sizeof(uint64_t), 1);
    }

    ucs_status_ptr_t send_word(size_t i)
    {
        return ucp_tag_send_nbx(ep(), &words[i], sizeof(uint64_t), i << 32, &sends.param);
    }

    void receive_into(Span dest, ucp_tag_t tag, ucp_tag_t mask)
    {
        REQUIRE_OK(wait_request(
            ucp_tag_recv_nbx(receiver().worker, dest.buffer, dest.count, tag, mask, &plain)));
    }

    void receive_words(size_t count)
    {
        for (uint64_t i = 0, word = 0; i < count; i++) {
            receive_into(span_of(word), 0, ANY);
            REQUIRE(word == words[i]);
        }
    }

    const Param plain;
    std::vector<uint64_t> words;
    Tally sends;
};

UCP_INSTANTIATE(Capped, two_workers);

TEST_P(Capped, AMillionUnexpectedMessagesCostAHeaderEachAndItIsUsedAgain)
{
    make_words(MILLION);
    auto pile_up = [&](size_t from, size_t to) {
        for (size_t i = from; i < to; i++) {
            sends.add(send_word(i));
            REQUIRE(i % 1000 != 0 || sends.wait() == 0);
        }
        transfer(ep(), receiver()); // from behind the pile
    };
    EXPECT_EQ("", run_with_room(384 * MiB, [&] {
                  EXPECT_LE(grow_tenfold(MILLION, pile_up), 200u);
                  size_t full = heap_bytes();
                  receive_words(MILLION);
                  pile_up(0, MILLION);
                  EXPECT_LE(heap_bytes(), full + MiB);
              }));
}

TEST_P(Capped, AMillionSendsMayWaitForABusyReceiver)
{
    make_words(MILLION);
    EXPECT_EQ("", run_with_room(768 * MiB, [&] {
                  receiver().paused = true;
                  size_t before     = heap_bytes();
                  for (size_t i = 0; i < MILLION; i++) {
                      sends.add(send_word(i));
                  }
                  EXPECT_LT(sends.done, MILLION / 2);
                  EXPECT_LE(heap_bytes() - before, 512 * (MILLION - sends.done));
                  receiver().paused = false;
                  receive_words(MILLION);
                  EXPECT_EQ(0u, sends.wait());
              }));
}

TEST_P(Capped, AMillionReceivesMayBePosted)
{
    make_words(MILLION);
    std::vector<uint64_t> got(MILLION);
    auto post = [&](size_t from, size_t to) {
        for (size_t i = from; i < to; i++) {
            void *request = ucp_tag_recv_nbx(receiver().worker, &got[i], 8, i << 32, EXACT, &plain);
            REQUIRE(UCS_PTR_IS_PTR(request));
            ucp_request_free(request);
        }
    };
    EXPECT_EQ("", run_with_room(768 * MiB, [&] {
                  EXPECT_LE(grow_tenfold(MILLION, post), 512u);
                  for (size_t i = MILLION; i-- > 0;) {
                      sends.add(send_word(i));
                      REQUIRE(i % 1000 != 0 || sends.wait() == 0);
                  }
                  transfer(ep(), receiver());
                  EXPECT_TRUE(words == got);
              }));
}

TEST_P(Capped, ASendWithNoMemoryIsRefusedAndThoseBeforeItArrive)
{
    make_words(2 * MILLION);
    EXPECT_EQ("", run_with_room(64 * MiB, [&] {
                  Bytes for_the_receiver(32 * MiB);
                  ucs_status_ptr_t result;
                  while (!UCS_PTR_IS_ERR(result = send_word(sends.started))) {
                      sends.add(result);
                      REQUIRE(sends.started < words.size());
                  }
                  for_the_receiver = Bytes();
                  EXPECT_EQ(UCS_ERR_NO_MEMORY, UCS_PTR_STATUS(result));
                  receive_words(sends.started);
                  EXPECT_EQ(0u, sends.wait());
              }));
}

// The default of UCX_MAX_UNEXPECTED follows from the cap.
TEST_P(Capped, TaggedMessagesBeyondTheMemoryWaitAtTheSender)
{
    constexpr size_t room = 320 * MiB, size = 8000, count = 2 * room / size;
    const Bytes data = pattern(size + count);
    Bytes dest(size);
    EXPECT_EQ("", run_with_room(room, [&] {
                  for (size_t i = 0; i < count; i++) {
                      sends.add(ucp_tag_send_nbx(ep(), &data[i], size, TAG, &sends.param));
                      progress();
                  }
                  transfer(ep(), receiver());
                  EXPECT_LT(sends.done, count / 2);
                  for (size_t i = 0; i < count; i++) {
                      receive_into(dest, TAG, EXACT);
                      REQUIRE(memcmp(dest.data(), &data[i], size) == 0);
                  }
                  EXPECT_EQ(0u, sends.wait());
              }));
}

TEST_P(Capped, AStreamBeyondTheMemoryWaitsAtTheSender)
{
    constexpr size_t room = 320 * MiB, count = 2 * room / MiB;
    const Bytes data = pattern(MiB + count);
    Bytes dest(MiB);
    EXPECT_EQ("", run_with_room(room, [&] {
                  for (size_t i = 0; i < count; i++) {
                      sends.add(ucp_stream_send_nbx(ep(), &data[i], MiB, &sends.param));
                  }
                  settle();
                  transfer(ep(), receiver());
                  EXPECT_LT(sends.done, count / 2);
                  for (size_t i = 0; i < count; i++) {
                      REQUIRE_OK(stream_recv_all(reverse_ep(), dest).wait());
                      REQUIRE(memcmp(dest.data(), &data[i], MiB) == 0);
                  }
                  EXPECT_EQ(0u, sends.wait());
              }));
}

TEST_P(Capped, AHandlerThatKeepsMoreThanTheMemoryLosesThatConnectionAlone)
{
    const Bytes data = pattern(4 * MiB);
    std::vector<void *> kept;
    ucp_am_handler_param_t handler = {
        UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
            UCP_AM_HANDLER_PARAM_FIELD_ARG,
        1, 0,
        [](void *list, const void *, size_t, void *bytes, size_t, const ucp_am_recv_param_t *) {
            static_cast<std::vector<void *> *>(list)->push_back(bytes);
            return UCS_INPROGRESS;
        },
        &kept};
    auto overfill = [&] {
        Endpoint &other = sender().connect(receiver().address());
        REQUIRE_OK(ucp_worker_set_am_recv_handler(receiver().worker, &handler));
        while (am_send(ep(), 1, {nullptr, 0}, data, Param().with_flags(UCP_AM_SEND_FLAG_EAGER))
                   .wait() == UCS_OK) {
        }
        progress_until([&] { return ep().errors > 0 && reverse_ep().errors > 0; });
        EXPECT_EQ(UCS_ERR_NO_MEMORY, reverse_ep().error);
        EXPECT_GE(kept.size(), 8u);
        for (void *bytes : kept) {
            EXPECT_TRUE(same(data, bytes));
            ucp_am_data_release(receiver().worker, bytes);
        }
        transfer(other, receiver(), MiB);
    };
    error_mode = UCP_ERR_HANDLING_MODE_PEER;
    EXPECT_TRUE(contains(run_with_room(64 * MiB, overfill), "no memory to hold a message"));
}

// Shared memory has slots for 8192, and the network takes the rest.
TEST_P(Capped, TenThousandEndpointsAreInUseAtOnce)
{
    const size_t sockets = is_shared_memory() ? 10000 - 2 * 4096 : 10000;
    rlimit files         = {};
    getrlimit(RLIMIT_NOFILE, &files);
    if (files.rlim_max < sockets + 100) {
        GTEST_SKIP() << "needs ulimit -Hn " << sockets + 100;
    }
    options.set("TLS", GetParam().tls + ",tcp").set("NET_DEVICES", "lo");
    make_words(10000);
    auto serve = [&](const Channel &client) {
        auto take = [&](size_t from, size_t to) {
            for (uint64_t i = from, word = 0; i < to; i++) {
                receive_into(span_of(word), i, EXACT);
                REQUIRE(word == words[i]);
            }
        };
        client.send(receiver().address());
        REQUIRE(cap_resources(256 * MiB)); // the peer's two inboxes take most of that
        EXPECT_LE(grow_tenfold(words.size(), take), 2 * KiB);
        take(0, words.size());
        client.await();
    };
    auto call = [&] {
        Child server(serve);
        const Bytes address = server.receive();
        std::vector<Endpoint *> eps;
        std::map<std::string, size_t> counts;
        auto connect = [&](size_t from, size_t to) {
            for (size_t i = from; i < to; i++) {
                eps.push_back(&sender().connect(address));
                sends.add(ucp_tag_send_sync_nbx(*eps[i], &words[i], 8, i, &sends.param));
                REQUIRE(i % 10 != 9 || sends.wait() == 0);
            }
        };
        sender();
        REQUIRE(cap_resources(256 * MiB));
        EXPECT_LE(grow_tenfold(words.size(), connect), 2 * KiB);
        for (size_t i = 0; i < eps.size(); i++) {
            sends.add(ucp_tag_send_nbx(*eps[i], &words[i], 8, i, &sends.param));
            counts[eps[i]->transports().substr(0, 3)]++;
        }
        EXPECT_EQ(0u, sends.wait());
        EXPECT_EQ(sockets, counts["tcp"]);
        EXPECT_EQ(counts["sys"], counts["pos"]);
        server.notify();
        EXPECT_EQ(0, server.wait());
    };
    CapturedOutput log;
    EXPECT_EQ(0, run_in_child(call));
    EXPECT_EQ(is_shared_memory() ? 1u : 0u, log.lines());
    EXPECT_EQ(is_shared_memory(), contains(log.text(), "4096 shared-memory connections"));
}

} // namespace
} // namespace test
