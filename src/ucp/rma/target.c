/* The target's side of one-sided operations that come as messages. */
#include "mem.h"
#include "rma.h"

#include <ucp/gpu/gpu.h>
#include <ucp/proto/rndv.h>

/* One notice acknowledges all the writes of a progress call. Where a notice costs next to nothing,
 * the first write has one of its own, since a flush may be waiting. */
static void ucp_target_count_write(ucp_conn_t *conn, ucs_status_t status)
{
    conn->order.writes_done++;
    conn->notice_due = true;
    if (status != UCS_OK) {
        conn->order.refused_write = status;
    }
    if (ucs_list_is_empty(&conn->needy_link) && ucp_conn_can_send(conn) &&
        !conn->lane->iface->transport->is_network) {
        ucp_conn_send_notice(conn);
    }
    ucp_conn_need_attention(conn);
}

static void ucp_target_handle_put(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_target_t *target = data;
    ucp_conn_t *conn                = lane->owner;

    if (__builtin_sub_overflow(length, sizeof(*target), &length)) {
        ucp_conn_reject_message(conn, "put");
        return;
    }
    ucs_status_t status = ucp_region_enter(conn->worker, target->token, target->address, length,
                                           UCP_MEM_MAP_PROT_REMOTE_WRITE);
    if (status == UCS_OK) {
        ucs_data_fence(); /* for other threads, which may poll a flag that follows data */
        if (ucs_unlikely(conn->worker->last_region.is_device)) {
            status = ucp_gpu_take_put(conn, (void *)target->address, target + 1, length);
        } else {
            ucp_access_copy((void *)target->address, target + 1, length);
        }
        ucp_region_leave(conn->worker);
    }
    ucp_target_count_write(conn, status);
}

/* A short reply that the lane has room for needs no request. */
static bool ucp_target_try_reply(ucp_conn_t *conn, uint64_t peer_id, const void *data,
                                 size_t length)
{
    ucp_wire_data_t header = {peer_id, 0};

    return ucp_conn_try_send(conn, UCP_MSG_DATA, &header, sizeof(header), data, length);
}

/* NULL if the connection has ended. */
static ucp_request_t *ucp_target_get_reply(ucp_conn_t *conn, uint64_t peer_id)
{
    ucp_request_t *request = conn->status == UCS_OK ? ucp_request_get_internal(conn->worker) : NULL;

    if (request != NULL) {
        ucp_request_bind(request, conn);
        request->peer_id = peer_id;
    } else if (conn->status == UCS_OK) {
        ucp_conn_abort(conn, UCS_ERR_NO_MEMORY);
    }
    return request;
}

/* The region may be unmapped while the reply waits for room. */
static ucs_status_t ucp_target_advance_get(ucp_request_t *request)
{
    ucp_worker_t *worker = request->worker;
    ucs_status_t status =
        ucp_region_enter(worker, request->rma.wire.target.token, (uintptr_t)request->data.buffer,
                         request->data.length, UCP_MEM_MAP_PROT_REMOTE_READ);

    if (status == UCS_OK) {
        status = ucp_rndv_advance_data(request);
        ucp_region_leave(worker);
        return status;
    }
    ucp_conn_send_done(request->conn, request->peer_id, status);
    ucp_request_drain(request, UCP_STATE_LEAVING, ucp_request_finish);
    return UCS_OK;
}

static ucs_status_t ucp_target_adopt(ucp_request_t *request)
{
    ucs_gpu_memory_t memory;

    return ucp_gpu_detect(request->worker, request->data.buffer, &memory)
               ? ucp_gpu_adopt(&request->data, request->worker, &memory)
               : UCS_ERR_INVALID_ADDR;
}

