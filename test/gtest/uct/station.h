// A bare transport worker that records its upcalls, for tests below the protocol layer.
#ifndef TEST_UCT_STATION_H
#define TEST_UCT_STATION_H

#include <common/support.h>
#include <uct/api/uct.h>

#include <list>

namespace test
{

struct Completion : uct_completion_t {
    Completion();
    // Counts one operation around `post`, as the contract asks of a caller.
    ucs_status_t track(const std::function<ucs_status_t(uct_completion_t *)> &post);
};

struct Message {
    uint8_t id;
    Bytes data;
    const void *place; // where the handler found it
};

// One end of a lane. Every upcall is checked against what has come before it.
struct End {
    const uct_transport_t &transport() const;
    ucs_status_t try_send(const uct_message_t &message, Completion *completion);
    void send(uint8_t id, const Bytes &data, size_t header_length = 0); // waits until it is done
    void flush();
    void close();

    uct_lane_t *lane = nullptr; // null once closed
    std::vector<Message> messages;
    std::function<void()> on_message;
    Message placing;
    bool is_accepted     = false;
    bool is_closing      = false;
    bool is_awaited      = false;
    bool is_writable     = true;
    ucs_status_t failure = UCS_OK;
};

class Station
{
public:
    explicit Station(const std::string &tls, bool wakeup = false);
    ~Station();
    Station(const Station &)            = delete;
    Station &operator=(const Station &) = delete;

    uct_peer_t peer() const;
    End &open(const uct_peer_t &peer, uint64_t channel = 0);
    End &await_accepted(size_t index = 0);
    void close_iface();

    uct_worker_t worker; // first, so that upcalls find the station
    uct_iface_t *iface = nullptr;
    bool paused        = false;
    bool places        = false;
    std::list<End> ends;
    std::vector<End *> accepted;
    std::function<void()> on_step_out;

private:
    ucs_config_t *config;
    uct_domain_list_t domains;
};

// These drive every station that is not paused.
void run_until(const std::function<bool()> &done);
void run_until_idle();

} // namespace test

#endif
