/* Shared memory with no name in any file system, so that it goes when its last user does.
 * A segment is System V memory, already marked for removal, or a memfd opened through /proc. */
#ifndef UCT_SHM_SEGMENT_H_
#define UCT_SHM_SEGMENT_H_

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

typedef struct {
    uint32_t id;         /* the System V id, or the owner's descriptor */
    uint32_t stamp;      /* tells this segment from a later one with the same id */
    uint32_t pid;        /* the owner of a memfd; 0 for System V */
    uint32_t name_space; /* in which `id` or `pid` has its meaning */
} UCS_PACKED uct_shm_name_t;

/* Zeroed memory for this user only, in place of whatever is at `fixed` unless that is NULL.
 * NULL, with errno set, if it cannot be had. */
void *uct_shm_segment_create(bool sysv, void *fixed, size_t length, uct_shm_name_t *name);

/* Ends new attachments. Every mapping, the owner's too, ends with munmap. */
void uct_shm_segment_withdraw(const uct_shm_name_t *name);

/* NULL, with errno set, if it is gone, of another length or not ours to open. */
void *uct_shm_segment_attach(const uct_shm_name_t *name, size_t length);

/* False once a memfd's owner has died, or nobody maps a System V segment. */
bool uct_shm_segment_exists(const uct_shm_name_t *name);

#endif
