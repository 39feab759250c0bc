/* Simulated lanes: how they open, make progress and end. */
#include "lane.h"

#include <ucp/base/worker.h>
#include <ucs/sys/hashing.h>

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

sim_settings_t sim_settings;
sim_counts_t sim_counts;
unsigned sim_silent_devices;

static const uct_transport_t sim_transport;
static uint64_t sim_state;
static ucs_list_t sim_ifaces = {&sim_ifaces, &sim_ifaces};

uint64_t sim_random(void)
{
    return ucs_mix64(sim_state += 0x9e3779b97f4a7c15);
}

void sim_break_lanes(ucp_worker_h worker, unsigned devices)
{
    ucs_list_for_each(sim_iface_t, iface, &sim_ifaces, link) {
        ucs_list_for_each(sim_lane_t, lane, &iface->lanes, link) {
            if (iface->super.worker == &worker->uct && sim_lane_is_among(lane, devices)) {
                sim_lane_break(lane, UCS_ERR_ENDPOINT_TIMEOUT);
            }
        }
    }
}

void sim_cut_links(unsigned devices)
{
    sim_silent_devices = devices;
    ucs_list_for_each(sim_iface_t, iface, &sim_ifaces, link) {
        ucs_list_for_each(sim_lane_t, lane, &iface->lanes, link) {
            ucs_list_for_each(sim_packet_t, packet, &lane->packets, link) {

                packet->is_stuck =
                    sim_lane_is_silent(lane) && (packet->is_stuck || packet->is_lent);
            }
            sim_lane_wake(lane);
        }
    }
}

bool sim_deliver(ucp_worker_h worker, uint8_t id, const void *data, size_t header_length,
                 size_t length)
{
    ucs_list_for_each(sim_iface_t, iface, &sim_ifaces, link) {
        ucs_list_for_each(sim_lane_t, lane, &iface->lanes, link) {
            sim_packet_t *packet = NULL;
            if (iface->super.worker == &worker->uct && !lane->is_closing &&
                (packet = malloc(sizeof(*packet) + length)) != NULL) {
                *packet =
                    (sim_packet_t){.id = id, .header_length = header_length, .length = length};
                memcpy(packet->data, data, length);
                ucs_list_add_tail(&lane->packets, &packet->link);
                lane->num_packets++;
                return true;
            }
        }
    }
    return false;
}

static void sim_trace(const sim_lane_t *lane, const char *event, int number)
{
    if (sim_settings.is_traced) {
        printf("    lane %02x to %02x, channel %" PRIx64 " on sim%u: %s %d\n",
               (uint8_t)lane->super.iface->worker->id, (uint8_t)lane->super.key.worker_id,
               lane->super.key.channel, sim_lane_iface(lane)->device, event, number);
    }
}

