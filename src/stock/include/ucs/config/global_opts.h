/* The settings that belong to the process, such as LOG_LEVEL. */

#ifndef UCS_CONFIG_H_
#define UCS_CONFIG_H_

#include <ucs/config/types.h>
#include <ucs/type/status.h>

UCS_API_BEGIN

/* `name` comes without "UCX_". UCS_ERR_NO_ELEM if it is no setting. */
ucs_status_t ucs_global_opts_set_value(const char *name, const char *value);

UCS_API_END

#endif
