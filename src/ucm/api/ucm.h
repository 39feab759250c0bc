/* Memory events: how a runtime that hooks munmap itself, as Open MPI does, tells the library that
 * addresses have gone, so that no stale registration is used for them. */

#ifndef UCM_H
#define UCM_H

#include <ucs/type/status.h>

UCS_API_BEGIN

typedef enum ucm_event_type {
    UCM_EVENT_NONE = 0,

    /* One per system call. */
    UCM_EVENT_MMAP    = UCS_BIT(0),
    UCM_EVENT_MUNMAP  = UCS_BIT(1),
    UCM_EVENT_MREMAP  = UCS_BIT(2),
    UCM_EVENT_SHMAT   = UCS_BIT(3),
    UCM_EVENT_SHMDT   = UCS_BIT(4),
    UCM_EVENT_SBRK    = UCS_BIT(5),
    UCM_EVENT_MADVISE = UCS_BIT(6),
    UCM_EVENT_BRK     = UCS_BIT(7),

    /* Addresses came or went, by whichever call. */
    UCM_EVENT_VM_MAPPED   = UCS_BIT(16),
    UCM_EVENT_VM_UNMAPPED = UCS_BIT(17)
} ucm_event_type_t;

/* The caller promises to report these events. */
void ucm_set_external_event(int events);

/* UCS_OK if registrations are safe against these events, as seen by the library itself or as
 * reported from outside. */
ucs_status_t ucm_test_events(int events);
ucs_status_t ucm_test_external_events(int events);

/* Reports an unmap. Safe in any thread and inside an allocator's hook, with or without a
 * context. */
void ucm_vm_munmap(void *address, size_t length);

UCS_API_END

#endif