static sim_lane_t *sim_lane_create(sim_iface_t *iface, const uct_lane_key_t *key)
{
    sim_lane_t *lane = calloc(1, sizeof(*lane));

    if (lane != NULL) {
        uct_lane_init(&lane->super, &iface->super, key);
        lane->super.max_message    = sim_settings.has_small_second && iface->device == 1
                                         ? ucs_max(sim_settings.max_message / 3, UCT_MIN_MESSAGE)
                                         : sim_settings.max_message;
        lane->super.max_put_inject = sim_settings.max_put_inject;
        ucs_list_init(&lane->late_writes);
        lane->super.max_inject = sim_settings.max_inject;
        lane->super.max_rma    = sim_settings.max_rma;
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
            iface->device == from->device) {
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
    sim_iface_t *iface = (sim_iface_t *)base;
    bool is_cut_off =
        (sim_settings.unreachable_devices & UCS_BIT(iface->device)) ||
        ((sim_silent_devices & UCS_BIT(iface->device)) && peer->worker_id != base->worker->id);
    sim_iface_t *remote    = is_cut_off ? NULL : sim_find_iface(iface, peer);
    uct_lane_key_t key     = uct_lane_key(peer, channel, path);
    uct_lane_key_t reverse = {base->worker->id, channel, base->index, path};

    ucs_list_for_each(sim_lane_t, offered, &iface->lanes, link) {
        if (offered->is_offered && uct_lane_key_equal(&offered->super.key, &key)) {
            sim_trace(offered, "merges, with messages:", (int)offered->num_packets);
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
    sim_trace(lane, "opens, with other ends:", lane->other != NULL);
    if (lane->other == NULL) {
        lane->failure          = UCS_ERR_UNREACHABLE;
        lane->super.is_refused = !is_cut_off;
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
    sim_trace(lane, "closes, with status", lane->failure);
    lane->is_closing = true;
}

/* A stream that lacks a message is of no use from there on. */
static void sim_lane_cut_stream(sim_lane_t *lane)
{
    bool is_cut = false;

    ucs_list_for_each(sim_packet_t, packet, &lane->packets, link) {
        if ((is_cut |= packet->is_lent || packet->is_stuck)) {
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
        lane->other->end_to_hear  = UCS_ERR_CONNECTION_RESET;
        if (!sim_lane_is_silent(lane)) {
            sim_lane_break(lane->other, UCS_ERR_CONNECTION_RESET);
        }
    }
    sim_counts.rma_in_flight -= (unsigned)ucs_list_length(&lane->rmas);
    ucs_list_splice_tail(&lane->sends, &lane->rmas);
    ucs_list_splice_tail(&lane->sends, &lane->late_writes);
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

    SIM_REQUIRE(comp == NULL || comp->count > 0);
    ucs_list_del(&op->link);
    free(op);
    if (comp != NULL) {
        uct_completion_done(comp, status);
    }
}

static void sim_step_send(sim_lane_t *lane)
{
    sim_op_t *op         = ucs_list_first(&lane->sends, sim_op_t, link);
    sim_packet_t *packet = op->packet;
    ucs_status_t status  = lane->is_closing && (sim_lane_is_silent(lane) || sim_chance(512))
                               ? sim_lane_break(lane, UCS_ERR_CANCELED)
                               : lane->failure;

    if (packet != NULL && status == UCS_OK) {
        memcpy(packet->data + packet->header_length, op->payload,
               packet->length - packet->header_length);
        packet->is_lent = false;
        sim_lane_wake(lane->other);
    } else if (status == UCS_OK && lane->other == NULL) {
        status = sim_lane_break(lane, lane->end_to_hear);
    }
    sim_op_end(op, status);
}

/* A put that is given up on a silent link may still be somewhere in the network. */
static void sim_lose_rma(sim_lane_t *lane, const sim_op_t *op)
{
    sim_op_t *late = op->is_put && lane->other != NULL && !lane->other->is_offered
                         ? sim_copy_put(op->rma.buffer, op->rma.length, op->rma.remote)
                         : NULL;

    if (late != NULL) {
        ucs_list_add_tail(&lane->other->late_writes, &late->link);
    }
}

static void sim_step_late_write(sim_lane_t *lane)
{
    sim_op_t *op = ucs_list_first(&lane->late_writes, sim_op_t, link);

    sim_counts.late_writes++;
    if (sim_key_allows(&op->rma, UCT_ACCESS_WRITE)) {
        memcpy((void *)op->rma.remote.address, op->rma.buffer, op->rma.length);
    }
    sim_op_end(op, UCS_OK);
}

static void sim_step_rma(sim_lane_t *lane)
{
    sim_op_t *op = ucs_list_first(&lane->rmas, sim_op_t, link);
    ucs_status_t status;

    sim_counts.rma_in_flight--;
    if (sim_lane_is_silent(lane)) {
        sim_lose_rma(lane, op);
        status = sim_lane_break(lane, UCS_ERR_ENDPOINT_TIMEOUT);
    } else if (op->rma.length == 0) {
        status = lane->has_refused_put ? sim_lane_break(lane, UCS_ERR_CONNECTION_RESET) : UCS_OK;
    } else {
        while ((status = sim_rma_run(lane, &op->rma, op->is_put)) == UCS_ERR_UNSUPPORTED &&
               op->comp == NULL) {
        }
    }
    lane->has_refused_put |= op->comp == NULL && status != UCS_OK;
    sim_op_end(op, status);
}

static void sim_step_time_out(sim_lane_t *lane)
{
    sim_lane_break(lane, sim_lane_is_silent(lane) ? UCS_ERR_ENDPOINT_TIMEOUT : lane->end_to_hear);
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
    sim_trace(lane, "delivers id", packet->id);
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
    sim_trace(lane, "is accepted, with messages:", (int)lane->num_packets);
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
    sim_trace(lane, "fails, with status", lane->failure);
    lane->is_reported = true;
    lane->super.iface->worker->upcalls->failed(&lane->super, lane->failure);
}

static void sim_step_closed(sim_lane_t *lane)
{
    lane->super.iface->worker->upcalls->closed(&lane->super);
    sim_lane_free(lane);
}

/* A run's clock starts near 0, so past the outage's length any silence has lasted that long. */
static bool sim_lane_waits_on(const sim_lane_t *lane)
{
    return lane->super.patience == 0 &&
           (sim_settings.outage == 0 || lane->super.iface->worker->now < sim_settings.outage);
}

typedef void (*sim_step_t)(sim_lane_t *lane);

/* One of the things that may happen to the lane next, or NULL. */
static sim_step_t sim_lane_next_step(const sim_lane_t *lane)
{
    bool is_open   = !lane->is_closing && !lane->is_reported;
    bool is_silent = sim_lane_is_silent(lane);
    /* Without this, an operation on a silent link stays in flight. */
    bool may_end              = !is_silent || lane->is_closing || lane->failure != UCS_OK;
    const sim_packet_t *first = ucs_list_first(&lane->packets, sim_packet_t, link);
    sim_step_t steps[7];
    unsigned count = 0;

    if (lane->is_offered) {
        return sim_step_accept;
    }
    if (is_open && !lane->is_connected && lane->failure == UCS_OK) {
        return sim_lane_connect;
    }
    if (is_open && lane->failure == UCS_OK &&
        (is_silent ? !sim_lane_waits_on(lane) : lane->end_to_hear != UCS_OK)) {
        steps[count++] = sim_step_time_out;
    }
    /* It stays as late as it can: until its lane is about to be destroyed. */
    if (!ucs_list_is_empty(&lane->late_writes) && lane->is_closing) {
        steps[count++] = sim_step_late_write;
    }
    /* Of a message that is stuck, the header may have come. */
    if (is_open && !ucs_list_is_empty(&lane->packets) && !first->is_lent &&
        (!first->is_stuck ||
         (sim_settings.places && !first->is_asked && first->length > first->header_length))) {
        steps[count++] = sim_step_receive;
    } else if (is_open && lane->failure != UCS_OK) {
        steps[count++] = sim_step_fail;
    }
    if (may_end && !ucs_list_is_empty(&lane->sends) &&
        !(sim_settings.held_ids & UCS_BIT(ucs_list_first(&lane->sends, sim_op_t, link)->id))) {
        steps[count++] = sim_step_send;
    }
    if (may_end && !ucs_list_is_empty(&lane->rmas) &&
        !sim_lane_is_among(lane, sim_settings.held_rma)) {
        steps[count++] = sim_step_rma;
    }
    if (is_open && lane->failure == UCS_OK && lane->other != NULL && !sim_lane_is_full(lane) &&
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
    iface->super.outage                     = sim_settings.outage;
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
    .put_inject   = sim_put_inject,
    .settle       = sim_settle,
    .lend         = sim_lend,
    .take_back    = sim_take_back,
    .mem_reg      = sim_mem_reg,
    .mem_dereg    = sim_mem_dereg,
};

void sim_reset(uint64_t seed)
{
    SIM_REQUIRE(uct_transport_register(&sim_transport) == UCS_OK);
    sim_state          = ucs_mix64(seed);
    sim_silent_devices = 0;
    sim_settings       = (sim_settings_t){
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
