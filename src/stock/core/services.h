/* What libucs, libuct and libucm ask of libucp.
 *
 * libucp holds all the code that we run on, with its names hidden. The other three link none of
 * it, so they are free to give stock UCX's meaning to a name that we use too. */
#ifndef STOCK_CORE_SERVICES_H_
#define STOCK_CORE_SERVICES_H_

#include <ucs/config/types.h>
#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

typedef struct {
    const char *component; /* the transport, such as shm */
    const char *name;      /* such as posix */
    const char *device;
    bool is_network;
} stock_resource_t;

typedef struct {
    const char *(*status_string)(ucs_status_t status);
    uint64_t (*host_id)(void);
    bool (*parse_flag)(const char *text, bool *value);
    bool (*parse_size)(const char *text, uint64_t *value);
    ucs_status_t (*set_global_option)(const char *name, const char *value);
    void (*restore_signal)(int signo);

    /* A line of ours, which obeys the log level and passes through the sink. */
    void (*log)(ucs_log_level_t level, const char *file, int line, const char *text);
    /* Straight to the log file. */
    void (*log_print)(const char *component, ucs_log_level_t level, const char *file, int line,
                      const char *text);
    void (*log_set_sink)(void (*sink)(ucs_log_level_t, const char *file, int line, const char *));

    /* Shows what a context would open under the settings in force. Stops at an error. */
    ucs_status_t (*visit_resources)(ucs_status_t (*visit)(const stock_resource_t *, void *),
                                    void *arg);

    void (*set_external_event)(int events);
    ucs_status_t (*test_events)(int events);
    ucs_status_t (*test_external_events)(int events);
    void (*vm_munmap)(void *address, size_t length);
} stock_services_t;

UCS_API_BEGIN

/* Exported for those three alone; it changes with any release. */
extern const stock_services_t ucp_laneway_services;

UCS_API_END

#endif
