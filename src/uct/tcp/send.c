/* Writing frames. A send goes straight to the kernel, and only one with UCT_SEND_MORE may be held
 * for the next. What the kernel has no room for waits in a backlog, and later sends are refused. */
#include "tcp.h"

#include <ucs/sys/copy.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#define UCT_TCP_COPY_MAX   (2 * UCS_KIB) /* a shorter payload is cheaper to copy than to gather */
#define UCT_TCP_ALIGN_FROM (8 * UCS_KIB)
#define UCT_TCP_PACK_MAX   (32 * UCS_KIB)
#define UCT_TCP_WRITE_AT   (256 * UCS_KIB)                   /* nothing is gained by holding more */
#define UCT_TCP_FRAME_ROOM (UCS_CACHE_LINE + UCT_MAX_HEADER) /* with empty frames before it */
#define UCT_TCP_PAUSE      (100 * UCS_USEC)
#define UCT_TCP_BURST      3
#define UCT_TCP_BURST_MAX  (16 * UCS_KIB) /* a longer message pays for its own packet */

void uct_tcp_tx_set_blocked(uct_tcp_lane_t *lane, bool is_blocked)
{
    if (lane->tx.is_blocked != is_blocked) {
        lane->tx.is_blocked = is_blocked;
        lane->hub->num_blocked += is_blocked ? 1 : -1;
        uct_tcp_lane_update_events(lane);
    }
}

/* Copies the first `length` bytes of the pieces behind those already kept. */
static bool uct_tcp_tx_keep(uct_tcp_lane_t *lane, const struct iovec *pieces, size_t length)
{
    char *kept = realloc(lane->tx.kept, lane->tx.kept_length + length);

    if (kept == NULL) {
        uct_tcp_lane_break(lane, UCS_ERR_NO_MEMORY);
        return false;
    }
    lane->tx.kept = kept;
    for (; length > 0; pieces++) {
        size_t step = ucs_min(length, pieces->iov_len);
        memcpy(kept + lane->tx.kept_length, pieces->iov_base, step);
        lane->tx.kept_length += step;
        length -= step;
    }
    return true;
}

void uct_tcp_tx_forget_written(uct_tcp_lane_t *lane)
{
    if (lane->is_heard && lane->tx.kept_written == lane->tx.kept_length) {
        free(lane->tx.kept);
        lane->tx.kept        = NULL;
        lane->tx.kept_length = lane->tx.kept_written = 0;
    }
}

/* Returns how much the kernel took. */
static size_t uct_tcp_tx_call(uct_tcp_lane_t *lane, struct iovec *pieces, size_t count)
{
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count};
    ssize_t sent = count == 1 ? send(lane->out->fd, pieces->iov_base, pieces->iov_len, MSG_NOSIGNAL)
                              : sendmsg(lane->out->fd, &message, MSG_NOSIGNAL);

    if (sent < 0) {
        if (ucs_socket_would_block()) {
            uct_tcp_tx_set_blocked(lane, true);
        } else {
            uct_tcp_lane_on_error(lane, errno);
        }
        return 0;
    }
    lane->tx.written += (size_t)sent;
    return (size_t)sent;
}

static void uct_tcp_backlog_skip(uct_tcp_backlog_t *backlog, size_t sent)
{
    backlog->bytes_queued -= sent;
    while (sent > 0) {
        struct iovec *piece = &backlog->pieces[backlog->first_piece];
        size_t step         = ucs_min(sent, piece->iov_len);
        piece->iov_base     = (char *)piece->iov_base + step;
        piece->iov_len -= step;
        backlog->first_piece += piece->iov_len == 0;
        sent -= step;
    }
    if (backlog->bytes_queued == 0) {
        backlog->first_piece = backlog->num_pieces = 0;
        backlog->bytes_used                        = 0;
        backlog->sends_written                     = backlog->num_sends;
    }
}

/* Whether none are left to write. */
static bool uct_tcp_tx_write_kept(uct_tcp_lane_t *lane)
{
    struct iovec rest = {lane->tx.kept + lane->tx.kept_written,
                         lane->tx.kept_length - lane->tx.kept_written};
    size_t sent       = rest.iov_len > 0 ? uct_tcp_tx_call(lane, &rest, 1) : 0;

    lane->tx.kept_written += sent;
    if (sent > 0) {
        uct_tcp_tx_set_blocked(lane, sent < rest.iov_len);
    }
    uct_tcp_tx_forget_written(lane);
    return sent == rest.iov_len;
}

