/* Reads a text file by lines, however it was saved: LF, CRLF or CR line ends, UTF-8 or UTF-16, with
 * or without a byte-order mark, with the no-break spaces and curly quotes of text pasted from a
 * document. It prints nothing: the caller reports `problem`, with the path and the line number. */
#ifndef UCS_SETTINGS_LINES_H_
#define UCS_SETTINGS_LINES_H_

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

#define UCS_LINES_MAX_SIZE (4 * UCS_MIB)

typedef struct {
    unsigned number;     /* where the line last returned began, from 1 */
    const char *problem; /* why the last call failed; a static text */
    char *text;
    char *rest;
    unsigned lines_read;
} ucs_lines_t;

/* UCS_ERR_NO_ELEM if there is no such file. After an error there is nothing to close. */
ucs_status_t ucs_lines_open(ucs_lines_t *lines, const char *path);
ucs_status_t ucs_lines_open_memory(ucs_lines_t *lines, const void *data, size_t size);
void ucs_lines_close(ucs_lines_t *lines);

/* The next line that is neither blank nor a comment (# or ;), trimmed, or NULL at the end. A final
 * backslash joins two lines. The caller may change the text, which lives until the close. */
char *ucs_lines_next(ucs_lines_t *lines);

/* Cuts the next word off *cursor, a part of a line. Quotes hold blanks together and are removed.
 * NULL at the end of the line, at a word that starts with # or ;, or with `problem` set. */
char *ucs_lines_word(ucs_lines_t *lines, char **cursor);

/* Drops the blanks at both ends, in place. */
char *ucs_trim(char *text);

END_C_DECLS

#endif
