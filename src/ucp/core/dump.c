/* A worker's state, and its counters. */
#include "core.h"

#include <ucp/conn/flush.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/match.h>

#include <inttypes.h>
#include <unistd.h>

#define UCP_DUMP_LINES 32 /* of each list */

typedef struct {
    FILE *stream;
    size_t count;
} ucp_listing_t;

static bool ucp_listing_has_room(ucp_listing_t *listing)
{
    if (listing->count++ == UCP_DUMP_LINES) {
        fprintf(listing->stream, "#     and more\n");
    }
    return listing->count <= UCP_DUMP_LINES;
}

static void ucp_dump_count(ucs_hash_node_t *node, void *listing)
{
    ((ucp_listing_t *)listing)->count++;
}

static void ucp_dump_receive(ucs_hash_node_t *node, void *arg)
{
    const ucp_request_t *request = ucs_container_of(node, ucp_request_t, node);
    ucp_listing_t *listing       = arg;

    if (ucp_listing_has_room(listing)) {
        fprintf(listing->stream, "#     tag 0x%" PRIx64 " mask 0x%" PRIx64 ", room for %zu bytes\n",
                request->info.sender_tag & request->tag_mask, request->tag_mask,
                request->data.length);
    }
}

static void ucp_dump_tags(const ucp_tag_match_t *tags, FILE *stream)
{
    ucp_listing_t listing = {stream, 0};

    ucp_tag_visit_posted(tags, ucp_dump_count, &listing);
    fprintf(stream, "#   posted receives: %zu\n", listing.count);
    listing.count = 0;
    ucp_tag_visit_posted(tags, ucp_dump_receive, &listing);
    listing.count = 0;
    fprintf(stream, "#   unexpected messages: %zu\n", ucs_list_length(&tags->unexpected));
    ucs_list_for_each(ucp_desc_t, desc, &tags->unexpected, link) {
        if (!ucp_listing_has_room(&listing)) {
            break;
        }
        fprintf(stream, "#     tag 0x%" PRIx64 ", %zu bytes, %s\n", desc->tag, desc->length,
                desc->flags & UCP_DESC_RNDV      ? "rendezvous"
                : desc->flags & UCP_DESC_PARTIAL ? "still arriving"
                                                 : "eager");
    }
}

static void ucp_dump_conn(const ucp_conn_t *conn, FILE *stream)
{
    static const ucs_list_t none = {(ucs_list_t *)&none, (ucs_list_t *)&none};
    const ucs_list_t *lists[]    = {&conn->pending, &conn->bulk, &conn->held, &conn->waiting,
                                 conn->stream != NULL ? &conn->stream->receives : &none};
    ucp_listing_t listing        = {stream, 0};
    bool is_idle                 = ucp_conn_is_flushed(conn) && conn->close_request == NULL;

    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        is_idle &= ucs_list_is_empty(lists[i]);
    }
    if (is_idle) {
        return;
    }
    fprintf(stream, "#   peer %016" PRIx64 " over %s: %s%s, %u writes unacknowledged\n",
            conn->ep->peer_id,
            conn->lane != NULL ? uct_lane_resource(conn->lane)->transport : "no lane",
            conn->status != UCS_OK ? ucs_status_string(conn->status) : ucp_conn_state_name(conn),
            conn->close_request != NULL ? ", closing" : "",
            conn->order.writes_sent - conn->order.writes_acked);
    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_for_each(ucp_request_t, request, lists[i], link) {
            if (!ucp_listing_has_room(&listing)) {
                return;
            }
            fprintf(stream, "#     %s, %zu bytes\n", ucp_request_state_name(request),
                    request->data.length);
        }
    }
}

static void ucp_dump_counters(const ucp_worker_t *worker, FILE *stream)
{
    for (unsigned i = 0; i < worker->num_ifaces; i++) {
        const uct_resource_t *resource = worker->ifaces[i]->domain->resources;
        const uint64_t *counts         = worker->counts[worker->ifaces[i]->index];
        fprintf(stream,
                "#   process %d sent over %s/%s: eager %" PRIu64 ", rendezvous %" PRIu64
                ", one-sided by message %" PRIu64 ", zero-copy %" PRIu64 "\n",
                getpid(), resource->transport, resource->device, counts[UCP_COUNT_EAGER],
                counts[UCP_COUNT_RNDV], counts[UCP_COUNT_RMA_MESSAGE], counts[UCP_COUNT_RMA_ZCOPY]);
    }
}

void ucp_worker_print_info(ucp_worker_h worker, FILE *stream)
{
    UCP_WORKER_GUARD(worker);
    flockfile(stream);
    fprintf(stream, "#\n# UCP worker %s\n#\n#   connections: %u\n", worker->name,
            worker->conn_ids.count);
    ucp_dump_counters(worker, stream);
    ucp_dump_tags(ucp_worker_tags(worker), stream);
    for (uint32_t i = 0; i < worker->conn_ids.capacity; i++) {
        if (worker->conn_ids.slots[i].object != NULL) {
            ucp_dump_conn(worker->conn_ids.slots[i].object, stream);
        }
    }
    fprintf(stream, "#\n");
    funlockfile(stream);
}

void ucp_dump_last_words(ucp_worker_t *worker)
{
    if (worker->context->config.counters) {
        ucp_dump_counters(worker, stderr);
    }
    if (ucs_log_level >= UCS_LOG_LEVEL_DIAG) {
        size_t requests = ucs_mpool_in_use(&worker->requests);
        size_t messages = ucs_list_length(&ucp_worker_tags(worker)->unexpected);
        if (requests + messages > 0) {
            ucs_diag("worker %s ends with %zu requests unfreed and %zu messages unreceived",
                     worker->name, requests, messages);
        }
    }
}
