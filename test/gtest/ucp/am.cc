// Active messages.
#include "api_test.h"

#include <array>
#include <deque>

using namespace test;

class Am : public ApiTest
{
protected:
    struct Arrival {
        ActiveMessage message;
        Bytes data;
        Op fetch;
    };

    // Takes every message, of either protocol, inside the handler.
    const AmHandler collect = [this](const ActiveMessage &message) {
        Arrival &arrival = arrivals.emplace_back(Arrival{message, Bytes(message.length)});
        arrival.fetch    = am_recv_data(receiver(), message.data, arrival.data);
        return UCS_OK;
    };
    const AmHandler keep = [this](const ActiveMessage &message) {
        arrivals.push_back({message});
        return UCS_INPROGRESS;
    };

    void await_arrivals(size_t count)
    {
        progress_until([&] { return arrivals.size() >= count; });
    }

    std::deque<Arrival> arrivals;
    const Span none = {nullptr, 0};
};

UCP_INSTANTIATE(Am, any);

// All are queued at once, and each header is gone when its call returns.
TEST_P(Am, AnyHeaderAndDataArriveInOrder)
{
    ucp_worker_attr_t attr = {UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    ASSERT_OK(ucp_worker_query(sender().worker, &attr));
    set_handler(receiver(), 0, collect);
    set_handler(receiver(), 65535, collect);
    struct Sent {
        size_t header;
        size_t size;
        unsigned flags;
    };
    for (Layout layout : LAYOUTS) {
        std::vector<Sent> sent;
        std::deque<Buffer> buffers;
        Ops sends;
        for (unsigned flags : {0, +UCP_AM_SEND_FLAG_EAGER, +UCP_AM_SEND_FLAG_RNDV}) {
            for (size_t header : {size_t{0}, size_t{8}, size_t{250}, attr.max_am_header}) {
                for (size_t size : {0, 1, 250, 8180, 20000, 300000}) {
                    sends.push_back(
                        am_send(ep(), sent.size() % 2 * 65535, pattern(header, size),
                                buffers.emplace_back(layout, pattern(size, sent.size())),
                                Param().with_flags(flags)));
                    sent.push_back({header, size, flags});
                }
            }
        }
        ASSERT_OK(wait_all(sends));
        await_arrivals(sent.size());
        for (size_t i = 0; i < sent.size(); i++) {
            const Arrival &arrival = arrivals[i];
            ASSERT_OK(arrival.fetch.wait());
            ASSERT_TRUE(same(pattern(sent[i].header, sent[i].size), arrival.message.header)) << i;
            ASSERT_TRUE(same(pattern(sent[i].size, i), arrival.data)) << i;
            ASSERT_EQ(sent[i].size, arrival.fetch.length());
            ASSERT_EQ(sent[i].flags == UCP_AM_SEND_FLAG_RNDV,
                      sent[i].flags != 0 && arrival.message.is_rendezvous());
        }
        arrivals.clear();
    }
}

TEST_P(Am, KeptDataStaysIntactAndAligned)
{
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    for (size_t alignment : {32, 64, 4096}) {
        options.worker.am_alignment = alignment;
        Node target(receiver(), options);
        ucp_ep_h to = (is_self() ? target : sender()).connect(target.address());
        set_handler(target, 1, keep, UCP_AM_FLAG_PERSISTENT_DATA);
        std::vector<size_t> sizes = edge_sizes(32 * KiB);
        for (size_t size : sizes) {
            ASSERT_OK(am_send(to, 1, pattern(5), pattern(size, size),
                              Param().with_flags(UCP_AM_SEND_FLAG_EAGER))
                          .wait());
        }
        await_arrivals(sizes.size());
        for (size_t i = 0; i < sizes.size(); i++) {
            const ActiveMessage &message = arrivals[i].message;
            EXPECT_EQ(UCP_AM_RECV_ATTR_FLAG_DATA, message.param.recv_attr);
            EXPECT_EQ(0u, reinterpret_cast<uintptr_t>(message.data) % alignment);
            EXPECT_TRUE(same(pattern(sizes[i], sizes[i]), message.bytes()));
            if (i % 2 == 0) { // the worker's end frees the others
                ucp_am_data_release(target.worker, message.data);
            }
        }
        arrivals.clear();
    }
}

TEST_P(Am, AKeptRendezvousWaitsForItsReceive)
{
    set_handler(receiver(), 1, keep);
    Bytes data = pattern(600000);
    for (Layout layout : LAYOUTS) {
        Buffer dest(layout, Bytes(data.size()), 12);
        Op send = am_send(ep(), 1, none, data);
        await_arrivals(1);
        settle();
        ASSERT_FALSE(send.done());
        Op fetch = am_recv_data(receiver(), arrivals[0].message.data, dest);
        EXPECT_FALSE(fetch.done()) << "MPICH 5 needs a request";
        ASSERT_OK(fetch.wait());
        ASSERT_OK(send.wait());
        EXPECT_TRUE(same(data, dest.contents()));
        arrivals.clear();
    }
    Bytes small(8);
    Op cut      = am_send(ep(), 1, none, data);
    Op declined = am_send(ep(), 1, none, data);
    await_arrivals(2);
    EXPECT_EQ(UCS_ERR_MESSAGE_TRUNCATED,
              am_recv_data(receiver(), arrivals[0].message.data, small).wait());
    ucp_am_data_release(receiver().worker, arrivals[1].message.data);
    EXPECT_OK(cut.wait());
    EXPECT_OK(declined.wait());
}

TEST_P(Am, TheSenderOfADroppedRendezvousGetsTheHandlersStatus)
{
    Bytes data = pattern(MiB);
    for (ucs_status_t verdict : {UCS_OK, UCS_ERR_NO_MEMORY}) {
        AmHandler drop = [=](const ActiveMessage &) { return verdict; };
        set_handler(receiver(), 1, drop);
        EXPECT_EQ(verdict, am_send(ep(), 1, none, data).wait());
    }
}

TEST_P(Am, AReplyNeedsNoEndpointOfTheCallers)
{
    Bytes question = pattern(100);
    Bytes answer;
    Op reply;
    AmHandler respond = [&](const ActiveMessage &message) {
        EXPECT_TRUE(message.param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
        reply = am_send(message.param.reply_ep, 2, message.bytes(), none);
        return UCS_OK;
    };
    AmHandler hear = [&](const ActiveMessage &message) {
        answer = message.header;
        return UCS_OK;
    };
    set_handler(receiver(), 1, respond);
    set_handler(sender(), 2, hear);
    ASSERT_OK(am_send(ep(), 1, none, question, Param().with_flags(UCP_AM_SEND_FLAG_REPLY)).wait());
    progress_until([&] { return !answer.empty(); });
    ASSERT_OK(reply.wait());
    EXPECT_TRUE(same(question, answer));
}

// Only the old send keeps order here: it never uses a rendezvous.
TEST_P(Am, AnOldHandlerAlwaysGetsTheWholeMessage)
{
    std::vector<Bytes> got;
    ASSERT_OK(ucp_worker_set_am_handler(
        receiver().worker, 0,
        [](void *arg, void *data, size_t length, ucp_ep_h, unsigned) {
            auto *start = static_cast<uint8_t *>(data);
            static_cast<std::vector<Bytes> *>(arg)->emplace_back(start, start + length);
            return UCS_OK;
        },
        &got, UCP_AM_FLAG_WHOLE_MSG));
    std::vector<Bytes> sent = {pattern(3 * MiB), pattern(8), {}, pattern(70000), pattern(MiB)};
    std::deque<Buffer> buffers;
    std::vector<void *> requests;
    for (size_t i = 0; i + 1 < sent.size(); i++) {
        Span span = buffers.emplace_back(Layout::iov, sent[i]);
        requests.push_back(
            ucp_am_send_nb(ep(), 0, span.buffer, span.count, span.datatype, nullptr, 0));
    }
    ASSERT_OK(am_send(ep(), 0, none, sent.back()).wait());
    for (void *request : requests) {
        ASSERT_OK(wait_request(request));
    }
    progress_until([&] { return got.size() == sent.size(); });
    EXPECT_TRUE(sent == got);
}

TEST_P(Am, AnUnknownIdWarnsOnceAndALateHandlerIsServed)
{
    static unsigned id = 300;
    id++; // each id draws one warning in a process
    Bytes large = pattern(MiB);
    for (int i = 0; i < 3; i++) {
        ASSERT_OK(am_send(ep(), id, none, {large.data(), i == 1 ? MiB : 8}).wait());
    }
    transfer(ep(), receiver());
    std::string warnings = log.take();
    EXPECT_TRUE(contains(warnings, "id " + std::to_string(id) + ": set its handler"));
    EXPECT_EQ(warnings.size() - 1, warnings.find('\n'));

    set_handler(receiver(), id, collect);
    ASSERT_OK(am_send(ep(), id, none, none).wait());
    await_arrivals(1);
}

TEST_P(Am, MisuseIsRefused)
{
    Param both = Param().with_flags(UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV);
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, am_send(ep(), 65536, none, none).status());
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, am_send(ep(), 1, Bytes(MiB), none).status());
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, am_send(ep(), 1, none, none, both).status());
    EXPECT_LOGGED("an id up to 65535");

    ucs_status_t status = UCS_INPROGRESS;
    AmHandler block     = [&](const ActiveMessage &) {
        status = ucp_worker_flush(receiver().worker);
        return UCS_OK;
    };
    set_handler(receiver(), 1, block);
    ASSERT_OK(am_send(ep(), 1, none, none).wait());
    progress_until([&] { return status != UCS_INPROGRESS; });
    EXPECT_EQ(UCS_ERR_BUSY, status);
    EXPECT_LOGGED("from a callback");
}

