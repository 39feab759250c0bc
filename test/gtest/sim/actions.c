/* The steps of a random program. Each may also run inside a callback. */
#include "world.h"

#include <ucp/base/context.h>

#include <string.h>

#define AM_REQUEST 1
#define AM_REPLY   2

static size_t random_length(size_t limit)
{
    static const size_t scales[] = {1, 9, 65, 300, 3000};

    if (world.has_large_messages && sim_chance(300)) {
        return sim_below(limit + 1);
    }
    return sim_below(ucs_min(scales[sim_below(ucs_array_size(scales))], limit + 1));
}

static void start_tag_send(link_t *link, op_t *fenced_put)
{
    op_t *op = op_new(OP_TAG_SEND, link->from, link, random_length(MAX_LENGTH), NULL);
    ucp_request_param_t param;
    void *buffer = op_prepare(op, &param, true);

    op->fenced_put = fenced_put;
    op->tag = (ucp_tag_t)(op->id + 1) << TAG_ID_SHIFT | link->from->index << 4 | sim_below(2);
    op_started(op, (sim_chance(200) ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
                       link->ep, buffer, op->count, op->tag, &param));
}

static void act_tag_send(link_t *link)
{
    start_tag_send(link, NULL);
}

static void act_tag_receive(link_t *link)
{
    size_t room = world.has_large_messages ? MAX_LENGTH : 3000;
    op_t *op    = op_new(OP_TAG_RECV, link->from, NULL, sim_chance(100) ? 50 : room, NULL);
    ucp_request_param_t param;
    void *buffer = op_prepare(op, &param, true);

    op->tag  = link->to->index << 4 | sim_below(2);
    op->mask = (sim_chance(512) ? TAG_CLASS : 0) | (sim_chance(512) ? TAG_SOURCE : 0);
    op_started(op,
               ucp_tag_recv_nbx(op->node->worker, buffer, op->count, op->tag, op->mask, &param));
}

static bool probe(node_t *node)
{
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message = ucp_tag_probe_nb(node->worker, 0, 0, 1, &info);

    if (message != NULL) {
        op_t *send = &world.ops[(info.sender_tag >> TAG_ID_SHIFT) - 1];
        CHECK(send->tag == info.sender_tag && send->length == info.length && send->kept == NULL);
        send->kept  = message;
        send->order = ++world.clock;
    }
    return message != NULL;
}

static void act_probe(link_t *link)
{
    probe(link->from);
}

/* Receives a probed message, or the data of an active message. */
static void take(op_t *send)
{
    bool is_tagged = send->kind == OP_TAG_SEND;
    node_t *node   = send->link->to;
    void *kept     = send->kept;
    ucp_request_param_t param;

    send->kept = NULL;
    if (!is_tagged && (sim_chance(200) || host_allocation_failures != 0)) {
        ucp_am_data_release(node->worker, kept);
        return;
    }
    op_t *op     = op_new(is_tagged ? OP_TAG_RECV : OP_AM_RECV, node, NULL, send->length, NULL);
    void *buffer = op_prepare(op, &param, true);
    op->order    = send->order;
    op->bytes    = send->bytes;
    op->partner  = send;
    ucs_status_ptr_t result =
        is_tagged ? ucp_tag_msg_recv_nbx(node->worker, buffer, op->count, kept, &param)
                  : ucp_am_recv_data_nbx(node->worker, kept, buffer, op->count, &param);
    if (result == UCS_STATUS_PTR(UCS_ERR_NO_MEMORY) && op->info.sender_tag == 0) {
        send->kept = kept; /* there was no request for it */
    }
    op_started(op, result);
}

static bool take_one(node_t *node)
{
    for (op_t *send = world.ops; send < world.ops + world.num_ops; send++) {
        if (send->kept != NULL && send->link->to == node) {
            take(send);
            return true;
        }
    }
    return false;
}

static void act_take(link_t *link)
{
    take_one(link->from);
}

void act_cancel(op_t *op)
{
    if (op->request != NULL) {
        op->is_canceled = op->kind == OP_TAG_RECV || op->kind == OP_STREAM_RECV;
        ucp_request_cancel(op->node->worker, op->request);
    }
}

static void act_cancel_any(link_t *link)
{
    op_t *op = &world.ops[sim_below(world.num_ops + 1)];

    if (op < world.ops + world.num_ops && op->node == link->from) {
        act_cancel(op);
    }
}

