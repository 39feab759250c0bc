// Clients and servers, worker addresses, and strangers on our ports.
#include "api_test.h"
#include "raw.h"

#include <ucp/base/address.h>
#include <ucs/net/socket.h>
#include <ucs/sys/hashing.h>

#include <unistd.h>

#include <deque>
#include <future>

using namespace test;

static ucs_sockaddr_t loopback(int family)
{
    ucs_sockaddr_t address = {};
    if (family == AF_INET) {
        address.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    } else {
        address.v6 = {AF_INET6, 0, 0, in6addr_loopback};
    }
    return address;
}

static std::string text_of(const void *address)
{
    char text[UCS_SOCKADDR_TEXT];
    return ucs_sockaddr_text(static_cast<const ucs_sockaddr_t *>(address), text);
}

// A plain socket that has sent some bytes.
static int call_with(const ucs_sockaddr_t &address, const Bytes &bytes)
{
    int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(ucs_sockaddr_is_loopback(&address));
    REQUIRE(connect(fd, &address.any, ucs_sockaddr_size(&address)) == 0);
    REQUIRE(ucs_socket_send_all(fd, bytes.data(), bytes.size()));
    return fd;
}

// Silent and stammering callers stay connected; those that have said enough are dropped.
static void pester(const ucs_sockaddr_t &address, const std::function<void()> &meanwhile)
{
    const std::string http = "GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a health check of "
                             "some length\r\nAccept: */*\r\n\r\n";
    int waiting[]          = {call_with(address, {}), call_with(address, pattern(3))};
    close(call_with(address, pattern(5)));
    for (const Bytes &junk :
         {Bytes(http.begin(), http.end()), Bytes(4000, 0), Bytes(4000, 0xff), pattern(20000)}) {
        int fd = call_with(address, junk);
        progress_until([&] {
            char answer[64];
            ssize_t length = recv(fd, answer, sizeof(answer), MSG_DONTWAIT);
            return length == 0 || (length < 0 && errno == ECONNRESET);
        });
        close(fd);
    }
    meanwhile();
    for (int fd : waiting) {
        close(fd);
    }
}

