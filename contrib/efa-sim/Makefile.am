## Included from the top Makefile.am, which explains the conventions.

if HAVE_VERBS
check_LTLIBRARIES += libefa-sim.la
libefa_sim_la_SOURCES = \
    contrib/efa-sim/adapter.c \
    contrib/efa-sim/control.c \
    contrib/efa-sim/device.c \
    contrib/efa-sim/engine.c \
    contrib/efa-sim/post.c \
    contrib/efa-sim/queues.c \
    contrib/efa-sim/sim.h \
    contrib/efa-sim/traffic.c \
    contrib/efa-sim/unsupported.c
libefa_sim_la_LDFLAGS = $(TEST_MODULE_FLAGS)
endif
