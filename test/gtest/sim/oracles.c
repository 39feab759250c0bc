/* What must be true when an operation completes, and at the end of a run. */
#include "world.h"

#include <string.h>

bool is_disturbed(const node_t *a, const node_t *b)
{
    return world.may_fail || world.is_disturbed[a->index][b->index] ||
           world.is_disturbed[b->index][a->index];
}

static bool op_may_fail(const op_t *op)
{
    const node_t *peer = op->link != NULL ? op->link->to : op->partner ? op->partner->node : NULL;

    for (unsigned i = 0; i < world.num_nodes; i++) {
        if ((peer == NULL || peer == &world.nodes[i]) && is_disturbed(op->node, &world.nodes[i])) {
            return true;
        }
    }
    return false;
}

const uint8_t *stream_bytes(const node_t *from, const node_t *to, unsigned generation)
{
    return world.noise + 101 * ((generation * MAX_NODES + from->index) * MAX_NODES + to->index);
}

void check_put_is_ahead(const op_t *put)
{
    CHECK(put == NULL || put->status < UCS_OK ||
          memcmp(put->target, put->bytes, put->length) == 0 ||
          (put->status == UCS_INPROGRESS && put->link->was_forced));
}

static void check_tag_receive(op_t *op)
{
    size_t id = op->info.sender_tag >> TAG_ID_SHIFT;

    if (id == 0) {
        CHECK(op->status != UCS_OK);
        return;
    }
    op_t *send = &world.ops[id - 1];
    CHECK(id <= world.num_ops && send->kind == OP_TAG_SEND && send->link->to == op->node);
    CHECK(send->tag == op->info.sender_tag && ((send->tag ^ op->tag) & op->mask) == 0);
    CHECK(send->partner == NULL && op->info.length == send->length);
    check_put_is_ahead(send->fenced_put);
    send->partner = op;
    op->partner   = send;
    CHECK(op->status != (op->length < send->length ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED));
    CHECK(op->status != UCS_OK || memcmp(op->buffer, send->bytes, send->length) == 0);
    CHECK(op->status != UCS_ERR_MESSAGE_TRUNCATED || op->length < send->length);
}

static void check_stream_receive(const op_t *op)
{
    link_t *link = op->link;

    CHECK(memcmp(op->buffer,
                 stream_bytes(link->to, link->from, link->generation) + link->stream_received,
                 op->info.length) == 0);
    CHECK(op->info.length <= op->length && (op->info.length > 0 || op->length == 0));
    link->stream_received += op->info.length;
}

static void check_fetched_once(op_t *op)
{
    memcpy(&op->fetched, op->buffer, sizeof(op->fetched));
    CHECK(op->fetched < op->link->to->region.counter);
    for (const op_t *other = world.ops; other < world.ops + world.num_ops; other++) {
        CHECK(other == op || other->kind != OP_FETCH_ADD || other->status != UCS_OK ||
              other->link->to != op->link->to || other->fetched != op->fetched);
    }
}

/* A worker's flush reports a loss once, so another may have been the one. */
static bool was_loss_reported(const op_t *flush)
{
    for (const op_t *op = world.ops; op < world.ops + world.num_ops; op++) {
        if (op != flush && op->node == flush->node && op->kind == OP_FLUSH && op->link == NULL &&
            op->status != UCS_OK) {
            return true;
        }
    }
    return false;
}

static void check_flushed(const op_t *flush)
{
    for (const op_t *op = world.ops; op < flush; op++) {
        if (op->node != flush->node || op->kind < OP_PUT || op->kind > OP_FETCH_ADD ||
            op->is_overwritten ||
            (flush->link != NULL ? op->link != flush->link
                                 : op->link->was_forced || was_loss_reported(flush))) {
            continue;
        }
        /* A callback that was asked for in any case may still be on its way. */
        CHECK(op->status != UCS_INPROGRESS || op->kind != OP_GET || op->length == 0 ||
              op->fenced_put != NULL || op_may_fail(op) ||
              memcmp(op->buffer, op->bytes, op->length) == 0);
        CHECK(op->kind != OP_PUT || op->status < UCS_OK ||
              (op->status == UCS_INPROGRESS && op_may_fail(op)) ||
              memcmp(op->target, op->bytes, op->length) == 0);
    }
}

