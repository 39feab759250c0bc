/* Preloaded by laneway-run, to put it in front of the programs that a rank spawns. The launcher
 * starts those with its own environment, in which they would load stock UCX. */
#include "interpose.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MPICH_INFO_NULL 0x1c000000

typedef int spawn_t(const char *command, char **argv, int count, handle_t info, int root,
                    handle_t comm, void *children, int *errors);
typedef int spawn_multiple_t(int count, char **commands, char ***argvs, const int *counts,
                             const void *infos, int root, handle_t comm, void *children,
                             int *errors);

EXPORTED spawn_t MPI_Comm_spawn, PMPI_Comm_spawn;
EXPORTED spawn_multiple_t MPI_Comm_spawn_multiple, PMPI_Comm_spawn_multiple;

/* The path of laneway-run, or NULL on a rank whose commands mean nothing, and may be garbage. */
static char *launcher_for(int root, handle_t comm, const void *caller)
{
    int (*get_rank)(handle_t, int *) = find_in_mpi("PMPI_Comm_rank", caller);
    int rank                         = -1;

    return get_rank != NULL && get_rank(comm, &rank) == 0 && rank == root ? getenv("LANEWAY_RUN")
                                                                          : NULL;
}

/* The MPI should report that itself. With an info it may look elsewhere, or on another host. */
static bool is_missing(const char *command, handle_t info, const void *caller)
{
    handle_t open_mpi_null = (handle_t)dlsym(RTLD_DEFAULT, "ompi_mpi_info_null");
    const char *rest       = strchr(command, '/') == NULL ? getenv("PATH") : NULL;
    char path[PATH_MAX];

    if (open_mpi_null == 0) {
        open_mpi_null = (handle_t)find_in_mpi("ompi_mpi_info_null", caller);
    }
    if ((open_mpi_null != 0 ? info != open_mpi_null : (uint32_t)info != MPICH_INFO_NULL) ||
        access(command, X_OK) == 0) {
        return false;
    }
    while (rest != NULL) {
        int length = (int)strcspn(rest, ":");
        snprintf(path, sizeof(path), "%.*s/%s", length, rest, command);
        if (access(path, X_OK) == 0) {
            return false;
        }
        rest = rest[length] == ':' ? rest + length + 1 : NULL;
    }
    return true;
}

/* laneway-run's arguments, for the caller to free; or NULL. */
static char **wrap_arguments(const char *command, char **argv)
{
    const char *report = getenv("UCX_LANEWAY_REPORT");
    size_t count       = 0;

    while (argv != NULL && argv[count] != NULL) {
        count++;
    }
    char **wrapped = calloc(count + 3, sizeof(*wrapped));
    char **next    = wrapped;
    if (wrapped != NULL) {
        if (report != NULL && strcmp(report, "y") == 0) {
            *next++ = "-v";
        }
        *next++ = (char *)command;
        for (size_t i = 0; i < count; i++) {
            *next++ = argv[i];
        }
    }
    return wrapped;
}

static int spawn(const char *name, const void *caller, const char *command, char **argv, int count,
                 handle_t info, int root, handle_t comm, void *children, int *errors)
{
    spawn_t *real  = find_in_mpi(name, caller);
    char *launcher = launcher_for(root, comm, caller);
    char **wrapped = NULL;

    if (launcher != NULL && command != NULL && strcmp(command, launcher) != 0 &&
        !is_missing(command, info, caller) && (wrapped = wrap_arguments(command, argv)) != NULL) {
        command = launcher;
        argv    = wrapped;
    }
    int result =
        real == NULL ? MPI_FAILURE : real(command, argv, count, info, root, comm, children, errors);
    free(wrapped);
    return result;
}

static int spawn_multiple(const char *name, const void *caller, int count, char **commands,
                          char ***argvs, const int *counts, const void *infos, int root,
                          handle_t comm, void *children, int *errors)
{
    spawn_multiple_t *real = find_in_mpi(name, caller);
    char *launcher   = count > 0 && commands != NULL ? launcher_for(root, comm, caller) : NULL;
    char **launchers = launcher == NULL ? NULL : calloc(count, sizeof(*launchers));
    char ***wrapped  = launcher == NULL ? NULL : calloc(count, sizeof(*wrapped));
    int done         = 0;

    while (launchers != NULL && wrapped != NULL && done < count && commands[done] != NULL &&
           strcmp(commands[done], launcher) != 0 &&
           (wrapped[done] = wrap_arguments(commands[done], argvs == NULL ? NULL : argvs[done]))) {
        launchers[done++] = launcher;
    }
    if (done > 0 && done == count) {
        commands = launchers;
        argvs    = wrapped;
    }
    int result = real == NULL
                     ? MPI_FAILURE
                     : real(count, commands, argvs, counts, infos, root, comm, children, errors);
    while (done > 0) {
        free(wrapped[--done]);
    }
    free(wrapped);
    free(launchers);
    return result;
}

/* Fortran's bindings and profilers call the names with a P. */
int MPI_Comm_spawn(const char *command, char **argv, int count, handle_t info, int root,
                   handle_t comm, void *children, int *errors)
{
    return spawn(__func__, __builtin_return_address(0), command, argv, count, info, root, comm,
                 children, errors);
}

int PMPI_Comm_spawn(const char *command, char **argv, int count, handle_t info, int root,
                    handle_t comm, void *children, int *errors)
{
    return spawn(__func__, __builtin_return_address(0), command, argv, count, info, root, comm,
                 children, errors);
}

int MPI_Comm_spawn_multiple(int count, char **commands, char ***argvs, const int *counts,
                            const void *infos, int root, handle_t comm, void *children, int *errors)
{
    return spawn_multiple(__func__, __builtin_return_address(0), count, commands, argvs, counts,
                          infos, root, comm, children, errors);
}

int PMPI_Comm_spawn_multiple(int count, char **commands, char ***argvs, const int *counts,
                             const void *infos, int root, handle_t comm, void *children,
                             int *errors)
{
    return spawn_multiple(__func__, __builtin_return_address(0), count, commands, argvs, counts,
                          infos, root, comm, children, errors);
}
