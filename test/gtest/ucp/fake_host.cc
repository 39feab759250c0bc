#include "fake_host.h"

#include <common/support.h>
#include <ucs/time/clock.h>

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
extern "C" {
decltype(malloc) __real_malloc, __wrap_malloc;
decltype(calloc) __real_calloc, __wrap_calloc;
decltype(realloc) __real_realloc, __wrap_realloc;
decltype(aligned_alloc) __real_aligned_alloc, __wrap_aligned_alloc;
decltype(free) __real_free, __wrap_free;
decltype(send) __wrap_send;
decltype(recv) __wrap_recv;
decltype(sendmsg) __real_sendmsg, __wrap_sendmsg;
decltype(recvmsg) __real_recvmsg, __wrap_recvmsg;
decltype(process_vm_readv) __real_process_vm_readv, __wrap_process_vm_readv;
decltype(process_vm_writev) __real_process_vm_writev, __wrap_process_vm_writev;
decltype(ucs_time_now) __real_ucs_time_now, __wrap_ucs_time_now;
}

using namespace test;

FakeHost test::fake_host;

namespace
{

constexpr size_t ARENA_SIZE = 2 * GiB;

const size_t page = getpagesize();
char *arena; // never reused, and so always zero
size_t arena_used;
volatile size_t touched_pages;
ucs_time_t stopped_at;

bool grants_allocation()
{
    return fake_host.allocations_to_failure == 0 || --fake_host.allocations_to_failure > 0;
}

bool is_spread(const void *block)
{
    return reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(arena) < arena_used;
}

void *spread(size_t size)
{
    if (arena == nullptr) {
        arena = static_cast<char *>(mmap(nullptr, ARENA_SIZE, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    }
    size_t start = std::exchange(arena_used, arena_used + (size / page + 1) * page);
    return arena == MAP_FAILED || arena_used > ARENA_SIZE ? nullptr : arena + start;
}

void on_touch(int signal, siginfo_t *info, void *)
{
    char *address = static_cast<char *>(info->si_addr);

    if (is_spread(address)) {
        touched_pages = touched_pages + 1;
        mprotect(address - (address - arena) % page, page, PROT_READ | PROT_WRITE);
    } else {
        std::signal(signal, SIG_DFL);
    }
}

std::vector<iovec> cut(const iovec *pieces, size_t count, size_t limit)
{
    std::vector<iovec> kept(pieces, pieces + count);
    bool is_cut = false;

    for (iovec &piece : kept) {
        is_cut |= piece.iov_len > limit;
        piece.iov_len = std::min(piece.iov_len, limit);
        limit -= piece.iov_len;
    }
    fake_host.cut_calls += is_cut;
    return kept;
}

template <typename Call>
ssize_t on_socket(Call call, int fd, iovec *pieces, size_t count, int flags)
{
    std::vector<iovec> kept = cut(pieces, count, fake_host.socket_bytes);
    msghdr message          = {nullptr, 0, kept.data(), count};

    return call(fd, &message, flags);
}

} // namespace

size_t test::count_touched_pages(const std::function<void()> &action)
{
    struct sigaction counting = {}, before;

    counting.sa_sigaction = on_touch;
    counting.sa_flags     = SA_SIGINFO;
    stopped_at            = __real_ucs_time_now();
    action(); // runs the timers that are due
    touched_pages = 0;
    REQUIRE(sigaction(SIGSEGV, &counting, &before) == 0);
    REQUIRE(mprotect(arena, arena_used, PROT_NONE) == 0);
    action();
    REQUIRE(mprotect(arena, arena_used, PROT_READ | PROT_WRITE) == 0);
    sigaction(SIGSEGV, &before, nullptr);
    stopped_at = 0;
    return touched_pages;
}

void *__wrap_malloc(size_t size) noexcept
{
    return !grants_allocation()       ? nullptr
           : fake_host.spreads_blocks ? spread(size)
                                      : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) noexcept
{
    return !grants_allocation()       ? nullptr
           : fake_host.spreads_blocks ? spread(count * size)
                                      : __real_calloc(count, size);
}

void *__wrap_realloc(void *block, size_t size) noexcept
{
    return grants_allocation() ? __real_realloc(block, size) : nullptr;
}

void *__wrap_aligned_alloc(size_t alignment, size_t size) noexcept
{
    return grants_allocation() ? __real_aligned_alloc(alignment, size) : nullptr;
}

void __wrap_free(void *block) noexcept
{
    if (!is_spread(block)) {
        __real_free(block);
    }
}

ssize_t __wrap_send(int fd, const void *buffer, size_t length, int flags)
{
    iovec piece = {const_cast<void *>(buffer), length};

    return on_socket(__real_sendmsg, fd, &piece, 1, flags);
}

ssize_t __wrap_recv(int fd, void *buffer, size_t length, int flags)
{
    iovec piece = {buffer, length};

    return on_socket(__real_recvmsg, fd, &piece, 1, flags);
}

ssize_t __wrap_sendmsg(int fd, const msghdr *message, int flags)
{
    return on_socket(__real_sendmsg, fd, message->msg_iov, message->msg_iovlen, flags);
}

ssize_t __wrap_recvmsg(int fd, msghdr *message, int flags)
{
    return on_socket(__real_recvmsg, fd, message->msg_iov, message->msg_iovlen, flags);
}

ssize_t __wrap_process_vm_readv(pid_t pid, const iovec *local, unsigned long local_count,
                                const iovec *remote, unsigned long remote_count,
                                unsigned long flags) noexcept
{
    return __real_process_vm_readv(pid, cut(local, local_count, fake_host.copy_bytes).data(),
                                   local_count, remote, remote_count, flags);
}

ssize_t __wrap_process_vm_writev(pid_t pid, const iovec *local, unsigned long local_count,
                                 const iovec *remote, unsigned long remote_count,
                                 unsigned long flags) noexcept
{
    return __real_process_vm_writev(pid, cut(local, local_count, fake_host.copy_bytes).data(),
                                    local_count, remote, remote_count, flags);
}

ucs_time_t __wrap_ucs_time_now()
{
    return stopped_at != 0 ? stopped_at : __real_ucs_time_now();
}
// NOLINTEND(bugprone-reserved-identifier)
