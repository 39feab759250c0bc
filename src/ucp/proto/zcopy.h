/* Moving a request's bytes with the lanes' own get and put, for rendezvous and one-sided calls. */
#ifndef UCP_PROTO_ZCOPY_H_
#define UCP_PROTO_ZCOPY_H_

#include <ucp/conn/conn.h>

#define UCP_MIN_STRIPE (64 * UCS_KIB)

typedef struct {
    const ucp_wire_key_t *keys;
    unsigned num_keys;
    uint64_t max_rails;
    bool is_put;
    const ucp_mem_t *memh; /* the caller's for the local buffer, or NULL */
} ucp_zcopy_t;

/* The registration that the caller has made already, if it serves. */
UCS_INLINE const uct_mem_t *ucp_zcopy_local(const ucp_mem_t *memh, const ucp_data_t *data,
                                            const uct_lane_t *lane, bool is_put)
{
    return memh != NULL && lane->iface->index < memh->context->domains.count &&
                   memh->context->domains.domains[lane->iface->index] == lane->iface->domain &&
                   (is_put || (memh->region.prot & UCP_MEM_MAP_PROT_REMOTE_WRITE)) &&
                   ucs_range_contains(memh->region.address, memh->region.length,
                                      (uintptr_t)data->buffer, data->length)
               ? memh->registrations[lane->iface->index]
               : NULL;
}

/* Posts what is left of the request's flat data. With UCS_OK the caller drains the request, and
 * then asks ucp_zcopy_was_refused. The keys are good in request->era. */
ucs_status_t ucp_zcopy_advance(ucp_request_t *request, const ucp_zcopy_t *zcopy);

/* Whether the bytes must go as messages after all. The request is then rewound. */
bool ucp_zcopy_was_refused(ucp_request_t *request);

/* Fills in the offer's keys. The buffer stays lent until the request ends. */
void ucp_zcopy_lend(ucp_request_t *request, ucp_wire_offer_t *offer, unsigned access);

#endif
