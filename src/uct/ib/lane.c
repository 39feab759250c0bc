/* A lane's life, and the completion of its operations. */
#include "iface.h"

#include <ucs/debug/log.h>

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UCT_IB_NO_ROOM     (1 << 20) /* more than any window */
#define UCT_IB_RETRY_PAUSE (100 * UCS_USEC)

/* Numbers go round, so that a late packet does not find a new lane. 0 is never one. */
uct_ib_lane_t *uct_ib_lane_create(uct_ib_iface_t *iface, const uct_lane_key_t *key)
{
    uct_ib_lane_t *lane = iface->num_lanes < UCT_IB_MAX_LANES - 1 && !iface->is_closing
                              ? calloc(1, iface->ops.lane_size)
                              : NULL;

    if (lane == NULL) {
        return NULL;
    }
    do {
        lane->number = ++iface->last_number;
    } while (lane->number == 0 || iface->by_number[lane->number] != NULL);
    uct_lane_init(&lane->super, &iface->super, key);
    ucs_list_init(&lane->ops);
    ucs_list_init(&lane->queued);
    ucs_list_init(&lane->needy_link);
    ucs_list_add_tail(&iface->lanes, &lane->link);
    iface->by_number[lane->number] = lane;
    iface->num_lanes++;
    iface->num_connecting++;
    uct_poller_activate(&iface->super.poller);
    uct_poller_schedule(&iface->super.poller, 0);
    uct_ib_lane_need_attention(lane);
    return lane;
}

void uct_ib_lane_free(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);

    ucs_list_for_each(uct_ib_op_t, op, &lane->ops, link) {
        uct_ib_op_release(op);
    }
    ucs_list_del(&lane->link);
    ucs_list_del(&lane->needy_link);
    iface->by_number[lane->number] = NULL;
    iface->num_lanes--;
    iface->num_connecting -= !lane->is_connected;
    free(lane);
}

void uct_ib_lane_need_attention(uct_ib_lane_t *lane)
{
    ucs_list_del(&lane->needy_link);
    ucs_list_add_tail(&uct_ib_lane_iface(lane)->needy, &lane->needy_link);
    uct_ib_iface_note_backlog(uct_ib_lane_iface(lane));
}

void uct_ib_lane_sleep(uct_ib_lane_t *lane, ucs_time_t until)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);

    if (ucs_list_is_empty(&lane->needy_link)) {
        ucs_list_add_tail(&iface->sleeping, &lane->needy_link);
    }
    iface->wake_time = ucs_min(iface->wake_time, until);
    uct_poller_schedule(&iface->super.poller, until);
}

void uct_ib_lane_connected(uct_ib_lane_t *lane)
{
    if (!lane->is_connected) {
        lane->is_connected = true;
        lane->room += uct_ib_lane_iface(lane)->ops.window;
        uct_ib_lane_iface(lane)->num_connecting--;
        uct_ib_lane_need_attention(lane);
    }
}

void uct_ib_lane_fail(uct_ib_lane_t *lane, ucs_status_t status, const char *format, ...)
{
    va_list args;

    if (lane->failure != UCS_OK) {
        return;
    }
    lane->failure = status;
    lane->room -= UCT_IB_NO_ROOM;
    if (format != NULL) {
        va_start(args, format);
        vsnprintf(lane->super.trouble, sizeof(lane->super.trouble), format, args);
        va_end(args);
    }
    uct_ib_lane_need_attention(lane);
}

void uct_ib_lane_close(uct_lane_t *base)
{
    uct_ib_lane_t *lane = (uct_ib_lane_t *)base;

    if (!lane->is_closing) {
        lane->is_closing = lane->is_deaf = true;
        lane->room -= UCT_IB_NO_ROOM;
        uct_ib_lane_iface(lane)->ops.stop(lane);
        uct_ib_lane_need_attention(lane);
    }
}

void uct_ib_op_release(uct_ib_op_t *op)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(op->lane);

    if (op->buffer != NULL) {
        op->buffer->next = iface->buffers;
        iface->buffers   = op->buffer;
        op->buffer       = NULL;
    }
    if (op->region != NULL) {
        uct_ib_region_put(uct_ib_iface_domain(iface), op->region);
        op->region = NULL;
    }
}

/* The caller hears of an operation at once, but the window moves on only in order. */
void uct_ib_op_complete(uct_ib_op_t *op, ucs_status_t status)
{
    uct_ib_lane_t *lane    = op->lane;
    uct_completion_t *comp = op->comp;

    if (op->kind != UCT_IB_OP_INLINE) {
        if (op->buffer != NULL && op->result != NULL && status == UCS_OK) {
            memcpy(op->result, op->buffer->data, op->sge[0].length);
        }
        uct_ib_op_release(op);
    }
    op->is_done = true;
    op->comp    = NULL;
    if (comp != NULL) {
        uct_completion_done(comp, status);
    }
    while (!ucs_list_is_empty(&lane->ops) &&
           (op = ucs_list_first(&lane->ops, uct_ib_op_t, link))->is_done) {
        comp = op->comp; /* of a flush */
        lane->room += op->places;
        ucs_list_del(&op->link);
        ucs_mpool_put(&uct_ib_lane_iface(lane)->op_pool, op);
        if (ucs_unlikely(comp != NULL)) {
            uct_completion_done(comp, lane->loss);
        }
    }
    if (ucs_unlikely(lane->is_blocked || lane->is_closing)) {
        uct_ib_lane_need_attention(lane);
    }
}

void uct_ib_lane_cancel_queued(uct_ib_lane_t *lane)
{
    for (unsigned left = lane->num_queued; left > 0; left--) {
        uct_ib_op_t *op = uct_ib_lane_dequeue(lane);
        if (op->kind == UCT_IB_OP_CONTROL) {
            uct_ib_op_enqueue(op);
        } else {
            uct_ib_op_fail(op);
        }
    }
}

void uct_ib_op_fail(uct_ib_op_t *op)
{
    uct_ib_lane_t *lane = op->lane;

    lane->loss = lane->failure != UCS_OK ? lane->failure : UCS_ERR_CANCELED;
    uct_ib_op_complete(op, lane->loss);
}

void uct_ib_lane_attend(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface        = uct_ib_lane_iface(lane);
    const uct_upcalls_t *upcalls = iface->super.worker->upcalls;

    if (lane->is_closing || lane->failure != UCS_OK) {
        uct_ib_lane_cancel_queued(lane);
    }
    iface->ops.attend(lane);
    if (lane->is_closing) {
        if (!ucs_list_is_empty(&lane->ops)) {
            return;
        }
        if (!lane->is_closed) {
            lane->is_closed = true;
            upcalls->closed(&lane->super);
        }
        if (iface->ops.release(lane, false)) {
            uct_ib_lane_free(lane);
        }
    } else if (lane->failure != UCS_OK && !lane->is_deaf) {
        uct_ib_iface_drain(iface);
        if (!lane->is_deaf) {
            lane->is_deaf = true;
            upcalls->failed(&lane->super, lane->failure);
        }
    } else if (lane->is_blocked && lane->room > 0 && !lane->is_deaf) {
        /* The lane's own completions will not tell when the iface has room again. */
        if (iface->room > 0 && iface->buffers != NULL) {
            lane->is_blocked = false;
            upcalls->writable(&lane->super);
        } else {
            uct_ib_lane_sleep(lane, ucs_time_now() + UCT_IB_RETRY_PAUSE);
        }
    }
}
