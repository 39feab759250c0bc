// The rendezvous table: every state of a sender (S) and a receiver (R), under every way that an
// endpoint ends. On sim each state is forced, with one lane and with two; on the real transports
// it is reached by pausing a worker. LANEWAY_TEST_TLS replaces the real ones.
#include "transport.h"

#include <common/fixture.h>
#include <ucp/base/wire.h>

namespace test
{
namespace
{

enum State {
    S1_RtsQueued,
    S2_RtsSent,
    S2_PeerReading,
    S3_DataQueued,
    S4_DataInFlight,
    R1_Unmatched,
    R2_ReplyQueued,
    R3_RtrSent,
    R4_GetInFlight,
    R5_AtsQueued,
    NUM_STATES
};

enum Event {
    ForceClose,
    PeerFailure,
    FlushClose,
    WorkerDestroy,
    NUM_EVENTS
};

struct Cell {
    Variant variant;
    State state;
    Event event;
};

void PrintTo(const Cell &cell, std::ostream *stream)
{
    const char *states[] = {"S1", "S2", "S2Reading", "S3", "S4", "R1", "R2", "R3", "R4", "R5"};
    const char *events[] = {"ForceClose", "PeerFailure", "FlushClose", "WorkerDestroy"};

    *stream << cell.variant.name << '_' << states[cell.state] << '_' << events[cell.event];
}

constexpr ucp_tag_t TAG  = 1;
constexpr uint8_t CANARY = 0xee;

std::string describe(Op &op)
{
    char text[128] = "";
    auto attr      = garbage<ucp_request_attr_t>();

    attr.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE;
    attr.debug_string      = text;
    attr.debug_string_size = sizeof(text);
    REQUIRE(!op.done());
    REQUIRE_OK(ucp_request_query(op.request(), &attr));
    return text;
}

// Two workers with an endpoint each way and every lane open. `ours` is the end that goes.
class Teardown : public testing::TestWithParam<Cell>
{
protected:
    void SetUp() override
    {
        if (is_sim) {
            sim_reset(1);
            options.set("NET_DEVICES", two_lanes ? "all" : "sim0");
        }
        options.set("TLS", GetParam().variant.tls).set("RNDV_THRESH", "64k");
        options.set("TCP_SNDBUF", "128k").set("TCP_RCVBUF", "128k");
        bool by_message = state == S3_DataQueued || state == S4_DataInFlight ||
                          state == R3_RtrSent || (state == R2_ReplyQueued && !is_sim);
        if (by_message) {
            options.set("RNDV_SCHEME", uses_put ? "put_zcopy" : "am");
        }
        sender    = std::make_unique<Node>(options);
        receiver  = std::make_unique<Node>(options);
        auto mode = uses_put ? UCP_ERR_HANDLING_MODE_NONE : UCP_ERR_HANDLING_MODE_PEER;
        forward   = &sender->connect(receiver->address(), mode);
        backward  = &receiver->connect(sender->address(), mode);
        for (int i = 0; i < 2; i++) {
            UcpTest::transfer(*forward, *receiver, 64 * KiB);
        }
        settle();
        REQUIRE(!is_sim || sim_counts.lanes == (two_lanes ? 4 : 2));
    }

    void TearDown() override
    {
        flood.clear();
        send    = Op();
        receive = Op();
        sender.reset();
        receiver.reset();
        EXPECT_EQ(0u, sim_counts.lanes + sim_counts.loans);
    }

    // Sends until the lane takes no more.
    void clog(Endpoint &ep, Node &peer)
    {
        size_t length = GetParam().variant.name == "tcp" ? 16 * KiB : 8;
        // An RDMA lane takes a whole window of sends that it cannot finish.
        size_t stuck = GetParam().variant.name == "env" ? 320 : 1;

        peer.paused = true;
        while (flood.size() < stuck || flood[flood.size() - stuck].done()) {
            REQUIRE(flood.size() < 10000);
            for (int i = 0; i < 64; i++) {
                flood.push_back(tag_send(ep, Span(original.data(), length), TAG + 1));
            }
            settle();
        }
    }

