#include "transfer.h"

#include "cma.h"
#include "errand.h"
#include "region.h"
#include "ring.h"

#include <ucs/sys/copy.h>
#include <ucs/sys/memcheck.h>

#include <stdlib.h>

#define UCT_SHM_PATIENCE (20 * UCS_USEC) /* a peer that polls has answered by then */
#define UCT_SHM_RARE_POLL \
    (250 * UCS_USEC) /* a caller that stays away longer has no use for help \
                      */
#define UCT_SHM_MAX_ERRANDS 64
#define UCT_SHM_WINDOW      (8 * UCT_SHM_PIECE) /* in cells at once: they should stay in the cache */
#define UCT_SHM_MIN_SHARED  (32 * UCS_KIB)      /* half of it must outweigh a system call */
#define UCT_SHM_MAX_COPY    (512 * UCS_KIB)     /* in one system call, and so behind a gate */
#define UCT_SHM_MAX_MISSES  7                   /* from then on, one transfer in 64 asks for help */
#define UCT_SHM_LONE        4 /* short ones that are copied as they come, before they count as a row */

/*   0          done          offered          end          length
 *   | by the peer | in errands | still to place | by ourselves | */
typedef struct uct_shm_transfer {
    struct uct_shm_transfer *next;
    uct_completion_t *comp; /* NULL for an injected put, whose buffer is `data` */
    char *buffer;
    uct_mem_t remote;
    size_t length; /* 0 for a settle */
    size_t done, offered, end;
    size_t piece;
    uint8_t errand; /* the kind */
    bool is_put;
    bool is_alone;   /* the peer is not asked */
    bool needs_peer; /* an injected put that the kernel has refused */
    ucs_status_t status;
    char data[];
} uct_shm_transfer_t;

typedef struct uct_shm_transfers {
    uct_shm_iface_t *iface;
    uct_shm_transfer_t *first, *last;
    uct_shm_transfer_t *unfinished; /* the first such, or NULL */
    uct_shm_transfer_t *unplaced;   /* the first with bytes still to place, or NULL */
    uint32_t answered, asked;       /* serials of errands */
    size_t asked_bytes;
    ucs_time_t deadline;  /* for the next answer; 0 until progress has looked at the clock */
    ucs_time_t polled_at; /* 0 if nothing was left then */
    unsigned row;         /* short ones since the last progress call */
    bool is_overdue;
    bool is_away;    /* the peer has yet to pass the errands that were recalled */
    bool is_copying; /* other threads may be in the worker, and only add to the queue */
    bool is_stuck;
    ucs_status_t lost; /* for the next settle */
} uct_shm_transfers_t;

static bool uct_shm_is_shared(const uct_shm_transfer_t *transfer)
{
    return transfer->errand >= UCT_SHM_ERRAND_FETCH;
}

static size_t uct_shm_piece_at(const uct_shm_transfer_t *transfer, size_t offset)
{
    return ucs_min(transfer->piece, transfer->end - offset);
}

static void uct_shm_queue_skip(uct_shm_transfers_t *queue)
{
    while (queue->unplaced != NULL && queue->unplaced->offered == queue->unplaced->end) {
        queue->unplaced = queue->unplaced->next;
    }
    while (queue->unfinished != NULL && queue->unfinished->done == queue->unfinished->end) {
        queue->unfinished = queue->unfinished->next;
    }
}

/* The oldest errand has succeeded. */
static void uct_shm_queue_credit(uct_shm_transfers_t *queue)
{
    size_t length = uct_shm_piece_at(queue->unfinished, queue->unfinished->done);

    queue->unfinished->done += length;
    queue->asked_bytes -= length;
    queue->answered++;
    queue->deadline = queue->iface->misses = queue->iface->rest = 0;
    queue->is_overdue                                           = false;
    uct_shm_queue_skip(queue);
}

/* All before `next` have. False if that is none of ours, or the data of a get must be read first.
 */
static bool uct_shm_queue_credit_until(uct_shm_transfers_t *queue, uint32_t next)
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

    uct_shm_queue_credit_until(lane->transfers, (uint32_t)(turn >> 32));
    return turn;
}

