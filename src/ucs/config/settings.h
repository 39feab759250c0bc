/* The list of settings behind ucs_config_t. */
#ifndef UCS_CONFIG_SETTINGS_H_
#define UCS_CONFIG_SETTINGS_H_

#include <ucs/config/options.h>

typedef struct ucs_setting {
    struct ucs_setting *next;
    const char *value;
    char name[];
} ucs_setting_t;

struct ucs_config {
    ucs_setting_t *settings; /* the newest first */
};

const char *ucs_config_get(const ucs_config_t *config, const char *name, size_t length);

#endif
