// Teardown, dead peers, failing driver calls, and sleep.
#include "pair.h"

#include <poll.h>
#include <unistd.h>

using namespace test;

GPU_SUITE(DeviceFailure, all);
GPU_SUITE(DirectCopy, with_ipc);

constexpr size_t LONG = 3 * MiB;

// The second side sees the offer, and then makes no progress until the send has been canceled.
PAIR_TEST(DeviceFailure, AReceiverNeverTakesACanceledSendsReusedBuffer, watched({"lost a peer"}))
{
    GpuBuffer buffer(Kind::device, LONG);
    side.transfer(buffer, 1);
    if (side.is_first) {
        Op send = tag_send(side.ep, buffer, 2);
        side.other.await();
        Op close = force_close(side.ep);
        EXPECT_FALSE(send.done()) << "its RTS is out, so it is parked";
        EXPECT_EQ(UCS_ERR_CANCELED, send.wait());
        buffer.store(pattern(LONG, 3));
        side.other.notify();
        EXPECT_OK(close.wait());
    } else {
        await_message(side.node, 2, false);
        side.other.notify();
        side.other.await_without_progress();
        Op receive = tag_recv(side.node, buffer, 2);
        Hurry hurry(false);
        REQUIRE_CU(cuCtxSynchronize()); // its copy ends before the lane's end is seen
        EXPECT_NE(UCS_OK, receive.wait());
    }
    side.meet();
}

PAIR_TEST(DeviceFailure, ASendWhoseOfferIsUnsentIsReleasedAtOnce, watched({"lost a peer"}))
{
    GpuBuffer buffer(Kind::device, LONG);
    Bytes filler(4 * KiB);
    side.transfer(buffer, 1);
    if (!side.is_first) {
        side.other.notify();
        side.other.await_without_progress();
        return;
    }
    side.other.await();
    Ops blockers;
    do {
        blockers.push_back(tag_send(side.ep, filler, 2));
    } while (blockers.size() < 64 || blockers[blockers.size() - 64].done());
    while (blockers.size() % 4096 != 0) {
        blockers.push_back(tag_send(side.ep, filler, 2));
    }
    Op send = tag_send(side.ep, buffer, 3), close = force_close(side.ep);
    EXPECT_EQ(UCS_ERR_CANCELED, send.status());
    EXPECT_OK(close.wait());
    wait_all(blockers);
    side.other.notify();
}

// However far a transfer has come, nothing writes its buffer once it has completed.
PAIR_TEST(DeviceFailure, AForcedCloseAtAnyMomentEndsEveryCopy,
          watched({"takes a slower path", "lost a peer"}))
{
    for (int steps : {0, 1, 2, 4, 8, 20, 100}) {
        Endpoint &ep =
            side.node.connect(side.trade(side.node.address()), UCP_ERR_HANDLING_MODE_PEER);
        GpuBuffer buffer(Kind::device, side.is_first ? pattern(LONG) : Bytes(LONG));
        Op op = side.is_first ? tag_send(side.ep, buffer, steps) : Op();
        if (!side.is_first) {
            await_message(side.node, steps, false);
            op = tag_recv(side.node, buffer, steps);
            for (int i = 0; i < steps; i++) {
                progress();
            }
            EXPECT_OK(force_close(side.ep).wait());
        }
        ucs_status_t status = op.wait();
        Bytes at_completion = buffer.contents();
        if (side.is_first) {
            EXPECT_OK(force_close(side.ep).wait());
        }
        side.meet();
        Hurry hurry(false);
        REQUIRE_CU(cuCtxSynchronize());
        EXPECT_TRUE(same(status == UCS_OK ? pattern(LONG) : at_completion, buffer.contents()));
        side.ep.handle = ep.handle;
    }
}

