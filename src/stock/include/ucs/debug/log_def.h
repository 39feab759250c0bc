/* Writing to the library's log, and taking its lines over. */

#ifndef UCS_LOG_DEF_H_
#define UCS_LOG_DEF_H_

#include <ucs/config/types.h>
#include <ucs/type/status.h>

#include <stdarg.h>
#include <stdio.h>

UCS_API_BEGIN

/* Messages past this level are compiled out. */
#ifndef UCS_MAX_LOG_LEVEL
#define UCS_MAX_LOG_LEVEL UCS_LOG_LEVEL_LAST
#endif

/* Who speaks, and how much. */
typedef struct ucs_log_component_config {
    ucs_log_level_t log_level;
    char name[16];
    const char *file_filter; /* unused */
} ucs_log_component_config_t;

#define ucs_log_component_is_enabled(level, component) \
    ucs_unlikely((level) <= UCS_MAX_LOG_LEVEL && (level) <= (component)->log_level)

/* Takes a level, a component, a format and its arguments. */
#define ucs_log_component(level, component, ...) \
    (ucs_log_component_is_enabled(level, component) \
         ? ucs_log_dispatch(__FILE__, __LINE__, __func__, level, component, __VA_ARGS__) \
         : (void)0)

typedef enum {
    UCS_LOG_FUNC_RC_STOP,
    UCS_LOG_FUNC_RC_CONTINUE /* to the handler pushed before this one, and at last the log file */
} ucs_log_func_rc_t;

typedef ucs_log_func_rc_t (*ucs_log_func_t)(const char *file, unsigned line, const char *function,
                                            ucs_log_level_t level,
                                            const ucs_log_component_config_t *component,
                                            const char *format, va_list args);

/* Indexed by ucs_log_level_t. */
extern const char *ucs_log_level_names[];

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
    UCS_F_PRINTF(6, 7);

/* Handlers see the library's own lines too, on whichever thread writes them. Up to 32 count. */
void ucs_log_push_handler(ucs_log_func_t handler);
void ucs_log_pop_handler(void);
unsigned ucs_log_num_handlers(void);

UCS_API_END

#endif
