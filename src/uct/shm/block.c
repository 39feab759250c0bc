/* Blocks do for long messages what shuttles do for short ones. Whoever has read a block may write
 * it next, while its lines are still in that core's cache, and a short record names it. Traffic in
 * both directions keeps the blocks going round; an end that has none uses its ring.
 *
 * A lane's blocks come with the large ring that the lower worker id writes. */
#include "shm.h"

#include <ucs/sys/copy.h>

_Static_assert(UCT_SHM_BLOCKS <= 32, "each has a bit in `held`");

void uct_shm_blocks_make(uct_shm_lane_t *lane, unsigned ring)
{
    uct_shm_inbox_t *inbox = lane->peer->inbox;

    if (ucs_reads_take_lines() && lane->super.iface->worker->id < lane->super.key.worker_id &&
        uct_shm_lane_is_mutual(lane) &&
        uct_shm_segment_reserve(&inbox->life, inbox->blocks[ring], sizeof(inbox->blocks[ring]))) {
        lane->blocks.start = inbox->blocks[ring];
        lane->blocks.held  = (uint32_t)(UCS_BIT(UCT_SHM_BLOCKS) - 1);
    }
}

void uct_shm_blocks_find(uct_shm_lane_t *lane, unsigned ring)
{
    if (lane->super.key.worker_id < lane->super.iface->worker->id) {
        lane->blocks.start = uct_shm_lane_iface(lane)->inbox->blocks[ring];
    }
}

void uct_shm_block_handle(uct_lane_t *base, const void *data, size_t length)
{
    uct_shm_lane_t *lane  = (uct_shm_lane_t *)base;
    uct_shm_block_t block = *(const volatile uct_shm_block_t *)data;

    if (length != sizeof(block) || lane->blocks.start == NULL || block.index >= UCT_SHM_BLOCKS ||
        block.length > UCT_SHM_BLOCK_SIZE) {
        uct_shm_rx_reject(lane);
        return;
    }
    /* Writing a block is always quick. What it costs shows here, for both directions alike. */
    ucs_time_t start = uct_shm_trial_times_record(lane, block.length) ? ucs_time_now() : 0;
    char *body       = lane->blocks.start + block.index * UCT_SHM_BLOCK_SIZE;
    /* These lines travel while the header is read. A string copy fetches the rest by itself. */
    for (size_t offset = 0; offset < ucs_min(block.length, UCT_SHM_LONG_MESSAGE);
         offset += UCT_SHM_LINE) {
        ucs_prefetch_to_write(body + offset);
    }
    if (!uct_shm_rx_long(lane, body, block.length)) {
        uct_shm_rx_reject(lane);
        return;
    }
    if (start != 0) {
        uct_shm_trial_note_record(lane, block.length, ucs_time_now() - start);
    }
    if (lane->failure == UCS_OK) {
        lane->blocks.held |= (uint32_t)UCS_BIT(block.index);
    }
}
