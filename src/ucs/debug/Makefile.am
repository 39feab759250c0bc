## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
    src/ucs/debug/log.c \
    src/ucs/debug/log.h \
    src/ucs/debug/signals.c \
    src/ucs/debug/signals.h \
    src/ucs/type/status.c
