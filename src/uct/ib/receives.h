/* The buffers of one receive queue. Their number can grow. */
#ifndef UCT_IB_RECEIVES_H_
#define UCT_IB_RECEIVES_H_

#include <uct/ib/memory.h>

BEGIN_C_DECLS

#define UCT_IB_MIN_RECEIVES   16
#define UCT_IB_FIRST_RECEIVES 64  /* of an iface without lanes */
#define UCT_IB_BASE_RECEIVES  512 /* of one with few */
#define UCT_IB_WR_RECEIVE     1   /* in a wr_id, which is then a slot's address */

typedef struct {
    struct ibv_recv_wr wr;
    struct ibv_sge sge;
    /* While a datagram waits in it. */
    ucs_list_t link;
    uct_lane_t *lane;
    uint32_t sequence;
    uint16_t length;
    uint8_t id;
} uct_ib_slot_t;

typedef struct {
    struct ibv_recv_wr *spent; /* to be posted again */
    unsigned depth;
    unsigned size;       /* of a buffer */
    struct ibv_srq *srq; /* or else */
    struct ibv_qp *qp;
    struct uct_ib_block *blocks;
} uct_ib_receives_t;

/* Adds up to `count` spent buffers, as locked memory allows, and returns how many. 0 leaves the
 * cause in errno. */
unsigned uct_ib_receives_add(uct_ib_receives_t *receives, uct_ib_port_t *port, unsigned count);
/* What the device refuses stays spent. */
void uct_ib_receives_post(uct_ib_receives_t *receives);
void uct_ib_receives_free(uct_ib_receives_t *receives);

UCS_INLINE void uct_ib_receives_spend(uct_ib_receives_t *receives, uct_ib_slot_t *slot)
{
    slot->wr.next   = receives->spent;
    receives->spent = &slot->wr;
}

UCS_INLINE uct_ib_slot_t *uct_ib_completed_slot(const struct ibv_wc *wc)
{
    return (uct_ib_slot_t *)(wc->wr_id - UCT_IB_WR_RECEIVE);
}

END_C_DECLS

#endif
