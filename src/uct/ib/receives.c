#include "receives.h"

#include <stdlib.h>

typedef struct uct_ib_block {
    struct uct_ib_block *next;
    uct_ib_pages_t pages;
    uct_ib_slot_t slots[];
} uct_ib_block_t;

unsigned uct_ib_receives_add(uct_ib_receives_t *receives, uct_ib_port_t *port, unsigned count)
{
    uct_ib_block_t *block = malloc(sizeof(*block) + count * sizeof(uct_ib_slot_t));

    while (block != NULL &&
           !uct_ib_pages_alloc(port, (size_t)count * receives->size, 0, &block->pages)) {
        if ((count /= 2) < UCT_IB_MIN_RECEIVES) {
            free(block);
            block = NULL;
        }
    }
    if (block == NULL) {
        return 0;
    }
    for (size_t i = 0; i < count; i++) {
        uct_ib_slot_t *slot = &block->slots[i];
        slot->sge           = (struct ibv_sge){(uintptr_t)block->pages.base + i * receives->size,
                                               receives->size, block->pages.mr->lkey};
        slot->wr = (struct ibv_recv_wr){(uintptr_t)slot | UCT_IB_WR_RECEIVE, NULL, &slot->sge, 1};
        uct_ib_receives_spend(receives, slot);
    }
    block->next      = receives->blocks;
    receives->blocks = block;
    receives->depth += count;
    return count;
}

void uct_ib_receives_post(uct_ib_receives_t *receives)
{
    struct ibv_recv_wr *refused = NULL;

    if (receives->spent != NULL) {
        int error       = receives->srq != NULL
                              ? ibv_post_srq_recv(receives->srq, receives->spent, &refused)
                              : ibv_post_recv(receives->qp, receives->spent, &refused);
        receives->spent = error != 0 ? refused : NULL;
    }
}

void uct_ib_receives_free(uct_ib_receives_t *receives)
{
    for (uct_ib_block_t *block; (block = receives->blocks) != NULL; free(block)) {
        receives->blocks = block->next;
        uct_ib_pages_free(&block->pages);
    }
}
