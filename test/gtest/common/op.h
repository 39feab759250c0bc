// Starts _nbx operations and holds each to the request contract: a call that returns NULL or an
// error never calls back, any other calls back once, and only a receive may do so inside the call.
#ifndef TEST_COMMON_OP_H
#define TEST_COMMON_OP_H

#include "node.h"

#include <memory>

namespace test
{

constexpr ucp_tag_t EXACT = ~ucp_tag_t{0};
constexpr ucp_tag_t ANY   = 0;

// Builds a ucp_request_param_t whose unnamed fields are garbage.
struct Param : ucp_request_param_t {
    Param();
    Param &with(uint32_t op_attr_flags);
    Param &with_flags(uint32_t value);
    Param &with_datatype(ucp_datatype_t value);
    Param &with_reply(void *buffer);
    Param &with_request(void *value);
    Param &with_memh(ucp_mem_h value);
};

// The library's view of some bytes: what an _nbx call takes as buffer, count and datatype.
struct Span {
    Span(const void *buffer, size_t count, ucp_datatype_t datatype = ucp_dt_make_contig(1));
    Span(const Bytes &bytes); // NOLINT(google-explicit-constructor)

    void *buffer;
    size_t count;
    ucp_datatype_t datatype;
};

template <typename T> Span span_of(const T &value)
{
    return {&value, sizeof(value)};
}

class Op
{
public:
    enum class Kind {
        send,
        tag_recv,
        data_recv
    };
    struct State;
    using Call = std::function<ucs_status_ptr_t(const ucp_request_param_t *, State &)>;

    Op();
    Op(Kind kind, Param param, const Call &call);
    Op(Op &&other) noexcept;
    Op &operator=(Op &&other) noexcept;
    ~Op(); // frees an unfinished request, so its worker must still exist

    bool done() const;
    ucs_status_t status() const; // UCS_INPROGRESS until done
    ucs_status_t wait() const;
    void *request() const; // null once done: the callback frees it
    ucp_tag_t tag() const;
    size_t length() const;
    // Runs the action inside the callback, or now if the operation is done.
    void then(const std::function<void()> &action);
    // Gives up the request without freeing it, for a worker that is about to be destroyed.
    void abandon();

private:
    std::unique_ptr<State> state;
};

using Ops = std::vector<Op>;

// Waits for all, and returns the first error.
ucs_status_t wait_all(const Ops &ops);
// For the calls that return a bare request: waits, and frees it.
ucs_status_t wait_request(ucs_status_ptr_t request);

Op tag_send(ucp_ep_h ep, Span data, ucp_tag_t tag, Param param = {});
Op tag_send_sync(ucp_ep_h ep, Span data, ucp_tag_t tag, Param param = {});
Op tag_recv(const Node &node, Span data, ucp_tag_t tag, ucp_tag_t mask = EXACT, Param param = {});
Op tag_msg_recv(const Node &node, Span data, ucp_tag_message_h message, Param param = {});
Op put(ucp_ep_h ep, Span data, uint64_t address, ucp_rkey_h key, Param param = {});
Op get(ucp_ep_h ep, Span data, uint64_t address, ucp_rkey_h key, Param param = {});
Op am_send(ucp_ep_h ep, unsigned id, Span header, Span data, Param param = {});
Op am_recv_data(const Node &node, void *descriptor, Span data, Param param = {});
Op stream_send(ucp_ep_h ep, Span data, Param param = {});
Op stream_recv(ucp_ep_h ep, Span data, Param param = {});
Op stream_recv_all(ucp_ep_h ep, Span data);
Op flush(ucp_ep_h ep);
Op flush(const Node &node);
Op flush_close(ucp_ep_h ep);
Op force_close(ucp_ep_h ep);

// A null result posts the operation without fetching. The operand is gone when this returns.
Op atomic_op(ucp_ep_h ep, ucp_atomic_op_t opcode, uint64_t operand, size_t size, void *result,
             uint64_t address, ucp_rkey_h key);

// Progresses until a message matches.
ucp_tag_message_h await_message(const Node &node, ucp_tag_t tag, bool remove,
                                ucp_tag_recv_info_t *info = nullptr);

} // namespace test

#endif
