/* libucp exports this too, for programs that link it alone and count on it to bring libucs. */
#include <stock/core/services.h>

const char *ucs_status_string(ucs_status_t status)
{
    return ucp_laneway_services.status_string(status);
}
