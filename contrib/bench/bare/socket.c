/* Two ranks and one polled socket. All the sends of a step share their system calls. */
#include "../loopback.h"
#include "wire.h"

#include <errno.h>
#include <sys/uio.h>

typedef struct {
    struct iovec pieces[2 * MAX_TRANSFERS], *next, *end;
} stream_t;

static int sockets[2];

/* What a probe has read: a message's length, and what came behind it. */
static char ahead[512];
static size_t ahead_length;

void wire_open(void)
{
    REQUIRE(bare_ranks == 2);
    connect_pair(sockets);
}

void wire_start(transfer_t *transfer)
{
    REQUIRE(!transfer->has_gaps && transfer->other == NULL);
}

static size_t moved(ssize_t result)
{
    REQUIRE(result > 0 || (result < 0 && errno == EAGAIN));
    return result > 0 ? (size_t)result : 0;
}

size_t wire_peek(int peer)
{
    size_t length;

    while (ahead_length < sizeof(length)) {
        ahead_length += moved(recv(sockets[bare_rank], ahead + ahead_length,
                                   sizeof(ahead) - ahead_length, MSG_DONTWAIT));
    }
    memcpy(&length, ahead, sizeof(length));
    return length;
}

/* Returns how many of `length` bytes the stream had room for; they come from `source`, if any. */
static size_t advance(stream_t *stream, size_t length, const char *source)
{
    size_t done = 0;

    while (done < length && stream->next < stream->end) {
        struct iovec *piece = stream->next;
        size_t step         = length - done < piece->iov_len ? length - done : piece->iov_len;
        if (source != NULL) {
            memcpy(piece->iov_base, source + done, step);
        }
        *piece = (struct iovec){(char *)piece->iov_base + step, piece->iov_len - step};
        stream->next += piece->iov_len == 0;
        done += step;
    }
    return done;
}

void wire_finish(transfer_t *transfers, int count)
{
    static stream_t in, out;

    in.next = in.end = in.pieces;
    out.next = out.end = out.pieces;
    for (transfer_t *it = transfers; it < transfers + count; it++) {
        stream_t *stream = it->is_send ? &out : &in;
        *stream->end++   = (struct iovec){&it->length, sizeof(it->length)};
        *stream->end++   = (struct iovec){it->data, it->length};
    }
    size_t used = advance(&in, ahead_length, ahead);
    memmove(ahead, ahead + used, ahead_length -= used);
    while (in.next < in.end || out.next < out.end) {
        struct msghdr sent     = {.msg_iov = out.next, .msg_iovlen = out.end - out.next};
        struct msghdr received = {.msg_iov = in.next, .msg_iovlen = in.end - in.next};
        if (sent.msg_iovlen > 0) {
            advance(&out, moved(sendmsg(sockets[bare_rank], &sent, MSG_DONTWAIT)), NULL);
        }
        if (received.msg_iovlen > 0) {
            advance(&in, moved(recvmsg(sockets[bare_rank], &received, MSG_DONTWAIT)), NULL);
        }
    }
}