    // Given time, a clogged lane takes a little more: TCP after a delayed acknowledgement.
    void settle_unless(State clogged)
    {
        if (is_sim || state != clogged) {
            settle();
        }
    }

    void start_send()
    {
        send = tag_send(*forward, outgoing, TAG);
        send.then([&] { std::fill(outgoing.begin(), outgoing.end(), CANARY); });
        settle_unless(S1_RtsQueued);
    }

    void start_receive()
    {
        receive       = tag_recv(*receiver, incoming, TAG);
        has_a_receive = true;
        receive.then([&] {
            received = incoming;
            std::fill(incoming.begin(), incoming.end(), CANARY);
        });
        settle_unless(R2_ReplyQueued);
    }

    void enter_forced()
    {
        const uint32_t data      = UCS_BIT(uses_put ? SIM_ID_RMA : UCP_MSG_DATA);
        const uint32_t refused[] = {
            UCS_BIT(UCP_MSG_TAG_RTS), 0, 0, data, 0, 0, UCS_BIT(SIM_ID_RMA), 0, 0,
            UCS_BIT(UCP_MSG_DONE)};

        sim_settings.refused_ids = refused[state];
        sim_settings.queue_depth = 64;
        if (state != R5_AtsQueued) {
            sim_settings.held_rma = SIM_ALL_DEVICES;
            sim_settings.held_ids = UCS_BIT(UCP_MSG_DATA);
        }
        start_send();
        if (state != S1_RtsQueued && state != S2_RtsSent && state != R1_Unmatched) {
            start_receive();
        }
        if (state == R4_GetInFlight || state == S2_PeerReading ||
            (uses_put && state != S3_DataQueued)) {
            REQUIRE(sim_counts.rma_in_flight > 1);
        }
    }

    void enter_by_pausing()
    {
        if (state == S1_RtsQueued) {
            clog(*forward, *receiver);
        }
        start_send();
        if (state == R2_ReplyQueued || state == R5_AtsQueued) {
            clog(*backward, *sender);
        }
        if (state != S1_RtsQueued && state != S2_RtsSent && state != R1_Unmatched) {
            sender->paused = true;
            start_receive();
        }
        if (state == S3_DataQueued) {
            receiver->paused = true;
            sender->paused   = false;
            // No further: given time, a datagram lane's thread takes data for the paused worker.
            progress_until([&] { return !contains(describe(send), "RTS sent"); });
        }
    }

    void release_all_but_close()
    {
        sim_settings.refused_ids = sim_settings.held_ids = sim_settings.held_rma = 0;
        sender->paused = receiver->paused = false;
    }

    void expect_state()
    {
        const char *names[] = {"^queued",
                               "RTS sent",
                               "RTS sent",
                               "sending data|writing",
                               "leaving|the ATS|writing",
                               "",
                               "RTR queued|reading",
                               "RTR sent",
                               "reading",
                               "acknowledging"};

        if (state != R1_Unmatched) {
            std::string text = describe(our_op());
            EXPECT_TRUE(testing::internal::RE::PartialMatch(text, names[state])) << text;
        }
    }

    testing::AssertionResult is_on_canceled_list()
    {
        return contains(printed_by([&](FILE *file) { ucp_ep_print_info(our_ep(), file); }),
                        "canceled: 1 ");
    }

    void expect_parked_until_the_last_lane(Op &close)
    {
        EXPECT_TRUE(is_on_canceled_list());
        EXPECT_FALSE(our_op().done());
        release_all_but_close();
        if (is_sim) {
            settle();
            ASSERT_FALSE(our_op().done()) << "it completed while a lane was alive";
            EXPECT_TRUE(is_on_canceled_list());
            EXPECT_TRUE(contains(printed_by([&](FILE *file) { ucp_ep_print_info(our_ep(), file); }),
                                 "lanes: 1\n"));
        }
        if (event == ForceClose) {
            close.then([&] { EXPECT_TRUE(our_op().done()) << "the close request came first"; });
        }
    }

