## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
    src/ucs/net/socket.c \
    src/ucs/net/socket.h
