#include "segment.h"

#include "file.h"

#include <ucs/host/sys.h>

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#define UCT_SHM_PATH_MAX 48

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* The id of a memfd. The inode tells it from a later one with the same descriptor. */
typedef union {
    struct {
        uint64_t pid : 22, fd : 20, inode : 22;
    };
    uint64_t id;
} uct_shm_memfd_t;

static unsigned uct_shm_memfds; /* that this process holds */

static void *uct_shm_mapped(void *base)
{
    return base == MAP_FAILED ? NULL : base;
}

static void uct_shm_close(int fd)
{
    int error = errno;

    close(fd);
    errno = error;
}

static uint64_t uct_shm_sysv_id(int id, const struct shmid_ds *state)
{
    return ((uint64_t)state->shm_ctime << 1 | 1) << 32 | (uint32_t)id;
}

static uct_shm_memfd_t uct_shm_memfd_id(pid_t pid, int fd, const struct stat *file)
{
    return (uct_shm_memfd_t){.pid = pid, .fd = fd, .inode = file->st_ino};
}

static void *uct_shm_sysv_create(size_t length, uct_shm_name_t *name)
{
    struct shmid_ds state = {0};
    int id                = shmget(IPC_PRIVATE, length, IPC_CREAT | SHM_NORESERVE | 0600);

    if (id < 0) {
        return NULL;
    }
    void *base = uct_shm_mapped(shmat(id, NULL, 0));
    int error  = errno;
    shmctl(id, IPC_RMID, NULL);
    shmctl(id, IPC_STAT, &state);
    name->id         = uct_shm_sysv_id(id, &state);
    name->name_space = ucs_namespace_id(UCS_NAMESPACE_IPC);
    errno            = error;
    return base;
}

