## Built by contrib/fuzz only, since it needs clang's libFuzzer.

EXTRA_PROGRAMS = fuzzer
fuzzer_SOURCES = \
    src/tools/perftest/command.c \
    src/tools/perftest/usage.c \
    test/fuzz/fuzzer.c \
    test/fuzz/fuzzer.h \
    test/fuzz/peers.c \
    test/fuzz/texts.c \
    test/gtest/sim/post.c \
    test/gtest/sim/transport.c
if HAVE_VERBS
fuzzer_SOURCES += test/fuzz/srd.c
endif
fuzzer_LDADD   = libtools.la $(INTERNAL_LIBS)
fuzzer_LDFLAGS = -fsanitize=fuzzer -Wl,--wrap=_exit
