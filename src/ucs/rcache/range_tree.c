#include "range_tree.h"

#include <ucs/sys/hashing.h>

static uint64_t ucs_range_priority(const ucs_range_node_t *node)
{
    uint64_t mixed = (uintptr_t)node * UCS_HASH_MULTIPLIER;

    return (mixed ^ mixed >> 32) * UCS_HASH_MULTIPLIER;
}

static bool ucs_range_is_before(const ucs_range_node_t *a, const ucs_range_node_t *b)
{
    return a->range.start != b->range.start ? a->range.start < b->range.start
                                            : (uintptr_t)a < (uintptr_t)b;
}

static ucs_range_node_t *ucs_range_update(ucs_range_node_t *node)
{
    node->highest_end = ucs_max(ucs_max(node->left != NULL ? node->left->highest_end : 0,
                                        node->right != NULL ? node->right->highest_end : 0),
                                node->range.end);
    return node;
}

/* Every node of `left` is before every node of `right`. */
static ucs_range_node_t *ucs_range_join(ucs_range_node_t *left, ucs_range_node_t *right)
{
    if (left == NULL || right == NULL) {
        return left != NULL ? left : right;
    }
    if (ucs_range_priority(left) > ucs_range_priority(right)) {
        left->right = ucs_range_join(left->right, right);
        return ucs_range_update(left);
    }
    right->left = ucs_range_join(left, right->left);
    return ucs_range_update(right);
}

/* The nodes before and after `at`, which is itself left out. */
static void ucs_range_split(ucs_range_node_t *tree, const ucs_range_node_t *at,
                            ucs_range_node_t **left, ucs_range_node_t **right)
{
    if (tree == NULL) {
        *left = *right = NULL;
    } else if (tree == at) {
        *left  = at->left;
        *right = at->right;
    } else if (ucs_range_is_before(tree, at)) {
        ucs_range_split(tree->right, at, &tree->right, right);
        *left = ucs_range_update(tree);
    } else {
        ucs_range_split(tree->left, at, left, &tree->left);
        *right = ucs_range_update(tree);
    }
}

void ucs_range_tree_insert(ucs_range_node_t **tree, ucs_range_node_t *node)
{
    ucs_range_node_t *left;
    ucs_range_node_t *right;

    node->left = node->right = NULL;
    ucs_range_split(*tree, node, &left, &right);
    *tree = ucs_range_join(ucs_range_join(left, ucs_range_update(node)), right);
}

void ucs_range_tree_remove(ucs_range_node_t **tree, ucs_range_node_t *node)
{
    ucs_range_node_t *left;
    ucs_range_node_t *right;

    ucs_range_split(*tree, node, &left, &right);
    *tree = ucs_range_join(left, right);
}

ucs_range_node_t *ucs_range_tree_find(ucs_range_node_t *tree, ucs_address_range_t range,
                                      ucs_range_filter_t accept, const void *arg)
{
    for (; tree != NULL && tree->highest_end > range.start; tree = tree->right) {
        ucs_range_node_t *found = ucs_range_tree_find(tree->left, range, accept, arg);
        if (found != NULL || tree->range.start >= range.end) {
            return found;
        }
        if (tree->range.end > range.start && (accept == NULL || accept(tree, arg))) {
            return tree;
        }
    }
    return NULL;
}
