#include "unmap_log.h"

#include <ucs/sys/lock.h>

#define UCS_UNMAP_STAMP_BUSY UINT64_MAX
#define UCS_UNMAP_MAX_SPINS  2000 /* the writer may be the very thread that a signal interrupted */

typedef struct {
    uint64_t stamp; /* the position plus 1, once the range is whole */
    ucs_address_range_t range;
} ucs_unmap_entry_t;

static struct {
    uint64_t head;
    unsigned readers;
    bool is_external;
    ucs_unmap_entry_t entries[UCS_UNMAP_LOG_SIZE];
} ucs_unmap_log;

uint64_t ucs_unmap_log_attach(void)
{
    __atomic_add_fetch(&ucs_unmap_log.readers, 1, __ATOMIC_SEQ_CST);
    return __atomic_load_n(&ucs_unmap_log.head, __ATOMIC_SEQ_CST);
}

void ucs_unmap_log_detach(void)
{
    __atomic_sub_fetch(&ucs_unmap_log.readers, 1, __ATOMIC_RELAXED);
}

uint64_t ucs_unmap_log_head(void)
{
    return __atomic_load_n(&ucs_unmap_log.head, __ATOMIC_SEQ_CST);
}

uint64_t ucs_unmap_log_reserve(void)
{
    return __atomic_fetch_add(&ucs_unmap_log.head, 1, __ATOMIC_SEQ_CST);
}

void ucs_unmap_log_publish(uint64_t position, ucs_address_range_t range)
{
    ucs_unmap_entry_t *entry = &ucs_unmap_log.entries[position % UCS_UNMAP_LOG_SIZE];

    /* A writer one lap behind may still own the entry. Readers then miss our stamp. */
    if (__atomic_exchange_n(&entry->stamp, UCS_UNMAP_STAMP_BUSY, __ATOMIC_ACQUIRE) ==
        UCS_UNMAP_STAMP_BUSY) {
        return;
    }
    __atomic_store_n(&entry->range.start, range.start, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->range.end, range.end, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->stamp, position + 1, __ATOMIC_RELEASE);
}

void ucs_unmap_log_write(ucs_address_range_t range)
{
    if (__atomic_load_n(&ucs_unmap_log.readers, __ATOMIC_SEQ_CST) != 0) {
        ucs_unmap_log_publish(ucs_unmap_log_reserve(), range);
    }
}

/* The acquires pair with the releases in ucs_unmap_log_publish. */
static bool ucs_unmap_log_try_read(uint64_t position, ucs_address_range_t *range)
{
    const ucs_unmap_entry_t *entry = &ucs_unmap_log.entries[position % UCS_UNMAP_LOG_SIZE];

    if (__atomic_load_n(&entry->stamp, __ATOMIC_ACQUIRE) != position + 1) {
        return false;
    }
    range->start = __atomic_load_n(&entry->range.start, __ATOMIC_ACQUIRE);
    range->end   = __atomic_load_n(&entry->range.end, __ATOMIC_ACQUIRE);
    return __atomic_load_n(&entry->stamp, __ATOMIC_RELAXED) == position + 1;
}

bool ucs_unmap_log_read(uint64_t *position, ucs_address_range_t *range)
{
    uint64_t head  = __atomic_load_n(&ucs_unmap_log.head, __ATOMIC_SEQ_CST);
    unsigned spins = 0;

    if (head == *position) {
        return false;
    }
    while (head - *position <= UCS_UNMAP_LOG_SIZE && spins < UCS_UNMAP_MAX_SPINS) {
        if (ucs_unmap_log_try_read(*position, range)) {
            ++*position;
            return true;
        }
        ucs_spin_wait(&spins);
    }
    *range    = (ucs_address_range_t){0, UINTPTR_MAX};
    *position = head;
    return true;
}

void ucs_unmap_log_set_external(void)
{
    __atomic_store_n(&ucs_unmap_log.is_external, true, __ATOMIC_RELAXED);
}

bool ucs_unmap_log_is_external(void)
{
    return __atomic_load_n(&ucs_unmap_log.is_external, __ATOMIC_RELAXED);
}
