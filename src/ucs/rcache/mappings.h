/* This process's mappings, as the kernel divides them. */
#ifndef UCS_RCACHE_MAPPINGS_H_
#define UCS_RCACHE_MAPPINGS_H_

#include <ucs/rcache/unmap_log.h>

BEGIN_C_DECLS

/* Widens the range to the ends of its mappings. False unless all of it is private and anonymous:
 * other pages can go with no unmap, by shmdt or a truncation. */
bool ucs_mappings_widen(ucs_address_range_t *range);

/* The same, the slow way that needs no Linux 6.11. */
bool ucs_mappings_widen_by_text(ucs_address_range_t *range);

size_t ucs_mappings_count(void);

END_C_DECLS

#endif
