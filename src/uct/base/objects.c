/* The parts of domains, ifaces and lanes that every transport shares. */
#include <uct/api/uct.h>

#include <ucs/debug/log.h>
#include <ucs/host/random.h>
#include <ucs/host/sys.h>
#include <ucs/sys/copy.h>

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void uct_domain_init(uct_domain_t *domain, const uct_transport_t *transport)
{
    *domain = (uct_domain_t){.transport = transport, .id = ucs_random()};
}

ucs_status_t uct_domain_append(uct_domain_list_t *list, uct_domain_t *domain)
{
    if (list->count == UCT_MAX_DOMAINS) {
        ucs_error("more than %d devices are selected: name fewer in UCX_NET_DEVICES",
                  UCT_MAX_DOMAINS);
        domain->transport->domain_close(domain);
        return UCS_ERR_EXCEEDS_LIMIT;
    }
    list->domains[list->count++] = domain;
    return UCS_OK;
}

void uct_domains_close(uct_domain_list_t *list)
{
    while (list->count > 0) {
        uct_domain_t *domain = list->domains[--list->count];
        domain->transport->domain_close(domain);
    }
}

void uct_iface_init(uct_iface_t *iface, uct_domain_t *domain, uct_worker_t *worker, uint8_t index)
{
    *iface = (uct_iface_t){
        .transport = domain->transport, .domain = domain, .worker = worker, .index = index};
    uct_poller_add(worker, &iface->poller, &domain->transport->poller);
    if (domain->transport->wire_id > UCT_WIRE_ID_SELF &&
        domain->transport->wire_id < UCT_WIRE_ID_FIRST_EXTERNAL) {
        uct_worker_notice_pauses(worker, UCT_GLANCE_CALLS);
    }
}

ucs_status_t uct_iface_open(uct_domain_t *domain, uct_worker_t *worker, uint8_t index,
                            uct_iface_t **iface_p)
{
    uint64_t before     = worker->present;
    ucs_status_t status = domain->transport->iface_open(domain, worker, index, iface_p);

    if (status != UCS_OK && worker->present != before) {
        /* The transport has freed an iface that uct_iface_init added. */
        uct_poller_t added = {.worker = worker, .bit = worker->present & ~before};
        uct_poller_remove(&added);
    }
    return status;
}

void uct_iface_close(uct_iface_t *iface)
{
    uct_poller_t poller = iface->poller;

    iface->transport->iface_close(iface);
    uct_poller_remove(&poller);
}

uct_peer_t uct_iface_as_peer(const uct_iface_t *iface)
{
    return (uct_peer_t){
        .worker_id      = iface->worker->id,
        .secret         = iface->worker->secret,
        .host_id        = ucs_host_id(),
        .address        = iface->address,
        .address_length = iface->address_length,
        .iface_index    = iface->index,
    };
}

void uct_lane_init(uct_lane_t *lane, uct_iface_t *iface, const uct_lane_key_t *key)
{
    *lane = (uct_lane_t){.iface = iface, .max_message = UCT_MIN_MESSAGE, .key = *key};
}

void uct_lane_set_trouble(uct_lane_t *lane, const char *format, ...)
{
    va_list args;

    free(lane->trouble);
    va_start(args, format);
    if (vasprintf(&lane->trouble, format, args) < 0) {
        lane->trouble = NULL;
    }
    va_end(args);
}

void uct_lane_free(uct_lane_t *lane)
{
    free(lane->trouble);
    free(lane);
}

size_t uct_message_write(const uct_message_t *message, void *dest)
{
    char *payload = (char *)dest + message->header_length;

    ucs_copy_short(dest, message->header, message->header_length);
    if (message->pack != NULL) {
        return message->header_length +
               message->pack(payload, message->length, (void *)message->payload);
    }
    ucs_copy(payload, message->payload, message->length);
    return message->header_length + message->length;
}
