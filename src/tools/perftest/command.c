#include "command.h"

#include <tools/common/tool.h>
#include <ucs/settings/lines.h>
#include <ucs/settings/values.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERF_STOCK_ONLY "agFGKLY" /* for its GPU kernels, daemons and MAD set-up */
#define PERF_MAX_WORDS  128
#define PERF_MAX_JOBS   16384
#define PERF_MAX_COUNT  ((uint64_t)1 << 48)

enum {
    PERF_OPTION_SWEEP = 256,
    PERF_OPTION_VERIFY,
    PERF_OPTION_TAIL,
    PERF_OPTION_JSON
};

static const char perf_letters[] = ":t:s:n:w:O:T:M:H:R:m:D:E:r:x:d:W:A:CUIeyzBXqlp:c:b:6fvNh"
                                   "oa:i:g:F:G:K:L:Y:";

static const struct option perf_words[] = {{"sweep", required_argument, NULL, PERF_OPTION_SWEEP},
                                           {"verify", no_argument, NULL, PERF_OPTION_VERIFY},
                                           {"tail", no_argument, NULL, PERF_OPTION_TAIL},
                                           {"json", no_argument, NULL, PERF_OPTION_JSON},
                                           {"help", no_argument, NULL, 'h'},
                                           {0}};

static void perf_refuse_option(int option)
{
    tool_misuse("Laneway does not have stock UCX's option -%c: see -h", option);
}

static void perf_set_flags(perf_params_t *params, uint64_t mask, uint64_t flags)
{
    params->flags = (params->flags & ~mask) | flags;
}

/* Such as 16,48 or 1024:16, which repeats a size. */
static void perf_parse_sizes(perf_params_t *params, char *list)
{
    params->num_pieces = 0;
    for (char *repeats; (repeats = strsep(&list, ",")) != NULL;) {
        uint64_t size = tool_number("-s", strsep(&repeats, ":"), 0, PERF_MAX_SIZE);
        uint64_t count =
            repeats == NULL ? 1 : tool_number("a repeat count in -s", repeats, 1, PERF_MAX_PIECES);
        if (params->num_pieces + count > PERF_MAX_PIECES) {
            tool_misuse("-s takes at most %d sizes", PERF_MAX_PIECES);
        }
        while (count-- > 0) {
            params->pieces[params->num_pieces++] = size;
        }
    }
}

static void perf_parse_sweep(perf_job_t *job, char *last)
{
    const char *first = strsep(&last, ":");

    if (last == NULL) {
        tool_misuse("--sweep takes the first size and the last, such as 8:4m");
    }
    job->is_sweep          = true;
    job->params.num_pieces = 1;
    job->params.pieces[0]  = tool_number("--sweep", first, 0, PERF_MAX_SIZE);
    job->sweep_last = tool_number("the end of --sweep", last, job->params.pieces[0], PERF_MAX_SIZE);
}

static void perf_parse_layout(perf_params_t *params, char *receiver)
{
    static const uint64_t flags[] = {0, PERF_FLAG_SEND_IOV, 0, 0, PERF_FLAG_BCOPY, PERF_FLAG_ZCOPY};
    unsigned sender =
        tool_choice("-D", strsep(&receiver, ","), "contig iov short shortiov bcopy zcopy");
    bool recv_iov = receiver != NULL && tool_choice("the receiver's -D", receiver, "contig iov");

    perf_set_flags(params,
                   PERF_FLAG_SEND_IOV | PERF_FLAG_RECV_IOV | PERF_FLAG_BCOPY | PERF_FLAG_ZCOPY,
                   flags[sender] | (recv_iov ? PERF_FLAG_RECV_IOV : 0));
}

static void perf_copy_name(const char *what, char *name, size_t room, const char *text)
{
    if (strlen(text) >= room) {
        tool_misuse("%s is longer than %zu bytes", what, room - 1);
    }
    memcpy(name, text, strlen(text) + 1);
}

static bool perf_parse_switch(perf_params_t *params, int option)
{
    static const struct {
        int option;
        uint64_t flag;
    } switches[] = {{'C', PERF_FLAG_WILDCARD},
                    {'U', PERF_FLAG_PROBE},
                    {'I', PERF_FLAG_WAKEUP},
                    {'e', PERF_FLAG_ERRORS},
                    {'y', PERF_FLAG_AM_COPY},
                    {'z', PERF_FLAG_MEMH},
                    {'o', PERF_FLAG_PASSIVE},
                    {'B', PERF_FLAG_LAZY_PAGES},
                    {PERF_OPTION_VERIFY, PERF_FLAG_VERIFY},
                    /* Stock UCX's, with nothing to change here. */
                    {'W', 0},
                    {'A', 0},
                    {'X', 0},
                    {'q', 0}};

    for (size_t i = 0; i < ucs_array_size(switches); i++) {
        if (switches[i].option == option) {
            params->flags |= switches[i].flag;
            return true;
        }
    }
    return false;
}

