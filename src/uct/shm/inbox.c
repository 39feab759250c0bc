#include "inbox.h"

#include <ucs/host/sys.h>

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

static pthread_once_t uct_shm_views_once   = PTHREAD_ONCE_INIT;
static pthread_mutex_t uct_shm_views_mutex = PTHREAD_MUTEX_INITIALIZER;
static ucs_hash_t uct_shm_views; /* by worker id + kind + offset */

static void uct_shm_views_lock(void)
{
    pthread_mutex_lock(&uct_shm_views_mutex);
}

static void uct_shm_views_unlock(void)
{
    pthread_mutex_unlock(&uct_shm_views_mutex);
}

static void uct_shm_views_init(void)
{
    ucs_hash_init(&uct_shm_views);
    pthread_atfork(uct_shm_views_lock, uct_shm_views_unlock, uct_shm_views_unlock);
}

/* After mlockall(MCL_FUTURE) the kernel would fill a whole inbox as it is mapped. If so, this has
 * new mappings locked page by page instead, until uct_shm_view_add, and returns true. */
static bool uct_shm_defer_locking(void)
{
    size_t size = ucs_page_size();
    void *page  = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char is_resident = 0;

    if (page == MAP_FAILED) {
        return false;
    }
    bool is_locked = madvise(page, size, MADV_DONTNEED) != 0 && errno == EINVAL &&
                     mincore(page, size, &is_resident) == 0 && (is_resident & 1);
    munmap(page, size);
    return is_locked && mlockall(MCL_FUTURE | MCL_ONFAULT) == 0;
}

static uct_shm_view_t *uct_shm_view_add(void *base, size_t length, uint64_t key, bool was_deferred)
{
    if (was_deferred) {
        mlockall(MCL_FUTURE);
    }
    uct_shm_view_t *view = base == NULL ? NULL : malloc(sizeof(*view));
    if (view != NULL) {
        *view = (uct_shm_view_t){.base = base, .length = length, .users = 1};
        ucs_hash_insert(&uct_shm_views, &view->node, key);
        madvise(base, length, MADV_DONTDUMP); /* a core dump would fault in every page */
    } else if (base != NULL) {
        munmap(base, length);
    }
    return view;
}

uct_shm_view_t *uct_shm_inbox_create(uct_shm_kind_t kind, uint64_t worker_id, uct_shm_name_t *name)
{
    pthread_once(&uct_shm_views_once, uct_shm_views_init);
    uct_shm_views_lock();
    bool is_deferred = uct_shm_defer_locking();
    char *base       = uct_shm_segment_create(kind, UCT_SHM_INBOX_SIZE, name);
    uct_shm_view_t *view =
        uct_shm_view_add(base, UCT_SHM_INBOX_SIZE, worker_id + kind, is_deferred);
    uct_shm_views_unlock();

    if (view != NULL && uct_shm_segment_reserve(kind, base, sizeof(uct_shm_inbox_t))) {
        ucs_numa_prefer(base, UCT_SHM_INBOX_SIZE, -1);
        mprotect(base + UCT_SHM_COMMON_SIZE, UCT_SHM_INBOX_SIZE - UCT_SHM_COMMON_SIZE, PROT_NONE);
        return view;
    }
    if (base != NULL) {
        uct_shm_view_close(&view);
        uct_shm_segment_withdraw(name);
    }
    return NULL;
}

/* From the first bank or slot on, so that the process's count of mappings does not grow. */
bool uct_shm_inbox_unseal(const uct_shm_view_t *whole, size_t end)
{
    size_t start = end > UCT_SHM_SLOT_OFFSET(0) ? UCT_SHM_SLOT_OFFSET(0) : 0;

    return mprotect((char *)whole->base + start, end - start, PROT_READ | PROT_WRITE) == 0;
}

