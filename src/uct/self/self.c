/* A worker's lanes to itself. Messages are copied into a queue and delivered by progress. */
#include <uct/api/uct.h>

#include <ucs/datastruct/list.h>
#include <ucs/datastruct/mpool.h>
#include <ucs/sys/copy.h>

#include <stdlib.h>

#define UCT_SELF_MAX_MESSAGE (8 * UCS_KIB)
#define UCT_SELF_MAX_QUEUED  64 /* past this, senders wait in the layer above */

typedef struct uct_self_lane {
    uct_lane_t super;
    ucs_list_t link;
    struct uct_self_lane *other; /* itself, or its twin; NULL once that is destroyed */
    bool is_offered;             /* its twin opened it, and `accepted` is yet to come */
    bool is_reported;            /* as failed */
    bool closing;
} uct_self_lane_t;

typedef struct {
    ucs_list_t link;
    uct_self_lane_t *lane;
    uint32_t length;
    uint8_t id;
    char data[UCT_SELF_MAX_MESSAGE];
} uct_self_message_t;

typedef struct {
    uct_iface_t super;
    ucs_list_t lanes;
    ucs_list_t waiting; /* lanes that are closing or were refused */
    ucs_list_t queue;
    unsigned num_queued;
    ucs_mpool_t messages;
} uct_self_iface_t;

extern const uct_transport_t uct_self_transport;

static uct_resource_t uct_self_resource = {"self", "memory"};
static uct_domain_t uct_self_twins      = {&uct_self_transport, 1, &uct_self_resource, 1};

uct_domain_t *uct_twin_domain(void)
{
    return &uct_self_twins;
}

static uct_self_iface_t *uct_self_lane_iface(const uct_lane_t *lane)
{
    return (uct_self_iface_t *)lane->iface;
}

static void uct_self_lane_wait(uct_self_lane_t *lane)
{
    uct_self_iface_t *iface = uct_self_lane_iface(&lane->super);

    ucs_list_del(&lane->link);
    ucs_list_add_tail(&iface->waiting, &lane->link);
    uct_poller_activate(&iface->super.poller);
}

UCS_INLINE void uct_self_enqueue(uct_lane_t *lane, uct_self_message_t *queued, uint8_t id,
                                 size_t length)
{
    uct_self_iface_t *iface = uct_self_lane_iface(lane);

    queued->lane   = ((uct_self_lane_t *)lane)->other;
    queued->id     = id;
    queued->length = (uint32_t)length;
    ucs_list_add_tail(&iface->queue, &queued->link);
    iface->num_queued++;
    uct_poller_activate(&iface->super.poller);
}

static bool uct_self_inject(uct_lane_t *lane, uint8_t id, uint64_t header, const void *payload,
                            size_t length)
{
    uct_self_iface_t *iface = uct_self_lane_iface(lane);

    if (iface->num_queued == UCT_SELF_MAX_QUEUED || ucs_mpool_is_empty(&iface->messages)) {
        return false;
    }
    uct_self_message_t *queued = ucs_mpool_take(&iface->messages);
    uct_self_enqueue(lane, queued, id, sizeof(header) + length);
    memcpy(queued->data, &header, sizeof(header));
    ucs_copy(queued->data + sizeof(header), payload, length);
    return true;
}

