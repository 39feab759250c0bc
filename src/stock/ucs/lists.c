/* The parser's types that are written with commas: arrays, allow lists and sets of names. */
#include <stock/include/ucs/config/parser.h>
#include <stock/include/ucs/sys/string.h>
#include <ucs/sys/compiler.h>

#include <stdlib.h>
#include <string.h>

ucs_config_array_t ucs_config_array_string = {
    sizeof(char *),
    {ucs_config_sscanf_string, ucs_config_sprintf_string, ucs_config_clone_string,
     ucs_config_release_string, ucs_config_help_generic, ucs_config_doc_nop, "string"}};

/* False if there is no room even for that. */
static bool stock_clear(char *buffer, size_t size)
{
    ucs_strncpy_safe(buffer, "", size);
    return size > 0;
}

/* `buffer` holds a string already. False if the result is cut short. */
static bool stock_append(char *buffer, size_t size, const char *text)
{
    size_t used = strlen(buffer);

    return (size_t)snprintf(buffer + used, size - used, "%s", text) < size - used;
}

/* An array of any type has the layout of an array of names. */
static void *stock_item(const ucs_config_names_array_t *array, const ucs_config_array_t *type,
                        size_t index)
{
    return UCS_PTR_BYTE_OFFSET(array->names, index * type->elem_size);
}

void ucs_config_release_array(void *value, const void *arg)
{
    const ucs_config_array_t *type  = arg;
    ucs_config_names_array_t *array = value;

    for (size_t i = 0; i < array->count; i++) {
        type->parser.release(stock_item(array, type, i), type->parser.arg);
    }
    free(array->names);
}

int ucs_config_sscanf_array(const char *text, void *value, const void *arg)
{
    const ucs_config_array_t *type = arg;
    char *copy                     = strdup(text);
    char *rest                     = *text != '\0' ? copy : NULL;
    size_t room                    = 1;

    for (const char *next = text; *next != '\0'; next++) {
        room += *next == ',';
    }
    ucs_config_names_array_t array = {.names = calloc(room, type->elem_size)};
    bool is_valid                  = copy != NULL && array.names != NULL;

    while (is_valid && rest != NULL) {
        is_valid = type->parser.read(strsep(&rest, ","), stock_item(&array, type, array.count),
                                     type->parser.arg) == 1;
        array.count += is_valid;
    }
    free(copy);
    if (!is_valid) {
        ucs_config_release_array(&array, type);
        return 0;
    }
    *(ucs_config_names_array_t *)value = array;
    return 1;
}

int ucs_config_sprintf_array(char *buffer, size_t size, const void *value, const void *arg)
{
    const ucs_config_array_t *type        = arg;
    const ucs_config_names_array_t *array = value;
    bool fits                             = stock_clear(buffer, size);

    for (size_t i = 0; fits && i < array->count; i++) {
        fits        = stock_append(buffer, size, i > 0 ? "," : "");
        size_t used = strlen(buffer);
        fits = fits && type->parser.write(buffer + used, size - used, stock_item(array, type, i),
                                          type->parser.arg);
    }
    return fits;
}

