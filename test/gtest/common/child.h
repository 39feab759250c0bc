// Real peer processes, which a test can kill or stop. They never outlive the test.
#ifndef TEST_COMMON_CHILD_H
#define TEST_COMMON_CHILD_H

#include "support.h"

#include <sys/types.h>

namespace test
{

// Messages between a test and its child, outside the library: the launcher's role.
class Channel
{
public:
    explicit Channel(int fd = -1);

    void send(const Bytes &message) const;
    Bytes receive() const; // progresses the workers while it waits
    void send_number(uint64_t number) const;
    uint64_t receive_number() const;
    void notify() const;
    void await() const;
    void await_without_progress() const;
    bool ready() const;

    int fd;
};

// Runs the body in a forked process. A failed expectation there makes the exit status 1.
// Fork before making workers where possible: the child holds copies of their descriptors.
class Child : public Channel
{
public:
    using Body = std::function<void(const Channel &parent)>;

    explicit Child(const Body &body);
    ~Child();
    Child(const Child &)            = delete;
    Child &operator=(const Child &) = delete;

    int wait();  // progresses meanwhile; the exit status, or 128 plus the signal
    void kill(); // SIGKILL, and returns once the process is gone
    void stop() const;
    void resume() const;

    pid_t pid = -1;
};

// Runs the body to its end in a process of its own; returns as Child::wait does.
int run_in_child(const std::function<void()> &body);

} // namespace test

#endif
