/* The calls through which a runtime with memory hooks of its own feeds the registration cache. */
#include <ucm/api/ucm.h>
#include <ucs/rcache/unmap_log.h>

void ucm_set_external_event(int events)
{
    if (events & UCM_EVENT_VM_UNMAPPED) {
        ucs_unmap_log_set_external();
    }
}

/* Registrations are always safe: memory whose unmapping would go unseen is not cached. */
ucs_status_t ucm_test_events(int events)
{
    return UCS_OK;
}

ucs_status_t ucm_test_external_events(int events)
{
    return UCS_OK;
}

void ucm_vm_munmap(void *address, size_t length)
{
    uintptr_t start = (uintptr_t)address;

    ucs_unmap_log_write((ucs_address_range_t){start, start + ucs_min(length, UINTPTR_MAX - start)});
}
