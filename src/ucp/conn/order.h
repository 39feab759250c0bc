/* What a connection counts for flushes and fences. flush.h has the operations. */
#ifndef UCP_CONN_ORDER_H_
#define UCP_CONN_ORDER_H_

#include <ucs/datastruct/list.h>
#include <uct/api/uct.h>

/* Work that has no request, and that one operation of the main lane confirms. It is counted in
 * rounds, so that later work holds up nobody who waits for earlier work. */
typedef struct {
    uct_completion_t comp;
    uint16_t begun; /* the round of the latest work */
    uint16_t asked;
    uint16_t done;
} ucp_rounds_t;

UCS_INLINE void ucp_rounds_note(ucp_rounds_t *rounds)
{
    rounds->begun += rounds->begun == rounds->asked;
}

typedef struct {
    bool is_dirty;         /* on the worker's list, or failed; other threads may look */
    bool may_be_overtaken; /* something is under way that a message could pass */
    bool has_lost_work;
    bool writes_may_lag;        /* they are for a device, which later messages do not wait for */
    bool is_keeping;            /* failover has messages that the peer has not acknowledged */
    ucs_status_t refused_write; /* to tell the peer */
    ucs_status_t write_status;  /* told by the peer, for the next flush */
    uint32_t writes_sent;       /* as messages, which notices acknowledge */
    uint32_t writes_acked;
    uint32_t writes_done;
    uint32_t fence_writes; /* how many writes came before the fence below */
    uint64_t clean_epoch;  /* all operations from before this fence are complete, but for those */
    ucs_list_t issued;     /* what a flush waits for, oldest first, by `order` */
    ucs_list_t dirty_link;
    ucp_rounds_t puts;             /* injected ones, for the lane's `settle` */
    ucp_rounds_t sends;            /* for the lane's `flush` */
    struct ucs_gpu_queue *landing; /* has puts of the peer's that are counted and not in place */
    uint64_t landing_since;
} ucp_order_t;

#endif
