#include "json.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>

static unsigned json_depth;
static bool json_needs_comma;

/* The length of the well-formed character at `text`, or 0. */
static int json_utf8_length(const unsigned char *text)
{
    static const unsigned least[] = {0, 0, 0x80, 0x800, 0x10000};
    int length                    = *text < 0x80 ? 1 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    unsigned code                 = *text & (0xff >> length);

    for (int i = 1; i < length; i++) {
        if (*text < 0xc0 || (text[i] & 0xc0) != 0x80) {
            return 0;
        }
        code = code << 6 | (text[i] & 0x3f);
    }
    return code < least[length] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0
                                                                                        : length;
}

static void json_quote(const char *text)
{
    putchar('"');
    for (const unsigned char *next = (const unsigned char *)text; *next != '\0';) {
        int length = json_utf8_length(next);
        if (length == 0 || *next < ' ' || *next == '"' || *next == '\\') {
            printf("\\u%04x", length == 0 ? 0xfffd : *next);
            next++;
        } else {
            printf("%.*s", length, next);
            next += length;
        }
    }
    putchar('"');
}

static void json_member(const char *key)
{
    fputs(json_needs_comma ? ", " : "", stdout);
    json_needs_comma = true;
    if (key != NULL) {
        json_quote(key);
        fputs(": ", stdout);
    }
}

void json_open(const char *key, char bracket)
{
    json_member(key);
    putchar(bracket);
    json_needs_comma = false;
    json_depth++;
}

void json_close(char bracket)
{
    json_needs_comma = --json_depth > 0;
    printf("%c%s", bracket, json_depth > 0 ? "" : "\n");
}

void json_text(const char *key, const char *text)
{
    json_member(key);
    json_quote(text);
}

void json_number(const char *key, double value)
{
    json_member(key);
    if (!isfinite(value)) {
        fputs("null", stdout);
    } else {
        printf(value > 1e5 ? "%.0f" : "%.6g", value);
    }
}
