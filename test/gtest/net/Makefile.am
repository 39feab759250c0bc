## TCP, sockets and the progress engine.

check_PROGRAMS   += gtest_net
gtest_net_SOURCES = \
    test/gtest/net/delivery.cc \
    test/gtest/net/links.cc \
    test/gtest/net/network.h \
    test/gtest/net/stream.cc \
    test/gtest/uct/station.cc test/gtest/uct/station.h
gtest_net_LDADD = $(GTEST_LIBS)
