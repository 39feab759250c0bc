#include "sys.h"

#include <ucs/debug/log.h>
#include <ucs/sys/hashing.h>

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

void ucs_read_small_file(const char *path, char *text, size_t size)
{
    ssize_t length = 0;
    int fd         = open(path, O_RDONLY | O_CLOEXEC);

    if (fd >= 0) {
        length = read(fd, text, size - 1);
        close(fd);
    }
    text[length > 0 ? length : 0] = '\0';
}

uint64_t ucs_host_id(void)
{
    static uint64_t cached;
    uint64_t id = __atomic_load_n(&cached, __ATOMIC_RELAXED);
    char text[128];

    if (id == 0) {
        ucs_read_small_file("/proc/sys/kernel/random/boot_id", text, sizeof(text));
        if (text[0] == '\0') {
            gethostname(text, sizeof(text));
        }
        id = ucs_checksum(text, strnlen(text, sizeof(text))) | 1;
        __atomic_store_n(&cached, id, __ATOMIC_RELAXED);
    }
    return id;
}

uint32_t ucs_namespace_id(ucs_namespace_t kind)
{
    static const char *const paths[] = {
        [UCS_NAMESPACE_PID]  = "/proc/thread-self/ns/pid",
        [UCS_NAMESPACE_USER] = "/proc/thread-self/ns/user",
        [UCS_NAMESPACE_IPC]  = "/proc/thread-self/ns/ipc",
        [UCS_NAMESPACE_NET]  = "/proc/thread-self/ns/net",
    };
    char link[64];
    ssize_t length = readlink(paths[kind], link, sizeof(link) - 1);

    link[length > 0 ? length : 0] = '\0';
    const char *bracket           = strchr(link, '[');
    return bracket == NULL ? 0 : (uint32_t)strtoul(bracket + 1, NULL, 10);
}

size_t ucs_page_size(void)
{
    return (size_t)getpagesize();
}

/* The lowest limit from this process's control group up to the root. */
static size_t ucs_cgroup_memory_limit(const char *mount, char *group, const char *file)
{
    size_t lowest = SIZE_MAX;

    for (char *end = group + strcspn(group, "\n"); end != NULL; end = strrchr(group, '/')) {
        char path[1024];
        char text[32];

        *end = '\0';
        snprintf(path, sizeof(path), "%s%.900s/%s", mount, group, file);
        ucs_read_small_file(path, text, sizeof(text));
        size_t limit = strtoull(text, NULL, 10);
        lowest       = limit == 0 ? lowest : ucs_min(lowest, limit);
    }
    return lowest;
}

static size_t ucs_soft_limit(int resource)
{
    struct rlimit limit;

    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

/* What this process shares with the others of its job. */
static size_t ucs_host_memory(void)
{
    size_t limit = SIZE_MAX;
    char groups[4096];
    char *line;

    ucs_read_small_file("/proc/self/cgroup", groups, sizeof(groups));
    if ((line = strstr(groups, ":memory:")) != NULL) {
        limit = ucs_cgroup_memory_limit("/sys/fs/cgroup/memory", line + strlen(":memory:"),
                                        "memory.limit_in_bytes");
    } else if ((line = strstr(groups, "0::")) != NULL) {
        limit = ucs_cgroup_memory_limit("/sys/fs/cgroup", line + strlen("0::"), "memory.max");
    }
    return ucs_min(limit, (size_t)sysconf(_SC_PHYS_PAGES) * ucs_page_size());
}

size_t ucs_memory_available(void)
{
    return ucs_min(ucs_host_memory(),
                   ucs_min(ucs_soft_limit(RLIMIT_AS), ucs_soft_limit(RLIMIT_DATA)));
}

static unsigned long ucs_local_process_count(void)
{
    static const char *const names[] = {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                                        "LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE"};

    for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
        const char *text    = getenv(names[i]);
        unsigned long count = text == NULL ? 0 : strtoul(text, NULL, 10);
        if (count > 0) {
            return count;
        }
    }
    return (unsigned long)ucs_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

size_t ucs_memory_share(unsigned local_processes)
{
    size_t count = local_processes != 0 ? local_processes : ucs_local_process_count();

    return ucs_min(ucs_host_memory() / count, ucs_memory_available());
}

bool ucs_fd_limit_raise(void)
{
    int error   = errno;
    bool raised = false;
    struct rlimit limit;

    if (error == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
        limit.rlim_cur < limit.rlim_max) {
        limit.rlim_cur = ucs_min(limit.rlim_max, limit.rlim_cur * 2 + 64);
        raised         = setrlimit(RLIMIT_NOFILE, &limit) == 0;
    }
    errno = error;
    return raised;
}

static __thread int ucs_own_thread_id;

static void ucs_thread_id_forget(void)
{
    ucs_own_thread_id = 0;
}

__attribute__((constructor)) static void ucs_thread_id_watch_forks(void)
{
    pthread_atfork(NULL, NULL, ucs_thread_id_forget);
}

int ucs_thread_id(void)
{
    if (ucs_unlikely(ucs_own_thread_id == 0)) {
        ucs_own_thread_id = (int)syscall(SYS_gettid);
    }
    return ucs_own_thread_id;
}

int ucs_thread_start(pthread_t *thread, void *(*run)(void *), void *arg)
{
    sigset_t all;
    sigset_t before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

ucs_status_t ucs_status_from_errno(int error)
{
    switch (error) {
    case ENOMEM:
    case ENOBUFS:
    case ENOSPC:
        return UCS_ERR_NO_MEMORY;
    case EMFILE:
    case ENFILE:
        return UCS_ERR_EXCEEDS_LIMIT;
    case EINVAL:
        return UCS_ERR_INVALID_PARAM;
    case EFAULT:
    case EADDRNOTAVAIL:
        return UCS_ERR_INVALID_ADDR;
    case EADDRINUSE:
        return UCS_ERR_BUSY;
    case ECONNRESET:
    case EPIPE:
    case ESRCH:
        return UCS_ERR_CONNECTION_RESET;
    case ECONNREFUSED:
        return UCS_ERR_NOT_CONNECTED;
    case ENETUNREACH:
    case EHOSTUNREACH:
        return UCS_ERR_UNREACHABLE;
    case ETIMEDOUT:
        return UCS_ERR_ENDPOINT_TIMEOUT;
    default:
        return UCS_ERR_IO_ERROR;
    }
}

ucs_status_t ucs_errno_status(const char *format, ...)
{
    int error = errno;
    char action[256];
    va_list args;

    va_start(args, format);
    vsnprintf(action, sizeof(action), format, args);
    va_end(args);
    ucs_error("%s failed: %s%s", action, strerror(error),
              error == EMFILE ? " (raise 'ulimit -n')" : "");
    return ucs_status_from_errno(error);
}
