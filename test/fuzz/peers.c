/* What peers and strangers send. A harness fills in checksums and secrets, which no fuzzer would
 * guess, unless the input's choice says otherwise. No input decides what is connected to or mapped:
 * endpoints that it describes stay unused, or have only the sim transport. */
#include "fuzzer.h"

#include "../gtest/sim/transport.h"

#include <ucp/cm/handshake.h>
#include <ucp/rma/mem.h>
#include <uct/tcp/tcp.h>

#include <errno.h>
#include <unistd.h>

#define MAX_INPUT 4096

static char buffers[8][1024];

ucp_worker_h fuzz_create_worker(const char *tls)
{
    static ucp_context_h context;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features   = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM |
                                       UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    ucp_worker_h worker;

    if (context == NULL) {
        sim_reset(1);
        setenv("UCX_TLS", tls, 1);
        setenv("UCX_NET_DEVICES", "lo,sim0,efa_0", 1);
        setenv("UCX_TCP_AF_PRIO", "inet", 1);
        REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    }
    REQUIRE(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    return worker;
}

static ucp_ep_h connect_to(ucp_worker_h from, ucp_worker_h to)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    size_t length;
    ucp_ep_h ep;

    REQUIRE(ucp_worker_get_address(to, (ucp_address_t **)&params.address, &length) == UCS_OK);
    REQUIRE(ucp_ep_create(from, &params, &ep) == UCS_OK);
    ucp_worker_release_address(to, (ucp_address_t *)params.address);
    return ep;
}

void fuzz_drain(ucp_worker_h worker)
{
    for (unsigned idle = 0; idle < 3;) {
        worker->uct.clock_countdown = 1;
        for (unsigned i = 0; i < UCT_MAX_POLLERS; i++) {
            uct_poller_t *poller = worker->uct.pollers[i];
            if (poller != NULL && poller->ops.tick != NULL) {
                uct_poller_schedule(poller, 0);
            }
        }
        idle = ucp_worker_progress(worker) > 0 ? 0 : idle + 1;
    }
}

/* Exactly as long as its seal says, so that ASan sees a read past it. */
static ucp_seal_t *seal(const char *magic, bool is_sound, const uint8_t *data, size_t size)
{
    ucp_seal_t *sealed = calloc(1, sizeof(*sealed) + (is_sound ? size : size + UINT16_MAX));

    memcpy(sealed + is_sound, data, size);
    if (is_sound) {
        ucp_seal_write(sealed, &(ucp_seal_kind_t){.magic = magic}, size);
    }
    return sealed;
}

void fuzz_address(uint8_t choice, const uint8_t *data, size_t size)
{
    ucp_worker_h worker            = fuzz_create_worker("self,sm,tcp");
    ucp_seal_t *address            = seal("\xf7LWA", choice % 4, data, size);
    ucp_worker_address_attr_t attr = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    ucp_ep_params_t params         = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                      .address    = (ucp_address_t *)address};
    ucp_ep_h ep;

    ucp_worker_address_query((ucp_address_t *)address, &attr);
    if (ucp_ep_create(worker, &params, &ep) == UCS_OK) {
        REQUIRE(ucp_ep_close_nbx(ep, &(ucp_request_param_t){0}) == NULL);
    }
    free(address);
    ucp_worker_destroy(worker);
}

void fuzz_key(uint8_t choice, const uint8_t *data, size_t size)
{
    ucp_worker_h worker = fuzz_create_worker("sim");
    ucp_worker_h peer   = fuzz_create_worker("sim");
    ucp_ep_h ep         = connect_to(worker, peer);
    ucp_seal_t *key     = seal("LWrk", choice % 4, data, size);
    uint64_t address    = size < 32 ? 0 : ucp_wire_word(data + 24) + choice;
    ucp_rkey_h rkey;

    sim_settings.unsupported = 1024;
    if (ucp_ep_rkey_unpack(ep, key, &rkey) == UCS_OK) {
        ucp_put_nbx(ep, buffers, 2048, address, rkey, &(ucp_request_param_t){0});
        ucp_get_nbx(ep, buffers[4], 8, address, rkey, &(ucp_request_param_t){0});
        ucp_rkey_destroy(rkey);
        fuzz_drain(worker);
        fuzz_drain(peer);
        fuzz_drain(worker);
    }
    free(key);
    ucp_worker_destroy(worker);
    ucp_worker_destroy(peer);
}

