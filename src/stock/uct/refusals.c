/* UCT's data path, which is not offered. Open MPI binds these names when it is loaded; its btl/uct
 * passes a memory domain over, in silence, when uct_md_query fails. No header declares them, and
 * none of them looks at its arguments. */
#include <ucs/type/status.h>

#define STOCK_REFUSE(name) \
    ucs_status_t name(void) \
    { \
        return UCS_ERR_UNSUPPORTED; \
    }

UCS_API_BEGIN

STOCK_REFUSE(uct_ep_connect_to_ep)
STOCK_REFUSE(uct_ep_create)
STOCK_REFUSE(uct_ep_destroy)
STOCK_REFUSE(uct_ep_get_address)
STOCK_REFUSE(uct_iface_close)
STOCK_REFUSE(uct_iface_get_address)
STOCK_REFUSE(uct_iface_get_device_address)
STOCK_REFUSE(uct_iface_open)
STOCK_REFUSE(uct_iface_query)
STOCK_REFUSE(uct_iface_set_am_handler)
STOCK_REFUSE(uct_md_iface_config_read)
STOCK_REFUSE(uct_md_mem_dereg)
STOCK_REFUSE(uct_md_mem_reg)
STOCK_REFUSE(uct_md_mkey_pack)
STOCK_REFUSE(uct_md_query)
STOCK_REFUSE(uct_rkey_release)
STOCK_REFUSE(uct_rkey_unpack)
STOCK_REFUSE(uct_worker_create)
STOCK_REFUSE(uct_worker_destroy)

UCS_API_END
