/* Opening, probing and closing lanes, with control packets.
 *
 * When both ends open a lane at once, the OPEN of the lower worker id wins. That end answers the
 * other's with RETRY, which matters only if the lane behind it is still alone. */
#include "srd.h"

#include <ucs/debug/log.h>

#include <errno.h>
#include <string.h>

#define UCT_SRD_FIRST_PART   0xefa0 /* it shares no RDMA with later parts */
#define UCT_SRD_BUFFER_PAUSE (100 * UCS_USEC)
#define UCT_SRD_CLOSE_GRACE  UCS_MSEC

static void uct_srd_lane_say(uct_srd_lane_t *lane, uct_srd_control_kind_t kind)
{
    lane->controls_due |= UCS_BIT(kind);
    uct_ib_lane_need_attention(&lane->super);
}

static uct_srd_lane_t *uct_srd_lane_create(uct_srd_iface_t *iface, const uct_lane_key_t *key,
                                           const uct_srd_address_t *peer, uint64_t secret)
{
    uct_srd_domain_t *domain = uct_srd_iface_domain(iface);
    uct_srd_lane_t *lane     = (uct_srd_lane_t *)uct_ib_lane_create(&iface->super, key);

    if (lane == NULL) {
        return NULL;
    }
    if ((lane->host = uct_srd_host_get(domain, peer->gid)) == NULL) {
        ucs_warn_once("%s cannot reach another host: ibv_create_ah failed (%s); its limit is %d",
                      domain->super.resource.device, strerror(errno),
                      domain->super.device_attr.max_ah);
        uct_ib_lane_free(&lane->super);
        return NULL;
    }
    uct_lane_t *limits  = &lane->super.super;
    limits->max_message = (uint32_t)ucs_min(peer->max_message, domain->address.max_message);
    limits->max_inject =
        (uint32_t)(ucs_max(iface->max_inline, sizeof(uint64_t)) - sizeof(uint64_t));
    limits->max_rma = domain->efa.max_rdma_size;
    if ((peer->part == UCT_SRD_FIRST_PART) == (domain->address.part == UCT_SRD_FIRST_PART)) {
        lane->shared_caps = peer->caps & domain->address.caps;
    }
    lane->super.max_inline = iface->max_inline;
    lane->super.source_qp  = peer->qp_number;
    lane->ah               = lane->host->ah;
    lane->peer_secret      = secret;
    lane->qkey             = uct_srd_qkey(secret);
    lane->control          = (uct_ib_op_t){.lane = &lane->super, .kind = UCT_IB_OP_CONTROL};
    ucs_list_init(&lane->early);
    ucs_list_init(&lane->backoff.refused);
    uct_srd_resend_start(iface);
    ucs_hash_insert(&iface->by_key, &lane->node, uct_lane_key_hash(key));
    return lane;
}

static void uct_srd_lane_join(uct_srd_lane_t *lane, uint16_t number, uint64_t domain_id)
{
    lane->peer_number                = number;
    lane->super.immediate            = (uint32_t)number << UCT_IB_NUMBER_SHIFT;
    lane->super.super.peer_domain_id = domain_id;
    lane->super.super.caps           = lane->shared_caps;
    lane->controls_due &= ~UCS_BIT(UCT_SRD_OPEN);
}

