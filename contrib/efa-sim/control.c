/* The fabric, its lock, and the settings and counters of this process. */
#include "sim.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define SIM_DEFAULT(name, value) .name = (value),
#define SIM_SETTING(name, value) {#name, &sim_settings.name},
#define SIM_COUNTER(name)        {#name, &sim_counters.name},

typedef struct {
    const char *name;
    long *value;
} sim_name_t;

sim_fabric_t *sim_fabric;
sim_settings_t sim_settings = {SIM_SETTINGS(SIM_DEFAULT)};
sim_counters_t sim_counters;
sim_qp_t *sim_qps;
sim_qp_t *sim_numbered_qps[SIM_MAX_QPS];
volatile uint8_t *sim_links;
pid_t sim_pid;

static const sim_name_t sim_setting_names[] = {SIM_SETTINGS(SIM_SETTING){0}};
static const sim_name_t sim_counter_names[] = {
    SIM_COUNTERS(SIM_COUNTER){"device0_bytes", &sim_counters.device_bytes[0]},
    {"device1_bytes", &sim_counters.device_bytes[1]},
    {0}};
static const char *sim_folder;
static unsigned sim_number;
static uint64_t sim_draws; /* since the seed was set */

void sim_abort(const char *what)
{
    fprintf(stderr, "efa-sim: %s (EFA_SIM_SEED=%ld)\n", what, sim_settings.seed);
    abort();
}

void *sim_refuse(int error)
{
    errno = error;
    return NULL;
}

bool sim_is_due(long *countdown)
{
    return *countdown > 0 && --*countdown == 0;
}

uint32_t sim_random(uint32_t limit)
{
    uint64_t mixed = ((uint64_t)sim_settings.seed << 32 ^ ++sim_draws) * 0x9e3779b97f4a7c15;

    return (uint32_t)((mixed ^ mixed >> 31) * 0x9e3779b97f4a7c15 >> 32) % limit;
}

int sim_lock(struct ibv_context *context)
{
    if (context != NULL && sim_context(context)->pid != sim_pid) {
        sim_abort("a child process uses its parent's verbs object");
    }
    if (pthread_mutex_lock(&sim_fabric->lock) == EOWNERDEAD) {
        pthread_mutex_consistent(&sim_fabric->lock);
    }
    return 0;
}

void sim_unlock(const int *guard)
{
    pthread_mutex_unlock(&sim_fabric->lock);
}

int sim_claim(void *records, size_t size, int first, int count)
{
    for (int pass = 0; pass < 2; pass++) {
        for (int i = first; i < count; i++) {
            pid_t *owner = (pid_t *)((char *)records + (size_t)i * size);
            if (pass == 0 ? *owner == 0 : kill(*owner, 0) != 0 && errno == ESRCH) {
                memset(owner, 0, size);
                *owner = sim_pid;
                sim_counters.objects++;
                return i;
            }
        }
    }
    return -1;
}

/* The dead are told apart only where that decides. */
int sim_census(const void *records, size_t size, int count, uint32_t node, int limit)
{
    int found = limit;

    for (int pass = 0; pass < 2 && found >= limit; pass++) {
        found = 0;
        for (int i = 0; i < count; i++) {
            const sim_route_t *record = (const void *)((const char *)records + (size_t)i * size);
            found += record->pid != 0 && record->home == node &&
                     (pass == 0 || kill(record->pid, 0) == 0);
        }
    }
    return found;
}

void efa_sim_link(int host, int device, int state)
{
    sim_attach();
    sim_links[(unsigned)(host * SIM_MAX_DEVICES + device) % SIM_MAX_NODES] = (uint8_t)state;
}

/* Queue pairs of one device reach one another only while its link is up, too. */
bool sim_is_joined(uint32_t from, uint32_t to)
{
    return to < SIM_MAX_NODES && sim_fabric->is_present[to] && sim_links[from] == SIM_LINK_UP &&
           sim_links[to] == SIM_LINK_UP &&
           (!sim_settings.planes || from % SIM_MAX_DEVICES == to % SIM_MAX_DEVICES);
}

bool sim_has_waited(sim_request_t *request, uint64_t milliseconds)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    uint64_t now = (uint64_t)time.tv_sec * 1000 + (uint64_t)time.tv_nsec / 1000000 + 1;
    if (request->silent_since == 0) {
        request->silent_since = now;
    }
    return milliseconds != 0 && now - request->silent_since >= milliseconds;
}

int sim_channel_open(uint32_t channel)
{
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/channel%u", sim_folder, channel);
    mkfifo(path, 0600);
    return open(path, O_RDWR | O_CLOEXEC);
}

