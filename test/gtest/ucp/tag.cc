// Tagged messages in all their forms, their datatypes, and the life of a request.
#include "api_test.h"
#include "raw.h"

#include <ucp/base/wire.h>

#include <algorithm>
#include <numeric>

using namespace test;

class Tag : public ApiTest
{
protected:
    // One size for each way that a message can travel.
    static constexpr size_t SIZES[] = {0, 24, 3000, 24000, 120000, 600000};

    void exchange(Layout from, Layout to, size_t size, bool is_expected, size_t element = 1)
    {
        SCOPED_TRACE(std::to_string(size) + " bytes, " + name_of(from) + " to " + name_of(to) +
                     (is_expected ? ", expected" : ", unexpected"));
        Bytes data = pattern(size, ++seed);
        Buffer source(from, data, element);
        Buffer dest(to, Bytes(size + element), element);
        Op recv = is_expected ? tag_recv(receiver(), dest, seed) : Op();
        Op send = tag_send(ep(), source, seed);
        if (!is_expected) {
            await_message(receiver(), seed, false);
            recv = tag_recv(receiver(), dest, seed);
        }
        REQUIRE_OK(recv.wait());
        REQUIRE_OK(send.wait());
        data.resize(size + element);
        REQUIRE(recv.length() == size && recv.tag() == seed);
        EXPECT_TRUE(same(data, dest.contents()));
    }

    void exchange_all_layouts()
    {
        for (size_t size : SIZES) {
            for (Layout from : LAYOUTS) {
                for (Layout to : LAYOUTS) {
                    exchange(from, to, size, true, 12);
                    exchange(from, to, size, false, 12);
                }
            }
        }
    }

    uint64_t seed = 0;
};

UCP_INSTANTIATE(Tag, any);

TEST_P(Tag, EverySizeArrivesWhole)
{
    for (size_t size : edge_sizes(MiB)) {
        exchange(Layout::contig, Layout::contig, size, true);
        exchange(Layout::contig, Layout::contig, size, false);
    }
}

TEST_P(Tag, AnyDatatypeMeetsAnyOther)
{
    exchange_all_layouts();
}

TEST_P(Tag, AllEager)
{
    options.set("RNDV_THRESH", "inf");
    exchange_all_layouts();
    EXPECT_TRUE(contains(worker_info(sender()), "eager 108, rendezvous 0"));
}

TEST_P(Tag, AllRendezvousByPut)
{
    options.set("RNDV_THRESH", "0").set("RNDV_SCHEME", "put_zcopy");
    exchange_all_layouts();
    EXPECT_TRUE(contains(worker_info(sender()), "eager 0, rendezvous 108"));
}

TEST_P(Tag, RendezvousByMessagesInPeerErrorMode)
{
    options.set("RNDV_SCHEME", "am");
    error_mode = UCP_ERR_HANDLING_MODE_PEER;
    exchange_all_layouts();
}

TEST_P(Tag, SyncSendWaitsForTheMatch)
{
    for (size_t size : SIZES) {
        Bytes data = pattern(size);
        Bytes dest(size);
        Op send                   = tag_send_sync(ep(), data, 1);
        ucp_tag_message_h message = await_message(receiver(), 1, true);
        settle();
        ASSERT_FALSE(send.done()) << size;
        ASSERT_OK(tag_msg_recv(receiver(), dest, message).wait());
        ASSERT_OK(send.wait());
        EXPECT_TRUE(same(data, dest));

        Op recv = tag_recv(receiver(), dest, 2);
        ASSERT_OK(tag_send_sync(ep(), data, 2).wait());
        ASSERT_OK(recv.wait());
    }
}

TEST_P(Tag, TruncationFailsTheReceiveAlone)
{
    for (size_t size : SIZES) {
        for (int form = 0; form < 12 && size > 0; form++) {
            SCOPED_TRACE(std::to_string(size) + " bytes, form " + std::to_string(form));
            Bytes data = pattern(size);
            Buffer dest(LAYOUTS[form % 3], Bytes(size - 1));
            Op send = form & 4 ? tag_send_sync(ep(), data, 0x17) : tag_send(ep(), data, 0x17);
            if (form >= 6) {
                await_message(receiver(), 0x17, false);
            }
            Op recv = tag_recv(receiver(), dest, 7, 0xf);
            ASSERT_EQ(UCS_ERR_MESSAGE_TRUNCATED, recv.wait());
            ASSERT_OK(send.wait());
            EXPECT_EQ(0x17u, recv.tag());
            EXPECT_EQ(size, recv.length());
        }
    }
    transfer(ep(), receiver());
}

