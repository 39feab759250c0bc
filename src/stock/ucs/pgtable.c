/* The regions sit in libc's balanced tree, where two that overlap compare as equal. */
#include "report.h"

#include <stock/include/ucs/datastruct/pgtable.h>

#include <search.h>

static int stock_region_compare(const void *a, const void *b)
{
    const ucs_pgt_region_t *left  = a;
    const ucs_pgt_region_t *right = b;

    return left->end <= right->start ? -1 : right->end <= left->start;
}

/* Any region that overlaps [start, end). */
static ucs_pgt_region_t *stock_region_find(const ucs_pgtable_t *table, ucs_pgt_addr_t start,
                                           ucs_pgt_addr_t end)
{
    ucs_pgt_region_t range = {start, end};
    ucs_pgt_region_t **node =
        start < end ? tfind(&range, &table->tree, stock_region_compare) : NULL;

    return node != NULL ? *node : NULL;
}

ucs_status_t ucs_pgtable_init(ucs_pgtable_t *table, ucs_pgt_dir_alloc_callback_t allocate,
                              ucs_pgt_dir_release_callback_t release)
{
    *table = (ucs_pgtable_t){.pgd_alloc_cb = allocate, .pgd_release_cb = release};
    return UCS_OK;
}

static void stock_region_leave(void *region)
{
}

void ucs_pgtable_cleanup(ucs_pgtable_t *table)
{
    if (table->num_regions != 0) {
        stock_warn("a page table is cleaned up with %u regions in it", table->num_regions);
    }
    tdestroy(table->tree, stock_region_leave);
    table->tree        = NULL;
    table->num_regions = 0;
}

ucs_status_t ucs_pgtable_insert(ucs_pgtable_t *table, ucs_pgt_region_t *region)
{
    if (region->start >= region->end || (region->start | region->end) % UCS_PGT_ADDR_ALIGN != 0) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (stock_region_find(table, region->start, region->end) != NULL) {
        return UCS_ERR_ALREADY_EXISTS;
    }
    if (tsearch(region, &table->tree, stock_region_compare) == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    table->num_regions++;
    return UCS_OK;
}

ucs_status_t ucs_pgtable_remove(ucs_pgtable_t *table, ucs_pgt_region_t *region)
{
    if (stock_region_find(table, region->start, region->end) != region) {
        return UCS_ERR_NO_ELEM;
    }
    tdelete(region, &table->tree, stock_region_compare);
    table->num_regions--;
    return UCS_OK;
}

/* The last address wraps to an empty range, and no region holds it. */
ucs_pgt_region_t *ucs_pgtable_lookup(const ucs_pgtable_t *table, ucs_pgt_addr_t address)
{
    return stock_region_find(table, address, address + 1);
}

/* Each find gives the match nearest the root, so this goes no deeper than the tree. */
static void stock_region_visit(const ucs_pgtable_t *table, ucs_pgt_addr_t start, ucs_pgt_addr_t end,
                               ucs_pgt_search_callback_t visit, void *arg)
{
    for (ucs_pgt_region_t *region; (region = stock_region_find(table, start, end)) != NULL;) {
        stock_region_visit(table, start, region->start, visit, arg);
        start = region->end;
        visit(table, region, arg);
    }
}

void ucs_pgtable_search_range(const ucs_pgtable_t *table, ucs_pgt_addr_t first, ucs_pgt_addr_t last,
                              ucs_pgt_search_callback_t visit, void *arg)
{
    stock_region_visit(table, first, last + (last != UINTPTR_MAX), visit, arg);
}

void ucs_pgtable_purge(ucs_pgtable_t *table, ucs_pgt_search_callback_t release, void *arg)
{
    ucs_pgtable_t old = *table;

    table->tree        = NULL;
    table->num_regions = 0;
    for (ucs_pgt_region_t *region; (region = stock_region_find(&old, 0, UINTPTR_MAX)) != NULL;) {
        ucs_pgtable_remove(&old, region);
        release(table, region, arg);
    }
}
