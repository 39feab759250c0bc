// Breaks each rule of the software EFA device on purpose.
#include "device.h"

#include <common/child.h>
#include <uct/ib/verbs.h>

#include <infiniband/efadv.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <csignal>

namespace test
{
namespace
{

constexpr size_t SIZE   = 64 * KiB;
constexpr uint32_t QKEY = 17;
constexpr int INIT_MASK = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
constexpr unsigned ALL  = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

// A queue pair that talks to itself, unless told otherwise.
struct Port {
    explicit Port(int completions = 16)
    {
        REQUIRE(uct_verbs_load());
        ibv_device **devices = uct_verbs.get_device_list(nullptr);
        context              = uct_verbs.open_device(devices[0]);
        uct_verbs.free_device_list(devices);
        pd   = uct_verbs.alloc_pd(context);
        cq   = uct_verbs.create_cq(context, completions, nullptr, nullptr, 0);
        data = static_cast<char *>(
            mmap(nullptr, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        mr                = reg(IBV_ACCESS_LOCAL_WRITE);
        ibv_ah_attr route = {};
        route.is_global = route.port_num = 1;
        uct_verbs.query_gid(context, 1, 0, &route.grh.dgid);
        ah = uct_verbs.create_ah(pd, &route);
    }

    ibv_mr *reg(unsigned access) const
    {
        return uct_verbs.reg_mr_iova2(pd, data, SIZE, address(), access);
    }

    uint64_t address() const
    {
        return reinterpret_cast<uintptr_t>(data);
    }

    // 0, or errno.
    int create(const std::function<void(ibv_qp_init_attr_ex &)> &change = [](auto &) {})
    {
        ibv_qp_init_attr_ex attr = {nullptr, cq, cq, nullptr, {4, 4, 2, 1, 32}, IBV_QPT_DRIVER};
        efadv_qp_init_attr efa   = {};

        attr.comp_mask      = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.pd             = pd;
        attr.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ;
        change(attr);
        qp = reinterpret_cast<decltype(&efadv_create_qp_ex)>(
            dlsym(RTLD_DEFAULT, "efadv_create_qp_ex"))(context, &attr, &efa, sizeof(efa));
        ex = qp != nullptr ? uct_verbs.qp_to_qp_ex(qp) : nullptr;
        return qp != nullptr ? 0 : errno;
    }

    int move(ibv_qp_state state, int mask, uint32_t qkey = QKEY) const
    {
        ibv_qp_attr attr = {state};

        attr.port_num = 1;
        attr.qkey     = qkey;
        return uct_verbs.modify_qp(qp, &attr, mask);
    }

    Port &start()
    {
        REQUIRE(create() == 0 && move(IBV_QPS_INIT, INIT_MASK) == 0 &&
                move(IBV_QPS_RTR, IBV_QP_STATE) == 0 &&
                move(IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY) == 0);
        target = qp->qp_num;
        return *this;
    }

    int receive(uint32_t length = 1024, int pieces = 1) const
    {
        ibv_sge sge      = {address() + SIZE / 2, length, mr->lkey};
        ibv_recv_wr wr   = {0, nullptr, &sge, pieces};
        ibv_recv_wr *bad = nullptr;

        return ibv_post_recv(qp, &wr, &bad);
    }

    // `describe` gives the opcode and the data of each request.
    int post(const std::function<void()> &describe, int count = 1) const
    {
        ibv_wr_start(ex);
        for (ex->wr_flags = flags; count > 0; count--) {
            describe();
            ibv_wr_set_ud_addr(ex, ah, target, qkey);
        }
        return ibv_wr_complete(ex);
    }

    int send(uint32_t length = 8, int count = 1) const
    {
        return post([&] { ibv_wr_send(ex), ibv_wr_set_sge(ex, mr->lkey, address(), length); },
                    count);
    }

    int read(uint32_t rkey, uint64_t from) const
    {
        return post(
            [&] { ibv_wr_rdma_read(ex, rkey, from), ibv_wr_set_sge(ex, mr->lkey, address(), 8); });
    }

    ibv_wc await(bool of_receive = false) const
    {
        ibv_wc wc;

        for (Deadline deadline;
             ibv_poll_cq(cq, 1, &wc) != 1 || ((wc.opcode & IBV_WC_RECV) != 0) != of_receive;) {
            deadline.check();
        }
        return wc;
    }

    std::pair<ibv_wc_status, uint32_t> outcome(int post_error) const
    {
        REQUIRE(post_error == 0);
        ibv_wc wc = await();
        return {wc.status, wc.vendor_err};
    }

    ibv_context *context;
    ibv_pd *pd;
    ibv_cq *cq;
    ibv_mr *mr;
    ibv_ah *ah;
    char *data;
    ibv_qp *qp      = nullptr;
    ibv_qp_ex *ex   = nullptr;
    unsigned flags  = IBV_SEND_SIGNALED;
    uint32_t target = 0;
    uint32_t qkey   = QKEY;
};

#define EXPECT_OUTCOME(port, call, status, vendor_error) \
    EXPECT_EQ(std::make_pair(status, uint32_t{vendor_error}), (port).outcome((port).call))

// Each test has a process of its own, and leaves its objects to that one's end.
#define RULE(name) \
    void rule_##name(); \
    TEST(EfaRules, name) \
    { \
        if (!has_software_efa()) { \
            GTEST_SKIP() << "needs contrib/efa-sim/run"; \
        } \
        EfaSetting calm("rnr", 0); \
        EXPECT_EQ(0, run_in_child(rule_##name)); \
    } \
    void rule_##name()

void expect_abort(const char *cause, const std::function<void()> &misuse)
{
    CapturedOutput output;
    rlimit no_core = {0, 0};

    setrlimit(RLIMIT_CORE, &no_core);
    EXPECT_EQ(128 + SIGABRT, run_in_child(misuse)) << cause;
    EXPECT_TRUE(contains(output.text(), cause));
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
    ASSERT_EQ(0, port.move(IBV_QPS_INIT, INIT_MASK));
    EXPECT_EQ(EINVAL, port.move(IBV_QPS_RTR, IBV_QP_STATE | IBV_QP_RNR_RETRY));
    ASSERT_EQ(0, port.move(IBV_QPS_RTR, IBV_QP_STATE));
    EXPECT_EQ(EINVAL, port.send());
    EXPECT_EQ(EINVAL, port.move(IBV_QPS_RTS, IBV_QP_STATE));
}

RULE(Registration)
{
    Port port;

    EXPECT_EQ(nullptr, port.reg(ALL | IBV_ACCESS_REMOTE_ATOMIC));
    EXPECT_EQ(nullptr, port.reg(IBV_ACCESS_REMOTE_WRITE));
    EXPECT_EQ(nullptr, uct_verbs.reg_mr_iova2(port.pd, port.data, 8, port.address() + 1, 0));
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
    EXPECT_EQ(0, port.send());
    for (int i = 0; i < 4; i++) {
        port.receive();
    }
    EXPECT_EQ(ENOMEM, port.receive());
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
    expect_abort("before its opcode", [] { Port().start().post([] {}); });
    expect_abort("two batches", [] {
        Port port;
        port.start().post([&] { ibv_wr_start(port.ex); });
    });
    expect_abort("has changed", [] {
        Port port;
        port.start().receive();
        efa_set("hold", HOLD_SENDS);
        port.send();
        port.data[0]++;
        efa_set("hold", 0);
        port.await();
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
