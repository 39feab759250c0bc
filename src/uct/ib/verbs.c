#include "verbs.h"

#include <ucs/debug/log.h>

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

uct_verbs_t uct_verbs;

static bool uct_verbs_is_loaded;

void *uct_verbs_provider_function(const char *library, const char *name)
{
    void *function = dlsym(RTLD_DEFAULT, name);

    if (function == NULL && dlopen(library, RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE) != NULL) {
        function = dlsym(RTLD_DEFAULT, name);
    }
    return function;
}

/* SYSFS_PATH is libibverbs' own variable. */
static bool uct_verbs_has_device(void)
{
    const char *sysfs = secure_getenv("SYSFS_PATH");
    char pattern[PATH_MAX];
    glob_t found;

    snprintf(pattern, sizeof(pattern), "%s/class/infiniband_verbs/uverbs*",
             sysfs != NULL ? sysfs : "/sys");
    bool has_device = glob(pattern, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has_device;
}

#define UCT_VERBS_RESOLVE(name) \
    uct_verbs.name = uct_verbs_provider_function("libibverbs.so.1", "ibv_" #name); \
    missing += uct_verbs.name == NULL;

static void uct_verbs_resolve(void)
{
    unsigned missing = 0;

    if (!uct_verbs_has_device()) {
        return;
    }
    UCT_VERBS_FUNCTIONS(UCT_VERBS_RESOLVE)
    uct_verbs.is_fork_initialized = dlsym(RTLD_DEFAULT, "ibv_is_fork_initialized");
    uct_verbs.query_gid_table     = dlsym(RTLD_DEFAULT, "_ibv_query_gid_table");
    uct_verbs_is_loaded           = missing == 0;
    if (missing > 0) {
        ucs_warn("this host's RDMA devices are left out, since libibverbs.so.1 is missing or too "
                 "old: install rdma-core 28 or later");
    }
}

bool uct_verbs_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, uct_verbs_resolve);
    return uct_verbs_is_loaded;
}
