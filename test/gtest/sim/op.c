/* Operations: their buffers and datatypes, and the rule of exactly one completion. */
#include "world.h"

#include <ucs/sys/memcheck.h>

#include <string.h>

#define CANARY 0xee

static void *op_datatype_start(void *context, void *buffer, size_t count)
{
    ((op_t *)buffer)->datatype_users++;
    return buffer;
}

static void *op_datatype_start_pack(void *context, const void *buffer, size_t count)
{
    return op_datatype_start(context, (void *)buffer, count);
}

static size_t op_datatype_size(void *state)
{
    return ((op_t *)state)->length;
}

/* Packs less than it is asked for, as a type with whole elements does. */
static size_t op_datatype_pack(void *state, size_t offset, void *dest, size_t room)
{
    const op_t *op = state;
    size_t length  = ucs_min(op->length - offset, room > 8 ? room - room % 8 : room);

    CHECK(op->datatype_users > 0 && offset <= op->length);
    memcpy(dest, op->buffer + offset, length);
    return length;
}

static ucs_status_t op_datatype_unpack(void *state, size_t offset, const void *data, size_t length)
{
    const op_t *op = state;

    CHECK(op->datatype_users > 0 && offset + length <= op->length);
    memcpy(op->buffer + offset, data, length);
    return UCS_OK;
}

static void op_datatype_finish(void *state)
{
    CHECK(((op_t *)state)->datatype_users-- > 0);
}

ucp_datatype_t op_generic_datatype(void)
{
    static const ucp_generic_dt_ops_t ops = {op_datatype_start_pack, op_datatype_start,
                                             op_datatype_size,       op_datatype_pack,
                                             op_datatype_unpack,     op_datatype_finish};
    ucp_datatype_t datatype;

    CHECK(ucp_dt_create_generic(&ops, NULL, &datatype) == UCS_OK);
    return datatype;
}

op_t *op_new(op_kind_t kind, node_t *node, link_t *link, size_t length, const uint8_t *bytes)
{
    CHECK(world.num_ops < MAX_OPS);
    op_t *op = &world.ops[world.num_ops];

    *op        = (op_t){.id = world.num_ops++, kind, node, link, UCS_INPROGRESS};
    op->buffer = host_allocate(length);
    op->length = length;
    op->order  = ++world.clock;
    if (kind == OP_TAG_SEND || kind == OP_AM_SEND || kind == OP_STREAM_SEND || kind == OP_PUT) {
        bytes = bytes != NULL ? bytes : world.noise + 61 * op->id;
        memcpy(op->buffer, bytes, length);
    } else {
        memset(op->buffer, 0, length);
    }
    op->bytes = bytes;
    return op;
}

/* Whoever reads the buffer from now on gets wrong bytes, and whoever writes it leaves a mark. */
void op_abandon(op_t *op)
{
    op->status  = op->status == UCS_INPROGRESS ? UCS_ERR_CANCELED : op->status;
    op->request = NULL;
    memset(op->buffer, CANARY, op->length);
    ucs_memcheck_forbid(op->buffer, op->length);
    if (op->own_request != NULL) {
        memset(op->own_request, CANARY, world.request_size);
        ucs_memcheck_forbid(op->own_request, world.request_size);
    }
}

static void op_release(void *memory, size_t length)
{
    const uint8_t *bytes = memory;

    ucs_memcheck_allow(memory, length);
    ucs_memcheck_defined(memory, length);
    CHECK(length == 0 || (bytes[0] == CANARY && memcmp(bytes, bytes + 1, length - 1) == 0));
    host_release(memory);
}

void op_destroy(op_t *op)
{
    op_release(op->buffer, op->length);
    op_release(op->own_request, op->own_request != NULL ? world.request_size : 0);
}

static void op_complete(op_t *op, ucs_status_t status)
{
    TRACE("op %u ends: %s\n", op->id, ucs_status_string(status));
    CHECK(op->status == UCS_INPROGRESS && status != UCS_INPROGRESS);
    CHECK(op->datatype_users == 0);
    op->status = status;
    check_completion(op);
    op_abandon(op);
}

static void op_on_sent(void *request, ucs_status_t status, void *user_data)
{
    op_t *op = user_data;

    CHECK(!op->is_in_call || op->kind == OP_TAG_RECV || op->kind == OP_STREAM_RECV);
    CHECK(ucp_request_check_status(request) == status);
    if (op->own_request == NULL) {
        ucp_request_free(request);
    }
    op_complete(op, status);
    if (!world.is_ending && world.callback_depth < 3 && sim_chance(300)) {
        world.callback_depth++;
        act_randomly(op->node);
        world.callback_depth--;
    }
}

static void op_on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                      void *user_data)
{
    ((op_t *)user_data)->info = *info;
    op_on_sent(request, status, user_data);
}

static void op_on_data(void *request, ucs_status_t status, size_t length, void *user_data)
{
    ((op_t *)user_data)->info.length = length;
    op_on_sent(request, status, user_data);
}

void *op_prepare(op_t *op, ucp_request_param_t *param, bool any_datatype)
{
    static const uint32_t flags[] = {0, 0, UCP_OP_ATTR_FLAG_NO_IMM_CMPL, UCP_OP_ATTR_FLAG_FAST_CMPL,
                                     UCP_OP_ATTR_FLAG_MULTI_SEND};
    unsigned layout               = any_datatype ? sim_below(5) : 4;

    memset(param, 0xa5, sizeof(*param));
    param->op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                          flags[sim_below(ucs_array_size(flags))];
    param->user_data = op;
    param->cb.send   = op_on_sent;
    if (op->kind == OP_TAG_RECV) {
        param->op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
        param->recv_info.tag_info = &op->info;
        param->cb.recv            = op_on_tag;
    } else if (op->kind == OP_AM_RECV || op->kind == OP_STREAM_RECV) {
        param->cb.recv_stream = op_on_data;
    }
    if (sim_chance(200)) {
        op->own_request = memset(host_allocate(world.request_size), 0xa5, world.request_size);
        param->op_attr_mask |= UCP_OP_ATTR_FIELD_REQUEST;
        param->request = op->own_request + world.request_size;
    }
    TRACE("op %u starts: kind %d, node %u to %d, %zu bytes, layout %u, attributes %#x\n", op->id,
          op->kind, op->node->index, op->link != NULL ? (int)op->link->to->index : -1, op->length,
          layout, param->op_attr_mask);
    op->is_in_call = true;
    op->count      = op->length;
    if (layout > 1) {
        return op->buffer;
    }
    size_t cut = sim_below(op->length + 1);
    op->iov[0] = (ucp_dt_iov_t){op->buffer, cut};
    op->iov[2] = (ucp_dt_iov_t){op->buffer + cut, op->length - cut};
    op->count  = layout == 0 ? ucs_array_size(op->iov) : 1;
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param->datatype = layout == 0 ? ucp_dt_make_iov() : world.generic;
    return layout == 0 ? (void *)op->iov : op;
}

void op_started(op_t *op, ucs_status_ptr_t result)
{
    op->is_in_call = false;
    if (!UCS_PTR_IS_PTR(result)) {
        op_complete(op, UCS_PTR_RAW_STATUS(result));
    } else if (op->status == UCS_INPROGRESS) {
        op->request = result;
    }
}
