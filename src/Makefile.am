## libucp.so.0 holds all three layers, so no call between them crosses a library.

libucs_la_LIBADD = -lm

## nodelete: Open MPI unloads us in MPI_Finalize, while exit handlers and memory hooks remain.
LIBRARY_FLAGS = -version-info 0:0:0 -Wl,-z,nodelete -Wl,-Bsymbolic-functions -Wl,--as-needed
if !INSTRUMENTED
LIBRARY_FLAGS += -Wl,-z,defs
endif

lib_LTLIBRARIES   = libucp.la
libucp_la_SOURCES =
libucp_la_LIBADD  = $(INTERNAL_LIBS)
## UCC's ucp layer calls pow, and counts on UCX to bring libm.
libucp_la_LDFLAGS = $(LIBRARY_FLAGS) -Wl,--version-script=$(srcdir)/src/libucp.map \
                    -Wl,--push-state,--no-as-needed,-lm,--pop-state
EXTRA_libucp_la_DEPENDENCIES = src/libucp.map
EXTRA_DIST += src/libucp.map
