/* Operations that have waited a long time. While there are any, a worker lists them in a memory
 * file, which `ucx_info --waiting` finds among the process's descriptors. So looking needs no
 * signal, no setting and no debugger, and nothing outlasts the process. */
#include "core.h"

#include <ucp/stream/stream.h>
#include <ucp/tag/match.h>

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define UCP_WAITS_PERIOD_SECONDS 5
#define UCP_WAITS_LONG           3  /* sightings */
#define UCP_WAITS_DEPTH          32 /* of each queue, whose oldest are in front */
#define UCP_WAITS_LINES          32
#define UCP_WAITS_TEXT           (256 * (UCP_WAITS_LINES + 2))

typedef struct {
    FILE *stream;
    size_t lines;
} ucp_waits_t;

/* Starts a line if the request has waited long. */
static bool ucp_waits_sight(ucp_waits_t *waits, ucp_request_t *request)
{
    request->sightings += request->sightings < UINT8_MAX;
    if (request->sightings < UCP_WAITS_LONG || waits->lines++ >= UCP_WAITS_LINES) {
        return false;
    }
    fprintf(waits->stream, "  over %u s: %s, %zu bytes, ",
            (request->sightings - 1) * UCP_WAITS_PERIOD_SECONDS, ucp_request_state_name(request),
            request->data.length);
    return true;
}

static void ucp_waits_sight_receive(ucs_hash_node_t *node, void *arg)
{
    ucp_request_t *request = ucs_container_of(node, ucp_request_t, node);
    ucp_waits_t *waits     = arg;

    if (ucp_waits_sight(waits, request)) {
        fprintf(waits->stream, "nothing has matched tag 0x%" PRIx64 " with mask 0x%" PRIx64 "\n",
                request->info.sender_tag & request->tag_mask, request->tag_mask);
    }
}

static void ucp_waits_print_peer(FILE *stream, const ucp_conn_t *conn, const char *reason)
{
    const ucp_address_body_t *address = conn->ep->address;

    if (address != NULL) {
        fprintf(stream, "process %u on %.*s", address->pid, (int)sizeof(address->host_name),
                address->host_name);
    } else {
        fprintf(stream, "worker %016" PRIx64, conn->ep->peer_id);
    }
    if (conn->lane != NULL) {
        fprintf(stream, " over %s/%s", uct_lane_resource(conn->lane)->transport,
                uct_lane_resource(conn->lane)->device);
    }
    fprintf(stream, ": %s\n",
            conn->state < UCP_CONN_OPEN ? "it has not been reached yet"
            : conn->lane != NULL && ucp_conn_lane_bit(conn, conn->lane) == 0 ? "no link reaches it"
                                                                             : reason);
}

static void ucp_waits_sight_queue(ucp_waits_t *waits, const ucp_conn_t *conn, ucs_list_t *queue,
                                  const char *reason)
{
    size_t depth = 0;

    ucs_list_for_each(ucp_request_t, request, queue, link) {
        if (depth++ == UCP_WAITS_DEPTH) {
            break;
        }
        if (ucp_waits_sight(waits, request)) {
            bool is_unmatched =
                request->state == UCP_STATE_RTS_SENT || request->state == UCP_STATE_WAIT_MATCH;
            ucp_waits_print_peer(waits->stream, conn,
                                 is_unmatched ? "it has not received this" : reason);
        }
    }
}

static void ucp_waits_sight_conn(ucp_waits_t *waits, ucp_conn_t *conn)
{
    ucp_request_t *oldest = ucs_list_first(&conn->order.issued, ucp_request_t, order);

    ucp_waits_sight_queue(waits, conn, &conn->pending, "it has no room, or a fence waits for it");
    ucp_waits_sight_queue(waits, conn, &conn->bulk, "it has no room");
    ucp_waits_sight_queue(waits, conn, &conn->held,
                          conn->state < UCP_CONN_TORN_DOWN ? "it does not read its stream"
                                                           : "a lane to it is still closing");
    ucp_waits_sight_queue(waits, conn, &conn->waiting, "it has not answered");
    if (conn->stream != NULL) {
        ucp_waits_sight_queue(waits, conn, &conn->stream->receives, "it has not sent enough");
    }
    if (!ucs_list_is_empty(&conn->order.issued) && oldest->state == UCP_STATE_FLUSHING &&
        ucp_waits_sight(waits, oldest)) {
        ucp_waits_print_peer(waits->stream, conn, "it has not confirmed earlier work");
    }
}

void ucp_waits_withdraw(ucp_worker_t *worker)
{
    if (worker->waits_fd >= 0) {
        close(worker->waits_fd);
        worker->waits_fd = -1;
    }
}

/* Whatever fails here costs only the list. A file past `ulimit -f` would raise a signal. */
static void ucp_waits_publish(ucp_worker_t *worker, const char *text, size_t size)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size <= limit.rlim_cur) {
        int fd = memfd_create("laneway-waiting", MFD_CLOEXEC);
        if (fd >= 0 && write(fd, text, size) < 0) {
            close(fd);
            fd = -1;
        }
        ucp_waits_withdraw(worker);
        worker->waits_fd = fd;
    }
}

void ucp_waits_watch(ucp_worker_t *worker, ucs_time_t now)
{
    char text[UCP_WAITS_TEXT];
    ucp_waits_t waits = {now < worker->next_watch ? NULL : fmemopen(text, sizeof(text), "w")};

    if (waits.stream == NULL) {
        return;
    }
    worker->next_watch = now + UCP_WAITS_PERIOD_SECONDS * UCS_SEC;
    fprintf(waits.stream, "worker %016" PRIx64 " (%s) waits:\n", worker->uct.id, worker->name);
    for (uint32_t i = 0; i < worker->conn_ids.capacity; i++) {
        if (worker->conn_ids.slots[i].object != NULL) {
            ucp_waits_sight_conn(&waits, worker->conn_ids.slots[i].object);
        }
    }
    ucp_tag_visit_posted(ucp_worker_tags(worker), ucp_waits_sight_receive, &waits);
    if (waits.lines > UCP_WAITS_LINES) {
        fprintf(waits.stream, "  and %zu more\n", waits.lines - UCP_WAITS_LINES);
    }
    long size = ftell(waits.stream);
    if (fclose(waits.stream) == 0 && waits.lines > 0) {
        ucp_waits_publish(worker, text, (size_t)size);
    } else {
        ucp_waits_withdraw(worker);
    }
}
