#include "raw.h"

#include <ucp/cm/handshake.h>
#include <ucp/failover/failover.h>

ucs_status_t raw_send(ucp_ep_h ep, uint8_t id, const void *data, size_t length)
{
    return ucp_conn_send(ep->conn, id, data, length, NULL, 0);
}

void raw_age_handshake(ucp_ep_h client, uint64_t nanoseconds)
{
    client->conn->handshake->dialed -= nanoseconds;
    client->conn->handshake->began -= nanoseconds;
}

size_t raw_kept_for_replay(ucp_ep_h ep)
{
    return ep->conn->failover->out.bytes;
}
