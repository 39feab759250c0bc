#include "cache.h"

#include <ucs/host/sys.h>

#include <stdlib.h>
#include <string.h>

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_once_t once;
    ucs_hash_t entries;
    ucs_list_t unused;
    size_t num_unused;
    bool has_thread;
    bool is_destroying; /* the thread, outside the lock */
    bool is_exiting;
} ucs_gpu_cache = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_ONCE_INIT};

/* Also for a forked child, which has neither the thread nor the use of the driver. */
static void ucs_gpu_cache_reset(void)
{
    pthread_condattr_t attributes;

    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&ucs_gpu_cache.changed, &attributes);
    pthread_mutex_init(&ucs_gpu_cache.lock, NULL);
    ucs_hash_init(&ucs_gpu_cache.entries);
    ucs_list_init(&ucs_gpu_cache.unused);
    ucs_gpu_cache.num_unused = 0;
    ucs_gpu_cache.has_thread = ucs_gpu_cache.is_destroying = false;
}

static void ucs_gpu_cache_await_thread(void)
{
    while (ucs_gpu_cache.is_destroying) {
        pthread_cond_wait(&ucs_gpu_cache.changed, &ucs_gpu_cache.lock);
    }
}

/* The thread must be out of the driver before that is shut down. */
static void ucs_gpu_cache_on_exit(void)
{
    pthread_mutex_lock(&ucs_gpu_cache.lock);
    ucs_gpu_cache.is_exiting = true;
    ucs_gpu_cache_await_thread();
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
}

static void ucs_gpu_cache_init(void)
{
    ucs_gpu_cache_reset();
    pthread_atfork(NULL, NULL, ucs_gpu_cache_reset);
    atexit(ucs_gpu_cache_on_exit);
}

static void ucs_gpu_cache_lock(void)
{
    pthread_once(&ucs_gpu_cache.once, ucs_gpu_cache_init);
    pthread_mutex_lock(&ucs_gpu_cache.lock);
}

static uint64_t ucs_gpu_key_hash(const ucs_gpu_key_t *key)
{
    uint64_t hash = (uintptr_t)key->owner;

    for (size_t i = 0; i < ucs_array_size(key->words); i++) {
        hash = (hash ^ key->words[i]) * UCS_HASH_MULTIPLIER;
    }
    return hash;
}

static void ucs_gpu_cache_use(ucs_gpu_entry_t *entry)
{
    if (entry->users++ == 0) {
        ucs_list_del(&entry->link);
        ucs_gpu_cache.num_unused--;
    }
}

static void ucs_gpu_cache_take_out(ucs_gpu_entry_t *entry)
{
    ucs_gpu_cache_use(entry);
    ucs_hash_remove(&ucs_gpu_cache.entries, &entry->node);
}

static void *ucs_gpu_cache_run(void *arg)
{
    pthread_mutex_lock(&ucs_gpu_cache.lock);
    while (!ucs_list_is_empty(&ucs_gpu_cache.unused) && !ucs_gpu_cache.is_exiting) {
        ucs_gpu_entry_t *oldest = ucs_list_first(&ucs_gpu_cache.unused, ucs_gpu_entry_t, link);
        if (ucs_gpu_cache.num_unused <= UCS_GPU_MAX_UNUSED && ucs_time_now() < oldest->expiry) {
            struct timespec until = {(time_t)(oldest->expiry / UCS_SEC),
                                     (long)(oldest->expiry % UCS_SEC)};
            pthread_cond_timedwait(&ucs_gpu_cache.changed, &ucs_gpu_cache.lock, &until);
            continue;
        }
        ucs_gpu_cache_take_out(oldest);
        ucs_gpu_cache.is_destroying = true;
        pthread_mutex_unlock(&ucs_gpu_cache.lock);
        oldest->destroy(oldest);
        pthread_mutex_lock(&ucs_gpu_cache.lock);
        ucs_gpu_cache.is_destroying = false;
        pthread_cond_broadcast(&ucs_gpu_cache.changed);
    }
    ucs_gpu_cache.has_thread = false;
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
    return NULL;
}

ucs_gpu_entry_t *ucs_gpu_cache_get(const ucs_gpu_key_t *key)
{
    ucs_gpu_entry_t *entry = NULL;

    ucs_gpu_cache_lock();
    ucs_hash_node_t *oldest = ucs_hash_find(&ucs_gpu_cache.entries, ucs_gpu_key_hash(key));
    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        if (memcmp(&ucs_container_of(node, ucs_gpu_entry_t, node)->key, key, sizeof(*key)) == 0) {
            entry = ucs_container_of(node, ucs_gpu_entry_t, node);
            ucs_gpu_cache_use(entry);
            break;
        }
    }
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
    return entry;
}

void ucs_gpu_cache_add(ucs_gpu_entry_t *entry)
{
    entry->users = 1;
    ucs_gpu_cache_lock();
    ucs_hash_insert(&ucs_gpu_cache.entries, &entry->node, ucs_gpu_key_hash(&entry->key));
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
}

void ucs_gpu_cache_hold(ucs_gpu_entry_t *entry)
{
    ucs_gpu_cache_lock();
    ucs_gpu_cache_use(entry);
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
}

/* Without a thread, the entries wait for the next try or for a purge. */
void ucs_gpu_cache_put(ucs_gpu_entry_t *entry, ucs_time_t lifetime)
{
    pthread_t thread;

    ucs_gpu_cache_lock();
    if (--entry->users == 0) {
        entry->expiry = ucs_time_now() + ucs_min(lifetime, UCS_TIME_NEVER / 4);
        ucs_list_add_tail(lifetime == 0 ? ucs_gpu_cache.unused.next : &ucs_gpu_cache.unused,
                          &entry->link);
        if (++ucs_gpu_cache.num_unused > UCS_GPU_MAX_UNUSED || lifetime == 0) {
            pthread_cond_broadcast(&ucs_gpu_cache.changed);
        }
        if (!ucs_gpu_cache.has_thread && ucs_thread_start(&thread, ucs_gpu_cache_run, NULL) == 0) {
            ucs_gpu_cache.has_thread = true;
            pthread_detach(thread);
        }
    }
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
}

void ucs_gpu_cache_forget(ucs_gpu_entry_t *entry)
{
    ucs_gpu_cache_lock();
    memset(entry->key.words, 0, sizeof(entry->key.words));
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
}

void ucs_gpu_cache_purge(void)
{
    ucs_list_t doomed;

    ucs_list_init(&doomed);
    ucs_gpu_cache_lock();
    ucs_list_for_each(ucs_gpu_entry_t, entry, &ucs_gpu_cache.unused, link) {
        ucs_gpu_cache_take_out(entry);
        ucs_list_add_tail(&doomed, &entry->link);
    }
    pthread_cond_broadcast(&ucs_gpu_cache.changed);
    ucs_gpu_cache_await_thread();
    pthread_mutex_unlock(&ucs_gpu_cache.lock);
    ucs_list_for_each(ucs_gpu_entry_t, entry, &doomed, link) {
        entry->destroy(entry);
    }
}
