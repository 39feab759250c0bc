/* The variables that make an MPI choose UCX. The environment would override Open MPI's parameter
 * files, so those are read here, and what they decide is left alone. */
#include "run.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define MCA_PREFIX    "OMPI_MCA_"
#define SYSTEM_FILE   "openmpi-mca-params.conf"
#define BLANKS        " \t\r\n"
#define BOM           "\xef\xbb\xbf"
#define MAX_RIVALS    4
#define MAX_ANCESTORS 4 /* a launcher may start us through a script or two */

typedef struct {
    const char *name;
    const char *value;
    const char *rivals[MAX_RIVALS]; /* other names by which a user decides the same thing */
} setting_t;

static const setting_t settings[] = {
    {MCA_PREFIX "pml", "ucx", {NULL}},
    {MCA_PREFIX "spml", "ucx", {NULL}},
    /* sm keeps the windows that MPI allocates on one host: their locks then need no progress. */
    {MCA_PREFIX "osc", "ucx,sm", {NULL}},
    /* Otherwise Open MPI declines UCX on anything but a Mellanox device. */
    {MCA_PREFIX "opal_common_ucx_tls",
     "any",
     {MCA_PREFIX "pml_ucx_tls", MCA_PREFIX "osc_ucx_tls", MCA_PREFIX "spml_ucx_tls"}},
    {MCA_PREFIX "opal_common_ucx_devices",
     "any",
     {MCA_PREFIX "pml_ucx_devices", MCA_PREFIX "osc_ucx_devices", MCA_PREFIX "spml_ucx_devices"}},
    /* A PE that spins on a static variable would never serve a put or a get that came as a message.
     */
    {"OSHMEM_UCX_ZCOPY_THRESH", "0", {"UCX_ZCOPY_THRESH"}},
    {"MPIR_CVAR_CH4_NETMOD", "ucx", {"MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"}},
};

/* What a file of `name = value` or `--mca name value` lines last says, for the caller to free. */
static char *read_parameter(const char *path, const char *parameter)
{
    FILE *file      = path == NULL ? NULL : fopen(path, "re");
    char *found     = NULL;
    char *line      = NULL;
    size_t capacity = 0;

    while (file != NULL && getline(&line, &capacity, file) > 0) {
        char *rest  = line + (strncmp(line, BOM, strlen(BOM)) == 0 ? strlen(BOM) : 0);
        bool is_key = true;

        rest[strcspn(rest, "#")] = '\0';
        for (char *word; (word = strtok_r(rest, BLANKS "=", &rest)) != NULL;) {
            if (is_key && strcmp(word, parameter) == 0) {
                free(found);
                found = format_text("%s", rest + strspn(rest, BLANKS "=\"'"));
                found[strcspn(found, "\r\n\"'")] = '\0';
                break;
            }
            is_key = strcmp(word, "-mca") == 0 || strcmp(word, "--mca") == 0;
        }
    }
    free(line);
    if (file != NULL) {
        fclose(file);
    }
    return found;
}

static char *existing(char *path)
{
    if (access(path, R_OK) != 0) {
        free(path);
        return NULL;
    }
    return path;
}

static char *system_file_under(const char *prefix)
{
    struct utsname host;

    if (strcmp(prefix, "/usr") == 0) { /* Debian */
        return existing(format_text("/etc/openmpi/" SYSTEM_FILE));
    }
    if (strcmp(prefix, "/usr/lib64/openmpi") == 0 && uname(&host) == 0) { /* Red Hat */
        return existing(format_text("/etc/openmpi-%s/" SYSTEM_FILE, host.machine));
    }
    return existing(format_text("%s/etc/" SYSTEM_FILE, prefix));
}

/* Of the Open MPI that this is a tool of, if it is one. */
static char *system_file_beside(const char *program)
{
    static const char *const tools[] = {"orterun", "orted",   "prte",
                                        "prted",   "prterun", "ompi_info"};
    char *path                       = program == NULL ? NULL : realpath(program, NULL);
    char *file                       = NULL;

    for (size_t i = 0; path != NULL && i < COUNT_OF(tools); i++) {
        char *name = strrchr(path, '/');
        if (name - path >= 4 && strncmp(name - 4, "/bin", 4) == 0 &&
            strcmp(name + 1, tools[i]) == 0) {
            name[-4] = '\0';
            file     = system_file_under(path);
            break;
        }
    }
    free(path);
    return file;
}

