/* Tables of options: defaults, the environment, later changes and printing. */
#include "report.h"

#include <stock/include/ucs/config/parser.h>

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define STOCK_MAX_NAME  256
#define STOCK_MAX_TEXT  4096
#define STOCK_MAX_VALUE 4096 /* bytes that one option takes in a caller's structure */

/* The prefixes that a field answers to, from its own table's outwards. */
typedef struct stock_scope {
    const char *prefix;
    const struct stock_scope *outer;
} stock_scope_t;

typedef ucs_status_t stock_visitor_t(const ucs_config_field_t *field, void *value,
                                     const stock_scope_t *scope, void *arg);

static bool stock_is_table(const ucs_config_field_t *field)
{
    return field->parser.write == NULL;
}

static bool stock_is_deprecated(const ucs_config_field_t *field)
{
    return field->offset == UCS_CONFIG_DEPRECATED_FIELD_OFFSET;
}

static bool stock_owns_value(const ucs_config_field_t *field)
{
    return field->dfl_value != NULL && !stock_is_deprecated(field);
}

/* Visits every option, those of inner tables included, until an error. */
static ucs_status_t stock_walk(const ucs_config_field_t *fields, const void *values,
                               const stock_scope_t *scope, stock_visitor_t *visit, void *arg)
{
    ucs_status_t status = UCS_OK;

    for (const ucs_config_field_t *field = fields; field->name && status == UCS_OK; field++) {
        if (!stock_is_deprecated(field)) {
            void *value         = UCS_PTR_BYTE_OFFSET(values, field->offset);
            stock_scope_t inner = {field->name, scope};

            status = stock_is_table(field)
                         ? stock_walk(field->parser.arg, value, &inner, visit, arg)
                         : visit(field, value, scope, arg);
        }
    }
    return status;
}

/* Releases the fields before `end`, or all if it is NULL. */
static void stock_release(const ucs_config_field_t *field, const ucs_config_field_t *end,
                          void *values)
{
    for (; field != end && field->name != NULL; field++) {
        if (stock_owns_value(field)) {
            field->parser.release(UCS_PTR_BYTE_OFFSET(values, field->offset), field->parser.arg);
        }
    }
}

void ucs_config_parser_release_opts(void *values, ucs_config_field_t *fields)
{
    stock_release(fields, NULL, values);
}

void ucs_config_release_table(void *value, const void *arg)
{
    stock_release(arg, NULL, value);
}

ucs_status_t ucs_config_clone_table(const void *source, void *dest, const void *arg)
{
    for (const ucs_config_field_t *field = arg; field->name != NULL; field++) {
        ucs_status_t status =
            !stock_owns_value(field)
                ? UCS_OK
                : field->parser.clone(UCS_PTR_BYTE_OFFSET(source, field->offset),
                                      UCS_PTR_BYTE_OFFSET(dest, field->offset), field->parser.arg);
        if (status != UCS_OK) {
            stock_release(arg, field, dest);
            return status;
        }
    }
    return UCS_OK;
}

void ucs_config_help_table(char *buffer, size_t size, const void *arg)
{
    ucs_config_help_generic(buffer, size, "NAME=VALUE, with semicolons between");
}

static ucs_status_t stock_refuse(const ucs_config_field_t *field, const char *name,
                                 const char *text)
{
    char syntax[STOCK_MAX_NAME] = "";

    field->parser.help(syntax, sizeof(syntax), field->parser.arg);
    stock_error("invalid value '%s' for %s: it takes %s", text, name, syntax);
    return UCS_ERR_INVALID_PARAM;
}

/* A caller's type may point into itself, and so cannot be moved: try the text aside first. */
static ucs_status_t stock_replace(const ucs_config_field_t *field, void *value, const char *name,
                                  const char *text)
{
    const ucs_config_parser_t *parser                       = &field->parser;
    char trial[STOCK_MAX_VALUE] UCS_ALIGNED(UCS_CACHE_LINE) = "";

    if (parser->read(text, trial, parser->arg) != 1) {
        return stock_refuse(field, name, text);
    }
    parser->release(trial, parser->arg);
    parser->release(value, parser->arg);
    return parser->read(text, value, parser->arg) == 1 ? UCS_OK : UCS_ERR_NO_MEMORY;
}

