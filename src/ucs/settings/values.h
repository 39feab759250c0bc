/* The syntax of values. Letter case never matters. Each parser returns false for a bad text. */
#ifndef UCS_SETTINGS_VALUES_H_
#define UCS_SETTINGS_VALUES_H_

#include <ucs/settings/options.h>

BEGIN_C_DECLS

bool ucs_parse_flag(const char *text, bool *value);
bool ucs_parse_size(const char *text, uint64_t *value);
bool ucs_parse_option(const ucs_option_t *option, const char *text, void *field);

/* What an option accepts, for a message. */
const char *ucs_option_syntax(const ucs_option_t *option);

/* The place of `text` among blank-separated words, or -1. */
int ucs_word_index(const char *words, const char *text);

/* Copies the next item of a list to `item`, trimmed and cut to `size`. False at the end. */
bool ucs_list_next_item(const char **cursor, char separator, char *item, size_t size);

/* How many letters must be added, dropped, changed or swapped to turn one text into the other. */
unsigned ucs_edit_distance(const char *a, const char *b);

END_C_DECLS

#endif
