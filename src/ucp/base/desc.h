/* Descriptors: received bytes that the library holds for the caller. */
#ifndef UCP_BASE_DESC_H_
#define UCP_BASE_DESC_H_

#include <ucp/api/ucp.h>
#include <ucs/datastruct/list.h>

#define UCP_DESC_SHORT 64 /* bytes that a descriptor of the first pool holds */

enum {
    UCP_DESC_RNDV       = UCS_BIT(0), /* the data is an offer */
    UCP_DESC_PARTIAL    = UCS_BIT(1), /* fragments are still to come */
    UCP_DESC_IN_HANDLER = UCS_BIT(2),
    UCP_DESC_CONSUMED   = UCS_BIT(3), /* it goes once the handler returns, or once it is whole */
    UCP_DESC_PROBED     = UCS_BIT(4)  /* a probe has removed it */
};

typedef struct ucp_recv_desc {
    ucs_list_t link;
    union {
        ucp_tag_t tag;
        size_t stream_offset;
    };
    size_t length; /* of the message */
    union {
        struct ucp_tag_entry *entries; /* while it is unexpected */
        struct ucp_request *request;   /* that matched it while it was partial */
    };
    uint64_t conn_id;
    uint64_t sync_id;
    uint32_t padding; /* allocated in front of the descriptor, for alignment */
    uint8_t pool;
    uint8_t flags;
    ucs_status_t status; /* why it will never be whole */
    char data[] UCS_ALIGNED(16);
} ucp_desc_t;

void ucp_desc_pools_init(ucp_worker_h worker);
void ucp_desc_pools_cleanup(ucp_worker_h worker);

/* Whether UCX_MAX_UNEXPECTED allows this many bytes. */
bool ucp_desc_limit_allows(ucp_worker_h worker, size_t bytes);

/* With room for `size` bytes at a multiple of `alignment`, and in no list. Logs a failure. */
ucp_desc_t *ucp_desc_get(ucp_worker_h worker, size_t size, size_t alignment);

/* Takes it out of its list, too. */
void ucp_desc_put(ucp_worker_h worker, ucp_desc_t *desc);
void ucp_desc_put_all(ucp_worker_h worker, ucs_list_t *list);

/* Moves it to where it is found when the worker is destroyed. */
void ucp_desc_hold(ucp_worker_h worker, ucp_desc_t *desc);

UCS_INLINE ucp_desc_t *ucp_desc_of(void *data)
{
    return (ucp_desc_t *)data - 1;
}

#endif
