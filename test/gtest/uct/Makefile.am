## The transports, below the protocol layer.

sim_transport = test/gtest/sim/lane.h test/gtest/sim/post.c \
    test/gtest/sim/transport.c test/gtest/sim/transport.h

check_PROGRAMS   += gtest_uct
gtest_uct_SOURCES = $(sim_transport) \
    test/gtest/uct/containers.cc \
    test/gtest/uct/contract.cc \
    test/gtest/uct/copies.cc \
    test/gtest/uct/guest.cc \
    test/gtest/uct/inbox.cc \
    test/gtest/uct/limits.cc \
    test/gtest/uct/records.cc \
    test/gtest/uct/station.cc test/gtest/uct/station.h \
    test/gtest/uct/yama.cc
gtest_uct_LDADD = $(GTEST_LIBS)

## Too heavy for every run of the gtest_* programs: it has a suite of its own.
check_PROGRAMS += capped
capped_SOURCES  = test/gtest/uct/capped.cc
capped_LDADD    = $(GTEST_LIBS)