static void start_am(link_t *link, op_t *fenced_put)
{
    static const uint32_t protocols[] = {0, 0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    op_t *op = op_new(OP_AM_SEND, link->from, link, random_length(MAX_LENGTH), NULL);
    ucp_request_param_t param;
    void *buffer = op_prepare(op, &param, true);

    op->fenced_put    = fenced_put;
    op->header_length = sizeof(op->id) + random_length(600);
    /* A closed endpoint drops a message that wants a reply, and a rendezvous then fails. */
    op->wants_reply = sim_chance(200) && is_disturbed(link->from, link->to);
    uint8_t *header = memcpy(host_allocate(op->header_length), world.noise, op->header_length);
    memcpy(header, &op->id, sizeof(op->id));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    param.flags = protocols[sim_below(4)] | UCP_AM_SEND_FLAG_COPY_HEADER |
                  (op->wants_reply ? UCP_AM_SEND_FLAG_REPLY : 0);
    ucs_status_ptr_t result =
        ucp_am_send_nbx(link->ep, AM_REQUEST, header, op->header_length, buffer, op->count, &param);
    host_release(memset(header, 0, op->header_length));
    op_started(op, result);
}

static void act_am_send(link_t *link)
{
    start_am(link, NULL);
}

static ucs_status_t on_am(void *arg, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    bool is_rndv = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    unsigned id;

    memcpy(&id, header, sizeof(id));
    op_t *send = &world.ops[id];
    CHECK(id < world.num_ops && send->kind == OP_AM_SEND && send->link->to == arg);
    CHECK(send->length == length && send->header_length == header_length);
    CHECK(memcmp((const char *)header + sizeof(id), world.noise + sizeof(id),
                 header_length - sizeof(id)) == 0);
    CHECK(is_rndv || length == 0 || memcmp(data, send->bytes, length) == 0);
    CHECK(id >= send->link->last_am);
    check_put_is_ahead(send->fenced_put);
    TRACE("op %u arrives\n", id);
    send->link->last_am = id + 1;
    send->is_delivered  = true;
    if (send->wants_reply) {
        ucs_status_ptr_t reply = ucp_am_send_nbx(param->reply_ep, AM_REPLY, NULL, 0, world.noise,
                                                 random_length(3000), &(ucp_request_param_t){0});
        if (UCS_PTR_IS_PTR(reply)) {
            ucp_request_free(reply);
        }
    }
    if (is_rndv || (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA)) {
        send->kept = data;
        if (sim_chance(512)) {
            take(send);
        }
        return UCS_INPROGRESS;
    }
    if (!world.is_ending && sim_chance(200)) {
        act_randomly(arg);
    }
    return UCS_OK;
}

static ucs_status_t on_reply(void *arg, void *data, size_t length, ucp_ep_h ep, unsigned flags)
{
    CHECK(memcmp(data, world.noise, length) == 0);
    return UCS_OK;
}

void act_set_handlers(node_t *node)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id    = AM_REQUEST,
        .flags = sim_chance(300) ? UCP_AM_FLAG_PERSISTENT_DATA : 0,
        .cb    = on_am,
        .arg   = node,
    };

    while (ucp_worker_set_am_recv_handler(node->worker, &param) != UCS_OK ||
           ucp_worker_set_am_handler(node->worker, AM_REPLY, on_reply, NULL, 0) != UCS_OK) {
        CHECK(world.may_fail);
    }
}

static void act_stream_send(link_t *link)
{
    op_t *op = op_new(OP_STREAM_SEND, link->from, link, random_length(3000),
                      stream_bytes(link->from, link->to, link->generation) + link->stream_sent);
    ucp_request_param_t param;
    void *buffer = op_prepare(op, &param, true);

    /* A send that could not start leaves no bytes, and the next must know that at once. */
    param.op_attr_mask &= host_allocation_failures != 0 ? ~UCP_OP_ATTR_FLAG_NO_IMM_CMPL : ~0;
    op_started(op, ucp_stream_send_nbx(link->ep, buffer, op->count, &param));
    link->stream_sent += op->status < UCS_OK ? 0 : op->length;
}

static ucs_status_t stream_receive(link_t *link, size_t length)
{
    op_t *op = op_new(OP_STREAM_RECV, link->from, link, length, NULL);
    ucp_request_param_t param;
    void *buffer = op_prepare(op, &param, false);

    op_started(op, ucp_stream_recv_nbx(link->ep, buffer, op->count, &op->info.length, &param));
    return op->status;
}

static void act_stream_receive(link_t *link)
{
    stream_receive(link, 1 + random_length(3000));
}

static void start_get(link_t *link, const uint8_t *target, const uint8_t *bytes, size_t length,
                      op_t *fenced_put)
{
    op_t *op = op_new(OP_GET, link->from, link, length, bytes);
    ucp_request_param_t param;
    void *buffer = op_prepare(op, &param, true);

    op->fenced_put = fenced_put;
    op_started(op, ucp_get_nbx(link->ep, buffer, op->count, (uintptr_t)target, link->rkey, &param));
}

static void act_get(link_t *link)
{
    size_t length = random_length(REGION_PART);
    size_t offset = sim_below(REGION_PART - length + 1);

    start_get(link, link->to->region.readable + offset, world.noise + offset, length, NULL);
}

