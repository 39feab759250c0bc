/* Moving a request's bytes with the lanes' own get and put, for rendezvous and one-sided calls. */
#ifndef UCP_PROTO_ZCOPY_H_
#define UCP_PROTO_ZCOPY_H_

#include <ucp/conn/conn.h>

typedef struct {
    const ucp_wire_key_t *keys;
    unsigned num_keys;
    uint64_t max_rails;
    bool is_put;
    const ucp_mem_t *memh; /* the caller's for the local buffer, or NULL */
} ucp_zcopy_t;

/* Posts what is left of the request's flat data. With UCS_OK the caller drains the request, and
 * then asks ucp_zcopy_was_refused. The keys are good in request->era. */
ucs_status_t ucp_zcopy_advance(ucp_request_t *request, const ucp_zcopy_t *zcopy);

/* Whether the bytes must go as messages after all. The request is then rewound. */
bool ucp_zcopy_was_refused(ucp_request_t *request);

/* Fills in the offer's keys. The buffer stays lent until the request ends. */
void ucp_zcopy_lend(ucp_request_t *request, ucp_wire_offer_t *offer, unsigned access);

#endif
