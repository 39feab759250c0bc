/* The transport interface. A transport moves ordered messages, and perhaps bytes, between workers.
 *
 *   transport  one table of operations; what it can do follows from what it sets
 *   domain     a transport on its devices, for one context; owns memory registrations
 *   iface      a domain, for one worker
 *   lane       a duplex, reliable, ordered channel between two ifaces
 *
 * Only the thread inside a worker call touches that worker's ifaces and lanes. Domain operations
 * may come from any thread.
 *
 * Operations that take a completion have four results:
 *   UCS_OK               done: it leaves with no further call, and no completion follows
 *   UCS_INPROGRESS       one uct_completion_done follows, from progress, before `closed`
 *   UCS_ERR_NO_RESOURCE  nothing happened; `writable` follows, unless the lane fails
 *   another error        nothing happened and no completion follows; the lane is broken
 *
 * Upcalls come from progress or tick only. They may send on, open and close any lane. */
#ifndef UCT_API_UCT_H_
#define UCT_API_UCT_H_

#include <ucs/settings/options.h>
#include <uct/api/worker.h>

BEGIN_C_DECLS

#define UCT_MAX_DOMAINS      48
#define UCT_MAX_ADDRESS      255 /* bytes in an iface's address */
#define UCT_MAX_HEADER       64  /* bytes in a message's header */
#define UCT_MIN_MESSAGE      128 /* every lane takes messages of this size */
#define UCT_MAX_DEVICE_NAME  72
#define UCT_MAX_INJECTED_PUT 4096
#define UCT_DISTANCE_STEP    256
#define UCT_EXIT_PRIORITY    200 /* of destructors: they run after those that have none */

#define UCT_MAX_LIMITED_REGION (4095 * UCS_MIB)

typedef struct uct_transport uct_transport_t;
typedef struct uct_selection uct_selection_t;

/* What users see and select, such as tcp/eth0, posix/memory or rc_verbs/mlx5_0:1. */
typedef struct {
    const char *transport;
    char device[UCT_MAX_DEVICE_NAME];
} uct_resource_t;

/* Transports extend this and the iface, lane and mem structures, as their first member. */
typedef struct {
    const uct_transport_t *transport;
    uint64_t id; /* random: tells which of a region's keys fits a lane */
    uct_resource_t *resources;
    unsigned num_resources;
    bool limits_regions; /* mem_reg takes no more than UCT_MAX_LIMITED_REGION bytes */
} uct_domain_t;

/* In order of preference. */
typedef struct {
    uct_domain_t *domains[UCT_MAX_DOMAINS];
    unsigned count;
} uct_domain_list_t;

struct uct_iface {
    uct_poller_t poller; /* added to the worker by uct_iface_init */
    const uct_transport_t *transport;
    uct_domain_t *domain;
    uct_worker_t *worker;
    uint8_t index; /* the domain's place in its list */

    /* Set by iface_open. */
    uint8_t address_length;
    uint8_t address[UCT_MAX_ADDRESS];
    size_t rndv_threshold; /* from this size on, a rendezvous beats an eager send */
    size_t rma_threshold;  /* from this size on, put and get beat messages */
    double latency;        /* seconds: a nominal figure */
    double bandwidth;      /* bytes per second; weights the stripes of a transfer */
    ucs_time_t outage; /* how long an unwatched lane waits for a link; 0 if the device decides */
    /* Unless NULL: not 0 once a peer has opened a lane to this iface, accepted or not. */
    const uint32_t *visits;
};

/* One iface of another worker, or of this one, as that worker's address describes it. */
typedef struct {
    uint64_t worker_id;
    uint64_t secret; /* a connection must present it */
    uint64_t host_id;
    const void *address; /* unaligned and unchecked; valid for the call only */
    uint8_t address_length;
    uint8_t iface_index;
} uct_peer_t;

