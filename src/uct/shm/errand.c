/* The side of the peer that runs an errand. */
#include "errand.h"

#include "cma.h"
#include "region.h"
#include "ring.h"

#include <ucs/sys/copy.h>

static bool uct_shm_errand_reply(uct_shm_lane_t *lane, uint32_t next, const void *data,
                                 size_t length)
{
    uct_shm_answer_t answer = {next, 0};

    lane->owes_answer = false;
    return uct_shm_send_spare(
        lane, &(uct_message_t){UCT_SHM_RECORD_ANSWER, 0, sizeof(answer), &answer, data, length});
}

void uct_shm_errand_answer(uct_shm_lane_t *lane)
{
    uct_shm_errand_reply(lane, lane->rx.errands_done, NULL, 0);
}

static bool uct_shm_errand_copy(uct_shm_lane_t *lane, const uct_shm_errand_t *errand,
                                const char *data)
{
    ucs_landing_t *landing = &lane->super.iface->worker->landing;
    char *place            = (char *)errand->place.address;
    uct_shm_batch_t batch;
    uint64_t origin;

    if (errand->kind == UCT_SHM_ERRAND_GET) {
        ucs_landing_fetch_meanwhile(landing, place + errand->length,
                                    errand->following * UCT_SHM_PIECE);
        return uct_shm_errand_reply(lane, errand->serial + 1, place, errand->length);
    }
    if (errand->kind == UCT_SHM_ERRAND_PUT) {
        ucs_land(landing, place, data, errand->length);
        return true;
    }
    memcpy(&origin, data, sizeof(origin));
    uct_shm_batch_init(&batch, errand->kind == UCT_SHM_ERRAND_DELIVER, 0);
    uct_shm_batch_add(&batch, place, origin, errand->length);
    batch.is_for_peer = true;
    return uct_shm_batch_copy(lane, &batch) == errand->length;
}

static bool uct_shm_errand_run(uct_shm_lane_t *lane, const uct_shm_errand_t *errand,
                               const char *data)
{
    uct_shm_iface_t *iface = uct_shm_lane_iface(lane);
    unsigned access = errand->kind == UCT_SHM_ERRAND_PUT || errand->kind == UCT_SHM_ERRAND_FETCH
                          ? UCT_ACCESS_WRITE
                          : UCT_ACCESS_READ;

    if (uct_shm_region_of(errand->place) == 0) {
        return uct_shm_loan_allows(lane, errand->place, errand->length, access) &&
               uct_shm_errand_copy(lane, errand, data);
    }
    uct_shm_gate_enter(&iface->inbox->own_gate, errand->place.key);
    bool is_done =
        uct_shm_region_allows(iface, iface->inbox, errand->place, errand->length, access) &&
        uct_shm_errand_copy(lane, errand, data);
    uct_shm_gate_leave(&iface->inbox->own_gate);
    return is_done;
}

static bool uct_shm_errand_is_whole(const uct_shm_errand_t *errand, size_t extra)
{
    return errand->kind == UCT_SHM_ERRAND_PUT ? extra == errand->length
           : errand->kind == UCT_SHM_ERRAND_GET
               ? extra == 0 && errand->length <= UCT_SHM_PIECE
               : errand->kind <= UCT_SHM_ERRAND_DELIVER && extra == sizeof(uint64_t);
}

static bool uct_shm_turn_pass(uint64_t *word, uint64_t from, uint64_t to)
{
    return __atomic_compare_exchange_n(word, &from, to, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);
}

void uct_shm_errand_handle(uct_shm_lane_t *lane, const char *body, size_t length)
{
    uint64_t *word          = &lane->rx.slot->errand_turn;
    uct_shm_errand_t errand = {0};

    if (length >= sizeof(errand)) {
        memcpy(&errand, body, sizeof(errand));
    }
    if (errand.length == 0 || !uct_shm_errand_is_whole(&errand, length - sizeof(errand))) {
        uct_shm_lane_reject(lane);
        return;
    }
    bool is_get   = errand.kind == UCT_SHM_ERRAND_GET;
    uint64_t open = uct_shm_turn(errand.serial, UCT_SHM_TURN_OPEN);
    uint64_t held = is_get ? open : uct_shm_turn(errand.serial, UCT_SHM_TURN_RUNNING);
    if (is_get ? __atomic_load_n(word, __ATOMIC_RELAXED) == open
               : uct_shm_turn_pass(word, open, held)) {
        bool is_done = uct_shm_errand_run(lane, &errand, body + sizeof(errand));
        uct_shm_turn_pass(word, held, uct_shm_turn(errand.serial + is_done, UCT_SHM_TURN_OPEN));
        if (is_done && !is_get) {
            lane->rx.errands_done = errand.serial + 1;
            lane->owes_answer     = true;
        }
    }
    __atomic_store_n(&lane->rx.slot->errands_seen, errand.serial + 1, __ATOMIC_RELAXED);
    /* A row of short ones shares an answer. */
    if (lane->owes_answer && (errand.length >= UCT_SHM_PIECE || !uct_shm_lane_has_record(lane))) {
        uct_shm_errand_answer(lane);
    } else if (lane->owes_answer) {
        uct_shm_lane_wait(lane);
    }
}
