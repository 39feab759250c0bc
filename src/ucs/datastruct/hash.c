#include "hash.h"

#include <stdlib.h>

static size_t ucs_hash_num_buckets(const ucs_hash_t *hash)
{
    return (size_t)1 << (64 - hash->shift);
}

void ucs_hash_init(ucs_hash_t *hash)
{
    memset(hash, 0, sizeof(*hash));
    hash->buckets = hash->first_buckets;
    hash->shift   = 64 - UCS_HASH_FIRST_BITS;
    hash->grow_at = ucs_hash_num_buckets(hash);
}

void ucs_hash_cleanup(ucs_hash_t *hash)
{
    if (hash->buckets != hash->first_buckets) {
        free(hash->buckets);
    }
    ucs_hash_init(hash);
}

/* Without memory, the table stays as it is. */
static void ucs_hash_resize(ucs_hash_t *hash, unsigned bits)
{
    size_t old_count              = ucs_hash_num_buckets(hash);
    ucs_hash_node_t **old_buckets = hash->buckets;
    ucs_hash_node_t **buckets     = bits == UCS_HASH_FIRST_BITS
                                        ? hash->first_buckets
                                        : calloc((size_t)1 << bits, sizeof(ucs_hash_node_t *));

    if (buckets == NULL) {
        return;
    }
    hash->buckets = buckets;
    hash->shift   = 64 - bits;
    hash->grow_at = ucs_hash_num_buckets(hash);
    for (size_t i = 0; i < old_count; i++) {
        while (old_buckets[i] != NULL) {
            ucs_hash_node_t *node           = old_buckets[i];
            old_buckets[i]                  = node->chain;
            node->chain                     = NULL;
            *ucs_hash_slot(hash, node->key) = node;
        }
    }
    if (old_buckets != hash->first_buckets) {
        free(old_buckets);
    }
}

void ucs_hash_grow(ucs_hash_t *hash)
{
    hash->grow_at *= 2; /* when to try again, if this fails */
    ucs_hash_resize(hash, 64 - hash->shift + 1);
}

void ucs_hash_trim(ucs_hash_t *hash)
{
    unsigned bits = UCS_HASH_FIRST_BITS;

    while (((size_t)1 << bits) < 2 * hash->num_keys) {
        bits++;
    }
    if (bits + 1 < 64 - hash->shift) {
        ucs_hash_resize(hash, bits);
    }
}

void ucs_hash_visit(const ucs_hash_t *hash, void (*visit)(ucs_hash_node_t *, void *), void *arg)
{
    for (size_t i = 0; i < ucs_hash_num_buckets(hash); i++) {
        for (ucs_hash_node_t *oldest = hash->buckets[i]; oldest != NULL; oldest = oldest->chain) {
            for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
                visit(node, arg);
            }
        }
    }
}

void ucs_hash_drain(ucs_hash_t *hash, void (*release)(ucs_hash_node_t *, void *), void *arg)
{
    for (size_t i = 0; i < ucs_hash_num_buckets(hash); i++) {
        while (hash->buckets[i] != NULL) {
            ucs_hash_node_t *node = hash->buckets[i];
            ucs_hash_remove_oldest(hash, &hash->buckets[i]);
            release(node, arg);
        }
    }
    ucs_hash_cleanup(hash);
}
