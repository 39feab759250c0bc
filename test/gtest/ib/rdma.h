// Two nodes on an RDMA device: the software one that is preloaded, or the verbs lab's. On an
// adapter, LANEWAY_TEST_TLS=dc takes UD with its rails in place of RC.
#ifndef TEST_IB_RDMA_H
#define TEST_IB_RDMA_H

#include "device.h"

#include <common/child.h>
#include <common/op.h>
#include <ucs/rcache/unmap_watch.h>

#include <unistd.h>

#include <fstream>

namespace test
{

constexpr size_t LARGE = MiB;

inline bool is_lab()
{
    return getenv("VERBS_LAB") != nullptr;
}

// A measure of what the first or the second device has carried, in bytes.
inline long carried(int device)
{
    long packets = 0;

    if (!is_lab()) {
        return efa_count(device == 0 ? "device0_bytes" : "device1_bytes");
    }
    usleep(30000); // the kernel caches its counters
    std::ifstream("/sys/class/infiniband/rxe" + std::to_string(device) +
                  "/ports/1/hw_counters/rcvd_pkts") >>
        packets;
    return packets * 4096;
}

class Rdma : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!is_lab() && !has_software_efa()) {
            GTEST_SKIP() << "needs contrib/efa-sim/run or contrib/verbs-lab/run";
        }
        const char *named = getenv("LANEWAY_TEST_TLS");
        const char *make  = getenv("EFA_SIM_PROFILE");
        is_efa            = !is_lab() && (make == nullptr || (make[0] != 'c' && make[0] != 'e'));
        tls = is_efa ? "srd" : named != nullptr && strcmp(named, "srd") != 0 ? named : "rc";
        options.set("TLS", tls).set("RC_TIMEOUT", "200ms");
        options.set("NET_DEVICES", is_lab() ? "rxe0:1" : is_efa ? "efa_0:1" : "hca_0:1");
        objects = is_lab() ? 0 : efa_count("objects");
    }

    void TearDown() override
    {
        sender.reset();
        receiver.reset();
        if (has_software_efa()) {
            EXPECT_EQ(objects, efa_count("objects")) << "verbs objects have leaked";
        }
    }

    void connect(ucp_err_handling_mode_t mode = UCP_ERR_HANDLING_MODE_PEER)
    {
        sender   = sender != nullptr ? std::move(sender) : std::make_unique<Node>(options);
        receiver = std::make_unique<Node>(options);
        ep       = &sender->connect(receiver->address(), mode);
        transfer(pattern(8));
    }

    void transfer(Span data)
    {
        Bytes got(data.count);
        Op receive = tag_recv(*receiver, got, 1);

        ASSERT_OK(tag_send(*ep, data, 1).wait());
        ASSERT_OK(receive.wait());
        ASSERT_TRUE(same(got, data.buffer));
    }

    void use_two_rails()
    {
        options.set("NET_DEVICES", "all");
        connect();
        // The second rail connects in the background.
        long before = carried(1);
        for (Deadline deadline; carried(1) - before < static_cast<long>(LARGE / 3);
             deadline.check()) {
            transfer(pattern(LARGE));
        }
    }

    // Mixed sizes to a receiver that is late.
    void flood(size_t count)
    {
        std::vector<Bytes> sent;
        Ops sends;
        Random random(1);

        sent.reserve(count);
        {
            Pause pause(*receiver);
            for (size_t i = 0; i < count; i++) {
                sent.push_back(pattern(i % 16 != 0 ? random.below(40) : random.below(20000), i));
                sends.push_back(tag_send(*ep, sent.back(), 1));
            }
            settle();
        }
        for (const Bytes &expected : sent) {
            Bytes got(expected.size());
            ASSERT_OK(tag_recv(*receiver, got, 1).wait());
            ASSERT_TRUE(same(expected, got));
        }
        EXPECT_OK(wait_all(sends));
    }

    NodeOptions options;
    std::string tls;
    bool is_efa = false;
    std::unique_ptr<Node> sender, receiver;
    Endpoint *ep = nullptr;
    long objects = 0;
};

// Whether userfaultfd lets registrations be reused here.
inline bool reuses_registrations()
{
    return ucs_unmap_watch_is_possible();
}

} // namespace test

#endif