static long parent_of(long process)
{
    char *path   = format_text("/proc/%ld/status", process);
    char *parent = read_parameter(path, "PPid:");
    long number  = parent == NULL ? 0 : strtol(parent, NULL, 10);

    free(parent);
    free(path);
    return number;
}

/* The Open MPI in use is the one that started us; under srun, the one on the path. */
static char *find_system_file(void)
{
    const char *folder = getenv("OPAL_SYSCONFDIR");
    const char *prefix = getenv("OPAL_PREFIX");
    char *file         = folder != NULL   ? existing(format_text("%s/" SYSTEM_FILE, folder))
                         : prefix != NULL ? system_file_under(prefix)
                                          : NULL;
    long process       = getppid();

    for (int i = 0; file == NULL && process > 0 && i < MAX_ANCESTORS; i++) {
        char *program = format_text("/proc/%ld/exe", process);
        file          = system_file_beside(program);
        process       = parent_of(process);
        free(program);
    }
    if (file == NULL) {
        char *program = find_program("ompi_info");
        file          = system_file_beside(program);
        free(program);
    }
    return file;
}

static bool excludes_ucx(const char *value)
{
    const char *ucx = value != NULL && *value == '^' ? strstr(value, "ucx") : NULL;

    return ucx != NULL && strchr("^, ", ucx[-1]) != NULL && strchr(", \t", ucx[3]) != NULL;
}

static bool is_in_files(const char *list, const char *parameter)
{
    char *paths = format_text("%s", list == NULL ? "" : list);
    char *rest  = paths;
    char *value = NULL;

    for (const char *path; value == NULL && (path = strtok_r(rest, ",:", &rest)) != NULL;) {
        value = read_parameter(path, parameter);
    }
    bool is_found = value != NULL;
    free(value);
    free(paths);
    return is_found;
}

static bool is_in_user_files(const char *parameter)
{
    static const char *const lists[] = {
        MCA_PREFIX "mca_base_param_files", MCA_PREFIX "mca_param_files",
        MCA_PREFIX "mca_base_param_file_prefix", MCA_PREFIX "mca_base_envar_file_prefix"};
    const char *home = getenv("HOME");
    char *path       = format_text("%s/.openmpi/mca-params.conf", home == NULL ? "" : home);
    char *value      = read_parameter(path, parameter);
    bool is_found    = value != NULL;

    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        is_found |= is_in_files(getenv(lists[i]), parameter);
    }
    free(value);
    free(path);
    return is_found;
}

/* Distributions switch UCX off in the system's file, which Open MPI 5's launcher copies into the
 * environment. That alone is overridden. */
static bool is_decided(const char *name, const char *system_file)
{
    const char *given = getenv(name);

    if (strncmp(name, MCA_PREFIX, strlen(MCA_PREFIX)) != 0) {
        return given != NULL;
    }
    const char *parameter = name + strlen(MCA_PREFIX);
    char *site            = read_parameter(system_file, parameter);
    bool is_exclusion     = excludes_ucx(site);
    bool is_copy          = is_exclusion && given != NULL && strcmp(given, site) == 0 &&
                   getenv("PRTE_LAUNCHED") != NULL;
    bool result = (given != NULL && !is_copy) || (site != NULL && !is_exclusion) ||
                  is_in_user_files(parameter);

    free(site);
    return result;
}

void select_ucx(void)
{
    char *system_file = find_system_file();
    bool decided[COUNT_OF(settings)];

    /* Look first, so that none of our own settings is taken for the user's. */
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        decided[i] = is_decided(settings[i].name, system_file);
        for (size_t j = 0; j < MAX_RIVALS && settings[i].rivals[j] != NULL; j++) {
            decided[i] |= is_decided(settings[i].rivals[j], system_file);
        }
    }
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        if (!decided[i]) {
            set_variable(settings[i].name, settings[i].value);
        }
    }
    free(system_file);
}
