/* What TCP puts in a worker's address and on a socket.
 *
 * A connection starts with a greeting one way and an answer the other, and then carries frames.
 * Nobody waits for the answer before sending. */
#ifndef UCT_TCP_WIRE_H_
#define UCT_TCP_WIRE_H_

#include <uct/api/uct.h>

#define UCT_TCP_MAGIC       0x4354574cu /* "LWTC" */
#define UCT_TCP_VERSION     3
#define UCT_TCP_MAX_MESSAGE (4 * UCS_MIB + UCT_MAX_HEADER)

/* Only as much of `ip` as the family needs is sent. */
typedef struct {
    uint8_t version;
    uint16_t port;
    uint8_t slowness; /* of the link: each step is a quarter of the speed */
    uint32_t net_namespace;
    uint8_t ip[16];
} UCS_PACKED uct_tcp_address_t;

enum {
    UCT_TCP_GREETS_AGAIN = UCS_BIT(0), /* an earlier socket of this lane broke, seemingly unheard */
    UCT_TCP_ANSWER_MOVED = UCS_BIT(1)  /* the answerer's stream began in a socket that it dialed */
};

/* An answer is the first 8 bytes of this. */
typedef struct {
    uint32_t magic;
    uint8_t version;
    uint8_t flags;
    uint8_t iface_index;
    uint8_t path;
    uint64_t worker_id;
    uint64_t secret; /* the listener's */
    uint64_t channel;
    uint64_t nonce; /* the same for each socket that a lane dials */
} uct_tcp_greeting_t;

#define UCT_TCP_ANSWER_SIZE offsetof(uct_tcp_greeting_t, worker_id)

enum {
    UCT_TCP_FRAME_EMPTY   = UCS_BIT(0), /* carries no message */
    UCT_TCP_FRAME_ACK_NOW = UCS_BIT(1), /* the sender waits for the kernel's acknowledgment */
    UCT_TCP_FRAME_FLAGS   = UCT_TCP_FRAME_EMPTY | UCT_TCP_FRAME_ACK_NOW
};

typedef struct {
    uint32_t length; /* of the header and the payload */
    uint8_t id;
    uint8_t header_length;
    uint16_t flags;
} uct_tcp_frame_t;

#endif
