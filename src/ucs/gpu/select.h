/* The GPU names in UCX_TLS. */
#ifndef UCS_GPU_SELECT_H_
#define UCS_GPU_SELECT_H_

#include <ucs/settings/options.h>

BEGIN_C_DECLS

typedef struct {
    uint64_t types; /* a bit per ucs_memory_type_t of a device that is served */
    bool has_ipc;
} ucs_gpu_selection_t;

/* A list that forgets cuda_copy still gets it, since a device buffer would otherwise be taken for
 * host memory. Only a ^ turns it off, and detection with it. */
ucs_gpu_selection_t ucs_gpu_select(const ucs_config_t *config);

END_C_DECLS

#endif
