#include "lines.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UCS_BLANKS " \t\f\v\r\n"

/* Characters that look like plain ones, or like nothing, and what they stand for. */
static const struct {
    char utf8[4];
    char plain;
} ucs_lookalikes[] = {
    {"\ufeff", 0},    {"\u200b", 0},    {"\u00a0", ' '}, {"\u202f", ' '},
    {"\u2018", '\''}, {"\u2019", '\''}, {"\u201c", '"'}, {"\u201d", '"'},
};

static ucs_status_t ucs_lines_fail(ucs_lines_t *lines, ucs_status_t status, const char *problem)
{
    *lines = (ucs_lines_t){.problem = problem};
    return status;
}

static char *ucs_utf8_write(char *out, uint32_t code)
{
    static const uint8_t first_bits[] = {0, 0xc0, 0xe0, 0xf0};
    int more                          = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);

    *out++ = (char)(first_bits[more] | code >> (6 * more));
    while (more-- > 0) {
        *out++ = (char)(0x80 | ((code >> (6 * more)) & 0x3f));
    }
    return out;
}

/* iconv would do this too, but its converters are modules that small containers leave out. */
static size_t ucs_utf16_to_utf8(const uint8_t *data, size_t size, bool big_endian, char *text)
{
    char *out     = text;
    uint32_t high = 0;

    for (size_t i = 0; i + 1 < size; i += 2) {
        uint32_t unit = data[i + !big_endian] << 8 | data[i + big_endian];

        if ((unit & 0xfc00) == 0xd800) {
            high = 0x10000 + ((unit & 0x3ff) << 10);
        } else {
            out  = ucs_utf8_write(out, (unit & 0xfc00) == 0xdc00 ? high + (unit & 0x3ff) : unit);
            high = 0;
        }
    }
    return (size_t)(out - text);
}

/* Turns every line end into \n, and replaces the look-alikes. */
static void ucs_text_normalize(char *text)
{
    char *out = text;

    for (const char *in = text; *in != '\0';) {
        char next     = *in;
        size_t length = 1;

        if (next == '\r') {
            next = '\n';
            length += in[1] == '\n';
        }
        for (size_t i = 0; (next & 0x80) && i < ucs_array_size(ucs_lookalikes); i++) {
            if (strncmp(in, ucs_lookalikes[i].utf8, strlen(ucs_lookalikes[i].utf8)) == 0) {
                next   = ucs_lookalikes[i].plain;
                length = strlen(ucs_lookalikes[i].utf8);
            }
        }
        in += length;
        if (next != '\0' && next != '\x1a') { /* DOS's end-of-file mark */
            *out++ = next;
        }
    }
    *out = '\0';
}

ucs_status_t ucs_lines_open_memory(ucs_lines_t *lines, const void *data, size_t size)
{
    const uint8_t *bytes = data;

    if (size > UCS_LINES_MAX_SIZE) {
        return ucs_lines_fail(lines, UCS_ERR_EXCEEDS_LIMIT, "it is larger than 4 MiB");
    }
    /* Without a mark, UTF-16 shows in the zero half of its first character. */
    bool even          = size >= 2 && size % 2 == 0;
    bool big_endian    = even && (bytes[0] == 0 || (bytes[0] == 0xfe && bytes[1] == 0xff));
    bool little_endian = even && (bytes[1] == 0 || (bytes[0] == 0xff && bytes[1] == 0xfe));
    char *text         = malloc(size + size / 2 + 1);

    if (text == NULL) {
        return ucs_lines_fail(lines, UCS_ERR_NO_MEMORY, "out of memory");
    }
    if (big_endian || little_endian) {
        size = ucs_utf16_to_utf8(bytes, size, big_endian, text);
    } else if (size > 0) {
        memcpy(text, data, size);
    }
    text[size] = '\0';
    if (strlen(text) != size) {
        free(text);
        return ucs_lines_fail(lines, UCS_ERR_INVALID_PARAM, "it is not text: save it as UTF-8");
    }
    ucs_text_normalize(text);
    *lines = (ucs_lines_t){.text = text, .rest = text};
    return UCS_OK;
}

