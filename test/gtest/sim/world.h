/* One simulated run: a few workers on the sim transport, a random program, and its oracles. */
#ifndef TEST_SIM_WORLD_H
#define TEST_SIM_WORLD_H

#include "transport.h"

#include <ucp/api/ucp.h>

#include <sys/socket.h>

#define MAX_NODES    3
#define MAX_LINKS    48
#define MAX_OPS      512
#define MAX_LENGTH   (700 * UCS_KIB)
#define REGION_PART  (16 * UCS_KIB)
#define TAG_CLASS    0x3u
#define TAG_SOURCE   0xf0u
#define TAG_ID_SHIFT 8

#define CHECK(condition) ((condition) ? (void)0 : world_fail(#condition, __FILE__, __LINE__))

typedef enum {
    OP_TAG_SEND,
    OP_TAG_RECV,
    OP_AM_SEND,
    OP_AM_RECV,
    OP_STREAM_SEND,
    OP_STREAM_RECV,
    OP_PUT,
    OP_GET,
    OP_ADD,
    OP_FETCH_ADD,
    OP_FLUSH,
    OP_CLOSE
} op_kind_t;

typedef struct {
    uint64_t counter;
    uint8_t readable[REGION_PART];
    uint8_t writable[REGION_PART];
} region_t;

typedef struct node {
    unsigned index;
    ucp_context_h context;
    ucp_worker_h worker; /* NULL once killed */
    ucp_address_t *address;
    ucp_mem_h memh;
    void *packed_key;
    region_t region;
    size_t region_used;
    bool is_asleep;
    ucp_listener_h listener;
    struct sockaddr_storage port;
    struct link *links[MAX_NODES]; /* the open endpoint to each peer */
    unsigned generations[MAX_NODES];
} node_t;

typedef struct link {
    node_t *from;
    node_t *to;
    unsigned generation;
    ucp_ep_h ep; /* NULL once closed */
    ucp_rkey_h rkey;
    bool is_watched;
    bool has_failed;
    bool was_forced;
    struct link *other;           /* a client's server, or a server's client */
    struct sockaddr_storage port; /* a client's own */
    size_t stream_sent;
    size_t stream_received;
    unsigned last_am;
} link_t;

typedef struct op {
    unsigned id;
    op_kind_t kind;
    node_t *node;
    link_t *link;
    ucs_status_t status; /* UCS_INPROGRESS until it completes */
    void *request;
    char *own_request;
    bool is_in_call;
    bool is_canceled;

    uint8_t *buffer;
    size_t length;
    const uint8_t *bytes; /* what a sender sends, or a get must find */
    ucp_dt_iov_t iov[3];
    size_t count;
    unsigned datatype_users;

    ucp_tag_t tag;
    ucp_tag_t mask;
    ucp_tag_recv_info_t info;
    struct op *partner;    /* a send's receive, or a receive's send */
    struct op *fenced_put; /* that came before it, with a fence between */
    size_t header_length;
    bool wants_reply;
    bool is_delivered;
    bool is_overwritten; /* a put with another behind a fence */

    void *kept;     /* what its receiver has yet to take: a probed message or an AM's data */
    unsigned order; /* when a receive took its place among the others */
    uint8_t *target;
    uint64_t fetched;
} op_t;

typedef struct {
    uint64_t seed;
    bool is_verbose;
    bool is_closing; /* listeners accept nobody more */
    bool is_ending;  /* callbacks start nothing more */
    bool has_large_messages;
    bool has_forced_closes;
    bool has_listeners; /* and no endpoint is made from a worker address */
    bool has_cuts;
    unsigned failover_share; /* of the endpoints, out of 1024 */
    bool is_all_failover;
    bool may_fail;                           /* anything, anywhere */
    bool is_disturbed[MAX_NODES][MAX_NODES]; /* what is between these two may fail */
    unsigned callback_depth;
    unsigned clock;
    unsigned num_nodes;
    unsigned num_links;
    unsigned num_ops;
    size_t request_size;
    ucp_datatype_t generic;
    const uint8_t *noise; /* 2 * MAX_LENGTH random bytes */
    link_t links[MAX_LINKS];
    op_t ops[MAX_OPS];
    node_t nodes[MAX_NODES];
} world_t;

extern world_t world;

#define TRACE(...) (world.is_verbose ? (void)printf(__VA_ARGS__) : (void)0)

/* simulate.c */
void world_fail(const char *what, const char *file, int line) __attribute__((noreturn));

/* host.c: the clock, ids, memory and log that the library sees. */
extern unsigned host_allocation_failures; /* out of 1024 */
extern long host_allocations;
extern ucs_time_t host_time;
void *host_allocate(size_t size); /* never fails, and is not counted */
void host_release(void *memory);

/* op.c */
ucp_datatype_t op_generic_datatype(void);
op_t *op_new(op_kind_t kind, node_t *node, link_t *link, size_t length, const uint8_t *bytes);
/* Returns the buffer argument of the call; op->count is the other. */
void *op_prepare(op_t *op, ucp_request_param_t *param, bool any_datatype);
void op_started(op_t *op, ucs_status_ptr_t result);
void op_abandon(op_t *op);
void op_destroy(op_t *op);

/* oracles.c */
bool is_disturbed(const node_t *a, const node_t *b);
const uint8_t *stream_bytes(const node_t *from, const node_t *to, unsigned generation);
void check_completion(op_t *op);
/* For a message that followed this put, if any, behind a fence. */
void check_put_is_ahead(const op_t *put);
void check_all_delivered(void);
void check_tag_order(void);

/* actions.c */
void act_randomly(node_t *node);
void act_set_handlers(node_t *node);
bool act_collect(node_t *node);
void act_pair_up(node_t *node, node_t *peer);
void act_meet_stream(const link_t *link);
void act_cancel(op_t *op);

/* links.c */
/* The open endpoint to a peer, made if need be; NULL if that fails. */
link_t *link_to(node_t *from, node_t *to);
void link_listen(node_t *node);
void act_close(link_t *link, bool is_forced);

#endif