PAIR_TEST(DeviceFailure, APeersDeathEndsEveryOperation,
          watched({"takes a slower path", "lost a peer"}))
{
    GpuBuffer buffer(Kind::device, LONG);
    Window window(side, Kind::device, Bytes(LONG));
    side.transfer(buffer, 1);
    if (!side.is_first) {
        Op send = tag_send(side.ep, buffer, 2);
        side.other.await();
        side.other.notify();
        pause();
    }
    await_message(side.node, 2, false);
    side.meet();
    Op send = tag_send(side.ep, window.buffer, 3);
    side.child->kill();
    Op receive = tag_recv(side.node, buffer, 2);
    EXPECT_NE(UCS_OK, send.wait());
    EXPECT_NE(UCS_OK, receive.wait());
    progress_until([&] { return side.ep.errors == 1; });
    EXPECT_NE(UCS_OK, put(side.ep, buffer, window.remote, window.key).wait());
}

SIM_PAIR_TEST(DirectCopy, AParkedRequestWaitsForItsCopy, watched())
{
    GpuBuffer source(Kind::device, pattern(LONG)), target(Kind::device, LONG);
    Window window(side, Kind::device, Bytes(LONG));
    side.transfer(GpuBuffer(Kind::host, 8), 2); // so that the put below starts at once
    if (!side.is_first) {
        EXPECT_NE(UCS_OK, tag_send(side.ep, source, 1).wait());
        side.meet();
        return;
    }
    await_message(side.node, 1, false);
    cudaSimHold(1);
    Op receive = tag_recv(side.node, target, 1);
    Op write   = put(side.ep, source, window.remote, window.key);
    Op close   = force_close(side.ep);
    side.meet(); // the peer has seen the lanes close
    settle();
    EXPECT_FALSE(receive.done() || write.done() || close.done());
    cudaSimHold(0);
    EXPECT_EQ(UCS_ERR_CANCELED, receive.wait());
    EXPECT_EQ(UCS_ERR_CANCELED, write.wait());
    EXPECT_OK(close.wait());
}

SIM_PAIR_TEST(DirectCopy, AWorkersEndWaitsForItsCopies, watched())
{
    GpuBuffer buffer(Kind::device, side.is_first ? Bytes(LONG) : pattern(LONG));
    if (!side.is_first) {
        EXPECT_NE(UCS_OK, tag_send(side.ep, buffer, 1).wait());
        return;
    }
    await_message(side.node, 1, false);
    cudaSimHold(1);
    tag_recv(side.node, buffer, 1).abandon();
    Hurry hurry(false);
    side.node.destroy_worker();
    EXPECT_TRUE(same(pattern(LONG), buffer.contents()));
}

static PairOptions sleepy()
{
    PairOptions options = plain();
    options.node.context.features |= UCP_FEATURE_WAKEUP;
    return options;
}

static int signaled_eventfds()
{
    int count = 0;
    for (const std::string &name : list_directory("/proc/self/fd")) {
        char target[32] = "";
        pollfd events   = {std::stoi(name), POLLIN, 0};
        count += readlink(("/proc/self/fd/" + name).c_str(), target, sizeof(target) - 1) > 0 &&
                 strstr(target, "[eventfd]") != nullptr && poll(&events, 1, 0) == 1;
    }
    return count;
}

SIM_PAIR_TEST(DirectCopy, ItWakesASleeperAndLetsItSleepUntilThen, sleepy())
{
    GpuBuffer source(Kind::device, pattern(LONG));
    Window window(side, Kind::device, Bytes(LONG));
    pollfd events = {-1, POLLIN, 0};
    side.transfer(GpuBuffer(Kind::host, 8), 1);
    if (side.is_first) {
        REQUIRE_OK(ucp_worker_get_efd(side.node.worker, &events.fd));
        cudaSimHold(1);
        Op write = put(side.ep, source, window.remote, window.key);
        progress_until([&] { return ucp_worker_arm(side.node.worker) == UCS_OK; });
        EXPECT_EQ(1, cudaSimCalls("cuLaunchHostFunc"));
        int before = signaled_eventfds();
        cudaSimHold(0);
        // A timer ends the sleep too, so look for the copy's own signal.
        for (Deadline deadline; signaled_eventfds() == before; deadline.check()) {
            usleep(1000);
        }
        EXPECT_EQ(1, poll(&events, 1, 0));
        EXPECT_OK(write.wait());
    }
    side.meet();
}

