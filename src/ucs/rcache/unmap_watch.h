/* Feeds the unmap log from userfaultfd, for applications that do not report their unmaps. The
 * kernel holds an unmapping thread until its event is read, so a thread of ours reads them. It
 * starts with the first range, and ends with the last user. */
#ifndef UCS_RCACHE_UNMAP_WATCH_H_
#define UCS_RCACHE_UNMAP_WATCH_H_

#include <ucs/rcache/unmap_log.h>

BEGIN_C_DECLS

void ucs_unmap_watch_attach(void);
void ucs_unmap_watch_detach(void);

/* Whether the kernel offers it. This starts no thread. */
bool ucs_unmap_watch_is_possible(void);

/* False if the kernel will not report on these pages. Their mappings are watched whole, since a
 * part would be split off, and the program could run out of mappings or fail in mremap. */
bool ucs_unmap_watch_add(ucs_address_range_t range);

/* False while another thread is in an unmap that the log does not show yet. One system call. */
bool ucs_unmap_watch_is_settled(void);

END_C_DECLS

#endif
