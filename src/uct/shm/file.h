/* Segments as files in UCX_POSIX_DIR. The owner holds a lock on its file for as long as it maps it.
 * A process has one directory, which is swept of dead owners' files when it is chosen. */
#ifndef UCT_SHM_FILE_H_
#define UCT_SHM_FILE_H_

#include <ucs/sys/compiler.h>

bool uct_shm_file_use_directory(const char *path);
uint32_t uct_shm_file_directory_id(void); /* equal in every container that has it mounted */

/* Both return a descriptor, or -1. */
int uct_shm_file_create(uint64_t *id);
int uct_shm_file_open(uint64_t id);

void uct_shm_file_remove(uint64_t id);
bool uct_shm_file_has_owner(uint64_t id);

#endif
