/* A transport between the workers of one thread, whose every choice is a setting or comes from a
 * seed. It touches buffers as late as the contract in uct.h allows, and like an RDMA adapter it
 * keeps a lent buffer open to the peer until the lane is destroyed. Select it with UCX_TLS=sim. */
#ifndef TEST_SIM_TRANSPORT_H
#define TEST_SIM_TRANSPORT_H

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

BEGIN_C_DECLS

#define SIM_DEVICES     2 /* sim0 and sim1; each reaches only its namesake */
#define SIM_ALL_DEVICES ((1u << SIM_DEVICES) - 1)
#define SIM_ID_RMA      31 /* stands for get and put among the message ids */

typedef struct {
    /* Read when an iface or a lane is made. */
    uint32_t max_message;
    uint32_t max_inject;
    size_t max_rma;
    size_t rndv_threshold;
    size_t rma_threshold;
    unsigned caps;
    unsigned unreachable_devices; /* a bit each */

    uint32_t max_put_inject;
    bool has_small_second; /* sim1 takes shorter messages than sim0 */
    ucs_time_t outage;

    unsigned queue_depth; /* undelivered messages of a lane */
    bool is_traced;
    bool places; /* asks where payloads should land */

    /* Chances, out of 1024. */
    unsigned refuse;      /* UCS_ERR_NO_RESOURCE */
    unsigned defer;       /* UCS_INPROGRESS */
    unsigned done_inline; /* UCS_INPROGRESS, with the completion already in */
    unsigned delay;       /* of each step of progress */
    unsigned unsupported; /* a registration, a get or a put */
    unsigned fault;       /* an operation breaks its lane */

    /* For tests that force one interleaving. Nothing wakes a sleeper when these change. */
    uint32_t refused_ids; /* a bit per message id */
    uint32_t held_ids;    /* sends of these stay in flight */
    unsigned held_rma;    /* a bit per device: gets and puts stay in flight */
    unsigned held_close;  /* a bit per device: `closed` does not come */
} sim_settings_t;

typedef struct {
    unsigned lanes;
    unsigned loans; /* with registrations */
    unsigned rma_in_flight;
    unsigned faults;
    unsigned late_writes;
    unsigned sent[UCT_MESSAGE_IDS];
} sim_counts_t;

extern sim_settings_t sim_settings;
extern sim_counts_t sim_counts;

/* Registers the transport, and restores the settings of a lane that never surprises. */
void sim_reset(uint64_t seed);

uint64_t sim_random(void);

UCS_INLINE size_t sim_below(size_t bound)
{
    return (size_t)(sim_random() % bound);
}

UCS_INLINE bool sim_chance(unsigned out_of_1024)
{
    return out_of_1024 != 0 && sim_below(1024) < out_of_1024;
}

/* Breaks a worker's lanes on these devices, as a pulled cable would. */
void sim_break_lanes(ucp_worker_h worker, unsigned devices);

/* Silences the links of these devices, and restores the others. Nothing crosses a silent link, and
 * only a lane with a patience ever fails of it, each end in its own time. */
void sim_cut_links(unsigned devices);

/* Hands a worker a message as if it came over its oldest open lane. False if it has none. */
bool sim_deliver(ucp_worker_h worker, uint8_t id, const void *data, size_t header_length,
                 size_t length);

END_C_DECLS

#endif
