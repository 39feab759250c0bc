#include "inbox.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

static pthread_mutex_t uct_shm_mappings_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_hash_t uct_shm_mappings; /* by uct_shm_mapping_key */

/* A worker has at most one inbox of each kind. */
static uint64_t uct_shm_mapping_key(uint64_t worker_id, const uct_shm_name_t *name)
{
    return worker_id + uct_shm_name_kind(name);
}

static uct_shm_mapping_t *uct_shm_mapping_add(uct_shm_inbox_t *inbox, uint64_t key)
{
    uct_shm_mapping_t *mapping = inbox == NULL ? NULL : calloc(1, sizeof(*mapping));

    if (mapping == NULL) {
        if (inbox != NULL) {
            munmap(inbox, sizeof(*inbox));
        }
        return NULL;
    }
    /* A core dump would fault in every page of every peer's inbox. */
    madvise(inbox, sizeof(*inbox), MADV_DONTDUMP);
    mapping->inbox = inbox;
    mapping->users = 1;
    if (uct_shm_mappings.buckets == NULL) {
        ucs_hash_init(&uct_shm_mappings);
    }
    ucs_hash_insert(&uct_shm_mappings, &mapping->node, key);
    return mapping;
}

uct_shm_mapping_t *uct_shm_inbox_create(uct_shm_kind_t kind, uint64_t worker_id,
                                        uct_shm_name_t *name)
{
    uct_shm_inbox_t *inbox = uct_shm_segment_create(kind, NULL, sizeof(*inbox), name);

    if (inbox != NULL && !uct_shm_segment_reserve(name, inbox, offsetof(uct_shm_inbox_t, slots))) {
        munmap(inbox, sizeof(*inbox));
        uct_shm_segment_withdraw(name);
        return NULL;
    }
    pthread_mutex_lock(&uct_shm_mappings_lock);
    uct_shm_mapping_t *mapping = uct_shm_mapping_add(inbox, uct_shm_mapping_key(worker_id, name));
    pthread_mutex_unlock(&uct_shm_mappings_lock);
    if (mapping == NULL && inbox != NULL) {
        uct_shm_segment_withdraw(name);
    }
    return mapping;
}

uct_shm_mapping_t *uct_shm_inbox_attach(const uct_shm_name_t *name, uint64_t worker_id)
{
    uint64_t key = uct_shm_mapping_key(worker_id, name);

    pthread_mutex_lock(&uct_shm_mappings_lock);
    uct_shm_mapping_t *mapping = (uct_shm_mapping_t *)ucs_hash_find(&uct_shm_mappings, key);
    if (mapping != NULL) {
        mapping->users++;
    } else {
        uct_shm_inbox_t *inbox = uct_shm_segment_attach(name, sizeof(*inbox));
        if (inbox != NULL && inbox->worker_id != worker_id) {
            munmap(inbox, sizeof(*inbox));
            inbox = NULL;
            errno = ENOENT;
        }
        mapping = uct_shm_mapping_add(inbox, key);
    }
    pthread_mutex_unlock(&uct_shm_mappings_lock);
    return mapping;
}

void uct_shm_inbox_detach(uct_shm_mapping_t *mapping)
{
    pthread_mutex_lock(&uct_shm_mappings_lock);
    if (--mapping->users == 0) {
        ucs_hash_remove(&uct_shm_mappings, &mapping->node);
        munmap(mapping->inbox, sizeof(*mapping->inbox));
        free(mapping);
    }
    if (uct_shm_mappings.num_keys == 0) {
        ucs_hash_cleanup(&uct_shm_mappings);
        ucs_hash_init(&uct_shm_mappings);
    }
    pthread_mutex_unlock(&uct_shm_mappings_lock);
}

bool uct_shm_inbox_is_alive(uct_shm_mapping_t *mapping, ucs_time_t since)
{
    if (__atomic_load_n(&mapping->inbox->closed, __ATOMIC_ACQUIRE)) {
        return false;
    }
    if (__atomic_load_n(&mapping->seen_alive, __ATOMIC_RELAXED) >= since) {
        return true;
    }
    ucs_time_t now = ucs_time_now();
    if (!uct_shm_segment_exists(&mapping->inbox->life)) {
        return false;
    }
    __atomic_store_n(&mapping->seen_alive, now, __ATOMIC_RELAXED);
    return true;
}

/* Takes the lowest free bit, so that pages already touched are used again. */
static int uct_shm_claim(uint64_t *words, unsigned count)
{
    for (unsigned i = 0; i * 64 < count; i++) {
        uint64_t seen = __atomic_load_n(&words[i], __ATOMIC_RELAXED);
        while (seen != UINT64_MAX && i * 64 + __builtin_ctzll(~seen) < count) {
            unsigned bit = __builtin_ctzll(~seen);
            seen         = __atomic_fetch_or(&words[i], UCS_BIT(bit), __ATOMIC_ACQUIRE);
            if (!(seen & UCS_BIT(bit))) {
                return (int)(i * 64 + bit);
            }
        }
    }
    return -1;
}

static int uct_shm_claim_memory(const uct_shm_inbox_t *inbox, uint64_t *words, unsigned count,
                                void *array, size_t size)
{
    int index = uct_shm_claim(words, count);

    errno = EUSERS;
    if (index >= 0 && !uct_shm_segment_reserve(&inbox->life, (char *)array + index * size, size)) {
        __atomic_fetch_and(&words[index / 64], ~UCS_BIT(index % 64), __ATOMIC_RELEASE);
        return -1;
    }
    return index;
}

int uct_shm_inbox_claim_slot(uct_shm_inbox_t *inbox)
{
    return uct_shm_claim_memory(inbox, inbox->claimed, UCT_SHM_SLOTS, inbox->slots,
                                UCT_SHM_SLOT_SIZE);
}

int uct_shm_inbox_claim_large(uct_shm_inbox_t *inbox)
{
    return uct_shm_claim_memory(inbox, &inbox->large_claimed, UCT_SHM_LARGE_RINGS, inbox->large,
                                UCT_SHM_LARGE_SIZE);
}

void uct_shm_inbox_free_slot(uct_shm_inbox_t *inbox, unsigned index)
{
    uct_shm_slot_t *slot = &inbox->slots[index];
    unsigned large       = slot->large_ring - 1u;

    if (large < UCT_SHM_LARGE_RINGS) {
        __atomic_fetch_and(&inbox->large_claimed, ~UCS_BIT(large), __ATOMIC_RELEASE);
    }
    __atomic_store_n(&slot->ready, 0, __ATOMIC_RELAXED);
    __atomic_fetch_and(&inbox->claimed[index / 64], ~UCS_BIT(index % 64), __ATOMIC_RELEASE);
}

void uct_shm_inbox_ring_bell(uct_shm_inbox_t *inbox, unsigned index)
{
    __atomic_fetch_or(&inbox->bells[index / 64], UCS_BIT(index % 64), __ATOMIC_SEQ_CST);
    __atomic_fetch_or(&inbox->summary, UCS_BIT(index / 64), __ATOMIC_SEQ_CST);
}
