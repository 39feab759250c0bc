/* The operations that the layer above posts on a simulated lane. */
#include "lane.h"

#include <string.h>

static ucs_list_t sim_regions = {&sim_regions, &sim_regions};

static ucs_status_t sim_lane_roll_fault(sim_lane_t *lane)
{
    if (!sim_chance(sim_settings.fault)) {
        return UCS_OK;
    }
    sim_counts.faults++;
    return sim_lane_break(lane, UCS_ERR_ENDPOINT_TIMEOUT);
}

static ucs_status_t sim_lane_admit(sim_lane_t *lane, uint8_t id)
{
    SIM_REQUIRE(!lane->is_closing);
    if (lane->is_connected && lane->failure != UCS_OK && sim_chance(512)) {
        return lane->failure;
    }
    if (!lane->is_connected || lane->failure != UCS_OK || lane->other == NULL ||
        sim_lane_is_full(lane) || (sim_settings.refused_ids & UCS_BIT(id)) ||
        sim_chance(sim_settings.refuse)) {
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
    packet->is_stuck = sim_lane_is_silent(lane);
    ucs_list_add_tail(&lane->other->packets, &packet->link);
    lane->other->num_packets++;
    sim_lane_wake(lane->other);
}

ucs_status_t sim_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp)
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
        comp != NULL && (!ucs_list_is_empty(&lane->sends) || sim_chance(sim_settings.defer) ||
                         (sim_settings.held_ids & UCS_BIT(message->id)));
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
    *op = (sim_op_t){.comp    = comp,
                     .packet  = lends ? packet : NULL,
                     .payload = message->payload,
                     .id      = message->id};
    ucs_list_add_tail(&lane->sends, &op->link);
    return UCS_INPROGRESS;
}

bool sim_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload, size_t length)
{
    sim_lane_t *lane      = (sim_lane_t *)base;
    uct_message_t message = {id, 0, sizeof(header), &header, payload, length, NULL};

    SIM_REQUIRE(length <= base->max_inject && !lane->is_closing);
    if (lane->failure != UCS_OK || lane->other == NULL || !ucs_list_is_empty(&lane->sends) ||
        sim_lane_is_full(lane) || (sim_settings.refused_ids & UCS_BIT(id)) ||
        sim_chance(sim_settings.refuse)) {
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

ucs_status_t sim_flush(uct_lane_t *base, uct_completion_t *comp)
{
    sim_lane_t *lane = (sim_lane_t *)base;

    if (lane->failure != UCS_OK || (ucs_list_is_empty(&lane->sends) && !sim_lane_is_silent(lane))) {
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

bool sim_key_allows(const uct_rma_t *rma, unsigned access)
{
    ucs_list_for_each(sim_mem_t, mem, &sim_regions, link) {
        if (mem->super.key == rma->remote.key) {
            return (mem->access & access) && ucs_range_contains(mem->super.address, mem->length,
                                                                rma->remote.address, rma->length);
        }
    }
    return rma->remote.key == SIM_LOAN_KEY;
}

ucs_status_t sim_rma_run(sim_lane_t *lane, const uct_rma_t *rma, bool is_put)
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
    if (!sim_lane_is_among(lane, sim_settings.held_rma) && !sim_lane_is_silent(lane) &&
        !sim_chance(sim_settings.defer)) {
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

ucs_status_t sim_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return sim_rma((sim_lane_t *)lane, rma, false, comp);
}

ucs_status_t sim_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return sim_rma((sim_lane_t *)lane, rma, true, comp);
}

sim_op_t *sim_copy_put(const void *payload, size_t length, uct_mem_t remote)
{
    sim_op_t *op = malloc(sizeof(*op) + length);

    if (op != NULL) {
        *op = (sim_op_t){.rma = {op->copy, length, remote}, .is_put = true};
        memcpy(op->copy, payload, length);
    }
    return op;
}

bool sim_put_inject(uct_lane_t *base, const void *payload, size_t length, uct_mem_t remote)
{
    sim_lane_t *lane = (sim_lane_t *)base;

    SIM_REQUIRE(length <= base->max_put_inject && !lane->is_closing);
    sim_op_t *op = lane->failure != UCS_OK || sim_chance(sim_settings.refuse)
                       ? NULL
                       : sim_copy_put(payload, length, remote);
    if (op != NULL) {
        ucs_list_add_head(&lane->rmas, &op->link);
        sim_counts.rma_in_flight++;
    }
    return op != NULL;
}

/* It waits behind the injected puts, each of which went in at the head. */
ucs_status_t sim_settle(uct_lane_t *base, uct_completion_t *comp)
{
    sim_lane_t *lane    = (sim_lane_t *)base;
    ucs_status_t status = sim_lane_admit(lane, SIM_ID_RMA);

    if (status != UCS_OK) {
        return status;
    }
    sim_op_t *op = calloc(1, sizeof(*op));
    if (op == NULL) {
        return sim_lane_break(lane, UCS_ERR_NO_MEMORY);
    }
    op->comp = comp;
    ucs_list_add_tail(&lane->rmas, &op->link);
    sim_counts.rma_in_flight++;
    return UCS_INPROGRESS;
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

ucs_status_t sim_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                         uct_mem_t **mem_p)
{
    return sim_mem_create(address, length, access, sim_random() | 2, mem_p);
}

void sim_mem_dereg(uct_domain_t *domain, uct_mem_t *mem)
{
    ucs_list_del(&((sim_mem_t *)mem)->link);
    sim_counts.loans--;
    free(mem);
}

ucs_status_t sim_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                      uct_mem_t **mem_p)
{
    ucs_status_t status = sim_mem_create(address, length, access, SIM_LOAN_KEY, mem_p);

    ((sim_lane_t *)lane)->loans += status == UCS_OK;
    return status;
}

void sim_take_back(uct_lane_t *base, uct_mem_t *mem)
{
    sim_lane_t *lane = (sim_lane_t *)base;

    SIM_REQUIRE(lane->loans > 0);
    lane->loans--;
    sim_mem_dereg(NULL, mem);
}
