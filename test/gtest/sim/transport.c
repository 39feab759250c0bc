#include "transport.h"

#include <ucs/datastruct/list.h>
#include <ucs/sys/hashing.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define SIM_LOAN_KEY 1

/* What the layer above owes a transport. */
#define SIM_REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "sim: broken rule: %s\n", #condition), abort()))

typedef struct {
    uct_domain_t super;
    uct_resource_t resource;
    uint8_t device;
} sim_domain_t;

typedef struct {
    uct_iface_t super;
    ucs_list_t link;
    ucs_list_t lanes;
    uint8_t device;
    int wake_fd;
} sim_iface_t;

typedef struct {
    ucs_list_t link;
    bool is_lent; /* the payload is still in the sender's buffer */
    bool is_asked;
    char *place;
    uint8_t id;
    uint8_t header_length;
    size_t length;
    char data[];
} sim_packet_t;

typedef struct {
    ucs_list_t link;
    uct_completion_t *comp;
    sim_packet_t *packet; /* NULL for a flush, or once the other end is gone */
    const void *payload;
    uct_rma_t rma;
    bool is_put;
} sim_op_t;

typedef struct sim_lane {
    uct_lane_t super;
    ucs_list_t link;
    struct sim_lane *other; /* NULL once that end is destroyed */
    bool is_offered;        /* the peer opened it, and `accepted` is yet to come */
    bool is_connected;
    bool is_reported;
    bool is_closing;
    ucs_status_t failure;
    uint32_t refused_ids;
    unsigned loans;
    unsigned num_packets;
    ucs_list_t packets; /* to be delivered here */
    ucs_list_t sends;   /* these complete in order */
    ucs_list_t rmas;
} sim_lane_t;

typedef struct {
    uct_mem_t super;
    ucs_list_t link;
    size_t length;
    unsigned access;
} sim_mem_t;

sim_settings_t sim_settings;
sim_counts_t sim_counts;

static const uct_transport_t sim_transport;
static uint64_t sim_state;
static ucs_list_t sim_ifaces  = {&sim_ifaces, &sim_ifaces};
static ucs_list_t sim_regions = {&sim_regions, &sim_regions};

uint64_t sim_random(void)
{
    return ucs_mix64(sim_state += 0x9e3779b97f4a7c15);
}

static sim_iface_t *sim_lane_iface(const sim_lane_t *lane)
{
    return (sim_iface_t *)lane->super.iface;
}

static bool sim_lane_is_among(const sim_lane_t *lane, unsigned devices)
{
    return devices & UCS_BIT(sim_lane_iface(lane)->device);
}

static void sim_lane_wake(const sim_lane_t *lane)
{
    if (lane != NULL && sim_lane_iface(lane)->wake_fd >= 0) {
        eventfd_write(sim_lane_iface(lane)->wake_fd, 1);
    }
}

static ucs_status_t sim_lane_break(sim_lane_t *lane, ucs_status_t status)
{
    lane->failure = lane->failure == UCS_OK ? status : lane->failure;
    sim_lane_wake(lane);
    return status;
}

void sim_break_lanes(const uct_worker_t *worker, unsigned devices)
{
    ucs_list_for_each(sim_iface_t, iface, &sim_ifaces, link) {
        ucs_list_for_each(sim_lane_t, lane, &iface->lanes, link) {
            if (iface->super.worker == worker && sim_lane_is_among(lane, devices)) {
                sim_lane_break(lane, UCS_ERR_ENDPOINT_TIMEOUT);
            }
        }
    }
}

static ucs_status_t sim_lane_roll_fault(sim_lane_t *lane)
{
    if (!sim_chance(sim_settings.fault)) {
        return UCS_OK;
    }
    sim_counts.faults++;
    return sim_lane_break(lane, UCS_ERR_ENDPOINT_TIMEOUT);
}

static bool sim_lane_is_full(const sim_lane_t *lane)
{
    return lane->other != NULL && lane->other->num_packets >= sim_settings.queue_depth;
}

static ucs_status_t sim_lane_admit(sim_lane_t *lane, uint8_t id)
{
    SIM_REQUIRE(!lane->is_closing);
    if (lane->is_connected && lane->failure != UCS_OK && sim_chance(512)) {
        return lane->failure;
    }
    if (!lane->is_connected || lane->failure != UCS_OK || sim_lane_is_full(lane) ||
        (sim_settings.refused_ids & UCS_BIT(id)) || sim_chance(sim_settings.refuse)) {
        lane->refused_ids |= UCS_BIT(id);
        return UCS_ERR_NO_RESOURCE;
    }
    return sim_lane_roll_fault(lane);
}

