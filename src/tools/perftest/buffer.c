#include "buffer.h"

#include <tools/common/tool.h>

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static struct {
    void *context;
    int (*init)(unsigned flags);
    int (*retain)(void **context, int device);
    int (*set_current)(void *context);
    int (*copy)(void *target, const void *source, size_t size);
    int (*synchronize)(void *stream);
} perf_cuda;

/* NULL if the first GPU can be used, or else why not. */
static const char *perf_device_open(void)
{
    static char problem[96];
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int result;

    if (driver == NULL || (perf_cuda.init = dlsym(driver, "cuInit")) == NULL ||
        (perf_cuda.retain = dlsym(driver, "cuDevicePrimaryCtxRetain")) == NULL ||
        (perf_cuda.set_current = dlsym(driver, "cuCtxSetCurrent")) == NULL ||
        (perf_cuda.copy = dlsym(driver, "cuMemcpy")) == NULL ||
        (perf_cuda.synchronize = dlsym(driver, "cuStreamSynchronize")) == NULL) {
        return "NVIDIA's driver, libcuda.so.1, cannot be loaded";
    }
    if ((result = perf_cuda.init(0)) != 0 ||
        (result = perf_cuda.retain(&perf_cuda.context, 0)) != 0) {
        snprintf(problem, sizeof(problem), "the CUDA driver has no GPU to use (error %d)", result);
        return problem;
    }
    return NULL;
}

/* The first call comes before there are threads. */
void perf_device_attach(void)
{
    const char *problem = perf_cuda.context == NULL ? perf_device_open() : NULL;

    if (problem != NULL) {
        tool_fail("%s: see nvidia-smi, or use -m host", problem);
    }
    perf_cuda.set_current(perf_cuda.context);
}

static void perf_buffer_move_run(const perf_buffer_t *buffer, uint8_t *real, uint8_t *view,
                                 size_t length, bool is_store)
{
    uint8_t *target = is_store ? real : view, *source = is_store ? view : real;

    if (!buffer->is_device) {
        memcpy(target, source, length);
    } else if (perf_cuda.copy(target, source, length) != 0 || perf_cuda.synchronize(NULL) != 0) {
        tool_fail("a copy between the host and the GPU failed");
    }
}

void perf_buffer_move(const perf_buffer_t *buffer, size_t offset, size_t length, bool is_store)
{
    const perf_params_t *test = buffer->scattered;
    size_t start              = 0;

    for (size_t i = 0; i < (test != NULL ? test->num_pieces : 1); i++) {
        size_t end  = test != NULL ? start + test->pieces[i] : SIZE_MAX;
        size_t from = ucs_max(start, offset), to = ucs_min(end, offset + length);
        if (from < to) {
            perf_buffer_move_run(
                buffer, buffer->real + (test != NULL ? i * test->stride : 0) + from - start,
                buffer->view + from, to - from, is_store);
        }
        start = end;
    }
}
