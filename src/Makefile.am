## The one shared object, made of all three layers.

libucs_la_LIBADD = $(NUMA_LIBS) -lm

lib_LTLIBRARIES   = libucp.la
libucp_la_SOURCES =
libucp_la_LIBADD  = $(INTERNAL_LIBS)
## nodelete: Open MPI unloads us in MPI_Finalize, while exit handlers and memory hooks remain.
libucp_la_LDFLAGS = -version-info 0:0:0 -Wl,--version-script=$(srcdir)/src/libucp.map \
                    -Wl,-z,nodelete -Wl,-Bsymbolic-functions -Wl,--as-needed
if !INSTRUMENTED
libucp_la_LDFLAGS += -Wl,-z,defs
endif
EXTRA_libucp_la_DEPENDENCIES = src/libucp.map
EXTRA_DIST += src/libucp.map
