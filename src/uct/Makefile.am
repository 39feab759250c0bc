## Included from the top Makefile.am, which explains the conventions.

libuct_la_SOURCES += \
    src/uct/api/uct.h \
    src/uct/api/worker.h \
    src/uct/base/objects.c \
    src/uct/base/transports.c \
    src/uct/base/worker.c \
    src/uct/self/self.c

libuct_la_SOURCES += src/uct/base/select.c