void *uct_shm_view_open(const uct_shm_name_t *name, uint64_t worker_id, size_t offset,
                        size_t length, uct_shm_view_t **view_p)
{
    uint64_t key = worker_id + name->kind;

    uct_shm_views_lock();
    uct_shm_view_t *view = (uct_shm_view_t *)ucs_hash_find(&uct_shm_views, key);
    bool is_whole        = view != NULL && view->length == UCT_SHM_INBOX_SIZE;
    if (!is_whole) {
        view = (uct_shm_view_t *)ucs_hash_find(&uct_shm_views, key + offset);
    } else if (!uct_shm_inbox_unseal(view, offset + length)) {
        uct_shm_views_unlock();
        return NULL;
    }
    if (view != NULL) {
        view->users++;
    } else {
        bool is_deferred = uct_shm_defer_locking();
        void *base       = uct_shm_segment_attach(name, UCT_SHM_INBOX_SIZE, offset, length);
        if (base != NULL && offset == 0 && ((uct_shm_inbox_t *)base)->worker_id != worker_id) {
            munmap(base, length);
            base  = NULL;
            errno = ENOENT;
        }
        view = uct_shm_view_add(base, length, key + offset, is_deferred);
    }
    uct_shm_views_unlock();
    *view_p = view;
    return view == NULL ? NULL : (char *)view->base + (is_whole ? offset : 0);
}

void uct_shm_view_close(uct_shm_view_t **view_p)
{
    uct_shm_view_t *view = *view_p;

    if (view == NULL) {
        return;
    }
    *view_p = NULL;
    uct_shm_views_lock();
    if (--view->users == 0) {
        ucs_hash_remove(&uct_shm_views, &view->node);
        munmap(view->base, view->length);
        free(view);
    }
    if (uct_shm_views.num_keys == 0) {
        ucs_hash_cleanup(&uct_shm_views);
        ucs_hash_init(&uct_shm_views);
    }
    uct_shm_views_unlock();
}

bool uct_shm_inbox_is_alive(uct_shm_view_t *head, ucs_time_t since)
{
    const uct_shm_inbox_t *inbox = head->base;

    if (__atomic_load_n(&inbox->closed, __ATOMIC_ACQUIRE)) {
        return false;
    }
    if (__atomic_load_n(&head->seen_alive, __ATOMIC_RELAXED) >= since) {
        return true;
    }
    ucs_time_t now = ucs_time_now();
    if (!uct_shm_segment_exists(inbox->kind, inbox->life)) {
        return false;
    }
    __atomic_store_n(&head->seen_alive, now, __ATOMIC_RELAXED);
    return true;
}

int uct_shm_inbox_claim_slot(uct_shm_inbox_t *inbox, uint64_t life)
{
    for (uint32_t i = 0; i < UCT_SHM_SLOTS; i++) {
        uint64_t nobody = 0;
        uint32_t end    = i;
        if (__atomic_load_n(&inbox->claims[i], __ATOMIC_ACQUIRE) != 0) {
            continue;
        }
        /* First, so that no claim lies beyond it. The earlier slots have raised it this far. */
        __atomic_compare_exchange_n(&inbox->claims_end, &end, i + 1, false, __ATOMIC_SEQ_CST,
                                    __ATOMIC_SEQ_CST);
        if (__atomic_compare_exchange_n(&inbox->claims[i], &nobody, life, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_RELAXED)) {
            return (int)i;
        }
    }
    return -1;
}

unsigned uct_shm_inbox_claims_end(const uct_shm_inbox_t *inbox)
{
    return ucs_min(__atomic_load_n(&inbox->claims_end, __ATOMIC_SEQ_CST), UCT_SHM_SLOTS);
}

void uct_shm_inbox_ring_bell(uct_shm_inbox_t *inbox, unsigned slot)
{
    __atomic_fetch_or(&inbox->bells[slot / 64], UCS_BIT(slot % 64), __ATOMIC_SEQ_CST);
    __atomic_fetch_or(&inbox->summary, UCS_BIT(slot / 64), __ATOMIC_SEQ_CST);
}