static ucs_status_t sim_finish_now(uct_completion_t *comp)
{
    if (comp == NULL || !sim_chance(sim_settings.done_inline)) {
        return UCS_OK;
    }
    SIM_REQUIRE(comp->count > 0);
    uct_completion_done(comp, UCS_OK);
    return UCS_INPROGRESS;
}

static void sim_packet_post(sim_lane_t *lane, sim_packet_t *packet)
{
    sim_counts.sent[packet->id]++;
    ucs_list_add_tail(&lane->other->packets, &packet->link);
    lane->other->num_packets++;
    sim_lane_wake(lane->other);
}

static ucs_status_t sim_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
{
    sim_lane_t *lane    = (sim_lane_t *)base;
    size_t length       = message->header_length + message->length;
    ucs_status_t status = sim_lane_admit(lane, message->id);

    SIM_REQUIRE(length <= base->max_message && message->header_length <= UCT_MAX_HEADER);
    SIM_REQUIRE(comp != NULL || message->pack == NULL);
    if (status != UCS_OK) {
        return status;
    }
    bool defers =
        comp != NULL && (!ucs_list_is_empty(&lane->sends) || sim_chance(sim_settings.defer));
    sim_packet_t *packet = malloc(sizeof(*packet) + length);
    sim_op_t *op         = defers ? malloc(sizeof(*op)) : NULL;
    if (packet == NULL || (defers && op == NULL)) {
        free(packet);
        free(op);
        return sim_lane_break(lane, UCS_ERR_NO_MEMORY);
    }
    uct_message_t part    = *message;
    bool lends            = defers && message->pack == NULL && message->length > 0;
    part.length           = lends ? 0 : part.length;
    *packet               = (sim_packet_t){.is_lent = lends, .id = message->id};
    packet->length        = uct_message_write(&part, packet->data) + (lends ? message->length : 0);
    packet->header_length = message->header_length;
    sim_packet_post(lane, packet);
    if (!defers) {
        return sim_finish_now(comp);
    }
    *op = (sim_op_t){.comp = comp, .packet = lends ? packet : NULL, .payload = message->payload};
    ucs_list_add_tail(&lane->sends, &op->link);
    return UCS_INPROGRESS;
}

static bool sim_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                       size_t length)
{
    sim_lane_t *lane      = (sim_lane_t *)base;
    uct_message_t message = {id, 0, sizeof(header), &header, payload, length, NULL};

    SIM_REQUIRE(length <= base->max_inject && !lane->is_closing);
    if (lane->failure != UCS_OK || !ucs_list_is_empty(&lane->sends) || sim_lane_is_full(lane) ||
        (sim_settings.refused_ids & UCS_BIT(id)) || sim_chance(sim_settings.refuse)) {
        return false;
    }
    sim_packet_t *packet = malloc(sizeof(*packet) + sizeof(header) + length);
    if (packet != NULL) {
        *packet        = (sim_packet_t){.id = id, .header_length = sizeof(header)};
        packet->length = uct_message_write(&message, packet->data);
        sim_packet_post(lane, packet);
    }
    return packet != NULL;
}

static ucs_status_t sim_flush(uct_lane_t *base, uct_completion_t *comp)
{
    sim_lane_t *lane = (sim_lane_t *)base;

    if (lane->failure != UCS_OK || ucs_list_is_empty(&lane->sends)) {
        return lane->failure;
    }
    sim_op_t *op = calloc(1, sizeof(*op));
    if (op == NULL) {
        return sim_lane_break(lane, UCS_ERR_NO_MEMORY);
    }
    op->comp = comp;
    ucs_list_add_tail(&lane->sends, &op->link);
    return UCS_INPROGRESS;
}

static bool sim_key_allows(const uct_rma_t *rma, unsigned access)
{
    ucs_list_for_each(sim_mem_t, mem, &sim_regions, link) {
        if (mem->super.key == rma->remote.key) {
            return (mem->access & access) && ucs_range_contains(mem->super.address, mem->length,
                                                                rma->remote.address, rma->length);
        }
    }
    return rma->remote.key == SIM_LOAN_KEY;
}

