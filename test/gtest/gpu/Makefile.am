## Device memory, on the software CUDA driver, which the program loads from the build tree.

check_PROGRAMS   += gtest_gpu
gtest_gpu_LDADD   = $(GTEST_LIBS)
gtest_gpu_SOURCES = \
    test/gtest/gpu/device.cc test/gtest/gpu/device.h \
    test/gtest/gpu/driver_rules.cc \
    test/gtest/gpu/failure.cc \
    test/gtest/gpu/harms.cc \
    test/gtest/gpu/operations.cc \
    test/gtest/gpu/pair.cc test/gtest/gpu/pair.h
EXTRA_gtest_gpu_DEPENDENCIES = contrib/cuda-sim/libcuda.la
