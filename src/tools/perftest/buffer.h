/* A message's bytes. The test reads and writes a plain view of them. Where the library is given
 * device memory or scattered pieces, the view is a copy, and is kept in step by hand. */
#ifndef TOOLS_PERFTEST_BUFFER_H_
#define TOOLS_PERFTEST_BUFFER_H_

#include "params.h"

typedef struct {
    uint8_t *view;
    uint8_t *real;
    const perf_params_t *scattered; /* gives the pieces and their stride, or is NULL */
    bool is_device;
} perf_buffer_t;

/* Loads the CUDA driver, and gives the calling thread the first GPU's context. */
void perf_device_attach(void);

void perf_buffer_move(const perf_buffer_t *buffer, size_t offset, size_t length, bool is_store);

/* After a change of the view. */
UCS_INLINE void perf_buffer_store(const perf_buffer_t *buffer, size_t offset, size_t length)
{
    if (ucs_unlikely(buffer->real != buffer->view)) {
        perf_buffer_move(buffer, offset, length, true);
    }
}

/* Before a look at it. */
UCS_INLINE void perf_buffer_load(const perf_buffer_t *buffer, size_t offset, size_t length)
{
    if (ucs_unlikely(buffer->real != buffer->view)) {
        perf_buffer_move(buffer, offset, length, false);
    }
}

#endif
