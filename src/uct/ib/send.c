/* Turning a caller's sends and one-sided operations into a lane's operations. */
#include "iface.h"

#include <ucs/sys/copy.h>
#include <ucs/sys/hashing.h>

#define UCT_IB_ZCOPY_MIN (4 * UCS_KIB)

enum {
    UCT_IB_RECENT_LOAN = 2 /* after those for local reads and writes */
};

static UCS_COLD ucs_status_t uct_ib_lane_refuse(uct_ib_lane_t *lane, bool is_message)
{
    if (lane->failure != UCS_OK && lane->is_deaf) {
        return lane->failure;
    }
    /* A failure that is still to be reported comes after the messages that did arrive. */
    if (is_message && lane->credits <= 0) {
        lane->wants_credits = true;
        return UCS_ERR_NO_RESOURCE;
    }
    lane->is_blocked = true;
    if (lane->room > 0) {
        uct_ib_lane_need_attention(lane);
    }
    return UCS_ERR_NO_RESOURCE;
}

UCS_INLINE bool uct_ib_lane_is_ready(uct_ib_lane_t *lane, bool needs_buffer)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);

    return uct_ib_lane_has_room(lane) && uct_ib_iface_has_op(iface) &&
           (!needs_buffer || ucs_likely(iface->buffers != NULL) || uct_ib_iface_add_buffers(iface));
}

/* There is a buffer. It becomes the operation's first piece. */
UCS_INLINE char *uct_ib_op_take_buffer(uct_ib_op_t *op, size_t length)
{
    uct_ib_iface_t *iface   = uct_ib_lane_iface(op->lane);
    uct_ib_buffer_t *buffer = iface->buffers;

    iface->buffers = buffer->next;
    op->buffer     = buffer;
    op->sge[0]     = (struct ibv_sge){(uintptr_t)buffer->data, (uint32_t)length, buffer->lkey};
    return buffer->data;
}

/* For bytes that could also be copied. Registering costs many copies, so it waits until a buffer
 * is seen again; and after a piece that was copied, the next ones are too, with no look-up. */
static uct_ib_region_t *uct_ib_region_if_cheap(uct_ib_iface_t *iface, const void *address,
                                               size_t length, unsigned access)
{
    uct_ib_region_t *region = NULL;

    if (length >= UCT_IB_ZCOPY_MIN && address != iface->copied_end) {
        uct_ib_sighting_t *sighting =
            &iface->sightings[((uintptr_t)address * UCS_HASH_MULTIPLIER >> 32) % UCT_IB_SIGHTINGS];
        if (sighting->address != address) {
            *sighting = (uct_ib_sighting_t){address, 0};
        }
        ucs_rcache_query_t query = {address, length, access, NULL,
                                    ++sighting->count == 2 ? UCS_RCACHE_FOR_KEEP : UCS_RCACHE_FIND};
        region = uct_ib_region_get(iface->port, &query, &iface->recent[access != 0]);
    }
    iface->copied_end = region == NULL ? (const char *)address + length : NULL;
    return region;
}

static void uct_ib_op_fill_send(uct_ib_op_t *op, const uct_message_t *message, bool may_lend)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(op->lane);
    char *data =
        uct_ib_op_take_buffer(op, iface->headroom + message->header_length) + iface->headroom;

    op->result = NULL;
    if (may_lend && message->pack == NULL) {
        op->region = uct_ib_region_if_cheap(iface, message->payload, message->length, 0);
    }
    if (op->region == NULL) {
        op->sge[0].length = (uint32_t)(iface->headroom + uct_message_write(message, data));
        return;
    }
    ucs_copy_short(data, message->header, message->header_length);
    op->sge[1] = (struct ibv_sge){(uintptr_t)message->payload, (uint32_t)message->length,
                                  op->region->mr->lkey};
}

