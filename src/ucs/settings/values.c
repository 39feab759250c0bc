#include "values.h"

#include "lines.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#define UCS_MAX_EDIT_LENGTH 63

int ucs_word_index(const char *words, const char *text)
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

bool ucs_list_next_item(const char **cursor, char separator, char *item, size_t size)
{
    const char *start = *cursor + strspn(*cursor, " \t");
    const char *end   = strchrnul(start, separator);

    if (*start == '\0') {
        return false;
    }
    snprintf(item, size, "%.*s", (int)(end - start), start);
    ucs_trim(item);
    *cursor = end + (*end != '\0');
    return true;
}

bool ucs_parse_flag(const char *text, bool *value)
{
    int index = ucs_word_index("n y no yes off on 0 1 false true", text);

    *value = index % 2 == 1;
    return index >= 0;
}

static bool ucs_parse_ternary(const char *text, ucs_option_ternary_t *value)
{
    int index = ucs_word_index("try maybe auto", text);
    bool flag;

    if (ucs_parse_flag(text, &flag)) {
        *value = flag ? UCS_YES : UCS_NO;
        return true;
    }
    *value = index == 2 ? UCS_AUTO : UCS_TRY;
    return index >= 0;
}

static bool ucs_parse_special(const char *text, uint64_t *value)
{
    int index = ucs_word_index("auto inf -1", text);

    *value = index == 0 ? UCS_OPTION_AUTO : UCS_OPTION_INF;
    return index >= 0;
}

/* Returns what follows the digits, or NULL. Unlike strtoul, it takes no sign or blank. */
static const char *ucs_parse_digits(const char *text, unsigned base, uint64_t *value)
{
    const char *next = text;

    for (*value = 0; base == 16 ? isxdigit((unsigned char)*next) : isdigit((unsigned char)*next);
         next++) {
        unsigned digit = (unsigned)(*next <= '9' ? *next - '0' : (*next | 0x20) - 'a' + 10);
        if (__builtin_mul_overflow(*value, base, value) ||
            __builtin_add_overflow(*value, digit, value)) {
            return NULL;
        }
    }
    return next == text ? NULL : next;
}

static bool ucs_parse_uint(const char *text, uint64_t *value)
{
    if (ucs_parse_special(text, value)) {
        return true;
    }
    bool is_hex     = strncasecmp(text, "0x", 2) == 0;
    const char *end = ucs_parse_digits(text + (is_hex ? 2 : 0), is_hex ? 16 : 10, value);
    return end != NULL && *end == '\0' && *value <= UINT32_MAX;
}

bool ucs_parse_size(const char *text, uint64_t *value)
{
    if (ucs_parse_special(text, value)) {
        return true;
    }
    const char *end = ucs_parse_digits(text, 10, value);
    int unit =
        end == NULL ? -1 : ucs_word_index(" b byte k kb kib m mb mib g gb gib t tb tib", end);
    return unit >= 0 && !__builtin_mul_overflow(*value, (uint64_t)1 << unit / 3 * 10, value) &&
           *value < UCS_OPTION_AUTO;
}

/* Read by hand, since strtod follows the caller's locale. */
static bool ucs_parse_time(const char *text, uint64_t *value)
{
    static const double units[] = {1e9, 1e9, 1e6, 1e3, 1, 60e9};
    double number               = 0;
    double scale                = 1;
    bool in_fraction            = false;

    if (ucs_parse_special(text, value)) {
        return true;
    }
    const char *next = text;
    for (; isdigit((unsigned char)*next) || (*next == '.' && !in_fraction); next++) {
        number = *next == '.' ? number : number * 10 + (*next - '0');
        scale *= in_fraction ? 10 : 1;
        in_fraction |= *next == '.';
    }
    int unit = ucs_word_index(" s ms us ns m", next);
    if (next - text <= in_fraction || unit < 0 || !(number * units[unit] / scale < 1e18)) {
        return false;
    }
    *value = (uint64_t)(number * units[unit] / scale);
    return true;
}

static bool ucs_parse_keyed_size(const char *text, ucs_option_keyed_size_t *value)
{
    uint64_t sizes[] = {UCS_OPTION_AUTO, 0, 0}; /* with no key, intra and inter */
    unsigned seen    = 0;
    char item[64];

    while (ucs_list_next_item(&text, ',', item, sizeof(item))) {
        unsigned key = strncasecmp(item, "intra:", 6) == 0   ? 1
                       : strncasecmp(item, "inter:", 6) == 0 ? 2
                                                             : 0;
        if ((seen & UCS_BIT(key)) || !ucs_parse_size(item + (key != 0 ? 6 : 0), &sizes[key])) {
            return false;
        }
        seen |= UCS_BIT(key);
    }
    *value = (ucs_option_keyed_size_t){sizes[seen & 2 ? 1 : 0], sizes[seen & 4 ? 2 : 0]};
    return seen != 0;
}

