// The fixture of the public API's tests. It holds the library to silence: a test fails if anything
// is logged that it did not ask for.
#ifndef TEST_UCP_API_TEST_H
#define TEST_UCP_API_TEST_H

#include <common/buffer.h>
#include <common/child.h>
#include <common/fixture.h>

#include <thread>

namespace test
{

// Collects the library's log, also that of children. Sanitizer reports still reach stderr.
class Log
{
public:
    Log();
    ~Log();
    std::string take(); // what has been logged since the last call

private:
    int fd;
    off_t taken = 0;
};

class ApiTest : public UcpTest
{
public:
    // Gives both directions their lanes, so that what follows takes the paths of steady use.
    void warm_up();
    // One operation of each protocol, run to its end and checked. The region is the receiver's.
    void use_every_protocol(const Region &region, const Key &key, size_t size);

    Log log;

protected:
    void TearDown() override;
};

// Progresses a Node from a thread of its own, for calls that block.
class Background
{
public:
    explicit Background(Node &node);
    ~Background();

private:
    Pause pause;
    std::atomic<bool> stop{false};
    std::thread thread;
};

struct ActiveMessage {
    Bytes header;
    void *data;
    size_t length;
    ucp_am_recv_param_t param;

    bool is_rendezvous() const;
    Bytes bytes() const;
};

// Must outlive its use by the worker.
using AmHandler = std::function<ucs_status_t(const ActiveMessage &)>;
void set_handler(const Node &node, unsigned id, const AmHandler &handler, uint32_t flags = 0);

std::string worker_info(const Node &node);

} // namespace test

#define EXPECT_LOGGED(part) EXPECT_TRUE(::test::contains(log.take(), part))

#endif
