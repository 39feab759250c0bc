#include "report.h"

#include <tools/common/json.h>
#include <tools/common/tool.h>

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PERF_TAIL_COLUMNS 4

static const struct {
    double rank;
    const char *title;
    const char *key;
} perf_tail[PERF_TAIL_COLUMNS] = {{90, "90.0%ile", "p90"},
                                  {99, "99.0%ile", "p99"},
                                  {99.9, "99.9%ile", "p99_9"},
                                  {100, "max", "max"}};

static const perf_command_t *perf_command;
static const perf_job_t *perf_job;
static bool perf_has_progress_line;

static unsigned perf_tail_columns(void)
{
    return perf_command->shows_tail ? PERF_TAIL_COLUMNS : 0;
}

/* The apostrophe keeps a spreadsheet from running the text as a formula. */
static void perf_csv_text(const char *text)
{
    bool is_formula = *text != '\0' && strchr("=+-@\t", *text) != NULL;
    bool is_quoted  = is_formula || strpbrk(text, ",\"\r\n") != NULL;

    fputs(is_formula ? "\"'" : is_quoted ? "\"" : "", stdout);
    for (; *text != '\0'; text++) {
        printf("%s%c", *text == '"' ? "\"" : "", *text);
    }
    fputs(is_quoted ? "\"," : ",", stdout);
}

static void perf_csv_header(void)
{
    for (unsigned i = 0; i < perf_command->num_batches; i++) {
        perf_csv_text(basename(perf_command->batches[i]));
    }
    printf(
        "%siterations,%.1f_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr",
        perf_command->has_sweep ? "size," : "", perf_command->rank);
    for (unsigned i = 0; i < perf_tail_columns(); i++) {
        printf(",%s_lat", perf_tail[i].key);
    }
    putchar('\n');
}

/* Ends a line of the header with `tail` once for each column of --tail, or with their titles. */
static void perf_table_end_line(const char *tail)
{
    for (unsigned i = 0; i < perf_tail_columns(); i++) {
        printf(tail != NULL ? "%s" : "%9s |", tail != NULL ? tail : perf_tail[i].title);
    }
    putchar('\n');
}

static void perf_table_header(void)
{
    static const char rule[] = "+--------------+--------------+----------+---------+---------+"
                               "----------+----------+-----------+-----------+";

    fputs(rule, stdout);
    perf_table_end_line("----------+");
    printf("|              |              |       %8s (usec)        |   bandwidth (MB/s)  |"
           "  message rate (msg/s) |",
           perf_tests[perf_job->params.test].is_ping_pong ? "latency" : "overhead");
    perf_table_end_line("   (usec) |");
    fputs(rule, stdout);
    perf_table_end_line("----------+");
    printf("|    %-10s| # iterations |%5.1f%%ile | average | overall |  average |  overall |"
           "  average  |  overall  |",
           perf_command->has_sweep                                        ? "Size"
           : perf_command->is_final_only || perf_command->num_batches > 0 ? "Test"
                                                                          : "Stage",
           perf_command->rank);
    perf_table_end_line(NULL);
    fputs(rule, stdout);
    perf_table_end_line("----------+");
}

static void perf_print_number(double value, int width, int decimals)
{
    char plain[64];
    char grouped[96];
    size_t used = 0;

    snprintf(plain, sizeof(plain), "%.*f", decimals, value);
    if (perf_command->format == PERF_FORMAT_CSV) {
        fputs(plain, stdout);
        return;
    }
    for (size_t i = 0, digits = strcspn(plain, "."); plain[i] != '\0'; i++) {
        if (perf_command->groups_digits && i > 0 && i < digits && (digits - i) % 3 == 0) {
            grouped[used++] = ',';
        }
        grouped[used++] = plain[i];
    }
    printf(" %*.*s", width, (int)used, grouped);
}

/* What leads a row: the batch lines' names and the sweep's size, or else the stage. */
static void perf_print_label(const char *stage)
{
    bool is_csv = perf_command->format == PERF_FORMAT_CSV;
    int width   = 0;

    for (unsigned i = 0; i < perf_command->num_batches; i++) {
        if (is_csv) {
            perf_csv_text(perf_job->names[i]);
        } else {
            width += printf("%s%s", i > 0 ? "/" : "", perf_job->names[i]);
        }
    }
    if (perf_command->has_sweep) {
        width += printf(is_csv ? "%s%zu," : "%s%zu", width > 0 ? "/" : "",
                        perf_params_size(&perf_job->params));
    }
    if (!is_csv) {
        printf("%-*s", width < 14 ? 14 - width : 0, width == 0 ? stage : "");
    }
}