static ucs_status_t stock_set_defaults(const ucs_config_field_t *fields, void *values)
{
    for (const ucs_config_field_t *field = fields; field->name != NULL; field++) {
        if (!stock_owns_value(field)) {
            continue;
        }
        void *value         = UCS_PTR_BYTE_OFFSET(values, field->offset);
        bool is_table       = stock_is_table(field);
        ucs_status_t status = is_table ? stock_set_defaults(field->parser.arg, value) : UCS_OK;

        if (status != UCS_OK) {
            stock_release(fields, field, values);
            return status;
        }
        if (field->parser.read(field->dfl_value, value, field->parser.arg) != 1) {
            stock_release(fields, field + is_table, values);
            return stock_refuse(field, field->name, field->dfl_value);
        }
    }
    return UCS_OK;
}

typedef struct {
    const char *glob;
    const char *text;
    bool is_found;
} stock_change_t;

static ucs_status_t stock_change(const ucs_config_field_t *field, void *value,
                                 const stock_scope_t *scope, void *arg)
{
    stock_change_t *change = arg;
    char name[STOCK_MAX_NAME];

    for (; scope != NULL; scope = scope->outer) {
        snprintf(name, sizeof(name), "%s%s", scope->prefix, field->name);
        if (fnmatch(change->glob, name, 0) == 0) {
            change->is_found = true;
            return stock_replace(field, value, name, change->text);
        }
    }
    return UCS_OK;
}

ucs_status_t ucs_config_parser_set_value(void *values, ucs_config_field_t *fields,
                                         const char *table_prefix, const char *name,
                                         const char *value)
{
    stock_scope_t bare    = {"", NULL};
    stock_scope_t scope   = {table_prefix != NULL ? table_prefix : "", &bare};
    stock_change_t change = {name, value, false};
    ucs_status_t status   = stock_walk(fields, values, &scope, stock_change, &change);

    return status == UCS_OK && !change.is_found ? UCS_ERR_NO_ELEM : status;
}

/* Changes a table that has its values already. */
int ucs_config_sscanf_table(const char *text, void *value, const void *arg)
{
    char *copy    = strdup(text);
    bool is_valid = copy != NULL;

    for (char *rest = copy; is_valid && rest != NULL && *rest != '\0';) {
        char *setting = strsep(&rest, ";");
        char *name    = strsep(&setting, "=");

        is_valid = setting != NULL && ucs_config_parser_set_value(value, (ucs_config_field_t *)arg,
                                                                  NULL, name, setting) == UCS_OK;
    }
    free(copy);
    return is_valid;
}

typedef struct {
    const char *prefix;
    bool ignores_errors;
} stock_environment_t;

static ucs_status_t stock_apply_variables(const ucs_config_field_t *field, void *value,
                                          const stock_scope_t *scope, void *arg)
{
    const stock_environment_t *environment = arg;
    char name[STOCK_MAX_NAME];

    for (; scope != NULL; scope = scope->outer) {
        snprintf(name, sizeof(name), "%s%s%s", environment->prefix, scope->prefix, field->name);
        const char *text    = getenv(name);
        ucs_status_t status = text != NULL ? stock_replace(field, value, name, text) : UCS_OK;
        if (status != UCS_OK && !environment->ignores_errors) {
            return status;
        }
    }
    return UCS_OK;
}

/* "UCC_" for "OMPI_UCC_". */
static const char *stock_last_word(const char *prefix)
{
    const char *gap = memrchr(prefix, '_', strlen(prefix) - (*prefix != '\0'));

    return gap != NULL ? gap + 1 : prefix;
}

