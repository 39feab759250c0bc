// Byte streams.
#include "api_test.h"

#include <deque>

using namespace test;

class Stream : public ApiTest
{
protected:
    // Returns once the bytes are at the receiver.
    void deliver(const Bytes &data)
    {
        REQUIRE_OK(stream_send(ep(), data).wait());
        transfer(ep(), receiver());
    }
};

UCP_INSTANTIATE(Stream, any);

TEST_P(Stream, AnyCutsAtEitherEndGiveTheSameBytes)
{
    Random random(env_number("LANEWAY_TEST_SEED", 1));
    const Bytes data = pattern(4 * MiB);
    auto cut         = [&](size_t done) {
        return std::min(1 + random.below(size_t{4} << random.below(17)), data.size() - done);
    };
    std::deque<Buffer> sources;
    Ops sends;
    Bytes got;
    for (size_t sent = 0; got.size() < data.size();) {
        size_t length = cut(got.size());
        while (sent < got.size() + length) {
            size_t more = cut(sent);
            sends.push_back(
                stream_send(ep(), sources.emplace_back(LAYOUTS[random.below(3)],
                                                       Bytes(&data[sent], &data[sent] + more))));
            sent += more;
        }
        size_t lent_length = 0;
        auto *lent         = static_cast<uint8_t *>(
            random.below(4) ? nullptr : ucp_stream_recv_data_nb(reverse_ep(), &lent_length));
        if (lent != nullptr) {
            got.insert(got.end(), lent, lent + lent_length);
            ucp_stream_data_release(reverse_ep(), lent);
            continue;
        }
        Buffer dest(LAYOUTS[random.below(3)], Bytes(length));
        bool wants_all = random.below(2);
        Op recv = wants_all ? stream_recv_all(reverse_ep(), dest) : stream_recv(reverse_ep(), dest);
        ASSERT_OK(recv.wait());
        ASSERT_TRUE(recv.length() >= (wants_all ? length : 1) && recv.length() <= length);
        Bytes piece = dest.contents();
        got.insert(got.end(), piece.begin(), piece.begin() + recv.length());
    }
    ASSERT_OK(wait_all(sends));
    EXPECT_TRUE(same(data, got));
}

TEST_P(Stream, AReceiveEndsOnAWholeElement)
{
    Bytes data = pattern(16);
    Bytes dest(40);
    Span words = {dest.data(), 5, ucp_dt_make_contig(8)};
    Op first   = stream_recv(reverse_ep(), words);
    deliver({&data[0], &data[3]});
    EXPECT_FALSE(first.done());
    deliver({&data[3], &data[13]});
    EXPECT_EQ(8u, first.length());

    words.buffer = &dest[8];
    Op second    = stream_recv(reverse_ep(), words);
    deliver({&data[13], &data[13] + 3});
    ASSERT_OK(second.status());
    EXPECT_TRUE(same(data, dest.data()));
}

TEST_P(Stream, AGenericReceiveSeesNoSplitElement)
{
    Bytes data = pattern(240000);
    Buffer dest(Layout::generic, Bytes(data.size()), 12);
    Op recv = stream_recv(reverse_ep(), dest);
    deliver(data);
    ASSERT_OK(recv.wait());
    EXPECT_TRUE(same(data, dest.contents()));
}

TEST_P(Stream, PollNamesTheEndpointsWithData)
{
    ucp_stream_poll_ep_t ready[2];
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_USER_DATA};
    params.user_data       = ready;
    EXPECT_EQ(0, ucp_stream_worker_poll(receiver().worker, ready, 2, 0));
    deliver(pattern(10)); // before the receiving endpoint exists
    ASSERT_EQ(nullptr, ucp_ep_modify_nb(reverse_ep(), &params));
    ASSERT_EQ(1, ucp_stream_worker_poll(receiver().worker, ready, 2, 0));
    EXPECT_EQ(reverse_ep().handle, ready[0].ep);
    EXPECT_EQ(ready, ready[0].user_data);

    Bytes dest(10);
    ASSERT_OK(stream_recv(reverse_ep(), dest).status());
    EXPECT_EQ(0, ucp_stream_worker_poll(receiver().worker, ready, 2, 0));
}

TEST_P(Stream, EachPairOfEndpointsHasItsOwn)
{
    Bytes first = pattern(8, 1), second = pattern(8, 2), dest(8);
    deliver(first);
    reverse_ep();
    Endpoint &out = sender().connect(receiver().address());
    Endpoint &in  = is_self() ? out : receiver().connect(sender().address());
    ASSERT_OK(stream_send(out, second).wait());
    ASSERT_OK(stream_recv_all(in, dest).wait());
    EXPECT_TRUE(same(second, dest));
    ASSERT_OK(stream_recv_all(reverse_ep(), dest).wait());
    EXPECT_TRUE(same(first, dest));
}

