/* What SRD and UD put on the wire. A message has its lane's number in the immediate, and a header.
 * A control packet has an immediate of 0. */
#ifndef UCT_IB_DGRAM_PACKETS_H_
#define UCT_IB_DGRAM_PACKETS_H_

#include <uct/ib/port.h>

#define UCT_DGRAM_VERSION        2
#define UCT_DGRAM_FIRST_SEQUENCE 0xffffff00 /* so that every test goes through the wrap */
#define UCT_DGRAM_SRD_HEADER     4
#define UCT_DGRAM_UD_HEADER      8
#define UCT_DGRAM_NOTE_SIZE      128

/* On UD, the immediate's flag asks for a STATUS at once. */
typedef struct {
    uint32_t sequence;
    uint32_t expected; /* UD only: acknowledges every message before it */
} uct_dgram_header_t;

typedef struct UCS_PACKED {
    uint8_t version;
    uint8_t caps; /* UCT_LANE_CAP_* */
    uint16_t max_packet;
    uint16_t family; /* of device; two families share no RDMA */
    uint32_t qp_number;
    uct_ib_locator_t port;
} uct_dgram_address_t;

/* Each of them but GONE describes its sender in full, so none needs another to have arrived. */
typedef enum {
    UCT_DGRAM_OPEN,
    UCT_DGRAM_PING, /* asks for a STATUS */
    UCT_DGRAM_STATUS,
    UCT_DGRAM_CLOSE,
    UCT_DGRAM_GONE /* answers any other, for a lane that is no more */
} uct_dgram_kind_t;

enum {
    UCT_DGRAM_FLAG_GAP  = UCS_BIT(0), /* messages after the expected one have come */
    UCT_DGRAM_FLAG_HOLD = UCS_BIT(1)  /* the worker is absent, and has enough to read */
};

/* Rails are numbered in rounds, and the end with the later round is right. */
typedef enum {
    UCT_DGRAM_RAIL_NONE, /* that round is over */
    UCT_DGRAM_RAIL_OFFERED,
    UCT_DGRAM_RAIL_CONNECTED,
    UCT_DGRAM_RAIL_READY,  /* both ends are connected */
    UCT_DGRAM_RAIL_LEAVING /* and has nothing under way */
} uct_dgram_rail_state_t;

typedef struct UCS_PACKED {
    uint16_t round;
    uint8_t state;
    uct_ib_rc_end_t end;
} uct_dgram_rail_report_t;

typedef struct UCS_PACKED {
    uct_dgram_address_t address;
    uint64_t worker_id;
    uint64_t secret;
    uint64_t your_secret;
    uint64_t domain_id;
    uint64_t channel;
    uint32_t sequence; /* of the next message */
    uint32_t expected;
    uint32_t number;
    uint32_t your_number; /* 0 if unknown */
    uint8_t iface_index;
    uint8_t path;
    uint8_t kind;
    uint8_t flags;
    uct_dgram_rail_report_t rail;
} uct_dgram_control_t;

static_assert(sizeof(uct_dgram_control_t) <= UCT_DGRAM_NOTE_SIZE, "a note holds it");

/* Of an EFA's completions. */
enum {
    UCT_SRD_ERROR_BAD_KEY   = 7,
    UCT_SRD_ERROR_ABORT     = 8,
    UCT_SRD_ERROR_NO_QP     = 9,
    UCT_SRD_ERROR_RNR       = 10,
    UCT_SRD_ERROR_SILENT    = 13,
    UCT_SRD_ERROR_NO_AH     = 14,
    UCT_SRD_ERROR_NO_ANSWER = 15
};

#endif
