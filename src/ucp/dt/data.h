/* A caller's buffer, of any datatype, as a sequence of bytes with a place in it. */
#ifndef UCP_DT_DATA_H_
#define UCP_DT_DATA_H_

#include <ucp/api/ucp.h>
#include <ucs/sys/copy.h>

/* Those up to UCP_DATA_STAGED are one run of bytes at `buffer`. */
typedef enum {
    UCP_DATA_CONTIG,
    UCP_DATA_STAGED, /* our own copy, unpacked by a generic datatype at the end */
    UCP_DATA_IOV,
    UCP_DATA_GENERIC,   /* from here on, a pack may give fewer bytes than it is asked for */
    UCP_DATA_DEVICE,    /* one run at `buffer`, which the CPU must not touch */
    UCP_DATA_DEVICE_IOV /* an iov with some such run */
} ucp_data_kind_t;

typedef struct {
    ucp_generic_dt_ops_t ops;
    void *context;
    unsigned users;
} ucp_generic_type_t;

typedef struct ucp_data {
    char *buffer;
    size_t length;
    size_t offset;
    uint8_t kind;
    ucs_status_t status; /* the first failure of a generic datatype or a device */
    uint16_t empty_packs;
    uint8_t device_type; /* ucs_memory_type_t */
    union {
        struct {
            size_t index;
            size_t skip;
        } iov;
        struct {
            ucp_generic_type_t *type;
            void *state;
        } generic;
        struct ucp_device_data *device;
    };
} ucp_data_t;

/* ucp/gpu extends both of these. */
typedef struct ucp_device_data {
    void (*move)(ucp_data_t *data, char *flat, size_t length, bool is_pack);
    void (*finish)(ucp_data_t *data);
} ucp_device_data_t;

typedef struct ucp_device_param {
    ucp_request_param_t param; /* whose memory type is UCP_MEMORY_TYPE_RESOLVED */
    ucs_status_t (*adopt)(ucp_data_t *data, const struct ucp_device_param *param, bool is_send);
} ucp_device_param_t;

#define UCP_MEMORY_TYPE_RESOLVED ((ucs_memory_type_t)0x6b3d59e1) /* no caller's hint */

#define UCP_REMOTE_LAYOUT_FIELDS \
    (UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT)

UCS_INLINE ucp_datatype_t ucp_param_datatype(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE ? param->datatype
                                                            : ucp_dt_make_contig(1);
}

/* "Unknown" is the last of its enumeration, so binaries built against older headers mean it by 5, 6
 * or 9. */
UCS_INLINE bool ucp_memory_type_is_host(ucs_memory_type_t type)
{
    const unsigned host_or_unknown = UCS_BIT(UCS_MEMORY_TYPE_HOST) | UCS_BIT(5) | UCS_BIT(6) |
                                     UCS_BIT(9) | UCS_BIT(UCS_MEMORY_TYPE_UNKNOWN);

    return type <= UCS_MEMORY_TYPE_UNKNOWN && (host_or_unknown & UCS_BIT(type));
}

UCS_INLINE bool ucp_datatype_is_bytes(ucp_datatype_t datatype, size_t count, size_t *length)
{
    return (datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG &&
           !__builtin_mul_overflow(count, datatype >> UCP_DATATYPE_SHIFT, length);
}

/* Whether the buffer is plain host memory, and then its length. */
UCS_INLINE bool ucp_param_is_bytes(const ucp_request_param_t *param, size_t count, size_t *length)
{
    *length = count;
    if (!(param->op_attr_mask & (UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE))) {
        return true;
    }
    return (!(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) ||
            ucp_memory_type_is_host(param->memory_type)) &&
           ucp_datatype_is_bytes(ucp_param_datatype(param), count, length);
}

UCS_INLINE void ucp_data_init_bytes(ucp_data_t *data, const void *buffer, size_t length)
{
    data->buffer = (char *)buffer;
    data->length = length;
    data->offset = 0;
    data->kind   = UCP_DATA_CONTIG;
    data->status = UCS_OK;
}

ucs_status_t ucp_data_init_other(ucp_data_t *data, const void *buffer, size_t count,
                                 const ucp_request_param_t *param, bool is_send);

/* After an error, which it logs, the data is empty. */
UCS_INLINE ucs_status_t ucp_data_init(ucp_data_t *data, const void *buffer, size_t count,
                                      const ucp_request_param_t *param, bool is_send)
{
    size_t length;

    if (ucs_unlikely(!ucp_param_is_bytes(param, count, &length))) {
        return ucp_data_init_other(data, buffer, count, param, is_send);
    }
    ucp_data_init_bytes(data, buffer, length);
    return UCS_OK;
}

UCS_INLINE bool ucp_data_is_flat(const ucp_data_t *data)
{
    return data->kind <= UCP_DATA_STAGED;
}

UCS_INLINE ucs_memory_type_t ucp_data_memory_type(const ucp_data_t *data)
{
    return data->kind >= UCP_DATA_DEVICE ? (ucs_memory_type_t)data->device_type
                                         : UCS_MEMORY_TYPE_HOST;
}

UCS_INLINE size_t ucp_data_left(const ucp_data_t *data)
{
    return data->length - data->offset;
}

/* A uct_pack_func_t for a ucp_data_t. `length` is at most what is left. */
size_t ucp_data_pack(void *dest, size_t length, void *arg);

void ucp_data_unpack_other(ucp_data_t *data, const void *source, size_t length);

/* `length` is at most what is left. */
UCS_INLINE void ucp_data_unpack(ucp_data_t *data, const void *source, size_t length)
{
    if (ucs_likely(ucp_data_is_flat(data))) {
        ucs_copy(data->buffer + data->offset, source, length);
        data->offset += length;
    } else {
        ucp_data_unpack_other(data, source, length);
    }
}

/* Makes a generic receive take its bytes in one piece. MPICH's unpack only copes with cuts that
 * its own pack made. Without memory, it stays as it is. */
void ucp_data_stage(ucp_data_t *data);

/* Ends a buffer that is not UCP_DATA_CONTIG, and returns how the operation went in all. */
ucs_status_t ucp_data_finish(ucp_data_t *data, ucs_status_t status);

#endif