/* False if the option is not one of a single test. */
static bool perf_parse_test_option(perf_job_t *job, int option, char *text)
{
    perf_params_t *params = &job->params;

    switch (option) {
    case 't':
        params->test = perf_test_find(text);
        break;
    case 's':
        job->is_sweep = false;
        perf_parse_sizes(params, text);
        break;
    case PERF_OPTION_SWEEP:
        perf_parse_sweep(job, text);
        break;
    case 'n':
        params->iterations = tool_number("-n", text, 1, PERF_MAX_COUNT);
        break;
    case 'w':
        params->warmup = tool_number("-w", text, 0, PERF_MAX_COUNT);
        break;
    case 'O':
        params->window = tool_number("-O", text, 0, PERF_MAX_WINDOW);
        break;
    case 'T':
        params->threads = tool_number("-T", text, 1, PERF_MAX_THREADS);
        break;
    case 'M':
        params->thread_mode = tool_choice("-M", text, "single serialized multi");
        break;
    case 'H':
        params->header_size = tool_number("-H", text, 0, PERF_MAX_HEADER);
        break;
    case 'm':
        params->memory_types[0] = tool_choice("-m", strsep(&text, ","), PERF_MEMORY_TYPES);
        params->memory_types[1] =
            text != NULL ? tool_choice("-m", text, PERF_MEMORY_TYPES) : params->memory_types[0];
        break;
    case 'i':
        params->stride = tool_number("-i", text, 0, PERF_MAX_SIZE);
        break;
    case 'D':
        perf_parse_layout(params, text);
        break;
    case 'E':
        perf_set_flags(params, PERF_FLAG_SLEEP,
                       tool_choice("-E", text, "poll sleep") * PERF_FLAG_SLEEP);
        break;
    case 'r':
        perf_set_flags(params, PERF_FLAG_RECV_DATA,
                       tool_choice("-r", text, "recv recv_data") * PERF_FLAG_RECV_DATA);
        break;
    case 'x':
        perf_copy_name("-x", params->transport, sizeof(params->transport), text);
        break;
    case 'd':
        perf_copy_name("-d", params->device, sizeof(params->device), text);
        break;
    default:
        return perf_parse_switch(params, option);
    }
    return true;
}

static void perf_parse_run_option(perf_command_t *command, int option, char *text)
{
    char *end;

    switch (option) {
    case 'R':
        command->rank = strtod(text, &end);
        if (end == text || *end != '\0' || !(command->rank >= 0 && command->rank <= 100)) {
            tool_misuse("-R takes a percentile from 0 to 100, such as 99.9, not '%s'", text);
        }
        break;
    case 'l':
        command->base.params.flags |= PERF_FLAG_LOOPBACK;
        break;
    case 'p':
        command->port = (unsigned)tool_number("-p", text, 1, UINT16_MAX);
        break;
    case '6':
        command->is_ipv6 = true;
        break;
    case 'c':
        CPU_ZERO(&command->cpus);
        while (text != NULL) {
            uint64_t cpu = tool_number("-c", strsep(&text, ","), 0, CPU_SETSIZE - 1);
            CPU_SET(cpu, &command->cpus);
        }
        break;
    case 'b':
        if (command->num_batches == PERF_MAX_BATCHES) {
            tool_misuse("-b may be given %d times at most", PERF_MAX_BATCHES);
        }
        command->batches[command->num_batches++] = text;
        break;
    case 'f':
        command->is_final_only = true;
        break;
    case 'N':
        command->groups_digits = true;
        break;
    case PERF_OPTION_TAIL:
        command->shows_tail = true;
        break;
    case 'v':
        command->format = PERF_FORMAT_CSV;
        break;
    case PERF_OPTION_JSON:
        command->format = PERF_FORMAT_JSON;
        break;
    case 'h':
        perf_print_usage();
        tool_flush();
        exit(0);
    default:
        perf_refuse_option(option);
    }
}

