/* ucx_info --check. Every trial runs in child processes, so that a crash or a hang is a finding,
 * and what they print is its explanation. */
#include "info.h"

#include <tools/common/json.h>
#include <tools/common/tool.h>
#include <tools/perftest/run.h>
#include <ucs/gpu/select.h>
#include <ucs/memory/memory_type.h>
#include <ucs/rcache/unmap_watch.h>
#include <ucs/settings/lines.h>
#include <ucs/settings/values.h>

#include <errno.h>
#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define INFO_TRIAL_SECONDS   20
#define INFO_MIN_DESCRIPTORS 4096
#define INFO_MAX_RESOURCES   (4 * UCT_MAX_DOMAINS)
#define INFO_MAX_TEXT        2048

typedef enum {
    INFO_OK,
    INFO_WARNING,
    INFO_FAILURE
} info_verdict_t;

/* Shared with the children. A fork keeps the addresses of the transports' names. */
typedef struct {
    uct_resource_t resources[INFO_MAX_RESOURCES];
    unsigned num_resources;
    double latency;   /* microseconds */
    double bandwidth; /* MiB per second; 0 if nothing was measured */
    bool is_json;
    info_verdict_t worst;
} info_doctor_t;

static void info_finding(info_doctor_t *doctor, info_verdict_t verdict, const char *subject,
                         const char *detail, const char *fix)
{
    static const char *const verdicts[] = {"ok", "warning", "failure"};

    doctor->worst = (info_verdict_t)ucs_max(doctor->worst, verdict);
    if (doctor->is_json) {
        json_open(NULL, '{');
        json_text("subject", subject);
        json_text("verdict", verdicts[verdict]);
        json_text("detail", detail);
        json_text("fix", verdict != INFO_OK ? fix : "");
        if (verdict == INFO_OK && doctor->bandwidth > 0) {
            json_number("latency_us", doctor->latency);
            json_number("mib_per_s", doctor->bandwidth);
        }
        json_close('}');
    } else {
        printf("%-8s %-20s %s\n", verdicts[verdict], subject, detail);
        if (verdict != INFO_OK) {
            printf("%-29s fix: %s\n", "", fix);
        }
    }
    doctor->bandwidth = 0;
    tool_flush();
}

/* Joins the distinct messages, each without the log's prefix. */
static void info_read_messages(FILE *stream, char *text)
{
    char line[INFO_MAX_TEXT];

    *text = '\0';
    while (fgets(line, sizeof(line), stream) != NULL) {
        char *level   = strstr(line, " UCX  ");
        char *colon   = strchr(line, ':');
        char *message = ucs_trim(level != NULL   ? level + ucs_min(strlen(level), 11)
                                 : colon != NULL ? colon + 1
                                                 : line);
        size_t used   = strlen(text);
        if (strstr(text, message) == NULL && strstr(message, "other side has gone") == NULL) {
            snprintf(text + used, INFO_MAX_TEXT - used, "%s%s", used > 0 ? "; " : "", message);
        }
    }
}

static pid_t info_fork(void)
{
    tool_flush();
    pid_t child = fork();
    if (child < 0) {
        tool_exit(INFO_FAILURE, "cannot start a process (%s): see ulimit -u", strerror(errno));
    } else if (child == 0) {
        alarm(INFO_TRIAL_SECONDS);
    }
    return child;
}

static bool info_in_child(info_doctor_t *doctor, const uct_resource_t *resource, char *text,
                          void (*trial)(info_doctor_t *doctor, const uct_resource_t *resource))
{
    int messages[2];
    int status = 0;

    if (pipe(messages) != 0) {
        tool_exit(INFO_FAILURE, "cannot make a pipe (%s): see ulimit -n", strerror(errno));
    }
    pid_t child = info_fork();
    if (child == 0) {
        dup2(messages[1], STDERR_FILENO);
        setenv("UCX_LOG_FILE", "stderr", 1);
        setenv("UCX_LOG_LEVEL", "warn", 1);
        setenv("UCX_PROTO_INFO", "n", 1);
        setenv("UCX_LANEWAY_COUNTERS", "n", 1);
        setenv("UCX_WARN_UNUSED_ENV_VARS", resource == NULL ? "y" : "n", 1);
        setenv("UCX_WARN_INVALID_CONFIG", resource == NULL ? "y" : "n", 1);
        trial(doctor, resource);
        _exit(0);
    }
    close(messages[1]);
    FILE *stream = tool_allocated(fdopen(messages[0], "r"));
    info_read_messages(stream, text);
    fclose(stream);
    waitpid(child, &status, 0);
    if (status != 0 && (WIFSIGNALED(status) || *text == '\0')) {
        snprintf(text, INFO_MAX_TEXT, "the trial %s",
                 WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM ? "timed out" : "crashed");
    }
    return status == 0;
}

