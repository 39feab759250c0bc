/* A lane's life, and the completion of its operations. */
#include "iface.h"

#include <ucs/debug/log.h>

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UCT_IB_NO_ROOM     (1 << 20) /* more than any window */
#define UCT_IB_RETRY_PAUSE (100 * UCS_USEC)
#define UCT_IB_LONG_WAIT   (10 * UCS_SEC) /* for an answer, after which the user hears of it */
#define UCT_IB_HASTE       (2 * UCS_SEC)  /* the same, after which an impatient lane gives up */
#define UCT_IB_PROBES      8              /* in one `patience` */

static bool uct_ib_iface_add_numbers(uct_ib_iface_t *iface)
{
    uint32_t mask         = 2 * iface->number_mask + 1;
    uct_ib_lane_t **table = calloc((size_t)mask + 1, sizeof(uct_ib_lane_t *));

    if (table == NULL) {
        return false;
    }
    for (uint32_t i = 0; i <= iface->number_mask; i++) {
        if (iface->by_number[i] != NULL) {
            table[iface->by_number[i]->number & mask] = iface->by_number[i];
        }
    }
    free((void *)iface->by_number);
    iface->by_number   = table;
    iface->number_mask = mask;
    return true;
}

/* Numbers go round, so that a late packet does not find a new lane. 0 is never one. */
uct_ib_lane_t *uct_ib_lane_alloc(uct_ib_iface_t *iface, const uct_lane_key_t *key, size_t size)
{
    if (__atomic_load_n(&iface->is_closing, __ATOMIC_RELAXED) || iface->is_abandoned ||
        iface->num_numbered == UCT_IB_MAX_LANES ||
        (iface->num_numbered > iface->number_mask / 8 * 7 && !uct_ib_iface_add_numbers(iface))) {
        return NULL;
    }
    uct_ib_lane_t *lane = calloc(1, size);
    if (lane == NULL) {
        return NULL;
    }
    do {
        lane->number = ++iface->last_number & UINT32_MAX >> UCT_IB_NUMBER_SHIFT;
    } while (lane->number == 0 || iface->by_number[lane->number & iface->number_mask] != NULL);
    iface->by_number[lane->number & iface->number_mask] = lane;
    iface->num_numbered++;
    uct_lane_init(&lane->super, &iface->super, key);
    ucs_list_init(&lane->ops);
    ucs_list_init(&lane->queued);
    ucs_list_init(&lane->needy_link);
    return lane;
}

void uct_ib_lane_drop_number(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);

    iface->by_number[lane->number & iface->number_mask] = NULL;
    iface->num_numbered--;
}

void uct_ib_lane_adopt(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);

    lane->is_deaf = lane->is_closed = iface->is_closing;
    ucs_list_add_head(&iface->lanes, &lane->link);
    iface->num_lanes++;
    iface->num_connecting++;
    uct_poller_activate(&iface->super.poller);
    uct_poller_schedule(&iface->super.poller, iface->super.worker->now + UCT_IB_QUICK_TICK);
    uct_ib_lane_need_attention(lane);
}

static void uct_ib_op_release(uct_ib_op_t *op)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(op->lane);

    if (op->buffer != NULL) {
        op->buffer->next = iface->buffers;
        iface->buffers   = op->buffer;
        op->buffer       = NULL;
    }
    if (op->region != NULL) {
        uct_ib_region_put(iface->port, op->region);
        op->region = NULL;
    }
}

void uct_ib_lane_free(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);

    ucs_list_for_each(uct_ib_op_t, op, &lane->ops, link) {
        uct_ib_op_release(op);
    }
    ucs_list_del(&lane->link);
    ucs_list_del(&lane->needy_link);
    iface->num_lanes--;
    iface->num_connecting -= !lane->is_connected;
    uct_lane_free(&lane->super);
}

void uct_ib_lane_need_attention(uct_ib_lane_t *lane)
{
    ucs_list_del(&lane->needy_link);
    ucs_list_add_tail(&uct_ib_lane_iface(lane)->needy, &lane->needy_link);
    uct_ib_lane_iface(lane)->has_backlog = true;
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

void uct_ib_lane_set_credits(uct_ib_lane_t *lane, int credits)
{
    lane->credits = credits;
    if (lane->wants_credits && credits > 0) {
        lane->wants_credits = false;
        lane->is_blocked    = true;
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
        if (vasprintf(&lane->super.trouble, format, args) < 0) {
            lane->super.trouble = NULL;
        }
        va_end(args);
    }
    uct_ib_lane_need_attention(lane);
}

void uct_ib_lane_time_out(uct_ib_lane_t *lane, ucs_time_t silence)
{
    char peer[UCT_IB_PEER_TEXT];

    uct_ib_lane_fail(lane, lane->is_connected ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_UNREACHABLE,
                     "no answer from %s for %.1f s",
                     uct_ib_locator_text(uct_ib_lane_iface(lane)->ops.peer(lane), peer),
                     (double)silence / UCS_SEC);
}

void uct_ib_lane_fail_rc(uct_ib_lane_t *lane, enum ibv_wc_status error)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);
    char peer[UCT_IB_PEER_TEXT];

    if (!lane->is_closing) {
        uct_ib_lane_fail(lane,
                         !lane->is_connected             ? UCS_ERR_UNREACHABLE
                         : error == IBV_WC_RETRY_EXC_ERR ? UCS_ERR_ENDPOINT_TIMEOUT
                                                         : UCS_ERR_CONNECTION_RESET,
                         "%s, from GID index %u to %s", uct_verbs.wc_status_str(error),
                         iface->port->gid_index, uct_ib_locator_text(iface->ops.peer(lane), peer));
    }
}

