/* Software RDMA devices: a preloaded stand-in for libibverbs and libefa. By its profile, a device
 * is an EFA, or an adapter with RC and UD queue pairs. See README.md.
 *
 * Processes share one file, the fabric, with every receive queue, completion queue and key. The
 * process that posts a work request carries it out, from a thread of its own or while it polls, and
 * reaches the other's memory with process_vm_readv and process_vm_writev. One lock covers it all.
 */
#ifndef EFA_SIM_H_
#define EFA_SIM_H_

#pragma GCC visibility push(default)
#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#pragma GCC visibility pop

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#define SIM_EXPORT __attribute__((visibility("default")))

#define SIM_MAX_DEVICES 8
#define SIM_MAX_NODES   4096
#define SIM_EFA_QUEUES  256                     /* of each kind, on one device */
#define SIM_EFA_AHS     1024                    /* on one device */
#define SIM_MAX_QUEUES  512                     /* deep ones of each kind, on the whole fabric */
#define SIM_MAX_QPS     (SIM_MAX_QUEUES + 4096) /* RC's are numbered after the deep ones */
#define SIM_RC_DEPTH    256
#define SIM_MAX_SENDS   4096
#define SIM_MAX_DEPTH   32768
#define SIM_MAX_KEYS    262144
#define SIM_MAX_AHS     16384
#define SIM_MAX_PACKET  8928
#define SIM_MAX_RDMA    (1U << 30)
#define SIM_MAX_REGION  (96ULL << 30)
#define SIM_MAX_INLINE  256
#define SIM_WIDE_INLINE 80
#define SIM_MAX_SGE     8 /* of a send; an EFA takes 2 */
#define SIM_NO_AH       0xffff

#define SIM_CAPS_READ  1
#define SIM_CAPS_RNR   2
#define SIM_CAPS_SGID  4
#define SIM_CAPS_WRITE 8

/* The device's own error codes. */
enum {
    SIM_OK           = 0,
    SIM_FLUSHED      = 1,
    SIM_BAD_LKEY     = 5,
    SIM_BAD_LENGTH   = 6,
    SIM_BAD_RKEY     = 7,
    SIM_BAD_QP       = 9,
    SIM_RNR          = 10,
    SIM_SHORT_BUFFER = 11,
    SIM_SILENT       = 13,
    SIM_UNKNOWN_PEER = 14,
    SIM_NO_ANSWER    = 15
};

/* A device's byte in the file `links`. */
enum {
    SIM_LINK_UP,
    SIM_LINK_DOWN,   /* its port reports that, unless it is an EFA's */
    SIM_LINK_SILENT, /* cut further out */
    SIM_LINK_FATAL   /* the adapter has died, and completes nothing */
};

/* Name and default. Each is also the variable EFA_SIM_<NAME>. */
/* clang-format off */
#define SIM_SETTINGS(X) \
    X(seed, 1) X(host, 0) X(devices, 1) X(reorder, 1) X(rnr, 0) X(memlock, -1) X(queue, 0) \
    X(old_status, 0) X(silent_qkey, 0) X(hold, 0) X(fail_wr, 0) X(fail_error, 13) \
    X(fail_delivered, 0) X(fail_create, 0) X(fail_reg, 0) X(report, 0) X(manual, 0) \
    X(hold_wr, 0) X(ghosts, 0) X(aim_qp, -1) X(aim_host, -1) X(aim_peer_qp, -1) X(aim_opcodes, 7) \
    X(timeout_ms, 5000) X(pages, -1) X(fixed_iova, 0) X(slow, 0) X(loss, 0) X(twice, 0) \
    X(delay, 0) X(planes, 0) X(tenant, 0) X(foreign_gid, 0) X(slow_routes, 0) X(max_qp, 131072) \
    X(lid, 0) X(yield, 1) X(full_host, -1) X(global_atomics, 0) X(lazy_pins, 0)

