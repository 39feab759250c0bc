#include "tool.h"

#include <ucs/settings/values.h>

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *tool_place;

void tool_exit(int code, const char *format, ...)
{
    char text[1024];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    fflush(stdout);
    fprintf(stderr, "%s: %s%s%s\n", program_invocation_short_name,
            tool_place != NULL ? tool_place : "", tool_place != NULL ? ": " : "", text);
    _exit(code); /* other threads may still be inside the library */
}

void tool_require(ucs_status_t status, const char *action)
{
    if (status != UCS_OK) {
        tool_fail("%s failed: %s", action, ucs_status_string(status));
    }
}

void *tool_allocated(void *memory)
{
    if (memory == NULL) {
        tool_fail("out of memory");
    }
    return memory;
}

void tool_flush(void)
{
    if (fflush(stdout) != 0 || ferror(stdout)) {
        tool_fail("cannot write the output: %s", strerror(errno));
    }
}

int tool_next_option(int argc, char **argv, const char *letters, const struct option *words)
{
    int option = getopt_long(argc, argv, letters, words, NULL);

    if (option == ':') {
        tool_misuse("%s needs a value: see -h", argv[optind - 1]);
    } else if (option == '?' && optopt > 0 && optopt < 128) {
        tool_misuse("-%c is no option: see -h", optopt);
    } else if (option == '?') {
        tool_misuse("%s is no option: see -h", argv[optind - 1]);
    }
    return option;
}

uint64_t tool_number(const char *option, const char *text, uint64_t least, uint64_t most)
{
    uint64_t value;

    if (!ucs_parse_size(text, &value) || value < least || value > most) {
        tool_misuse("%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not '%s'", option,
                    least, most, text);
    }
    return value;
}

unsigned tool_choice(const char *option, const char *text, const char *words)
{
    int index = ucs_word_index(words, text);

    if (index < 0) {
        tool_misuse("%s cannot be '%s'; it takes: %s", option, text, words);
    }
    return (unsigned)index;
}