/* With the local iface, this names a lane. Both ends may open the same lane at once: the transport
 * merges the two, and `accepted` fires only for a lane that was not opened locally. A lane that is
 * closing or has failed, or that is already joined with the peer's, takes part in no merge. A lane
 * to the iface itself is its own other end. */
typedef struct {
    uint64_t worker_id;  /* the peer's */
    uint64_t channel;    /* chosen by the caller; equal at both ends */
    uint8_t iface_index; /* the peer's */
    uint8_t path;        /* below what `reachable` returned; equal at both ends */
} UCS_PACKED uct_lane_key_t;

enum {
    UCT_LANE_CAP_GET      = UCS_BIT(0),
    UCT_LANE_CAP_PUT      = UCS_BIT(1),
    UCT_LANE_CAP_ATOMIC   = UCS_BIT(2),
    UCT_LANE_CAP_COHERENT = UCS_BIT(3) /* its atomics are atomic against the peer's CPUs too */
};

/* The transport may change limits and capabilities at any time, as it learns of the peer. A worker
 * may have 100,000 of these, so it has no padding to spare. */
struct uct_lane {
    uct_iface_t *iface;
    void *owner;             /* the caller's */
    void *landing;           /* the caller's, from `place` to `placed` */
    uint32_t max_inject;     /* payload of an inject; 0 without that operation */
    uint32_t max_message;    /* header and payload of a send */
    uint32_t max_rma;        /* bytes in one get or put */
    uint16_t max_put_inject; /* 0 without that operation; at most UCT_MAX_INJECTED_PUT */
    uint8_t caps;
    /* Set by the caller, perhaps later: either end handles peer failure. The transport then
     * notices a dead peer even when idle, and `closed` never waits for the peer. */
    bool watched;
    uct_lane_key_t key;
    bool impatient; /* set by the caller: there is another way to try, so give up connecting soon */
    bool is_refused; /* by the time of `failed`: the peer's host said that no such worker listens */
    /* Set by the caller, perhaps later, unless 0: there is another way to the peer, so fail once
     * the link has been silent this long, idle or not. A peer that only computes is not silent. */
    ucs_time_t patience;
    uint64_t peer_domain_id; /* known by the time that caps has a bit */
    char *trouble;           /* for the user, by the time of `failed`; may be NULL */
};

UCS_INLINE const uct_resource_t *uct_lane_resource(const uct_lane_t *lane)
{
    return lane->iface->domain->resources;
}

UCS_INLINE const char *uct_lane_trouble(const uct_lane_t *lane, const char *otherwise)
{
    return lane->trouble != NULL ? lane->trouble : otherwise;
}

/* Counts operations in flight. The caller raises `count` before each post and lowers it again
 * unless the result is UCS_INPROGRESS. `func` runs when the count falls to 0. */
typedef struct uct_completion {
    void (*func)(struct uct_completion *comp);
    uint32_t count;
    ucs_status_t status; /* the first error */
} uct_completion_t;

UCS_INLINE void uct_completion_done(uct_completion_t *comp, ucs_status_t status)
{
    if (ucs_unlikely(status != UCS_OK) && comp->status == UCS_OK) {
        comp->status = status;
    }
    if (--comp->count == 0) {
        comp->func(comp);
    }
}

enum {
    UCT_SEND_MORE = UCS_BIT(0) /* more sends follow: it may be held back until progress */
};

/* Writes at most `length` bytes and returns how many, perhaps 0. It runs at most once, inside the
 * send, and only when the send can no longer be refused with UCS_ERR_NO_RESOURCE. */
typedef size_t (*uct_pack_func_t)(void *dest, size_t length, void *arg);

/* The peer's handler gets the header and the payload as one piece. */
typedef struct {
    uint8_t id; /* below UCT_MESSAGE_IDS */
    uint8_t flags;
    uint8_t header_length;
    const void *header; /* copied during the call */
    /* Lent until the completion; or, with `pack`, its argument. */
    const void *payload;
    size_t length;
    uct_pack_func_t pack;
} uct_message_t;

