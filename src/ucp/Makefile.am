## Included from the top Makefile.am, which explains the conventions.

libucp_core_la_SOURCES += \
    src/ucp/core/options.c \
    src/ucp/core/options.h