ucs_status_t uct_ib_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
{
    uct_ib_lane_t *lane   = (uct_ib_lane_t *)base;
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);
    bool is_inline =
        iface->headroom + message->header_length + message->length <= iface->max_inline;

    if (ucs_unlikely(lane->credits <= 0 || !uct_ib_lane_is_ready(lane, !is_inline))) {
        return uct_ib_lane_refuse(lane, true);
    }
    uct_ib_op_t *op = uct_ib_op_start(lane, is_inline ? UCT_IB_OP_INLINE : UCT_IB_OP_SEND);
    op->immediate   = lane->immediate | message->id;
    lane->credits -= iface->credit_cost;
    if (is_inline) {
        op->sge[0].addr = (uintptr_t)op->bytes;
        op->sge[0].length =
            (uint32_t)(iface->headroom + uct_message_write(message, op->bytes + iface->headroom));
    } else {
        uct_ib_op_fill_send(op, message, comp != NULL);
    }
    uct_ib_op_enqueue(op);

    bool is_held =
        comp != NULL && (message->flags & UCT_SEND_MORE) && lane->num_queued < UCT_IB_BATCH;
    if (is_held || op->region != NULL) {
        op->comp = comp;
    }
    ucs_status_t status = op->comp != NULL ? UCS_INPROGRESS : UCS_OK;
    if (is_held) {
        uct_ib_lane_need_attention(lane);
        return status;
    }
    iface->ops.post(lane);
    if (ucs_unlikely(lane->num_queued > 0) && comp != NULL) {
        op->comp = comp; /* it is the last in the queue, and needs more calls to leave */
        return UCS_INPROGRESS;
    }
    return status;
}

static ucs_status_t uct_ib_op_submit(uct_ib_op_t *op, uct_mem_t remote, uct_completion_t *comp)
{
    op->remote = remote;
    op->comp   = comp;
    uct_ib_op_enqueue(op);
    uct_ib_lane_iface(op->lane)->ops.post(op->lane);
    return UCS_INPROGRESS;
}

static ucs_status_t uct_ib_transfer(uct_ib_lane_t *lane, const uct_rma_t *rma, bool is_put,
                                    uct_completion_t *comp)
{
    uct_ib_iface_t *iface    = uct_ib_lane_iface(lane);
    bool fits                = rma->local == NULL && rma->length <= iface->receives.size;
    ucs_rcache_query_t query = {rma->buffer, rma->length, is_put ? 0 : IBV_ACCESS_LOCAL_WRITE, NULL,
                                UCS_RCACHE_FOR_USE};

    if (!uct_ib_lane_is_ready(lane, fits)) {
        return uct_ib_lane_refuse(lane, false);
    }
    if (!(lane->super.caps & (is_put ? UCT_LANE_CAP_PUT : UCT_LANE_CAP_GET))) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_region_t *region =
        rma->local != NULL ? NULL
        : fits             ? uct_ib_region_if_cheap(iface, rma->buffer, rma->length, query.access)
                           : uct_ib_region_get(iface->port, &query, &iface->recent[!is_put]);
    const struct ibv_mr *mr = rma->local != NULL ? ((const uct_ib_mem_t *)rma->local)->mr
                              : region != NULL   ? region->mr
                                                 : NULL;
    if (mr == NULL && !fits) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_op_t *op = uct_ib_op_start(lane, is_put ? UCT_IB_OP_PUT : UCT_IB_OP_GET);
    op->region      = region;
    op->result      = is_put ? NULL : rma->buffer;
    if (mr != NULL) {
        op->sge[0] = (struct ibv_sge){(uintptr_t)rma->buffer, (uint32_t)rma->length, mr->lkey};
    } else {
        ucs_copy(uct_ib_op_take_buffer(op, rma->length), rma->buffer, is_put ? rma->length : 0);
    }
    return uct_ib_op_submit(op, rma->remote, comp);
}

ucs_status_t uct_ib_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_ib_transfer((uct_ib_lane_t *)lane, rma, false, comp);
}

ucs_status_t uct_ib_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_ib_transfer((uct_ib_lane_t *)lane, rma, true, comp);
}

