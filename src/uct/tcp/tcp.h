/* The TCP transport: a listener for each device, one socket for each lane, and for each worker one
 * hub that polls them all.
 *
 * A dialed socket is "heard" once the peer's kernel has acknowledged a byte of it. Until then it
 * may exist at this end only, as when the peer's accept queue is full. So what was written to it is
 * kept, and goes again on a new socket if this one breaks.
 *
 * If both ends dial at once, each reads the other's socket. Once it is heard, the end with the
 * higher worker id ends its own socket, and carries its stream on in the other. The lower one reads
 * the abandoned "side" socket to its end first. */
#ifndef UCT_TCP_TCP_H_
#define UCT_TCP_TCP_H_

#include "wire.h"

#include <ucs/datastruct/hash.h>
#include <ucs/net/socket.h>

#include <net/if.h>
#include <sys/uio.h>

#define UCT_TCP_OPTIONS(X) \
    X(range, ports, "TCP_PORT_RANGE", "0", "Ports to listen on, such as 5000-5010; 0 is any.") \
    X(list, families, "TCP_AF_PRIO", "inet,inet6", "Address families, the preferred first.") \
    X(size, sndbuf, "TCP_SNDBUF", "auto", "Kernel send buffer of each socket.") \
    X(size, rcvbuf, "TCP_RCVBUF", "auto", "Kernel receive buffer of each socket.") \
    X(flag, nodelay, "TCP_NODELAY", "y", "Send small packets without waiting.") \
    X(time, keep_idle, "TCP_KEEPIDLE KEEPALIVE_INTERVAL", "10s", \
      "Silence after which a peer on another host is probed; inf never probes.") \
    X(time, keep_interval, "TCP_KEEPINTVL", "2s", "Time between those probes.") \
    X(uint, keep_count, "TCP_KEEPCNT", "auto", \
      "Unanswered probes after which a peer has failed. auto is 5 with peer error handling; " \
      "without, UCX_LANEWAY_TCP_OUTAGE decides.") \
    X(time, outage, "LANEWAY_TCP_OUTAGE", "15m", \
      "Without peer error handling: how long a peer that cannot be reached is waited for.") \
    X(time, descriptor_wait, "LANEWAY_TCP_DESCRIPTOR_WAIT", "10s", \
      "How long a new connection waits for a file descriptor before it fails.")

UCS_OPTIONS_DECLARE(uct_tcp, UCT_TCP_OPTIONS);

#define UCT_TCP_RX_BUFFER     (128 * UCS_KIB)
#define UCT_TCP_CHECK_PERIOD  (40 * UCS_MSEC)
#define UCT_TCP_GREETING_TIME (10 * UCS_SEC)
#define UCT_TCP_ENDED_NONCES  256

#define UCT_TCP_BACKLOG_BYTES  (96 * UCS_KIB)
#define UCT_TCP_BACKLOG_PIECES 128
#define UCT_TCP_BACKLOG_SENDS  256

typedef struct {
    char name[IF_NAMESIZE];
    unsigned index; /* the kernel's; 0 for loopback */
    unsigned prefix_bits;
    unsigned megabits; /* per second */
    ucs_sockaddr_t address;
} uct_tcp_device_t;

typedef struct {
    uint8_t bytes[16]; /* IPv4 is mapped into IPv6 */
} uct_tcp_ip_t;

typedef struct {
    uct_domain_t super;
    uct_resource_t resource;
    uct_tcp_config_t config;
    uct_tcp_device_t device;
    unsigned family_rank;
    uint32_t net_namespace;
    uct_tcp_ip_t *host_ips; /* sorted; of every device here, selected or not */
    size_t num_host_ips;
} uct_tcp_domain_t;

typedef struct uct_tcp_hub uct_tcp_hub_t;
typedef struct uct_tcp_iface uct_tcp_iface_t;
typedef struct uct_tcp_lane uct_tcp_lane_t;

