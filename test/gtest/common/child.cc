#include "child.h"

#include "node.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <stdexcept>

namespace test
{

constexpr size_t MAX_MESSAGE = 16 * KiB;

Channel::Channel(int fd) : fd(fd)
{
}

void Channel::send(const Bytes &message) const
{
    Bytes framed = message;
    framed.push_back(0); // an empty packet would read as end of file
    REQUIRE(framed.size() <= MAX_MESSAGE);
    REQUIRE(::send(fd, framed.data(), framed.size(), MSG_NOSIGNAL) > 0);
}

bool Channel::ready() const
{
    pollfd request = {fd, POLLIN, 0};
    return poll(&request, 1, 0) > 0;
}

Bytes Channel::receive() const
{
    progress_until([this] { return ready(); });
    Bytes message(MAX_MESSAGE);
    ssize_t length = recv(fd, message.data(), message.size(), 0);
    if (length <= 0) {
        throw std::runtime_error("the process at the other end of the channel has ended");
    }
    message.resize(length - 1);
    return message;
}

void Channel::send_number(uint64_t number) const
{
    Bytes message(sizeof(number));
    memcpy(message.data(), &number, sizeof(number));
    send(message);
}

uint64_t Channel::receive_number() const
{
    uint64_t number = 0;
    Bytes message   = receive();
    REQUIRE(message.size() == sizeof(number));
    memcpy(&number, message.data(), sizeof(number));
    return number;
}

void Channel::notify() const
{
    send({});
}

void Channel::await() const
{
    REQUIRE(receive().empty());
}

void Channel::await_without_progress() const
{
    Deadline deadline;
    pollfd request = {fd, POLLIN, 0};
    while (poll(&request, 1, 1000) <= 0) {
        deadline.check();
    }
    await();
}

[[noreturn]] static void run_body(const Child::Body &body, int fd)
{
    disown_nodes();
    try {
        body(Channel(fd));
    } catch (const std::exception &error) {
        ADD_FAILURE() << "in a child: " << error.what();
    }
    fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
}

Child::Child(const Body &body)
{
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    fflush(nullptr);
    pid = fork();
    REQUIRE(pid >= 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(ends[0]);
        run_body(body, ends[1]);
    }
    close(ends[1]);
    fd = ends[0];
}

Child::~Child()
{
    kill();
    close(fd);
}

int Child::wait()
{
    int status = 0;
    REQUIRE(pid > 0);
    progress_until([&] { return waitpid(pid, &status, WNOHANG) == pid; });
    pid = -1;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void Child::kill()
{
    if (pid > 0) {
        ::kill(pid, SIGKILL);
        while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
        }
        pid = -1;
    }
}

void Child::stop() const
{
    siginfo_t info;
    REQUIRE(pid > 0 && ::kill(pid, SIGSTOP) == 0);
    REQUIRE(waitid(P_PID, pid, &info, WSTOPPED | WEXITED | WNOWAIT) == 0);
}

void Child::resume() const
{
    REQUIRE(pid > 0 && ::kill(pid, SIGCONT) == 0);
}

int run_in_child(const std::function<void()> &body)
{
    return Child([&](const Channel &) { body(); }).wait();
}

} // namespace test
