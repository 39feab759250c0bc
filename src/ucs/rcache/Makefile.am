## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
    src/ucs/rcache/unmap_log.c \
    src/ucs/rcache/unmap_log.h