ucs_status_t uct_srd_lane_open(uct_iface_t *iface, const uct_peer_t *peer, uint64_t channel,
                               uint8_t path, uct_lane_t **lane_p)
{
    uct_lane_key_t key = uct_lane_key(peer, channel, path);
    uct_srd_lane_t *lane =
        uct_srd_lane_create((uct_srd_iface_t *)iface, &key, peer->address, peer->secret);

    if (lane == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (peer->worker_id == iface->worker->id && peer->iface_index == iface->index) {
        uct_srd_lane_join(lane, lane->super.number, iface->domain->id);
        uct_ib_lane_connected(&lane->super);
    } else {
        uct_srd_lane_say(lane, UCT_SRD_OPEN);
        uct_srd_lane_attend(&lane->super);
    }
    *lane_p = &lane->super.super;
    return UCS_OK;
}

/* The lane with this key that is joined with `peer_number`; with 0, one that could be joined. */
static uct_srd_lane_t *uct_srd_lane_find(const uct_srd_iface_t *iface, const uct_lane_key_t *key,
                                         uint16_t peer_number)
{
    ucs_hash_node_t *oldest = ucs_hash_find(&iface->by_key, uct_lane_key_hash(key));

    for (ucs_hash_node_t *node = oldest; node != NULL; node = ucs_hash_next(oldest, node)) {
        uct_srd_lane_t *lane = ucs_container_of(node, uct_srd_lane_t, node);
        if (uct_lane_key_equal(&lane->super.super.key, key) && lane->peer_number == peer_number &&
            (peer_number != 0 || (!lane->super.is_closing && lane->super.failure == UCS_OK))) {
            return lane;
        }
    }
    return NULL;
}

static void uct_srd_handle_open(uct_srd_iface_t *iface, const uct_lane_key_t *key,
                                const uct_srd_control_t *open)
{
    const uct_iface_t *own = &iface->super.super;
    uct_srd_lane_t *lane   = uct_srd_lane_find(iface, key, 0);
    bool is_new            = lane == NULL;

    if (!is_new && (own->worker->id != key->worker_id ? own->worker->id < key->worker_id
                                                      : own->index < key->iface_index)) {
        uct_srd_lane_say(lane, UCT_SRD_RETRY);
        return;
    }
    if (is_new && (lane = uct_srd_lane_create(iface, key, &open->address, open->secret)) == NULL) {
        return;
    }
    uct_srd_lane_join(lane, open->number, open->domain_id);
    uct_srd_lane_say(lane, UCT_SRD_ACCEPT);
    if (is_new) {
        own->worker->upcalls->accepted(&lane->super.super);
    }
}

void uct_srd_handle_control(uct_srd_iface_t *iface, const void *data, size_t length)
{
    const uct_srd_control_t *control = data;

    if (length != sizeof(*control) || control->address.version != UCT_SRD_VERSION ||
        control->your_secret != iface->super.super.worker->secret || control->number == 0 ||
        control->address.max_message < UCT_MIN_MESSAGE) {
        return;
    }
    uct_lane_key_t key   = {control->worker_id, control->channel, control->iface_index,
                            control->path};
    uct_srd_lane_t *lane = uct_srd_lane_find(iface, &key, control->number);

    if (control->kind == UCT_SRD_OPEN && lane == NULL) {
        uct_srd_handle_open(iface, &key, control);
    } else if (control->kind == UCT_SRD_ACCEPT) {
        lane = (uct_srd_lane_t *)iface->super.by_number[control->your_number];
        if (lane != NULL && lane->peer_number == 0 &&
            uct_lane_key_equal(&lane->super.super.key, &key)) {
            uct_srd_lane_join(lane, control->number, control->domain_id);
            uct_ib_lane_connected(&lane->super);
        }
    } else if (control->kind == UCT_SRD_RETRY && lane == NULL) {
        if ((lane = uct_srd_lane_find(iface, &key, 0)) != NULL) {
            uct_srd_lane_say(lane, UCT_SRD_OPEN);
        }
    } else if (control->kind == UCT_SRD_CLOSE && lane != NULL) {
        /* It left after the last message was delivered, but may have been reported before it. */
        lane->end_time =
            ucs_time_now() + (control->sequence == lane->expected ? 0 : UCT_SRD_CLOSE_GRACE);
        uct_ib_lane_need_attention(&lane->super);
    }
}

static void uct_srd_lane_queue_control(uct_srd_lane_t *lane)
{
    const uct_iface_t *iface  = lane->super.super.iface;
    uct_srd_control_t control = {.worker_id   = iface->worker->id,
                                 .secret      = iface->worker->secret,
                                 .your_secret = lane->peer_secret,
                                 .domain_id   = iface->domain->id,
                                 .channel     = lane->super.super.key.channel,
                                 .sequence    = lane->super.immediate & -UCT_IB_SEQUENCE_STEP,
                                 .number      = lane->super.number,
                                 .your_number = lane->peer_number,
                                 .iface_index = iface->index,
                                 .path        = lane->super.super.key.path,
                                 .kind        = (uint8_t)__builtin_ctz(lane->controls_due)};

    memcpy(&control.address, iface->address, sizeof(control.address));
    memcpy(uct_ib_op_take_buffer(&lane->control, sizeof(control)), &control, sizeof(control));
    lane->controls_due &= lane->controls_due - 1;
    uct_ib_op_enqueue(&lane->control);
}

/* The end that accepts sends no message before the other has its answer. */
void uct_srd_control_done(uct_srd_lane_t *lane)
{
    if (((const uct_srd_control_t *)lane->control.buffer->data)->kind == UCT_SRD_ACCEPT) {
        uct_ib_lane_connected(&lane->super);
    }
    uct_ib_op_release(&lane->control);
    uct_ib_lane_need_attention(&lane->super);
}

void uct_srd_lane_attend(uct_ib_lane_t *base)
{
    uct_srd_lane_t *lane = (uct_srd_lane_t *)base;

    if (lane->end_time != 0 && base->failure == UCS_OK) {
        if (ucs_time_now() < lane->end_time) {
            uct_ib_lane_sleep(base, lane->end_time);
        } else {
            lane->has_said_close = true;
            uct_ib_lane_fail(base, UCS_ERR_CONNECTION_RESET, NULL);
        }
    }
    if (__atomic_load_n(&lane->backoff.is_waiting, __ATOMIC_RELAXED)) {
        uct_srd_resend_attend(lane);
    }
    if (lane->controls_due != 0 && lane->control.buffer == NULL) {
        if (uct_ib_iface_has_buffer(uct_ib_lane_iface(base))) {
            uct_srd_lane_queue_control(lane);
        } else {
            uct_ib_lane_sleep(base, ucs_time_now() + UCT_SRD_BUFFER_PAUSE);
        }
    }
    if (base->num_queued > 0) {
        uct_srd_lane_post(base);
    }
}

void uct_srd_lane_probe(uct_ib_lane_t *base)
{
    uct_srd_lane_t *lane = (uct_srd_lane_t *)base;

    if (lane->controls_due == 0 && lane->control.buffer == NULL) {
        uct_srd_lane_say(lane, UCT_SRD_PING);
    }
}

/* The queue pair lives on, so only deregistration ends the peer's access. */
void uct_srd_lane_stop(uct_ib_lane_t *lane)
{
    ucs_rcache_revoke(uct_ib_iface_domain(uct_ib_lane_iface(lane))->rcache, lane);
}

bool uct_srd_lane_release(uct_ib_lane_t *base, bool is_forced)
{
    uct_srd_lane_t *lane   = (uct_srd_lane_t *)base;
    uct_srd_iface_t *iface = uct_srd_lane_iface(lane);

    if (!lane->has_said_close) {
        lane->has_said_close = true;
        uct_srd_lane_say(lane, UCT_SRD_CLOSE);
    }
    if (!is_forced && (lane->controls_due != 0 || lane->control.buffer != NULL)) {
        return false;
    }
    uct_srd_lane_drop_early(lane);
    ucs_hash_remove(&iface->by_key, &lane->node);
    uct_srd_host_put(uct_srd_iface_domain(iface), lane->host);
    return true;
}
