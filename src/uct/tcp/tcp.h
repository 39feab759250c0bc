/* The TCP transport: a listener per device, and one socket per lane.
 *
 * A connection starts with a greeting one way and an answer the other, and then carries frames.
 * Nobody waits for the answer before sending. If both ends connect at once, the one with the higher
 * worker id gives up its socket and carries its byte stream on in the other; the lower one reads
 * the abandoned "side" socket to its end first. */
#ifndef UCT_TCP_TCP_H_
#define UCT_TCP_TCP_H_

#include <ucs/datastruct/hash.h>
#include <ucs/datastruct/mpool.h>
#include <ucs/net/socket.h>
#include <uct/api/uct.h>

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
      "Unanswered probes after which a peer has failed. auto is 5 with peer error handling, and " \
      "the system's setting without.")

UCS_OPTIONS_DECLARE(uct_tcp, UCT_TCP_OPTIONS);

#define UCT_TCP_MAGIC        0x4354574cu /* "LWTC" */
#define UCT_TCP_VERSION      2
#define UCT_TCP_MAX_MESSAGE  (4 * UCS_MIB + UCT_MAX_HEADER)
#define UCT_TCP_RX_BUFFER    (128 * UCS_KIB)
#define UCT_TCP_CHECK_PERIOD (250 * UCS_MSEC)

#define UCT_TCP_BACKLOG_BYTES  (128 * UCS_KIB)
#define UCT_TCP_BACKLOG_PIECES 128
#define UCT_TCP_BACKLOG_SENDS  256

/* Only as much of `ip` as the family needs is sent. */
typedef struct {
    uint8_t version;
    uint16_t port;
    uint32_t net_namespace;
    uint8_t ip[16];
} UCS_PACKED uct_tcp_address_t;

/* An answer is the first 8 bytes of this. */
typedef struct {
    uint32_t magic;
    uint8_t version;
    uint8_t moved; /* in an answer: the stream began in a side socket */
    uint8_t iface_index;
    uint8_t path;
    uint64_t worker_id;
    uint64_t secret; /* the listener's */
    uint64_t channel;
} uct_tcp_greeting_t;

#define UCT_TCP_ANSWER_SIZE offsetof(uct_tcp_greeting_t, worker_id)

typedef struct {
    uint32_t length; /* of the header and the payload */
    uint8_t id;
    uint8_t header_length;
    uint16_t is_padding; /* 1 for a frame that is all header, and is skipped */
} uct_tcp_frame_t;

typedef struct {
    uct_domain_t super;
    uct_resource_t resource;
    uct_tcp_config_t config;
    ucs_sockaddr_t address;
    unsigned prefix_bits;
    unsigned family_rank;
    uint32_t net_namespace;
    ucs_sockaddr_t *host_addresses; /* of every device here, selected or not */
    unsigned num_host_addresses;
} uct_tcp_domain_t;

typedef struct uct_tcp_lane uct_tcp_lane_t;

typedef struct {
    int fd; /* -1 once closed */
    uint32_t events;
    uct_tcp_lane_t *lane; /* NULL for a stranger */
    ucs_list_t link;      /* among the strangers, or the closed */
    ucs_time_t since;
    size_t greeting_length;
    uct_tcp_greeting_t greeting;
} uct_tcp_socket_t;

