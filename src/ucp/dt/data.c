#include "data.h"

#include <ucs/debug/log.h>

#include <stdlib.h>

/* A pack call may be not ready; so many in a row mean that it never will be. */
#define UCP_DATA_MAX_EMPTY_PACKS 1000

static ucp_generic_type_t *ucp_generic_type(ucp_datatype_t datatype)
{
    return (ucp_generic_type_t *)(uintptr_t)(datatype & ~(ucp_datatype_t)UCP_DATATYPE_CLASS_MASK);
}

static void ucp_generic_type_release(ucp_generic_type_t *type)
{
    if (__atomic_sub_fetch(&type->users, 1, __ATOMIC_ACQ_REL) == 0) {
        free(type);
    }
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p)
{
    ucp_generic_type_t *type = malloc(sizeof(*type));

    if (type == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *type       = (ucp_generic_type_t){*ops, context, 1};
    *datatype_p = (uintptr_t)type | UCP_DATATYPE_GENERIC;
    return UCS_OK;
}

void ucp_dt_destroy(ucp_datatype_t datatype)
{
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC) {
        ucp_generic_type_release(ucp_generic_type(datatype));
    }
}

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
    bool has_buffer           = attr->field_mask & UCP_DATATYPE_ATTR_FIELD_BUFFER;
    size_t count              = attr->field_mask & UCP_DATATYPE_ATTR_FIELD_COUNT ? attr->count : 1;
    ucp_data_t data;

    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE)) {
        return UCS_OK;
    }
    if (!has_buffer && (datatype & UCP_DATATYPE_CLASS_MASK) != UCP_DATATYPE_CONTIG) {
        ucs_error(
            "the size of this datatype depends on a buffer: set UCP_DATATYPE_ATTR_FIELD_BUFFER");
        return UCS_ERR_INVALID_PARAM;
    }
    ucs_status_t status =
        ucp_data_init(&data, has_buffer ? attr->buffer : NULL, count, &param, true);
    attr->packed_size = data.length;
    return ucp_data_finish(&data, status);
}

static ucs_status_t ucp_data_init_iov(ucp_data_t *data, const ucp_dt_iov_t *iov, size_t count)
{
    size_t length = 0;

    for (size_t i = 0; i < count; i++) {
        if (__builtin_add_overflow(length, iov[i].length, &length)) {
            ucs_error("the lengths in an iov list add up to more than memory holds");
            return UCS_ERR_INVALID_PARAM;
        }
    }
    ucp_data_init_bytes(data, count == 1 ? iov->buffer : iov, length);
    data->kind      = count == 1 ? UCP_DATA_CONTIG : UCP_DATA_IOV;
    data->iov.index = data->iov.skip = 0;
    return UCS_OK;
}

static ucs_status_t ucp_data_init_device(ucp_data_t *data, const void *buffer, size_t count,
                                         const ucp_request_param_t *param, bool is_send)
{
    const ucp_device_param_t *resolved = ucs_container_of(param, const ucp_device_param_t, param);
    ucs_status_t status                = UCS_OK;
    size_t length;

    if (ucp_datatype_is_bytes(ucp_param_datatype(param), count, &length)) {
        ucp_data_init_bytes(data, buffer, length);
    } else {
        status = ucp_data_init_iov(data, buffer, count);
    }
    if (status == UCS_OK && (status = resolved->adopt(data, resolved, is_send)) != UCS_OK) {
        ucp_data_init_bytes(data, NULL, 0);
    }
    return status;
}

