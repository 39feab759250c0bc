/* The tests of one transport, on one lane, with no protocol above it. */
#include "run.h"

#include <tools/common/tool.h>
#include <ucs/host/sys.h>
#include <ucs/settings/global.h>
#include <ucs/settings/settings.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    PERF_ID_DATA,
    PERF_ID_MEET
};

/* What the peer needs to know. */
typedef struct {
    uint64_t worker_id;
    uint64_t secret;
    uint64_t host_id;
    uct_mem_t memory;
    uct_shared_key_t shared_key;
    uint8_t address_length;
    uint8_t address[UCT_MAX_ADDRESS];
} perf_uct_card_t;

typedef struct {
    perf_link_t super;
    uct_worker_t worker;
    ucs_config_t *config;
    uct_domain_list_t domains;
    const uct_transport_t *transport;
    uct_iface_t *iface;
    uct_lane_t *lane;
    uct_mem_t *registration;
    bool is_mapped; /* one-sided tests on posix and sysv are loads and stores */
    uint8_t *peer_source;
    perf_uct_card_t card, peer;
    uct_completion_t pending;
    int64_t expected; /* messages; below 0 if they came early */
    int64_t meetings;
    bool has_failed;
} perf_uct_t;

static unsigned perf_uct_progress(perf_link_t *link)
{
    return uct_worker_progress(&((perf_uct_t *)link)->worker);
}

static void perf_uct_step(perf_uct_t *uct)
{
    if (uct->has_failed) {
        tool_fail("the lane to the other side failed. %s", uct_lane_trouble(uct->lane, ""));
    }
    perf_link_spin(&uct->super, uct_worker_progress(&uct->worker));
}

static void perf_uct_require(const perf_uct_t *uct, ucs_status_t status)
{
    if (status == UCS_ERR_UNSUPPORTED) {
        tool_fail("%s cannot run %s of %zu bytes here: try a ucp_ test, which emulates it",
                  uct->super.run->params.transport, uct->super.test->name, uct->super.size);
    }
    tool_require(status, "a transfer");
}

static void perf_uct_on_done(uct_completion_t *comp)
{
    perf_uct_require(ucs_container_of(comp, perf_uct_t, pending), comp->status);
}

static void perf_uct_on_data(uct_lane_t *lane, const void *data, size_t length)
{
    perf_uct_t *uct = lane->owner;

    if (uct->super.flags & (PERF_FLAG_AM_COPY | PERF_FLAG_VERIFY)) {
        memcpy(uct->super.target.view, data, ucs_min(length, uct->super.size));
    }
    uct->expected--;
}

static void perf_uct_on_meet(uct_lane_t *lane, const void *data, size_t length)
{
    ((perf_uct_t *)lane->owner)->meetings++;
}

static void perf_uct_on_failure(uct_lane_t *lane, ucs_status_t status)
{
    ((perf_uct_t *)lane->owner)->has_failed = true; /* harmless once the test is over */
}

static void perf_uct_on_stranger(uct_lane_t *lane)
{
    lane->iface->transport->lane_close(lane);
}

static void perf_uct_ignore(uct_lane_t *lane)
{
}

static void *perf_uct_place(uct_lane_t *lane, uint8_t id, const void *header, size_t header_length,
                            size_t length)
{
    return NULL;
}

static size_t perf_uct_pack(void *dest, size_t length, void *source)
{
    memcpy(dest, source, length);
    return length;
}

/* The first 8 bytes of a message are its header. */
static ucs_status_t perf_uct_message(perf_uct_t *uct, uint8_t id, size_t size)
{
    const perf_link_t *link = &uct->super;
    uint8_t header_length   = (uint8_t)ucs_min(size, sizeof(uint64_t));
    uct_message_t message   = {.id    = id,
                               .flags = link->window > 1 && id == PERF_ID_DATA ? UCT_SEND_MORE : 0,
                               .header_length = header_length,
                               .header        = link->source.view,
                               .payload       = link->source.view + header_length,
                               .length        = size - header_length,
                               .pack          = link->flags & PERF_FLAG_BCOPY ? perf_uct_pack : NULL};

    if (size > uct->lane->max_message) {
        tool_fail("a message on %s holds at most %u bytes: lower -s, or try ucp_am_bw",
                  link->run->params.transport, uct->lane->max_message);
    }
    if (!(link->flags & (PERF_FLAG_BCOPY | PERF_FLAG_ZCOPY)) && uct->transport->inject != NULL &&
        size - sizeof(uint64_t) <= uct->lane->max_inject &&
        uct->transport->inject(uct->lane, id, *(const uint64_t *)link->source.view, message.payload,
                               message.length)) {
        return UCS_OK;
    }
    return uct->transport->send(uct->lane, &message, &uct->pending);
}

