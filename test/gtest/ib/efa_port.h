// Raw verbs on the software EFA device, for the tests of the device itself.
#ifndef TEST_IB_EFA_PORT_H
#define TEST_IB_EFA_PORT_H

#include "device.h"

#include <common/child.h>
#include <uct/ib/verbs.h>

#include <infiniband/efadv.h>
#include <sys/mman.h>

#define DEVICE_CALL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_DEFAULT, #name))

namespace test
{

constexpr size_t SIZE   = 128 * KiB;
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
        mr              = reg(IBV_ACCESS_LOCAL_WRITE);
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

        attr.comp_mask      = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.pd             = pd;
        attr.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ | more_operations;
        change(attr);
        qp = DEVICE_CALL(efadv_create_qp_ex)(context, &attr, &efa, sizeof(efa));
        ex = qp != nullptr ? uct_verbs.qp_to_qp_ex(qp) : nullptr;
        return qp != nullptr ? 0 : errno;
    }

    int move(ibv_qp_state state, int mask, uint32_t qkey = QKEY) const
    {
        ibv_qp_attr attr = {state};

        attr.port_num  = 1;
        attr.qkey      = qkey;
        attr.rnr_retry = retries;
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

    void aim_at(const Port &peer)
    {
        route  = peer.route;
        ah     = uct_verbs.create_ah(pd, &route);
        target = peer.qp->qp_num;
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

    int write(const ibv_mr *to, uint32_t length = 8) const
    {
        return post([&] {
            ibv_wr_rdma_write(ex, to->rkey, reinterpret_cast<uintptr_t>(to->addr));
            ibv_wr_set_sge(ex, mr->lkey, address(), length);
        });
    }

    // What the queue holds now.
    std::vector<ibv_wc> polled() const
    {
        std::vector<ibv_wc> all(cq->cqe);

        all.resize(ibv_poll_cq(cq, cq->cqe, all.data()));
        return all;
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
    ibv_qp *qp               = nullptr;
    ibv_qp_ex *ex            = nullptr;
    unsigned flags           = IBV_SEND_SIGNALED;
    uint32_t target          = 0;
    uint32_t qkey            = QKEY;
    uint8_t retries          = 0;
    uint64_t more_operations = 0;
    ibv_ah_attr route        = {};
    efadv_qp_init_attr efa   = {};
};

// The device then moves only in efa_step, and in order.
inline void take_control()
{
    efa_set("manual", 1);
    efa_set("reorder", 0);
}

#define EXPECT_OUTCOME(port, call, status, vendor_error) \
    EXPECT_EQ(std::make_pair(status, uint32_t{vendor_error}), (port).outcome((port).call))

// Each test has a process of its own, and leaves its objects to that one's end.
#define DEVICE_TEST(suite, name) \
    void rule_##name(); \
    TEST(suite, name) \
    { \
        if (!has_software_efa()) { \
            GTEST_SKIP() << "needs contrib/efa-sim/run"; \
        } \
        EfaSetting calm("rnr", 0); \
        EXPECT_EQ(0, run_in_child(rule_##name)); \
    } \
    void rule_##name()

} // namespace test

#endif
