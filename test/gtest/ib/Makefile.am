## The registration cache, the verbs transports and the software EFA device. Most of these tests
## skip without a device: test/suites/efa and test/suites/verbs-lab supply one.

if HAVE_VERBS
check_PROGRAMS  += gtest_ib
gtest_ib_SOURCES = \
    test/gtest/ib/adapters.cc \
    test/gtest/ib/device.h \
    test/gtest/ib/efa_faults.cc \
    test/gtest/ib/efa_port.h \
    test/gtest/ib/efa_rules.cc \
    test/gtest/ib/lanes.cc \
    test/gtest/ib/rcache.cc \
    test/gtest/ib/rdma.cc \
    test/gtest/ib/rdma.h \
    test/gtest/ib/srd.cc \
    test/gtest/uct/station.cc
gtest_ib_LDADD = $(GTEST_LIBS)
endif
