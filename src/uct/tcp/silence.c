/* Telling a lost link from a peer that computes, whose kernel answers every segment and probe.
 *
 *   lane       fails after a silence of            probes when idle
 *   patience   its patience                        empty frames
 *   watched    KEEPIDLE + KEEPCNT * KEEPINTVL      the kernel's
 *   other      UCX_LANEWAY_TCP_OUTAGE              the kernel's
 *
 * The kernel's own limit, TCP_USER_TIMEOUT, would also end a live peer whose buffer is full. */
#include "tcp.h"

#include <ucs/debug/log.h>
#include <ucs/net/device.h>

#include <errno.h>
#include <linux/tcp.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* since Linux 6.15 */
#endif

#define UCT_TCP_KEEP_COUNT     5
#define UCT_TCP_MAX_KEEP_COUNT 127
#define UCT_TCP_WATCHED_PERIOD (250 * UCS_MSEC)
#define UCT_TCP_OUTAGE_PERIOD  UCS_SEC
#define UCT_TCP_CLOCK_SLACK    (20 * UCS_MSEC) /* the kernel's times are in jiffies */
#define UCT_TCP_MANY_TRIES     4
#define UCT_TCP_WARN_AFTER     (10 * UCS_SEC)
#define UCT_TCP_WARN_PERIOD    (60 * UCS_SEC)
#define UCT_TCP_FOREVER_MSEC   2000000000

enum {
    UCT_TCP_TUNED   = UCS_BIT(0),
    UCT_TCP_COUNTS  = UCS_BIT(1),
    UCT_TCP_HURRIED = UCS_BIT(2)
};

typedef struct {
    int idle; /* seconds */
    int interval;
    int count;
} uct_tcp_keepalive_t;

static int uct_tcp_whole_seconds(ucs_time_t time, int preset)
{
    return time == UCS_OPTION_AUTO ? preset : (int)ucs_max(1, ucs_min(time / UCS_SEC, INT16_MAX));
}

static uint8_t uct_tcp_tuning(const uct_tcp_lane_t *lane)
{
    bool counts = lane->super.watched || lane->hub->config.keep_count != UCS_OPTION_AUTO;

    return UCT_TCP_TUNED | (counts ? UCT_TCP_COUNTS : 0) |
           (lane->super.patience != 0 ? UCT_TCP_HURRIED : 0);
}

static uct_tcp_keepalive_t uct_tcp_keepalive(const uct_tcp_lane_t *lane)
{
    const uct_tcp_config_t *config = &lane->hub->config;
    uct_tcp_keepalive_t keepalive  = {uct_tcp_whole_seconds(config->keep_idle, 10),
                                      uct_tcp_whole_seconds(config->keep_interval, 2),
                                      UCT_TCP_MAX_KEEP_COUNT};

    if (!(uct_tcp_tuning(lane) & UCT_TCP_COUNTS)) {
        int spread         = uct_tcp_whole_seconds(config->outage, 0) / UCT_TCP_MAX_KEEP_COUNT + 1;
        keepalive.interval = (int)ucs_max(keepalive.interval, ucs_min(spread, 60));
    } else if (config->keep_count == UCS_OPTION_AUTO) {
        keepalive.count = UCT_TCP_KEEP_COUNT;
    } else {
        keepalive.count = (int)ucs_max(1, ucs_min(config->keep_count, UCT_TCP_MAX_KEEP_COUNT));
    }
    return keepalive;
}