/* Memory that a peer can reach. */
typedef struct {
    uint64_t address; /* what the peer calls the first byte */
    uint64_t key;
} uct_mem_t;

/* Memory that a peer on this host can map. */
typedef struct {
    uint64_t words[2];
} uct_shared_key_t;

enum {
    UCT_ACCESS_READ  = UCS_BIT(0), /* by the peer */
    UCT_ACCESS_WRITE = UCS_BIT(1)
};

/* Without `local`, the transport registers the buffer itself, if it needs to. */
typedef struct {
    void *buffer;
    size_t length; /* 1 to max_rma */
    uct_mem_t remote;
    const uct_mem_t *local; /* from this domain's mem_reg or mem_import; covers the buffer */
} uct_rma_t;

/* 64 bits, aligned. The old value is in *result by the time of the completion. */
typedef struct {
    bool compare_swap; /* else add */
    uint64_t value;
    uint64_t compare;
    uint64_t *result;
    uct_mem_t remote;
} uct_atomic_t;

/* The worker's owner sets these, and worker->handlers. */
struct uct_upcalls {
    /* A peer opened this lane. Comes before its first message. The callee may close it. */
    void (*accepted)(uct_lane_t *lane);
    /* A transport that reads from a stream may ask where a large payload should land. With an
     * answer, `placed` follows in place of the message, unless the lane is closed or fails first.
     * With NULL, the message arrives as usual. */
    void *(*place)(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                   size_t length);
    void (*placed)(uct_lane_t *lane);
    void (*writable)(uct_lane_t *lane);
    /* Once, after every message that did arrive: UCS_ERR_CONNECTION_RESET if the peer closed its
     * end or died, UCS_ERR_ENDPOINT_TIMEOUT if it went silent, UCS_ERR_UNREACHABLE if it was never
     * reached. The transport prints nothing for the first. The lane must still be closed. */
    void (*failed)(uct_lane_t *lane, ucs_status_t status);
    /* Every completion of the lane is in, no write of the peer can land through it any more, and
     * a read that the peer has not finished will fail there. The lane is freed on return. */
    void (*closed)(uct_lane_t *lane);
    /* Optional. Around a long copy, where an upcall would be allowed: other threads may do
     * meanwhile whatever an upcall may. */
    void (*step_out)(uct_worker_t *worker);
    void (*step_in)(uct_worker_t *worker);
    /* Optional. Whether anything waits for the peer. A transport that hears nothing of a peer's
     * death probes such a lane, watched or not. The callee changes nothing. */
    bool (*is_awaited)(const uct_lane_t *lane);
};

struct uct_transport {
    const char *name;
    uint8_t wire_id; /* in addresses */
    bool is_network; /* kept in an address for other hosts */
    const ucs_option_t *options;

    /* Appends a domain for each selected device, or one for them all. Having none is no error. */
    ucs_status_t (*domains_open)(uct_selection_t *selection, const ucs_config_t *config,
                                 uct_domain_list_t *list);
    void (*domain_close)(uct_domain_t *domain);

    /* Allocates the iface and calls uct_iface_init on it first. With UCS_ERR_NO_DEVICE the worker
     * does without it. */
    ucs_status_t (*iface_open)(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                               uct_iface_t **iface_p);
    /* Ends and frees every lane as `closed` describes, but at once, with no upcall and no
     * completion. Sends that it reported as done still reach a live peer. */
    void (*iface_close)(uct_iface_t *iface);

    /* How many separate paths might lead to the peer, with no system call. With 0, *why is a short
     * static text. This checks the address, which is trusted afterwards. */
    unsigned (*reachable)(const uct_iface_t *iface, const uct_peer_t *peer, const char **why);

    /* Optional: ranks the reachable pairs of this transport's ifaces, the lowest first. Those
     * within UCT_DISTANCE_STEP of the best may serve as rails. */
    unsigned (*distance)(const uct_iface_t *iface, const uct_peer_t *peer);