static void *uct_shm_size_and_map(int fd, size_t length)
{
    struct rlimit limit;

    /* Past that limit, ftruncate would raise SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && length > limit.rlim_cur) {
        errno = EFBIG;
        return NULL;
    }
    if (fchmod(fd, 0600) != 0 || ftruncate(fd, (off_t)length) != 0) {
        return NULL;
    }
    return uct_shm_mapped(mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
}

static void *uct_shm_memfd_create(size_t length, uct_shm_name_t *name)
{
    struct stat file;
    int fd;

    while ((fd = memfd_create("laneway", MFD_CLOEXEC)) < 0) {
        if (!ucs_fd_limit_raise()) {
            return NULL;
        }
    }
    errno      = EMFILE;
    void *base = fd >> 20 == 0 && fstat(fd, &file) == 0 ? uct_shm_size_and_map(fd, length) : NULL;
    if (base == NULL) {
        uct_shm_close(fd);
        return NULL;
    }
    name->id         = uct_shm_memfd_id(getpid(), fd, &file).id;
    name->name_space = ucs_namespace_id(UCS_NAMESPACE_PID);
    __atomic_add_fetch(&uct_shm_memfds, 1, __ATOMIC_RELAXED);
    return base;
}

static void *uct_shm_named_create(size_t length, uct_shm_name_t *name)
{
    uint64_t id;
    int fd = uct_shm_file_create(&id);

    if (fd < 0) {
        return NULL;
    }
    void *base = uct_shm_size_and_map(fd, length);
    uct_shm_close(fd);
    if (base == NULL) {
        uct_shm_file_remove(id);
    }
    name->id         = id;
    name->name_space = uct_shm_file_directory_id();
    return base;
}

void *uct_shm_segment_create(uct_shm_kind_t kind, size_t length, uct_shm_name_t *name)
{
    name->kind = kind;
    return kind == UCT_SHM_SYSV    ? uct_shm_sysv_create(length, name)
           : kind == UCT_SHM_MEMFD ? uct_shm_memfd_create(length, name)
                                   : uct_shm_named_create(length, name);
}

bool uct_shm_segment_is_affordable(uct_shm_kind_t kind)
{
    struct shminfo limits;
    struct shm_info use;
    struct rlimit files;

    if (kind == UCT_SHM_SYSV) {
        return shmctl(0, IPC_INFO, (void *)&limits) < 0 || shmctl(0, SHM_INFO, (void *)&use) < 0 ||
               (unsigned)use.used_ids < limits.shmmni / 2;
    }
    return getrlimit(RLIMIT_NOFILE, &files) == 0 &&
           __atomic_load_n(&uct_shm_memfds, __ATOMIC_RELAXED) < files.rlim_cur / 8;
}

/* Before Linux 5.14 there is no way to ask. */
bool uct_shm_segment_reserve(uct_shm_kind_t kind, void *address, size_t length)
{
    if (kind != UCT_SHM_FILE) {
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
    if (name->kind == UCT_SHM_MEMFD) {
        uct_shm_close((uct_shm_memfd_t){.id = name->id}.fd);
        __atomic_sub_fetch(&uct_shm_memfds, 1, __ATOMIC_RELAXED);
    } else if (name->kind == UCT_SHM_FILE) {
        uct_shm_file_remove(name->id);
    }
}

static const char *uct_shm_memfd_path(uint64_t id, char *path)
{
    uct_shm_memfd_t memfd = {.id = id};

    snprintf(path, UCT_SHM_PATH_MAX, "/proc/%u/fd/%u", (unsigned)memfd.pid, (unsigned)memfd.fd);
    return path;
}

/* 0, with errno set, if there is no such segment. */
static size_t uct_shm_segment_size(uct_shm_kind_t kind, uint64_t id)
{
    uct_shm_memfd_t memfd = {.id = id};
    char path[UCT_SHM_PATH_MAX];
    struct shmid_ds segment;
    struct stat file;

    errno = ENOENT;
    if (kind == UCT_SHM_SYSV) {
        bool found =
            shmctl((int)id, IPC_STAT, &segment) == 0 && uct_shm_sysv_id((int)id, &segment) == id;
        return found ? segment.shm_segsz : 0;
    }
    bool found = stat(uct_shm_memfd_path(id, path), &file) == 0 && S_ISREG(file.st_mode) &&
                 file.st_nlink == 0 && uct_shm_memfd_id(memfd.pid, memfd.fd, &file).id == id;
    return found ? (size_t)file.st_size : 0;
}

/* System V maps all or nothing. */
static void *uct_shm_sysv_attach(int id, size_t size, size_t offset, size_t length)
{
    char *base = uct_shm_mapped(shmat(id, NULL, 0));

    if (base == NULL) {
        return NULL;
    }
    if (offset > 0) {
        munmap(base, offset);
    }
    if (offset + length < size) {
        munmap(base + offset + length, size - offset - length);
    }
    return base + offset;
}

void *uct_shm_segment_attach(const uct_shm_name_t *name, size_t size, size_t offset, size_t length)
{
    char path[UCT_SHM_PATH_MAX];
    struct stat file;
    void *base = NULL;
    int fd;

    if (name->kind == UCT_SHM_FILE) {
        fd = uct_shm_file_open(name->id);
    } else if (size == 0 || uct_shm_segment_size(name->kind, name->id) != size) {
        return NULL;
    } else if (name->kind == UCT_SHM_SYSV) {
        return uct_shm_sysv_attach((int)name->id, size, offset, length);
    } else {
        while ((fd = open(uct_shm_memfd_path(name->id, path), O_RDWR | O_CLOEXEC)) < 0 &&
               ucs_fd_limit_raise()) {
        }
    }
    if (fd < 0) {
        return NULL;
    }
    errno = ENOENT;
    if (fstat(fd, &file) == 0 && (size_t)file.st_size == size) {
        base = uct_shm_mapped(
            mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset));
    }
    uct_shm_close(fd);
    return base;
}

/* For a process whose descriptors are hidden: it is undumpable, another user's, or a zombie. */
static bool uct_shm_process_is_running(pid_t pid)
{
    char text[UCT_SHM_PATH_MAX] = "";

    snprintf(text, sizeof(text), "/proc/%d/statm", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return kill(pid, 0) == 0 || errno != ESRCH;
    }
    bool is_live = read(fd, text, 1) == 1 && text[0] != '0';
    close(fd);
    return is_live;
}

/* Being refused a look, as after setuid, is no sign of death. */
bool uct_shm_segment_exists(uct_shm_kind_t kind, uint64_t id)
{
    pid_t pid = (uct_shm_memfd_t){.id = id}.pid;

    if (kind == UCT_SHM_FILE) {
        return uct_shm_file_has_owner(id);
    }
    if (uct_shm_segment_size(kind, id) != 0) {
        return true;
    }
    if (kind == UCT_SHM_SYSV) {
        return errno != ENOENT && errno != EINVAL && errno != EIDRM;
    }
    /* With hidepid, /proc leaves out the processes of other users. */
    return (errno != ENOENT || (kill(pid, 0) != 0 && errno == EPERM)) &&
           uct_shm_process_is_running(pid);
}