static ucs_status_t uct_self_send(uct_lane_t *base, const uct_message_t *message,
                                  uct_completion_t *comp)
{
    uct_self_lane_t *lane   = (uct_self_lane_t *)base;
    uct_self_iface_t *iface = uct_self_lane_iface(base);

    if (iface->num_queued == UCT_SELF_MAX_QUEUED) {
        uct_self_lane_wait(lane);
        return UCS_ERR_NO_RESOURCE;
    }
    uct_self_message_t *queued = ucs_mpool_get(&iface->messages);
    if (queued == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_self_enqueue(base, queued, message->id, uct_message_write(message, queued->data));
    return UCS_OK;
}

/* A twin that has closed has taken its buffers back. */
static ucs_status_t uct_self_copy(const uct_lane_t *lane, void *to, const void *from, size_t length)
{
    if (((const uct_self_lane_t *)lane)->other == NULL) {
        return UCS_ERR_CONNECTION_RESET;
    }
    memmove(to, from, length);
    return UCS_OK;
}

static ucs_status_t uct_self_get(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_self_copy(lane, rma->buffer, (const void *)rma->remote.address, rma->length);
}

static ucs_status_t uct_self_put(uct_lane_t *lane, const uct_rma_t *rma, uct_completion_t *comp)
{
    return uct_self_copy(lane, (void *)rma->remote.address, rma->buffer, rma->length);
}

static void uct_self_lane_announce(uct_self_lane_t *lane)
{
    if (ucs_unlikely(lane->is_offered)) {
        lane->is_offered = false;
        lane->super.iface->worker->upcalls->accepted(&lane->super);
    }
}

/* Delivers what is queued now; what the handlers send waits for the next call. */
static unsigned uct_self_deliver(uct_self_iface_t *iface)
{
    unsigned count = iface->num_queued;

    for (unsigned i = 0; i < count; i++) {
        uct_self_message_t *message = ucs_list_first(&iface->queue, uct_self_message_t, link);
        ucs_list_del(&message->link);
        iface->num_queued--;
        if (message->lane != NULL) {
            uct_self_lane_announce(message->lane);
        }
        if (message->lane != NULL && !message->lane->closing) {
            iface->super.worker->handlers[message->id](&message->lane->super, message->data,
                                                       message->length);
        }
        ucs_mpool_put(&iface->messages, message);
    }
    return count;
}

static void uct_self_lane_finish(uct_self_iface_t *iface, uct_self_lane_t *lane)
{
    ucs_list_for_each(uct_self_message_t, message, &iface->queue, link) {
        if (message->lane == lane) {
            ucs_list_del(&message->link);
            iface->num_queued--;
            ucs_mpool_put(&iface->messages, message);
        }
    }
    if (lane->other != NULL && lane->other != lane) {
        lane->other->other = NULL;
        uct_self_lane_wait(
            lane->other); /* for the next call, which first delivers what is queued */
    }
    iface->super.worker->upcalls->closed(&lane->super);
    free(lane);
}

static void uct_self_lane_serve(uct_self_iface_t *iface, uct_self_lane_t *lane)
{
    const uct_upcalls_t *upcalls = iface->super.worker->upcalls;

    ucs_list_add_tail(&iface->lanes, &lane->link);
    if (lane->is_offered) {
        uct_self_lane_wait(lane);
        uct_self_lane_announce(lane);
    } else if (lane->other != NULL) {
        upcalls->writable(&lane->super);
    } else if (!lane->is_reported) {
        lane->is_reported = true;
        upcalls->failed(&lane->super, UCS_ERR_CONNECTION_RESET);
    }
}

static unsigned uct_self_progress(uct_poller_t *poller)
{
    uct_self_iface_t *iface = (uct_self_iface_t *)poller;
    unsigned count          = uct_self_deliver(iface);
    ucs_list_t due;

    ucs_list_init(&due);
    ucs_list_splice_tail(&due, &iface->waiting);
    for (; !ucs_list_is_empty(&due); count++) {
        uct_self_lane_t *lane = ucs_list_first(&due, uct_self_lane_t, link);
        ucs_list_del(&lane->link);
        if (lane->closing) {
            uct_self_lane_finish(iface, lane);
        } else {
            uct_self_lane_serve(iface, lane);
        }
    }
    if (iface->num_queued == 0 && ucs_list_is_empty(&iface->waiting)) {
        uct_poller_deactivate(poller);
    }
    return count;
}

static ucs_status_t uct_self_arm(uct_poller_t *poller, ucs_time_t *deadline)
{
    return poller->worker->active & poller->bit ? UCS_ERR_BUSY : UCS_OK;
}

static uct_self_lane_t *uct_self_lane_create(uct_iface_t *iface, const uct_lane_key_t *key)
{
    uct_self_lane_t *lane = calloc(1, sizeof(*lane));

    if (lane == NULL) {
        return NULL;
    }
    uct_lane_init(&lane->super, iface, key);
    lane->other             = lane;
    lane->super.max_message = UCT_SELF_MAX_MESSAGE;
    /* The caller of an inject does not wake its own worker. */
    lane->super.max_inject = iface->worker->wakeup ? 0 : UCT_SELF_MAX_MESSAGE - sizeof(uint64_t);
    lane->super.max_rma    = UCS_BIT(30);
    lane->super.caps       = UCT_LANE_CAP_GET | UCT_LANE_CAP_PUT;
    lane->super.peer_domain_id = iface->domain->id;
    ucs_list_add_tail(&((uct_self_iface_t *)iface)->lanes, &lane->link);
    return lane;
}

static ucs_status_t uct_self_lane_open(uct_iface_t *iface, const uct_peer_t *peer, uint64_t channel,
                                       uint8_t path, uct_lane_t **lane_p)
{
    uct_lane_key_t key = uct_lane_key(peer, channel, path);

    ucs_list_for_each(uct_self_lane_t, offered, &((uct_self_iface_t *)iface)->waiting, link) {
        if (offered->is_offered && offered->super.key.channel == channel) {
            offered->is_offered = false;
            *lane_p             = &offered->super;
            return UCS_OK;
        }
    }
    uct_self_lane_t *lane = uct_self_lane_create(iface, &key);
    if (lane == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (iface->domain == &uct_self_twins) {
        key.channel ^= 1;
        if ((lane->other = uct_self_lane_create(iface, &key)) == NULL) {
            ucs_list_del(&lane->link);
            free(lane);
            return UCS_ERR_NO_MEMORY;
        }
        lane->other->other      = lane;
        lane->other->is_offered = true;
        uct_self_lane_wait(lane->other);
    }
    *lane_p = &lane->super;
    return UCS_OK;
}

static void uct_self_lane_close(uct_lane_t *base)
{
    uct_self_lane_t *lane = (uct_self_lane_t *)base;

    lane->closing = true;
    uct_self_lane_wait(lane);
}

static unsigned uct_self_reachable(const uct_iface_t *iface, const uct_peer_t *peer,
                                   const char **why)
{
    *why = "it is another worker";
    return peer->worker_id == iface->worker->id && peer->secret == iface->worker->secret;
}

static ucs_status_t uct_self_iface_open(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                                        uct_iface_t **iface_p)
{
    uct_self_iface_t *iface = calloc(1, sizeof(*iface));

    if (iface == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_iface_init(&iface->super, domain, worker, index);
    iface->super.rndv_threshold = UCT_SELF_MAX_MESSAGE;
    iface->super.latency        = 30e-9;
    iface->super.bandwidth      = 12e9;
    ucs_list_init(&iface->lanes);
    ucs_list_init(&iface->waiting);
    ucs_list_init(&iface->queue);
    ucs_mpool_init(&iface->messages, sizeof(uct_self_message_t));
    *iface_p = &iface->super;
    return UCS_OK;
}

static void uct_self_iface_close(uct_iface_t *base)
{
    uct_self_iface_t *iface = (uct_self_iface_t *)base;

    ucs_list_splice_tail(&iface->lanes, &iface->waiting);
    ucs_list_for_each(uct_self_lane_t, lane, &iface->lanes, link) {
        free(lane);
    }
    ucs_mpool_cleanup(&iface->messages);
    free(iface);
}

static ucs_status_t uct_self_domains_open(uct_selection_t *selection, const ucs_config_t *config,
                                          uct_domain_list_t *list)
{
    if (!uct_selection_has_transport(selection, uct_self_resource.transport) ||
        !uct_selection_has_device(selection, UCT_DEVICE_SELF, uct_self_resource.device)) {
        return UCS_OK;
    }
    uct_domain_t *domain = malloc(sizeof(*domain));
    if (domain == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_domain_init(domain, &uct_self_transport);
    domain->resources     = &uct_self_resource;
    domain->num_resources = 1;
    return uct_domain_append(list, domain);
}

static void uct_self_domain_close(uct_domain_t *domain)
{
    free(domain);
}

const uct_transport_t uct_self_transport = {
    .name         = "self",
    .wire_id      = UCT_WIRE_ID_SELF,
    .domains_open = uct_self_domains_open,
    .domain_close = uct_self_domain_close,
    .iface_open   = uct_self_iface_open,
    .iface_close  = uct_self_iface_close,
    .reachable    = uct_self_reachable,
    .poller       = {.progress = uct_self_progress, .arm = uct_self_arm},
    .lane_open    = uct_self_lane_open,
    .lane_close   = uct_self_lane_close,
    .send         = uct_self_send,
    .inject       = uct_self_inject,
    .get          = uct_self_get,
    .put          = uct_self_put,
};
