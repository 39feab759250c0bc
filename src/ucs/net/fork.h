/* Keeps our sockets from forked children. A copy in a child would hide the parent's death from its
 * peers, and the child's clean-up would end the parent's connections. So in a child each of them
 * becomes a dead descriptor of the same number, which is safe to close. */
#ifndef UCS_NET_FORK_H_
#define UCS_NET_FORK_H_

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

/* Differs between a process and its forked child, with no system call. An object that remembers it
 * can tell that it is only a copy. */
unsigned ucs_fork_generation(void);

/* While this lock is held no thread forks. Both keep errno. */
void ucs_fork_lock(void);
void ucs_fork_unlock(void);

/* The rest need the lock. */

/* Returns `fd`, which may be -1; or closes it and returns -1, without the memory to note it. */
int ucs_fork_withhold(int fd);
void ucs_fork_forget(int fd);

/* For a process that is exiting: shows its peers the end of every withheld socket now. */
void ucs_fork_shut_down_withheld(void);

END_C_DECLS

#endif