/* False if the peer is running an errand, has just run one, or is the only one who can. */
static bool uct_shm_transfers_recall(uct_shm_lane_t *lane)
{
    uct_shm_transfers_t *queue = lane->transfers;
    uint32_t answered          = queue->answered;
    uint64_t turn              = uct_shm_transfers_collect(lane);
    uct_shm_transfer_t *oldest = queue->unfinished;

    /* The word may also be one behind, since the answer to a get leaves before it moves. */
    if (queue->answered != answered || (int32_t)((turn >> 32) - answered) > 0 ||
        (uint32_t)turn == UCT_SHM_TURN_RUNNING ||
        (oldest->needs_peer && (uint32_t)turn != UCT_SHM_TURN_REFUSED) ||
        !__atomic_compare_exchange_n(&lane->tx.slot->errand_turn, &turn,
                                     uct_shm_turn(queue->asked, UCT_SHM_TURN_OPEN), false,
                                     __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
        return false;
    }
    if (oldest->needs_peer) {
        oldest->end = oldest->done;
        queue->lost = UCS_ERR_INVALID_ADDR;
    }
    for (uct_shm_transfer_t *transfer = oldest; transfer != NULL; transfer = transfer->next) {
        transfer->offered = transfer->done;
        if (transfer == queue->unplaced) {
            break;
        }
    }
    oldest->is_alone = true;
    queue->unplaced  = oldest;
    queue->answered  = queue->asked;
    queue->deadline = queue->asked_bytes = 0;
    queue->is_overdue                    = false;
    queue->is_away                       = true;
    queue->iface->misses                 = ucs_min(queue->iface->misses + 1, UCT_SHM_MAX_MISSES);
    queue->iface->rest                   = UCS_BIT(queue->iface->misses) / 2 - 1;
    uct_shm_queue_skip(queue);
    return true;
}

static bool uct_shm_peer_may_help(uct_shm_lane_t *lane)
{
    uct_shm_transfers_t *queue = lane->transfers;

    queue->is_away = queue->is_away && __atomic_load_n(&lane->tx.slot->errands_seen,
                                                       __ATOMIC_RELAXED) != queue->asked;
    return !queue->is_away &&
           !(lane->address.sleeps && __atomic_load_n(&lane->peer->sleeping, __ATOMIC_RELAXED));
}

static bool uct_shm_transfer_ask(uct_shm_lane_t *lane, uct_shm_transfer_t *transfer)
{
    uct_shm_transfers_t *queue = lane->transfers;
    size_t length              = uct_shm_piece_at(transfer, transfer->offered);
    char *own                  = transfer->buffer + transfer->offered;
    uct_shm_errand_t errand    = {queue->asked, transfer->errand, length, transfer->remote};
    uct_message_t message      = {UCT_SHM_RECORD_ERRAND, 0, sizeof(errand), &errand, own};

    errand.place.address += transfer->offered;
    if (uct_shm_is_shared(transfer)) {
        message.payload = &own;
        message.length  = sizeof(own);
    } else if (transfer->is_put) {
        message.length = length;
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

static bool uct_shm_window_takes(const uct_shm_transfers_t *queue,
                                 const uct_shm_transfer_t *transfer)
{
    uint32_t errands = queue->asked - queue->answered;

    return uct_shm_is_shared(transfer)
               ? errands < 2 && transfer->offered <= transfer->length - transfer->end
               : errands < UCT_SHM_MAX_ERRANDS && queue->asked_bytes < UCT_SHM_WINDOW;
}

/* Asks for what the window takes. Returns whether the next bytes are better copied by ourselves. */
static bool uct_shm_transfers_offer(uct_shm_lane_t *lane)
{
    uct_shm_transfers_t *queue = lane->transfers;

    for (uct_shm_transfer_t *transfer; (transfer = queue->unplaced) != NULL;) {
        if (!transfer->needs_peer && (transfer->is_alone || !uct_shm_peer_may_help(lane))) {
            return true;
        }
        if (!uct_shm_window_takes(queue, transfer) || !uct_shm_transfer_ask(lane, transfer)) {
            return !transfer->needs_peer && (uct_shm_is_shared(transfer) || queue->is_overdue ||
                                             queue->asked == queue->answered);
        }
    }
    return false;
}

void uct_shm_answer_handle(uct_shm_lane_t *lane, const char *body, size_t length)
{
    uct_shm_transfers_t *queue = lane->transfers;
    uct_shm_answer_t answer;

    if (queue == NULL || length < sizeof(answer)) {
        uct_shm_lane_reject(lane);
        return;
    }
    memcpy(&answer, body, sizeof(answer));
    length -= sizeof(answer);
    if (!uct_shm_queue_credit_until(queue, answer.next - (length > 0)) || length == 0 ||
        queue->answered == queue->asked) {
        return;
    }
    uct_shm_transfer_t *get = queue->unfinished;
    if (get->errand != UCT_SHM_ERRAND_GET || length != uct_shm_piece_at(get, get->done)) {
        uct_shm_lane_reject(lane);
        return;
    }
    ucs_copy(get->buffer + get->done, body + sizeof(answer), length);
    uct_shm_queue_credit(queue);
    uct_shm_transfers_offer(lane); /* at once, so that the peer is never out of work */
}

/* Copies the next bytes, of at most so many transfers, with one system call. */
static void uct_shm_transfers_copy(uct_shm_lane_t *lane, unsigned most, bool may_step_out)
{
    uct_shm_transfers_t *queue = lane->transfers;
    uct_shm_transfer_t *first = queue->unplaced, *transfer = first;
    uint64_t region = uct_shm_key_is_region(first->remote.key) ? first->remote.key : 0;
    bool is_helped  = queue->asked != queue->answered;
    size_t room     = !is_helped                 ? UCT_SHM_MAX_COPY
                      : uct_shm_is_shared(first) ? first->piece
                                                 : UCT_SHM_WINDOW;
    uct_shm_batch_t batch;

    uct_shm_batch_init(&batch, first->is_put, region);
    batch.may_step_out = may_step_out;
    do {
        size_t length = ucs_min(transfer->end - transfer->offered, room - batch.length);
        size_t offset = transfer->end - length;
        uct_shm_batch_add(&batch, transfer->buffer + offset, transfer->remote.address + offset,
                          length);
        transfer = transfer->next;
    } while (batch.count < most && transfer != NULL && transfer->is_put == first->is_put &&
             transfer->end > 0 && transfer->end <= room - batch.length && !transfer->needs_peer &&
             (uct_shm_key_is_region(transfer->remote.key) ? transfer->remote.key : 0) == region);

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
    } else if (has_failed && first->comp == NULL) {
        first->needs_peer = true;
    } else if (has_failed) {
        first->status = UCS_ERR_UNSUPPORTED;
        first->end    = first->offered;
    }
    uct_shm_queue_skip(queue);
}

typedef enum {
    UCT_SHM_PACE_POSTING,  /* outside progress: all that needs no wait */
    UCT_SHM_PACE_POLLING,  /* the same, until the peer has something to say */
    UCT_SHM_PACE_HURRYING, /* all that is possible */
} uct_shm_pace_t;

/* Makes no upcall. Returns whether anything has changed. */
static bool uct_shm_transfers_work(uct_shm_lane_t *lane, uct_shm_pace_t pace)
{
    uct_shm_transfers_t *queue = lane->transfers;
    bool has_worked            = false;

    while (lane->failure == UCS_OK && queue->unfinished != NULL) {
        queue->is_overdue |= pace == UCT_SHM_PACE_HURRYING;
        if (queue->asked != queue->answered && queue->unplaced != queue->unfinished &&
            (queue->is_overdue ||
             (queue->unplaced == NULL && has_worked && uct_shm_is_shared(queue->unfinished))) &&
            uct_shm_transfers_recall(lane)) {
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
        if (pace == UCT_SHM_PACE_POLLING && uct_shm_lane_has_unread(lane)) {
            uct_shm_transfers_offer(lane);
            break;
        }
    }
    return has_worked;
}

static uct_shm_transfer_t *uct_shm_queue_pop(uct_shm_transfers_t *queue)
{
    uct_shm_transfer_t *transfer = queue->first;

    queue->first = transfer->next;
    return transfer;
}

static unsigned uct_shm_transfers_complete(uct_shm_transfers_t *queue)
{
    unsigned count = 0;

    for (; queue->first != queue->unfinished; count++) {
        uct_shm_transfer_t *transfer = uct_shm_queue_pop(queue);
        uct_completion_t *comp       = transfer->comp;
        ucs_status_t status          = transfer->status;
        if (transfer->length == 0) {
            status      = queue->lost;
            queue->lost = UCS_OK;
        } else if (!transfer->is_put) {
            ucs_memcheck_defined(transfer->buffer, transfer->length);
        }
        free(transfer);
        if (comp != NULL) {
            uct_completion_done(comp, status);
        }
    }
    return count;
}

/* Buffers are the caller's again only once the peer cannot be copying to or from them. */
static void uct_shm_transfers_cancel(uct_shm_lane_t *lane)
{
    uct_shm_transfers_t *queue = lane->transfers;

    if (!lane->closing && queue->asked != queue->answered) {
        uct_shm_transfers_collect(lane);
    }
    if (uct_shm_lane_has_unread(lane) || uct_shm_lane_is_in_use(lane) ||
        (queue->asked != queue->answered && !lane->closing && !lane->peer_dead &&
         !__atomic_load_n(&lane->rx.slot->sender_closed, __ATOMIC_ACQUIRE))) {
        return;
    }
    for (uct_shm_transfer_t *transfer = queue->unfinished; transfer != NULL;
         transfer                     = transfer->next) {
        if (transfer->done != transfer->end) {
            *(transfer->comp != NULL ? &transfer->status : &queue->lost) = lane->failure;
        }
    }
    queue->unfinished = queue->unplaced = NULL;
    queue->answered                     = queue->asked;
}

unsigned uct_shm_transfers_progress(uct_shm_lane_t *lane)
{
    uct_shm_transfers_t *queue = lane->transfers;
    bool is_active             = false;

    queue->row = 0;
    if (queue->unfinished != NULL && lane->failure == UCS_OK) {
        bool is_rare = false;
        if (queue->asked != queue->answered || queue->polled_at != 0) {
            ucs_time_t now    = ucs_time_now();
            queue->deadline   = queue->deadline == 0 ? now + UCT_SHM_PATIENCE : queue->deadline;
            queue->is_overdue = now > queue->deadline;
            is_rare           = queue->polled_at != 0 && now > queue->polled_at + UCT_SHM_RARE_POLL;
            queue->polled_at  = now;
        }
        is_active =
            uct_shm_transfers_work(lane, is_rare ? UCT_SHM_PACE_HURRYING : UCT_SHM_PACE_POLLING);
        if (is_active && queue->unfinished != NULL) {
            queue->polled_at = ucs_time_now();
        }
        is_active |= !queue->is_overdue && queue->asked != queue->answered;
    }
    if (lane->failure != UCS_OK) {
        uct_shm_transfers_cancel(lane);
    }
    if (queue->unfinished == NULL) {
        queue->polled_at = queue->deadline = queue->is_overdue = 0;
    }
    queue->is_stuck = !is_active && queue->first == queue->unfinished;
    return is_active + uct_shm_transfers_complete(queue);
}

bool uct_shm_transfers_are_pending(const uct_shm_lane_t *lane)
{
    return lane->transfers != NULL && lane->transfers->first != NULL;
}

bool uct_shm_transfers_are_stuck(const uct_shm_lane_t *lane)
{
    return lane->transfers->is_stuck;
}

void uct_shm_transfers_free(uct_shm_lane_t *lane)
{
    while (uct_shm_transfers_are_pending(lane)) {
        free(uct_shm_queue_pop(lane->transfers));
    }
    free(lane->transfers);
}

static uct_shm_transfer_t *uct_shm_transfer_add(uct_shm_lane_t *lane, const uct_rma_t *rma,
                                                bool is_put, uct_completion_t *comp)
{
    uct_shm_transfers_t *queue   = lane->transfers;
    uct_shm_transfer_t *transfer = malloc(sizeof(*transfer) + (comp == NULL ? rma->length : 0));

    if (transfer == NULL) {
        return NULL;
    }
    *transfer = (uct_shm_transfer_t){.comp   = comp,
                                     .buffer = comp == NULL ? transfer->data : rma->buffer,
                                     .remote = rma->remote,
                                     .length = rma->length,
                                     .end    = rma->length,
                                     .piece  = UCT_SHM_PIECE,
                                     .errand = is_put ? UCT_SHM_ERRAND_PUT : UCT_SHM_ERRAND_GET,
                                     .is_put = is_put};
    *(queue->first == NULL ? &queue->first : &queue->last->next) = transfer;
    queue->last                                                  = transfer;
    if (rma->length > 0) {
        queue->unfinished = queue->unfinished == NULL ? transfer : queue->unfinished;
        queue->unplaced   = queue->unplaced == NULL ? transfer : queue->unplaced;
    }
    queue->is_stuck = false;
    uct_shm_lane_wait(lane);
    return transfer;
}

static bool uct_shm_transfers_make(uct_shm_lane_t *lane)
{
    if (lane->transfers == NULL &&
        (lane->transfers = calloc(1, sizeof(*lane->transfers))) != NULL) {
        lane->transfers->iface = uct_shm_lane_iface(lane);
    }
    return lane->transfers != NULL;
}

/* Where data goes both ways, cells go round, and two plain copies through them beat the kernel's
 * one. Otherwise the peer has nothing else to do, and half a kernel copy each is over sooner; but
 * the peer's half would hold up our close, which a watched lane may not risk. */
static void uct_shm_transfer_plan(uct_shm_lane_t *lane, uct_shm_transfer_t *transfer)
{
    uct_shm_transfers_t *queue = lane->transfers;

    transfer->is_alone =
        transfer->remote.key == 0 || queue->iface->rest > 0 || !uct_shm_lane_is_mutual(lane);
    queue->iface->rest -= queue->iface->rest > 0;
    bool is_exchange = uct_shm_lane_iface(lane)->loans.count > 0 ||
                       (lane->has_lent && transfer->length <= UCT_SHM_KEPT_CELLS * UCT_SHM_PIECE);
    lane->has_lent = false;
    if (transfer->length >= UCT_SHM_MIN_SHARED && !lane->super.watched && !is_exchange) {
        size_t pieces    = 2 * ((transfer->length - 1) / (2 * UCT_SHM_MAX_COPY) + 1);
        transfer->piece  = ucs_align_up((transfer->length - 1) / pieces + 1, UCT_SHM_LINE);
        transfer->errand = transfer->is_put ? UCT_SHM_ERRAND_FETCH : UCT_SHM_ERRAND_DELIVER;
    }
}

static ucs_status_t uct_shm_post(uct_shm_lane_t *lane, const uct_rma_t *rma, bool is_put,
                                 uct_completion_t *comp)
{
    uct_shm_transfer_t *transfer;

    if (lane->failure != UCS_OK) {
        return UCS_ERR_CONNECTION_RESET;
    }
    if (!(lane->super.caps & (is_put ? UCT_LANE_CAP_PUT : UCT_LANE_CAP_GET)) ||
        (is_put && lane->super.watched && !uct_shm_key_is_region(rma->remote.key)) ||
        !uct_shm_transfers_make(lane) ||
        (transfer = uct_shm_transfer_add(lane, rma, is_put, comp)) == NULL) {
        return UCS_ERR_UNSUPPORTED;
    }
    uct_shm_transfer_plan(lane, transfer);
    /* Inside progress, our own copies wait for its end, where they share system calls. */
    if (!lane->transfers->is_copying && uct_shm_transfers_offer(lane) &&
        !lane->super.iface->worker->in_progress &&
        (rma->length >= UCT_SHM_MIN_SHARED || ++lane->transfers->row <= UCT_SHM_LONE)) {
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

/* The caller takes this for done, so it must be in the peer's inbox by the time that we return. */
bool uct_shm_put_inject(uct_lane_t *base, const void *payload, size_t length, uct_mem_t remote)
{
    uct_shm_lane_t *lane = (uct_shm_lane_t *)base;

    if (lane->failure != UCS_OK || length - 1 >= lane->super.max_put_inject ||
        !uct_shm_key_is_region(remote.key) || !uct_shm_lane_is_mutual(lane) ||
        !uct_shm_transfers_make(lane)) {
        return false;
    }
    uct_shm_transfers_t *queue = lane->transfers;
    if (queue->is_copying || queue->unplaced != NULL || queue->iface->rest > 0 ||
        !uct_shm_peer_may_help(lane)) {
        return false;
    }
    if (queue->asked - queue->answered >= UCT_SHM_MAX_ERRANDS / 2 && queue->asked % 8 == 0) {
        uct_shm_transfers_collect(lane);
    }
    while (queue->first != queue->unfinished && queue->first->comp == NULL) {
        free(uct_shm_queue_pop(queue));
    }
    uct_shm_transfer_t *last = queue->first == NULL ? NULL : queue->last;
    uct_shm_transfer_t *put =
        uct_shm_transfer_add(lane, &(uct_rma_t){NULL, length, remote}, true, NULL);
    if (put == NULL) {
        return false;
    }
    ucs_copy(put->data, payload, length);
    if (uct_shm_window_takes(queue, put) && uct_shm_transfer_ask(lane, put)) {
        return true;
    }
    put->end = 0;
    uct_shm_queue_skip(queue);
    *(last == NULL ? &queue->first : &last->next) = NULL;
    queue->last                                   = last;
    free(put);
    return false;
}

ucs_status_t uct_shm_settle(uct_lane_t *base, uct_completion_t *comp)
{
    uct_shm_lane_t *lane       = (uct_shm_lane_t *)base;
    uct_shm_transfers_t *queue = lane->transfers;

    if (queue == NULL || (queue->unfinished == NULL && queue->lost == UCS_OK)) {
        return UCS_OK;
    }
    if (lane->closing) {
        return lane->failure;
    }
    if (uct_shm_transfer_add(lane, &(uct_rma_t){0}, false, comp) == NULL) {
        uct_shm_lane_break(lane, UCS_ERR_NO_MEMORY);
        return UCS_ERR_NO_MEMORY;
    }
    return UCS_INPROGRESS;
}
