/* Sizes as text, and small helpers for strings. */

#ifndef UCS_STRING_H_
#define UCS_STRING_H_

#include <ucs/type/status.h>

#include <sys/types.h>

UCS_API_BEGIN

#define UCS_MEMUNITS_INF  ((size_t)-1)
#define UCS_MEMUNITS_AUTO ((size_t)-2)
#define UCS_ULUNITS_INF   ((unsigned long)-1)
#define UCS_ULUNITS_AUTO  ((unsigned long)-2)

/* Reads a text such as 512, 8k, inf or auto into a size_t. */
ucs_status_t ucs_str_to_memunits(const char *text, void *dest);

/* These write a text such as "8K" or "0..8K" to `buffer`, and return it. */
char *ucs_memunits_to_str(size_t value, char *buffer, size_t size);
const char *ucs_memunits_range_str(size_t first, size_t last, char *buffer, size_t size);

/* Writes at most `size` bytes, the last of them a terminator. */
char *ucs_strncpy_safe(char *dest, const char *source, size_t size);

/* The place of `text` in a list that ends with NULL, or -1. */
ssize_t ucs_string_find_in_list(const char *text, const char **list, int case_sensitive);

UCS_API_END

#endif
