/* Facts about this process and its host. */
#ifndef UCS_HOST_SYS_H_
#define UCS_HOST_SYS_H_

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

#include <pthread.h>

BEGIN_C_DECLS

typedef enum {
    UCS_NAMESPACE_PID,
    UCS_NAMESPACE_USER,
    UCS_NAMESPACE_IPC,
    UCS_NAMESPACE_NET
} ucs_namespace_t;

/* Leaves `text` empty if the file cannot be read. */
void ucs_read_small_file(const char *path, char *text, size_t size);

/* Equal for processes on one running kernel. */
uint64_t ucs_host_id(void);

/* Equal for threads of one host in the same namespace; 0 if unknown. One system call. */
uint32_t ucs_namespace_id(ucs_namespace_t kind);

size_t ucs_page_size(void);

/* Physical memory, or the limit of the control group, ulimit -v or ulimit -d if that is lower. */
size_t ucs_memory_available(void);

/* One process's part of that, on a host that runs `local_processes`. With 0, for a job that does
 * not say, it is the launcher's count, or else one process for each CPU. */
size_t ucs_memory_share(unsigned local_processes);

/* Call when making a descriptor failed. True if errno was EMFILE and the soft limit has now been
 * raised, so that another try is worthwhile. Keeps errno. */
bool ucs_fd_limit_raise(void);

/* The kernel's, with no system call after a thread's first. */
int ucs_thread_id(void);

/* Starts a thread that takes none of the application's signals. Returns an errno. */
int ucs_thread_start(pthread_t *thread, void *(*run)(void *), void *arg);

ucs_status_t ucs_status_from_errno(int error);

/* Logs "<text> failed: <errno's text>" as an error, with the usual remedy, and maps errno. */
ucs_status_t ucs_errno_status(const char *format, ...) UCS_PRINTF(1, 2);

/* Prefers a NUMA node for pages not yet touched; a negative node is the calling thread's. */
void ucs_numa_prefer(void *address, size_t length, int node);

/* The calling thread's NUMA node, and the distance between two (0 if unknown). */
int ucs_numa_current_node(void);
int ucs_numa_distance(int from, int to);

/* The entry for `to` in a node's row of distances, which has one for each node of a list such as
 * "0-1,8". */
int ucs_numa_distance_in(const char *online, const char *row, int to);

END_C_DECLS

#endif