#define SIM_COUNTERS(X) \
    X(work_requests) X(doorbells) X(registrations) X(sent_bytes) X(read_bytes) X(written_bytes) \
    X(reordered) X(rnr_errors) X(other_errors) X(held) X(objects) X(injected_errors) \
    X(reordered_completions) X(repeated_pieces) X(cut_transfers) X(dropped) X(ghost_packets) \
    X(locked_bytes) X(rc_qps) X(rc_qps_made) X(rc_bytes) X(ud_bytes) X(lost) X(doubled) \
    X(rnr_waits) X(traffic_class) X(path_mtu) X(service_level) X(relaxed_regions)
/* clang-format on */

#define SIM_FIELD(name, ...) long name;

typedef struct {
    SIM_SETTINGS(SIM_FIELD)
} sim_settings_t;

typedef struct {
    SIM_COUNTERS(SIM_FIELD)
    long device_bytes[SIM_MAX_DEVICES];
} sim_counters_t;

typedef enum {
    SIM_SEND  = 1, /* also the bits of the `hold` setting */
    SIM_READ  = 2,
    SIM_WRITE = 4,
    SIM_ADD   = 16,
    SIM_SWAP  = 32
} sim_opcode_t;

#define SIM_HOLD_COMPLETIONS 8

typedef struct {
    const char *name;
    uint32_t part; /* 0xefa0 and up for an EFA */
    uint32_t caps;
    uint16_t inline_size;
    bool has_events;
    bool is_roce;
    bool has_srq;
} sim_profile_t;

/* Every record on the fabric starts with its owner, 0 in a free one, and the owner's node. */
typedef struct {
    pid_t pid;
    uint32_t home;
    uint32_t pd;
    uint32_t access;
    bool is_unmapped;
    bool is_dmabuf; /* `address` is a mapping of the device's own */
    uint64_t address;
    uint64_t iova;
    uint64_t length;
} sim_key_t;

typedef struct {
    pid_t pid;
    uint32_t home;
    uint32_t pd;
    uint32_t node; /* a host and a device on it, which a GID spells out */
    unsigned handles;
} sim_route_t;

typedef struct {
    uint64_t wr_id;
    int num_sge;
    struct ibv_sge sge[3];
} sim_receive_t;

typedef struct {
    struct ibv_wc wc;
    uint32_t source_node;
    uint32_t qp_serial;
    unsigned places; /* that it frees in the send queue */
} sim_completion_t;

typedef struct {
    pid_t pid;
    uint32_t home;
    uint32_t channel; /* 0 for none */
    bool is_armed;
    uint32_t depth;
    uint64_t head;
    uint64_t tail;
} sim_shared_cq_t;

typedef struct {
    pid_t pid;
    uint32_t node;
    uint32_t serial;
    uint32_t pd;
    uint32_t qkey;
    uint32_t cq;
    uint32_t depth;
    bool can_receive;
    uint8_t type; /* IBV_QPT_*; 0 for a shared receive queue */
    uint16_t pkey;
    uint32_t receiver; /* the record that has its receives */
    uint32_t peer;     /* RC */
    uint32_t peer_node;
    uint32_t psn; /* the first that it takes */
    uint32_t access;
    const void *landmark; /* readable while the owner lives */
    uint64_t head;
    uint64_t tail;
} sim_shared_qp_t;

typedef struct {
    pthread_mutex_t lock;
    bool is_ready;
    uint32_t serial;
    uint32_t processes;
    bool is_present[SIM_MAX_NODES];
    sim_shared_qp_t qps[SIM_MAX_QPS];
    sim_shared_cq_t cqs[SIM_MAX_QUEUES];
    sim_route_t routes[SIM_MAX_AHS];
    sim_key_t keys[SIM_MAX_KEYS];
    uint32_t keys_used;
    uint32_t routes_used;
    sim_receive_t rc_receives[SIM_MAX_QPS][SIM_RC_DEPTH];
    sim_receive_t receives[SIM_MAX_QUEUES][SIM_MAX_DEPTH];
    sim_completion_t completions[SIM_MAX_QUEUES][SIM_MAX_DEPTH];
} sim_fabric_t;

