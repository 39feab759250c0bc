## Included from the top Makefile.am, which explains the conventions.

libuct_la_SOURCES += \
    src/uct/tcp/accept.c \
    src/uct/tcp/device.c \
    src/uct/tcp/dial.c \
    src/uct/tcp/flush.c \
    src/uct/tcp/hub.c \
    src/uct/tcp/lane.c \
    src/uct/tcp/parting.c \
    src/uct/tcp/reach.c \
    src/uct/tcp/recv.c \
    src/uct/tcp/send.c \
    src/uct/tcp/silence.c \
    src/uct/tcp/tcp.c \
    src/uct/tcp/tcp.h \
    src/uct/tcp/wire.h
