#include "api_test.h"

#include <ucs/debug/log.h>

#include <sys/mman.h>
#include <unistd.h>

namespace test
{

Log::Log() : fd(memfd_create("log", MFD_CLOEXEC))
{
    REQUIRE(fd >= 0);
    ucs_log_set_file(("/proc/self/fd/" + std::to_string(fd)).c_str());
}

Log::~Log()
{
    EXPECT_EQ("", take()) << "the library should have been silent";
    ucs_log_set_file("stderr");
    close(fd);
}

std::string Log::take()
{
    std::string text(lseek(fd, 0, SEEK_END) - taken, '\0');
    taken += pread(fd, text.data(), text.size(), taken);
    return text;
}

void ApiTest::warm_up()
{
    transfer(ep(), receiver());
    transfer(reverse_ep(), sender());
    settle();
}

void ApiTest::use_every_protocol(const Region &region, const Key &key, size_t size)
{
    static uint64_t seed;
    Bytes data = pattern(size, ++seed), dest(size);
    Op fetch;
    AmHandler take = [&](const ActiveMessage &message) {
        fetch = am_recv_data(receiver(), message.data, dest);
        return UCS_OK;
    };
    auto arrives = [&](const Op &send, const Op &recv) {
        REQUIRE_OK(send.wait());
        REQUIRE_OK(recv.wait());
        REQUIRE(same(data, dest));
        dest.assign(size, 0);
    };
    Buffer generic(Layout::generic, data);
    set_handler(receiver(), 1, take);
    arrives(tag_send(ep(), data, 1), tag_recv(receiver(), dest, 1));
    arrives(tag_send_sync(ep(), data, 1), tag_recv(receiver(), dest, 1));
    arrives(tag_send(ep(), generic, 1), tag_recv(receiver(), dest, 1));
    arrives(am_send(ep(), 1, pattern(300), data), fetch);
    arrives(stream_send(ep(), data), stream_recv_all(reverse_ep(), dest));
    Op written = put(ep(), data, region.address(), key);
    REQUIRE_OK(flush(ep()).wait());
    REQUIRE(written.done() && same(data, region.data));
    arrives(written, get(ep(), dest, region.address(), key));
}

void ApiTest::TearDown()
{
    UcpTest::TearDown();
    EXPECT_EQ("", log.take()) << "the library should have been silent";
}

Background::Background(Node &node)
    : pause(node), thread([this, &node] {
          while (!stop) {
              if (ucp_worker_progress(node.worker) == 0) {
                  usleep(20);
              }
          }
      })
{
}

Background::~Background()
{
    stop = true;
    thread.join();
}

bool ActiveMessage::is_rendezvous() const
{
    return (param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
}

Bytes ActiveMessage::bytes() const
{
    return {static_cast<uint8_t *>(data), static_cast<uint8_t *>(data) + length};
}

void set_handler(const Node &node, unsigned id, const AmHandler &handler, uint32_t flags)
{
    ucp_am_handler_param_t param = {
        UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
            UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        id, flags,
        [](void *arg, const void *header, size_t header_length, void *data, size_t length,
           const ucp_am_recv_param_t *info) {
            const auto *start = static_cast<const uint8_t *>(header);
            return (*static_cast<AmHandler *>(arg))(
                {Bytes(start, start + header_length), data, length, *info});
        },
        const_cast<AmHandler *>(&handler)};
    REQUIRE_OK(ucp_worker_set_am_recv_handler(node.worker, &param));
}

std::string worker_info(const Node &node)
{
    return printed_by([&](FILE *stream) { ucp_worker_print_info(node.worker, stream); });
}

} // namespace test