static ucs_status_t on_am(void *arg, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        ucp_am_recv_data_nbx(arg, data, buffers[0], sizeof(buffers[0]), &(ucp_request_param_t){0});
        return UCS_INPROGRESS;
    }
    memcpy(buffers[0], header, ucs_min(header_length, sizeof(buffers[0])));
    memcpy(buffers[0], data, ucs_min(length, sizeof(buffers[0])));
    return UCS_OK;
}

static ucs_status_t on_old_am(void *arg, void *data, size_t length, ucp_ep_h ep, unsigned flags)
{
    return on_am(arg, data, 0, data, length, &(ucp_am_recv_param_t){0});
}

static void post_receives(ucp_worker_h worker)
{
    static ucp_dt_iov_t iov[]  = {{buffers[1], 10}, {buffers[2], 200}};
    ucp_request_param_t vector = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};

    ucp_tag_recv_nbx(worker, buffers[3], 100, 0, 1, &(ucp_request_param_t){0});
    ucp_tag_recv_nbx(worker, iov, ucs_array_size(iov), 1, 1, &vector);
}

static void set_handlers(ucp_worker_h worker)
{
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                      .cb  = on_am,
                                      .arg = worker};

    ucp_worker_set_am_recv_handler(worker, &handler);
    ucp_worker_set_am_handler(worker, 1, on_old_am, worker, 0);
}

/* An input is messages: an id with hints, a length, and that many bytes. */
static void deliver_messages(ucp_worker_h worker, const ucp_region_t *region, const uint8_t *data,
                             size_t size)
{
    static const uint8_t header_lengths[UCT_MESSAGE_IDS] = {
        [UCP_MSG_TAG_FIRST] = sizeof(ucp_wire_tag_first_t),
        [UCP_MSG_AM_FIRST]  = sizeof(ucp_wire_am_first_t),
        [UCP_MSG_DATA]      = sizeof(ucp_wire_data_t)};

    for (size_t length; size >= 2; data += 2 + length, size -= 2 + length) {
        uint64_t words[32] = {0};
        uint8_t id         = data[0] % 16;
        length             = ucs_min(data[1], size - 2);
        memcpy(words, data + 2, length);
        if (data[0] & 0x10) {
            words[0] = UCS_BIT(32) + words[0] % 8;
        } else if (data[0] & 0x20) {
            words[0] = region->token;
            words[1] = region->address + (int8_t)words[1];
        }
        sim_deliver(worker, id, words, ucs_min(header_lengths[id], length), length);
        fuzz_drain(worker);
        if (data[0] & 0x40) {
            post_receives(worker);
        }
    }
}

void fuzz_protocol(uint8_t choice, const uint8_t *data, size_t size)
{
    static uint64_t target[16];
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                              UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = target,
                                .length  = sizeof(target)};
    ucp_worker_h worker      = fuzz_create_worker("sim");
    ucp_worker_h peer        = fuzz_create_worker("sim");
    ucp_ep_h ep              = connect_to(worker, peer);
    ucp_request_param_t none = {0};
    ucp_rkey_h rkey;
    ucp_mem_h memh;
    size_t length;
    void *key;

    sim_settings.unsupported                  = 0;
    sim_settings.places                       = choice & 1;
    sim_settings.queue_depth                  = choice & 2 ? 8 : 1000;
    worker->context->config.rndv_scheme       = choice >> 2 & 3;
    worker->context->config.rndv_thresh.intra = worker->context->config.rndv_thresh.inter = 150;
    REQUIRE(ucp_mem_map(worker->context, &map, &memh) == UCS_OK);
    REQUIRE(ucp_rkey_pack(worker->context, memh, &key, &length) == UCS_OK);
    REQUIRE(ucp_ep_rkey_unpack(ep, key, &rkey) == UCS_OK);
    set_handlers(worker);
    ucp_tag_send_nbx(ep, buffers[4], 200, 0, &none);
    ucp_tag_send_sync_nbx(ep, buffers[4], 8, 0, &none);
    ucp_get_nbx(ep, buffers[5], 100, (uintptr_t)target, rkey, &none);
    ucp_put_nbx(ep, buffers[5], 8, (uintptr_t)target, rkey, &none);
    ucp_stream_recv_nbx(ep, buffers[6], 100, &length, &none);
    ucp_ep_flush_nbx(ep, &none);
    sim_settings.unsupported = 1024; /* no address from the input is followed */
    deliver_messages(worker, &memh->region, data, size);
    ucp_rkey_destroy(rkey);
    ucp_rkey_buffer_release(key);
    ucp_context_h context = worker->context;
    ucp_worker_destroy(worker);
    ucp_worker_destroy(peer);
    ucp_mem_unmap(context, memh);
}

