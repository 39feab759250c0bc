#include "op.h"

namespace test
{

struct Op::State {
    std::atomic<int> status{UCS_INPROGRESS};
    void *request = nullptr;
    ucp_tag_recv_info_t info{};
    std::function<void()> action;
};

// The operation whose call is running on this thread.
static thread_local const void *starting;

Param::Param() : ucp_request_param_t(garbage<ucp_request_param_t>())
{
    op_attr_mask = 0;
}

Param &Param::with(uint32_t op_attr_flags)
{
    op_attr_mask |= op_attr_flags;
    return *this;
}

Param &Param::with_flags(uint32_t value)
{
    flags = value;
    return with(UCP_OP_ATTR_FIELD_FLAGS);
}

Param &Param::with_datatype(ucp_datatype_t value)
{
    datatype = value;
    return with(UCP_OP_ATTR_FIELD_DATATYPE);
}

Param &Param::with_reply(void *buffer)
{
    reply_buffer = buffer;
    return with(UCP_OP_ATTR_FIELD_REPLY_BUFFER);
}

Param &Param::with_request(void *value)
{
    request = value;
    return with(UCP_OP_ATTR_FIELD_REQUEST);
}

Param &Param::with_memh(ucp_mem_h value)
{
    memh = value;
    return with(UCP_OP_ATTR_FIELD_MEMH);
}

Span::Span(const void *buffer, size_t count, ucp_datatype_t datatype)
    : buffer(const_cast<void *>(buffer)), count(count), datatype(datatype)
{
}

Span::Span(const Bytes &bytes) : Span(bytes.data(), bytes.size())
{
}

static void finish(Op::State *state, void *request, ucs_status_t status)
{
    EXPECT_NE(UCS_INPROGRESS, status);
    ucp_request_free(request);
    // Once the status is stored, another thread may destroy the state.
    std::function<void()> action;
    action.swap(state->action);
    EXPECT_EQ(UCS_INPROGRESS, state->status.exchange(status)) << "completed twice";
    if (action) {
        action();
    }
}

static void on_sent(void *request, ucs_status_t status, void *state)
{
    EXPECT_NE(starting, state) << "a send called back before it returned";
    finish(static_cast<Op::State *>(state), request, status);
}

static void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg)
{
    auto *state = static_cast<Op::State *>(arg);
    state->info = *info;
    finish(state, request, status);
}

static void on_data(void *request, ucs_status_t status, size_t length, void *arg)
{
    auto *state        = static_cast<Op::State *>(arg);
    state->info.length = length;
    finish(state, request, status);
}

Op::Op(Kind kind, Param param, const Call &call) : state(new State)
{
    param.with(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA);
    param.user_data = state.get();
    if (kind == Kind::send) {
        param.cb.send = on_sent;
    } else if (kind == Kind::tag_recv) {
        param.cb.recv            = on_tag;
        param.recv_info.tag_info = &state->info;
        param.with(UCP_OP_ATTR_FIELD_RECV_INFO);
    } else {
        param.cb.recv_stream   = on_data;
        param.recv_info.length = &state->info.length;
        param.with(UCP_OP_ATTR_FIELD_RECV_INFO);
    }

    const void *outer       = std::exchange(starting, state.get());
    ucs_status_ptr_t result = call(&param, *state);
    starting                = outer;
    if (UCS_PTR_IS_PTR(result)) {
        state->request = result;
    } else if (state->status.exchange(UCS_PTR_STATUS(result)) != UCS_INPROGRESS) {
        ADD_FAILURE() << "called back, yet returned no request";
    }
}

Op::Op()                    = default;
Op::Op(Op &&other) noexcept = default;

Op &Op::operator=(Op &&other) noexcept
{
    state.swap(other.state);
    return *this;
}

Op::~Op()
{
    if (state && request() != nullptr) {
        ucp_request_free(request());
    }
}

bool Op::done() const
{
    return status() != UCS_INPROGRESS;
}

ucs_status_t Op::status() const
{
    return state ? static_cast<ucs_status_t>(state->status.load()) : UCS_INPROGRESS;
}

ucs_status_t Op::wait() const
{
    if (!done()) {
        progress_until([this] { return done(); });
    }
    return status();
}

void *Op::request() const
{
    return done() ? nullptr : state->request;
}

ucp_tag_t Op::tag() const
{
    return state->info.sender_tag;
}

size_t Op::length() const
{
    return state->info.length;
}

void Op::then(const std::function<void()> &action)
{
    if (done()) {
        action();
    } else {
        state->action = action;
    }
}

void Op::abandon()
{
    state->request = nullptr;
}

ucs_status_t wait_all(const Ops &ops)
{
    ucs_status_t first_error = UCS_OK;
    for (const Op &op : ops) {
        ucs_status_t status = op.wait();
        first_error         = first_error == UCS_OK ? status : first_error;
    }
    return first_error;
}

