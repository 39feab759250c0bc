/* Offers from a blocking send that must not wait for its receive. One that finds none gets until
 * the next progress call, since a caller often posts it as soon as its own send has ended. Then the
 * data is fetched into the descriptor, which becomes that of an eager message. */
#include "recv.h"

#include <ucp/proto/rndv.h>

static void ucp_tag_on_fetched(void *handle, ucs_status_t status, void *user_data)
{
    ucp_desc_t *desc = user_data;

    desc->flags &= ~UCP_DESC_PARTIAL;
    desc->status = status;
    ucp_tag_on_whole(ucp_request_of(handle)->conn, desc);
}

static void ucp_tag_fetch(ucp_conn_t *conn, ucp_desc_t *desc)
{
    ucp_request_t *request = ucp_request_get_internal(conn->worker);
    ucp_wire_offer_t offer;

    if (request == NULL) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
        return;
    }
    memcpy(&offer, desc->data, ucp_wire_offer_size((const void *)desc->data));
    desc->flags            = (desc->flags & ~(UCP_DESC_RNDV | UCP_DESC_URGENT)) | UCP_DESC_PARTIAL;
    request->callback.send = ucp_tag_on_fetched;
    request->user_data     = desc;
    ucp_data_init_bytes(&request->data, desc->data, desc->length);
    ucp_rndv_receive(request, conn, &offer);
}

void ucp_tag_note_urgent(ucp_conn_t *conn, ucp_desc_t *desc)
{
    ucp_desc_t *earlier = conn->urgent;

    conn->urgent            = desc;
    conn->urgent_has_waited = false;
    ucp_conn_need_attention(conn);
    /* Once the connection has failed, a receive of either reports that. */
    if (earlier != NULL && conn->status == UCS_OK) {
        ucp_tag_fetch(conn, earlier);
    }
}

void ucp_tag_attend_urgent(ucp_conn_t *conn)
{
    ucp_desc_t *desc = conn->urgent;

    if (conn->urgent_has_waited) {
        conn->urgent = NULL;
        ucp_tag_fetch(conn, desc);
    } else {
        conn->urgent_has_waited = true;
        ucp_conn_need_attention(conn);
    }
}
