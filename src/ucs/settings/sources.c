/* Reading settings from ucx.conf files and the environment. */
#include "lines.h"
#include "settings.h"
#include "values.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>

#include <ctype.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UCS_NAME_LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

typedef struct {
    ucs_config_t *plain;
    ucs_config_t *prefixed;
    const char *prefix;
    char origin[PATH_MAX + 16];
    bool is_skipping; /* in a section for another machine */
} ucs_loader_t;

static ucs_status_t ucs_loader_add(const ucs_loader_t *loader, const char *name, const char *value)
{
    size_t length = loader->prefix != NULL ? strlen(loader->prefix) : 0;

    if (strncmp(name, "UCX_", 4) == 0) {
        return ucs_config_set_from(loader->plain, loader->origin, name + 4, value);
    }
    if (length > 0 && strncmp(name, loader->prefix, length) == 0 &&
        strncmp(name + length, "_UCX_", 5) == 0) {
        return ucs_config_set_from(loader->prefixed, loader->origin, name + length + 5, value);
    }
    return UCS_OK;
}

/* Whether the text after `key` in a system file matches a glob. */
static bool ucs_system_file_matches(const char *path, const char *key, const char *glob)
{
    FILE *file     = fopen(path, "re");
    char line[256] = "";
    bool is_found  = false;

    while (file != NULL && !is_found && fgets(line, sizeof(line), file) != NULL) {
        is_found = strncmp(line, key, strlen(key)) == 0;
    }
    if (file != NULL) {
        fclose(file);
    }
    char *text = ucs_trim(is_found ? line + strlen(key) + strspn(line + strlen(key), " \t:")
                                   : line + strlen(line));
    int vendor = ucs_word_index("GenuineIntel AuthenticAMD", text);
    return fnmatch(glob, vendor == 0 ? "Intel" : vendor == 1 ? "AMD" : text, FNM_CASEFOLD) == 0;
}

static bool ucs_loader_take_condition(ucs_loader_t *loader, const char *name, const char *glob)
{
    static const char *const facts[][3] = {
        {"CPU VENDOR", "/proc/cpuinfo", "vendor_id"},
        {"CPU MODEL", "/proc/cpuinfo", "model name"},
        {"PRODUCT NAME", "/sys/devices/virtual/dmi/id/product_name", ""}};

    for (size_t i = 0; i < ucs_array_size(facts); i++) {
        if (strcmp(name, facts[i][0]) == 0) {
            loader->is_skipping =
                loader->is_skipping || !ucs_system_file_matches(facts[i][1], facts[i][2], glob);
            return true;
        }
    }
    return false;
}

/* Drops the quotes and a trailing comment. NULL if a quote is left open, or text follows it. */
static char *ucs_clean_value(char *value)
{
    char *start = value + strspn(value, " \t");

    if (*start == '"' || *start == '\'') {
        char *end = strchr(start + 1, *start);
        if (end == NULL || strchr("#;", end[1 + strspn(end + 1, " \t")]) == NULL) {
            return NULL;
        }
        *end = '\0';
        return ucs_trim(start + 1);
    }
    for (char *next = value; *next != '\0'; next++) {
        if (isblank((unsigned char)next[0]) && (next[1] == '#' || next[1] == ';')) {
            *next = '\0';
            break;
        }
    }
    value         = ucs_trim(value);
    size_t length = strlen(value);
    if (length > 0 && value[length - 1] == ';') {
        value[length - 1] = '\0';
    }
    return value;
}

static bool ucs_value_hides_setting(const char *value)
{
    const char *name = strcasestr(value, "UCX_");

    return name != NULL && strchr(name, '=') != NULL;
}

