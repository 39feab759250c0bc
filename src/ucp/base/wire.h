/* The protocol layer's messages. Fields are little-endian, like every supported machine. */
#ifndef UCP_BASE_WIRE_H_
#define UCP_BASE_WIRE_H_

#include <ucs/sys/compiler.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the wire format is little-endian"
#endif

#define UCP_WIRE_VERSION 3
#define UCP_MAX_RAILS    4

#define UCP_WIRE __attribute__((packed, may_alias))

typedef enum {
    UCP_MSG_NOTICE,    /* ucp_wire_notice_t */
    UCP_MSG_TAG,       /* the tag, a whole message */
    UCP_MSG_TAG_FIRST, /* ucp_wire_tag_first_t, the first bytes */
    UCP_MSG_TAG_RTS,   /* the tag, ucp_wire_offer_t */
    UCP_MSG_AM,        /* ucp_wire_am_t, the data or an offer, the user's header */
    UCP_MSG_AM_FIRST,  /* ucp_wire_am_first_t, the first of those bytes */
    UCP_MSG_MORE,      /* the next bytes of the last FIRST */
    UCP_MSG_STREAM,    /* 8 unused bytes, data */
    UCP_MSG_RTR,       /* the sender's request id, ucp_wire_offer_t */
    UCP_MSG_DATA,      /* ucp_wire_data_t, bytes of a rendezvous, a get or a fetch */
    UCP_MSG_DONE,      /* ucp_wire_done_t: ends the peer's request (ATS, ATP or a refusal) */
    UCP_MSG_PUT,       /* ucp_wire_target_t, data */
    UCP_MSG_GET,       /* ucp_wire_get_t */
    UCP_MSG_ATOMIC,    /* ucp_wire_atomic_t */
    UCP_MSG_FAILOVER,  /* see failover/wire.h, which also has the ids from 16 on */
    UCP_MSG_COUNT
} ucp_message_id_t;

enum {
    UCP_NOTICE_WATCHED  = UCS_BIT(0), /* this end handles peer failure */
    UCP_NOTICE_THROTTLE = UCS_BIT(1), /* keep tagged messages until they are asked for */
    UCP_NOTICE_CLOSED   = UCS_BIT(2), /* this end starts nothing more, and has nothing unfinished */
    UCP_NOTICE_LEAVING  = UCS_BIT(3)  /* this end is closing its lanes by its own will */
};

/* The state of one end of a connection: its first message, and sent again on any change. */
typedef struct {
    uint16_t version;
    uint8_t flags;
    int8_t write_status;    /* the last refusal of a write since the previous notice */
    uint32_t writes_done;   /* PUT and non-fetching ATOMIC messages, counted from the start */
    uint16_t serial;        /* tells this end from earlier ones on its channel */
    uint32_t era;           /* this end has no lane of an earlier one: see conn/rails.h */
    uint64_t stream_credit; /* how far the peer's stream may go, counted from the start */
} UCP_WIRE ucp_wire_notice_t;

typedef struct {
    uint64_t tag;
    uint64_t length : 63;
    uint64_t packed : 1; /* cut up by a generic datatype */
    uint64_t sync_id;    /* a request that wants a DONE on the match, or 0 */
} UCP_WIRE ucp_wire_tag_first_t;

typedef struct {
    uint64_t domain_id;
    uint64_t address;
    uint64_t key;
} UCP_WIRE ucp_wire_key_t;

enum {
    UCP_OFFER_PACKED   = UCS_BIT(0), /* in an RTS: as in ucp_wire_tag_first_t */
    UCP_OFFER_STRIPED  = UCS_BIT(1), /* DATA may take several lanes; a DONE then answers it */
    UCP_OFFER_CONFIRM  = UCS_BIT(2), /* in an RTS: the access outlasts the lanes; see rndv.h */
    UCP_OFFER_EXPORTED = UCS_BIT(3), /* in an RTS: device memory's address and export follow */
    UCP_OFFER_TAKEN    = UCS_BIT(4)  /* in an RTR: the data is here, and only a DONE is wanted */
};

#define UCP_WIRE_EXPORT_SIZE 114

/* One end's part in a rendezvous. Only `num_keys` keys are sent. */
typedef struct {
    uint64_t id;
    uint64_t length;
    uint32_t era; /* of the lanes that the keys were made for */
    uint8_t flags;
    uint8_t num_keys;
    ucp_wire_key_t keys[UCP_MAX_RAILS];
    char room[UCP_WIRE_EXPORT_SIZE]; /* an export lies right behind the last key */
} UCP_WIRE ucp_wire_offer_t;

enum {
    UCP_WIRE_AM_REPLY = UCS_BIT(0),
    UCP_WIRE_AM_RNDV  = UCS_BIT(1),
    UCP_WIRE_AM_FETCH = UCS_BIT(2) /* with RNDV: the handler is to get the data, not the offer */
};

typedef struct {
    uint16_t id;
    uint16_t flags;
    uint32_t header_length;
} UCP_WIRE ucp_wire_am_t;

typedef struct {
    ucp_wire_am_t am;
    uint64_t length; /* with the user's header */
} UCP_WIRE ucp_wire_am_first_t;

typedef struct {
    uint64_t id;
    uint64_t offset;
} UCP_WIRE ucp_wire_data_t;

typedef struct {
    uint64_t id;
    int8_t status;
} UCP_WIRE ucp_wire_done_t;

typedef struct {
    uint64_t token; /* names a mapped region, and cannot be guessed */
    uint64_t address;
} UCP_WIRE ucp_wire_target_t;

typedef struct {
    ucp_wire_target_t target;
    uint64_t id;
    uint64_t length;
} UCP_WIRE ucp_wire_get_t;

typedef struct {
    ucp_wire_target_t target;
    uint64_t id; /* 0 unless the old value is wanted */
    uint64_t value;
    uint64_t compare;
    uint8_t op; /* ucp_atomic_op_t */
    uint8_t size;
} UCP_WIRE ucp_wire_atomic_t;

UCS_INLINE uint64_t ucp_wire_word(const void *data)
{
    uint64_t word;

    __builtin_memcpy(&word, data, sizeof(word));
    return word;
}

UCS_INLINE size_t ucp_wire_offer_size(const ucp_wire_offer_t *offer)
{
    return offsetof(ucp_wire_offer_t, keys) + offer->num_keys * sizeof(ucp_wire_key_t) +
           (offer->flags & UCP_OFFER_EXPORTED ? UCP_WIRE_EXPORT_SIZE : 0);
}

UCS_INLINE bool ucp_wire_offer_has_domain(const ucp_wire_offer_t *offer, uint64_t domain_id)
{
    for (unsigned i = 0; i < offer->num_keys; i++) {
        if (offer->keys[i].domain_id == domain_id) {
            return true;
        }
    }
    return false;
}

UCS_INLINE bool ucp_wire_offer_is_valid(const ucp_wire_offer_t *offer, size_t size)
{
    return size >= offsetof(ucp_wire_offer_t, keys) && offer->num_keys <= UCP_MAX_RAILS &&
           size == ucp_wire_offer_size(offer);
}

#endif