class ClientServer : public ApiTest
{
protected:
    ucs_status_t listen(ucp_listener_accept_handler_t old_handler = {})
    {
        auto params       = garbage<ucp_listener_params_t>();
        params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                            (old_handler.cb != nullptr ? UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER
                                                       : UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        params.sockaddr       = {&address.any, ucs_sockaddr_size(&address)};
        params.accept_handler = old_handler;
        params.conn_handler   = {[](ucp_conn_request_h request, void *self) {
                                   static_cast<ClientServer *>(self)->requests.push_back(request);
                                   static_cast<ClientServer *>(self)->on_request();
                               },
                                 this};
        ucs_status_t status   = ucp_listener_create(receiver().worker, &params, &listener);
        if (status == UCS_OK) {
            ucp_listener_attr_t attr = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
            REQUIRE_OK(ucp_listener_query(listener, &attr));
            memcpy(&address, &attr.sockaddr, sizeof(address));
        }
        return status;
    }

    Endpoint &dial(Node &client, unsigned flags = 0)
    {
        auto params       = garbage<ucp_ep_params_t>();
        params.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.flags      = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | flags;
        params.sockaddr   = {&address.any, ucs_sockaddr_size(&address)};
        return client.create_endpoint(params, UCP_ERR_HANDLING_MODE_PEER);
    }

    ucp_conn_request_h next_request()
    {
        progress_until([&] { return !requests.empty(); });
        ucp_conn_request_h request = requests.front();
        requests.pop_front();
        return request;
    }

    Endpoint &accept(Node &server)
    {
        auto params         = garbage<ucp_ep_params_t>();
        params.field_mask   = UCP_EP_PARAM_FIELD_CONN_REQUEST;
        params.conn_request = next_request();
        return server.create_endpoint(params, UCP_ERR_HANDLING_MODE_PEER);
    }

    static ucs_status_t await_error(const Endpoint &endpoint)
    {
        progress_until([&] { return endpoint.errors > 0; });
        return endpoint.error;
    }

    void converse(Endpoint &client, Endpoint &server)
    {
        for (size_t size : {size_t{8}, MiB}) {
            Bytes question = pattern(size), heard(size), answer(size);
            Op ask         = stream_send(client, question);
            Op listen      = stream_recv_all(client, answer);
            REQUIRE_OK(stream_recv_all(server, heard).wait());
            REQUIRE_OK(stream_send(server, heard).wait());
            REQUIRE_OK(listen.wait());
            REQUIRE_OK(ask.wait());
            EXPECT_TRUE(same(question, answer));
        }
    }

    ucs_sockaddr_t address  = loopback(AF_INET);
    ucp_listener_h listener = nullptr;
    std::deque<ucp_conn_request_h> requests;
    std::function<void()> on_request = [] {};
};

UCP_INSTANTIATE(ClientServer, two_workers);

TEST_P(ClientServer, BothEndsGetTheFastestTransportAndEachOthersAddress)
{
    options.set("TLS", GetParam().tls + ",tcp").set("NET_DEVICES", "lo");
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_CLIENT_ID;
    options.worker.client_id = 0x1122334455667788;
    ASSERT_OK(listen());
    Endpoint &client = dial(sender(), UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID);
    Op flushed       = flush(client);
    progress_until([&] { return !requests.empty(); });
    ucp_conn_request_attr_t request = {UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR |
                                       UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    ASSERT_OK(ucp_conn_request_query(requests[0], &request));
    EXPECT_EQ(options.worker.client_id, request.client_id);
    EXPECT_FALSE(flushed.done());

    Endpoint &server = accept(receiver());
    ucp_listener_destroy(listener);
    ASSERT_OK(flushed.wait());
    converse(client, server);
    transfer(server, sender(), MiB);
    EXPECT_EQ(is_shared_memory(), contains(client.transports() + server.transports(), "memory"));

    ucp_ep_attr_t ends = {UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    ASSERT_OK(ucp_ep_query(client, &ends));
    EXPECT_EQ(text_of(&address), text_of(&ends.remote_sockaddr));
    EXPECT_EQ(text_of(&request.client_address), text_of(&ends.local_sockaddr));
}

TEST_P(ClientServer, WorksOverIpv6)
{
    address = loopback(AF_INET6);
    if (listen() != UCS_OK) {
        GTEST_SKIP() << "this machine has no IPv6 loopback: " << log.take();
    }
    Endpoint &client = dial(sender());
    converse(client, accept(receiver()));
}

TEST_P(ClientServer, ManyClientsMayGoToAnotherWorker)
{
    ASSERT_OK(listen());
    Node other(receiver(), options);
    std::vector<uint64_t> ids(20);
    std::vector<Endpoint *> clients;
    Ops sends;
    for (uint64_t &id : ids) {
        id = clients.size();
        clients.push_back(&dial(sender()));
        sends.push_back(stream_send(*clients.back(), span_of(id)));
    }
    for (size_t i = 0; i < ids.size(); i++) {
        Endpoint &server = accept(i % 2 ? other : receiver());
        uint64_t id      = 0;
        ASSERT_OK(stream_recv_all(server, span_of(id)).wait());
        converse(*clients.at(id), server);
    }
    ASSERT_OK(wait_all(sends));
}

// If it did, two workers that pass requests to each other could each hold the lock that the other
// needs.
TEST_P(ClientServer, AnsweringARequestDoesNotWaitForTheListenersWorker)
{
    options.thread_mode(UCS_THREAD_MODE_MULTI);
    ASSERT_OK(listen());
    Node other(receiver(), options);
    Pause not_here(other);
    Endpoint &accepted = dial(sender());
    progress_until([&] { return requests.size() == 1; });
    std::future<Endpoint *> server;
    on_request = [&] {
        server = std::async(std::launch::async, [&] {
            ucp_listener_reject(listener, requests.back());
            return &accept(other);
        });
        EXPECT_EQ(std::future_status::ready, server.wait_for(std::chrono::seconds(patience())));
    };
    EXPECT_EQ(UCS_ERR_REJECTED, await_error(dial(sender())));
    Endpoint *moved = server.get();
    other.paused    = false;
    converse(accepted, *moved);
}

TEST_P(ClientServer, PastTheLimitOfUnansweredRequestsClientsAreTurnedAway)
{
    options.set("LANEWAY_MAX_PENDING_CLIENTS", "10");
    auto crowd = [&] {
        REQUIRE_OK(listen());
        std::vector<Endpoint *> waiting;
        while (waiting.size() < 10) {
            waiting.push_back(&dial(sender()));
            progress_until([&] { return requests.size() == waiting.size(); });
        }
        for (int i = 0; i < 20; i++) {
            EXPECT_EQ(UCS_ERR_EXCEEDS_LIMIT, await_error(dial(sender())));
        }
        for (Endpoint *client : waiting) {
            transfer(accept(receiver()), sender());
            EXPECT_EQ(0, client->errors);
        }
        Endpoint &late = dial(sender());
        converse(late, accept(receiver()));
    };
    EXPECT_EQ(0, run_in_child(crowd)); // the warning comes once in a process
    EXPECT_LOGGED("raise UCX_LANEWAY_MAX_PENDING_CLIENTS");
}

TEST_P(ClientServer, AClientOfAnotherVersionIsToldAndASilentOneDroppedAfterAMinute)
{
    ASSERT_OK(listen());
    Bytes hello = {'L', 'W', 'c', 'm', 1, 0}, reply(9); // as in handshake.h
    hello.resize(22);
    ucs_time_t start = ucs_time_now();
    int silent = call_with(address, {}), newer = call_with(address, hello);
    auto hear = [&](int fd) { return recv(fd, reply.data(), reply.size(), MSG_DONTWAIT); };
    progress_until([&] { return hear(newer) > 0; });
    EXPECT_EQ((Bytes{'L', 'W', 'c', 'm', 3, 0, uint8_t(UCS_ERR_REJECTED), 0, 0}), reply);
    EXPECT_LOGGED("has wire version 1, not 3");

    auto *poller = reinterpret_cast<uct_poller_t *>(receiver().worker->cm);
    poller->ops.tick(poller, start + 59 * UCS_SEC);
    EXPECT_EQ(-1, hear(silent));
    poller->ops.tick(poller, ucs_time_now() + 61 * UCS_SEC);
    progress_until([&] { return hear(silent) == 0; });
    EXPECT_TRUE(requests.empty());
    close(silent);
    close(newer);
}

TEST_P(ClientServer, AWorkerMayAcceptItsOwnRequest)
{
    ASSERT_OK(listen());
    Endpoint &client = dial(receiver());
    Endpoint &server = accept(receiver());
    converse(client, server);
    transfer(server, receiver(), MiB);
    ASSERT_OK(flush_close(client).wait());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, await_error(server));
}

TEST_P(ClientServer, AServerThatNamesNoModeHasItsClients)
{
    ASSERT_OK(listen());
    Endpoint &client       = dial(sender());
    ucp_ep_params_t params = {};
    params.field_mask      = UCP_EP_PARAM_FIELD_CONN_REQUEST;
    params.conn_request    = next_request();
    ucp_ep_h server;
    ASSERT_OK(ucp_ep_create(receiver().worker, &params, &server));
    transfer(client, receiver());
    EXPECT_OK(force_close(server).wait()); // which only peer error handling allows
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, await_error(client));
}

TEST_P(ClientServer, AClientWhoseDialRunsOutTriesAgain)
{
    ASSERT_OK(listen());
    Endpoint &client = dial(sender());
    raw_age_handshake(client, 100 * UCS_SEC); // as if the client had computed for that long
    converse(client, accept(receiver()));
    EXPECT_TRUE(requests.empty());
}

TEST_P(ClientServer, TheOldHandlerIsGivenAnEndpoint)
{
    ucp_ep_h server = nullptr;
    ASSERT_OK(
        listen({[](ucp_ep_h ep, void *arg) { *static_cast<ucp_ep_h *>(arg) = ep; }, &server}));
    dial(sender());
    progress_until([&] { return server != nullptr; });
    transfer(server, sender());
    ASSERT_OK(wait_request(ucp_ep_close_nb(server, UCP_EP_CLOSE_MODE_FLUSH)));
}

TEST_P(ClientServer, ARejectedOrUnansweredClientFails)
{
    ASSERT_OK(listen());
    Bytes data         = pattern(100);
    Endpoint &rejected = dial(sender());
    Op send            = tag_send(rejected, data, 1);
    ASSERT_OK(ucp_listener_reject(listener, next_request()));
    EXPECT_EQ(UCS_ERR_REJECTED, await_error(rejected));
    EXPECT_EQ(UCS_ERR_REJECTED, send.wait());
    EXPECT_OK(force_close(rejected).wait());

    ucp_listener_destroy(listener);
    Endpoint &refused = dial(sender());
    EXPECT_EQ(UCS_ERR_NOT_CONNECTED, flush(refused).wait());
    EXPECT_EQ(UCS_ERR_NOT_CONNECTED, await_error(refused));

    ASSERT_OK(listen()); // the same port, at once
    Endpoint &ignored = dial(sender());
    next_request();
    receiver().destroy_worker();
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, await_error(ignored));
}

