/* The list of transports. */
#include <uct/api/uct.h>

#include <ucs/debug/log.h>

#define UCT_MAX_TRANSPORTS 10

extern const uct_transport_t uct_self_transport;
extern const uct_transport_t uct_shm_transport;
extern const uct_transport_t uct_rc_transport;
extern const uct_transport_t uct_ud_transport;
extern const uct_transport_t uct_srd_transport;
extern const uct_transport_t uct_tcp_transport;

/* clang-format off */
static const uct_transport_t *uct_transport_list[UCT_MAX_TRANSPORTS + 1] = {
    &uct_self_transport,
    &uct_shm_transport,
#ifdef HAVE_VERBS
    &uct_rc_transport,
    &uct_ud_transport,
    &uct_srd_transport,
#endif
    &uct_tcp_transport,
};
/* clang-format on */

const uct_transport_t *const *uct_transports(void)
{
    return uct_transport_list;
}

ucs_status_t uct_transport_register(const uct_transport_t *transport)
{
    for (unsigned i = 0; i < UCT_MAX_TRANSPORTS; i++) {
        if (uct_transport_list[i] == NULL || uct_transport_list[i] == transport) {
            uct_transport_list[i] = transport;
            return UCS_OK;
        }
    }
    ucs_error("cannot add transport %s: the limit is %d", transport->name, UCT_MAX_TRANSPORTS);
    return UCS_ERR_EXCEEDS_LIMIT;
}