bool uct_ib_put_inject(uct_lane_t *base, const void *payload, size_t length, uct_mem_t remote)
{
    uct_ib_lane_t *lane = (uct_ib_lane_t *)base;
    bool is_inline      = length <= uct_ib_lane_iface(lane)->max_inline_put;

    if (length == 0 || !(base->caps & UCT_LANE_CAP_PUT) || lane->num_queued > 0 ||
        !uct_ib_lane_is_ready(lane, !is_inline)) {
        return false;
    }
    uct_ib_op_t *op = uct_ib_op_start(lane, UCT_IB_OP_INJECTED_PUT);
    op->result      = NULL;
    op->sge[0]      = (struct ibv_sge){(uintptr_t)op->bytes, (uint32_t)length, 0};
    ucs_copy(is_inline ? op->bytes : uct_ib_op_take_buffer(op, length), payload, length);
    uct_ib_op_submit(op, remote, NULL);
    return true;
}

ucs_status_t uct_ib_atomic(uct_lane_t *base, const uct_atomic_t *atomic, uct_completion_t *comp)
{
    uct_ib_lane_t *lane = (uct_ib_lane_t *)base;

    if (!uct_ib_lane_is_ready(lane, true)) {
        return uct_ib_lane_refuse(lane, false);
    }
    if (!(base->caps & UCT_LANE_CAP_ATOMIC)) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_op_t *op =
        uct_ib_op_start(lane, atomic->compare_swap ? UCT_IB_OP_COMPARE_SWAP : UCT_IB_OP_ADD);
    uct_ib_op_take_buffer(op, sizeof(uint64_t));
    op->result      = atomic->result;
    op->operands[0] = atomic->compare_swap ? atomic->compare : atomic->value;
    op->operands[1] = atomic->value;
    return uct_ib_op_submit(op, atomic->remote, comp);
}

/* A send is complete once the peer's device or process has it. */
ucs_status_t uct_ib_flush(uct_lane_t *base, uct_completion_t *comp)
{
    uct_ib_lane_t *lane = (uct_ib_lane_t *)base;

    if (ucs_list_is_empty(&lane->ops)) {
        return lane->loss;
    }
    if (!uct_ib_iface_has_op(uct_ib_lane_iface(lane))) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_ib_op_t *op = uct_ib_op_start(lane, UCT_IB_OP_FLUSH);
    op->comp        = comp;
    op->is_done     = true;
    return UCS_INPROGRESS;
}

ucs_status_t uct_ib_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                         const void *owner, uct_mem_t **mem_p)
{
    uct_ib_iface_t *iface    = (uct_ib_iface_t *)lane->iface;
    ucs_rcache_query_t query = {address, length, uct_ib_rights(iface->port, access), owner,
                                UCS_RCACHE_FOR_USE};
    uct_ib_region_t *region =
        query.access == 0
            ? NULL
            : uct_ib_region_get(iface->port, &query, &iface->recent[UCT_IB_RECENT_LOAN]);

    if (region == NULL) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_mem_t *mem = ucs_mpool_get(&iface->loans);
    if (mem == NULL) {
        uct_ib_region_put(iface->port, region);
        return UCS_ERR_NO_MEMORY;
    }
    *mem = uct_ib_region_expose(region, address);
    ((uct_ib_lane_t *)lane)->has_lent |= owner != NULL;
    if (owner == iface->port) {
        mem->lane = lane;
        ucs_list_add_tail(&iface->shared_loans, &mem->link);
    }
    *mem_p = &mem->super;
    return UCS_OK;
}

void uct_ib_take_back(uct_lane_t *lane, uct_mem_t *base)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)lane->iface;
    uct_ib_mem_t *mem     = (uct_ib_mem_t *)base;

    if (mem->lane != NULL) {
        ucs_list_del(&mem->link);
    }
    if (!uct_ib_port_is_inherited(iface->port)) {
        if (mem->is_called_in) {
            ucs_rcache_give_up(iface->port->rcache, &mem->region->super, false);
        }
        uct_ib_region_put(iface->port, mem->region);
    }
    ucs_mpool_put(&iface->loans, mem);
}