/* Reads to the end, or to just past the limit, since a pipe does not tell its size. */
static ucs_status_t ucs_lines_read(ucs_lines_t *lines, int fd)
{
    ucs_status_t status;
    char *data  = NULL;
    size_t size = 0;

    for (size_t room = 0;;) {
        if (size == room) {
            room       = ucs_max(4 * room, 8 * UCS_KIB);
            char *more = realloc(data, room);
            if (more == NULL) {
                status = ucs_lines_fail(lines, UCS_ERR_NO_MEMORY, "out of memory");
                break;
            }
            data = more;
        }
        ssize_t length = read(fd, data + size, room - size);
        if (length < 0 && errno != EINTR) {
            status = ucs_lines_fail(lines, UCS_ERR_IO_ERROR, strerror(errno));
            break;
        }
        size += length > 0 ? length : 0;
        if (length == 0 || size > UCS_LINES_MAX_SIZE) {
            status = ucs_lines_open_memory(lines, data, size);
            break;
        }
    }
    free(data);
    return status;
}

ucs_status_t ucs_lines_open(ucs_lines_t *lines, const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);

    if (fd < 0) {
        return errno == ENOENT || errno == ENOTDIR
                   ? ucs_lines_fail(lines, UCS_ERR_NO_ELEM, "No such file or directory")
                   : ucs_lines_fail(lines, UCS_ERR_IO_ERROR, strerror(errno));
    }
    ucs_status_t status = ucs_lines_read(lines, fd);
    close(fd);
    return status;
}

void ucs_lines_close(ucs_lines_t *lines)
{
    free(lines->text);
    lines->text = lines->rest = NULL;
}

char *ucs_trim(char *text)
{
    size_t length = strlen(text);

    while (length > 0 && strchr(UCS_BLANKS, text[length - 1]) != NULL) {
        text[--length] = '\0';
    }
    return text + strspn(text, UCS_BLANKS);
}

static char *ucs_lines_cut(ucs_lines_t *lines)
{
    lines->lines_read++;
    return ucs_trim(strsep(&lines->rest, "\n"));
}

char *ucs_lines_next(ucs_lines_t *lines)
{
    lines->problem = NULL;
    while (lines->rest != NULL) {
        char *line    = ucs_lines_cut(lines);
        lines->number = lines->lines_read;
        if (*line == '\0' || *line == '#' || *line == ';') {
            continue;
        }
        for (char *end = strchr(line, '\0'); end > line && end[-1] == '\\';) {
            bool indented    = lines->rest != NULL && strspn(lines->rest, " \t") > 0;
            const char *more = lines->rest == NULL ? "" : ucs_lines_cut(lines);
            size_t length    = strlen(more);

            end[-1] = ' ';
            end -= !indented;
            end = (char *)memmove(end, more, length + 1) + length;
        }
        line = ucs_trim(line);
        if (*line != '\0') {
            return line;
        }
    }
    return NULL;
}

char *ucs_lines_word(ucs_lines_t *lines, char **cursor)
{
    char *word = *cursor + strspn(*cursor, UCS_BLANKS);
    char *in   = word;
    char *out  = word;
    char quote = '\0';

    if (*word == '\0' || *word == '#' || *word == ';') {
        return NULL;
    }
    for (; *in != '\0' && (quote != '\0' || strchr(UCS_BLANKS, *in) == NULL); in++) {
        if (*in == quote) {
            quote = '\0';
        } else if (quote == '\0' && (*in == '"' || *in == '\'')) {
            quote = *in;
        } else {
            *out++ = *in;
        }
    }
    *cursor = in + (*in != '\0');
    *out    = '\0';
    if (quote != '\0') {
        lines->problem = "a quote is not closed";
        return NULL;
    }
    return word;
}