void check_completion(op_t *op)
{
    if (op->kind == OP_TAG_RECV) {
        check_tag_receive(op);
    }
    if (op->status != UCS_OK) {
        bool is_closed_stream = op->kind == OP_STREAM_RECV && op->link->ep == NULL;
        CHECK(op_may_fail(op) ||
              (op->status == UCS_ERR_CANCELED && (op->is_canceled || is_closed_stream)) ||
              (op->status == UCS_ERR_MESSAGE_TRUNCATED && op->kind == OP_TAG_RECV));
    } else if (op->kind == OP_AM_RECV || op->kind == OP_GET) {
        CHECK((op->kind == OP_GET && op->fenced_put != NULL && op->fenced_put->status != UCS_OK &&
               op_may_fail(op)) ||
              memcmp(op->buffer, op->bytes, op->length) == 0);
    } else if (op->kind == OP_STREAM_RECV) {
        check_stream_receive(op);
    } else if (op->kind == OP_FETCH_ADD) {
        check_fetched_once(op);
    } else if (op->kind == OP_FLUSH) {
        check_flushed(op);
    }
}

static void check_counter(const node_t *node)
{
    uint64_t at_least = 0;
    uint64_t at_most  = 0;

    for (const op_t *op = world.ops; op < world.ops + world.num_ops; op++) {
        if ((op->kind == OP_ADD || op->kind == OP_FETCH_ADD) && op->link->to == node) {
            at_least += op->status == UCS_OK && (op->kind == OP_FETCH_ADD || !op_may_fail(op));
            at_most++;
        }
    }
    CHECK(at_least <= node->region.counter && node->region.counter <= at_most);
}

void check_all_delivered(void)
{
    for (const op_t *op = world.ops; op < world.ops + world.num_ops; op++) {
        if (op->status == UCS_INPROGRESS) {
            printf("op %u of kind %d hangs\n", op->id, op->kind);
        }
        CHECK(op->status != UCS_INPROGRESS);
        if (!op_may_fail(op)) {
            CHECK(op->kind != OP_TAG_SEND || op->partner != NULL);
            CHECK(op->kind != OP_AM_SEND || op->is_delivered);
            CHECK(op->kind != OP_PUT || op->is_overwritten ||
                  memcmp(op->target, op->bytes, op->length) == 0);
        }
    }
    for (const link_t *a = world.links; a < world.links + world.num_links; a++) {
        const link_t *b = world.has_listeners ? a->other : a->to->links[a->from->index];
        CHECK(b == NULL || b->generation != a->generation || is_disturbed(a->from, a->to) ||
              a->stream_sent == b->stream_received);
    }
    for (unsigned i = 0; i < world.num_nodes; i++) {
        check_counter(&world.nodes[i]);
    }
}

static bool receive_fits(const op_t *receive, const op_t *send)
{
    return receive->node == send->link->to && ((send->tag ^ receive->tag) & receive->mask) == 0;
}

/* No message overtakes an earlier one of its endpoint, and no receive an earlier one. */
void check_tag_order(void)
{
    for (const op_t *send = world.ops; send < world.ops + world.num_ops; send++) {
        if (send->kind != OP_TAG_SEND || send->partner == NULL) {
            continue;
        }
        for (const op_t *rival = world.ops; rival < world.ops + world.num_ops; rival++) {
            if (rival->kind == OP_TAG_RECV && rival->partner != NULL &&
                rival->order < send->partner->order && receive_fits(rival, send)) {
                CHECK(rival->partner->link != send->link || rival->partner->id < send->id);
            }
        }
    }
}
