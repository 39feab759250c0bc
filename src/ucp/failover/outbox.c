/* The sending side: messages are kept until the peer has them. */
#include "failover.h"

#include <stdlib.h>

/* Past this, a sender waits for acknowledgements. */
#define UCP_OUTBOX_LIMIT (8 * UCS_MIB)

typedef struct {
    ucs_list_t link;
    uct_completion_t posts;   /* that lanes have yet to complete */
    uct_completion_t *caller; /* NULL once it is complete */
    const char *payload;      /* the caller's, or else in `bytes` */
    ucs_mpool_t *pool;        /* NULL if it is from malloc */
    uint32_t length;
    uint8_t id;
    uint8_t header_length;
    bool is_taken; /* by a lane, whole */
    bool is_acked;
    char bytes[];
} ucp_kept_t;

static ucp_failover_t *ucp_lane_failover(const uct_lane_t *lane)
{
    return ((ucp_conn_t *)lane->owner)->failover;
}

static bool ucp_kept_is_copy(const ucp_kept_t *kept)
{
    return kept->payload == kept->bytes + kept->header_length;
}

static void ucp_kept_free(ucp_kept_t *kept)
{
    if (kept != NULL && kept->pool != NULL) {
        ucs_mpool_put(kept->pool, kept);
    } else {
        free(kept);
    }
}

/* A copy is done, for its caller, as it would be with no failover: once a lane is done with it. */
static void ucp_kept_review(ucp_kept_t *kept)
{
    uct_completion_t *caller = kept->caller;

    if (kept->posts.count > 0) {
        return;
    }
    if (kept->is_acked) {
        ucs_list_del(&kept->link);
        ucp_kept_free(kept);
    } else if (ucp_kept_is_copy(kept) && kept->is_taken) {
        kept->caller = NULL;
    } else {
        return;
    }
    if (caller != NULL) {
        uct_completion_done(caller, UCS_OK);
    }
}

static void ucp_kept_on_posted(uct_completion_t *comp)
{
    ucp_kept_review(ucs_container_of(comp, ucp_kept_t, posts));
}

/* `copied`: how many bytes of payload it has room for. */
UCS_INLINE ucp_kept_t *ucp_kept_create(ucp_failover_t *failover, uint8_t id, size_t header_length,
                                       size_t copied)
{
    size_t size = sizeof(ucp_kept_t) + header_length + copied;
    ucs_mpool_t *pool =
        size <= sizeof(ucp_desc_t) + UCP_DESC_SHORT ? failover->conn->worker->desc_pools : NULL;
    ucp_kept_t *kept = pool != NULL ? ucs_mpool_get(pool) : malloc(size);

    if (kept != NULL) {
        *kept = (ucp_kept_t){.posts         = {ucp_kept_on_posted, 0, UCS_OK},
                             .payload       = kept->bytes + header_length,
                             .pool          = pool,
                             .length        = (uint32_t)copied,
                             .id            = id,
                             .header_length = (uint8_t)header_length};
    }
    return kept;
}

static ucp_conn_t *ucp_outbox_conn(ucp_outbox_t *out)
{
    return ucs_container_of(out, ucp_failover_t, out)->conn;
}

static void ucp_outbox_keep(ucp_outbox_t *out, ucp_kept_t *kept)
{
    ucp_outbox_conn(out)->order.is_keeping = true;
    ucs_list_add_tail(&out->kept, &kept->link);
    out->bytes += sizeof(*kept) + kept->length;
    if (out->next == &out->kept && !kept->is_taken) {
        out->next = &kept->link;
    }
}

static ucs_status_t ucp_kept_post(ucp_kept_t *kept, uct_lane_t *lane, const uct_message_t *message)
{
    /* One more than the lane's, so that it is not reviewed from inside the call. */
    kept->posts.count += 2;
    ucs_status_t status = lane->iface->transport->send(lane, message, &kept->posts);
    kept->posts.count -= status == UCS_INPROGRESS ? 1 : 2;
    return status == UCS_INPROGRESS ? UCS_OK : status;
}

