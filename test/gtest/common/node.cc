#include "node.h"

#include <unistd.h>

#include <algorithm>

namespace test
{

static std::vector<Node *> nodes;

NodeOptions::NodeOptions()
    : context(garbage<ucp_params_t>()), worker(garbage<ucp_worker_params_t>())
{
    context.field_mask = UCP_PARAM_FIELD_FEATURES;
    context.features   = ALL_FEATURES;
    worker.field_mask  = 0;
}

NodeOptions &NodeOptions::set(const std::string &name, const std::string &value)
{
    settings.emplace_back(name, value);
    return *this;
}

NodeOptions &NodeOptions::thread_mode(ucs_thread_mode_t mode)
{
    worker.field_mask |= UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker.thread_mode = mode;
    return *this;
}

Endpoint::operator ucp_ep_h() const
{
    return handle;
}

std::string Endpoint::transports() const
{
    ucp_transport_entry_t entries[16];
    auto attr       = garbage<ucp_ep_attr_t>();
    attr.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
    attr.transports = {entries, 16, sizeof(entries[0])};
    REQUIRE_OK(ucp_ep_query(handle, &attr));

    std::string text;
    for (unsigned i = 0; i < attr.transports.num_entries; ++i) {
        text += std::string(entries[i].transport_name) + "/" + entries[i].device_name + " ";
    }
    return text;
}

Node::Node(const NodeOptions &options) : owns_context(true)
{
    ucp_config_t *config = nullptr;
    REQUIRE_OK(ucp_config_read(nullptr, nullptr, &config));
    for (const auto &setting : options.settings) {
        require(ucp_config_modify(config, setting.first.c_str(), setting.second.c_str()),
                setting.first.c_str());
    }
    ucs_status_t status = ucp_init(&options.context, config, &context);
    ucp_config_release(config);
    require(status, "ucp_init");
    create_worker(options);
}

Node::Node(const Node &owner, const NodeOptions &options) : context(owner.context)
{
    create_worker(options);
}

Node::~Node()
{
    destroy_worker();
    if (owns_context) {
        ucp_cleanup(context);
    }
}

void Node::create_worker(const NodeOptions &options)
{
    REQUIRE_OK(ucp_worker_create(context, &options.worker, &worker));
    nodes.push_back(this);
}

void Node::destroy_worker()
{
    if (worker != nullptr) {
        nodes.erase(std::remove(nodes.begin(), nodes.end(), this), nodes.end());
        ucp_worker_destroy(worker);
        worker = nullptr;
    }
}

Bytes Node::address() const
{
    auto attr       = garbage<ucp_worker_attr_t>();
    attr.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
    REQUIRE_OK(ucp_worker_query(worker, &attr));
    const auto *start = reinterpret_cast<const uint8_t *>(attr.address);
    Bytes bytes(start, start + attr.address_length);
    ucp_worker_release_address(worker, attr.address);
    return bytes;
}

static void on_endpoint_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    auto *endpoint = static_cast<Endpoint *>(arg);
    EXPECT_EQ(endpoint->handle, ep);
    EXPECT_TRUE(UCS_STATUS_IS_ERR(status));
    endpoint->error = status;
    EXPECT_EQ(1, ++endpoint->errors) << "the error handler runs once";
    if (endpoint->on_error) {
        endpoint->on_error();
    }
}

Endpoint *Node::try_create_endpoint(ucp_ep_params_t params, ucp_err_handling_mode_t mode,
                                    ucs_status_t *status)
{
    endpoints.emplace_back();
    Endpoint *endpoint = &endpoints.back();
    if (mode != UCP_ERR_HANDLING_MODE_NONE) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode    = mode;
        params.err_handler = {on_endpoint_error, endpoint};
    }
    *status = ucp_ep_create(worker, &params, &endpoint->handle);
    if (*status != UCS_OK) {
        endpoints.pop_back();
        return nullptr;
    }
    return endpoint;
}

Endpoint &Node::create_endpoint(const ucp_ep_params_t &params, ucp_err_handling_mode_t mode)
{
    ucs_status_t status = UCS_OK;
    try_create_endpoint(params, mode, &status);
    require(status, "ucp_ep_create");
    return endpoints.back();
}

