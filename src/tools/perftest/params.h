/* One test, as the client describes it to the server. */
#ifndef TOOLS_PERFTEST_PARAMS_H_
#define TOOLS_PERFTEST_PARAMS_H_

#include <uct/api/uct.h>

#define PERF_MAX_PIECES   256
#define PERF_MAX_THREADS  256
#define PERF_MAX_HEADER   4096
#define PERF_MAX_WINDOW   65536
#define PERF_MAX_SIZE     ((uint64_t)1 << 40)
#define PERF_MEMORY_TYPES "host cuda cuda-managed" /* as ucs_memory_type_t orders them */
#define PERF_UNSET        UINT64_MAX

typedef enum {
    PERF_OP_TAG,
    PERF_OP_TAG_SYNC,
    PERF_OP_STREAM,
    PERF_OP_AM,
    PERF_OP_PUT, /* from here on, one-sided */
    PERF_OP_GET,
    PERF_OP_ADD, /* from here on, atomic */
    PERF_OP_FADD,
    PERF_OP_SWAP,
    PERF_OP_CSWAP
} perf_op_t;

typedef struct {
    const char *name;
    bool is_uct;
    perf_op_t op;
    bool is_ping_pong; /* else a stream of operations, in one direction */
    unsigned window;
    const char *title;
} perf_test_t;

/* Ends with a null name. */
extern const perf_test_t perf_tests[];

enum {
    PERF_FLAG_LOOPBACK   = UCS_BIT(0),
    PERF_FLAG_VERIFY     = UCS_BIT(1),
    PERF_FLAG_WILDCARD   = UCS_BIT(2),
    PERF_FLAG_PROBE      = UCS_BIT(3),
    PERF_FLAG_WAKEUP     = UCS_BIT(4),
    PERF_FLAG_SLEEP      = UCS_BIT(5),
    PERF_FLAG_ERRORS     = UCS_BIT(6),
    PERF_FLAG_SEND_IOV   = UCS_BIT(7),
    PERF_FLAG_RECV_IOV   = UCS_BIT(8),
    PERF_FLAG_RECV_DATA  = UCS_BIT(9),
    PERF_FLAG_AM_COPY    = UCS_BIT(10),
    PERF_FLAG_MEMH       = UCS_BIT(11),
    PERF_FLAG_LAZY_PAGES = UCS_BIT(12),
    PERF_FLAG_BCOPY      = UCS_BIT(13),
    PERF_FLAG_ZCOPY      = UCS_BIT(14),
    PERF_FLAG_PASSIVE    = UCS_BIT(15)
};

typedef struct {
    uint64_t test; /* in perf_tests */
    uint64_t flags;
    uint64_t iterations;
    uint64_t warmup;
    uint64_t window;
    uint64_t threads;
    uint64_t thread_mode;
    uint64_t header_size;
    uint64_t memory_types[2]; /* of the source and the target */
    uint64_t stride;          /* from one piece of an iov to the next, or 0 */
    uint64_t num_pieces;
    uint64_t pieces[PERF_MAX_PIECES];
    char transport[UCT_MAX_DEVICE_NAME]; /* either may be empty */
    char device[UCT_MAX_DEVICE_NAME];
} perf_params_t;

/* Leaves the test, iterations, warm-up and window unset. */
void perf_params_init(perf_params_t *params);
uint64_t perf_test_find(const char *name);
size_t perf_params_size(const perf_params_t *params);

/* Fills in what is unset, and ends the program unless the test can run. */
void perf_params_settle(perf_params_t *params);

#endif
