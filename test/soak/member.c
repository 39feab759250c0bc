/* One process of the soak: it trades checked traffic with whoever sits in the other seats. */
#include "soak.h"

#include <ucp/api/ucp.h>
#include <ucs/sys/hashing.h>

#include <dirent.h>
#include <malloc.h>
#include <poll.h>
#include <stdlib.h>

#define MAX_LENGTH (300 * UCS_KIB)
#define WINDOW     4 /* operations of each peer, and posted receives */

typedef enum {
    KIND_TAG,
    KIND_AM,
    KIND_PUT,
    KIND_GET,
    KIND_FLUSH,
    KIND_RECEIVE,
    KIND_CLOSE
} kind_t;

typedef struct {
    kind_t kind;
    ucs_time_t started; /* 0 while it is free */
    bool may_fail;
    size_t offset;
    size_t length;
    char buffer[MAX_LENGTH];
} op_t;

typedef struct {
    ucp_ep_h ep;
    ucp_rkey_h rkey;
    uint64_t region;
    uint64_t term;
    bool has_failed;
    op_t close;
    op_t ops[WINDOW];
} peer_t;

/* Every payload is a part of this, which is also the region for puts and gets: it never changes. */
static uint64_t noise[2 * MAX_LENGTH / sizeof(uint64_t)];
static peer_t peers[SOAK_SEATS];
static op_t receives[WINDOW];
static soak_board_t *board;
static unsigned own_seat;
static ucp_worker_h worker;

static void check_payload(const void *data, size_t offset, size_t length)
{
    SOAK_CHECK(offset <= MAX_LENGTH && length <= MAX_LENGTH);
    SOAK_CHECK(memcmp(data, (char *)noise + offset, length) == 0);
    board->seats[own_seat].checked++;
}

static void op_end(op_t *op, ucs_status_t status)
{
    SOAK_CHECK(op->started != 0);
    SOAK_CHECK(status == UCS_OK || op->may_fail);
    if (status != UCS_OK) {
        board->failed_operations++;
    } else if (op->kind == KIND_GET || op->kind == KIND_RECEIVE) {
        check_payload(op->buffer, op->offset, op->length);
    }
    memset(op->buffer, 0, op->length); /* a peer that reads it now gets wrong bytes */
    op->started = 0;
}

static void on_done(void *request, ucs_status_t status, void *op)
{
    ucp_request_free(request);
    op_end(op, status);
}

/* A tag is the sender's seat, and the payload's place in the noise. */
static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *arg)
{
    op_t *op = arg;

    op->may_fail = own_seat >= SOAK_SURVIVORS || info->sender_tag >> 32 >= SOAK_SURVIVORS;
    op->offset   = (uint32_t)info->sender_tag;
    op->length   = info->length;
    on_done(request, status, op);
}

static ucs_status_t on_am(void *arg, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    size_t offset;

    SOAK_CHECK(header_length == sizeof(offset));
    memcpy(&offset, header, sizeof(offset));
    check_payload(data, offset, length);
    return UCS_OK;
}

static ucp_request_param_t op_begin(op_t *op, kind_t kind)
{
    op->kind    = kind;
    op->started = ucs_time_now();
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_FLAGS,
                                 .cb.send   = on_done,
                                 .user_data = op};
}

static void op_started(op_t *op, ucs_status_ptr_t result)
{
    if (!UCS_PTR_IS_PTR(result)) {
        op_end(op, UCS_PTR_RAW_STATUS(result));
    }
}

static void post_receive(op_t *op)
{
    ucp_request_param_t param = op_begin(op, KIND_RECEIVE);

    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    param.cb.recv = on_received;
    SOAK_CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, op->buffer, MAX_LENGTH, 0, 0, &param)));
}

