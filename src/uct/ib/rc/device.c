/* RC's domains, and the queues and buffers behind a lane. */
#include "rc.h"

#include <ucs/settings/settings.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define UCT_RC_SEND_COMPLETIONS 8192
#define UCT_RC_SHARED_RECEIVES  8192 /* unless the job is known to need more */
#define UCT_RC_OWN_CREDITS      32   /* the most, without a shared queue */
#define UCT_RC_OWN_COMPLETIONS  57344

static bool uct_rc_open_setup_domains(uct_rc_domain_t *domain, const char *interfaces)
{
    return ucs_config_set(domain->setup_config, "NET_DEVICES", interfaces) == UCS_OK &&
           uct_domains_open(domain->setup_config, &domain->setup_domains) == UCS_OK;
}

static const char *uct_rc_domain_init(uct_ib_domain_t *base, uct_selection_t *selection,
                                      const ucs_config_t *config)
{
    uct_rc_domain_t *domain      = (uct_rc_domain_t *)base;
    const char *named            = base->port->config.rc_setup_device;
    const char *own              = base->port->interface;
    const ucs_setting_t *atomics = ucs_config_find(config, "ATOMIC_MODE");

    domain->is_needed = atomics != NULL && strcasecmp(atomics->value, "device") == 0;
    if ((domain->setup_config = ucs_config_copy(config)) == NULL) {
        return "out of memory";
    }
    if (ucs_config_set(domain->setup_config, "TLS", "tcp") == UCS_OK &&
        ucs_config_set(domain->setup_config, "WARN_INVALID_CONFIG", "n") == UCS_OK &&
        (strcasecmp(named, "auto") != 0
             ? uct_rc_open_setup_domains(domain, named)
             : (*own != '\0' && uct_rc_open_setup_domains(domain, own)) ||
                   uct_rc_open_setup_domains(domain, "all"))) {
        return NULL;
    }
    ucs_config_destroy(domain->setup_config);
    return "there is no IP interface to set its connections up over: see UCX_RC_SETUP_DEVICE";
}

ucs_status_t uct_rc_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                 uct_domain_list_t *list)
{
    static const uct_ib_driver_t driver = {&uct_rc_transport, "rc_verbs", sizeof(uct_rc_domain_t),
                                           false, uct_rc_domain_init};

    return uct_ib_domains_open(&driver, selection, config, list);
}

void uct_rc_domain_close(uct_domain_t *base)
{
    uct_rc_domain_t *domain = (uct_rc_domain_t *)base;

    uct_domains_close(&domain->setup_domains);
    ucs_config_destroy(domain->setup_config);
    uct_ib_domain_close(base);
}

static bool uct_rc_shares_receives(const uct_ib_port_t *port)
{
    return port->config.rc_srq && port->device_attr.max_srq > 0;
}

int uct_rc_iface_plan(uct_rc_iface_t *iface, const uct_ib_port_t *port, size_t peers)
{
    uint64_t most     = (unsigned)port->device_attr.max_cqe - 1;
    uint64_t sends    = ucs_min(UCT_RC_SEND_COMPLETIONS, most / 2);
    uint64_t receives = ucs_min(peers, INT32_MAX) * 2 * (UCT_RC_MIN_CREDITS + UCT_RC_CREDIT_ROOM);

    receives = uct_rc_shares_receives(port) ? ucs_min(ucs_max(receives, UCT_RC_SHARED_RECEIVES),
                                                      (unsigned)port->device_attr.max_srq_wr)
                                            : ucs_max(receives, UCT_RC_OWN_COMPLETIONS);
    iface->max_receives = (unsigned)ucs_min(receives, most - sends) - 1;
    iface->super.room   = (int)sends - 1; /* a put may take one more than there is */
    return (int)(sends + iface->max_receives);
}

ucs_status_t uct_rc_iface_create_srq(uct_rc_iface_t *iface)
{
    uct_ib_port_t *port           = iface->super.port;
    uct_ib_receives_t *receives   = &iface->super.receives;
    struct ibv_srq_init_attr attr = {.attr = {.max_wr = iface->max_receives, .max_sge = 1}};

    if (!uct_rc_shares_receives(port)) {
        return UCS_OK;
    }
    if (uct_ib_receives_add(receives, port, UCT_IB_MIN_RECEIVES) == 0) {
        return uct_ib_leave_out(port, "locking receive buffers");
    }
    if ((receives->srq = uct_verbs.create_srq(port->pd, &attr)) == NULL) {
        return uct_ib_leave_out(port, "making a shared receive queue (see UCX_RC_SRQ)");
    }
    uct_ib_receives_post(receives);
    return UCS_OK;
}

/* Sets `count` buffers of the shared queue aside, which may grow to `limit` for that. */
static bool uct_rc_iface_promise(uct_rc_iface_t *iface, unsigned count, uint64_t limit)
{
    uct_ib_receives_t *receives = &iface->super.receives;
    unsigned needed             = iface->promised + count;

    limit = ucs_min(limit, iface->max_receives);
    if (needed > receives->depth && needed <= limit) {
        uint64_t usual =
            ucs_min(ucs_max(UCT_IB_BASE_RECEIVES, receives->depth + receives->depth / 4),
                    iface->super.port->config.rx_queue_length);
        uct_ib_receives_add(receives, iface->super.port,
                            (unsigned)ucs_min(ucs_max(usual, needed), limit) - receives->depth);
    }
    iface->promised = needed <= receives->depth ? needed : iface->promised;
    return iface->promised == needed;
}