static ucs_status_t sim_rma_run(sim_lane_t *lane, const uct_rma_t *rma, bool is_put)
{
    void *remote = (void *)rma->remote.address;

    if (lane->other == NULL) {
        return UCS_ERR_CONNECTION_RESET;
    }
    if (sim_chance(sim_settings.unsupported)) {
        return UCS_ERR_UNSUPPORTED;
    }
    if (!sim_key_allows(rma, is_put ? UCT_ACCESS_WRITE : UCT_ACCESS_READ)) {
        return sim_lane_break(lane, UCS_ERR_INVALID_ADDR);
    }
    memmove(is_put ? remote : rma->buffer, is_put ? rma->buffer : remote, rma->length);
    return sim_lane_roll_fault(lane);
}

static ucs_status_t sim_rma(sim_lane_t *lane, const uct_rma_t *rma, bool is_put,
                            uct_completion_t *comp)
{
    ucs_status_t status = sim_lane_admit(lane, SIM_ID_RMA);

    SIM_REQUIRE(rma->length > 0 && rma->length <= lane->super.max_rma);
    if (status != UCS_OK) {
        return status;
    }
    sim_counts.sent[SIM_ID_RMA]++;
    if (!sim_lane_is_among(lane, sim_settings.held_rma) && !sim_chance(sim_settings.defer)) {
        status = sim_rma_run(lane, rma, is_put);
        return status == UCS_OK ? sim_finish_now(comp) : status;
    }
    sim_op_t *op = malloc(sizeof(*op));
    if (op == NULL) {
        return UCS_ERR_UNSUPPORTED;
    }
    *op = (sim_op_t){.comp = comp, .rma = *rma, .is_put = is_put};
    (sim_chance(512) ? ucs_list_add_head : ucs_list_add_tail)(&lane->rmas, &op->link);
    sim_counts.rma_in_flight++;
    return UCS_INPROGRESS;
}

static ucs_status_t sim_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return sim_rma((sim_lane_t *)lane, rma, false, comp);
}

static ucs_status_t sim_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return sim_rma((sim_lane_t *)lane, rma, true, comp);
}

static ucs_status_t sim_mem_create(void *address, size_t length, unsigned access, uint64_t key,
                                   uct_mem_t **mem_p)
{
    sim_mem_t *mem = sim_chance(sim_settings.unsupported) ? NULL : malloc(sizeof(*mem));

    if (mem == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *mem = (sim_mem_t){{(uintptr_t)address, key}, .length = length, .access = access};
    ucs_list_init(&mem->link);
    if (key != SIM_LOAN_KEY) {
        ucs_list_add_tail(&sim_regions, &mem->link);
    }
    sim_counts.loans++;
    *mem_p = &mem->super;
    return UCS_OK;
}

static ucs_status_t sim_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                                uct_mem_t **mem_p)
{
    return sim_mem_create(address, length, access, sim_random() | 2, mem_p);
}

static void sim_mem_dereg(uct_domain_t *domain, uct_mem_t *mem)
{
    ucs_list_del(&((sim_mem_t *)mem)->link);
    sim_counts.loans--;
    free(mem);
}

static ucs_status_t sim_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                             uct_mem_t **mem_p)
{
    ucs_status_t status = sim_mem_create(address, length, access, SIM_LOAN_KEY, mem_p);

    ((sim_lane_t *)lane)->loans += status == UCS_OK;
    return status;
}

static void sim_take_back(uct_lane_t *base, uct_mem_t *mem)
{
    sim_lane_t *lane = (sim_lane_t *)base;

    SIM_REQUIRE(lane->loans > 0);
    lane->loans--;
    sim_mem_dereg(NULL, mem);
}

static sim_lane_t *sim_lane_create(sim_iface_t *iface, const uct_lane_key_t *key)
{
    sim_lane_t *lane = calloc(1, sizeof(*lane));

    if (lane != NULL) {
        uct_lane_init(&lane->super, &iface->super, key);
        lane->super.max_message = sim_settings.max_message;
        lane->super.max_inject  = sim_settings.max_inject;
        lane->super.max_rma     = sim_settings.max_rma;
        ucs_list_init(&lane->packets);
        ucs_list_init(&lane->sends);
        ucs_list_init(&lane->rmas);
        ucs_list_add_tail(&iface->lanes, &lane->link);
        sim_counts.lanes++;
        sim_lane_wake(lane);
    }
    return lane;
}

