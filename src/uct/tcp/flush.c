/* A flush ends when the peer's kernel has acknowledged the last message. No event tells of that, so
 * it is polled for, less often as it ages. */
#include "tcp.h"

#define UCT_TCP_FIRST_FLUSH_POLL (20 * UCS_USEC)
#define UCT_TCP_LAST_FLUSH_POLL  (10 * UCS_MSEC)

bool uct_tcp_is_delivered(uct_tcp_lane_t *lane, uint64_t offset)
{
    uct_tcp_merge_progress(lane);
    if (!uct_tcp_dial_is_heard(lane) || lane->out == NULL || lane->tx.written < offset ||
        (lane->dialed != NULL && lane->dialed != lane->out)) {
        return false;
    }
    return offset == 0 || uct_tcp_socket_unacknowledged(lane->out) <= lane->tx.written - offset;
}

ucs_status_t uct_tcp_flush(uct_lane_t *base, uct_completion_t *comp)
{
    uct_tcp_lane_t *lane = (uct_tcp_lane_t *)base;
    uct_tcp_hub_t *hub   = lane->hub;

    if (lane->failure != UCS_OK) {
        return lane->failure;
    }
    if (lane->flush.comp != NULL) {
        lane->flush.is_refused = true;
        return UCS_ERR_NO_RESOURCE;
    }
    if (uct_tcp_is_delivered(lane, lane->tx.owed)) {
        return UCS_OK;
    }
    lane->flush.comp      = comp;
    lane->flush.mark      = lane->tx.owed;
    lane->flush.since     = ucs_time_now();
    lane->flush.has_asked = false;
    ucs_list_add_tail(&hub->flushing, &lane->flush.link);
    hub->next_flush_poll = lane->flush.since + UCT_TCP_FIRST_FLUSH_POLL;
    uct_poller_schedule(&hub->poller, hub->next_flush_poll);
    return UCS_INPROGRESS;
}

unsigned uct_tcp_flush_progress(uct_tcp_lane_t *lane)
{
    uct_completion_t *comp = lane->flush.comp;
    bool is_delivered      = comp != NULL && uct_tcp_is_delivered(lane, lane->flush.mark);

    if (comp == NULL || (!is_delivered && !uct_tcp_lane_is_stopped(lane))) {
        return 0;
    }
    lane->flush.comp = NULL;
    ucs_list_del_init(&lane->flush.link);
    lane->tx.is_refused |= lane->flush.is_refused;
    lane->flush.is_refused = false;
    uct_completion_done(comp, is_delivered ? UCS_OK : lane->failure);
    return 1;
}

void uct_tcp_flush_poll(uct_tcp_hub_t *hub, ucs_time_t now)
{
    ucs_time_t period = UCT_TCP_LAST_FLUSH_POLL;

    if (ucs_list_is_empty(&hub->flushing)) {
        return;
    }
    if (now >= hub->next_flush_poll) {
        ucs_list_for_each(uct_tcp_lane_t, lane, &hub->flushing, flush.link) {
            /* The peer's kernel would wait 40 ms for a reply to carry its acknowledgment. */
            if (!lane->flush.has_asked && !uct_tcp_is_delivered(lane, lane->flush.mark)) {
                lane->flush.has_asked = uct_tcp_tx_signal(lane, UCT_TCP_FRAME_ACK_NOW);
            }
            period = ucs_min(period, (ucs_max(now, lane->flush.since) - lane->flush.since) / 8);
            uct_tcp_lane_wait(lane);
        }
        hub->next_flush_poll = now + period;
    }
    uct_poller_schedule(&hub->poller, hub->next_flush_poll);
}
