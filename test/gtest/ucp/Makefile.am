check_PROGRAMS   += gtest_ucp
gtest_ucp_LDADD   = $(GTEST_LIBS)
gtest_ucp_SOURCES = \
    $(sim_transport) \
    test/gtest/ucp/am.cc \
    test/gtest/ucp/api_test.cc test/gtest/ucp/api_test.h \
    test/gtest/ucp/connect.cc \
    test/gtest/ucp/defaults.cc \
    test/gtest/ucp/failover.cc \
    test/gtest/ucp/failure.cc \
    test/gtest/ucp/info.cc \
    test/gtest/ucp/invariants.cc \
    test/gtest/ucp/progress.cc \
    test/gtest/ucp/raw.c test/gtest/ucp/raw.h \
    test/gtest/ucp/rma.cc \
    test/gtest/ucp/scale.cc \
    test/gtest/ucp/stream.cc \
    test/gtest/ucp/tag.cc \
    test/gtest/ucp/wakeup.cc

check_PROGRAMS       += gtest_threads
gtest_threads_LDADD   = $(GTEST_LIBS)
gtest_threads_SOURCES = test/gtest/ucp/api_test.cc test/gtest/ucp/threads.cc

check_PROGRAMS    += gtest_host
gtest_host_LDADD   = $(GTEST_LIBS)
gtest_host_SOURCES = test/gtest/ucp/api_test.cc test/gtest/ucp/host.cc \
    test/gtest/ucp/fake_host.cc test/gtest/ucp/fake_host.h
gtest_host_LDFLAGS = -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc,--wrap=free \
    -Wl,--wrap=send,--wrap=sendmsg,--wrap=recv,--wrap=recvmsg,--wrap=ucs_time_now \
    -Wl,--wrap=process_vm_readv,--wrap=process_vm_writev
