/* Small services of the process. */
#include "report.h"

#include <stock/include/ucs/config/global_opts.h>
#include <stock/include/ucs/debug/debug.h>
#include <stock/include/ucs/debug/memtrack.h>
#include <stock/include/ucs/sys/uid.h>
#include <stock/include/ucs/type/spinlock.h>

#include <signal.h>
#include <stdlib.h>

uint64_t ucs_get_system_id(void)
{
    return ucp_laneway_services.host_id();
}

ucs_status_t ucs_global_opts_set_value(const char *name, const char *value)
{
    return ucp_laneway_services.set_global_option(name, value);
}

void ucs_debug_disable_signal(int signum)
{
    ucp_laneway_services.restore_signal(signum);
}

void ucs_debug_disable_signals(void)
{
    for (int signum = 1; signum < NSIG; signum++) {
        ucs_debug_disable_signal(signum);
    }
}

void *ucs_malloc(size_t size, const char *name)
{
    return malloc(size);
}

void ucs_free(void *pointer)
{
    free(pointer);
}

void ucs_spinlock_destroy(ucs_spinlock_t *lock)
{
    pthread_spin_destroy(&lock->lock);
}

void ucs_recursive_spinlock_destroy(ucs_recursive_spinlock_t *lock)
{
    if (lock->count != 0) {
        stock_warn("the spin lock at %p is destroyed while it is held", (void *)lock);
    }
    ucs_spinlock_destroy(&lock->super);
}
