#include "unmap_watch.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define UCS_PAGEMAP_SHARED UCS_BIT(61)

typedef struct {
    pthread_mutex_t lock;
    unsigned users;
    bool was_tried;
    bool is_running;
    int fault_fd;
    int stop_fd;
    int pagemap_fd;
    void *sentinel; /* a watched page of our own */
    pthread_t thread;
} ucs_unmap_watch_t;

static ucs_unmap_watch_t ucs_watch = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Must not allocate or free: the thread that waits for it may hold the allocator's lock. */
static void *ucs_unmap_watch_run(void *arg)
{
    struct pollfd fds[] = {{ucs_watch.fault_fd, POLLIN, 0}, {ucs_watch.stop_fd, POLLIN, 0}};

    while (poll(fds, 2, -1) < 0 || fds[1].revents == 0) {
        /* The read releases the unmapping thread, so the entry must be visible before it. */
        uint64_t position         = ucs_unmap_log_reserve();
        ucs_address_range_t range = {0, 0};
        struct uffd_msg event;
        if (read(ucs_watch.fault_fd, &event, sizeof(event)) == sizeof(event)) {
            range = event.event == UFFD_EVENT_REMAP
                        ? (ucs_address_range_t){event.arg.remap.from,
                                                event.arg.remap.from + event.arg.remap.len}
                        : (ucs_address_range_t){event.arg.remove.start, event.arg.remove.end};
        }
        ucs_unmap_log_publish(position, range);
    }
    close(ucs_watch.fault_fd); /* now, since ending a thread may unmap watched memory */
    return NULL;
}

/* Write-protect mode with no page protected: events, and never a fault. */
static bool ucs_unmap_watch_register(uintptr_t start, size_t length)
{
    struct uffdio_register request = {.range = {start, length}, .mode = UFFDIO_REGISTER_MODE_WP};

    return ioctl(ucs_watch.fault_fd, UFFDIO_REGISTER, &request) == 0;
}

static void ucs_unmap_watch_release(void)
{
    close(ucs_watch.stop_fd);
    close(ucs_watch.pagemap_fd);
    munmap(ucs_watch.sentinel, ucs_page_size());
}

static bool ucs_unmap_watch_start(void)
{
    struct uffdio_api api = {.api      = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                         UFFD_FEATURE_EVENT_REMAP};

    ucs_watch.stop_fd    = eventfd(0, EFD_CLOEXEC);
    ucs_watch.pagemap_fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    ucs_watch.sentinel =
        mmap(NULL, ucs_page_size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucs_watch.fault_fd =
        (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
    if (ucs_watch.fault_fd >= 0 && ucs_watch.stop_fd >= 0 && ucs_watch.pagemap_fd >= 0 &&
        ioctl(ucs_watch.fault_fd, UFFDIO_API, &api) == 0 &&
        ucs_unmap_watch_register((uintptr_t)ucs_watch.sentinel, ucs_page_size())) {
        int error = ucs_thread_start(&ucs_watch.thread, ucs_unmap_watch_run, NULL);
        if (error == 0) {
            return true;
        }
        errno = error;
    }
    ucs_diag("registrations are not reused, for want of userfaultfd: %s", strerror(errno));
    close(ucs_watch.fault_fd);
    ucs_unmap_watch_release();
    return false;
}

/* A child has no thread, and its copy of the descriptor would keep the parent's unmaps waiting. */
static void ucs_unmap_watch_forget(void)
{
    if (ucs_watch.is_running) {
        close(ucs_watch.fault_fd);
        ucs_unmap_watch_release();
    }
    ucs_watch = (ucs_unmap_watch_t){.lock = PTHREAD_MUTEX_INITIALIZER, .users = ucs_watch.users};
}

void ucs_unmap_watch_attach(void)
{
    static bool has_fork_handler;

    pthread_mutex_lock(&ucs_watch.lock);
    has_fork_handler = has_fork_handler || pthread_atfork(NULL, NULL, ucs_unmap_watch_forget) == 0;
    ucs_watch.users++;
    pthread_mutex_unlock(&ucs_watch.lock);
}

void ucs_unmap_watch_detach(void)
{
    pthread_mutex_lock(&ucs_watch.lock);
    if (--ucs_watch.users == 0) {
        if (ucs_watch.is_running) {
            eventfd_write(ucs_watch.stop_fd, 1);
            pthread_join(ucs_watch.thread, NULL);
            ucs_unmap_watch_release();
        }
        ucs_watch.is_running = ucs_watch.was_tried = false;
    }
    pthread_mutex_unlock(&ucs_watch.lock);
}

bool ucs_unmap_watch_add(ucs_address_range_t range)
{
    pthread_mutex_lock(&ucs_watch.lock);
    if (!ucs_watch.was_tried) {
        ucs_watch.was_tried  = true;
        ucs_watch.is_running = ucs_unmap_watch_start();
    }
    bool is_running = ucs_watch.is_running;
    pthread_mutex_unlock(&ucs_watch.lock);
    return is_running && ucs_unmap_watch_register(range.start, range.end - range.start);
}

bool ucs_unmap_watch_is_private(ucs_address_range_t range)
{
    uint64_t pages[512];
    size_t end = range.end / ucs_page_size();

    for (size_t page = range.start / ucs_page_size(); page < end; page += ucs_array_size(pages)) {
        size_t count = ucs_min(end - page, ucs_array_size(pages));
        if (pread(ucs_watch.pagemap_fd, pages, count * sizeof(*pages),
                  (off_t)(page * sizeof(*pages))) != (ssize_t)(count * sizeof(*pages))) {
            return false;
        }
        for (size_t i = 0; i < count; i++) {
            if (pages[i] & UCS_PAGEMAP_SHARED) {
                return false;
            }
        }
    }
    return true;
}

/* The kernel frees an address before it sends the event, and refuses this request in between. */
bool ucs_unmap_watch_is_settled(void)
{
    struct uffdio_writeprotect request = {.range = {(uintptr_t)ucs_watch.sentinel, ucs_page_size()},
                                          .mode  = UFFDIO_WRITEPROTECT_MODE_DONTWAKE};

    return ioctl(ucs_watch.fault_fd, UFFDIO_WRITEPROTECT, &request) == 0;
}
