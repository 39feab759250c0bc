#include "verbs.h"

#include <ucs/debug/log.h>
#include <ucs/rcache/rcache.h>

#include <dlfcn.h>
#include <errno.h>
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
const char *uct_verbs_sysfs(void)
{
    const char *sysfs = secure_getenv("SYSFS_PATH");

    return sysfs != NULL ? sysfs : "/sys";
}

static bool uct_verbs_has_device(void)
{
    char pattern[PATH_MAX];
    glob_t found;

    snprintf(pattern, sizeof(pattern), "%s/class/infiniband_verbs/uverbs*", uct_verbs_sysfs());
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
    uct_verbs.reg_dmabuf_mr       = dlsym(RTLD_DEFAULT, "ibv_reg_dmabuf_mr");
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

struct ibv_qp *uct_verbs_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    for (;;) {
        struct ibv_qp_init_attr asked = *attr;
        uint32_t *size                = &attr->cap.max_inline_data;
        struct ibv_qp *qp             = uct_verbs.create_qp(pd, &asked);
        int error                     = errno;
        if (qp == NULL && error == EINVAL && *size > 0) {
            *size = *size > 96 ? 96 : *size > 32 ? *size - 32 : 0;
        } else if (qp != NULL || error != ENOMEM || !ucs_rcache_evict_all()) {
            errno = error;
            return qp;
        }
    }
}
