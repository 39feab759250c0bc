## Included from the top Makefile.am, which explains the conventions.

if HAVE_VERBS
libuct_la_SOURCES += \
    src/uct/ib/domain.h \
    src/uct/ib/events.h \
    src/uct/ib/memory.h \
    src/uct/ib/verbs.h
endif
