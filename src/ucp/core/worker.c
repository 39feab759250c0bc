#include "worker.h"

#include "conn.h"
#include "info.h"

#include <ucp/am/am.h>
#include <ucp/cm/cm.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/rndv.h>
#include <ucp/rma/target.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/recv.h>

#include <stdlib.h>

static void ucp_handle_unknown(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_conn_reject_message(lane->owner, "message id");
}

static const uct_handler_t ucp_handlers[UCP_MSG_COUNT] = {
    [UCP_MSG_NOTICE] = ucp_conn_handle_notice,  [UCP_MSG_TAG] = ucp_tag_handle_whole,
    [UCP_MSG_TAG_FIRST] = ucp_tag_handle_first, [UCP_MSG_TAG_RTS] = ucp_tag_handle_rts,
    [UCP_MSG_AM] = ucp_am_handle_whole,         [UCP_MSG_AM_FIRST] = ucp_am_handle_first,
    [UCP_MSG_MORE] = ucp_sink_handle_more,      [UCP_MSG_STREAM] = ucp_stream_handle_data,
    [UCP_MSG_RTR] = ucp_rndv_handle_rtr,        [UCP_MSG_DATA] = ucp_rndv_handle_data,
    [UCP_MSG_DONE] = ucp_rndv_handle_done,      [UCP_MSG_PUT] = ucp_target_handle_put,
    [UCP_MSG_GET] = ucp_target_handle_get,      [UCP_MSG_ATOMIC] = ucp_target_handle_atomic,
};