    void end_abruptly()
    {
        bool is_parked = state != S1_RtsQueued && state != R1_Unmatched &&
                         state != R2_ReplyQueued && state != R5_AtsQueued;
        Op close;

        sim_settings.held_close = two_lanes ? 2 : 1;
        if (event == ForceClose) {
            close = force_close(our_ep());
        } else if (is_sim) {
            sim_break_lanes(ours().worker, 1);
            progress_until(
                [&] { return our_ep().errors == 1 || (uses_put && is_on_canceled_list()); });
        } else {
            destroy(is_sending ? *receiver : *sender);
            ours().paused = false;
            progress_until([&] { return our_ep().errors == 1; });
        }
        if (is_parked && (is_sim || event == ForceClose)) {
            expect_parked_until_the_last_lane(close);
        } else if (!is_parked && state != R1_Unmatched && (is_sim || event == ForceClose)) {
            EXPECT_TRUE(our_op().done()) << "nothing can reach its buffer, so it must not wait";
        }
        release_all_but_close();
        sim_settings.held_close = 0;
        if (state == R1_Unmatched) {
            start_receive();
        }
        ucs_status_t status = our_op().wait();
        if (state == R5_AtsQueued) {
            EXPECT_OK(status);
        } else if (event == ForceClose && state != R1_Unmatched) {
            EXPECT_EQ(UCS_ERR_CANCELED, status);
        } else {
            EXPECT_TRUE(UCS_STATUS_IS_ERR(status));
        }
        EXPECT_OK(event == ForceClose ? close.wait() : flush_close(our_ep()).wait());
        EXPECT_EQ(event == PeerFailure && !uses_put, our_ep().errors);
    }

    void end_by_flush_close()
    {
        Op close = flush_close(our_ep());

        settle();
        EXPECT_FALSE(send.done());
        EXPECT_TRUE(close.done() || (state != S2_RtsSent && state != R1_Unmatched));
        release_all_but_close();
        if (!has_a_receive) {
            start_receive();
        }
        EXPECT_OK(send.wait());
        EXPECT_OK(receive.wait());
        EXPECT_OK(close.wait());
    }

    // No callback runs, and the buffer is the caller's again on return.
    void destroy(Node &node)
    {
        bool is_sender = &node == sender.get();

        for (Op &op : flood) {
            if (is_sender == (state == S1_RtsQueued)) {
                op.abandon();
            }
        }
        if (is_sender || has_a_receive) {
            (is_sender ? send : receive).abandon();
        }
        node.destroy_worker();
        Bytes &buffer = is_sender ? outgoing : incoming;
        std::fill(buffer.begin(), buffer.end(), CANARY);
    }

    // The peer gets the original bytes or an error, and nothing writes a buffer after its end.
    void expect_a_clean_aftermath()
    {
        release_all_but_close();
        settle();
        if (receiver->worker != nullptr && !has_a_receive) {
            start_receive();
            if (state == S1_RtsQueued) {
                ASSERT_FALSE(receive.done()) << "an RTS left after the teardown";
                ucp_request_cancel(receiver->worker, receive.request());
            }
        }
        if (receiver->worker != nullptr && receive.wait() == UCS_OK) {
            EXPECT_TRUE(same(original, received));
            EXPECT_TRUE(event == FlushClose || (state != S2_RtsSent && state != R1_Unmatched));
        }
        if (sender->worker != nullptr) {
            send.wait();
        }
        settle();
        EXPECT_TRUE(same(Bytes(size, CANARY), incoming));
    }

    Node &ours()
    {
        return is_sending ? *sender : *receiver;
    }

    Endpoint &our_ep()
    {
        return is_sending ? *forward : *backward;
    }