static void uct_tcp_tx_write(uct_tcp_lane_t *lane)
{
    uct_tcp_backlog_t *backlog = lane->tx.backlog;

    if (lane->out == NULL || lane->failure != UCS_OK || lane->is_turned_away ||
        (ucs_unlikely(lane->tx.kept != NULL) && !uct_tcp_tx_write_kept(lane))) {
        return;
    }
    if (backlog == NULL || backlog->bytes_queued == 0) {
        uct_tcp_tx_set_blocked(lane, false);
        return;
    }
    struct iovec *pieces = backlog->pieces + backlog->first_piece;
    size_t sent = uct_tcp_tx_call(lane, pieces, backlog->num_pieces - backlog->first_piece);
    if (sent == 0) {
        return;
    }
    if (ucs_unlikely(!lane->is_heard) && !uct_tcp_dial_is_heard(lane) &&
        uct_tcp_tx_keep(lane, pieces, sent)) {
        lane->tx.kept_written += sent;
    }
    uct_tcp_backlog_skip(backlog, sent);
    uct_tcp_tx_set_blocked(lane, backlog->bytes_queued > 0);
    if (backlog->bytes_queued == 0) {
        lane->tx.done = lane->tx.owed;
    }
}

static void uct_tcp_backlog_add(uct_tcp_backlog_t *backlog, const void *bytes, size_t length)
{
    struct iovec *next = &backlog->pieces[backlog->num_pieces];

    backlog->bytes_queued += length;
    if (backlog->num_pieces > backlog->first_piece &&
        (char *)next[-1].iov_base + next[-1].iov_len == bytes) {
        next[-1].iov_len += length;
    } else {
        *next = (struct iovec){(void *)bytes, length};
        backlog->num_pieces++;
    }
}

/* The kernel copies a write to the start of a line, which on some CPUs takes four times as long
 * unless the payload keeps its place in a line. Empty frames before its own see to that. */
static void uct_tcp_backlog_align(uct_tcp_backlog_t *backlog, const uct_message_t *message)
{
    static const uct_tcp_frame_t empty = {.flags = UCT_TCP_FRAME_EMPTY};
    uintptr_t start = (uintptr_t)message->payload - message->header_length - sizeof(empty);

    for (size_t left = start % UCS_CACHE_LINE / sizeof(empty); left > 0; left--) {
        char *place = memcpy(backlog->bytes + backlog->bytes_used, &empty, sizeof(empty));
        backlog->bytes_used += sizeof(empty);
        uct_tcp_backlog_add(backlog, place, sizeof(empty));
    }
}

static void uct_tcp_backlog_add_frame(uct_tcp_backlog_t *backlog, const uct_message_t *message,
                                      size_t copied, uint16_t flags)
{
    uct_message_t part = *message;
    size_t lent        = message->pack == NULL ? message->length - copied : 0;

    if (lent >= UCT_TCP_ALIGN_FROM) {
        uct_tcp_backlog_align(backlog, message);
    }
    char *start           = backlog->bytes + backlog->bytes_used;
    part.length           = copied;
    size_t written        = uct_message_write(&part, start + sizeof(uct_tcp_frame_t));
    uct_tcp_frame_t frame = {(uint32_t)(written + lent), message->id, message->header_length,
                             flags};
    memcpy(start, &frame, sizeof(frame));
    backlog->bytes_used += sizeof(frame) + written;
    uct_tcp_backlog_add(backlog, start, sizeof(frame) + written);
    if (lent > 0) {
        uct_tcp_backlog_add(backlog, message->payload, lent);
    }
}

static bool uct_tcp_backlog_has_room(const uct_tcp_backlog_t *backlog, size_t copied)
{
    return backlog->num_sends < UCT_TCP_BACKLOG_SENDS &&
           backlog->num_pieces + 2 <= UCT_TCP_BACKLOG_PIECES &&
           backlog->bytes_queued < UCT_TCP_WRITE_AT &&
           backlog->bytes_used + UCT_TCP_FRAME_ROOM + copied <= sizeof(backlog->bytes);
}

