## The software CUDA driver: contrib/cuda-sim/.libs/libcuda.so.1, in a folder that no search finds.

check_LTLIBRARIES += contrib/cuda-sim/libcuda.la
contrib_cuda_sim_libcuda_la_SOURCES = \
    contrib/cuda-sim/api.h \
    contrib/cuda-sim/block.c \
    contrib/cuda-sim/driver.c \
    contrib/cuda-sim/memory.c \
    contrib/cuda-sim/pieces.c \
    contrib/cuda-sim/sim.h \
    contrib/cuda-sim/stream.c
contrib_cuda_sim_libcuda_la_LDFLAGS = -shared -version-info 1 -rpath $(abs_builddir)
