#include "place.h"

#include "eager.h"
#include "rndv.h"

#include <ucp/am/am.h>
#include <ucp/tag/recv.h>

/* What is malformed gets no place, and is refused when it arrives as a message. */
void *ucp_on_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                   size_t length)
{
    ucp_conn_t *conn        = lane->owner;
    ucp_request_t **placing = &ucp_conn_lane(conn, lane)->placing;

    *placing = NULL;
    if (id == UCP_MSG_DATA && header_length == sizeof(ucp_wire_data_t)) {
        return ucp_rndv_place(conn, header, length, placing);
    }
    if (id == UCP_MSG_MORE && header_length == 0) {
        return ucp_sink_place(conn, NULL, length, NULL);
    }
    if (id == UCP_MSG_TAG_FIRST && header_length == sizeof(ucp_wire_tag_first_t)) {
        return ucp_sink_place(conn, header, length, ucp_tag_open_sink);
    }
    if (id == UCP_MSG_AM_FIRST && header_length == sizeof(ucp_wire_am_first_t)) {
        return ucp_sink_place(conn, header, length, ucp_am_open_sink);
    }
    return NULL;
}

void ucp_on_placed(uct_lane_t *lane)
{
    ucp_request_t *request = ucp_conn_lane(lane->owner, lane)->placing;

    if (request != NULL) {
        uct_completion_done(&request->comp, UCS_OK);
    } else {
        ucp_sink_placed(lane->owner);
    }
}
