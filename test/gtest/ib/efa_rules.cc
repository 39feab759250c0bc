// Breaks each rule of the software EFA device on purpose.
#include "efa_port.h"

#include <sys/resource.h>
#include <sys/syscall.h>

#include <csignal>
#include <thread>

namespace test
{
namespace
{

#define RULE(name) DEVICE_TEST(EfaRules, name)

void expect_abort(const char *cause, const std::function<void()> &misuse)
{
    CapturedOutput output;
    rlimit no_core = {0, 0};

    setrlimit(RLIMIT_CORE, &no_core);
    EXPECT_EQ(128 + SIGABRT, run_in_child(misuse)) << cause;
    EXPECT_TRUE(contains(output.text(), cause));
}

// How many times `make` succeeds before the device runs out.
int count_until_full(const std::function<bool()> &make)
{
    int count = 0;

    while (count < 2000 && make()) {
        count++;
    }
    EXPECT_EQ(ENOMEM, errno);
    return count;
}

RULE(Queries)
{
    Port port;
    efadv_device_attr efa = garbage<efadv_device_attr>();
    ibv_port_attr attr;
    ibv_gid gid;
    __be16 pkey;

    EXPECT_EQ(EINVAL, uct_verbs.query_port(port.context, 2,
                                           reinterpret_cast<_compat_ibv_port_attr *>(&attr)));
    EXPECT_NE(0, uct_verbs.query_gid(port.context, 1, 1, &gid));
    EXPECT_NE(0, uct_verbs.query_pkey(port.context, 1, 1, &pkey));
    EXPECT_EQ(EINVAL, DEVICE_CALL(efadv_query_device)(port.context, &efa, 8));
    ASSERT_EQ(0, DEVICE_CALL(efadv_query_device)(port.context, &efa,
                                                 offsetof(efadv_device_attr, device_caps)));
    EXPECT_EQ(32, efa.inline_buf_size);
    EXPECT_EQ(garbage<uint32_t>(), efa.device_caps) << "it lies beyond the given length";
}

RULE(WhatTheDeviceLacksFailsCleanly)
{
    Port port;
    ibv_srq_init_attr srq = {};
    ibv_qp_init_attr rc   = {nullptr, port.cq, port.cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_RC};

    EXPECT_EQ(nullptr, uct_verbs.create_srq(port.pd, &srq));
    EXPECT_EQ(nullptr, uct_verbs.create_qp(port.pd, &rc));
    EXPECT_EQ(EOPNOTSUPP, errno);
    EXPECT_EQ(EOPNOTSUPP, DEVICE_CALL(ibv_attach_mcast)(port.start().qp, &port.route.grh.dgid, 0));
}

// Queues and handles are counted on the whole fabric, where other tests' are taken over.
RULE(ObjectLimits)
{
    Port port;

    EXPECT_EQ(255, count_until_full([&] { return uct_verbs.alloc_pd(port.context) != nullptr; }));
    EXPECT_EQ(256, count_until_full([&] { return port.create() == 0; }));
    EXPECT_EQ(255, count_until_full([&] {
                  return uct_verbs.create_cq(port.context, 1, nullptr, nullptr, 0) != nullptr;
              }));
    EXPECT_EQ(1023, count_until_full([&] {
                  port.route.grh.dgid.global.interface_id =
                      htobe64(be64toh(port.route.grh.dgid.global.interface_id) + 1);
                  return uct_verbs.create_ah(port.pd, &port.route) != nullptr;
              }));
}

RULE(QueuePairAttributes)
{
    Port port;
    ibv_srq srq = {};

    EXPECT_EQ(EOPNOTSUPP, port.create([](auto &attr) { attr.comp_mask |= IBV_QP_INIT_ATTR_XRCD; }));
    EXPECT_EQ(EINVAL, port.create([](auto &attr) { attr.comp_mask &= ~IBV_QP_INIT_ATTR_PD; }));
    EXPECT_EQ(EINVAL, port.create([](auto &attr) { attr.send_cq = nullptr; }));
    EXPECT_EQ(EINVAL, port.create([](auto &attr) { attr.recv_cq = nullptr; }));
    EXPECT_EQ(EINVAL, port.create([&](auto &attr) { attr.srq = &srq; }));
    EXPECT_EQ(EINVAL, port.create([](auto &attr) { attr.cap = {1, 16385, 1, 2, 0}; }));
    for (size_t byte = 0; byte < sizeof(port.efa); byte++) {
        reinterpret_cast<char *>(&port.efa)[byte] = 1;
        EXPECT_EQ(EINVAL, port.create()) << byte;
        port.efa = {};
    }
    ibv_qp_attr attr;
    ibv_qp_init_attr init;
    ASSERT_EQ(0, port.create([](auto &asked) { asked.cap = {3, 5, 1, 1, 0}; }));
    DEVICE_CALL(ibv_query_qp)(port.qp, &attr, IBV_QP_CAP, &init);
    EXPECT_EQ(4U, attr.cap.max_send_wr);
    EXPECT_EQ(8U, attr.cap.max_recv_wr);

    ScopedEnv profile("EFA_SIM_PROFILE", "wide");
    Port wide;
    EXPECT_EQ(0, wide.create([](auto &asked) { asked.cap = {2048, 1, 1, 1, 80}; }));
    EXPECT_EQ(EINVAL, wide.create([](auto &asked) { asked.cap = {2049, 1, 1, 1, 80}; }));
    EXPECT_EQ(EINVAL, wide.create([](auto &asked) { asked.cap = {1, 1, 1, 1, 81}; }));
}

RULE(CompletionQueues)
{
    Port port;
    Port peer;
    ibv_cq_init_attr_ex attr = {4};
    efadv_cq_init_attr efa   = {0, EFADV_WC_EX_WITH_SGID};
    ibv_poll_cq_attr poll    = {};
    ibv_gid gid;

    EXPECT_EQ(nullptr, uct_verbs.create_cq(port.context, 0, nullptr, nullptr, 0));
    attr.wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    EXPECT_EQ(nullptr, ibv_create_cq_ex(port.context, &attr));
    attr.wc_flags = IBV_WC_EX_WITH_SLID;
    attr.channel  = uct_verbs.create_comp_channel(peer.context);
    ibv_cq_ex *cq = DEVICE_CALL(efadv_create_cq)(peer.context, &attr, &efa, sizeof(efa));
    ASSERT_NE(nullptr, cq);
    EXPECT_EQ(EBUSY, uct_verbs.destroy_comp_channel(attr.channel));
    EXPECT_EQ(nullptr, cq->read_byte_len) << "it was not asked for";

    peer.cq = ibv_cq_ex_to_cq(cq);
    port.start().aim_at(peer.start());
    for (bool is_known : {true, false}) {
        peer.receive();
        ASSERT_EQ(0, port.send());
        EXPECT_EQ(0x5a5a5a5aU, port.await().byte_len) << "a sender's is undefined";
        ASSERT_EQ(0, ibv_start_poll(cq, &poll));
        EXPECT_EQ(is_known ? peer.ah->handle : 0xffff, ibv_wc_read_slid(cq));
        EXPECT_EQ(is_known ? -ENOENT : 0,
                  efadv_wc_read_sgid(DEVICE_CALL(efadv_cq_from_ibv_cq_ex)(cq), &gid));
        ibv_end_poll(cq);
        ASSERT_TRUE(!is_known || uct_verbs.destroy_ah(peer.ah) == 0);
    }
}

RULE(AddressHandles)
{
    Port port;
    ibv_ah_attr local = port.route, second_port = port.route;

    local.is_global      = 0;
    second_port.port_num = 2;
    EXPECT_EQ(nullptr, uct_verbs.create_ah(port.pd, &local));
    EXPECT_EQ(nullptr, uct_verbs.create_ah(port.pd, &second_port));

    ibv_ah *twin = uct_verbs.create_ah(port.pd, &port.route);
    EXPECT_EQ(port.ah->handle, twin->handle);
    {
        EfaSetting hold("hold", HOLD_SENDS);
        ASSERT_EQ(0, port.start().send());
        EXPECT_EQ(std::make_pair(IBV_WC_WR_FLUSH_ERR, 1U),
                  port.outcome(uct_verbs.destroy_ah(twin)));
    }
    port.route.grh.dgid.raw[14]++;
    port.ah = uct_verbs.create_ah(port.pd, &port.route);
    efa_set("timeout_ms", 20);
    EXPECT_OUTCOME(port, send(), IBV_WC_RESP_TIMEOUT_ERR, 15) << "there is no such host";
    port.route.grh.dgid.raw[0]++;
    EXPECT_EQ(nullptr, uct_verbs.create_ah(port.pd, &port.route)) << "it is in another zone";
}

RULE(ADeviceHasOneBudgetOfPagesAndACapForAWritableRegion)
{
    Port port;
    Port other;
    const size_t huge = 5 * GiB;
    void *addresses =
        mmap(nullptr, huge, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    EXPECT_EQ(nullptr, uct_verbs.reg_mr_iova2(port.pd, addresses, huge,
                                              reinterpret_cast<uintptr_t>(addresses),
                                              IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    EXPECT_EQ(EINVAL, errno);
    efa_set("host", 7);
    Port far;
    efa_set("pages", (efa_count("locked_bytes") * 2 / 3 + 4095) / 4096);
    EXPECT_EQ(nullptr, port.reg(0)) << "its own pages and the other context's count";
    EXPECT_NE(nullptr, far.reg(0));
}

RULE(QueueLimits)
{
    Port port;

    EXPECT_EQ(EOPNOTSUPP, port.create([](auto &attr) { attr.qp_type = IBV_QPT_RC; }));
    EXPECT_EQ(EOPNOTSUPP, port.create([](auto &attr) {
        attr.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    }));
    for (ibv_qp_cap cap : {ibv_qp_cap{4097, 1, 1, 1, 0},
                           {1, 32769, 1, 1, 0},
                           {1, 1, 3, 1, 0},
                           {1, 1, 1, 4, 0},
                           {1, 1, 1, 0, 0},
                           {1, 1, 1, 1, 33}}) {
        EXPECT_EQ(EINVAL, port.create([&](auto &attr) { attr.cap = cap; }));
    }
    EXPECT_EQ(nullptr, uct_verbs.create_cq(port.context, 32769, nullptr, nullptr, 0));
    EXPECT_EQ(EOPNOTSUPP, ibv_req_notify_cq(port.cq, 1));
    ASSERT_EQ(0, port.create());
    EXPECT_EQ(nullptr, port.ex->wr_rdma_write);
    EXPECT_EQ(EBUSY, uct_verbs.destroy_cq(port.cq));
    EXPECT_EQ(EBUSY, uct_verbs.dealloc_pd(port.pd));
}

RULE(MissingCapabilities)
{
    ScopedEnv profile("EFA_SIM_PROFILE", "send-only");
    Port port;

    EXPECT_EQ(EOPNOTSUPP, port.create());
    EXPECT_EQ(nullptr, port.reg(IBV_ACCESS_REMOTE_READ));
    ibv_cq_init_attr_ex attr = {4};
    efadv_cq_init_attr efa   = {0, EFADV_WC_EX_WITH_SGID};
    EXPECT_EQ(nullptr, DEVICE_CALL(efadv_create_cq)(port.context, &attr, &efa, sizeof(efa)));
    ASSERT_EQ(0, port.create([](auto &asked) { asked.send_ops_flags = IBV_QP_EX_WITH_SEND; }));
    EXPECT_EQ(EOPNOTSUPP, port.move(IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY));

    ScopedEnv reads("EFA_SIM_PROFILE", "read-only");
    Port reader;
    reader.more_operations = IBV_QP_EX_WITH_RDMA_WRITE;
    EXPECT_EQ(EOPNOTSUPP, reader.create());
    EXPECT_EQ(nullptr, reader.reg(ALL));
    EXPECT_EQ(nullptr, uct_verbs.create_cq(port.context, 1, nullptr,
                                           uct_verbs.create_comp_channel(port.context), 0));
}

RULE(States)
{
    Port port;

    ASSERT_EQ(0, port.create());
    EXPECT_EQ(EINVAL, port.receive());
    EXPECT_EQ(EINVAL, port.move(IBV_QPS_RTR, IBV_QP_STATE));
    EXPECT_EQ(EINVAL, port.move(IBV_QPS_INIT, INIT_MASK & ~IBV_QP_QKEY));
    EXPECT_EQ(EOPNOTSUPP, port.move(IBV_QPS_INIT, INIT_MASK | IBV_QP_ACCESS_FLAGS));
    EXPECT_EQ(EPERM, port.move(IBV_QPS_INIT, INIT_MASK, 0x80000000));
    for (auto [number, pkey_index] : {std::pair{2, 0}, {1, 1}}) {
        ibv_qp_attr attr = {IBV_QPS_INIT};
        attr.port_num    = number;
        attr.pkey_index  = pkey_index;
        EXPECT_EQ(EINVAL, uct_verbs.modify_qp(port.qp, &attr, INIT_MASK));
    }
    ASSERT_EQ(0, port.move(IBV_QPS_INIT, INIT_MASK));
    Port sender;
    sender.start().aim_at(port);
    ASSERT_EQ(0, port.receive());
    EXPECT_OUTCOME(sender, send(), IBV_WC_REM_INV_RD_REQ_ERR, 9);
    EXPECT_EQ(EINVAL, port.move(IBV_QPS_RTR, IBV_QP_STATE | IBV_QP_RNR_RETRY));
    ASSERT_EQ(0, port.move(IBV_QPS_RTR, IBV_QP_STATE));
    EXPECT_EQ(EINVAL, port.send());
    EXPECT_EQ(EINVAL, port.move(IBV_QPS_RTS, IBV_QP_STATE));
    ASSERT_EQ(0, port.move(IBV_QPS_ERR, IBV_QP_STATE));
    EXPECT_EQ(EINVAL, port.receive());
}

RULE(Registration)
{
    Port port;

    EXPECT_EQ(nullptr, port.reg(ALL | IBV_ACCESS_REMOTE_ATOMIC));
    EXPECT_EQ(nullptr, port.reg(IBV_ACCESS_REMOTE_WRITE));
    EXPECT_EQ(nullptr, uct_verbs.reg_mr_iova2(port.pd, port.data, 8, port.address() + 1, 0));
    for (size_t length : {size_t{0}, 96 * GiB + 1}) {
        EXPECT_EQ(nullptr, uct_verbs.reg_mr_iova2(port.pd, port.data, length, port.address(), 0));
        EXPECT_EQ(EINVAL, errno);
    }
    mprotect(port.data, SIZE, PROT_NONE);
    EXPECT_EQ(nullptr, port.reg(0));
    EXPECT_EQ(EFAULT, errno);
    mprotect(port.data, SIZE, PROT_READ);
    EXPECT_EQ(nullptr, port.reg(ALL));
    EXPECT_NE(nullptr, port.reg(0));
    EfaSetting budget("memlock", SIZE);
    EXPECT_EQ(nullptr, port.reg(0));
    EXPECT_EQ(ENOMEM, errno);
}

RULE(Posting)
{
    Port port;
    ibv_qp_ex *ex     = port.start().ex;
    ibv_sge pieces[3] = {};

    EXPECT_EQ(EINVAL,
              port.post([&] { ibv_wr_send(ex), ibv_wr_set_inline_data(ex, port.data, 33); }));
    EXPECT_EQ(EINVAL, port.post([&] { ibv_wr_send(ex), ibv_wr_set_sge_list(ex, 3, pieces); }));
    EXPECT_EQ(EINVAL,
              port.post([&] { ibv_wr_rdma_read(ex, 0, 0), ibv_wr_set_inline_data(ex, ex, 1); }));
    EXPECT_EQ(EINVAL, port.receive(8, 2));
    ibv_send_wr write = {0, nullptr, pieces, 1, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED};
    ibv_send_wr *bad  = nullptr;
    EXPECT_EQ(EINVAL, ibv_post_send(port.qp, &write, &bad));
    for (unsigned flags : {0, IBV_SEND_SIGNALED | IBV_SEND_FENCE}) {
        port.flags = flags;
        EXPECT_EQ(EINVAL, port.send());
    }
    port.flags = IBV_SEND_SIGNALED;
    EXPECT_EQ(ENOMEM, port.send(8, 5));
    ASSERT_EQ(0, port.send(8, 4)) << "the refused batch must be undone";
    while (efa_count("rnr_errors") < 4) {
        sched_yield();
    }
    EXPECT_EQ(ENOMEM, port.send()) << "a place is free only once its completion is polled";
    port.await();
    efa_set("hold", HOLD_SENDS); // or this one could take a receive
    EXPECT_EQ(0, port.send());
    for (int i = 0; i < 4; i++) {
        port.receive();
    }
    EXPECT_EQ(ENOMEM, port.receive());
}

RULE(AListIsPostedUpToItsBadRequest)
{
    Port port;
    ibv_sge piece      = {port.address(), 8, port.mr->lkey};
    ibv_send_wr second = {2, nullptr, &piece, 3, IBV_WR_SEND, IBV_SEND_SIGNALED};
    ibv_send_wr first  = {1, &second, &piece, 1, IBV_WR_SEND, IBV_SEND_SIGNALED};
    ibv_send_wr *bad   = nullptr;

    first.wr.ud = {port.ah, port.start().target, QKEY};
    EXPECT_EQ(EINVAL, ibv_post_send(port.qp, &first, &bad));
    EXPECT_EQ(&second, bad);
    EXPECT_EQ(1U, port.await().wr_id);
    EXPECT_EQ(1, efa_count("work_requests"));
}

RULE(LocalKeysAreCheckedWhenTheBytesMove)
{
    Port port;
    Port peer;
    ibv_mr *own = port.mr;

    port.start().aim_at(peer.start());
    port.mr = port.reg(0);
    EXPECT_OUTCOME(port, read(peer.reg(ALL)->rkey, peer.address()), IBV_WC_LOC_PROT_ERR, 5);
    {
        EfaSetting hold("hold", HOLD_SENDS);
        ASSERT_EQ(0, port.send());
        uct_verbs.dereg_mr(port.mr);
    }
    EXPECT_EQ(std::make_pair(IBV_WC_LOC_PROT_ERR, 5U), port.outcome(0));
    port.mr = uct_verbs.reg_mr_iova2(peer.pd, port.data, SIZE, port.address(), 0);
    EXPECT_OUTCOME(port, send(), IBV_WC_LOC_PROT_ERR, 5);

    port.mr = own;
    peer.mr = peer.reg(0);
    peer.receive();
    EXPECT_OUTCOME(port, send(), IBV_WC_REM_INV_REQ_ERR, 11);
    EXPECT_EQ(IBV_WC_LOC_PROT_ERR, peer.await(true).status);
}

RULE(InlineDataIsCopiedAtOnceAndAReceiveIsCut)
{
    Port port;

    take_control();
    port.start().receive(100000); // beyond its key, unless it is cut
    port.data[0] = 1;
    ASSERT_EQ(
        0, port.post([&] { ibv_wr_send(port.ex), ibv_wr_set_inline_data(port.ex, port.data, 1); }));
    port.data[0] = 2;
    efa_step();
    EXPECT_EQ(IBV_WC_SUCCESS, port.await(true).status);
    EXPECT_EQ(1, port.data[SIZE / 2]);
}

RULE(Writes)
{
    Port port;
    Port peer;
    ibv_sge pieces[2] = {};

    port.more_operations = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    port.start().aim_at(peer.start());
    ibv_qp_ex *ex = port.ex;
    ibv_mr *open  = peer.reg(ALL);
    EXPECT_EQ(EINVAL,
              port.post([&] { ibv_wr_rdma_write(ex, 0, 0), ibv_wr_set_sge_list(ex, 2, pieces); }));
    EXPECT_EQ(EINVAL,
              port.post([&] { ibv_wr_rdma_write(ex, 0, 0), ibv_wr_set_inline_data(ex, ex, 1); }));
    EXPECT_OUTCOME(port, write(open), IBV_WC_SUCCESS, 0);
    EXPECT_OUTCOME(port, write(peer.reg(IBV_ACCESS_REMOTE_READ)), IBV_WC_REM_ACCESS_ERR, 7);
    EXPECT_OUTCOME(port, post([&] {
                       ibv_wr_rdma_write(ex, open->rkey, peer.address()),
                           ibv_wr_set_sge(ex, 0, 0, 0);
                   }),
                   IBV_WC_LOC_PROT_ERR, 5)
        << "an empty transfer needs a key too";
    EXPECT_OUTCOME(port, post([&] {
                       ibv_wr_rdma_write_imm(ex, open->rkey, peer.address(), 1);
                       ibv_wr_set_sge(ex, port.mr->lkey, port.address(), 8);
                   }),
                   IBV_WC_RNR_RETRY_EXC_ERR, 10)
        << "an immediate needs a receive";

    port.data =
        static_cast<char *>(mmap(nullptr, GiB + 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    port.mr = uct_verbs.reg_mr_iova2(port.pd, port.data, GiB + 1, port.address(), 0);
    EXPECT_OUTCOME(port, write(open, GiB + 1), IBV_WC_LOC_LEN_ERR, 6);
}

RULE(ADestroyedQueuePairMovesNoMoreBytes)
{
    Port port;
    Port peer;

    take_control();
    port.start().aim_at(peer.start());
    peer.data[0] = 1;
    ASSERT_EQ(0, port.read(peer.reg(ALL)->rkey, peer.address()));
    uct_verbs.destroy_qp(port.qp);
    EXPECT_EQ(0, efa_step());
    EXPECT_EQ(0, port.data[0]);
}

RULE(AKilledPeerHasNoQueuePair)
{
    Child child([](const Channel &parent) {
        Port port;
        port.start().receive();
        parent.send_number(port.target);
        parent.await();
    });
    uint32_t number = child.receive_number();
    Port port;

    port.start().target = number;
    child.kill();
    EXPECT_OUTCOME(port, send(), IBV_WC_REM_INV_RD_REQ_ERR, 9);
}

RULE(LeaksAreReportedAtExit)
{
    CapturedOutput output;

    run_in_child([] {
        Port port;
        efa_set("report", 1);
        exit(0);
    });
    EXPECT_TRUE(contains(output.text(), " objects=5 "));
}

RULE(SendErrors)
{
    Port port;

    port.start();
    EXPECT_OUTCOME(port, send(), IBV_WC_RNR_RETRY_EXC_ERR, 10);
    EXPECT_OUTCOME(port, send(8929), IBV_WC_LOC_LEN_ERR, 6);
    EXPECT_OUTCOME(port, send(SIZE + 1), IBV_WC_LOC_PROT_ERR, 5);
    port.receive(4);
    EXPECT_OUTCOME(port, send(), IBV_WC_REM_INV_REQ_ERR, 11);
    port.qkey++;
    EXPECT_OUTCOME(port, send(), IBV_WC_REM_INV_RD_REQ_ERR, 9);
    port.qkey--;
    port.target = 200;
    EXPECT_OUTCOME(port, send(), IBV_WC_REM_INV_RD_REQ_ERR, 9);
    EfaSetting hold("hold", HOLD_SENDS);
    ASSERT_EQ(0, port.send());
    EXPECT_EQ(std::make_pair(IBV_WC_WR_FLUSH_ERR, 1U), port.outcome(uct_verbs.destroy_ah(port.ah)));
}

RULE(RemoteAccess)
{
    Port port;
    Port peer;
    ibv_mr *open = peer.reg(ALL);

    port.start().target = peer.start().qp->qp_num;
    ASSERT_EQ(0, port.read(open->rkey, peer.address()));
    EXPECT_EQ(IBV_WC_SEND, port.await().opcode);
    EXPECT_OUTCOME(port, read(open->rkey, peer.address() + SIZE - 7), IBV_WC_REM_ACCESS_ERR, 7);
    EXPECT_OUTCOME(port, read(peer.mr->rkey, peer.address()), IBV_WC_REM_ACCESS_ERR, 7);
    EXPECT_OUTCOME(port, read(port.reg(ALL)->rkey, port.address()), IBV_WC_REM_ACCESS_ERR, 7);
    {
        EfaSetting hold("hold", HOLD_READS);
        ASSERT_EQ(0, port.read(open->rkey, peer.address()));
        uct_verbs.dereg_mr(open);
    }
    EfaSetting old("old_status", 1);
    EXPECT_EQ(std::make_pair(IBV_WC_GENERAL_ERR, 7U), port.outcome(0));
    uct_verbs.destroy_ah(peer.ah);
    EXPECT_OUTCOME(port, read(peer.reg(ALL)->rkey, peer.address()), IBV_WC_GENERAL_ERR, 14);
    peer.receive();
    EXPECT_OUTCOME(port, send(), IBV_WC_SUCCESS, 0);
    EXPECT_EQ(0xffff, peer.await(true).slid);
}

RULE(CompletionsOutliveTheirQueuePair)
{
    Port port;
    Port peer;
    ibv_wc wc;

    port.start().target = peer.start().qp->qp_num;
    peer.receive();
    EXPECT_OUTCOME(port, send(), IBV_WC_SUCCESS, 0);
    uct_verbs.destroy_qp(peer.qp);
    EXPECT_EQ(-EINVAL, ibv_poll_cq(peer.cq, 1, &wc));
}

RULE(SilentMisuseAborts)
{
    expect_abort("overruns", [] {
        Port port(1);
        port.start().send(8, 2);
        sleep(patience());
    });
    expect_abort("lacks its data", [] {
        Port port;
        port.start().post([&] { ibv_wr_send(port.ex); });
    });
    expect_abort("or its address", [] {
        Port port;
        ibv_wr_start(port.start().ex);
        port.ex->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_send(port.ex);
        ibv_wr_set_inline_data(port.ex, port.data, 1);
        ibv_wr_complete(port.ex);
    });
    expect_abort("two polls", [] {
        Port port;
        ibv_cq_init_attr_ex attr = {4};
        ibv_poll_cq_attr poll    = {};
        attr.comp_mask           = IBV_CQ_INIT_ATTR_MASK_FLAGS;
        attr.flags               = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
        ibv_cq_ex *cq            = ibv_create_cq_ex(port.context, &attr);
        port.cq                  = ibv_cq_ex_to_cq(cq);
        for (port.start().send(); ibv_start_poll(cq, &poll) != 0;) {
        }
        std::thread([&] { ibv_start_poll(cq, &poll); }).join();
    });
    expect_abort("has gone", [] {
        Port port;
        port.start().receive();
        syscall(SYS_munmap, port.data + SIZE / 2, SIZE / 2);
        port.outcome(port.send());
    });
    expect_abort("before its opcode", [] { Port().start().post([] {}); });
    expect_abort("two batches", [] {
        Port port;
        port.start().post([&] { ibv_wr_start(port.ex); });
    });
    expect_abort("has changed", [] {
        Port port;
        take_control();
        port.start().receive();
        port.send();
        port.data[0]++;
        efa_step();
    });
    expect_abort("under a posted receive", [] {
        Port port;
        port.start().receive();
        uct_verbs.dereg_mr(port.mr);
    });
    expect_abort("was unmapped", [] {
        Port port;
        munmap(port.start().data, SIZE);
        port.send();
    });
    expect_abort("unacknowledged", [] {
        Port port;
        ibv_comp_channel *channel = uct_verbs.create_comp_channel(port.context);
        void *context             = nullptr;
        port.cq                   = uct_verbs.create_cq(port.context, 4, nullptr, channel, 0);
        ibv_req_notify_cq(port.cq, 0);
        port.start().send();
        uct_verbs.get_cq_event(channel, &port.cq, &context);
        uct_verbs.destroy_qp(port.qp);
        uct_verbs.destroy_cq(port.cq);
    });
    Port inherited;
    expect_abort("parent's verbs object", [&] { inherited.create(); });
}

} // namespace
} // namespace test
