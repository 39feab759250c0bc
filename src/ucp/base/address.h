/* Worker addresses. Callers pass them with no length and no alignment, so they check themselves. */
#ifndef UCP_BASE_ADDRESS_H_
#define UCP_BASE_ADDRESS_H_

#include "wire.h"
#include "worker.h"

/* Starts an address or a packed key. */
typedef struct {
    char magic[4];
    uint16_t version;
    uint16_t length; /* of the body that follows */
    uint32_t body_checksum;
    uint32_t checksum; /* of the fields above, so that a damaged length is never followed */
} UCP_WIRE ucp_seal_t;

typedef struct {
    const char *magic;
    const char *noun;
    size_t min_length;
    size_t max_length;
} ucp_seal_kind_t;

/* Fills in the seal of the body behind it. */
void ucp_seal_write(ucp_seal_t *seal, const ucp_seal_kind_t *kind, size_t length);

/* Logs what is wrong, and reads no further than what it has found sound. */
ucs_status_t ucp_seal_check(const ucp_seal_t *seal, const ucp_seal_kind_t *kind);

#define UCP_MAX_ADDRESS 4096

typedef struct {
    uint64_t worker_id;
    uint64_t secret;
    uint64_t host_id;
    uint32_t pid; /* these two are only for people */
    char host_name[12];
    uint8_t num_entries;
    uint8_t entries[];
} UCP_WIRE ucp_address_body_t;

typedef struct {
    uint8_t wire_id;
    uint8_t iface_index;
    uint8_t length;
    uint8_t bytes[];
} UCP_WIRE ucp_address_entry_t;

/* Free the result with free. */
ucs_status_t ucp_address_pack(const ucp_worker_t *worker, bool network_only,
                              ucp_address_t **address_p, size_t *length_p);

/* The checked body, inside `address`, and its length. */
ucs_status_t ucp_address_open(const ucp_address_t *address, const ucp_address_body_t **body_p,
                              size_t *length_p);

UCS_INLINE const ucp_address_entry_t *ucp_address_next(const ucp_address_entry_t *entry)
{
    return (const ucp_address_entry_t *)(entry->bytes + entry->length);
}

#endif
