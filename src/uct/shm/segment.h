/* Shared memory with no name in any file system, so that it goes when its last user does.
 * A segment is System V memory, already marked for removal, or a memfd opened through /proc.
 * Only for containers that share nothing but a directory is it a file (file.h). */
#ifndef UCT_SHM_SEGMENT_H_
#define UCT_SHM_SEGMENT_H_

#include <ucs/sys/compiler.h>

typedef enum {
    UCT_SHM_SYSV,
    UCT_SHM_MEMFD,
    UCT_SHM_FILE
} uct_shm_kind_t;

typedef struct {
    uint64_t id;         /* never 0; one word, so that one atomic operation can publish it */
    uint32_t name_space; /* in which it has its meaning */
    uint32_t kind;
} UCS_PACKED uct_shm_name_t;

/* Zeroed memory for this user only. NULL, with errno set, if it cannot be had. */
void *uct_shm_segment_create(uct_shm_kind_t kind, size_t length, uct_shm_name_t *name);

/* Ends new attachments. Every mapping, the owner's too, ends with munmap. */
void uct_shm_segment_withdraw(const uct_shm_name_t *name);

/* Maps whole pages of a segment of `size` bytes. NULL, with errno set, if it is gone, of another
 * size or not ours to open. */
void *uct_shm_segment_attach(const uct_shm_name_t *name, size_t size, size_t offset, size_t length);

/* False once the owner of a memfd or a file has died, or nobody maps a System V segment. */
bool uct_shm_segment_exists(uct_shm_kind_t kind, uint64_t id);

/* Whether one more would leave the host most of its segments, and the program its descriptors. */
bool uct_shm_segment_is_affordable(uct_shm_kind_t kind);

/* Makes sure that these bytes of a file can be touched even if its file system fills up. */
bool uct_shm_segment_reserve(uct_shm_kind_t kind, void *address, size_t length);

#endif