static bool ucs_parse_range(const char *text, ucs_option_range_t *value)
{
    uint64_t first;
    const char *end = ucs_parse_digits(text, 10, &first);
    uint64_t last   = first;

    if (end != NULL && *end == '-') {
        end = ucs_parse_digits(end + 1, 10, &last);
    }
    *value = (ucs_option_range_t){(unsigned)first, (unsigned)last};
    return end != NULL && *end == '\0' && first <= last && last <= UINT16_MAX;
}

static bool ucs_list_has_item(const char *list, const char *wanted)
{
    char item[64];

    while (ucs_list_next_item(&list, ',', item, sizeof(item))) {
        if (strcasecmp(item, wanted) == 0) {
            return true;
        }
    }
    return false;
}

static bool ucs_parse_list(const char *known, const char *text, const char **value)
{
    bool is_valid = false;
    char item[64];

    *value = text;
    while (ucs_list_next_item(&text, ',', item, sizeof(item)) &&
           (is_valid = ucs_list_has_item(known, item))) {
    }
    return is_valid;
}

bool ucs_parse_option(const ucs_option_t *option, const char *text, void *field)
{
    int index;

    switch (option->type) {
    case UCS_OPTION_TYPE_flag:
        return ucs_parse_flag(text, field);
    case UCS_OPTION_TYPE_ternary:
        return ucs_parse_ternary(text, field);
    case UCS_OPTION_TYPE_uint:
        return ucs_parse_uint(text, field);
    case UCS_OPTION_TYPE_size:
        return ucs_parse_size(text, field);
    case UCS_OPTION_TYPE_time:
        return ucs_parse_time(text, field);
    case UCS_OPTION_TYPE_keyed_size:
        return ucs_parse_keyed_size(text, field);
    case UCS_OPTION_TYPE_range:
        return ucs_parse_range(text, field);
    case UCS_OPTION_TYPE_list:
        return ucs_parse_list(option->preset, text, field);
    case UCS_OPTION_TYPE_choice:
        index              = text == option->preset ? 0 : ucs_word_index(option->preset, text);
        *(unsigned *)field = (unsigned)index;
        return index >= 0;
    default:
        *(const char **)field = text;
        return true;
    }
}

const char *ucs_option_syntax(const ucs_option_t *option)
{
    static const char *const texts[] = {
        [UCS_OPTION_TYPE_flag]    = "y or n",
        [UCS_OPTION_TYPE_ternary] = "y, n, try or auto",
        [UCS_OPTION_TYPE_uint]    = "a whole number below 2^32, inf or auto",
        [UCS_OPTION_TYPE_size]    = "a whole size such as 512, 8k or 2m, inf or auto",
        [UCS_OPTION_TYPE_time]    = "a time such as 1.5s, 200ms, 50us or 2m, inf or auto",
        [UCS_OPTION_TYPE_string]  = "text",
        [UCS_OPTION_TYPE_keyed_size] =
            "a whole size such as 8k, inf or auto, or intra:SIZE,inter:SIZE",
        [UCS_OPTION_TYPE_range] = "a number or a range such as 5000-5010, up to 65535",
    };

    return option->type == UCS_OPTION_TYPE_choice || option->type == UCS_OPTION_TYPE_list
               ? option->preset
               : texts[option->type];
}

unsigned ucs_edit_distance(const char *a, const char *b)
{
    uint8_t cost[UCS_MAX_EDIT_LENGTH + 1][UCS_MAX_EDIT_LENGTH + 1];
    size_t rows    = strlen(a);
    size_t columns = strlen(b);

    if (rows > UCS_MAX_EDIT_LENGTH || columns > UCS_MAX_EDIT_LENGTH) {
        return UCS_MAX_EDIT_LENGTH;
    }
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            uint64_t best = i + j;
            if (i > 0 && j > 0) {
                best = ucs_min(ucs_min(cost[i - 1][j], cost[i][j - 1]) + 1,
                               cost[i - 1][j - 1] + (strncasecmp(&a[i - 1], &b[j - 1], 1) != 0));
            }
            if (i > 1 && j > 1 && strncasecmp(&a[i - 1], &b[j - 2], 1) == 0 &&
                strncasecmp(&a[i - 2], &b[j - 1], 1) == 0) {
                best = ucs_min(best, cost[i - 2][j - 2] + 1);
            }
            cost[i][j] = (uint8_t)best;
        }
    }
    return cost[rows][columns];
}