    /* The poller's operations; `tick` is optional. */
    uct_poller_ops_t poller;

    /* Needs no progress of the peer. While a lane connects, it refuses sends. */
    ucs_status_t (*lane_open)(uct_iface_t *iface, const uct_peer_t *peer, uint64_t channel,
                              uint8_t path, uct_lane_t **lane_p);
    /* From now on the lane makes no upcall but completions and then `closed`, from a later
     * progress call or later in this one. The peer's end fails. Needs no progress of the peer. */
    void (*lane_close)(uct_lane_t *lane);

    /* Without a completion the message is small and has no `pack`: the transport copies it or
     * refuses it, and `flush` covers whatever it has to keep. */
    ucs_status_t (*send)(uct_lane_t *lane, const uct_message_t *message, uct_completion_t *comp);

    /* Everything below is optional. */

    /* Makes a lane of a connected stream socket, whose other end the peer adopts too. It takes the
     * descriptor unless it fails. */
    ucs_status_t (*lane_adopt)(uct_iface_t *iface, int fd, const uct_lane_key_t *key,
                               uct_lane_t **lane_p);

    /* A send with an 8-byte header and no completion. True is UCS_OK. False means that nothing
     * happened and nothing follows: use `send`. */
    bool (*inject)(uct_lane_t *lane, uint8_t id, uint64_t header, const void *payload,
                   size_t length);

    /* Completes when every earlier send will reach a live peer even if this lane is closed and
     * this process exits. Needs no progress of the peer, unless its buffers are full. */
    ucs_status_t (*flush)(uct_lane_t *lane, uct_completion_t *comp);

