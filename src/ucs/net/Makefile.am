## Included from the top Makefile.am, which explains the conventions.

libucs_la_SOURCES += \
    src/ucs/net/device.c \
    src/ucs/net/device.h \
    src/ucs/net/fork.c \
    src/ucs/net/fork.h \
    src/ucs/net/socket.c \
    src/ucs/net/socket.h
