check_PROGRAMS   += gtest_ucp
gtest_ucp_LDADD   = $(GTEST_LIBS)
gtest_ucp_SOURCES = \
    test/gtest/ucp/am.cc \
    test/gtest/ucp/api_test.cc test/gtest/ucp/api_test.h \
    test/gtest/ucp/rma.cc \
    test/gtest/ucp/scale.cc \
    test/gtest/ucp/stream.cc \
    test/gtest/ucp/tag.cc