static struct sockaddr_in loopback(in_port_t port)
{
    return (struct sockaddr_in){AF_INET, port, {htonl(INADDR_LOOPBACK)}, {0}};
}

/* Writes in pieces, and resets the connection so that no port is left waiting. */
static void talk(int fd, ucp_worker_h worker, uint8_t choice, const void *data, size_t size)
{
    size_t piece = ucs_max(size / (1 + (choice >> 5)), 1);

    for (size_t offset = 0; offset < size; offset += piece) {
        send(fd, (const char *)data + offset, ucs_min(piece, size - offset), MSG_NOSIGNAL);
        fuzz_drain(worker);
    }
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(fd);
    fuzz_drain(worker);
}

static int dial(in_port_t port)
{
    struct sockaddr_in address = loopback(port);
    int fd                     = socket(AF_INET, SOCK_STREAM, 0);

    /* libFuzzer's watchdog timer interrupts blocking calls. */
    REQUIRE(TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof(address))) == 0);
    return fd;
}

void fuzz_tcp(uint8_t choice, const uint8_t *data, size_t size)
{
    ucp_worker_h worker = fuzz_create_worker("tcp");
    union {
        uct_tcp_greeting_t greeting;
        char bytes[MAX_INPUT];
    } stream;

    size = ucs_min(size, sizeof(stream));
    memcpy(&stream, data, size);
    if (choice % 4) {
        stream.greeting.magic   = UCT_TCP_MAGIC;
        stream.greeting.version = UCT_TCP_VERSION;
        stream.greeting.secret  = worker->uct.secret;
    }
    set_handlers(worker);
    post_receives(worker);
    talk(dial(((uct_tcp_address_t *)worker->ifaces[0]->address)->port), worker, choice, &stream,
         size);
    ucp_worker_destroy(worker);
}

static void on_accept(ucp_ep_h ep, void *arg)
{
}

void fuzz_listener(uint8_t choice, const uint8_t *data, size_t size)
{
    struct sockaddr_in address   = loopback(0);
    ucp_worker_h worker          = fuzz_create_worker("sim");
    ucp_listener_attr_t attr     = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
                                    .sockaddr = {(struct sockaddr *)&address, sizeof(address)},
                                    .accept_handler = {on_accept, NULL}};
    ucp_listener_h listener;

    REQUIRE(ucp_listener_create(worker, &params, &listener) == UCS_OK);
    REQUIRE(ucp_listener_query(listener, &attr) == UCS_OK);
    for (unsigned i = 0; i <= choice % 2; i++) {
        talk(dial(((struct sockaddr_in *)&attr.sockaddr)->sin_port), worker, choice, data, size);
    }
    ucp_listener_destroy(listener);
    ucp_worker_destroy(worker);
}

void fuzz_client(uint8_t choice, const uint8_t *data, size_t size)
{
    struct sockaddr_in address = loopback(0);
    socklen_t length           = sizeof(address);
    int server                 = socket(AF_INET, SOCK_STREAM, 0);
    ucp_worker_h worker        = fuzz_create_worker("sim");
    ucp_ep_params_t params     = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR,
                                  .sockaddr   = {(struct sockaddr *)&address, sizeof(address)}};
    struct {
        ucp_cm_reply_t reply;
        ucp_seal_t seal;
        char body[MAX_INPUT];
    } answer;
    ucp_ep_h ep;

    size = ucs_min(size, sizeof(answer.body));
    memcpy(choice % 2 ? answer.body : (void *)&answer, data, size);
    if (choice % 2) {
        ucp_seal_write(&answer.seal, &(ucp_seal_kind_t){.magic = "\xf7LWA"}, size);
        size += sizeof(answer.seal);
        answer.reply = (ucp_cm_reply_t){UCP_CM_MAGIC, UCP_WIRE_VERSION, UCS_OK, (uint16_t)size};
        size += sizeof(answer.reply);
    }
    REQUIRE(bind(server, params.sockaddr.addr, length) == 0 && listen(server, 1) == 0);
    REQUIRE(getsockname(server, (struct sockaddr *)&address, &length) == 0);
    REQUIRE(ucp_ep_create(worker, &params, &ep) == UCS_OK);
    ucp_tag_send_nbx(ep, buffers[0], 8, 0, &(ucp_request_param_t){0});
    talk((int)TEMP_FAILURE_RETRY(accept(server, NULL, NULL)), worker, choice, &answer, size);
    close(server);
    ucp_worker_destroy(worker);
}