static long *sim_find(const sim_name_t *names, const char *name)
{
    for (; names->name != NULL; names++) {
        if (strcmp(names->name, name) == 0) {
            return names->value;
        }
    }
    sim_abort("no such setting or counter");
}

long efa_sim_set(const char *name, long value)
{
    sim_attach();
    SIM_LOCK(NULL);
    if (strcmp(name, "seed") == 0) {
        sim_draws = 0;
    }
    return __atomic_exchange_n(sim_find(sim_setting_names, name), value, __ATOMIC_RELAXED);
}

long efa_sim_count(const char *name)
{
    sim_attach();
    SIM_LOCK(NULL);
    return *sim_find(sim_counter_names, name);
}

/* In the order in which processes first open a device. */
unsigned sim_process_number(void)
{
    if (sim_number == 0) {
        sim_number = ++sim_fabric->processes;
    }
    return sim_number - 1;
}

static void sim_read_settings(void)
{
    for (const sim_name_t *setting = sim_setting_names; setting->name != NULL; setting++) {
        char name[64];
        snprintf(name, sizeof(name), "EFA_SIM_%s", setting->name);
        for (char *letter = name; *letter != '\0'; letter++) {
            *letter = (char)toupper(*letter);
        }
        char *text = getenv(name);
        char *end  = text;
        if (text != NULL &&
            (*setting->value = strtol(text, &end, 0), *end != '\0' || end == text)) {
            fprintf(stderr, "efa-sim: %s must be a number, not '%s'\n", name, text);
            _exit(2);
        }
    }
}

/* Under Yama, only the processes that `run` started get to reach this one's memory. */
static void sim_become_process(void)
{
    const char *root = getenv("EFA_SIM_ROOT");

    if (root != NULL) {
        prctl(PR_SET_PTRACER, strtol(root, NULL, 10));
    }
    sim_pid      = getpid();
    sim_number   = 0;
    sim_qps      = NULL;
    sim_counters = (sim_counters_t){0};
    memset((void *)sim_numbered_qps, 0, sizeof(sim_numbered_qps));
    sim_engine_forget();
    sim_adapter_forget();
}

/* A file of its own, so that a script can write it. */
static void sim_map_links(void)
{
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/links", sim_folder);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, SIM_MAX_NODES) != 0 ||
        (sim_links = mmap(NULL, SIM_MAX_NODES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) ==
            MAP_FAILED) {
        sim_abort("cannot map the file of links in EFA_SIM_FOLDER");
    }
    close(fd);
}

static void sim_map_fabric(void)
{
    char path[PATH_MAX];
    pthread_mutexattr_t attr;

    sim_read_settings();
    sim_folder = getenv("EFA_SIM_FOLDER");
    if (sim_folder == NULL || (sim_folder = strdup(sim_folder)) == NULL) {
        sim_abort("start the program with contrib/efa-sim/run");
    }
    snprintf(path, sizeof(path), "%s/fabric", sim_folder);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || flock(fd, LOCK_EX) != 0 || ftruncate(fd, sizeof(*sim_fabric)) != 0) {
        sim_abort("cannot make the fabric's file in EFA_SIM_FOLDER");
    }
    sim_fabric_t *fabric = mmap(NULL, sizeof(*fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (fabric == MAP_FAILED) {
        sim_abort("cannot map the fabric's file");
    }
    madvise(fabric, sizeof(*fabric), MADV_RANDOM);
    if (!fabric->is_ready) {
        pthread_mutexattr_init(&attr);
        pthread_mutexattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attr, PTHREAD_MUTEX_ROBUST);
        /* The allocator may unmap, and munmap takes the lock. */
        pthread_mutexattr_settype(&attr, PTHREAD_MUTEX_RECURSIVE);
        pthread_mutex_init(&fabric->lock, &attr);
        fabric->is_ready = true;
    }
    flock(fd, LOCK_UN);
    close(fd);
    sim_map_links();
    sim_become_process();
    pthread_atfork(NULL, NULL, sim_become_process);
    sim_fabric = fabric;
}

void sim_attach(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, sim_map_fabric);
}

/* `objects` counts those that were never destroyed. */
__attribute__((destructor)) static void sim_report(void)
{
    char line[1024] = "efa-sim:";

    if (sim_settings.report == 0 || sim_number == 0) {
        return;
    }
    for (const sim_name_t *counter = sim_counter_names; counter->name != NULL; counter++) {
        size_t used = strlen(line);
        snprintf(line + used, sizeof(line) - used, " %s=%ld", counter->name, *counter->value);
    }
    fprintf(stderr, "%s\n", line);
}
