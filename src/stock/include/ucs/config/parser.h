/* Fills a caller's structure from environment variables, as a table of fields describes it. The
 * layouts are those of UCX 1.22. The macros that spell out a table are not offered. */

#ifndef UCS_CONFIG_PARSER_H
#define UCS_CONFIG_PARSER_H

#include <ucs/config/types.h>
#include <ucs/type/status.h>

#include <stdio.h>

UCS_API_BEGIN

struct ucs_string_buffer_t;

/* The operations of one type of value. Reading and writing return 1 if they succeed. */
typedef int ucs_config_reader_t(const char *text, void *value, const void *arg);
typedef int ucs_config_writer_t(char *buffer, size_t size, const void *value, const void *arg);
typedef ucs_status_t ucs_config_cloner_t(const void *source, void *dest, const void *arg);
typedef void ucs_config_releaser_t(void *value, const void *arg);
typedef void ucs_config_helper_t(char *buffer, size_t size, const void *arg);

typedef struct ucs_config_parser {
    ucs_config_reader_t *read;
    ucs_config_writer_t *write; /* NULL for a table within a table, which `arg` is */
    ucs_config_cloner_t *clone;
    ucs_config_releaser_t *release;
    ucs_config_helper_t *help;
    void (*doc)(struct ucs_string_buffer_t *text, const void *arg); /* unused */
    const void *arg;
} ucs_config_parser_t;

#define UCS_CONFIG_DEPRECATED_FIELD_OFFSET SIZE_MAX

/* A table ends with a null name. An inner table's name is a prefix for its fields, and its default
 * is a text such as "A=1;B=2" that overrides theirs. A field without a default is an alias. */
typedef struct ucs_config_field {
    const char *name;
    const char *dfl_value;
    const char *doc;
    size_t offset;
    ucs_config_parser_t parser;
} ucs_config_field_t;

typedef struct ucs_list_link {
    struct ucs_list_link *prev;
    struct ucs_list_link *next;
} ucs_list_link_t;

typedef struct ucs_config_global_list_entry {
    const char *name;
    const char *prefix;
    ucs_config_field_t *table;
    size_t size;
    ucs_list_link_t list;
    uint8_t flags;
} ucs_config_global_list_entry_t;

/* The `arg` of an array and of an allow list. */
typedef struct ucs_config_array {
    size_t elem_size;
    ucs_config_parser_t parser;
} ucs_config_array_t;

extern ucs_config_array_t ucs_config_array_string;

typedef struct {
    char **names;
    unsigned count;
    unsigned truncated; /* always 0 */
} ucs_config_names_array_t;

typedef enum {
    UCS_CONFIG_ALLOW_LIST_ALLOW_ALL, /* "all" */
    UCS_CONFIG_ALLOW_LIST_ALLOW,
    UCS_CONFIG_ALLOW_LIST_NEGATE /* after a ^ */
} ucs_config_allow_list_mode_t;

typedef struct {
    ucs_config_names_array_t array;
    ucs_config_allow_list_mode_t mode;
} ucs_config_allow_list_t;

/* Sets the defaults, then applies the variables named by `env_prefix`, a table's prefix and a
 * field's name. An outer table's prefix wins over an inner one's, and an `env_prefix` such as
 * "OMPI_UCC_" over its last word, "UCC_". After an error there is nothing to release. */
ucs_status_t ucs_config_parser_fill_opts(void *values, ucs_config_global_list_entry_t *entry,
                                         const char *env_prefix, int ignore_errors);
void ucs_config_parser_release_opts(void *values, ucs_config_field_t *fields);

/* `name` is a glob. UCS_ERR_NO_ELEM if it matches nothing; a bad value leaves the old one. */
ucs_status_t ucs_config_parser_set_value(void *values, ucs_config_field_t *fields,
                                         const char *table_prefix, const char *name,
                                         const char *value);

/* Prints the variables whose names contain `filter`, or all if it is NULL. */
void ucs_config_parser_print_opts(FILE *stream, const char *title, const void *values,
                                  ucs_config_field_t *fields, const char *table_prefix,
                                  const char *env_prefix, ucs_config_print_flags_t flags,
                                  const char *filter);

ucs_config_reader_t ucs_config_sscanf_allow_list, ucs_config_sscanf_array, ucs_config_sscanf_bitmap,
    ucs_config_sscanf_bool, ucs_config_sscanf_enum, ucs_config_sscanf_int,
    ucs_config_sscanf_memunits, ucs_config_sscanf_on_off_auto, ucs_config_sscanf_string,
    ucs_config_sscanf_table, ucs_config_sscanf_ternary, ucs_config_sscanf_ternary_auto,
    ucs_config_sscanf_uint, ucs_config_sscanf_ulong, ucs_config_sscanf_ulunits;

ucs_config_writer_t ucs_config_sprintf_allow_list, ucs_config_sprintf_array,
    ucs_config_sprintf_bitmap, ucs_config_sprintf_bool, ucs_config_sprintf_enum,
    ucs_config_sprintf_int, ucs_config_sprintf_memunits, ucs_config_sprintf_on_off_auto,
    ucs_config_sprintf_string, ucs_config_sprintf_ternary_auto, ucs_config_sprintf_uint,
    ucs_config_sprintf_ulong, ucs_config_sprintf_ulunits;

ucs_config_cloner_t ucs_config_clone_allow_list, ucs_config_clone_array, ucs_config_clone_int,
    ucs_config_clone_log_comp, ucs_config_clone_string, ucs_config_clone_table,
    ucs_config_clone_uint, ucs_config_clone_ulong;

ucs_config_releaser_t ucs_config_release_allow_list, ucs_config_release_array,
    ucs_config_release_nop, ucs_config_release_string, ucs_config_release_table;

ucs_config_helper_t ucs_config_help_allow_list, ucs_config_help_array, ucs_config_help_bitmap,
    ucs_config_help_enum, ucs_config_help_generic, ucs_config_help_table;

void ucs_config_doc_nop(struct ucs_string_buffer_t *text, const void *arg);

UCS_API_END

#endif
