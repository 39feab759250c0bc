/* EFA devices, their queue pairs and their address handles. */
#include "srd.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define UCT_SRD_CAPS_RDMA_WRITE 8 /* in rdma-core's header from release 46 */

static const char *uct_srd_domain_init(uct_ib_domain_t *base, const ucs_config_t *config)
{
    uct_srd_domain_t *domain = (uct_srd_domain_t *)base;
    __typeof__(efadv_query_device) *query =
        uct_verbs_provider_function("libefa.so.1", "efadv_query_device");
    union ibv_gid gid;

    domain->create_qp = uct_verbs_provider_function("libefa.so.1", "efadv_create_qp_ex");
    if (domain->create_qp == NULL || query(base->context, &domain->efa, sizeof(domain->efa)) != 0 ||
        uct_verbs.query_gid(base->context, base->port, 0, &gid) != 0) {
        return "libefa cannot query it: update rdma-core";
    }
    bool can_read       = domain->efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ;
    bool can_write      = domain->efa.device_caps & UCT_SRD_CAPS_RDMA_WRITE;
    base->write_access  = can_write ? IBV_ACCESS_REMOTE_WRITE : 0;
    base->remote_access = base->write_access | (can_read ? IBV_ACCESS_REMOTE_READ : 0);
    domain->address     = (uct_srd_address_t){
            .version     = UCT_SRD_VERSION,
            .caps        = (can_read ? UCT_LANE_CAP_GET : 0) | (can_write ? UCT_LANE_CAP_PUT : 0),
            .max_message = (uint16_t)ucs_min(base->port_attr.max_msg_sz, UCT_IB_BUFFER_SIZE),
            .part        = (uint16_t)base->device_attr.vendor_part_id};
    memcpy(domain->address.gid, gid.raw, sizeof(gid.raw));
    pthread_mutex_init(&domain->hosts_lock, NULL);
    ucs_list_init(&domain->hosts);
    uct_srd_stand_in_init(&domain->stand_in);
    return NULL;
}

ucs_status_t uct_srd_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                  uct_domain_list_t *list)
{
    static const uct_ib_driver_t driver = {&uct_srd_transport, "srd", sizeof(uct_srd_domain_t),
                                           true, uct_srd_domain_init};

    return uct_ib_domains_open(&driver, selection, config, list);
}

void uct_srd_domain_close(uct_domain_t *domain)
{
    uct_srd_stand_in_stop(&((uct_srd_domain_t *)domain)->stand_in);
    uct_ib_domain_close(domain);
}

static int uct_srd_qp_start(const uct_srd_domain_t *domain, struct ibv_qp *qp, uint32_t qkey)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .port_num = domain->super.port,
                               .qkey     = qkey,
                               .rnr_retry =
                                   (uint8_t)ucs_min(domain->super.config.srd_rnr_retries, 7)};
    int retry = domain->efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RNR_RETRY ? IBV_QP_RNR_RETRY : 0;
    int error = uct_verbs.modify_qp(qp, &attr,
                                    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);

    attr.qp_state = IBV_QPS_RTR;
    error         = error != 0 ? error : uct_verbs.modify_qp(qp, &attr, IBV_QP_STATE);
    attr.qp_state = IBV_QPS_RTS;
    return error != 0 ? error
                      : uct_verbs.modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | retry);
}

ucs_status_t uct_srd_iface_create_qp(uct_srd_iface_t *iface, unsigned sends, unsigned receives)
{
    uct_srd_domain_t *domain        = uct_srd_iface_domain(iface);
    uct_srd_address_t address       = domain->address;
    struct efadv_qp_init_attr efa   = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    struct ibv_qp_init_attr_ex attr = {
        .send_cq        = iface->super.cq,
        .recv_cq        = iface->super.cq,
        .cap            = {sends, receives, 2, 1,
                           (uint32_t)ucs_min(domain->efa.inline_buf_size, UCT_IB_MAX_INLINE)},
        .qp_type        = IBV_QPT_DRIVER,
        .sq_sig_all     = 1,
        .comp_mask      = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd             = domain->super.pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM |
                          (address.caps & UCT_LANE_CAP_GET ? IBV_QP_EX_WITH_RDMA_READ : 0) |
                          (address.caps & UCT_LANE_CAP_PUT ? IBV_QP_EX_WITH_RDMA_WRITE : 0)};

    iface->max_inline        = attr.cap.max_inline_data;
    struct ibv_qp *qp        = domain->create_qp(domain->super.context, &attr, &efa, sizeof(efa));
    iface->super.receives.qp = qp;
    if (qp == NULL || (errno = uct_srd_qp_start(
                           domain, qp, uct_srd_qkey(iface->super.super.worker->secret))) != 0) {
        return uct_ib_leave_out(&domain->super, "making a queue pair (each worker needs one)");
    }
    iface->qp                         = uct_verbs.qp_to_qp_ex(qp);
    address.qp_number                 = (uint16_t)qp->qp_num;
    iface->super.super.address_length = sizeof(address);
    memcpy(iface->super.super.address, &address, sizeof(address));
    return UCS_OK;
}

unsigned uct_srd_reachable(const uct_iface_t *iface, const uct_peer_t *peer, const char **why)
{
    const uct_srd_address_t *address = peer->address;

    *why = "its address is of another Laneway release";
    return peer->address_length == sizeof(*address) && address->version == UCT_SRD_VERSION &&
           address->max_message >= UCT_MIN_MESSAGE;
}

static uct_srd_host_t *uct_srd_host_find_or_add(uct_srd_domain_t *domain, const uint8_t *gid)
{
    struct ibv_ah_attr attr = {.is_global = 1, .port_num = domain->super.port};

    ucs_list_for_each(uct_srd_host_t, host, &domain->hosts, link) {
        if (memcmp(host->gid, gid, sizeof(host->gid)) == 0) {
            return host;
        }
    }
    uct_srd_host_t *host = calloc(1, sizeof(*host));
    memcpy(attr.grh.dgid.raw, gid, sizeof(attr.grh.dgid.raw));
    if (host == NULL || (host->ah = uct_verbs.create_ah(domain->super.pd, &attr)) == NULL) {
        free(host);
        return NULL;
    }
    memcpy(host->gid, gid, sizeof(host->gid));
    ucs_list_add_head(&domain->hosts, &host->link);
    return host;
}

uct_srd_host_t *uct_srd_host_get(uct_srd_domain_t *domain, const uint8_t *gid)
{
    pthread_mutex_lock(&domain->hosts_lock);
    uct_srd_host_t *host = uct_srd_host_find_or_add(domain, gid);
    if (host != NULL) {
        host->references++;
    }
    pthread_mutex_unlock(&domain->hosts_lock);
    return host;
}

void uct_srd_host_put(uct_srd_domain_t *domain, uct_srd_host_t *host)
{
    pthread_mutex_lock(&domain->hosts_lock);
    if (--host->references == 0) {
        uct_verbs.destroy_ah(host->ah);
        ucs_list_del(&host->link);
        free(host);
    }
    pthread_mutex_unlock(&domain->hosts_lock);
}