class RemoteAm : public Am
{
};

UCP_INSTANTIATE(RemoteAm, two_workers);

// MPICH 4.0 sends accumulates like this. Peers that share a core pay a time slice for each turn.
TEST_P(RemoteAm, ALongEagerMessageTakesFewTurnsAndKeepsItsPlace)
{
    for (const char *scheme : {"get_zcopy", "put_zcopy", "am"}) {
        Node target(NodeOptions(options).set("RNDV_SCHEME", scheme));
        Endpoint &out = sender().connect(target.address());
        transfer(out, target);
        std::vector<Bytes> seen;
        const AmHandler note = [&](const ActiveMessage &message) {
            EXPECT_FALSE(message.is_rendezvous());
            seen.push_back(message.bytes());
            return UCS_OK;
        };
        set_handler(target, 1, note);
        const Bytes data[] = {
            pattern(8 * MiB), pattern(8), pattern(MiB, 2), pattern(MiB, 3), pattern(MiB, 4),
            pattern(MiB, 5),  {}};
        const size_t cuts[] = {40, 0, 0, 8 * KiB, 8 * KiB + 1, 0, 0};
        std::deque<std::array<ucp_dt_iov_t, 2>> iovs;
        Ops sends;
        for (size_t i = 0; i < std::size(data); i++) {
            auto *start = const_cast<uint8_t *>(data[i].data());
            iovs.push_back({{{start, cuts[i]}, {start + cuts[i], data[i].size() - cuts[i]}}});
            Span span = cuts[i] > 0 ? Span(iovs.back().data(), 2, ucp_dt_make_iov()) : data[i];
            sends.push_back(
                am_send(out, 1, none, span, Param().with_flags(UCP_AM_SEND_FLAG_EAGER)));
        }
        if (GetParam().name == "shm" && *scheme == 'g' && cross_memory_works()) {
            Pause without_a_core(sender());
            settle();
            EXPECT_EQ(1u, seen.size());
        }
        ASSERT_OK(flush_close(out).wait());
        ASSERT_OK(wait_all(sends));
        progress_until([&] { return seen.size() == std::size(data); });
        for (size_t i = 0; i < seen.size(); i++) {
            EXPECT_TRUE(same(data[i], seen[i])) << scheme << ", message " << i;
        }
    }
}
