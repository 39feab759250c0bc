## One Makefile builds everything. Each folder has a Makefile.am fragment, included below, which
## names files by their path from the top and only appends (+=) to the shared variables:
##
##   libucs_la_SOURCES, libuct_la_SOURCES, libucp_core_la_SOURCES
##                      a layer's .c and private .h files (src/ucm belongs to libucs)
##   public_headers     installed headers: src/ucp/api/ucp.h becomes <ucp/api/ucp.h>
##   bin_PROGRAMS       tools. NAME_LDADD is libucp.la for the public API alone, or
##                      $(INTERNAL_LIBS) to link all three layers statically
##   check_PROGRAMS     test programs; see test/gtest/Makefile.am for the gtest binaries
##   check_LTLIBRARIES  test libraries; a loadable one sets NAME_la_LDFLAGS = $(TEST_MODULE_FLAGS)
##   dist_man_MANS, dist_completion_DATA, dist_bin_SCRIPTS, EXTRA_DIST, CLEANFILES
##
## Programs have no folder in their name and land in the build root, so `make gtest_ucs` or
## `make libucp.la` (which gives .libs/libucp.so.0) builds just that.
##
## Every file is compiled with -Isrc and with config.h already included. Switches are 1 or
## undefined: ENABLE_ASSERT, HAVE_VALGRIND, HAVE_VERBS (an automake conditional too).
## UCS_SYSCONFDIR is a string. "build_info.h" has LANEWAY_VERSION, LANEWAY_GIT_REVISION and
## LANEWAY_CONFIGURE_FLAGS. A symbol leaves libucp.so.0 only if a public header declares it after
## UCS_API_BEGIN and src/libucp.map allows it. src/stock has the other three libraries.

ACLOCAL_AMFLAGS = -I config/m4
ARFLAGS         = cr

AM_CPPFLAGS = -D_GNU_SOURCE -include config.h -I$(top_srcdir)/src \
              -DUCS_SYSCONFDIR='"$(sysconfdir)"'
## GCC 12 can take an address that its own loop optimiser made for a null access, and drop the call.
## Its pairing of neighbouring fields in vector registers only lengthens the fast paths.
AM_CFLAGS   = -std=gnu11 -pthread -fvisibility=hidden -fno-plt -fno-semantic-interposition \
              -fno-delete-null-pointer-checks -fno-tree-slp-vectorize \
              $(WARNING_FLAGS) $(INSTRUMENT_FLAGS)
AM_CXXFLAGS = -std=gnu++17 -pthread $(WARNING_FLAGS) $(INSTRUMENT_FLAGS) \
              $(GTEST_INCLUDES) -I$(top_srcdir)/test/gtest

INTERNAL_LIBS     = libucp_core.la libuct.la libucs.la
TEST_MODULE_FLAGS = -module -shared -avoid-version -rpath $(abs_builddir)

completiondir = $(datadir)/bash-completion/completions

noinst_LTLIBRARIES     = $(INTERNAL_LIBS)
libucs_la_SOURCES      =
libuct_la_SOURCES      =
libucp_core_la_SOURCES =
public_headers         =
bin_PROGRAMS           =
noinst_PROGRAMS        =
check_PROGRAMS         =
check_LTLIBRARIES      =
dist_bin_SCRIPTS       =
dist_man_MANS          =
dist_completion_DATA   =
EXTRA_DIST             = autogen.sh LICENSE $(public_headers)
CLEANFILES             =

include src/Makefile.am
include src/ucs/Makefile.am
include src/ucs/settings/Makefile.am
include src/ucs/debug/Makefile.am
include src/ucs/gpu/Makefile.am
include src/ucs/net/Makefile.am
include src/ucs/rcache/Makefile.am
include src/ucm/Makefile.am
include src/uct/Makefile.am
include src/uct/shm/Makefile.am
include src/uct/tcp/Makefile.am
include src/uct/ib/Makefile.am
include src/ucp/Makefile.am
include src/ucp/api/Makefile.am
include src/stock/Makefile.am
include src/tools/perftest/Makefile.am
include src/tools/info/Makefile.am
include src/tools/run/Makefile.am
include test/abi/Makefile.am
include test/fuzz/Makefile.am
include test/hosts/Makefile.am
include test/soak/Makefile.am
include examples/Makefile.am
include contrib/cuda-sim/Makefile.am
include contrib/efa-sim/Makefile.am
include test/gtest/Makefile.am
include config/package/Makefile.am

## g++ takes config.h.gch for the config.h that every file starts with, and gcc passes it over. The
## unit tests then start with GoogleTest parsed already.
if PRECOMPILED_HEADER
config.h.gch: config.h
	$(AM_V_at)printf '#include <%s>\n' gtest/gtest.h algorithm deque functional thread >precompiled.h
	$(AM_V_CXX)rm -f $@ && $(CXXCOMPILE) -xc++-header precompiled.h -o $@.new && mv $@.new $@

$(libtestcommon_a_OBJECTS) $(foreach name,$(GTEST_BINARIES),$($(name)_OBJECTS)): config.h.gch
endif
CLEANFILES += config.h.gch precompiled.h
