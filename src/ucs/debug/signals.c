#include "signals.h"

#include <execinfo.h>
#include <signal.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

static const struct {
    const char *name;
    int number;
} ucs_signal_names[] = {
    {"HUP", SIGHUP},       {"INT", SIGINT},   {"QUIT", SIGQUIT},   {"ILL", SIGILL},
    {"TRAP", SIGTRAP},     {"ABRT", SIGABRT}, {"BUS", SIGBUS},     {"FPE", SIGFPE},
    {"USR1", SIGUSR1},     {"SEGV", SIGSEGV}, {"USR2", SIGUSR2},   {"PIPE", SIGPIPE},
    {"ALRM", SIGALRM},     {"TERM", SIGTERM}, {"CHLD", SIGCHLD},   {"CONT", SIGCONT},
    {"TSTP", SIGTSTP},     {"URG", SIGURG},   {"XCPU", SIGXCPU},   {"XFSZ", SIGXFSZ},
    {"VTALRM", SIGVTALRM}, {"PROF", SIGPROF}, {"WINCH", SIGWINCH}, {"IO", SIGIO},
    {"PWR", SIGPWR},       {"SYS", SIGSYS}};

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

static struct sigaction ucs_earlier_actions[NSIG];

static void ucs_on_error_signal(int signo)
{
    static const char title[] = "laneway: caught a fatal signal here:\n";
    void *frames[64];

    if (write(STDERR_FILENO, title, sizeof(title) - 1) > 0) {
        backtrace_symbols_fd(frames, backtrace(frames, ucs_array_size(frames)), STDERR_FILENO);
    }
    sigaction(signo, &ucs_earlier_actions[signo], NULL);
    raise(signo);
}

void ucs_debug_backtrace_on(int signo)
{
    struct sigaction action = {.sa_handler = ucs_on_error_signal};
    struct sigaction earlier;
    void *frame;

    backtrace(&frame, 1); /* its first call loads a library, which a handler must not do */
    if (sigaction(signo, &action, &earlier) == 0 && earlier.sa_handler != ucs_on_error_signal) {
        ucs_earlier_actions[signo] = earlier;
    }
}

void ucs_debug_backtrace_off(int signo)
{
    struct sigaction current;

    if (sigaction(signo, NULL, &current) == 0 && current.sa_handler == ucs_on_error_signal) {
        sigaction(signo, &ucs_earlier_actions[signo], NULL);
    }
}

int ucs_signal_number(const char *text)
{
    char *end;
    long number = strtol(text, &end, 10);

    if (end != text) {
        return *end == '\0' && number >= 0 && number < NSIG && number != SIGKILL &&
                       number != SIGSTOP
                   ? (int)number
                   : -1;
    }
    text += strncasecmp(text, "SIG", 3) == 0 ? 3 : 0;
    for (size_t i = 0; i < ucs_array_size(ucs_signal_names); i++) {
        if (strcasecmp(text, ucs_signal_names[i].name) == 0) {
            return ucs_signal_names[i].number;
        }
    }
    return -1;
}