    /* These are ordered against nothing, and complete when the data is in place for the CPU that
     * owns it. UCS_ERR_UNSUPPORTED, as the result or in the completion, breaks nothing: it asks the
     * caller to move these bytes with messages (no registration, no permission). */
    ucs_status_t (*get)(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
    ucs_status_t (*put)(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
    ucs_status_t (*atomic)(uct_lane_t *lane, const uct_atomic_t *atomic, uct_completion_t *comp);

    /* A put of up to max_put_inject bytes, which are copied during the call. False means that
     * nothing happened and nothing follows: use `put`. The data is in place soon, with no progress
     * of the peer: before the peer handles a later message of the lane, which clients count on, and
     * by the time that a later `settle` completes. If the region refused one, that ends with
     * UCS_ERR_INVALID_ADDR, which need not break the lane. */
    bool (*put_inject)(uct_lane_t *lane, const void *payload, size_t length, uct_mem_t remote);
    ucs_status_t (*settle)(uct_lane_t *lane, uct_completion_t *comp);

    /* Lends a buffer to one lane's peer for a rendezvous; closing the lane ends that access. It is
     * taken back after the transfer, or at the latest inside `closed` or before iface_close. An
     * error breaks nothing. Without `lend`, the peer uses the plain address and key 0. */
    ucs_status_t (*lend)(uct_lane_t *lane, void *address, size_t length, unsigned access,
                         uct_mem_t **mem_p);
    void (*take_back)(uct_lane_t *lane, uct_mem_t *mem);

    /* Opens a region to every peer until mem_dereg. An error breaks nothing. A transport with get
     * or put, and without this, takes plain addresses. */
    ucs_status_t (*mem_reg)(uct_domain_t *domain, void *address, size_t length, unsigned access,
                            uct_mem_t **mem_p);
    /* The same for memory that the CPU cannot touch, which starts at `offset` in a dmabuf. */
    ucs_status_t (*mem_import)(uct_domain_t *domain, void *address, size_t length, int dmabuf,
                               size_t offset, unsigned access, uct_mem_t **mem_p);
    void (*mem_dereg)(uct_domain_t *domain, uct_mem_t *mem);
    /* A key to a region is about to leave the process, for peers that may be unrelated to it. */
    void (*mem_publish)(uct_domain_t *domain);

    /* Zeroed memory that peers on this host can map with no help from the owner. `length` is whole
     * pages. Both return NULL on failure, and munmap ends either mapping. */
    void *(*mem_alloc)(uct_domain_t *domain, size_t length, uct_shared_key_t *key);
    void *(*mem_attach)(uct_domain_t *domain, const uct_shared_key_t *key, size_t length);
    /* For the owner, before it unmaps the memory. */
    void (*mem_withdraw)(uct_domain_t *domain, const uct_shared_key_t *key);
};

/* Wire ids. */
enum {
    UCT_WIRE_ID_SELF = 1,
    UCT_WIRE_ID_SHM,
    UCT_WIRE_ID_TCP,
    UCT_WIRE_ID_RC,
    UCT_WIRE_ID_SRD,
    UCT_WIRE_ID_UD,
    UCT_WIRE_ID_FIRST_EXTERNAL = 128
};

/* Every transport, in order of preference, then NULL. */
const uct_transport_t *const *uct_transports(void);

/* For two ends of a channel in one worker, whatever is selected: a lane's other end is the one
 * whose channel differs in the lowest bit. Never closed. */
uct_domain_t *uct_twin_domain(void);

/* Adds a transport that is not part of the library, such as a test's, before any is in use. */
ucs_status_t uct_transport_register(const uct_transport_t *transport);

extern const ucs_option_t uct_select_options[];

/* Opens what UCX_TLS and the device lists select, and warns of names that match nothing.
 * UCS_ERR_NO_DEVICE if nothing is left. `config` must outlive the domains. */
ucs_status_t uct_domains_open(const ucs_config_t *config, uct_domain_list_t *list);
void uct_domains_close(uct_domain_list_t *list);

typedef enum {
    UCT_DEVICE_NET,
    UCT_DEVICE_SHM,
    UCT_DEVICE_SELF
} uct_device_kind_t;

/* For domains_open. `transport` is a resource's name, such as "posix" or "rc_verbs". */
bool uct_selection_has_transport(uct_selection_t *selection, const char *transport);
bool uct_selection_has_device(uct_selection_t *selection, uct_device_kind_t kind,
                              const char *device);

/* For transports: fill in the common part. uct_domain_append closes the domain if it fails. */
void uct_domain_init(uct_domain_t *domain, const uct_transport_t *transport);
ucs_status_t uct_domain_append(uct_domain_list_t *list, uct_domain_t *domain);
void uct_iface_init(uct_iface_t *iface, uct_domain_t *domain, uct_worker_t *worker, uint8_t index);
void uct_lane_init(uct_lane_t *lane, uct_iface_t *iface, const uct_lane_key_t *key);
void uct_lane_set_trouble(uct_lane_t *lane, const char *format, ...) UCS_PRINTF(2, 3);
void uct_lane_free(uct_lane_t *lane);

/* For callers. */
ucs_status_t uct_iface_open(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                            uct_iface_t **iface_p);
void uct_iface_close(uct_iface_t *iface);

/* This iface as a peer sees it. */
uct_peer_t uct_iface_as_peer(const uct_iface_t *iface);

UCS_INLINE uct_lane_key_t uct_lane_key(const uct_peer_t *peer, uint64_t channel, uint8_t path)
{
    uct_lane_key_t key = {peer->worker_id, channel, peer->iface_index, path};
    return key;
}

UCS_INLINE bool uct_lane_key_equal(const uct_lane_key_t *a, const uct_lane_key_t *b)
{
    return a->worker_id == b->worker_id && a->channel == b->channel &&
           a->iface_index == b->iface_index && a->path == b->path;
}

/* For a ucs_hash_t of lanes; unequal keys may share a value. */
UCS_INLINE uint64_t uct_lane_key_hash(const uct_lane_key_t *key)
{
    return key->worker_id + key->channel;
}

/* Writes a message's header and payload to `dest`, and returns their length. */
size_t uct_message_write(const uct_message_t *message, void *dest);

END_C_DECLS

#endif
