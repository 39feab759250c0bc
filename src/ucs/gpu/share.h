/* Device memory that processes of one host map from one another, and that adapters reach. */
#ifndef UCS_GPU_SHARE_H_
#define UCS_GPU_SHARE_H_

#include "cache.h"
#include "queue.h"

BEGIN_C_DECLS

#define UCS_GPU_MAX_PIECES 8192

/* A range of the exporter's memory. This goes on the wire. */
typedef struct {
    uint64_t host_id;
    uint64_t process; /* random */
    uint64_t id;      /* changes with the memory behind the range */
    uint64_t base;    /* of the whole allocation or pieces */
    uint64_t size;
    uint8_t kind;
    uint8_t sharing;
    uint8_t handle[UCS_GPU_HANDLE_SIZE]; /* for pieces: the proof that the exporter wants */
} __attribute__((packed, may_alias)) ucs_gpu_export_t;

typedef struct {
    ucs_gpu_entry_t entry;
    const ucs_gpu_kind_t *kind;
    uint64_t address; /* of the export's base here; 0 if it cannot be mapped */
    uint64_t id;      /* of that mapping, which a reset of the context ends */
    ucs_gpu_mosaic_t mosaic;
    uint64_t sizes[];
} ucs_gpu_mapping_t;

/* The allocation, or the run of pieces, that holds these bytes. */
bool ucs_gpu_extent(const ucs_gpu_memory_t *memory, const void *address, size_t length,
                    ucs_gpu_piece_t *extent);

/* If no other process can map it, exported->sharing says so. This one can use it either way. */
void ucs_gpu_export(const ucs_gpu_memory_t *memory, const void *address, size_t length,
                    ucs_gpu_export_t *exported);

/* Whether the exporter is this process, whose addresses need no mapping. */
bool ucs_gpu_export_is_ours(const ucs_gpu_export_t *exported);
/* For one of ours: whether the same memory is still there. */
bool ucs_gpu_export_is_current(const ucs_gpu_export_t *exported);

/* Maps another process's export into the queue's context, from the cache if it can. NULL if that is
 * denied; otherwise held until ucs_gpu_cache_put. A denial is remembered for `lifetime`. */
ucs_gpu_mapping_t *ucs_gpu_import(const ucs_gpu_queue_t *queue, const ucs_gpu_export_t *exported,
                                  ucs_time_t lifetime);

/* A dmabuf for the whole pages around these bytes, or -1. *offset is that of `address` in it. */
int ucs_gpu_dmabuf(const ucs_gpu_memory_t *memory, const void *address, size_t length,
                   size_t *offset);

/* After an adapter has written the memory, and before its owner is told. */
void ucs_gpu_see_dma_writes(const ucs_gpu_memory_t *memory);

END_C_DECLS

#endif
