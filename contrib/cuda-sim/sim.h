/* A software CUDA driver that takes the harshest reading of NVIDIA's documentation.
 *
 * Device memory is a block: a file in $CUDA_SIM_FOLDER, mapped at an address that only the driver
 * knows. The application's addresses for it are PROT_NONE. Every holder of a block has a shared
 * lock on its file, so the kernel tells which blocks are in use, also after a death.
 * One lock covers all state. */
#ifndef CUDA_SIM_H_
#define CUDA_SIM_H_

#include "api.h"

#include <stdbool.h>

#define SIM_DECLARE(name, ...) __attribute__((visibility("default"))) int name(__VA_ARGS__);
CUDA_CALLS(SIM_DECLARE)
CUDA_SIM_CALLS(SIM_DECLARE)

#define SIM_DEVICES 2
#define SIM_GRANULE ((size_t)2 << 20)

#define sim_each(type, item, head) for (type *item = (head); (item) != NULL; (item) = (item)->next)

#define sim_unlink(head, item) \
    do { \
        __typeof__(item) *at = &(head); \
        while (*at != (item)) { \
            at = &(*at)->next; \
        } \
        *at = (item)->next; \
    } while (0)

typedef struct sim_context {
    struct sim_context *next;
    int device;
    unsigned users; /* 0 once it is destroyed, or before a primary one is made */
} sim_context_t;

typedef struct {
    int fd;
    char *bytes;
    size_t size;
    unsigned users;
    int board; /* the same in every process, as ordinals are not */
    int handle_types;
    bool is_rdma_capable;
    bool is_imported;
    uint64_t id;
    char name[32];
} sim_block_t;

typedef enum {
    SIM_DEVICE,
    SIM_POOL,
    SIM_OPENED, /* by IPC */
    SIM_PIECE,
    SIM_MANAGED,
    SIM_PINNED,
    SIM_REGISTERED
} sim_kind_t;

/* Device addresses: a reservation, or the place of a block. */
typedef struct sim_span {
    struct sim_span *next;
    char *base;
    size_t size;
    bool is_reservation;
} sim_span_t;

typedef struct sim_range {
    struct sim_range *next;
    char *base;
    size_t size;
    sim_kind_t kind;
    sim_context_t *context; /* NULL for pieces and pool memory */
    int device;
    uint64_t id;
    sim_span_t *span;
    sim_block_t *block; /* NULL if the CPU can touch it */
    size_t offset;      /* in the block */
    uint64_t exported_id;
    unsigned opens;
    unsigned access; /* a bit per device, for a piece */
    bool is_synchronous;
} sim_range_t;

enum {
    SIM_EARLY   = 1, /* works before cuInit */
    SIM_CONTEXT = 2, /* needs a current context */
    SIM_UNSAFE  = 4, /* breaks a graph capture */
    SIM_SLOW    = 8  /* may wait for kernels */
};

int sim_enter(const char *name, unsigned flags);
void sim_leave(const int *result);

/* Opens each call: takes the lock to the end of the block, and returns if the call is refused. */
#define SIM_CALL(flags) \
    const int refusal __attribute__((cleanup(sim_leave))) = sim_enter(__func__, flags); \
    if (refusal != CU_OK) { \
        return refusal; \
    }

/* driver.c */
extern __thread bool sim_in_host_function;
void sim_lock(void);
void sim_unlock(void);
void sim_violation(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));
void sim_may_wait(const char *what);
long sim_setting(const char *name, long preset);
void *sim_new(size_t size);
uint64_t sim_next_id(void);
sim_context_t *sim_current(void);
int sim_board(int device); /* also the way back */
bool sim_can_reach(int device, int board);

/* block.c */
size_t sim_capacity(void);
size_t sim_board_usage(int board);
sim_block_t *sim_block_create(int device, size_t size);
sim_block_t *sim_block_open(const char *name);
int sim_block_reopen(const sim_block_t *block);
void sim_block_put(sim_block_t *block);
void sim_block_mark(const sim_block_t *block, uint64_t id, bool is_allocated);
bool sim_block_has(const sim_block_t *block, uint64_t id);
sim_span_t *sim_span_create(size_t size);
sim_span_t *sim_span_of(const void *address);
void sim_span_destroy(sim_span_t *span);
bool sim_is_device_address(const void *address);

/* memory.c */
extern sim_range_t *sim_ranges;
sim_range_t *sim_range_of(const void *address);
sim_range_t *sim_range_add(sim_kind_t kind, char *base, size_t size);
void sim_range_destroy(sim_range_t *range);
void sim_check_registered(const sim_range_t *range);

/* stream.c */
void sim_drain(void);
void sim_streams_end(const sim_context_t *context);
int sim_streams_count(bool counts_events);
bool sim_capture_forbids(void);

#endif
