#include "pair.h"

#include <unistd.h>

#include <algorithm>
#include <sstream>

namespace test
{

Bytes Side::trade(const Bytes &mine) const
{
    other.send(mine);
    return other.receive();
}

void Side::meet() const
{
    trade({});
}

void Side::transfer(const GpuBuffer &buffer, uint64_t seed, const Param &param) const
{
    Bytes expected = pattern(buffer.size, seed);
    if (is_first) {
        buffer.store(expected);
        REQUIRE_OK(tag_send(ep, buffer, seed, param).wait());
    } else {
        REQUIRE_OK(tag_recv(node, buffer, seed, EXACT, param).wait());
        EXPECT_TRUE(same(expected, buffer.contents())) << buffer.size << " bytes, seed " << seed;
    }
}

Window::Window(const Side &side, Kind kind, const Bytes &contents)
    : buffer(kind, contents), region(side.node, map_params(buffer.data, buffer.size)),
      key(side.ep, side.trade(region.packed_key()))
{
    side.other.send_number(buffer.address());
    remote = side.other.receive_number();
}

static void run_side(const Variant &variant, const PairOptions &options, void (*body)(Side &),
                     const Channel &other, Child *child)
{
    start_cuda();
    {
        Node node(NodeOptions(options.node).set("TLS", variant.tls));
        other.send(node.address());
        Side side{child != nullptr,
                  variant.tls.find("cuda_ipc") != std::string::npos,
                  variant.name.rfind("env", 0) == 0,
                  other,
                  child,
                  node,
                  node.connect(other.receive(), options.error_mode)};
        Hurry hurry(true);
        body(side);
        if (child == nullptr || child->pid > 0) {
            side.meet();
        }
    }
    for (const char *what : {"streams", "events", "imports", "pinned"}) {
        EXPECT_EQ(0, gpu_is_real() ? 0 : cudaSimLive(what)) << what;
    }
}

void run_pair(const Variant &variant, const PairOptions &options, void (*body)(Side &))
{
    CapturedOutput log;
    run_on_gpu([&] {
        alarm(5 * patience());
        Child child(
            [&](const Channel &parent) { run_side(variant, options, body, parent, nullptr); });
        run_side(variant, options, body, child, &child);
        EXPECT_EQ(0, child.pid > 0 ? child.wait() : 0);
    });
    std::istringstream lines(log.text());
    for (std::string line; std::getline(lines, line);) {
        EXPECT_TRUE(std::any_of(options.messages.begin(), options.messages.end(),
                                [&](const std::string &part) { return contains(line, part); }))
            << line;
    }
}

std::vector<Variant> gpu_variants(Paths paths)
{
    const char *given = getenv("LANEWAY_TEST_TLS");
    std::vector<Variant> list;
    for (const Variant &lanes : given != nullptr
                                    ? std::vector<Variant>{{"env", given}}
                                    : std::vector<Variant>{{"shm", "sm"}, {"tcp", "tcp"}}) {
        list.push_back({lanes.name + "_ipc", lanes.tls + ",cuda_copy,cuda_ipc"});
        list.push_back({lanes.name, lanes.tls + ",cuda_copy"});
    }
    auto is_left_out = [&](const Variant &variant) {
        bool has_ipc = variant.name.find("_ipc") != std::string::npos;
        return paths == Paths::with_ipc ? !has_ipc
                                        : paths == Paths::both_extremes && !gpu_is_real() &&
                                              (variant.name == "shm" || variant.name == "tcp_ipc");
    };
    list.erase(std::remove_if(list.begin(), list.end(), is_left_out), list.end());
    return list;
}

PairOptions plain()
{
    return {NodeOptions(), UCP_ERR_HANDLING_MODE_NONE, {}};
}

PairOptions watched(const std::vector<std::string> &messages)
{
    return {NodeOptions(), UCP_ERR_HANDLING_MODE_PEER, messages};
}

} // namespace test
