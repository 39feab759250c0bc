#include "station.h"

#include <ucs/settings/settings.h>

#include <sched.h>

#include <utility>

namespace test
{
namespace
{

std::list<Station *> stations;

Station &station_of(const uct_lane_t *lane)
{
    return *reinterpret_cast<Station *>(lane->iface->worker);
}

End &open_end(const uct_lane_t *lane)
{
    End &end = *static_cast<End *>(lane->owner);

    EXPECT_TRUE(lane->iface->worker->in_progress) << "an upcall came from outside progress";
    EXPECT_FALSE(end.is_closing) << "an upcall came after lane_close";
    EXPECT_OK(end.failure) << "an upcall came after `failed`";
    return end;
}

void deliver(End &end, Message message)
{
    end.messages.push_back(std::move(message));
    if (end.on_message) {
        end.on_message();
    }
}

template <uint8_t id> void on_message(uct_lane_t *lane, const void *data, size_t length)
{
    const auto *bytes = static_cast<const uint8_t *>(data);
    deliver(open_end(lane), {id, Bytes(bytes, bytes + length), data});
}

template <size_t... ids> void set_handlers(uct_worker_t &worker, std::index_sequence<ids...>)
{
    ((worker.handlers[ids] = on_message<ids>), ...);
}

void on_accepted(uct_lane_t *lane)
{
    Station &station = station_of(lane);
    End &end         = station.ends.emplace_back();

    end.lane        = lane;
    end.is_accepted = true;
    lane->owner     = &end;
    station.accepted.push_back(&end);
}

void *on_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
               size_t length)
{
    End &end = open_end(lane);

    if (!station_of(lane).places) {
        return nullptr;
    }
    end.placing = {id, Bytes(header_length + length)};
    memcpy(end.placing.data.data(), header, header_length);
    return end.placing.data.data() + header_length;
}

void on_closed(uct_lane_t *lane)
{
    End &end = *static_cast<End *>(lane->owner);

    EXPECT_TRUE(end.is_closing && lane->iface->worker->in_progress);
    end.lane = nullptr;
}

const uct_upcalls_t upcalls = {
    on_accepted,
    on_place,
    [](uct_lane_t *lane) { deliver(open_end(lane), std::move(open_end(lane).placing)); },
    [](uct_lane_t *lane) { open_end(lane).is_writable = true; },
    [](uct_lane_t *lane, ucs_status_t status) { open_end(lane).failure = status; },
    on_closed,
    [](uct_worker_t *worker) {
        EXPECT_TRUE(worker->in_progress);
        if (auto action =
                std::exchange(reinterpret_cast<Station *>(worker)->on_step_out, nullptr)) {
            action();
        }
    },
    [](uct_worker_t *) {},
    [](const uct_lane_t *lane) { return open_end(lane).is_awaited; },
};

unsigned run_once()
{
    unsigned count = 0;

    for (Station *station : stations) {
        count += station->paused ? 0 : uct_worker_progress(&station->worker);
    }
    return count;
}

} // namespace

Completion::Completion() : uct_completion_t{[](uct_completion_t *) {}, 0, UCS_OK}
{
}

ucs_status_t Completion::track(const std::function<ucs_status_t(uct_completion_t *)> &post)
{
    uint32_t before     = ++count;
    ucs_status_t result = post(this);

    EXPECT_EQ(before, count) << "a completion came from inside the call";
    count -= result != UCS_INPROGRESS;
    return result;
}

const uct_transport_t &End::transport() const
{
    return *lane->iface->transport;
}

ucs_status_t End::try_send(const uct_message_t &message, Completion *completion)
{
    auto post = [&](uct_completion_t *comp) { return transport().send(lane, &message, comp); };
    ucs_status_t status = completion != nullptr ? completion->track(post) : post(nullptr);

    is_writable = status != UCS_ERR_NO_RESOURCE;
    return status;
}

void End::send(uint8_t id, const Bytes &data, size_t header_length)
{
    uct_message_t message = {id,
                             0,
                             static_cast<uint8_t>(header_length),
                             data.data(),
                             data.data() + header_length,
                             data.size() - header_length,
                             nullptr};
    Completion completion;
    ucs_status_t status;

    while ((status = try_send(message, &completion)) == UCS_ERR_NO_RESOURCE) {
        run_until([&] { return is_writable || failure != UCS_OK; });
        REQUIRE_OK(failure);
    }
    REQUIRE(status == UCS_OK || status == UCS_INPROGRESS);
    run_until([&] { return completion.count == 0; });
    REQUIRE_OK(completion.status);
}

void End::flush()
{
    Completion completion;
    auto post = [&](uct_completion_t *comp) { return transport().flush(lane, comp); };

    if (transport().flush != nullptr) {
        run_until([&] { return completion.track(post) != UCS_ERR_NO_RESOURCE; });
        run_until([&] { return completion.count == 0; });
        REQUIRE_OK(completion.status);
    }
}

void End::close()
{
    is_closing = true;
    transport().lane_close(lane);
    EXPECT_NE(nullptr, lane) << "`closed` came from inside lane_close";
}

Station::Station(const std::string &tls, bool wakeup) : config(ucs_config_create())
{
    REQUIRE_OK(ucs_config_load(config, nullptr));
    REQUIRE_OK(ucs_config_set(config, "TLS", tls.c_str()));
    REQUIRE_OK(uct_domains_open(config, &domains));
    REQUIRE_OK(uct_worker_init(&worker, &upcalls, wakeup));
    set_handlers(worker, std::make_index_sequence<UCT_MESSAGE_IDS>());
    REQUIRE_OK(uct_iface_open(domains.domains[0], &worker, 0, &iface));
    stations.push_back(this);
}

Station::~Station()
{
    stations.remove(this);
    close_iface();
    uct_worker_cleanup(&worker);
    uct_domains_close(&domains);
    ucs_config_destroy(config);
}

void Station::close_iface()
{
    if (iface != nullptr) {
        uct_iface_close(iface);
        iface = nullptr;
    }
}

uct_peer_t Station::peer() const
{
    return uct_iface_as_peer(iface);
}

End &Station::open(const uct_peer_t &peer, uint64_t channel)
{
    End &end        = ends.emplace_back();
    const char *why = nullptr;

    REQUIRE(iface->transport->reachable(iface, &peer, &why) > 0);
    REQUIRE_OK(iface->transport->lane_open(iface, &peer, channel, 0, &end.lane));
    end.lane->owner = &end;
    return end;
}

End &Station::await_accepted(size_t index)
{
    run_until([&] { return accepted.size() > index; });
    return *accepted[index];
}

void run_until(const std::function<bool()> &done)
{
    for (Deadline deadline; !done(); deadline.check()) {
        if (run_once() == 0) {
            sched_yield();
        }
    }
}

void run_until_idle()
{
    double quiet_since = seconds_now();
    unsigned calls     = 0;

    run_until([&] {
        quiet_since = run_once() > 0 ? seconds_now() : quiet_since;
        return ++calls > 100 && seconds_now() > quiet_since + 0.005;
    });
}

} // namespace test
