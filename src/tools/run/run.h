#ifndef TOOLS_RUN_RUN_H_
#define TOOLS_RUN_RUN_H_

#include <stdbool.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* As env(1) has them. */
enum {
    EXIT_OWN_FAILURE = 125,
    EXIT_CANNOT_RUN  = 126,
    EXIT_NOT_FOUND   = 127
};

/* run.c */
__attribute__((format(printf, 2, 3), noreturn)) void fail(int status, const char *format, ...);
/* The caller frees the text. */
__attribute__((format(printf, 1, 2), returns_nonnull)) char *format_text(const char *format, ...);
/* The file that a shell would run, for the caller to free; or NULL. */
char *find_program(const char *name);
void set_variable(const char *name, const char *value);

/* settings.c: makes each MPI choose UCX, unless its user or site has decided otherwise. */
void select_ucx(void);

/* check.c: says whether these programs or libraries would run on the four libraries in `folder`
 * alone. Returns the exit status. */
int check_programs(const char *folder, char *const *names);

#endif