static void info_try_settings(info_doctor_t *doctor, const uct_resource_t *unused)
{
    uct_domain_list_t domains;
    ucp_config_t *config;

    tool_require(ucp_config_read(NULL, NULL, &config), "reading the UCX_* settings");
    ucs_gpu_selection_t gpu = ucs_gpu_select(info_open_domains(&domains));
    for (unsigned i = 0; i < domains.count; i++) {
        for (unsigned j = 0;
             j < domains.domains[i]->num_resources && doctor->num_resources < INFO_MAX_RESOURCES;
             j++) {
            doctor->resources[doctor->num_resources++] = domains.domains[i]->resources[j];
        }
    }
    if (gpu.types != 0 && doctor->num_resources + 2 <= INFO_MAX_RESOURCES) {
        doctor->resources[doctor->num_resources++] = (uct_resource_t){"cuda_copy", "cuda"};
        doctor->resources[doctor->num_resources]   = (uct_resource_t){"cuda_ipc", "cuda"};
        doctor->num_resources += gpu.has_ipc;
    }
}

static bool info_is_gpu(const uct_resource_t *resource)
{
    return strncmp(resource->transport, "cuda_", 5) == 0;
}

static void info_measure(perf_run_t *run, const uct_resource_t *resource, const char *test,
                         size_t size, uint64_t iterations)
{
    perf_params_init(&run->params);
    run->params.test       = perf_test_find(test);
    run->params.pieces[0]  = size;
    run->params.iterations = iterations;
    run->params.flags = PERF_FLAG_VERIFY | (run->control == PERF_NO_PEER ? PERF_FLAG_LOOPBACK : 0);
    if (info_is_gpu(resource)) {
        snprintf(run->params.transport, sizeof(run->params.transport), "sm,tcp,%s",
                 resource->transport);
        run->params.memory_types[0] = run->params.memory_types[1] = UCS_MEMORY_TYPE_CUDA;
    } else {
        snprintf(run->params.transport, sizeof(run->params.transport), "%s", resource->transport);
        memcpy(run->params.device, resource->device, sizeof(resource->device));
    }
    perf_params_settle(&run->params);
    perf_run(run);
}

/* CMA is tried with the transport's own calls, since UCP would quietly fall back to copies. */
static void info_try_resource(info_doctor_t *doctor, const uct_resource_t *resource)
{
    static perf_run_t run;
    bool is_cma    = strcmp(resource->transport, "cma") == 0;
    int sockets[2] = {PERF_NO_PEER, PERF_NO_PEER};

    run.is_client = true;
    if (strcmp(resource->transport, "self") != 0) {
        if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) != 0) {
            tool_fail("cannot make a socket: %s", strerror(errno));
        }
        /* The child reads: Yama would let a parent do so even where ranks cannot. */
        run.is_client = info_fork() == 0;
        close(sockets[!run.is_client]);
    }
    run.control = sockets[run.is_client];
    info_measure(&run, resource, is_cma ? "get" : "tag_lat", 8, 1000);
    double latency = perf_meter_percentile(&run.meter, 50);
    info_measure(&run, resource, is_cma ? "get_bw" : "tag_bw", UCS_MIB, 64);
    if (run.is_client) {
        doctor->latency   = latency;
        doctor->bandwidth = perf_meter_rate(&run.meter, &run.meter.start).megabytes;
    } else {
        wait(NULL);
    }
}

static bool info_is_rdma(const uct_resource_t *resource)
{
    return ucs_word_index("rc_verbs ud_verbs srd", resource->transport) >= 0;
}

static void info_check_resource(info_doctor_t *doctor, const uct_resource_t *resource)
{
    char subject[2 * UCT_MAX_DEVICE_NAME];
    char text[INFO_MAX_TEXT];
    bool works = info_in_child(doctor, resource, text, info_try_resource);

    snprintf(subject, sizeof(subject), "%s/%s", resource->transport, resource->device);
    if (works && *text == '\0') {
        snprintf(text, sizeof(text), "%.2f us at 8 bytes, %.0f MiB/s at 1 MiB", doctor->latency,
                 doctor->bandwidth);
        info_finding(doctor, INFO_OK, subject, text, "");
    } else if (strcmp(resource->transport, "cma") == 0 && strstr(text, "cannot run") != NULL) {
        info_finding(doctor, INFO_WARNING, subject,
                     "one process may not read another, so large messages are copied twice",
                     "set kernel.yama.ptrace_scope to 0 or 1, and in a container allow "
                     "process_vm_readv (--cap-add SYS_PTRACE); UCX_TLS=^cma accepts the loss");
    } else if (info_is_gpu(resource)) {
        /* A host may have the driver and no GPU, and still serve host memory. */
        info_finding(doctor, works || strstr(text, "nvidia-smi") ? INFO_WARNING : INFO_FAILURE,
                     subject, text,
                     "check nvidia-smi and CUDA_VISIBLE_DEVICES; UCX_TLS=^cuda_ipc stages every "
                     "transfer, and UCX_TLS=^cuda serves host memory only");
    } else {
        info_finding(doctor, works ? INFO_WARNING : INFO_FAILURE, subject, text,
                     info_is_rdma(resource)
                         ? "check the port (ibv_devinfo), ulimit -l and UCX_IB_GID_INDEX, or leave "
                           "the device out of UCX_NET_DEVICES"
                     : strcmp(resource->transport, "tcp") == 0
                         ? "check the interface, the firewall and UCX_TCP_PORT_RANGE, or leave the "
                           "device out of UCX_NET_DEVICES"
                         : "check ulimit -v and ipcs -l, or leave the transport out of UCX_TLS");
    }
}

