/* Turning a caller's sends and one-sided operations into a lane's operations. */
#include "iface.h"

#include <ucs/sys/copy.h>
#include <ucs/sys/hashing.h>

#define UCT_IB_ZCOPY_MIN (4 * UCS_KIB)

static UCS_COLD ucs_status_t uct_ib_lane_refuse(uct_ib_lane_t *lane)
{
    if (lane->failure != UCS_OK && lane->is_deaf) {
        return lane->failure;
    }
    /* A failure that is still to be reported comes after the messages that did arrive. */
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
           (!needs_buffer || uct_ib_iface_has_buffer(iface));
}

/* For bytes that could also be copied. Registering costs many copies, so it waits until a buffer
 * is seen again. */
static uct_ib_region_t *uct_ib_region_if_cheap(uct_ib_iface_t *iface, const void *address,
                                               size_t length, unsigned access)
{
    if (length < UCT_IB_ZCOPY_MIN) {
        return NULL;
    }
    uct_ib_sighting_t *sighting =
        &iface->sightings[((uintptr_t)address * UCS_HASH_MULTIPLIER >> 32) % UCT_IB_SIGHTINGS];
    if (sighting->address != address) {
        *sighting = (uct_ib_sighting_t){address, 0};
    }
    return uct_ib_region_get(uct_ib_iface_domain(iface), address, length, access, NULL,
                             ++sighting->count == 2 ? UCS_RCACHE_FOR_KEEP : UCS_RCACHE_FIND);
}

static void uct_ib_op_fill_send(uct_ib_op_t *op, const uct_message_t *message, bool may_lend)
{
    char *data = uct_ib_op_take_buffer(op, message->header_length);

    op->result = NULL;
    if (may_lend && message->pack == NULL) {
        op->region = uct_ib_region_if_cheap(uct_ib_lane_iface(op->lane), message->payload,
                                            message->length, 0);
    }
    if (op->region == NULL) {
        op->sge[0].length = (uint32_t)uct_message_write(message, data);
        return;
    }
    ucs_copy_short(data, message->header, message->header_length);
    op->sge[1] = (struct ibv_sge){(uintptr_t)message->payload, (uint32_t)message->length,
                                  op->region->mr->lkey};
}

ucs_status_t uct_ib_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
{
    uct_ib_lane_t *lane = (uct_ib_lane_t *)base;
    bool is_inline      = message->header_length + message->length <= lane->max_inline;

    if (ucs_unlikely(!uct_ib_lane_is_ready(lane, !is_inline))) {
        return uct_ib_lane_refuse(lane);
    }
    uct_ib_op_t *op = uct_ib_op_start(lane, is_inline ? UCT_IB_OP_INLINE : UCT_IB_OP_SEND);
    op->immediate   = lane->immediate | message->id;
    lane->immediate += UCT_IB_SEQUENCE_STEP;
    if (is_inline) {
        op->sge[0].addr   = (uintptr_t)op->bytes;
        op->sge[0].length = (uint32_t)uct_message_write(message, op->bytes);
    } else {
        uct_ib_op_fill_send(op, message, comp != NULL);
    }
    uct_ib_op_enqueue(op);

    bool is_held = comp != NULL &&
                   (message->flags & (UCT_SEND_MORE | UCT_SEND_NOW)) == UCT_SEND_MORE &&
                   lane->num_queued < UCT_IB_BATCH;
    if (is_held || op->region != NULL) {
        op->comp = comp;
    }
    ucs_status_t status = op->comp != NULL ? UCS_INPROGRESS : UCS_OK;
    if (is_held) {
        uct_ib_lane_need_attention(lane);
        return status;
    }
    uct_ib_lane_iface(lane)->ops.post(lane);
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
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);
    unsigned access       = is_put ? 0 : IBV_ACCESS_LOCAL_WRITE;
    bool fits             = rma->length <= UCT_IB_BUFFER_SIZE;

    if (!uct_ib_lane_is_ready(lane, fits)) {
        return uct_ib_lane_refuse(lane);
    }
    if (!(lane->super.caps & (is_put ? UCT_LANE_CAP_PUT : UCT_LANE_CAP_GET))) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_region_t *region =
        fits ? uct_ib_region_if_cheap(iface, rma->buffer, rma->length, access)
             : uct_ib_region_get(uct_ib_iface_domain(iface), rma->buffer, rma->length, access, NULL,
                                 UCS_RCACHE_FOR_USE);
    if (region == NULL && !fits) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_ib_op_t *op = uct_ib_op_start(lane, is_put ? UCT_IB_OP_PUT : UCT_IB_OP_GET);
    op->region      = region;
    op->result      = is_put ? NULL : rma->buffer;
    if (region != NULL) {
        op->sge[0] =
            (struct ibv_sge){(uintptr_t)rma->buffer, (uint32_t)rma->length, region->mr->lkey};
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

ucs_status_t uct_ib_atomic(uct_lane_t *base, const uct_atomic_t *atomic, uct_completion_t *comp)
{
    uct_ib_lane_t *lane = (uct_ib_lane_t *)base;

    if (!uct_ib_lane_is_ready(lane, true)) {
        return uct_ib_lane_refuse(lane);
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

/* The device's completion of a send means that the peer's device has it. */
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
    uct_ib_iface_t *iface = (uct_ib_iface_t *)lane->iface;
    uct_ib_mem_t *mem     = ucs_mpool_get(&iface->loans);

    if (mem == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (!uct_ib_mem_expose(uct_ib_iface_domain(iface), address, length, access, owner,
                           UCS_RCACHE_FOR_USE, mem)) {
        ucs_mpool_put(&iface->loans, mem);
        return UCS_ERR_UNSUPPORTED;
    }
    *mem_p = &mem->super;
    return UCS_OK;
}

void uct_ib_take_back(uct_lane_t *lane, uct_mem_t *mem)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)lane->iface;

    uct_ib_region_put(uct_ib_iface_domain(iface), ((uct_ib_mem_t *)mem)->region);
    ucs_mpool_put(&iface->loans, mem);
}
