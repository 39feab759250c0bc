/* An intrusive set of address ranges that may overlap: a treap, ordered by start, in which each
 * node knows the highest end below it. An empty tree is a null pointer. */
#ifndef UCS_RCACHE_RANGE_TREE_H_
#define UCS_RCACHE_RANGE_TREE_H_

#include <ucs/rcache/unmap_log.h>

BEGIN_C_DECLS

typedef struct ucs_range_node {
    ucs_address_range_t range;
    uintptr_t highest_end;
    struct ucs_range_node *left;
    struct ucs_range_node *right;
} ucs_range_node_t;

typedef bool (*ucs_range_filter_t)(const ucs_range_node_t *node, const void *arg);

void ucs_range_tree_insert(ucs_range_node_t **tree, ucs_range_node_t *node);
void ucs_range_tree_remove(ucs_range_node_t **tree, ucs_range_node_t *node);

/* The first node that overlaps `range` and that `accept`, if given, takes; or NULL. */
ucs_range_node_t *ucs_range_tree_find(ucs_range_node_t *tree, ucs_address_range_t range,
                                      ucs_range_filter_t accept, const void *arg);

END_C_DECLS

#endif
