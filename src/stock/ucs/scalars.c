/* The parser's types that hold one value. A reader that fails leaves the value as it was. */
#include <stock/core/services.h>
#include <stock/include/ucs/config/parser.h>
#include <stock/include/ucs/debug/log_def.h>
#include <stock/include/ucs/sys/string.h>

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* Whether the text was written whole. */
static int stock_write(char *buffer, size_t size, const char *text)
{
    return (size_t)snprintf(buffer, size, "%s", text) < size;
}

int ucs_config_sscanf_string(const char *text, void *value, const void *arg)
{
    return ucs_config_clone_string(&text, value, arg) == UCS_OK;
}

int ucs_config_sprintf_string(char *buffer, size_t size, const void *value, const void *arg)
{
    return stock_write(buffer, size, *(char *const *)value);
}

ucs_status_t ucs_config_clone_string(const void *source, void *dest, const void *arg)
{
    char *copy = strdup(*(char *const *)source);

    if (copy == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *(char **)dest = copy;
    return UCS_OK;
}

void ucs_config_release_string(void *value, const void *arg)
{
    free(*(char **)value);
}

static bool stock_is_at_end(const char *text, const char *end)
{
    return end != text && end[strspn(end, " \t\r\n")] == '\0' && errno == 0;
}

int ucs_config_sscanf_int(const char *text, void *value, const void *arg)
{
    char *end;

    errno       = 0;
    long number = strtol(text, &end, 0);
    if (!stock_is_at_end(text, end) || number < INT_MIN || number > INT_MAX) {
        return 0;
    }
    *(int *)value = (int)number;
    return 1;
}

/* -1 is the largest value. */
int ucs_config_sscanf_ulong(const char *text, void *value, const void *arg)
{
    char *end;

    errno                = 0;
    unsigned long number = strtoul(text, &end, strcasestr(text, "0x") != NULL ? 16 : 10);
    if (!stock_is_at_end(text, end) || (strchr(text, '-') != NULL && number != ULONG_MAX)) {
        return 0;
    }
    *(unsigned long *)value = number;
    return 1;
}

int ucs_config_sscanf_ulunits(const char *text, void *value, const void *arg)
{
    if (strcasecmp(text, "inf") != 0 && strcasecmp(text, "auto") != 0) {
        return ucs_config_sscanf_ulong(text, value, arg);
    }
    return ucs_config_sscanf_memunits(text, value, arg);
}

int ucs_config_sscanf_uint(const char *text, void *value, const void *arg)
{
    unsigned long number;

    if (!ucs_config_sscanf_ulunits(text, &number, arg) ||
        (number > UINT_MAX && number != UCS_ULUNITS_INF)) {
        return 0;
    }
    *(unsigned *)value = (unsigned)number;
    return 1;
}

int ucs_config_sscanf_memunits(const char *text, void *value, const void *arg)
{
    return ucs_str_to_memunits(text, value) == UCS_OK;
}

int ucs_config_sprintf_int(char *buffer, size_t size, const void *value, const void *arg)
{
    return (size_t)snprintf(buffer, size, "%d", *(const int *)value) < size;
}

int ucs_config_sprintf_ulong(char *buffer, size_t size, const void *value, const void *arg)
{
    return (size_t)snprintf(buffer, size, "%lu", *(const unsigned long *)value) < size;
}

int ucs_config_sprintf_ulunits(char *buffer, size_t size, const void *value, const void *arg)
{
    return *(const unsigned long *)value >= UCS_ULUNITS_AUTO
               ? ucs_config_sprintf_memunits(buffer, size, value, arg)
               : ucs_config_sprintf_ulong(buffer, size, value, arg);
}

int ucs_config_sprintf_uint(char *buffer, size_t size, const void *value, const void *arg)
{
    unsigned long number = *(const unsigned *)value;

    number = number == UINT_MAX ? UCS_ULUNITS_INF : number;
    return ucs_config_sprintf_ulunits(buffer, size, &number, arg);
}

int ucs_config_sprintf_memunits(char *buffer, size_t size, const void *value, const void *arg)
{
    char text[24];

    return stock_write(buffer, size, ucs_memunits_to_str(*(size_t *)value, text, sizeof(text)));
}

int ucs_config_sscanf_bool(const char *text, void *value, const void *arg)
{
    bool flag;

    if (!ucp_laneway_services.parse_flag(text, &flag)) {
        return 0;
    }
    *(int *)value = flag;
    return 1;
}

int ucs_config_sscanf_ternary(const char *text, void *value, const void *arg)
{
    if (strcasecmp(text, "try") != 0 && strcasecmp(text, "maybe") != 0) {
        return ucs_config_sscanf_bool(text, value, arg);
    }
    *(int *)value = UCS_TRY;
    return 1;
}

int ucs_config_sscanf_ternary_auto(const char *text, void *value, const void *arg)
{
    if (strcasecmp(text, "auto") != 0) {
        return ucs_config_sscanf_ternary(text, value, arg);
    }
    *(int *)value = UCS_AUTO;
    return 1;
}

int ucs_config_sscanf_on_off_auto(const char *text, void *value, const void *arg)
{
    int choice;

    if (!ucs_config_sscanf_ternary_auto(text, &choice, arg)) {
        return 0;
    }
    *(int *)value = choice > UCS_YES ? UCS_CONFIG_AUTO : choice;
    return 1;
}

/* `arg` is the names, then NULL. */
int ucs_config_sscanf_enum(const char *text, void *value, const void *arg)
{
    ssize_t index = ucs_string_find_in_list(text, (const char **)arg, false);

    if (index < 0) {
        return 0;
    }
    *(unsigned *)value = (unsigned)index;
    return 1;
}

int ucs_config_sprintf_enum(char *buffer, size_t size, const void *value, const void *arg)
{
    const char *const *names = arg;

    for (unsigned i = 0; names[i] != NULL; i++) {
        if (i == *(const unsigned *)value) {
            return stock_write(buffer, size, names[i]);
        }
    }
    return ucs_config_sprintf_uint(buffer, size, value, NULL);
}

int ucs_config_sprintf_bool(char *buffer, size_t size, const void *value, const void *arg)
{
    return stock_write(buffer, size, *(const int *)value ? "y" : "n");
}

int ucs_config_sprintf_ternary_auto(char *buffer, size_t size, const void *value, const void *arg)
{
    static const char *const names[] = {"n", "y", "try", "auto", NULL};

    return ucs_config_sprintf_enum(buffer, size, value, names);
}

int ucs_config_sprintf_on_off_auto(char *buffer, size_t size, const void *value, const void *arg)
{
    static const char *const names[] = {"off", "on", "auto", NULL};

    return ucs_config_sprintf_enum(buffer, size, value, names);
}

ucs_status_t ucs_config_clone_int(const void *source, void *dest, const void *arg)
{
    *(int *)dest = *(const int *)source;
    return UCS_OK;
}

ucs_status_t ucs_config_clone_uint(const void *source, void *dest, const void *arg)
{
    return ucs_config_clone_int(source, dest, arg);
}

ucs_status_t ucs_config_clone_ulong(const void *source, void *dest, const void *arg)
{
    *(unsigned long *)dest = *(const unsigned long *)source;
    return UCS_OK;
}

/* UCC passes a type of its own, which has only the level and the name in common with ours. */
ucs_status_t ucs_config_clone_log_comp(const void *source, void *dest, const void *arg)
{
    const ucs_log_component_config_t *component = source;

    memcpy(dest, source, offsetof(ucs_log_component_config_t, name) + sizeof(component->name));
    return UCS_OK;
}

void ucs_config_release_nop(void *value, const void *arg)
{
}

void ucs_config_doc_nop(struct ucs_string_buffer_t *text, const void *arg)
{
}

void ucs_config_help_generic(char *buffer, size_t size, const void *arg)
{
    stock_write(buffer, size, arg);
}
