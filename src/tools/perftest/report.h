/* The client's output: a table, CSV or JSON. */
#ifndef TOOLS_PERFTEST_REPORT_H_
#define TOOLS_PERFTEST_REPORT_H_

#include "command.h"
#include "run.h"

/* Before each job. Both must last until its final report. */
void perf_report_begin(const perf_command_t *command, const perf_job_t *job);
void perf_report_interval(const perf_meter_t *meter);
void perf_report_final(const perf_run_t *run);

#endif