static sim_iface_t *sim_find_iface(const sim_iface_t *from, const uct_peer_t *peer)
{
    ucs_list_for_each(sim_iface_t, iface, &sim_ifaces, link) {
        const uct_worker_t *worker = iface->super.worker;
        if (worker->id == peer->worker_id && worker->secret == peer->secret &&
            iface->device == from->device &&
            !(sim_settings.unreachable_devices & UCS_BIT(from->device))) {
            return iface;
        }
    }
    return NULL;
}

static void sim_lane_connect(sim_lane_t *lane)
{
    lane->is_connected = true;
    if (lane->other != NULL) {
        lane->super.caps           = sim_settings.caps;
        lane->super.peer_domain_id = lane->other->super.iface->domain->id;
    }
}

static ucs_status_t sim_lane_open(uct_iface_t *base, const uct_peer_t *peer, uint64_t channel,
                                  uint8_t path, uct_lane_t **lane_p)
{
    sim_iface_t *iface     = (sim_iface_t *)base;
    sim_iface_t *remote    = sim_find_iface(iface, peer);
    uct_lane_key_t key     = uct_lane_key(peer, channel, path);
    uct_lane_key_t reverse = {base->worker->id, channel, base->index, path};

    ucs_list_for_each(sim_lane_t, offered, &iface->lanes, link) {
        if (offered->is_offered && uct_lane_key_equal(&offered->super.key, &key)) {
            offered->is_offered = false;
            *lane_p             = &offered->super;
            return UCS_OK;
        }
    }
    sim_lane_t *lane = sim_lane_create(iface, &key);
    if (lane == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *lane_p     = &lane->super;
    lane->other = remote == iface ? lane : remote ? sim_lane_create(remote, &reverse) : NULL;
    if (lane->other == NULL) {
        lane->failure = UCS_ERR_UNREACHABLE;
        return UCS_OK;
    }
    if (lane->other != lane) {
        lane->other->other      = lane;
        lane->other->is_offered = true;
        sim_lane_connect(lane->other);
    }
    if (!sim_chance(sim_settings.delay)) {
        sim_lane_connect(lane);
    }
    return UCS_OK;
}

static void sim_lane_close(uct_lane_t *base)
{
    sim_lane_t *lane = (sim_lane_t *)base;

    SIM_REQUIRE(!lane->is_closing);
    lane->is_closing = true;
}

/* A stream that lacks a message is of no use from there on. */
static void sim_lane_cut_stream(sim_lane_t *lane)
{
    bool is_cut = false;

    ucs_list_for_each(sim_packet_t, packet, &lane->packets, link) {
        if ((is_cut |= packet->is_lent)) {
            ucs_list_del(&packet->link);
            lane->num_packets--;
            free(packet);
        }
    }
}

static void sim_lane_free(sim_lane_t *lane)
{
    SIM_REQUIRE(lane->loans == 0);
    if (lane->other != NULL && lane->other != lane) {
        sim_lane_cut_stream(lane->other);
        ucs_list_for_each(sim_op_t, op, &lane->other->sends, link) {
            op->packet = NULL;
        }
        lane->other->is_connected = true;
        lane->other->other        = NULL;
        sim_lane_break(lane->other, UCS_ERR_CONNECTION_RESET);
    }
    sim_counts.rma_in_flight -= (unsigned)ucs_list_length(&lane->rmas);
    ucs_list_splice_tail(&lane->sends, &lane->rmas);
    ucs_list_for_each(sim_op_t, op, &lane->sends, link) {
        free(op);
    }
    ucs_list_for_each(sim_packet_t, packet, &lane->packets, link) {
        free(packet);
    }
    ucs_list_del(&lane->link);
    sim_counts.lanes--;
    free(lane);
}

static void sim_op_end(sim_op_t *op, ucs_status_t status)
{
    uct_completion_t *comp = op->comp;

    SIM_REQUIRE(comp->count > 0);
    ucs_list_del(&op->link);
    free(op);
    uct_completion_done(comp, status);
}

static void sim_step_send(sim_lane_t *lane)
{
    sim_op_t *op         = ucs_list_first(&lane->sends, sim_op_t, link);
    sim_packet_t *packet = op->packet;
    ucs_status_t status  = lane->is_closing && sim_chance(512)
                               ? sim_lane_break(lane, UCS_ERR_CANCELED)
                               : lane->failure;

    if (packet != NULL && status == UCS_OK) {
        memcpy(packet->data + packet->header_length, op->payload,
               packet->length - packet->header_length);
        packet->is_lent = false;
        sim_lane_wake(lane->other);
    }
    sim_op_end(op, status);
}

static void sim_step_rma(sim_lane_t *lane)
{
    sim_op_t *op = ucs_list_first(&lane->rmas, sim_op_t, link);

    sim_counts.rma_in_flight--;
    sim_op_end(op, sim_rma_run(lane, &op->rma, op->is_put));
}

static void sim_step_receive(sim_lane_t *lane)
{
    const uct_worker_t *worker = lane->super.iface->worker;
    sim_packet_t *packet       = ucs_list_first(&lane->packets, sim_packet_t, link);
    size_t payload             = packet->length - packet->header_length;

    if (sim_settings.places && !packet->is_asked && payload > 0) {
        packet->is_asked = true;
        packet->place    = worker->upcalls->place(&lane->super, packet->id, packet->data,
                                                  packet->header_length, payload);
        return;
    }
    ucs_list_del(&packet->link);
    lane->num_packets--;
    sim_lane_wake(lane->other);
    if (packet->place != NULL) {
        memcpy(packet->place, packet->data + packet->header_length, payload);
        worker->upcalls->placed(&lane->super);
    } else {
        worker->handlers[packet->id](&lane->super, packet->data, packet->length);
    }
    free(packet);
}

static void sim_step_accept(sim_lane_t *lane)
{
    lane->is_offered = false;
    lane->super.iface->worker->upcalls->accepted(&lane->super);
}

static void sim_step_writable(sim_lane_t *lane)
{
    lane->refused_ids = 0;
    lane->super.iface->worker->upcalls->writable(&lane->super);
}

static void sim_step_fail(sim_lane_t *lane)
{
    lane->is_reported = true;
    lane->super.iface->worker->upcalls->failed(&lane->super, lane->failure);
}

static void sim_step_closed(sim_lane_t *lane)
{
    lane->super.iface->worker->upcalls->closed(&lane->super);
    sim_lane_free(lane);
}

typedef void (*sim_step_t)(sim_lane_t *lane);

/* One of the things that may happen to the lane next, or NULL. */
static sim_step_t sim_lane_next_step(const sim_lane_t *lane)
{
    bool is_open = !lane->is_closing && !lane->is_reported;
    sim_step_t steps[5];
    unsigned count = 0;

    if (lane->is_offered) {
        return sim_step_accept;
    }
    if (is_open && !lane->is_connected && lane->failure == UCS_OK) {
        return sim_lane_connect;
    }
    if (is_open && !ucs_list_is_empty(&lane->packets) &&
        !ucs_list_first(&lane->packets, sim_packet_t, link)->is_lent) {
        steps[count++] = sim_step_receive;
    } else if (is_open && lane->failure != UCS_OK) {
        steps[count++] = sim_step_fail;
    }
    if (!ucs_list_is_empty(&lane->sends)) {
        steps[count++] = sim_step_send;
    }
    if (!ucs_list_is_empty(&lane->rmas) && !sim_lane_is_among(lane, sim_settings.held_rma)) {
        steps[count++] = sim_step_rma;
    }
    if (is_open && lane->failure == UCS_OK && !sim_lane_is_full(lane) &&
        (lane->refused_ids & ~sim_settings.refused_ids)) {
        steps[count++] = sim_step_writable;
    }
    if (lane->is_closing && ucs_list_is_empty(&lane->sends) && ucs_list_is_empty(&lane->rmas) &&
        !sim_lane_is_among(lane, sim_settings.held_close)) {
        steps[count++] = sim_step_closed;
    }
    return count == 0 ? NULL : steps[count == 1 ? 0 : sim_below(count)];
}

/* A delayed step counts as an event, so 0 means that nothing is left to do. */
static unsigned sim_progress(uct_poller_t *poller)
{
    unsigned count = 0;

    ucs_list_for_each(sim_lane_t, lane, &((sim_iface_t *)poller)->lanes, link) {
        sim_step_t step = NULL;
        for (unsigned i = 0; i < 8 && step != sim_step_closed; i++) {
            step = sim_lane_next_step(lane);
            count += step != NULL;
            if (step == NULL || sim_chance(sim_settings.delay)) {
                break;
            }
            step(lane);
        }
    }
    return count;
}

static ucs_status_t sim_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    sim_iface_t *iface = (sim_iface_t *)poller;
    eventfd_t events;

    eventfd_read(iface->wake_fd, &events);
    ucs_list_for_each(sim_lane_t, lane, &iface->lanes, link) {
        if (sim_lane_next_step(lane) != NULL) {
            return UCS_ERR_BUSY;
        }
    }
    return UCS_OK;
}