static void uct_tcp_silence_tune(uct_tcp_lane_t *lane)
{
    uct_tcp_keepalive_t keepalive = uct_tcp_keepalive(lane);
    uint8_t tuning                = uct_tcp_tuning(lane);
    int fd                        = lane->out->fd;

    if (lane->hub->config.keep_idle != UCS_OPTION_INF) {
        ucs_socket_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, keepalive.idle);
        ucs_socket_set(fd, IPPROTO_TCP, TCP_KEEPINTVL, keepalive.interval);
        ucs_socket_set(fd, IPPROTO_TCP, TCP_KEEPCNT, keepalive.count);
        ucs_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    }
    /* A full buffer is otherwise probed as rarely as every two minutes. */
    if ((tuning ^ lane->silence.tuning) & UCT_TCP_HURRIED) {
        ucs_socket_set(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, tuning & UCT_TCP_HURRIED ? 1000 : 120000);
    }
    lane->silence.tuning = tuning;
}

static void uct_tcp_silence_prolong(uct_tcp_lane_t *lane, bool is_prolonged)
{
    if (lane->silence.is_prolonged != is_prolonged) {
        lane->silence.is_prolonged = is_prolonged;
        ucs_socket_set(lane->out->fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
                       is_prolonged ? UCT_TCP_FOREVER_MSEC : 0);
    }
}

/* One line serves all the lanes that a device loses together. */
void uct_tcp_silence_warn(uct_tcp_lane_t *lane, ucs_time_t span, ucs_time_t now)
{
    uct_tcp_iface_t *iface = uct_tcp_lane_iface(lane);
    ucs_time_t outage      = lane->hub->config.outage;
    char text[UCS_SOCKADDR_TEXT];

    if (lane->super.watched || lane->super.patience != 0 || lane->silence.has_warned ||
        span < ucs_min(UCT_TCP_WARN_AFTER, outage / 2)) {
        return;
    }
    lane->silence.has_warned = true;
    if (now >= iface->next_warning) {
        iface->next_warning = now + UCT_TCP_WARN_PERIOD;
        ucs_warn("the peer at %s does not answer over tcp/%s: check that link. The job waits for "
                 "it, up to UCX_LANEWAY_TCP_OUTAGE",
                 ucs_sockaddr_text(&lane->peer, text), iface->device.name);
    }
}

static bool uct_tcp_silence_is_fatal(const uct_tcp_lane_t *lane, ucs_time_t span, ucs_time_t quiet)
{
    const uct_tcp_config_t *config = &lane->hub->config;

    if (lane->super.patience != 0) {
        return span >= lane->super.patience;
    }
    if (!(lane->silence.tuning & UCT_TCP_COUNTS)) {
        return span >= config->outage;
    }
    /* A check that comes late is still in time. */
    uct_tcp_keepalive_t keepalive = uct_tcp_keepalive(lane);
    return config->keep_idle != UCS_OPTION_INF &&
           quiet + 2 * UCT_TCP_WATCHED_PERIOD >=
               UCS_SEC * (ucs_time_t)(keepalive.idle + keepalive.interval * keepalive.count);
}

/* One unanswered segment proves nothing: it may have only just left, and a kernel rations its
 * answers to probes. A silence counts once another has had a check's time to be answered. */
static void uct_tcp_silence_observe(uct_tcp_lane_t *lane, const struct tcp_info *info,
                                    ucs_time_t now)
{
    ucs_time_t quiet = ucs_min(info->tcpi_last_ack_recv, info->tcpi_last_data_recv) * UCS_MSEC;
    ucs_time_t span  = now - lane->silence.since;
    unsigned tries   = info->tcpi_retransmits + info->tcpi_probes;
    bool is_awaiting = info->tcpi_unacked > 0 || tries > 0 || info->tcpi_notsent_bytes > 0;

    if (lane->silence.since == 0 || info->tcpi_segs_in != lane->silence.segments ||
        quiet + UCT_TCP_CLOCK_SLACK + span / 8 < span) {
        /* Bytes that only wait for room have not been left unanswered. */
        lane->silence.since           = info->tcpi_unacked > 0 || info->tcpi_probes > 0 ? now : 0;
        lane->silence.segments        = info->tcpi_segs_in;
        lane->silence.tries           = tries;
        lane->silence.was_tried_again = lane->silence.has_warned = false;
        uct_tcp_silence_prolong(lane, false);
    } else if (!lane->silence.was_tried_again) {
        lane->silence.was_tried_again = tries > lane->silence.tries || tries >= UCT_TCP_MANY_TRIES;
        uct_tcp_silence_prolong(lane, lane->silence.tuning == UCT_TCP_TUNED &&
                                          lane->silence.was_tried_again);
    } else if (uct_tcp_silence_is_fatal(lane, span, quiet)) {
        uct_tcp_lane_break_errno(lane, ETIMEDOUT);
    } else if (lane->silence.tuning == UCT_TCP_TUNED) {
        uct_tcp_silence_warn(lane, span, now);
    }
    if (!is_awaiting && lane->super.patience != 0 && quiet >= lane->super.patience / 3) {
        uct_tcp_tx_signal(lane, 0);
        lane->silence.next_check = now;
    }
}

