/* A domain of a verbs transport is one port. */
#ifndef UCT_IB_DOMAIN_H_
#define UCT_IB_DOMAIN_H_

#include <uct/ib/port.h>

BEGIN_C_DECLS

/* Transports extend this, as their first member. */
typedef struct {
    uct_domain_t super;
    uct_resource_t resource;
    uct_ib_port_t *port;
    bool has_twin; /* both RC and UD are open on the port */
} uct_ib_domain_t;

typedef struct {
    const uct_transport_t *transport;
    const char *name;   /* of its resources, such as "rc_verbs" */
    size_t domain_size; /* allocated zeroed */
    bool drives_efa;
    /* The common part is ready. Returns NULL, or why the port is left out. */
    const char *(*init)(uct_ib_domain_t *domain, uct_selection_t *selection,
                        const ucs_config_t *config);
} uct_ib_driver_t;

/* A transport's domains_open: appends the selected, active ports. The fastest come first, then the
 * nearest to this thread, and the ranks of a host start at different ones of equal ports. A device
 * that cannot be used is skipped with one warning. */
ucs_status_t uct_ib_domains_open(const uct_ib_driver_t *driver, uct_selection_t *selection,
                                 const ucs_config_t *config, uct_domain_list_t *list);

/* The end of a transport's domain_close. Frees the domain. */
void uct_ib_domain_close(uct_domain_t *domain);

END_C_DECLS

#endif
