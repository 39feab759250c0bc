// Each fault that the software EFA device injects does what it says, and only where it is aimed.
#include "efa_port.h"

#include <algorithm>

namespace test
{
namespace
{

#define FAULT(name) DEVICE_TEST(EfaFaults, name)

// The wr_id of each completed send, in order.
std::vector<uint64_t> sent_ids(const Port &port)
{
    std::vector<uint64_t> ids;

    for (const ibv_wc &wc : port.polled()) {
        if (!(wc.opcode & IBV_WC_RECV)) {
            ids.push_back(wc.wr_id);
        }
    }
    return ids;
}

void send_numbered(const Port &port, uint64_t count)
{
    for (uint64_t id = 0; id < count; id++) {
        port.receive();
        port.ex->wr_id = id;
        REQUIRE(port.send() == 0);
    }
}

FAULT(ManualStepsReplayFromASeed)
{
    Port port;
    auto order_with = [&](long seed) {
        std::vector<uint64_t> order;
        efa_set("seed", seed);
        for (int round = 0; round < 8; round++) {
            send_numbered(port, 4);
            usleep(1000);
            EXPECT_TRUE(port.polled().empty()) << "neither time nor polling moves the device";
            while (efa_step() > 0) {
            }
            for (uint64_t id : sent_ids(port)) {
                order.push_back(id);
            }
        }
        return order;
    };

    efa_set("manual", 1);
    port.start();
    std::vector<uint64_t> first = order_with(5);
    EXPECT_EQ(32U, first.size());
    EXPECT_EQ(first, order_with(5));
    EXPECT_NE(first, order_with(6));
    EXPECT_GT(efa_count("reordered"), 0);
    EXPECT_GT(efa_count("reordered_completions"), 0);
}

FAULT(OneRequestIsHeldAndReleased)
{
    Port port;

    take_control();
    efa_set("hold_wr", 2);
    send_numbered(port.start(), 3);
    EXPECT_EQ(1, efa_step());
    EXPECT_EQ((std::vector<uint64_t>{0, 2}), sent_ids(port));
    EXPECT_EQ(1, efa_count("held"));
    efa_set("hold_wr", 0);
    EXPECT_EQ(0, efa_step());
    EXPECT_EQ(std::vector<uint64_t>{1}, sent_ids(port));
}

FAULT(ASendOvertakesAWriteAndItsReplyOvertakesItsCompletion)
{
    Port port;
    Port peer;

    take_control();
    port.more_operations = IBV_QP_EX_WITH_RDMA_WRITE;
    port.start().aim_at(peer.start());
    peer.aim_at(port);
    port.receive();
    peer.receive();
    port.data[0] = 1;
    efa_set("aim_qp", port.qp->qp_num);
    efa_set("hold", HOLD_WRITES | HOLD_COMPLETIONS);
    ASSERT_EQ(0, port.write(peer.reg(ALL)));
    ASSERT_EQ(0, port.send());
    efa_step();
    ASSERT_EQ(1U, peer.polled().size());
    EXPECT_EQ(0, peer.data[0]);
    ASSERT_EQ(0, peer.send());
    EXPECT_EQ(2, efa_step());
    EXPECT_EQ(IBV_WC_RECV, port.polled().at(0).opcode);
    efa_set("hold", 0);
    EXPECT_EQ(0, efa_step());
    EXPECT_EQ(1, peer.data[0]);
}

FAULT(ATransferRepeatsAPieceOrStopsHalfway)
{
    Port port;
    Port peer;
    auto placed = [&] { return static_cast<size_t>(std::count(peer.data, peer.data + SIZE, 1)); };

    port.more_operations = IBV_QP_EX_WITH_RDMA_WRITE;
    port.start().aim_at(peer.start());
    memset(port.data, 1, SIZE);
    efa_set("fail_wr", 1);
    EXPECT_OUTCOME(port, write(peer.reg(ALL), SIZE), IBV_WC_RESP_TIMEOUT_ERR, 13);
    EXPECT_NEAR(SIZE / 2.0, placed(), 8);
    EXPECT_EQ(1, efa_count("cut_transfers"));
    EXPECT_OUTCOME(port, write(peer.reg(ALL), SIZE), IBV_WC_SUCCESS, 0);
    EXPECT_EQ(SIZE, placed());
    EXPECT_EQ(1, efa_count("repeated_pieces"));
}

FAULT(EachVendorErrorHasItsStatus)
{
    const std::pair<uint32_t, ibv_wc_status> table[] = {
        {1, IBV_WC_WR_FLUSH_ERR},       {2, IBV_WC_LOC_QP_OP_ERR},
        {3, IBV_WC_LOC_QP_OP_ERR},      {4, IBV_WC_LOC_QP_OP_ERR},
        {5, IBV_WC_LOC_PROT_ERR},       {6, IBV_WC_LOC_LEN_ERR},
        {7, IBV_WC_REM_ACCESS_ERR},     {8, IBV_WC_REM_ABORT_ERR},
        {9, IBV_WC_REM_INV_RD_REQ_ERR}, {10, IBV_WC_RNR_RETRY_EXC_ERR},
        {11, IBV_WC_REM_INV_REQ_ERR},   {12, IBV_WC_BAD_RESP_ERR},
        {13, IBV_WC_RESP_TIMEOUT_ERR},  {14, IBV_WC_REM_OP_ERR},
        {15, IBV_WC_RESP_TIMEOUT_ERR},  {18, IBV_WC_REM_INV_REQ_ERR},
        {99, IBV_WC_GENERAL_ERR}};
    Port port;
    Port peer;

    port.start().aim_at(peer.start());
    peer.receive();
    efa_set("fail_wr", -1);
    for (bool is_old : {false, true}) {
        efa_set("old_status", is_old);
        for (auto [error, status] : table) {
            efa_set("fail_error", error);
            bool is_general = is_old && (error == 7 || error >= 14);
            EXPECT_EQ(std::make_pair(is_general ? IBV_WC_GENERAL_ERR : status, error),
                      port.outcome(port.send()));
        }
    }
    EXPECT_EQ(2 * std::size(table), efa_count("injected_errors"));
    EXPECT_TRUE(peer.polled().empty());
    efa_set("fail_delivered", 1);
    EXPECT_OUTCOME(port, send(), IBV_WC_GENERAL_ERR, 99);
    EXPECT_EQ(IBV_WC_SUCCESS, peer.await(true).status);
}

FAULT(FaultsHitOnlyWhatTheyAreAimedAt)
{
    Port port;
    Port near;
    efa_set("host", 1);
    Port far;
    auto error_to = [&](const Port &peer) {
        port.aim_at(peer);
        peer.receive();
        uint32_t error = port.outcome(port.send()).second;
        peer.polled();
        return error;
    };

    port.start(), near.start(), far.start();
    efa_set("fail_error", 15);
    for (auto [fault, value, error] : {std::tuple{"fail_wr", -1, 15U}, {"rnr", 100, 10U}}) {
        EfaSetting everywhere(fault, value);
        {
            EfaSetting aim("aim_host", 1);
            EXPECT_EQ(0U, error_to(near));
            EXPECT_EQ(error, error_to(far));
        }
        {
            EfaSetting aim("aim_peer_qp", near.qp->qp_num);
            EXPECT_EQ(error, error_to(near));
            EXPECT_EQ(0U, error_to(far));
        }
        for (auto [name, miss] :
             {std::pair{"aim_qp", long{near.qp->qp_num}}, {"aim_opcodes", HOLD_READS}}) {
            EfaSetting aim(name, miss);
            EXPECT_EQ(0U, error_to(near));
        }
    }
}

FAULT(RetriesAreNoneFewOrEndless)
{
    take_control();
    for (uint8_t retries : {0, 3, 7}) {
        Port port;
        int tries    = 1;
        port.retries = retries;
        ASSERT_EQ(0, port.start().send());
        for (; efa_step() > 0; tries++) {
            ASSERT_TRUE(tries != 100 || port.receive() == 0);
        }
        EXPECT_EQ(retries == 7 ? 101 : retries + 1, tries);
        EXPECT_EQ(retries == 7 ? 0U : 10U, port.await().vendor_err);
    }
}

FAULT(AWrongQkeyMayBeDroppedInSilence)
{
    Port port;
    Port peer;

    port.start().aim_at(peer.start());
    port.qkey++;
    peer.receive();
    efa_set("silent_qkey", 1);
    EXPECT_OUTCOME(port, send(), IBV_WC_SUCCESS, 0);
    EXPECT_TRUE(peer.polled().empty());
    EXPECT_EQ(1, efa_count("dropped"));
}

FAULT(NumbersAreReusedAndOldPacketsComeLate)
{
    Port port;
    Port peer;

    take_control();
    efa_set("ghosts", 1);
    port.start().aim_at(peer.start());
    ibv_mr *region = port.reg(0);
    uint32_t key = region->lkey, number = port.qp->qp_num, handle = peer.ah->handle;
    uct_verbs.dereg_mr(region);
    EXPECT_EQ(key, port.reg(0)->lkey);
    uct_verbs.destroy_ah(peer.ah);
    EXPECT_EQ(handle, uct_verbs.create_ah(peer.pd, &port.route)->handle);

    ASSERT_EQ(0, port.send(1));
    uct_verbs.destroy_qp(port.qp);
    port.start().aim_at(peer);
    peer.receive();
    peer.receive();
    ASSERT_EQ(0, port.send(2));
    efa_step();
    for (uint32_t length : {2, 1}) {
        ibv_wc wc = peer.await(true);
        EXPECT_EQ(number, wc.src_qp);
        EXPECT_EQ(length, wc.byte_len);
    }
    EXPECT_EQ(1, efa_count("ghost_packets"));
}

FAULT(TheNthCreationOrRegistrationFails)
{
    Port port;

    efa_set("fail_create", 2);
    EXPECT_EQ(0, port.create());
    EXPECT_EQ(nullptr, uct_verbs.create_ah(port.pd, &port.route));
    EXPECT_EQ(0, port.create());
    efa_set("fail_reg", 2);
    EXPECT_NE(nullptr, port.reg(0));
    EXPECT_EQ(nullptr, port.reg(0));
    EXPECT_NE(nullptr, port.reg(0));
    efa_set("queue", 2);
    EXPECT_EQ(EINVAL, port.create());
}

} // namespace
} // namespace test