void uct_ib_lane_call_in_loans(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);

    if (!lane->has_lent) {
        return;
    }
    ucs_rcache_revoke(iface->port->rcache, lane, true);
    ucs_rcache_revoke(iface->port->rcache, iface->port, false);
    ucs_list_for_each(uct_ib_mem_t, mem, &iface->shared_loans, link) {
        if (mem->lane == &lane->super) {
            mem->is_called_in = true;
            ucs_rcache_give_up(iface->port->rcache, &mem->region->super, true);
        }
    }
}

bool uct_ib_lane_loans_are_in(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);
    bool are_in           = true;

    if (lane->has_lent && !iface->is_abandoned) {
        ucs_list_for_each(uct_ib_mem_t, mem, &iface->shared_loans, link) {
            are_in &= mem->lane != &lane->super ||
                      ucs_rcache_try_revoke(iface->port->rcache, &mem->region->super);
        }
    }
    return are_in;
}

struct ibv_send_wr uct_ib_op_describe(uct_ib_op_t *op)
{
    static const enum ibv_wr_opcode opcodes[] = {[UCT_IB_OP_INLINE]       = IBV_WR_SEND_WITH_IMM,
                                                 [UCT_IB_OP_SEND]         = IBV_WR_SEND_WITH_IMM,
                                                 [UCT_IB_OP_GET]          = IBV_WR_RDMA_READ,
                                                 [UCT_IB_OP_PUT]          = IBV_WR_RDMA_WRITE,
                                                 [UCT_IB_OP_INJECTED_PUT] = IBV_WR_RDMA_WRITE,
                                                 [UCT_IB_OP_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                                 [UCT_IB_OP_COMPARE_SWAP] =
                                                     IBV_WR_ATOMIC_CMP_AND_SWP,
                                                 [UCT_IB_OP_PROBE] = IBV_WR_RDMA_WRITE};
    bool is_empty = op->sge[0].length == 0; /* to some devices, that length is 2 GiB */
    bool is_inline =
        op->kind == UCT_IB_OP_INLINE || (op->kind == UCT_IB_OP_INJECTED_PUT && op->buffer == NULL);
    struct ibv_send_wr wr = {.wr_id   = (uintptr_t)op,
                             .sg_list = &op->sge[is_empty],
                             .num_sge =
                                 !is_empty + (op->kind == UCT_IB_OP_SEND && op->region != NULL),
                             .opcode     = opcodes[op->kind],
                             .send_flags = IBV_SEND_SIGNALED | (is_inline ? IBV_SEND_INLINE : 0)};

    if (op->kind <= UCT_IB_OP_SEND) {
        wr.imm_data = op->immediate;
    } else if (op->kind == UCT_IB_OP_ADD || op->kind == UCT_IB_OP_COMPARE_SWAP) {
        wr.wr.atomic.remote_addr = op->remote.address;
        wr.wr.atomic.rkey        = (uint32_t)op->remote.key;
        wr.wr.atomic.compare_add = op->operands[0];
        wr.wr.atomic.swap        = op->operands[1];
    } else {
        wr.wr.rdma.remote_addr = op->remote.address;
        wr.wr.rdma.rkey        = (uint32_t)op->remote.key;
    }
    return wr;
}

/* It reads the peer's beacon, since the peer may unmap what was written once it sees the bytes. */
void uct_ib_op_follow_with_read(uct_ib_op_t *op, const uct_ib_rc_end_t *peer,
                                struct ibv_send_wr *wr, uint64_t write_id)
{
    const uct_ib_pages_t *sink = &uct_ib_lane_iface(op->lane)->port->beacon;

    op->sge[1]  = (struct ibv_sge){(uintptr_t)sink->base + UCT_IB_SINK, 1, sink->mr->lkey};
    wr[1]       = (struct ibv_send_wr){.wr_id      = (uintptr_t)op,
                                       .sg_list    = &op->sge[1],
                                       .num_sge    = 1,
                                       .opcode     = IBV_WR_RDMA_READ,
                                       .send_flags = IBV_SEND_SIGNALED,
                                       .wr.rdma    = {peer->beacon, peer->beacon_key}};
    wr[0].wr_id = write_id;
    wr[0].send_flags &= ~(unsigned)IBV_SEND_SIGNALED;
    wr[0].next = &wr[1];
}
