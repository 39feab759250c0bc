/* The inside of the sim transport. */
#ifndef TEST_SIM_LANE_H
#define TEST_SIM_LANE_H

#include "transport.h"

#include <ucs/datastruct/list.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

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
    bool is_stuck; /* on a silent link */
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
    uint8_t id;
    char copy[]; /* of a put that has no completion */
} sim_op_t;

typedef struct sim_lane {
    uct_lane_t super;
    ucs_list_t link;
    struct sim_lane *other; /* NULL once that end is destroyed */
    bool is_offered;        /* the peer opened it, and `accepted` is yet to come */
    bool is_connected;
    bool is_reported;
    bool is_closing;
    bool has_refused_put;
    ucs_status_t failure;
    ucs_status_t end_to_hear; /* what the other end's death will tell, once the link carries it */
    uint32_t refused_ids;
    unsigned loans;
    unsigned num_packets;
    ucs_list_t packets; /* to be delivered here */
    ucs_list_t sends;   /* these complete in order */
    ucs_list_t rmas;
    ucs_list_t late_writes; /* that the other end has given up for lost */
} sim_lane_t;

extern unsigned sim_silent_devices;

typedef struct {
    uct_mem_t super;
    ucs_list_t link;
    size_t length;
    unsigned access;
} sim_mem_t;

static inline sim_iface_t *sim_lane_iface(const sim_lane_t *lane)
{
    return (sim_iface_t *)lane->super.iface;
}

static inline bool sim_lane_is_among(const sim_lane_t *lane, unsigned devices)
{
    return devices & UCS_BIT(sim_lane_iface(lane)->device);
}

static inline bool sim_lane_is_silent(const sim_lane_t *lane)
{
    return sim_lane_is_among(lane, sim_silent_devices) && lane->other != lane;
}

static inline void sim_lane_wake(const sim_lane_t *lane)
{
    if (lane != NULL && sim_lane_iface(lane)->wake_fd >= 0) {
        eventfd_write(sim_lane_iface(lane)->wake_fd, 1);
    }
}

static inline ucs_status_t sim_lane_break(sim_lane_t *lane, ucs_status_t status)
{
    lane->failure = lane->failure == UCS_OK ? status : lane->failure;
    sim_lane_wake(lane);
    return status;
}

static inline bool sim_lane_is_full(const sim_lane_t *lane)
{
    return lane->other != NULL && lane->other->num_packets >= sim_settings.queue_depth;
}

/* post.c */
ucs_status_t sim_send(uct_lane_t *base, const uct_message_t *message, uct_completion_t *comp);
bool sim_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload, size_t length);
ucs_status_t sim_flush(uct_lane_t *base, uct_completion_t *comp);
ucs_status_t sim_rma_run(sim_lane_t *lane, const uct_rma_t *rma, bool is_put);
ucs_status_t sim_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
ucs_status_t sim_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp);
bool sim_put_inject(uct_lane_t *base, const void *payload, size_t length, uct_mem_t remote);
ucs_status_t sim_settle(uct_lane_t *base, uct_completion_t *comp);
bool sim_key_allows(const uct_rma_t *rma, unsigned access);
/* A put with a copy of its bytes, or NULL. */
sim_op_t *sim_copy_put(const void *payload, size_t length, uct_mem_t remote);
ucs_status_t sim_mem_reg(uct_domain_t *domain, void *address, size_t length, unsigned access,
                         uct_mem_t **mem_p);
void sim_mem_dereg(uct_domain_t *domain, uct_mem_t *mem);
ucs_status_t sim_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                      uct_mem_t **mem_p);
void sim_take_back(uct_lane_t *base, uct_mem_t *mem);

#endif
