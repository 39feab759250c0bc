/* Whether a program would run with no stock UCX: every name that it, its libraries and their
 * plug-ins take from UCX must be in one of our four libraries. Nothing of the program is run. */
#include "elf_file.h"
#include "run.h"

#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const our_libraries[] = {"libucp.so.0", "libucs.so.0", "libuct.so.0",
                                            "libucm.so.0"};
static const char *const ucx_prefixes[]  = {"ucp_", "ucs_", "uct_", "ucm_", "void_class"};
static const char *const ucx_libraries[] = {"libucp.", "libucs.", "libuct.", "libucm.",
                                            "libucs_", "libuct_", "libucm_"};

/* Where clients keep what they load at run time, from the folder of their main library. */
static const struct {
    const char *library;
    const char *folder;
} plug_ins[] = {{"libopen-pal.", "openmpi"}, {"libopen-pal.", "openmpi/lib/openmpi3"},
                {"libucc.", "ucc"},          {"libnixl.", "plugins"},
                {"libfabric.", "libfabric"}, {"libna.", "na"}};

typedef struct {
    char **items;
    size_t count;
} names_t;

typedef struct {
    names_t offered; /* by our libraries */
    names_t files;   /* to look at */
    names_t absent;  /* libraries that the loader does not find */
    names_t missing; /* of the file in hand */
    bool uses_ucx;   /* the file in hand */
} check_t;

static bool has_name(const names_t *names, const char *name)
{
    for (size_t i = 0; i < names->count; i++) {
        if (strcmp(names->items[i], name) == 0) {
            return true;
        }
    }
    return false;
}

static void add_name(names_t *names, const char *name)
{
    if (has_name(names, name)) {
        return;
    }
    char **items = realloc(names->items, (names->count + 1) * sizeof(*items));
    if (items == NULL) {
        fail(EXIT_OWN_FAILURE, "out of memory");
    }
    names->items                 = items;
    names->items[names->count++] = format_text("%s", name);
}

static void clear_names(names_t *names)
{
    while (names->count > 0) {
        free(names->items[--names->count]);
    }
    free(names->items);
    names->items = NULL;
}

