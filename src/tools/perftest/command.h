/* The command line and its batch files, turned into a list of tests. */
#ifndef TOOLS_PERFTEST_COMMAND_H_
#define TOOLS_PERFTEST_COMMAND_H_

#include "params.h"

#include <sched.h>

#define PERF_MAX_BATCHES 8
#define PERF_MAX_NAME    128

typedef struct {
    perf_params_t params;
    bool is_sweep;
    uint64_t sweep_last;                         /* the first size is in `params` */
    char names[PERF_MAX_BATCHES][PERF_MAX_NAME]; /* of its line in each batch file */
} perf_job_t;

typedef enum {
    PERF_FORMAT_TABLE,
    PERF_FORMAT_CSV,
    PERF_FORMAT_JSON
} perf_format_t;

typedef struct {
    const char *host;
    unsigned port;
    bool is_ipv6;
    cpu_set_t cpus;
    perf_format_t format;
    double rank; /* of the percentile column */
    bool is_final_only;
    bool shows_tail;
    bool groups_digits;
    const char *batches[PERF_MAX_BATCHES];
    unsigned num_batches;
    bool has_sweep;
    perf_job_t base;  /* the command line's own */
    perf_job_t *jobs; /* to free; none for a server */
    size_t num_jobs;
} perf_command_t;

/* Ends the program on misuse, before any test has run. */
void perf_command_parse(perf_command_t *command, int argc, char **argv);

void perf_print_usage(void);

#endif
