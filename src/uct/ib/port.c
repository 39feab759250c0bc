/* A port's events, and its RC queue pairs. */
#include "port.h"

#include <ucs/debug/log.h>
#include <ucs/host/random.h>

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#define UCT_IB_RNR_TIMER   12 /* 0.64 ms */
#define UCT_IB_RNR_FOREVER 7
#define UCT_IB_PSN_MASK    0xffffff

ucs_status_t uct_ib_leave_out(const uct_ib_port_t *port, const char *what)
{
    int error        = errno;
    char remedy[128] = "";
    struct rlimit limit;

    if ((error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY) {
        snprintf(remedy, sizeof(remedy),
                 "; ulimit -l is %lld KiB, and a worker needs 2048 KiB on each device",
                 (long long)(limit.rlim_cur / UCS_KIB));
    }
    ucs_warn_once("RDMA device %s is left out: %s failed: %s%s", port->name, what, strerror(error),
                  remedy);
    return UCS_ERR_NO_DEVICE;
}

/* True if the user should hear of it. */
static bool uct_ib_port_handle_event(uct_ib_port_t *port, const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        if (event->element.qp->qp_context != NULL) {
            __atomic_store_n((bool *)event->element.qp->qp_context, true, __ATOMIC_RELEASE);
        }
        return false;
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
        __atomic_store_n(&port->is_dead, true, __ATOMIC_RELAXED);
        __atomic_add_fetch(&port->changes, 1, __ATOMIC_RELEASE);
        return true;
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
        break;
    default:
        return false;
    }
    if (event->element.port_num != port->number) {
        return false;
    }
    bool is_down = event->event_type == IBV_EVENT_PORT_ERR;
    if (!is_down) {
        uct_ib_port_locate(port);
    }
    if (is_down || event->event_type == IBV_EVENT_PORT_ACTIVE) {
        __atomic_store_n(&port->is_down, is_down, __ATOMIC_RELAXED);
        __atomic_add_fetch(&port->changes, 1, __ATOMIC_RELEASE);
    }
    return is_down;
}

void uct_ib_port_take_events(uct_ib_port_t *port)
{
    for (struct ibv_async_event event; uct_verbs.get_async_event(port->context, &event) == 0;
         uct_verbs.ack_async_event(&event)) {
        const char *text = uct_verbs.event_type_str(event.event_type);
        if (uct_ib_port_handle_event(port, &event)) {
            ucs_warn_distinct("RDMA device %s reports: %s", port->name, text);
        } else {
            ucs_debug("RDMA device %s reports: %s", port->name, text);
        }
    }
}

struct ibv_qp *uct_ib_rc_create(uct_ib_port_t *port, struct ibv_qp_init_attr *attr)
{
    attr->qp_type             = IBV_QPT_RC;
    attr->cap.max_inline_data = __atomic_load_n(&port->max_inline, __ATOMIC_RELAXED);
    struct ibv_qp *qp         = uct_verbs_create_qp(port->pd, attr);
    if (qp == NULL) {
        return NULL;
    }
    __atomic_store_n(&port->max_inline, attr->cap.max_inline_data, __ATOMIC_RELAXED);
    __atomic_add_fetch(&port->num_rc_qps, 1, __ATOMIC_RELAXED);
    pthread_mutex_lock(&port->lock);
    struct ibv_qp_attr first = {.qp_state        = IBV_QPS_INIT,
                                .qp_access_flags = port->remote_access,
                                .pkey_index      = port->pkey_index,
                                .port_num        = port->number};
    pthread_mutex_unlock(&port->lock);
    int error = uct_verbs.modify_qp(
        qp, &first, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (error != 0) {
        uct_ib_rc_destroy(port, qp);
        errno = error;
        return NULL;
    }
    return qp;
}

void uct_ib_rc_destroy(uct_ib_port_t *port, struct ibv_qp *qp)
{
    uct_verbs.destroy_qp(qp);
    __atomic_sub_fetch(&port->num_rc_qps, 1, __ATOMIC_RELAXED);
}

bool uct_ib_rc_is_full(const uct_ib_port_t *port)
{
    return __atomic_load_n(&port->num_rc_qps, __ATOMIC_RELAXED) >= port->max_rc_qps;
}

uct_ib_rc_end_t uct_ib_rc_describe(const uct_ib_port_t *port, const struct ibv_qp *qp)
{
    return (uct_ib_rc_end_t){(uintptr_t)port->beacon.base, port->beacon.mr->rkey, qp->qp_num,
                             (uint32_t)ucs_random() & UCT_IB_PSN_MASK};
}

/* The device waits 4096 ns times a power of two; 0 is for ever. */
static uint8_t uct_ib_rc_timeout(ucs_time_t time, bool is_watched)
{
    time = time != UCS_OPTION_AUTO ? time : is_watched ? UCS_SEC : 2 * UCS_SEC;
    return time == UCS_OPTION_INF ? 0 : (uint8_t)ucs_min(64 - __builtin_clzll(time / 4096 | 1), 31);
}

int uct_ib_rc_connect(uct_ib_port_t *port, struct ibv_qp *qp, const uct_ib_rc_end_t *own,
                      const uct_ib_locator_t *peer, const uct_ib_rc_end_t *end, bool is_watched)
{
    uct_ib_locator_t here   = uct_ib_port_locator(port);
    struct ibv_qp_attr attr = {
        .qp_state    = IBV_QPS_RTR,
        .path_mtu    = (enum ibv_mtu)ucs_min(here.mtu, peer->mtu),
        .rq_psn      = end->psn & UCT_IB_PSN_MASK,
        .sq_psn      = own->psn,
        .dest_qp_num = end->qp_number,
        .ah_attr     = uct_ib_port_route(port, peer),
        .max_rd_atomic =
            (uint8_t)ucs_min(peer->max_reads, (unsigned)port->device_attr.max_qp_init_rd_atom),
        .max_dest_rd_atomic = here.max_reads,
        .min_rnr_timer      = UCT_IB_RNR_TIMER,
        .timeout            = uct_ib_rc_timeout(port->config.rc_timeout, is_watched),
        .retry_cnt          = (uint8_t)ucs_min(port->config.rc_retries, 7),
        .rnr_retry          = UCT_IB_RNR_FOREVER};
    unsigned tries = 0;
    int error;

    do {
        error = uct_verbs.modify_qp(qp, &attr,
                                    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                        IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                        IBV_QP_MIN_RNR_TIMER);
    } while (uct_ib_route_may_retry(port, error, &tries));
    attr.qp_state = IBV_QPS_RTS;
    return error != 0 ? error
                      : uct_verbs.modify_qp(qp, &attr,
                                            IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                                IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                                IBV_QP_MAX_QP_RD_ATOMIC);
}

void uct_ib_rc_stop(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};

    uct_verbs.modify_qp(qp, &attr, IBV_QP_STATE);
}
