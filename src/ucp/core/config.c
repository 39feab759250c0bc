/* The public configuration calls, over the option tables of every layer. */
#include "config.h"

#include <ucp/base/options.h>

#include <ucp/cm/cm.h>
#include <ucs/settings/global.h>
#include <ucs/settings/settings.h>
#include <ucs/settings/values.h>

#include <stdlib.h>

#define UCP_MAX_TYPO 2

/* NULL past the last. */
static const ucs_option_t *ucp_option_table(unsigned index)
{
    static const ucs_option_t none[1];
    const ucs_option_t *const fixed[] = {uct_select_options, ucp_core_options, ucs_global_options,
                                         ucp_cm_options};

    if (index < ucs_array_size(fixed)) {
        return fixed[index];
    }
    const uct_transport_t *transport = uct_transports()[index - ucs_array_size(fixed)];
    return transport == NULL ? NULL : transport->options != NULL ? transport->options : none;
}

#define ucp_for_each_option(option) \
    for (unsigned table_index = 0; ucp_option_table(table_index) != NULL; table_index++) \
        for (const ucs_option_t *option = ucp_option_table(table_index); (option)->names != NULL; \
             (option)++)

/* The first option that answers to the name, or NULL. */
static const ucs_option_t *ucp_config_option(const char *name)
{
    char known[UCS_MAX_NAME];

    ucp_for_each_option(option)
    {
        for (const char *next = option->names;
             ucs_list_next_item(&next, ' ', known, sizeof(known));) {
            if (strcmp(known, name) == 0) {
                return option;
            }
        }
    }
    return NULL;
}

static bool ucp_config_is_honoured(const char *name)
{
    return ucp_config_option(name) != NULL;
}

static bool ucp_config_suggest(const char *name, char *suggestion)
{
    unsigned best = UCP_MAX_TYPO + 1;
    char known[UCS_MAX_NAME];

    ucp_for_each_option(option)
    {
        for (const char *next = option->names;
             ucs_list_next_item(&next, ' ', known, sizeof(known));) {
            unsigned distance = ucs_edit_distance(known, name);
            if (distance < best) {
                best = distance;
                memcpy(suggestion, known, sizeof(known));
            }
        }
    }
    return best <= UCP_MAX_TYPO;
}

static void ucp_config_review_names(const ucs_config_t *config, bool may_warn)
{
    char suggestion[UCS_MAX_NAME];

    for (const ucs_setting_t *s = config->settings; s != NULL; s = s->next) {
        if (ucp_config_is_honoured(s->name)) {
            continue;
        }
        if (ucs_config_is_stock_name(s->name)) {
            ucs_log_distinct(UCS_LOG_LEVEL_INFO, "%sUCX_%s has no effect in Laneway", s->origin,
                             s->name);
        } else if (ucp_config_suggest(s->name, suggestion)) {
            ucs_log_distinct(may_warn ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DIAG,
                             "%sUCX_%s is no setting, and is ignored: did you mean UCX_%s?",
                             s->origin, s->name, suggestion);
        } else {
            ucs_log_distinct(may_warn && *s->origin != '\0' ? UCS_LOG_LEVEL_WARN
                                                            : UCS_LOG_LEVEL_DIAG,
                             "%sUCX_%s is no setting, and is ignored: ucx_info -c lists them",
                             s->origin, s->name);
        }
    }
}

static ucs_status_t ucp_config_check(const ucs_config_t *config)
{
    ucs_status_t status = UCS_OK;

    for (unsigned i = 0;
         config->settings != NULL && status == UCS_OK && ucp_option_table(i) != NULL; i++) {
        for (const ucs_option_t *option = ucp_option_table(i);
             option->names != NULL && status == UCS_OK; option++) {
            ucs_option_t single[2] = {*option};
            ucs_option_keyed_size_t largest_value;
            single[0].offset = 0;
            status           = ucs_config_fill(config, single, &largest_value);
        }
    }
    return status;
}

/* `filename` is ignored, as it is by stock UCX. */
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p)
{
    ucs_config_t *config = ucs_config_create();
    ucs_status_t status  = config == NULL ? UCS_ERR_NO_MEMORY : ucs_config_load(config, env_prefix);
    ucs_global_config_t global;

    if (status == UCS_OK) {
        status = ucs_global_apply(config, &global);
    }
    if (status == UCS_OK) {
        ucp_config_review_names(config, global.warn_unused);
        status = ucp_config_check(config);
    }
    if (status != UCS_OK) {
        ucs_config_destroy(config);
        return status;
    }
    *config_p = (ucp_config_t *)config;
    return UCS_OK;
}