/* A listener, a lane's socket, or a stranger: one that was accepted and has not greeted. */
typedef struct {
    int fd; /* -1 once closed */
    uint32_t events;
    uct_tcp_iface_t *iface;
    uct_tcp_lane_t *lane;
    ucs_list_t link; /* among the strangers, or the closed */
    ucs_time_t since;
    bool is_spare; /* it has the last descriptor, which must come back soon */
    size_t greeting_length;
    uct_tcp_greeting_t greeting; /* or answer, as far as it has come */
} uct_tcp_socket_t;

/* Sends that a lane has taken and the kernel has not. None of them has been called done. */
typedef struct {
    unsigned first_piece;
    unsigned num_pieces;
    unsigned num_sends;
    unsigned sends_written;
    size_t bytes_used;
    size_t bytes_queued;
    struct iovec pieces[UCT_TCP_BACKLOG_PIECES];
    uct_completion_t *sends[UCT_TCP_BACKLOG_SENDS];
    char bytes[UCT_TCP_BACKLOG_BYTES];
} uct_tcp_backlog_t;

/*   state   | dial    | greeting sent | error, unheard | peer's socket taken | end
 *   --------+---------+---------------+----------------+---------------------+--------
 *   WAITING | DIALING | -             | -              | OPEN                | STOPPED
 *   DIALING | DIALING | OPEN          | WAITING        | OPEN                | STOPPED
 *   OPEN    | -       | -             | WAITING        | OPEN                | STOPPED
 *
 * A lane with a `failure` takes no step but its end, which comes when nothing is left to read. */
typedef enum {
    UCT_TCP_LANE_WAITING,
    UCT_TCP_LANE_DIALING,
    UCT_TCP_LANE_OPEN,
    UCT_TCP_LANE_STOPPED
} uct_tcp_lane_state_t;

struct uct_tcp_lane {
    uct_lane_t super;
    uct_tcp_hub_t *hub;
    uct_tcp_lane_state_t state;
    ucs_status_t failure;
    uct_tcp_socket_t *dialed;
    uct_tcp_socket_t *accepted;
    uct_tcp_socket_t *out; /* the one of those that is written to, while the lane is open */
    ucs_sockaddr_t peer;
    uint64_t peer_nonce; /* 0 until the peer's socket is accepted */

    bool is_local; /* the peer has this host's network stack */
    bool is_heard;
    bool is_answered;
    bool peer_moved;
    bool had_side;
    bool is_unjoined;    /* the peer may yet dial the same lane */
    bool is_turned_away; /* for want of descriptors: it only delivers what the peer has sent */
    bool is_closing;
    bool is_reported;
    bool is_parting; /* its iface is closed: it only sees its bytes to the peer */

    struct {
        uint64_t secret;
        uint64_t nonce;
        ucs_time_t since;    /* the first try */
        ucs_time_t last_try; /* when the latest began */
        int error;           /* of that one */
        unsigned tries;
        bool has_greeted;
    } dial;

    /* Offsets count the bytes of the stream of frames. */
    struct {
        uint64_t written; /* to the kernel */
        uint64_t owed;    /* the end of the last message taken */
        uint64_t done;    /* the end of the last message that may have been called done */
        char *kept;       /* bytes that come before the backlog's: unheard, or unwritten */
        size_t kept_length;
        size_t kept_written;
        uct_tcp_backlog_t *backlog;
        bool is_blocked; /* the kernel's buffer is full */
        bool is_refused;
        bool is_gathering; /* the kernel may hold small frames until the last is acknowledged */
        bool is_shut;
        unsigned burst;     /* small sends since the last progress call */
        bool has_asked;     /* the latest of them asked for an acknowledgment */
        bool expects_burst; /* since the last time was one */
        uint64_t burst_round;
    } tx;

    struct {
        uct_completion_t *comp;
        uint64_t mark;
        ucs_time_t since;
        bool has_asked;
        bool is_refused;
        ucs_list_t link;
    } flush;

