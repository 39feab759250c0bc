/* Putting messages back in sequence, and keeping them for the worker. */
#include "dgram.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define UCT_DGRAM_MAX_LEAD      65536 /* far more than a sender's window */
#define UCT_DGRAM_LANE_RECEIVES 8

/* A slot without a work request is a copy. */
void uct_dgram_slots_free(uct_dgram_iface_t *iface, ucs_list_t *slots)
{
    ucs_list_for_each(uct_ib_slot_t, slot, slots, link) {
        if (slot->wr.sg_list == NULL) {
            free(slot);
        } else {
            iface->num_kept--;
            uct_dgram_recycle(iface, slot);
        }
    }
    ucs_list_init(slots);
}

/* It does without them where locked memory is short, and tries again at twice the lanes. */
void uct_dgram_iface_add_receives(uct_dgram_iface_t *iface)
{
    uct_ib_receives_t *receives = &iface->super.receives;
    unsigned lanes              = iface->super.num_numbered;
    uint64_t wanted =
        ucs_min(ucs_max((uint64_t)lanes * UCT_DGRAM_LANE_RECEIVES, UCT_IB_BASE_RECEIVES),
                iface->max_receives);

    if ((lanes & (lanes - 1)) == 0 && wanted > receives->depth) {
        uct_ib_receives_add(receives, iface->super.port, (unsigned)wanted - receives->depth);
        uct_ib_receives_post(receives);
    }
}

/* The slot itself, or a copy: with more than half kept, the awaited message might find none. */
static uct_ib_slot_t *uct_dgram_keep(uct_dgram_iface_t *iface, uct_ib_slot_t *slot, size_t length,
                                     bool must_copy)
{
    if (!must_copy && iface->num_kept < iface->super.receives.depth / 2) {
        iface->num_kept++;
        return slot;
    }
    uct_ib_slot_t *copy = malloc(sizeof(*copy) + length);
    if (copy != NULL) {
        *copy = (uct_ib_slot_t){.sge.addr = (uintptr_t)(copy + 1)};
        memcpy(copy + 1, (const void *)slot->sge.addr, length);
    }
    return copy;
}

void uct_dgram_lane_take_early(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    ucs_list_for_each(uct_ib_slot_t, slot, &lane->early, link) {
        if (slot->sequence != lane->expected || lane->peer_number == 0) {
            break;
        }
        ucs_list_del(&slot->link);
        ucs_list_add_tail(&iface->arrived, &slot->link);
        iface->has_news = true;
        lane->expected++;
    }
    if (lane->is_peer_gone && lane->state == UCT_DGRAM_JOINED) {
        lane->deadline = 0; /* more of its last messages may follow */
    }
}

/* Whatever was sent is taken, so that it arrives even if its sender exits. But past as many copies
 * as there are buffers, a peer is told to wait. It hears that before it can send another window. */
static void uct_dgram_lane_charge(uct_dgram_lane_t *lane)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    if (++iface->num_copied > iface->super.receives.depth && !lane->holds_peer) {
        lane->holds_peer = true;
        uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
        uct_dgram_lane_tell(lane);
    }
}

/* True if the lane has kept the slot. */
static bool uct_dgram_lane_receive(uct_dgram_lane_t *lane, const struct ibv_wc *wc, bool is_absent)
{
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    uct_ib_slot_t *slot      = uct_ib_completed_slot(wc);
    const uct_dgram_header_t *header =
        (const uct_dgram_header_t *)(slot->sge.addr + (iface->is_lossy ? UCT_DGRAM_GRH : 0));
    uint32_t lead       = header->sequence - lane->expected;
    uint32_t other      = UINT32_MAX;
    ucs_list_t *before  = lane->early.prev;
    uct_ib_slot_t *kept = NULL;

    if (iface->is_lossy && lane->state == UCT_DGRAM_JOINED) {
        uct_dgram_lane_acknowledge(lane, header->expected, false);
        uct_dgram_lane_start_timer(lane);
        if (lead != 0 || (wc->imm_data & UCT_IB_IMMEDIATE_FLAG) ||
            !ucs_list_is_empty(&lane->early)) {
            uct_dgram_lane_say(lane, UCT_DGRAM_STATUS);
        }
    }
    while (before != &lane->early &&
           (other = ucs_container_of(before, uct_ib_slot_t, link)->sequence - lane->expected) >
               lead) {
        before = before->prev;
    }
    if (lead >= UCT_DGRAM_MAX_LEAD || lead == other) {
        return false;
    }
    if ((kept = uct_dgram_keep(iface, slot, wc->byte_len, is_absent)) == NULL) {
        uct_dgram_lane_fail(lane, UCT_DGRAM_CAUSE_NO_MEMORY, 0);
        return false;
    }
    kept->lane     = &lane->super.super;
    kept->sequence = header->sequence;
    kept->length   = (uint16_t)wc->byte_len;
    kept->id       = wc->imm_data % UCT_MESSAGE_IDS;
    ucs_list_add_head(before, &kept->link);
    uct_dgram_lane_take_early(lane);
    if (is_absent) {
        uct_dgram_lane_charge(lane);
    }
    return kept == slot;
}

static void uct_dgram_handle_receive(uct_dgram_iface_t *iface, const struct ibv_wc *wc,
                                     bool is_absent)
{
    uct_ib_slot_t *slot = uct_ib_completed_slot(wc);
    size_t lead         = iface->is_lossy ? UCT_DGRAM_GRH : 0;

    /* Else it is no packet of ours, or the queue pair has had an error. */
    if (wc->status == IBV_WC_SUCCESS && (wc->wc_flags & IBV_WC_WITH_IMM) &&
        wc->byte_len >= lead + iface->super.headroom) {
        uct_dgram_lane_t *lane = (uct_dgram_lane_t *)uct_ib_iface_find(
            &iface->super, wc->imm_data >> UCT_IB_NUMBER_SHIFT);
        if (wc->imm_data == 0) {
            uct_dgram_handle_control(iface, (const char *)slot->sge.addr + lead,
                                     wc->byte_len - lead);
        } else if (lane != NULL && lane->super.source_qp == wc->src_qp &&
                   lane->state != UCT_DGRAM_CLOSED && uct_dgram_lane_receive(lane, wc, is_absent)) {
            return;
        }
    } else if (wc->status == IBV_WC_WR_FLUSH_ERR) {
        uct_ib_iface_fail(&iface->super, "receiving datagrams", EIO);
        return;
    }
    uct_dgram_recycle(iface, slot);
}

void uct_dgram_handle(uct_dgram_iface_t *iface, const struct ibv_wc *completions, int count,
                      bool is_absent)
{
    if (ucs_unlikely(count < 0)) {
        uct_ib_iface_fail(&iface->super, "polling", EIO);
    }
    for (int i = 0; i < count; i++) {
        if (completions[i].wr_id & UCT_IB_WR_RECEIVE) {
            uct_dgram_handle_receive(iface, &completions[i], is_absent);
        } else {
            uct_dgram_handle_sent(iface, &completions[i]);
        }
    }
    if (!ucs_list_is_empty(&iface->ready)) {
        uct_dgram_iface_transmit(iface);
    }
}