UCS_INLINE ucs_status_t ucp_outbox_post_next(ucp_outbox_t *out, uct_lane_t *lane, uint8_t flags)
{
    ucp_kept_t *kept      = ucs_container_of(out->next, ucp_kept_t, link);
    size_t length         = kept->header_length + kept->length;
    uct_message_t message = {kept->id | UCP_MSG_COUNTED,
                             flags,
                             kept->header_length,
                             kept->bytes,
                             kept->payload,
                             kept->length};
    ucs_status_t status   = UCS_OK;

    if (out->next_offset == 0 && length <= lane->max_message) {
        return ucp_kept_post(kept, lane, &message);
    }
    while (status == UCS_OK && out->next_offset < length) {
        ucp_wire_part_t part = {UCP_FAILOVER_PART, kept->id, (uint32_t)length};
        size_t offset        = out->next_offset;
        bool is_header       = offset < kept->header_length;
        message              = (uct_message_t){UCP_MSG_FAILOVER,
                                               0,
                                               sizeof(part),
                                               &part,
                                  is_header ? kept->bytes + offset
                                                         : kept->payload + (offset - kept->header_length),
                                               ucs_min((is_header ? kept->header_length : length) - offset,
                                                       lane->max_message - sizeof(part))};
        status               = ucp_kept_post(kept, lane, &message);
        out->next_offset += status == UCS_OK ? message.length : 0;
    }
    return status;
}

/* An error needs no answer: the lane will fail, and what is kept goes again. */
UCS_INLINE bool ucp_outbox_push_next(ucp_outbox_t *out, uct_lane_t *lane, uint8_t flags)
{
    if (ucp_outbox_post_next(out, lane, flags) != UCS_OK) {
        return false;
    }
    ucs_container_of(out->next, ucp_kept_t, link)->is_taken = true;
    out->next                                               = out->next->next;
    out->next_offset                                        = 0;
    return true;
}

/* A lane numbers what it carries, so nothing is skipped that it has yet to take. */
static void ucp_outbox_release(ucp_outbox_t *out)
{
    while (out->first < out->acked && out->kept.next != &out->kept &&
           (out->kept.next != out->next || !out->is_resumed)) {
        ucp_kept_t *kept = ucs_list_first(&out->kept, ucp_kept_t, link);
        out->next        = out->next == &kept->link ? kept->link.next : out->next;
        out->first++;
        out->bytes -= sizeof(*kept) + kept->length;
        kept->is_acked = true;
        ucs_list_del(&kept->link);
        ucs_list_add_tail(&out->released, &kept->link);
        ucp_outbox_conn(out)->order.is_keeping = !ucs_list_is_empty(&out->kept);
        ucp_kept_review(kept);
    }
}

ucs_status_t ucp_outbox_send_plain(uct_lane_t *lane, const void *message, size_t length)
{
    uct_message_t plain = {UCP_MSG_FAILOVER, 0, (uint8_t)length, message};

    return lane->iface->transport->send(lane, &plain, NULL);
}

ucs_status_t ucp_outbox_send_resume(const ucp_failover_t *failover, uct_lane_t *lane,
                                    uint16_t epoch)
{
    ucp_wire_resume_t resume = {
        UCP_FAILOVER_RESUME,    failover->out.has_gap && lane != failover->out.gap_lane,
        failover->conn->serial, epoch,
        failover->token,        failover->out.first};

    return ucp_outbox_send_plain(lane, &resume, sizeof(resume));
}

/* Whether the main lane is ready for a new message. No callback runs. */
static bool ucp_outbox_is_clear(ucp_failover_t *failover)
{
    ucp_outbox_t *out = &failover->out;
    uct_lane_t *lane  = failover->conn->lane;

    if (ucs_unlikely(!out->is_resumed) && ucp_failover_is_up(failover) &&
        ucp_outbox_send_resume(failover, lane, failover->epoch) == UCS_OK) {
        out->is_resumed = true;
        ucp_lane_limit_patience(lane);
        ucp_conn_need_attention(failover->conn);
    }
    /* One with a caller is left to ucp_outbox_push, which may complete it. */
    while (out->is_resumed && out->next != &out->kept &&
           ucs_container_of(out->next, ucp_kept_t, link)->caller == NULL &&
           ucp_outbox_push_next(out, lane, 0)) {
    }
    return out->is_resumed && out->next == &out->kept;
}

bool ucp_outbox_push(ucp_failover_t *failover)
{
    ucp_outbox_t *out = &failover->out;
    ucp_conn_t *conn  = failover->conn;

    while (conn->status == UCS_OK && !ucp_outbox_is_clear(failover) && out->is_resumed) {
        ucp_kept_t *kept = ucs_container_of(out->next, ucp_kept_t, link);
        if (!ucp_outbox_push_next(out, conn->lane, 0)) {
            break;
        }
        ucp_kept_review(kept);
    }
    ucp_outbox_release(out);
    return conn->status == UCS_OK && out->is_resumed && out->next == &out->kept;
}

static bool ucp_outbox_has_room(ucp_failover_t *failover)
{
    return ucp_outbox_is_clear(failover) && failover->out.bytes < UCP_OUTBOX_LIMIT;
}

