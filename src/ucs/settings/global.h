/* The options that belong to the process, and not to one context. */
#ifndef UCS_SETTINGS_GLOBAL_H_
#define UCS_SETTINGS_GLOBAL_H_

#include <ucs/settings/options.h>

BEGIN_C_DECLS

#define UCS_GLOBAL_OPTIONS(X) \
    X(string, log_level, "LOG_LEVEL", "warn", \
      "Least serious messages to print: error, warn, diag, info or debug.") \
    X(string, log_file, "LOG_FILE", "stderr", \
      "Where messages go: stderr, stdout or a path, with %h as the host and %p as the process " \
      "id.") \
    X(flag, warn_unused, "WARN_UNUSED_ENV_VARS", "y", \
      "Warn of a name that looks like a mistyped setting.") \
    X(string, handle_errors, "HANDLE_ERRORS", "none", \
      "With bt, print a backtrace on any of UCX_ERROR_SIGNALS.") \
    X(string, error_signals, "ERROR_SIGNALS", "ILL,SEGV,BUS,FPE", \
      "Signals that UCX_HANDLE_ERRORS catches.") \
    X(string, debug_signal, "DEBUG_SIGNO", "0", \
      "A signal, such as USR1, on which each worker prints what it is waiting for; 0 is none.")

UCS_OPTIONS_DECLARE(ucs_global, UCS_GLOBAL_OPTIONS);

/* Acts on those that are set. */
ucs_status_t ucs_global_apply(const ucs_config_t *config, ucs_global_config_t *values);

END_C_DECLS

#endif
