#include "raw.h"

#include <ucp/conn/conn.h>

ucs_status_t raw_send(ucp_ep_h ep, uint8_t id, const void *data, size_t length)
{
    return ucp_conn_send(ep->conn, id, data, length, NULL, 0);
}