static void perf_print_row(const char *stage, const perf_meter_t *meter)
{
    perf_rate_t recent  = perf_meter_rate(meter, &meter->interval);
    perf_rate_t overall = perf_meter_rate(meter, &meter->start);
    const struct {
        double value;
        int width, decimals;
    } columns[]           = {{(double)meter->now.count, 13, 0},
                             {perf_meter_percentile(meter, perf_command->rank), 10, 3},
                             {recent.microseconds, 9, 3},
                             {overall.microseconds, 9, 3},
                             {recent.megabytes, 11, 2},
                             {overall.megabytes, 10, 2},
                             {recent.messages, 11, 0},
                             {overall.messages, 11, 0}};
    const char *separator = perf_command->format == PERF_FORMAT_CSV ? "," : "";

    perf_print_label(stage);
    for (size_t i = 0; i < ucs_array_size(columns); i++) {
        fputs(i > 0 ? separator : "", stdout);
        perf_print_number(columns[i].value, columns[i].width, columns[i].decimals);
    }
    for (unsigned i = 0; i < perf_tail_columns(); i++) {
        fputs(separator, stdout);
        perf_print_number(perf_meter_percentile(meter, perf_tail[i].rank), 10, 3);
    }
    putchar('\n');
}

static void perf_print_json(const perf_run_t *run)
{
    const perf_meter_t *meter = &run->meter;
    perf_rate_t overall       = perf_meter_rate(meter, &meter->start);

    json_open(NULL, '{');
    json_open("names", '[');
    for (unsigned i = 0; i < perf_command->num_batches; i++) {
        json_text(NULL, perf_job->names[i]);
    }
    json_close(']');
    json_text("test", perf_tests[run->params.test].name);
    json_text("transport", run->path);
    json_number("size", (double)meter->size);
    json_number("iterations", (double)meter->now.count);
    json_number("threads", meter->threads);
    json_number("window", (double)run->params.window);
    json_open("latency_us", '{');
    json_number("mean", overall.microseconds);
    json_number("min", perf_meter_percentile(meter, 0));
    json_number("p50", perf_meter_percentile(meter, 50));
    for (unsigned i = 0; i < PERF_TAIL_COLUMNS; i++) {
        json_number(perf_tail[i].key, perf_meter_percentile(meter, perf_tail[i].rank));
    }
    json_close('}');
    json_number("mib_per_s", overall.megabytes);
    json_number("messages_per_s", overall.messages);
    json_close('}');
}

static void perf_erase_progress_line(void)
{
    fputs(perf_has_progress_line ? "\r\033[K" : "", stderr);
    perf_has_progress_line = false;
}

static void perf_draw_progress_line(uint64_t done, double seconds_left)
{
    if (isatty(STDERR_FILENO)) {
        fprintf(stderr, "\r\033[K%s, %zu bytes (test %zu of %zu): %.0f%%",
                perf_tests[perf_job->params.test].name, perf_params_size(&perf_job->params),
                (size_t)(perf_job - perf_command->jobs) + 1, perf_command->num_jobs,
                100.0 * (double)done / (double)perf_job->params.iterations);
        fprintf(stderr, done > 0 ? ", %.0f s left\r" : "\r", seconds_left);
        perf_has_progress_line = true;
    }
}

void perf_report_begin(const perf_command_t *command, const perf_job_t *job)
{
    perf_command = command;
    perf_job     = job;
    if (job == command->jobs && command->format == PERF_FORMAT_CSV) {
        perf_csv_header();
    } else if (job == command->jobs && command->format == PERF_FORMAT_TABLE) {
        perf_table_header();
    }
    tool_flush();
    perf_draw_progress_line(0, 0);
}

void perf_report_interval(const perf_meter_t *meter)
{
    uint64_t left = perf_job->params.iterations - meter->now.count;

    if (perf_command->format == PERF_FORMAT_TABLE && !perf_command->is_final_only &&
        perf_command->num_batches == 0 && !perf_command->has_sweep) {
        perf_erase_progress_line();
        perf_print_row("[thread 0]", meter);
        tool_flush();
    }
    perf_draw_progress_line(meter->now.count, (double)(left * meter->legs) /
                                                  perf_meter_rate(meter, &meter->start).messages);
}

void perf_report_final(const perf_run_t *run)
{
    perf_erase_progress_line();
    if (perf_command->format == PERF_FORMAT_JSON) {
        perf_print_json(run);
    } else {
        perf_print_row(perf_command->is_final_only ? "" : "Final:", &run->meter);
    }
    tool_flush();
}
