/* laneway-run: starts one rank of an MPI or SHMEM program on our libucp.
 *
 * It only edits the environment and then becomes the program, so that the launcher's signals,
 * descriptors and exit status need no relay. It is not a shell script because shells drop variables
 * whose names they dislike, such as the exported functions of a module system. */
#include "build_info.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LIBRARY_NAME "libucp.so.0"
#define MCA_PREFIX   "OMPI_MCA_"
#define MAX_RIVALS   8

/* As env(1) has them. */
enum {
    EXIT_OWN_FAILURE = 125,
    EXIT_CANNOT_RUN  = 126,
    EXIT_NOT_FOUND   = 127
};

typedef struct {
    const char *name;
    const char *value;
    const char *rivals[MAX_RIVALS]; /* other names by which a user decides the same thing */
} setting_t;

static const setting_t settings[] = {
    {MCA_PREFIX "pml", "ucx", {NULL}},
    {MCA_PREFIX "spml", "ucx", {NULL}},
    /* Open MPI 4 can make a shared window only with sm, whose priority is 100. */
    {MCA_PREFIX "osc", "ucx,sm", {NULL}},
    {MCA_PREFIX "osc_ucx_priority", "101", {MCA_PREFIX "osc"}},
    /* Otherwise Open MPI declines UCX on anything but a Mellanox device. */
    {MCA_PREFIX "opal_common_ucx_tls",
     "any",
     {MCA_PREFIX "pml_ucx_tls", MCA_PREFIX "osc_ucx_tls", MCA_PREFIX "spml_ucx_tls"}},
    {MCA_PREFIX "opal_common_ucx_devices",
     "any",
     {MCA_PREFIX "pml_ucx_devices", MCA_PREFIX "osc_ucx_devices", MCA_PREFIX "spml_ucx_devices"}},
    /* Open MPI's shmem_test and shmem_test_lock make no progress, so a PE that polls a static
     * variable with them would never serve a put or a get that came as a message. */
    {"OSHMEM_UCX_ZCOPY_THRESH", "0", {"UCX_ZCOPY_THRESH"}},
    {"MPIR_CVAR_CH4_NETMOD", "ucx", {"MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"}},
    /* Otherwise MPICH keeps traffic within a host away from UCX. */
    {"MPIR_CVAR_NOLOCAL",
     "1",
     {"MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL", "MPIR_PARAM_NOLOCAL",
      "MPIR_PARAM_NO_LOCAL", "MPIR_CVAR_NUM_CLIQUES", "MPIR_CVAR_ODD_EVEN_CLIQUES"}},
};

#define SETTING_COUNT (sizeof(settings) / sizeof(settings[0]))

static const char usage[] =
    "Usage: laneway-run [-v] PROGRAM [ARGUMENT...]\n"
    "       laneway-run [-v] --env\n"
    "Runs one rank of an MPI or SHMEM program on Laneway:  mpirun -n 2 laneway-run ./app\n"
    "\n"
    "  -v, --verbose  at exit, say which library and transports served the rank\n"
    "      --env      print the variables that would be set, and run nothing\n"
    "      --version  print the version\n"
    "  -h, --help     print this text\n";

static bool print_only;

__attribute__((format(printf, 2, 3), noreturn)) static void fail(int status, const char *format,
                                                                 ...)
{
    char message[2 * PATH_MAX];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    fprintf(stderr, "laneway-run: %s\n", message);
    exit(status);
}

static void set_variable(const char *name, const char *value)
{
    if (print_only) {
        printf("%s=%s\n", name, value);
    } else if (setenv(name, value, 1) != 0) {
        fail(EXIT_OWN_FAILURE, "cannot set %s: %s", name, strerror(errno));
    }
}

/* The environment would override the user's own parameter file. It has to override the system's,
 * where Debian switches UCX off. */
static bool in_user_mca_file(const char *parameter)
{
    const char *home = getenv("HOME");
    size_t length    = strlen(parameter);
    bool found       = false;
    char path[PATH_MAX];
    char *line      = NULL;
    size_t capacity = 0;

    if (home == NULL) {
        return false;
    }
    snprintf(path, sizeof(path), "%s/.openmpi/mca-params.conf", home);
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return false;
    }
    while (!found && getline(&line, &capacity, file) > 0) {
        const char *key = line + strspn(line, " \t");

        found = strncmp(key, parameter, length) == 0 &&
                key[length + strspn(key + length, " \t")] == '=';
    }
    free(line);
    fclose(file);
    return found;
}

static bool set_by_user(const char *name)
{
    size_t prefix = strlen(MCA_PREFIX);

    return getenv(name) != NULL ||
           (strncmp(name, MCA_PREFIX, prefix) == 0 && in_user_mca_file(name + prefix));
}

