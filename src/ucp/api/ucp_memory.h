/* Mapping memory, and the keys with which peers reach it. */

#ifndef UCP_MEMORY_H
#define UCP_MEMORY_H

#include <ucp/api/ucp_def.h>

#include <stdio.h>

UCS_API_BEGIN

enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS              = UCS_BIT(0),
    UCP_MEM_MAP_PARAM_FIELD_LENGTH               = UCS_BIT(1),
    UCP_MEM_MAP_PARAM_FIELD_FLAGS                = UCS_BIT(2),
    UCP_MEM_MAP_PARAM_FIELD_PROT                 = UCS_BIT(3),
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE          = UCS_BIT(4),
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = UCS_BIT(5)
};

enum {
    UCP_MEM_MAP_NONBLOCK       = UCS_BIT(0), /* pages may be faulted in on first use */
    UCP_MEM_MAP_ALLOCATE       = UCS_BIT(1), /* the library provides the memory */
    UCP_MEM_MAP_FIXED          = UCS_BIT(2), /* with ALLOCATE: at exactly this page address */
    UCP_MEM_MAP_SYMMETRIC_RKEY = UCS_BIT(3), /* hint: every process maps a region like this */
    UCP_MEM_MAP_LOCK           = UCS_BIT(4)  /* asks for pinned pages */
};

enum {
    UCP_MEM_MAP_PROT_LOCAL_READ   = UCS_BIT(0),
    UCP_MEM_MAP_PROT_LOCAL_WRITE  = UCS_BIT(1),
    UCP_MEM_MAP_PROT_REMOTE_READ  = UCS_BIT(8),
    UCP_MEM_MAP_PROT_REMOTE_WRITE = UCS_BIT(9)
};

typedef struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    unsigned flags; /* UCP_MEM_MAP_* */
    unsigned prot;  /* UCP_MEM_MAP_PROT_*; all of them, unless set */
    ucs_memory_type_t memory_type;
    const void *exported_memh_buffer; /* see UCP_MEMH_PACK_FLAG_EXPORT */
} ucp_mem_map_params_t;

typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL = 0,
    UCP_MADV_WILLNEED /* fault the pages in now */
} ucp_mem_advice_t;

enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH  = UCS_BIT(1),
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE  = UCS_BIT(2)
};

typedef struct ucp_mem_advise_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = UCS_BIT(0)
};

enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = UCS_BIT(0) /* for a peer's ucp_mem_map, rather than a key */
};

typedef struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags; /* enum ucp_memh_pack_flags */
} ucp_memh_pack_params_t;

typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask; /* no bits yet */
} ucp_memh_buffer_release_params_t;

typedef struct ucp_rkey_compare_params {
    uint64_t field_mask; /* no bits yet */
} ucp_rkey_compare_params_t;

/* Makes a region available to peers. ucp_mem_query tells where an allocated one lies. */
ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);

/* Also frees the memory, if ucp_mem_map allocated it. Peers must be done with the region. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

/* Describes an allocation of the size in `mem_spec`, such as "1M". */
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

/* The bytes that a peer needs for ucp_ep_rkey_unpack. Free them with ucp_memh_buffer_release. */
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *buffer_size_p);
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params);

/* `ep` leads to the region's owner. */
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);

/* Only after every operation that uses the key has completed. */
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* A local pointer to the peer's `remote_addr`, if the region is shared with this process. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote_addr, void **addr_p);

/* Orders two keys as strcmp orders strings; at 0 either can stand in for the other. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result);

UCS_API_END

#endif