ucs_status_t wait_request(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    progress_until([=] { return ucp_request_check_status(request) != UCS_INPROGRESS; });
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

using Raw = const ucp_request_param_t *;

// Bytes are the default datatype; leaving the field out exercises that default.
static Op start(Op::Kind kind, Param param, const Span &data, const Op::Call &call)
{
    if (data.datatype != ucp_dt_make_contig(1)) {
        param.with_datatype(data.datatype);
    }
    return {kind, param, call};
}

Op tag_send(ucp_ep_h ep, Span data, ucp_tag_t tag, Param param)
{
    return start(Op::Kind::send, param, data, [&](Raw raw, Op::State &) {
        return ucp_tag_send_nbx(ep, data.buffer, data.count, tag, raw);
    });
}

Op tag_send_sync(ucp_ep_h ep, Span data, ucp_tag_t tag, Param param)
{
    return start(Op::Kind::send, param, data, [&](Raw raw, Op::State &) {
        return ucp_tag_send_sync_nbx(ep, data.buffer, data.count, tag, raw);
    });
}

Op tag_recv(const Node &node, Span data, ucp_tag_t tag, ucp_tag_t mask, Param param)
{
    return start(Op::Kind::tag_recv, param, data, [&](Raw raw, Op::State &) {
        return ucp_tag_recv_nbx(node.worker, data.buffer, data.count, tag, mask, raw);
    });
}

Op tag_msg_recv(const Node &node, Span data, ucp_tag_message_h message, Param param)
{
    return start(Op::Kind::tag_recv, param, data, [&](Raw raw, Op::State &) {
        return ucp_tag_msg_recv_nbx(node.worker, data.buffer, data.count, message, raw);
    });
}

Op put(ucp_ep_h ep, Span data, uint64_t address, ucp_rkey_h key, Param param)
{
    return start(Op::Kind::send, param, data, [&](Raw raw, Op::State &) {
        return ucp_put_nbx(ep, data.buffer, data.count, address, key, raw);
    });
}

Op get(ucp_ep_h ep, Span data, uint64_t address, ucp_rkey_h key, Param param)
{
    return start(Op::Kind::send, param, data, [&](Raw raw, Op::State &) {
        return ucp_get_nbx(ep, data.buffer, data.count, address, key, raw);
    });
}

Op atomic_op(ucp_ep_h ep, ucp_atomic_op_t opcode, uint64_t operand, size_t size, void *result,
             uint64_t address, ucp_rkey_h key)
{
    auto narrow = static_cast<uint32_t>(operand);
    Span value(size == sizeof(narrow) ? static_cast<void *>(&narrow) : &operand, 1,
               ucp_dt_make_contig(size));
    Param param;
    if (result != nullptr) {
        param.with_reply(result);
    }
    return {Op::Kind::send, param.with_datatype(value.datatype), [&](Raw raw, Op::State &) {
                return ucp_atomic_op_nbx(ep, opcode, value.buffer, 1, address, key, raw);
            }};
}

Op am_send(ucp_ep_h ep, unsigned id, Span header, Span data, Param param)
{
    return start(Op::Kind::send, param, data, [&](Raw raw, Op::State &) {
        return ucp_am_send_nbx(ep, id, header.buffer, header.count, data.buffer, data.count, raw);
    });
}

Op am_recv_data(const Node &node, void *descriptor, Span data, Param param)
{
    return start(Op::Kind::data_recv, param, data, [&](Raw raw, Op::State &) {
        return ucp_am_recv_data_nbx(node.worker, descriptor, data.buffer, data.count, raw);
    });
}

Op stream_send(ucp_ep_h ep, Span data, Param param)
{
    return start(Op::Kind::send, param, data, [&](Raw raw, Op::State &) {
        return ucp_stream_send_nbx(ep, data.buffer, data.count, raw);
    });
}

Op stream_recv(ucp_ep_h ep, Span data, Param param)
{
    return start(Op::Kind::data_recv, param, data, [&](Raw raw, Op::State &state) {
        return ucp_stream_recv_nbx(ep, data.buffer, data.count, &state.info.length, raw);
    });
}

Op stream_recv_all(ucp_ep_h ep, Span data)
{
    return stream_recv(ep, data, Param().with_flags(UCP_STREAM_RECV_FLAG_WAITALL));
}

Op flush(ucp_ep_h ep)
{
    return {Op::Kind::send, {}, [&](Raw raw, Op::State &) { return ucp_ep_flush_nbx(ep, raw); }};
}

Op flush(const Node &node)
{
    return {Op::Kind::send, {}, [&](Raw raw, Op::State &) {
                return ucp_worker_flush_nbx(node.worker, raw);
            }};
}

Op flush_close(ucp_ep_h ep)
{
    return {Op::Kind::send, {}, [&](Raw raw, Op::State &) { return ucp_ep_close_nbx(ep, raw); }};
}

Op force_close(ucp_ep_h ep)
{
    return {Op::Kind::send, Param().with_flags(UCP_EP_CLOSE_FLAG_FORCE),
            [&](Raw raw, Op::State &) { return ucp_ep_close_nbx(ep, raw); }};
}

ucp_tag_message_h await_message(const Node &node, ucp_tag_t tag, bool remove,
                                ucp_tag_recv_info_t *info)
{
    ucp_tag_recv_info_t unused;
    ucp_tag_message_h message = nullptr;
    progress_until([&] {
        message = ucp_tag_probe_nb(node.worker, tag, EXACT, remove ? 1 : 0,
                                   info != nullptr ? info : &unused);
        return message != nullptr;
    });
    return message;
}

} // namespace test