/* What a lane has taken and the kernel has not. */
typedef struct {
    void *pool_link;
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

struct uct_tcp_lane {
    uct_lane_t super;
    uct_tcp_socket_t *main;
    uct_tcp_socket_t *side;
    ucs_sockaddr_t peer;
    uint64_t secret;

    bool connected; /* the greeting has left */
    bool answered;
    bool moved;
    bool had_side;
    bool is_unjoined;
    bool stopped; /* closing or failed: nothing more is delivered */
    bool closing;
    bool reported;
    bool has_keepalive;
    ucs_status_t failure; /* to report once nothing is left to read */

    struct {
        uct_tcp_backlog_t *backlog;
        bool blocked; /* the kernel's buffer is full */
        bool refused;
        unsigned burst; /* sends since the last progress call */
        unsigned last_burst;
        uint64_t burst_round;
        uct_completion_t *flush;
    } tx;

    struct {
        char *dest; /* where the rest of an unfinished frame goes */
        size_t left;
        bool placing;
        uct_tcp_frame_t frame;
        char *whole; /* gathers a frame that is not placed */
        size_t whole_size;
        unsigned expect_large;
        size_t start_length; /* a frame that is not even known yet */
        char start[sizeof(uct_tcp_frame_t) + UCT_MAX_HEADER];
    } rx;

    ucs_list_t link;
    ucs_list_t waiting_link;
    ucs_hash_node_t unjoined;
};

typedef struct {
    uct_iface_t super;
    int listen_fd;
    int epoll_fd;
    uint32_t listen_events;
    uint64_t round;      /* progress calls */
    uct_tcp_lane_t *hot; /* read directly, which saves asking epoll first */
    unsigned hot_streak;
    unsigned num_blocked;
    unsigned idle_polls;
    bool has_flush; /* no event tells when the kernel has delivered, so ticks look */
    ucs_time_t tick_period;
    ucs_time_t next_check;
    ucs_list_t waiting; /* lanes that need a look in the next progress call */
    ucs_list_t lanes;
    ucs_list_t strangers;
    ucs_list_t closed_sockets;
    ucs_hash_t unjoined;
    ucs_mpool_t backlogs;
    char *rx_buffer;
} uct_tcp_iface_t;

extern const uct_transport_t uct_tcp_transport;

UCS_INLINE uct_tcp_iface_t *uct_tcp_lane_iface(const uct_tcp_lane_t *lane)
{
    return (uct_tcp_iface_t *)lane->super.iface;
}

UCS_INLINE const uct_tcp_domain_t *uct_tcp_iface_domain(const uct_tcp_iface_t *iface)
{
    return (const uct_tcp_domain_t *)iface->super.domain;
}

UCS_INLINE void uct_tcp_iface_stir(uct_tcp_iface_t *iface)
{
    iface->idle_polls = 0;
    uct_poller_activate(&iface->super.poller);
}

UCS_INLINE void uct_tcp_lane_wait(uct_tcp_lane_t *lane)
{
    if (ucs_list_is_empty(&lane->waiting_link)) {
        ucs_list_add_tail(&uct_tcp_lane_iface(lane)->waiting, &lane->waiting_link);
    }
    uct_tcp_iface_stir(uct_tcp_lane_iface(lane));
}

/* The socket that the next frame comes from, or NULL if that is not known yet. */
UCS_INLINE uct_tcp_socket_t *uct_tcp_lane_source(const uct_tcp_lane_t *lane)
{
    if (ucs_unlikely(lane->side != NULL)) {
        return lane->side;
    }
    return lane->answered && lane->moved == lane->had_side ? lane->main : NULL;
}

/* device.c */
ucs_status_t uct_tcp_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                  uct_domain_list_t *list);
void uct_tcp_domain_close(uct_domain_t *domain);
unsigned uct_tcp_reachable(const uct_iface_t *base, const uct_peer_t *peer, const char **why);
unsigned uct_tcp_distance(const uct_iface_t *base, const uct_peer_t *peer);
ucs_sockaddr_t uct_tcp_peer_sockaddr(const uct_tcp_domain_t *domain, const uct_peer_t *peer);

/* lane.c */
ucs_status_t uct_tcp_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p);
void uct_tcp_lane_close(uct_lane_t *base);
void uct_tcp_lane_break(uct_tcp_lane_t *lane, ucs_status_t status);
void uct_tcp_lane_break_errno(uct_tcp_lane_t *lane, int error);
void uct_tcp_lane_stop(uct_tcp_lane_t *lane);
void uct_tcp_lane_free(uct_tcp_lane_t *lane);
void uct_tcp_lane_update_events(uct_tcp_lane_t *lane);
void uct_tcp_lane_on_connect(uct_tcp_lane_t *lane);
void uct_tcp_lane_read_answer(uct_tcp_lane_t *lane);
void uct_tcp_lane_on_side_end(uct_tcp_lane_t *lane);
void uct_tcp_lane_check(uct_tcp_lane_t *lane, ucs_time_t now);
void uct_tcp_socket_close(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);
void uct_tcp_socket_tune(const uct_tcp_domain_t *domain, int fd);
unsigned uct_tcp_accept(uct_tcp_iface_t *iface);
unsigned uct_tcp_read_greeting(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket);
void uct_tcp_drop_strangers(uct_tcp_iface_t *iface, ucs_time_t now);

/* send.c */
ucs_status_t uct_tcp_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp);
ucs_status_t uct_tcp_flush(uct_lane_t *base, uct_completion_t *comp);
bool uct_tcp_tx_is_delivered(const uct_tcp_lane_t *lane);
void uct_tcp_tx_write(uct_tcp_lane_t *lane);
void uct_tcp_tx_set_blocked(uct_tcp_lane_t *lane, bool blocked);
/* Writes, completes sends and tells of room. Once the lane has stopped, it ends every send. */
unsigned uct_tcp_tx_progress(uct_tcp_lane_t *lane);

/* recv.c: whether anything arrived. */
bool uct_tcp_recv(uct_tcp_lane_t *lane);

/* progress.c */
unsigned uct_tcp_progress(uct_poller_t *poller);
unsigned uct_tcp_tick(uct_poller_t *poller, ucs_time_t now);
ucs_status_t uct_tcp_arm(uct_poller_t *poller, ucs_time_t *deadline);
void uct_tcp_free_closed_sockets(uct_tcp_iface_t *iface);

#endif
