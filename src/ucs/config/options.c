#include "settings.h"

#include <ucs/debug/log.h>

#include <stdio.h>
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

ucs_status_t ucs_config_set(ucs_config_t *config, const char *name, const char *value)
{
    ucs_setting_t *setting = malloc(sizeof(*setting) + strlen(name) + strlen(value) + 2);

    if (setting == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    setting->value   = strcpy(stpcpy(setting->name, name) + 1, value);
    setting->next    = config->settings;
    config->settings = setting;
    return UCS_OK;
}

const char *ucs_config_get(const ucs_config_t *config, const char *name, size_t length)
{
    for (const ucs_setting_t *s = config->settings; s != NULL; s = s->next) {
        if (strncmp(s->name, name, length) == 0 && s->name[length] == '\0') {
            return s->value;
        }
    }
    return NULL;
}

static int ucs_word_index(const char *words, const char *text)
{
    for (int i = 0; *words != '\0'; i++) {
        size_t length = strcspn(words, " ");
        if (strlen(text) == length && strncasecmp(words, text, length) == 0) {
            return i;
        }
        words += length + (words[length] != '\0');
    }
    return -1;
}

static bool ucs_parse_number(ucs_option_type_t type, const char *text, uint64_t *value)
{
    static const double times[] = {1e9, 1e9, 1e6, 1e3, 1, 60e9};
    int special                 = ucs_word_index("auto inf", text);
    char *end;

    if (special >= 0) {
        *value = UCS_OPTION_AUTO + special;
        return true;
    }
    double number = strtod(text, &end);
    int unit      = ucs_word_index(
        type == UCS_OPTION_TYPE_time ? " s ms us ns m" : " b k kb m mb g gb t tb", end);
    if (end == text || unit < 0 || !(number >= 0)) {
        return false;
    }
    *value = type == UCS_OPTION_TYPE_time ? number * times[unit] : number * (1ul << unit / 2 * 10);
    return true;
}

static bool ucs_option_parse(const ucs_option_t *option, const char *text, void *field)
{
    int index = ucs_word_index("n y no yes off on 0 1 false true try auto", text);
    ucs_option_keyed_size_t *keyed = field;
    ucs_option_range_t *range      = field;

    switch (option->type) {
    case UCS_OPTION_TYPE_flag:
        *(bool *)field = index % 2;
        return index >= 0 && index < 10;
    case UCS_OPTION_TYPE_ternary:
        *(ucs_option_ternary_t *)field = index < 10 ? index % 2 : index - 8;
        return index >= 0;
    case UCS_OPTION_TYPE_choice:
        index              = text == option->preset ? 0 : ucs_word_index(option->preset, text);
        *(unsigned *)field = index;
        return index >= 0;
    case UCS_OPTION_TYPE_string:
        *(const char **)field = text;
        return true;
    case UCS_OPTION_TYPE_keyed_size:
        return ucs_parse_number(option->type, text, &keyed->intra) &&
               ucs_parse_number(option->type, text, &keyed->inter);
    case UCS_OPTION_TYPE_range:
        index = sscanf(text, "%u-%u", &range->first, &range->last);
        if (index == 1) {
            range->last = range->first;
        }
        return index >= 1;
    default:
        return ucs_parse_number(option->type, text, field);
    }
}

ucs_status_t ucs_config_fill(const ucs_config_t *config, const ucs_option_t *options, void *values)
{
    for (const ucs_option_t *option = options; option->names != NULL; option++) {
        const char *text = NULL;
        for (const char *name = option->names; *name != '\0' && text == NULL;) {
            size_t length = strcspn(name, " ");
            text          = ucs_config_get(config, name, length);
            name += length + (name[length] != '\0');
        }
        text = text == NULL ? option->preset : text;
        if (!ucs_option_parse(option, text, (char *)values + option->offset)) {
            ucs_error("invalid value '%s' for UCX_%s", text, option->names);
            return UCS_ERR_INVALID_PARAM;
        }
    }
    return UCS_OK;
}
