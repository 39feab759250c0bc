/* Connecting, for as long as the lane's mode allows. A refusal means that the peer is gone. Silence
 * may be an outage, or the full accept queue of a peer that computes. */
#include "tcp.h"

#include <ucs/host/random.h>
#include <ucs/net/fork.h>

#include <errno.h>
#include <poll.h>

#define UCT_TCP_IMPATIENT_TIME (1200 * UCS_MSEC) /* allows for one lost SYN */
#define UCT_TCP_WATCHED_TIME   (120 * UCS_SEC)
#define UCT_TCP_TRY_TIME       (3500 * UCS_MSEC) /* beyond this the kernel's SYNs grow rare */
#define UCT_TCP_TRY_PAUSE      (250 * UCS_MSEC)

/* A socket takes no data before the handshake, and the caller may compute after its first send. So
 * it waits for a near peer; but fruitless waits take no more than a small share of the time. */
#define UCT_TCP_HANDSHAKE_MSEC      2
#define UCT_TCP_SLOW_HANDSHAKE_MSEC 300
#define UCT_TCP_HANDSHAKE_SHARE     50

static void uct_tcp_dial_close(uct_tcp_lane_t *lane)
{
    uct_tcp_socket_close(lane->dialed);
    lane->dialed = NULL;
}

void uct_tcp_dial_lose_socket(uct_tcp_lane_t *lane, int error)
{
    if (lane->state == UCT_TCP_LANE_OPEN) {
        lane->dial.since = ucs_time_now();
    }
    uct_tcp_dial_close(lane);
    lane->dial.error = error;
    lane->tx.written = lane->tx.kept_written = 0;
    uct_tcp_lane_write_to(lane, NULL);
    if (lane->accepted != NULL && !lane->had_side) {
        uct_tcp_lane_take_over(lane);
    }
}

static void uct_tcp_dial_greet(uct_tcp_lane_t *lane)
{
    uct_tcp_greeting_t greeting = {
        .magic       = UCT_TCP_MAGIC,
        .version     = UCT_TCP_VERSION,
        .flags       = lane->dial.has_greeted ? UCT_TCP_GREETS_AGAIN : 0,
        .iface_index = lane->super.iface->index,
        .path        = lane->super.key.path,
        .worker_id   = lane->hub->poller.worker->id,
        .secret      = lane->dial.secret,
        .channel     = lane->super.key.channel,
        .nonce       = lane->dial.nonce,
    };

    if (ucs_socket_send_all(lane->dialed->fd, &greeting, sizeof(greeting))) {
        lane->dial.has_greeted = true;
        uct_tcp_lane_write_to(lane, lane->dialed);
    } else if (!ucs_socket_would_block()) {
        uct_tcp_dial_lose_socket(lane, errno);
    }
}

static void uct_tcp_dial_await(uct_tcp_lane_t *lane, int milliseconds)
{
    struct pollfd request = {.fd = lane->dialed->fd, .events = POLLOUT};

    if (lane->dial.last_try < lane->hub->no_dial_wait_until) {
        return;
    }
    if (poll(&request, 1, milliseconds) > 0) {
        uct_tcp_dial_greet(lane);
    } else {
        lane->hub->no_dial_wait_until =
            lane->dial.last_try + UCS_MSEC * milliseconds * UCT_TCP_HANDSHAKE_SHARE;
    }
}

static void uct_tcp_dial(uct_tcp_lane_t *lane, int wait_milliseconds)
{
    uct_tcp_hub_t *hub = lane->hub;

    uct_tcp_dial_close(lane);
    lane->state         = UCT_TCP_LANE_DIALING;
    lane->dial.last_try = ucs_time_now();
    lane->dial.tries++;
    errno  = ECHILD;
    int fd = hub->generation == ucs_fork_generation() ? uct_tcp_open_on_device(lane) : -1;
    if (fd < 0 || (lane->dialed = uct_tcp_socket_wrap(uct_tcp_lane_iface(lane), fd)) == NULL) {
        uct_tcp_dial_lose_socket(lane, errno);
        return;
    }
    lane->dialed->lane = lane;
    uct_tcp_socket_tune(&hub->config, fd);
    if (lane->is_local) {
        uct_tcp_socket_tune_local(&hub->config, fd);
    }
    if (connect(fd, &lane->peer.any, ucs_sockaddr_size(&lane->peer)) != 0 && errno != EINPROGRESS &&
        errno != EINTR) {
        uct_tcp_dial_lose_socket(lane, errno);
        return;
    }
    uct_tcp_dial_greet(lane);
    if (lane->state == UCT_TCP_LANE_DIALING && wait_milliseconds > 0) {
        uct_tcp_dial_await(lane, wait_milliseconds);
    }
    uct_tcp_lane_update_events(lane);
}

ucs_status_t uct_tcp_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)base;
    uct_lane_key_t key     = uct_lane_key(peer, channel, path);
    uct_tcp_lane_t *lane   = uct_tcp_lane_create(iface, &key);

    if (lane == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    lane->peer        = uct_tcp_peer_sockaddr(uct_tcp_iface_domain(iface), peer);
    lane->is_local    = uct_tcp_is_ours(uct_tcp_iface_domain(iface), &lane->peer);
    lane->dial.secret = peer->secret;
    lane->dial.nonce  = ucs_random() | 1;
    lane->dial.since  = ucs_time_now();
    lane->is_unjoined = true;
    ucs_hash_insert(&iface->unjoined, &lane->unjoined, uct_lane_key_hash(&key));
    uct_tcp_dial(lane, UCT_TCP_HANDSHAKE_MSEC);
    *lane_p = &lane->super;
    return UCS_OK;
}

