/* Reading frames. Small ones come many at a time through a shared buffer; the payload of a large
 * one goes straight to where the layer above wants it. */
#include "tcp.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

#define UCT_TCP_LARGE_FRAME  (16 * UCS_KIB)
#define UCT_TCP_CAREFUL_READ 512 /* while large frames are likely: more would be copied twice */
#define UCT_TCP_LARGE_MEMORY 4   /* small frames after which large ones are no longer likely */
#define UCT_TCP_READS        8   /* in one progress call */
#define UCT_TCP_ACK_ONCE     2   /* an even value leaves later acknowledgments delayed */

static void uct_tcp_rx_refuse(uct_tcp_lane_t *lane, ucs_status_t status)
{
    lane->failure = UCS_OK;
    uct_tcp_lane_break(lane, status);
    uct_tcp_lane_stop(lane);
}

static void uct_tcp_rx_begin_frame(uct_tcp_lane_t *lane, const uct_tcp_frame_t *frame,
                                   const char *data, size_t length)
{
    size_t skip = frame->header_length;
    char *dest  = NULL;

    if (frame->length >= UCT_TCP_CAREFUL_READ) {
        dest = lane->super.iface->worker->upcalls->place(&lane->super, frame->id, data, skip,
                                                         frame->length - skip);
    }
    lane->rx.is_placing = dest != NULL;
    if (uct_tcp_lane_is_stopped(lane)) {
        return;
    }
    if (dest == NULL) {
        dest = lane->rx.whole = malloc(frame->length);
        skip                  = 0;
    }
    if (dest == NULL) {
        uct_tcp_rx_refuse(lane, UCS_ERR_NO_MEMORY);
        return;
    }
    memcpy(dest, data + skip, length - skip);
    lane->rx.frame = *frame;
    lane->rx.dest  = dest + length - skip;
    lane->rx.left  = frame->length - length;
}

static void uct_tcp_rx_end_frame(uct_tcp_lane_t *lane)
{
    const uct_worker_t *worker = lane->super.iface->worker;

    if (lane->rx.is_placing) {
        worker->upcalls->placed(&lane->super);
        return;
    }
    worker->handlers[lane->rx.frame.id](&lane->super, lane->rx.whole, lane->rx.frame.length);
    free(lane->rx.whole);
    lane->rx.whole = NULL;
}

static bool uct_tcp_frame_is_valid(const uct_tcp_frame_t *frame)
{
    return frame->length <= UCT_TCP_MAX_MESSAGE && frame->id < UCT_MESSAGE_IDS &&
           frame->header_length <= ucs_min(frame->length, UCT_MAX_HEADER) &&
           (frame->flags & ~UCT_TCP_FRAME_FLAGS) == 0 &&
           (!(frame->flags & UCT_TCP_FRAME_EMPTY) || frame->length == 0);
}

static void uct_tcp_rx_parse(uct_tcp_lane_t *lane, const char *data, size_t length)
{
    const uct_handler_t *handlers = lane->super.iface->worker->handlers;
    char text[UCS_SOCKADDR_TEXT];
    uct_tcp_frame_t frame;

    while (length >= sizeof(frame) && !uct_tcp_lane_is_stopped(lane)) {
        memcpy(&frame, data, sizeof(frame));
        if (!uct_tcp_frame_is_valid(&frame)) {
            ucs_error("the TCP stream from %s is damaged: check the network path to that peer",
                      ucs_sockaddr_text(&lane->peer, text));
            uct_tcp_rx_refuse(lane, UCS_ERR_IO_ERROR);
            return;
        }
        if (length < sizeof(frame) + frame.header_length) {
            break;
        }
        data += sizeof(frame);
        length -= sizeof(frame);
        lane->rx.acks_now     = frame.flags & UCT_TCP_FRAME_ACK_NOW;
        lane->rx.expect_large = frame.length >= UCT_TCP_LARGE_FRAME
                                    ? UCT_TCP_LARGE_MEMORY
                                    : lane->rx.expect_large - (lane->rx.expect_large > 0);
        if (length < frame.length) {
            uct_tcp_rx_begin_frame(lane, &frame, data, length);
            return;
        }
        if (!(frame.flags & UCT_TCP_FRAME_EMPTY)) {
            handlers[frame.id](&lane->super, data, frame.length);
        }
        data += frame.length;
        length -= frame.length;
    }
    if (!uct_tcp_lane_is_stopped(lane)) {
        memcpy(lane->rx.start, data, length);
        lane->rx.start_length = length;
    }
}

static ssize_t uct_tcp_rx_read(uct_tcp_lane_t *lane, int fd, char *buffer, size_t room)
{
    struct iovec pieces[] = {{lane->rx.dest, lane->rx.left}, {buffer, room}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = ucs_array_size(pieces)};

    return lane->rx.left == 0 ? recv(fd, buffer, room, 0) : recvmsg(fd, &message, 0);
}

bool uct_tcp_recv(uct_tcp_lane_t *lane)
{
    char *buffer = lane->hub->rx_buffer;
    char *fresh  = buffer + sizeof(lane->rx.start);
    unsigned reads;

    for (reads = 0; reads < UCT_TCP_READS; reads++) {
        uct_tcp_socket_t *source = uct_tcp_lane_source(lane);
        if (source == NULL) {
            break;
        }
        size_t room   = lane->rx.expect_large > 0 ? UCT_TCP_CAREFUL_READ
                                                  : UCT_TCP_RX_BUFFER - sizeof(lane->rx.start);
        ssize_t count = uct_tcp_rx_read(lane, source->fd, fresh, room);
        if (count == 0 && source == lane->accepted && lane->had_side) {
            uct_tcp_merge_on_side_end(lane);
            continue;
        }
        if (count <= 0) {
            if (count == 0 || !ucs_socket_would_block()) {
                uct_tcp_lane_break_errno(lane, count == 0 ? ECONNRESET : errno);
            }
            break;
        }
        size_t rest   = ucs_min((size_t)count, lane->rx.left);
        size_t length = (size_t)count - rest;
        if (rest > 0) {
            lane->rx.dest += rest;
            lane->rx.left -= rest;
            if (lane->rx.left == 0) {
                uct_tcp_rx_end_frame(lane);
            }
        }
        if (length > 0) {
            size_t kept           = lane->rx.start_length;
            lane->rx.start_length = 0;
            uct_tcp_rx_parse(lane, memcpy(fresh - kept, lane->rx.start, kept), kept + length);
        }
        if (lane->rx.acks_now && ucs_list_is_empty(&lane->rx.ack_link)) {
            ucs_list_add_tail(&lane->hub->owing_acks, &lane->rx.ack_link);
        }
        /* Once a frame is whole, its receiver should hear of it before we read on. */
        if (lane->rx.left == 0 || rest > 0) {
            return true;
        }
    }
    return reads > 0;
}

/* This is left for a later call, by when a reply has often done it without a packet of its own. */
void uct_tcp_send_acks(uct_tcp_hub_t *hub)
{
    ucs_list_for_each(uct_tcp_lane_t, lane, &hub->owing_acks, rx.ack_link) {
        const uct_tcp_socket_t *source = uct_tcp_lane_source(lane);
        if (source != NULL) {
            ucs_socket_set(source->fd, IPPROTO_TCP, TCP_QUICKACK, UCT_TCP_ACK_ONCE);
        }
        ucs_list_del_init(&lane->rx.ack_link);
    }
}
