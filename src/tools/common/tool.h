/* What the command-line tools share: an error ends the program, with one line that says why. */
#ifndef TOOLS_COMMON_TOOL_H_
#define TOOLS_COMMON_TOOL_H_

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

#include <getopt.h>

enum {
    TOOL_EXIT_FAILURE = 1,
    TOOL_EXIT_MISUSE  = 2
};

/* Such as "tests.txt:3", to lead a message; or NULL. */
extern const char *tool_place;

void tool_exit(int code, const char *format, ...) UCS_PRINTF(2, 3) __attribute__((noreturn));

#define tool_fail(...)   tool_exit(TOOL_EXIT_FAILURE, __VA_ARGS__)
#define tool_misuse(...) tool_exit(TOOL_EXIT_MISUSE, __VA_ARGS__)

void tool_require(ucs_status_t status, const char *action);

/* The memory that an allocation returned, if it did. */
void *tool_allocated(void *memory);

/* Fails if some output could not be written. */
void tool_flush(void);

/* getopt_long that reports misuse. `letters` starts with a colon. */
int tool_next_option(int argc, char **argv, const char *letters, const struct option *words);

/* The argument of `option`: digits, perhaps with k, m or g for powers of 1024. */
uint64_t tool_number(const char *option, const char *text, uint64_t least, uint64_t most);

/* The argument of `option`, as its place among blank-separated words. */
unsigned tool_choice(const char *option, const char *text, const char *words);

#endif
