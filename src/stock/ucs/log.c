/* A stack of log handlers in front of libucp's log file. */
#include "report.h"

#include <stock/include/ucs/debug/log_def.h>

#include <errno.h>
#include <pthread.h>
#include <string.h>

#define STOCK_MAX_HANDLERS 32
#define STOCK_MAX_TEXT     2048

const char *ucs_log_level_names[] = {"FATAL", "ERROR", "WARN",  "DIAG", "INFO", "DEBUG", "TRACE",
                                     "REQ",   "DATA",  "ASYNC", "FUNC", "POLL", NULL,    "PRINT"};

static pthread_mutex_t stock_handlers_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_log_func_t stock_handlers[STOCK_MAX_HANDLERS];
static unsigned stock_num_handlers; /* counts those past the limit too, so that pops pair up */

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
{
    ucs_log_func_rc_t verdict = UCS_LOG_FUNC_RC_CONTINUE;
    ucs_log_func_t handlers[STOCK_MAX_HANDLERS];
    char text[STOCK_MAX_TEXT];
    int error = errno;
    va_list args;

    /* A handler may log, push or pop. */
    pthread_mutex_lock(&stock_handlers_lock);
    size_t count = ucs_min(stock_num_handlers, STOCK_MAX_HANDLERS);
    memcpy(handlers, stock_handlers, sizeof(handlers));
    pthread_mutex_unlock(&stock_handlers_lock);

    while (count > 0 && verdict == UCS_LOG_FUNC_RC_CONTINUE) {
        va_start(args, format);
        verdict = handlers[--count](file, line, function, level, component, format, args);
        va_end(args);
        errno = error;
    }
    if (verdict == UCS_LOG_FUNC_RC_CONTINUE &&
        (level <= component->log_level || level == UCS_LOG_LEVEL_PRINT)) {
        va_start(args, format);
        vsnprintf(text, sizeof(text), format, args);
        va_end(args);
        ucp_laneway_services.log_print(component->name, level, file, (int)line, text);
    }
    errno = error;
}

static void stock_dispatch_own_line(ucs_log_level_t level, const char *file, int line,
                                    const char *text)
{
    ucs_log_component_config_t component = {.log_level = level, .name = "UCX"};

    ucs_log_dispatch(file, (unsigned)line, "", level, &component, "%s", text);
}

void ucs_log_push_handler(ucs_log_func_t handler)
{
    pthread_mutex_lock(&stock_handlers_lock);
    bool has_room = stock_num_handlers < STOCK_MAX_HANDLERS;
    if (has_room) {
        stock_handlers[stock_num_handlers] = handler;
    }
    stock_num_handlers++;
    pthread_mutex_unlock(&stock_handlers_lock);

    ucp_laneway_services.log_set_sink(stock_dispatch_own_line);
    if (!has_room) {
        stock_warn("a log handler will not be called: the limit is %d", STOCK_MAX_HANDLERS);
    }
}

void ucs_log_pop_handler(void)
{
    pthread_mutex_lock(&stock_handlers_lock);
    stock_num_handlers -= stock_num_handlers > 0;
    pthread_mutex_unlock(&stock_handlers_lock);
}

unsigned ucs_log_num_handlers(void)
{
    pthread_mutex_lock(&stock_handlers_lock);
    unsigned count = stock_num_handlers;
    pthread_mutex_unlock(&stock_handlers_lock);
    return count + 1; /* with the one that writes the file */
}

void stock_report(ucs_log_level_t level, const char *file, int line, const char *format, ...)
{
    char text[STOCK_MAX_TEXT];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    ucp_laneway_services.log(level, file, line, text);
}
