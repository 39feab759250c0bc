/* Failover's messages. */
#ifndef UCP_FAILOVER_WIRE_H_
#define UCP_FAILOVER_WIRE_H_

#include <ucp/base/wire.h>

/* Added to the id of a message that is counted, and kept until it is acknowledged. */
#define UCP_MSG_COUNTED 16

_Static_assert(UCP_MSG_COUNT == 15, "inbox.c has a handler for each counted id");

/* The first byte of a UCP_MSG_FAILOVER. Counted, that id is the sender's worker address. */
enum {
    UCP_FAILOVER_RESUME,
    UCP_FAILOVER_ACK,
    UCP_FAILOVER_PART
};

/* The first on each main lane. The counted messages behind it start again from number `first`. */
typedef struct {
    uint8_t kind;
    uint8_t has_gap; /* uncounted messages came before, and may be lost with their lane */
    uint16_t serial;
    uint16_t epoch; /* of the lane */
    uint64_t token; /* tells this end from any other */
    uint64_t first;
} UCP_WIRE ucp_wire_resume_t;

typedef struct {
    uint8_t kind;
    uint64_t received;
} UCP_WIRE ucp_wire_ack_t;

/* The next bytes of a counted message that is too long for this lane. */
typedef struct {
    uint8_t kind;
    uint8_t id;
    uint32_t length; /* of the whole */
} UCP_WIRE ucp_wire_part_t;

#endif
