#include "settings.h"
#include "values.h"

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>

ucs_config_t *ucs_config_create(void)
{
    return calloc(1, sizeof(ucs_config_t));
}

void ucs_config_destroy(ucs_config_t *config)
{
    while (config != NULL && config->settings != NULL) {
        ucs_setting_t *setting = config->settings;
        config->settings       = setting->next;
        free(setting);
    }
    free(config);
}

ucs_config_t *ucs_config_copy(const ucs_config_t *config)
{
    ucs_config_t *copy = ucs_config_create();

    for (const ucs_setting_t *s = config->settings; s != NULL && copy != NULL; s = s->next) {
        if (ucs_config_set_from(copy, s->origin, s->name, s->value) != UCS_OK) {
            ucs_config_destroy(copy);
            return NULL;
        }
    }
    return copy;
}

ucs_status_t ucs_config_set_from(ucs_config_t *config, const char *origin, const char *name,
                                 const char *value)
{
    ucs_setting_t *setting =
        malloc(sizeof(*setting) + strlen(name) + strlen(value) + strlen(origin) + 3);
    ucs_setting_t **place = &config->settings;

    if (setting == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    char *next      = stpcpy(setting->name, name) + 1;
    setting->value  = next;
    next            = stpcpy(next, value) + 1;
    setting->origin = next;
    stpcpy(next, origin);
    while (*place != NULL && strcmp((*place)->name, name) != 0) {
        place = &(*place)->next;
    }
    setting->next = *place != NULL ? (*place)->next : NULL;
    free(*place);
    *place = setting;
    return UCS_OK;
}

ucs_status_t ucs_config_set(ucs_config_t *config, const char *name, const char *value)
{
    return ucs_config_set_from(config, "", name, value);
}

const ucs_setting_t *ucs_config_find(const ucs_config_t *config, const char *names)
{
    while (*names != '\0' && config->settings != NULL) {
        size_t length = strcspn(names, " ");
        for (const ucs_setting_t *s = config->settings; s != NULL; s = s->next) {
            if (strncmp(s->name, names, length) == 0 && s->name[length] == '\0') {
                return s;
            }
        }
        names += length + (names[length] != '\0');
    }
    return NULL;
}

const char *ucs_config_origin(const ucs_config_t *config, const char *names)
{
    const ucs_setting_t *setting = ucs_config_find(config, names);

    return setting != NULL ? setting->origin : "";
}

ucs_status_t ucs_config_fill(const ucs_config_t *config, const ucs_option_t *options, void *values)
{
    for (const ucs_option_t *option = options; option->names != NULL; option++) {
        const ucs_setting_t *setting = ucs_config_find(config, option->names);
        void *field                  = (char *)values + option->offset;
        if (setting == NULL) {
            ucs_parse_option(option, option->preset, field);
        } else if (!ucs_parse_option(option, setting->value, field)) {
            ucs_error("%sinvalid value '%s' for UCX_%s: it takes %s%s", setting->origin,
                      setting->value, setting->name,
                      option->type == UCS_OPTION_TYPE_choice ? "one of: "
                      : option->type == UCS_OPTION_TYPE_list ? "some of: "
                                                             : "",
                      ucs_option_syntax(option));
            return UCS_ERR_INVALID_PARAM;
        }
    }
    return UCS_OK;
}
