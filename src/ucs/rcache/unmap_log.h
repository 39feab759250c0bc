/* The address ranges that this process lost lately. Writers may be inside an allocator, so they
 * take no lock and allocate nothing. The log is a fixed ring: a reader that falls behind is told
 * that every address has gone, which is slow but never wrong. */
#ifndef UCS_RCACHE_UNMAP_LOG_H_
#define UCS_RCACHE_UNMAP_LOG_H_

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

#define UCS_UNMAP_LOG_SIZE 1024

typedef struct {
    uintptr_t start;
    uintptr_t end;
} ucs_address_range_t;

/* Nothing is logged while there is no reader. Returns the reader's first position. */
uint64_t ucs_unmap_log_attach(void);
void ucs_unmap_log_detach(void);

/* The position of a reader that has read everything. */
uint64_t ucs_unmap_log_head(void);

/* Takes the entry at *position, if there is one, and moves on. */
bool ucs_unmap_log_read(uint64_t *position, ucs_address_range_t *range);

void ucs_unmap_log_write(ucs_address_range_t range);

/* A write in two steps, for a writer that learns the range late: readers wait for it. */
uint64_t ucs_unmap_log_reserve(void);
void ucs_unmap_log_publish(uint64_t position, ucs_address_range_t range);

/* Whether the application has promised to report every unmap. */
void ucs_unmap_log_set_external(void);
bool ucs_unmap_log_is_external(void);

END_C_DECLS

#endif