static bool decided_by_user(const setting_t *setting)
{
    for (size_t i = 0; i < MAX_RIVALS && setting->rivals[i] != NULL; i++) {
        if (set_by_user(setting->rivals[i])) {
            return true;
        }
    }
    return set_by_user(setting->name);
}

static void select_ucx(void)
{
    bool decided[SETTING_COUNT];

    /* Look first, so that none of our own settings is taken for the user's. */
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        decided[i] = decided_by_user(&settings[i]);
    }
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        if (!decided[i]) {
            set_variable(settings[i].name, settings[i].value);
        }
    }
}

/* The library is found relative to this program, so that an installation can be moved. */
static char *find_library(void)
{
    static const char *const folders[] = {".libs" /* in a build tree */, LIBDIR_FROM_BINDIR};
    char *self                         = realpath("/proc/self/exe", NULL);
    char *library                      = NULL;
    char folder[2 * PATH_MAX];

    if (self == NULL) {
        fail(EXIT_OWN_FAILURE, "cannot read /proc/self/exe (is /proc mounted?): %s",
             strerror(errno));
    }
    *strrchr(self, '/') = '\0';
    for (size_t i = 0; library == NULL && i < sizeof(folders) / sizeof(folders[0]); i++) {
        snprintf(folder, sizeof(folder), "%s/%s", self, folders[i]);
        char *real = realpath(folder, NULL);
        if (real != NULL && asprintf(&library, "%s/" LIBRARY_NAME, real) < 0) {
            fail(EXIT_OWN_FAILURE, "out of memory");
        }
        if (library != NULL && access(library, R_OK) != 0) {
            free(library);
            library = NULL;
        }
        free(real);
    }
    free(self);
    if (library == NULL) {
        fail(EXIT_OWN_FAILURE,
             "cannot read %s/" LIBRARY_NAME ": move the whole installation, or link to this "
             "program instead of copying it",
             folder);
    }
    return library;
}

/* Preloading wins over an RPATH, which LD_LIBRARY_PATH does not. What the user preloads stays in
 * front, where a sanitizer or a profiler has to be. */
static void preload(const char *library)
{
    const char *before = getenv("LD_PRELOAD");
    char *list;

    if (strpbrk(library, " :") != NULL) {
        fail(EXIT_OWN_FAILURE,
             "cannot preload '%s': install under a path without a space or a colon", library);
    }
    if (before == NULL) {
        before = "";
    }
    if (asprintf(&list, "%s%s%s", before, *before == '\0' ? "" : ":", library) < 0) {
        fail(EXIT_OWN_FAILURE, "out of memory");
    }
    set_variable("LD_PRELOAD", list);
    free(list);
}

static void warn_if_launcher(const char *program)
{
    static const char *const launchers[] = {"mpirun", "mpiexec", "oshrun", "shmemrun", "srun"};
    const char *name                     = basename(program);

    for (size_t i = 0; i < sizeof(launchers) / sizeof(launchers[0]); i++) {
        size_t length = strlen(launchers[i]);

        if (strncmp(name, launchers[i], length) == 0 &&
            (name[length] == '\0' || name[length] == '.')) {
            fprintf(stderr,
                    "laneway-run: ranks on other hosts may miss the library; "
                    "write '%s ... laneway-run PROGRAM' instead\n",
                    name);
        }
    }
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"verbose", no_argument, NULL, 'v'},
                                            {"env", no_argument, NULL, 'e'},
                                            {"version", no_argument, NULL, 'V'},
                                            {"help", no_argument, NULL, 'h'},
                                            {NULL, 0, NULL, 0}};
    bool verbose                         = false;
    int option;

    while ((option = getopt_long(argc, argv, "+vh", options, NULL)) != -1) {
        switch (option) {
        case 'v':
            verbose = true;
            break;
        case 'e':
            print_only = true;
            break;
        case 'V':
            printf("Laneway %s (%s)\n", LANEWAY_VERSION, LANEWAY_GIT_REVISION);
            return EXIT_SUCCESS;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        default:
            fputs(usage, stderr);
            return EXIT_OWN_FAILURE;
        }
    }
    if (print_only != (optind == argc)) {
        fail(EXIT_OWN_FAILURE, "%s; see --help",
             print_only ? "--env takes no program" : "no program given");
    }

    char *library = find_library();
    preload(library);
    free(library);
    select_ucx();
    if (verbose) {
        set_variable("UCX_LANEWAY_REPORT", "y");
    }
    if (print_only) {
        return EXIT_SUCCESS;
    }

    warn_if_launcher(argv[optind]);
    /* Open MPI's launcher looks for a program in the working directory too, and job scripts rely
     * on it. */
    execvp(argv[optind], argv + optind);
    if (errno == ENOENT && getenv("OMPI_COMM_WORLD_RANK") != NULL) {
        execv(argv[optind], argv + optind);
    }
    fail(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run '%s': %s", argv[optind],
         strerror(errno));
}
