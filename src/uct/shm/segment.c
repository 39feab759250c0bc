#include "segment.h"

#include <ucs/host/sys.h>

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#define UCT_SHM_PATH_MAX 48

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

static void *uct_shm_mapped(void *base)
{
    return base == MAP_FAILED ? NULL : base;
}

static void *uct_shm_sysv_create(void *fixed, size_t length, uct_shm_name_t *name)
{
    struct shmid_ds state = {0};
    int id                = shmget(IPC_PRIVATE, length, IPC_CREAT | SHM_NORESERVE | 0600);

    if (id < 0) {
        return NULL;
    }
    void *base = uct_shm_mapped(shmat(id, fixed, fixed != NULL ? SHM_REMAP : 0));
    int error  = errno;
    shmctl(id, IPC_RMID, NULL);
    shmctl(id, IPC_STAT, &state);
    *name = (uct_shm_name_t){(uint32_t)id, (uint32_t)state.shm_ctime, 0,
                             ucs_namespace_id(UCS_NAMESPACE_IPC)};
    errno = error;
    return base;
}

static void *uct_shm_memfd_create(void *fixed, size_t length, uct_shm_name_t *name)
{
    struct stat state;
    void *base = NULL;
    int fd;

    while ((fd = memfd_create("laneway", MFD_CLOEXEC)) < 0) {
        if (!ucs_fd_limit_raise()) {
            return NULL;
        }
    }
    if (fchmod(fd, 0600) == 0 && ftruncate(fd, (off_t)length) == 0 && fstat(fd, &state) == 0) {
        base = uct_shm_mapped(mmap(fixed, length, PROT_READ | PROT_WRITE,
                                   MAP_SHARED | (fixed != NULL ? MAP_FIXED : 0), fd, 0));
    }
    if (base == NULL) {
        int error = errno;
        close(fd);
        errno = error;
        return NULL;
    }
    *name = (uct_shm_name_t){(uint32_t)fd, (uint32_t)state.st_ino, (uint32_t)getpid(),
                             ucs_namespace_id(UCS_NAMESPACE_PID)};
    return base;
}

/* Closes the descriptor. */
static void *uct_shm_map_file(int fd, size_t length)
{
    struct stat file;
    void *base = NULL;

    errno = ENOENT;
    if (fstat(fd, &file) == 0 && (size_t)file.st_size == length) {
        base = uct_shm_mapped(mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    }
    int error = errno;
    close(fd);
    errno = error;
    return base;
}

static void *uct_shm_named_create(size_t length, uct_shm_name_t *name)
{
    int fd = uct_shm_file_create(name);

    if (fd < 0) {
        return NULL;
    }
    bool is_sized = ftruncate(fd, (off_t)length) == 0;
    void *base    = uct_shm_map_file(fd, is_sized ? length : SIZE_MAX);
    if (base == NULL) {
        uct_shm_file_remove(name);
    }
    return base;
}

void *uct_shm_segment_create(uct_shm_kind_t kind, void *fixed, size_t length, uct_shm_name_t *name)
{
    return kind == UCT_SHM_SYSV    ? uct_shm_sysv_create(fixed, length, name)
           : kind == UCT_SHM_MEMFD ? uct_shm_memfd_create(fixed, length, name)
                                   : uct_shm_named_create(length, name);
}

/* Before Linux 5.14 there is no way to ask. */
bool uct_shm_segment_reserve(const uct_shm_name_t *name, void *address, size_t length)
{
    if (uct_shm_name_kind(name) != UCT_SHM_FILE) {
        return true;
    }
    size_t skew = (uintptr_t)address % ucs_page_size();
    if (madvise((char *)address - skew, length + skew, MADV_POPULATE_WRITE) == 0 ||
        errno == EINVAL) {
        return true;
    }
    errno = ENOSPC;
    return false;
}

void uct_shm_segment_withdraw(const uct_shm_name_t *name)
{
    if (uct_shm_name_kind(name) == UCT_SHM_MEMFD) {
        close((int)name->id);
    } else if (uct_shm_name_kind(name) == UCT_SHM_FILE) {
        uct_shm_file_remove(name);
    }
}

static const char *uct_shm_memfd_path(const uct_shm_name_t *name, char *path)
{
    snprintf(path, UCT_SHM_PATH_MAX, "/proc/%u/fd/%u", name->pid, name->id);
    return path;
}

/* 0, with errno set, if there is no such segment. */
static size_t uct_shm_segment_size(const uct_shm_name_t *name)
{
    char path[UCT_SHM_PATH_MAX];
    struct shmid_ds segment;
    struct stat file;

    errno = ENOENT;
    if (name->pid == 0) {
        bool found = shmctl((int)name->id, IPC_STAT, &segment) == 0 &&
                     (uint32_t)segment.shm_ctime == name->stamp;
        return found ? segment.shm_segsz : 0;
    }
    bool found = stat(uct_shm_memfd_path(name, path), &file) == 0 &&
                 (uint32_t)file.st_ino == name->stamp && S_ISREG(file.st_mode) &&
                 file.st_nlink == 0;
    return found ? (size_t)file.st_size : 0;
}

void *uct_shm_segment_attach(const uct_shm_name_t *name, size_t length)
{
    char path[UCT_SHM_PATH_MAX];
    int fd;

    if (uct_shm_name_kind(name) == UCT_SHM_FILE) {
        fd = uct_shm_file_open(name);
        return fd < 0 ? NULL : uct_shm_map_file(fd, length);
    }
    if (length == 0 || uct_shm_segment_size(name) != length) {
        return NULL;
    }
    if (name->pid == 0) {
        return uct_shm_mapped(shmat((int)name->id, NULL, 0));
    }
    while ((fd = open(uct_shm_memfd_path(name, path), O_RDWR | O_CLOEXEC)) < 0) {
        if (!ucs_fd_limit_raise()) {
            return NULL;
        }
    }
    return uct_shm_map_file(fd, length);
}

/* A process that has turned undumpable hides its descriptors, and so does a zombie. */
static bool uct_shm_process_is_running(uint32_t pid)
{
    char text[UCT_SHM_PATH_MAX] = "";

    snprintf(text, sizeof(text), "/proc/%u/statm", pid);
    int fd       = open(text, O_RDONLY | O_CLOEXEC);
    bool is_live = fd >= 0 ? read(fd, text, 1) == 1 && text[0] != '0' : errno == EMFILE;
    if (fd >= 0) {
        close(fd);
    }
    return is_live;
}

bool uct_shm_segment_exists(const uct_shm_name_t *name)
{
    if (uct_shm_name_kind(name) == UCT_SHM_FILE) {
        return uct_shm_file_has_owner(name);
    }
    return uct_shm_segment_size(name) != 0 ||
           (name->pid != 0 && errno == EACCES && uct_shm_process_is_running(name->pid));
}
