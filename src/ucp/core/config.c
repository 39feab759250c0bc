#include <ucp/core/config.h>

#include <ucs/config/settings.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p)
{
    return ucp_config_snapshot(NULL, (ucs_config_t **)config_p);
}

void ucp_config_release(ucp_config_t *config)
{
    ucs_config_destroy((ucs_config_t *)config);
}

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    return ucs_config_set((ucs_config_t *)config, name, value);
}

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t print_flags)
{
    for (ucs_setting_t *s = ((const ucs_config_t *)config)->settings; s != NULL; s = s->next) {
        fprintf(stream, "UCX_%s=%s\n", s->name, s->value);
    }
}

ucs_status_t ucp_config_snapshot(const ucp_config_t *config, ucs_config_t **copy_p)
{
    const ucs_config_t *source = (const ucs_config_t *)config;
    ucs_config_t *copy         = ucs_config_create();
    ucs_status_t status        = copy == NULL ? UCS_ERR_NO_MEMORY : UCS_OK;

    for (ucs_setting_t *s = source ? source->settings : NULL; s && status == UCS_OK; s = s->next) {
        if (ucs_config_get(copy, s->name, strlen(s->name)) == NULL) {
            status = ucs_config_set(copy, s->name, s->value);
        }
    }
    for (char **entry = environ; source == NULL && *entry != NULL && status == UCS_OK; entry++) {
        const char *equals = strchr(*entry, '=');
        if (strncmp(*entry, "UCX_", 4) == 0 && equals != NULL) {
            char name[128];
            snprintf(name, sizeof(name), "%.*s", (int)(equals - *entry - 4), *entry + 4);
            status = ucs_config_set(copy, name, equals + 1);
        }
    }
    if (status != UCS_OK) {
        ucs_config_destroy(copy);
        return status;
    }
    *copy_p = copy;
    return UCS_OK;
}