TEST_P(Tag, EachOfManyShortMessagesFindsItsOwnKindOfReceive)
{
    constexpr size_t count = 50;
    Random random(1);

    warm_up();
    for (size_t size = 0; size <= 50; size++) {
        SCOPED_TRACE(std::to_string(size) + " bytes");
        std::vector<Bytes> data;
        std::list<Buffer> buffers;
        Ops sends, recvs;
        auto room = [&](size_t i) { return i % 7 == 3 && size > 0 ? size - 1 : size; };
        auto post = [&](size_t i) {
            Buffer &dest = buffers.emplace_back(LAYOUTS[i % 5 % 3], Bytes(room(i)));
            recvs.push_back(tag_recv(receiver(), dest, i, i % 4 == 0 ? 0xff : EXACT));
        };
        // The first receives are in order, the next are not, and the last come late.
        std::vector<size_t> order(count);
        std::iota(order.begin(), order.end(), 0);
        for (size_t i = 20; i < count; i++) {
            std::swap(order[i], order[i + random.below(count - i)]);
        }
        std::for_each(order.begin(), order.begin() + 40, post);
        for (size_t i = 0; i < count; i++) {
            sends.push_back(tag_send(ep(), data.emplace_back(pattern(size, ++seed)), i));
        }
        settle();
        std::for_each(order.begin() + 40, order.end(), post);
        auto dest = buffers.begin();
        for (size_t k = 0; k < count; k++, ++dest) {
            size_t i = order[k];
            ASSERT_EQ(room(i) < size ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK, recvs[k].wait());
            ASSERT_EQ(i, recvs[k].tag());
            ASSERT_EQ(size, recvs[k].length());
            ASSERT_TRUE(same(room(i) < size ? Bytes(room(i)) : data[i], dest->contents()));
        }
        ASSERT_OK(wait_all(sends));
    }
}

class TagBurst : public ApiTest
{
};

UCP_INSTANTIATE(TagBurst, shared_memory);

TEST_P(TagBurst, AMessageWithNoRoomForItsTagEndsTheConnection)
{
    uint64_t word = 0;
    Ops recvs;

    warm_up();
    for (int i = 0; i < 9; i++) {
        recvs.push_back(tag_recv(receiver(), span_of(word), 0, ANY));
    }
    for (int i = 0; i < 8; i++) {
        ASSERT_OK(tag_send(ep(), span_of(word), 1).status());
    }
    for (int i = 0; i < 3; i++) {
        ASSERT_OK(raw_send(ep(), UCP_MSG_TAG, &word, sizeof(ucp_tag_t) - 1));
    }
    ASSERT_OK(recvs[7].wait());
    settle();
    EXPECT_LOGGED("malformed tagged message");
    EXPECT_FALSE(recvs[8].done());
}

TEST_P(Tag, CancelEndsOnlyAnUnmatchedReceive)
{
    Bytes data = pattern(MiB);
    Bytes dest(MiB);
    for (Layout layout : LAYOUTS) {
        Buffer unused(layout, Bytes(64));
        Op recv = tag_recv(receiver(), unused, 1);
        ucp_request_cancel(receiver().worker, recv.request());
        EXPECT_EQ(UCS_ERR_CANCELED, recv.status());
    }
    Op send = tag_send(ep(), data, 1);
    await_message(receiver(), 1, false);
    ucp_request_cancel(sender().worker, send.request());
    Op recv = tag_recv(receiver(), dest, 1);
    if (!recv.done()) {
        ucp_request_cancel(receiver().worker, recv.request());
    }
    ASSERT_OK(recv.wait());
    ASSERT_OK(send.wait());
    EXPECT_TRUE(same(data, dest));
}

TEST_P(Tag, ProbeSeesTheFullLengthAndRemovalHidesTheMessage)
{
    options.set("RNDV_THRESH", "inf");
    Bytes data = pattern(32 * MiB); // more than any transport buffers
    Bytes dest(data.size());
    ucp_tag_recv_info_t info;
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(receiver().worker, 0, ANY, 0, &info));

    Op send                = tag_send(ep(), data, 5);
    ucp_tag_message_h seen = await_message(receiver(), 5, false, &info);
    EXPECT_EQ(data.size(), info.length);
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, tag_msg_recv(receiver(), dest, seen).status());
    EXPECT_LOGGED("remove=1");

    ucp_tag_message_h removed = await_message(receiver(), 5, true);
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(receiver().worker, 0, ANY, 0, &info));
    ASSERT_OK(tag_msg_recv(receiver(), dest, removed).wait());
    ASSERT_OK(send.wait());
    EXPECT_TRUE(same(data, dest));
}