void uct_tcp_dial_on_event(uct_tcp_lane_t *lane)
{
    int error = ucs_socket_error(lane->dialed->fd);

    if (error != 0) {
        uct_tcp_dial_lose_socket(lane, error);
    } else if (ucs_time_now() - lane->dial.last_try > UCT_TCP_GREETING_TIME / 2) {
        /* The caller was away for so long that the peer may be about to drop us as a stranger. */
        lane->hub->no_dial_wait_until = 0;
        uct_tcp_dial(lane, UCT_TCP_SLOW_HANDSHAKE_MSEC);
    } else {
        uct_tcp_dial_greet(lane);
    }
}

static bool uct_tcp_dial_is_hurried(const uct_tcp_lane_t *lane)
{
    return lane->super.patience != 0 || (lane->super.impatient && !lane->dial.has_greeted);
}

/* Within a host there is no outage, so silence is always a busy peer's. */
static ucs_time_t uct_tcp_dial_limit(const uct_tcp_lane_t *lane)
{
    if (uct_tcp_dial_is_hurried(lane)) {
        return lane->super.patience != 0 ? lane->super.patience : UCT_TCP_IMPATIENT_TIME;
    }
    return lane->is_local        ? UCS_TIME_NEVER
           : lane->super.watched ? ucs_min(UCT_TCP_WATCHED_TIME, lane->hub->config.outage)
                                 : lane->hub->config.outage;
}

/* Whether a later try may fare better. */
static bool uct_tcp_dial_error_may_pass(const uct_tcp_lane_t *lane, int error)
{
    if (error == ECONNRESET || error == EPIPE || error == ETIMEDOUT) {
        return true;
    }
    /* With peer error handling, a caller would rather hear that there is no route. */
    return !uct_tcp_dial_is_hurried(lane) && !lane->super.watched && !lane->is_local &&
           (error == EHOSTUNREACH || error == ENETUNREACH || error == EHOSTDOWN ||
            error == ENETDOWN || error == EADDRNOTAVAIL);
}

/* Ends a try that has had its time. */
static void uct_tcp_dial_check_try(uct_tcp_lane_t *lane, ucs_time_t limit, ucs_time_t now)
{
    struct pollfd request = {.fd = lane->dialed->fd, .events = POLLOUT};

    lane->silence.next_check = lane->dial.last_try + ucs_min(limit, UCT_TCP_TRY_TIME);
    if (now < lane->silence.next_check) {
        return;
    }
    if (poll(&request, 1, 0) > 0) {
        uct_tcp_dial_on_event(lane);
    } else {
        uct_tcp_dial_lose_socket(lane, ETIMEDOUT);
    }
}

void uct_tcp_dial_check(uct_tcp_lane_t *lane, ucs_time_t now)
{
    ucs_time_t limit = uct_tcp_dial_limit(lane);

    if (lane->state == UCT_TCP_LANE_DIALING) {
        uct_tcp_dial_check_try(lane, limit, now);
    }
    if (lane->state != UCT_TCP_LANE_WAITING) {
        return;
    }
    int error           = lane->dial.error;
    ucs_time_t deadline = uct_tcp_time_after(lane->dial.since, limit);
    bool is_shortage    = ucs_socket_is_shortage(error);
    /* A caller that has been away gets a fresh try first. */
    bool is_late = now >= deadline && lane->dial.last_try + 2 * UCT_TCP_TRY_TIME >= deadline;

    if (is_shortage ? !uct_tcp_hub_awaits_descriptor(lane->hub, lane->dial.since, now)
                    : is_late || !uct_tcp_dial_error_may_pass(lane, error)) {
        uct_tcp_lane_break_errno(lane, error);
        return;
    }
    if (!is_shortage && !lane->is_local && now > lane->dial.since) {
        uct_tcp_silence_warn(lane, now - lane->dial.since, now);
    }
    lane->silence.next_check = lane->dial.last_try + (is_shortage ? UCS_MSEC : UCT_TCP_TRY_PAUSE);
    if (now >= lane->silence.next_check) {
        uct_tcp_dial(lane, 0);
    }
}

bool uct_tcp_dial_is_heard(uct_tcp_lane_t *lane)
{
    if (!lane->is_heard && lane->out != NULL &&
        (lane->is_answered || uct_tcp_socket_unacknowledged(lane->out) <
                                  sizeof(uct_tcp_greeting_t) + lane->tx.written)) {
        lane->is_heard = true;
        uct_tcp_tx_forget_written(lane);
    }
    return lane->is_heard;
}

void uct_tcp_dial_read_answer(uct_tcp_lane_t *lane)
{
    uct_tcp_socket_t *socket = lane->dialed;

    if (lane->is_answered || socket == NULL || socket != lane->out || lane->accepted != NULL) {
        return;
    }
    errno               = ECONNRESET;
    ucs_status_t status = ucs_socket_fill(socket->fd, &socket->greeting, UCT_TCP_ANSWER_SIZE,
                                          &socket->greeting_length);
    if (status == UCS_OK && socket->greeting.magic != UCT_TCP_MAGIC) {
        uct_tcp_lane_break_errno(lane, EPROTO);
    } else if (status == UCS_OK) {
        lane->is_answered = true;
        lane->peer_moved  = socket->greeting.flags & UCT_TCP_ANSWER_MOVED;
        uct_tcp_dial_is_heard(lane);
        uct_tcp_merge_on_answer(lane);
    } else if (status != UCS_INPROGRESS) {
        uct_tcp_lane_on_error(lane, errno);
    }
}
