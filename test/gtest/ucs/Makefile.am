check_PROGRAMS   += gtest_ucs
gtest_ucs_LDADD   = $(GTEST_LIBS)
gtest_ucs_SOURCES = test/gtest/ucs/basics.cc test/gtest/ucs/settings.cc
