/* rdma-core, opened at run time: a NEEDED entry would clash with the copy that an application
 * brings, and would keep the library off hosts without one. Names resolve in the global scope, so a
 * preloaded library can stand in for any of them.
 *
 * Call uct_verbs.create_cq for ibv_create_cq, and so on. What <infiniband/verbs.h> does inline
 * through an object's own table (ibv_post_send, ibv_poll_cq, ibv_wr_*, ibv_req_notify_cq,
 * ibv_create_cq_ex) is called by its usual name. */
#ifndef UCT_IB_VERBS_H_
#define UCT_IB_VERBS_H_

#include <ucs/sys/compiler.h>

#include <infiniband/verbs.h>
#include <sys/types.h>

BEGIN_C_DECLS

/* clang-format off */
#define UCT_VERBS_FUNCTIONS(X) \
    X(get_device_list) X(free_device_list) X(get_device_name) X(open_device) X(close_device) \
    X(query_device) X(query_port) X(query_gid) X(query_pkey) X(fork_init) \
    X(alloc_pd) X(dealloc_pd) X(reg_mr_iova2) X(dereg_mr) \
    X(create_comp_channel) X(destroy_comp_channel) X(get_cq_event) X(ack_cq_events) \
    X(create_cq) X(destroy_cq) X(create_srq) X(destroy_srq) X(create_ah) X(destroy_ah) \
    X(create_qp) X(modify_qp) X(destroy_qp) X(qp_to_qp_ex) \
    X(get_async_event) X(ack_async_event) X(event_type_str) X(wc_status_str)
/* clang-format on */

#define UCT_VERBS_FIELD(name) __typeof__(ibv_##name) *name;

enum {
    UCT_VERBS_GID_IB,
    UCT_VERBS_GID_ROCE_V1,
    UCT_VERBS_GID_ROCE_V2
};

/* struct ibv_gid_entry, which old headers lack. */
typedef struct {
    union ibv_gid gid;
    uint32_t index;
    uint32_t port;
    uint32_t type;
    uint32_t interface;
} uct_verbs_gid_t;

typedef struct {
    UCT_VERBS_FUNCTIONS(UCT_VERBS_FIELD)
    /* Null in an old library. */
    int (*is_fork_initialized)(void); /* 0 if not, and it is needed */
    ssize_t (*query_gid_table)(struct ibv_context *context, uct_verbs_gid_t *table, size_t most,
                               uint32_t flags, size_t entry_size);
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access);
} uct_verbs_t;

/* Filled once uct_verbs_load has returned true. */
extern uct_verbs_t uct_verbs;

/* False if the host has no RDMA device, which is found without opening any library. */
bool uct_verbs_load(void);

/* Where sysfs is. */
const char *uct_verbs_sysfs(void);

/* No query tells how much a device sends inline, so this lowers the size in `attr` until it does.
 * It evicts idle registrations if it must. NULL leaves the cause in errno. */
struct ibv_qp *uct_verbs_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr);

/* A function of a provider's library, such as "libefa.so.1", which is opened only if the name is
 * not there yet. NULL if it is missing. */
void *uct_verbs_provider_function(const char *library, const char *name);

END_C_DECLS

#endif