TEST_P(ClientServer, TheServerHearsOfAClientThatLeft)
{
    ASSERT_OK(listen());
    Endpoint &impatient = dial(sender());
    progress_until([&] { return !requests.empty(); });
    ASSERT_OK(force_close(impatient).wait());
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, await_error(accept(receiver())));

    // Its last words arrive, although the server only looks once it has gone.
    Bytes data       = pattern(100), dest(100);
    Endpoint &brief  = dial(sender());
    Op send          = stream_send(brief, data);
    Op close         = flush_close(brief);
    Endpoint &server = accept(receiver());
    if (is_shared_memory()) {
        Pause busy(receiver());
        settle();
    }
    ASSERT_OK(close.wait());
    ASSERT_OK(send.wait());
    await_error(server);
    ASSERT_OK(stream_recv_all(server, dest).wait());
    EXPECT_TRUE(same(data, dest));
    EXPECT_NE(UCS_OK, stream_recv(server, dest).wait());
}

TEST_P(ClientServer, BadListenersAreRefused)
{
    ASSERT_OK(listen());
    EXPECT_EQ(UCS_ERR_BUSY, listen());
    EXPECT_LOGGED("listening at 127.0.0.1");
    address.any.sa_family = AF_UNIX;
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, listen());
    EXPECT_LOGGED("IPv4 or IPv6");
}

