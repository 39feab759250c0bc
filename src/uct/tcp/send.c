/* Writing frames. A send goes straight to the kernel, unless it is part of a burst: those wait in
 * a backlog and share one system call. Either way a send is done only once the kernel has it. */
#include "tcp.h"

#include <ucs/sys/copy.h>

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#define UCT_TCP_COPY_MAX   (2 * UCS_KIB) /* a shorter payload is cheaper to copy than to gather */
#define UCT_TCP_PACK_MAX   (32 * UCS_KIB)
#define UCT_TCP_WRITE_AT   (256 * UCS_KIB) /* nothing is gained by holding more */
#define UCT_TCP_PADDING    32
#define UCT_TCP_ALIAS_SPAN (4 * UCS_KIB) /* a CPU may confuse addresses this far apart */
#define UCT_TCP_FRAME_ROOM (UCT_TCP_PADDING + sizeof(uct_tcp_frame_t) + UCT_MAX_HEADER)

/* The few sends of a halo exchange are never held, so that they overlap with computation. */
#define UCT_TCP_BURST      6
#define UCT_TCP_LONG_BURST 16

void uct_tcp_tx_set_blocked(uct_tcp_lane_t *lane, bool blocked)
{
    if (lane->tx.blocked != blocked) {
        lane->tx.blocked = blocked;
        uct_tcp_lane_iface(lane)->num_blocked += blocked ? 1 : -1;
        uct_tcp_lane_update_events(lane);
    }
}

/* Returns how much the kernel took. */
static size_t uct_tcp_tx_call(uct_tcp_lane_t *lane, struct iovec *pieces, size_t count)
{
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count};
    ssize_t sent          = count == 1
                                ? send(lane->main->fd, pieces->iov_base, pieces->iov_len, MSG_NOSIGNAL)
                                : sendmsg(lane->main->fd, &message, MSG_NOSIGNAL);

    if (sent < 0 && !ucs_socket_would_block()) {
        uct_tcp_lane_break_errno(lane, errno);
    }
    return sent < 0 ? 0 : (size_t)sent;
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