void ucp_config_release(ucp_config_t *config)
{
    ucs_config_destroy((ucs_config_t *)config);
}

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    char suggestion[UCS_MAX_NAME] = "";
    ucs_global_config_t global;

    if (!ucp_config_is_honoured(name) && !ucs_config_is_stock_name(name)) {
        ucp_config_suggest(name, suggestion);
        ucs_diag("'%s' is no setting%s%s", name, *suggestion != '\0' ? ": did you mean " : "",
                 suggestion);
        return UCS_ERR_INVALID_PARAM;
    }
    size_t length = strlen(name), size;
    bool is_size  = (length > 5 && strcmp(name + length - 5, "_SIZE") == 0) ||
                   (length > 7 && strcmp(name + length - 7, "_THRESH") == 0);
    if (is_size && !ucp_config_is_honoured(name) && !ucs_parse_size(value, &size) &&
        strchr(value, ':') == NULL) {
        ucs_error("%s must be a size, such as 8k, not '%s'", name, value);
        return UCS_ERR_INVALID_PARAM;
    }
    ucs_config_t *trial = ucs_config_create();
    ucs_status_t status = trial == NULL ? UCS_ERR_NO_MEMORY : ucs_config_set(trial, name, value);
    if (status == UCS_OK) {
        status = ucp_config_check(trial);
    }
    if (status == UCS_OK) {
        status = ucs_global_apply(trial, &global);
    }
    ucs_config_destroy(trial);
    return status == UCS_OK ? ucs_config_set((ucs_config_t *)config, name, value) : status;
}

static void ucp_config_print_option(const ucs_config_t *config, const ucs_option_t *option,
                                    FILE *stream, unsigned flags)
{
    const ucs_setting_t *setting = ucs_config_find(config, option->names);
    const char *parents          = option->names + strcspn(option->names, " ");
    bool is_choice               = option->type == UCS_OPTION_TYPE_choice;

    if (flags & UCS_CONFIG_PRINT_DOC) {
        fprintf(stream, "\n# %s\n# Takes: %s\n", option->help, ucs_option_syntax(option));
        if (*parents != '\0') {
            fprintf(stream, "# Also set by:%s\n", parents);
        }
    }
    const char *value = setting != NULL ? setting->value : option->preset;
    fprintf(stream, "%sUCX_%.*s=%.*s\n",
            setting == NULL && (flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) ? "# " : "",
            (int)(parents - option->names), option->names,
            (int)strcspn(value, setting == NULL && is_choice ? " " : ""), value);
}

static bool ucp_config_is_first_name(const char *name)
{
    ucp_for_each_option(option)
    {
        if (strcspn(option->names, " ") == strlen(name) &&
            strncmp(option->names, name, strlen(name)) == 0) {
            return true;
        }
    }
    return false;
}

/* The hidden names are the parents and older synonyms. Those that are set are printed anyway. */
static void ucp_config_print_hidden(const ucs_config_t *config, FILE *stream, unsigned flags)
{
    char name[UCS_MAX_NAME];

    ucp_for_each_option(option)
    {
        ucs_option_t alias = *option;
        alias.names        = name;
        for (const char *next = option->names;
             ucs_list_next_item(&next, ' ', name, sizeof(name));) {
            if (ucp_config_option(name) == option && !ucp_config_is_first_name(name) &&
                ucs_config_find(config, name) == NULL) {
                ucp_config_print_option(config, &alias, stream, flags);
            }
        }
    }
}

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t print_flags)
{
    const ucs_config_t *settings = (const ucs_config_t *)config;

    if ((print_flags & UCS_CONFIG_PRINT_HEADER) && title != NULL) {
        fprintf(stream, "#\n# %s\n#\n", title);
    }
    if (!(print_flags & UCS_CONFIG_PRINT_CONFIG)) {
        return;
    }
    ucp_for_each_option(option)
    {
        ucp_config_print_option(settings, option, stream, print_flags);
    }
    if (print_flags & UCS_CONFIG_PRINT_HIDDEN) {
        ucp_config_print_hidden(settings, stream, print_flags);
    }
    /* Clients expect to read back whatever they have set. */
    for (const ucs_setting_t *s = settings->settings; s != NULL; s = s->next) {
        if (!ucp_config_is_first_name(s->name) &&
            (ucp_config_is_honoured(s->name) || ucs_config_is_stock_name(s->name))) {
            fprintf(stream, "UCX_%s=%s\n", s->name, s->value);
        }
    }
}

ucs_status_t ucp_config_snapshot(const ucp_config_t *config, ucs_config_t **copy_p)
{
    if (config == NULL) {
        return ucp_config_read(NULL, NULL, (ucp_config_t **)copy_p);
    }
    *copy_p = ucs_config_copy((const ucs_config_t *)config);
    return *copy_p == NULL ? UCS_ERR_NO_MEMORY : UCS_OK;
}