static uct_tcp_backlog_t *uct_tcp_tx_get_backlog(uct_tcp_lane_t *lane)
{
    if (lane->tx.backlog == NULL) {
        uct_tcp_backlog_t *spare = lane->hub->spare_backlog;
        lane->hub->spare_backlog = NULL;
        lane->tx.backlog         = spare != NULL ? spare : malloc(sizeof(*spare));
        if (lane->tx.backlog != NULL) {
            memset(lane->tx.backlog, 0, offsetof(uct_tcp_backlog_t, pieces));
        }
    }
    return lane->tx.backlog;
}

void uct_tcp_tx_drop_backlog(uct_tcp_lane_t *lane)
{
    if (lane->hub->spare_backlog == NULL) {
        lane->hub->spare_backlog = lane->tx.backlog;
    } else {
        free(lane->tx.backlog);
    }
    lane->tx.backlog = NULL;
}

/* For a frame that has no completion. It is alone in the backlog, so that no done send ever waits
 * behind one whose buffer is lent. */
static bool uct_tcp_tx_write_or_keep(uct_tcp_lane_t *lane)
{
    uct_tcp_backlog_t *backlog = lane->tx.backlog;

    uct_tcp_tx_write(lane);
    size_t rest = backlog->bytes_queued;
    if (rest > 0 && lane->failure == UCS_OK &&
        uct_tcp_tx_keep(lane, backlog->pieces + backlog->first_piece, rest)) {
        lane->tx.done = lane->tx.owed;
    }
    uct_tcp_backlog_skip(backlog, rest);
    if (backlog->num_sends == 0) {
        uct_tcp_tx_drop_backlog(lane);
    }
    return lane->failure == UCS_OK;
}

bool uct_tcp_tx_signal(uct_tcp_lane_t *lane, uint16_t flags)
{
    uct_tcp_frame_t frame = {.flags = UCT_TCP_FRAME_EMPTY | flags};

    if (!uct_tcp_lane_is_writable(lane) || lane->is_parting || lane->tx.backlog != NULL ||
        uct_tcp_tx_get_backlog(lane) == NULL) {
        return false;
    }
    uct_tcp_backlog_add(lane->tx.backlog, &frame, sizeof(frame));
    return uct_tcp_tx_write_or_keep(lane);
}

/* A packet costs several times what appending to one does. So in a burst the kernel may hold small
 * frames while an earlier one is unacknowledged. That needs no further call of ours: those frames
 * ask the receiver to acknowledge as it reads them, and our next progress call ends it anyway. */
static void uct_tcp_tx_gather(uct_tcp_lane_t *lane, bool is_gathering)
{
    if (lane->tx.is_gathering != is_gathering && lane->out != NULL) {
        lane->tx.is_gathering = is_gathering;
        ucs_socket_set(lane->out->fd, IPPROTO_TCP, TCP_NODELAY, !is_gathering);
        if (is_gathering) {
            uct_tcp_lane_wait(lane);
        }
    }
}

/* Returns the frame's flags. The first that asks for an acknowledgment is never held itself. */
static uint16_t uct_tcp_tx_count_burst(uct_tcp_lane_t *lane, bool is_small)
{
    if (lane->tx.burst_round != lane->hub->round) {
        lane->tx.burst_round   = lane->hub->round;
        lane->tx.expects_burst = lane->tx.burst > UCT_TCP_BURST;
        lane->tx.burst         = 0;
        lane->tx.has_asked     = false;
    }
    lane->tx.burst += is_small && lane->tx.burst <= UCT_TCP_BURST;
    uct_tcp_tx_gather(lane, is_small && lane->tx.has_asked);
    lane->tx.has_asked = is_small && (lane->tx.expects_burst || lane->tx.burst >= UCT_TCP_BURST);
    return lane->tx.has_asked ? UCT_TCP_FRAME_ACK_NOW : 0;
}

void uct_tcp_tx_note_return(uct_tcp_hub_t *hub)
{
    hub->holds_more = !hub->has_paused && ucs_time_now() - hub->more_at < UCT_TCP_PAUSE;
    hub->has_paused = false;
    hub->more_at    = 0;
}

/* Open MPI marks every non-blocking send so, even one that it then leaves alone while it computes.
 * So sends are held only for a caller that last time came straight back. */
static bool uct_tcp_tx_holds_more(uct_tcp_hub_t *hub)
{
    ucs_time_t now = ucs_time_now();

    hub->has_paused |= hub->more_at != 0 && now - hub->more_at >= UCT_TCP_PAUSE;
    hub->more_at = now;
    return hub->holds_more && !hub->has_paused;
}

