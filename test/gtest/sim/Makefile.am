## Tests on the sim transport: random programs, and interleavings that are forced.

check_PROGRAMS  += simulate
simulate_SOURCES = $(sim_transport) \
    test/gtest/sim/actions.c \
    test/gtest/sim/host.c \
    test/gtest/sim/links.c \
    test/gtest/sim/op.c \
    test/gtest/sim/oracles.c \
    test/gtest/sim/simulate.c \
    test/gtest/sim/world.h
simulate_LDADD   = $(INTERNAL_LIBS)
simulate_LDFLAGS = -Wl,--wrap=ucs_time_now,--wrap=ucs_random,--wrap=ucs_log_write,--wrap=usleep \
    -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc,--wrap=free

check_PROGRAMS   += gtest_sim
gtest_sim_SOURCES = $(sim_transport) test/gtest/sim/teardown.cc
gtest_sim_LDADD   = $(GTEST_LIBS)
