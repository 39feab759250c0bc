#include "tracer.h"

#include <ucs/sys/compiler.h>

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define UCT_SHM_MAX_ANCESTORS 32 /* one who is further off counts as a stranger */

static struct {
    pthread_mutex_t lock;
    pid_t pid; /* a forked child inherits the rest, but no consent */
    unsigned holders;
    unsigned reach; /* the ancestors up to the admitted one, with ourselves; more for anyone */
} uct_shm_tracer = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool uct_shm_read_text(const char *path, char *text, size_t size)
{
    int fd         = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);

    if (fd >= 0) {
        close(fd);
    }
    text[length < 0 ? 0 : length] = '\0';
    return length > 0;
}

/* Lists a process and its ancestors, the nearest first, but not process 1. */
static unsigned uct_shm_lineage(pid_t pid, pid_t *lineage)
{
    char path[32], text[128];
    unsigned count = 0;

    while (pid > 1 && count < UCT_SHM_MAX_ANCESTORS) {
        lineage[count++] = pid;
        snprintf(path, sizeof(path), "/proc/%d/stat", pid);
        uct_shm_read_text(path, text, sizeof(text));
        const char *name_end = strrchr(text, ')'); /* then come the state and the parent */
        pid = name_end == NULL || strlen(name_end) < 4 ? 0 : (pid_t)strtol(name_end + 4, NULL, 10);
    }
    return count;
}

static void uct_shm_tracer_lock(void)
{
    pthread_mutex_lock(&uct_shm_tracer.lock);
    if (uct_shm_tracer.pid != getpid()) {
        uct_shm_tracer.pid   = getpid();
        uct_shm_tracer.reach = uct_shm_tracer.holders = 0;
    }
}

void uct_shm_tracer_hold(void)
{
    uct_shm_tracer_lock();
    uct_shm_tracer.holders++;
    pthread_mutex_unlock(&uct_shm_tracer.lock);
}

void uct_shm_tracer_release(void)
{
    uct_shm_tracer_lock();
    if (--uct_shm_tracer.holders == 0 && uct_shm_tracer.reach > 0) {
        prctl(PR_SET_PTRACER, 0, 0, 0, 0);
        uct_shm_tracer.reach = 0;
    }
    pthread_mutex_unlock(&uct_shm_tracer.lock);
}

static void uct_shm_tracer_widen(pid_t peer)
{
    pid_t ours[UCT_SHM_MAX_ANCESTORS], theirs[UCT_SHM_MAX_ANCESTORS];
    unsigned num_theirs = uct_shm_lineage(peer, theirs);
    unsigned num_ours   = num_theirs == 0 ? 0 : uct_shm_lineage(getpid(), ours);

    for (unsigned i = 0; i < num_ours; i++) {
        for (unsigned j = 0; j < num_theirs; j++) {
            if (ours[i] == theirs[j] &&
                (i < uct_shm_tracer.reach || prctl(PR_SET_PTRACER, ours[i], 0, 0, 0) == 0)) {
                uct_shm_tracer.reach = ucs_max(uct_shm_tracer.reach, i + 1);
                return;
            }
        }
    }
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    uct_shm_tracer.reach = UCT_SHM_MAX_ANCESTORS + 1;
}

void uct_shm_tracer_admit(pid_t peer)
{
    char scope[8];

    uct_shm_tracer_lock();
    /* Without /proc, Yama may be there all the same. */
    if (peer != uct_shm_tracer.pid && uct_shm_tracer.reach <= UCT_SHM_MAX_ANCESTORS &&
        (uct_shm_read_text("/proc/sys/kernel/yama/ptrace_scope", scope, sizeof(scope))
             ? scope[0] == '1'
             : access("/proc/sys/kernel", F_OK) != 0)) {
        uct_shm_tracer_widen(peer);
    }
    pthread_mutex_unlock(&uct_shm_tracer.lock);
}
