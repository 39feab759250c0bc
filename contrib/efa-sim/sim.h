/* A software EFA device: a preloaded stand-in for libibverbs and libefa. See docs/rdma.md.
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

#define SIM_EXPORT __attribute__((visibility("default")))

#define SIM_MAX_DEVICES 8
#define SIM_MAX_QUEUES  256 /* of each kind, on the whole fabric */
#define SIM_MAX_SENDS   4096
#define SIM_MAX_DEPTH   32768
#define SIM_MAX_KEYS    262144
#define SIM_MAX_AHS     1024
#define SIM_MAX_PACKET  8928
#define SIM_MAX_RDMA    (1U << 30)
#define SIM_MAX_REGION  (96ULL << 30)
#define SIM_MAX_INLINE  80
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
    SIM_UNKNOWN_PEER = 14
};

/* Name and default. Each is also the variable EFA_SIM_<NAME>. */
/* clang-format off */
#define SIM_SETTINGS(X) \
    X(seed, 1) X(host, 0) X(devices, 1) X(reorder, 1) X(rnr, 0) X(memlock, -1) X(queue, 0) \
    X(old_status, 0) X(silent_qkey, 0) X(hold, 0) X(fail_wr, 0) X(fail_error, 13) \
    X(fail_delivered, 0) X(fail_create, 0) X(fail_reg, 0) X(report, 0) X(manual, 0) \
    X(hold_wr, 0) X(ghosts, 0) X(aim_qp, -1) X(aim_host, -1) X(aim_peer_qp, -1) X(aim_opcodes, 7)

#define SIM_COUNTERS(X) \
    X(work_requests) X(doorbells) X(registrations) X(sent_bytes) X(read_bytes) X(written_bytes) \
    X(reordered) X(rnr_errors) X(other_errors) X(held) X(objects) X(injected_errors) \
    X(reordered_completions) X(repeated_pieces) X(cut_transfers) X(dropped) X(ghost_packets)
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
    SIM_WRITE = 4
} sim_opcode_t;

#define SIM_HOLD_COMPLETIONS 8

/* Every record on the fabric starts with its owner: 0 in a free one. */
typedef struct {
    pid_t pid;
    uint32_t pd;
    uint32_t access;
    bool is_unmapped;
    uint64_t address;
    uint64_t iova;
    uint64_t length;
} sim_key_t;

typedef struct {
    pid_t pid;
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
} sim_completion_t;

typedef struct {
    pid_t pid;
    uint32_t channel; /* 0 for none */
    bool is_armed;
    uint32_t depth;
    uint64_t head;
    uint64_t tail;
} sim_shared_cq_t;

typedef struct {
    pid_t pid;
    uint32_t serial;
    uint32_t pd;
    uint32_t node;
    uint32_t qkey;
    uint32_t cq;
    uint32_t depth;
    bool can_receive;
    const void *landmark; /* readable while the owner lives */
    uint64_t head;
    uint64_t tail;
} sim_shared_qp_t;

typedef struct {
    pthread_mutex_t lock;
    bool is_ready;
    uint32_t serial;
    uint32_t processes;
    sim_shared_qp_t qps[SIM_MAX_QUEUES];
    sim_shared_cq_t cqs[SIM_MAX_QUEUES];
    sim_route_t routes[SIM_MAX_AHS];
    sim_key_t keys[SIM_MAX_KEYS];
    uint32_t keys_used;
    sim_receive_t receives[SIM_MAX_QUEUES][SIM_MAX_DEPTH];
    sim_completion_t completions[SIM_MAX_QUEUES][SIM_MAX_DEPTH];
} sim_fabric_t;

typedef struct {
    pid_t pid;
    uint32_t node;
    uint32_t caps;
    uint16_t inline_size;
    bool has_events;
    unsigned pds;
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
    uint64_t order;
    uint64_t checksum;
    int num_sge;
    struct ibv_sge sge[2];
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
} sim_qp_t;

extern sim_fabric_t *sim_fabric;
extern sim_settings_t sim_settings;
extern sim_counters_t sim_counters;
extern sim_qp_t *sim_qps; /* of this process */
extern pid_t sim_pid;

static inline sim_context_t *sim_context(struct ibv_context *context)
{
    return (sim_context_t *)((char *)context - offsetof(sim_context_t, verbs.context));
}

/* control.c */
SIM_EXPORT long efa_sim_set(const char *name, long value); /* returns the old value */
SIM_EXPORT long efa_sim_count(const char *name);
SIM_EXPORT long efa_sim_step(void); /* returns the number of unfinished work requests */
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
int sim_channel_open(uint32_t channel);

/* device.c */
union ibv_gid sim_gid(uint32_t node);
SIM_EXPORT const char *ibv_get_sysfs_path(void);

/* queues.c */
void sim_queues_install(struct verbs_context *verbs);
void sim_complete(uint32_t cq, sim_completion_t completion);

/* post.c */
void sim_post_install(sim_qp_t *qp, uint64_t operations);
int sim_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int sim_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* engine.c. The caller holds the lock. */
void sim_engine_submit(sim_qp_t *qp, sim_request_t *request);
void sim_engine_step(void);
/* The queue pair is being destroyed. */
void sim_engine_bury(sim_qp_t *qp);
void sim_engine_ring(void);

/* These need no lock. */
bool sim_engine_is_busy(void);
void sim_engine_forget(void);

#endif