TEST_P(Tag, WorkerDestroyFinishesTheDatatypeOfAnyReceive)
{
    options.set("RNDV_THRESH", "inf");
    Bytes data = pattern(32 * MiB);
    Buffer posted(Layout::generic, Bytes(8));
    Buffer filling(Layout::generic, Bytes(data.size()));
    Op send = tag_send(ep(), data, 1);
    await_message(receiver(), 1, false);
    tag_recv(receiver(), filling, 1).abandon();
    tag_recv(receiver(), posted, 2).abandon();
    send.abandon();
    receiver().destroy_worker();
    sender().destroy_worker();
    EXPECT_EQ(1, posted.finishes);
    EXPECT_EQ(1, filling.finishes);
}

TEST_P(Tag, UnpackErrorReachesTheReceiver)
{
    for (size_t size : {24, 24000, 600000}) {
        Buffer source(Layout::generic, pattern(size));
        Buffer dest(Layout::generic, Bytes(size));
        dest.unpack_status = UCS_ERR_IO_ERROR;
        Op recv            = tag_recv(receiver(), dest, 1);
        EXPECT_OK(tag_send(ep(), source, 1).wait());
        EXPECT_EQ(UCS_ERR_IO_ERROR, recv.wait());
    }
}

TEST_P(Tag, BadDatatypesAreRefused)
{
    char byte           = 0;
    ucp_dt_iov_t huge[] = {{&byte, SIZE_MAX}, {&byte, 2}};
    Param device        = Param().with(UCP_OP_ATTR_FIELD_MEMORY_TYPE);
    device.memory_type  = UCS_MEMORY_TYPE_ROCM;

    EXPECT_EQ(UCS_ERR_UNSUPPORTED, tag_send(ep(), span_of(byte), 1, device).status());
    EXPECT_LOGGED("host memory");
    EXPECT_EQ(UCS_ERR_UNSUPPORTED,
              tag_recv(receiver(), {&byte, 1, UCP_DATATYPE_STRIDED}, 1).status());
    EXPECT_LOGGED("not supported");
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, tag_send(ep(), {huge, 2, ucp_dt_make_iov()}, 1).status());
    EXPECT_EQ(UCS_ERR_INVALID_PARAM,
              tag_send(ep(), {&byte, SIZE_MAX / 2, ucp_dt_make_contig(8)}, 1).status());
    EXPECT_LOGGED("more than memory holds");

    Op recv            = tag_recv(receiver(), {nullptr, 0, ucp_dt_make_iov()}, 1);
    device.memory_type = static_cast<ucs_memory_type_t>(5); // "unknown" in UCX 1.13
    EXPECT_OK(tag_send(ep(), {nullptr, 5, ucp_dt_make_contig(0)}, 1, device).wait());
    EXPECT_OK(recv.wait());
}

TEST_P(Tag, CompletionFlagsAreObeyed)
{
    warm_up();
    uint64_t word  = 7;
    uint64_t got   = 0;
    Bytes large    = pattern(MiB);
    Param later    = Param().with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    Param only_now = Param().with(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);

    EXPECT_EQ(UCS_ERR_NO_RESOURCE, tag_recv(receiver(), span_of(got), 1, EXACT, only_now).status());
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, tag_send(ep(), large, 1, only_now).status());
    EXPECT_OK(tag_send(ep(), span_of(word), 1, only_now).status());
    await_message(receiver(), 1, false);
    EXPECT_OK(tag_recv(receiver(), span_of(got), 1, EXACT, only_now).status());
    EXPECT_EQ(word, got);

    Op send = tag_send(ep(), span_of(word), 2, later);
    EXPECT_FALSE(send.done());
    EXPECT_OK(send.wait());
    await_message(receiver(), 2, false);
    ucs_status_ptr_t recv = ucp_tag_recv_nbx(receiver().worker, &got, 8, 2, EXACT, &later);
    ASSERT_TRUE(UCS_PTR_IS_PTR(recv));
    EXPECT_OK(wait_request(recv));
}

TEST_P(Tag, CallbacksMayStartTheNextRound)
{
    constexpr uint64_t rounds = 300;
    uint64_t word             = 0;
    uint64_t seen             = 0;
    std::list<uint64_t> values;
    std::list<Op> ops;
    std::function<void()> play = [&] {
        seen += word;
        if (values.size() < rounds) {
            ops.emplace_back(tag_recv(receiver(), span_of(word), 1)).then(play);
            ops.push_back(tag_send(ep(), span_of(values.emplace_back(values.size() + 1)), 1));
        }
    };
    play();
    progress_until([&] { return seen == rounds * (rounds + 1) / 2; });
    for (const Op &op : ops) {
        ASSERT_OK(op.wait());
    }
}