static void info_check_limit(info_doctor_t *doctor, const char *subject, rlim_t limit, rlim_t least,
                             const char *fix)
{
    char text[64] = "no limit";

    if (limit != RLIM_INFINITY) {
        snprintf(text, sizeof(text), "limited to %llu", (unsigned long long)limit);
    }
    info_finding(doctor, limit < least ? INFO_WARNING : INFO_OK, subject, text, fix);
}

static bool info_port_is_active(const char *state_path)
{
    ucs_lines_t lines;

    if (ucs_lines_open(&lines, state_path) != UCS_OK) {
        return false;
    }
    const char *state = ucs_lines_next(&lines);
    bool is_active    = state != NULL && strstr(state, "ACTIVE") != NULL;
    ucs_lines_close(&lines);
    return is_active;
}

/* The kernel's view, which includes the ports that the library passed over. */
static void info_check_rdma(info_doctor_t *doctor)
{
    glob_t ports    = {0};
    unsigned active = 0;
    unsigned used   = 0;
    struct rlimit locked;
    char text[128];

    glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        active += info_port_is_active(ports.gl_pathv[i]);
    }
    for (unsigned i = 0; i < doctor->num_resources; i++) {
        used += info_is_rdma(&doctor->resources[i]);
    }
    snprintf(text, sizeof(text), "%zu present, %u active, %u in use", ports.gl_pathc, active, used);
    info_finding(
        doctor, ports.gl_pathc > 0 && used == 0 ? INFO_WARNING : INFO_OK, "RDMA ports", text,
        active == 0 ? "no port is active: check the cable, the switch and the subnet manager"
                    : "check UCX_TLS, UCX_NET_DEVICES, access to /dev/infiniband, the "
                      "ibverbs-providers package and HAVE_VERBS in ucx_info -b");
    if ((active > 0 || used > 0) && getrlimit(RLIMIT_MEMLOCK, &locked) == 0) {
        info_check_limit(doctor, "locked memory", locked.rlim_cur, RLIM_INFINITY,
                         "set memlock to unlimited in limits.conf, or LimitMEMLOCK=infinity for "
                         "the job launcher's service");
    }
    if (used > 0) {
        bool can_watch = ucs_unmap_watch_is_possible();
        info_finding(doctor, can_watch ? INFO_OK : INFO_WARNING, "registration cache",
                     can_watch ? "userfaultfd reports unmapped memory"
                               : "no userfaultfd, so under MPICH each RDMA message from 1 MiB "
                                 "registers its buffers anew",
                     "use Linux 5.11 or later (6.10 on Arm), and a seccomp profile that allows "
                     "userfaultfd");
    }
    globfree(&ports);
}

int info_check(const info_command_t *command)
{
    info_doctor_t *doctor =
        mmap(NULL, sizeof(*doctor), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct rlimit descriptors;
    char text[INFO_MAX_TEXT];

    tool_allocated(doctor == MAP_FAILED ? NULL : doctor);
    signal(SIGCHLD, SIG_DFL); /* if it came ignored, no child would have a status */
    doctor->is_json = command->is_json;
    if (doctor->is_json) {
        json_open("checks", '[');
    }
    bool works = info_in_child(doctor, NULL, text, info_try_settings);
    info_finding(
        doctor,
        !works          ? INFO_FAILURE
        : *text != '\0' ? INFO_WARNING
                        : INFO_OK,
        "settings", *text != '\0' ? text : "every UCX_* name and value is understood",
        "correct it in the environment or in ucx.conf; ucx_info -cf describes each setting");
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0) { /* the library raises the soft limit */
        info_check_limit(
            doctor, "open files", descriptors.rlim_max, INFO_MIN_DESCRIPTORS,
            "each TCP peer takes one: raise the hard limit (ulimit -Hn) to 4096 or more");
    }
    if (works) {
        info_check_rdma(doctor);
    }
    for (unsigned i = 0; i < doctor->num_resources; i++) {
        info_check_resource(doctor, &doctor->resources[i]);
    }
    if (doctor->is_json) {
        json_close(']');
    }
    return (int)doctor->worst;
}