static unsigned sim_reachable(const uct_iface_t *iface, const uct_peer_t *peer, const char **why)
{
    *why = "it is on the other simulated network";
    return peer->address_length == 1 && *(const uint8_t *)peer->address == iface->address[0];
}

static void sim_iface_close(uct_iface_t *base)
{
    sim_iface_t *iface = (sim_iface_t *)base;

    ucs_list_for_each(sim_lane_t, lane, &iface->lanes, link) {
        sim_lane_free(lane);
    }
    if (iface->wake_fd >= 0) {
        close(iface->wake_fd);
    }
    ucs_list_del(&iface->link);
    free(iface);
}

static ucs_status_t sim_iface_open(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                                   uct_iface_t **iface_p)
{
    sim_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_iface_init(&iface->super, domain, worker, index);
    iface->device = iface->super.address[0] = ((sim_domain_t *)domain)->device;
    iface->super.address_length             = 1;
    iface->super.rndv_threshold             = sim_settings.rndv_threshold;
    iface->super.rma_threshold              = sim_settings.rma_threshold;
    iface->super.latency                    = 1e-6;
    iface->super.bandwidth                  = 1e9;
    iface->wake_fd = worker->wakeup ? eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC) : -1;
    SIM_REQUIRE(uct_worker_watch_fd(worker, iface->wake_fd) == UCS_OK);
    ucs_list_init(&iface->lanes);
    ucs_list_add_tail(&sim_ifaces, &iface->link);
    uct_poller_activate(&iface->super.poller);
    *iface_p = &iface->super;
    return UCS_OK;
}

