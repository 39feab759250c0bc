#include "transfer.h"

#include "cma.h"
#include "errand.h"
#include "region.h"
#include "ring.h"

#include <ucs/sys/copy.h>

#define UCT_SHM_PATIENCE    (20 * UCS_USEC)  /* a peer that polls has answered by then */
#define UCT_SHM_RARE_POLL   (250 * UCS_USEC) /* a caller that stays away longer works alone */
#define UCT_SHM_MAX_ERRANDS 64
#define UCT_SHM_WINDOW      (8 * UCT_SHM_PIECE) /* in cells at once, to stay in the cache */
#define UCT_SHM_MIN_SHARED  (32 * UCS_KIB)      /* half of it must outweigh a system call */
#define UCT_SHM_MAX_COPY    (512 * UCS_KIB)     /* in one system call, and so behind a gate */
#define UCT_SHM_MAX_COPIES  8                   /* in one progress call: other lanes wait */
#define UCT_SHM_MAX_MISSES  7                   /* from then on, one transfer in 64 asks */
#define UCT_SHM_ROW         4                   /* from then on, short ones share system calls */

/*   0             done         offered          end            length
 *   | by the peer | in errands | still to place | by ourselves | */
typedef struct uct_shm_transfer {
    struct uct_shm_transfer *next;
    uct_completion_t *comp;
    uct_rma_t rma;
    size_t done, offered, end;
    size_t piece;
    uint8_t errand; /* the kind */
    bool is_put;
    bool is_alone; /* the peer is not asked */
    ucs_status_t status;
} uct_shm_transfer_t;

static bool uct_shm_is_shared(const uct_shm_transfer_t *transfer)
{
    return transfer->errand >= UCT_SHM_ERRAND_FETCH;
}

static size_t uct_shm_piece_at(const uct_shm_transfer_t *transfer, size_t offset)
{
    return ucs_min(transfer->piece, transfer->end - offset);
}

static void uct_shm_queue_skip(uct_shm_queue_t *queue)
{
    while (queue->unplaced != NULL && queue->unplaced->offered == queue->unplaced->end) {
        queue->unplaced = queue->unplaced->next;
    }
    while (queue->unfinished != NULL && queue->unfinished->done == queue->unfinished->end) {
        queue->unfinished = queue->unfinished->next;
    }
}

/* The oldest errand has succeeded. */
static void uct_shm_queue_credit(uct_shm_queue_t *queue)
{
    size_t length = uct_shm_piece_at(queue->unfinished, queue->unfinished->done);

    queue->unfinished->done += length;
    queue->asked_bytes -= length;
    queue->answered++;
    queue->deadline   = 0;
    queue->is_overdue = false;
    uct_shm_queue_skip(queue);
}

/* All before `next` have. False if that is none of ours, or a get has yet to be answered. */
static bool uct_shm_queue_credit_until(uct_shm_queue_t *queue, uint32_t next)
{
    if (next - queue->answered > queue->asked - queue->answered) {
        return false;
    }
    while (queue->answered != next && queue->unfinished->errand != UCT_SHM_ERRAND_GET) {
        uct_shm_queue_credit(queue);
    }
    return queue->answered == next;
}

/* Learns from the word what the answers would tell. Pairs with uct_shm_turn_pass. */
static uint64_t uct_shm_transfers_collect(uct_shm_lane_t *lane)
{
    uint64_t turn = __atomic_load_n(&lane->tx.slot->errand_turn, __ATOMIC_ACQUIRE);

    uct_shm_queue_credit_until(&lane->queue, (uint32_t)(turn >> 32));
    return turn;
}

