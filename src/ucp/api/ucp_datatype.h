/* Datatypes: how a buffer and a count turn into a sequence of bytes. */

#ifndef UCP_DATATYPE_H
#define UCP_DATATYPE_H

#include <ucp/api/ucp_def.h>

UCS_API_BEGIN

/* The class is in a datatype's low bits; an element size or a pointer is in the rest. */
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG     = 0,
    UCP_DATATYPE_STRIDED    = 1, /* reserved */
    UCP_DATATYPE_IOV        = 2,
    UCP_DATATYPE_SGL        = 4,
    UCP_DATATYPE_GENERIC    = 7,
    UCP_DATATYPE_SHIFT      = 3,
    UCP_DATATYPE_CLASS_MASK = UCS_MASK(UCP_DATATYPE_SHIFT)
};

/* `count` adjacent elements of the given size. */
#define ucp_dt_make_contig(element_size) \
    (UCP_DATATYPE_CONTIG | ((ucp_datatype_t)(element_size) << UCP_DATATYPE_SHIFT))

/* The buffer is an array of `count` ucp_dt_iov_t, kept alive until the operation completes. */
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)

/* The buffer is one ucp_dt_local_sgl_t, whose arrays have `count` entries. */
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

typedef struct ucp_dt_iov {
    void *buffer;
    size_t length; /* bytes; may be 0 */
} ucp_dt_iov_t;

enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = UCS_BIT(0),
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = UCS_BIT(1),
    UCP_DT_LOCAL_SGL_FIELD_MEMHS   = UCS_BIT(2),
    UCP_DT_LOCAL_SGL_FIELD_COUNTS  = UCS_BIT(3),
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = UCS_BIT(4)
};

typedef struct {
    uint64_t field_mask;
    void *const *buffers;
    const size_t *lengths;
    ucp_mem_h const *memhs;
    const size_t *counts;
    const size_t *strides;
} ucp_dt_local_sgl_t;

enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = UCS_BIT(0),
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS      = UCS_BIT(1),
    UCP_DT_REMOTE_SGL_FIELD_RKEYS        = UCS_BIT(2)
};

typedef struct {
    uint64_t field_mask;
    const uint64_t *remote_addrs;
    const size_t *lengths;
    ucp_rkey_h const *rkeys;
} ucp_dt_remote_sgl_t;

/* A generic datatype is packed by the caller's code. A start call makes the state of one
 * operation, and `finish` frees it. Offsets count packed bytes. */
typedef struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    /* Returns how many bytes it wrote, which may be fewer than max_length. */
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = UCS_BIT(0),
    UCP_DATATYPE_ATTR_FIELD_BUFFER      = UCS_BIT(1),
    UCP_DATATYPE_ATTR_FIELD_COUNT       = UCS_BIT(2)
};

typedef struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size; /* out */
    const void *buffer; /* in; needed unless the datatype is contiguous */
    size_t count;       /* in; 1 unless set */
} ucp_datatype_attr_t;

/* `ops` is copied. `context` is passed to its start calls. */
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p);

/* Takes any datatype; only a generic one holds anything to free. */
void ucp_dt_destroy(ucp_datatype_t datatype);

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

UCS_API_END

#endif