static ucs_status_t sim_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                     uct_domain_list_t *list)
{
    ucs_status_t status = UCS_OK;

    for (uint8_t i = 0; i < SIM_DEVICES && status == UCS_OK; i++) {
        uct_resource_t resource = {"sim", {'s', 'i', 'm', (char)('0' + i)}};
        if (!uct_selection_has_transport(selection, "sim") ||
            !uct_selection_has_device(selection, UCT_DEVICE_NET, resource.device)) {
            continue;
        }
        sim_domain_t *domain = malloc(sizeof(*domain));
        if (domain == NULL) {
            return UCS_ERR_NO_MEMORY;
        }
        uct_domain_init(&domain->super, &sim_transport);
        domain->resource            = resource;
        domain->device              = i;
        domain->super.resources     = &domain->resource;
        domain->super.num_resources = 1;
        status                      = uct_domain_append(list, &domain->super);
    }
    return status;
}

static void sim_domain_close(uct_domain_t *domain)
{
    free(domain);
}

static const uct_transport_t sim_transport = {
    .name         = "sim",
    .wire_id      = UCT_WIRE_ID_FIRST_EXTERNAL,
    .is_network   = true,
    .domains_open = sim_domains_open,
    .domain_close = sim_domain_close,
    .iface_open   = sim_iface_open,
    .iface_close  = sim_iface_close,
    .reachable    = sim_reachable,
    .poller       = {.progress = sim_progress, .arm = sim_arm},
    .lane_open    = sim_lane_open,
    .lane_close   = sim_lane_close,
    .send         = sim_send,
    .inject       = sim_inject,
    .flush        = sim_flush,
    .get          = sim_get,
    .put          = sim_put,
    .lend         = sim_lend,
    .take_back    = sim_take_back,
    .mem_reg      = sim_mem_reg,
    .mem_dereg    = sim_mem_dereg,
};

void sim_reset(uint64_t seed)
{
    SIM_REQUIRE(uct_transport_register(&sim_transport) == UCS_OK);
    sim_state    = ucs_mix64(seed);
    sim_settings = (sim_settings_t){
        .max_message    = 8 * UCS_KIB,
        .max_inject     = 64,
        .max_rma        = 64 * UCS_KIB,
        .rndv_threshold = 16 * UCS_KIB,
        .rma_threshold  = UCS_KIB,
        .caps           = UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT,
        .queue_depth    = 16,
    };
    sim_counts = (sim_counts_t){.lanes = sim_counts.lanes, .loans = sim_counts.loans};
}