static bool starts_with_any(const char *name, const char *const *prefixes, size_t count)
{
    while (count-- > 0) {
        if (strncmp(name, prefixes[count], strlen(prefixes[count])) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_ucx_library(const char *path)
{
    return starts_with_any(basename(path), ucx_libraries, COUNT_OF(ucx_libraries));
}

static void note_offer(elf_name_kind_t kind, const char *name, void *arg)
{
    if (kind == ELF_EXPORT) {
        add_name(arg, name);
    }
}

static void note_need(elf_name_kind_t kind, const char *name, void *arg)
{
    check_t *check = arg;

    if (kind == ELF_NEEDED
            ? is_ucx_library(name)
            : kind == ELF_IMPORT && starts_with_any(name, ucx_prefixes, COUNT_OF(ucx_prefixes))) {
        check->uses_ucx |= kind == ELF_NEEDED || has_name(&check->offered, name);
        if (!has_name(&check->offered, name)) {
            add_name(&check->missing, name);
        }
    }
}

static void add_file(check_t *check, const char *path)
{
    char *real = realpath(path, NULL);

    if (real != NULL && !is_ucx_library(real)) {
        add_name(&check->files, real);
    }
    free(real);
}

static void add_plug_ins(check_t *check, const char *library)
{
    const char *name = basename(library);

    for (size_t i = 0; i < COUNT_OF(plug_ins); i++) {
        char *path  = format_text("%.*s%s", (int)(name - library), library, plug_ins[i].folder);
        DIR *folder = starts_with_any(name, &plug_ins[i].library, 1) ? opendir(path) : NULL;
        for (const struct dirent *entry; folder != NULL && (entry = readdir(folder)) != NULL;) {
            char *file = format_text("%s/%s", path, entry->d_name);
            if (strstr(entry->d_name, ".so") != NULL) {
                add_file(check, file);
            }
            free(file);
        }
        if (folder != NULL) {
            closedir(folder);
        }
        free(path);
    }
}

/* Our own loader lists them, since one that the program names might be anything. */
static pid_t start_listing(const char *path, const char *folder, int output)
{
    Dl_info loader;
    pid_t child = dladdr((void *)getauxval(AT_BASE), &loader) == 0 ? -1 : fork();

    if (child == 0) {
        const char *before = getenv("LD_LIBRARY_PATH");
        setenv("LD_LIBRARY_PATH",
               format_text("%s/laneway%s%s", folder, before != NULL ? ":" : "",
                           before != NULL ? before : ""),
               1);
        setenv("LD_TRACE_LOADED_OBJECTS", "1", 1);
        unsetenv("LD_PRELOAD");
        dup2(output, STDOUT_FILENO);
        execl(loader.dli_fname, loader.dli_fname, path, NULL);
        _exit(EXIT_CANNOT_RUN);
    }
    return child;
}

static void add_libraries(check_t *check, const char *path, const char *folder)
{
    char *line      = NULL;
    size_t capacity = 0;
    int ends[2];
    int status;
    pid_t child = pipe(ends) == 0 ? start_listing(path, folder, ends[1]) : -1;
    FILE *list  = child < 0 ? NULL : fdopen(ends[0], "r");

    if (list == NULL) {
        fail(EXIT_OWN_FAILURE, "cannot start the loader, to list the libraries of '%s'", path);
    }
    close(ends[1]);
    while (getline(&line, &capacity, list) >
           0) { /* [NAME =>] PATH (ADDRESS), or NAME => not found */
        char *name  = line + strspn(line, "\t ");
        char *arrow = strstr(name, " => ");
        char *end   = strrchr(name, '(');
        if (arrow != NULL && strcmp(arrow, " => not found\n") == 0) {
            *arrow = '\0';
            if (!is_ucx_library(name)) {
                add_name(&check->absent, name);
            }
        } else if (end != NULL && end > name) {
            end[-1] = '\0';
            add_file(check, arrow != NULL ? arrow + strlen(" => ") : name);
        }
    }
    free(line);
    fclose(list);
    if (waitpid(child, &status, 0) < 0 || status != 0) {
        fail(EXIT_CANNOT_RUN, "the loader cannot list the libraries of '%s'", path);
    }
}

static void add_program(check_t *check, const char *name, const char *folder)
{
    char *found = find_program(name);
    char *path  = realpath(found != NULL ? found : name, NULL);

    if (path == NULL) {
        fail(EXIT_NOT_FOUND, "cannot find '%s'", name);
    }
    if (!elf_visit_names(path, note_need, check)) {
        fail(EXIT_CANNOT_RUN,
             "'%s' is not a dynamically linked program or library: for a script, name the programs "
             "and modules that it loads",
             name);
    }
    add_file(check, path);
    add_libraries(check, path, folder);
    free(path);
    free(found);
}

static void print_names(const char *title, const names_t *names)
{
    printf("%s", title);
    for (size_t i = 0; i < names->count; i++) {
        printf(" %s", names->items[i]);
    }
    printf("\n");
}

int check_programs(const char *folder, char *const *names)
{
    check_t check   = {0};
    unsigned users  = 0;
    unsigned faults = 0;

    for (size_t i = 0; i < COUNT_OF(our_libraries); i++) {
        char *path = format_text("%s/%s", folder, our_libraries[i]);
        if (elf_visit_names(path, note_offer, &check.offered)) {
            add_name(&check.offered, our_libraries[i]);
        }
        free(path);
    }
    for (char *const *name = names; *name != NULL; name++) {
        add_program(&check, *name, folder);
    }
    for (size_t i = 0; i < check.files.count; i++) {
        const char *path = check.files.items[i];
        clear_names(&check.missing);
        check.uses_ucx = false;
        elf_visit_names(path, note_need, &check);
        add_plug_ins(&check, path);
        if (check.uses_ucx) {
            printf("%s", path);
            print_names(check.missing.count == 0 ? ": served" : ": missing", &check.missing);
            users++;
            faults += check.missing.count > 0;
        }
    }
    if (check.absent.count > 0) {
        print_names("not found, and so not checked:", &check.absent);
    }
    printf("%s %s\n", names[0],
           faults > 0               ? "needs stock UCX"
           : check.absent.count > 0 ? "lacks other libraries: set LD_LIBRARY_PATH as for a run"
           : users > 0              ? "would run without stock UCX"
                                    : "links to no UCX: name any module that it loads, too");
    int status = faults > 0 || check.absent.count > 0 ? EXIT_FAILURE : EXIT_SUCCESS;
    clear_names(&check.offered);
    clear_names(&check.files);
    clear_names(&check.absent);
    clear_names(&check.missing);
    return status;
}
