/* Logging, to stderr or UCX_LOG_FILE. Warnings and errors show by default. */
#ifndef UCS_DEBUG_LOG_H_
#define UCS_DEBUG_LOG_H_

#include <ucs/config/types.h>
#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

extern ucs_log_level_t ucs_log_level;

/* Sends the log to "stderr", "stdout" or a file, with %h as the host and %p as the process id. */
void ucs_log_set_file(const char *pattern);

/* Takes every later line in place of the file. It may be called on any thread. */
typedef void (*ucs_log_sink_t)(ucs_log_level_t level, const char *file, int line, const char *text);
void ucs_log_set_sink(ucs_log_sink_t sink);

/* Writes one line to the file, in the name of a component such as "UCX". Unless a file is set,
 * other components' lines go to stdout, where UCX puts them and their programs look. */
void ucs_log_print(const char *component, ucs_log_level_t level, const char *file, int line,
                   const char *text);

/* Writes one line. Keeps errno. */
void ucs_log_write(ucs_log_level_t level, const char *file, int line, const char *format, ...)
    UCS_PRINTF(4, 5) __attribute__((cold));

/* The same, unless this process has written that very text before. */
void ucs_log_write_distinct(ucs_log_level_t level, const char *file, int line, const char *format,
                            ...) UCS_PRINTF(4, 5) __attribute__((cold));

void ucs_assert_failed(const char *file, int line, const char *condition)
    __attribute__((noreturn, cold));

#define ucs_log(level, ...) \
    ((level) <= ucs_log_level ? ucs_log_write(level, __FILE__, __LINE__, __VA_ARGS__) : (void)0)

/* For what every context or message would say again. */
#define ucs_log_distinct(level, ...) \
    ((level) <= ucs_log_level ? ucs_log_write_distinct(level, __FILE__, __LINE__, __VA_ARGS__) \
                              : (void)0)

/* At most once per process from this place. */
#define ucs_log_once(level, ...) \
    do { \
        static bool logged; \
        if (!__atomic_exchange_n(&logged, true, __ATOMIC_RELAXED)) { \
            ucs_log(level, __VA_ARGS__); \
        } \
    } while (0)

#define ucs_error(...)         ucs_log(UCS_LOG_LEVEL_ERROR, __VA_ARGS__)
#define ucs_warn(...)          ucs_log(UCS_LOG_LEVEL_WARN, __VA_ARGS__)
#define ucs_diag(...)          ucs_log(UCS_LOG_LEVEL_DIAG, __VA_ARGS__)
#define ucs_info(...)          ucs_log(UCS_LOG_LEVEL_INFO, __VA_ARGS__)
#define ucs_debug(...)         ucs_log(UCS_LOG_LEVEL_DEBUG, __VA_ARGS__)
#define ucs_warn_once(...)     ucs_log_once(UCS_LOG_LEVEL_WARN, __VA_ARGS__)
#define ucs_warn_distinct(...) ucs_log_distinct(UCS_LOG_LEVEL_WARN, __VA_ARGS__)

/* For our own invariants, never for input. Checked in debug and sanitizer builds. */
#ifdef ENABLE_ASSERT
#define ucs_assert(condition) \
    (ucs_likely(condition) ? (void)0 : ucs_assert_failed(__FILE__, __LINE__, #condition))
#else
#define ucs_assert(condition) ((void)sizeof(!(condition)))
#endif

END_C_DECLS

#endif