static ucs_status_t uct_tcp_tx_refuse(uct_tcp_lane_t *lane)
{
    lane->tx.is_refused = true;
    if (uct_tcp_lane_is_writable(lane)) {
        uct_tcp_lane_wait(lane);
    }
    return UCS_ERR_NO_RESOURCE;
}

ucs_status_t uct_tcp_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
{
    uct_tcp_lane_t *lane       = (uct_tcp_lane_t *)base;
    uct_tcp_backlog_t *backlog = lane->tx.backlog;
    size_t copied              = message->pack != NULL ? ucs_min(message->length, UCT_TCP_PACK_MAX)
                                 : comp == NULL || message->length <= UCT_TCP_COPY_MAX ? message->length
                                                                                       : 0;

    uct_tcp_hub_stir(lane->hub);
    uct_tcp_merge_progress(lane);
    if (lane->tx.kept != NULL || (backlog != NULL && !lane->tx.is_blocked &&
                                  (comp == NULL || !uct_tcp_backlog_has_room(backlog, copied)))) {
        uct_tcp_tx_write(lane);
    }
    if (ucs_unlikely(!uct_tcp_lane_is_writable(lane)) ||
        lane->tx.kept_written < lane->tx.kept_length ||
        (backlog != NULL && (!uct_tcp_backlog_has_room(backlog, copied) ||
                             (comp == NULL && backlog->bytes_queued > 0)))) {
        return uct_tcp_tx_refuse(lane);
    }
    if ((backlog = uct_tcp_tx_get_backlog(lane)) == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    bool has_more = comp != NULL && (message->flags & UCT_SEND_MORE);
    bool is_held  = has_more && uct_tcp_tx_holds_more(lane->hub);
    bool is_small = !is_held && message->length <= UCT_TCP_BURST_MAX && lane->hub->config.nodelay;
    uct_tcp_backlog_add_frame(backlog, message, copied, uct_tcp_tx_count_burst(lane, is_small));
    lane->tx.owed = lane->tx.written + backlog->bytes_queued;
    if (comp == NULL) {
        return uct_tcp_tx_write_or_keep(lane) ? UCS_OK : uct_tcp_tx_refuse(lane);
    }
    if (!is_held || backlog->bytes_queued >= UCT_TCP_WRITE_AT) {
        uct_tcp_tx_write(lane);
        if (has_more) {
            lane->hub->more_at = ucs_time_now(); /* the kernel's time is no pause */
        }
    }
    if (backlog->bytes_queued == 0 && backlog->num_sends == 0) {
        uct_tcp_tx_drop_backlog(lane);
        return UCS_OK;
    }
    uct_tcp_lane_wait(lane);
    if (backlog->bytes_queued == 0) {
        return UCS_OK;
    }
    backlog->sends[backlog->num_sends++] = comp;
    return UCS_INPROGRESS;
}

/* Completions may send again, so the list is taken out of the backlog first. */
static unsigned uct_tcp_tx_complete(uct_tcp_lane_t *lane)
{
    uct_tcp_backlog_t *backlog = lane->tx.backlog;
    uct_completion_t *sends[UCT_TCP_BACKLOG_SENDS];
    bool is_stopped      = uct_tcp_lane_is_stopped(lane);
    ucs_status_t failure = lane->failure;
    unsigned written     = backlog->sends_written;
    unsigned count       = is_stopped ? backlog->num_sends : written;

    memcpy(sends, backlog->sends, count * sizeof(*sends));
    backlog->num_sends -= count;
    backlog->sends_written = 0;
    memmove(backlog->sends, backlog->sends + count, backlog->num_sends * sizeof(*sends));
    if (is_stopped || backlog->bytes_queued == 0) {
        uct_tcp_tx_drop_backlog(lane);
    }
    for (unsigned i = 0; i < count; i++) {
        uct_completion_done(sends[i], i < written ? UCS_OK : failure);
    }
    return count;
}

unsigned uct_tcp_tx_progress(uct_tcp_lane_t *lane)
{
    unsigned count = 0;

    uct_tcp_tx_gather(lane, false);
    uct_tcp_tx_write(lane);
    if (lane->tx.backlog != NULL) {
        count += uct_tcp_tx_complete(lane);
    }
    count += uct_tcp_flush_progress(lane);
    if (lane->tx.is_refused && uct_tcp_lane_is_writable(lane)) {
        lane->tx.is_refused = false;
        lane->hub->poller.worker->upcalls->writable(&lane->super);
        count++;
    }
    return count;
}
