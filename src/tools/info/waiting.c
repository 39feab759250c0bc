/* ucx_info --waiting: the lists that another process's workers keep of their long waits. */
#include "info.h"

#include <tools/common/tool.h>

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static bool info_print_list(int folder, const char *name)
{
    static const char wanted[] = "/memfd:laneway-waiting ";
    char text[4096];
    ssize_t length = readlinkat(folder, name, text, sizeof(wanted) - 1);
    int fd         = length == sizeof(wanted) - 1 && memcmp(text, wanted, (size_t)length) == 0
                         ? openat(folder, name, O_RDONLY)
                         : -1;

    if (fd < 0) {
        return false;
    }
    while ((length = read(fd, text, sizeof(text))) > 0) {
        fwrite(text, 1, (size_t)length, stdout);
    }
    close(fd);
    return true;
}

int info_print_waiting(unsigned pid)
{
    char path[64];
    bool has_any = false;

    snprintf(path, sizeof(path), "/proc/%u/fd", pid);
    DIR *descriptors = opendir(path);
    if (descriptors == NULL) {
        fprintf(stderr, "ucx_info: cannot look into process %u: %m\n", pid);
        return 2;
    }
    for (const struct dirent *entry; (entry = readdir(descriptors)) != NULL;) {
        has_any |= info_print_list(dirfd(descriptors), entry->d_name);
    }
    closedir(descriptors);
    if (!has_any) {
        printf("process %u lists no operation that has waited 10 s; only a worker that makes "
               "progress calls keeps the list\n",
               pid);
    }
    tool_flush();
    return has_any;
}
