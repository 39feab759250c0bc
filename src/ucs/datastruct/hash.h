/* An intrusive hash table from 64-bit keys to first-in, first-out queues of nodes.
 *
 * Only the oldest node of each key is in a bucket's chain; the others hang off it in a ring. So a
 * look-up costs the same however many nodes share a key. Insertion cannot fail: without memory to
 * grow, chains get longer. A table must not be moved after ucs_hash_init. */
#ifndef UCS_DATASTRUCT_HASH_H_
#define UCS_DATASTRUCT_HASH_H_

#include <ucs/datastruct/list.h>
#include <ucs/sys/hashing.h>

BEGIN_C_DECLS

#define UCS_HASH_FIRST_BITS 4

typedef struct ucs_hash_node {
    ucs_list_t same_key;
    struct ucs_hash_node *chain;
    uint64_t key;
} ucs_hash_node_t;

typedef struct {
    ucs_hash_node_t **buckets;
    unsigned shift; /* 64 - log2(number of buckets) */
    size_t num_keys;
    size_t grow_at;
    ucs_hash_node_t *first_buckets[1 << UCS_HASH_FIRST_BITS];
} ucs_hash_t;

void ucs_hash_init(ucs_hash_t *hash);

/* Frees the buckets. The nodes are the caller's. */
void ucs_hash_cleanup(ucs_hash_t *hash);

void ucs_hash_grow(ucs_hash_t *hash);

/* Gives back the buckets of a table that is mostly empty. Slots found earlier are void. */
void ucs_hash_trim(ucs_hash_t *hash);

/* Calls `visit` on every node, which must leave the table as it is. */
void ucs_hash_visit(const ucs_hash_t *hash, void (*visit)(ucs_hash_node_t *, void *), void *arg);

/* Empties the table, calling `release` on each node once it is out. */
void ucs_hash_drain(ucs_hash_t *hash, void (*release)(ucs_hash_node_t *, void *), void *arg);

/* The pointer to the key's oldest node, or to the null at the end of its chain. */
UCS_INLINE ucs_hash_node_t **ucs_hash_slot(const ucs_hash_t *hash, uint64_t key)
{
    ucs_hash_node_t **slot = &hash->buckets[(key * UCS_HASH_MULTIPLIER) >> hash->shift];

    while (*slot != NULL && ucs_unlikely((*slot)->key != key)) {
        slot = &(*slot)->chain;
    }
    return slot;
}

/* The oldest node with this key, or NULL. */
UCS_INLINE ucs_hash_node_t *ucs_hash_find(const ucs_hash_t *hash, uint64_t key)
{
    return *ucs_hash_slot(hash, key);
}

/* The node after `node` with the same key, or NULL; `oldest` is what ucs_hash_find gave. */
UCS_INLINE ucs_hash_node_t *ucs_hash_next(const ucs_hash_node_t *oldest,
                                          const ucs_hash_node_t *node)
{
    ucs_hash_node_t *next = ucs_container_of(node->same_key.next, ucs_hash_node_t, same_key);
    return next == oldest ? NULL : next;
}

UCS_INLINE void ucs_hash_insert(ucs_hash_t *hash, ucs_hash_node_t *node, uint64_t key)
{
    ucs_hash_node_t **slot = ucs_hash_slot(hash, key);

    node->key = key;
    if (*slot != NULL) {
        ucs_list_add_tail(&(*slot)->same_key, &node->same_key);
        return;
    }
    ucs_list_init(&node->same_key);
    node->chain = NULL;
    *slot       = node;
    if (ucs_unlikely(++hash->num_keys > hash->grow_at)) {
        ucs_hash_grow(hash);
    }
}

/* Removes the node that a slot from ucs_hash_slot points at. */
UCS_INLINE void ucs_hash_remove_oldest(ucs_hash_t *hash, ucs_hash_node_t **slot)
{
    ucs_hash_node_t *node = *slot;
    ucs_hash_node_t *heir = ucs_hash_next(node, node);

    if (heir == NULL) {
        *slot = node->chain;
        hash->num_keys--;
    } else {
        ucs_list_del(&node->same_key);
        heir->chain = node->chain;
        *slot       = heir;
    }
}

UCS_INLINE void ucs_hash_remove(ucs_hash_t *hash, ucs_hash_node_t *node)
{
    ucs_hash_node_t **slot = ucs_hash_slot(hash, node->key);

    if (*slot == node) {
        ucs_hash_remove_oldest(hash, slot);
    } else {
        ucs_list_del(&node->same_key);
    }
}

END_C_DECLS

#endif
