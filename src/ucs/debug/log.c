#include "log.h"

#include <ucs/sys/hashing.h>

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define UCS_LOG_MAX_TEXT     2048
#define UCS_LOG_MAX_DISTINCT 2048 /* further ones are dropped: a peer may be their cause */

ucs_log_level_t ucs_log_level = UCS_LOG_LEVEL_WARN;

static pthread_mutex_t ucs_log_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_log_sink_t ucs_log_sink;
static char ucs_log_pattern[PATH_MAX];
static int ucs_log_fd = STDERR_FILENO; /* -1 until the file is needed: a quiet job leaves none */

void ucs_log_set_file(const char *pattern)
{
    pthread_mutex_lock(&ucs_log_lock);
    if (strcmp(pattern, ucs_log_pattern) != 0) {
        if (ucs_log_fd > STDERR_FILENO) {
            close(ucs_log_fd);
        }
        snprintf(ucs_log_pattern, sizeof(ucs_log_pattern), "%s", pattern);
        ucs_log_fd = *pattern == '\0' || strcmp(pattern, "stderr") == 0 ? STDERR_FILENO
                     : strcmp(pattern, "stdout") == 0                   ? STDOUT_FILENO
                                                                        : -1;
    }
    pthread_mutex_unlock(&ucs_log_lock);
}

static int ucs_log_open(const char *host)
{
    char path[PATH_MAX + 2 * HOST_NAME_MAX];
    size_t used = 0;

    for (const char *next = ucs_log_pattern; *next != '\0' && used < PATH_MAX; next++) {
        if (next[0] == '%' && (next[1] == 'h' || next[1] == 'p')) {
            used += (size_t)(*++next == 'h' ? sprintf(path + used, "%s", host)
                                            : sprintf(path + used, "%d", getpid()));
        } else {
            path[used++] = *next;
        }
    }
    path[used] = '\0';
    int fd     = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (fd < 0) {
        dprintf(STDERR_FILENO,
                "UCX  WARN  cannot open UCX_LOG_FILE %s (%m), so the log goes here\n", path);
    }
    return fd < 0 ? STDERR_FILENO : fd;
}

void ucs_log_print(const char *component, ucs_log_level_t level, const char *file, int line,
                   const char *text)
{
    static const char *const labels[] = {"FATAL", "ERROR", "WARN", "DIAG",
                                         "INFO",  "DEBUG", "TRACE"};
    char host[HOST_NAME_MAX + 1]      = "";
    struct timespec now;

    gethostname(host, HOST_NAME_MAX);
    clock_gettime(CLOCK_REALTIME, &now);
    pthread_mutex_lock(&ucs_log_lock);
    if (ucs_log_fd < 0) {
        ucs_log_fd = ucs_log_open(host);
    }
    bool is_callers = *ucs_log_pattern == '\0' && strcmp(component, "UCX") != 0;
    dprintf(is_callers ? STDOUT_FILENO : ucs_log_fd, "[%ld.%06ld] [%s:%d] %s:%d %-4s %-5s %s\n",
            (long)now.tv_sec, now.tv_nsec / 1000, host, getpid(), basename(file), line, component,
            labels[ucs_min(level, UCS_LOG_LEVEL_TRACE)], text);
    pthread_mutex_unlock(&ucs_log_lock);
}

void ucs_log_set_sink(ucs_log_sink_t sink)
{
    __atomic_store_n(&ucs_log_sink, sink, __ATOMIC_RELAXED);
}

void ucs_log_write(ucs_log_level_t level, const char *file, int line, const char *format, ...)
{
    ucs_log_sink_t sink = __atomic_load_n(&ucs_log_sink, __ATOMIC_RELAXED);
    int error           = errno;
    char text[UCS_LOG_MAX_TEXT];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    if (sink != NULL) {
        sink(level, file, line, text);
    } else {
        ucs_log_print("UCX", level, file, line, text);
    }
    errno = error;
}

static bool ucs_log_is_new(const char *text)
{
    static uint64_t seen[UCS_LOG_MAX_DISTINCT];
    static size_t count;
    uint64_t sum = ucs_checksum(text, strlen(text));
    size_t index = 0;

    pthread_mutex_lock(&ucs_log_lock);
    while (index < count && seen[index] != sum) {
        index++;
    }
    bool is_new = index == count && count < UCS_LOG_MAX_DISTINCT;
    if (is_new) {
        seen[count++] = sum;
    }
    pthread_mutex_unlock(&ucs_log_lock);
    return is_new;
}

void ucs_log_write_distinct(ucs_log_level_t level, const char *file, int line, const char *format,
                            ...)
{
    char text[UCS_LOG_MAX_TEXT];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    if (ucs_log_is_new(text)) {
        ucs_log_write(level, file, line, "%s", text);
    }
}

void ucs_assert_failed(const char *file, int line, const char *condition)
{
    ucs_log_write(UCS_LOG_LEVEL_FATAL, file, line, "assertion failed: %s", condition);
    abort();
}