TEST_P(ClientServer, JunkIsDroppedAndClientsAreStillServed)
{
    ASSERT_OK(listen());
    pester(address, [&] {
        EXPECT_TRUE(requests.empty());
        Endpoint &client = dial(sender());
        converse(client, accept(receiver()));
    });
}

TEST_P(ClientServer, AServerOfAnotherKindIsNoticed)
{
    int fd           = ucs_socket_listen(&address, false);
    Endpoint &client = dial(sender());
    int other        = -1;
    progress_until([&] { return (other = ::accept(fd, nullptr, nullptr)) >= 0; });
    ASSERT_TRUE(ucs_socket_send_all(other, "HTTP/1.1 400 Bad Request\r\n", 26));
    EXPECT_EQ(UCS_ERR_UNREACHABLE, await_error(client));
    close(other);
    close(fd);
}

TEST(TcpPort, JunkIsDroppedAndTrafficGoesOn)
{
    Log log;
    NodeOptions options;
    options.set("TLS", "tcp").set("NET_DEVICES", "lo");
    Node target(options);
    std::vector<ucs_sockaddr_t> ports;
    for (const std::string &name : list_directory("/proc/self/fd")) {
        ucs_sockaddr_t address = {};
        int listens            = 0;
        socklen_t sizes[]      = {sizeof(listens), sizeof(address)};
        if (getsockopt(std::stoi(name), SOL_SOCKET, SO_ACCEPTCONN, &listens, &sizes[0]) == 0 &&
            listens && getsockname(std::stoi(name), &address.any, &sizes[1]) == 0 &&
            address.any.sa_family == AF_INET && ucs_sockaddr_is_loopback(&address)) {
            ports.push_back(address);
        }
    }
    ASSERT_EQ(1u, ports.size());
    Node early(options), late(options);
    Endpoint &established = early.connect(target.address());
    UcpTest::transfer(established, target);
    pester(ports[0], [&] {
        UcpTest::transfer(established, target, MiB);
        UcpTest::transfer(late.connect(target.address()), target, MiB);
    });
}