/* False if the peer is running an errand, or has just run one. */
static bool uct_shm_transfers_recall(uct_shm_lane_t *lane)
{
    uct_shm_queue_t *queue     = &lane->queue;
    uct_shm_iface_t *iface     = uct_shm_lane_iface(lane);
    uint32_t answered          = queue->answered;
    uint64_t turn              = uct_shm_transfers_collect(lane);
    uct_shm_transfer_t *oldest = queue->unfinished;

    /* The word may also be one behind, since the answer to a get leaves before it moves. */
    if (queue->answered != answered || (int32_t)((turn >> 32) - answered) > 0 ||
        (uint32_t)turn == UCT_SHM_TURN_RUNNING ||
        !__atomic_compare_exchange_n(&lane->tx.slot->errand_turn, &turn,
                                     uct_shm_turn(queue->asked, UCT_SHM_TURN_OPEN), false,
                                     __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
        return false;
    }
    for (uct_shm_transfer_t *transfer = oldest; transfer != NULL; transfer = transfer->next) {
        transfer->offered = transfer->done;
        if (transfer == queue->unplaced) {
            break;
        }
    }
    oldest->is_alone   = true;
    queue->unplaced    = oldest;
    queue->answered    = queue->asked;
    queue->asked_bytes = 0;
    queue->deadline    = 0;
    queue->is_overdue  = false;
    queue->is_away     = true;
    iface->misses      = ucs_min(iface->misses + 1, UCT_SHM_MAX_MISSES);
    iface->rest        = UCS_BIT(iface->misses) / 2 - 1;
    uct_shm_queue_skip(queue);
    return true;
}

static bool uct_shm_peer_may_help(uct_shm_lane_t *lane)
{
    uct_shm_queue_t *queue = &lane->queue;

    queue->is_away = queue->is_away && __atomic_load_n(&lane->tx.slot->errands_seen,
                                                       __ATOMIC_RELAXED) != queue->asked;
    return !queue->is_away &&
           !(lane->address.sleeps && __atomic_load_n(&lane->peer->sleeping, __ATOMIC_RELAXED));
}

static bool uct_shm_transfer_ask(uct_shm_lane_t *lane, uct_shm_transfer_t *transfer)
{
    uct_shm_queue_t *queue  = &lane->queue;
    size_t length           = uct_shm_piece_at(transfer, transfer->offered);
    char *own               = (char *)transfer->rma.buffer + transfer->offered;
    size_t rest             = transfer->end - transfer->offered - length;
    uct_shm_errand_t errand = {queue->asked, transfer->errand,
                               ucs_min(rest / UCT_SHM_PIECE, UCT_SHM_MAX_FOLLOWING), length,
                               transfer->rma.remote};
    uct_message_t message   = {UCT_SHM_RECORD_ERRAND, 0, sizeof(errand), &errand, own};

    errand.place.address += transfer->offered;
    if (uct_shm_is_shared(transfer)) {
        message.payload = &own;
        message.length  = sizeof(own);
    } else if (transfer->is_put) {
        message.length = length;
        ucs_landing_fetch_meanwhile(&lane->super.iface->worker->landing, own + length, rest);
    }
    if (!uct_shm_send_spare(lane, &message)) {
        return false;
    }
    transfer->offered += length;
    queue->asked++;
    queue->asked_bytes += length;
    uct_shm_queue_skip(queue);
    return true;
}

static bool uct_shm_window_takes(const uct_shm_queue_t *queue, const uct_shm_transfer_t *transfer)
{
    uint32_t errands = queue->asked - queue->answered;

    return uct_shm_is_shared(transfer)
               ? errands < 2 && transfer->offered <= transfer->rma.length - transfer->end
               : errands < UCT_SHM_MAX_ERRANDS && queue->asked_bytes < UCT_SHM_WINDOW;
}

/* Asks for what the window takes. Returns whether the next bytes are better copied by ourselves. */
static bool uct_shm_transfers_offer(uct_shm_lane_t *lane)
{
    uct_shm_queue_t *queue = &lane->queue;

    for (uct_shm_transfer_t *transfer; (transfer = queue->unplaced) != NULL;) {
        if (transfer->is_alone || !uct_shm_peer_may_help(lane)) {
            return true;
        }
        if (!uct_shm_window_takes(queue, transfer) || !uct_shm_transfer_ask(lane, transfer)) {
            return uct_shm_is_shared(transfer) || queue->is_overdue ||
                   queue->asked == queue->answered;
        }
    }
    return false;
}

void uct_shm_answer_handle(uct_shm_lane_t *lane, const char *body, size_t length)
{
    uct_shm_queue_t *queue = &lane->queue;
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    uct_shm_answer_t answer;

    if (length < sizeof(answer)) {
        uct_shm_lane_reject(lane);
        return;
    }
    memcpy(&answer, body, sizeof(answer));
    length -= sizeof(answer);
    if (queue->is_away || !uct_shm_queue_credit_until(queue, answer.next - (length > 0))) {
        return;
    }
    iface->misses = iface->rest = 0;
    if (length == 0 || queue->answered == queue->asked) {
        return;
    }
    uct_shm_transfer_t *get = queue->unfinished;
    if (get->errand != UCT_SHM_ERRAND_GET || length != uct_shm_piece_at(get, get->done)) {
        uct_shm_lane_reject(lane);
        return;
    }
    ucs_land(&iface->super.worker->landing, (char *)get->rma.buffer + get->done,
             body + sizeof(answer), length);
    uct_shm_queue_credit(queue);
    uct_shm_transfers_offer(lane); /* at once, so that the peer is never out of work */
}

/* Copies the next bytes, of at most so many transfers, with one system call. */
static void uct_shm_transfers_copy(uct_shm_lane_t *lane, unsigned most, bool may_step_out)
{
    uct_shm_queue_t *queue    = &lane->queue;
    uct_shm_transfer_t *first = queue->unplaced, *transfer = first;
    bool is_helped = queue->asked != queue->answered;
    size_t room    = !is_helped                 ? UCT_SHM_MAX_COPY
                     : uct_shm_is_shared(first) ? first->piece
                                                : UCT_SHM_WINDOW;
    uct_shm_batch_t batch;

    uct_shm_batch_init(&batch, first->is_put, uct_shm_region_of(first->rma.remote));
    batch.may_step_out = may_step_out;
    do {
        size_t length = ucs_min(transfer->end - transfer->offered, room - batch.length);
        size_t offset = transfer->end - length;
        uct_shm_batch_add(&batch, (char *)transfer->rma.buffer + offset,
                          transfer->rma.remote.address + offset, length);
        transfer = transfer->next;
    } while (batch.count < most && transfer != NULL && transfer->is_put == first->is_put &&
             transfer->end <= room - batch.length &&
             uct_shm_region_of(transfer->rma.remote) == batch.region);

    queue->is_copying = true;
    size_t copied     = uct_shm_batch_copy(lane, &batch);
    queue->is_copying = false;
    bool has_failed   = copied < batch.local[1].iov_len && lane->failure == UCS_OK;
    transfer          = first;
    for (unsigned i = 1; i <= batch.count && copied >= batch.local[i].iov_len; i++) {
        copied -= batch.local[i].iov_len;
        transfer->end -= batch.local[i].iov_len;
        transfer = transfer->next;
    }
    if (has_failed && batch.count > 1) {
        uct_shm_transfers_copy(lane, 1, may_step_out); /* the fault may be a later one's */
    } else if (has_failed) {
        first->status = UCS_ERR_UNSUPPORTED;
        first->end    = first->offered;
    }
    uct_shm_queue_skip(queue);
}

typedef enum {
    UCT_SHM_PACE_POSTING,  /* outside progress: all that needs no wait */
    UCT_SHM_PACE_POLLING,  /* the same, until the peer has something to say */
    UCT_SHM_PACE_HURRYING, /* without waiting for the peer */
} uct_shm_pace_t;

/* While there is other work, a peer that is late may still join in. */
static bool uct_shm_recall_is_due(const uct_shm_queue_t *queue, uct_shm_pace_t pace,
                                  bool has_worked)
{
    if (queue->unplaced != NULL) {
        return queue->unplaced != queue->unfinished && pace == UCT_SHM_PACE_HURRYING;
    }
    return queue->is_overdue || (has_worked && uct_shm_is_shared(queue->unfinished));
}

/* Makes no upcall. Returns whether anything has changed. */
static bool uct_shm_transfers_work(uct_shm_lane_t *lane, uct_shm_pace_t pace)
{
    uct_shm_queue_t *queue = &lane->queue;
    bool has_worked        = false;
    unsigned copies        = 0;

    while (lane->failure == UCS_OK && queue->unfinished != NULL) {
        queue->is_overdue |= pace == UCT_SHM_PACE_HURRYING;
        if (uct_shm_recall_is_due(queue, pace, has_worked) && uct_shm_transfers_recall(lane)) {
            has_worked = true;
            continue;
        }
        if (!uct_shm_transfers_offer(lane)) {
            break;
        }
        uct_shm_transfers_copy(lane, UCT_SHM_BATCH_PARTS, pace != UCT_SHM_PACE_POSTING);
        has_worked = true;
        if (lane->failure == UCS_OK && queue->asked != queue->answered) {
            uct_shm_transfers_collect(lane);
        }
        if ((pace == UCT_SHM_PACE_POLLING && uct_shm_lane_has_unread(lane)) ||
            (pace != UCT_SHM_PACE_POSTING && ++copies == UCT_SHM_MAX_COPIES)) {
            break;
        }
    }
    if (has_worked && lane->failure == UCS_OK) {
        uct_shm_transfers_offer(lane);
    }
    return has_worked;
}

static unsigned uct_shm_transfers_complete(uct_shm_lane_t *lane)
{
    uct_shm_queue_t *queue = &lane->queue;
    unsigned count         = 0;

    for (; queue->first != queue->unfinished; count++) {
        uct_shm_transfer_t *transfer = queue->first;
        queue->first                 = transfer->next;
        uct_completion_done(transfer->comp, transfer->status);
        ucs_mpool_put(&uct_shm_lane_iface(lane)->transfers, transfer);
    }
    return count;
}

/* Buffers are the caller's again only once the peer cannot be copying to or from them. */
static void uct_shm_transfers_cancel(uct_shm_lane_t *lane)
{
    uct_shm_queue_t *queue = &lane->queue;

    if (!lane->closing && queue->asked != queue->answered) {
        uct_shm_transfers_collect(lane);
    }
    if (uct_shm_lane_has_unread(lane) || uct_shm_lane_is_in_use(lane) ||
        (queue->asked != queue->answered && !lane->closing && !lane->peer_dead &&
         !__atomic_load_n(&lane->rx.slot->sender_closed, __ATOMIC_ACQUIRE))) {
        return;
    }
    for (queue->unplaced = NULL; queue->unfinished != NULL; uct_shm_queue_skip(queue)) {
        queue->unfinished->status = lane->failure;
        queue->unfinished->end    = queue->unfinished->done;
    }
    queue->answered = queue->asked;
}

unsigned uct_shm_transfers_progress(uct_shm_lane_t *lane)
{
    uct_shm_queue_t *queue = &lane->queue;
    bool is_active         = false;

    queue->row = 0;
    if (queue->unfinished != NULL && lane->failure == UCS_OK) {
        ucs_time_t now    = ucs_time_now();
        bool waits        = queue->asked != queue->answered;
        queue->deadline   = !waits                 ? 0
                            : queue->deadline == 0 ? now + UCT_SHM_PATIENCE
                                                   : queue->deadline;
        queue->is_overdue = waits && now > queue->deadline;
        bool hurries      = (queue->polled_at != 0 && now > queue->polled_at + UCT_SHM_RARE_POLL) ||
                       (waits && now > queue->deadline + UCT_SHM_RARE_POLL);
        is_active =
            uct_shm_transfers_work(lane, hurries ? UCT_SHM_PACE_HURRYING : UCT_SHM_PACE_POLLING);
        queue->polled_at = is_active && queue->unfinished != NULL ? ucs_time_now() : now;
        is_active |= !queue->is_overdue && queue->asked != queue->answered;
    }
    if (lane->failure != UCS_OK) {
        uct_shm_transfers_cancel(lane);
    }
    if (queue->unfinished == NULL) {
        queue->polled_at = queue->deadline = queue->is_overdue = 0;
    }
    queue->is_stuck = !is_active && queue->first == queue->unfinished;
    return is_active + uct_shm_transfers_complete(lane);
}

void uct_shm_transfers_init(uct_shm_iface_t *iface)
{
    ucs_mpool_init(&iface->transfers, sizeof(uct_shm_transfer_t));
}

/* Where data goes both ways, cells go round, and two plain copies through them beat the kernel's
 * one. Otherwise the peer has nothing else to do, and half a kernel copy each is over sooner; but
 * the peer's half would hold up our close, which a watched lane may not risk. */
static void uct_shm_transfer_plan(uct_shm_lane_t *lane, uct_shm_transfer_t *transfer)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    size_t length          = transfer->rma.length;
    bool is_exchange =
        iface->loans.count > 0 || (lane->has_lent && length <= UCT_SHM_KEPT_CELLS * UCT_SHM_PIECE);

    transfer->is_alone =
        transfer->rma.remote.key == 0 || iface->rest > 0 || !uct_shm_lane_is_mutual(lane);
    iface->rest -= iface->rest > 0;
    lane->has_lent = false;
    if (length < UCT_SHM_MIN_SHARED || is_exchange || lane->super.watched) {
        transfer->piece  = UCT_SHM_PIECE;
        transfer->errand = transfer->is_put ? UCT_SHM_ERRAND_PUT : UCT_SHM_ERRAND_GET;
    } else {
        size_t pieces    = 2 * ((length - 1) / (2 * UCT_SHM_MAX_COPY) + 1);
        transfer->piece  = ucs_align_up((length - 1) / pieces + 1, UCT_SHM_LINE);
        transfer->errand = transfer->is_put ? UCT_SHM_ERRAND_FETCH : UCT_SHM_ERRAND_DELIVER;
    }
}

