/* Segments as files in UCX_POSIX_DIR. The owner holds a lock on its file for as long as it lives.
 */
#include "segment.h"

#include <ucs/debug/log.h>
#include <ucs/host/random.h>
#include <ucs/host/sys.h>
#include <ucs/sys/hashing.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define UCT_SHM_FILE_PREFIX "laneway-inbox-"
#define UCT_SHM_FILE_PATH   (PATH_MAX + 64)

static pthread_mutex_t uct_shm_directory_lock = PTHREAD_MUTEX_INITIALIZER;
static char uct_shm_directory[PATH_MAX];
static uint32_t uct_shm_directory_id; /* equal in every container that has it mounted */

static const char *uct_shm_file_path(const uct_shm_name_t *name, char *path)
{
    snprintf(path, UCT_SHM_FILE_PATH, "%s/" UCT_SHM_FILE_PREFIX "%08x-%u", uct_shm_directory,
             name->stamp, name->id);
    return path;
}

/* An empty file is one that its owner has yet to lock. */
static void uct_shm_directory_sweep(DIR *directory)
{
    struct stat file;

    for (struct dirent *entry; (entry = readdir(directory)) != NULL;) {
        if (strncmp(entry->d_name, UCT_SHM_FILE_PREFIX, strlen(UCT_SHM_FILE_PREFIX)) != 0) {
            continue;
        }
        int fd = openat(dirfd(directory), entry->d_name, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
        if (fd < 0) {
            continue;
        }
        if (fstat(fd, &file) == 0 && file.st_uid == geteuid() && file.st_size > 0 &&
            flock(fd, LOCK_SH | LOCK_NB) == 0) {
            unlinkat(dirfd(directory), entry->d_name, 0);
        }
        close(fd);
    }
}

bool uct_shm_file_use_directory(const char *path)
{
    char absolute[PATH_MAX];
    DIR *directory = realpath(path, absolute) != NULL ? opendir(absolute) : NULL;
    struct stat state;

    if (directory == NULL) {
        ucs_warn_once("UCX_POSIX_DIR=%s is left unused: %s", path, strerror(errno));
        return false;
    }
    pthread_mutex_lock(&uct_shm_directory_lock);
    if (*uct_shm_directory == '\0' && fstat(dirfd(directory), &state) == 0) {
        memcpy(uct_shm_directory, absolute, sizeof(absolute));
        uct_shm_directory_id = (uint32_t)ucs_mix64(ucs_mix64(state.st_dev) + state.st_ino);
        uct_shm_directory_sweep(directory);
    }
    bool is_chosen = strcmp(uct_shm_directory, absolute) == 0;
    pthread_mutex_unlock(&uct_shm_directory_lock);
    closedir(directory);
    if (!is_chosen) {
        ucs_warn_once("UCX_POSIX_DIR=%s is left unused: give every context of a process the same",
                      path);
    }
    return is_chosen;
}

static int uct_shm_file_open_with(const uct_shm_name_t *name, int flags)
{
    char path[UCT_SHM_FILE_PATH];
    int fd;

    while ((fd = open(uct_shm_file_path(name, path), flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC,
                      0600)) < 0 &&
           ucs_fd_limit_raise()) {
    }
    return fd;
}

/* The lock lasts as long as the descriptor or a mapping made from it. */
int uct_shm_file_create(uct_shm_name_t *name)
{
    uint64_t number = ucs_random();

    *name  = (uct_shm_name_t){(uint32_t)number, (uint32_t)(number >> 32), UCT_SHM_PID_OF_FILE,
                              uct_shm_directory_id};
    int fd = uct_shm_file_open_with(name, O_CREAT | O_EXCL);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0) {
        close(fd);
        uct_shm_file_remove(name);
        return -1;
    }
    return fd;
}

int uct_shm_file_open(const uct_shm_name_t *name)
{
    return uct_shm_file_open_with(name, 0);
}

void uct_shm_file_remove(const uct_shm_name_t *name)
{
    char path[UCT_SHM_FILE_PATH];
    int error = errno;

    unlink(uct_shm_file_path(name, path));
    errno = error;
}

bool uct_shm_file_has_owner(const uct_shm_name_t *name)
{
    int fd = uct_shm_file_open(name);

    if (fd < 0) {
        return errno != ENOENT;
    }
    bool is_locked = flock(fd, LOCK_SH | LOCK_NB) != 0;
    close(fd);
    return is_locked;
}
