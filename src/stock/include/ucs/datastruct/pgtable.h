/* A set of address ranges that do not overlap. */

#ifndef UCS_PGTABLE_H_
#define UCS_PGTABLE_H_

#include <ucs/type/status.h>

UCS_API_BEGIN

/* Both ends of a region are multiples of this. */
#define UCS_PGT_ADDR_ALIGN (1UL << 4)

typedef unsigned long ucs_pgt_addr_t;
typedef struct ucs_pgtable ucs_pgtable_t;
typedef struct ucs_pgt_dir ucs_pgt_dir_t;

/* The caller's. It stays in place and unchanged while it is in a table. */
typedef struct ucs_pgt_region {
    ucs_pgt_addr_t start;
    ucs_pgt_addr_t end; /* excluded */
} ucs_pgt_region_t;

typedef ucs_pgt_dir_t *(*ucs_pgt_dir_alloc_callback_t)(const ucs_pgtable_t *table);
typedef void (*ucs_pgt_dir_release_callback_t)(const ucs_pgtable_t *table, ucs_pgt_dir_t *dir);

/* Must leave the table as it is. */
typedef void (*ucs_pgt_search_callback_t)(const ucs_pgtable_t *table, ucs_pgt_region_t *region,
                                          void *arg);

/* Callers embed this, so it has the size of UCX's. */
struct ucs_pgtable {
    void *tree;
    char unused[20];
    unsigned num_regions;
    ucs_pgt_dir_alloc_callback_t pgd_alloc_cb;
    ucs_pgt_dir_release_callback_t pgd_release_cb;
};

/* The table takes its memory from malloc, and calls neither function. */
ucs_status_t ucs_pgtable_init(ucs_pgtable_t *table, ucs_pgt_dir_alloc_callback_t allocate,
                              ucs_pgt_dir_release_callback_t release);
void ucs_pgtable_cleanup(ucs_pgtable_t *table);

/* UCS_ERR_INVALID_PARAM for an empty or unaligned region, UCS_ERR_ALREADY_EXISTS for an overlap. */
ucs_status_t ucs_pgtable_insert(ucs_pgtable_t *table, ucs_pgt_region_t *region);

/* UCS_ERR_NO_ELEM unless this very region is in the table. */
ucs_status_t ucs_pgtable_remove(ucs_pgtable_t *table, ucs_pgt_region_t *region);

ucs_pgt_region_t *ucs_pgtable_lookup(const ucs_pgtable_t *table, ucs_pgt_addr_t address);

/* Visits, lowest first, each region that has an address from `first` to `last` inclusive. */
void ucs_pgtable_search_range(const ucs_pgtable_t *table, ucs_pgt_addr_t first, ucs_pgt_addr_t last,
                              ucs_pgt_search_callback_t visit, void *arg);

/* Empties the table, then hands over each region that it had. */
void ucs_pgtable_purge(ucs_pgtable_t *table, ucs_pgt_search_callback_t release, void *arg);

UCS_API_END

#endif