static bool uct_ib_lane_is_ending(const uct_ib_lane_t *lane)
{
    return lane->is_closing || lane->failure != UCS_OK;
}

static bool uct_ib_lane_needs_probes(const uct_ib_lane_t *lane)
{
    const uct_ib_iface_t *iface  = uct_ib_lane_iface(lane);
    const uct_upcalls_t *upcalls = iface->super.worker->upcalls;

    return lane->super.watched || lane->super.patience != 0 ||
           (iface->ops.hears_no_death && !lane->is_deaf && upcalls->is_awaited != NULL &&
            upcalls->is_awaited(&lane->super));
}

void uct_ib_lane_check(uct_ib_lane_t *lane, ucs_time_t now)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(lane);
    ucs_time_t patience   = lane->super.patience;
    ucs_time_t interval   = iface->port->config.keepalive;
    ucs_time_t limit = !lane->is_connected && lane->super.impatient ? UCT_IB_HASTE : UCS_TIME_NEVER;
    char peer[UCT_IB_PEER_TEXT];

    if (uct_ib_lane_is_ending(lane)) {
        return;
    }
    interval = interval == UCS_OPTION_AUTO ? UCS_SEC : interval;
    if (patience != 0) {
        iface->patient_until = now + UCT_IB_LONG_WAIT;
        interval             = ucs_min(interval, patience / UCT_IB_PROBES);
        limit                = ucs_min(limit, patience);
    }
    if (limit != UCS_TIME_NEVER && __atomic_load_n(&iface->port->is_down, __ATOMIC_RELAXED)) {
        uct_ib_lane_fail(lane, lane->is_connected ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_UNREACHABLE,
                         "the port is down");
        return;
    }
    bool should_probe  = now - lane->probe_time >= interval && uct_ib_lane_needs_probes(lane);
    lane->probe_time   = should_probe ? now : lane->probe_time;
    ucs_time_t silence = iface->ops.check(lane, now, should_probe);
    if (silence < ucs_min(limit, lane->has_warned ? UCS_TIME_NEVER : UCT_IB_LONG_WAIT)) {
        lane->has_warned &= silence > 0;
        return;
    }
    /* The answer may have come while nobody polled. */
    uct_ib_iface_drain(iface);
    if (uct_ib_lane_is_ending(lane) || iface->ops.check(lane, now, false) < silence) {
        return;
    }
    if (silence >= limit) {
        uct_ib_lane_time_out(lane, silence);
    } else {
        lane->has_warned = true;
        ucs_log_distinct(lane->super.watched ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_WARN,
                         "a peer at %s has not answered over %s/%s for 10 s; still trying",
                         uct_ib_locator_text(iface->ops.peer(lane), peer),
                         uct_lane_resource(&lane->super)->transport, iface->port->name);
    }
}

void uct_ib_lane_close(uct_lane_t *base)
{
    uct_ib_lane_t *lane = (uct_ib_lane_t *)base;

    if (!lane->is_closing) {
        lane->is_closing = lane->is_deaf = true;
        lane->room -= UCT_IB_NO_ROOM;
        if (!uct_ib_port_is_inherited(uct_ib_lane_iface(lane)->port)) {
            uct_ib_lane_iface(lane)->ops.stop(lane);
        }
        uct_ib_lane_need_attention(lane);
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

void uct_ib_op_fail(uct_ib_op_t *op)
{
    uct_ib_lane_t *lane = op->lane;

    lane->loss = lane->failure != UCS_OK ? lane->failure : UCS_ERR_CANCELED;
    uct_ib_op_complete(op, lane->loss);
}

/* At the end of its iface, a lane closes once what it has sent is with the peer. */
static void uct_ib_lane_wind_up(uct_ib_lane_t *lane)
{
    if (lane->failure == UCS_OK && !ucs_list_is_empty(&lane->ops)) {
        return;
    }
    ucs_status_t status = lane->super.iface->transport->flush(&lane->super, NULL);
    if (status != UCS_INPROGRESS || lane->failure != UCS_OK) {
        uct_ib_lane_close(&lane->super);
    }
}

void uct_ib_lane_attend(uct_ib_lane_t *lane)
{
    uct_ib_iface_t *iface        = uct_ib_lane_iface(lane);
    const uct_upcalls_t *upcalls = iface->super.worker->upcalls;

    while (lane->num_queued > 0 && uct_ib_lane_is_ending(lane)) {
        uct_ib_op_fail(uct_ib_lane_dequeue(lane));
    }
    while (iface->is_abandoned && !ucs_list_is_empty(&lane->ops)) {
        uct_ib_op_fail(ucs_list_first(&lane->ops, uct_ib_op_t, link));
    }
    iface->ops.attend(lane);
    if (lane->is_closing) {
        if (!ucs_list_is_empty(&lane->ops)) {
            return;
        }
        if (!lane->is_closed && !uct_ib_lane_loans_are_in(lane)) {
            uct_ib_lane_sleep(lane, ucs_time_now() + UCT_IB_QUICK_TICK);
            return;
        }
        if (!lane->is_closed) {
            lane->is_closed = true;
            upcalls->closed(&lane->super);
        }
        if (iface->ops.release(lane)) {
            uct_ib_lane_free(lane);
        }
    } else if (iface->is_closing) {
        uct_ib_lane_wind_up(lane);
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
