/* Unreliable datagrams, on InfiniBand and RoCE: the device, and the short ways of a small message.
 */
#include "dgram.h"

#include <ucs/sys/copy.h>

#include <errno.h>
#include <stdlib.h>

#define UCT_UD_MAX_SENDS   1024
#define UCT_UD_BUFFER_SIZE (4096 + 64) /* the largest packet and its GRH */

extern const uct_transport_t uct_ud_transport;

static const char *uct_ud_domain_init(uct_ib_domain_t *base, uct_selection_t *selection,
                                      const ucs_config_t *config)
{
    uct_dgram_domain_t *domain = (uct_dgram_domain_t *)base;
    uct_ib_port_t *port        = base->port;
    bool has_rails = port->max_rc_qps > 0 && (uct_selection_has_transport(selection, "rc_verbs") ||
                                              uct_selection_has_transport(selection, "dc_mlx5"));

    domain->max_rma = ucs_min(port->port_attr.max_msg_sz, UCS_BIT(30));
    domain->address =
        (uct_dgram_address_t){.caps       = has_rails ? UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT : 0,
                              .max_packet = (uint16_t)(128 << uct_ib_port_locator(port).mtu)};
    uct_dgram_domain_init(domain);
    return NULL;
}

static ucs_status_t uct_ud_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                        uct_domain_list_t *list)
{
    static const uct_ib_driver_t driver = {&uct_ud_transport, "ud_verbs",
                                           sizeof(uct_dgram_domain_t), false, uct_ud_domain_init};

    return uct_ib_domains_open(&driver, selection, config, list);
}

static ucs_status_t uct_ud_iface_create_qp(uct_dgram_iface_t *iface, unsigned sends,
                                           unsigned receives)
{
    uct_ib_port_t *port          = iface->super.port;
    struct ibv_qp_init_attr attr = {.send_cq = iface->super.cq,
                                    .recv_cq = iface->super.cq,
                                    .cap     = {sends, receives, 2, 1, UCT_IB_MAX_INLINE},
                                    .qp_type = IBV_QPT_UD};

    iface->super.receives.qp = uct_verbs_create_qp(port->pd, &attr);
    if (iface->super.receives.qp == NULL || (errno = uct_dgram_qp_start(iface, 0)) != 0) {
        return uct_ib_leave_out(port, "making a UD queue pair");
    }
    iface->super.max_inline = attr.cap.max_inline_data;
    iface->inject_wr        = (struct ibv_send_wr){.wr_id      = UCT_IB_WR_SILENT,
                                                   .sg_list    = &iface->inject_sge,
                                                   .num_sge    = 1,
                                                   .opcode     = IBV_WR_SEND_WITH_IMM,
                                                   .send_flags = IBV_SEND_INLINE};
    return UCS_OK;
}

static ucs_status_t uct_ud_iface_open(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                                      uct_iface_t **iface_p)
{
    const uct_ib_port_t *port = ((uct_ib_domain_t *)domain)->port;
    unsigned limit            = (unsigned)ucs_min((unsigned)port->device_attr.max_qp_wr,
                                                  (unsigned)port->device_attr.max_cqe / 4);
    unsigned sends            = (unsigned)ucs_min(UCT_UD_MAX_SENDS, limit);
    unsigned receives =
        (unsigned)ucs_min(ucs_max(port->config.rx_queue_length, UCT_IB_MIN_RECEIVES), limit);
    uct_dgram_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    iface->is_lossy            = true;
    iface->super.receives.size = UCT_UD_BUFFER_SIZE;
    ucs_status_t status = uct_dgram_iface_start(iface, domain, worker, index, sends, receives);
    status = status != UCS_OK ? status : uct_ud_iface_create_qp(iface, sends, receives);
    iface->super.super.latency = 1.5e-6;
    return uct_dgram_iface_finish(iface, status, iface_p);
}

/* For a message that is not signalled, asks for no answer, and starts no timer. */
static bool uct_ud_inject(uct_lane_t *base, uint8_t id, uint64_t header, const void *payload,
                          size_t length)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);
    struct ibv_send_wr *wr   = &iface->inject_wr;
    struct ibv_send_wr *refused;

    if (ucs_unlikely(lane->super.room <= 0 || lane->super.credits <= 0 ||
                     lane->super.num_queued > 0 || ucs_mpool_is_empty(&iface->super.op_pool) ||
                     !uct_dgram_try_lock(iface))) {
        return uct_dgram_inject(base, id, header, payload, length);
    }
    if (ucs_unlikely(iface->queue_room <= 0 || iface->unsignalled >= UCT_DGRAM_SIGNAL_EVERY - 1 ||
                     lane->next != &lane->outgoing || lane->state != UCT_DGRAM_JOINED ||
                     lane->sequence - lane->acked + 1 >= lane->window / 2U ||
                     ucs_list_is_empty(&lane->timed_link))) {
        uct_dgram_unlock(iface);
        return uct_dgram_inject(base, id, header, payload, length);
    }
    uct_ib_op_t *op          = uct_ib_op_start(&lane->super, UCT_IB_OP_INLINE);
    uct_dgram_header_t front = {lane->sequence++, lane->told = lane->expected};
    wr->imm_data = op->immediate = lane->super.immediate | id;
    op->sequence                 = front.sequence;
    op->queue_places             = 0;
    iface->inject_sge.addr = op->sge[0].addr = (uintptr_t)op->bytes;
    iface->inject_sge.length                 = op->sge[0].length =
        (uint32_t)(sizeof(front) + sizeof(header) + length);
    memcpy(op->bytes, &front, sizeof(front));
    op->operands[1] = header;
    ucs_copy(op->bytes + sizeof(front) + sizeof(header), payload, length);
    ucs_list_add_tail(&lane->outgoing, &op->queue_link);
    wr->wr.ud.ah          = lane->host->ah;
    wr->wr.ud.remote_qpn  = lane->super.source_qp;
    wr->wr.ud.remote_qkey = lane->qkey;
    iface->queue_room--;
    iface->unsignalled++;
    int error = ibv_post_send(iface->super.receives.qp, wr, &refused);
    uct_dgram_unlock(iface);
    if (ucs_unlikely(error != 0)) {
        uct_ib_iface_fail(&iface->super, "posting a datagram", error);
    }
    return true;
}