typedef struct {
    pid_t pid;
    uint32_t node;
    sim_profile_t profile;
    unsigned pds;
    uint8_t link; /* as its events have told */
    long lid;
    struct verbs_context verbs;
} sim_context_t;

typedef struct {
    struct ibv_pd pd;
    unsigned users;
} sim_pd_t;

typedef struct {
    union {
        struct ibv_cq cq;
        struct ibv_cq_ex ex;
    };
    struct efadv_cq efa;
    unsigned users;
    unsigned events_taken;
    unsigned idle_polls;
    bool is_lock_free;
    pthread_mutex_t poll_lock; /* from ibv_start_poll to ibv_end_poll */
    sim_completion_t current;
} sim_cq_t;

typedef struct {
    uint64_t wr_id;
    sim_opcode_t opcode;
    bool has_immediate;
    bool has_data;
    bool is_signalled;
    bool is_inline;
    bool is_executed;
    bool was_held;
    bool is_chosen; /* by hold_wr */
    uint8_t rnr_tries;
    int error;
    uint32_t immediate;
    uint32_t route; /* SIM_NO_AH until it is set */
    uint32_t qp_number;
    uint32_t qkey;
    uint32_t rkey;
    uint64_t remote_address;
    uint64_t operands[2];
    uint64_t silent_since; /* in milliseconds; 0 while the peer answers */
    uint64_t order;
    uint64_t checksum;
    int num_sge;
    struct ibv_sge sge[SIM_MAX_SGE];
    char bytes[SIM_MAX_INLINE];
} sim_request_t;

typedef struct sim_qp {
    struct ibv_qp_ex ex;
    struct sim_qp *next;
    struct ibv_qp_cap cap;
    bool signals_all;
    uint8_t rnr_retry;
    unsigned unpolled; /* places in the send queue that are taken */
    uint64_t posted;
    uint64_t newest_executed;
    uint64_t newest_completed;
    bool has_executed;
    pthread_mutex_t batch_lock; /* taken before the fabric's */
    int batch_error;
    unsigned batch_size;
    sim_request_t *batch;
    unsigned num_pending;
    sim_request_t *pending;
    /* RC and UD. */
    unsigned unsignalled;
    uint32_t psn;
    uint64_t patience_ms; /* 0 is for ever */
    long locked_bytes;
    bool owes_last_receive; /* the event */
} sim_qp_t;

extern sim_fabric_t *sim_fabric;
extern sim_settings_t sim_settings;
extern sim_counters_t sim_counters;
extern sim_qp_t *sim_qps; /* of this process */
extern sim_qp_t *sim_numbered_qps[SIM_MAX_QPS];
extern volatile uint8_t *sim_links;
extern pid_t sim_pid;

static inline sim_context_t *sim_context(struct ibv_context *context)
{
    return (sim_context_t *)((char *)context - offsetof(sim_context_t, verbs.context));
}

static inline bool sim_is_efa(struct ibv_context *context)
{
    return sim_context(context)->profile.part >> 4 == 0xefa;
}

static inline sim_receive_t *sim_receive_at(uint32_t number, uint64_t position)
{
    return number < SIM_MAX_QUEUES
               ? &sim_fabric->receives[number][position % sim_fabric->qps[number].depth]
               : &sim_fabric->rc_receives[number][position % sim_fabric->qps[number].depth];
}

/* control.c */
SIM_EXPORT long efa_sim_set(const char *name, long value); /* returns the old value */
SIM_EXPORT long efa_sim_count(const char *name);
SIM_EXPORT long efa_sim_step(void); /* returns the number of unfinished work requests */
SIM_EXPORT void efa_sim_link(int host, int device, int state);
void sim_attach(void);
unsigned sim_process_number(void);
/* Takes the lock until the end of the scope, for an object of `context` unless that is NULL. */
#define SIM_LOCK(context) \
    __attribute__((cleanup(sim_unlock), unused)) int sim_guard = sim_lock(context)
