/* ucx_perftest. The client sends each test's parameters, and at the end a set with no test. */
#include "report.h"

#include <tools/common/tool.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void perf_serve(const perf_command_t *command, perf_run_t *run)
{
    const perf_params_t *own = &command->base.params;
    perf_params_t *params    = &run->params;

    run->control = perf_control_accept(command->port, command->is_ipv6);
    for (;;) {
        perf_control_receive(run->control, params, sizeof(*params));
        if (params->test == PERF_UNSET) {
            return;
        }
        if (*own->device != '\0') {
            memcpy(params->device, own->device, sizeof(own->device));
        }
        perf_params_settle(params);
        perf_run(run);
        printf("Served %s, %zu bytes, over %s\n", perf_tests[params->test].name,
               perf_params_size(params), run->path);
        tool_flush();
    }
}

static void perf_drive(const perf_command_t *command, perf_run_t *run)
{
    run->is_client = true;
    run->report    = perf_report_interval;
    run->control   = command->host == NULL
                         ? PERF_NO_PEER
                         : perf_control_connect(command->host, command->port, command->is_ipv6);
    for (size_t i = 0; i < command->num_jobs; i++) {
        run->params = command->jobs[i].params;
        perf_control_send(run->control, &run->params, sizeof(run->params));
        perf_report_begin(command, &command->jobs[i]);
        perf_run(run);
        perf_report_final(run);
    }
    perf_params_init(&run->params);
    perf_control_send(run->control, &run->params, sizeof(run->params));
}

int main(int argc, char **argv)
{
    static perf_command_t command;
    static perf_run_t run;

    perf_command_parse(&command, argc, argv);
    run.cpus = CPU_COUNT(&command.cpus) > 0 ? &command.cpus : NULL;
    if (command.num_jobs == 0) {
        perf_serve(&command, &run);
    } else {
        perf_drive(&command, &run);
    }
    free(command.jobs);
    return 0;
}