static bool uct_tcp_silence_matters(const uct_tcp_lane_t *lane)
{
    return !lane->is_local || lane->super.patience != 0;
}

static bool uct_tcp_device_is_down(const uct_tcp_lane_t *lane, ucs_time_t now)
{
    uct_tcp_iface_t *iface = uct_tcp_lane_iface(lane);

    if (iface->down_checked != now && iface->device.index != 0 && iface->listener.fd >= 0) {
        iface->down_checked = now;
        iface->is_down      = ucs_device_is_down(iface->listener.fd, iface->device.name);
    }
    return iface->is_down && !lane->is_local;
}

static ucs_time_t uct_tcp_silence_period(const uct_tcp_lane_t *lane)
{
    if (lane->super.patience != 0) {
        return lane->super.patience / 10;
    }
    return uct_tcp_tuning(lane) & UCT_TCP_COUNTS
               ? UCT_TCP_WATCHED_PERIOD
               : ucs_min(UCT_TCP_OUTAGE_PERIOD, lane->hub->config.outage / 10);
}

void uct_tcp_silence_check(uct_tcp_lane_t *lane, ucs_time_t now)
{
    struct tcp_info info = {0};
    socklen_t size       = sizeof(info);
    int error;

    if (lane->failure != UCS_OK) {
        return;
    }
    if (lane->super.patience != 0 && uct_tcp_device_is_down(lane, now)) {
        uct_tcp_lane_break_errno(lane, ENETDOWN);
    } else if (lane->state != UCT_TCP_LANE_OPEN) {
        uct_tcp_dial_check(lane, now);
    } else if (!uct_tcp_dial_is_heard(lane) && (error = ucs_socket_error(lane->out->fd)) != 0) {
        uct_tcp_lane_on_error(lane, error); /* during a merge, nothing polls this socket */
    } else if (uct_tcp_silence_matters(lane)) {
        if (lane->silence.tuning != uct_tcp_tuning(lane)) {
            uct_tcp_silence_tune(lane);
            lane->silence.next_check = 0;
        }
        if (now >= lane->silence.next_check &&
            getsockopt(lane->out->fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0) {
            lane->silence.next_check = now + uct_tcp_silence_period(lane);
            uct_tcp_silence_observe(lane, &info, now);
        }
    }
}

ucs_time_t uct_tcp_silence_next_check(const uct_tcp_lane_t *lane)
{
    if (lane->failure != UCS_OK) {
        return UCS_TIME_NEVER;
    }
    if (lane->super.patience != 0 || lane->is_parting) {
        return 0;
    }
    if (lane->state != UCT_TCP_LANE_OPEN) {
        return lane->silence.next_check;
    }
    if (!lane->is_heard || (lane->dialed != NULL && lane->accepted != NULL && !lane->had_side)) {
        return lane->hub->next_check + UCT_TCP_WATCHED_PERIOD;
    }
    return uct_tcp_silence_matters(lane) ? lane->silence.next_check : UCS_TIME_NEVER;
}
