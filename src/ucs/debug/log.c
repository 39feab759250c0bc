#include "log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

ucs_log_level_t ucs_log_level = UCS_LOG_LEVEL_WARN;

void ucs_log_write(ucs_log_level_t level, const char *file, int line, const char *format, ...)
{
    static const char *const labels[] = {"FATAL", "ERROR", "WARN", "DIAG", "INFO", "DEBUG"};
    int error = errno;
    char text[2048];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    dprintf(STDERR_FILENO, "[%d] %s:%d UCX  %-5s %s\n", getpid(), basename(file), line,
            labels[ucs_min(level, UCS_LOG_LEVEL_DEBUG)], text);
    errno = error;
}

void ucs_assert_failed(const char *file, int line, const char *condition)
{
    ucs_log_write(UCS_LOG_LEVEL_FATAL, file, line, "assertion failed: %s", condition);
    abort();
}