static ucs_status_t uct_shm_post(uct_shm_lane_t *lane, const uct_rma_t *rma, bool is_put,
                                 uct_completion_t *comp)
{
    uct_shm_queue_t *queue = &lane->queue;
    uct_shm_transfer_t *transfer;

    if (lane->failure != UCS_OK) {
        return UCS_ERR_CONNECTION_RESET;
    }
    if (!(lane->super.caps & (is_put ? UCT_LANE_CAP_PUT : UCT_LANE_CAP_GET)) ||
        (transfer = ucs_mpool_get(&uct_shm_lane_iface(lane)->transfers)) == NULL) {
        return UCS_ERR_UNSUPPORTED;
    }
    *transfer =
        (uct_shm_transfer_t){.comp = comp, .rma = *rma, .end = rma->length, .is_put = is_put};
    uct_shm_transfer_plan(lane, transfer);
    *(queue->first == NULL ? &queue->first : &queue->last->next) = transfer;

    queue->last       = transfer;
    queue->unfinished = queue->unfinished == NULL ? transfer : queue->unfinished;
    queue->unplaced   = queue->unplaced == NULL ? transfer : queue->unplaced;
    queue->is_stuck   = false;
    uct_shm_lane_wait(lane);
    /* Inside progress, our own copies wait for its end, where they share system calls. */
    if (!queue->is_copying && uct_shm_transfers_offer(lane) &&
        !lane->super.iface->worker->in_progress &&
        (rma->length >= UCT_SHM_MIN_SHARED || queue->row++ < UCT_SHM_ROW)) {
        uct_shm_transfers_work(lane, UCT_SHM_PACE_POSTING);
    }
    return UCS_INPROGRESS;
}

ucs_status_t uct_shm_get(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_shm_post((uct_shm_lane_t *)base, rma, false, comp);
}

ucs_status_t uct_shm_put(uct_lane_t *base, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_shm_post((uct_shm_lane_t *)base, rma, true, comp);
}
