/* laneway-run: starts one rank of an MPI or SHMEM program on our libucp.
 *
 * It only edits the environment and then becomes the program, so that the launcher's signals,
 * descriptors and exit status need no relay. It is not a shell script because shells drop variables
 * whose names they dislike, such as the exported functions of a module system. */
#include "run.h"

#include "build_info.h"

#include <dlfcn.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LIBRARY_NAME "libucp.so.0"
#define SPAWN_NAME   "liblaneway-spawn.so"

static const char usage[] =
    "Usage: laneway-run [-v] PROGRAM [ARGUMENT...]\n"
    "       laneway-run [-v] --env\n"
    "       laneway-run --check PROGRAM [LIBRARY...]\n"
    "Runs one rank of an MPI or SHMEM program on Laneway:  mpirun -n 2 laneway-run ./app\n"
    "\n"
    "  -v, --verbose  at exit, say which library and transports served the rank\n"
    "      --env      print the variables that would be set, and run nothing\n"
    "      --check    say whether PROGRAM would run without stock UCX, and what is missing\n"
    "      --version  print the version\n"
    "  -h, --help     print this text\n";

static bool print_only;

void fail(int status, const char *format, ...)
{
    char message[2 * PATH_MAX];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    fprintf(stderr, "laneway-run: %s\n", message);
    exit(status);
}

void set_variable(const char *name, const char *value)
{
    if (print_only) {
        printf("%s=%s\n", name, value);
    } else if (setenv(name, value, 1) != 0) {
        fail(EXIT_OWN_FAILURE, "cannot set %s: %s", name, strerror(errno));
    }
}

char *format_text(const char *format, ...)
{
    va_list args;
    char *text;

    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    if (length < 0) {
        fail(EXIT_OWN_FAILURE, "out of memory");
    }
    return text;
}

char *find_program(const char *name)
{
    const char *rest = getenv("PATH");
    struct stat status;

    while (rest != NULL && strchr(name, '/') == NULL) {
        int length = (int)strcspn(rest, ":");
        char *path = format_text("%.*s%s/%s", length, rest, length == 0 ? "." : "", name);
        if (access(path, X_OK) == 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode)) {
            return path;
        }
        free(path);
        rest = rest[length] == ':' ? rest + length + 1 : NULL;
    }
    return strchr(name, '/') != NULL && access(name, F_OK) == 0 ? format_text("%s", name) : NULL;
}

static bool has_file(const char *folder, const char *name)
{
    char *path    = format_text("%s/%s", folder, name);
    bool is_there = access(path, R_OK) == 0;

    free(path);
    return is_there;
}

/* The libraries are found relative to this program, so that an installation can be moved. */
static char *find_library_folder(const char *self)
{
    static const char *const folders[] = {".libs" /* in a build tree */, LIBDIR_FROM_BINDIR};
    int length                         = (int)(strrchr(self, '/') - self);

    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        char *folder = format_text("%.*s/%s", length, self, folders[i]);
        char *real   = realpath(folder, NULL);
        free(folder);
        if (real != NULL && has_file(real, LIBRARY_NAME)) {
            return real;
        }
        free(real);
    }
    fail(EXIT_OWN_FAILURE,
         "cannot read %.*s/" LIBDIR_FROM_BINDIR "/" LIBRARY_NAME
         ": move the whole installation, or link to this program instead of copying it",
         length, self);
}

/* Frees `list`, and returns it with the file at its end, unless that is in it already. */
static char *append_path(char *list, const char *folder, const char *name)
{
    char *fenced_list = format_text(":%s:", list);
    char *fenced_path = format_text(":%s/%s:", folder, name);
    bool is_wanted    = strstr(fenced_list, fenced_path) == NULL && has_file(folder, name);
    char *result      = is_wanted
                            ? format_text("%s%s%s/%s", list, *list == '\0' ? "" : ":", folder, name)
                            : format_text("%s", list);

    free(fenced_path);
    free(fenced_list);
    free(list);
    return result;
}

static char *copy_variable(const char *name)
{
    const char *value = getenv(name);

    return format_text("%s", value == NULL ? "" : value);
}

/* Preloading wins over an RPATH, which LD_LIBRARY_PATH does not. What the user preloads stays in
 * front, where a sanitizer or a profiler has to be. */
static void preload(const char *folder)
{
    if (strpbrk(folder, " :") != NULL) {
        fail(EXIT_OWN_FAILURE,
             "cannot preload '%s/" LIBRARY_NAME
             "': install under a path without a space or a colon",
             folder);
    }
    char *list = append_path(copy_variable("LD_PRELOAD"), folder, LIBRARY_NAME);
    list       = append_path(list, folder, SPAWN_NAME);
    set_variable("LD_PRELOAD", list);
    free(list);
}

/* UCX's other three libraries are ours only on a host that has none: stock's modules, which a
 * client may load, work with no libucs but their own. */
static void supply_other_libraries(const char *folder)
{
    /* Asked not to load it, the loader still complains if there is no such file. */
    if (dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD) == NULL && dlerror() != NULL &&
        has_file(folder, "laneway")) {
        char *list = append_path(copy_variable("LD_LIBRARY_PATH"), folder, "laneway");
        set_variable("LD_LIBRARY_PATH", list);
        free(list);
    }
}

static void warn_if_launcher(const char *program)
{
    static const char *const launchers[] = {"mpirun", "mpiexec", "oshrun", "shmemrun", "srun"};
    const char *name                     = basename(program);

    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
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
    static const struct option options[] = {
        {"verbose", no_argument, NULL, 'v'}, {"env", no_argument, NULL, 'e'},
        {"check", no_argument, NULL, 'c'},   {"version", no_argument, NULL, 'V'},
        {"help", no_argument, NULL, 'h'},    {NULL, 0, NULL, 0}};
    bool verbose = false;
    bool checks  = false;
    char self[PATH_MAX];
    int option;

    while ((option = getopt_long(argc, argv, "+vh", options, NULL)) != -1) {
        switch (option) {
        case 'v':
            verbose = true;
            break;
        case 'e':
            print_only = true;
            break;
        case 'c':
            checks = true;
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

    if (realpath("/proc/self/exe", self) == NULL) {
        fail(EXIT_OWN_FAILURE, "cannot read /proc/self/exe (is /proc mounted?): %s",
             strerror(errno));
    }
    char *folder = find_library_folder(self);
    if (checks && !print_only) {
        int status = check_programs(folder, argv + optind);
        free(folder);
        return status;
    }
    preload(folder);
    supply_other_libraries(folder);
    free(folder);
    set_variable("LANEWAY_RUN", self);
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