/* A sweep doubles the size. Unless -n is given, each size moves about 256 MiB. */
static void perf_add_jobs(perf_command_t *command, perf_job_t job)
{
    for (;;) {
        uint64_t size = job.params.pieces[0];
        if (command->num_jobs == PERF_MAX_JOBS) {
            tool_misuse("there are more than %d tests: split them up", PERF_MAX_JOBS);
        }
        command->jobs =
            tool_allocated(reallocarray(command->jobs, command->num_jobs + 1, sizeof(job)));
        perf_job_t *added = &command->jobs[command->num_jobs++];
        *added            = job;
        if (job.is_sweep && job.params.iterations == PERF_UNSET) {
            added->params.iterations = ucs_max(20, ucs_min(100000, 256 * UCS_MIB / (size + 1)));
        }
        perf_params_settle(&added->params);
        command->has_sweep |= job.is_sweep;
        if (!job.is_sweep || size == job.sweep_last) {
            return;
        }
        job.params.pieces[0] = ucs_min(ucs_max(2 * size, 1), job.sweep_last);
    }
}

static void perf_parse_line(perf_job_t *job, unsigned batch, ucs_lines_t *lines, char *line)
{
    char *words[PERF_MAX_WORDS + 1];
    int count = 0;

    while ((words[count] = ucs_lines_word(lines, &line)) != NULL) {
        if (++count > PERF_MAX_WORDS) {
            tool_misuse("a line may have %d words at most", PERF_MAX_WORDS);
        }
    }
    if (lines->problem != NULL) {
        tool_misuse("%s", lines->problem);
    } else if (count == 0 || *words[0] == '-') {
        tool_misuse("a line starts with a name, as in: small -t tag_lat -s 8");
    } else if (count == 1) {
        tool_misuse("'%s' has no options: put blanks between words, and # before a title",
                    words[0]);
    }
    perf_copy_name("the name", job->names[batch], PERF_MAX_NAME, words[0]);
    optind = 0;
    for (int option; (option = tool_next_option(count, words, perf_letters, perf_words)) != -1;) {
        if (option < PERF_OPTION_SWEEP && strchr(PERF_STOCK_ONLY, option) != NULL) {
            perf_refuse_option(option);
        } else if (!perf_parse_test_option(job, option, optarg)) {
            tool_misuse("%s is not for a single test: give it on the command line",
                        words[optind - 1 - (optarg == words[optind - 1])]);
        }
    }
    if (optind < count) {
        tool_misuse("'%s' is no option: quote a name that has blanks, and put # before a comment",
                    words[optind]);
    }
}

/* Several files give every combination of their lines. */
static void perf_expand(perf_command_t *command, const perf_job_t *outer, unsigned batch)
{
    const char *outer_place = tool_place;
    char place[PATH_MAX + 16];
    ucs_lines_t lines;

    if (batch == command->num_batches) {
        perf_add_jobs(command, *outer);
        return;
    }
    const char *path = command->batches[batch];
    if (ucs_lines_open(&lines, path) != UCS_OK) {
        tool_misuse("cannot read %s: %s", path, lines.problem);
    }
    size_t before = command->num_jobs;
    for (char *line; (line = ucs_lines_next(&lines)) != NULL; tool_place = outer_place) {
        perf_job_t job = *outer;
        snprintf(place, sizeof(place), "%s:%u", path, lines.number);
        tool_place = place;
        perf_parse_line(&job, batch, &lines, line);
        perf_expand(command, &job, batch + 1);
    }
    if (command->num_jobs == before) {
        tool_misuse("%s has no test: a line is a name and options, as in: small -t tag_lat", path);
    }
    ucs_lines_close(&lines);
}

void perf_command_parse(perf_command_t *command, int argc, char **argv)
{
    *command = (perf_command_t){.port = 13337, .rank = 50};
    perf_params_init(&command->base.params);
    for (int option; (option = tool_next_option(argc, argv, perf_letters, perf_words)) != -1;) {
        if (!perf_parse_test_option(&command->base, option, optarg)) {
            perf_parse_run_option(command, option, optarg);
        }
    }
    bool is_loopback = command->base.params.flags & PERF_FLAG_LOOPBACK;
    command->host    = argv[optind];
    if (argc - optind > 1) {
        tool_misuse("'%s' and '%s' cannot both be the server", argv[optind], argv[optind + 1]);
    } else if (is_loopback && command->host != NULL) {
        tool_misuse("-l needs no server: drop it, or drop '%s'", command->host);
    } else if (is_loopback || command->host != NULL) {
        perf_expand(command, &command->base, 0);
    }
}