int sim_lock(struct ibv_context *context);
void sim_unlock(const int *guard);
/* For what hardware would get silently wrong. */
void sim_abort(const char *what) __attribute__((noreturn));
/* Sets errno and returns NULL. */
void *sim_refuse(int error);
/* Whether a countdown such as fail_reg has just run out. */
bool sim_is_due(long *countdown);
uint32_t sim_random(uint32_t limit);
/* The first free one of `count` records, from `first` on, now ours and zeroed; or -1. */
int sim_claim(void *records, size_t size, int first, int count);
/* How many of the records are a node's, and their owners alive. */
int sim_census(const void *records, size_t size, int count, uint32_t node, int limit);
/* Whether packets pass between two nodes. */
bool sim_is_joined(uint32_t from, uint32_t to);
/* Whether a request has now gone unanswered for that long; 0 is for ever. */
bool sim_has_waited(sim_request_t *request, uint64_t milliseconds);
int sim_channel_open(uint32_t channel);

/* device.c */
union ibv_gid sim_gid(uint32_t node);
SIM_EXPORT const char *ibv_get_sysfs_path(void);
/* Counts memory against EFA_SIM_MEMLOCK. */
bool sim_lock_bytes(long bytes);

/* adapter.c: what differs in a device that is no EFA. */
void sim_adapter_describe(struct ibv_context *context, struct ibv_device_attr *attr);
void sim_adapter_describe_port(struct ibv_context *context, struct ibv_port_attr *attr);
int sim_adapter_gid(struct ibv_context *context, int index, struct ibv_gid_entry *entry);
uint16_t sim_adapter_pkey(int index);
/* Returns an errno. */
int sim_adapter_route(struct ibv_context *context, const struct ibv_ah_attr *attr, uint32_t *node);
int sim_adapter_modify_qp(sim_qp_t *qp, const struct ibv_qp_attr *attr, int mask);
void sim_adapter_break_qp(sim_qp_t *qp);
int sim_adapter_event(struct ibv_context *context, struct ibv_async_event *event);

/* traffic.c: an adapter's work requests. */
int sim_adapter_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
/* These two return how many requests and packets are unfinished. */
long sim_adapter_advance(sim_qp_t *qp);
long sim_adapter_deliver_late(void);
void sim_adapter_forget(void);

/* queues.c */
void sim_queues_install(struct verbs_context *verbs);
void sim_complete(uint32_t cq, sim_completion_t completion);
/* Makes a queue pair that has passed its device's checks. */
sim_qp_t *sim_qp_create(struct ibv_qp_init_attr_ex *attr);

/* post.c */
void sim_post_install(sim_qp_t *qp, uint64_t operations);
int sim_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int sim_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int sim_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* engine.c. The caller holds the lock. */
/* Where the bytes are in their owner's memory; NULL if the key does not allow this. */
char *sim_translate(uint32_t number, uint32_t pd, uint64_t iova, uint64_t length, unsigned access);
bool sim_locate(const sim_qp_t *qp, sim_request_t *request, struct iovec *pieces, size_t *length);
uint64_t sim_checksum(const sim_qp_t *qp, sim_request_t *request);
sim_completion_t sim_completion(uint32_t qp, uint64_t wr_id, enum ibv_wc_opcode opcode, int error);
bool sim_is_held(const sim_qp_t *qp, sim_request_t *request);
/* A copy fell short: returns SIM_BAD_QP if that is because its target has died. */
int sim_blame(const sim_shared_qp_t *target);
bool sim_is_alive(const sim_shared_qp_t *qp);
void sim_engine_submit(sim_qp_t *qp, sim_request_t *request);
void sim_engine_step(void);
/* The queue pair is being destroyed. */
void sim_engine_bury(sim_qp_t *qp);
void sim_engine_ring(void);

/* These need no lock. */
bool sim_engine_is_busy(void);
void sim_engine_forget(void);

#endif