ucs_status_t ucs_config_parser_fill_opts(void *values, ucs_config_global_list_entry_t *entry,
                                         const char *env_prefix, int ignore_errors)
{
    stock_scope_t scope         = {entry->prefix != NULL ? entry->prefix : "", NULL};
    stock_environment_t general = {stock_last_word(env_prefix), ignore_errors};
    stock_environment_t special = {env_prefix, ignore_errors};
    ucs_status_t status         = stock_set_defaults(entry->table, values);

    if (status != UCS_OK) {
        return status;
    }
    status = stock_walk(entry->table, values, &scope, stock_apply_variables, &general);
    if (status == UCS_OK && special.prefix != general.prefix) {
        status = stock_walk(entry->table, values, &scope, stock_apply_variables, &special);
    }
    if (status != UCS_OK) {
        stock_release(entry->table, NULL, values);
    }
    return status;
}

typedef struct {
    FILE *stream;
    const char *prefix;
    const char *filter;
    unsigned flags;
} stock_printer_t;

static void stock_print_doc(const stock_printer_t *printer, const ucs_config_field_t *field,
                            const stock_scope_t *scope)
{
    char syntax[STOCK_MAX_NAME] = "";

    fputs("#\n", printer->stream);
    for (const char *line = field->doc; line != NULL && *line != '\0';) {
        int length = (int)strcspn(line, "\n");

        fprintf(printer->stream, "# %.*s\n", length, line);
        line += length + (line[length] != '\0');
    }
    field->parser.help(syntax, sizeof(syntax), field->parser.arg);
    fprintf(printer->stream, "#\n# syntax:    %s\n", syntax);
    for (; scope->outer != NULL; scope = scope->outer) {
        if (strcmp(scope->prefix, scope->outer->prefix) != 0) {
            fprintf(printer->stream, "# inherits:  %s%s%s\n", printer->prefix, scope->prefix,
                    field->name);
        }
    }
    fputs("#\n", printer->stream);
}

static ucs_status_t stock_print(const ucs_config_field_t *field, void *value,
                                const stock_scope_t *scope, void *arg)
{
    const stock_printer_t *printer = arg;
    const stock_scope_t *outermost = scope;
    bool has_doc                   = printer->flags & UCS_CONFIG_PRINT_DOC;
    char text[STOCK_MAX_TEXT]      = "";
    char name[STOCK_MAX_NAME];

    while (outermost->outer != NULL) {
        outermost = outermost->outer;
    }
    snprintf(name, sizeof(name), "%s%s%s", printer->prefix, outermost->prefix, field->name);
    if ((field->dfl_value == NULL && !(printer->flags & UCS_CONFIG_PRINT_HIDDEN)) ||
        (printer->filter != NULL && strstr(name, printer->filter) == NULL)) {
        return UCS_OK;
    }
    if (has_doc) {
        stock_print_doc(printer, field, scope);
    }
    field->parser.write(text, sizeof(text) - 1, value, field->parser.arg);
    bool is_comment = (printer->flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) && getenv(name) == NULL;
    fprintf(printer->stream, "%s%s=%s\n%s", is_comment ? "# " : "", name, text,
            has_doc ? "\n" : "");
    return UCS_OK;
}

void ucs_config_parser_print_opts(FILE *stream, const char *title, const void *values,
                                  ucs_config_field_t *fields, const char *table_prefix,
                                  const char *env_prefix, ucs_config_print_flags_t flags,
                                  const char *filter)
{
    stock_scope_t scope     = {table_prefix != NULL ? table_prefix : "", NULL};
    stock_printer_t printer = {stream, env_prefix, filter, flags};

    if (flags & UCS_CONFIG_PRINT_HEADER) {
        fprintf(stream, "#\n# %s\n#\n\n", title);
    }
    if (flags & UCS_CONFIG_PRINT_CONFIG) {
        stock_walk(fields, values, &scope, stock_print, &printer);
    }
}