class Address : public ApiTest
{
protected:
    ucs_status_t try_connect(const Bytes &address, unsigned flags = 0)
    {
        ucp_ep_params_t params = address_params(address.data());
        ucs_status_t status    = UCS_OK;
        params.field_mask |= UCP_EP_PARAM_FIELD_FLAGS;
        params.flags = flags;
        sender().try_create_endpoint(params, error_mode, &status);
        return status;
    }
};

UCP_INSTANTIATE(Address, any);

TEST_P(Address, EveryDamagedBitIsNoticed)
{
    Bytes address = receiver().address();
    for (size_t bit = 0; bit < 8 * address.size(); bit++) {
        address[bit / 8] ^= 1 << bit % 8;
        ASSERT_EQ(UCS_ERR_INVALID_ADDR, try_connect(address)) << bit;
        address[bit / 8] ^= 1 << bit % 8;
    }
    EXPECT_LOGGED("worker address is damaged");
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, try_connect({0x20})); // with nothing behind it to read
    EXPECT_LOGGED("stock UCX");
    transfer(ep(), receiver());
}

TEST_P(Address, OneOfAnotherVersionOrPastTheLimitIsRefused)
{
    auto resealed = [](Bytes bytes, uint16_t version) {
        auto *seal          = reinterpret_cast<ucp_seal_t *>(bytes.data());
        seal->version       = version;
        seal->length        = bytes.size() - sizeof(*seal);
        seal->body_checksum = ucs_checksum(seal + 1, seal->length);
        seal->checksum      = ucs_checksum(seal, offsetof(ucp_seal_t, checksum));
        return bytes;
    };
    Bytes address = receiver().address();
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, try_connect(resealed(address, 1)));
    EXPECT_LOGGED("has wire version 1, and ours is 3");
    address.resize(4097);
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, try_connect(resealed(address, UCP_WIRE_VERSION)));
    EXPECT_LOGGED("damaged");

    Region region(receiver(), 8, Memory::heap);
    ucp_rkey_h key;
    EXPECT_EQ(UCS_ERR_UNSUPPORTED,
              ucp_ep_rkey_unpack(ep(), resealed(region.packed_key(), 1).data(), &key));
    EXPECT_LOGGED("has wire version 1, and ours is 3");
}

TEST_P(Address, WithNoCommonTransportTheErrorSaysWhy)
{
    Node loner(NodeOptions().set("TLS", "self"));
    EXPECT_EQ(UCS_ERR_UNREACHABLE, try_connect(loner.address()));
    EXPECT_LOGGED("self/memory: it is another worker");
}

TEST_P(Address, ANetworkOnlyOneNamesTheSameWorker)
{
    ucp_worker_attr_t attr = {UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS};
    attr.address_flags     = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
    ucp_address_t *full;
    size_t length;
    ASSERT_OK(ucp_worker_query(receiver().worker, &attr));
    ASSERT_OK(ucp_worker_get_address(receiver().worker, &full, &length));
    EXPECT_LT(attr.address_length, length);
    ucp_worker_address_attr_t ids[] = {{UCP_WORKER_ADDRESS_ATTR_FIELD_UID, 1},
                                       {UCP_WORKER_ADDRESS_ATTR_FIELD_UID, 2}};
    EXPECT_OK(ucp_worker_address_query(attr.address, &ids[0]));
    EXPECT_OK(ucp_worker_address_query(full, &ids[1]));
    EXPECT_EQ(ids[0].worker_uid, ids[1].worker_uid);
    ucp_worker_release_address(receiver().worker, attr.address);
    ucp_worker_release_address(receiver().worker, full);
}