PAIR_TEST(DeviceFailure, SleepersFinishTheirTransfers, sleepy())
{
    GpuBuffer buffer(Kind::device, pattern(LONG)), target(Kind::device, LONG);
    Window window(side, Kind::device, Bytes(LONG));
    auto sleep_through = [&](const Op &op) {
        while (progress() > 0 || !op.done()) {
            REQUIRE_OK(op.done() ? UCS_OK : ucp_worker_wait(side.node.worker));
        }
        EXPECT_OK(op.status());
    };
    if (side.is_first) {
        sleep_through(put(side.ep, buffer.part(0, 100), window.remote, window.key));
        sleep_through(flush(side.ep));
        sleep_through(tag_send(side.ep, buffer, 1));
    } else {
        sleep_through(tag_recv(side.node, target, 1));
        EXPECT_TRUE(same(pattern(LONG), target.contents()));
        EXPECT_TRUE(same(pattern(100), window.buffer.contents().data()));
    }
    side.meet();
}

// Each round has new workers, so that it also meets the calls that set one up.
SIM_PAIR_TEST(DeviceFailure, AFailingCallGivesTheRightBytesOrAnError,
              watched({"failed: CUDA_ERROR_999", "lost a peer", "takes a slower path"}))
{
    const std::pair<const char *, bool> calls[] = {
        {"cuStreamCreate", false},       {"cuEventCreate", false},
        {"cuMemHostAlloc", false},       {"cuCtxPushCurrent_v2", false},
        {"cuMemcpyAsync", false},        {"cuEventRecord", false},
        {"cuIpcGetMemHandle", true},     {"cuIpcOpenMemHandle_v2", true},
        {"cuMemcpyBatchAsync_v2", true}, {"cuMemGetHandleForAddressRange", true}};
    std::string tls = testing::TestWithParam<Variant>::GetParam().tls;
    for (auto [call, has_way_round] : calls) {
        for (int round = 0; round < 4; round++) {
            size_t size = round < 2 ? 100 : 600 * KiB;
            Hurry leisure(false);
            GpuBuffer buffer(Kind::device, side.is_first ? pattern(size) : Bytes(size));
            Node node(NodeOptions().set("TLS", tls));
            Endpoint &ep = node.connect(side.trade(node.address()), UCP_ERR_HANDLING_MODE_PEER);
            cudaSimFail(call, 0, round % 2 == side.is_first);
            Op op = side.is_first ? tag_send(ep, buffer, 1) : tag_recv(node, buffer, 1);
            progress_until([&] { return op.done() || side.other.ready(); });
            side.other.send_number(op.done() && op.status() != UCS_OK);
            if (side.other.receive_number() || (op.done() && op.status() != UCS_OK)) {
                EXPECT_FALSE(has_way_round) << call;
                EXPECT_OK(force_close(ep).wait());
                if (!op.done()) {
                    ucp_request_cancel(node.worker, op.request());
                }
            }
            if (op.wait() == UCS_OK) {
                EXPECT_TRUE(same(pattern(size), buffer.contents())) << call;
            }
            side.meet();
            cudaSimFail(call, 0, 0);
        }
    }
}

SIM_PAIR_TEST(DeviceFailure, APutThatTheDeviceRefusesFailsItsFlush,
              watched({"CUDA_ERROR_999", "refused", "takes a slower path"}))
{
    Window window(side, Kind::managed, Bytes(64));
    cudaSimFail("cuMemcpyAsync", 0, !side.is_first);
    side.meet();
    if (side.is_first) {
        EXPECT_OK(put(side.ep, pattern(64), window.remote, window.key).wait());
        EXPECT_EQ(UCS_ERR_IO_ERROR, flush(side.ep).wait());
    }
    side.meet();
}
