#include "global.h"

#include "settings.h"
#include "values.h"

#include <ucs/debug/log.h>
#include <ucs/debug/signals.h>

#include <string.h>

UCS_OPTIONS_DEFINE(ucs_global, UCS_GLOBAL_OPTIONS);

static void ucs_apply_log_level(const ucs_setting_t *setting)
{
    const char *text = setting->value;
    int level        = strcasecmp(text, "warning") == 0
                           ? UCS_LOG_LEVEL_WARN
                           : ucs_word_index(
                                 "fatal error warn diag info debug trace req data async func poll", text);

    if (level < 0) {
        ucs_warn_distinct(
            "%sinvalid value '%s' for UCX_LOG_LEVEL: it takes error, warn, diag, info or debug",
            setting->origin, text);
    } else if ((ucs_log_level_t)level != ucs_log_level) {
        ucs_log_level = (ucs_log_level_t)level;
    }
}

/* `install` may be NULL, to check the list only. */
static ucs_status_t ucs_apply_signals(const ucs_config_t *config, const char *name,
                                      const char *list, void (*install)(int))
{
    char item[32];

    for (const char *next = list; ucs_list_next_item(&next, ',', item, sizeof(item));) {
        int signo = ucs_signal_number(item);
        if (signo < 0) {
            ucs_error(
                "%sinvalid value '%s' for UCX_%s: it takes signals such as SIGHUP, USR1 or 10",
                ucs_config_origin(config, name), list, name);
            return UCS_ERR_INVALID_PARAM;
        }
        if (signo > 0 && install != NULL) {
            install(signo);
        }
    }
    return UCS_OK;
}

ucs_status_t ucs_global_apply(const ucs_config_t *config, ucs_global_config_t *values)
{
    ucs_status_t status = ucs_config_fill(config, ucs_global_options, values);

    if (status != UCS_OK) {
        return status;
    }
    if (ucs_config_find(config, "LOG_FILE") != NULL) {
        ucs_log_set_file(values->log_file);
    }
    if (ucs_config_find(config, "LOG_LEVEL") != NULL) {
        ucs_apply_log_level(ucs_config_find(config, "LOG_LEVEL"));
    }
    status = ucs_apply_signals(
        config, "ERROR_SIGNALS", values->error_signals,
        strcasestr(values->handle_errors, "bt") != NULL ? ucs_debug_backtrace_on : NULL);
    return status == UCS_OK
               ? ucs_apply_signals(config, "DEBUG_SIGNO", values->debug_signal, ucs_debug_dump_on)
               : status;
}