    Op &our_op()
    {
        return is_sending ? send : receive;
    }

    const State state     = GetParam().state;
    const Event event     = GetParam().event;
    const bool is_sim     = GetParam().variant.tls == "sim";
    const bool two_lanes  = GetParam().variant.name == "sim2";
    const bool is_sending = state < R1_Unmatched;
    // Nobody writes into a peer that handles failures, which a forced close needs.
    const bool uses_put =
        is_sim && event != ForceClose &&
        (state == S3_DataQueued || state == S4_DataInFlight || state == R3_RtrSent);
    const size_t size    = state == S3_DataQueued && !is_sim ? 16 * MiB : 320 * KiB;
    const Bytes original = pattern(size);
    Bytes outgoing = original, incoming = Bytes(size), received;
    CapturedOutput log;
    NodeOptions options;
    std::unique_ptr<Node> sender, receiver;
    Endpoint *forward  = nullptr;
    Endpoint *backward = nullptr;
    Op send, receive;
    Ops flood;
    bool has_a_receive = false;
};

TEST_P(Teardown, Cell)
{
    is_sim ? enter_forced() : enter_by_pausing();
    expect_state();
    if (event == FlushClose) {
        end_by_flush_close();
    } else if (event == WorkerDestroy) {
        destroy(ours());
    } else {
        end_abruptly();
    }
    expect_a_clean_aftermath();
}

// A real lane gives no hold on an operation in flight, and only one that reads has an ATS.
std::vector<Cell> cells(const std::vector<Variant> &transports)
{
    std::vector<Cell> list;

    for (const Variant &variant : transports) {
        for (int i = 0; i < NUM_STATES * NUM_EVENTS; i++) {
            auto state     = static_cast<State>(i / NUM_EVENTS);
            bool needs_sim = state == S2_PeerReading || state == S4_DataInFlight ||
                             state == R4_GetInFlight ||
                             (state == R5_AtsQueued && variant.name != "shm");
            if (variant.tls == "sim" || !needs_sim) {
                list.push_back({variant, state, static_cast<Event>(i % NUM_EVENTS)});
            }
        }
    }
    return list;
}

INSTANTIATE_TEST_SUITE_P(Sim, Teardown,
                         testing::ValuesIn(cells({{"sim1", "sim"}, {"sim2", "sim"}})),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Real, Teardown, testing::ValuesIn(cells(variants(Reach::two_workers))),
                         testing::PrintToStringParamName());

// Further interleavings, on two sim lanes.
class Forced : public testing::Test
{
protected:
    static NodeOptions sim_options()
    {
        sim_reset(1);
        return NodeOptions().set("TLS", "sim");
    }

    Endpoint &connect()
    {
        Endpoint &ep = sender.connect(receiver.address(), UCP_ERR_HANDLING_MODE_PEER);
        for (int i = 0; i < 2; i++) {
            UcpTest::transfer(ep, receiver, size);
        }
        return ep;
    }

    // An answer of each kind to the first request that either worker ever named.
    void deliver_late_messages()
    {
        const uint64_t id    = UCS_BIT(32);
        const uint64_t rtr[] = {id, id, size, 0}, data[] = {id, 0, 0}, done[] = {id, UCS_OK};

        for (const Node *node : {&sender, &receiver}) {
            sim_deliver(node->worker, UCP_MSG_RTR, rtr, 8, 8 + offsetof(ucp_wire_offer_t, keys));
            sim_deliver(node->worker, UCP_MSG_DATA, data, sizeof(ucp_wire_data_t), sizeof(data));
            sim_deliver(node->worker, UCP_MSG_DONE, done, 0, sizeof(ucp_wire_done_t));
        }
        settle();
    }