// Clients pass addresses and keys unaligned, and free them as soon as the call returns.
static Bytes shifted_by_one(const Bytes &bytes)
{
    Bytes shifted(bytes.size() + 1);
    std::copy(bytes.begin(), bytes.end(), shifted.begin() + 1);
    return shifted;
}

Endpoint &Node::connect(const Bytes &address, ucp_err_handling_mode_t mode)
{
    return create_endpoint(address_params(shifted_by_one(address).data() + 1), mode);
}

void Node::forget(const Endpoint &closed)
{
    endpoints.remove_if([&](const Endpoint &endpoint) { return &endpoint == &closed; });
}

ucp_ep_params_t address_params(const void *address)
{
    auto params       = garbage<ucp_ep_params_t>();
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address    = static_cast<const ucp_address_t *>(address);
    return params;
}

Pause::Pause(Node &node) : node(node)
{
    node.paused = true;
}

Pause::~Pause()
{
    node.paused = false;
}

unsigned progress()
{
    unsigned events = 0;
    for (Node *node : nodes) {
        if (!node->paused) {
            events += ucp_worker_progress(node->worker);
        }
    }
    return events;
}

void progress_until(const std::function<bool()> &done)
{
    Deadline deadline;
    for (unsigned idle = 0; !done(); deadline.check()) {
        idle = progress() > 0 ? 0 : idle + 1;
        if (idle > 64) {
            usleep(20); // the peer may need this core
        }
    }
}

void settle()
{
    Deadline deadline;
    for (unsigned idle = 0; idle < 256; deadline.check()) {
        idle = progress() > 0 ? 0 : idle + 1;
        if (idle % 64 == 32) {
            usleep(600); // quiet transports are polled by the clock
        }
    }
}

void disown_nodes()
{
    nodes.clear();
}

ucp_mem_map_params_t map_params(void *address, size_t length, unsigned flags)
{
    auto params       = garbage<ucp_mem_map_params_t>();
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                        UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    params.address = address;
    params.length  = length;
    params.flags   = flags;
    return params;
}

Region::Region(const Node &node, size_t size, Memory kind) : context(node.context)
{
    if (kind == Memory::heap) {
        heap.resize(size);
        map(map_params(heap.data(), size));
    } else {
        map(map_params(nullptr, size, UCP_MEM_MAP_ALLOCATE));
        std::fill_n(data, size, 0);
    }
}

Region::Region(const Node &node, const ucp_mem_map_params_t &params) : context(node.context)
{
    map(params);
}

Region::~Region()
{
    unmap();
}

void Region::map(const ucp_mem_map_params_t &params)
{
    REQUIRE_OK(ucp_mem_map(context, &params, &memh));
    auto attr       = garbage<ucp_mem_attr_t>();
    attr.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH;
    REQUIRE_OK(ucp_mem_query(memh, &attr));
    data = static_cast<uint8_t *>(attr.address);
    size = attr.length;
}

void Region::unmap()
{
    if (memh != nullptr) {
        EXPECT_OK(ucp_mem_unmap(context, memh));
        memh = nullptr;
    }
}

Bytes Region::packed_key() const
{
    void *buffer  = nullptr;
    size_t length = 0;
    REQUIRE_OK(ucp_rkey_pack(context, memh, &buffer, &length));
    Bytes bytes(static_cast<uint8_t *>(buffer), static_cast<uint8_t *>(buffer) + length);
    ucp_rkey_buffer_release(buffer);
    return bytes;
}

uint64_t Region::address(size_t offset) const
{
    return reinterpret_cast<uintptr_t>(data) + offset;
}

Key::Key(ucp_ep_h ep, const Bytes &packed)
{
    REQUIRE_OK(ucp_ep_rkey_unpack(ep, shifted_by_one(packed).data() + 1, &handle));
}

Key::Key(ucp_ep_h ep, const Region &region) : Key(ep, region.packed_key())
{
}

Key::~Key()
{
    ucp_rkey_destroy(handle);
}

Key::operator ucp_rkey_h() const
{
    return handle;
}

} // namespace test