    struct {
        char *dest; /* where the rest of an unfinished frame goes */
        size_t left;
        bool is_placing;
        bool acks_now;       /* as the latest frame asks */
        ucs_list_t ack_link; /* while that is owed */
        uct_tcp_frame_t frame;
        char *whole; /* gathers a frame that is not placed */
        unsigned expect_large;
        size_t start_length; /* a frame that is not even known yet */
        char start[sizeof(uct_tcp_frame_t) + UCT_MAX_HEADER];
    } rx;

    struct {
        ucs_time_t next_check;
        ucs_time_t since;  /* something has been unanswered since then; 0 if nothing is */
        uint32_t segments; /* that had come in by then */
        unsigned tries;    /* that the kernel had made by then */
        bool was_tried_again;
        bool is_prolonged; /* the kernel has been told not to give up */
        bool has_warned;
        uint8_t tuning; /* what the socket is set up for; 0 if nothing */
    } silence;

    ucs_list_t link;
    ucs_list_t waiting_link;
    ucs_hash_node_t unjoined;
};

/* It lasts as long as its hub, which may be longer than its domain. */
struct uct_tcp_iface {
    uct_iface_t super;
    uct_tcp_hub_t *hub;
    uct_tcp_device_t device;
    uct_tcp_socket_t listener;
    ucs_time_t starved_since; /* peers wait in the listener's queue for a descriptor; else 0 */
    ucs_time_t down_checked;
    bool is_down;
    ucs_time_t next_warning;
    ucs_hash_t unjoined;
    ucs_list_t link;
};

struct uct_tcp_hub {
    uct_poller_t poller;
    int epoll_fd;
    uint64_t round;      /* progress calls */
    uct_tcp_lane_t *hot; /* read directly, which saves asking epoll first */
    unsigned hot_streak;
    unsigned num_blocked;
    unsigned idle_polls;
    ucs_list_t waiting; /* lanes that need a look in the next progress call */
    ucs_list_t owing_acks;
    ucs_time_t acks_due;
    ucs_list_t flushing;
    ucs_list_t lanes;
    ucs_list_t strangers;
    ucs_list_t closed_sockets;
    ucs_list_t ifaces;
    unsigned num_open_ifaces;
    char *rx_buffer;
    uct_tcp_backlog_t *spare_backlog;

    ucs_time_t more_at; /* the latest send with UCT_SEND_MORE, if progress has not run since */
    bool has_paused;    /* after one of those */
    bool holds_more;

    ucs_time_t tick_period;
    ucs_time_t next_check;
    ucs_time_t next_flush_poll;
    ucs_time_t no_dial_wait_until;
    ucs_time_t no_descriptor_wait_until;
    bool is_starved; /* something waits for a descriptor */
    uct_tcp_config_t config;
    unsigned generation;
    unsigned num_ended;
    uint64_t ended_nonces[UCT_TCP_ENDED_NONCES];

    ucs_list_t parted_link;
    uct_worker_t *afterlife; /* polls the hub once its own worker is gone */
};

extern const uct_transport_t uct_tcp_transport;

UCS_INLINE uct_tcp_iface_t *uct_tcp_lane_iface(const uct_tcp_lane_t *lane)
{
    return (uct_tcp_iface_t *)lane->super.iface;
}

UCS_INLINE const uct_tcp_domain_t *uct_tcp_iface_domain(const uct_tcp_iface_t *iface)
{
    return (const uct_tcp_domain_t *)iface->super.domain;
}

UCS_INLINE bool uct_tcp_lane_is_stopped(const uct_tcp_lane_t *lane)
{
    return lane->state == UCT_TCP_LANE_STOPPED;
}

UCS_INLINE bool uct_tcp_lane_is_writable(const uct_tcp_lane_t *lane)
{
    return lane->out != NULL && lane->failure == UCS_OK && !lane->tx.is_blocked &&
           !lane->is_turned_away;
}

UCS_INLINE void uct_tcp_hub_stir(uct_tcp_hub_t *hub)
{
    hub->idle_polls = 0;
    uct_poller_activate(&hub->poller);
}