ucs_status_t ucs_config_clone_array(const void *source, void *dest, const void *arg)
{
    const ucs_config_array_t *type        = arg;
    const ucs_config_names_array_t *array = source;
    ucs_config_names_array_t copy         = {.names = calloc(array->count + 1, type->elem_size)};

    if (copy.names == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    for (; copy.count < array->count; copy.count++) {
        ucs_status_t status =
            type->parser.clone(stock_item(array, type, copy.count),
                               stock_item(&copy, type, copy.count), type->parser.arg);
        if (status != UCS_OK) {
            ucs_config_release_array(&copy, type);
            return status;
        }
    }
    *(ucs_config_names_array_t *)dest = copy;
    return UCS_OK;
}

static void stock_help_list(char *buffer, size_t size, const char *start,
                            ucs_config_helper_t *help_item, const void *arg)
{
    size_t used = (size_t)snprintf(buffer, size, "%s", start);

    if (used < size) {
        help_item(buffer + used, size - used, arg);
    }
}

void ucs_config_help_array(char *buffer, size_t size, const void *arg)
{
    const ucs_config_array_t *type = arg;

    stock_help_list(buffer, size, "a list, with commas, of: ", type->parser.help, type->parser.arg);
}

int ucs_config_sscanf_allow_list(const char *text, void *value, const void *arg)
{
    ucs_config_allow_list_t *list = value;
    bool is_negated               = *text == '^';
    bool is_all                   = strcmp(text + is_negated, "all") == 0;

    if (!ucs_config_sscanf_array(is_all ? "" : text + is_negated, &list->array, arg)) {
        return 0;
    }
    list->mode = is_all       ? UCS_CONFIG_ALLOW_LIST_ALLOW_ALL
                 : is_negated ? UCS_CONFIG_ALLOW_LIST_NEGATE
                              : UCS_CONFIG_ALLOW_LIST_ALLOW;
    return 1;
}

int ucs_config_sprintf_allow_list(char *buffer, size_t size, const void *value, const void *arg)
{
    static const char *const starts[]   = {"all", "", "^"};
    const ucs_config_allow_list_t *list = value;
    size_t used                         = (size_t)snprintf(buffer, size, "%s", starts[list->mode]);

    return used < size && ucs_config_sprintf_array(buffer + used, size - used, &list->array, arg);
}

ucs_status_t ucs_config_clone_allow_list(const void *source, void *dest, const void *arg)
{
    ((ucs_config_allow_list_t *)dest)->mode = ((const ucs_config_allow_list_t *)source)->mode;
    return ucs_config_clone_array(source, dest, arg);
}

void ucs_config_release_allow_list(void *value, const void *arg)
{
    ucs_config_release_array(value, arg);
}

void ucs_config_help_allow_list(char *buffer, size_t size, const void *arg)
{
    stock_help_list(buffer, size, "all, or after an optional ^ that excludes them, ",
                    ucs_config_help_array, arg);
}

/* `arg` is the names of the bits, then NULL. The value has 64 bits. */
int ucs_config_sscanf_bitmap(const char *text, void *value, const void *arg)
{
    ucs_config_names_array_t words;
    uint64_t bits = 0;
    bool is_valid = true;

    if (!ucs_config_sscanf_array(text, &words, &ucs_config_array_string)) {
        return 0;
    }
    for (size_t i = 0; i < words.count && is_valid; i++) {
        ssize_t bit = ucs_string_find_in_list(words.names[i], (const char **)arg, false);

        is_valid = bit >= 0 && bit < 64;
        bits |= is_valid ? UCS_BIT(bit) : 0;
    }
    ucs_config_release_array(&words, &ucs_config_array_string);
    if (is_valid) {
        *(uint64_t *)value = bits;
    }
    return is_valid;
}

static bool stock_join(char *buffer, size_t size, const char *const *names, uint64_t bits,
                       const char *separator)
{
    bool fits = stock_clear(buffer, size);

    for (size_t i = 0; fits && i < 64 && names[i] != NULL; i++) {
        if (UCS_BIT_GET(bits, i)) {
            fits = stock_append(buffer, size, *buffer != '\0' ? separator : "") &&
                   stock_append(buffer, size, names[i]);
        }
    }
    return fits;
}

int ucs_config_sprintf_bitmap(char *buffer, size_t size, const void *value, const void *arg)
{
    return stock_join(buffer, size, arg, *(const uint64_t *)value, ",");
}

void ucs_config_help_enum(char *buffer, size_t size, const void *arg)
{
    stock_join(buffer, size, arg, UINT64_MAX, "|");
}

void ucs_config_help_bitmap(char *buffer, size_t size, const void *arg)
{
    stock_help_list(buffer, size, "a list, with commas, of: ", ucs_config_help_enum, arg);
}
