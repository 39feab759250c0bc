/* Putting a worker together from its transports and features, and driving it. */
#include "core.h"

#include <ucp/am/am.h>
#include <ucp/base/report.h>
#include <ucp/cm/cm.h>
#include <ucp/failover/failover.h>
#include <ucp/gpu/gpu.h>
#include <ucp/proto/eager.h>
#include <ucp/proto/rndv.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/tag.h>

#include <stdlib.h>

typedef struct {
    ucp_worker_t super;
    ucp_tag_match_t tags;
} ucp_whole_worker_t;

_Static_assert(offsetof(ucp_whole_worker_t, tags) == sizeof(ucp_worker_t), "see ucp_worker_tags");

static const ucp_feature_t *const ucp_features[] = {
    &ucp_conn_feature, &ucp_eager_feature,    &ucp_rndv_feature,   &ucp_tag_feature,
    &ucp_am_feature,   &ucp_cm_feature,       &ucp_stream_feature, &ucp_rma_feature,
    &ucp_gpu_feature,  &ucp_failover_feature, &ucp_info_feature,   NULL,
};

static void ucp_worker_step_out(uct_worker_t *uct)
{
    ucp_worker_t *worker = ucp_worker_of(uct);

    worker->is_stepped_out = true;
    ucp_worker_unlock(worker);
}

static void ucp_worker_step_in(uct_worker_t *uct)
{
    ucp_worker_t *worker = ucp_worker_of(uct);

    ucp_worker_lock(worker);
    worker->is_stepped_out = false;
}

static const uct_upcalls_t ucp_upcalls = {
    .accepted   = ucp_failover_on_accepted,
    .place      = ucp_failover_on_place,
    .placed     = ucp_lane_on_placed,
    .writable   = ucp_failover_on_writable,
    .failed     = ucp_failover_on_failed,
    .closed     = ucp_lane_on_closed,
    .step_out   = ucp_worker_step_out,
    .step_in    = ucp_worker_step_in,
    .is_awaited = ucp_lane_is_awaited,
};

static void ucp_handle_unknown(uct_lane_t *lane, const void *data, size_t length)
{
    ucp_conn_reject_message(lane->owner, "message id");
}

static void ucp_worker_add_features(ucp_worker_t *worker)
{
    for (unsigned id = 0; id < UCT_MESSAGE_IDS; id++) {
        worker->uct.handlers[id] = ucp_handle_unknown;
    }
    worker->features = ucp_features;
    for (const ucp_feature_t *const *feature = ucp_features; *feature != NULL; feature++) {
        for (const ucp_message_kind_t *kind = (*feature)->messages;
             kind != NULL && kind->handle != NULL; kind++) {
            worker->messages[kind->id]     = kind;
            worker->uct.handlers[kind->id] = kind->handle;
        }
    }
    ucp_features_call(worker, worker_init, worker);
}

static ucs_status_t ucp_worker_open_ifaces(ucp_worker_t *worker)
{
    const uct_domain_list_t *domains = &worker->context->domains;

    worker->uct.expected_peers = worker->context->estimated_peers;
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
        aligned_alloc(UCS_CACHE_LINE, ucs_align_up(sizeof(ucp_whole_worker_t), UCS_CACHE_LINE));
    if (worker == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    memset(worker, 0, sizeof(ucp_whole_worker_t));
    worker->context      = context;
    worker->thread_mode  = mode;
    worker->is_locking   = mode == UCS_THREAD_MODE_MULTI;
    worker->am_alignment = ucs_max(alignment, 1);
    worker->client_id    = ucp_field(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id, 0);
    worker->signal_fd    = -1;
    worker->waits_fd     = -1;
    ucp_entity_name(worker->name, ucp_field(params, UCP_WORKER_PARAM_FIELD_NAME, name, NULL),
                    worker);
    ucs_list_init(&worker->dirty);
    ucs_list_init(&worker->needy);
    ucs_list_init(&worker->deferred);
    ucs_list_init(&worker->link);
    ucp_eps_init(worker);
    ucp_request_pool_init(worker);
    ucp_desc_pools_init(worker);

    ucs_status_t status =
        uct_worker_init(&worker->uct, &ucp_upcalls, context->features & UCP_FEATURE_WAKEUP);
    ucp_worker_add_features(worker);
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
    ucp_chores_start(worker);
    ucp_worker_enlist(worker);
    *worker_p = worker;
    return UCS_OK;
}

void ucp_worker_destroy(ucp_worker_h worker)
{
    ucp_worker_delist(worker);
    ucp_report_visits(worker, NULL);
    ucp_dump_last_words(worker);
    ucp_worker_outlast_links(worker, ucp_workers_count() > 0);
    ucp_waits_withdraw(worker);
    ucp_worker_close_ifaces(worker);
    /* Only now has every peer lost its access to the buffers. */
    ucp_worker_visit_conns(worker, ucp_conn_abandon);
    ucp_eps_cleanup(worker);
    ucp_features_call(worker, worker_cleanup, worker);
    ucp_desc_pools_cleanup(worker);
    ucs_mpool_cleanup(&worker->requests);
    ucs_idtable_cleanup(&worker->request_ids);
    ucs_idtable_cleanup(&worker->conn_ids);
    ucp_worker_wakeup_cleanup(worker);
    uct_worker_cleanup(&worker->uct);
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

void ucp_request_cancel(ucp_worker_h worker, void *handle)
{
    ucp_request_t *request = ucp_request_of(handle);

    UCP_WORKER_GUARD(worker);
    if (request->status != UCS_INPROGRESS) {
        return;
    }
    if (request->state == UCP_STATE_POSTED) {
        ucp_tag_unpost(ucp_worker_tags(worker), request);
        request->info.length = 0;
        ucp_request_complete(request, UCS_ERR_CANCELED);
    } else if (request->state == UCP_STATE_STREAM_POSTED && request->data.offset == 0) {
        ucs_list_del(&request->link);
        ucp_request_complete(request, UCS_ERR_CANCELED);
    }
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