static void ucp_target_handle_get(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_get_t *get = data;

    if (length != sizeof(*get)) {
        ucp_conn_reject_message(lane->owner, "get");
        return;
    }
    ucp_conn_t *conn    = lane->owner;
    ucp_wire_get_t wire = *get;
    ucs_status_t status = ucp_region_enter(conn->worker, wire.target.token, wire.target.address,
                                           wire.length, UCP_MEM_MAP_PROT_REMOTE_READ);
    if (status != UCS_OK) {
        ucp_conn_send_done(conn, wire.id, status);
        return;
    }
    bool is_device = conn->worker->last_region.is_device && wire.length > 0;
    bool is_sent =
        !is_device && ucp_target_try_reply(conn, wire.id, (void *)wire.target.address, wire.length);
    ucp_region_leave(conn->worker);
    ucp_request_t *request = is_sent ? NULL : ucp_target_get_reply(conn, wire.id);
    if (request != NULL) {
        request->rma.wire.target = wire.target;
        ucp_data_init_bytes(&request->data, (void *)wire.target.address, wire.length);
        if (is_device && (status = ucp_target_adopt(request)) != UCS_OK) {
            ucp_conn_send_done(conn, wire.id, status);
            ucp_request_finish(request);
            return;
        }
        if (is_device && ucp_gpu_has_company(&request->data, wire.target.token)) {
            /* The gets that have come with this one share its batch. */
            request->state   = UCP_STATE_SENDING_DATA;
            request->advance = ucp_target_advance_get;
            ucs_list_add_tail(&conn->bulk, &request->link);
            ucp_conn_need_attention(conn);
            return;
        }
        ucp_request_continue(request, UCP_STATE_SENDING_DATA, ucp_target_advance_get);
    }
}

/* Atomic against this process's other workers, and not against kernels. */
static UCS_NOINLINE ucs_status_t ucp_target_run_on_device(ucp_worker_t *worker,
                                                          const ucp_wire_atomic_t *wire,
                                                          uint64_t *old)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    void *address               = (void *)wire->target.address;
    ucs_gpu_memory_t memory;
    union {
        uint64_t wide;
        uint32_t narrow;
    } word = {0};

    if (!ucp_gpu_detect(worker, address, &memory)) {
        return UCS_ERR_INVALID_ADDR;
    }
    pthread_mutex_lock(&lock);
    ucs_status_t status = ucp_gpu_move_now(worker, &memory, address, &word, wire->size, true);
    *old = ucp_access_atomic(&word, wire->size, wire->op, wire->value, wire->compare);
    if (status == UCS_OK && word.wide != *old) {
        status = ucp_gpu_move_now(worker, &memory, address, &word, wire->size, false);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static void ucp_target_handle_atomic(uct_lane_t *lane, const void *data, size_t length)
{
    const ucp_wire_atomic_t *atomic = data;
    ucp_conn_t *conn                = lane->owner;
    uint64_t old                    = 0;

    if (length != sizeof(*atomic)) {
        ucp_conn_reject_message(conn, "atomic operation");
        return;
    }
    ucp_wire_atomic_t wire = *atomic;
    ucs_status_t status    = UCS_ERR_INVALID_PARAM;
    if (ucp_access_atomic_is_valid(wire.target.address, wire.size, wire.op)) {
        status = ucp_region_enter(conn->worker, wire.target.token, wire.target.address, wire.size,
                                  UCP_MEM_MAP_PROT_REMOTE_WRITE |
                                      (wire.id != 0 ? UCP_MEM_MAP_PROT_REMOTE_READ : 0));
    }
    if (status == UCS_OK) {
        if (ucs_unlikely(conn->worker->last_region.is_device)) {
            status = ucp_target_run_on_device(conn->worker, &wire, &old);
        } else {
            old = ucp_access_atomic((void *)wire.target.address, wire.size, wire.op, wire.value,
                                    wire.compare);
        }
        ucp_region_leave(conn->worker);
    }
    if (wire.id == 0) {
        ucp_target_count_write(conn, status);
    } else if (status != UCS_OK) {
        ucp_conn_send_done(conn, wire.id, status);
    } else if (!ucp_target_try_reply(conn, wire.id, &old, wire.size)) {
        ucp_request_t *request = ucp_target_get_reply(conn, wire.id);
        if (request != NULL) {
            request->rma.wire.value = old;
            ucp_data_init_bytes(&request->data, &request->rma.wire.value, wire.size);
            ucp_request_continue(request, UCP_STATE_SENDING_DATA, ucp_rndv_advance_data);
        }
    }
}

const ucp_feature_t ucp_rma_feature = {
    .messages =
        (const ucp_message_kind_t[]){
            {UCP_MSG_PUT, ucp_target_handle_put},
            {UCP_MSG_GET, ucp_target_handle_get},
            {UCP_MSG_ATOMIC, ucp_target_handle_atomic},
            {0},
        },
};
