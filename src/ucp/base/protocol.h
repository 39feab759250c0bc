/* The choice of protocol. It follows from the operation, the length, the memory at both ends and
 * the path, and from nothing else: no clock, and no history. UCX_PROTO_INFO prints its answers. */
#ifndef UCP_BASE_PROTOCOL_H_
#define UCP_BASE_PROTOCOL_H_

#include "address.h"

#include <ucp/dt/data.h>

typedef enum {
    UCP_OPERATION_SEND,
    UCP_OPERATION_BLOCKING_SEND, /* programs rely on these being buffered */
    UCP_OPERATION_EAGER_SEND,    /* an active message whose handler must get the data */
    UCP_OPERATION_RENDEZVOUS,    /* either end of one that is settled already */
    UCP_OPERATION_PUT,
    UCP_OPERATION_GET,
    UCP_OPERATION_ATOMIC
} ucp_operation_t;

/* What can be done with the memory at one end. */
typedef enum {
    UCP_LAYOUT_PACKED, /* only its owner's CPU can move it */
    UCP_LAYOUT_FLAT,   /* one run of bytes, which a lane can reach */
    UCP_LAYOUT_MAPPED  /* the peer's, and in this process's address space */
} ucp_layout_t;

typedef enum {
    UCP_PROTOCOL_EAGER,
    UCP_PROTOCOL_FETCHED, /* eager to both callers, but read by the peer in one copy */
    UCP_PROTOCOL_RNDV_READ,
    UCP_PROTOCOL_RNDV_WRITE,
    UCP_PROTOCOL_RNDV_MESSAGES,
    UCP_PROTOCOL_DIRECT,
    UCP_PROTOCOL_INJECTED,
    UCP_PROTOCOL_ZCOPY,
    UCP_PROTOCOL_MESSAGES
} ucp_protocol_t;

/* What the settings and a lane's attributes come to, for one peer. */
typedef struct {
    size_t rndv_threshold;
    size_t blocking_threshold;
    uint32_t zcopy_threshold; /* UINT32_MAX for never */
    uint16_t max_put_inject;
    uint8_t rendezvous; /* its protocol between flat buffers */
    bool may_fetch;
} ucp_path_t;

UCS_INLINE ucp_layout_t ucp_data_layout(const ucp_data_t *data)
{
    return ucp_data_is_flat(data) ? UCP_LAYOUT_FLAT : UCP_LAYOUT_PACKED;
}

#define UCP_FETCH_THRESHOLD (256 * UCS_KIB) /* more than a lane holds for an idle peer */

/* `lane` and `address` are NULL if there is none yet. */
ucp_path_t ucp_path_describe(const ucp_core_config_t *config, const uct_iface_t *iface,
                             const uct_lane_t *lane, const ucp_address_body_t *address);

UCS_INLINE ucp_protocol_t ucp_protocol_choose(const ucp_path_t *path, ucp_operation_t operation,
                                              size_t length, ucp_layout_t local,
                                              ucp_layout_t remote)
{
    bool is_flat = local == UCP_LAYOUT_FLAT && remote == UCP_LAYOUT_FLAT && length > 0;

    if (operation == UCP_OPERATION_EAGER_SEND) {
        return is_flat && path->may_fetch &&
                       length >= ucs_max(path->rndv_threshold, UCP_FETCH_THRESHOLD)
                   ? UCP_PROTOCOL_FETCHED
                   : UCP_PROTOCOL_EAGER;
    }
    if ((operation == UCP_OPERATION_SEND && length < path->rndv_threshold) ||
        (operation == UCP_OPERATION_BLOCKING_SEND && length < path->blocking_threshold)) {
        return UCP_PROTOCOL_EAGER;
    }
    if (operation <= UCP_OPERATION_RENDEZVOUS) {
        return is_flat ? (ucp_protocol_t)path->rendezvous : UCP_PROTOCOL_RNDV_MESSAGES;
    }
    if (remote == UCP_LAYOUT_MAPPED) {
        return UCP_PROTOCOL_DIRECT;
    }
    if (!is_flat || (operation != UCP_OPERATION_ATOMIC &&
                     ucs_min(length, UINT32_MAX - 1) < path->zcopy_threshold)) {
        return UCP_PROTOCOL_MESSAGES;
    }
    return operation == UCP_OPERATION_PUT && length <= path->max_put_inject ? UCP_PROTOCOL_INJECTED
                                                                            : UCP_PROTOCOL_ZCOPY;
}

/* One line for each range of lengths. */
void ucp_protocol_print(FILE *stream, const char *name, const ucp_path_t *path,
                        ucp_operation_t operation, ucp_layout_t local, ucp_layout_t remote);

#endif