static unsigned uct_ud_progress(uct_poller_t *poller)
{
    uct_dgram_iface_t *iface = (uct_dgram_iface_t *)poller;
    const struct ibv_wc *wc  = iface->super.completions;
    uct_dgram_lane_t *lane;

    if (ucs_unlikely(iface->super.has_backlog || !uct_dgram_try_lock(iface))) {
        return uct_ib_iface_progress_all(poller);
    }
    int count = ibv_poll_cq(iface->super.cq, UCT_IB_BATCH, iface->super.completions);
    if (count == 0 && !iface->has_news) {
        uct_dgram_unlock(iface);
        return 0;
    }
    if (count != 1 || iface->has_news || !(wc->wr_id & UCT_IB_WR_RECEIVE) ||
        (lane = uct_dgram_plain_receive(iface, wc, true)) == NULL) {
        return uct_dgram_report(iface, count);
    }
    uct_dgram_deliver_plain(iface, lane, wc, UCT_DGRAM_GRH + UCT_DGRAM_UD_HEADER);
    return 1;
}

/* It asks for the acknowledgement, which would else come a millisecond later. */
static ucs_status_t uct_ud_flush(uct_lane_t *base, uct_completion_t *comp)
{
    uct_dgram_lane_t *lane   = (uct_dgram_lane_t *)base;
    uct_dgram_iface_t *iface = uct_dgram_lane_iface(lane);

    if (lane->super.num_queued > 0 && lane->super.failure == UCS_OK && !lane->super.is_closing) {
        iface->super.ops.post(&lane->super);
    }
    if (!ucs_list_is_empty(&lane->super.ops) && !iface->super.is_abandoned) {
        uct_dgram_lock(iface);
        if (!ucs_list_is_empty(&lane->outgoing)) {
            uct_dgram_lane_say(lane, UCT_DGRAM_PING);
        }
        uct_dgram_leave(iface);
    }
    return uct_ib_flush(base, comp);
}

static bool uct_ud_lane_has_rail(uct_lane_t *base)
{
    uct_dgram_lane_t *lane = (uct_dgram_lane_t *)base;

    uct_dgram_lock(uct_dgram_lane_iface(lane));
    bool is_ready = uct_dgram_rail_is_ready(lane);
    uct_dgram_unlock(uct_dgram_lane_iface(lane));
    return is_ready;
}

/* Soon after a rail was refused, a buffer is not even registered for one. */
static bool uct_ud_lane_may_get_rail(uct_lane_t *lane)
{
    return lane->iface->worker->now >= ((uct_dgram_iface_t *)lane->iface)->rail_time ||
           uct_ud_lane_has_rail(lane);
}

static ucs_status_t uct_ud_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_ud_lane_may_get_rail(lane) ? uct_ib_get(lane, rma, comp) : UCS_ERR_UNSUPPORTED;
}

static ucs_status_t uct_ud_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_ud_lane_may_get_rail(lane) ? uct_ib_put(lane, rma, comp) : UCS_ERR_UNSUPPORTED;
}

/* Closing the lane stops its rail, and with that the peer's access. */
static ucs_status_t uct_ud_lend(uct_lane_t *lane, void *address, size_t length, unsigned access,
                                uct_mem_t **mem_p)
{
    return ((uct_dgram_lane_t *)lane)->caps != 0
               ? uct_ib_lend(lane, address, length, access, NULL, mem_p)
               : UCS_ERR_UNSUPPORTED;
}

static ucs_status_t uct_ud_mem_reg(uct_domain_t *domain, void *address, size_t length,
                                   unsigned access, uct_mem_t **mem_p)
{
    return ((uct_dgram_domain_t *)domain)->address.caps != 0
               ? uct_ib_mem_reg(domain, address, length, access, mem_p)
               : UCS_ERR_UNSUPPORTED;
}

/* It has no put_inject: the rail could be refused or leave, and nobody would send the bytes again.
 */
const uct_transport_t uct_ud_transport = {
    .name         = "ud",
    .wire_id      = UCT_WIRE_ID_UD,
    .is_network   = true,
    .domains_open = uct_ud_domains_open,
    .domain_close = uct_dgram_domain_close,
    .iface_open   = uct_ud_iface_open,
    .iface_close  = uct_ib_iface_close,
    .reachable    = uct_dgram_reachable,
    .distance     = uct_dgram_distance,
    .poller       = {uct_ud_progress, uct_ib_iface_tick, uct_dgram_arm},
    .lane_open    = uct_dgram_lane_open,
    .lane_close   = uct_ib_lane_close,
    .send         = uct_ib_send,
    .inject       = uct_ud_inject,
    .flush        = uct_ud_flush,
    .get          = uct_ud_get,
    .put          = uct_ud_put,
    .lend         = uct_ud_lend,
    .take_back    = uct_ib_take_back,
    .mem_reg      = uct_ud_mem_reg,
    .mem_import   = uct_ib_mem_import,
    .mem_dereg    = uct_ib_mem_dereg,
};
