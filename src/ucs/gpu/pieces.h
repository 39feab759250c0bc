/* Ranges that are mapped from several pieces, as PyTorch's expandable segments are.
 *
 * Each piece is shared as a descriptor. A thread of the exporter hands them out on a local socket,
 * which needs no right to trace it. That thread keeps nothing, so a freed piece is not held here:
 * a request is the export itself, with a proof that this process made it. */
#ifndef UCS_GPU_PIECES_H_
#define UCS_GPU_PIECES_H_

#include "share.h"

typedef struct {
    unsigned count;
    int fds[UCS_GPU_MAX_PIECES];
    uint64_t sizes[UCS_GPU_MAX_PIECES];
} ucs_gpu_pieces_t;

/* Random, and another in a forked child. */
uint64_t ucs_gpu_process_id(void);

/* Returns how many pieces hold these bytes, or 0. `sizes` may be NULL. In the memory's context. */
unsigned ucs_gpu_pieces_list(const ucs_gpu_kind_t *kind, uint64_t address, uint64_t length,
                             ucs_gpu_piece_t *extent, uint64_t *sizes);

/* Lets those who have the proof, of UCS_GPU_HANDLE_SIZE bytes, fetch the extent's pieces. */
bool ucs_gpu_pieces_offer(const ucs_gpu_piece_t *extent, void *proof);

/* NULL if the exporter cannot be reached, or no longer has just these pieces. */
ucs_gpu_pieces_t *ucs_gpu_pieces_fetch(const ucs_gpu_export_t *exported);
void ucs_gpu_pieces_free(ucs_gpu_pieces_t *pieces);

#endif
