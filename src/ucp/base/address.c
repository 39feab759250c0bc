#include "address.h"

#include <ucs/debug/log.h>
#include <ucs/host/sys.h>
#include <ucs/sys/hashing.h>

#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

static const ucp_seal_kind_t ucp_address_kind = {
    "\xf7LWA", "worker address", sizeof(ucp_address_body_t), UCP_MAX_ADDRESS - sizeof(ucp_seal_t)};

static uint32_t ucp_seal_checksum(const ucp_seal_t *seal)
{
    return (uint32_t)ucs_checksum(seal, offsetof(ucp_seal_t, checksum));
}

void ucp_seal_write(ucp_seal_t *seal, const ucp_seal_kind_t *kind, size_t length)
{
    memcpy(seal->magic, kind->magic, sizeof(seal->magic));
    seal->version       = UCP_WIRE_VERSION;
    seal->length        = (uint16_t)length;
    seal->body_checksum = (uint32_t)ucs_checksum(seal + 1, length);
    seal->checksum      = ucp_seal_checksum(seal);
}

ucs_status_t ucp_seal_check(const ucp_seal_t *seal, const ucp_seal_kind_t *kind)
{
    /* Byte by byte: what stock UCX packed may be shorter than a seal. */
    for (size_t i = 0; i < sizeof(seal->magic); i++) {
        if (seal == NULL || ((const volatile char *)seal)[i] != kind->magic[i]) {
            ucs_error("this is no Laneway %s: it is damaged, or the peer runs stock UCX (start "
                      "every process with laneway-run)",
                      kind->noun);
            return UCS_ERR_INVALID_ADDR;
        }
    }
    if (seal->checksum == ucp_seal_checksum(seal) && seal->version != UCP_WIRE_VERSION) {
        ucs_error("a %s has wire version %u, and ours is %u: use one Laneway release on all hosts",
                  kind->noun, seal->version, UCP_WIRE_VERSION);
        return UCS_ERR_UNSUPPORTED;
    }
    if (seal->checksum != ucp_seal_checksum(seal) || seal->length < kind->min_length ||
        seal->length > kind->max_length ||
        seal->body_checksum != (uint32_t)ucs_checksum(seal + 1, seal->length)) {
        ucs_error("a %s is damaged: check that all of its bytes were passed on", kind->noun);
        return UCS_ERR_INVALID_ADDR;
    }
    return UCS_OK;
}

ucs_status_t ucp_address_pack(const ucp_worker_t *worker, bool network_only,
                              ucp_address_t **address_p, size_t *length_p)
{
    char buffer[UCP_MAX_ADDRESS];
    ucp_address_body_t *body = (ucp_address_body_t *)(buffer + sizeof(ucp_seal_t));
    size_t length            = sizeof(ucp_seal_t) + sizeof(*body);

    struct utsname host = {0};
    uname(&host);
    *body =
        (ucp_address_body_t){worker->uct.id, worker->uct.secret, ucs_host_id(), (uint32_t)getpid()};
    memcpy(body->host_name, host.nodename, strnlen(host.nodename, sizeof(body->host_name)));
    for (unsigned i = 0; i < worker->num_ifaces; i++) {
        const uct_iface_t *iface   = worker->ifaces[i];
        ucp_address_entry_t *entry = (ucp_address_entry_t *)(buffer + length);
        if (network_only && !iface->transport->is_network) {
            continue;
        }
        length += sizeof(*entry) + iface->address_length;
        if (length > sizeof(buffer)) {
            ucs_error("the worker's address exceeds %d bytes: name fewer UCX_NET_DEVICES",
                      UCP_MAX_ADDRESS);
            return UCS_ERR_EXCEEDS_LIMIT;
        }
        *entry =
            (ucp_address_entry_t){iface->transport->wire_id, iface->index, iface->address_length};
        memcpy(entry->bytes, iface->address, iface->address_length);
        body->num_entries++;
    }
    ucp_seal_write((ucp_seal_t *)buffer, &ucp_address_kind, length - sizeof(ucp_seal_t));
    void *address = malloc(length);
    if (address == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *address_p = memcpy(address, buffer, length);
    *length_p  = length;
    return UCS_OK;
}

ucs_status_t ucp_address_open(const ucp_address_t *address, const ucp_address_body_t **body_p,
                              size_t *length_p)
{
    const ucp_seal_t *seal = (const ucp_seal_t *)address;
    ucs_status_t status    = ucp_seal_check(seal, &ucp_address_kind);

    if (status != UCS_OK) {
        return status;
    }
    const ucp_address_body_t *body = (const ucp_address_body_t *)(seal + 1);
    size_t offset                  = sizeof(*body);
    unsigned found                 = 0;
    for (; offset + sizeof(ucp_address_entry_t) <= seal->length; found++) {
        offset += sizeof(ucp_address_entry_t) +
                  ((const ucp_address_entry_t *)((const char *)body + offset))->length;
    }
    if (offset != seal->length || found != body->num_entries) {
        ucs_error("a worker address is malformed, although its checksum is right");
        return UCS_ERR_INVALID_ADDR;
    }
    *body_p   = body;
    *length_p = seal->length;
    return UCS_OK;
}

void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address)
{
    free(address);
}

ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr)
{
    const ucp_address_body_t *body;
    size_t length;
    ucs_status_t status = ucp_address_open(address, &body, &length);

    if (status == UCS_OK && (attr->field_mask & UCP_WORKER_ADDRESS_ATTR_FIELD_UID)) {
        attr->worker_uid = body->worker_id;
    }
    return status;
}