/* The peers that are expected share half of the first buffers. */
static unsigned uct_rc_first_allowance(const uct_rc_iface_t *iface, unsigned most)
{
    const uct_ib_iface_t *base = &iface->super;
    uint64_t share = ucs_min(base->port->config.rx_queue_length, UCT_IB_BASE_RECEIVES) / 2 /
                     ucs_max(base->super.worker->expected_peers, base->num_lanes);

    while (most > UCT_RC_MIN_CREDITS && most > share) {
        most /= 2;
    }
    return most;
}

/* Returns an errno. */
static int uct_rc_lane_add_receives(uct_rc_lane_t *lane)
{
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);
    unsigned allowance    = uct_rc_first_allowance(
           iface, iface->super.receives.srq != NULL ? UCT_RC_WINDOW : UCT_RC_OWN_CREDITS);

    if (iface->super.receives.srq != NULL) {
        while (!uct_rc_iface_promise(iface, allowance + UCT_RC_CREDIT_ROOM, UINT64_MAX)) {
            if ((allowance /= 2) < UCT_RC_MIN_CREDITS) {
                return iface->super.receives.depth + UCT_RC_MIN_CREDITS + UCT_RC_CREDIT_ROOM >
                               iface->max_receives
                           ? ENOSPC
                           : ENOMEM;
            }
        }
    } else {
        lane->own_receives = (uct_ib_receives_t){.size = UCT_IB_BUFFER_SIZE, .qp = lane->qp};
        lane->receives     = &lane->own_receives;
        if (iface->promised + allowance + UCT_RC_CREDIT_ROOM > iface->max_receives) {
            return ENOSPC;
        }
        unsigned added =
            uct_ib_receives_add(lane->receives, iface->super.port, allowance + UCT_RC_CREDIT_ROOM);
        if (added == 0) {
            return ENOMEM;
        }
        allowance = added < allowance ? UCT_RC_MIN_CREDITS : allowance;
        iface->promised += allowance + UCT_RC_CREDIT_ROOM;
    }
    lane->allowance    = allowance;
    lane->until_credit = allowance / 2;
    uct_ib_receives_post(lane->receives);
    return 0;
}

int uct_rc_lane_equip(uct_rc_lane_t *lane)
{
    uct_ib_iface_t *iface = uct_ib_lane_iface(&lane->super);
    bool is_shared        = iface->receives.srq != NULL;
    /* A put takes two places, and a probe or a credit one that the window may not have. */
    struct ibv_qp_init_attr attr = {.qp_context = &lane->has_last_receive,
                                    .send_cq    = iface->cq,
                                    .recv_cq    = iface->cq,
                                    .srq        = iface->receives.srq,
                                    .cap        = {2 * UCT_RC_WINDOW,
                                            is_shared ? 0 : UCT_RC_OWN_CREDITS + UCT_RC_CREDIT_ROOM,
                                                   2, !is_shared}};

    lane->receives = &iface->receives;
    if ((lane->qp = uct_ib_rc_create(iface->port, &attr)) == NULL) {
        return errno;
    }
    iface->max_inline = iface->max_inline_put = attr.cap.max_inline_data;
    lane->super.source_qp                     = lane->qp->qp_num;
    lane->own_end                             = uct_ib_rc_describe(iface->port, lane->qp);
    return uct_rc_lane_add_receives(lane);
}

void uct_rc_lane_unequip(uct_rc_lane_t *lane)
{
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);

    if (lane->qp == NULL) {
        return;
    }
    uct_ib_rc_destroy(iface->super.port, lane->qp);
    lane->qp = NULL;
    iface->super.room += (int)lane->unsignalled;
    iface->promised -= lane->allowance > 0 ? lane->allowance + UCT_RC_CREDIT_ROOM : 0;
    uct_ib_receives_free(&lane->own_receives);
    uct_ib_receives_post(&iface->super.receives);
}

/* A peer that uses its credits gets twice as many, while there are buffers for that. */
unsigned uct_rc_lane_renew(uct_rc_lane_t *lane)
{
    uct_rc_iface_t *iface = uct_rc_lane_iface(lane);
    unsigned credits      = lane->allowance / 2;
    uint64_t limit = ucs_min(iface->super.port->config.rx_queue_length, iface->max_receives / 2);

    if (lane->allowance < UCT_RC_WINDOW && lane->receives->srq != NULL &&
        iface->promised + lane->allowance <= limit &&
        uct_rc_iface_promise(iface, lane->allowance, limit)) {
        credits += lane->allowance;
        lane->allowance *= 2;
    }
    lane->until_credit = lane->allowance / 2;
    uct_ib_receives_post(lane->receives);
    return credits;
}