static void start_operation(peer_t *peer, op_t *op)
{
    ucp_request_param_t param = op_begin(op, random() % KIND_RECEIVE);

    op->offset = random() % MAX_LENGTH;
    op->length = random() % (MAX_LENGTH >> random() % 16);
    if (op->kind != KIND_GET) {
        memcpy(op->buffer, (char *)noise + op->offset, op->length);
    }
    uint64_t remote = peer->region + op->offset;
    ucp_tag_t tag   = (ucp_tag_t)own_seat << 32 | op->offset;
    param.flags     = op->kind == KIND_AM ? UCP_AM_SEND_FLAG_EAGER : 0;
    op_started(
        op, op->kind == KIND_TAG  ? ucp_tag_send_nbx(peer->ep, op->buffer, op->length, tag, &param)
            : op->kind == KIND_AM ? ucp_am_send_nbx(peer->ep, 0, &op->offset, sizeof(op->offset),
                                                    op->buffer, op->length, &param)
            : op->kind == KIND_PUT
                ? ucp_put_nbx(peer->ep, op->buffer, op->length, remote, peer->rkey, &param)
            : op->kind == KIND_GET
                ? ucp_get_nbx(peer->ep, op->buffer, op->length, remote, peer->rkey, &param)
                : ucp_ep_flush_nbx(peer->ep, &param));
}

static void on_peer_failed(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    peer_t *peer            = arg;
    const soak_seat_t *seat = &board->seats[peer - peers];
    ucs_time_t killed_at    = seat->killed_at;

    SOAK_CHECK(peer->ep == ep);
    SOAK_CHECK(!peer->has_failed);
    SOAK_CHECK(peer->close.may_fail);
    peer->has_failed = true;
    if (own_seat < SOAK_SURVIVORS && seat->term > peer->term && seat->term <= peer->term + 2) {
        board->delays[ucs_min((ucs_time_now() - killed_at) / UCS_MSEC, SOAK_DELAYS - 1)]++;
    }
}

static void peer_connect(peer_t *peer, const soak_seat_t *seat)
{
    uint64_t term          = seat->term;
    soak_card_t card       = seat->card;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address     = (const ucp_address_t *)card.address,
                              .err_mode    = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_peer_failed, peer}};

    atomic_thread_fence(memory_order_acquire);
    if (term % 2 == 1 && term == seat->term) {
        if (ucp_ep_create(worker, &params, &peer->ep) != UCS_OK) {
            SOAK_CHECK(peer->close.may_fail); /* the API lets it find the peer dead already */
            peer->ep = NULL;
            return;
        }
        SOAK_CHECK(ucp_ep_rkey_unpack(peer->ep, card.key, &peer->rkey) == UCS_OK);
        peer->region     = card.region;
        peer->term       = term;
        peer->has_failed = false;
    }
}

static void peer_close(peer_t *peer)
{
    ucp_request_param_t param = op_begin(&peer->close, KIND_CLOSE);
    ucp_ep_h ep               = peer->ep;

    peer->ep    = NULL;
    param.flags = UCP_EP_CLOSE_FLAG_FORCE;
    ucp_rkey_destroy(peer->rkey);
    op_started(&peer->close, ucp_ep_close_nbx(ep, &param));
}

/* Returns whether it has no operation left. */
static bool peer_serve(unsigned index, bool is_quiet)
{
    peer_t *peer   = &peers[index];
    ucs_time_t now = ucs_time_now();
    bool is_idle   = peer->close.started == 0;

    peer->close.may_fail = own_seat >= SOAK_SURVIVORS || index >= SOAK_SURVIVORS;
    SOAK_CHECK(is_idle || now < peer->close.started + SOAK_PATIENCE);
    if (peer->ep == NULL && is_idle && !is_quiet) {
        peer_connect(peer, &board->seats[index]);
    }
    for (op_t *op = peer->ops; op < peer->ops + WINDOW; op++) {
        op->may_fail = peer->close.may_fail;
        if (op->started == 0 && peer->ep != NULL && !is_quiet) {
            start_operation(peer, op);
        }
        SOAK_CHECK(op->started == 0 || now < op->started + SOAK_PATIENCE);
        is_idle &= op->started == 0;
    }
    if (peer->ep != NULL && peer->close.may_fail && (peer->has_failed || random() % 512 == 0)) {
        board->forced_closes += !peer->has_failed;
        peer_close(peer);
    }
    return is_idle && (!peer->close.may_fail || (peer->ep == NULL && peer->close.started == 0));
}