static op_t *start_put(link_t *link, uint8_t *target, size_t length)
{
    op_t *op = op_new(OP_PUT, link->from, link, length, NULL);
    ucp_request_param_t param;
    void *buffer = op_prepare(op, &param, true);

    op->target = target;
    op_started(op, ucp_put_nbx(link->ep, buffer, op->count, (uintptr_t)target, link->rkey, &param));
    return op;
}

/* Any kind of operation may follow it behind a fence. */
static void act_put(link_t *link)
{
    node_t *to    = link->to;
    size_t length = random_length(REGION_PART - to->region_used);

    to->region_used += length;
    op_t *op = start_put(link, to->region.writable + to->region_used - length, length);
    if (sim_chance(400)) {
        return;
    }
    CHECK(ucp_worker_fence(link->from->worker) == UCS_OK);
    switch (sim_below(4)) {
    case 0:
        start_get(link, op->target, op->bytes, length, op);
        break;
    case 1:
        start_am(link, op);
        break;
    case 2:
        start_tag_send(link, op);
        break;
    default:
        op->is_overwritten = true;
        start_put(link, op->target, length);
    }
}

static void act_add(link_t *link)
{
    const uint64_t one = 1;
    op_t *op = op_new(sim_chance(600) ? OP_FETCH_ADD : OP_ADD, link->from, link, sizeof(one), NULL);
    ucp_request_param_t param;

    param.reply_buffer = op_prepare(op, &param, false);
    param.datatype     = ucp_dt_make_contig(sizeof(one));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE |
                          (op->kind == OP_FETCH_ADD ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
    op_started(op, ucp_atomic_op_nbx(link->ep, UCP_ATOMIC_OP_ADD, &one, 1,
                                     (uintptr_t)&link->to->region.counter, link->rkey, &param));
}

static void act_flush(link_t *link)
{
    op_t *op = op_new(OP_FLUSH, link->from, sim_chance(700) ? link : NULL, 0, NULL);
    ucp_request_param_t param;

    op_prepare(op, &param, false);
    op_started(op, op->link != NULL ? ucp_ep_flush_nbx(link->ep, &param)
                                    : ucp_worker_flush_nbx(op->node->worker, &param));
}

static void act_close_any(link_t *link)
{
    act_close(link, world.has_forced_closes && link->is_watched && sim_chance(700));
}

void act_randomly(node_t *node)
{
    static void (*const actions[])(link_t *) = {
        act_tag_send, act_tag_send,    act_tag_send,       act_tag_receive, act_tag_receive,
        act_probe,    act_take,        act_cancel_any,     act_am_send,     act_am_send,
        act_get,      act_stream_send, act_stream_receive, act_put,         act_put,
        act_add,      act_flush,       act_close_any};
    unsigned hop = sim_chance(100) ? 0 : 1 + sim_below(world.num_nodes - 1);
    link_t *link = world.num_ops < MAX_OPS / 4 && world.num_links < MAX_LINKS / 2
                       ? link_to(node, &world.nodes[(node->index + hop) % world.num_nodes])
                       : NULL;

    if (link != NULL) {
        actions[sim_below(ucs_array_size(actions))](link);
    }
}

/* Stream data waits, with its lanes, for the endpoint that pairs with its sender's. */
void act_pair_up(node_t *node, node_t *peer)
{
    while (!world.has_listeners && node->worker != NULL &&
           node->generations[peer->index] < peer->generations[node->index]) {
        link_t *link = link_to(node, peer);
        if (link != NULL) {
            act_close(link, false);
        }
    }
}

/* Past its limit, a receiver holds a stream up until it has the endpoint to read it from. */
void act_meet_stream(const link_t *link)
{
    node_t *reader  = link->to;
    unsigned writer = link->from->index;

    while (!world.has_listeners && reader->worker != NULL && link->stream_sent > 0 &&
           reader->context->config.max_unexpected < UCS_MIB &&
           reader->generations[writer] <= link->generation) {
        if (reader->links[writer] != NULL) {
            act_close(reader->links[writer], false);
        }
        link_to(reader, link->from);
    }
}

/* Takes something that has arrived and that nobody has asked for. False if there is nothing. */
bool act_collect(node_t *node)
{
    ucp_stream_poll_ep_t ready;

    if (probe(node) || take_one(node)) {
        return true;
    }
    if (ucp_stream_worker_poll(node->worker, &ready, 1, 0) == 0) {
        return false;
    }
    for (link_t *link = world.links; link < world.links + world.num_links; link++) {
        /* The poll names it only once, and its sender may be waiting for credit. */
        while (link->ep == ready.ep && stream_receive(link, 32 * UCS_KIB) == UCS_ERR_NO_MEMORY) {
        }
    }
    return true;
}
