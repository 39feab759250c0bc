#include "unmap_watch.h"

#include "mappings.h"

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

/* These are newer than the oldest headers that we build with. */
#define UCS_UFFD_USER_MODE_ONLY 1
#define UCS_UFFD_DONTWAKE       2
#define UCS_UFFD_WRITEPROTECT   _IOWR(UFFDIO, 6, ucs_write_protect_t)

/* A watched mapping no longer merges with new neighbours, so a process that has a quarter of
 * Linux's 65,530 gets no more watched. */
#define UCS_WATCH_MAX_MAPPINGS 16384
#define UCS_WATCH_COUNT_EVERY  2048

typedef struct {
    struct uffdio_range range;
    uint64_t mode;
} ucs_write_protect_t;

typedef struct {
    pthread_mutex_t lock;
    unsigned users;
    bool was_tried;
    bool is_running;
    int fault_fd;
    int stop_fd;
    unsigned additions;
    bool is_crowded;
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
static bool ucs_unmap_watch_register(int fd, uintptr_t start, size_t length)
{
    struct uffdio_register request = {.range = {start, length}, .mode = UFFDIO_REGISTER_MODE_WP};

    return ioctl(fd, UFFDIO_REGISTER, &request) == 0;
}

static void ucs_unmap_watch_release(void)
{
    close(ucs_watch.stop_fd);
    munmap(ucs_watch.sentinel, ucs_page_size());
}

/* Returns a descriptor that watches a new page, or -1. The caller unmaps the page either way. */
static int ucs_unmap_watch_open(void **page)
{
    struct uffdio_api api = {.api      = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                         UFFD_FEATURE_EVENT_REMAP};

    *page = mmap(NULL, ucs_page_size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UCS_UFFD_USER_MODE_ONLY);
    if (fd >= 0 && (ioctl(fd, UFFDIO_API, &api) != 0 ||
                    !ucs_unmap_watch_register(fd, (uintptr_t)*page, ucs_page_size()))) {
        close(fd);
        return -1;
    }
    return fd;
}

bool ucs_unmap_watch_is_possible(void)
{
    void *page;
    int fd = ucs_unmap_watch_open(&page);

    if (fd >= 0) {
        /* A child of another thread may have the descriptor, and nobody would read the event. */
        ioctl(fd, UFFDIO_UNREGISTER, &(struct uffdio_range){(uintptr_t)page, ucs_page_size()});
        close(fd);
    }
    munmap(page, ucs_page_size());
    return fd >= 0;
}

static bool ucs_unmap_watch_start(void)
{
    ucs_watch.stop_fd  = eventfd(0, EFD_CLOEXEC);
    ucs_watch.fault_fd = ucs_unmap_watch_open(&ucs_watch.sentinel);
    if (ucs_watch.fault_fd >= 0 && ucs_watch.stop_fd >= 0) {
        int error = ucs_thread_start(&ucs_watch.thread, ucs_unmap_watch_run, NULL);
        if (error == 0) {
            return true;
        }
        errno = error;
    }
    ucs_warn("RDMA buffers are registered anew for each large message, for want of userfaultfd "
             "(%s), which needs Linux 5.11, or 6.10 on Arm; UCX_MEM_EVENTS=n accepts that",
             strerror(errno));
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
    if (ucs_watch.is_running && ++ucs_watch.additions % UCS_WATCH_COUNT_EVERY == 0) {
        ucs_watch.is_crowded = ucs_mappings_count() > UCS_WATCH_MAX_MAPPINGS;
    }
    bool may_add = ucs_watch.is_running && !ucs_watch.is_crowded;
    pthread_mutex_unlock(&ucs_watch.lock);
    return may_add && ucs_mappings_widen(&range) &&
           ucs_unmap_watch_register(ucs_watch.fault_fd, range.start, range.end - range.start);
}

/* The kernel frees an address before it sends the event, and refuses this request in between. */
bool ucs_unmap_watch_is_settled(void)
{
    ucs_write_protect_t request = {{(uintptr_t)ucs_watch.sentinel, ucs_page_size()},
                                   UCS_UFFD_DONTWAKE};

    return ioctl(ucs_watch.fault_fd, UCS_UFFD_WRITEPROTECT, &request) == 0;
}