TEST_P(Tag, ProgressIsZeroWhileOperationsOnlyWait)
{
    Bytes data = pattern(MiB);
    Bytes dest(MiB);
    Op send = tag_send(ep(), data, 1);
    Op idle = tag_recv(receiver(), dest, 2);
    await_message(receiver(), 1, false);
    settle();
    for (int i = 0; i < 10000; i++) {
        ASSERT_EQ(0u, progress());
    }
    ASSERT_OK(tag_recv(receiver(), dest, 1).wait());
    ASSERT_OK(send.wait());
}

static int callbacks;

static void count_send(void *, ucs_status_t status)
{
    callbacks += status == UCS_OK;
}

static void free_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    callbacks += status == UCS_OK && info->sender_tag == 9;
    ucp_request_free(request);
}

TEST_P(Tag, OldCallsAlwaysCallBackOnReceive)
{
    const ucp_datatype_t bytes = ucp_dt_make_contig(1);
    ucp_worker_h worker        = receiver().worker;

    for (size_t size : SIZES) {
        for (int form = 0; form < 6; form++) {
            Bytes data = pattern(size, ++seed);
            Bytes dest(size);
            callbacks             = 0;
            ucs_status_ptr_t send = (form % 2 ? ucp_tag_send_sync_nb : ucp_tag_send_nb)(
                ep(), data.data(), size, bytes, 9, count_send);
            ASSERT_EQ(0, callbacks);
            ucp_tag_message_h message = form < 2 ? nullptr : await_message(receiver(), 9, form < 4);
            ASSERT_TRUE(UCS_PTR_IS_PTR(
                form / 2 == 1
                    ? ucp_tag_msg_recv_nb(worker, dest.data(), size, bytes, message, free_receive)
                    : ucp_tag_recv_nb(worker, dest.data(), size, bytes, 9, EXACT, free_receive)));
            progress_until([&] { return callbacks == 1 + (send != nullptr); });
            ASSERT_OK(wait_request(send));
            EXPECT_TRUE(same(data, dest));
        }
    }
}

TEST_P(Tag, RequestsMayLiveInTheCallersMemory)
{
    ucp_context_attr_t attr = {UCP_ATTR_FIELD_REQUEST_SIZE};
    ASSERT_OK(ucp_context_query(sender().context, &attr));

    for (size_t size : SIZES) {
        for (bool is_expected : {true, false}) {
            Bytes data = pattern(size, ++seed);
            Bytes dest(size);
            // Open MPI's are uninitialised, aligned to 8, and gone right after completion.
            std::unique_ptr<char[]> memory[2];
            char *requests[2];
            for (int i = 0; i < 2; i++) {
                memory[i].reset(new char[attr.request_size + 8]);
                requests[i] = &memory[i][8] + attr.request_size;
            }
            ucs_status_t sent =
                ucp_tag_send_nbr(ep(), data.data(), size, ucp_dt_make_contig(1), 3, requests[0]);
            ASSERT_TRUE(sent == UCS_OK || sent == UCS_INPROGRESS);
            if (!is_expected) {
                await_message(receiver(), 3, false);
            }
            ASSERT_OK(ucp_tag_recv_nbr(receiver().worker, dest.data(), size, ucp_dt_make_contig(1),
                                       3, EXACT, requests[1]));
            ucp_tag_recv_info_t info = {};
            ucp_tag_recv_info_t unused;
            progress_until([&] {
                return ucp_request_test(requests[0], &unused) == UCS_OK &&
                       ucp_request_test(requests[1], &info) == UCS_OK;
            });
            EXPECT_EQ(size, info.length);
            EXPECT_TRUE(same(data, dest));
        }
    }
}

TEST_P(Tag, ReleaseKeepsTheCallbackAndFreeDropsIt)
{
    Bytes data = pattern(MiB);
    Bytes dest(MiB);
    for (auto let_go : {ucp_request_release, ucp_request_free}) {
        callbacks  = 0;
        void *send = ucp_tag_send_nb(ep(), data.data(), MiB, ucp_dt_make_contig(1), 1, count_send);
        ASSERT_FALSE(ucp_request_is_completed(send));
        let_go(send);
        ASSERT_OK(tag_recv(receiver(), dest, 1).wait());
        progress_until([&] { return !contains(worker_info(sender()), "1048576 bytes"); });
        EXPECT_EQ(let_go == ucp_request_release, callbacks);
    }
}

