// What the tests of TCP share: networks of their own, and numbered messages.
#ifndef TEST_NET_NETWORK_H
#define TEST_NET_NETWORK_H

#include <common/child.h>
#include <ucs/host/sys.h>
#include <uct/station.h>

#include <sched.h>
#include <unistd.h>

#include <fstream>

namespace test
{

inline void shell(const std::string &command)
{
    REQUIRE(system(("PATH=$PATH:/usr/sbin:/sbin; set -e; " + command).c_str()) == 0);
}

inline void set_sysctl(const std::string &name, int value)
{
    std::ofstream file("/proc/sys/net/" + name);

    REQUIRE(static_cast<bool>(file << value << std::flush));
}

// Runs the body in a process whose network has only loopback.
inline void in_own_network(const std::function<void()> &body)
{
    EXPECT_EQ(0, run_in_child([&] {
                  REQUIRE(unshare(CLONE_NEWNET) == 0);
                  shell("ip link set lo up");
                  body();
              }));
}

inline void run_for(double seconds)
{
    double end = seconds_now() + seconds;

    run_until([&] { return usleep(500) == 0 && seconds_now() > end; });
}

class Tcp : public testing::Test
{
    ScopedEnv device{"UCX_NET_DEVICES", "lo"}, family{"UCX_TCP_AF_PRIO", "inet"};
};

// One send, with no progress call. False unless it was called done.
inline bool send_numbered(End &end, uint64_t number, size_t length = 0)
{
    static const Bytes payload = pattern(64 * KiB);
    static Completion completion;
    uct_message_t message = {1, 0, sizeof(number), &number, payload.data(), length};

    return end.try_send(message, &completion) == UCS_OK;
}

// Sends until the kernel has no more room. Returns how many sends were called done.
inline uint64_t fill_socket(End &end, size_t length)
{
    uint64_t count = 0;

    while (send_numbered(end, count, length)) {
        count++;
    }
    return count;
}

inline void expect_numbered(const End &end, uint64_t count)
{
    ASSERT_GE(end.messages.size(), count);
    for (uint64_t i = 0; i < end.messages.size(); i++) {
        const Bytes &data = end.messages[i].data;
        ASSERT_EQ(0, memcmp(&i, data.data(), sizeof(i))) << "message " << i;
        ASSERT_TRUE(same(pattern(data.size() - sizeof(i)), data.data() + sizeof(i)));
    }
}

// A station's address, to outlive it or to pass to another process.
struct Card {
    explicit Card(const Station &station)
        : worker_id(station.worker.id), secret(station.worker.secret),
          length(station.iface->address_length)
    {
        memcpy(address, station.iface->address, length);
    }

    explicit Card(const Bytes &bytes)
    {
        memcpy(static_cast<void *>(this), bytes.data(), sizeof(*this));
    }

    Bytes bytes() const
    {
        const auto *start = reinterpret_cast<const uint8_t *>(this);
        return {start, start + sizeof(*this)};
    }

    uct_peer_t peer() const
    {
        return {worker_id, secret, ucs_host_id(), address, length, 0};
    }

    uint64_t worker_id = 0, secret = 0;
    uint8_t length                   = 0;
    uint8_t address[UCT_MAX_ADDRESS] = {};
};

} // namespace test

#endif