static ucs_status_t ucs_loader_read_line(ucs_loader_t *loader, char *line)
{
    if (*line == '[' && strchr(line, ']') != NULL) {
        loader->is_skipping = false;
        return UCS_OK;
    }
    if (strncasecmp(line, "export", 6) == 0 && isblank((unsigned char)line[6])) {
        line += 7;
    }
    char *split = line + strcspn(line, "=:");
    if (*split == '\0') {
        ucs_warn_distinct("%sskipped '%.80s': write UCX_NAME=value", loader->origin, line);
        return UCS_OK;
    }
    *split      = '\0';
    char *name  = ucs_trim(line);
    char *value = ucs_clean_value(split + 1);
    for (char *letter = name; *letter != '\0'; letter++) {
        *letter = *letter >= 'a' && *letter <= 'z' ? (char)(*letter - 'a' + 'A') : *letter;
    }
    if (value == NULL) {
        ucs_error("%sthe quotes in the value of %.80s do not enclose it", loader->origin, name);
        return UCS_ERR_INVALID_PARAM;
    }
    if (ucs_value_hides_setting(value)) {
        ucs_error("%sanother setting follows %.80s: give each a line of its own", loader->origin,
                  name);
        return UCS_ERR_INVALID_PARAM;
    }
    if (ucs_loader_take_condition(loader, name, value) || loader->is_skipping) {
        return UCS_OK;
    }
    if (name[strspn(name, UCS_NAME_LETTERS)] != '\0' ||
        (strncmp(name, "UCX_", 4) != 0 && strstr(name, "_UCX_") == NULL)) {
        ucs_warn_distinct("%sskipped '%.80s': a setting's name is UCX_ and letters, digits or _",
                          loader->origin, name);
        return UCS_OK;
    }
    if (strchr(value, '$') != NULL) {
        ucs_warn_distinct(
            "%sthe $ in the value of %.80s is taken as it is: this file is no shell script",
            loader->origin, name);
    }
    return ucs_loader_add(loader, name, value);
}

ucs_status_t ucs_config_load_file(ucs_config_t *plain, ucs_config_t *prefixed, const char *prefix,
                                  const char *path)
{
    ucs_loader_t loader = {.plain = plain, .prefixed = prefixed, .prefix = prefix};
    ucs_lines_t lines;
    ucs_status_t status = ucs_lines_open(&lines, path);

    if (status != UCS_OK) {
        if (status != UCS_ERR_NO_ELEM) {
            ucs_warn_distinct("%s is skipped: %s", path, lines.problem);
        }
        return UCS_OK;
    }
    for (char *line; status == UCS_OK && (line = ucs_lines_next(&lines)) != NULL;) {
        snprintf(loader.origin, sizeof(loader.origin), "%s:%u: ", path, lines.number);
        status = ucs_loader_read_line(&loader, line);
    }
    ucs_lines_close(&lines);
    return status;
}

static ucs_status_t ucs_loader_read_files(const ucs_loader_t *loader)
{
    static const char anchor = 0;
    char beside[PATH_MAX]    = "";
    char path[PATH_MAX + 16];
    ucs_status_t status = UCS_OK;
    Dl_info library;

    if (dladdr(&anchor, &library) != 0 && strrchr(library.dli_fname, '/') != NULL) {
        snprintf(beside, sizeof(beside), "%.*s/../etc/ucx",
                 (int)(strrchr(library.dli_fname, '/') - library.dli_fname), library.dli_fname);
    }
    const char *folders[] = {UCS_SYSCONFDIR "/ucx", beside, secure_getenv("HOME"),
                             secure_getenv("UCX_CONFIG_DIR"), "."};
    for (size_t i = 0; i < ucs_array_size(folders) && status == UCS_OK; i++) {
        if (folders[i] != NULL && *folders[i] != '\0') {
            snprintf(path, sizeof(path), "%s/ucx.conf", folders[i]);
            status = ucs_config_load_file(loader->plain, loader->prefixed, loader->prefix, path);
        }
    }
    return status;
}

ucs_status_t ucs_config_load(ucs_config_t *config, const char *prefix)
{
    ucs_loader_t loader = {.plain = config, .prefixed = ucs_config_create(), .prefix = prefix};
    char name[UCS_MAX_NAME];

    if (loader.prefixed == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucs_status_t status = ucs_loader_read_files(&loader);
    for (char **entry = environ; entry != NULL && *entry != NULL && status == UCS_OK; entry++) {
        const char *equals = strchr(*entry, '=');
        if (equals != NULL && memmem(*entry, (size_t)(equals - *entry), "UCX_", 4) != NULL) {
            snprintf(name, sizeof(name), "%.*s", (int)(equals - *entry), *entry);
            status = ucs_loader_add(&loader, name, equals + 1);
        }
    }
    for (const ucs_setting_t *s = loader.prefixed->settings; s != NULL && status == UCS_OK;
         s                      = s->next) {
        status = ucs_config_set_from(config, s->origin, s->name, s->value);
    }
    ucs_config_destroy(loader.prefixed);
    return status;
}