TEST_P(Tag, TheClientAreaIsSetUpOnceAndSurvivesReuse)
{
    static int alive;
    options.context.field_mask |= UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                                  UCP_PARAM_FIELD_REQUEST_CLEANUP;
    options.context.request_size    = 160;
    options.context.request_init    = [](void *area) { memset(area, 1, 160), alive++; };
    options.context.request_cleanup = [](void *) { alive--; };
    Param plain;
    auto post = [&] {
        return static_cast<char *>(
            ucp_tag_recv_nbx(receiver().worker, nullptr, 0, 1, EXACT, &plain));
    };
    char *first = post();
    EXPECT_EQ(1, first[159]++);
    ucp_request_cancel(receiver().worker, first);
    ucp_request_cancel(receiver().worker, first);
    ucp_request_release(first);
    ucp_request_release(first); // as MPICH 5 does
    ASSERT_EQ(first, post());
    EXPECT_NE(first, post());
    EXPECT_EQ(2, first[159]);
    EXPECT_GT(alive, 0);
    receiver().destroy_worker();
    EXPECT_EQ(0, alive);
}

TEST_P(Tag, AllocatedRequestsCanBeUsedAndQueried)
{
    char text[128];
    uint64_t word           = 0;
    void *request           = ucp_request_alloc(receiver().worker);
    Param param             = Param().with_request(request);
    ucp_request_attr_t attr = {UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_STATUS |
                                   UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
                               text, sizeof(text)};

    ASSERT_EQ(request, ucp_tag_recv_nbx(receiver().worker, &word, 8, 1, EXACT, &param));
    ASSERT_OK(ucp_request_query(request, &attr));
    EXPECT_EQ(UCS_INPROGRESS, attr.status);
    EXPECT_STREQ("receive posted, length 8 in host memory", text);
    ASSERT_OK(tag_send(ep(), span_of(word), 1).wait());
    EXPECT_OK(wait_request(request));
}

TEST_P(Tag, ABlockingSendWaitsForItsReceiveOnlyFromItsOwnThreshold)
{
    const struct {
        const char *name, *value;
        size_t size;
        bool is_blocking, waits;
    } cases[] = {{"RNDV_THRESH", "auto", 256 * KiB - 1, true, false},
                 {"RNDV_THRESH", "auto", 4 * MiB, true, true},
                 {"RNDV_THRESH", "64k", 100000, true, true},
                 {"RNDV_THRESH", "8m", 4 * MiB, true, false},
                 {"RNDV_SEND_NBR_THRESH", "4m", 4 * MiB - 1, true, false},
                 {"RNDV_SEND_NBR_THRESH", "4m", 4 * MiB, true, true},
                 {"RNDV_SEND_NBR_THRESH", "4m", 4 * MiB - 1, false, true}};
    for (const auto &one : cases) {
        SCOPED_TRACE("case " + std::to_string(&one - cases));
        Node source(NodeOptions(options).set(one.name, one.value));
        Node &target  = is_self() ? source : receiver();
        Endpoint &out = source.connect(target.address());
        Bytes data    = pattern(one.size), dest(one.size);
        Op send =
            tag_send(out, data, 1, Param().with(one.is_blocking ? UCP_OP_ATTR_FLAG_FAST_CMPL : 0));
        void *old            = ucp_request_alloc(source.worker);
        ucs_status_t started = !one.is_blocking ? UCS_OK
                                                : ucp_tag_send_nbr(out, data.data(), data.size(),
                                                                   ucp_dt_make_contig(1), 2, old);
        auto old_is_done     = [&] {
            return started == UCS_OK || ucp_request_check_status(old) == UCS_OK;
        };
        await_message(target, 1, false);
        if (one.waits) {
            settle();
            EXPECT_FALSE(send.done() || (one.is_blocking && old_is_done()));
        } else {
            progress_until([&] { return send.done() && old_is_done(); });
        }
        for (ucp_tag_t tag = 1; tag <= 1u + one.is_blocking; tag++) {
            ASSERT_OK(tag_recv(target, dest, tag).wait());
            EXPECT_TRUE(same(data, dest));
        }
        ASSERT_OK(send.wait());
        progress_until(old_is_done);
        ucp_request_free(old);
    }
}

TEST(Datatype, QueryGivesThePackedSize)
{
    for (Layout layout : LAYOUTS) {
        Buffer buffer(layout, Bytes(120), 12);
        Span span                = buffer;
        ucp_datatype_attr_t attr = {};
        attr.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER |
                          UCP_DATATYPE_ATTR_FIELD_COUNT;
        attr.buffer = span.buffer;
        attr.count  = span.count;
        ASSERT_OK(ucp_dt_query(span.datatype, &attr));
        EXPECT_EQ(120u, attr.packed_size);
    }
}