    const size_t size    = 256 * KiB;
    const Bytes original = pattern(size);
    Bytes incoming       = Bytes(size);
    Node sender{sim_options()};
    Node receiver{sim_options()};
};

TEST_F(Forced, LateAnswersAreDroppedAfterTheSlotIsReusedAndAfterReconnecting)
{
    for (int round = 0; round < 2; round++) {
        Endpoint &ep = connect();
        deliver_late_messages();
        Op send = tag_send(ep, original, TAG);
        deliver_late_messages();
        ASSERT_FALSE(send.done());
        EXPECT_OK(tag_recv(receiver, incoming, TAG).wait());
        EXPECT_OK(send.wait());
        EXPECT_TRUE(same(original, incoming));
        EXPECT_OK(force_close(ep).wait());
        settle();
    }
}

TEST_F(Forced, AnAtsDoesNotEndAParkedSend)
{
    Op send      = tag_send(connect(), original, TAG);
    Endpoint &ep = connect();
    Op parked    = tag_send(ep, original, TAG + 1);

    settle();
    sim_settings.held_close = SIM_ALL_DEVICES;
    Op close                = force_close(ep);
    EXPECT_OK(tag_recv(receiver, incoming, TAG + 1).wait());
    settle();
    EXPECT_FALSE(parked.done());
    sim_settings.held_close = 0;
    EXPECT_EQ(UCS_ERR_CANCELED, parked.wait());

    // The other endpoint lent the same buffer, and is unharmed.
    incoming = Bytes(size);
    EXPECT_OK(tag_recv(receiver, incoming, TAG).wait());
    EXPECT_OK(send.wait());
    EXPECT_TRUE(same(original, incoming));
}

TEST_F(Forced, ACallbackMaySendOnItsEndpointAndCloseAnother)
{
    Endpoint &ep    = connect();
    Endpoint &other = connect();
    Op parked       = tag_send(ep, original, TAG);
    Op bystander    = tag_send(other, original, TAG);
    Op again, close, close_other;

    ep.on_error = [&] { again = tag_send(ep, original, TAG), close = force_close(ep); };
    parked.then([&] { close_other = force_close(other); });
    settle();
    const uint8_t junk = 0;
    CapturedOutput log;
    ASSERT_TRUE(sim_deliver(sender.worker, UCP_MSG_DONE, &junk, 0, 1));
    EXPECT_EQ(UCS_ERR_IO_ERROR, parked.wait());
    EXPECT_EQ(UCS_ERR_IO_ERROR, again.wait());
    EXPECT_EQ(UCS_ERR_CANCELED, bystander.wait());
    EXPECT_OK(close.wait());
    EXPECT_OK(close_other.wait());
    EXPECT_TRUE(contains(log.text(), "malformed"));
}

TEST_F(Forced, AFailureEndsAFlushCloseWithItsStatus)
{
    Endpoint &ep             = connect();
    sim_settings.refused_ids = UCS_BIT(UCP_MSG_TAG_RTS);
    Op send                  = tag_send(ep, original, TAG);
    Op close                 = flush_close(ep);

    settle();
    ASSERT_FALSE(close.done());
    sim_break_lanes(sender.worker, SIM_ALL_DEVICES);
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, send.wait());
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, close.wait());
}

TEST_F(Forced, AFailedFragmentWaitsForTheOthers)
{
    Endpoint &ep          = connect();
    sim_settings.held_rma = SIM_ALL_DEVICES;
    Op send               = tag_send(ep, original, TAG);
    Op receive            = tag_recv(receiver, incoming, TAG);

    settle();
    sim_settings.held_rma = 2;
    sim_settings.fault    = 1024;
    progress_until([&] { return ep.errors == 1; });
    ASSERT_GT(sim_counts.rma_in_flight, 0u);
    EXPECT_FALSE(receive.done());
    sim_settings.held_rma = 0;
    EXPECT_TRUE(UCS_STATUS_IS_ERR(receive.wait()));
    EXPECT_TRUE(UCS_STATUS_IS_ERR(send.wait()));
}

} // namespace
} // namespace test
