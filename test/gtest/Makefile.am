## Each folder builds one binary, named gtest_*, which is how the test command finds it:
##
##   check_PROGRAMS   += gtest_ucs
##   gtest_ucs_SOURCES = test/gtest/ucs/config.cc ...
##   gtest_ucs_LDADD   = $(GTEST_LIBS)
##
## That brings main(), gtest, the helpers in libtestcommon_a_SOURCES and all three layers, internal
## names included. Includes start at src/ or test/gtest/. Set no per-binary compiler flags: sources
## shared by two binaries are then compiled once.

GTEST_LIBS = libtestcommon.a $(INTERNAL_LIBS) $(GTEST_LIBDIR) -lgtest

if HAVE_GTEST
check_LIBRARIES         = libtestcommon.a
libtestcommon_a_SOURCES = test/gtest/main.cc

include test/gtest/common/Makefile.am
include test/gtest/ucs/Makefile.am
include test/gtest/uct/Makefile.am
include test/gtest/ucp/Makefile.am
include test/gtest/sim/Makefile.am
include test/gtest/ib/Makefile.am
include test/gtest/net/Makefile.am
include test/gtest/gpu/Makefile.am
endif

GTEST_BINARIES = $(filter gtest_%,$(check_PROGRAMS))

.PHONY: test-programs gtest-programs list-gtest-programs
test-programs: $(check_PROGRAMS) $(check_LTLIBRARIES)
gtest-programs: $(GTEST_BINARIES) $(check_LTLIBRARIES)
list-gtest-programs:
	@printf '%s\n' $(GTEST_BINARIES)

check-local: test-programs
	for program in $(GTEST_BINARIES); do \
	    $(srcdir)/contrib/isolate -t 900 ./$$program --gtest_brief=1 || exit; \
	done
