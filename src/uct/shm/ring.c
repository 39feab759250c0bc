#include "ring.h"

/* A ring holds at least three messages, so that both ends can copy at once. */
#define UCT_SHM_SMALL_MESSAGE (4 * UCS_KIB + 120)
#define UCT_SHM_LARGE_MESSAGE (8 * UCS_KIB + 120)

_Static_assert(UCT_SHM_LARGE_MESSAGE + UCT_SHM_LONG_EXTRA <= UCT_SHM_BLOCK_SIZE,
               "any fits a block");

/* A large ring goes to a lane that stays busy, not to each one of a passing all-to-all. */
#define UCT_SHM_GROW_AFTER (256 * UCS_KIB)

#define UCT_SHM_WARM_STEP (4 * UCS_KIB) /* in one progress call, so that no arrival waits long */

static void uct_shm_tx_set_ring(uct_shm_lane_t *lane, char *start, size_t size, uint32_t message)
{
    lane->tx.start          = start;
    lane->tx.end            = start + size;
    lane->super.max_message = message;
    lane->super.max_inject  = message - sizeof(uint64_t);
}

void uct_shm_tx_init(uct_shm_lane_t *lane, uct_shm_slot_t *slot)
{
    uct_shm_tx_set_ring(lane, slot->ring, sizeof(slot->ring), UCT_SHM_SMALL_MESSAGE);
    lane->tx.slot     = slot;
    lane->tx.place    = slot->ring;
    lane->tx.limit    = lane->tx.end - UCT_SHM_LINE;
    lane->tx.sequence = 1;
    slot->consumed    = (uint32_t)(slot->ring - (char *)lane->peer->inbox);
    uct_shm_tx_defuse(slot->ring, lane->tx.sequence);
}

bool uct_shm_tx_notify(uct_shm_lane_t *lane)
{
    uct_shm_inbox_t *inbox = lane->peer->inbox;

    if (__atomic_load_n(&lane->tx.slot->notify, __ATOMIC_RELAXED) & UCT_SHM_NOTIFY_BELL) {
        uct_shm_inbox_ring_bell(inbox, (unsigned)(lane->tx.slot - inbox->slots));
    }
    uct_shm_wake_peer(lane);
    return true;
}

static char *uct_shm_tx_reader(const uct_shm_lane_t *lane)
{
    char *reader =
        (char *)lane->peer->inbox + __atomic_load_n(&lane->tx.slot->consumed, __ATOMIC_ACQUIRE);

    /* Outside the ring, it has yet to follow us from the small one. */
    return reader < lane->tx.start || reader >= lane->tx.end ? lane->tx.start : reader;
}

static void uct_shm_tx_jump(uct_shm_lane_t *lane)
{
    size_t line = (size_t)(lane->tx.start - (char *)lane->peer->inbox) / UCT_SHM_LINE;

    uct_shm_tx_publish(lane, UCT_SHM_RECORD_JUMP, line, lane->tx.start);
}

static void uct_shm_tx_grow(uct_shm_lane_t *lane)
{
    int index = uct_shm_inbox_claim_large(lane->peer->inbox);

    lane->tx.carried = lane->tx.idle_at = 0;
    if (index >= 0) {
        lane->tx.slot->large_ring = (uint8_t)(index + 1);
        uct_shm_tx_set_ring(lane, lane->peer->inbox->large[index], UCT_SHM_LARGE_SIZE,
                            UCT_SHM_LARGE_MESSAGE);
        uct_shm_tx_jump(lane);
        uct_shm_blocks_make(lane, (unsigned)index);
    }
}

bool uct_shm_tx_make_room(uct_shm_lane_t *lane, size_t size)
{
    if (lane->failure != UCS_OK) {
        return false;
    }
    lane->tx.cramped |= size > UCT_SHM_MIN_BLOCK;
    if (lane->tx.carried >= UCT_SHM_GROW_AFTER && lane->tx.cramped && !uct_shm_tx_is_large(lane)) {
        uct_shm_tx_grow(lane);
    }
    char *reader   = uct_shm_tx_reader(lane);
    lane->tx.limit = (reader > lane->tx.place ? reader : lane->tx.end) - UCT_SHM_LINE;
    if (lane->tx.place + size <= lane->tx.limit) {
        return true;
    }
    if (reader > lane->tx.place || lane->tx.start + size + UCT_SHM_LINE > reader) {
        lane->tx.cramped = true;
        return false;
    }
    lane->tx.carried += (size_t)(lane->tx.place - lane->tx.start);
    lane->tx.limit = reader - UCT_SHM_LINE;
    uct_shm_tx_jump(lane);
    return true;
}

/* Waits for a good part of the ring, or the two ends would fight over each line. */
bool uct_shm_tx_has_room(const uct_shm_lane_t *lane)
{
    const char *reader = uct_shm_tx_reader(lane);
    ptrdiff_t wanted   = ucs_max(lane->tx.wanted, (lane->tx.end - lane->tx.start) / 8);

    if (reader > lane->tx.place) {
        return reader - lane->tx.place > wanted;
    }
    return lane->tx.end - lane->tx.place > wanted || reader - lane->tx.start > wanted;
}

bool uct_shm_tx_is_drained(const uct_shm_lane_t *lane)
{
    return uct_shm_tx_reader(lane) == lane->tx.place;
}

bool uct_shm_tx_enlarge(uct_shm_lane_t *lane)
{
    lane->tx.carried = UCT_SHM_GROW_AFTER;
    lane->tx.cramped = true;
    uct_shm_tx_make_room(lane, 0);
    return uct_shm_tx_is_large(lane);
}

/* Much of a burst's time is its sender's wait for lines that the receiver still shares. So
 * an idle worker takes back as many as its last burst needed. The nearest come last, since the
 * receiver's CPU reads ahead into them, and the very first is left to the receiver, which polls it.
 */
unsigned uct_shm_tx_warm(uct_shm_iface_t *iface)
{
    uct_shm_lane_t *lane = ucs_list_first(&iface->warming, uct_shm_lane_t, tx.warm_link);
    size_t room  = lane->tx.limit > lane->tx.place ? (size_t)(lane->tx.limit - lane->tx.place) : 0;
    size_t burst = uct_shm_tx_position(lane) - lane->tx.idle_at;
    size_t end   = ucs_min(burst != 0 ? burst : lane->tx.cold, room);
    size_t from  = ucs_max(end - ucs_min(end, UCT_SHM_WARM_STEP), UCT_SHM_LINE);

    uct_shm_take_lines(lane->tx.place + from, end - ucs_min(end, from));
    lane->tx.idle_at += burst;
    lane->tx.cold = from;
    if (from == UCT_SHM_LINE) {
        ucs_list_del_init(&lane->tx.warm_link);
    }
    return 0;
}
