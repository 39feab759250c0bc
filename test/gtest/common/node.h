// Owners for the objects of the public UCP API, and the loops that progress them.
#ifndef TEST_COMMON_NODE_H
#define TEST_COMMON_NODE_H

#include "support.h"

#include <ucp/api/ucp.h>

#include <atomic>
#include <list>
#include <utility>

namespace test
{

constexpr uint64_t ALL_FEATURES = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                                  UCP_FEATURE_AMO64 | UCP_FEATURE_STREAM | UCP_FEATURE_AM;

struct NodeOptions {
    NodeOptions();
    // A setting, named without "UCX_". Later ones win.
    NodeOptions &set(const std::string &name, const std::string &value);
    NodeOptions &thread_mode(ucs_thread_mode_t mode);

    ucp_params_t context;
    ucp_worker_params_t worker;
    std::vector<std::pair<std::string, std::string>> settings;
};

// An endpoint, and what its error handler has seen. Its Node owns it.
struct Endpoint {
    operator ucp_ep_h() const;      // NOLINT(google-explicit-constructor)
    std::string transports() const; // "name/device name/device "

    ucp_ep_h handle = nullptr;
    std::atomic<int> errors{0};
    ucs_status_t error = UCS_OK;
    std::function<void()> on_error;
};

// A worker with its context. progress() drives every Node of the process that is not paused.
class Node
{
public:
    explicit Node(const NodeOptions &options);
    Node(const Node &owner, const NodeOptions &options); // another worker on the owner's context
    ~Node();
    Node(const Node &)            = delete;
    Node &operator=(const Node &) = delete;

    Bytes address() const;
    Endpoint &connect(const Bytes &address,
                      ucp_err_handling_mode_t mode = UCP_ERR_HANDLING_MODE_NONE);
    // Adds the error mode and handler to params. Returns null, and the status, on failure.
    Endpoint *try_create_endpoint(ucp_ep_params_t params, ucp_err_handling_mode_t mode,
                                  ucs_status_t *status);
    Endpoint &create_endpoint(const ucp_ep_params_t &params, ucp_err_handling_mode_t mode);
    void forget(const Endpoint &closed); // for long runs that count their memory
    void destroy_worker();

    ucp_context_h context = nullptr;
    ucp_worker_h worker   = nullptr;
    bool paused           = false;

private:
    void create_worker(const NodeOptions &options);

    bool owns_context = false;
    std::list<Endpoint> endpoints;
};

// Keeps a Node out of progress() for a scope, like a process that is busy computing.
class Pause
{
public:
    explicit Pause(Node &node);
    ~Pause();
    Pause(const Pause &)            = delete;
    Pause &operator=(const Pause &) = delete;

private:
    Node &node;
};

unsigned progress();
void progress_until(const std::function<bool()> &done); // throws after patience()
// Progresses until nothing has happened for a while; precedes a check that something did not occur.
void settle();
// A forked child must leave its parent's workers alone.
void disown_nodes();

ucp_ep_params_t address_params(const void *address);

enum class Memory {
    heap,      // the caller's, which peers cannot map
    allocated, // UCP_MEM_MAP_ALLOCATE
};

// Zeroed memory mapped with ucp_mem_map.
class Region
{
public:
    Region(const Node &node, size_t size, Memory kind);
    Region(const Node &node, const ucp_mem_map_params_t &params);
    ~Region();
    Region(const Region &)            = delete;
    Region &operator=(const Region &) = delete;

    void unmap();
    Bytes packed_key() const;
    uint64_t address(size_t offset = 0) const;
    template <typename T> T load(size_t offset = 0) const
    {
        return __atomic_load_n(reinterpret_cast<T *>(data + offset), __ATOMIC_ACQUIRE);
    }

    ucp_mem_h memh = nullptr;
    uint8_t *data  = nullptr;
    size_t size    = 0;

private:
    void map(const ucp_mem_map_params_t &params);

    ucp_context_h context;
    Bytes heap;
};

ucp_mem_map_params_t map_params(void *address, size_t length, unsigned flags = 0);

class Key
{
public:
    Key(ucp_ep_h ep, const Bytes &packed);
    Key(ucp_ep_h ep, const Region &region);
    ~Key();
    Key(const Key &)            = delete;
    Key &operator=(const Key &) = delete;
    operator ucp_rkey_h() const; // NOLINT(google-explicit-constructor)

private:
    ucp_rkey_h handle = nullptr;
};

} // namespace test

#endif
