## Included from the top Makefile.am, which explains the conventions.

libuct_la_SOURCES += \
    src/uct/tcp/device.c \
    src/uct/tcp/lane.c \
    src/uct/tcp/progress.c \
    src/uct/tcp/recv.c \
    src/uct/tcp/send.c \
    src/uct/tcp/tcp.c \
    src/uct/tcp/tcp.h