UCS_INLINE void uct_tcp_lane_wait(uct_tcp_lane_t *lane)
{
    if (ucs_list_is_empty(&lane->waiting_link)) {
        ucs_list_add_tail(&lane->hub->waiting, &lane->waiting_link);
    }
    uct_tcp_hub_stir(lane->hub);
}

/* The socket that the next frame comes from, or NULL if that is not known yet. */
UCS_INLINE uct_tcp_socket_t *uct_tcp_lane_source(const uct_tcp_lane_t *lane)
{
    if (lane->accepted != NULL) {
        return lane->accepted;
    }
    return lane->is_answered && lane->peer_moved == lane->had_side ? lane->dialed : NULL;
}

/* `start` + `span`, where the span may be a setting's "inf". */
UCS_INLINE ucs_time_t uct_tcp_time_after(ucs_time_t start, ucs_time_t span)
{
    return start + ucs_min(span, UCS_TIME_NEVER - start);
}

/* device.c */
ucs_status_t uct_tcp_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                  uct_domain_list_t *list);
void uct_tcp_domain_close(uct_domain_t *domain);
bool uct_tcp_is_link_local(const ucs_sockaddr_t *address);
bool uct_tcp_is_ours(const uct_tcp_domain_t *domain, const ucs_sockaddr_t *address);

/* reach.c */
unsigned uct_tcp_reachable(const uct_iface_t *base, const uct_peer_t *peer, const char **why);
uint8_t uct_tcp_slowness(const uct_tcp_device_t *device);
unsigned uct_tcp_distance(const uct_iface_t *base, const uct_peer_t *peer);
ucs_sockaddr_t uct_tcp_peer_sockaddr(const uct_tcp_domain_t *domain, const uct_peer_t *peer);
/* A socket whose packets leave through the lane's device; or -1, with errno EXDEV if the way to the
 * peer is another iface's. */
int uct_tcp_open_on_device(const uct_tcp_lane_t *lane);
void uct_tcp_listener_keep_to_device(const uct_tcp_iface_t *iface);

/* hub.c */
ucs_status_t uct_tcp_hub_get(uct_worker_t *worker, const uct_tcp_config_t *config,
                             uct_tcp_hub_t **hub_p);
void uct_tcp_hub_attach(uct_tcp_hub_t *hub, uct_worker_t *worker);
void uct_tcp_hub_detach(uct_tcp_hub_t *hub);
void uct_tcp_hub_free(uct_tcp_hub_t *hub);
/* Whether what has lacked a descriptor since `since` should go on waiting for one. */
bool uct_tcp_hub_awaits_descriptor(uct_tcp_hub_t *hub, ucs_time_t since, ucs_time_t now);

/* lane.c */
uct_tcp_socket_t *uct_tcp_socket_wrap(uct_tcp_iface_t *iface, int fd);
void uct_tcp_socket_close(uct_tcp_socket_t *socket);
void uct_tcp_socket_tune(const uct_tcp_config_t *config, int fd);
void uct_tcp_socket_tune_local(const uct_tcp_config_t *config, int fd);
size_t uct_tcp_socket_unacknowledged(const uct_tcp_socket_t *socket);
uct_tcp_lane_t *uct_tcp_lane_create(uct_tcp_iface_t *iface, const uct_lane_key_t *key);
void uct_tcp_lane_join(uct_tcp_lane_t *lane);
void uct_tcp_lane_write_to(uct_tcp_lane_t *lane, uct_tcp_socket_t *socket);
void uct_tcp_lane_update_events(uct_tcp_lane_t *lane);
void uct_tcp_lane_break(uct_tcp_lane_t *lane, ucs_status_t status);
void uct_tcp_lane_break_errno(uct_tcp_lane_t *lane, int error);
/* For an error of `out`: dials again if that is safe, and else breaks the lane. */
void uct_tcp_lane_on_error(uct_tcp_lane_t *lane, int error);
void uct_tcp_lane_stop(uct_tcp_lane_t *lane);
void uct_tcp_lane_close(uct_lane_t *base);
void uct_tcp_lane_free(uct_tcp_lane_t *lane);