static ucs_status_t ucp_outbox_send(uct_lane_t *lane, const uct_message_t *message,
                                    uct_completion_t *comp)
{
    ucp_failover_t *failover = ucp_lane_failover(lane);
    ucp_outbox_t *out        = &failover->out;

    if (!ucp_outbox_has_room(failover)) {
        return UCS_ERR_NO_RESOURCE;
    }
    bool is_lent = (message->flags & UCP_SEND_MAY_WAIT) && message->pack == NULL &&
                   message->length >= UCP_FAILOVER_LONG_MESSAGE;
    ucp_kept_t *kept = ucp_kept_create(failover, message->id, message->header_length,
                                       is_lent ? 0 : message->length);
    if (kept == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (is_lent) {
        ucs_copy(kept->bytes, message->header, message->header_length);
        kept->payload = message->payload;
        kept->length  = message->length;
    } else {
        kept->length = uct_message_write(message, kept->bytes) - message->header_length;
    }
    if (comp == NULL) {
        uct_message_t counted = *message;
        counted.id |= UCP_MSG_COUNTED;
        kept->is_taken = lane->iface->transport->send(lane, &counted, NULL) == UCS_OK;
        if (!kept->is_taken) {
            ucp_kept_free(kept);
            return UCS_ERR_NO_RESOURCE;
        }
    }
    ucp_outbox_keep(out, kept);
    if (comp == NULL || (ucp_outbox_push_next(out, lane, message->flags & UCT_SEND_MORE) &&
                         !is_lent && kept->posts.count == 0)) {
        return UCS_OK;
    }
    kept->caller = comp;
    return UCS_INPROGRESS;
}

static bool ucp_outbox_inject(uct_lane_t *lane, uint8_t id, uint64_t header, const void *payload,
                              size_t length)
{
    ucp_failover_t *failover = ucp_lane_failover(lane);
    ucp_kept_t *kept         = ucp_outbox_has_room(failover)
                                   ? ucp_kept_create(failover, id, sizeof(header), length)
                                   : NULL;

    if (kept == NULL ||
        !lane->iface->transport->inject(lane, id | UCP_MSG_COUNTED, header, payload, length)) {
        ucp_kept_free(kept);
        return false;
    }
    memcpy(kept->bytes, &header, sizeof(header));
    ucs_copy(kept->bytes + sizeof(header), payload, length);
    kept->is_taken = true;
    ucp_outbox_keep(&failover->out, kept);
    return true;
}

static ucs_status_t ucp_outbox_flush(uct_lane_t *lane, uct_completion_t *comp)
{
    ucp_failover_t *failover = ucp_lane_failover(lane);

    if (ucs_list_is_empty(&failover->out.kept)) {
        return UCS_OK;
    }
    if (!ucp_outbox_is_clear(failover)) {
        return UCS_ERR_NO_RESOURCE;
    }
    return lane->iface->transport->flush != NULL ? lane->iface->transport->flush(lane, comp)
                                                 : UCS_OK;
}

const uct_transport_t ucp_outbox_carrier = {
    .send = ucp_outbox_send, .inject = ucp_outbox_inject, .flush = ucp_outbox_flush};

ucs_status_t ucp_outbox_add_address(ucp_failover_t *failover)
{
    ucp_address_t *address;
    size_t length;
    ucs_status_t status = ucp_address_pack(failover->conn->worker, true, &address, &length);

    if (status != UCS_OK) {
        return status;
    }
    ucp_kept_t *kept = ucp_kept_create(failover, UCP_MSG_FAILOVER, 0, length);
    if (kept != NULL) {
        memcpy(kept->bytes, address, length);
        ucp_outbox_keep(&failover->out, kept);
    }
    free(address);
    return kept != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void ucp_outbox_rewind(ucp_outbox_t *out)
{
    out->next        = out->kept.next;
    out->next_offset = 0;
    out->is_resumed  = false;
}

void ucp_outbox_handle_ack(ucp_failover_t *failover, uint64_t received)
{
    ucp_outbox_t *out = &failover->out;

    out->acked   = ucs_max(out->acked, received);
    out->has_gap = false;
    ucp_conn_need_attention(failover->conn);
    ucp_outbox_release(out);
}

void ucp_outbox_cleanup(ucp_outbox_t *out)
{
    ucs_list_splice_tail(&out->kept, &out->released);
    ucs_list_for_each(ucp_kept_t, kept, &out->kept, link) {
        ucp_kept_free(kept);
    }
}
