/* libucp exports these too, so that it hears of unmaps when it is preloaded beside stock libucm. */
#include <stock/core/services.h>
#include <ucm/api/ucm.h>

void ucm_set_external_event(int events)
{
    ucp_laneway_services.set_external_event(events);
}

ucs_status_t ucm_test_events(int events)
{
    return ucp_laneway_services.test_events(events);
}

ucs_status_t ucm_test_external_events(int events)
{
    return ucp_laneway_services.test_external_events(events);
}

void ucm_vm_munmap(void *address, size_t length)
{
    ucp_laneway_services.vm_munmap(address, length);
}
