#include "protocol.h"

#include <ucs/host/sys.h>

static uint64_t ucp_rndv_setting(const ucp_core_config_t *config, const uct_iface_t *iface,
                                 const ucp_address_body_t *address)
{
    const ucs_option_keyed_size_t *setting = &config->rndv_thresh;

    if (setting->intra != setting->inter &&
        (!iface->transport->is_network || (address != NULL && address->host_id == ucs_host_id()))) {
        return setting->intra;
    }
    return setting->inter;
}

static ucp_protocol_t ucp_rndv_protocol(unsigned scheme, const uct_lane_t *lane)
{
    if (scheme == UCP_RNDV_SCHEME_AM) {
        return UCP_PROTOCOL_RNDV_MESSAGES;
    }
    /* A peer that is stopped in the middle of a put would hold up the teardown. */
    return (scheme == UCP_RNDV_SCHEME_PUT_ZCOPY || scheme == UCP_RNDV_SCHEME_PUT_PPLN) &&
                   (lane == NULL || !lane->watched)
               ? UCP_PROTOCOL_RNDV_WRITE
               : UCP_PROTOCOL_RNDV_READ;
}

ucp_path_t ucp_path_describe(const ucp_core_config_t *config, const uct_iface_t *iface,
                             const uct_lane_t *lane, const ucp_address_body_t *address)
{
    uint64_t threshold = ucp_rndv_setting(config, iface, address);
    uint64_t blocking  = config->rndv_blocking_thresh;
    uint64_t zcopy =
        config->zcopy_thresh == UCS_OPTION_AUTO ? iface->rma_threshold : config->zcopy_thresh;
    ucp_path_t path = {
        .rndv_threshold     = threshold,
        .blocking_threshold = threshold,
        .zcopy_threshold    = (uint32_t)ucs_min(zcopy, UINT32_MAX),
        .max_put_inject     = lane != NULL ? lane->max_put_inject : 0,
        .rendezvous         = (uint8_t)ucp_rndv_protocol(config->rndv_scheme, lane),
        .may_fetch          = !iface->transport->is_network,
    };

    if (threshold == UCS_OPTION_AUTO) {
        path.rndv_threshold = iface->rndv_threshold;
        path.blocking_threshold =
            ucs_max(iface->rndv_threshold, blocking == UCS_OPTION_AUTO ? 0 : blocking);
    }
    return path;
}

void ucp_protocol_print(FILE *stream, const char *name, const ucp_path_t *path,
                        ucp_operation_t operation, ucp_layout_t local, ucp_layout_t remote)
{
    static const char *const names[] = {
        [UCP_PROTOCOL_EAGER]         = "eager",
        [UCP_PROTOCOL_FETCHED]       = "eager, fetched by the peer",
        [UCP_PROTOCOL_RNDV_READ]     = "rendezvous, zero-copy read",
        [UCP_PROTOCOL_RNDV_WRITE]    = "rendezvous, zero-copy write",
        [UCP_PROTOCOL_RNDV_MESSAGES] = "rendezvous by messages",
        [UCP_PROTOCOL_DIRECT]        = "loads and stores",
        [UCP_PROTOCOL_INJECTED]      = "copied, and written by the lane",
        [UCP_PROTOCOL_ZCOPY]         = "zero-copy",
        [UCP_PROTOCOL_MESSAGES]      = "messages",
    };

    /* Each protocol serves one range, so halving finds its end. Length 0 is shown with 1. */
    for (size_t first = 1, last = 0; last < PTRDIFF_MAX; first = last + 1) {
        ucp_protocol_t protocol = ucp_protocol_choose(path, operation, first, local, remote);
        last                    = first;
        for (size_t step = UCS_BIT(62); step > 0; step /= 2) {
            if (last + step <= PTRDIFF_MAX &&
                ucp_protocol_choose(path, operation, last + step, local, remote) == protocol) {
                last += step;
            }
        }
        fprintf(stream, "#   %-18s %zu..", name, first == 1 ? 0 : first);
        if (last == PTRDIFF_MAX) {
            fprintf(stream, "inf: %s\n", names[protocol]);
        } else {
            fprintf(stream, "%zu: %s\n", last, names[protocol]);
        }
    }
}