static soak_usage_t measure_usage(void)
{
    soak_usage_t usage = {mallinfo2().uordblks + mallinfo2().hblkhd, 0, 0};
    DIR *descriptors   = opendir("/proc/self/fd");
    FILE *maps         = fopen("/proc/self/maps", "r");

    for (const struct dirent *entry; (entry = readdir(descriptors)) != NULL;) {
        char target[64] = "";
        /* The list of long waits comes and goes. */
        usage.descriptors +=
            readlinkat(dirfd(descriptors), entry->d_name, target, sizeof(target) - 1) < 0 ||
            strstr(target, "laneway-waiting") == NULL;
    }
    for (char line[512]; fgets(line, sizeof(line), maps) != NULL;) {
        usage.mappings += strstr(line, " rw-s ") != NULL;
    }
    closedir(descriptors);
    fclose(maps);
    return usage;
}

static void take_seat(soak_seat_t *seat)
{
    ucp_params_t params            = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                      .features   = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                                                  UCP_FEATURE_WAKEUP};
    ucp_mem_map_params_t map       = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                    UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                      .address = noise,
                                      .length  = sizeof(noise)};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = on_am};
    ucp_context_h context;
    ucp_address_t *address;
    ucp_mem_h memh;
    size_t address_length, key_length;
    void *key;

    for (size_t i = 0; i < ucs_array_size(noise); i++) {
        noise[i] = ucs_mix64(i + 1);
    }
    SOAK_CHECK(ucp_init(&params, NULL, &context) == UCS_OK);
    SOAK_CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    SOAK_CHECK(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK);
    SOAK_CHECK(ucp_worker_get_address(worker, &address, &address_length) == UCS_OK);
    SOAK_CHECK(ucp_mem_map(context, &map, &memh) == UCS_OK);
    SOAK_CHECK(ucp_rkey_pack(context, memh, &key, &key_length) == UCS_OK);
    SOAK_CHECK(address_length <= sizeof(seat->card.address) &&
               key_length <= sizeof(seat->card.key));
    memcpy(seat->card.address, address, address_length);
    memcpy(seat->card.key, key, key_length);
    seat->card.region = (uintptr_t)noise;
    seat->term++;
}

void soak_member(soak_board_t *shared, unsigned seat_index)
{
    soak_seat_t *seat    = &shared->seats[seat_index];
    struct pollfd events = {.events = POLLIN};

    board    = shared;
    own_seat = seat_index;
    srandom((unsigned)(seat->term * SOAK_SEATS + own_seat));
    take_seat(seat);
    SOAK_CHECK(ucp_worker_get_efd(worker, &events.fd) == UCS_OK);
    for (unsigned round = 0;; round++) {
        unsigned census = board->census;
        bool is_idle    = true;
        for (op_t *op = receives; op < receives + WINDOW; op++) {
            if (op->started == 0) {
                post_receive(op);
            }
        }
        for (unsigned i = 0; i < SOAK_SEATS; i++) {
            /* The survivors' own traffic is thin, or it would take the time of everything else. */
            bool rests = own_seat < SOAK_SURVIVORS && i < SOAK_SURVIVORS && round % 16 != 0;
            is_idle &= i == own_seat || peer_serve(i, census % 2 == 1 || rests);
        }
        if (ucp_worker_progress(worker) == 0 && ucp_worker_arm(worker) == UCS_OK &&
            poll(&events, 1, 2) == 0 && census % 2 == 1 && is_idle) {
            seat->usage  = measure_usage();
            seat->census = census;
        }
    }
}