void uct_tcp_tx_write(uct_tcp_lane_t *lane)
{
    uct_tcp_backlog_t *backlog = lane->tx.backlog;

    if (backlog != NULL && backlog->bytes_queued > 0 && lane->failure == UCS_OK) {
        uct_tcp_backlog_skip(backlog, uct_tcp_tx_call(lane, backlog->pieces + backlog->first_piece,
                                                      backlog->num_pieces - backlog->first_piece));
        uct_tcp_tx_set_blocked(lane, backlog->bytes_queued > 0);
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

/* An idle socket copies to the start of a page. Zen 3's string copy is over ten times slower if its
 * target is 1 to 31 bytes further into a page than its source, as behind a short header. */
static void uct_tcp_backlog_pad_for(uct_tcp_backlog_t *backlog, const uct_message_t *message)
{
    size_t target = backlog->bytes_queued + sizeof(uct_tcp_frame_t) + message->header_length;
    size_t lead   = (target - (uintptr_t)message->payload) % UCT_TCP_ALIAS_SPAN;

    if (lead > 0 && lead < UCT_TCP_PADDING) {
        uint8_t length        = UCT_TCP_PADDING - sizeof(uct_tcp_frame_t);
        uct_tcp_frame_t frame = {.length = length, .header_length = length, .is_padding = 1};
        char *start           = memset(backlog->bytes + backlog->bytes_used, 0, UCT_TCP_PADDING);

        memcpy(start, &frame, sizeof(frame));
        backlog->bytes_used += UCT_TCP_PADDING;
        uct_tcp_backlog_add(backlog, start, UCT_TCP_PADDING);
    }
}

static void uct_tcp_backlog_add_frame(uct_tcp_backlog_t *backlog, const uct_message_t *message,
                                      size_t copied)
{
    uct_message_t part = *message;
    size_t lent        = message->pack == NULL ? message->length - copied : 0;

    if (lent > 0) {
        uct_tcp_backlog_pad_for(backlog, message);
    }
    char *start           = backlog->bytes + backlog->bytes_used;
    part.length           = copied;
    size_t written        = uct_message_write(&part, start + sizeof(uct_tcp_frame_t));
    uct_tcp_frame_t frame = {(uint32_t)(written + lent), message->id, message->header_length, 0};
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

static bool uct_tcp_tx_should_hold(uct_tcp_lane_t *lane, const uct_message_t *message)
{
    uint64_t round = uct_tcp_lane_iface(lane)->round;

    if (lane->tx.burst_round != round) {
        lane->tx.burst_round = round;
        lane->tx.last_burst  = lane->tx.burst;
        lane->tx.burst       = 0;
    }
    lane->tx.burst++;
    return !(message->flags & UCT_SEND_NOW) &&
           ((message->flags & UCT_SEND_MORE) ||
            lane->tx.burst > (lane->tx.last_burst >= UCT_TCP_LONG_BURST ? 1 : UCT_TCP_BURST));
}

static void uct_tcp_backlog_release(uct_tcp_lane_t *lane)
{
    ucs_mpool_put(&uct_tcp_lane_iface(lane)->backlogs, lane->tx.backlog);
    lane->tx.backlog = NULL;
}

static ucs_status_t uct_tcp_tx_refuse(uct_tcp_lane_t *lane)
{
    lane->tx.refused = true;
    if (lane->connected && !lane->tx.blocked) {
        uct_tcp_lane_wait(lane);
    }
    return UCS_ERR_NO_RESOURCE;
}

ucs_status_t uct_tcp_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
{
    uct_tcp_lane_t *lane       = (uct_tcp_lane_t *)base;
    uct_tcp_iface_t *iface     = uct_tcp_lane_iface(lane);
    uct_tcp_backlog_t *backlog = lane->tx.backlog;
    size_t copied              = message->pack != NULL ? ucs_min(message->length, UCT_TCP_PACK_MAX)
                                 : comp == NULL || message->length <= UCT_TCP_COPY_MAX ? message->length
                                                                                       : 0;

    uct_tcp_iface_stir(iface);
    if (backlog != NULL && !lane->tx.blocked && !uct_tcp_backlog_has_room(backlog, copied)) {
        uct_tcp_tx_write(lane);
    }
    if (ucs_unlikely(!lane->connected || lane->failure != UCS_OK || lane->tx.blocked) ||
        (backlog != NULL && !uct_tcp_backlog_has_room(backlog, copied))) {
        return uct_tcp_tx_refuse(lane);
    }
    if (backlog == NULL) {
        backlog = lane->tx.backlog = ucs_mpool_get(&iface->backlogs);
        if (backlog == NULL) {
            return UCS_ERR_NO_MEMORY;
        }
        memset(backlog, 0, offsetof(uct_tcp_backlog_t, pieces));
    }
    uct_tcp_backlog_add_frame(backlog, message, copied);
    if (!uct_tcp_tx_should_hold(lane, message) || comp == NULL ||
        backlog->bytes_queued >= UCT_TCP_WRITE_AT) {
        uct_tcp_tx_write(lane);
    }
    bool is_written = backlog->bytes_queued == 0;
    if (is_written && backlog->num_sends == 0) {
        uct_tcp_backlog_release(lane);
        return UCS_OK;
    }
    uct_tcp_lane_wait(lane);
    if (is_written || comp == NULL) {
        return UCS_OK;
    }
    backlog->sends[backlog->num_sends++] = comp;
    return UCS_INPROGRESS;
}

bool uct_tcp_tx_is_delivered(const uct_tcp_lane_t *lane)
{
    struct tcp_info info;
    socklen_t size = sizeof(info);
    int queued     = 0;

    if (lane->tx.backlog != NULL && lane->tx.backlog->bytes_queued > 0) {
        return false;
    }
    /* Loopback loses nothing, so there is no need to sit out a delayed acknowledgment. */
    return !lane->connected ||
           ioctl(lane->main->fd, ucs_sockaddr_is_loopback(&lane->peer) ? SIOCOUTQNSD : SIOCOUTQ,
                 &queued) != 0 ||
           queued == 0 ||
           (getsockopt(lane->main->fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
            info.tcpi_state == TCP_CLOSE);
}

ucs_status_t uct_tcp_flush(uct_lane_t *base, uct_completion_t *comp)
{
    uct_tcp_lane_t *lane = (uct_tcp_lane_t *)base;

    if (lane->failure != UCS_OK) {
        return lane->failure;
    }
    if (lane->tx.flush != NULL) {
        return uct_tcp_tx_refuse(lane);
    }
    if (uct_tcp_tx_is_delivered(lane)) {
        return UCS_OK;
    }
    lane->tx.flush = comp;
    uct_tcp_lane_wait(lane);
    return UCS_INPROGRESS;
}

/* Completions may send again, so the list is taken out of the backlog first. */
static unsigned uct_tcp_tx_complete(uct_tcp_lane_t *lane)
{
    uct_tcp_backlog_t *backlog = lane->tx.backlog;
    uct_completion_t *sends[UCT_TCP_BACKLOG_SENDS];
    ucs_status_t failure = lane->stopped ? lane->failure : UCS_OK;
    unsigned written     = backlog->sends_written;
    unsigned count       = lane->stopped ? backlog->num_sends : written;

    memcpy(sends, backlog->sends, count * sizeof(*sends));
    backlog->num_sends -= count;
    backlog->sends_written = 0;
    memmove(backlog->sends, backlog->sends + count, backlog->num_sends * sizeof(*sends));
    if (lane->stopped || backlog->bytes_queued == 0) {
        uct_tcp_backlog_release(lane);
    }
    for (unsigned i = 0; i < count; i++) {
        uct_completion_done(sends[i], i < written ? UCS_OK : failure);
    }
    return count;
}

unsigned uct_tcp_tx_progress(uct_tcp_lane_t *lane)
{
    unsigned count = 0;

    if (lane->tx.backlog != NULL) {
        uct_tcp_tx_write(lane);
        count = uct_tcp_tx_complete(lane);
    }
    uct_completion_t *flush = lane->tx.flush;
    if (flush != NULL && (lane->stopped || uct_tcp_tx_is_delivered(lane))) {
        lane->tx.flush = NULL;
        uct_completion_done(flush, lane->stopped ? lane->failure : UCS_OK);
        count++;
    }
    if (lane->tx.refused && lane->connected && lane->failure == UCS_OK && !lane->tx.blocked) {
        lane->tx.refused = false;
        lane->super.iface->worker->upcalls->writable(&lane->super);
        count++;
    }
    return count;
}
