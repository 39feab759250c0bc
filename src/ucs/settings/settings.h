/* The list of settings behind ucs_config_t, and where they come from. */
#ifndef UCS_SETTINGS_SETTINGS_H_
#define UCS_SETTINGS_SETTINGS_H_

#include <ucs/settings/options.h>

BEGIN_C_DECLS

#define UCS_MAX_NAME 128

typedef struct ucs_setting {
    struct ucs_setting *next;
    const char *value;
    const char *origin; /* such as "ucx.conf:3: ", to start a message; empty unless from a file */
    char name[];
} ucs_setting_t;

struct ucs_config {
    ucs_setting_t *settings; /* each name once */
};

ucs_status_t ucs_config_set_from(ucs_config_t *config, const char *origin, const char *name,
                                 const char *value);

/* The setting under the first of these blank-separated names that has one, or NULL. */
const ucs_setting_t *ucs_config_find(const ucs_config_t *config, const char *names);

/* Adds the ucx.conf files and the environment. PREFIX_UCX_NAME beats UCX_NAME; NULL is no prefix.
 */
ucs_status_t ucs_config_load(ucs_config_t *config, const char *prefix);

/* Adds one file's plain and prefixed settings. A missing file has none. */
ucs_status_t ucs_config_load_file(ucs_config_t *plain, ucs_config_t *prefixed, const char *prefix,
                                  const char *path);

/* Whether stock UCX has, or had, an option of this name. */
bool ucs_config_is_stock_name(const char *name);

END_C_DECLS

#endif