/* dial.c */
ucs_status_t uct_tcp_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p);
void uct_tcp_dial_on_event(uct_tcp_lane_t *lane);
void uct_tcp_dial_lose_socket(uct_tcp_lane_t *lane, int error);
/* For a lane that is not open: tries again, or gives up, when it is time to. */
void uct_tcp_dial_check(uct_tcp_lane_t *lane, ucs_time_t now);
void uct_tcp_dial_read_answer(uct_tcp_lane_t *lane);
bool uct_tcp_dial_is_heard(uct_tcp_lane_t *lane);

/* accept.c */
unsigned uct_tcp_accept(uct_tcp_iface_t *iface);
unsigned uct_tcp_read_greeting(uct_tcp_socket_t *socket);
void uct_tcp_drop_strangers(uct_tcp_hub_t *hub, ucs_time_t now);
/* Makes the accepted socket the lane's only one. */
void uct_tcp_lane_take_over(uct_tcp_lane_t *lane);
ucs_status_t uct_tcp_lane_adopt(uct_iface_t *base, int fd, const uct_lane_key_t *key,
                                uct_lane_t **lane_p);
/* The steps of a merge. The first is for any lane that still has both sockets, at any time. */
void uct_tcp_merge_progress(uct_tcp_lane_t *lane);
void uct_tcp_merge_on_abandoned_end(uct_tcp_lane_t *lane);
void uct_tcp_merge_on_side_end(uct_tcp_lane_t *lane);
void uct_tcp_merge_on_answer(uct_tcp_lane_t *lane);

/* send.c */
ucs_status_t uct_tcp_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp);
/* Ends a run of sends with UCT_SEND_MORE. */
void uct_tcp_tx_note_return(uct_tcp_hub_t *hub);
/* Sends a frame with no message, unless others are waiting to leave. */
bool uct_tcp_tx_signal(uct_tcp_lane_t *lane, uint16_t flags);
void uct_tcp_tx_set_blocked(uct_tcp_lane_t *lane, bool is_blocked);
void uct_tcp_tx_forget_written(uct_tcp_lane_t *lane);
void uct_tcp_tx_drop_backlog(uct_tcp_lane_t *lane);
/* Writes, completes sends and tells of room. Once the lane has stopped, it ends every send. */
unsigned uct_tcp_tx_progress(uct_tcp_lane_t *lane);

/* flush.c */
ucs_status_t uct_tcp_flush(uct_lane_t *base, uct_completion_t *comp);
/* Whether the peer's kernel has the stream up to `offset`. */
bool uct_tcp_is_delivered(uct_tcp_lane_t *lane, uint64_t offset);
unsigned uct_tcp_flush_progress(uct_tcp_lane_t *lane);
void uct_tcp_flush_poll(uct_tcp_hub_t *hub, ucs_time_t now);

/* recv.c: whether anything arrived. */
bool uct_tcp_recv(uct_tcp_lane_t *lane);
void uct_tcp_send_acks(uct_tcp_hub_t *hub);

/* silence.c */
void uct_tcp_silence_check(uct_tcp_lane_t *lane, ucs_time_t now);
/* When a sleeping worker must wake for that check. */
ucs_time_t uct_tcp_silence_next_check(const uct_tcp_lane_t *lane);
/* For a lane that waits out an outage, which has lasted so long. */
void uct_tcp_silence_warn(uct_tcp_lane_t *lane, ucs_time_t span, ucs_time_t now);

/* parting.c */
void uct_tcp_parting_note_hub(void);
void uct_tcp_iface_part(uct_tcp_iface_t *iface);
void uct_tcp_parting_progress(uct_tcp_lane_t *lane);
void uct_tcp_parting_read(uct_tcp_lane_t *lane);
/* Serves the hubs of workers that are gone, and tells whether any is left. */
bool uct_tcp_parted_progress(void);

#endif