static void perf_uct_mapped(perf_uct_t *uct)
{
    perf_link_t *link = &uct->super;
    uint64_t *word    = (uint64_t *)(uct->peer_source + link->room);
    uint64_t *fetched = (uint64_t *)link->source.view;

    if (link->test->op == PERF_OP_PUT) {
        memcpy(word, link->source.view, link->size);
    } else if (link->test->op == PERF_OP_GET) {
        memcpy(link->target.view, uct->peer_source, link->size);
    } else if (link->test->op == PERF_OP_SWAP) {
        *fetched = __atomic_exchange_n(word, link->sent + 1, __ATOMIC_SEQ_CST);
    } else if (link->test->op == PERF_OP_CSWAP) {
        *fetched = __sync_val_compare_and_swap(word, link->sent, link->sent + 1);
    } else {
        *fetched = __atomic_fetch_add(word, 1, __ATOMIC_SEQ_CST);
    }
}

static ucs_status_t perf_uct_remote(perf_uct_t *uct)
{
    const perf_link_t *link = &uct->super;
    perf_op_t op            = link->test->op;
    uct_lane_t *lane        = uct->lane;
    uct_mem_t target        = {uct->peer.memory.address + link->room, uct->peer.memory.key};

    if (op == PERF_OP_GET && (lane->caps & UCT_LANE_CAP_GET) && link->size <= lane->max_rma) {
        uct_rma_t rma = {link->target.view, link->size, uct->peer.memory};
        return uct->transport->get(lane, &rma, &uct->pending);
    }
    if (op == PERF_OP_PUT && (lane->caps & UCT_LANE_CAP_PUT) && link->size <= lane->max_rma) {
        uct_rma_t rma = {link->source.view, link->size, target};
        return uct->transport->put(lane, &rma, &uct->pending);
    }
    if (op >= PERF_OP_ADD && op != PERF_OP_SWAP && (lane->caps & UCT_LANE_CAP_ATOMIC)) {
        uct_atomic_t atomic = {.compare_swap = op == PERF_OP_CSWAP,
                               .value        = op == PERF_OP_CSWAP ? link->sent + 1 : 1,
                               .compare      = link->sent,
                               .result       = (uint64_t *)link->source.view,
                               .remote       = target};
        return uct->transport->atomic(lane, &atomic, &uct->pending);
    }
    return UCS_ERR_UNSUPPORTED;
}

UCS_INLINE void perf_uct_post(perf_uct_t *uct, uint8_t id)
{
    for (;; perf_uct_step(uct)) {
        uct->pending.count++;
        ucs_status_t status = id == PERF_ID_MEET ? perf_uct_message(uct, id, sizeof(uint64_t))
                              : uct->super.test->op == PERF_OP_AM
                                  ? perf_uct_message(uct, id, uct->super.size)
                                  : perf_uct_remote(uct);
        uct->pending.count -= status != UCS_INPROGRESS;
        if (status == UCS_OK || status == UCS_INPROGRESS) {
            return;
        } else if (status != UCS_ERR_NO_RESOURCE) {
            perf_uct_require(uct, status);
        }
    }
}

static void perf_uct_send(perf_link_t *link)
{
    perf_uct_t *uct = (perf_uct_t *)link;

    while (uct->pending.count >= link->window) {
        perf_uct_step(uct);
    }
    if (uct->is_mapped) {
        perf_uct_mapped(uct);
    } else {
        perf_uct_post(uct, PERF_ID_DATA);
    }
}

static void perf_uct_receive(perf_link_t *link)
{
    perf_uct_t *uct = (perf_uct_t *)link;

    for (uct->expected++; uct->expected >= link->window;) {
        perf_uct_step(uct);
    }
}

static void perf_uct_meet(perf_link_t *link)
{
    perf_uct_t *uct = (perf_uct_t *)link;

    while (uct->pending.count > 0 || uct->expected > 0) {
        perf_uct_step(uct);
    }
    perf_uct_post(uct, PERF_ID_MEET);
    for (uct->meetings--; uct->meetings < 0 || uct->pending.count > 0;) {
        perf_uct_step(uct);
    }
}