TEST_P(Stream, CancelAndCloseEndPostedReceives)
{
    Bytes dest(8);
    Op canceled = stream_recv(reverse_ep(), dest);
    Op closed   = stream_recv(reverse_ep(), dest);
    ucp_request_cancel(receiver().worker, canceled.request());
    EXPECT_EQ(UCS_ERR_CANCELED, canceled.status());
    EXPECT_FALSE(closed.done());
    ASSERT_OK(flush_close(reverse_ep()).wait());
    EXPECT_EQ(UCS_ERR_CANCELED, closed.status());
}

TEST_P(Stream, PastTheLimitSendsWaitForTheReaderAndOtherMessagesPassThem)
{
    options.set("MAX_UNEXPECTED", "64k");
    warm_up();
    const Bytes data = pattern(MiB);
    Bytes dest(data.size());
    Ops sends;
    // The sender does not call progress, so it hears nothing of how the receiver fares.
    for (size_t offset = 0; offset < data.size(); offset += KiB) {
        sends.push_back(stream_send(ep(), {&data[offset], KiB}));
        ucp_worker_progress(receiver().worker);
    }
    transfer(ep(), receiver(), MiB);
    Op flushed = flush(ep());
    settle();
    EXPECT_TRUE(sends[50].done());
    EXPECT_FALSE(sends[128].done() || flushed.done());
    EXPECT_EQ(UCS_ERR_NO_RESOURCE,
              stream_send(ep(), Bytes(1), Param().with(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)).status());

    ASSERT_OK(stream_recv_all(reverse_ep(), dest).wait());
    EXPECT_TRUE(same(data, dest));
    EXPECT_OK(wait_all(sends));
    EXPECT_OK(flushed.wait());
}

TEST_P(Stream, ASendThatFindsNewCreditStaysBehindThoseThatWaitedForIt)
{
    options.set("MAX_UNEXPECTED", "64k");
    warm_up();
    const size_t size = 256 * KiB;
    const Bytes data  = pattern(size + 16);
    Bytes dest(data.size());
    Op first = stream_send(ep(), {&data[0], size});
    settle();
    Ops later;
    later.push_back(stream_send(ep(), {&data[size], 8}));
    first.then([&] { later.push_back(stream_send(ep(), {&data[size + 8], 8})); });

    ASSERT_OK(stream_recv_all(reverse_ep(), dest).wait());
    EXPECT_TRUE(same(data, dest));
    EXPECT_OK(wait_all(later));
}

TEST_P(Stream, AFullOneHoldsUpNoOtherAndEitherEndsCloseReleasesItsSends)
{
    options.set("MAX_UNEXPECTED", "64k");
    error_mode = UCP_ERR_HANDLING_MODE_PEER;
    warm_up();
    const Bytes data = pattern(8 * MiB);
    Bytes dest(data.size());
    Op dropped = stream_send(ep(), data);
    settle();
    Endpoint &out = sender().connect(receiver().address(), error_mode);
    Endpoint &in  = is_self() ? out : receiver().connect(sender().address(), error_mode);
    Op passing    = stream_send(out, data);
    ASSERT_OK(stream_recv_all(in, dest).wait());
    ASSERT_OK(passing.wait());
    EXPECT_TRUE(same(data, dest));

    Op canceled = stream_send(out, data);
    settle();
    ASSERT_OK(force_close(out).wait());
    EXPECT_EQ(UCS_ERR_CANCELED, canceled.status());
    EXPECT_FALSE(dropped.done());
    EXPECT_OK(flush_close(reverse_ep()).wait());
    EXPECT_OK(dropped.wait());
}

TEST_P(Stream, WhatIsSentToAnEndpointThatWasClosedUnusedIsDropped)
{
    if (is_self()) {
        GTEST_SKIP() << "one endpoint is both ends here";
    }
    options.set("MAX_UNEXPECTED", "64k");
    ASSERT_OK(flush_close(reverse_ep()).wait());
    EXPECT_OK(stream_send(ep(), Bytes(8 * MiB)).wait());
}

TEST_P(Stream, OldCallsWork)
{
    Bytes data = pattern(MiB);
    Bytes dest(MiB);
    size_t length = 0;
    void *recv = ucp_stream_recv_nb(reverse_ep(), dest.data(), MiB, ucp_dt_make_contig(1), nullptr,
                                    &length, UCP_STREAM_RECV_FLAG_WAITALL);
    ASSERT_OK(wait_request(
        ucp_stream_send_nb(ep(), data.data(), MiB, ucp_dt_make_contig(1), nullptr, 0)));
    progress_until([&] { return ucp_stream_recv_request_test(recv, &length) == UCS_OK; });
    ucp_request_free(recv);
    EXPECT_EQ(MiB, length);
    EXPECT_TRUE(same(data, dest));
}
