#include "signals.h"

#include <signal.h>

static bool ucs_dump_enabled;
static unsigned ucs_dump_requests;

bool ucs_debug_dump_enabled(void)
{
    return __atomic_load_n(&ucs_dump_enabled, __ATOMIC_RELAXED);
}

unsigned ucs_debug_dump_requests(void)
{
    return __atomic_load_n(&ucs_dump_requests, __ATOMIC_RELAXED);
}

static void ucs_on_dump_signal(int signo)
{
    __atomic_add_fetch(&ucs_dump_requests, 1, __ATOMIC_RELAXED);
}

void ucs_debug_dump_on(int signo)
{
    struct sigaction action = {.sa_handler = ucs_on_dump_signal, .sa_flags = SA_RESTART};

    __atomic_store_n(&ucs_dump_enabled, sigaction(signo, &action, NULL) == 0, __ATOMIC_RELAXED);
}
