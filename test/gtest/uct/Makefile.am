## The transports, below the protocol layer.

check_PROGRAMS   += gtest_uct
gtest_uct_SOURCES = \
    test/gtest/sim/transport.c test/gtest/sim/transport.h \
    test/gtest/uct/contract.cc \
    test/gtest/uct/station.cc test/gtest/uct/station.h
gtest_uct_LDADD = $(GTEST_LIBS)
