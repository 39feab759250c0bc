#include "file.h"

#include <ucs/debug/log.h>
#include <ucs/host/random.h>
#include <ucs/host/sys.h>
#include <ucs/sys/hashing.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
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
static uint32_t uct_shm_directory_id;

static const char *uct_shm_file_path(uint64_t id, char *path)
{
    snprintf(path, UCT_SHM_FILE_PATH, "%s/" UCT_SHM_FILE_PREFIX "%016" PRIx64, uct_shm_directory,
             id);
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

uint32_t uct_shm_file_directory_id(void)
{
    return uct_shm_directory_id;
}

static int uct_shm_file_open_with(uint64_t id, int flags)
{
    char path[UCT_SHM_FILE_PATH];
    int fd;

    while ((fd = open(uct_shm_file_path(id, path), flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600)) <
               0 &&
           ucs_fd_limit_raise()) {
    }
    return fd;
}

/* The lock lasts as long as the descriptor or a mapping made from it. */
int uct_shm_file_create(uint64_t *id)
{
    *id    = ucs_random() | 1;
    int fd = uct_shm_file_open_with(*id, O_CREAT | O_EXCL);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0) {
        close(fd);
        uct_shm_file_remove(*id);
        return -1;
    }
    return fd;
}

int uct_shm_file_open(uint64_t id)
{
    return uct_shm_file_open_with(id, 0);
}

void uct_shm_file_remove(uint64_t id)
{
    char path[UCT_SHM_FILE_PATH];
    int error = errno;

    unlink(uct_shm_file_path(id, path));
    errno = error;
}

bool uct_shm_file_has_owner(uint64_t id)
{
    int fd = uct_shm_file_open(id);

    if (fd < 0) {
        return errno != ENOENT;
    }
    bool is_locked = flock(fd, LOCK_SH | LOCK_NB) != 0;
    close(fd);
    return is_locked;
}