static ucs_status_t ucp_worker_open_ifaces(ucp_worker_t *worker)
{
    const uct_domain_list_t *domains = &worker->context->domains;

    for (unsigned id = 0; id < UCT_MESSAGE_IDS; id++) {
        worker->uct.handlers[id] = id < UCP_MSG_COUNT ? ucp_handlers[id] : ucp_handle_unknown;
    }
    worker->uct.expected_peers              = worker->context->estimated_peers;
    worker->uct.burst_handlers[UCP_MSG_TAG] = ucp_tag_handle_burst;
    for (unsigned i = 0; i < domains->count; i++) {
        ucs_status_t status = uct_iface_open(domains->domains[i], &worker->uct, (uint8_t)i,
                                             &worker->ifaces[worker->num_ifaces]);
        if (status != UCS_OK && status != UCS_ERR_NO_DEVICE) {
            return status;
        }
        worker->num_ifaces += status == UCS_OK;
    }
    if (worker->num_ifaces == 0) {
        ucs_error("none of the selected devices could be opened: check UCX_NET_DEVICES");
        return UCS_ERR_NO_DEVICE;
    }
    return UCS_OK;
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p)
{
    ucs_thread_mode_t mode =
        ucp_field(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode, UCS_THREAD_MODE_SINGLE);
    size_t alignment = ucp_field(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment, 1);

    if (mode > UCS_THREAD_MODE_MULTI) {
        ucs_error("%d is no thread mode", mode);
        return UCS_ERR_INVALID_PARAM;
    }
    if ((alignment & (alignment - 1)) != 0 || alignment > UCS_MIB) {
        ucs_error("am_alignment is %zu, and must be a power of two up to 1 MiB", alignment);
        return UCS_ERR_INVALID_PARAM;
    }
    ucp_worker_t *worker =
        aligned_alloc(UCS_CACHE_LINE, ucs_align_up(sizeof(*worker), UCS_CACHE_LINE));
    if (worker == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    memset(worker, 0, sizeof(*worker));
    worker->context      = context;
    worker->thread_mode  = mode;
    worker->is_locking   = mode == UCS_THREAD_MODE_MULTI;
    worker->am_alignment = ucs_max(alignment, 1);
    worker->client_id    = ucp_field(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id, 0);
    worker->signal_fd    = -1;
    ucp_entity_name(worker->name, ucp_field(params, UCP_WORKER_PARAM_FIELD_NAME, name, NULL),
                    worker);
    ucs_list_init(&worker->dirty);
    ucs_list_init(&worker->needy);
    ucs_list_init(&worker->deferred);
    ucs_list_init(&worker->ready_streams);
    ucs_hash_init(&worker->eps);
    ucs_hash_init(&worker->peers);
    ucs_list_init(&worker->closed_peers.peers);
    ucs_list_init(&worker->lost_peers.peers);
    ucp_request_pool_init(worker);
    ucp_desc_pools_init(worker);
    ucp_tag_match_init(&worker->tags, context->config.max_unexpected);

    ucs_status_t status =
        uct_worker_init(&worker->uct, &ucp_upcalls, context->features & UCP_FEATURE_WAKEUP);
    if (status == UCS_OK) {
        status = ucp_worker_wakeup_init(worker, params);
    }
    if (status == UCS_OK) {
        status = ucp_worker_open_ifaces(worker);
    }
    if (status != UCS_OK) {
        ucp_worker_destroy(worker);
        return status;
    }
    ucp_info_worker_created(worker);
    *worker_p = worker;
    return UCS_OK;
}

static void ucp_worker_visit_conns(ucp_worker_t *worker, void (*visit)(ucp_conn_t *))
{
    for (uint32_t i = 0; i < worker->conn_ids.capacity; i++) {
        if (worker->conn_ids.slots[i].object != NULL) {
            visit(worker->conn_ids.slots[i].object);
        }
    }
}

/* The peer may be waiting to hear that its writes have landed. */
static void ucp_conn_part(ucp_conn_t *conn)
{
    if (conn->notice_due && ucp_conn_can_send(conn)) {
        ucp_conn_send_notice(conn);
    }
    ucp_conn_recall_loans(conn);
}

void ucp_worker_destroy(ucp_worker_h worker)
{
    ucp_info_worker_ending(worker);
    ucp_worker_visit_conns(worker, ucp_conn_part);
    while (worker->num_ifaces > 0) {
        uct_iface_close(worker->ifaces[--worker->num_ifaces]);
    }
    /* Only now has every peer lost its access to the buffers. */
    ucp_worker_visit_conns(worker, ucp_conn_abandon);
    ucp_ep_free_all(worker);
    ucp_cm_destroy(worker);
    ucp_tag_match_cleanup(&worker->tags, worker);
    ucp_desc_pools_cleanup(worker);
    ucs_mpool_cleanup(&worker->requests);
    ucs_idtable_cleanup(&worker->request_ids);
    ucs_idtable_cleanup(&worker->conn_ids);
    ucp_worker_wakeup_cleanup(worker);
    uct_worker_cleanup(&worker->uct);
    free(worker->am_handlers);
    free(worker);
}

static UCS_NOINLINE unsigned ucp_worker_attend(ucp_worker_t *worker, unsigned count)
{
    bool is_quiet = count == 0;
    ucs_list_t due;

    worker->uct.in_progress = true;
    /* Another thread may still be asleep, with no claim on what this call has changed. */
    if (worker->armed && (!worker->is_locking || count > 0)) {
        ucp_worker_disarm(worker);
    }
    worker->attention = worker->armed;
    count += ucp_request_run_deferred(worker);
    ucs_list_init(&due);
    ucs_list_splice_tail(&due, &worker->needy);
    while (!ucs_list_is_empty(&due)) {
        ucp_conn_t *conn = ucs_list_first(&due, ucp_conn_t, needy_link);
        ucs_list_del_init(&conn->needy_link);
        count += ucp_conn_attend(conn, is_quiet);
    }
    worker->uct.in_progress = false;
    return count;
}

UCS_INLINE unsigned ucp_worker_progress_unlocked(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->uct.in_progress)) {
        return 0; /* from a callback */
    }
    unsigned count = uct_worker_progress(&worker->uct);
    return ucs_unlikely(worker->attention) ? ucp_worker_attend(worker, count) : count;
}

static UCS_NOINLINE unsigned ucp_worker_progress_locked(ucp_worker_t *worker)
{
    UCP_WORKER_GUARD(worker);
    return ucp_worker_progress_unlocked(worker);
}

unsigned ucp_worker_progress(ucp_worker_h worker)
{
    return ucs_unlikely(worker->is_locking) ? ucp_worker_progress_locked(worker)
                                            : ucp_worker_progress_unlocked(worker);
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr)
{
    uint32_t flags = ucp_field(attr, UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS, address_flags, 0);

    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE) {
        attr->thread_mode = worker->thread_mode;
    }
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER) {
        attr->max_am_header = UCP_AM_MAX_HEADER;
    }
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_NAME) {
        memcpy(attr->name, worker->name, sizeof(attr->name));
    }
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING) {
        attr->max_debug_string = 128;
    }
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS) {
        return ucp_address_pack(worker, flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY, &attr->address,
                                &attr->address_length);
    }
    return UCS_OK;
}