static void perf_uct_open_iface(perf_uct_t *uct)
{
    static const uct_upcalls_t upcalls = {.accepted = perf_uct_on_stranger,
                                          .place    = perf_uct_place,
                                          .writable = perf_uct_ignore,
                                          .failed   = perf_uct_on_failure,
                                          .closed   = perf_uct_ignore};
    const perf_params_t *test          = &uct->super.run->params;
    bool is_cma                        = strcasecmp(test->transport, "cma") == 0;
    ucs_global_config_t global;

    uct->config = tool_allocated(ucs_config_create());
    tool_require(ucs_config_load(uct->config, NULL), "reading the UCX_* settings");
    tool_require(ucs_global_apply(uct->config, &global), "reading the UCX_* settings");
    tool_require(ucs_config_set(uct->config, "TLS", is_cma ? "sm" : test->transport), "-x");
    if (*test->device != '\0' && strcmp(test->device, "memory") != 0) {
        tool_require(ucs_config_set(uct->config, "NET_DEVICES", test->device), "-d");
    }
    tool_require(uct_domains_open(uct->config, &uct->domains), "opening the transport");
    tool_require(uct_worker_init(&uct->worker, &upcalls, false), "creating a worker");
    for (unsigned id = 0; id < UCT_MESSAGE_IDS; id++) {
        uct->worker.handlers[id] = id == PERF_ID_DATA ? perf_uct_on_data : perf_uct_on_meet;
    }
    tool_require(uct_iface_open(uct->domains.domains[0], &uct->worker, 0, &uct->iface),
                 "opening the device");
    uct->transport = uct->iface->transport;
    uct->is_mapped =
        uct->transport->mem_alloc != NULL && !is_cma && uct->super.test->op >= PERF_OP_PUT;
}

static void perf_uct_allocate(perf_uct_t *uct)
{
    perf_link_t *link    = &uct->super;
    uct_domain_t *domain = uct->iface->domain;
    size_t size          = 2 * link->room;

    link->source.view =
        uct->is_mapped
            ? uct->transport->mem_alloc(domain, size, &uct->card.shared_key)
            : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    tool_allocated(link->source.view == MAP_FAILED ? NULL : link->source.view);
    link->source.real = link->source.view;
    link->target.real = link->target.view = link->source.view + link->room;
    uct->card.memory.address              = (uintptr_t)link->source.view;
    if (uct->transport->mem_reg != NULL && link->test->op >= PERF_OP_PUT) {
        tool_require(uct->transport->mem_reg(domain, link->source.view, size,
                                             UCT_ACCESS_READ | UCT_ACCESS_WRITE,
                                             &uct->registration),
                     "registering the buffers (see ulimit -l)");
        uct->card.memory = *uct->registration;
    }
}

static void perf_uct_open(perf_link_t *link, const perf_link_t *first)
{
    perf_uct_t *uct = (perf_uct_t *)link;
    const char *why = "";

    perf_uct_open_iface(uct);
    perf_uct_allocate(uct);
    uct->pending.func        = perf_uct_on_done;
    uct->card.worker_id      = uct->worker.id;
    uct->card.secret         = uct->worker.secret;
    uct->card.host_id        = ucs_host_id();
    uct->card.address_length = uct->iface->address_length;
    memcpy(uct->card.address, uct->iface->address, uct->iface->address_length);

    perf_uct_card_t *card = perf_control_swap(link->run->control, &uct->card, sizeof(*card), true);
    uct->peer             = *card;
    free(card);
    uct_peer_t peer = {.worker_id      = uct->peer.worker_id,
                       .secret         = uct->peer.secret,
                       .host_id        = uct->peer.host_id,
                       .address        = uct->peer.address,
                       .address_length = uct->peer.address_length};
    if (uct->transport->reachable(uct->iface, &peer, &why) == 0) {
        tool_fail("%s cannot reach the other side: %s", link->run->params.transport, why);
    }
    tool_require(uct->transport->lane_open(uct->iface, &peer, 0, 0, &uct->lane), "connecting");
    uct->lane->owner = uct;
    if (uct->is_mapped) {
        uct->peer_source =
            uct->transport->mem_attach(uct->iface->domain, &uct->peer.shared_key, 2 * link->room);
        tool_require(uct->peer_source == NULL ? UCS_ERR_SHMEM_SEGMENT : UCS_OK,
                     "mapping the other side's buffers");
    }
}

static void perf_uct_describe(perf_link_t *link, char *path)
{
    snprintf(path, PERF_MAX_PATH, "%s/%s", link->run->params.transport,
             uct_lane_resource(((perf_uct_t *)link)->lane)->device);
}

static void perf_uct_close(perf_link_t *link)
{
    perf_uct_t *uct      = (perf_uct_t *)link;
    uct_domain_t *domain = uct->iface->domain;

    uct_iface_close(uct->iface);
    if (uct->registration != NULL) {
        uct->transport->mem_dereg(domain, uct->registration);
    }
    if (uct->is_mapped) {
        uct->transport->mem_withdraw(domain, &uct->card.shared_key);
        munmap(uct->peer_source, 2 * link->room);
    }
    munmap(link->source.view, 2 * link->room);
    uct_worker_cleanup(&uct->worker);
    uct_domains_close(&uct->domains);
    ucs_config_destroy(uct->config);
}

const perf_layer_t perf_uct_layer = {
    .link_size = sizeof(perf_uct_t),
    .open      = perf_uct_open,
    .close     = perf_uct_close,
    .progress  = perf_uct_progress,
    .send      = perf_uct_send,
    .receive   = perf_uct_receive,
    .meet      = perf_uct_meet,
    .describe  = perf_uct_describe,
};