ucs_status_t ucp_data_init_other(ucp_data_t *data, const void *buffer, size_t count,
                                 const ucp_request_param_t *param, bool is_send)
{
    ucp_datatype_t datatype  = ucp_param_datatype(param);
    ucp_generic_type_t *type = ucp_generic_type(datatype);

    ucp_data_init_bytes(data, NULL, 0);
    if ((param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) &&
        !ucp_memory_type_is_host(param->memory_type)) {
        if (param->memory_type == UCP_MEMORY_TYPE_RESOLVED) {
            return ucp_data_init_device(data, buffer, count, param, is_send);
        }
        ucs_error("memory type %d is not served: only host memory is, and CUDA's if its driver is "
                  "loaded and UCX_TLS allows",
                  param->memory_type);
        return UCS_ERR_UNSUPPORTED;
    }
    switch (datatype & UCP_DATATYPE_CLASS_MASK) {
    case UCP_DATATYPE_CONTIG:
        ucs_error("%zu elements of %zu bytes are more than memory holds", count,
                  (size_t)(datatype >> UCP_DATATYPE_SHIFT));
        return UCS_ERR_INVALID_PARAM;
    case UCP_DATATYPE_IOV:
        return ucp_data_init_iov(data, buffer, count);
    case UCP_DATATYPE_GENERIC:
        __atomic_add_fetch(&type->users, 1, __ATOMIC_RELAXED);
        data->kind          = UCP_DATA_GENERIC;
        data->empty_packs   = 0;
        data->generic.type  = type;
        data->generic.state = is_send
                                  ? type->ops.start_pack(type->context, buffer, count)
                                  : type->ops.start_unpack(type->context, (void *)buffer, count);
        data->length        = type->ops.packed_size(data->generic.state);
        return UCS_OK;
    default:
        ucs_error("datatype class %u is not supported: use a contiguous, iov or generic one",
                  (unsigned)(datatype & UCP_DATATYPE_CLASS_MASK));
        return UCS_ERR_UNSUPPORTED;
    }
}

UCS_INLINE void ucp_data_copy_iov(ucp_data_t *data, char *flat, size_t length, bool is_pack)
{
    const ucp_dt_iov_t *iov = (const ucp_dt_iov_t *)data->buffer + data->iov.index;
    size_t skip             = data->iov.skip;

    while (length > 0) {
        size_t step = ucs_min(length, iov->length - skip);
        if (step > 0) {
            char *piece = (char *)iov->buffer + skip;
            ucs_copy(is_pack ? flat : piece, is_pack ? piece : flat, step);
        }
        flat += step;
        length -= step;
        skip += step;
        if (skip == iov->length) {
            iov++;
            skip = 0;
        }
    }
    data->iov.index = (size_t)(iov - (const ucp_dt_iov_t *)data->buffer);
    data->iov.skip  = skip;
}

size_t ucp_data_pack(void *dest, size_t length, void *arg)
{
    ucp_data_t *data = arg;

    if (length == 0) {
        return 0;
    }
    if (ucp_data_is_flat(data)) {
        ucs_copy(dest, data->buffer + data->offset, length);
    } else if (data->kind == UCP_DATA_IOV) {
        ucp_data_copy_iov(data, dest, length, true);
    } else if (data->kind >= UCP_DATA_DEVICE) {
        data->device->move(data, dest, length, true);
        length = data->status == UCS_OK ? length : 0;
    } else {
        size_t packed =
            data->generic.type->ops.pack(data->generic.state, data->offset, dest, length);
        data->empty_packs = packed == 0 ? data->empty_packs + 1 : 0;
        if (packed > length || data->empty_packs > UCP_DATA_MAX_EMPTY_PACKS) {
            ucs_error("a generic datatype's pack gave %zu bytes when asked for 1 to %zu", packed,
                      length);
            data->status = UCS_ERR_INVALID_PARAM;
            packed       = 0;
        }
        length = packed;
    }
    data->offset += length;
    return length;
}

void ucp_data_unpack_other(ucp_data_t *data, const void *source, size_t length)
{
    if (data->kind == UCP_DATA_IOV) {
        ucp_data_copy_iov(data, (char *)source, length, false);
    } else if (data->kind >= UCP_DATA_DEVICE) {
        data->device->move(data, (char *)source, length, false);
    } else if (length > 0 && data->status == UCS_OK) {
        data->status =
            data->generic.type->ops.unpack(data->generic.state, data->offset, source, length);
    }
    data->offset += length;
}

void ucp_data_stage(ucp_data_t *data)
{
    if (data->kind == UCP_DATA_GENERIC && data->length > 0 &&
        (data->buffer = malloc(data->length)) != NULL) {
        data->kind = UCP_DATA_STAGED;
    }
}

ucs_status_t ucp_data_finish(ucp_data_t *data, ucs_status_t status)
{
    if (data->kind == UCP_DATA_STAGED) {
        if (status == UCS_OK) {
            data->offset = 0;
            ucp_data_unpack_other(data, data->buffer, data->length);
        }
        free(data->buffer);
    }
    if (data->kind == UCP_DATA_STAGED || data->kind == UCP_DATA_GENERIC) {
        data->generic.type->ops.finish(data->generic.state);
        ucp_generic_type_release(data->generic.type);
    } else if (data->kind >= UCP_DATA_DEVICE) {
        data->device->finish(data);
    }
    data->kind = UCP_DATA_CONTIG;
    return status == UCS_OK ? data->status : status;
}
