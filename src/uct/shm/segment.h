/* Shared memory with no name in any file system, so that it goes when its last user does.
 * A segment is System V memory, already marked for removal, or a memfd opened through /proc.
 * Only for containers that share nothing but a directory is it a file (file.c). */
#ifndef UCT_SHM_SEGMENT_H_
#define UCT_SHM_SEGMENT_H_

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

#define UCT_SHM_PID_OF_FILE UINT32_MAX

typedef enum {
    UCT_SHM_SYSV,
    UCT_SHM_MEMFD,
    UCT_SHM_FILE
} uct_shm_kind_t;

typedef struct {
    uint32_t id;         /* the System V id, or the owner's descriptor */
    uint32_t stamp;      /* tells this segment from a later one with the same id */
    uint32_t pid;        /* the owner of a memfd; 0 for System V */
    uint32_t name_space; /* in which `id` or `pid` has its meaning */
} UCS_PACKED uct_shm_name_t;

UCS_INLINE uct_shm_kind_t uct_shm_name_kind(const uct_shm_name_t *name)
{
    return name->pid == 0                     ? UCT_SHM_SYSV
           : name->pid == UCT_SHM_PID_OF_FILE ? UCT_SHM_FILE
                                              : UCT_SHM_MEMFD;
}

/* Zeroed memory for this user only, in place of whatever is at `fixed` unless that is NULL.
 * NULL, with errno set, if it cannot be had. */
void *uct_shm_segment_create(uct_shm_kind_t kind, void *fixed, size_t length, uct_shm_name_t *name);

/* Ends new attachments. Every mapping, the owner's too, ends with munmap. */
void uct_shm_segment_withdraw(const uct_shm_name_t *name);

/* NULL, with errno set, if it is gone, of another length or not ours to open. */
void *uct_shm_segment_attach(const uct_shm_name_t *name, size_t length);

/* False once the owner of a memfd or a file has died, or nobody maps a System V segment. */
bool uct_shm_segment_exists(const uct_shm_name_t *name);

/* Makes sure that these bytes of a file can be touched even if its file system fills up. */
bool uct_shm_segment_reserve(const uct_shm_name_t *name, void *address, size_t length);

/* file.c. A process has one directory, which is swept of dead owners' files when it is chosen. */
bool uct_shm_file_use_directory(const char *path);
int uct_shm_file_create(uct_shm_name_t *name);
int uct_shm_file_open(const uct_shm_name_t *name);
void uct_shm_file_remove(const uct_shm_name_t *name);
bool uct_shm_file_has_owner(const uct_shm_name_t *name);

#endif
