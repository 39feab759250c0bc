## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
    src/ucs/rcache/mappings.c \
    src/ucs/rcache/mappings.h \
    src/ucs/rcache/range_tree.c \
    src/ucs/rcache/range_tree.h \
    src/ucs/rcache/rcache.c \
    src/ucs/rcache/rcache.h \
    src/ucs/rcache/unmap_log.c \
    src/ucs/rcache/unmap_log.h \
    src/ucs/rcache/unmap_watch.c \
    src/ucs/rcache/unmap_watch.h
